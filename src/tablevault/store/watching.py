"""The files outside the vault that an instance read: list them, find them again, and tell if they changed."""

import hashlib
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from fnmatch import translate
from functools import lru_cache
from pathlib import Path

from tablevault.errors import ArgumentError, FormatError
from tablevault.store import descriptions, disk, system
from tablevault.store.layout import Layout, is_vault
from tablevault.store.names import Names
from tablevault.store.records import InstanceInfo, VaultInfo, Watched

_FINE_TICK, _COARSE_TICK = 0.02, 2.0


@dataclass(frozen=True)
class Watch:
    path: str
    folder: bool = False
    patterns: tuple[str, ...] = ()
    recursive: bool = False
    files: tuple[str, ...] = ()
    """If given, only these count: paths from the folder, or patterns."""

    @property
    def has_pattern(self) -> bool:
        patterns = filter(is_pattern, self.files)
        return any(not os.path.exists(os.path.join(self.path, each)) for each in patterns)


class GoneError(ArgumentError):
    """What is watched is not there."""


def is_pattern(path: str) -> bool:
    return not set(path).isdisjoint("*?[")


def is_deep(pattern: str) -> bool:
    """Whether a pattern that starts at a folder reaches into its sub-folders."""
    return "/" in pattern or "**" in pattern


def split_pattern(path: str) -> tuple[str, str]:
    """The folder in which a pattern starts, and the rest. A folder that is there is never a pattern."""
    top, rest = os.path.split(path)
    while is_pattern(top) and not os.path.isdir(top):
        top, name = os.path.split(top)
        rest = f"{name}/{rest}"
    return top, rest


def folder_patterns(extension: Names, glob: Names) -> tuple[str, ...]:
    if extension and glob:
        raise ArgumentError("give either extension or glob")
    given = extension or glob or ()
    items = [given] if isinstance(given, str) else given
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"extension and glob take text or a list of text, not {given!r}")
    return tuple(f"*.{item.lstrip('*.')}" if extension else item for item in items)


def list_files(watch: Watch) -> dict[str, str]:
    """The path of each file, by its name relative to the folder, in order of those names."""
    kind = "folder" if watch.folder else "file"
    if not os.path.exists(watch.path):
        raise GoneError(f"there is no {kind} {watch.path}; if it has moved, give its new place")
    if os.path.isdir(watch.path) != watch.folder:
        raise ArgumentError(f"{watch.path} is not a {kind}")
    if not watch.folder:
        return {"": watch.path}
    if watch.files:
        paths = (path for each in watch.files for path in _matches(watch.path, each))
        return {os.path.relpath(path, watch.path).replace(os.sep, "/"): path for path in paths}
    found = sorted(_walk(watch.path, "", watch.recursive))
    if not watch.patterns:
        return dict(found)
    wanted = any_glob(watch.patterns)
    return {name: path for name, path in found if wanted.fullmatch(name)}


def _matches(folder: str, name: str) -> Iterable[str]:
    if os.path.exists(path := os.path.normpath(os.path.join(folder, name))) or not is_pattern(name):
        return list_files(Watch(path)).values()
    top, rest = split_pattern(path)
    if not (found := list_files(Watch(top, True, (f"./{rest}",), is_deep(rest)))):
        raise GoneError(f"no file matches {path}")
    return found.values()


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
        changed = system.changed_ns(path, status)
        facts.append(f"{name}\0{status.st_size}\0{status.st_mtime_ns}\0{changed}")
        newest = max(newest, changed)
    return hashlib.sha256(os.fsencode("\n".join(facts))).hexdigest(), newest


def _file_checksum(path: str) -> str:
    try:
        return disk.checksum(path) if os.path.isfile(path) else "unreadable"
    except OSError:
        return "unreadable"


@lru_cache(maxsize=1)
def _hashed(watch: Watch, stamp: str) -> Mapping[str, tuple[str, str]]:
    """The last is kept, as an ingest follows the check that found its files changed."""
    return {name: (path, _file_checksum(path)) for name, path in list_files(watch).items()}


