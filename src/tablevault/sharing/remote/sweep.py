"""Remove objects from a remote while others push.

A sweep copies what must stay into new packs, commits a log entry that names the old files, and only then
deletes them. A push commits only right after the entry at which it checked its objects. So either the push
is first, and the sweep is behind and deletes nothing; or the sweep is, and the push checks again.
"""

import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from tablevault.sharing.remote.log import MOST_DROPPED, Base, Log, LogPosition
from tablevault.sharing.remote.objects import LARGE, MOST_OBJECTS, ObjectFile, RemoteObjects
from tablevault.store.places.place import OnProgress, for_each


@dataclass(frozen=True)
class Swept:
    position: LogPosition
    """The last entry: the sweep's own, or the one given if there was nothing to remove."""
    deleted_files: int
    freed_bytes: int
    """The bytes deleted, less those of the objects that were copied to new packs."""


class Sweep:
    def __init__(
        self, log: Log, objects: RemoteObjects, after: LogPosition, progress: OnProgress | None
    ) -> None:
        self._log, self._objects, self._progress = log, objects, progress
        self._base: Base = log.base(after)
        self._deleted = self._freed = 0
        # The last sweep is finished first, so that a writer need know only the newest one's files.
        files = objects.files()
        self._delete([file for file in files if file.id in self._base.dropped])
        self._files = [file for file in files if file.id not in self._base.dropped]

    def reclaim(self, needed: Collection[str]) -> Swept:
        kept, to_delete, unreadable = [], [], []
        in_kept: set[str] = set()
        to_copy: set[str] = set()
        # Each pack costs every clone two requests.
        merges_small_packs = sum(map(_is_small_pack, self._files)) > 1
        for file, slots in self._objects.indexes.of(self._files):
            held = {slot.hash for slot in slots or ()}
            wanted = {each for each in held if each in needed}
            if slots is None:
                unreadable.append(file)
            elif (
                wanted == held
                and in_kept.isdisjoint(held)
                and not (merges_small_packs and _is_small_pack(file))
            ):
                kept.append(file)
                in_kept |= held
            else:
                to_delete.append(file)
                to_copy |= wanted
        # A second copy is given up only for one that is known to be sound.
        with tempfile.TemporaryDirectory(prefix="tablevault-sweep-") as folder:
            unsound = self._objects.fetch_from(kept, to_copy & in_kept, Path(folder), None)
        self._copy(to_copy - in_kept | unsound, to_delete)
        if all(each in in_kept or each in to_copy for each in needed):  # else they may be the only copy
            to_delete += unreadable
        return self._finish(to_delete)

    def _copy(self, hashes: set[str], files: Sequence[ObjectFile]) -> None:
        with tempfile.TemporaryDirectory(prefix="tablevault-sweep-") as name:
            folder = Path(name)
            if left := self._objects.fetch_from(files, hashes, folder, self._progress):
                self._log.check_is_last(self._base.position)
                raise self._objects.missing(left)
            self._objects.upload({each: folder / each for each in sorted(hashes)}, self._progress)
            self._freed -= sum((folder / each).stat().st_size for each in hashes)

    def _finish(self, to_delete: Sequence[ObjectFile]) -> Swept:
        for start in range(0, len(to_delete), MOST_DROPPED):
            files = to_delete[start : start + MOST_DROPPED]
            self._base = self._log.append(self._base, None, [file.id for file in files])
            self._delete(files)
        self._objects.place.discard_unfinished()
        if to_delete:
            self._objects.files()  # which takes the deleted packs' indexes out of the cache
        else:  # another sweep may have been moving the objects while we looked for them
            self._log.check_is_last(self._base.position)
        return Swept(self._base.position, self._deleted, max(self._freed, 0))

    def _delete(self, files: Sequence[ObjectFile]) -> None:
        for_each(self._objects.place.delete, [file.key for file in files])
        self._deleted += len(files)
        self._freed += sum(file.size for file in files)


def _is_small_pack(file: ObjectFile) -> bool:
    return 0 < file.packed < MOST_OBJECTS // 4 and file.size < LARGE
