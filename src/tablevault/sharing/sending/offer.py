"""A vault's contents as the items of a remote, and which of them a push sends."""

from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from tablevault.errors import FormatError
from tablevault.sharing.items import SharedInstance, encode, modules_of
from tablevault.sharing.remote.objects import hash_of
from tablevault.store import calls, disk, records, tombstones
from tablevault.store.corrections import correction_files, file_id
from tablevault.store.erase import blanked, calls_used
from tablevault.store.instances import live_instances
from tablevault.store.journal import SCHEMA
from tablevault.store.lookup import find_table
from tablevault.store.shared import Item, Kind, RemoteState
from tablevault.store.store import Store
from tablevault.store.workspace import Workspace
from tablevault.values.records import Record

TableIds = Collection[str] | None
"""None stands for all tables."""
FULLER = "fuller"
"""The stamp of a segment of which this vault has calls that the remote lacks and needs."""
LOCAL_KINDS = ("push", "pull", "gc", "rebuild_catalog")
"""Operations that concern only the vault that ran them."""


class Offered(Record, frozen=True, dict=True):
    kind: Kind
    id: str
    table: str
    """The local id of its table, if it has one."""
    stamp: str
    record: bytes | SharedInstance | records.SegmentInfo

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.id}"

    @cached_property
    def data(self) -> bytes:
        return self.record if isinstance(self.record, bytes) else encode(self.record)

    def item(self, seen: int = 0) -> Item:
        return Item(kind=self.kind, id=self.id, table=self.table, record=hash_of(self.data), seen=seen)


def shared_table(table: records.TableInfo) -> records.TableInfo:
    """Without what each vault counts for itself."""
    return table.but(retired=0, corrections=0, corrections_checksum="", has_rivals=msgspec.UNSET)


def table_stamp(table: records.TableInfo) -> str:
    """The fields that can change, which a pull compares with each side's."""
    facts = [table.name, table.current or None, table.deleted, sorted(table.ids)]
    newer = [table.checks or (), table.been_current or ()]
    return encode([*facts, *newer] if any(newer) else facts).decode()


def instance_stamp(info: records.InstanceInfo, deleted: bool) -> str:
    return f"{info.revision or 0} {'deleted' if deleted else 'live'}"


def operation_stamp(operation: records.OperationInfo) -> str:
    return hash_of(encode(operation))[:16]


class Offer:
    """Call its methods while no commit can happen."""

    def __init__(self, store: Store, known: Collection[str] = ()) -> None:
        """`known` has the keys of the items that the remote holds."""
        self.store, self._known = store, known
        self.tables = {table.id: table for table in store.catalog.tables(deleted_too=True)}
        self.files: dict[str, Path] = {}
        """By checksum: those that do not lie among the vault's objects."""

    def resting_on(self, names: Collection[str]) -> set[str]:
        return self.sources_of([find_table(self.store, name).id for name in names])

    def sources_of(self, table_ids: Collection[str], *, copies_too: bool = False) -> set[str]:
        """The ids of these tables, and of all that any of their instances read, however far up."""
        waiting, found = list(table_ids), set()
        while waiting:
            if (table_id := waiting.pop()) not in found and table_id in self.tables:
                found.add(table_id)
                edges = (edge for each in self.store.catalog.instances(table_id) for edge in each.lineage)
                followed = (edge for edge in edges if copies_too or edge.field != records.COPY_FIELD)
                waiting += [edge.table_id for edge in followed if edge.table_id]
        return found

    def everything(self) -> Iterator[Offered]:
        """Instances, segments and files of corrections come in this vault's order."""
        catalog, layout = self.store.catalog, self.store.layout
        carried_on = {each for table in self.tables.values() if not table.deleted for each in table.ids}
        for table in self.tables.values():
            if not (table.deleted and table.id in carried_on):
                name = next((each for each in table.ids if f"table/{each}" in self._known), table.id)
                yield Offered("table", name, table.id, table_stamp(table), encode(shared_table(table)))
            yield from self.corrections(table)
        instances = [(info, gone) for gone in (False, True) for info in catalog.instances(archived=gone)]
        for info, gone in sorted(instances, key=lambda pair: pair[0].sequence):
            stamp = instance_stamp(info, gone)
            yield Offered("instance", info.id, info.table_id, stamp, SharedInstance(info, gone))
        for segment in catalog.segments():
            self.files[segment.checksum] = layout.segment(segment.id)
            yield Offered("segment", segment.id, segment.table_id, segment.checksum, segment)
        for operation in catalog.operations():
            if operation.status not in records.UNFINISHED and operation.kind not in LOCAL_KINDS:
                stamp = operation_stamp(operation)
                yield Offered("operation", operation.id, operation.table_id or "", stamp, encode(operation))
        for name, data in disk.read_texts(layout.code, ".py").items():
            if (name := name.removesuffix(".py")).isidentifier():
                yield Offered("module", name, "", hash_of(data), data)
        for tombstone in tombstones.all_tombstones(layout):
            yield Offered("tombstone", tombstone.id, tombstone.table_id, "", tombstones.encode(tombstone))

    def corrections(self, table: records.TableInfo) -> Iterator[Offered]:
        for data in correction_files(self.store.layout, table).values():
            yield Offered("corrections", file_id(data), table.id, hash_of(data), data)

    def find(self, checksum: str) -> Path:
        """Raises `FormatError` if the vault lacks it."""
        if path := self.look_for(checksum):
            return path
        root = self.store.layout.root
        raise FormatError(f"the file {checksum} of {root} is missing; verify() lists the damage")

    def look_for(self, checksum: str) -> Path | None:
        path = self.files.get(checksum) or self.store.layout.objects / checksum
        return path if path.exists() else self._links.get(checksum)

    @cached_property
    def _links(self) -> dict[str, Path]:
        """Instances have their own links, which serve where the objects were not copied along."""
        found: dict[str, Path] = {}
        for instance in live_instances(self.store):
            found |= {checksum: instance.folder / name for name, checksum in instance.info.checksums.items()}
            if not instance.info.shared_files:
                found |= {checksum: path for path, checksum in instance.artifacts()}
        return {checksum: path for checksum, path in found.items() if path.exists()}


