"""Make calls in worker processes on this machine, for functions that keep a core busy."""

from typing import Any

from tablevault.builders.context import CallContext, CallError
from tablevault.engine.calls.attempt import Outcome
from tablevault.engine.executors.base import Assignment, Executor
from tablevault.engine.executors.worker import POLL, Worker, pack, unpack_outcome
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


def serve(driver: Driver) -> None:
    """In a worker process: load the `Assignment` that comes first, and then make each call."""
    requests = driver.requests()
    assignment = next(requests)
    worker = Worker(assignment, assignment.vault, driver.halting.is_set)
    driver.reply(worker.load())
    for request in requests:
        driver.reply(worker.call(*request))
    worker.close()
