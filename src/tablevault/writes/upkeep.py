"""Free disk space."""

from dataclasses import replace

from tablevault.provenance.actor import Actor
from tablevault.store.catching_up import catch_up
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.erase import Freed, erase_calls, erase_deleted, idle_calls, sweep
from tablevault.store.store import Store
from tablevault.store.workspace import Workspace
from tablevault.writes.protocol import operate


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
