"""Commit a parcel to the vault, in one transaction."""

from pathlib import Path

from tablevault.errors import counted
from tablevault.sharing.items import encode
from tablevault.sharing.receiving.calls import JoinedCalls
from tablevault.sharing.receiving.corrections import JoinedCorrections, items_of
from tablevault.sharing.receiving.download import Parcel
from tablevault.sharing.receiving.instances import JoinedInstances, archive_and_erase
from tablevault.sharing.receiving.tables import TableMatch
from tablevault.sharing.remote.objects import hash_of
from tablevault.sharing.sending.offer import instance_stamp, operation_stamp, table_stamp
from tablevault.sharing.sources import Moved
from tablevault.store import shared, tables, tombstones
from tablevault.store.catalog import EVERYTHING
from tablevault.store.instances import instance_by_id
from tablevault.store.names import CAPTURED_ENDING, check_case
from tablevault.store.records import UNFINISHED, Lock
from tablevault.store.shared import RemoteState, Taken, Unsettled
from tablevault.store.store import Transaction
from tablevault.writes.protocol import Operation, table_lock


def receive(operation: Operation, parcel: Parcel, moved: Moved, notes: list[str]) -> RemoteState:
    """Gives the state that it has saved."""
    store = operation.store
    while True:
        with store.commit_lock():
            reception = _Reception(operation, parcel)
            held = [lock for lock in reception.locks() if set(store.catalog.holders(lock)) - {operation.id}]
            if not held:
                state = reception.commit(moved)
                notes += reception.notes
                return state
        operation.lock(held)  # it waits, or says who is in the way


