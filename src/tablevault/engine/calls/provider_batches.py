"""Calls that a builder type hands over together and collects later, as with a provider's batch API."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from tablevault.builders.context import CURRENT, CallError, Halted
from tablevault.builders.spec import RemoteWork
from tablevault.engine.calls.attempt import attempt, fault_of
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.calls.on_record import Caller
from tablevault.engine.control import HaltedRun
from tablevault.engine.prepare import Step
from tablevault.engine.progress import RunProgress
from tablevault.engine.steps.arguments import Arguments
from tablevault.errors import ExecutionError
from tablevault.store import disk, system
from tablevault.store.calls import read_segment
from tablevault.store.records import Tally
from tablevault.values import tagged


def cancel_earlier_batches(caller: Caller, step: Step, progress: RunProgress) -> None:
    """Cancel the batches of an earlier run, and record what they finished, so that it is not paid for twice.

    For a builder that now makes its calls directly. The run pauses if a batch may still be running.
    """
    notes = _notes_path(caller, step.builder.pool(caller.records.table.id))
    if not notes.exists() or step.setup is None or step.builder.spec.remote(step.setup):
        return
    if not (collect := step.builder.spec.collector(step.setup)):
        return
    with closing(_collecting(caller, step)) as dispatcher:
        try:
            _hand_over(caller, collect, dispatcher, _CancelledWork(caller, dispatcher, None, {}))
        finally:
            spent = dispatcher.tally()
            progress.add(Tally(cost=spent.cost, unpriced=spent.unpriced))
        caller.workspace.seal(dispatcher.journal)
    if notes.exists():
        risk = "an earlier batch may still run, so its calls could be paid for twice."
        message = caller.control.with_resume_hint(risk, "tries again to cancel it")
        caller.control.halt("pause", ExecutionError.at(step.builder.file.label, message))
    if caller.control.reason:
        raise HaltedRun


def cancel_own_batches(caller: Caller, step: Step) -> None:
    """For an operation that is being stopped: cancel its batches, and record what they finished."""
    if step.setup and (remote := step.builder.spec.remote(step.setup)):
        with closing(_collecting(caller, step)) as dispatcher:
            run_in_batches(caller, remote, dispatcher, None, {})


def run_in_batches(
    caller: Caller,
    remote: Callable[[RemoteWork], None],
    dispatcher: Dispatcher,
    arguments: Arguments | None,
    rows: dict[bytes, int],
) -> None:
    """`rows` holds the row of each missing call, by its key."""
    work = _Work(caller, dispatcher, arguments, {key.hex(): row for key, row in rows.items()})
    if not rows and work.load_notes() is None:
        return
    _hand_over(caller, remote, dispatcher, work)


def _collecting(caller: Caller, step: Step) -> Dispatcher:
    """A dispatcher that only records answers, and has no rows of its own."""
    return Dispatcher(caller, step, 0, lambda rows, delivery: {}, lambda row: row)


def _notes_path(caller: Caller, pool: str) -> Path:
    return caller.layout.batch_notes(caller.records.table.id, pool)


def _hand_over(
    caller: Caller, remote: Callable[[RemoteWork], None], dispatcher: Dispatcher, work: "_Work"
) -> None:
    token = CURRENT.set(work.context)
    try:
        remote(work)
    except Halted:
        pass
    except CallError as error:
        pauses = error.then != "fail_run" or caller.control.is_resumed  # what is out may be collected
        failure = ExecutionError(f"{dispatcher.builder.file.label}: {fault_of(error).message}")
        caller.control.halt("pause" if pauses else "failure", failure)
    finally:
        CURRENT.reset(token)
    if work.pending and not caller.control.reason:
        if caller.budget.left is None:
            raise ExecutionError(
                f"{dispatcher.builder.file.label}: {len(work.pending)} calls were left unanswered"
            )
        dispatcher.halt_at_cap()


class _Work:
    def __init__(
        self, caller: Caller, dispatcher: Dispatcher, arguments: Arguments | None, rows: dict[str, int]
    ) -> None:
        self._caller, self._dispatcher, self._arguments, self._rows = caller, dispatcher, arguments, rows
        self._failures: Counter[str] = Counter()
        self._pool = dispatcher.journal.info.pool
        self._notes = _notes_path(caller, self._pool)
        self.context = dispatcher.new_context()

    @property
    def pending(self) -> list[str]:
        return list(self._rows)

    @property
    def halting(self) -> Literal["stop", "pause"] | None:
        reason = self._caller.control.reason
        return None if reason is None else "stop" if reason in ("stop", "materialize") else "pause"

    @property
    def budget(self) -> float | None:
        return self._caller.budget.left

    def arguments(self, call_id: str) -> dict[str, Any]:
        assert self._arguments is not None
        return self._arguments.of([self._rows[call_id]], self._dispatcher.delivery())

    def settle(self, call_id: str, finish: Callable[[], Any]) -> None:
        if (outcome := attempt(finish, {}, None, self.context)) is None:
            return
        row, key = self._rows.get(call_id, -1), bytes.fromhex(call_id)
        then = self._dispatcher.record([row], [key], outcome, "", self._failures[call_id])
        self._failures[call_id] += then == "retry"
        if then is None:
            self._rows.pop(call_id, None)
        if outcome.report and "receipt" in outcome.report.detail:
            self._receipts.add(outcome.report.detail["receipt"])

    @cached_property
    def _receipts(self) -> set[str]:
        segments = self._caller.records.store.catalog.segments(pool=self._pool)
        details = (
            read_segment(self._caller.workspace.segment_path(each.id), ["detail"])["detail"]
            for each in segments
        )
        texts = (text for column in details for text in column.drop_null().to_pylist() if '"receipt"' in text)
        return {tagged.decode(text.encode()).get("receipt") for text in texts}

    def is_recorded(self, receipt: str) -> bool:
        return receipt in self._receipts

    def load_notes(self) -> Any:
        return msgspec.json.decode(self._notes.read_bytes()) if self._notes.exists() else None

    def save_notes(self, notes: Any) -> None:
        self._caller.workspace.sync()  # what the old notes point to must be on record before they go
        if notes is None:
            system.unlink(self._notes)
        else:
            disk.write(self._notes, msgspec.json.encode(notes))

    def sleep(self, seconds: float) -> None:
        self._caller.control.sleep(seconds)


class _CancelledWork(_Work):
    """Work that is stopping, within a run that goes on."""

    @property
    def halting(self) -> Literal["stop", "pause"]:
        return super().halting or "stop"
