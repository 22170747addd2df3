"""The states that a cell can be in, and the marks that store them: one file for each range of rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby
from typing import Any, Literal

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.store import earlier_releases
from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf, put_ranges, put_table, read_once, read_ranges, read_table
from tablevault.store.records import ColumnInfo, Correction
from tablevault.values.column import Rows
from tablevault.values.plain import Failure, FailureKind
from tablevault.values.records import Record
from tablevault.values.text import printable


class CellState(Record, frozen=True, kw_only=True):
    """What a state means. Code asks this, and does not test the state's name."""

    is_verdict: bool = False
    """The mark's note is the id of a correction or a confirmation."""
    holds: bool = False
    """An author's verdict stands in the cell."""
    is_answer: bool = False
    """The value is what the cell's own call gave, so it counts as the model's."""
    is_older: bool = False
    """An earlier instance's call gave the value: that of the verdict, or else the one that the note names."""
    is_counted: bool = True
    """An instance's description says how many of each column's cells have it."""
    facts: Callable[[str], dict[str, Any]] = lambda note: {"note": note}
    """What an export says of such a cell, given its mark's note."""
    sign: str = ""
    tone: Literal["bad", "edit", "good", "warn", "muted"] | None = "muted"
    """Its colour on the review page. With none, the page does not set such cells apart."""
    queue: Literal["always", "if any"] | None = None
    """When the review page offers to go through such cells."""


STATES = {
    "failed": CellState(facts=lambda note: {"error": note}, sign="✕", tone="bad", queue="always"),
    "corrected": CellState(is_verdict=True, holds=True, sign="✎", tone="edit"),
    "confirmed": CellState(is_verdict=True, holds=True, is_older=True, sign="✓", tone="good"),
    "predicted": CellState(
        facts=lambda note: {"confidence": float(note.split()[0])}, sign="≈", queue="if any"
    ),
    "kept": CellState(is_older=True, facts=lambda note: {"made_in": note}, sign="↶", queue="if any"),
    "lapsed": CellState(is_verdict=True, is_answer=True, sign="↺", tone="warn", queue="always"),
    "conflict": CellState(
        is_verdict=True, holds=True, is_counted=False, sign="⇄", tone="warn", queue="if any"
    ),
    "disputed": CellState(sign="⇄", tone="warn"),
    "written": CellState(is_counted=False, tone=None),
}
"""The names are stored, except `conflict`, which reads give for a verdict that has a rival.

`disputed` is on the key of a row that two vaults both changed. Its note is the instance with the other row.
"""
COUNTED = tuple(name for name, state in STATES.items() if state.is_counted)
RANGE = 8192
_KINDS = b"tablevault.failures"
"""In a marks file: the kinds of its failed cells in row order, as `[kind, how many in a row]`."""


class Mark(Record, frozen=True):
    """A fact about one cell. The note is a cause, a correction's or operation's id, or a prediction."""

    state: str
    note: str

    @property
    def kind(self) -> CellState:
        return STATES[self.state]

    @staticmethod
    def of(correction: Correction) -> "Mark":
        return Mark("confirmed" if correction.confirmed else "corrected", correction.id)

    @staticmethod
    def predicted(confidence: float, walk_id: str) -> "Mark":
        return Mark("predicted", f"{confidence:.4f} {walk_id}")

    @property
    def prediction(self) -> tuple[float, str]:
        """Of a predicted cell: the classifier's confidence, and the id of its walk."""
        confidence, _, walk_id = self.note.partition(" ")
        return float(confidence), walk_id


Fact = Mark | Failure
"""What is stored beside a cell. A failure is shown to users as the mark `failed`."""


def as_mark(fact: Fact) -> Mark:
    return fact if isinstance(fact, Mark) else Mark("failed", printable(fact.cause))


