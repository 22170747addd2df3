"""Record and replay the steps of one builder's calls, within the budget."""

import hashlib
import threading
from collections.abc import Callable

from tablevault.builders.attempt import Outcome
from tablevault.builders.context import CallContext, Halted, Report
from tablevault.builders.spec import Estimate
from tablevault.builders.steps import Origin, Recorded
from tablevault.engine.calls.budget import CostPredictor, Reservation
from tablevault.engine.calls.recorder import Recorder
from tablevault.engine.prepare import Step
from tablevault.engine.steps.reuse import ReusableCalls
from tablevault.errors import BudgetError, ExecutionError
from tablevault.store.journal import Journal, JournalEntry
from tablevault.store.records import TableInfo
from tablevault.values import hashing


def step_pools(table: TableInfo, step: Step) -> list[str]:
    """Its own first. They have nothing of its code."""
    names = (step.builder.columns, *step.past.columns)
    return [hashing.digest(["steps", each, sorted(columns)]) for each in table.ids for columns in names]


class Steps:
    """What the calls of one builder share. It reads and writes nothing before the first step."""

    def __init__(self, calls: Recorder, step: Step, halt_at_cap: Callable[[], None]) -> None:
        self.calls, self.halt_at_cap, self.budget = calls, halt_at_cap, calls.caller.budget
        self._pools, self._lock = step_pools(calls.records.table, step), threading.Lock()
        self._records, self._builder = calls.records, calls.builder
        self.predictor = CostPredictor(self.budget)
        self.journal: Journal | None = None
        self._reusable: ReusableCalls | None = None
        self.made: dict[bytes, dict[bytes, Recorded]] = {}
        """By the key of a call that has not finished: its steps, for its next try."""

    def forget(self, call: bytes) -> None:
        self.made.pop(call, None)

    def recorded(self, key: bytes) -> Recorded | None:
        if self._reusable is None:
            with self._lock:
                self._reusable = self._reusable or self._records.reusable_steps(self._builder, self._pools)
        return self._reusable.recorded(key)

    def append(self, entry: JournalEntry) -> Origin:
        if self.journal is None:
            with self._lock:
                self.journal = self.journal or self._records.open_journal(self._builder, self._pools[0])
        return self.journal.info.id, self.journal.extend([entry])


class CallSteps:
    """The `StepLog` of whichever call one worker is making."""

    def __init__(self, steps: Steps, context: CallContext) -> None:
        self._steps, self._calls, self._context = steps, steps.calls, context
        self._reserved: dict[str, tuple[Reservation, Estimate]] = {}

    def _key(self, key: str) -> bytes:
        row_key = self._calls.row_key
        scope = repr([row_key(row) for row in self._context.task[0]]) if row_key else ""
        return hashlib.sha256(f"{scope}{key}".encode(errors="backslashreplace")).digest()[: hashing.KEY_BYTES]

    def find(self, key: str) -> Recorded | None:
        full, call = self._key(key), self._context.task[1][0]
        return self._steps.made.get(call, {}).get(full) or self._steps.recorded(full)

    def start(self, key: str, estimate: Estimate | None) -> bool:
        if self.is_capped():
            self._context.start_child()  # the call's own reservation would keep its steps waiting
            if self._steps.budget.left == 0:
                self._steps.halt_at_cap()
        if self._context.is_halting():
            raise Halted
        if estimate and (reservation := self._steps.predictor.reserve_now(estimate)):
            self._reserved[key] = reservation, estimate
            return True
        return estimate is None

    def finish(self, key: str, outcome: Outcome | None) -> Origin:
        calls, full, (rows, keys, _) = self._calls, self._key(key), self._context.task
        reservation, estimate = self._reserved.pop(key, (None, None))
        try:
            if outcome is None:
                return "", 0
            (result,), report = outcome.results, outcome.report or Report()
            if report.cost or not outcome.fault:
                self._steps.predictor.learn(report.cost or 0.0, estimate)
            calls.count_spend(report, reservation, estimate)
            value, fault = (result, None) if isinstance(result, bytes) else (None, result)
            extra = calls.extra(report, fault, rows[0] if len(rows) == 1 else -1)
            extra.parent = keys[0].hex()
            origin = self._steps.append((full, outcome.start, outcome.duration, value, extra))
            if value is not None:
                self._steps.made.setdefault(keys[0], {})[full] = Recorded(origin, value, report.reads)
            return origin
        except OSError as error:  # a full disk is no fault of the call
            calls.control.halt("interrupt", error)
            raise Halted from None
        finally:
            if reservation:
                reservation.release()

    def is_capped(self) -> bool:
        return self._calls.caller.budget.left is not None

    def refuse(self, message: str, *, for_cost: bool = False) -> None:
        kind = BudgetError if for_cost else ExecutionError
        self._calls.control.halt("failure", kind.at(self._calls.builder.file.label, message))
        raise Halted
