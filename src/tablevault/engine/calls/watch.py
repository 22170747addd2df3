"""Watch a builder's calls for what no single row shows: all fail alike, or some answers are empty.

A call takes part through `record_detail`. `error_group` is equal for failures that may have one cause, and is
left out where the fault is the row's own. `empty` marks an answer that says nothing.
"""

import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tablevault.builders.builder import Builder
from tablevault.engine.calls.attempt import Fault, Outcome
from tablevault.engine.calls.caller import Caller
from tablevault.errors import ExecutionError, warn
from tablevault.store.calls import read_segment
from tablevault.store.notes import Note, NoteKind
from tablevault.values.wording import counted

Task = TypeVar("Task", bound=tuple[Sequence[int], Sequence[bytes], Any])

MOST_ALIKE = 5
"""This many of the first calls that fail alike, with no success, stop the run."""


class AlikeFailuresError(ExecutionError):
    """The first calls all failed alike. A new table is kept, so that the next run knows which those were."""


class CallWatch:
    def __init__(self, caller: Caller, builder: Builder) -> None:
        self._caller, self._builder = caller, builder
        self._lock = threading.Lock()
        self._is_watching = builder.code is None and caller.job.options.on_error == "continue"
        self._failed_before: set[bytes] | None = None
        # Refusals come back sooner than answers, so calls are counted in the order in which they started.
        self._started: deque[int] = deque()
        self._ended: dict[int, str | None] = {}
        self._alike: Counter[str] = Counter()
        self._messages: dict[str, str] = {}
        self._empty = 0

    def follow(self, tasks: Iterator[Task]) -> Iterator[Task]:
        if not self._is_watching:
            return tasks
        if self._failed_before is None:
            self._failed_before = self._read_failed_keys()
        return map(self._start, tasks)

    def _start(self, task: Task) -> Task:
        if self._is_watching:
            self._started.append(task[0][0])
        return task

    def _read_failed_keys(self) -> set[bytes]:
        records, keys = self._caller.records, set[bytes]()
        for path in records.with_errors(self._builder):
            calls = read_segment(path, ["key", "error"])
            keys.update(calls["key"].filter(calls["error"].is_valid()).to_pylist())
        return keys

    def settle(self, row: int, key: bytes, outcome: Outcome) -> str | None:
        """Count a call's last attempt, by its first row. Says why, if the run is to stop."""
        detail = outcome.report.detail if outcome.report else {}
        if not (self._is_watching or "empty" in detail):
            return None
        with self._lock:
            self._empty += bool(detail.get("empty"))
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

    def warn_of_empty_answers(self) -> Note | None:
        if not self._empty:
            return None
        text = f"the model gave {counted(self._empty, 'empty answer')}, kept as empty text"
        note = Note(NoteKind.RUN, text, self._builder.name)
        warn(f"{self._caller.job.table}, {note}")
        return note
