"""Create, rename and delete tables, promote a version, delete instances, and free what nothing uses."""

from __future__ import annotations

from dataclasses import replace

from tablevault.errors import ArgumentError
from tablevault.store import names, tables
from tablevault.store.building import stage_remains
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.erase import Freed, erase_calls, erase_deleted, idle_calls, sweep
from tablevault.store.instances import DATA_FOLDERS, Instance
from tablevault.store.lookup import find_instance
from tablevault.store.opening import catch_up
from tablevault.store.records import Lock, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace
from tablevault.writes.checking import given_checks
from tablevault.writes.promoting import promote
from tablevault.writes.protocol import Operation, Writes, table_lock


class TableWrites(Writes):
    def create_table(
        self,
        table_name: str,
        *,
        description: str = "",
        single_active: bool = False,
        has_side_effects: bool = False,
        exist_ok: bool = False,
        process_id: str | None = None,
    ) -> str:
        """Create an empty table.

        With `single_active`, only its newest instance can be referenced. `has_side_effects` is for
        builders that change the world outside: an execution retires the earlier instances as it begins.
        """
        flags = {"single_active": bool(single_active), "has_side_effects": bool(has_side_effects)}
        logged = {"table": table_name, "description": description, **flags}
        with self._operate("create_table", process_id, **logged) as operation:
            table = new_table(operation, table_name, names.new_table_id())
            table = table.but(description=names.check_text("description", description), **flags)
            with operation.commit() as transaction:
                found = self._store.catalog.table_named(table_name)
                if found is None or names.normal(found.name) != names.normal(table_name):
                    tables.create(transaction, operation.workspace, table)
                else:
                    table, exists = found, f'table "{found.name}" exists already'
                    if not exist_ok:
                        raise ArgumentError(f"{exists}; pass exist_ok=True to use it").advising("exist_ok")
                    for flag, wanted in flags.items():
                        if wanted and not getattr(found, flag):
                            raise ArgumentError(f"{exists}, without {flag}, which cannot change")
                operation.update(table=table.name, table_id=table.id)
        return operation.id

    def rename_table(self, table_name: str, new_table_name: str, *, process_id: str | None = None) -> str:
        """Rename a table. The old name stays an alias until a new table takes it."""
        logged = {"table": table_name, "new_table_name": new_table_name}
        with self._operate("rename_table", process_id, **logged) as operation:
            names.check_table_name(new_table_name)
            table = operation.lock_table(table_name, lambda table: [table_lock(table)])
            with operation.commit() as transaction:
                table = self._store.catalog.table(table.id) or table  # another table may have taken an alias
                tables.take_name(transaction, operation.workspace, new_table_name, table.id)
                renamed = table.renamed(new_table_name)
                transaction.move(transaction.layout.table(table), transaction.layout.table(renamed))
                tables.save(transaction, operation.workspace, renamed)
        return operation.id

    def delete_table(self, table_name: str, *, process_id: str | None = None) -> str:
        """Delete a table's data, artifacts, corrections and recorded results. The rest is archived."""
        store = self._store
        with self._operate("delete_table", process_id, table=table_name) as operation:
            table = operation.lock_table(table_name, lambda table: [table_lock(table)])
            instances = store.catalog.instances(table.id)
            operation.update(arguments={"instances": len(instances)})
            with operation.commit() as transaction:
                for info in instances:
                    archive_instance(operation, transaction, Instance(store.layout, table, info))
                for version in tables.draft_versions(store.layout, table):
                    tables.archive_draft(transaction, table, version)
                tables.archive(transaction, operation.workspace, table)
        return operation.id

    def delete_instance(self, table_name: str, instance_id: str, *, process_id: str | None = None) -> str:
        """Delete an instance's data and artifacts, and the recorded results that only it used."""
        logged = {"table": table_name, "instance_id": instance_id}
        with self._operate("delete_instance", process_id, **logged) as operation:
            names.check_text("instance_id", instance_id)
            is_id = names.is_id(instance_id)
            table = operation.lock_table(table_name, lambda t: [Lock(t.id, instance_id)] if is_id else [])
            instance = find_instance(self._store, table, instance_id)
            with operation.commit(instance_id=instance_id, version=instance.info.version) as transaction:
                archive_instance(operation, transaction, instance)
                self._store.catalog.add_erasure(table.id, instance_id)
        return operation.id

    def promote(
        self,
        table_name: str | None,
        version: str,
        *,
        skip_checks: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Make a version the current one: what reads and writes mean where they name none.

        With no table, in every table that has it, at once. One table alone is refused while it reads
        a version that is not current. It makes no call, and leaves other readers stale. If the version
        lacks some of a table's corrections, it gets a new instance with them. One that fails a check, or
        whose sources have changed, is refused unless `skip_checks` gives a reason.
        """
        logged = given_checks(None, skip_checks)
        with self._operate("promote", process_id, table=table_name, **logged) as operation:
            promote(operation, table_name, version)
        return operation.id

    def gc(self, dry_run: bool = False, *, unused_calls: bool = False) -> Freed:
        """Free the files that nothing uses.

        Recorded results that no instance uses could still be reused, so they go only with `unused_calls`.
        """
        store = self._store

        def collect(workspace: Workspace) -> Freed:
            if not unused_calls:
                return sweep(store, dry_run=dry_run, erased={})
            count, erased = erase_calls(store, workspace, idle_calls(store), dry_run=dry_run)
            return replace(sweep(store, dry_run=dry_run, erased=erased), calls=count)

        catch_up(store, self._actor.author)  # what the catalog does not know would look unused
        if dry_run:
            with store.commit_lock():
                return collect(Workspace.of(store.layout, "unused"))
        recover(store)
        clear_leftovers(store)
        with self._operate("gc", None, unused_calls=unused_calls) as operation:
            operation.lock([])
            with store.exclusive():
                store.finish_commit()
                freed = collect(operation.workspace)
                erase_deleted(store, operation.workspace)
            with operation.commit():
                files = f"{freed.files:,} files ({freed.bytes:,} bytes)"
                operation.note(f"freed {files} and {freed.calls:,} calls")
        return freed


def new_table(operation: Operation, name: str, table_id: str) -> TableInfo:
    return TableInfo(id=table_id, name=names.check_table_name(name), **operation.stamp())


def archive_instance(operation: Operation, transaction: Transaction, instance: Instance) -> None:
    transaction.catalog.archive_instance(instance.info.id)
    archived = transaction.layout.instance(instance.table, instance.info.id, archived=True)
    is_lost = not instance.folder.exists()
    folder = stage_remains(operation.workspace, instance.info) if is_lost else instance.folder
    transaction.move(folder, archived)
    for name in DATA_FOLDERS:
        transaction.move(archived / name, operation.workspace.scratch())
