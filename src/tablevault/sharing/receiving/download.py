"""Choose what a pull takes, download it, and check it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tablevault.errors import NotFoundError, suggest
from tablevault.sharing import items
from tablevault.sharing.items import LooseInstance, SharedInstance
from tablevault.sharing.remote.objects import HASH, MissingObjectsError
from tablevault.sharing.sending.offer import Offer, shared_table
from tablevault.sharing.sources import PullSource
from tablevault.store import names
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.records import COPY_FIELD, OperationInfo, SegmentInfo, TableInfo
from tablevault.store.shared import Item, Kind, RemoteState
from tablevault.store.store import Store
from tablevault.store.tombstones import Tombstone
from tablevault.store.workspace import Workspace
from tablevault.values.records import Mutable, Record

R = TypeVar("R")


class Wanted(Record, frozen=True):
    """Which part of a source."""

    tables: Collection[str] | None = None
    """By name, with all that they rest on."""
    only_calls: bool = False
    may_lack: bool = False
    """A table that the source does not have is no mistake."""


class Parcel(Mutable):
    """The items that are news to this vault, with their records. Their files are in the workspace."""

    state: RemoteState
    has_order: bool
    """All vaults put their instances and corrections in the source's order."""
    items: list[Item] = []
    tables: dict[str, TableInfo] = {}
    """All of the source's, by their items' ids."""
    instances: dict[str, SharedInstance] = {}
    segments: dict[str, SegmentInfo] = {}
    operations: dict[str, OperationInfo] = {}
    tombstones: dict[str, Tombstone] = {}

    def of_kind(self, kind: Kind) -> list[Item]:
        return [item for item in self.items if item.kind == kind]


