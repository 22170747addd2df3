"""`build`: write the builders and modules for a table, and execute them."""

from collections.abc import Mapping
from dataclasses import replace

from tablevault.errors import ArgumentError
from tablevault.provenance.actor import Actor, ResourceKey
from tablevault.provenance.sources import InstanceSource
from tablevault.store import names, tables
from tablevault.store.lookup import find_selected, find_table, previous_instance
from tablevault.store.store import Store
from tablevault.writes.build.rows import Find, RowOptions
from tablevault.writes.build.writing import Columns, Written
from tablevault.writes.drafts import check_builders, new_draft, save_modules
from tablevault.writes.protocol import operate
from tablevault.writes.running import execution
from tablevault.writes.running.jobs import Request


def build(
    actor: Actor,
    request: Request,
    rows: RowOptions,
    columns: Columns | None,
    *,
    execute: bool,
    background: bool,
    process_id: str | None,
) -> str:
    store = actor.store
    found = store.catalog.table_named(names.check_table_name(request.table))
    if not isinstance(columns, Mapping | None):
        raise ArgumentError(
            "columns takes a dict from each column's name to call(...), llm(...), embed(...) or a reference"
        )
    for name, selector in rows.tables_read():
        if found and selector is None and store.catalog.table_named(name) == found:
            raise ArgumentError(
                f'"{found.name}" cannot take its rows from itself, as the new columns would replace its own; '
                "build a table with another name"
            )
    previous = previous_instance(store, found, names.check_version(request.version)) if found else None
    written = Written(found.id if found else names.new_table_id(), request.version)
    written.add_rows(rows, columns, finder(store), previous.info if previous else None)
    written.add_columns(columns or {})
    for (builder, argument), each in written.resources.items():
        actor.resources[ResourceKey(written.table_id, builder, argument, each.version)] = each.live
    request = replace(
        request,
        kind="build",
        builders=written.builders,
        modules=written.modules,
        only_if_changed=True,
        new_table_id=written.table_id,
    )
    if execute:
        return execution.start(actor, request, process_id, background=background)
    return _write_draft(actor, request, written.builders, process_id)


def finder(store: Store) -> Find:
    return lambda name, selector: InstanceSource(find_selected(store, find_table(store, name), selector))


def _write_draft(actor: Actor, request: Request, builders: dict[str, str], process_id: str | None) -> str:
    with operate(
        actor, "create_instance", process_id, table=request.table, description=request.description
    ) as operation:
        check_builders(request.table, builders)
        table = execution.lock_version(operation, request)
        with operation.commit() as transaction:
            tables.save_draft(
                transaction,
                operation.workspace,
                table,
                new_draft(operation, request.version, request.description),
                builders,
            )
            save_modules(operation, transaction, request.modules)
    return operation.id
