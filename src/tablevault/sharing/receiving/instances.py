"""Lay out a source's instances, and put each table's in the order on which all vaults agree."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tablevault.sharing.items import Find, LooseInstance, SharedInstance, refused
from tablevault.sharing.receiving.download import Parcel
from tablevault.sharing.receiving.tables import TableMatch
from tablevault.store.attachments import archived_files, attachments
from tablevault.store.building import InstanceBuilder, describe, stage_remains
from tablevault.store.erase import live_instances
from tablevault.store.instances import Instance
from tablevault.store.layout import DESCRIPTION
from tablevault.store.lookup import instance_by_id
from tablevault.store.records import InstanceInfo
from tablevault.store.shared import Contest
from tablevault.store.store import Store, Transaction
from tablevault.store.workspace import Workspace
from tablevault.writes.protocol import Operation
from tablevault.writes.tables import archive_instance


@dataclass
class JoinedInstances:
    tables: TableMatch
    new: dict[str, SharedInstance] = field(default_factory=dict)
    deleted: list[Instance] = field(default_factory=list)
    deleted_later: list[str] = field(default_factory=list)
    """The ids of those that are deleted only once they have served as the base of a merge."""
    shared: Collection[str] = ()
    """The ids of all that the source has."""
    renumbered: list[str] = field(default_factory=list)
    """The ids of all that go to the end of the vault's order, new ones included."""
    reordered_tables: set[str] = field(default_factory=set)
    contests: list[Contest] = field(default_factory=list)
    _staged: dict[str, InstanceBuilder | Path] = field(default_factory=dict)
    _listed: dict[str, list[str]] = field(default_factory=dict)
    """The objects that each deleted one still has."""

    def live(self, store: Store, workspace: Workspace) -> Iterator[Instance]:
        """All that the vault will have."""
        gone, find = {each.info.id for each in self.deleted}, _finder(workspace)
        yield from (each for each in live_instances(store) if each.info.id not in gone)
        yield from (LooseInstance.of(each, find) for each in self.new.values() if not each.deleted)

    def stage(self, store: Store, workspace: Workspace) -> None:
        previous: dict[str, Instance | None] = {}
        for name, shared in self.new.items():
            info = shared.info
            loose = LooseInstance(
                store.layout, self.tables[info.table_id].after, info, find=_finder(workspace)
            )
            if shared.deleted:
                self._staged[name] = stage_remains(workspace, info)
                self._listed[name] = list(LooseInstance.of(shared, loose.find).listed_files())
                continue
            if info.table_id not in previous:
                latest = store.catalog.latest(info.table_id)
                previous[info.table_id] = instance_by_id(store, latest.id) if latest else None
            _check_texts(loose)
            (staged := InstanceBuilder(workspace, info, previous[info.table_id])).stage()
            if staged.info.checksums != info.checksums:
                raise refused(f"an instance, {name}, whose files are not those that it describes")
            self._staged[name] = staged
            previous[info.table_id] = LooseInstance(store.layout, loose.table, staged.info, find=loose.find)

    def delete(self, operation: Operation, transaction: Transaction) -> None:
        for instance in self.deleted:
            archive_instance(operation, transaction, instance)
            transaction.catalog.add_erasure(instance.table.id, instance.info.id)

    def commit(self, transaction: Transaction, workspace: Workspace) -> None:
        """After the tables' folders have their new names. It sets what `tables` have retired."""
        catalog, layout = transaction.catalog, transaction.layout
        for name in self.renumbered:
            known = self.new[name].info if name in self.new else catalog.instance(name)
            assert known is not None
            info, match = known.but(sequence=catalog.last_sequence() + 1), self.tables[known.table_id]
            if isinstance(staged := self._staged.get(name), Path):
                describe(staged / DESCRIPTION, info)
                workspace.objects.publish([*archived_files(info).values(), *self._listed[name]])
                catalog.add_instance(info, archived=True)
                transaction.move(staged, layout.instance(match.after, name, archived=True))
                continue
            if staged:
                staged.enter(transaction, match.after)
            else:
                catalog.renumber_instance(info)
                description = describe(workspace.scratch(), info)
                transaction.replace(description, layout.instance(match.after, name) / DESCRIPTION)
            if match.after.has_one_instance and not info.is_rejected:
                match.after = match.after.but(retired=info.sequence - 1)


