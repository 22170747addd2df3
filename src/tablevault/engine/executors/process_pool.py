"""Make calls in worker processes on this machine, for functions that keep a core busy."""

import signal
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tablevault.builders.context import CallContext
from tablevault.engine.calls.attempt import Outcome
from tablevault.engine.executors.base import Assignment, Executor
from tablevault.engine.executors.process_worker import HALT, LEAVE
from tablevault.engine.executors.worker import POLL, failure, now, pack, unpack_outcome
from tablevault.store import system

_GRACE = 5.0
"""Seconds that idle workers get to run their exit handlers."""

# Unlike multiprocessing, this neither forks a process that has threads nor runs the user's script again.
_PROGRAM = """\
import sys
descriptor, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from tablevault.engine.executors.process_worker import main
main(int(descriptor))
"""


class _Gone(Exception):
    """A worker ended. The message says how."""


class _Process:
    def __init__(self) -> None:
        self._child, self._channel = system.start_python(_PROGRAM)
        self.is_loaded = False

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: Any, is_halting: Callable[[], bool]) -> Any:
        is_told = False
        try:
            self._channel.send(request)
            while not self._channel.poll(POLL):
                # Its own child may hold the channel open.
                if not self.is_alive() and not self._channel.poll():
                    raise EOFError
                if not is_told and is_halting():
                    self._channel.send(HALT)
                    is_told = True
            return self._channel.recv()
        except (EOFError, OSError):
            self.end(_GRACE)
            code = self._child.returncode
            raise _Gone(
                f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
            ) from None

    def dismiss(self) -> None:
        with suppress(OSError):
            self._channel.send(LEAVE)

    def end(self, grace: float = 0.0) -> None:
        try:
            self._child.wait(grace)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                system.kill_group(self._child.pid)
            self._child.wait()

    def release(self) -> None:
        """Only the thread that is using a worker may close its channel."""
        self.end()
        self._channel.close()
        if self._child.stdin:
            self._child.stdin.close()


class ProcessExecutor(Executor):
    """Workers start as they are needed, and each loads the builder's modules once."""

    def __init__(self, assignment: Assignment) -> None:
        self.workers = assignment.workers or system.usable_cores()
        self._assignment = assignment
        self._lock = threading.Lock()
        self._idle: list[_Process] = []
        self._busy: set[_Process] = set()
        self._is_closed = False

    def attempt(self, arguments: dict[str, Any], batch: int | None, context: CallContext) -> Outcome | None:
        start = now()
        try:
            process = self._take()
        except OSError as error:
            return failure(
                f"a worker process could not start: {error}; try a lower nthreads", "fail_run", start, batch
            )
        if process is None:
            return None
        is_reusable = False
        try:
            if not process.is_loaded and (why := process.ask(self._assignment, context.is_halting)):
                return failure(
                    f"a worker process could not load the function: {why}", "fail_run", start, batch
                )
            process.is_loaded = True
            request = pack(arguments), batch, context.folder
            reply = None if context.is_halting() else process.ask(request, context.is_halting)
            is_reusable = True
            return None if reply is None else unpack_outcome(reply)
        except _Gone as how:
            if self._is_closed:
                return None
            if not process.is_loaded:
                return failure(f"a worker process ended with {how} as it started", "fail_run", start, batch)
            return failure(f"its worker process ended with {how}", "retry", start, batch)
        finally:
            self._put_back(process, is_reusable)

    def _take(self) -> _Process | None:
        with self._lock:
            if self._is_closed:
                return None
            while self._idle and not self._idle[-1].is_alive():
                self._idle.pop().release()
            process = self._idle.pop() if self._idle else _Process()
            self._busy.add(process)
            return process

    def _put_back(self, process: _Process, is_reusable: bool) -> None:
        with self._lock:
            self._busy.remove(process)
            if is_reusable and not self._is_closed:
                self._idle.append(process)
                return
        process.release()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            idle, busy, self._idle = self._idle, list(self._busy), []
        try:
            for process in busy:
                process.end()
            for process in idle:
                process.dismiss()
            deadline = time.monotonic() + _GRACE
            for process in idle:
                process.end(max(0.0, deadline - time.monotonic()))
        finally:
            for process in idle:
                process.release()
