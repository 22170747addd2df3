"""Make calls in worker processes on this machine, for functions that keep a core busy."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from tablevault.builders.attempt import Outcome
from tablevault.builders.context import CallContext, CallError, Halted
from tablevault.builders.steps import StepLog
from tablevault.engine.executors.base import Assignment, Executor
from tablevault.engine.executors.worker import POLL, Worker, pack, pack_outcome, unpack_outcome
from tablevault.store import system
from tablevault.store.workers import Driver, WorkerEndedError, WorkerPool


class ProcessExecutor(Executor):
    """Workers start as they are needed, and each loads the builder's modules once."""

    def __init__(self, assignment: Assignment) -> None:
        self.workers = assignment.workers or system.usable_cores()
        self._assignment = assignment
        self._pool = WorkerPool(__name__)

    def _attempt(self, arguments: dict[str, Any], batch: int | None, context: CallContext) -> Outcome | None:
        try:
            process = self._pool.take()
        except OSError as error:
            message = f"a worker process could not start: {error}; try a lower nthreads"
            raise CallError(message, "fail_run") from None
        if process is None:
            return None
        is_reusable = False
        try:
            if not process.replies and (why := process.ask(self._assignment, POLL, context.is_halting)):
                raise CallError(f"a worker process could not load the function: {why}", "fail_run")
            request = pack(arguments), batch, context.folder
            reply = None if context.is_halting() else process.ask(request, POLL, context.is_halting)
            while isinstance(reply, tuple):
                reply = process.ask(_for_step(context.log, *reply), POLL, context.is_halting)
            is_reusable = True
            return None if reply is None else unpack_outcome(reply)
        except WorkerEndedError as how:
            if self._pool.is_closed:
                return None
            if not process.replies:
                raise CallError(f"a worker process ended with {how} as it started", "fail_run") from None
            raise CallError(f"its worker process ended with {how}", "retry") from None
        finally:
            self._pool.put_back(process, is_reusable)

    def close(self) -> None:
        self._pool.close()


def _for_step(log: StepLog, method: str, given: tuple[Any, ...], named: dict[str, Any]) -> tuple[bool, Any]:
    """The driver's answer to a worker's `_DriversLog`: whether the run is halting, and the result."""
    if method == "finish":
        given = (given[0], unpack_outcome(given[1]))
    try:
        return False, getattr(log, method)(*given, **named)
    except Halted:
        return True, None


class _DriversLog:
    """A worker's `StepLog`. The driver keeps the records and the budget, and none of its methods waits."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._lock = driver, threading.Lock()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._ask, method)

    def finish(self, key: str, outcome: Outcome | None) -> Any:
        return self._ask("finish", key, pack_outcome(outcome))

    def _ask(self, method: str, *given: Any, **named: Any) -> Any:
        with self._lock:
            self._driver.reply((method, given, named))
            is_halted, result = next(self._driver.requests(), (True, None))
        if is_halted:
            raise Halted
        return result


def serve(driver: Driver) -> None:
    """In a worker process: load the `Assignment` that comes first, and then make each call."""
    requests = driver.requests()
    assignment = next(requests)
    worker = Worker(assignment, assignment.vault, driver.halting.is_set, _DriversLog(driver))
    driver.reply(worker.load())
    for request in requests:
        driver.reply(worker.call(*request))
    worker.close()
