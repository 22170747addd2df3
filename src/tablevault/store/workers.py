"""Start, ask, pool and end worker processes. Each runs the function `serve(driver)` of one module.

A worker's standard input is its lifeline, which closes when the driver dies. No worker outlives that.
"""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

GRACE = 5.0
"""Seconds that idle workers get to clean up."""
_HALT, _LEAVE = b"halt", b"leave"

# Unlike multiprocessing, this neither forks a process that has threads nor runs the user's script again.
_PROGRAM = f"""\
import sys
descriptor, module, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from {__name__} import Driver
Driver(int(descriptor)).serve(module)
"""


class WorkerEndedError(Exception):
    """A worker ended before it replied. A negative `code` is a signal's number."""

    def __init__(self, code: int) -> None:
        super().__init__(f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}")
        self.code = code


class WorkerProcess:
    """The driver's side of one worker."""

    def __init__(self, module: str, kind: str) -> None:
        self.kind, self.replies, self.idle_since = kind, 0, 0.0
        near, far = socket.socketpair()
        with near, far:
            near.setblocking(True)
            far.setblocking(True)
            path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            self._child = _start(["-c", _PROGRAM, str(far.fileno()), module, *path], far)
            self.pid = self._child.pid
            self._channel = Connection(near.detach())

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def ask(self, request: Any, seconds: float, should_halt: Callable[[], bool | None]) -> Any:
        """The reply. While waiting, this calls `should_halt` every `seconds`, which may also raise."""
        is_told = False
        try:
            self._channel.send(request)
            while not self._channel.poll(seconds):
                # The worker's own child may hold the channel open.
                if not self.is_alive() and not self._channel.poll():
                    raise EOFError
                if not is_told and should_halt():
                    self._channel.send_bytes(_HALT)
                    is_told = True
            reply = self._channel.recv()
        except (EOFError, OSError):
            self.end(GRACE)
            raise WorkerEndedError(self._child.returncode) from None
        self.replies += 1
        return reply

    def dismiss(self) -> None:
        with suppress(OSError):
            self._channel.send_bytes(_LEAVE)

    def end(self, grace: float = 0.0) -> None:
        try:
            self._child.wait(grace)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                _kill_group(self.pid)
            self._child.wait()

    def disconnect(self) -> None:
        """Only the thread that is using a worker may close its channel."""
        self._channel.close()
        if self._child.stdin:
            self._child.stdin.close()

    def release(self) -> None:
        self.end()
        self.disconnect()


class WorkerPool:
    """Starts a worker for `module` whenever none is free. With `idle_seconds`, an unused one then ends."""

    def __init__(self, module: str, idle_seconds: float = 0.0) -> None:
        self._module, self._idle_seconds = module, idle_seconds
        self._lock = threading.Lock()
        self._idle: list[WorkerProcess] = []
        self._busy: set[WorkerProcess] = set()
        self._is_watched = self.is_closed = False

    def take(self, kind: str = "") -> WorkerProcess | None:
        """A worker that has served no other `kind`, or None if the pool is closed. Raises `OSError`."""
        with self._lock:
            if self.is_closed:
                return None
            for process in [each for each in reversed(self._idle) if each.kind == kind]:
                self._idle.remove(process)
                if process.is_alive():
                    break
                process.release()
            else:
                process = WorkerProcess(self._module, kind)
            self._busy.add(process)
            return process

    def put_back(self, process: WorkerProcess, is_reusable: bool) -> None:
        with self._lock:
            self._busy.remove(process)
            if is_reusable and not self.is_closed:
                process.idle_since = time.monotonic()
                self._idle.append(process)
                if self._idle_seconds and not self._is_watched:
                    threading.Thread(target=self._end_idle, name="tablevault-workers", daemon=True).start()
                    self._is_watched = True
                return
        process.release()

    def _end_idle(self) -> None:
        while True:
            time.sleep(self._idle_seconds / 2)
            with self._lock:
                while self._idle and time.monotonic() - self._idle[0].idle_since > self._idle_seconds:
                    self._idle.pop(0).release()
                if not self._idle:
                    self._is_watched = False
                    return

    def close(self) -> None:
        """Kill the busy workers, and let the idle ones run their exit handlers."""
        with self._lock:
            self.is_closed = True
            idle, busy, self._idle = self._idle, list(self._busy), []
        try:
            for process in busy:
                process.end()
            for process in idle:
                process.dismiss()
            deadline = time.monotonic() + GRACE
            for process in idle:
                process.end(max(0.0, deadline - time.monotonic()))
        finally:
            for process in idle:
                process.release()

    def forget(self) -> None:
        """Call this in a forked child, since the workers are the parent's."""
        for process in self._idle:
            process.disconnect()
        self._lock, self._idle, self._is_watched = threading.Lock(), [], False


class Driver:
    """A worker's side of the channel."""

    def __init__(self, descriptor: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver
        if sys.platform == "win32":
            descriptor = socket.fromshare(sys.stdin.buffer.read()).detach()
        else:
            os.set_inheritable(descriptor, False)
        _hold_lifeline()
        self._channel = Connection(descriptor)
        self._inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.halting = threading.Event()

    def serve(self, module: str) -> None:
        """Importing the module takes a while, so it waits until the driver's death would be noticed."""
        threading.Thread(target=self._listen, daemon=True).start()
        import_module(module).serve(self)

    def requests(self) -> Iterator[Any]:
        """Each request, until the worker is dismissed. Each needs one `reply`."""
        return map(pickle.loads, iter(self._inbox.get, _LEAVE))

    def reply(self, value: Any) -> None:
        self._channel.send(value)

    def _listen(self) -> None:
        try:
            while True:
                if (message := self._channel.recv_bytes()) == _HALT:
                    self.halting.set()
                else:
                    self._inbox.put(message)
        finally:
            _kill_group(os.getpid())


def _hold_lifeline() -> None:
    """Have Linux kill this process group when the lifeline closes, even while C code holds the GIL."""
    if sys.platform == "linux":
        import fcntl

        lifeline = os.dup(0)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)


def _start(arguments: list[str], channel: socket.socket) -> "subprocess.Popen[bytes]":
    """A Python that has `channel`, out of reach of the terminal's Ctrl-C from its first instruction."""
    command, pipe = [sys.executable, *arguments], subprocess.PIPE
    if sys.platform != "win32":
        return subprocess.Popen(command, stdin=pipe, pass_fds=[channel.fileno()], start_new_session=True)
    # A virtual environment's python.exe only starts the real one, which has another process id.
    python, flags = sys._base_executable, subprocess.CREATE_NEW_PROCESS_GROUP
    environment = {**os.environ, "__PYVENV_LAUNCHER__": sys.executable}
    child = subprocess.Popen(command, stdin=pipe, executable=python, env=environment, creationflags=flags)
    with child.stdin:
        child.stdin.write(channel.share(child.pid))
    return child


def _kill_group(leader: int) -> None:
    """End a worker, with the processes that its function started."""
    if sys.platform == "win32":
        import psutil

        with suppress(psutil.Error):
            for child in psutil.Process(leader).children(recursive=True):
                child.kill()
        os.kill(leader, signal.SIGTERM)
    else:
        os.killpg(leader, signal.SIGKILL)
