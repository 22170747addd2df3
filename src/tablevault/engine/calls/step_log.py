"""Record and replay the steps of one builder's calls, within the budget."""

import hashlib
import threading
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from tablevault.builders.attempt import Outcome
from tablevault.builders.context import CallContext, Halted, Report
from tablevault.builders.spec import Estimate
from tablevault.builders.steps import Origin, Recorded
from tablevault.engine.calls.budget import CostPredictor, Reservation
from tablevault.engine.calls.recorder import Recorder
from tablevault.engine.prepare import Step
from tablevault.engine.steps.reuse import ReusableCalls
from tablevault.errors import BudgetError, ExecutionError
from tablevault.store.journal import Journal
from tablevault.store.records import TableInfo
from tablevault.values import hashing


def step_pools(table: TableInfo, step: Step) -> list[str]:
    """Its own first. They have nothing of its code."""
    names = (step.builder.columns, *step.past.columns)
    return [hashing.digest(["steps", each, sorted(columns)]) for each in table.ids for columns in names]


class Steps:
    """Threads may share it. It reads and writes nothing before the first step."""

    def __init__(self, calls: Recorder, step: Step, halt_at_cap: Callable[[], None]) -> None:
        self._calls, self._halt_at_cap = calls, halt_at_cap
        self._pools = step_pools(calls.records.table, step)
        self._lock, self._budget = threading.Lock(), calls.caller.budget
        self._predictor = CostPredictor(self._budget)
        self.journal: Journal | None = None
        self._reusable: ReusableCalls | None = None
        self._made: dict[bytes, dict[bytes, Recorded]] = {}
        """By the key of a call that has not finished: its steps, for its next try."""
        self._reserved: dict[bytes, tuple[Reservation, Estimate]] = {}

    def log_of(self, context: CallContext) -> SimpleNamespace:
        """The `StepLog` of whichever call a worker is making."""
        methods = (self.find, self.start, self.finish, self.is_capped, self.refuse)
        return SimpleNamespace(**{each.__name__: partial(each, context) for each in methods})

    def forget(self, call: bytes) -> None:
        self._made.pop(call, None)

    def _key(self, context: CallContext, key: str) -> bytes:
        row_key = self._calls.row_key
        scope = repr([row_key(row) for row in context.task[0]]) if row_key else ""
        return hashlib.sha256(f"{scope}{key}".encode(errors="backslashreplace")).digest()[: hashing.KEY_BYTES]

    def find(self, context: CallContext, key: str) -> Recorded | None:
        full = self._key(context, key)
        if found := self._made.get(context.task[1][0], {}).get(full):
            return found
        # A blocked thread would wake with the lock and without the GIL, and all would queue behind it.
        while not self._lock.acquire(blocking=False):
            time.sleep(0.002)
        try:
            if self._reusable is None:
                self._reusable = self._calls.records.reusable_steps(self._calls.builder, self._pools)
            return self._reusable.recorded(full)
        finally:
            self._lock.release()

    def start(self, context: CallContext, key: str, estimate: Estimate | None) -> bool:
        if self.is_capped(context):
            context.start_child()  # the call's own reservation would keep its steps waiting
            if self._budget.left == 0:
                self._halt_at_cap()
        if context.is_halting():
            raise Halted
        if estimate and (reservation := self._predictor.reserve_now(estimate)):
            self._reserved[self._key(context, key)] = reservation, estimate
            return True
        return estimate is None

    def finish(self, context: CallContext, key: str, outcome: Outcome | None) -> Origin:
        calls, full, (rows, keys, _) = self._calls, self._key(context, key), context.task
        reservation, estimate = self._reserved.pop(full, (None, None))
        try:
            if outcome is None:
                return "", 0
            (result,), report = outcome.results, outcome.report or Report()
            if report.cost or not outcome.fault:
                self._predictor.learn(report.cost or 0.0, estimate)
            calls.count_spend(report, reservation, estimate)
            value, fault = (result, None) if isinstance(result, bytes) else (None, result)
            extra = calls.extra(report, fault, rows[0] if len(rows) == 1 else -1)
            extra.parent = keys[0].hex()
            with self._lock:
                if self.journal is None:
                    self.journal = calls.records.open_journal(calls.builder, self._pools[0])
            number = self.journal.extend([(full, outcome.start, outcome.duration, value, extra)])
            origin = self.journal.info.id, number
            if value is not None:
                self._made.setdefault(keys[0], {})[full] = Recorded(origin, value, report.reads)
            return origin
        except OSError as error:  # a full disk is no fault of the call
            calls.control.halt("interrupt", error)
            raise Halted from None
        finally:
            if reservation:
                reservation.release()

    def is_capped(self, context: CallContext) -> bool:
        return self._budget.left is not None

    def refuse(self, context: CallContext, message: str, *, for_cost: bool = False) -> None:
        kind = BudgetError if for_cost else ExecutionError
        self._calls.control.halt("failure", kind.at(self._calls.builder.file.label, message))
        raise Halted
