"""Make one call and say how it went. This is all that a worker does, wherever it runs."""

import asyncio
import inspect
import threading
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tablevault import engine
from tablevault.builders.context import CallContext, CallError, Halted, Report, Then
from tablevault.errors import TableVaultError
from tablevault.values import tagged
from tablevault.values.plain import UnstorableError
from tablevault.values.text import printable, shorten

_dump = msgspec.json.Encoder().encode
_ENGINE = str(Path(engine.__file__).parent)
"""Frames in this folder are left out of a function's traceback."""
CALL_ERRORS = (Halted, Exception, SystemExit, asyncio.CancelledError)
"""What ends only the call that raises it. Anything else, such as Ctrl-C, ends the run."""


@dataclass(slots=True)
class Fault:
    """Why a call, or one row of a batch, has no result."""

    message: str
    then: Then = "fail_row"
    trace: str = ""
    cause: BaseException | None = None


@dataclass(slots=True)
class Outcome:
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
    start = now()
    try:
        result = function(**arguments)
        results = [encode_result(result)] if batch is None else _encode_batch(result, batch)
    except CALL_ERRORS as error:
        return outcome_of(error, start, batch, context)
    report, context.pending = context.pending, None
    return Outcome(start, now() - start, results, report)


def outcome_of(error: BaseException, start: int, batch: int | None, context: CallContext) -> Outcome | None:
    """Of a call that raised. None if it was given up before it reported a cost."""
    duration, report, context.pending = now() - start, context.pending, None
    is_given_up = isinstance(error, Halted)
    if is_given_up and (report is None or report.cost is None):
        return None
    fault = Fault("it was given up as the operation halted") if is_given_up else fault_of(error)
    return Outcome(start, duration, [fault] * (batch or 1), report, fault)


def _encode_batch(result: Any, count: int) -> list[bytes | Fault]:
    if hasattr(result, "to_dict") and hasattr(result, "columns"):
        result = result.to_dict("records")
    if isinstance(result, str | bytes | dict) or not hasattr(result, "__iter__"):
        message = f"a batch must give a list of {count} results, but it gave {shorten(result)}"
        raise CallError(message, "fail_row")
    results = list(result)
    if len(results) != count:
        raise CallError(f"it gave {len(results)} results for a batch of {count} rows", "fail_row")
    return [fault_of(each) if isinstance(each, CallError) else encode_result(each) for each in results]


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, CallError):
        return Fault(printable(str(error)), error.then, cause=error.__cause__)
    frames = [
        each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_ENGINE)
    ]
    message = traceback.format_exception_only(error)[-1].strip()
    if isinstance(error, TableVaultError):
        message = f"{type(error).__name__}: {error}"
    return Fault(printable(message), "retry", printable("".join(traceback.format_list(frames))), error)


class Loop:
    """An event loop on its own thread, so that `async def` works whatever loop the caller is in."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def blocking(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with any awaitable that it gives awaited, and any async generator made plain."""

        def call(**arguments: Any) -> Any:
            return self.awaited(function(**arguments))

        return call

    def awaited(self, result: Any) -> Any:
        if type(result) is str:
            return result
        if inspect.isasyncgen(result):
            return self._items(result)
        return self._await(result) if hasattr(result, "__await__") else result

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        # A bare lock wakes the caller sooner than a future, whose result takes another turn of the loop.
        done, ending = threading.Lock(), list[Any]()

        async def guarded() -> None:
            try:
                ending.extend((await awaitable, None))
            except BaseException as error:  # SystemExit and its like would end the loop
                ending.extend((None, error))
            done.release()

        done.acquire()
        loop = self._loop or self._started()
        tasks = list[Any]()  # the loop keeps only a weak reference to a task
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(guarded())))
        done.acquire()
        result, error = ending
        if error is not None:
            raise error
        return result

    def _items(self, items: AsyncIterator[Any]) -> Iterator[Any]:
        end = object()
        while (item := self._await(anext(items, end))) is not end:
            yield item

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._serve, name="tablevault-async", daemon=True).start()
            return self._loop

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=self._started) as runner:
            runner.get_loop().run_forever()

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
