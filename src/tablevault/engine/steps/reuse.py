"""Find the recorded calls that can stand in for new ones, in bulk."""

import threading
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.builders.steps import Recorded
from tablevault.store.calls import Keys, Origins, Results, read_groups
from tablevault.store.records import Edge, RecordedRead, SegmentInfo
from tablevault.values.column import Rows, positions
from tablevault.values.records import Record

_COLUMNS = ["key", "reads", "wrote", "objects"]
_READ_TOGETHER = 128
Reread = Callable[[RecordedRead], RecordedRead | None]
_Check = Callable[[SegmentInfo, Path], None]
_Index = dict[bytes, list[tuple[int, pa.Table | None, int]]]
_SCANS = 3
"""After so many searches for one key, an index of all is quicker."""


class Segment(Record, frozen=True):
    """Recorded calls that may be reused."""

    info: SegmentInfo
    path: Path
    is_own: bool
    """The operation that is asking made them."""
    standing: NDArray[np.bool_] | None = None
    """Which of the calls may be reused, or None for all."""


class ReusableCalls:
    """A call's place counts through all the segments, oldest first. Results are read only on demand."""

    def __init__(
        self, segments: Sequence[Segment], reread: Reread, adopt: Callable[[str], bool], check: _Check
    ) -> None:
        """`adopt` takes hold of a stored file, if it is still there. `check` raises for damage."""
        self._segments, self._reread, self._adopt, self._check = segments, reread, adopt, check
        self.segment_ids = [each.info.id for each in segments]
        self._starts = np.cumsum([0, *(each.info.calls for each in segments)])
        self.edges: dict[str, Edge] = {}
        """The lineage of what reused calls read."""
        self.repeatable = True
        """False once a call was found that read or wrote through the vault."""
        self.has_files = False
        self._checked: dict[str, RecordedRead | None] = {}
        self._single_searches = 0
        self._places: _Index | None = None
        self._results: dict[int, Results] = {}
        self._first: list[int] = self._starts.tolist()
        self._lock = threading.Lock()
        """For what is read once. A search takes none, or threads that replay steps would queue."""
        self._values = lru_cache(maxsize=64)(self._read_values)

    def origins_at(self, places: Rows) -> Origins:
        """Where the calls at these places are recorded; nowhere for -1."""
        origins, found = Origins.none(len(places)), places >= 0
        origins.segments = list(self.segment_ids)
        origins.segment[found] = owners = np.searchsorted(self._starts, places[found], side="right") - 1
        origins.number[found] = places[found] - self._starts[owners]
        return origins

    def count_own(self, origins: Origins) -> int:
        """How many of these calls the asking operation made, before it was resumed."""
        own = [at for at, each in enumerate(self._segments) if each.is_own]
        return int(np.isin(origins.segment, own).sum()) if own else 0

    def _groups(self) -> Iterator[tuple[int, pa.Table, Rows]]:
        """Newest first: the place of a row group's first call, its calls, and those that have a result."""
        for start, segment in zip(self._starts[-2::-1].tolist(), reversed(self._segments), strict=True):
            self._check(segment.info, segment.path)
            groups, first = list[tuple[int, pa.Table, Rows]](), 0
            is_full = segment.info.all_answered
            for table in read_groups(segment.path, _COLUMNS if is_full else [*_COLUMNS, "value"]):
                usable = np.ones(len(table), bool) if is_full else table["value"].is_valid().to_numpy()
                if not segment.is_own:
                    usable = usable & table["wrote"].is_null().to_numpy()
                if segment.standing is not None:
                    usable = usable & segment.standing[first : first + len(table)]
                # Only a call that read the vault, or names files, can be there twice with a result.
                if _is_doubtful(table).any() or groups:
                    groups.append((start + first, table.select(_COLUMNS), np.flatnonzero(usable)))
                else:
                    yield start + first, table, np.flatnonzero(usable)
                first += len(table)
            yield from reversed(groups)

    def find(self, keys: Keys) -> Rows:
        """For each key, the place of its newest call that still holds, or -1."""
        places = np.full(len(keys), -1, np.int64)
        if not self._segments or not len(keys):
            return places
        self._single_searches += len(keys) == 1
        if len(keys) == 1 and self._single_searches > _SCANS:  # asked for row after row
            return np.array([self._find_one(keys.tobytes())[0]], np.int64)
        wanted, left = _Wanted(keys), len(keys)
        for start, table, usable in self._groups():
            numbers, rows = wanted.among(table["key"].combine_chunks(), usable)
            numbers, rows = numbers[places[rows] < 0], rows[places[rows] < 0]
            if (doubtful := _is_doubtful(table)[numbers]).any():
                for at in np.argsort(-numbers, kind="stable").tolist():
                    row, number = rows[at], int(numbers[at])
                    if places[row] < 0 and (not doubtful[at] or self._reads(table, number) is not None):
                        places[row] = start + number
            else:
                np.maximum.at(places, rows, start + numbers)
            left -= int((places[rows] >= 0).sum())
            if left <= 0 and (places >= 0).all():
                break
        return places

    def _index(self) -> _Index:
        with self._lock:
            if self._places is None:
                places: _Index = defaultdict(list)
                for start, table, usable in self._groups():
                    table, newest = table.select(_COLUMNS), usable[::-1]
                    keys, doubts = table["key"].take(newest).to_pylist(), _is_doubtful(table)[newest].tolist()
                    for number, recorded, is_doubtful in zip(newest.tolist(), keys, doubts, strict=True):
                        places[recorded].append((start, table if is_doubtful else None, number))
                self._places = places
            return self._places

    def _find_one(self, key: bytes) -> tuple[int, list[RecordedRead]]:
        for start, table, number in (self._places or self._index()).get(key, ()):
            if (reads := [] if table is None else self._reads(table, number)) is not None:
                return start + number, reads
        return -1, []

    def recorded(self, key: bytes) -> Recorded | None:
        """One step, with what it would read now."""
        place, reads = self._find_one(key) if self._segments else (-1, [])
        if place < 0:
            return None
        at = bisect(self._first, place) - 1
        number = place - self._first[at]
        return Recorded((self.segment_ids[at], number), self._value(at, number), reads)

    def _reads(self, table: pa.Table, number: int) -> list[RecordedRead] | None:
        """What a call would read now. None if that differs from what it did read, or its files are gone."""
        files, text, wrote = (table[name][number].as_py() for name in ("objects", "reads", "wrote"))
        self.repeatable &= not (text or wrote)
        if not all(map(self._adopt, files or ())):
            return None
        self.has_files |= bool(files)
        then = msgspec.json.decode(text or "[]", type=list[RecordedRead])
        # A call that wrote has changed what it read, and only its own operation reuses it.
        now = then if wrote else [self._again(read) for read in then]
        if any(new is None or new.digest != old.digest for new, old in zip(now, then, strict=True)):
            return None
        self.edges |= {repr(edge): edge for read in filter(None, now) for edge in read.edges}
        return list(filter(None, now))

    def _again(self, read: RecordedRead) -> RecordedRead | None:
        if (name := read.method + read.arguments) not in self._checked:
            self._checked[name] = self._reread(read)
        return self._checked[name]

    def value(self, origins: Origins) -> bytes:
        """The result of the one call in `origins`, which come from `origins_at`, as tagged JSON."""
        return self._value(int(origins.segment[0]), int(origins.number[0]))

    def _value(self, at: int, number: int) -> bytes:
        return self._values(at, number // _READ_TOGETHER)[number % _READ_TOGETHER]

    def _read_values(self, at: int, block: int) -> list[bytes]:
        start = block * _READ_TOGETHER
        numbers = np.arange(start, min(start + _READ_TOGETHER, self._segments[at].info.calls))
        with self._lock:
            if at not in self._results:
                self._results[at] = Results([self._segments[at].path])
            return list(self._results[at].pieces.take(numbers).cast(pa.large_binary()).to_pylist())


def _is_doubtful(table: pa.Table) -> NDArray[np.bool_]:
    named = (table[name] for name in ("reads", "wrote", "objects"))
    masks = [each.is_valid().to_numpy() for each in named if each.null_count < len(table)]
    return np.any(masks, axis=0) if masks else np.zeros(len(table), bool)


class _Wanted:
    """Call keys, sorted by their first half. That takes far less memory than a hash table."""

    def __init__(self, keys: Keys) -> None:
        self._halves = np.ascontiguousarray(keys).view(np.uint64)
        self._order = np.argsort(self._halves[:, 0])
        self._sorted = self._halves[self._order, 0]
        self._may_be = np.zeros(1 << min(20, len(keys).bit_length() + 8), bool)
        """By the last bits of a key."""
        self._may_be[self._sorted.view(np.int64) & (len(self._may_be) - 1)] = True

    def among(self, recorded: pa.Array, usable: Rows) -> tuple[Rows, Rows]:
        """Each pair of a usable call's number and a wanted key's position, where the keys are equal."""
        halves = np.frombuffer(recorded.buffers()[1], np.uint64).reshape(-1, 2)[recorded.offset :]
        usable = usable[self._may_be[halves[:, 0].view(np.int64) & (len(self._may_be) - 1)][usable]]
        usable = usable[np.argsort(halves[usable, 0])]  # so that the searches stay in the processor's cache
        firsts = halves[usable, 0]
        low = np.searchsorted(self._sorted, firsts)
        is_there = self._sorted[np.minimum(low, len(self._sorted) - 1)] == firsts
        usable, low = usable[is_there], low[is_there]
        counts = np.searchsorted(self._sorted, firsts[is_there], side="right") - low
        numbers = np.repeat(usable, counts)
        rows = self._order[np.repeat(low - (np.cumsum(counts) - counts), counts) + positions(len(numbers))]
        is_equal = self._halves[rows, 1] == halves[numbers, 1]
        return numbers[is_equal], rows[is_equal]
