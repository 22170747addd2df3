"""Make calls away from the driver, and carry their outcomes back.

Arguments and outcomes are pickled on their way between the driver and its own workers. Nothing
pickled is stored, and results travel as the tagged JSON that is recorded.
"""

import pickle
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tablevault.builders.context import CURRENT, CallContext, Then
from tablevault.builders.spec import Setup
from tablevault.engine.calls.attempt import Fault, Outcome, attempt, fault_of
from tablevault.engine.executors.base import Assignment
from tablevault.values.plain import UnstorableError, plain
from tablevault.values.text import printable

POLL = 0.025
"""How soon a waiting driver notices that the operation is halting, in seconds."""


class Worker:
    """Makes one builder's calls, one at a time. Its modules are loaded once."""

    def __init__(self, assignment: Assignment, vault: str | None, is_halting: Callable[[], bool]) -> None:
        self._assignment = assignment
        self._context = CallContext(vault, assignment.operation, is_halting)
        self._setup: Setup | None = None

    def load(self) -> str | None:
        """Gives the reason, if the function cannot be loaded here."""
        try:
            self._function, self._setup = self._assignment.load()
        except Exception as error:
            return fault_of(error).message
        return None

    def call(self, arguments: bytes, batch: int | None, folder: str) -> bytes:
        """Takes what `pack` gave, and gives what `unpack_outcome` takes."""
        self._context.folder = folder
        token = CURRENT.set(self._context)
        try:
            outcome = attempt(self._function, pickle.loads(arguments), batch, self._context)
        finally:
            CURRENT.reset(token)
            for stream in (sys.stdout, sys.stderr):  # a worker may be killed before it flushes
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
        causes = []
        for fault in _faults(outcome):
            causes.append(None if fault.cause is None else _Cause.of(fault.cause))
            fault.cause = None
        if outcome and outcome.report:
            outcome.report.detail = {name: _portable(item) for name, item in outcome.report.detail.items()}
        return pack((outcome, causes))

    def close(self) -> None:
        if self._setup:
            self._setup.cleanup.close()


def pack(value: Any) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


def unpack_outcome(data: bytes) -> Outcome | None:
    sent: tuple[Outcome | None, list[_Cause | None]] = pickle.loads(data)
    outcome, causes = sent
    for fault, cause in zip(_faults(outcome), causes, strict=True):
        fault.cause = cause.rebuilt() if cause else None
    return outcome


def now() -> int:
    return time.time_ns() // 1000


def failure(message: str, then: Then, start: int, batch: int | None) -> Outcome:
    """The outcome of a call whose worker gave none."""
    fault = Fault(printable(message), then)
    return Outcome(start, now() - start, [fault] * (batch or 1), None, fault)


def _faults(outcome: Outcome | None) -> list[Fault]:
    """Each fault once, though the rows of a batch share theirs."""
    found = [outcome.fault, *outcome.results] if outcome else []
    return list({id(each): each for each in found if isinstance(each, Fault)}.values())


def _portable(value: Any) -> Any:
    try:
        return plain(value)
    except UnstorableError:
        return repr(value)


@dataclass(frozen=True)
class _Cause:
    """A function's exception. Many do not survive pickling, such as those that a vault module defines."""

    pickled: bytes
    name: str
    base: type[BaseException]
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "_Cause":
        pickled, message = b"", ""
        with suppress(Exception):
            message = str(error)
            pickled = pack(error)
        base = next(
            kind
            for kind in type(error).__mro__
            if kind.__module__ == "builtins"
            and issubclass(kind, BaseException)
            and not issubclass(kind, BaseExceptionGroup | UnicodeError)  # these take more than a message
        )
        return cls(pickled, type(error).__name__, base, message)

    def rebuilt(self) -> BaseException:
        """The exception itself, or else one with its name, message and built-in base class."""
        with suppress(Exception):
            error = pickle.loads(self.pickled)
            if isinstance(error, BaseException) and str(error) == self.message:
                return error
        members = {"__module__": "builtins", "__str__": BaseException.__str__}
        kind: type[BaseException] = type(self.name, (self.base,), members)
        return kind(self.message)
