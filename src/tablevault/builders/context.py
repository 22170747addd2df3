"""What a running call can tell the engine, and ask of it."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

from tablevault.errors import ArgumentError, ProcessError

Then = Literal["retry", "wait", "fail_row", "fail_run", "pause"]


class CallError(Exception):
    """Raise this from a call to fail it without a traceback, and to say what follows.

    `retry` uses one of the builder's `retries`. `wait` tries again without using one; the call does
    its own waiting, with `wait()`. `fail_row` tries no more. `fail_run` fails the operation whatever
    `on_error` says, unless it was resumed: then, like `pause`, it pauses it. In a batch's list of results,
    one fails just its own row.
    """

    def __init__(self, message: str, then: Then = "retry") -> None:
        super().__init__(message)
        self.then: Then = then


class Halted(BaseException):
    """The operation is pausing or stopping, and this call was given up before it cost anything."""


@dataclass
class Report:
    """What one call said about itself."""

    cost: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    unpriced: bool = False
    model: str | None = None
    detail: dict[str, Any] = field(default_factory=dict)
    reads: list[Any] = field(default_factory=list)
    sites: dict[Any, int] = field(default_factory=dict)
    """How often each line of its code read a file or an environment variable."""
    wrote: bool = False
    timed_out: bool = False
    """A request got no answer in time, and may have been billed all the same."""
    reserved: float | None = None
    """USD that the budget counts for such a request."""
    again: dict[str, Any] | None = None
    """More arguments for the next try, if this one fails."""
    steps: list[tuple[str, int]] = field(default_factory=list)
    """The segment and the number of each step that it made or replayed."""
    taken: set[tuple[str, int]] = field(default_factory=set)
    """Its steps so far, each with its number among equal ones."""
    running: set[object] = field(default_factory=set)
    """The steps that have not ended."""


@dataclass
class CallContext:
    """One worker's view of the operation. It is set for as long as that worker makes calls."""

    vault: str | None
    """The vault's folder, unless this machine cannot reach it."""
    operation: str | None
    is_halting: Callable[[], bool]
    start_child: Callable[[], Any] = lambda: None
    """Gives what an execution inside this call needs of its parent."""
    folder: str = ""
    opened: Any = None
    """What `current_vault()` gives, once it has been asked."""
    pending: Report | None = None
    setup: Any = None
    """The builder's `Setup`."""
    outside: Any = None
    """Its `OutsideReads`."""
    log: Any = None
    """The `StepLog` of its steps, where they can be recorded."""
    task: Any = None
    """The rows and the keys of the running call."""
    path: str = ""
    """In a step: which one."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    began: int = 0
    """In microseconds."""

    @property
    def report(self) -> Report:
        if self.pending is None:
            self.pending = Report()
        return self.pending

    def take_report(self) -> Report | None:
        """The report of the call that just ended. Waits for the steps left running, as they are paid for."""
        while self.pending and self.pending.running:
            time.sleep(0.002)
        if self.outside and self.outside.sites:
            self.outside.finish(self)
        report, self.pending = self.pending, None
        if report:
            report.sites, report.taken = {}, set()
        return report


CURRENT: ContextVar[CallContext | None] = ContextVar("tablevault_call", default=None)


def current_call(name: str) -> CallContext:
    if (context := CURRENT.get()) is None:
        raise ProcessError(f"{name}() works only inside a function that a builder is running")
    return context


def report_usage(
    cost: float | None = None, input_tokens: int | None = None, output_tokens: int | None = None
) -> None:
    """Count a model call that the running function made by itself, in the ledger and the budget.

    `cost` is in USD. Several reports in one call add up, and they count even if the function then
    raises. Tokens with no cost make the cost unknown. Outside a builder this does nothing, so the
    function can be tried by itself.
    """
    for name, number in (("cost", cost), ("input_tokens", input_tokens), ("output_tokens", output_tokens)):
        is_number = isinstance(number, Real) or type(number).__name__ == "Decimal"
        if number is not None and not (is_number and math.isfinite(number) and 0 <= number < 2**62):
            raise ArgumentError(f"report_usage: {name} must be a number that is not negative, not {number!r}")
    if (context := CURRENT.get()) is None:
        return
    report = context.report
    if cost is None:
        report.unpriced = True
    else:
        report.cost = (report.cost or 0.0) + float(cost)
    if input_tokens is not None:
        report.input_tokens = (report.input_tokens or 0) + int(input_tokens)
    if output_tokens is not None:
        report.output_tokens = (report.output_tokens or 0) + int(output_tokens)


def record_detail(*, model: str | None = None, **detail: Any) -> None:
    """Keep more with the running call's record: the `model` that answered, the `request`, the `reply`."""
    report = current_call("record_detail").report
    report.model = model or report.model
    report.detail.update(detail)


def wait(seconds: float) -> None:
    """Sleep inside a call. A pause, a stop or Ctrl-C ends the call at once, with nothing recorded."""
    for left in time_left(seconds):
        time.sleep(min(left, 0.02))


def time_left(seconds: float) -> Iterator[float]:
    """The seconds left of a wait, until there are none. Raises `Halted` if the operation halts first."""
    is_halting = current_call("wait").is_halting
    deadline = time.monotonic() + seconds
    while not is_halting():
        if (left := deadline - time.monotonic()) <= 0:
            return
        yield left
    raise Halted
