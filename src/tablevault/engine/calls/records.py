"""The call records that one operation reads and adds to."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tablevault.builders.builder import Builder
from tablevault.engine.steps.reuse import ReusableCalls, load_records, unsuperseded
from tablevault.store import names
from tablevault.store.calls import Origins
from tablevault.store.journal import Journal
from tablevault.store.lookup import last_instance
from tablevault.store.records import RecordedRead, SegmentInfo, TableInfo
from tablevault.store.store import Store
from tablevault.store.workspace import Workspace
from tablevault.values.column import Rows


@dataclass(frozen=True)
class CallRecords:
    store: Store
    workspace: Workspace
    table: TableInfo
    operation: str | None
    """None while only planning."""
    author: str
    reread: Callable[[RecordedRead], RecordedRead | None]
    only_from: tuple[str, ...] | None = None
    """With `force_execute`: the only other operations whose calls may be reused."""

    def _segments(self, **which: str) -> list[tuple[SegmentInfo, Path]]:
        ((name, value),) = which.items()
        fresh = [info for info in self.workspace.sealed.values() if getattr(info, name) == value]
        sealed = self.store.catalog.segments(**which)
        self.store.finish_commit()  # another operation may have committed one, and not yet moved its file
        return [(info, self.workspace.segment_path(info.id)) for info in [*sealed, *fresh]]

    def pool_size(self, pool: str) -> int:
        return self.store.catalog.pool_size(pool) + sum(
            info.pool == pool for info in self.workspace.sealed.values()
        )

    def reusable(self, builder: Builder) -> ReusableCalls:
        """The recorded calls that `builder` may reuse."""
        own = {self.operation or ""}
        segments = self._segments(pool=builder.pool(self.table.id))
        if builder.cache == "never":
            segments = [each for each in segments if each[0].operation in own]
        elif self.only_from is not None:
            segments = [each for each in segments if each[0].operation in {*own, *self.only_from}]
        segments = [each for each in segments if each[0].reusable or each[0].operation in own]
        standing = None
        if self.table.has_side_effects:
            standing = unsuperseded(self._segments(table_id=self.table.id), builder.columns, self._in_force())
        return load_records(segments, own, self.reread, self.workspace.objects, standing)

    def _in_force(self) -> Callable[[SegmentInfo], Rows | None]:
        last = last_instance(self.store, self.table)
        used: dict[str, Rows] = {}
        for origins in (last.origins(builder) for builder in last.info.builders) if last else ():
            used |= {name: origins.number[rows] for name, rows in origins.rows_by_segment().items()}
        since = last.info.created if last else ""
        return lambda info: None if info.created > since else used.get(info.id, Origins.none(0).number)

    def open_journal(self, builder: Builder) -> Journal:
        info = SegmentInfo(
            id=names.new_id("calls"),
            pool=builder.pool(self.table.id),
            table_id=self.table.id,
            builder=builder.name,
            columns=tuple(builder.columns),
            operation=self.operation or "",
            author=self.author,
            created=names.now(),
            reusable=builder.cache != "never",
            index=builder.is_index,
        )
        return self.workspace.open_journal(info)
