"""The one way to write: record intent, lock, stage, commit in one transaction, finish."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from tablevault.errors import LockError, NotFoundError, ProcessError, StorageError, TableVaultError
from tablevault.provenance.actor import PLANNING, Actor
from tablevault.store import names
from tablevault.store.catalog import EVERYTHING
from tablevault.store.ending import ClaimedOperation, as_it_stands, claim_if_idle, recover
from tablevault.store.instances import Instance
from tablevault.store.layout import DRAFT_PREFIX
from tablevault.store.lookup import find_table
from tablevault.store.opening import catch_up, protect_from_git, upgrade
from tablevault.store.records import UNFINISHED, Lock, OperationInfo, TableInfo
from tablevault.store.store import Store, Transaction, storage_error
from tablevault.store.tables import draft_versions
from tablevault.values.text import as_json, printable

AnyPath = str | os.PathLike[str]
LocksOf = Callable[[TableInfo], Iterable[Lock]]

LOCK_WAIT = 3.0
MAX_DEPTH = 16
"""How deep operations may start operations."""


def draft_lock(table: TableInfo, version: str) -> Lock:
    return Lock(table.id, f"{DRAFT_PREFIX}{version}")


def table_lock(table: TableInfo) -> Lock:
    return Lock(table.id, EVERYTHING)


def corrections_lock(table: TableInfo) -> Lock:
    return Lock(table.id, "corrections")


class Operation(ClaimedOperation):
    """An operation that this process is running for an actor."""

    def lock(
        self,
        locks: Iterable[Lock],
        *,
        replaces: Callable[[OperationInfo], bool] = lambda holder: False,
        waits_for: Callable[[OperationInfo], bool] = lambda holder: False,
        then: Callable[[Transaction], None] | None = None,
    ) -> None:
        """Take locks together, to hold until the operation ends. The first call records its intent.

        The author's own paused or interrupted operations that are in the way are stopped, where
        `replaces` says so. A running one is waited for without limit, where `waits_for` says so.
        `then` runs in the transaction that takes the locks.
        """
        locks, catalog = list(locks), self.store.catalog
        deadline = time.monotonic() + LOCK_WAIT
        while True:
            with self.store.transaction() as transaction:
                held = [(lock, each) for lock in locks for each in catalog.holders(lock) if each != self.id]
                if not held:
                    catalog.put_operation(self.current())
                    catalog.add_locks(self.id, locks)
                    if then:
                        then(transaction)
                    return
            is_recovered = recover(self.store)
            lock, holder_id = held[0]
            holder = catalog.operation(holder_id)
            if holder is None or holder.status not in UNFINISHED:
                continue
            is_idle = holder.status != "running"
            if not (is_idle or is_recovered) and as_it_stands(self.store, holder).status == "interrupted":
                raise StorageError(
                    f"{holder.id} has ended, but the vault's disk is too full to record that, or read-only. "
                    "Free some space, then try again; its finished calls are kept."
                )
            is_own = holder.root_author == self.info.root_author
            if is_idle and is_own and replaces(holder) and self._replace(holder):
                continue
            if not is_idle and waits_for(holder):
                deadline = time.monotonic() + LOCK_WAIT
            is_ancestor = any(each.id == holder.id for each in ancestors(self.store, self.info.parent))
            if is_ancestor or time.monotonic() > deadline or (is_idle and not replaces(holder)):
                raise self._conflict(lock, holder, is_ancestor=is_ancestor)
            time.sleep(0.02)

    def _replace(self, holder: OperationInfo) -> bool:
        with claim_if_idle(self.store, holder.id) as claimed:
            if claimed is None:
                return False
            claimed.end("stopped", self.info.author, error=f"replaced by {self.id}", keep_table=True)
        self.update(replaces=(*self.info.replaces, *holder.replaces, holder.id))
        return True

    def _conflict(self, lock: Lock, holder: OperationInfo, *, is_ancestor: bool) -> LockError:
        table = self.store.catalog.table(lock.scope)
        thing = f'table "{table.name}"' if table else f'the {lock.scope} "{lock.resource}"'
        on = f' of "{holder.table}"' if holder.table else ""
        held = f"{thing} is held by {holder.id} ({holder.kind}{on} by {holder.root_author}, {holder.status})"
        if is_ancestor:
            return LockError(f"{held}, which started this operation; write to another table")
        way_out = "wait_process" if holder.status == "running" else "resume_process"
        advice = f'Let it finish with {way_out}("{holder.id}"), or end it with stop_process("{holder.id}").'
        return LockError(f"{held}. {advice}").advising(**{way_out: holder.id}, stop_process=holder.id)

    def lock_table(self, name: str, locks: LocksOf, **options: Any) -> TableInfo:
        """Find a table and lock parts of it. Gives the table as it is once the locks are held."""
        while True:
            table = find_table(self.store, name)
            self.update(table=table.name, table_id=table.id)
            self.lock(locks(table), **options)
            self.store.finish_commit()
            if (locked := find_table(self.store, name)).id == table.id:
                return locked

    def lock_draft(
        self, name: str, version: str, more: LocksOf = lambda table: [], **options: Any
    ) -> TableInfo:
        """Lock a version's draft, taking it over from the author's own unfinished execution."""
        self.update(version=names.check_version(version))
        options.setdefault("replaces", self.is_on_same_draft)
        table = self.lock_table(name, lambda table: [draft_lock(table, version), *more(table)], **options)
        names.check_case("version", [version], draft_versions(self.store.layout, table))
        return table

    def is_on_same_draft(self, holder: OperationInfo) -> bool:
        return (holder.table_id, holder.version) == (self.info.table_id, self.info.version)

    def hold(self, instance: Instance) -> bool:
        """Keep an instance from being deleted. False if it was already, or if `forget` has altered it."""
        lock = Lock(instance.table.id, instance.info.id, exclusive=False)
        if lock not in self.store.catalog.locks(self.id):
            if table_lock(instance.table) in self.store.catalog.locks(self.info.parent or ""):
                return True  # the parent's lock keeps it
            self.lock([lock])
        now = self.store.catalog.table(instance.table.id)
        info = self.store.catalog.instance(instance.info.id)
        is_same = info and info.revision == instance.info.revision
        return bool(now and now.name == instance.table.name and is_same)

    def require_held(self, instance: Instance) -> None:
        if not self.hold(instance):
            which = f'instance {instance.info.id} of "{instance.table.name}"'
            raise NotFoundError(f"{which} was deleted or altered just now")

    def update(self, **changes: Any) -> None:
        self.info = self.info.but(**changes)

    def note(self, *texts: str) -> None:
        self.update(notes=(*self.info.notes, *texts))

    def stamp(self) -> dict[str, Any]:
        """The fields by which a new record says who made it, and when."""
        return {"author": self.info.author, "operation": self.id, "created": names.now()}


def ancestors(store: Store, parent_id: str | None) -> Iterator[OperationInfo]:
    """The operation with this id, the one that started it, and so on."""
    while parent_id and (parent := store.catalog.operation(parent_id)):
        yield parent
        parent_id = parent.parent


def begin(actor: Actor, kind: str, process_id: str | None, **arguments: Any) -> Operation:
    """Start an operation. The caller ends and releases it."""
    store = actor.store
    catch_up(store, actor.author, only_by_log=True)
    parent = actor.parent
    if call := actor.call:
        if actor.author == PLANNING:
            raise ProcessError("a plan changes nothing, so its index builder cannot write to the vault")
        call.report.wrote = True
    if parent and parent.depth >= MAX_DEPTH:
        raise ProcessError(
            f"operations are nested {MAX_DEPTH} deep, which is the limit; does one start itself?"
        )
    operation_id = names.new_id("op") if process_id is None else names.check_name("process_id", process_id)
    if process_id is not None:
        recover(store)
        _check_unused(actor, operation_id)
    # Only a process that is clearing leftovers can hold a new id, and it will let go.
    if (liveness := store.claim(operation_id, wait=-1 if process_id is None else LOCK_WAIT)) is None:
        message = f"operation {operation_id} is running; wait for it with wait_process"
        raise ProcessError(message).advising(wait_process=operation_id)
    table = arguments.pop("table", None)
    info = OperationInfo(
        id=operation_id,
        kind=kind,
        status="running",
        author=actor.author,
        root_author=actor.root_author,
        parent=parent.id if parent else None,
        depth=parent.depth + 1 if parent else 0,
        table=printable(table)[:200] if isinstance(table, str) else None,
        arguments=dict(_logged(store, arguments)),
        started=names.now(),
    )
    operation = Operation(store, info, liveness)
    try:
        if process_id is not None:
            _check_unused(actor, operation_id)
            operation.workspace.remove()
        operation.workspace.create()
        upgrade(store)
        protect_from_git(store.layout)  # a vault of the first release has no such file
    except BaseException as error:
        liveness.release()
        raise storage_error(error) if isinstance(error, OSError) else error from None
    return operation


def _logged(store: Store, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The arguments that were given, as the log keeps them."""
    for name, given in arguments.items():
        if given is not None and given is not False and not (isinstance(given, str) and not given):
            value = as_json(given)
            yield name, store.layout.scrub(printable(value)) if isinstance(value, str) else value


