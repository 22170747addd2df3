"""One run over a job's builders."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tablevault.builders.builder import Builder
from tablevault.builders.references.resolve import Resolver, Use
from tablevault.builders.references.source import Source
from tablevault.engine.calls.on_record import Caller
from tablevault.engine.control import Control
from tablevault.engine.prepare import Step, renames_in
from tablevault.engine.progress import RunProgress
from tablevault.errors import warn
from tablevault.provenance.sources import Inputs, edge_of, source_so_far
from tablevault.provenance.verdicts import Case, Verdicts, VerdictSources
from tablevault.store.building import InstanceBuilder
from tablevault.store.instances import Instance
from tablevault.store.notes import Note
from tablevault.store.records import Correction, Edge, InstanceInfo, TableInfo
from tablevault.store.unfinished import Job
from tablevault.store.workspace import Workspace
from tablevault.values.column import Rows


@dataclass(frozen=True)
class Mode:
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
    def table(self) -> TableInfo:
        return self.caller.records.table

    @property
    def control(self) -> Control:
        return self.caller.control

    @property
    def workspace(self) -> Workspace:
        return self.caller.workspace

    @property
    def info(self) -> InstanceInfo:
        """The instance so far."""
        return self.instance.info

    def resolver(self, step: Step, own: Source | None) -> Resolver:
        return Resolver(self.inputs.find, step.keywords, own, list(self.info.columns))

    def edge(self, builder: Builder, place: str, use: Use) -> Edge:
        return edge_of(builder.name, place, use, self.info.columns)

    def check_verdicts(
        self, step: Step, uses: Sequence[Use], own: Source, cases: Sequence[Case], into: Verdicts
    ) -> Verdicts:
        """Of computed cells, against the cells that this run reads."""
        renames = renames_in(self.steps) if cases else ()
        sources = VerdictSources(own, False, self.table.id, renames, uses, self.inputs.latest)
        return into.check(cases, sources, step.builder.spec.dtypes, self.workspace.objects)

    def warn(self, note: Note) -> None:
        self.instance.note(note)
        warn(f"{self.job.table}, {note}")
