"""A remote: hashed objects and a numbered log, in a folder or a bucket."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError
from tablevault.sharing.remote.log import LOG_NAMES, Log, LogEntry, LogPosition, check_payload
from tablevault.sharing.remote.objects import RemoteObjects, Source, checked_hashes
from tablevault.sharing.remote.sweep import Sweep, Swept
from tablevault.store.names import url_scheme
from tablevault.store.places.bucket import BucketPlace, Url
from tablevault.store.places.folder import UNFINISHED, FolderPlace
from tablevault.store.places.place import OnProgress, Place, Traffic

_OWN_NAMES = (*LOG_NAMES, "objects", UNFINISHED)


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
        self._log = Log(self._place)
        self._objects = RemoteObjects(self._place, cache)

    @property
    def address(self) -> str:
        """An absolute path or a URL, safe to store and to show."""
        return self._place.name

    @property
    def traffic(self) -> Traffic:
        return self._place.traffic

    def start(self, *, create: bool = False) -> tuple[str, LogPosition]:
        """The remote's id, and the position before its first entry. `create` makes one in an empty place."""
        if create:
            _refuse_inside_another_remote(self.address)
        return self._log.start(create=create)

    def read(self, after: LogPosition) -> Iterator[LogEntry]:
        """The entries that follow `after`. Raises `ReplacedError` if the log no longer has `after`."""
        return self._log.read(after)

    def commit(
        self,
        after: LogPosition,
        payload: dict[str, Any],
        objects: Mapping[str, Source] | None = None,
        *,
        needs: Iterable[str] = (),
        progress: OnProgress | None = None,
    ) -> LogPosition:
        """Upload those of `objects` that the remote lacks, then append an entry.

        `needs` are objects that the entry relies on and that the caller does not supply. If one is absent,
        this raises `MissingObjectsError`. After a `TransientError` the entry may have landed: read the log.
        """
        check_payload(payload)
        objects = objects or {}
        absent = checked_hashes(objects) | checked_hashes(needs)
        base = self._log.base(after)
        if absent:
            # Listed after the log was read, so each file here is either safe to rely on or in `dropped`.
            files = [file for file in self._objects.files() if file.id not in base.dropped]
            absent = self._objects.absent(absent, files)
            if lacking := absent - objects.keys():
                self._log.check_is_last(after)
                raise self._objects.missing(lacking)
            self._objects.upload({hash: each for hash, each in objects.items() if hash in absent}, progress)
        return self._log.append(base, payload).position

    def fetch(self, hashes: Iterable[str], folder: Path, *, progress: OnProgress | None = None) -> None:
        """Put each object at `folder / hash`, checked and flushed, unless it is there already."""
        self._objects.fetch(checked_hashes(hashes), folder, progress)

    def reclaim(
        self, after: LogPosition, needed: Iterable[str], *, progress: OnProgress | None = None
    ) -> Swept:
        """Delete every object but `needed`, which is all that the log up to `after` still relies on."""
        kept = checked_hashes(needed)
        return Sweep(self._log, self._objects, after, progress).reclaim(kept)