def _check_unused(actor: Actor, operation_id: str) -> None:
    if (found := actor.store.catalog.operation(operation_id)) is None or found.abandoned:
        return
    if found.status in UNFINISHED:
        what = f'a {found.status} {found.kind} of "{found.table}"'
        raise ProcessError(f"{operation_id} is {what}; resume or stop it")
    way_out = "use a new id, from generate_process_id()"
    raise ProcessError(f"operation {operation_id} has {found.status} already; {way_out}")


@contextmanager
def rolled_back_on_error(operation: Operation) -> Iterator[None]:
    """If the block raises, nothing that it staged is kept, and the failure is logged."""
    try:
        yield
    except BaseException as error:
        raised = storage_error(error) if isinstance(error, OSError) else error
        # If even this cannot be written, the next process finds the operation dead and ends it.
        with suppress(OSError, TableVaultError):
            if not operation.has_ended:
                operation.end("failed", operation.info.author, error=str(raised) or type(raised).__name__)
        operation.release()
        if raised is error:
            raise
        raise raised from error


@contextmanager
def operate(actor: Actor, kind: str, process_id: str | None, **arguments: Any) -> Iterator[Operation]:
    """A whole operation that cannot pause. The block ends it with `commit`."""
    operation = begin(actor, kind, process_id, **arguments)
    with rolled_back_on_error(operation):
        yield operation
    operation.release()


class Writes:
    """The base of the classes that declare `TableVault`'s writes, each beside the code that it needs."""

    _actor: Actor
    _store: Store

    def _operate(self, kind: str, process_id: str | None, **logged: Any) -> AbstractContextManager[Operation]:
        return operate(self._actor, kind, process_id, **logged)


class Overtaken(Exception):
    """Another write committed while this one was being staged, so it must be staged again."""
