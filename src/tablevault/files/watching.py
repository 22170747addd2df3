"""List the outside files that a built-in function reads, and tell later whether they changed."""

import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tablevault.errors import ArgumentError
from tablevault.store import disk
from tablevault.store.layout import is_vault
from tablevault.store.records import Watched
from tablevault.text.globs import any_glob

_FINE_TICK, _COARSE_TICK = 0.02, 2.0


@dataclass(frozen=True)
class Watch:
    path: str
    folder: bool = False
    patterns: tuple[str, ...] = ()
    recursive: bool = False


def folder_patterns(
    extension: str | Sequence[str] | None, glob: str | Sequence[str] | None
) -> tuple[str, ...]:
    if extension and glob:
        raise ArgumentError("give either extension or glob")
    given = extension or glob or ()
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"extension and glob take text or a list of text, not {given!r}")
    return tuple(f"*.{item.lstrip('*.')}" if extension else item for item in items)


def list_files(watch: Watch) -> dict[str, str]:
    """The path of each file, by its name relative to the folder, in order of those names."""
    if not os.path.exists(watch.path):
        kind = "folder" if watch.folder else "file"
        raise ArgumentError(f"there is no {kind} {watch.path}; if it has moved, give its new place")
    if os.path.isdir(watch.path) != watch.folder:
        raise ArgumentError(f"{watch.path} is not a {'folder' if watch.folder else 'file'}")
    if not watch.folder:
        return {"": watch.path}
    found = sorted(_walk(watch.path, "", watch.recursive))
    if not watch.patterns:
        return dict(found)
    wanted = any_glob(watch.patterns)
    return {name: path for name, path in found if wanted.fullmatch(name)}


def _walk(folder: str, prefix: str, recursive: bool) -> Iterator[tuple[str, str]]:
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise ArgumentError(f"cannot list the folder {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith((".", "~$")) or entry.name in ("Thumbs.db", "desktop.ini", "__MACOSX"):
            continue
        if entry.is_dir():
            if recursive and not entry.is_symlink() and not is_vault(entry.path):
                yield from _walk(entry.path, f"{prefix}{entry.name}/", True)
        elif entry.is_file() or entry.is_symlink():
            yield prefix + entry.name, entry.path


def _stamp(files: dict[str, str]) -> tuple[str, int]:
    """A hash of the files' names, sizes and times, and the latest of those times."""
    facts, newest = [], 0
    for name, path in files.items():
        try:
            status = os.stat(path)
        except OSError:
            facts.append(name)
            continue
        facts.append(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}")
        newest = max(newest, status.st_ctime_ns)
    return hashlib.sha256(os.fsencode("\n".join(facts))).hexdigest(), newest


def _checksum(files: dict[str, str]) -> str:
    """One file's SHA-256, or for a folder that of its names and their files' checksums."""
    sums = {}
    for name, path in files.items():
        try:
            sums[name] = disk.checksum(path) if os.path.isfile(path) else "unreadable"
        except OSError:
            sums[name] = "unreadable"
    if "" in sums:
        return sums[""]
    return hashlib.sha256(
        os.fsencode("".join(f"{sum_}  {name}\n" for name, sum_ in sums.items()))
    ).hexdigest()


def observe(watch: Watch) -> Watched:
    files = list_files(watch)
    stamp, newest = _stamp(files)
    # A second edit within the file system's clock tick would leave the stamp as it is, so let the tick pass.
    tick = _FINE_TICK if newest % 10**9 else _COARSE_TICK
    time.sleep(min(tick, max(0.0, tick - (time.time_ns() - newest) / 1e9)))
    return Watched(
        builder="",
        path=watch.path,
        folder=watch.folder,
        patterns=watch.patterns,
        recursive=watch.recursive,
        checksum=_checksum(files),
        stamp=stamp,
    )


def has_changed(then: Watched, path: str) -> bool:
    """Whether the content at `path` differs now. Raises `ArgumentError` if it is gone."""
    files = list_files(Watch(path, then.folder, then.patterns, then.recursive))
    return _stamp(files)[0] != then.stamp and _checksum(files) != then.checksum
