"""Run a parser in another process, so that a file can take only so much memory and time.

The processes also let several threads read at once, which the GIL and PDFium would not. One is started
whenever none is free, and ends soon after the last file.
"""

import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from tablevault.errors import ArgumentError, TableVaultWarning, warn
from tablevault.formats.limits import Allowance
from tablevault.store.workers import Driver, WorkerEndedError, WorkerPool

T = TypeVar("T")

_POLL_SECONDS = 0.01
_PATIENCE = 10
"""A parser that waits without computing gets this many times its seconds, as the machine may be busy."""

_POOL = WorkerPool(__name__, idle_seconds=2.0)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.forget)


def run_isolated(name: str, allowance: Allowance, function: Callable[..., T], *arguments: Any) -> T:
    """The function's result, warnings and `ArgumentError`. `name` is the file's, for messages.

    Passing the allowance, a crash and any other exception raise `ArgumentError` too.
    """
    process = _POOL.take(allowance.kind)
    assert process is not None  # this pool is never closed
    start, computed_before, is_reusable = time.monotonic(), None, False

    def check_limits() -> None:
        nonlocal computed_before
        memory, computed = _usage(process.pid)
        computed_before = computed if computed_before is None else computed_before
        waited = time.monotonic() - start
        if memory > allowance.memory:
            raise allowance.passed(name, f"{allowance.memory // 10**6:,} MB of memory")
        if max(min(computed - computed_before, waited), waited / _PATIENCE) > allowance.seconds:
            raise allowance.passed(name, f"{allowance.seconds:,.0f} seconds")

    try:
        result, notices, refusal = process.ask((name, function, arguments), _POLL_SECONDS, check_limits)
        # Memory that one file left behind must not count against the next. A very quick one left little.
        is_reusable = computed_before is None or _usage(process.pid)[0] <= allowance.kept_memory
    except WorkerEndedError as ended:
        how = signal.strsignal(-ended.code) if ended.code < 0 else ended
        raise ArgumentError(f"{name} crashed its parser ({how}). It may be damaged.") from None
    finally:
        _POOL.put_back(process, is_reusable)
    for notice in notices:
        warn(notice)
    if refusal is not None:
        raise refusal
    return result  # type: ignore[no-any-return]


def _usage(pid: int) -> tuple[int, float]:
    """A worker's memory in bytes, and its processor time so far in seconds."""
    import psutil

    try:
        worker = psutil.Process(pid)
        return worker.memory_info().rss, sum(worker.cpu_times()[:2])
    except psutil.Error:
        return 0, 0.0


def serve(driver: Driver) -> None:
    """In a worker process: run each parser that is asked for."""
    with open(os.devnull, "wb") as nothing:  # for what native parsers print about a damaged file
        os.dup2(nothing.fileno(), sys.stderr.fileno())
    for request in driver.requests():
        driver.reply(_answer(*request))


def _answer(name: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    result = refusal = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TableVaultWarning)
        try:
            result = function(*arguments)
        except ArgumentError as error:
            refusal = error
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            refusal = ArgumentError(f"{name} cannot be read: its parser failed with {cause}")
    return result, [str(each.message) for each in caught if each.category is TableVaultWarning], refusal
