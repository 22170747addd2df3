"""What making a call needs to know of the operation that makes it."""

from collections.abc import Callable
from dataclasses import dataclass

from tablevault.engine.calls.budget import Budget
from tablevault.engine.calls.records import CallRecords
from tablevault.engine.control import Control
from tablevault.store.layout import Layout
from tablevault.store.unfinished import Job
from tablevault.store.workspace import Workspace


@dataclass(frozen=True)
class Caller:
    job: Job
    records: CallRecords
    control: Control
    budget: Budget
    is_running: Callable[[str], bool]
    """Whether another operation is. If its process has died, this recovers its calls."""

    @property
    def workspace(self) -> Workspace:
        return self.records.workspace

    @property
    def layout(self) -> Layout:
        return self.records.store.layout
