"""Run a parser in another process, so that a file can take only so much memory and time.

The processes also let several threads read at once, which the GIL and PDFium would not. One is started
whenever none is free, and ends soon after the last file.
"""

import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tablevault.errors import ArgumentError, TableVaultWarning, warn
from tablevault.formats.limits import Allowance
from tablevault.store import system

T = TypeVar("T")

_POLL_SECONDS = 0.01
_IDLE_SECONDS = 2.0
_PATIENCE = 10
"""A parser that waits without computing gets this many times its seconds, as the machine may be busy."""

_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"


def run_isolated(name: str, allowance: Allowance, function: Callable[..., T], *arguments: Any) -> T:
    """The function's result, warnings and `ArgumentError`. `name` is the file's, for messages.

    Passing the allowance, a crash and any other exception raise `ArgumentError` too.
    """
    process = _POOL.take(allowance.kind)
    try:
        result, notices, refusal = process.ask(name, allowance, (name, function, arguments))
    except BaseException:
        process.end()
        raise
    _POOL.put_back(process, allowance)
    for notice in notices:
        warn(notice)
    if refusal is not None:
        raise refusal
    return result  # type: ignore[no-any-return]


def serve(descriptor: int) -> None:
    """The program of a reader process."""
    channel = Connection(system.join_driver(descriptor))
    with open(os.devnull, "w") as nothing:  # for what native parsers print about a damaged file
        os.dup2(nothing.fileno(), sys.stderr.fileno())
    with suppress(EOFError, OSError):
        while True:
            channel.send(_answer(*channel.recv()))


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


class _Process:
    def __init__(self, kind: str) -> None:
        import psutil

        self._child, self._channel = system.start_python(_PROGRAM)
        self._meter, self._gone = psutil.Process(self._child.pid), psutil.Error
        self.kind = kind
        self.idle_since = 0.0
        self.may_have_grown = False

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def usage(self) -> tuple[int, float]:
        """Its memory in bytes, and its processor time so far in seconds."""
        try:
            # On Windows, a virtual environment's Python only starts the real one.
            meters = [self._meter, *(self._meter.children() if sys.platform == "win32" else ())]
            return sum(m.memory_info().rss for m in meters), sum(sum(m.cpu_times()[:2]) for m in meters)
        except self._gone:
            return 0, 0.0

    def ask(self, name: str, allowance: Allowance, request: Any) -> Any:
        start, computed_before = time.monotonic(), None
        try:
            self._channel.send(request)
            while not self._channel.poll(_POLL_SECONDS):
                memory, computed = self.usage()
                computed_before = computed if computed_before is None else computed_before
                waited = time.monotonic() - start
                if memory > allowance.memory:
                    raise allowance.passed(name, f"{allowance.memory // 10**6:,} MB of memory")
                if max(min(computed - computed_before, waited), waited / _PATIENCE) > allowance.seconds:
                    raise allowance.passed(name, f"{allowance.seconds:,.0f} seconds")
            self.may_have_grown = computed_before is not None
            return self._channel.recv()
        except (EOFError, OSError):
            self.end()
            code = self._child.returncode
            how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise ArgumentError(f"{name} crashed its parser ({how}). It may be damaged.") from None

    def end(self) -> None:
        if self.is_alive():
            with suppress(OSError):
                system.kill_group(self._child.pid)
        self._child.wait()
        self.let_go()

    def let_go(self) -> None:
        self._channel.close()
        if self._child.stdin:
            self._child.stdin.close()


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._is_watched = False

    def take(self, kind: str) -> _Process:
        with self._lock:
            process = next((each for each in reversed(self._idle) if each.kind == kind), None)
            if process:
                self._idle.remove(process)
        if process and process.is_alive():
            return process
        if process:
            process.end()
        return _Process(kind)

    def put_back(self, process: _Process, allowance: Allowance) -> None:
        # Memory that one file left behind must not count against the next.
        if process.may_have_grown and process.usage()[0] > allowance.kept_memory:
            process.end()
            return
        with self._lock:
            process.idle_since = time.monotonic()
            self._idle.append(process)
            if not self._is_watched:
                threading.Thread(target=self._end_idle, name="tablevault-readers", daemon=True).start()
                self._is_watched = True

    def _end_idle(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS / 2)
            with self._lock:
                while self._idle and time.monotonic() - self._idle[0].idle_since > _IDLE_SECONDS:
                    self._idle.pop(0).end()
                if not self._idle:
                    self._is_watched = False
                    return

    def forget(self) -> None:
        """After a fork, the processes are the parent's."""
        for process in self._idle:
            process.let_go()
        self._lock, self._idle, self._is_watched = threading.Lock(), [], False


_POOL = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.forget)
