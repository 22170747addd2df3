"""Create, rename and delete tables, delete instances, and free what nothing uses."""

from dataclasses import replace

from tablevault.errors import ArgumentError
from tablevault.provenance.actor import Actor
from tablevault.store import names, tables
from tablevault.store.attachments import DATA_FOLDERS
from tablevault.store.building import stage_remains
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.erase import Freed, erase_calls, erase_deleted, idle_calls, sweep
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance
from tablevault.store.names import check_text
from tablevault.store.opening import catch_up
from tablevault.store.records import Lock, TableInfo
from tablevault.store.store import Store, Transaction
from tablevault.store.workspace import Workspace
from tablevault.writes.protocol import Operation, operate, table_lock


def new_table(
    operation: Operation, name: str, description: str = "", table_id: str | None = None
) -> TableInfo:
    return TableInfo(
        id=table_id or names.new_table_id(),
        name=names.check_table_name(name),
        description=check_text("description", description),
        author=operation.info.author,
        operation=operation.id,
        created=names.now(),
    )


def create_table(
    actor: Actor,
    name: str,
    description: str,
    single_active: bool,
    has_side_effects: bool,
    exist_ok: bool,
    process_id: str | None,
) -> str:
    flags = {"single_active": bool(single_active), "has_side_effects": bool(has_side_effects)}
    with operate(
        actor, "create_table", process_id, table=name, description=description, **flags
    ) as operation:
        table = new_table(operation, name, description).but(**flags)
        with operation.commit() as transaction:
            found = actor.store.catalog.table_named(name)
            if found is None or names.normal(found.name) != names.normal(name):
                tables.create(transaction, operation.workspace, table)
            elif not exist_ok:
                raise ArgumentError(
                    f'table "{found.name}" exists already; pass exist_ok=True to use it'
                ).advising("exist_ok")
            elif missing := [flag for flag, wanted in flags.items() if wanted and not getattr(found, flag)]:
                raise ArgumentError(
                    f'table "{found.name}" exists already, without {missing[0]}, which cannot change'
                )
            else:
                table = found
            operation.update(table=table.name, table_id=table.id)
    return operation.id


def rename_table(actor: Actor, name: str, new_name: str, process_id: str | None) -> str:
    with operate(actor, "rename_table", process_id, table=name, new_table_name=new_name) as operation:
        names.check_table_name(new_name)
        table = operation.lock_table(name, lambda table: [table_lock(table)])
        with operation.commit() as transaction:
            table = actor.store.catalog.table(table.id) or table  # another table may have taken an alias
            tables.take_name(transaction, operation.workspace, new_name, table.id)
            renamed = table.renamed(new_name)
            transaction.move(transaction.layout.table(table), transaction.layout.table(renamed))
            tables.save(transaction, operation.workspace, renamed)
    return operation.id


def delete_table(actor: Actor, name: str, process_id: str | None) -> str:
    store = actor.store
    with operate(actor, "delete_table", process_id, table=name) as operation:
        table = operation.lock_table(name, lambda table: [table_lock(table)])
        instances = store.catalog.instances(table.id)
        operation.update(arguments={"instances": len(instances)})
        with operation.commit() as transaction:
            for info in instances:
                archive_instance(operation, transaction, Instance(store.layout, table, info))
            for version in tables.draft_versions(store.layout, table):
                tables.archive_draft(transaction, table, version)
            tables.archive(transaction, operation.workspace, table)
    return operation.id


def delete_instance(actor: Actor, name: str, instance_id: str, process_id: str | None) -> str:
    with operate(actor, "delete_instance", process_id, table=name, instance_id=instance_id) as operation:
        check_text("instance_id", instance_id)
        table = operation.lock_table(
            name, lambda table: [Lock(table.id, instance_id)] if names.is_id(instance_id) else []
        )
        instance = find_instance(actor.store, table, instance_id)
        with operation.commit(instance_id=instance_id, version=instance.info.version) as transaction:
            archive_instance(operation, transaction, instance)
            actor.store.catalog.add_erasure(table.id, instance_id)
    return operation.id


def archive_instance(operation: Operation, transaction: Transaction, instance: Instance) -> None:
    transaction.catalog.archive_instance(instance.info.id)
    archived = transaction.layout.instance(instance.table, instance.info.id, archived=True)
    is_lost = not instance.folder.exists()
    folder = stage_remains(operation.workspace, instance.info) if is_lost else instance.folder
    transaction.move(folder, archived)
    for name in DATA_FOLDERS:
        transaction.move(archived / name, operation.workspace.scratch())


def gc(actor: Actor, *, dry_run: bool, unused_calls: bool) -> Freed:
    store = actor.store
    catch_up(store, actor.author)  # what the catalog does not know would look unused
    if dry_run:
        with store.commit_lock():
            return _collect(
                store, Workspace.of(store.layout, "unused"), dry_run=True, unused_calls=unused_calls
            )
    recover(store)
    clear_leftovers(store)
    with operate(actor, "gc", None, unused_calls=unused_calls) as operation:
        operation.lock([])
        with store.exclusive():
            store.finish_commit()
            freed = _collect(store, operation.workspace, dry_run=False, unused_calls=unused_calls)
            erase_deleted(store, operation.workspace)
        with operation.commit(
            notes=(f"freed {freed.files:,} files ({freed.bytes:,} bytes) and {freed.calls:,} calls",)
        ):
            pass
    return freed


def _collect(store: Store, workspace: Workspace, *, dry_run: bool, unused_calls: bool) -> Freed:
    count, erased = (
        erase_calls(store, workspace, idle_calls(store), dry_run=dry_run) if unused_calls else (0, {})
    )
    return replace(sweep(store, dry_run=dry_run, erased=erased), calls=count)
