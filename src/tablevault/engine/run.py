"""One run over a job's builders: its parts, and the count of its calls, made so far or only planned."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from tablevault.builders.builder import Builder
from tablevault.builders.references.resolve import Resolver, Use
from tablevault.builders.references.source import Source
from tablevault.engine.calls.on_record import Caller, CallRecords
from tablevault.engine.control import Control
from tablevault.engine.prepare import Step, renames_in
from tablevault.errors import warn
from tablevault.provenance.sources import Inputs, edge_of, source_so_far
from tablevault.provenance.stored_builder import selections_in
from tablevault.provenance.verdicts import Case, Verdicts, VerdictSources
from tablevault.store.building import InstanceBuilder
from tablevault.store.instances import Instance
from tablevault.store.notes import Note, NoteKind
from tablevault.store.records import Correction, Edge, InstanceInfo, TableInfo, Tally
from tablevault.store.unfinished import Job
from tablevault.store.workspace import Workspace
from tablevault.values.column import Rows
from tablevault.values.records import Mutable, Record

Bound = Literal["at most", "at least"]


def weakest(*bounds: Bound | None) -> Bound | None:
    """Of a count that rests on counts with these bounds. One that may be too low spoils every upper bound."""
    return "at least" if "at least" in bounds else "at most" if "at most" in bounds else None


_SUMMED = ("computed", "reused", "failed", "total", "cost", "unpriced")


class Demand(Mutable):
    """The calls that one builder needs, as a plan reports them."""

    make: int = 0
    reuse: int = 0
    waiting: int = 0
    """Among `make`: calls whose inputs are not made yet."""
    new_rows: int = 0
    corrected: int = 0
    blank: int = 0
    skipped: int = 0
    predicted: int = 0
    kept: int = 0
    fewest: int | None = None
    """With a cascade, for which `make` is the most calls that it can be."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    cautions: tuple[str, ...] = ()


class RunProgress:
    """Other threads read `tally` while the run goes on."""

    def __init__(self) -> None:
        self.demands: dict[str, Demand] = {}
        """By builder. Only a plan fills in all of them."""
        self.rows_bound: Bound | None = None
        """In a plan, where the rows depend on cells that are not made yet: how their count errs."""
        self.expected: dict[str, int] = {}
        """The calls of each builder that has not begun to count for itself."""
        self._state: tuple[Tally, Callable[[], Tally]] = (Tally(), Tally)

    def follow(self, current: Callable[[], Tally]) -> None:
        """`current` gives the counts of the builder that is running."""
        self._state = (self._state[0], current)

    def add(self, more: Tally) -> None:
        """Count what lies outside the running builder's own counts."""
        self._state = (added(self._state[0], more), self._state[1])

    @contextmanager
    def waiting(self, builder: str, other: str) -> Iterator[None]:
        """Show that the run waits for another operation."""
        before = self._state[1]
        self.follow(lambda: Tally(builder=builder, waiting_for=other))
        try:
            yield
        finally:
            self.follow(before)

    def finish_builder(self, name: str) -> None:
        self.expected = {each: count for each, count in self.expected.items() if each != name}
        self._state = (added(self._state[0], self._state[1]()), Tally)

    def tally(self) -> Tally:
        finished, current = self._state
        now = current()
        coming = (count for name, count in self.expected.items() if name != now.builder or now.waiting_for)
        return added(finished, now.but(total=now.total + sum(coming)))


def added(before: Tally, now: Tally) -> Tally:
    return now.but(**{name: getattr(before, name) + getattr(now, name) for name in _SUMMED})


class Mode(Record, frozen=True):
    """How a plan, a preview or a score differs from an execution."""

    dry: bool = False
    """Make no column call, and only count those that are missing."""
    choose_rows: Callable[["Run"], Rows] | None = None
    """The only rows to make calls for."""
    ignores_corrections: bool = False
    """Leave computed cells as their builders make them."""

    @property
    def is_execution(self) -> bool:
        return not self.dry and self.choose_rows is None


class NewInstance(InstanceBuilder):
    """The instance that a run is making, one builder after another."""

    carried: Mapping[int, int] = {}
    """For each row that only `keep_old` keeps: its position in the previous instance."""
    saved: InstanceInfo | None = None
    """What the checkpoint has. A plan saves none."""

    source = source_so_far


@dataclass(frozen=True)
class Run:
    """Its parts never change. `instance` and `progress` hold all that does."""

    mode: Mode
    steps: list[Step]
    inputs: Inputs
    previous: Instance | None
    corrections: Sequence[Correction]
    """Those that stand, under today's names of their columns."""
    caller: Caller
    instance: NewInstance
    progress: RunProgress

    @property
    def job(self) -> Job:
        return self.caller.job

    @property
    def records(self) -> CallRecords:
        return self.caller.records

    @property
    def table(self) -> TableInfo:
        return self.records.table

    @property
    def control(self) -> Control:
        return self.caller.control

    @property
    def workspace(self) -> Workspace:
        return self.records.workspace

    @property
    def info(self) -> InstanceInfo:
        """The instance so far."""
        return self.instance.info

    def resolver(self, step: Step, own: Source | None) -> Resolver:
        return Resolver(self.inputs.find, step.keywords, own, list(self.info.columns))

    def chosen_rows(self) -> Rows | None:
        """The only rows to make calls for, or None for every row."""
        return self.mode.choose_rows(self) if self.mode.choose_rows else None

    def check_verdicts(
        self, step: Step, uses: Sequence[Use], own: Source, cases: Sequence[Case], into: Verdicts
    ) -> Verdicts:
        """Of computed cells, against the cells that this run reads."""
        renames = renames_in(self.steps) if cases else ()
        parts = [each.part for each in step.builder.row_inputs]
        groups, catalog = partial(selections_in, parts, self.resolver(step, own)), self.records.store.catalog
        read = VerdictSources(own, False, self.table.id, renames, uses, self.inputs.latest, groups, catalog)
        return into.check(cases, read, step.builder.spec.dtypes, self.workspace.objects)


@dataclass(frozen=True)
class BuilderRun(Run):
    """A run, at one of its builders."""

    step: Step

    @staticmethod
    def of(run: Run, step: Step) -> "BuilderRun":
        return BuilderRun(**vars(run), step=step)

    @property
    def builder(self) -> Builder:
        return self.step.builder

    @cached_property
    def pool(self) -> str:
        return self.builder.pool(self.table.id)

    def edges(self, uses: Iterable[tuple[str, Use]], reads: Iterable[Edge] = ()) -> list[Edge]:
        """The lineage of the builder's references, and of what its calls read through the vault."""
        edges = [edge_of(self.builder.name, *use, self.info.columns) for use in uses]
        return edges + [edge.but(builder=self.builder.name) for edge in reads]

    def warn(self, text: str, kind: NoteKind = NoteKind.RUN) -> None:
        self.instance.note(note := Note(kind, text, self.builder.name))
        warn(f"{self.job.table}, {note}")
