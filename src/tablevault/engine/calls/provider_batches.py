"""Calls that a builder type hands over together and collects later, as with a provider's batch API."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import Any, Literal

import msgspec

from tablevault.builders.attempt import attempt, fault_of
from tablevault.builders.context import CURRENT, CallError, Halted
from tablevault.builders.spec import RemoteWork
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.calls.on_record import Caller
from tablevault.engine.prepare import Step
from tablevault.engine.run import BuilderRun
from tablevault.errors import ExecutionError
from tablevault.store import disk, system
from tablevault.store.calls import read_segment
from tablevault.store.records import Tally
from tablevault.values import tagged


def cancel_earlier_batches(run: BuilderRun) -> None:
    """Cancel the batches of an earlier run, and record what they finished, so that it is not paid for twice.

    For a builder that now makes its calls directly. The run pauses if a batch may still be running.
    """
    notes = run.caller.layout.batch_notes(run.table.id, run.pool)
    spec, setup = run.builder.spec, run.step.setup
    if not notes.exists() or setup is None or spec.remote(setup) or not (collect := spec.collector(setup)):
        return
    with closing(Dispatcher(run.caller, run.step, 0, lambda row: row)) as dispatcher:
        try:
            BatchWork(dispatcher, {}, is_cancelled=True).hand_over(collect)
        finally:
            spent = dispatcher.tally()
            run.progress.add(Tally(cost=spent.cost, unpriced=spent.unpriced))
        dispatcher.seal()
    if notes.exists():
        risk = "an earlier batch may still run, so its calls could be paid for twice."
        message = run.control.with_resume_hint(risk, "tries again to cancel it")
        run.control.halt("pause", ExecutionError.at(run.builder.file.label, message))
    run.control.raise_if_halted()


def cancel_own_batches(caller: Caller, step: Step) -> None:
    """For an operation that is being stopped: cancel its batches, and record what they finished."""
    if step.setup and (remote := step.builder.spec.remote(step.setup)):
        with closing(Dispatcher(caller, step, 0, lambda row: row)) as dispatcher:
            BatchWork(dispatcher, {}).hand_over(remote)


class BatchWork:
    """The engine's side of `RemoteWork`."""

    def __init__(self, dispatcher: Dispatcher, rows: dict[bytes, int], *, is_cancelled: bool = False) -> None:
        """`rows` has the row of each missing call, by its key. Cancelled work stops, but not the run."""
        self._dispatcher, self._records, self._control = dispatcher, dispatcher.records, dispatcher.control
        self._rows, self._is_cancelled = {key.hex(): row for key, row in rows.items()}, is_cancelled
        self._failures: Counter[str] = Counter()
        self._again: dict[str, dict[str, Any]] = {}
        self._pool = dispatcher.journal.info.pool
        self._notes = dispatcher.caller.layout.batch_notes(self._records.table.id, self._pool)
        self._context = dispatcher.new_context()

    def hand_over(self, remote: Callable[[RemoteWork], None]) -> None:
        if not self._rows and self.load_notes() is None:
            return
        label, token = self._dispatcher.builder.file.label, CURRENT.set(self._context)
        try:
            remote(self)
        except Halted:
            pass
        except CallError as error:
            pauses = error.then != "fail_run" or self._control.is_resumed  # what is out may be collected
            failure = ExecutionError(f"{label}: {fault_of(error).message}")
            self._control.halt("pause" if pauses else "failure", failure)
        finally:
            CURRENT.reset(token)
        if self._rows and not self._control.reason:
            if self.budget is None:
                raise ExecutionError(f"{label}: {len(self._rows)} calls were left unanswered")
            self._dispatcher.halt_at_cap()

    @property
    def pending(self) -> list[str]:
        return list(self._rows)

    @property
    def halting(self) -> Literal["stop", "pause"] | None:
        if (reason := self._control.reason) is None:
            return "stop" if self._is_cancelled else None
        return "stop" if reason in ("stop", "materialize") else "pause"

    @property
    def budget(self) -> float | None:
        return self._dispatcher.caller.budget.left

    def arguments(self, call_id: str) -> dict[str, Any]:
        arguments = self._dispatcher.arguments.of([self._rows[call_id]], self._dispatcher.delivery())
        return arguments | self._again.get(call_id, {})

    def settle(self, call_id: str, finish: Callable[[], Any]) -> None:
        if (outcome := attempt(finish, {}, None, self._context)) is None:
            return
        row, key = self._rows.get(call_id, -1), bytes.fromhex(call_id)
        then = self._dispatcher.record(([row], [key], None), outcome, "", self._failures[call_id])
        self._failures[call_id] += then == "retry"
        if outcome.report and outcome.report.again:
            self._again[call_id] = outcome.report.again
        if then is None:
            self._rows.pop(call_id, None)
        if outcome.report and "receipt" in outcome.report.detail:
            self._receipts.add(outcome.report.detail["receipt"])

    @cached_property
    def _receipts(self) -> set[str]:
        segments = self._records.store.catalog.segments(pool=self._pool)
        paths = (self._records.workspace.segment_path(each.id) for each in segments)
        details = (read_segment(path, ["detail"])["detail"] for path in paths)
        texts = (text for column in details for text in column.drop_null().to_pylist() if '"receipt"' in text)
        return {tagged.decode(text.encode()).get("receipt") for text in texts}

    def is_recorded(self, receipt: str) -> bool:
        return receipt in self._receipts

    def load_notes(self) -> Any:
        return msgspec.json.decode(self._notes.read_bytes()) if self._notes.exists() else None

    def save_notes(self, notes: Any) -> None:
        self._records.workspace.sync()  # what the old notes point to must be on record before they go
        if notes is None:
            system.unlink(self._notes)
        else:
            disk.write(self._notes, msgspec.json.encode(notes))

    def sleep(self, seconds: float) -> None:
        self._control.sleep(seconds)
