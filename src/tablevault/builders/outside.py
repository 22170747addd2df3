"""Notice the files and environment variables that users' code reads by itself, and tell if they changed.

They become recorded reads of the call, like those through `current_vault()`. Only hashes are kept.
"""

import json
import os
import re
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec
import numpy as np

from tablevault.builders.context import CURRENT, CallContext
from tablevault.builders.loop import carry_calls_into_threads
from tablevault.store import disk, system
from tablevault.store.calls import Origins, read_calls
from tablevault.store.records import RecordedRead
from tablevault.values import hashing
from tablevault.values.records import Mutable

FILE, VARIABLE = "open", "environ"
"""The `method` of such a read."""

_CREDENTIAL = re.compile(
    r"(?i)(?<![a-z])(\w*KEY|TOKEN|SECRETS?|PASS(WORD|WD)?|CREDENTIALS?|AUTH|DSN)(?![a-z])|://[^/\s]*:[^/\s]*@"
)
_CREDENTIAL_FILE = re.compile(
    r"(.*[_.-])?(api_?key|token|secrets?|credentials?)(\.\w+)?|.*\.(pem|key)|\.netrc", re.I
)
_NOT_DATA = {"site-packages", "dist-packages", "__pycache__", ".cache", "Caches"}
_SYSTEM = ("/proc", "/sys", "/etc", "/run", "/System", "/Library")
_LIBRARIES = ("/lib", "/usr/lib", "/usr/share", "/usr/local/lib")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = {sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")}
_NOT_USERS_CODE = (*_INSTALLED, "<frozen")
_LOADERS = ("importlib", "linecache", "zipimport")
"""The modules that open source files, which count as code."""
_SETTLED = 2 * 10**9
"""Nanoseconds after which another edit is sure to change a file's time."""
_IMPORTING: ContextVar[CallContext | None] = ContextVar("tablevault_importing", default=None)
_DATABASES: set[str] = set()
_SET_BY_CODE: dict[str, str] = {}
"""The variables that users' code has set, as from a file of settings. That file is what counts."""

Site = tuple[tuple[CodeType, int], ...]
"""The lines of users' code that led to a read."""


class _SiteReads(Mutable):
    most: int = 0
    """Reads in one call."""
    calls: int = 0
    by_value: dict[str | None, dict[RecordedRead, None]] = {}
    """What was read, by the argument that names it, or None."""


class OutsideReads:
    """What one builder's code has read in this process.

    A call that skips a read which another made may have its content from a cache, so it counts as having
    made it. That holds unless several calls read there, each a file that is named for its own arguments.
    """

    def __init__(self, project: str, vault: str | None) -> None:
        self._project, self._lock = project, threading.Lock()
        system = [sys.prefix, sys.base_prefix, os.environ.get("SYSTEMROOT"), *_SYSTEM, *_LIBRARIES]
        skipped = (os.path.join(each, "") for each in system if each and not _is_in(project, each))
        self._skipped = (*skipped, *_INSTALLED, _PACKAGE, os.path.join(os.path.expanduser("~"), "."))
        self._vault = os.path.join(vault or "\0", "")
        self.sites: dict[Site, _SiteReads] = {}
        self._seen: set[str] = set()
        self._written: set[str] = set()
        _install()

    @contextmanager
    def importing(self) -> Iterator[None]:
        """What a module reads as it is imported counts for every call."""
        token = _IMPORTING.set(CallContext(None, None, bool, outside=self, began=time.time_ns() // 1000))
        try:
            yield
        finally:
            _IMPORTING.reset(token)

    def on_file(self, context: CallContext, path: str, site: Site, *, writes: bool) -> None:
        name, is_inside = os.path.basename(path), _is_in(path, self._project)
        skipped = (each for each in self._skipped if not (is_inside and self._project.startswith(each)))
        is_skipped = path.startswith((self._vault, *skipped))
        if is_skipped or not _NOT_DATA.isdisjoint(path.split(os.sep)) or _CREDENTIAL_FILE.fullmatch(name):
            return
        stored = os.path.relpath(path, self._project).replace(os.sep, "/") if is_inside else path
        arguments = _arguments("path", stored)
        if arguments not in self._seen and not writes:  # another program may have written it for this call
            with suppress(OSError):
                writes = context.began <= os.stat(path).st_mtime_ns // 1000 <= time.time_ns() // 1000
        if writes:
            self._written.add(arguments)
        elif arguments not in self._written and (read := _file_read(path, arguments)):
            self._seen.add(arguments)
            words = [stored, path, name, name.partition(".")[0], *re.split(r"[\W_]+", stored)]
            self.add(context, read, site, words)

    def add(self, context: CallContext, read: RecordedRead, site: Site, words: Iterable[str] = ()) -> None:
        """If one of the call's arguments is among `words`, the read is taken to be named for it."""
        report = context.report
        report.reads.append(read)
        count = report.sites[site] = report.sites.get(site, 0) + 1
        value = next(iter(_values(context) & set(words)), None)
        with self._lock:
            known = self.sites.setdefault(site, _SiteReads())
            known.most = max(known.most, count)
            known.calls += 1 if count == 1 else 0
            known.by_value.setdefault(value, {})[read] = None

    def finish(self, context: CallContext) -> None:
        """Give a call that has ended the reads that it skipped, and take away those of what calls wrote."""
        made = context.pending.sites if context.pending else {}
        reads = context.pending.reads if context.pending else []
        with self._lock:
            for site, known in self.sites.items():
                if made.get(site, 0) < known.most:
                    values = [None, *_values(context)] if known.calls > 1 else list(known.by_value)
                    reads += [read for value in values for read in known.by_value.get(value, ())]
        for read in reads:  # a database is opened alike for reading and for writing
            if read.method == FILE and _DATABASES:
                path = os.path.abspath(os.path.join(self._project, name_of(read)))
                if path in _DATABASES and reread(read, self._project) != read:
                    self._written.add(read.arguments)
        kept = [each for each in dict.fromkeys(reads) if each.arguments not in self._written]
        if kept or context.pending:
            context.report.reads = kept


def reread(read: RecordedRead, project: str) -> RecordedRead | None:
    """The same read, made now."""
    name = name_of(read)
    if read.method == VARIABLE:
        return read.but(digest=hashing.digest(os.environ.get(name)))
    path = os.path.join(project, name)
    return read if read.stamp and read.stamp == _stamp(path) else _file_read(path, read.arguments)


def name_of(read: RecordedRead) -> str:
    (argument,) = json.loads(read.arguments).values()
    return str(argument["value"])


def outside_reads(origins: Origins, segment_path: Callable[[str], Path]) -> set[RecordedRead]:
    """The files and variables that the calls in `origins` read."""
    found = set[RecordedRead]()
    for name, rows in origins.rows_by_segment().items():
        texts = read_calls(segment_path(name), np.unique(origins.number[rows]), ["reads"])["reads"]
        for text in texts.unique().drop_null().to_pylist():
            reads = msgspec.json.decode(text, type=list[RecordedRead])
            found.update(each for each in reads if each.method in (FILE, VARIABLE))
    return found


def _arguments(name: str, value: str) -> str:
    return json.dumps({name: {"value": value}})


def _values(context: CallContext) -> set[str]:
    given = context.arguments.values()
    return {str(each) for each in given if type(each) is int or (type(each) is str and len(each) < 1000)}


def _is_in(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _stamp(path: str) -> str:
    """Empty while a file is so new that an edit might leave its time as it is."""
    paths = filter(os.path.isfile, (path, f"{path}-wal"))
    found = [(status := os.stat(each), system.changed_ns(each, status)) for each in paths]
    is_settled = all(time.time_ns() - changed > _SETTLED for _, changed in found)
    return " ".join(f"{e.st_size}:{e.st_mtime_ns}:{at}" for e, at in found if e.st_size and is_settled)


def _file_read(path: str, arguments: str) -> RecordedRead | None:
    """None for a folder, a device or a pipe. That a file is missing is a result too."""
    if os.path.exists(path) and not os.path.isfile(path):
        return None
    stamp = _stamp(path)
    digest = _digest if stamp else _digest.__wrapped__  # with no stamp, the cache cannot tell an edit
    return RecordedRead(FILE, arguments, digest(path, stamp), stamp=stamp)


@lru_cache(maxsize=4096)
def _digest(path: str, stamp: str) -> str:
    try:
        if re.fullmatch(r"\.env(\..*)?|.*\.env", os.path.basename(path)):
            lines = Path(path).read_text("latin-1").splitlines()
            return hashing.digest([each for each in lines if not _is_credential(*each.partition("=")[::2])])
        log = f"{path}-wal"  # where SQLite keeps its latest changes
        has_log = os.path.isfile(log) and os.path.getsize(log)
        return disk.checksum(path) + (disk.checksum(log) if has_log else "")
    except OSError:
        return "unreadable"


def _is_credential(name: str, value: str) -> bool:
    if re.fullmatch(r"[A-Za-z_]{1,19}", value) and not re.search("API|ACCESS|PRIVATE", name, re.I):
        name = name.upper().removesuffix("_KEY")  # as in SORT_KEY=name
    return bool(_CREDENTIAL.search(name.replace("_", " ")) or ("://" in value and _CREDENTIAL.search(value)))


def _site(frame: FrameType | None) -> Site:
    """Empty unless the nearest caller that is no installed package is the user's code."""
    lines = []
    while frame and not (path := frame.f_code.co_filename).startswith(_PACKAGE):
        if not (path.startswith(_NOT_USERS_CODE) or "site-packages" in path):
            lines.append((frame.f_code, frame.f_lineno))
        elif not lines and str(frame.f_globals.get("__name__")).partition(".")[0] in _LOADERS:
            break
        frame = frame.f_back
    return tuple(lines)


def _on_event(event: str, given: tuple[Any, ...]) -> None:
    if event not in {"open", "sqlite3.connect", "os.remove", "os.rename"}:
        return
    context = _IMPORTING.get() or CURRENT.get()
    if context is None or context.outside is None or not (site := _site(sys._getframe(1))):
        return
    writes = given[2] & (os.O_WRONLY | os.O_RDWR) if event == "open" else event.startswith("os.")
    for each in given[: 2 if event == "os.rename" else 1]:
        path = os.fsdecode(each) if isinstance(each, str | bytes | os.PathLike) else ""
        if path not in ("", ":memory:"):
            if event == "sqlite3.connect" and path.startswith("file:"):
                path = re.sub(r"^/(?=\w:)", "", unquote(urlsplit(path).path))
            with suppress(OSError, ValueError):
                context.outside.on_file(context, path := os.path.abspath(path), site, writes=bool(writes))
                if event == "sqlite3.connect":
                    _DATABASES.add(path)


class _Environment(os._Environ[str]):
    """Python has no audit event for reading a variable."""

    __module__ = "os"  # `call()` finds by this where `environ` comes from
    _listed = threading.local()

    def __iter__(self) -> Iterator[str]:
        self._listed.names = deque(names := list(super().__iter__()))
        return iter(names)

    def __setitem__(self, name: str, value: str) -> None:
        if _IMPORTING.get() or CURRENT.get():
            _SET_BY_CODE[name] = value
        super().__setitem__(name, value)

    def __getitem__(self, name: str) -> str:
        value = None
        try:
            return (value := super().__getitem__(name))
        finally:
            if (listed := getattr(self._listed, "names", None)) and listed[0] == name:
                listed.popleft()  # a copy of them all, as for a subprocess
            elif (context := _IMPORTING.get() or CURRENT.get()) and context.outside:
                _on_variable(context, name, value)


def _on_variable(context: CallContext, name: str, value: str | None) -> None:
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    is_own = name.startswith("TABLEVAULT_") or (name in _SET_BY_CODE and _SET_BY_CODE[name] == value)
    site = () if is_own or _is_credential(name, value or "") else _site(frame)
    # What installed packages read, such as proxies and the locale, is seldom the same on two machines.
    if context.outside and frame and site and site[0][0] is frame.f_code:
        read = RecordedRead(VARIABLE, _arguments("name", name), hashing.digest(value))
        context.outside.add(context, read, site)


@cache
def _install() -> None:
    sys.addaudithook(_on_event)
    os.environ.__class__ = _Environment
    carry_calls_into_threads()