class Download:
    def __init__(self, store: Store, source: PullSource, workspace: Workspace, state: RemoteState) -> None:
        self._store, self._source, self._objects, self._state = store, source, workspace.objects, state
        self._folder = workspace.folder / "incoming"

    def get(self, checksums: Collection[str]) -> None:
        """Take hold of objects, from this vault where it has them."""
        for each in checksums:
            items.check_name(HASH.fullmatch(each), each)
        missing = [each for each in set(checksums) if not self._objects.adopt(each, quick=True)]
        self._folder.mkdir(exist_ok=True)
        self._source.fetch(missing, self._folder)
        for checksum in missing:
            self._objects.take_in(self._folder / checksum, checksum)

    def path(self, checksum: str) -> Path:
        self.get([checksum])
        return Path(self._objects.path(checksum))

    def _read(self, chosen: Iterable[Item], kind: type[R]) -> dict[str, R]:
        named = {item.id: item.record for item in chosen if item.record}
        self.get(named.values())
        return {name: items.decode(Path(self._objects.path(each)), kind) for name, each in named.items()}

    def parcel(self, wanted: Wanted) -> Parcel:
        state, catalog, taken = self._state, self._store.catalog, self._state.taken
        news = [e for key, e in state.items.items() if key not in taken or taken[key].record != e.record]
        if wanted.only_calls:
            news = [item for item in news if item.kind in ("table", "segment", "tombstone")]
        parcel = Parcel(state, self._source.has_order, news)
        if not news and (wanted.tables is None or wanted.may_lack):
            return parcel
        for table in catalog.tables(deleted_too=True):  # so that an unchanged one is not fetched
            self._objects.put_bytes(items.encode(shared_table(table)))
        tables = self._read((item for item in state.items.values() if item.kind == "table"), TableInfo)
        parcel.tables = {name: items.checked_table(each) for name, each in tables.items()}
        if wanted.tables is not None:
            self._narrow(parcel, wanted)
        if parcel.of_kind("instance"):
            parcel.items += self._lost_here({item.key for item in parcel.items})
        self.get([item.record for item in parcel.items if item.record])
        for name, shared in self._read(parcel.of_kind("instance"), SharedInstance).items():
            parcel.instances[name] = items.checked_instance(name, shared)
        for name, segment in self._read(parcel.of_kind("segment"), SegmentInfo).items():
            items.check_name(segment.id == name, segment.id)
            if segment.reusable or not wanted.only_calls:
                parcel.segments[name] = segment
        for name, operation in self._read(parcel.of_kind("operation"), OperationInfo).items():
            parcel.operations[name] = operation.but(id=name)
        for name, tombstone in self._read(parcel.of_kind("tombstone"), Tombstone).items():
            parcel.tombstones[name] = tombstone.but(id=name)
        if wanted.only_calls:  # a table that this vault has is not renamed, promoted or deleted
            own = {each for table in catalog.tables() for each in table.ids}
            new = {name for name, table in parcel.tables.items() if own.isdisjoint(table.ids)}
            kept = {"segment": parcel.segments.keys(), "table": new, "tombstone": parcel.tombstones.keys()}
            parcel.items = [item for item in parcel.items if item.id in kept[item.kind]]
        self._get_files(parcel)
        return parcel

    def _get_files(self, parcel: Parcel) -> None:
        catalog, known = self._store.catalog, self._store.catalog.all_instance_ids()
        instances = [each for name, each in parcel.instances.items() if name not in known]
        pairs = ((each, catalog.segment(name)) for name, each in parcel.segments.items())
        segments = [each for each, own in pairs if own is None or own.checksum != each.checksum]
        items.needed_objects(instances, segments, parcel.of_kind("corrections"), self.path, self.get)

    def _narrow(self, parcel: Parcel, wanted: Wanted) -> None:
        every = list(self._state.items.values())
        owners = {each: name for name, table in parcel.tables.items() for each in table.ids}
        kept = {name: table for name, table in parcel.tables.items() if not table.deleted}
        live = {names.normal(each): name for name, t in kept.items() for each in (*t.aliases, t.name)}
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
        segments = self._read(parcel.of_kind("segment"), SegmentInfo)
        shared_calls = {f"segment/{name}" for name, each in segments.items() if each.pool in pools}
        used = shared_calls | items.modules_of(instances) | {each.key for each in parcel.of_kind("tombstone")}
        parcel.items = [e for e in parcel.items if owners.get(e.table) in chosen or e.key in used]

    def _lost_here(self, coming: Collection[str]) -> list[Item]:
        """What was taken before, and has since been erased here, though new instances may need it."""
        held, taken = self._state.items, self._state.taken
        with self._store.commit_lock():
            offer = Offer(self._store)
            whole = {each.key for table in offer.tables.values() for each in offer.corrections(table)}
            stamps = {f"segment/{each.id}": each.checksum for each in self._store.catalog.segments()}
        whole |= {key for key, stamp in stamps.items() if key in taken and taken[key].stamp == stamp}
        files = (each for each in held.values() if each.kind in ("segment", "corrections") and each.record)
        return [e for e in files if e.key in taken and e.key not in whole and e.key not in coming]

    def borrow(self, name: str) -> Instance | None:
        """An instance as the source has it, if this vault has since erased or deleted some of that."""
        own, item = instance_by_id(self._store, name), self._state.items.get(f"instance/{name}")
        if own is None or item is None or not item.record or not (own.archived or own.info.revision):
            return None
        with suppress(MissingObjectsError):
            shared = items.checked_instance(name, self._read([item], SharedInstance)[name])
            if not shared.deleted and (own.archived or shared.info.schema != own.info.schema):
                needs = items.needed_objects([shared], [], [], self.path, self.get)
                pairs = zip(shared.info.lineage, own.info.lineage, strict=True)
                lineage = tuple(edge.but(table_id=local.table_id) for edge, local in pairs)
                info = shared.info.but(table_id=own.table.id, sequence=own.info.sequence, lineage=lineage)
                return LooseInstance(self._store.layout, own.table, info, find=self.path, needs=needs)
        return None

    def rested_on(self, arrived: Collection[str]) -> list[Instance]:
        """Borrow what some instances were made from, however far up, and their tables' last before them."""
        catalog, found, seen = self._store.catalog, [], set(arrived)
        waiting = list(filter(None, map(catalog.instance, arrived)))
        held = self._state.items.values()
        earlier = {item.table: item.id for item in held if item.kind == "instance" and item.id not in seen}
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
