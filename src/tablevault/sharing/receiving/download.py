"""Choose what a pull takes, download it, and check it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from tablevault.errors import NotFoundError, suggest
from tablevault.sharing.items import (
    LooseInstance,
    SharedInstance,
    checked_checksums,
    checked_instance,
    checked_segment,
    checked_table,
    decode,
    encode,
    needed_objects,
)
from tablevault.sharing.remote.objects import MissingObjectsError
from tablevault.sharing.sending.offer import Offer, shared_table
from tablevault.sharing.sources import PullSource
from tablevault.store import names
from tablevault.store.instances import Instance
from tablevault.store.lookup import instance_by_id
from tablevault.store.records import COPY_FIELD, OperationInfo, SegmentInfo, TableInfo
from tablevault.store.shared import Item, Kind, RemoteState
from tablevault.store.store import Store
from tablevault.store.tombstones import Tombstone
from tablevault.store.workspace import Workspace

R = TypeVar("R")


@dataclass(frozen=True)
class Wanted:
    """Which part of a source."""

    tables: Collection[str] | None = None
    """By name, with all that they rest on."""
    only_calls: bool = False
    may_lack: bool = False
    """A table that the source does not have is no mistake."""


@dataclass
class Parcel:
    """The items that are news to this vault, with their records. Their files are in the workspace."""

    state: RemoteState
    items: list[Item] = field(default_factory=list)
    tables: dict[str, TableInfo] = field(default_factory=dict)
    """All of the source's, by their items' ids."""
    instances: dict[str, SharedInstance] = field(default_factory=dict)
    segments: dict[str, SegmentInfo] = field(default_factory=dict)
    operations: dict[str, OperationInfo] = field(default_factory=dict)
    tombstones: dict[str, Tombstone] = field(default_factory=dict)

    def of_kind(self, kind: Kind) -> list[Item]:
        return [item for item in self.items if item.kind == kind]


class Download:
    def __init__(self, store: Store, source: PullSource, workspace: Workspace, state: RemoteState) -> None:
        self._store, self._source, self._objects, self._state = store, source, workspace.objects, state
        self._folder = workspace.folder / "incoming"

    def get(self, checksums: Collection[str]) -> None:
        """Take hold of objects, from this vault where it has them."""
        missing = [each for each in checked_checksums(checksums) if not self._objects.adopt(each, quick=True)]
        self._folder.mkdir(exist_ok=True)
        self._source.fetch(missing, self._folder)
        for checksum in missing:
            self._objects.take_in(self._folder / checksum, checksum)

    def path(self, checksum: str) -> Path:
        self.get([checksum])
        return Path(self._objects.path(checksum))

    def _read(self, items: Iterable[Item], kind: type[R]) -> dict[str, R]:
        named = {item.id: item.record for item in items if item.record}
        self.get(named.values())
        return {name: decode(Path(self._objects.path(each)), kind) for name, each in named.items()}

    def parcel(self, wanted: Wanted) -> Parcel:
        state, every = self._state, self._state.items.values()
        items = [
            item
            for item in every
            if item.key not in state.taken or state.taken[item.key].record != item.record
        ]
        if wanted.only_calls:
            items = [item for item in items if item.kind in ("table", "segment", "tombstone")]
        if not items and (wanted.tables is None or wanted.may_lack):
            return Parcel(state)
        for table in self._store.catalog.tables(deleted_too=True):  # so that an unchanged one is not fetched
            self._objects.put_bytes(encode(shared_table(table)))
        tables = self._read((item for item in every if item.kind == "table"), TableInfo)
        parcel = Parcel(state, items, {name: checked_table(each) for name, each in tables.items()})
        if wanted.tables is not None:
            self._narrow(parcel, wanted)
        if any(item.kind == "instance" for item in parcel.items):
            parcel.items += self._lost_here({item.key for item in parcel.items})
        self._read_records(parcel)
        if wanted.only_calls:
            self._keep_to_calls(parcel)
        return parcel

    def _keep_to_calls(self, parcel: Parcel) -> None:
        """A table that this vault has is not renamed, promoted or deleted."""
        parcel.segments = {name: info for name, info in parcel.segments.items() if info.reusable}
        own = {each for table in self._store.catalog.tables() for each in table.ids}
        new = {name for name, table in parcel.tables.items() if own.isdisjoint(table.ids)}
        kept = {"segment": parcel.segments.keys(), "table": new, "tombstone": parcel.tombstones.keys()}
        parcel.items = [item for item in parcel.items if item.id in kept[item.kind]]

    def _read_records(self, parcel: Parcel) -> None:
        self.get([item.record for item in parcel.items if item.record])
        for name, shared in self._read(parcel.of_kind("instance"), SharedInstance).items():
            parcel.instances[name] = checked_instance(name, shared)
        for name, segment in self._read(parcel.of_kind("segment"), SegmentInfo).items():
            parcel.segments[name] = checked_segment(name, segment)
        for name, operation in self._read(parcel.of_kind("operation"), OperationInfo).items():
            parcel.operations[name] = operation.but(id=name)
        for name, tombstone in self._read(parcel.of_kind("tombstone"), Tombstone).items():
            parcel.tombstones[name] = tombstone.but(id=name)

    def _narrow(self, parcel: Parcel, wanted: Wanted) -> None:
        every = list(self._state.items.values())
        owners = {each: name for name, table in parcel.tables.items() for each in table.ids}
        live = {
            names.normal(n): name
            for name, t in parcel.tables.items()
            if not t.deleted
            for n in (*t.aliases, t.name)
        }
        waiting, chosen, instances = list[str](), set[str](), list[SharedInstance]()
        for name in wanted.tables or ():
            local = self._store.catalog.table_named(name)
            found = [owners[each] for each in local.ids if each in owners] if local else []
            if not (found := found or [live.get(names.normal(name), "")])[0] and not wanted.may_lack:
                raise NotFoundError(f'{self._source.address} has no table "{name}".{suggest(name, live)}')
            waiting += filter(None, found)
        while new := set(waiting) - chosen:
            chosen |= new
            own = (item for item in every if item.kind == "instance" and owners.get(item.table) in new)
            instances += [each for each in self._read(own, SharedInstance).values() if not each.deleted]
            edges = (edge for each in instances for edge in each.info.lineage if edge.field != COPY_FIELD)
            waiting = [owners[edge.table_id] for edge in edges if edge.table_id in owners]
        pools = {builder.pool for each in instances for builder in each.info.builders}
        files = {name for each in instances for name in each.info.checksums}
        segments = self._read(parcel.of_kind("segment"), SegmentInfo)

        def is_wanted(item: Item) -> bool:
            is_shared_call = (
                item.kind == "segment" and item.id in segments and segments[item.id].pool in pools
            )
            is_used = item.kind == "module" and f"code/{item.id}.py" in files
            return owners.get(item.table) in chosen or is_shared_call or is_used or item.kind == "tombstone"

        parcel.items = list(filter(is_wanted, parcel.items))

    def _lost_here(self, coming: Collection[str]) -> list[Item]:
        """What was taken before, and has since been erased here, though new instances may need it."""
        with self._store.commit_lock():
            offer = Offer(self._store, {})
            stamps = {e.key: e.stamp for table in offer.tables.values() for e in offer.corrections(table)}
            stamps |= {f"segment/{each.id}": each.checksum for each in self._store.catalog.segments()}
        return [
            item
            for key, item in self._state.items.items()
            if item.kind in ("segment", "corrections") and item.record
            if key not in coming and key in self._state.taken
            if (item.kind == "segment" and stamps.get(key) != self._state.taken[key].stamp)
            or (item.kind == "corrections" and key not in stamps)
        ]

    def get_files(self, parcel: Parcel) -> None:
        catalog = self._store.catalog
        known = catalog.all_instance_ids()
        instances = [each for name, each in parcel.instances.items() if name not in known]
        segments = [
            each
            for each in parcel.segments.values()
            if (catalog.segment(each.id) or each.but(checksum="")).checksum != each.checksum
        ]
        needed_objects(instances, segments, parcel.of_kind("corrections"), self.path, self.get)

    def borrow(self, name: str) -> Instance | None:
        """An instance as the source has it, if this vault has since erased or deleted some of that."""
        own, item = instance_by_id(self._store, name), self._state.items.get(f"instance/{name}")
        if own is None or item is None or not item.record or not (own.archived or own.info.revision):
            return None
        with suppress(MissingObjectsError):
            shared = checked_instance(name, self._read([item], SharedInstance)[name])
            if not shared.deleted and (own.archived or shared.info.schema != own.info.schema):
                needs = needed_objects([shared], [], [], self.path, self.get)
                pairs = zip(shared.info.lineage, own.info.lineage, strict=True)
                lineage = tuple(edge.but(table_id=local.table_id) for edge, local in pairs)
                info = shared.info.but(table_id=own.table.id, sequence=own.info.sequence, lineage=lineage)
                return LooseInstance(self._store.layout, own.table, info, find=self.path, needs=needs)
        return None

    def rested_on(self, arrived: Collection[str]) -> list[Instance]:
        """Borrow what some instances were made from, however far up, and their tables' last before them."""
        catalog, found, seen = self._store.catalog, [], set(arrived)
        waiting = list(filter(None, map(catalog.instance, arrived)))
        earlier = {
            e.table: e.id for e in self._state.items.values() if e.kind == "instance" and e.id not in seen
        }
        tables = [table for name in {info.table_id for info in waiting} if (table := catalog.table(name))]
        named = [earlier.get(name) for table in tables for name in table.ids]
        while waiting or named:
            if waiting:
                info = waiting.pop()
                named += [info.origin, *(edge.instance_id for edge in info.lineage)]
            elif (name := named.pop()) and name not in seen:
                seen.add(name)
                if borrowed := self.borrow(name):
                    found.append(borrowed)
                    waiting.append(borrowed.info)
        return found
