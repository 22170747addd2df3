"""A vault's catalog and files, changed together.

A write stages its files, and commits the catalog along with the list of file moves that remain.
Those are then carried out and the list is cleared. If the process dies first, whoever comes next
carries them out. Both happen under one OS lock, so there is never more than one list.
"""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from tablevault.errors import FormatError, LockError, StorageError, TableVaultError
from tablevault.store import log, names, system
from tablevault.store.catalog import Catalog
from tablevault.store.layout import Layout
from tablevault.store.records import FORMAT, OperationInfo

T = TypeVar("T")

_COMMIT_WAIT = 600
_READ_TRIES = 5


class _Finish(msgspec.Struct):
    moves: list[tuple[str, str]] = []
    log_offset: int = 0
    log_lines: str = ""


class Transaction:
    """What a catalog transaction does besides its own updates."""

    def __init__(self, store: "Store") -> None:
        self.layout, self.catalog, self._format = store.layout, store.catalog, store.format
        self.finish = _Finish(log_offset=log.size(store.layout.log))
        self._vacated: set[Path] = set()

    def move(self, source: Path, target: Path) -> None:
        """Move a file or folder, once this commits, to where there is none.

        A move may be tried again after later ones were made, so each target must stay in place.
        """
        # They are one file if a table's new name differs only in case, and the file system ignores case.
        if self.is_taken(target) and not (source.exists() and target.exists() and source.samefile(target)):
            raise FormatError(
                f"{target} is there already, though the catalog does not know it. Nothing was changed. "
                "Open the vault again, or call rebuild_catalog(), so that the catalog catches up."
            )
        self.replace(source, target)
        if source.is_dir():
            self._vacated.add(source)

    def is_taken(self, path: Path) -> bool:
        """Whether something will lie there, once the moves so far are made."""
        return os.path.lexists(path) and self._vacated.isdisjoint([path, *path.parents])

    def replace(self, source: Path, target: Path) -> None:
        """As `move`, for a new version of a file that is meant to change, such as a module."""
        self.finish.moves.append((self.layout.relative(source), self.layout.relative(target)))

    def replace_log(self, source: Path, head: str) -> None:
        """Put another log in place, before any line is recorded. `head` is its last hash."""
        self.replace(source, self.layout.log)
        self.finish.log_offset = log.size(source)
        self.catalog.set_fact("log_head", head)

    def record(
        self, operation: OperationInfo, event: str, author: str, placed: Mapping[str, int] = {}
    ) -> None:
        """Store an operation's new state, and log it. `placed` has the segments that it put in order."""
        scopes = {lock.scope for lock in self.catalog.locks(operation.id)}
        self.catalog.put_operation(operation)
        made = {each.id: each.sequence for each in self.catalog.segments(operation=operation.id)}
        entry = log.Entry(
            time=names.now(),
            event=event,
            author=author,
            operation=operation,
            locks=tuple(self.catalog.locks(operation.id)),
            segments={**made, **placed},
            tables=tuple(sorted(filter(self.catalog.table, scopes))) if made else (),
            previous=self.catalog.fact("log_head", ""),
        )
        line, digest = log.line_of(entry, is_text_apart=self._format > 1)
        self.finish.log_lines += line
        self.catalog.set_fact("log_head", digest)