class News(Record, frozen=True):
    sent: list[Offered]
    removed: list[Item]
    erases: bool


def choose_news(offer: Offer, state: RemoteState, tables: TableIds, workspace: Workspace) -> News:
    """Call it after a pull of the tables, while no commit can happen."""
    chosen = everything = list(offer.everything())
    instances = [each.record for each in everything if isinstance(each.record, SharedInstance)]
    if tables is not None:
        due = _tombstones_for(offer, state, tables)
        due |= modules_of(each for each in instances if each.info.table_id in tables)
        chosen = [each for each in everything if each.table in tables or each.key in due]
    if forgets := must_clean(offer, state, tables):  # whatever the remote holds may hold the rows
        keys = {each.key for each in chosen}
        chosen = [e for e in everything if e.key in keys or (e.key in state.taken and e.kind != "module")]
    erasing = {each.info.table_id for each in instances if each.deleted}
    has_forgotten = any(each.kind == "tombstone" for each in everything)

    def is_news(each: Offered) -> bool:
        taken, item = state.taken.get(each.key), state.items.get(each.key)
        if taken is None or item is None or item.record is None:
            return item is None or item.record is None
        if each.kind == "segment":  # what only gc took from this vault stays for the others
            may_differ = taken.stamp == FULLER or has_forgotten or each.table in erasing
            return may_differ and each.stamp != taken.stamp
        is_revised = each.kind != "instance" or not each.stamp.startswith("0 ")
        return each.stamp != taken.stamp or (forgets and is_revised and each.item().record != item.record)

    sent = list(filter(is_news, chosen))
    removed = []
    if tables is not None:
        sent += _borrowed_calls(offer, state, tables, workspace)
    else:  # deleted modules, and the corrections of deleted tables
        present = {each.key for each in everything}
        for key, item in state.items.items():
            is_taken = key in state.taken and state.taken[key].record == item.record
            if item.kind in ("module", "corrections") and item.record and is_taken and key not in present:
                removed.append(item.but(record=None))
    replaces = any(each.key in state.items and each.kind in ("instance", "segment") for each in sent)
    return News(sent, removed, forgets or replaces or any(each.kind != "module" for each in removed))


def must_clean(offer: Offer, state: RemoteState, tables: TableIds) -> bool:
    """Whether the remote may hold rows that a tombstone covers."""
    keys = _tombstones_for(offer, state, tables)
    return any(key not in state.items or not state.is_thorough for key in keys)


def _tombstones_for(offer: Offer, state: RemoteState, tables: TableIds) -> set[str]:
    """The keys of those that concern these tables, what the remote holds, or what either was made from."""
    found, catalog = tombstones.all_tombstones(offer.store.layout), offer.store.catalog
    if found and tables is not None:
        held = {item.table for item in state.items.values()}
        ids = {*tables, *(each.id for each in offer.tables.values() if not held.isdisjoint(each.ids))}
        ids, known = offer.sources_of(ids, copies_too=True), catalog.tables(deleted_too=True)
        found = [each for each in found if any(t.id in ids for t in tombstones.covered_tables(known, each))]
    return {f"tombstone/{each.id}" for each in found}


def _borrowed_calls(
    offer: Offer, state: RemoteState, tables: Collection[str], workspace: Workspace
) -> Iterator[Offered]:
    """Through a shared cache, a table can use another's calls. Only those go, as calls of its own."""
    store = offer.store
    instances = [each for each in live_instances(store) if each.table.id in tables]
    for name, mask in calls_used(store, instances).items():
        info, taken = store.catalog.segment(name), state.taken.get(f"segment/{name}")
        if info is None or info.table_id in tables or (taken and taken.stamp != FULLER):
            continue
        user, builder = next(
            (each, builder)
            for each in instances
            for builder in each.info.builders
            if name in each.segments(builder) or (info.of_steps and name in calls_used(store, [each]))
        )
        info = info.but(table_id=user.table.id, builder=builder.name, columns=builder.columns, errors=0)
        others = [each for each in SCHEMA.names if each not in ("key", "time", "duration")]
        only_used = blanked(store.layout.segment(name), dict.fromkeys(others, ~mask))
        path = workspace.scratch()
        written: records.SegmentInfo = calls.write_segment(path, info, only_used) or info
        offer.files[written.checksum] = path
        offered = Offered("segment", name, user.table.id, FULLER, written)
        if taken is None or taken.record != offered.item().record:
            yield offered
