"""Lay out a source's instances, and put each table's in the order on which all vaults agree."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tablevault.sharing.items import LooseInstance, SharedInstance, refused
from tablevault.sharing.receiving.download import Parcel
from tablevault.sharing.receiving.tables import TableMatch
from tablevault.store.building import InstanceBuilder, describe, stage_remains
from tablevault.store.instances import Instance, archived_files, attachments, instance_by_id, live_instances
from tablevault.store.layout import DESCRIPTION
from tablevault.store.lookup import last_instance
from tablevault.store.records import InstanceInfo
from tablevault.store.shared import Contest
from tablevault.store.store import Store, Transaction
from tablevault.store.workspace import Workspace
from tablevault.writes.protocol import Operation
from tablevault.writes.tables import archive_instance


class JoinedInstances:
    """Decides when it is made, and changes nothing before `commit`."""

    def __init__(self, store: Store, workspace: Workspace, parcel: Parcel, tables: TableMatch) -> None:
        self._store, self._workspace, self._tables = store, workspace, tables
        self.new: dict[str, SharedInstance] = {}
        self.deleted: list[Instance] = []
        self.reordered_tables: set[str] = set()
        self.contests: list[Contest] = []
        self._staged: dict[str, InstanceBuilder | Path] = {}
        self._places = {e.id: at for at, e in enumerate(parcel.state.items.values()) if e.kind == "instance"}
        """Of all that the source has."""
        for name, shared in parcel.instances.items():
            if (known := instance_by_id(store, name)) is None:
                info = _with_local_ids(shared.info, tables)
                self.new[name] = SharedInstance(info, shared.deleted or tables[info.table_id].after.deleted)
            elif shared.deleted and not known.archived:
                self.deleted.append(known)
        for match in tables:
            if match.before and match.after.deleted and not match.before.deleted:
                left = sorted(self._kept(match.after.id))
                self.deleted += filter(None, (instance_by_id(store, each) for each in left))
        self._renumbered = self._order(parcel)
        """The ids of all that go to the end of the vault's order, new ones included."""
        bases = {each.base for each in self.contests}
        self.deleted_later = tuple(each.info.id for each in self.deleted if each.info.id in bases)
        """The ids of those that are deleted only once they have served as the base of a merge."""
        self.deleted = [each for each in self.deleted if each.info.id not in bases]

    def _kept(self, table_id: str, version: str | None = None) -> list[str]:
        gone = {each.info.id for each in self.deleted}
        return [name for name in self._store.catalog.instance_ids(table_id, version) if name not in gone]

    def _order(self, parcel: Parcel) -> list[str]:
        moving, by_table = list[str](), defaultdict[str, list[str]](list)
        for name, each in self.new.items():
            (moving if each.deleted else by_table[each.info.table_id]).append(name)

        def place(name: str) -> int:
            return self._places.get(name, len(parcel.state.items))

        for table_id, new in by_table.items():
            had = self._kept(table_id)
            if not self._places.keys() >= set(had):
                self.contests += self._contests(table_id)
            order = sorted([*had, *new], key=place) if parcel.has_order else [*had, *new]
            same = next((at for at, (a, b) in enumerate(zip(had, order, strict=False)) if a != b), len(had))
            moving += order[same:]
            self.reordered_tables |= {table_id} if same < len(had) else set()
        return sorted(moving, key=place)

    def _contests(self, table_id: str) -> Iterator[Contest]:
        catalog, shared = self._store.catalog, self._places
        new = [each.info for each in self.new.values() if each.info.table_id == table_id]
        for version, theirs in {e.version: e.id for e in new if not self.new[e.id].deleted}.items():
            own = self._kept(table_id, version)
            if own and own[-1] not in shared:
                known = [*catalog.instances(table_id), *catalog.instances(table_id, archived=True)]
                both = [each.id for each in known if each.version == version and each.id in shared]
                since = tuple(each.operation for each in (*new, *(e for e in known if e.id not in shared)))
                base = max(both, key=shared.__getitem__, default=None)
                yield Contest(table_id, version, base, own[-1], theirs, since)

    def _find(self, checksum: str) -> Path:
        return Path(self._workspace.objects.find(checksum))

    def live(self) -> Iterator[Instance]:
        """All that the vault will have."""
        gone = {each.info.id for each in self.deleted}
        yield from (each for each in live_instances(self._store) if each.info.id not in gone)
        yield from (LooseInstance.of(each, self._find) for each in self.new.values() if not each.deleted)

    def stage(self) -> None:
        previous: dict[str, Instance | None] = {}
        for name, shared in self.new.items():
            info, table = shared.info, self._tables[shared.info.table_id].after
            if shared.deleted:
                self._staged[name] = stage_remains(self._workspace, info)
                continue
            if table.id not in previous:
                own = self._store.catalog.table(table.id)
                previous[table.id] = last_instance(self._store, own) if own else None
            try:
                for file in (each for each in attachments(info) if each.kind.form == "text"):
                    self._find(file.checksum).read_bytes().decode()
            except UnicodeError:
                raise refused(f"an instance, {name}, with a file that is not text") from None
            (staged := InstanceBuilder(self._workspace, info, previous[table.id])).stage()
            if staged.info.checksums != info.checksums:
                raise refused(f"an instance, {name}, whose files are not those that it describes")
            self._staged[name] = staged
            previous[table.id] = LooseInstance(self._store.layout, table, staged.info, find=self._find)

    def commit(self, transaction: Transaction) -> None:
        """After the tables' folders have their new names. It sets what the tables have retired."""
        catalog, layout = transaction.catalog, transaction.layout
        for name in self._renumbered:
            known = self.new[name].info if name in self.new else catalog.instance(name)
            assert known is not None
            info, match = known.but(sequence=catalog.last_sequence() + 1), self._tables[known.table_id]
            if isinstance(staged := self._staged.get(name), Path):
                describe(staged / DESCRIPTION, info)
                listed = LooseInstance.of(self.new[name], self._find).listed_files()
                self._workspace.objects.publish([*archived_files(info).values(), *listed])
                catalog.add_instance(info, archived=True)
                transaction.move(staged, layout.instance(match.after, name, archived=True))
                continue
            if staged:
                staged.enter(transaction, match.after)
            else:
                catalog.renumber_instance(info)
                description = describe(self._workspace.scratch(), info)
                transaction.replace(description, layout.instance(match.after, name) / DESCRIPTION)
            if match.after.has_one_instance and not info.is_rejected:
                match.after = match.after.but(retired=info.sequence - 1)


def archive_and_erase(operation: Operation, transaction: Transaction, instance: Instance) -> None:
    archive_instance(operation, transaction, instance)
    transaction.catalog.add_erasure(instance.table.id, instance.info.id)


def _with_local_ids(info: InstanceInfo, tables: TableMatch) -> InstanceInfo:
    table_id = tables.of(info.table_id).id
    lineage = tuple(edge.but(table_id=tables.local_id(edge.table_id)) for edge in info.lineage)
    return info.but(table_id=table_id, lineage=lineage, shared_files=msgspec.UNSET, added_files=msgspec.UNSET)
