"""End an operation that this process has claimed: its own, or one whose process is gone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import msgspec
from filelock import BaseFileLock

from tablevault.errors import StorageError, TableVaultError, counted, warn
from tablevault.store import names, system, tables
from tablevault.store.catalog import EVERYTHING
from tablevault.store.erase import erase_deleted
from tablevault.store.records import UNFINISHED, OperationInfo, Status, Tally
from tablevault.store.store import Store, Transaction
from tablevault.store.unfinished import JOB_FILE, PROGRESS_FILE
from tablevault.store.workspace import Workspace, operations_on_disk
from tablevault.values.text import printable

_ERROR_LENGTH = 4000
_DIED = "its process died"


class ClaimedOperation:
    """An operation whose OS lock this process has. While it does, the operation is alive."""

    def __init__(self, store: Store, info: OperationInfo, liveness: BaseFileLock) -> None:
        self.store, self.info, self.liveness = store, info, liveness
        self.workspace = Workspace.of(store.layout, info.id)

    @property
    def id(self) -> str:
        return self.info.id

    def current(self) -> OperationInfo:
        """Its record, with any request that another process has made."""
        stored = self.store.catalog.operation(self.id)
        if stored is None or stored.status != "running" or self.info.status != "running":
            return self.info
        return self.info.but(request=stored.request, decided_by=stored.decided_by)

    @property
    def has_ended(self) -> bool:
        """Asked of the catalog, since an interrupt can come just after a commit."""
        stored = self.store.catalog.operation(self.id)
        return stored is not None and stored.status not in UNFINISHED and stored.started == self.info.started

    @contextmanager
    def ending(self, status: Status, author: str, **changes: Any) -> Iterator[Transaction]:
        """The transaction that gives the operation a new state. Its calls are kept, whichever that is."""
        self.workspace.create()
        if lost := self.workspace.seal_all(self.store.catalog):
            calls = counted(lost, "finished call")
            note = f"the records of {calls} were damaged, so those will be made again"
            changes["notes"] = (*changes.get("notes", self.info.notes), note)
            warn(f"operation {self.id}: {note}")
        self.workspace.objects.sync()
        if error := changes.get("error"):
            changes["error"] = self.store.layout.scrub(printable(error))[:_ERROR_LENGTH]
        with self.store.transaction() as transaction:
            self.workspace.commit_segments(transaction)
            yield transaction
            changes |= {"ended": None if status in UNFINISHED else names.now(), "tally": self._tally()}
            info = self.current().but(status=status, request=None, **changes)
            transaction.record(info, status, author)
        self.info = info
        self.workspace.sealed.clear()

    def commit(self, **changes: Any) -> AbstractContextManager[Transaction]:
        return self.ending("succeeded", self.info.author, **changes)

    def end(self, status: Status, author: str, *, keep_table: bool = False, **changes: Any) -> None:
        """End or suspend the operation with nothing committed but its calls."""
        if status == "stopped":
            self.stop_children(author)
        with self.ending(status, author, **changes) as transaction:
            if status not in UNFINISHED and not keep_table:
                self._unmake_table(transaction)

    def end_after_death(self) -> None:
        """An execution waits to be resumed. Anything else had committed nothing, and is rolled back."""
        self.workspace.objects.drop_torn()
        self.info = self.info.but(tally=self.workspace.load(PROGRESS_FILE, Tally) or self.info.tally)
        if self.workspace.has(JOB_FILE):
            # One that was asked to halt must not be restarted as if nobody had asked.
            self.end("paused" if self.info.request else "interrupted", self.info.author, error=_DIED)
            return
        error = f"{_DIED}, so it was rolled back"
        with self.ending("failed", self.info.author, error=error, abandoned=True) as transaction:
            self._unmake_table(transaction)
            self.store.catalog.add_erasure("", EVERYTHING)  # for any object that it had published

    def stop_children(self, author: str) -> None:
        """Stop those that are paused or interrupted. Running ones see the request and stop by themselves."""
        for child in self.store.catalog.descendants(self.id):
            with claim_if_idle(self.store, child.id) as claimed:
                if claimed:
                    claimed.end("stopped", author, error=f"stopped with {self.id}")

    def _unmake_table(self, transaction: Transaction) -> None:
        """A table that was made for this operation goes with it, unless it has calls worth keeping."""
        catalog = self.store.catalog
        table = catalog.table(self.info.table_id or "")
        if not self.info.made_table or table is None or table.deleted:
            return
        if catalog.instance_ids(table.id) or tables.draft_versions(self.store.layout, table):
            return
        has_calls = any(e.reusable and e.calls > e.errors for e in catalog.segments(table_id=table.id))
        is_in_use = any(each.table_id == table.id and each.id != self.id for each in catalog.unfinished())
        if not has_calls and not is_in_use:
            tables.archive(transaction, self.workspace, table)

    def _tally(self) -> Tally:
        """Counted from the call records, which survive whatever happened."""
        segments = self.store.catalog.segments(operation=self.id)
        computed = sum(each.calls - each.errors for each in segments if not (each.index or each.of_steps))
        cost, unpriced = sum((each.cost for each in segments), 0.0), sum(each.unpriced for each in segments)
        tally = self.info.tally.but(computed=computed, cost=cost, unpriced=unpriced)
        return tally.but(builder=None, waiting_for=msgspec.UNSET)

    def release(self) -> None:
        """Let go of the operation, and clear up after it if it is over."""
        if not self.liveness.is_locked:
            return
        try:
            with suppress(OSError, TableVaultError):  # whoever opens the vault next does it
                stored = self.store.catalog.operation(self.id)
                if (stored is None or stored.status not in UNFINISHED) and self.store.finish_commit():
                    if self.store.catalog.erasures():
                        self.workspace.create()
                        erase_deleted(self.store, self.workspace)
                    if self.store.finish_commit():
                        self.workspace.remove()
                        # Before letting go, so that it is never taken from under a new holder.
                        system.unlink(self.liveness.lock_file)
        finally:
            self.liveness.release()


@contextmanager
def claim_if_idle(store: Store, operation_id: str, wait: float = 0) -> Iterator[ClaimedOperation | None]:
    """An unfinished operation that no live process is running; else None."""
    found = store.catalog.operation(operation_id)
    liveness = store.claim(operation_id, wait) if found and found.status in UNFINISHED else None
    if liveness is None or (found := store.catalog.operation(operation_id)) is None:
        yield None
        return
    claimed = ClaimedOperation(store, found, liveness)
    try:
        if found.status == "running":
            claimed.end_after_death()
        yield claimed if claimed.info.status in UNFINISHED else None
    finally:
        claimed.release()


def recover(store: Store) -> bool:
    """Deal with operations whose process died. False if a full or read-only disk leaves them as they are."""
    with suppress(StorageError, OSError):
        store.finish_commit()
        for operation in store.catalog.unfinished():
            if operation.status == "running":
                with claim_if_idle(store, operation.id):
                    pass
        return True
    return False


def as_it_stands(store: Store, info: OperationInfo) -> OperationInfo:
    """An operation's true state, also if it has ended and that is not recorded yet, as on a full disk."""
    if info.status != "running":
        return info
    with suppress(StorageError):
        if liveness := store.claim(info.id):
            try:
                info = store.catalog.operation(info.id) or info
            finally:
                liveness.release()
            if info.status == "running":
                return info.but(status="interrupted", error=f"{_DIED}, or the disk had no room to say why")
    return store.catalog.operation(info.id) or info


def unfinished_operations(store: Store) -> list[OperationInfo]:
    found = (as_it_stands(store, info) for info in store.catalog.unfinished())
    return [info for info in found if info.status in UNFINISHED]


def is_running(store: Store, operation_id: str) -> bool:
    """If its process has died, its calls are recovered first."""
    with claim_if_idle(store, operation_id):
        found = store.catalog.operation(operation_id)
    return found is not None and found.status == "running"


def clear_leftovers(store: Store) -> None:
    """Remove the work folders of operations that are over, and finish erasing what they deleted."""
    blank = OperationInfo(id="", kind="", status="failed", author="", root_author="", started="")
    with suppress(StorageError, OSError):
        left = operations_on_disk(store.layout)
        for name in sorted(left - {operation.id for operation in store.catalog.unfinished()}):
            if liveness := store.claim(name):
                ClaimedOperation(store, blank.but(id=name), liveness).release()
