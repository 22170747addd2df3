"""Record how each of one builder's calls went, and apply `on_error` to those that failed."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from tablevault.builders.attempt import Fault, Outcome
from tablevault.builders.builder import Builder
from tablevault.builders.context import Report
from tablevault.builders.references.source import Source
from tablevault.builders.shape import Shape
from tablevault.builders.spec import Estimate
from tablevault.engine.calls.budget import Reservation
from tablevault.engine.calls.files import Files
from tablevault.engine.calls.on_record import Caller
from tablevault.errors import ArgumentError, ArtifactError, BudgetError, ExecutionError, TableVaultError
from tablevault.store.journal import Extra, JournalEntry
from tablevault.store.records import Edge, Tally, WholeResult
from tablevault.values import tagged
from tablevault.values.keys import key_text
from tablevault.values.plain import Failure, UnstorableError, named, plain
from tablevault.values.text import as_json, printable, shorten

Kwargs = dict[str, Any]
RowKey = Callable[[int], Any]
Task = tuple[Sequence[int], Sequence[bytes], Kwargs | None]
"""The rows of one call, their keys, and its arguments if they are made already."""

_KEYS_IN_A_BLOCK = 256
MOST_ALIKE = 5
"""This many of the first calls that fail alike, with no success, stop the run."""


class AlikeFailuresError(ExecutionError):
    """The first calls all failed alike. A new table is kept, so that the next run knows which those were."""


class CallWatch:
    """Watches a builder's calls for what no single row shows: all fail alike, or what they count.

    A call takes part through `record_detail`. `error_group` is equal for failures that may have one cause,
    and is left out where the fault is the row's own. `empty` marks an answer that says nothing.
    `tallies` maps phrases to numbers, which are added up for a warning.
    """

    def __init__(self, caller: Caller, builder: Builder) -> None:
        self._records, self._builder = caller.records, builder
        self._lock = threading.Lock()
        self._is_watching = builder.code is None and caller.job.options.on_error == "continue"
        self._failed_before: set[bytes] | None = None
        # Refusals come back sooner than answers, so calls are counted in the order in which they started.
        self._started: deque[int] = deque()
        self._ended: dict[int, str | None] = {}
        self._alike: Counter[str] = Counter()
        self._messages: dict[str, str] = {}
        self.empty_answers = 0
        self.tallies: Counter[str] = Counter()

    def follow(self, tasks: Iterator[Task]) -> Iterator[Task]:
        if not self._is_watching:
            return tasks
        if self._failed_before is None:
            self._failed_before = self._records.failed_keys(self._builder)
        return map(self._start, tasks)

    def _start(self, task: Task) -> Task:
        if self._is_watching:
            self._started.append(task[0][0])
        return task

    def settle(self, row: int, key: bytes, outcome: Outcome) -> str | None:
        """Count a call's last attempt, by its first row. Says why, if the run is to stop."""
        detail = outcome.report.detail if outcome.report else {}
        if not (self._is_watching or "empty" in detail or "tallies" in detail):
            return None
        with self._lock:
            self.empty_answers += bool(detail.get("empty"))
            self.tallies.update(detail.get("tallies"))
            if not all(isinstance(result, Fault) for result in outcome.results):
                self._is_watching = False
            if not self._is_watching or self._failed_before is None:
                return None
            self._ended[row] = None if key in self._failed_before else detail.get("error_group")
            if outcome.fault and (group := self._ended[row]):
                self._messages.setdefault(group, outcome.fault.message)
            while self._started and self._started[0] in self._ended:
                if group := self._ended.pop(self._started.popleft()):
                    self._alike[group] += 1
                    if self._alike[group] == MOST_ALIKE:
                        return (
                            f"the first {MOST_ALIKE} calls failed alike and none succeeded, so the run was "
                            "stopped. If only these rows are at fault, execute again to go on past them. "
                            f"The error: {self._messages.get(group, group)}"
                        )
        return None


