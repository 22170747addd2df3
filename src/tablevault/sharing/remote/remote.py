"""A remote: hashed objects and a numbered log, in a folder or a bucket.

Objects can be removed while others push. A sweep copies what must stay into new packs, commits a log entry
that names the old files, and only then deletes them. A push commits only right after the entry at which it
checked its objects. So either the push is first, and the sweep is behind and deletes nothing; or the sweep
is, and the push checks again.
"""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError, FormatError
from tablevault.sharing.remote.log import LOG_NAMES, MOST_DROPPED, Log, LogEntry, LogPosition, check_payload
from tablevault.sharing.remote.objects import ObjectFile, RemoteObjects, Source, checked_hashes, object_files
from tablevault.store import disk, system
from tablevault.store.names import url_scheme
from tablevault.store.places.bucket import BucketPlace, Url
from tablevault.store.places.folder import UNFINISHED, FolderPlace
from tablevault.store.places.place import OnProgress, Place, Traffic, for_each
from tablevault.values.records import Record

_OWN_NAMES = (*LOG_NAMES, "objects", UNFINISHED)
_MOST_LISTINGS = 20


class Swept(Record, frozen=True):
    position: LogPosition
    """The last entry: the sweep's own, or the one given if there was nothing to remove."""
    deleted_files: int
    freed_bytes: int
    """The bytes deleted, less those of the objects that were copied to new packs."""


def open_place(address: str | os.PathLike[str]) -> Place:
    """A folder, or an `s3://`, `gs://` or `az://` URL. No request is made."""
    if url_scheme(address):
        return BucketPlace(Url.parse(address))
    text = os.fspath(address) if isinstance(address, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ArgumentError("a remote is the path of a folder, or an s3://, gs:// or az:// URL")
    return FolderPlace(Path(os.path.realpath(os.path.expanduser(text))))


def _refuse_inside_another_remote(address: str) -> None:
    """A remote lists, writes and clears only its own few names, so anywhere else inside it is harmless."""
    inner: Url | Path = Url.parse(address) if url_scheme(address) else Path(address)
    while inner.name:
        if inner.name.casefold() in _OWN_NAMES and Log(outer := open_place(str(inner.parent))).exists():
            raise ArgumentError(
                f'{address} is among the files of the remote {outer.name}, which keeps "{inner.name}" for '
                "itself and may overwrite or delete what is there; name a place outside it"
            )
        inner = inner.parent


class Remote:
    """Each write names the last entry that its caller has read, and raises `BehindError` if more follow.

    Any method may be killed at any point and called again. `cache` is a local folder, for this remote
    alone, that keeps the packs' indexes. Without it, each transfer reads them all.
    """

    def __init__(self, address: str | os.PathLike[str], *, cache: Path | None = None) -> None:
        self._place = open_place(address)
        self.address = self._place.name  # an absolute path or a URL, safe to store and to show
        self._log = Log(self._place)
        self._objects = RemoteObjects(self._place, cache)
        self._listed: list[ObjectFile] = []
        """Where `fetch` looks first: the packs of the entries last read, or all files as last listed."""

    @property
    def traffic(self) -> Traffic:
        return self._place.traffic

    def start(self, *, create: bool = False) -> tuple[str, LogPosition]:
        """The remote's id, and the position before its first entry. `create` makes one in an empty place."""
        if create:
            _refuse_inside_another_remote(self.address)
        return self._log.start(create=create)

    def read(self, after: LogPosition) -> list[LogEntry]:
        """The entries that follow `after`. Raises `ReplacedError` if the log no longer has `after`."""
        entries = self._log.read(after)
        if entries and all(each.payload is not None for each in entries):  # a sweep moves objects
            self._listed = object_files(pack for each in entries for pack in each.packs.items())
        return entries

    def commit(
        self,
        after: LogPosition,
        payload: dict[str, Any],
        objects: Mapping[str, Source] | None = None,
        *,
        progress: OnProgress | None = None,
    ) -> LogPosition:
        """Upload those of `objects` that the remote lacks, then append an entry.

        After a `TransientError` the entry may have landed: read the log.
        """
        check_payload(payload)
        absent = checked_hashes(objects or ())
        base, packs = self._log.base(after), []
        if objects:
            # Listed after the log was read, so each file here is either safe to rely on or in `dropped`.
            files = [file for file in self._objects.files() if file.id not in base.dropped]
            for _, slots in self._objects.contents(files):
                absent.difference_update(slot.hash for slot in slots or ())
            packs = self._objects.upload({h: each for h, each in objects.items() if h in absent}, progress)
        return self._log.append(base, payload, packs=packs).position

    def fetch(self, hashes: Iterable[str], folder: Path, *, progress: OnProgress | None = None) -> None:
        """Put each object at `folder / hash`, checked and flushed, unless it is there already.

        Raises `MissingObjectsError` once all that can be had has arrived.
        """
        paths = {each: folder / each for each in checked_hashes(hashes)}
        folder.mkdir(parents=True, exist_ok=True)
        left = {each for each, path in paths.items() if not path.is_file() or disk.checksum(path) != each}
        left = self._objects.fetch_from(self._listed, left, folder, progress)
        for _ in range(_MOST_LISTINGS):  # a push may have come since, and a sweep may move objects as we read
            if not left or (files := self._objects.files()) == self._listed:
                break
            left, self._listed = self._objects.fetch_from(files, left, folder, progress), files
        system.sync([folder, *(path for each, path in paths.items() if each not in left)])
        if left:
            raise self._objects.missing(left)

    def reclaim(
        self, after: LogPosition, needed: Iterable[str], *, progress: OnProgress | None = None
    ) -> Swept:
        """Delete every object but `needed`, which is all that the log up to `after` still relies on."""
        hashes = checked_hashes(needed)
        base = self._log.base(after)
        # The last sweep is finished first, so that a writer need know only the newest one's files.
        files = self._objects.files()
        left_over = [file for file in files if file.id in base.dropped]
        for_each(self._place.delete, [file.key for file in left_over])
        files = [file for file in files if file.id not in base.dropped]
        to_delete, to_copy, damaged = self._objects.plan_sweep(files, hashes)
        with tempfile.TemporaryDirectory(prefix="tablevault-sweep-") as folder:
            if missing := self._objects.fetch_from(to_delete, to_copy, Path(folder), progress):
                self._log.check_is_last(after)
                raise self._objects.missing(missing)
            copies = {each: Path(folder, each) for each in sorted(to_copy)}
            self._objects.upload(copies, progress)
            copied_bytes = sum(path.stat().st_size for path in copies.values())
        for start in range(0, len(to_delete), MOST_DROPPED):
            batch = to_delete[start : start + MOST_DROPPED]
            base = self._log.append(base, None, [file.id for file in batch])
            for_each(self._place.delete, [file.key for file in batch])
        self._place.discard_unfinished()
        if to_delete:
            self._objects.files()  # which takes the deleted packs' indexes out of the cache
        if damaged or not to_delete:  # another sweep may have been moving the objects while we looked
            self._log.check_is_last(base.position)
        if damaged:
            raise FormatError(
                f"{self._place.name_of(damaged[0].key)} is damaged, so it may still hold what was deleted or "
                "forgotten, and the only copy of other files. Restore it or delete it, and push again."
            )
        sizes = [file.size for file in left_over + to_delete]
        return Swept(base.position, len(sizes), max(sum(sizes) - copied_bytes, 0))
