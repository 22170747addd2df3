"""The calls that differ between operating systems. `workers.py` has those for worker processes."""

import ctypes
import os
import sqlite3
import stat
import sys
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

_MANY_FILES = 64
_GET, _SET = "GetFileInformationByHandleEx", "SetFileInformationByHandle"


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0), 0o666)


def sync(paths: Collection[str | Path]) -> None:
    """Make these files, and these folders' entries, survive a power cut."""
    is_many = sys.platform == "linux" and len(paths) > _MANY_FILES
    for path in paths:
        if sys.platform == "win32":
            _sync_on_windows(path)
            continue
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if is_many and ctypes.CDLL(None).syncfs(descriptor) == 0:
                return  # one flush of the file system is far quicker than one for each file
            _flush(descriptor)
        finally:
            os.close(descriptor)


def _flush(descriptor: int) -> None:
    if sys.platform == "darwin":  # there, fsync leaves the data in the drive's own cache
        import fcntl

        with suppress(OSError):  # some network file systems lack it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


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
            if _delete_read_only(path):
                return
            os.chmod(path, stat.S_IWRITE)
        os.unlink(path)


def _delete_read_only(path: str | Path) -> bool:
    """On NTFS all of a file's links share its read-only flag, so delete one without clearing that.

    False where Windows or the file system is too old for it.
    """
    delete, the_link_itself, disposition_ex = 0x10000, 0x200000, 21
    even_if_read_only = ctypes.c_uint32(0x1 | 0x2 | 0x10)
    return _on_handle(_SET, path, delete, the_link_itself, disposition_ex, even_if_read_only)


def changed_ns(path: str | Path, status: os.stat_result) -> int:
    """When a file last changed, which an edit cannot hide. On Windows, `st_ctime` is when it was made."""
    if sys.platform != "win32":
        return status.st_ctime_ns
    read_attributes, basic_info, ticks_to_1970 = 0x80, 0, 116_444_736 * 10**9
    times = (ctypes.c_int64 * 5)()  # made, read, written, changed; FAT leaves the last at 0
    _on_handle(_GET, path, read_attributes, 0, basic_info, times)
    return int(times[3] - ticks_to_1970) * 100 if times[3] else status.st_mtime_ns


def _on_handle(function: str, path: str | Path, access: int, flags: int, kind: int, data: Any) -> bool:
    """Get or set one kind of information on a file in Windows. Says whether that worked."""
    if sys.platform != "win32":
        return False
    kernel, share_all, open_existing = ctypes.WinDLL("kernel32"), 0x7, 3
    kernel.CreateFileW.restype = ctypes.c_void_p
    opened = kernel.CreateFileW(str(path), access, share_all, None, open_existing, flags, None)
    if opened == ctypes.c_void_p(-1).value:
        return False
    handle = ctypes.c_void_p(opened)
    try:
        return bool(getattr(kernel, function)(handle, kind, ctypes.byref(data), ctypes.sizeof(data)))
    finally:
        kernel.CloseHandle(handle)


def replace(source: str | Path, target: str | Path) -> None:
    """As `os.replace`, also where the target is read-only."""
    if sys.platform == "win32" and not os.access(target, os.W_OK):
        unlink(target)
    os.replace(source, target)


def replace_database(source: Path, target: Path) -> None:
    """As `os.replace`. Windows refuses that while another connection is open, so SQLite then copies it."""
    try:
        os.replace(source, target)
    except PermissionError:
        with closing(sqlite3.connect(source)) as new, closing(sqlite3.connect(target)) as old:
            try:
                new.backup(old)
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorname not in ("SQLITE_NOTADB", "SQLITE_CORRUPT"):
                    raise
                os.truncate(target, 0)
                new.backup(old)
        os.unlink(source)


def sqlite_uri(path: PurePath) -> str:
    """SQLite refuses a host in a URI, so a network share's goes into the path: `file:////host/share`."""
    posix = path.as_posix()
    return f"file://{quote(os.fsencode(posix if posix.startswith('/') else f'/{posix}'), safe='/:')}"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
