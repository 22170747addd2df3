"""A place that holds files by key: what a folder and a bucket have in common, and transfers in parallel."""

import hashlib
import io
import random
import re
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

from tablevault.errors import ArgumentError, FormatError, StorageError
from tablevault.values.records import Record
from tablevault.values.wording import one_line

BLOCK = 1 << 20
PAUSES = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 4.0)
"""The most seconds to wait before each new try."""
MOST_LISTED = 1_000_000
_TRIES_UNANSWERED, _SECONDS_UNANSWERED = 3, 10
_UNSAFE = re.compile(r"[\x00-\x1f\x7f\\:]|[. ]$" if sys.platform == "win32" else r"[\x00-\x1f\x7f\\]")
_THREADS = 8
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

Span = tuple[int, int]
"""The first byte, and the one after the last."""
OnProgress = Callable[[int, int], object]
"""Takes the bytes done and the bytes in all. It is called from any thread, one call at a time."""


class RemoteError(StorageError):
    """A folder or a bucket cannot be reached, or refuses a request."""


class TransientError(RemoteError):
    """A request failed in a way that may pass. It may have taken effect all the same."""


class Traffic(Record, frozen=True):
    """The bytes are those of files. Headers and listings are not counted."""

    requests: int = 0
    sent: int = 0
    received: int = 0


class Listed(Record, frozen=True):
    key: str
    size: int


class AbsentKeyError(Exception):
    """How a kind of place tells `Place` that a key has no file."""


class Meter:
    """The progress of one transfer. Once stopped, it ends each thread that reports to it."""

    def __init__(self, total: int = 0, report: OnProgress | None = None) -> None:
        self._done, self._total, self._report = 0, total, report
        self._lock, self._is_stopped = threading.Lock(), False

    def add(self, count: int) -> None:
        if self._is_stopped:
            raise CancelledError
        with self._lock:
            self._done += count
            if self._report:
                self._report(min(self._done, self._total), self._total)

    @contextmanager
    def one_try(self) -> Iterator[Callable[[int], None]]:
        """Report the bytes of one try at a file, and take them back if it is to be made again."""
        counts: list[int] = []

        def report(count: int) -> None:
            counts.append(count)
            self.add(count)

        try:
            yield report
        except TransientError:
            self.add(-sum(counts))
            raise

    def stop(self) -> None:
        self._is_stopped = True


def in_parallel(
    work: Callable[[_Item], _Result], items: Iterable[_Item], meter: Meter | None = None
) -> Iterator[_Result]:
    """The results in order, with only a few held at once. No thread outlives an error."""
    running: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(_THREADS, "tablevault-remote") as pool:
        try:
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) >= 4 * _THREADS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except BaseException:
            if meter:
                meter.stop()
            pool.shutdown(cancel_futures=True)
            raise


def for_each(work: Callable[[_Item], object], items: Iterable[_Item], meter: Meter | None = None) -> None:
    deque(in_parallel(work, items, meter), maxlen=0)


def is_safe_key(key: str) -> bool:
    """Whether a key, taken as a relative path, stays inside its folder."""
    return all(part not in ("", ".", "..") and not _UNSAFE.search(part) for part in key.split("/"))


def size_of(source: Path | bytes) -> int:
    return len(source) if isinstance(source, bytes) else source.stat().st_size


