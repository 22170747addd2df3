"""One run over a job's builders."""

from collections.abc import Callable
from dataclasses import dataclass

from tablevault.builders.builder import Builder
from tablevault.builders.references.resolve import Resolver, Use
from tablevault.builders.references.source import Source
from tablevault.engine.calls.caller import Caller
from tablevault.engine.control import Control
from tablevault.engine.corrections import CorrectionChecker
from tablevault.engine.instance import NewInstance
from tablevault.engine.prepare import Step
from tablevault.engine.progress import RunProgress
from tablevault.provenance.inputs import Inputs
from tablevault.store.instances import Instance
from tablevault.store.records import Edge, InstanceInfo, TableInfo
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


@dataclass(frozen=True)
class Run:
    """Its parts never change. `instance` and `progress` hold all that does."""

    mode: Mode
    steps: list[Step]
    inputs: Inputs
    previous: Instance | None
    corrections: CorrectionChecker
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
        return Resolver(self.inputs.find, step.keywords, own, list(self.instance.columns))

    def edge(self, builder: Builder, place: str, use: Use) -> Edge:
        return self.inputs.edge(builder.name, place, use, self.instance.digest)