def _finder(workspace: Workspace) -> Find:
    return lambda checksum: Path(workspace.objects.find(checksum))


def _check_texts(instance: Instance) -> None:
    try:
        for each in attachments(instance.info):
            if each.kind.form == "text":
                instance.path_of(each.checksum).read_bytes().decode()
    except UnicodeError:
        raise refused(f"an instance, {instance.info.id}, with a file that is not text") from None


def join_instances(store: Store, parcel: Parcel, tables: TableMatch, *, has_order: bool) -> JoinedInstances:
    joined, catalog = JoinedInstances(tables), store.catalog
    by_table: dict[str, list[str]] = defaultdict(list)
    for name, shared in parcel.instances.items():
        if (known := instance_by_id(store, name)) is None:
            info = _with_local_ids(shared.info, tables)
            joined.new[name] = SharedInstance(info, shared.deleted or tables[info.table_id].after.deleted)
            by_table[info.table_id] += [] if joined.new[name].deleted else [name]
        elif shared.deleted and not known.archived:
            joined.deleted.append(known)
    for match in tables:
        if match.before and match.after.deleted and not match.before.deleted:
            left = set(catalog.instance_ids(match.after.id)) - {each.info.id for each in joined.deleted}
            joined.deleted += filter(None, (instance_by_id(store, each) for each in sorted(left)))
    gone = {each.info.id for each in joined.deleted}
    places = {item.id: at for at, item in enumerate(parcel.state.items.values()) if item.kind == "instance"}
    joined.shared = places
    moving = [name for name, each in joined.new.items() if each.deleted]
    last: list[str] = []
    for table_id, new in by_table.items():
        had = [name for name in catalog.instance_ids(table_id) if name not in gone]
        joined.contests += _contests(store, gone, joined, table_id, places)
        order = (
            sorted([*had, *new], key=lambda name: places.get(name, len(parcel.state.items)))
            if has_order
            else [*had, *new]
        )
        same = next((at for at, (a, b) in enumerate(zip(had, order, strict=False)) if a != b), len(had))
        moving += [name for name in order[same:] if name in places]
        last += [name for name in order[same:] if name not in places]
        joined.reordered_tables |= {table_id} if same < len(had) else set()
    bases = {each.base for each in joined.contests}
    joined.deleted_later = [each.info.id for each in joined.deleted if each.info.id in bases]
    joined.deleted = [each for each in joined.deleted if each.info.id not in bases]
    joined.renumbered = [*sorted(moving, key=places.__getitem__), *last]
    return joined


def _contests(
    store: Store, gone: Collection[str], joined: JoinedInstances, table_id: str, shared: dict[str, int]
) -> Iterator[Contest]:
    new = [each.info for each in joined.new.values() if each.info.table_id == table_id]
    for version, theirs in {each.version: each.id for each in new if not joined.new[each.id].deleted}.items():
        own = [name for name in store.catalog.instance_ids(table_id, version) if name not in gone]
        if own and own[-1] not in shared:
            known = [*store.catalog.instances(table_id), *store.catalog.instances(table_id, archived=True)]
            both = [each.id for each in known if each.version == version and each.id in shared]
            since = tuple(each.operation for each in (*new, *(e for e in known if e.id not in shared)))
            base = max(both, key=shared.__getitem__, default=None)
            yield Contest(
                table_id=table_id, version=version, base=base, ours=own[-1], theirs=theirs, operations=since
            )


def _with_local_ids(info: InstanceInfo, tables: TableMatch) -> InstanceInfo:
    return info.but(
        table_id=tables.of(info.table_id).id,
        lineage=tuple(edge.but(table_id=tables.local_id(edge.table_id)) for edge in info.lineage),
        shared_files=msgspec.UNSET,
        added_files=msgspec.UNSET,
    )
