"""Erase some rows, and all that was made from them, from every instance."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tablevault.errors import LockError, warn
from tablevault.provenance.actor import Actor
from tablevault.reads.export.selection import RunSql
from tablevault.store import names
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.erase import FORGOTTEN
from tablevault.store.lookup import find_table
from tablevault.store.names import check_text
from tablevault.store.opening import catch_up
from tablevault.store.records import OperationInfo, TableInfo
from tablevault.store.tombstones import Tombstone
from tablevault.store.unfinished import metadata_file
from tablevault.store.workspace import Workspace, pinned_instances
from tablevault.values.wording import counted
from tablevault.writes.forget.choosing import Chosen, choose
from tablevault.writes.forget.erasing import erase
from tablevault.writes.forget.plan import ForgetPlan, make_plan
from tablevault.writes.forget.report import Forgotten, report
from tablevault.writes.protocol import operate


def forget(
    actor: Actor, name: str, keys: Any, where: str | None, reason: str, run_sql: RunSql, *, dry_run: bool
) -> Forgotten:
    def find() -> tuple[TableInfo, Chosen]:
        table = find_table(actor.store, name)
        return table, choose(actor.store, table, keys, where, run_sql)

    return _forget(actor, find, check_text("reason", reason), None, dry_run=dry_run)


def apply_tombstone(actor: Actor, tombstone: Tombstone, name: str, *, dry_run: bool = False) -> Forgotten:
    """Forget the rows that another vault has, in the table `name` here. The tombstone keeps its id.

    It can be repeated, as when a pull has brought in more instances.
    """
    names.check_name("tombstone", tombstone.id)

    def find() -> tuple[TableInfo, Chosen]:
        return find_table(actor.store, name), Chosen(tombstone.keys)

    return _forget(actor, find, f"forgotten by {tombstone.author}", tombstone, dry_run=dry_run)


def _forget(
    actor: Actor,
    find: Callable[[], tuple[TableInfo, Chosen]],
    reason: str,
    arrived: Tombstone | None,
    *,
    dry_run: bool,
) -> Forgotten:
    """The rows are found before the operation begins, so that no error which quotes them is logged."""
    store = actor.store
    catch_up(store, actor.author)  # what the catalog does not know would be missed
    if not dry_run:
        recover(store)
        clear_leftovers(store)
    with store.commit_lock():
        table, chosen = find()
        if not chosen.hashed:
            return Forgotten(table.name, dry_run, {}, (*chosen.notes, "no row was chosen"))
        plan = make_plan(store, table, chosen)
        found, obstacle = report(plan, dry_run=dry_run), _obstacle(plan)
        if dry_run:
            return replace(found, notes=(*found.notes, obstacle)) if obstacle else found
        if obstacle:
            raise LockError(obstacle).advising(wait_process="ID", resume_process="ID", stop_process="ID")
        with operate(
            actor, "forget", None, table=table.name, reason=plan.quotes.without(reason)
        ) as operation:
            operation.update(table_id=table.id)
            operation.lock([])
            tombstone = arrived or Tombstone(
                id=operation.id,
                table_id=table.id,
                table=table.name,
                author=actor.root_author,
                created=names.now(),
                keys=chosen.hashed,
            )
            summary = f"forgot {counted(found.rows, 'row')}, in {counted(len(found.tables), 'table')}"
            erase(operation, plan, tombstone.but(table_id=table.id), summary)
    if FORGOTTEN in store.catalog.erasures():
        text = "the rows are forgotten, but their old files could not be removed yet; gc() removes them"
        warn(text)
        found = replace(found, notes=(*found.notes, text))
    return replace(found, process_id=operation.id)


def _obstacle(plan: ForgetPlan) -> str | None:
    for each in plan.losses.store.catalog.unfinished():
        if _holds_rows(plan, each):
            on = f' of "{each.table}"' if each.table else ""
            way_out = "wait_process" if each.status == "running" else "resume_process"
            return (
                f"{each.id} ({each.kind}{on} by {each.root_author}, {each.status}) may hold these rows. "
                f'Let it finish with {way_out}("{each.id}"), or end it with stop_process("{each.id}").'
            )
    return None


def _holds_rows(plan: ForgetPlan, operation: OperationInfo) -> bool:
    store, tables = plan.losses.store, plan.tables
    workspace = Workspace.of(store.layout, operation.id)
    return (
        operation.table_id in tables
        or any(lock.scope in tables for lock in store.catalog.locks(operation.id))
        or not plan.losses.reached.isdisjoint(pinned_instances(store.layout, operation.id))
        or any(workspace.has(metadata_file(name)) for name in ("_calls", "_corrections", "_operations"))
        or any(  # what its calls have read through the vault
            table_id in reads
            for _, calls in workspace.unsealed(store.catalog)
            for reads in calls["reads"].drop_null().unique().to_pylist()
            for table_id in tables
        )
    )
