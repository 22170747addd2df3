"""A vault's contents as the items of a remote."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from tablevault.errors import FormatError
from tablevault.sharing.items import SharedInstance, encode, hash_of
from tablevault.store import disk, tombstones
from tablevault.store.corrections import file_id
from tablevault.store.erase import live_instances
from tablevault.store.lookup import find_table
from tablevault.store.records import (
    COPY_FIELD,
    UNFINISHED,
    InstanceInfo,
    OperationInfo,
    SegmentInfo,
    TableInfo,
)
from tablevault.store.shared import Item, Kind
from tablevault.store.store import Store

LOCAL_KINDS = ("push", "pull", "gc", "rebuild_catalog")
"""Operations that concern only the vault that ran them."""


@dataclass(frozen=True)
class Offered:
    kind: Kind
    id: str
    table: str
    """The local id of its table, if it has one."""
    stamp: str
    record: bytes | SharedInstance | SegmentInfo

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.id}"

    @cached_property
    def data(self) -> bytes:
        return self.record if isinstance(self.record, bytes) else encode(self.record)

    def item(self, seen: int = 0) -> Item:
        return Item(kind=self.kind, id=self.id, table=self.table, record=hash_of(self.data), seen=seen)


def shared_table(table: TableInfo) -> TableInfo:
    """Without what each vault counts for itself."""
    return table.but(retired=0, corrections=0, corrections_checksum="", has_rivals=msgspec.UNSET)


def table_stamp(table: TableInfo) -> str:
    """The fields that can change, which a pull compares with each side's."""
    facts = [table.name, table.current or None, table.deleted, sorted(table.ids)]
    newer = [table.checks or (), table.been_current or ()]
    return encode([*facts, *newer] if any(newer) else facts).decode()


def instance_stamp(info: InstanceInfo, deleted: bool) -> str:
    return f"{info.revision or 0} {'deleted' if deleted else 'live'}"


def operation_stamp(operation: OperationInfo) -> str:
    return hash_of(encode(operation))[:16]


class Offer:
    """Call its methods while no commit can happen."""

    def __init__(self, store: Store, known: Mapping[str, Item]) -> None:
        """`known` is what the remote holds."""
        self.store, self._known = store, known
        self.tables = {table.id: table for table in store.catalog.tables(deleted_too=True)}
        self._files: dict[str, Path] = {}

    def resting_on(self, names: Collection[str]) -> set[str]:
        return self.sources_of([find_table(self.store, name).id for name in names])

    def sources_of(self, table_ids: Collection[str], *, copies_too: bool = False) -> set[str]:
        """The ids of these tables, and of all that any of their instances read, however far up."""
        waiting, found = list(table_ids), set()
        while waiting:
            if (table_id := waiting.pop()) not in found and table_id in self.tables:
                found.add(table_id)
                edges = (edge for each in self.store.catalog.instances(table_id) for edge in each.lineage)
                waiting += [e.table_id for e in edges if e.table_id and (copies_too or e.field != COPY_FIELD)]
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
        instances = [
            SharedInstance(info, each) for each in (False, True) for info in catalog.instances(archived=each)
        ]
        for each in sorted(instances, key=lambda each: each.info.sequence):
            yield Offered(
                "instance", each.info.id, each.info.table_id, instance_stamp(each.info, each.deleted), each
            )
        for info in catalog.segments():
            self._files[info.checksum] = layout.segment(info.id)
            yield Offered("segment", info.id, info.table_id, info.checksum, info)
        for operation in catalog.operations():
            if operation.status not in UNFINISHED and operation.kind not in LOCAL_KINDS:
                stamp = operation_stamp(operation)
                yield Offered("operation", operation.id, operation.table_id or "", stamp, encode(operation))
        for name, data in disk.read_texts(layout.code, ".py").items():
            if (name := name.removesuffix(".py")).isidentifier():
                yield Offered("module", name, "", hash_of(data), data)
        for tombstone in tombstones.all_tombstones(layout):
            yield Offered("tombstone", tombstone.id, tombstone.table_id, "", tombstones.encode(tombstone))

    def corrections(self, table: TableInfo) -> Iterator[Offered]:
        for number in () if table.deleted else range(1, table.corrections + 1):
            data = disk.without_git_line_ends(self.store.layout.correction_file(table, number).read_bytes())
            yield Offered("corrections", file_id(data), table.id, hash_of(data), data)

    def add_file(self, checksum: str, path: Path) -> None:
        self._files[checksum] = path

    def find(self, checksum: str) -> Path:
        """Raises `FormatError` if the vault lacks it."""
        if path := self.look_for(checksum):
            return path
        raise FormatError(
            f"the file {checksum} of {self.store.layout.root} is missing; verify() lists the damage"
        )

    def look_for(self, checksum: str) -> Path | None:
        path = self._files.get(checksum) or self.store.layout.objects / checksum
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