class Store:
    def __init__(self, root: Path) -> None:
        self.layout = Layout(root)
        self.catalog = Catalog(self.layout.catalog)
        self.format = FORMAT
        """The vault's, when it was opened."""
        self._local = threading.local()
        self.reader: str | None = None
        """The version of the table for which sources are being read."""

    def for_reader(self, version: str | None) -> "Store":
        """The same vault, in which a table that is named alone means what that version reads of it."""
        view = copy.copy(self)
        view.reader = version
        return view

    @contextmanager
    def exclusive(self, wait: float = _COMMIT_WAIT) -> Iterator[None]:
        """Keep every other thread and process from committing. Hold it briefly."""
        if getattr(self._local, "held", False):
            yield
            return
        lock = FileLock(self.layout.locks / "commit", thread_local=False)
        try:
            with writing():
                try:
                    lock.acquire(timeout=wait, poll_interval=0.003)
                except Timeout:
                    message = "another process has been committing to this vault for ten minutes"
                    raise LockError(message) from None
            self._local.held = True
            yield
        finally:
            self._local.held = False
            lock.release()

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Commit the catalog updates and the moves in the block, all or none."""
        with self.exclusive(), writing():
            self._finish()
            with self.catalog.atomic(write=True):
                transaction = Transaction(self)
                yield transaction
                if transaction.finish.moves or transaction.finish.log_lines:
                    self.catalog.set_fact("finish", msgspec.json.encode(transaction.finish))
            with suppress(OSError, StorageError):  # it is committed, and the next process finishes it
                self._finish()

    @contextmanager
    def commit_lock(self) -> Iterator[None]:
        """Block commits, so that the folders match the catalog. A read-only vault has none to block."""
        with ExitStack() as stack:
            with suppress(OSError, StorageError):
                stack.enter_context(self.exclusive())
                self._finish()
            yield

    @property
    def is_commit_finished(self) -> bool:
        return not self.catalog.fact("finish", b"")

    def finish_commit(self) -> bool:
        """Carry out the file moves of a commit whose process has not got to them, or has died.

        False if a full or read-only disk leaves them undone.
        """
        deadline = time.monotonic() + _COMMIT_WAIT
        while not self.is_commit_finished:
            # In short waits, since a holder such as gc may finish the commit and keep the lock for long.
            try:
                with self.exclusive(wait=0.02):
                    self._finish()
                break
            except (OSError, StorageError):
                return False
            except LockError:
                if time.monotonic() > deadline:
                    raise
        return True

    def between_commits(self, read: Callable[[], T]) -> T:
        """Run a read of files that commits change. It blocks commits only if they keep overlapping it."""
        for _ in range(_READ_TRIES):
            self.finish_commit()
            head = self.catalog.fact("log_head", "")
            if not self.is_commit_finished:
                continue
            try:
                result = read()
            except (TableVaultError, FileNotFoundError):
                if self.catalog.fact("log_head", "") == head:
                    raise
            else:
                if self.catalog.fact("log_head", "") == head:
                    return result
        with self.commit_lock():
            return read()

    def reading(self, read: Callable[[], T]) -> T:
        """Run a read, and again if a commit moved its files meanwhile. Readers need no lock."""
        for _ in range(_READ_TRIES):
            self.finish_commit()
            try:
                return read()
            except FileNotFoundError:
                pass
            except FormatError:
                if not self.layout.tombstones.exists():  # else `forget` may have replaced the files
                    raise
        with self.commit_lock():
            try:
                return read()
            except FileNotFoundError as error:
                message = f"a file of the vault is missing ({error}); verify() lists the damage"
                raise FormatError(message) from None

    def _finish(self) -> None:
        if not (pending := self.catalog.fact("finish", b"")):
            return
        finish = msgspec.json.decode(pending, type=_Finish)
        touched = set()
        for source, target in ((self.layout.root / a, self.layout.root / b) for a, b in finish.moves):
            if os.path.lexists(source) and not target.is_dir():
                target.parent.mkdir(parents=True, exist_ok=True)
                system.replace(source, target)
            touched |= {source.parent, target.parent, target.parent.parent}
        system.sync([each for each in touched if each.is_dir() and each.is_relative_to(self.layout.root)])
        if finish.log_lines:
            log.append(self.layout.log, finish.log_offset, finish.log_lines)
        with self.catalog.atomic(write=True):
            self.catalog.set_fact("finish", b"")

    def claim(self, operation_id: str, wait: float = 0) -> BaseFileLock | None:
        """Take the OS lock that shows an operation is being run. None if a live process has it."""
        lock = FileLock(self.layout.locks / f"{operation_id}.lock", thread_local=False)
        with writing():
            while True:
                try:
                    lock.acquire(timeout=wait, poll_interval=0.01)
                except Timeout:
                    return None
                if os.path.exists(lock.lock_file):
                    return lock
                lock.release()  # its last holder removed the file, so nobody could see this lock


@contextmanager
def writing() -> Iterator[None]:
    """Report the file system's refusals as `StorageError`."""
    try:
        yield
    except OSError as error:
        raise storage_error(error) from error


def storage_error(error: OSError) -> StorageError:
    if isinstance(error, FileNotFoundError):
        return StorageError(f"a file is missing ({error}); verify() lists any damage to the vault")
    way_out = "Check its free space and permissions, then try again."
    return StorageError(f"cannot write to the vault: {error}. {way_out}")
