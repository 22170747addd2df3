"""Every call that differs between operating systems."""

import ctypes
import os
import signal
import socket
import stat
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_MANY_FILES = 64


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0), 0o666)


def sync(paths: Collection[str | Path]) -> None:
    """Make these files, and these folders' entries, survive a power cut."""
    if sys.platform == "linux" and len(paths) > _MANY_FILES:
        descriptor = os.open(next(iter(paths)), os.O_RDONLY)
        try:  # one flush of the file system is far quicker than one for each file
            if ctypes.CDLL(None).syncfs(descriptor) == 0:
                return
        finally:
            os.close(descriptor)
    for path in paths:
        if sys.platform == "win32":
            _sync_on_windows(path)
            continue
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sync_on_windows(path: str | Path) -> None:
    """Windows flushes only a file that is open for writing, and no folder."""
    mode = os.stat(path).st_mode
    if stat.S_ISREG(mode):
        os.chmod(path, mode | stat.S_IWRITE)
        with open(path, "rb+") as file:
            os.fsync(file.fileno())
        os.chmod(path, mode)


def unlink(path: str | Path) -> None:
    """Remove a file if it is there, even a read-only one."""
    with suppress(FileNotFoundError):
        if sys.platform == "win32":
            os.chmod(path, stat.S_IWRITE)
        os.unlink(path)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_worker(command: list[str], channel: socket.socket) -> "subprocess.Popen[bytes]":
    """Start a process that takes `channel` with `join_driver`. Its standard input is its lifeline."""
    child = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        pass_fds=() if sys.platform == "win32" else (channel.fileno(),),
        start_new_session=True,  # out of reach of the terminal's Ctrl-C, from its first instruction
    )
    if sys.platform == "win32":
        with child.stdin as pipe:
            pipe.write(channel.share(child.pid))
    return child


def join_driver(descriptor: int) -> int:
    """In a worker: give the channel's descriptor, and leave Ctrl-C to the driver.

    On Linux the kernel ends this process and those it started when the lifeline closes, even while
    C code holds the GIL.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "win32":
        descriptor = socket.fromshare(sys.stdin.buffer.read()).detach()
    else:
        os.set_inheritable(descriptor, False)
    if sys.platform == "linux":
        import fcntl

        lifeline = os.dup(0)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    return descriptor


def kill_group(leader: int) -> None:
    """End a worker, with the processes that its function started."""
    if sys.platform == "win32":
        os.kill(leader, signal.SIGTERM)
    else:
        os.killpg(leader, signal.SIGKILL)