class Place(ABC):
    """A file appears whole or not at all. Threads may share a place. Failures raise `RemoteError`."""

    def __init__(self, name: str) -> None:
        self.name = name
        """The path or URL. It never holds a credential."""
        self.traffic = Traffic()
        self._lock = threading.Lock()
        self._has_answered = False

    def get(self, key: str, most: int) -> bytes | None:
        """A file's content, or None if it is absent. One of over `most` bytes raises `FormatError`."""
        return self._unless_absent(lambda: b"".join(self._limited(key, None, most)))

    def get_range(self, key: str, start: int, end: int) -> bytes | None:
        """The bytes from `start` up to `end`: fewer if the file ends first, and None if it is absent."""
        if start >= end:
            return b""
        return self._unless_absent(lambda: b"".join(self._limited(key, (start, end), end - start)))

    def size(self, key: str) -> int | None:
        return self._unless_absent(lambda: self._size(self._checked(key)))

    def download(self, key: str, target: Path, most: int, meter: Meter | None = None) -> str | None:
        """Write a file to `target` in bounded memory. Gives its SHA-256, or None if it is absent."""

        def attempt() -> str:
            state = hashlib.sha256()
            with (meter or Meter()).one_try() as report, target.open("wb") as file:
                for block in self._limited(key, None, most):
                    state.update(block)
                    file.write(block)
                    report(len(block))
            return state.hexdigest()

        return self._unless_absent(attempt)

    def put(self, key: str, source: Path | bytes, meter: Meter | None = None) -> None:
        """Store bytes, or a file of any size in bounded memory."""
        self.retrying(lambda: self._send(key, source, meter))

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """False if the store said that the key is taken, which may be by an earlier try of this very call."""
        return self.retrying(lambda: self._create(self._checked(key), self._sent(data)))

    def add(self, key: str, source: Path | bytes, meter: Meter | None = None) -> None:
        """Make one try at a key that was never used. If the reply is lost, look whether the file arrived."""
        try:
            self._send(key, source, meter)
        except TransientError:
            if self.size(key) != size_of(source):
                raise

    def listing(self, folder: str = "", *, after: str = "", first: int | None = None) -> list[Listed]:
        """The files at any depth in `folder` whose keys sort after `after`, in order; or any `first` few."""
        folder = folder and self._checked(folder)
        found = self.retrying(lambda: list(islice(self._list(folder, after), first or MOST_LISTED + 1)))
        if len(found) > MOST_LISTED:
            raise RemoteError(f"{self.name_of(folder)} has over {MOST_LISTED:,} files, too many to list")
        return sorted(found, key=lambda each: each.key)

    def delete(self, key: str) -> None:
        """Remove a file, if it is there."""
        self._unless_absent(lambda: self._delete(self._checked(key)))

    def name_of(self, key: str) -> str:
        return f"{self.name}/{one_line(key)}" if key else self.name

    def retrying(self, attempt: Callable[[], _Result]) -> _Result:
        """Try again after a failure that may pass. A place that never answered is given up on sooner."""
        deadline = time.monotonic() + _SECONDS_UNANSWERED
        for tries, pause in enumerate(PAUSES, 1):
            try:
                return attempt()
            except TransientError:
                if not self._has_answered and (tries >= _TRIES_UNANSWERED or time.monotonic() > deadline):
                    raise
            time.sleep(random.uniform(pause / 2, pause))
        return attempt()

    @abstractmethod
    def discard_unfinished(self) -> None:
        """Remove what writes have left half done. A write that is still going starts again."""

    @abstractmethod
    def _read(self, key: str, span: Span | None) -> Iterator[bytes]: ...

    @abstractmethod
    def _size(self, key: str) -> int: ...

    @abstractmethod
    def _write(self, key: str, blocks: Iterable[bytes], size: int) -> None: ...

    @abstractmethod
    def _create(self, key: str, data: bytes) -> bool: ...

    @abstractmethod
    def _list(self, folder: str, after: str) -> Iterator[Listed]: ...

    @abstractmethod
    def _delete(self, key: str) -> None: ...

    def _count(self, requests: int = 0, sent: int = 0, received: int = 0) -> None:
        with self._lock:
            old = self.traffic
            self.traffic = Traffic(old.requests + requests, old.sent + sent, old.received + received)

    def _checked(self, key: str) -> str:
        if not is_safe_key(key):
            raise ArgumentError(f'"{one_line(key)}" cannot be the name of a file in {self.name}')
        return key

    def _unless_absent(self, attempt: Callable[[], _Result]) -> _Result | None:
        with suppress(AbsentKeyError):
            return self.retrying(attempt)
        return None

    def _limited(self, key: str, span: Span | None, most: int) -> Iterator[bytes]:
        count = 0
        for block in self._read(self._checked(key), span):
            self._count(received=len(block))
            if (count := count + len(block)) > most:
                raise FormatError(f"{self.name_of(key)} is larger than the {most:,} bytes that it should be")
            yield block

    def _send(self, key: str, source: Path | bytes, meter: Meter | None) -> None:
        """The last block is reported only once the file is stored."""
        file = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
        size, last = size_of(source), 0

        def blocks() -> Iterator[bytes]:
            nonlocal last
            while block := file.read(BLOCK):
                report(last)
                last = len(block)
                yield self._sent(block)

        with file, (meter or Meter()).one_try() as report:
            self._write(self._checked(key), blocks(), size)
            report(last)

    def _sent(self, block: bytes) -> bytes:
        self._count(sent=len(block))
        return block
