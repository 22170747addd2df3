"""Every call that differs between operating systems."""

import ctypes
import os
import signal
import stat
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


def ignore_interrupts() -> None:
    """Leave Ctrl-C, which a terminal sends to every process, to the process that started this one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