class StoredMarks:
    """Each file is read when it is first needed."""

    def __init__(self, checksum: str | None, path_of: PathOf) -> None:
        self._path_of = path_of
        self.ranges = read_ranges(checksum, path_of)
        self._read: dict[int, dict[int, Fact]] = {}

    def of_range(self, number: int) -> dict[int, Fact]:
        if number not in self._read:
            checksum = self.ranges.files.get(number)
            read = partial(_facts, checksum, self._path_of)
            self._read[number] = read_once((Mark, checksum), read, lambda facts: 300 * len(facts))
        return self._read[number]

    def all(self) -> dict[int, Fact]:
        return {row: fact for number in self.ranges.files for row, fact in self.of_range(number).items()}

    def at(self, rows: Rows) -> dict[int, Fact]:
        """Those of `rows`, by their place among these."""
        numbers = rows // self.ranges.rows
        places = np.flatnonzero(np.isin(numbers, list(self.ranges.files)))
        if len(places) > RANGE:  # most rows have no mark
            marked = [row for number in np.unique(numbers[places]).tolist() for row in self.of_range(number)]
            places = places[np.isin(rows[places], marked)]
        asked = zip(places.tolist(), numbers[places].tolist(), rows[places].tolist(), strict=True)
        return {at: fact for at, number, row in asked if (fact := self.of_range(number).get(row))}

    def differing(self, other: "StoredMarks") -> Rows:
        """The rows whose marks are not those of `other`. Files that both have are not read."""
        found: set[int] = set()
        for one, two in ((self, other), (other, self)):
            for number, file in one.ranges.files.items():
                if two.ranges.files.get(number) != file:
                    found.update(row for row, fact in one.of_range(number).items() if two._fact(row) != fact)
        return np.array(sorted(found), np.int64)

    def _fact(self, row: int) -> Fact | None:
        return self.of_range(row // self.ranges.rows).get(row)


def with_marks(objects: Objects, info: ColumnInfo, facts: Mapping[int, Fact]) -> ColumnInfo:
    """The column with just these marks."""
    bare = info.but(marks=None).with_counts(dict.fromkeys(COUNTED, 0))
    return with_marks_changed(objects, bare, facts) if facts else bare


def with_marks_changed(objects: Objects, info: ColumnInfo, changes: Mapping[int, Fact | None]) -> ColumnInfo:
    """The column with some marks set or removed. Only their ranges are read and written."""
    before = StoredMarks(info.marks, objects.find)
    is_split = before.ranges.rows == RANGE
    files = dict(before.ranges.files) if is_split else {}
    counts = Counter({state: info.count(state) for state in COUNTED})
    counts.subtract(_states(before.at(np.fromiter(changes, np.int64, len(changes))).values()))
    counts.update(_states(filter(None, changes.values())))
    by_range: dict[int, dict[int, Fact | None]] = defaultdict(dict)
    for row, fact in (changes if is_split else {**before.all(), **changes}).items():
        by_range[row // RANGE][row] = fact
    for number, changed in by_range.items():
        both = {**(before.of_range(number) if is_split else {}), **changed}
        files.pop(number, None)
        if facts := {row: fact for row in sorted(both) if (fact := both[row])}:
            files[number] = put_table(objects, _table(facts))
    info = info.but(marks=put_ranges(objects, RANGE, files))
    return info.with_counts({name: counts[name] for name in COUNTED})


def _states(facts: Iterable[Fact]) -> Iterable[str]:
    return (fact.state if isinstance(fact, Mark) else "failed" for fact in facts)


def _table(facts: Mapping[int, Fact]) -> pa.Table:
    marks = [as_mark(fact) for fact in facts.values()]
    states, notes = [mark.state for mark in marks], [mark.note for mark in marks]
    table = pa.table({"row": list(facts), "state": states, "note": notes})
    kinds = (fact.kind for fact in facts.values() if isinstance(fact, Failure))
    runs = [(kind, len(list(run))) for kind, run in groupby(kinds)]
    return table.replace_schema_metadata({_KINDS: msgspec.json.encode(runs)}) if runs else table


def _facts(checksum: str | None, path_of: PathOf) -> dict[int, Fact]:
    if checksum is None:
        return {}
    table = read_table(path_of(checksum), checksum)
    runs = (table.schema.metadata or {}).get(_KINDS, b"[]")
    decoded = msgspec.json.decode(runs, type=list[tuple[FailureKind, int]])
    kinds = (kind for kind, count in decoded for _ in range(count))
    return {
        row: Mark(state, note)
        if state != "failed"
        else Failure(note, next(kinds, None) or earlier_releases.failure_kind(note))
        for row, state, note in zip(*table.to_pydict().values(), strict=True)
    }
