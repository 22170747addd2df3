"""Erase some rows, and all that was made from them, from every instance."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from tablevault.errors import LockError, NotFoundError, warn
from tablevault.provenance.actor import Actor
from tablevault.reads.export.selection import RunSql
from tablevault.store import disk, names
from tablevault.store.corrections import correction_history
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.erase import FORGOTTEN
from tablevault.store.instances import Instance
from tablevault.store.layout import Layout
from tablevault.store.lookup import all_instances, find_table
from tablevault.store.names import check_text
from tablevault.store.opening import catch_up
from tablevault.store.records import OperationInfo, TableInfo
from tablevault.store.shared import unsettled
from tablevault.store.store import Store
from tablevault.store.tombstones import (
    Tombstone,
    all_tombstones,
    covered_tables,
    files_when_applied,
    unapplied,
)
from tablevault.store.unfinished import metadata_file
from tablevault.store.workspace import Workspace, pinned_instances
from tablevault.values.wording import counted
from tablevault.writes.forget.choosing import choose
from tablevault.writes.forget.erasing import erase
from tablevault.writes.forget.losses import ForgetScope, Loss
from tablevault.writes.forget.plan import ForgetPlan, make_plan
from tablevault.writes.forget.report import Forgotten, report
from tablevault.writes.protocol import operate


def forget(
    actor: Actor, name: str, keys: Any, where: str | None, reason: str, run_sql: RunSql, *, dry_run: bool
) -> Forgotten:
    """The rows are found before the operation begins, so that no error which quotes them is logged."""
    store, reason = actor.store, check_text("reason", reason)
    notes = [] if dry_run else finish_forgetting(actor)
    with _commits_held(actor, dry_run):
        table = _named_table(store, name)
        chosen = choose(store, table, keys, where, run_sql)
        if not chosen.hashed:
            return Forgotten(table.name, dry_run, {}, (*notes, *chosen.notes, "no row was chosen"))
        facts = {"table": table.name, "table_id": table.id, "author": actor.root_author}
        tombstone = Tombstone(id="", created=names.now(), keys=chosen.hashed, **facts)
        plan = make_plan(store, [tombstone], ForgetScope(), chosen.keys)
        found = report(plan, table.name, [*notes, *chosen.notes], dry_run=dry_run)
        if dry_run:
            return replace(found, notes=(*found.notes, *filter(None, [_obstacle(plan)])))
        process_id = _commit(actor, plan, [tombstone], found, reason)
    return _with_outcome(store, found, process_id)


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
            store.layout.tombstones.mkdir(exist_ok=True)
            for path, data in files_when_applied(
                store.layout, tombstones if scope.only is None else ()
            ).items():
                disk.write(path, data)
            return found
        process_id = _commit(actor, plan, tombstones, found, f"forgotten by {first.author}")
    return _with_outcome(store, found, process_id)


def finish_forgetting(
    actor: Actor, borrow: Callable[[Collection[str]], Sequence[Instance]] = lambda ids: ()
) -> list[str]:
    """Erase what the vault's tombstones still cover. Gives what the user should know.

    `borrow` gives the instances that some arrivals rest on, as their source has them.
    """
    layout, notes = actor.store.layout, []
    for tombstones, scope in _outstanding(layout):
        if scope.only is not None and not scope.is_check:
            scope = replace(scope, borrowed=borrow(scope.only))
        for name, loss in apply_tombstones(actor, tombstones, scope).tables.items():
            notes.append(f'erased from "{name}", as it held forgotten rows: {loss}')
    if (left := unsettled(layout)).arrived:
        disk.write(layout.unsettled, msgspec.json.encode(left.but(arrived=(), tombstones=(), checks=())))
    return notes


def covered_rows(store: Store) -> list[str]:
    """For `verify`: each place that still holds something which a tombstone covers."""
    way_out = "holds data of forgotten rows; the next forget, pull or push erases it"
    plans = (make_plan(store, tombstones, scope) for tombstones, scope in _outstanding(store.layout))
    return [f"{store.layout.relative(path)}: {way_out}" for plan in plans for path in _leftovers(plan)]


def _outstanding(layout: Layout) -> list[tuple[list[Tombstone], ForgetScope]]:
    """What a pull has still to pass through tombstones, and then what an earlier release may have missed."""
    left, known = unsettled(layout), all_tombstones(layout)
    work = [
        ([each for each in known if each.id in left.tombstones], ForgetScope(set(left.arrived) or None)),
        ([each for each in known if each.id in left.checks], ForgetScope(set(left.arrived), is_check=True)),
        (unapplied(layout), ForgetScope(is_check=True)),
    ]
    return [each for each in work if each[0]]


def _leftovers(plan: ForgetPlan) -> Iterator[Path]:
    losses, layout = plan.losses, plan.losses.store.layout
    for instance in all_instances(losses.store):
        loss = losses.of.get(instance.info.id, Loss())
        is_shifted = instance.info.id in losses.of and any(
            losses.shifted(instance.info, e) for e in instance.info.lineage
        )
        if loss.size or is_shifted or plan.lost_settings(instance.info):
            yield instance.folder
    yield from (layout.segment(each.info.id) for each in plan.segments if each.erased.any())
    for table in losses.store.catalog.tables() if plan.corrections else ():
        if any(each.id in plan.corrections for each in correction_history(layout, table)):
            yield layout.corrections(table)


def _named_table(store: Store, name: str) -> TableInfo:
    """What was built from a table outlasts it, so a deleted one can be named too."""
    try:
        return find_table(store, name)
    except NotFoundError:
        deleted = [
            t for t in store.catalog.tables(deleted_too=True) if names.normal(t.name) == names.normal(name)
        ]
        if not deleted:
            raise
        return max(deleted, key=lambda table: table.created)


@contextmanager
def _commits_held(actor: Actor, dry_run: bool) -> Iterator[None]:
    catch_up(actor.store, actor.author)  # what the catalog does not know would be missed
    if not dry_run:
        recover(actor.store)
        clear_leftovers(actor.store)
    with actor.store.commit_lock():
        yield


def _commit(
    actor: Actor, plan: ForgetPlan, tombstones: Sequence[Tombstone], found: Forgotten, reason: str
) -> str:
    """A new tombstone has no id yet. Other keys of the rows go into it, or into further ones."""
    if obstacle := _obstacle(plan):
        raise LockError(obstacle).advising(wait_process="ID", resume_process="ID", stop_process="ID")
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
    return operation.id


def _with_outcome(store: Store, found: Forgotten, process_id: str) -> Forgotten:
    if FORGOTTEN in store.catalog.erasures():
        warn(
            text := "the rows are forgotten, but their old files could not be removed yet; gc() removes them"
        )
        found = replace(found, notes=(*found.notes, text))
    return replace(found, process_id=process_id)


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