def row_keys(own: Source) -> RowKey:
    """As `own.key`, read in blocks: one cell alone takes half as long as a request to a model."""

    @lru_cache(maxsize=16)
    def block(start: int) -> list[Any]:
        rows = np.arange(start, min(start + _KEYS_IN_A_BLOCK, own.length), dtype=np.int64)
        parts = [list(map(named, column.take(rows).values())) for column in own.key_columns]
        return parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))

    def key(row: int) -> Any:
        place = row % _KEYS_IN_A_BLOCK
        return block(row - place)[place]

    return key if own.primary_key else own.key


class Recorder:
    def __init__(self, caller: Caller, builder: Builder, count: int, row_key: RowKey | None) -> None:
        """A call for all rows has no `row_key`."""
        self.caller, self.builder = caller, builder
        self.control, self.records = caller.control, caller.records
        self.shape = Shape(builder.columns, builder.spec.dtypes)
        self.files = Files(caller.records.workspace.objects)
        self.journal = caller.records.open_journal(builder)
        self.numbers = np.full(count, -1, np.int64)
        """The record of each row's last attempt."""
        self.faults: dict[int, Failure] = {}
        self.edges: dict[str, Edge] = {}
        self.repeatable = True
        self.has_paths = False
        self.has_files = False
        """Whether a result names an artifact."""
        self.is_capped = caller.budget.left is not None and not builder.is_free
        self.last_result: bytes | None = None
        self.watch = CallWatch(caller, builder)
        self.row_key = row_key
        self._lock = threading.Lock()
        self._errors = self._unpriced = 0
        self._cost = 0.0

    def tally(self) -> Tally:
        return Tally(computed=self.journal.count - self._errors, cost=self._cost, unpriced=self._unpriced)

    def origin(self, row: int) -> tuple[str, int] | None:
        """The record of a row's last attempt, if it had one."""
        return (self.journal.info.id, int(self.numbers[row])) if self.numbers[row] >= 0 else None

    def record(
        self, task: Task, outcome: Outcome, folder: str, failures: int | None, *, paid: bool = False
    ) -> str | None:
        """Record an attempt. Gives `retry` or `wait` to try it again, unless `failures` is None.

        With `paid`, its cost is in the budget already.
        """
        rows, keys, _ = task
        report, share = outcome.report, len(rows)
        if report and not paid:
            self.count_spend(report)
        if report and (report.reads or report.wrote):
            with self._lock:
                self.repeatable = False
                self.edges |= {repr(edge): edge for read in report.reads for edge in read.edges}
        calls: list[JournalEntry] = []
        faults = []
        for place, (row, key, result) in enumerate(zip(rows, keys, outcome.results, strict=True)):
            value, fault, objects = self._checked(result, folder)
            extra = None
            if report or fault or objects or self.records.table.has_side_effects:
                extra = self.extra(report, fault, row, place, share)
                extra.objects = objects or None
                self.has_files |= bool(objects)
            calls.append((key, outcome.start, outcome.duration // share, value, extra))
            faults.append(fault)
            self.last_result = None if fault else value
        with self._lock:
            self._errors += sum(fault is not None for fault in faults)
            first = self.journal.extend(calls)
        for number, row in enumerate(rows, first):
            if row >= 0:
                self.numbers[row] = number

        if any(faults):  # a child that was paused or stopped with this run raises into its call
            self.control.check_requests()
        if outcome.fault and failures is not None:
            then = outcome.fault.then
            if then == "wait" or (then == "retry" and failures < self.builder.spec.retries):
                return then
        for row, fault in zip(rows, faults, strict=True):
            if fault and row >= 0:
                self.fail([row], fault)
        if alike := self.watch.settle(rows[0], keys[0], outcome):
            self.control.halt("failure", AlikeFailuresError.at(self.builder.file.label, alike))
        return None

    def _checked(self, result: bytes | Fault, folder: str) -> tuple[bytes | None, Fault | None, list[str]]:
        """A result that does not fit is kept beside its fault: with other dtypes it may be reused."""
        if isinstance(result, Fault):
            return None, result, []
        if self.row_key is None:
            return result, None, list(WholeResult.decode(result).objects)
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

    def count_spend(
        self, report: Report, reservation: Reservation | None = None, estimate: Estimate | None = None
    ) -> None:
        """Of a call or a step. A request that timed out may be billed, so the cap counts its reserve."""
        if report.timed_out and reservation:
            report.reserved = reservation.amount or (estimate.ceiling if estimate else None)
        if report.cost or report.reserved:
            self.caller.budget.pay((report.cost or 0.0) + (report.reserved or 0.0))
        with self._lock:
            self._cost += report.cost or 0.0
            self._unpriced += report.unpriced
        if report.unpriced and self.is_capped:
            why = "a call's cost is unknown, so max_cost cannot be enforced, and no more calls are made."
            advice = "Have the function report a cost or the server its usage, or execute with no cap."
            self.control.halt("pause", BudgetError(f"{self.builder.file.label}: {why} {advice}"))

    def extra(
        self, report: Report | None, fault: Fault | None, row: int, place: int = 0, share: int = 1
    ) -> Extra:
        scrub = self.caller.layout.scrub
        extra = Extra(error=scrub(printable(fault.message)) if fault else None)
        extra.row = key_text(self.row_key(row)) if self.row_key and row >= 0 else None
        detail = dict(report.detail) if report else {}
        if fault and fault.trace:
            detail["traceback"] = fault.trace
        if report:  # the rows of a batch share its usage
            extra.model = report.model and printable(report.model)
            extra.cost = report.cost and report.cost / share
            extra.reserved = report.reserved and report.reserved / share
            extra.unpriced, extra.wrote = report.unpriced or None, report.wrote or None
            extra.input_tokens = report.input_tokens and (report.input_tokens + share - 1 - place) // share
            extra.output_tokens = report.output_tokens and (report.output_tokens + share - 1 - place) // share
            extra.steps = msgspec.json.encode(report.steps).decode() if report.steps else None
            extra.reads = msgspec.json.encode(report.reads).decode() if report.reads else None
        if detail and (place == 0 or len(str(detail)) < 500):
            extra.detail = scrub(_detail_text(detail).decode())
        return extra

    def fail(self, rows: Sequence[int], fault: Fault) -> None:
        """Rows have failed for good. Whether the run goes on is up to `on_error`."""
        if fault.then != "pause":
            failure = Failure(self.caller.layout.scrub(printable(fault.message)))
            self.faults.update(dict.fromkeys(rows, failure))
        on_error = self.caller.job.options.on_error
        if on_error == "continue" and self.builder.is_index and not self.row_key:
            on_error = "fail"  # with no rows there is nothing to go on with
        if on_error == "continue" and fault.then not in ("fail_run", "pause"):
            return
        pauses = self.control.is_resumed if fault.then == "fail_run" else "pause" in (fault.then, on_error)
        self.control.halt("pause" if pauses else "failure", self.error(rows[0], fault, pauses=pauses))

    def fail_without_call(self, failed: Mapping[int, Failure]) -> None:
        """Apply `on_error` to rows whose lookups failed. An inherited failure was dealt with upstream."""
        for row, why in failed.items():
            if not why.is_inherited:
                self.fail([row], Fault(why.cause))

    def error(self, row: int, fault: Fault, *, pauses: bool) -> TableVaultError:
        code = self.builder.code
        is_built_in = bool(code and code.info.built_in)
        if is_built_in and self.builder.is_index and isinstance(fault.cause, ArgumentError):
            return ArgumentError.at(self.builder.file.where("arguments"), fault.cause)
        message = fault.message
        if fault.trace and not is_built_in:
            message += f"\n{fault.trace.rstrip()}"
        if pauses:
            message = self.control.with_resume_hint(message, "goes on from here", "\n")
        kind = ArtifactError if isinstance(fault.cause, ArtifactError) else ExecutionError
        key = shorten(self.row_key(row), 200) if self.row_key else None
        error = kind.at(self.builder.file.label, message, row=key)
        error.__cause__ = fault.cause
        return error


def _detail_text(detail: dict[str, Any]) -> bytes:
    with suppress(TypeError, ValueError, RecursionError):  # it is nearly always JSON already
        if b'"$' not in (text := msgspec.json.encode(detail)):
            return text
    try:
        return tagged.encode(as_json(plain(detail)))
    except UnstorableError:
        return tagged.encode({"detail": repr(detail)})
