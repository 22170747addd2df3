"""Operations as users see them: one at a time as a `Process`, and all their events as the log."""

import time
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any

from tablevault.errors import ArgumentError, NotFoundError, ProcessError, counted, suggest
from tablevault.reads.listing import (
    Row,
    fields_of,
    frame_of,
    schema,
    shown_as,
)
from tablevault.store import log
from tablevault.store.ending import as_it_stands, recover
from tablevault.store.notes import waiting_note
from tablevault.store.records import OperationInfo, Status, Tally
from tablevault.store.store import Store
from tablevault.store.unfinished import PROGRESS_FILE
from tablevault.store.workspace import Workspace
from tablevault.values.column import Frame
from tablevault.values.text import money
from tablevault.values.wording import encodable


@dataclass(frozen=True)
class Process:
    """The state of an operation at one moment. The counts are of column calls, by row."""

    id: str
    kind: str
    status: Status
    author: str
    parent: str | None
    table: str | None
    version: str | None
    instance_id: str | None
    computed: int
    reused: int
    failed: int
    total: int
    """The calls of all its builders. One that has not begun counts a call for each row."""
    cost: float | None
    """USD, with retries and children. None if a model with no known price was called."""
    error: str | None
    notes: tuple[str, ...]
    started: str
    ended: str | None
    rows: int | None = None
    """Of its instance."""
    request: str | None = None
    """`pause` or `stop`, while it has been asked to and waits for its calls in flight."""
    cascades: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of its instance, by column: the rows asked and predicted, the guarantee, and the audits by label."""

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "notes": list(self.notes)}

    def summary(self) -> str:
        """One line."""
        parts = [f"{self.table or self.kind}: {self.status}"]
        if self.computed or self.reused or self.failed:
            parts.append(f"{self.computed:,} computed, {self.reused:,} reused, {self.failed:,} failed")
        elif self.rows is not None:
            parts.append(counted(self.rows, "row"))
        if self.cost != 0:
            parts.append("cost unknown" if self.cost is None else money(self.cost))
        return "; ".join([", ".join(parts), *self.notes])

    def __repr__(self) -> str:
        error = f"\n{self.error}" if self.error else ""
        return encodable(f"<Process {self.id} ({self.kind} by {self.author}) {self.summary()}>{error}")


def process_of(store: Store, info: OperationInfo) -> Process:
    family = [live_tally(store, each) for each in (info, *store.catalog.descendants(info.id))]
    tally = family[0]
    instance = store.catalog.instance(info.instance_id) if info.instance_id else None
    return shown_as(
        Process,
        operation_row(info, tally),
        cost=None if any(each.unpriced for each in family) else sum(each.cost for each in family),
        notes=(*info.notes, waiting_note(tally.waiting_for)) if tally.waiting_for else info.notes,
        rows=instance.rows if instance else None,
        request="stop" if info.request == "materialize" else info.request,
        cascades=instance.cascades if instance else {},
    )


def operation_row(info: OperationInfo, tally: Tally) -> dict[str, Any]:
    cost = None if tally.unpriced else tally.cost
    return {**fields_of(info), **fields_of(tally), "process_id": info.id, "cost": cost}


def live_tally(store: Store, info: OperationInfo) -> Tally:
    if info.status != "running":
        return info.tally
    return Workspace.of(store.layout, info.id).load(PROGRESS_FILE, Tally) or info.tally


def find_operation(store: Store, process_id: object) -> OperationInfo:
    if not isinstance(process_id, str) or not process_id.isascii():
        raise ArgumentError(f"a process_id is text, not {process_id!r}")
    if (found := store.catalog.operation(process_id)) and found.status == "running":
        found = store.catalog.operation(process_id) if recover(store) else as_it_stands(store, found)
    if found is None:
        known = [each.id for each in store.catalog.unfinished()]
        raise NotFoundError(f'there is no operation "{process_id}".{suggest(process_id, known)}')
    return found


def wait_for(store: Store, process_id: str, timeout: float | None) -> OperationInfo:
    """The operation once it is no longer running, or as it is when the time is up."""
    start, pause = time.monotonic(), 0.005
    while (found := find_operation(store, process_id)).status == "running":
        if timeout is not None and time.monotonic() - start >= timeout:
            return found
        time.sleep(pause := min(pause * 1.5, 0.1))
    store.finish_commit()
    return found


def wait_process(store: Store, process_id: str, timeout: float | None) -> Process:
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ArgumentError(f"timeout is seconds, from 0 up, not {timeout!r}")
    if (found := wait_for(store, process_id, timeout)).status == "running":
        raise ProcessError(f"operation {process_id} is still running after {timeout:g} s")
    return process_of(store, found)


TALLY = "computed count, reused count, failed count"
_LOG = schema(
    "line count, time time, event, author, process_id, kind, table, version, status, error",
    f"started_by, parent, instance_id, {TALLY}, cost number, hash",
)


def log_frame(store: Store) -> Frame:
    entries = store.between_commits(lambda: list(log.read(store.layout.log)))  # so no line is half written
    return frame_of(_LOG, ({"line": number, **_log_row(*each)} for number, each in enumerate(entries, 1)))


def _log_row(entry: log.Entry | None, digest: str) -> Row:
    if entry is None:
        return {"event": "altered", "error": "the line does not match its hash"}
    info, event = entry.operation, {"time": entry.time, "event": entry.event, "author": entry.author}
    return {**operation_row(info, info.tally), **event, "started_by": info.author, "hash": digest}
