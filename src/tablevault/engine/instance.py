"""The instance that a run is making, one builder after another."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import pyarrow as pa

from tablevault.cells.sources import compact
from tablevault.references.source import Source
from tablevault.store.calls import Origins, put_origins
from tablevault.store.columns import Mark, Marked, put_column, put_source_rows
from tablevault.store.notes import Note
from tablevault.store.records import BuilderInfo, ColumnInfo, Edge, FormerName, InstanceInfo, Watched
from tablevault.store.traces import Trace
from tablevault.store.workspace import Workspace
from tablevault.values.column import Column


@dataclass
class Made:
    """What one builder made."""

    columns: dict[str, Column]
    origins: Origins
    edges: list[Edge] = field(default_factory=list)
    marks: dict[str, dict[int, Mark]] = field(default_factory=dict)
    repeatable: bool = True
    """The same inputs would give the same cells, with no call."""
    watched: Watched | None = None
    stored: Mapping[str, ColumnInfo] = field(default_factory=dict)
    """Files that may already hold these columns."""
    trace: Trace | None = None
    source_rows: pa.Table | None = None


class NewInstance:
    def __init__(self, workspace: Workspace, info: InstanceInfo, needed: Collection[str] = ()) -> None:
        """`needed` names the columns that later builders read, which are kept in memory."""
        self.info = info
        self.carried: Mapping[int, int] = {}
        """For each row that only `keep_old` keeps: its position in the previous instance."""
        self._workspace, self._needed = workspace, needed
        self._columns: dict[str, Column] = {}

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

    def note(self, note: Note) -> None:
        self.info = self.info.with_notes([*self.info.typed_notes, note])

    def add(self, builder: BuilderInfo, made: Made, like: Mapping[str, ColumnInfo]) -> None:
        """Store what a builder made. A column with the same cells as one of `like` shares its file."""
        objects, columns = self._workspace.objects, []
        for name, column in made.columns.items():
            twin = made.stored.get(name)
            twin = twin if twin and twin.digest == column.digest else like.get(name)
            columns.append(put_column(objects, name, Marked(column, made.marks.get(name, {})), twin))
            if (name in self.info.primary_key or name in self._needed) and column.encoding != "artifact":
                self._columns[name] = compact(replace(column))
        builder = builder.but(
            columns=tuple(made.columns),
            calls=put_origins(objects, made.origins),
            segments=made.origins.used(),
        )
        if made.trace:
            rows = None if made.source_rows is None else put_source_rows(objects, made.source_rows)
            builder = builder.but(trace=made.trace, source_rows=rows)
        if made.watched:
            self.info = self.info.but(sources=(*self.info.sources, made.watched))
        self.add_stored(builder, columns, made.edges)

    def add_stored(self, builder: BuilderInfo, columns: Sequence[ColumnInfo], edges: Iterable[Edge]) -> None:
        """Add a builder whose columns are among the operation's objects already."""
        info = self.info
        self.info = info.but(
            schema=(*info.schema, *(column.but(builder=builder.name) for column in columns)),
            builders=(*info.builders, builder),
            lineage=(*info.lineage, *{repr(edge): edge for edge in edges}.values()),
        )

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = compact(self._workspace.read_column(self.info.columns[name]).column)
        return self._columns[name]

    def digest(self, name: str) -> str | None:
        """None if the column is not made yet."""
        return next((column.digest for column in self.info.schema if column.name == name), None)

    def source(self, more: Collection[str] = (), artifacts: Collection[str] = ()) -> Source:
        """What `self` reads: the columns so far, and `more` that are being made."""
        info, made = self.info, self.info.columns
        with_files = [*(name for name, each in made.items() if each.encoding == "artifact"), *artifacts]
        return Source(info.table, info.rows, [*made, *more], info.primary_key, self.column, with_files)
