"""Make one builder's missing calls: in parallel, with retries, and within the budget."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tablevault.builders.context import CURRENT, CallContext
from tablevault.builders.references.resolved import Delivery
from tablevault.engine.calls.attempt import Fault, Loop, Outcome, attempt, encode_result
from tablevault.engine.calls.budget import Budget, CostPredictor, Reservation
from tablevault.engine.calls.on_record import Caller
from tablevault.engine.calls.recorder import Recorder
from tablevault.engine.control import Control
from tablevault.engine.executors.base import Assignment, Executor, LocalExecutor, executor_class
from tablevault.engine.prepare import Step
from tablevault.errors import ArtifactError, BudgetError, TableVaultError
from tablevault.store import disk
from tablevault.values.plain import Artifact

_SMALL = 2**30 - 1
_MAX_WAITS = 100
"""How often one call may be told to wait before it fails."""

Task = tuple[Sequence[int], Sequence[bytes], dict[str, Any] | None]
"""The rows of one call, their keys, and its arguments if they are made already."""


@dataclass(frozen=True)
class Parent:
    """What an execution inside a call shares with the operation that made the call."""

    control: Control
    budget: Budget


class Dispatcher(Recorder):
    def __init__(
        self,
        caller: Caller,
        step: Step,
        count: int,
        arguments: Callable[[Sequence[int], Delivery], dict[str, Any]],
        row_key: Callable[[int], Any] | None,
    ) -> None:
        """`arguments` makes one call's arguments afresh."""
        super().__init__(caller, builder := step.builder, count, row_key)
        self.loop = Loop()
        assert step.function is not None
        self.function = self.loop.blocking(step.function)
        self._step, self._arguments = step, arguments
        self._makes_files = "artifact_folder" in builder.keywords
        is_capped = caller.budget.left is not None and not builder.is_free
        self._predictor = (
            CostPredictor(caller.budget) if is_capped and not (builder.is_index and builder.code) else None
        )
        self._has_usage = False
        self._executor: Executor | None = None

    def close(self) -> None:
        self.loop.close()
        if self._executor:
            self._executor.close()

    @property
    def escaped_the_cap(self) -> bool:
        """Whether a function made calls under `max_cost`, and none of them reported any usage."""
        return bool(self._predictor and self.builder.code and self.tally().computed and not self._has_usage)

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            spec, caller = self.builder.spec, self.caller
            if (name := caller.job.options.executor) and self._row_key and spec.uses_executor():
                fields = spec.model_dump(exclude_unset=True, by_alias=True)
                place = (
                    caller.layout.working_directory(caller.job.working_directory),
                    str(caller.layout.root),
                    caller.records.operation,
                )
                assignment = Assignment(
                    fields, caller.job.modules, *place, spec.nthreads, spec.cpus, spec.gpus
                )
                self._executor = executor_class(name)(assignment)
            else:
                usual = (self.builder.code and self.builder.code.threads) or spec.default_threads()
                self._executor = LocalExecutor(self.function, spec.nthreads or usual)
        return self._executor

    def delivery(self, folder: str = "") -> Delivery:
        return Delivery(self._locate, folder, self._step.keywords["id"])

    def _locate(self, artifact: Artifact) -> str:
        self.files.check(artifact)
        path = self.executor.locate(artifact)
        self.files.given[path] = artifact
        return path

    def new_context(self) -> CallContext:
        parent = Parent(self.control, self.caller.budget)
        return CallContext(
            str(self.caller.layout.root),
            self.caller.records.operation,
            self.control.is_halting,
            lambda: parent,
        )

    def work(self, tasks: Iterator[Task], count: int) -> None:
        """Do the tasks, or as many as start before the run halts. Returns once none is in flight."""
        workers, tasks = min(self.executor.workers, count), self.watch.follow(tasks)
        # In a notebook this thread runs an event loop, under which a function could start none of its own.
        if workers == 1 and asyncio._get_running_loop() is None:
            self._serve(tasks)
            return
        turn = threading.Lock()

        def shared() -> Iterator[Task]:
            while True:
                with turn:
                    task = next(tasks, None)
                if task is None:
                    return
                yield task

        def serve() -> None:
            try:
                self._serve(shared())
            except BaseException as error:
                self.control.halt("failure" if isinstance(error, TableVaultError) else "interrupt", error)

        threads = [
            threading.Thread(target=serve, name="tablevault-call", daemon=True) for _ in range(workers)
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(0.1)
        except BaseException as error:
            self.control.halt("interrupt", error)
            raise

    def _serve(self, tasks: Iterator[Task]) -> None:
        context = self.new_context()
        token = CURRENT.set(context)
        try:
            if self._is_simple():
                self._serve_simply(tasks, context)
            for task in tasks:
                if self.control.reason:
                    return
                self.perform(task, context)
        finally:
            CURRENT.reset(token)

    def _is_simple(self) -> bool:
        return (
            isinstance(self.executor, LocalExecutor)
            and self.builder.return_type == "row-wise"
            and not self._step.reads_own_rows
            and not (
                self._predictor
                or self.has_paths
                or self.shape.can_misfit
                or self.caller.records.table.has_side_effects
            )
        )

    def _serve_simply(self, tasks: Iterator[Task], context: CallContext) -> None:
        """The common case in few instructions. Whatever else happens goes on in `perform`."""
        control, numbers, clock, append = self.control, self.numbers.data, time.time_ns, self.journal.append
        function, awaited = self._step.function, self.loop.awaited
        assert function is not None
        for rows, keys, arguments in tasks:
            if control.reason:
                return
            if arguments is None:
                self.perform((rows, keys, None), context)
                continue
            start = clock() // 1000
            try:
                result = function(**arguments)
                is_small = type(result) is int and -_SMALL < result < _SMALL
                encoded: Any = result if is_small else encode_result(awaited(result))
            except BaseException as error:
                self.perform((rows, keys, None), context, _Raised(start, error))
                continue
            duration = clock() // 1000 - start
            if context.pending is None and (is_small or type(encoded) is bytes):
                numbers[rows[0]] = append(keys[0], start, duration, encoded)
            else:
                encoded = encode_result(result) if is_small else encoded
                report, context.pending = context.pending, None
                self.record(rows, keys, Outcome(start, duration, [encoded], report), "", 0)

    def perform(self, task: Task, context: CallContext, first: "_Raised | None" = None) -> None:
        """Try one call until it has a result, has failed for good, or the run halts."""
        rows, keys, arguments = task
        failures = waits = 0
        while first or not self.control.reason:
            folder = context.folder = (
                self.executor.folder(str(self.caller.workspace.scratch())) if self._makes_files else ""
            )
            try:
                if folder:
                    os.makedirs(folder)
                outcome = first.outcome(context) if first else self._attempt(rows, arguments, context)
                then = outcome and self.record(
                    rows,
                    keys,
                    outcome,
                    folder,
                    failures if waits < _MAX_WAITS else None,
                    paid=bool(self._predictor),
                )
            finally:
                if folder:
                    disk.remove(folder)
            if then is None:
                return
            first = arguments = None
            waits += then == "wait"
            if then == "retry":
                self.control.sleep(min(0.05 * 2**failures, 5.0))
                failures += 1

    def _attempt(
        self, rows: Sequence[int], arguments: dict[str, Any] | None, context: CallContext
    ) -> Outcome | None:
        batch = len(rows) if self.builder.return_type == "batch" else None
        try:
            arguments = (
                self._arguments(rows, self.delivery(context.folder)) if arguments is None else arguments
            )
        except ArtifactError as error:
            self.fail(rows, Fault(str(error), cause=error))
            return None
        if self._predictor is None:
            return self.executor.attempt(arguments, batch, context)
        estimate = self.builder.spec.estimate(arguments)
        reservation = self._predictor.reserve(estimate, self.control.is_halting)
        if reservation is None:
            self.halt_at_cap()
            return None
        context.start_child = lambda: self._start_child(reservation)
        try:
            outcome = self.executor.attempt(arguments, batch, context)
            report = outcome and outcome.report
            cost = report.cost if report else None
            if report and (cost is not None or report.unpriced or report.wrote):
                self._has_usage = True  # a child operation's calls count by themselves
            if cost:
                self.caller.budget.pay(cost)
            if outcome and (cost or not outcome.fault):
                self._predictor.learn(cost or 0.0, estimate)
            if report and report.unpriced:
                why = (
                    "a call's cost is unknown, so max_cost cannot be enforced, and no more calls are made. "
                    "Have the function report a cost or the server its usage, or execute with no cap."
                )
                self.control.halt("pause", BudgetError(f"{self.builder.file.label}: {why}"))
            return outcome
        finally:
            reservation.release()

    def _start_child(self, reservation: Reservation) -> Parent:
        """A child's calls reserve for themselves, and would wait for ever on the call that started them."""
        reservation.release()
        return Parent(self.control, self.caller.budget)

    def halt_at_cap(self) -> None:
        budget = min(
            (each for each in self.caller.budget.chain if each.cap is not None),
            key=lambda p: (p.cap or 0) - p.spent,
        )
        controls = (self.control, *_ancestors(self.control))[: self.caller.budget.chain.index(budget) + 1]
        message = f"max_cost of ${budget.cap:g} is reached, with ${budget.spent:.6g} spent."
        if resume_id := controls[-1].resume_id:
            message += (
                " The operation is paused and its calls are kept: "
                f'resume_process("{resume_id}", max_cost=...) goes on under a higher cap.'
            )
        error = BudgetError(message)
        error.process_id = resume_id
        for each in controls:
            each.halt("pause", error)


def _ancestors(control: Control) -> Iterator[Control]:
    while control.parent:
        yield (control := control.parent)


@dataclass(frozen=True)
class _Raised:
    """An exception that the simple path met, for the general one to deal with."""

    start: int
    error: BaseException

    def outcome(self, context: CallContext) -> Outcome | None:
        def again() -> None:
            raise self.error

        outcome = attempt(again, {}, None, context)
        if outcome:
            outcome.start, outcome.duration = self.start, outcome.start - self.start
        return outcome