class _Reception:
    """Make and commit it while no other commit can happen."""

    def __init__(self, operation: Operation, parcel: Parcel) -> None:
        self._operation, self._store, self._parcel = operation, operation.store, parcel
        self._workspace = workspace = operation.workspace
        self.notes: list[str] = []
        self._stamps: dict[str, str | None] = {}
        self._tables = TableMatch(self._store, parcel, self.notes)
        self._instances = JoinedInstances(self._store, workspace, parcel, self._tables)
        corrected = [each for each in self._tables if items_of(parcel, self._tables, each.after)]
        self._corrections = [JoinedCorrections(workspace, parcel, self._tables, each) for each in corrected]

    def locks(self) -> list[Lock]:
        """Only adding needs none."""
        reordered = {each.match.after.id for each in self._corrections if each.is_reordered}
        reordered |= self._instances.reordered_tables
        locks = [Lock(each.table.id, each.info.id) for each in self._instances.deleted]
        for before, after in ((each.before, each.after) for each in self._tables if each.before):
            if before.id in reordered or (before.name, before.deleted) != (after.name, after.deleted):
                locks.append(table_lock(before))
        return locks

    def commit(self, moved: Moved) -> RemoteState:
        store, workspace, instances = self._store, self._workspace, self._instances
        instances.stage()
        calls = JoinedCalls(store, workspace, self._parcel, self._tables, instances.live())
        workspace.objects.sync()
        with store.transaction() as transaction:
            for instance in instances.deleted:
                archive_and_erase(self._operation, transaction, instance)
            self._move_tables(transaction)
            instances.commit(transaction)
            calls.commit(transaction)
            self._stamps |= calls.stamps
            for corrections in self._corrections:
                corrections.commit(transaction)
                self._stamps |= corrections.stamps
            for match in self._tables:
                if match.after != store.catalog.table(match.after.id):
                    tables.save(transaction, workspace, match.after)
            if calls.erases:
                store.catalog.add_erasure("", EVERYTHING)  # for the files that those calls named
            self._add_operations(transaction)
            self._add_modules(transaction, moved)
            state = self._save_state(transaction)
            store.catalog.drop_locks(self._operation.id, self.locks())
            sequences = {name: info.sequence for name, info in calls.infos.items()}
            transaction.record(self._operation.current(), "received", self._operation.info.author, sequences)
        workspace.objects.unpin()
        new = [each.info for each in instances.new.values() if not each.deleted]
        moved.counts.update(instance=len(new), deletion=len(instances.deleted))
        moved.counts["call"] += sum(each.calls for each in calls.new if not each.index)
        moved.counts["correction"] += sum(each.received for each in self._corrections)
        touched = {each.table_id for each in new} | {each.table_id for each in calls.new}
        touched |= {each.table.id for each in instances.deleted}
        moved.tables |= {e.after.name for e in self._tables if e.after.id in touched or e.after != e.before}
        for each in (each for each in self._corrections if each.conflicts):
            self.notes.append(f'{counted(each.conflicts, "cell")} of "{each.match.after.name}" in conflict')
        return state

    def _move_tables(self, transaction: Transaction) -> None:
        layout, workspace = self._store.layout, self._workspace
        for before, after in ((each.before, each.after) for each in self._tables):
            if before and after.deleted and not before.deleted:
                tables.archive(transaction, workspace, before)
            elif not after.deleted and (before is None or before.name != after.name):
                tables.take_name(transaction, workspace, after.name, after.id)
                if before:
                    transaction.move(layout.table(before), layout.table(after))
                tables.save(transaction, workspace, after)
        for match in self._tables:  # a table that took a name has ended another's alias
            now = transaction.catalog.table(match.after.id)
            match.after = match.after.but(aliases=now.aliases) if now else match.after

    def _add_operations(self, transaction: Transaction) -> None:
        for name, theirs in self._parcel.operations.items():
            if (operation := transaction.catalog.operation(name)) is None and theirs.status not in UNFINISHED:
                operation = theirs.but(table_id=self._tables.local_id(theirs.table_id))
                transaction.record(operation, "pulled", self._operation.info.author)
            self._stamps[f"operation/{name}"] = operation_stamp(operation) if operation else None

    def _add_modules(self, transaction: Transaction, moved: Moved) -> None:
        layout, known = self._store.layout, self._parcel.state.taken
        unshared = [each.stem for each in layout.code.glob("*.py") if f"module/{each.stem}" not in known]
        for item in self._parcel.of_kind("module"):
            check_case("arriving module", [item.id] if item.record else [], unshared)
            path, taken = layout.module(item.id), known.get(item.key)
            ours = hash_of(path.read_bytes()) if path.is_file() else None
            self._stamps[item.key] = item.record
            if ours == item.record:
                continue
            objects, archived = self._workspace.objects, layout.archived_module(item.id)
            theirs = item.record and self._workspace.stage(Path(objects.path(item.record)).read_bytes())
            # A function's module belongs to its builder, and of those the first pushed holds.
            if ours != (taken and taken.record) and not (theirs and CAPTURED_ENDING.search(item.id)):
                note = f"both sides changed the module {item.id}; this vault's stays, and a push sends it"
                self.notes.append(f"{note}. The other is kept as {archived}" if theirs else note)
                if theirs:
                    transaction.move(theirs, archived)
                continue
            if not theirs:
                transaction.move(path, archived)
            else:
                if ours:
                    transaction.move(self._workspace.stage(path.read_bytes()), archived)
                transaction.replace(theirs, path)
            moved.modules.add(item.id)

    def _save_state(self, transaction: Transaction) -> RemoteState:
        parcel, layout, stamps = self._parcel, self._store.layout, self._stamps
        for name, each in parcel.instances.items():
            own = instance_by_id(self._store, name)
            stamps[f"instance/{name}"] = instance_stamp(own.info if own else each.info, each.deleted)
        stamps |= {f"table/{name}": table_stamp(each) for name, each in parcel.tables.items()}
        stamps |= {f"tombstone/{name}": "" for name in parcel.tombstones}
        taken = {item.key: Taken(item.record, stamps.get(item.key)) for item in parcel.items}
        state = parcel.state.but(taken=parcel.state.taken | taken)
        transaction.replace(self._workspace.stage(encode(state)), shared.state_file(layout, state.address))
        known = [each.id for each in tombstones.all_tombstones(layout)]
        arrived = (*self._instances.new, *parcel.segments, *parcel.operations) if known else ()
        shared_ones = [each for each in known if f"tombstone/{each}" in state.items]
        left = Unsettled(
            arrived=arrived,
            tombstones=tuple(each for each in known if arrived and each not in shared_ones),
            checks=tuple(shared_ones) if arrived and not state.is_thorough else (),
            contests=tuple(self._instances.contests),
            deletions=self._instances.deleted_later,
        )
        if left != Unsettled():
            transaction.replace(self._workspace.stage(encode(left)), layout.unsettled)
        return state
