"""The instance that a run is making, one builder after another."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import pyarrow as pa

from tablevault.builders.references.source import Source
from tablevault.provenance.keys import moved_from
from tablevault.store.cascades import CascadeInfo
from tablevault.store.column_writer import ColumnWriter
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark, with_marks_changed
from tablevault.store.notes import Note
from tablevault.store.origins import Origins, with_origins
from tablevault.store.parquet import put_source_rows
from tablevault.store.records import (
    Arrivals,
    BuilderInfo,
    ColumnInfo,
    Edge,
    FormerName,
    InstanceInfo,
    Watched,
)
from tablevault.store.traces import Trace
from tablevault.store.workspace import Workspace
from tablevault.values.column import AnyColumn, Column


@dataclass
class Made:
    """What one builder made."""

    columns: dict[str, Column | StoredColumn]
    """In memory, or among the operation's objects already."""
    origins: Origins
    edges: list[Edge] = field(default_factory=list)
    marks: dict[str, dict[int, Mark]] = field(default_factory=dict)
    repeatable: bool = True
    """The same inputs would give the same cells, with no call."""
    watched: Watched | None = None
    arrivals: Arrivals | None = None
    is_whole: bool = False
    """One call gave all its cells."""
    blocks: str | None = None
    trace: Trace | None = None
    source_rows: pa.Table | None = None
    cascade: CascadeInfo | None = None


class NewInstance:
    def __init__(self, workspace: Workspace, info: InstanceInfo, previous: Instance | None = None) -> None:
        """Its columns share the parts that those of `previous` have too."""
        self.info = info
        self.carried: Mapping[int, int] = {}
        """For each row that only `keep_old` keeps: its position in the previous instance."""
        self.saved: InstanceInfo | None = None
        """What the checkpoint has. A plan saves none."""
        self._workspace, self._previous = workspace, previous
        self._made = {column.name: column for column in info.schema}
        self._opened: dict[str, StoredColumn] = {}

    def set_rows(self, count: int, key: Sequence[str], carried: Mapping[int, int] | None = None) -> None:
        self.info = self.info.but(rows=count, primary_key=tuple(key))
        self.carried = carried or {}

    def follow_keys(self, previous: InstanceInfo) -> None:
        """Once the key is made: remember the earlier instances in which it had other types."""
        key = self.info.primary_key
        if previous.primary_key == key:
            then, now = ([each.columns[name].type for name in key] for each in (previous, self.info))
            former = (*(previous.former_keys or ()), *([previous.id] if then != now else []))
            self.info = self.info.but(former_keys=former or msgspec.UNSET)

    def arrange(self, order: Sequence[str], former_names: Mapping[str, tuple[FormerName, ...]]) -> None:
        """Once all columns are made: put them in order, and give them their former names."""
        place = {name: number for number, name in enumerate(order)}
        schema = sorted(self.info.schema, key=lambda column: place.get(column.name, len(place)))
        named = (column.but(former_names=former_names.get(column.name, ())) for column in schema)
        self.info = self.info.but(schema=tuple(named))
        self._made = dict(self.info.columns)

    def note(self, note: Note) -> None:
        self.info = self.info.with_notes([*self.info.typed_notes, note])

    def writer(self, name: str, key: Mapping[str, AnyColumn] | None = None, length: int = 0) -> ColumnWriter:
        """For one of its columns. An index builder gives the `key` and the `length` that it has made."""
        if key is None:
            key, length = {each: self.stored(each) for each in self.info.primary_key}, self.info.rows
        objects, previous = self._workspace.objects, self._previous
        moved = moved_from(previous, list(key), list(key.values()), length)
        return ColumnWriter(
            objects, name, previous.lend(objects, name) if previous else None, moved=moved, is_key=name in key
        )

    def put(
        self, name: str, slices: Iterable[Column], key: Mapping[str, AnyColumn] | None = None, length: int = 0
    ) -> StoredColumn:
        with self.writer(name, key, length) as writer:
            for cells in slices:
                writer.add(cells)
            return writer.finish()

    def add(self, builder: BuilderInfo, made: Made) -> None:
        """Store what a builder made."""
        objects, columns = self._workspace.objects, []
        key = {name: made.columns[name] for name in self.info.primary_key} if builder.index else None
        for name, column in made.columns.items():
            stored = (
                column if isinstance(column, StoredColumn) else self.put(name, [column], key, len(column))
            )
            info = stored.info.but(name=name, folder="", former_names=())
            columns.append(
                with_marks_changed(objects, info, marks) if (marks := made.marks.get(name)) else info
            )
        builder = with_origins(
            objects,
            builder.but(columns=tuple(made.columns), blocks=made.blocks, cascade=made.cascade),
            made.origins,
        )
        if made.trace:
            rows = None if made.source_rows is None else put_source_rows(objects, made.source_rows)
            builder = builder.but(trace=made.trace, source_rows=rows)
        if made.watched:
            self.info = self.info.but(sources=(*self.info.sources, made.watched))
        if made.arrivals:
            self.info = self.info.but(arrivals=made.arrivals)
        self.add_stored(builder, columns, made.edges)

    def add_stored(self, builder: BuilderInfo, columns: Sequence[ColumnInfo], edges: Iterable[Edge]) -> None:
        """Add a builder whose columns are among the operation's objects already."""
        info, named = self.info, [column.but(builder=builder.name) for column in columns]
        self._made.update({column.name: column for column in named})
        self.info = info.but(
            schema=(*info.schema, *named),
            builders=(*info.builders, builder),
            lineage=(*info.lineage, *{repr(edge): edge for edge in edges}.values()),
        )

    @property
    def columns(self) -> Mapping[str, ColumnInfo]:
        """Those made so far."""
        return self._made

    def stored(self, name: str) -> StoredColumn:
        """Only the key stays open, so that what other columns hold in memory goes with their readers."""
        if name not in self.info.primary_key:
            return self._workspace.column(self._made[name], placed=True)
        if name not in self._opened:
            self._opened[name] = self._workspace.column(self._made[name], placed=True)
        return self._opened[name]

    def digest(self, name: str) -> str | None:
        """None if the column is not made yet."""
        return self._made[name].digest if name in self._made else None

    def source(self, more: Collection[str] = (), artifacts: Collection[str] = ()) -> Source:
        """What `self` reads: the columns so far, and `more` that are being made."""
        info, made = self.info, self._made
        with_files = [*(name for name, each in made.items() if each.encoding == "artifact"), *artifacts]
        return Source(info.table, info.rows, [*made, *more], info.primary_key, self.stored, with_files)
