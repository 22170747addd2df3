"""Where calls run. The engine keeps keys, records, retries and the budget, so all executors behave alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tablevault.builders.attempt import Fault, Outcome, attempt, now
from tablevault.builders.context import CallContext, CallError
from tablevault.values.plain import Artifact
from tablevault.values.records import Record
from tablevault.values.text import printable

EXECUTORS = {"processes": "process_pool:ProcessExecutor", "ray": "ray_cluster:RayExecutor"}


class Assignment(Record, frozen=True):
    """All that a worker elsewhere needs in order to make a builder's calls. It is plain data."""

    fields: dict[str, Any]
    modules: dict[str, str]
    working_directory: str
    vault: str
    operation: str | None
    workers: int | None
    """The builder's `nthreads`, if it has one."""
    cpus: float
    gpus: float


class Executor(ABC):
    """Makes one builder's calls. `workers` threads each call `attempt`, one call at a time."""

    workers: int

    def attempt(self, arguments: dict[str, Any], batch: int | None, context: CallContext) -> Outcome | None:
        """As `attempt.attempt`, wherever the call runs. Files that it wrote are then in `context.folder`."""
        start = now()
        try:
            return self._attempt(arguments, batch, context)
        except CallError as error:
            fault = Fault(printable(str(error)), error.then)
            return Outcome(start, now() - start, [fault] * (batch or 1), None, fault)

    @abstractmethod
    def _attempt(self, arguments: dict[str, Any], batch: int | None, context: CallContext) -> Outcome | None:
        """Raises `CallError` if the worker gives no outcome."""

    def locate(self, artifact: Artifact) -> str:
        """The path at which a call will find an artifact."""
        return artifact.path

    def folder(self, local: str) -> str:
        """The path of a call's `~artifact_folder~`, given one in the operation's work folder."""
        return local

    def close(self) -> None:  # noqa: B027
        """End the workers, even those in the middle of a call."""


class LocalExecutor(Executor):
    """Calls in this process: inline or on threads. The dispatcher itself awaits an `async def` function."""

    def __init__(self, function: Callable[..., Any], workers: int) -> None:
        self.function = function
        self.workers = workers

    def _attempt(self, arguments: dict[str, Any], batch: int | None, context: CallContext) -> Outcome | None:
        return attempt(self.function, arguments, batch, context)


def executor_class(name: str) -> Callable[[Assignment], Executor]:
    """Raises `ArgumentError` if the executor's packages are not installed."""
    module, _, kind = EXECUTORS[name].partition(":")
    return getattr(import_module(f"{__package__}.{module}"), kind)  # type: ignore[no-any-return]
