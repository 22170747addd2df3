"""Make one builder's missing calls: in parallel, with retries, and within the budget."""

import asyncio
import gc
import inspect
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import Lock, Thread
from typing import Any

from tablevault.builders.attempt import CALL_ERRORS, Fault, Outcome, attempt_async, encode_result, outcome_of
from tablevault.builders.context import CURRENT, CallContext, Halted
from tablevault.builders.loop import Loop, wait_async
from tablevault.builders.references.resolved import CallPlace
from tablevault.engine.calls.budget import Budget, CostPredictor
from tablevault.engine.calls.on_record import Caller
from tablevault.engine.calls.recorder import Kwargs, Recorder, RowKey, Task
from tablevault.engine.calls.step_log import CallSteps, Steps
from tablevault.engine.control import Control
from tablevault.engine.executors.base import Assignment, Executor, LocalExecutor, executor_class
from tablevault.engine.prepare import Step
from tablevault.engine.run import BuilderRun
from tablevault.engine.steps.arguments import Arguments
from tablevault.errors import ArtifactError, BudgetError, TableVaultError
from tablevault.store import disk
from tablevault.values.plain import Artifact
from tablevault.values.records import Record

_SMALL = 2**30 - 1
_YOUNG_OBJECTS = 50_000
_MAX_WAITS = 100
"""How often one call may be told to wait before it fails."""


