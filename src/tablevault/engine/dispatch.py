"""Make one builder's missing calls: in parallel, with retries, within the budget, each one recorded."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.context import CURRENT, CallContext, Report
from tablevault.engine.attempt import Fault, Loop, Outcome, attempt, encode_result
from tablevault.engine.budget import Meter, Purse, Reservation
from tablevault.engine.control import Control
from tablevault.engine.executors import Assignment, Executor, LocalExecutor, executor_class
from tablevault.engine.job import RecordedRead
from tablevault.engine.prepare import Step
from tablevault.engine.shape import Files, Shape
from tablevault.engine.state import Run
from tablevault.errors import ArgumentError, ArtifactError, BudgetError, ExecutionError, TableVaultError
from tablevault.references.resolved import Delivery
from tablevault.store import disk
from tablevault.store.journal import Call, Extra
from tablevault.store.records import Edge, Tally
from tablevault.values import tagged
from tablevault.values.keys import key_text
from tablevault.values.plain import Artifact, UnstorableError, plain
from tablevault.values.text import as_json, printable, shorten

_SMALL = 2**30 - 1
MAX_WAITS = 100
"""How often one call may be told to wait before it fails."""

Task = tuple[Sequence[int], Sequence[bytes], dict[str, Any] | None]
"""The rows of one call, their keys, and its arguments if they are made already."""


@dataclass(frozen=True)
class Parent:
    """What an execution inside a call shares with the operation that made the call."""

    control: Control
    purse: Purse


class Dispatcher:
    def __init__(
        self,
        run: Run,
        step: Step,
        count: int,
        arguments: Callable[[Sequence[int], Delivery], dict[str, Any]],
        row_key: Callable[[int], Any] | None,
    ) -> None:
        """`arguments` makes one call's arguments afresh. A call for all rows has no `row_key`."""
        builder = step.builder
        self.run, self.builder, self.control = run, builder, run.control
        self.shape = Shape(builder.columns, builder.spec.dtypes)
        self.files = Files(run.workspace.objects)
        self.journal = run.open_journal(builder)
        self.numbers = np.full(count, -1, np.int64)
        """The record of each row's last attempt."""
        self.faults: dict[int, str] = {}
        self.edges: dict[str, Edge] = {}
        self.repeatable = True
        self.has_paths = False
        self.last_result: bytes | None = None
        self.loop = Loop()
        assert step.function is not None
        self.function = self.loop.blocking(step.function)
        self._step, self._arguments, self._row_key = step, arguments, row_key
        self._makes_files = "artifact_folder" in builder.keywords
        is_capped = run.purse.left is not None and not builder.is_free
        self._meter = Meter(run.purse) if is_capped and not (builder.is_index and builder.code) else None
        # A call that reports nothing says nothing of the next one's cost, where the code can report any.
        texts = [run.job.modules[name] for name in builder.code.modules] if builder.code else ["report_usage"]
        self._may_cost = any("report_usage" in text for text in texts)
        self._executor: Executor | None = None
        self._lock = threading.Lock()
        self._errors = self._unpriced = 0
        self._cost = 0.0

    def tally(self) -> Tally:
        return Tally(computed=self.journal.count - self._errors, cost=self._cost, unpriced=self._unpriced)

    def close(self) -> None:
        self.loop.close()
        if self._executor:
            self._executor.close()

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            spec, run = self.builder.spec, self.run
            if (name := run.job.options.executor) and self._row_key and spec.uses_executor():
                fields = spec.model_dump(exclude_unset=True, by_alias=True)
                place = (run.working_directory, str(run.store.layout.root), run.operation)
                assignment = Assignment(fields, run.job.modules, *place, spec.nthreads, spec.cpus, spec.gpus)
                self._executor = executor_class(name)(assignment)
            else:
                self._executor = LocalExecutor(self.function, spec.nthreads or spec.default_threads())
        return self._executor

    def delivery(self, folder: str = "") -> Delivery:
        return Delivery(self._locate, folder, self.run.operation or "plan")

    def _locate(self, artifact: Artifact) -> str:
        self.files.check(artifact)
        path = self.executor.locate(artifact)
        self.files.given[path] = artifact
        return path

    def new_context(self) -> CallContext:
        parent = Parent(self.control, self.run.purse)
        return CallContext(
            str(self.run.store.layout.root), self.run.operation, self.control.is_halting, lambda: parent
        )

    def work(self, tasks: Iterator[Task], count: int) -> None:
        """Do the tasks, or as many as start before the run halts. Returns once none is in flight."""
        workers = min(self.executor.workers, count)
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
            and not (
                self._meter or self.has_paths or self.shape.can_misfit or self.run.table.has_side_effects
            )
        )

    def _serve_simply(self, tasks: Iterator[Task], context: CallContext) -> None:
        """The common case in few instructions. Whatever else happens goes on in `perform`."""
        control, numbers, clock, append = self.control, self.numbers.data, time.time_ns, self.journal.append
        function, settled = self._step.function, self.loop.settled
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
                if type(result) is int and -_SMALL < result < _SMALL:
                    encoded: bytes | Fault = b"%d" % result
                else:
                    encoded = encode_result(settled(result))
            except BaseException as error:
                self.perform((rows, keys, None), context, _Replay(start, error))
                continue
            duration = clock() // 1000 - start
            if context.pending is None and type(encoded) is bytes:
                numbers[rows[0]] = append(keys[0], start, duration, encoded)
                self.last_result = encoded
            else:
                report, context.pending = context.pending, None
                self.settle(rows, keys, Outcome(start, duration, [encoded], report), "", 0)

    def perform(self, task: Task, context: CallContext, first: "_Replay | None" = None) -> None:
        """Try one call until it has a result, has failed for good, or the run halts."""
        rows, keys, arguments = task
        failures = waits = 0
        while first or not self.control.reason:
            folder = context.folder = (
                self.executor.folder(str(self.run.workspace.scratch())) if self._makes_files else ""
            )
            try:
                if folder:
                    os.makedirs(folder)
                outcome = first.outcome(context) if first else self._attempt(rows, arguments, context)
                then = outcome and self.settle(
                    rows, keys, outcome, folder, failures if waits < MAX_WAITS else None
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
        if self._meter is None:
            return self.executor.attempt(arguments, batch, context)
        estimate = self.builder.spec.estimate(arguments)
        reservation = self._meter.reserve(estimate, self.control.is_halting)
        if reservation is None:
            self.halt_at_cap()
            return None
        context.start_child = lambda: self._hand_over(reservation)
        try:
            outcome = self.executor.attempt(arguments, batch, context)
            report = outcome and outcome.report
            cost = report.cost if report else None
            if cost:
                self.run.purse.pay(cost)
            if outcome and (cost or (not outcome.fault and (cost is not None or not self._may_cost))):
                self._meter.learn(cost or 0.0, estimate)
            if report and report.unpriced:
                why = (
                    "a call's cost is unknown, so max_cost cannot be enforced, and the operation is paused. "
                    "Have the function report a cost or the server its usage, or execute with no cap."
                )
                self.control.halt("pause", BudgetError(f"{self.builder.file.label}: {why}"))
            return outcome
        finally:
            reservation.release()

    def _hand_over(self, reservation: Reservation) -> Parent:
        """A child's calls reserve for themselves, and would wait for ever on the call that started them."""
        reservation.release()
        return Parent(self.control, self.run.purse)

    def halt_at_cap(self) -> None:
        purse = min(
            (each for each in self.run.purse.chain if each.cap is not None),
            key=lambda p: (p.cap or 0) - p.spent,
        )
        controls = (self.control, *_ancestors(self.control))[: self.run.purse.chain.index(purse) + 1]
        error = BudgetError(
            f"max_cost of ${purse.cap:g} is reached, with ${purse.spent:.6g} spent. The operation is "
            f'paused and its calls are kept: resume_process("{controls[-1].operation}", max_cost=...) '
            "goes on under a higher cap."
        )
        for each in controls:
            each.halt("pause", error)

    def settle(
        self,
        rows: Sequence[int],
        keys: Sequence[bytes],
        outcome: Outcome,
        folder: str,
        failures: int | None,
        *,
        paid: bool | None = None,
    ) -> str | None:
        """Record an attempt. Gives `retry` or `wait` to try it again, unless `failures` is None."""
        report, share = outcome.report, len(rows)
        if report:
            self._note(report, paid=self._meter is not None if paid is None else paid)
        calls: list[Call] = []
        faults = []
        for place, (row, key, result) in enumerate(zip(rows, keys, outcome.results, strict=True)):
            value, fault, objects = self._checked(result, folder)
            extra = None
            if report or fault or objects or self.run.table.has_side_effects:
                extra = self._extra(report, fault, place, share)
                extra.row = key_text(self._row_key(row)) if self._row_key and row >= 0 else None
                extra.objects = objects or None
            calls.append((key, outcome.start, outcome.duration // share, value, extra))
            faults.append(fault)
            self.last_result = None if fault else value
        with self._lock:
            self._errors += sum(fault is not None for fault in faults)
            first = self.journal.extend(calls)
        for number, row in enumerate(rows, first):
            if row >= 0:
                self.numbers[row] = number

        if whole := outcome.fault:
            if failures is not None and whole.then == "wait":
                return "wait"
            if failures is not None and whole.then == "retry" and failures < self.builder.spec.retries:
                return "retry"
        for row, fault in zip(rows, faults, strict=True):
            if fault and row >= 0:
                self.fail([row], fault)
        return None

    def _checked(self, result: bytes | Fault, folder: str) -> tuple[bytes | None, Fault | None, list[str]]:
        """A result that does not fit is kept beside its fault: with other dtypes it may be reused."""
        if isinstance(result, Fault):
            return None, result, []
        if self._row_key is None:
            return result, None, tagged.decode(result)["objects"]
        checksums: list[str] = []
        if self.has_paths or self.builder.artifact_columns:
            try:
                value, checksums = self.files.take_all(tagged.decode(result), self.shape, folder)
            except (ArtifactError, UnstorableError) as error:
                return None, Fault(str(error), cause=error if isinstance(error, ArtifactError) else None), []
            result = tagged.encode(value)
        if self.shape.can_misfit:
            try:
                self.shape.split(tagged.decode(result))
            except UnstorableError as error:
                return result, Fault(str(error)), checksums
        return result, None, checksums

    def _note(self, report: Report, *, paid: bool) -> None:
        if report.cost and not paid:
            self.run.purse.pay(report.cost)
        with self._lock:
            self._cost += report.cost or 0.0
            self._unpriced += report.unpriced
            self.repeatable &= not (report.reads or report.wrote)
            reads: list[RecordedRead] = report.reads
            self.edges |= {repr(edge): edge for read in reads for edge in read.edges}

    def _extra(self, report: Report | None, fault: Fault | None, place: int, share: int) -> Extra:
        scrub = self.run.store.layout.scrub
        extra = Extra(error=scrub(printable(fault.message)) if fault else None)
        detail = dict(report.detail) if report else {}
        if fault and fault.trace:
            detail["traceback"] = fault.trace
        if report:  # the rows of a batch share its usage
            extra.model = report.model and printable(report.model)
            extra.cost = report.cost and report.cost / share
            extra.unpriced, extra.wrote = report.unpriced or None, report.wrote or None
            extra.input_tokens = report.input_tokens and (report.input_tokens + share - 1 - place) // share
            extra.output_tokens = report.output_tokens and (report.output_tokens + share - 1 - place) // share
            extra.reads = msgspec.json.encode(report.reads).decode() if report.reads else None
        if detail and (place == 0 or len(str(detail)) < 500):
            try:
                extra.detail = scrub(tagged.encode(as_json(plain(detail))).decode())
            except UnstorableError:
                extra.detail = scrub(tagged.encode({"detail": repr(detail)}).decode())
        return extra

    def fail(self, rows: Sequence[int], fault: Fault) -> None:
        """Rows have failed for good. Whether the run goes on is up to `on_error`."""
        if fault.then != "pause":
            self.faults.update(dict.fromkeys(rows, self.run.store.layout.scrub(printable(fault.message))))
        on_error = self.run.job.options.on_error
        if on_error == "continue" and self.builder.is_index and not self._row_key:
            on_error = "fail"  # with no rows there is nothing to go on with
        if on_error == "continue" and fault.then not in ("fail_run", "pause"):
            return
        pauses = fault.then == "pause" or (on_error == "pause" and fault.then != "fail_run")
        self.control.halt("pause" if pauses else "failure", self.error(rows[0], fault, pauses=pauses))

    def error(self, row: int, fault: Fault, *, pauses: bool) -> TableVaultError:
        code = self.builder.code
        is_built_in = bool(code and code.info.built_in)
        if is_built_in and self.builder.is_index and isinstance(fault.cause, ArgumentError):
            return ArgumentError(f"{self.builder.file.where('arguments')}: {fault.cause}")
        where = self.builder.file.label + (
            f", row {shorten(self._row_key(row), 200)}" if self._row_key else ""
        )
        message = f"{where}: {fault.message}"
        if fault.trace and not is_built_in:
            message += f"\n{fault.trace.rstrip()}"
        if pauses:
            message += f'\nThe operation is paused: resume_process("{self.run.operation}") goes on from here.'
        error = (ArtifactError if isinstance(fault.cause, ArtifactError) else ExecutionError)(message)
        error.__cause__ = fault.cause
        return error


def _ancestors(control: Control) -> Iterator[Control]:
    while control.parent:
        yield (control := control.parent)


@dataclass(frozen=True)
class _Replay:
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