def survey(watch: Watch) -> tuple[Watched, Mapping[str, tuple[str, str]]]:
    """The files as they are now, and the path and checksum of each by its name."""
    return _surveyed(watch, *_stamp(list_files(watch)))


def _surveyed(watch: Watch, stamp: str, newest: int) -> tuple[Watched, Mapping[str, tuple[str, str]]]:
    # A second edit within the file system's clock tick would leave the stamp as it is, so let the tick pass.
    tick = _FINE_TICK if newest % 10**9 else _COARSE_TICK
    time.sleep(min(tick, max(0.0, tick - (time.time_ns() - newest) / 1e9)))
    files = _hashed(watch, stamp)
    # One file's SHA-256, or for a folder that of its names and their files' checksums.
    listing = os.fsencode("".join(f"{sum_}  {name}\n" for name, (_, sum_) in files.items()))
    checksum = files[""][1] if "" in files else hashlib.sha256(listing).hexdigest()
    return Watched(builder="", checksum=checksum, stamp=stamp, **asdict(watch)), files


def observe(watch: Watch) -> Watched:
    return survey(watch)[0]


def has_changed(then: Watched, path: str) -> bool:
    """Whether the content at `path` differs now. Raises `ArgumentError` if it is gone."""
    if then.query:  # a database is asked only by an execution
        return False
    watch = Watch(path, then.folder, then.patterns, then.recursive, then.files)
    stamp, newest = _stamp(list_files(watch))
    return stamp != then.stamp and _surveyed(watch, stamp, newest)[0].checksum != then.checksum


def any_glob(globs: Iterable[str]) -> re.Pattern[str]:
    """Its `fullmatch` tells whether a relative path matches one of the patterns, in any case."""
    return re.compile("|".join(map(_pattern, globs)), re.I)


def _pattern(glob: str) -> str:
    """`*` stays within a folder and `**` crosses them. With no `/`, a name matches at any depth."""
    parts = glob.removeprefix("./").split("/") if "/" in glob else ["**", glob]
    parts = [*parts, "*"] if parts[-1] == "**" else parts
    pattern = ""
    for number, part in enumerate(parts, 1):
        if part == "**":
            pattern += "(?:[^/]+/)*"
        else:
            pieces = (re.sub(r"\\[Zz]$", "", translate(piece)) for piece in part.split("*"))
            pattern += "[^/]*".join(pieces) + ("/" if number < len(parts) else "")
    return f"(?:{pattern})"


def ways_from_vault(layout: Layout, info: InstanceInfo) -> dict[str, str]:
    """What an instance stores as `outside`."""
    own_code = (path for each in info.builders if each.own_code for path in each.own_code.folders)
    paths, ways = [info.working_directory or "", *(each.path for each in info.sources), *own_code], {}
    for path in filter(os.path.isabs, paths):
        with suppress(ValueError):  # on Windows, there is no way to another drive
            resolved = Path(path).parent.resolve() / Path(path).name
            ways[path] = Path(os.path.relpath(resolved, layout.root)).as_posix()
    return ways


def locate(layout: Layout, info: InstanceInfo, stored: str) -> str:
    """Where a path that an instance stored is now. One that moved along with the vault is found there."""
    path = os.path.normpath(layout.root / stored)
    way = (info.outside or {}).get(stored)
    moved = os.path.normpath(layout.root / way) if way else _beside_this_copy(layout, Path(path))
    if moved is None or not os.path.exists(moved):
        return path
    return path if os.path.exists(path) and os.path.samefile(path, moved) else moved


def _beside_this_copy(layout: Layout, path: Path) -> str | None:
    """The first release stored no way from the vault. Look around the path for the vault's original."""
    for project in layout.root.parents:
        if path.is_relative_to(project):
            break
        for original in path.parents:
            twin = Layout(original / layout.root.relative_to(project))
            with suppress(OSError, FormatError):
                if is_vault(twin.root) and _identity(twin) == _identity(layout):
                    return str(project / path.relative_to(original))
    return None


def _identity(layout: Layout) -> VaultInfo:
    """The same for a vault and its copies, also once one of them is upgraded."""
    return descriptions.load(layout.description, VaultInfo).but(format=0)