class Parent(Record, frozen=True):
    """What an execution inside a call shares with the operation that made the call."""

    control: Control
    budget: Budget


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Calls in flight hold many objects but leave no cycles. Searching them took a third of the CPU time."""
    before = gc.get_threshold()
    if not 0 < before[0] < _YOUNG_OBJECTS:
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        yield
    finally:
        gc.set_threshold(*before)


class Dispatcher(Recorder):
    def __init__(self, caller: Caller, step: Step, count: int, row_key: RowKey | None) -> None:
        super().__init__(caller, builder := step.builder, count, row_key)
        self.loop = Loop()
        assert step.function is not None
        self.function = self.loop.blocking(step.function)
        self._step, self._parent = step, Parent(self.control, caller.budget)
        self._makes_files = "artifact_folder" in builder.keywords
        is_reserved = self.is_capped and not (builder.is_index and builder.code)
        self._predictor = CostPredictor(caller.budget) if is_reserved else None
        self.steps = Steps(self, step, self.halt_at_cap)
        self._has_usage = False
        self._executor: Executor | None = None
        self._is_on_loop = False
        """Whether the calls are tasks of the event loop. Otherwise each has a thread, which may block."""

    def use(self, arguments: Arguments) -> None:
        """Make the calls that follow with these arguments."""
        self.arguments, self.has_paths = arguments, arguments.has_paths

    def close(self) -> None:
        self.loop.close()
        if self._executor:
            self._executor.close()

    def seal(self) -> None:
        for journal in filter(None, (self.steps.journal, self.journal)):
            self.records.workspace.seal(journal)

    def warn_if_cap_was_escaped(self, run: BuilderRun) -> None:
        """Once the calls are made: say so if there was a cap, and none of them reported any usage."""
        if self._predictor and self.builder.code and self.tally().computed and not self._has_usage:
            text = "max_cost could not cover it, since its function reported no usage."
            run.warn(f"{text} If it calls a paid service, have it call tablevault.report_usage(cost=...)")

    @property
    def executor(self) -> Executor:
        if self._executor is not None:
            return self._executor
        spec, job, layout = self.builder.spec, self.caller.job, self.caller.layout
        if (name := job.options.executor) and self.row_key and spec.uses_executor():
            fields = spec.model_dump(exclude_unset=True, by_alias=True)
            place = layout.working_directory(job.working_directory), str(layout.root), self.records.operation
            size = spec.nthreads, spec.cpus, spec.gpus
            self._executor = executor_class(name)(Assignment(fields, job.modules, *place, *size))
        else:
            usual = (self.builder.code and self.builder.code.threads) or spec.default_threads()
            self._executor = LocalExecutor(self.function, spec.nthreads or usual)
        return self._executor

    def delivery(self, folder: str = "") -> CallPlace:
        return CallPlace(self._locate, folder, self._step.keywords["id"])

    def _locate(self, artifact: Artifact) -> str:
        self.files.check(artifact)
        path = self.executor.locate(artifact)
        self.files.given[path] = artifact
        return path

    def new_context(self) -> CallContext:
        vault = str(self.caller.layout.root)
        context = CallContext(vault, self.records.operation, self.control.is_halting, lambda: self._parent)
        context.setup, context.log = self._step.setup, CallSteps(self.steps, context)
        context.outside = self._step.setup.outside if self._step.setup else None
        return context

    def call_one(self, row: int, key: bytes, arguments: Kwargs | None = None) -> bytes | None:
        """Gives the result as tagged JSON, or None if the call failed or the run halted."""
        self.last_result = None
        self.work(iter([([row], [key], arguments)]), 1)
        return self.last_result

    def work(self, tasks: Iterator[Task], count: int) -> None:
        """Do the tasks, or as many as start before the run halts. Returns once none is in flight."""
        workers, tasks = min(self.executor.workers, count), self.watch.follow(tasks)
        is_async = inspect.iscoroutinefunction(self._step.function)
        if is_async and self.row_key and isinstance(self.executor, LocalExecutor):
            self._is_on_loop = True
            try:
                sends_text = self.builder.code is None and not self.has_paths
                with _fewer_collections() if sends_text else nullcontext():
                    self.loop.awaited(self._serve_on_loop(tasks))
            except BaseException as error:
                self._halt_for(error)
                raise
            return
        # In a notebook this thread runs an event loop, under which a function could start none of its own.
        if workers == 1 and asyncio._get_running_loop() is None:
            self._serve(tasks)
            return
        turn = Lock()

        def next_task() -> Task | None:
            with turn:
                return next(tasks, None)

        def serve() -> None:
            try:
                self._serve(iter(next_task, None))
            except BaseException as error:
                self._halt_for(error)

        threads = [Thread(target=serve, name="tablevault-call", daemon=True) for _ in range(workers)]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    thread.join(0.1)
        except BaseException as error:
            self.control.halt("interrupt", error)
            raise

    def _halt_for(self, error: BaseException) -> None:
        self.control.halt("failure" if isinstance(error, TableVaultError) else "interrupt", error)

    async def _serve_on_loop(self, tasks: Iterator[Task]) -> None:
        setup, workers = self._step.setup, self.executor.workers
        most = (setup and setup.most_in_flight) or (lambda: workers)
        running: dict[int, asyncio.Task[None]] = {}
        idle: list[CallContext] = []
        ended = asyncio.Event()

        async def call(number: int, task: Task) -> None:
            context = idle.pop() if idle else self.new_context()
            CURRENT.set(context)
            try:
                await self._perform(task, context)
            except BaseException as error:
                self._halt_for(error)
            if self.steps.journal:  # a task that the call left behind must make no step for another row
                context.is_halting = lambda: True
            else:
                idle.append(context)
            del running[number]
            ended.set()

        async def until_below(limit: Callable[[], int]) -> None:
            while len(running) >= limit():
                ended.clear()
                await ended.wait()

        try:
            for number, task in enumerate(tasks):
                await until_below(most)
                if self.control.reason:
                    break
                running[number] = asyncio.create_task(call(number, task))
        except Exception as error:  # in making arguments. The calls in flight are still to be recorded
            self._halt_for(error)
        await until_below(lambda: 1)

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
        needs_checks = self.has_paths or self.shape.can_misfit or self.records.table.has_side_effects
        is_local_row = isinstance(self.executor, LocalExecutor) and self.builder.return_type == "row-wise"
        return is_local_row and not (self._step.reads_own_rows or self._predictor or needs_checks)

    def _serve_simply(self, tasks: Iterator[Task], context: CallContext) -> None:
        """The common case in few instructions. Whatever else happens goes on in `perform`."""
        control, numbers, clock, append = self.control, self.numbers.data, time.time_ns, self.journal.append
        function, awaited = self._step.function, self.loop.awaited
        sites = context.outside.sites if context.outside else None
        assert function is not None
        for context.task in tasks:
            rows, keys, arguments = context.task
            if control.reason:
                return
            if arguments is None:
                self.perform((rows, keys, None), context)
                continue
            context.began = start = clock() // 1000
            context.arguments = arguments
            try:
                result = function(**arguments)
                is_small = type(result) is int and -_SMALL < result < _SMALL
                encoded: Any = result if is_small else encode_result(awaited(result))
            except CALL_ERRORS as error:
                if outcome := outcome_of(error, start, None, context):
                    self.perform((rows, keys, None), context, outcome)
                continue
            duration = clock() // 1000 - start
            if context.pending is None and not sites and (is_small or type(encoded) is bytes):
                numbers[rows[0]] = append(keys[0], start, duration, encoded)
            else:
                encoded = encode_result(result) if is_small else encoded
                self.record(context.task, Outcome(start, duration, [encoded], context.take_report()), "", 0)
                self.steps.forget(keys[0])

    def perform(self, task: Task, context: CallContext, first: Outcome | None = None) -> None:
        """`_perform` on this thread, where it blocks and is never suspended."""
        with suppress(StopIteration):
            self._perform(task, context, first).send(None)

    async def _perform(self, task: Task, context: CallContext, first: Outcome | None = None) -> None:
        """Try one call until it has a result, has failed for good, or the run halts.

        `first` is the outcome of a try that was made already.
        """
        _, keys, arguments = context.task = task
        failures, waits, again = 0, 0, dict[str, Any]()
        while first or not self.control.reason:
            folder = self.executor.folder(str(self.records.workspace.scratch())) if self._makes_files else ""
            context.folder = folder
            try:
                if folder:
                    os.makedirs(folder)
                outcome = first or await self._attempt(arguments, again, context)
                if self.loop.is_closed:  # a second Ctrl-C cancelled the call
                    return
                so_far = failures if waits < _MAX_WAITS else None
                then = outcome and self.record(task, outcome, folder, so_far, paid=bool(self._predictor))
            finally:
                if folder:
                    disk.remove(folder)
            if outcome is None or then is None:
                self.steps.forget(keys[0])
                return
            first = arguments = None
            again = (outcome.report and outcome.report.again) or again
            waits += then == "wait"
            if then == "retry":
                await self._sleep(min(0.05 * 2**failures, 5.0))
                failures += 1

    async def _sleep(self, seconds: float) -> None:
        if not self._is_on_loop:
            self.control.sleep(seconds)
            return
        with suppress(Halted):
            await wait_async(seconds)

    async def _call(self, arguments: Kwargs, batch: int | None, context: CallContext) -> Outcome | None:
        if self._is_on_loop and (function := self._step.function):
            return await attempt_async(function, arguments, batch, context)
        return self.executor.attempt(arguments, batch, context)

    async def _attempt(self, arguments: Kwargs | None, again: Kwargs, context: CallContext) -> Outcome | None:
        rows = context.task[0]
        batch = len(rows) if self.builder.return_type == "batch" else None
        try:
            if arguments is None:
                arguments = self.arguments.of(rows, self.delivery(context.folder)) | again
        except ArtifactError as error:
            self.fail(rows, Fault(str(error), cause=error))
            return None
        if self._predictor is None:
            return await self._call(arguments, batch, context)
        estimate = self.builder.spec.estimate(arguments)
        if self._is_on_loop:
            reservation = await self._predictor.wait_for_room(estimate, self.control.is_halting)
        else:
            reservation = self._predictor.reserve(estimate, self.control.is_halting)
        if reservation is None:
            self.halt_at_cap()
            return None

        def start_child() -> Parent:
            """A child's calls reserve for themselves, and would wait for ever on this one."""
            reservation.release()
            return self._parent

        context.start_child = start_child
        try:
            outcome = await self._call(arguments, batch, context)
            report = outcome and outcome.report
            cost = report.cost if report else None
            if report:
                self.count_spend(report, reservation, estimate)
                # Steps, and a child operation's calls, count by themselves.
                self._has_usage |= bool(cost is not None or report.unpriced or report.wrote or report.steps)
            if outcome and (cost or not outcome.fault):
                self._predictor.learn(cost or 0.0, estimate)
            return outcome
        finally:
            reservation.release()

    def halt_at_cap(self) -> None:
        chain = self.caller.budget.chain
        capped = (each for each in chain if each.cap is not None)
        budget = min(capped, key=lambda each: (each.cap or 0) - each.spent)
        controls = self.control.chain[: chain.index(budget) + 1]
        message = f"max_cost of ${budget.cap:g} is reached, with ${budget.spent:.6g} spent."
        if resume_id := controls[-1].resume_id:
            resume = f'resume_process("{resume_id}", max_cost=...) goes on under a higher cap.'
            message += f" The operation is paused and its calls are kept: {resume}"
        error = BudgetError(message)
        error.process_id = resume_id
        for each in controls:
            each.halt("pause", error)
