"""Make one call and say how it went. This is all that a worker does, wherever it runs."""

import asyncio
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from tablevault.builders.context import CallContext, CallError, Halted, Report, Then
from tablevault.errors import TableVaultError
from tablevault.values import tagged
from tablevault.values.plain import UnstorableError
from tablevault.values.records import Mutable
from tablevault.values.text import printable, shorten

_dump = msgspec.json.Encoder().encode
_ENGINE_PATHS = ("engine", "models", "builders/attempt", "builders/steps", "builders/loop")
_ENGINE = tuple(str(Path(__file__).parents[1] / each) for each in _ENGINE_PATHS)
"""Frames in these files are left out of a function's traceback."""
CALL_ERRORS = (Halted, Exception, SystemExit, asyncio.CancelledError)
"""What ends only the call that raises it. Anything else, such as Ctrl-C, ends the run."""


class Fault(Mutable):
    """Why a call, or one row of a batch, has no result."""

    message: str
    then: Then = "fail_row"
    trace: str = ""
    cause: BaseException | None = None
    raised: BaseException | None = None
    """The exception itself, in the process that made the call."""


class Outcome(Mutable):
    start: int
    duration: int
    results: list[bytes | Fault]
    """Each row's result as tagged JSON."""
    report: Report | None = None
    fault: Fault | None = None
    """Set when the whole call failed."""


def encode_result(result: Any) -> bytes | Fault:
    try:
        kind = type(result)
        if (kind is int and -(2**63) <= result < 2**63) or (kind is str and result.isascii()):
            return _dump(result)
        return tagged.encode(result)
    except UnstorableError as error:
        return Fault(f"its result cannot be stored: {error}")
    except Exception as error:  # raised by the value's own methods
        return Fault(f"its result cannot be stored: {error!r}", cause=error)


def now() -> int:
    return time.time_ns() // 1000


def attempt(
    function: Callable[..., Any], arguments: dict[str, Any], batch: int | None, context: CallContext
) -> Outcome | None:
    """One try. `batch` is the number of results due, or None for a single one. None if it was given up."""
    context.began, context.arguments = (start := now()), arguments
    try:
        return _success(function(**arguments), start, batch, context)
    except CALL_ERRORS as error:
        return outcome_of(error, start, batch, context)


async def attempt_async(
    function: Callable[..., Any], arguments: dict[str, Any], batch: int | None, context: CallContext
) -> Outcome | None:
    """As `attempt`, for an `async def` function."""
    context.began, context.arguments = (start := now()), arguments
    try:
        try:
            result = await function(**arguments)
        finally:
            while context.pending and context.pending.running:
                await asyncio.sleep(0.002)
        return _success(result, start, batch, context)
    except CALL_ERRORS as error:
        return outcome_of(error, start, batch, context)


def _success(result: Any, start: int, batch: int | None, context: CallContext) -> Outcome:
    results = [encode_result(result)] if batch is None else _encode_batch(result, batch)
    return Outcome(start, now() - start, results, context.take_report())


def outcome_of(error: BaseException, start: int, batch: int | None, context: CallContext) -> Outcome | None:
    """The outcome of a call that raised. None if it was given up before it reported a cost."""
    duration, report = now() - start, context.take_report()
    is_given_up = isinstance(error, Halted)
    if is_given_up and (report is None or report.cost is None):
        return None
    fault = Fault("it was given up as the operation halted") if is_given_up else fault_of(error)
    fault.raised = error
    return Outcome(start, duration, [fault] * (batch or 1), report, fault)


def _encode_batch(result: Any, count: int) -> list[bytes | Fault]:
    if hasattr(result, "to_dict") and hasattr(result, "columns"):
        result = result.to_dict("records")
    if isinstance(result, str | bytes | dict) or not hasattr(result, "__iter__"):
        message = f"a batch must give a list of {count} results, but it gave {shorten(result)}"
        raise CallError(message, "fail_row")
    if len(results := list(result)) != count:
        raise CallError(f"it gave {len(results)} results for a batch of {count} rows", "fail_row")
    return [fault_of(each) if isinstance(each, CallError) else encode_result(each) for each in results]


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, CallError):
        return Fault(printable(str(error)), error.then, cause=error.__cause__)
    stack = traceback.extract_tb(error.__traceback__)
    frames = [each for each in stack if not each.filename.startswith(_ENGINE)]
    message = traceback.format_exception_only(error)[-1].strip()
    if isinstance(error, TableVaultError):
        message = f"{type(error).__name__}: {error}"
    return Fault(printable(message), "retry", printable("".join(traceback.format_list(frames))), error)
