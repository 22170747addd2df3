"""The state of one run over a job's builders."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tablevault.builders.builder import Builder
from tablevault.engine.calls.budget import Budget
from tablevault.engine.control import Control
from tablevault.engine.inputs import Inputs, compact
from tablevault.engine.prepare import Step
from tablevault.engine.steps.reuse import Records, load_records, unsuperseded
from tablevault.references.resolve import Resolver, Use
from tablevault.references.source import Source
from tablevault.store import names
from tablevault.store.calls import Origins
from tablevault.store.columns import Mark
from tablevault.store.instances import Instance
from tablevault.store.journal import Journal
from tablevault.store.lookup import last_instance
from tablevault.store.records import (
    ColumnInfo,
    Correction,
    Edge,
    InstanceInfo,
    SegmentInfo,
    TableInfo,
    Tally,
    Watched,
)
from tablevault.store.store import Store
from tablevault.store.unfinished import Host, Job
from tablevault.store.workspace import Workspace
from tablevault.values.column import Column, Rows

NOT_MADE = "not made yet"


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


@dataclass
class Demand:
    """The calls that one builder needs, as a plan reports them."""

    make: int = 0
    reuse: int = 0
    waiting: int = 0
    """Among `make`: calls whose inputs are not made yet."""
    new_rows: int = 0
    corrected: int = 0
    skipped: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None


@dataclass
class Run:
    store: Store
    workspace: Workspace
    host: Host
    job: Job
    table: TableInfo
    operation: str | None
    """None while only planning."""
    author: str
    inputs: Inputs
    steps: list[Step]
    corrections: list[Correction]
    previous: Instance | None
    control: Control
    budget: Budget
    info: InstanceInfo
    """The instance so far."""
    choose_rows: Callable[["Run"], Rows] | None = None
    """For a preview or a score: the only rows to make calls for."""
    dry: bool = False
    """Make no column call, and fill in `demands`."""
    demands: dict[str, Demand] = field(default_factory=dict)
    carried: Mapping[int, int] = field(default_factory=dict)
    """For each row that only `keep_old` keeps: its position in the previous instance."""
    finished: Tally = field(default_factory=Tally)
    current: Callable[[], Tally] = Tally
    _columns: dict[str, Column] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.control.operation = self.operation

    def tally(self) -> Tally:
        before, now = self.finished, self.current()
        names = ("computed", "reused", "failed", "total", "cost", "unpriced")
        return now.but(**{name: getattr(before, name) + getattr(now, name) for name in names})

    def note(self, text: str) -> None:
        self.info = self.info.but(notes=(*self.info.notes, text))

    def own_column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = compact(self.workspace.read_column(self.info.columns[name]).column)
        return self._columns[name]

    def remember(self, name: str, column: Column) -> None:
        """Keep a column in memory, if a later builder will read it."""
        is_needed = name in self.info.primary_key or any(name in step.needs for step in self.steps)
        if is_needed and column.encoding != "artifact":
            self._columns[name] = compact(replace(column))

    def own_source(self, more: Collection[str] = (), artifacts: Collection[str] = ()) -> Source:
        made = self.info.columns
        with_files = [*(name for name, info in made.items() if info.encoding == "artifact"), *artifacts]
        info = self.info
        own = Source(self.job.table, info.rows, [*made, *more], info.primary_key, self.own_column, with_files)
        own.whole = list(made)
        return own

    def resolver(self, step: Step, own: Source | None) -> Resolver:
        return Resolver(self.inputs.find, step.keywords, own)

    def edge(self, builder: Builder, place: str, use: Use) -> Edge:
        made = self.info.columns
        return self.inputs.edge(
            builder.name, place, use, lambda name: made[name].digest if name in made else None
        )

    @property
    def working_directory(self) -> str:
        return working_directory(self.store, self.job.working_directory)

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

    def records(self, builder: Builder) -> Records:
        """The recorded calls that `builder` may reuse."""
        own = {self.operation or ""}
        segments = self._segments(pool=builder.pool(self.table.id))
        if builder.cache == "never":
            segments = [each for each in segments if each[0].operation in own]
        elif self.job.options.force_execute:
            segments = [each for each in segments if each[0].operation in {*own, *self.job.inherited}]
        segments = [each for each in segments if each[0].reusable or each[0].operation in own]
        standing = None
        if self.table.has_side_effects:
            standing = unsuperseded(self._segments(table_id=self.table.id), builder.columns, self._in_force())
        return load_records(segments, own, self.host.reread, self.workspace.objects, standing)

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


def stored_path(store: Store, path: str) -> str:
    """A path as the vault keeps it: relative, if it lies inside."""
    return store.layout.relative(Path(path)) if Path(path).is_relative_to(store.layout.root) else path


def working_directory(store: Store, stored: str | None) -> str:
    """The stored directory, or today's where a vault was moved away from it."""
    path = store.layout.root / stored if stored is not None else None
    return str(path) if path and path.is_dir() else os.getcwd()
