"""Where a pull reads from: a remote, or another vault's folder. Neither is trusted."""

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache, partial
from pathlib import Path

import msgspec

from tablevault.errors import ArgumentError, LockError, counted
from tablevault.sharing.items import check_items, read_change, refused
from tablevault.sharing.remote.log import LogPosition
from tablevault.sharing.remote.objects import hash_of
from tablevault.sharing.remote.remote import Remote
from tablevault.sharing.sending.offer import Offer
from tablevault.store import disk, system
from tablevault.store.layout import Layout
from tablevault.store.opening import checked_format
from tablevault.store.places.place import OnProgress
from tablevault.store.shared import Item, RemoteState, remote_folder
from tablevault.store.store import Store
from tablevault.store.tombstones import unapplied
from tablevault.values.records import Mutable

Address = str | os.PathLike[str]
_COUNTED = ("instance", "call", "correction", "forgetting", "deletion")


class Moved(Mutable):
    """What went one way."""

    counts: Counter[str] = msgspec.field(default_factory=Counter)
    """By the words in `_COUNTED`."""
    tables: set[str] = set()
    modules: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.counts.total() or self.tables or self.modules)

    def __str__(self) -> str:
        parts = [counted(self.counts[word], word) for word in _COUNTED if self.counts[word]]
        return " of ".join(filter(None, (", ".join(parts) or "the records", listed(self.tables))))


def listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))


class RemoteSource:
    has_order = True
    """All vaults put its instances in its order."""

    def __init__(self, layout: Layout, address: Address, progress: OnProgress, *, create: bool) -> None:
        self.address = Remote(address).address
        self.remote = Remote(self.address, cache=remote_folder(layout, self.address) / "indexes")
        self._progress, self._start = progress, cache(partial(self.remote.start, create=create))

    def catch_up(self, state: RemoteState, folder: Path) -> RemoteState:
        """With all that it holds now. `folder` may be used for objects."""
        remote_id, first = self._start()
        if state.id != remote_id:  # it was made anew, so nothing that is remembered of it holds
            state = RemoteState(address=self.address, id=remote_id, number=first.number, hash=first.hash)
        if not (entries := self.remote.read(position_of(state))):
            return state
        named = {entry.position.number: entry.payload.get("change") for entry in entries if entry.payload}
        self.fetch([each for each in named.values() if each], folder)
        items, must_reclaim, is_thorough = dict(state.items), state.must_reclaim, state.is_thorough
        for number, checksum in named.items():
            if checksum is None:
                must_reclaim = state.is_uploading and must_reclaim
                continue
            change = read_change(folder / checksum)
            must_reclaim |= change.erases
            is_thorough |= change.format > 2  # that push cleaned it, and earlier releases can no longer push
            for item in change.items:
                items[item.key] = folded(items.get(item.key), item, number)
        state = state.but(items=items, must_reclaim=must_reclaim, is_thorough=is_thorough)
        return state.but(number=entries[-1].position.number, hash=entries[-1].position.hash)

    def fetch(self, checksums: Collection[str], folder: Path) -> None:
        """Put each object in `folder` under its checksum, which is checked."""
        if checksums:
            self.remote.fetch(checksums, folder, progress=self._progress)


def position_of(state: RemoteState) -> LogPosition:
    return LogPosition(state.number, state.hash)


def folded(before: Item | None, item: Item, entry: int) -> Item:
    """An item keeps the place that its first push gave it."""
    return item.but(entry=before.entry, seen=before.seen) if before else item.but(entry=entry)


class VaultSource:
    """Nothing is written to the other vault, which may be of an earlier format."""

    has_order = False

    def __init__(self, own: Layout, folder: Address) -> None:
        self._store = Store(Path(folder).expanduser().resolve())
        self.address = str(self._store.layout.root)
        if self._store.layout.root == own.root:
            raise ArgumentError(f"{self.address} is this very vault")
        checked_format(self._store.layout)
        self._offer = Offer(self._store)
        self._records: dict[str, bytes] = {}

    def catch_up(self, state: RemoteState, folder: Path) -> RemoteState:
        catalog = self._store.catalog
        with catalog.atomic(write=False):
            if not self._store.is_commit_finished:
                raise LockError(f"{self.address} is in the middle of a write; open it, or try again")
            self._offer = Offer(self._store)
            offered = list(self._offer.everything())
        self._records = {hash_of(each.data): each.data for each in offered}
        items = {each.key: each.item().but(entry=1) for each in offered}
        check_items(items.values())
        gone = {key: item.but(record=None) for key, item in state.items.items() if key not in items}
        layout = self._store.layout
        return state.but(items=items | gone, is_thorough=not (unapplied(layout) or layout.unsettled.exists()))

    def fetch(self, checksums: Collection[str], folder: Path) -> None:
        for checksum in checksums:
            path = folder / checksum
            if checksum in self._records:
                path.write_bytes(self._records[checksum])
            else:
                shutil.copyfile(self._offer.find(checksum), path)
            if disk.checksum(path) != checksum:
                path.unlink()
                raise refused(f"a damaged copy of the file {checksum}")
        system.sync([folder / each for each in checksums])


PullSource = RemoteSource | VaultSource
