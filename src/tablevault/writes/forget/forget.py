"""Erase some rows, and all that was made from them, from every instance."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tablevault.errors import LockError, NotFoundError, counted, warn
from tablevault.provenance.actor import Actor
from tablevault.reads.export.selection import RunSql
from tablevault.store import disk, names
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.erase import FORGOTTEN
from tablevault.store.instances import Instance
from tablevault.store.lookup import all_instances, find_table
from tablevault.store.opening import catch_up
from tablevault.store.parquet import keeping_reads
from tablevault.store.records import OperationInfo, TableInfo
from tablevault.store.shared import unsettled
from tablevault.store.store import Store
from tablevault.store.tombstones import Tombstone, covered_tables, files_when_applied, namesakes
from tablevault.store.unfinished import metadata_file
from tablevault.store.workspace import Workspace, pinned_instances
from tablevault.writes.forget.identity import ChosenRows
from tablevault.writes.forget.losses import ForgetScope, outstanding
from tablevault.writes.forget.plan import ForgetPlan, make_plan
from tablevault.writes.forget.report import Forgotten, report
from tablevault.writes.forget.revising import erase
from tablevault.writes.protocol import operate


def forget(
    actor: Actor, name: str, keys: Any, where: str | None, reason: str, run_sql: RunSql, *, dry_run: bool
) -> Forgotten:
    """The rows are found before the operation begins, so that no error which quotes them is logged."""
    store, reason = actor.store, names.check_text("reason", reason)
    notes = [] if dry_run else finish_forgetting(actor)
    with _commits_held(actor, dry_run):
        table = _named_table(store, name)
        chosen = ChosenRows(store, table, keys, where, run_sql)
        if not chosen.hashed:
            return Forgotten(table.name, dry_run, {}, (*notes, *chosen.notes, "no row was chosen"))
        facts = {"table": table.name, "table_id": table.id, "author": actor.root_author}
        tombstone = Tombstone(id="", created=names.now(), keys=tuple(chosen.hashed), **facts)
        plan = make_plan(store, [tombstone], ForgetScope(), chosen.keys)
        found = report(plan, table.name, [*notes, *chosen.notes], dry_run=dry_run)
        if dry_run:
            return replace(found, notes=(*found.notes, str(error))) if (error := _obstacle(plan)) else found
        return _commit(actor, plan, [tombstone], found, reason)


def apply_tombstones(
    actor: Actor, tombstones: Sequence[Tombstone], scope: ForgetScope, *, dry_run: bool = False
) -> Forgotten:
    """Forget rows again, or for another vault. Where that finds nothing, it logs no operation."""
    store, first = actor.store, tombstones[0]
    with _commits_held(actor, dry_run):
        plan = make_plan(store, tombstones, scope)
        table = next(iter(covered_tables(store.catalog.tables(deleted_too=True), first)), None)
        found = report(plan, table.name if table else first.table, dry_run=dry_run)
        if dry_run:
            return found
        if (table is None and not found.tables) or (scope.is_check and not any(_leftovers(plan))):
            applied = tombstones if scope.only is None else ()
            for path, data in files_when_applied(store.layout, applied).items():
                disk.write(path, data)
            return found
        return _commit(actor, plan, tombstones, found, f"forgotten by {first.author}")


def finish_forgetting(
    actor: Actor, borrow: Callable[[Collection[str]], Sequence[Instance]] = lambda ids: ()
) -> list[str]:
    """Erase what the vault's tombstones still cover. Gives what the user should know.

    `borrow` gives the instances that some arrivals rest on, as their source has them.
    """
    layout, notes = actor.store.layout, []
    for tombstones, scope in outstanding(layout):
        if scope.only is not None and not scope.is_check:
            scope = scope.but(borrowed=borrow(scope.only))
        for name, loss in apply_tombstones(actor, tombstones, scope).tables.items():
            notes.append(f'erased from "{name}", as it held forgotten rows: {loss}')
    if (left := unsettled(layout)).arrived:
        disk.write(layout.unsettled, msgspec.json.encode(left.but(arrived=(), tombstones=(), checks=())))
    return notes


def covered_rows(store: Store) -> list[str]:
    """For `verify`: each place that still holds something which a tombstone covers."""
    way_out = "holds data of forgotten rows; the next forget, pull or push erases it"
    plans = (make_plan(store, tombstones, scope) for tombstones, scope in outstanding(store.layout))
    return [f"{store.layout.relative(path)}: {way_out}" for plan in plans for path in _leftovers(plan)]


def _leftovers(plan: ForgetPlan) -> Iterator[Path]:
    losses, layout = plan.losses, plan.losses.store.layout
    for instance in all_instances(losses.store):
        info, loss = instance.info, losses.of.get(instance.info.id)
        is_altered = loss and (loss.size or any(losses.shifted(info, edge) for edge in info.lineage))
        if is_altered or plan.lost_settings(info):
            yield instance.folder
    yield from (layout.segment(each.info.id) for each in plan.segments if each.erased.any())
    for table in losses.store.catalog.tables():
        if any(each.id in plan.corrections for each in losses.histories.get(table.id, ())):
            yield layout.corrections(table)


def _named_table(store: Store, name: str) -> TableInfo:
    """What was built from a table outlasts it, so a deleted one can be named too."""
    try:
        return find_table(store, name)
    except NotFoundError:
        if not (deleted := namesakes(store.catalog.tables(deleted_too=True), name)):
            raise
        return max(deleted, key=lambda table: table.created)


@contextmanager
def _commits_held(actor: Actor, dry_run: bool) -> Iterator[None]:
    catch_up(actor.store, actor.author)  # what the catalog does not know would be missed
    if not dry_run:
        recover(actor.store)
        clear_leftovers(actor.store)
    with actor.store.commit_lock(), keeping_reads():
        yield


def _commit(
    actor: Actor, plan: ForgetPlan, tombstones: Sequence[Tombstone], found: Forgotten, reason: str
) -> Forgotten:
    """A new tombstone has no id yet. Other keys of the rows go into it, or into further ones."""
    if obstacle := _obstacle(plan):
        raise obstacle
    with operate(actor, "forget", None, table=found.table, reason=plan.quotes.without(reason)) as operation:
        table = actor.store.catalog.table(tombstones[0].table_id)
        operation.update(table_id=table and table.id)
        operation.lock([])
        applied = [each for each in tombstones if each.id and plan.losses.scope.only is None]
        for each in tombstones:
            keys = (*(() if each.id else each.keys), *plan.more_keys[each.id])
            name = names.new_id("op") if each.id else operation.id
            applied += [each.but(id=name, keys=keys)] if keys else []
        summary = f"forgot {counted(found.rows, 'row')}, in {counted(len(found.tables), 'table')}"
        erase(operation, plan, applied, summary)
    if FORGOTTEN in actor.store.catalog.erasures():
        text = "the rows are forgotten, but their old files could not be removed yet; gc() removes them"
        warn(text)
        found = replace(found, notes=(*found.notes, text))
    return replace(found, process_id=operation.id)


def _obstacle(plan: ForgetPlan) -> LockError | None:
    for each in plan.losses.store.catalog.unfinished():
        if _holds_rows(plan, each):
            on = f' of "{each.table}"' if each.table else ""
            way_out = "wait_process" if each.status == "running" else "resume_process"
            return LockError(
                f"{each.id} ({each.kind}{on} by {each.root_author}, {each.status}) may hold these rows. "
                f'Let it finish with {way_out}("{each.id}"), or end it with stop_process("{each.id}").'
            ).advising(**{way_out: each.id}, stop_process=each.id)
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
