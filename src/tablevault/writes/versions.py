"""Choose the version of a table that readers get, and warn when a write changes it unasked."""

from contextlib import suppress

import msgspec

from tablevault.errors import ArgumentError, TableVaultError, warn
from tablevault.provenance.actor import Actor
from tablevault.store import names, tables
from tablevault.store.lookup import current_instance, find_instance, find_table, last_instance
from tablevault.store.records import InstanceInfo, Lock
from tablevault.store.store import Store
from tablevault.writes.protocol import Operation, operate


def promote(actor: Actor, name: str, version: str | None, process_id: str | None) -> str:
    store = actor.store
    with operate(actor, "promote", process_id, table=name) as operation:
        operation.update(version=None if version is None else names.check_version(version))
        table = operation.lock_table(name, lambda table: [Lock(table.id, "current")])
        if version is not None and (table.single_active or table.has_side_effects):
            why = "has side effects" if table.has_side_effects else "is single_active"
            raise ArgumentError(
                f'"{table.name}" {why}, so only its newest instance can be read, whatever its version'
            )
        with operation.commit() as transaction:
            table = store.catalog.table(table.id) or table
            before = current_instance(store, table)
            after = (
                last_instance(store, table)
                if version is None
                else find_instance(store, table, version=version)
            )
            table = table.but(current=msgspec.UNSET if version is None else version)
            tables.save(transaction, operation.workspace, table)
            operation.update(
                instance_id=after and after.info.id, arguments={"was": before and before.info.version}
            )
    return operation.id


def version_written(store: Store, name: str, version: str) -> str:
    """The version that a write means. Before anything is paid, say if readers will not get it unasked."""
    if not isinstance(version, names.DefaultVersion):
        return version
    with suppress(TableVaultError):  # a new table, or a fault that the write itself reports
        if (current := find_table(store, name).current) and current != version:
            text = f'{name}: no version is named, so this goes to "{version}", but readers get "{current}"'
            warn(f'{text}. To change that one, pass version="{current}"', "version")
    return str(version)


def warn_if_displacing(operation: Operation, new: InstanceInfo) -> None:
    """Before `new` is committed: say so if the tables that read this one will get another version."""
    store = operation.store
    table = store.catalog.table(new.table_id)
    before = current_instance(store, table) if table and not table.current and not new.aside else None
    if before is None or before.info.version == new.version:
        return
    others = (current_instance(store, each) for each in store.catalog.tables() if each.id != new.table_id)
    readers = [
        each.table.name
        for each in others
        if each and any(edge.table_id == new.table_id and edge.selector is None for edge in each.info.lineage)
    ]
    if readers:
        was = before.info.version
        text = (
            f'version "{new.version}" takes the place of "{was}" for {", ".join(readers)}, '
            "from their next refresh on"
        )
        if not (before.table.single_active or before.table.has_side_effects):
            text += f'. To keep "{was}" while you try others: promote("{new.table}", "{was}")'
        operation.update(notes=(*operation.info.notes, text))
        warn(f"{new.table}: {text}")
