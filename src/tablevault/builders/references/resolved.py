"""Resolved values: what a builder value is for each row, made into Python objects only on demand."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.builders.references.source import Matches, Source
from tablevault.values import hashing
from tablevault.values.column import Column, Rows, offsets_of, positions
from tablevault.values.convert import argument_series, series_frame
from tablevault.values.equality import Mask
from tablevault.values.plain import IMMUTABLE, Artifact, Failure
from tablevault.values.records import Record
from tablevault.values.slices import spans
from tablevault.values.text import as_csv, as_lines, as_text

FIRST = positions(1)
_MANY = 128
_READ_AHEAD, _SLICED = 256, 4096
_MOST_IDENTIFIED = 1 << 18
"""Selections that overlap more than this, as cumulations do, are cheaper to hash."""
_DIRECT = (pa.large_string(), pa.int64(), pa.float64(), pa.bool_())


class CallPlace(Record, frozen=True):
    """What differs from one call to the next without counting in its key."""

    locate: Callable[[Artifact], str] = lambda artifact: artifact.path
    artifact_folder: str = "~artifact_folder~"
    operation: str = "~id~"


# Stands in for paths while text is hashed. The NUL keeps it apart from ordinary text.
FOR_HASH = CallPlace(lambda artifact: f"\0{artifact.checksum}/{artifact.name}", "\0folder", "\0id")


class CellsRead(Record, frozen=True):
    """Source cells that one row's value was made from."""

    source: Source
    rows: Rows
    columns: Sequence[str]
    varies: bool


Marked = Callable[[Source, Sequence[str]], Mask | None]
"""Which rows of a source have a marked cell in some columns. None if none has."""


class Resolved(ABC):
    """A value for each of `count` rows. `at` always counts among those rows."""

    def __init__(self, count: int, inner: Sequence["Resolved"] = ()) -> None:
        self.count = count
        self.inner = inner
        self.problems: dict[int, Failure] = {}
        for part in reversed(inner):
            self.problems.update(part.problems)

    @property
    def has_paths(self) -> bool:
        """Whether a value holds a path, or anything else that a `CallPlace` gives."""
        return any(part.has_paths for part in self.inner)

    @abstractmethod
    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        """The values as a function receives them. No two rows share anything mutable."""

    @abstractmethod
    def tokens(self, at: Rows) -> Iterable[Any]:
        """What stands for each value in a call key."""

    def texts(self, at: Rows, delivery: CallPlace) -> Iterable[str]:
        return map(as_text, self.values(at, delivery))

    def identity(self, at: Rows) -> Any:
        """What the values of these rows follow from, found without reading them. None if that is unknown."""
        return None

    def column(self, delivery: CallPlace) -> Column:
        """One value for each row (or one for all), as a nested part needs it. May add problems."""
        return Column.of(list(self.values(positions(self.count), delivery)))

    def reads(self, at: int) -> Iterator[CellsRead]:
        for part in self.inner:
            yield from part.reads(at)

    def reads_any(self, marked: Marked) -> Mask:
        """For all rows at once: whether `reads` has a marked cell."""
        return any_of(self.count, (part.reads_any(marked) for part in self.inner))

    def nulls(self) -> Mask:
        """The rows whose value is null, or has a null cell in it."""
        return np.zeros(self.count, bool)

    def blanks(self) -> Mask:
        """The rows that put no text of their own into the value: only nulls, or white space."""
        return np.zeros(self.count, bool)


class Fixed(Resolved):
    """A value written in the builder."""

    def __init__(self, count: int, value: Any) -> None:
        super().__init__(count)
        self.value = value

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        copies = repeat(self.value, len(at))
        return copies if type(self.value) in IMMUTABLE else map(copy.deepcopy, copies)

    def tokens(self, at: Rows) -> Iterable[Any]:
        return repeat(hashing.token(self.value), len(at))

    def identity(self, at: Rows) -> Any:
        return ["fixed", hashing.token(self.value)]

    def column(self, delivery: CallPlace) -> Column:
        return Column.of([self.value])

    def blanks(self) -> Mask:
        return np.ones(self.count, bool)


class Delivered(Resolved):
    """`~artifact_folder~` or `~id~`."""

    has_paths = True

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count)
        self.name = name

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        return repeat(delivery.operation if self.name == "id" else delivery.artifact_folder, len(at))

    def tokens(self, at: Rows) -> Iterable[Any]:
        return repeat(hashing.opaque_token(self.name), len(at))

    def identity(self, at: Rows) -> Any:
        return self.name

    def column(self, delivery: CallPlace) -> Column:
        return Column.of(list(self.values(FIRST, delivery)))


class Numbers(Resolved):
    """`self.index`."""

    def __init__(self, numbers: Rows) -> None:
        super().__init__(len(numbers))
        self.numbers = numbers

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        return self.tokens(at)

    def tokens(self, at: Rows) -> Iterable[Any]:
        return self.numbers[at].tolist()  # type: ignore[no-any-return]

    def identity(self, at: Rows) -> Any:
        return ["numbers", self.numbers[at].tobytes()]

    def column(self, delivery: CallPlace) -> Column:
        return Column(pa.chunked_array([pa.array(self.numbers)]))


class _Lookup(Resolved):
    def __init__(self, count: int, source: Source, names: Sequence[str], inner: Sequence[Resolved]) -> None:
        super().__init__(count, inner)
        self.source = source
        self.names = names

    @property
    def has_paths(self) -> bool:
        return not self.source.artifact_columns.isdisjoint(self.names)


class Cells(_Lookup):
    """One cell for each row. `rows` holds its position in the source, or -1."""

    def __init__(self, source: Source, name: str, rows: Rows, inner: Sequence[Resolved] = ()) -> None:
        super().__init__(len(rows), source, [name], inner)
        self.rows = rows
        self._cells = source.cells(name)
        self._ahead: tuple[int, list[Any]] = (0, [])

    def _artifact(self, place: int) -> Any:
        """Calls ask for their files one at a time, and reading one cell costs as much as reading hundreds."""
        start, held = self._ahead
        if not start <= place < start + len(held):
            count = min(2 * len(held) + 1, _READ_AHEAD) if place == start + len(held) else 1
            self._ahead = start, held = place, self._cells.values(self.rows[place : place + count])
        return held[place - start]

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        if len(at) == 1 and self.has_paths:
            return [(artifact := self._artifact(int(at[0]))) and delivery.locate(artifact)]
        values = chain.from_iterable(map(self._cells.values, self._cells.batches(self.rows[at])))
        return (value and delivery.locate(value) for value in values) if self.has_paths else values

    def tokens(self, at: Rows) -> Iterable[Any]:
        return chain.from_iterable(map(self._cells.tokens, self._cells.batches(self.rows[at])))

    def identity(self, at: Rows) -> Any:
        found = self.source.stored(self.names[0]).identity(self.rows[at])
        return found and ["cells", found]

    def column(self, delivery: CallPlace) -> Column:
        return self._cells.take(self.rows)

    def is_key_of(self, source: Source, name: str | None) -> bool:
        """Whether these are all the cells of that key column, in order and from the same files."""
        if name is None or name not in source.primary_key or not _MANY <= self.count == source.length:
            return False
        mine = None if self.names[0] in self.source.growing else self.identity(positions(self.count))
        return bool(mine == ["cells", source.stored(name).identity(positions(self.count))])

    def reads(self, at: int) -> Iterator[CellsRead]:
        yield from super().reads(at)
        if self.rows[at] >= 0:
            yield CellsRead(self.source, self.rows[at : at + 1], self.names, True)

    def reads_any(self, marked: Marked) -> Mask:
        mask, rows = super().reads_any(marked), marked(self.source, self.names)
        return mask if rows is None else mask | np.append(rows, False)[self.rows]

    def nulls(self) -> Mask:
        if self.names[0] in self.source.growing:
            return np.array([value is None for value in self._cells.values(self.rows)], bool)
        return np.append(_null_mask(self.source, self.names), False)[self.rows]

    def blanks(self) -> Mask:
        if self.names[0] in self.source.growing:
            return self._cells.take(self.rows).blanks()
        return ~np.append(_text_mask(self.source, self.names), False)[self.rows]


class Selection(_Lookup):
    """Any number of source rows for each row: a Series, or with `as_frame` a dataframe."""

    def __init__(
        self, source: Source, names: list[str], matches: Matches, as_frame: bool, inner: Sequence[Resolved]
    ) -> None:
        super().__init__(len(matches.starts), source, names, inner)
        self.matches = matches
        self.as_frame = as_frame
        self.failures: dict[str, dict[int, Failure]] = {}

    def values(self, at: Rows, delivery: CallPlace) -> Iterable[Any]:
        if self.as_frame or self.names[0] in self.source.growing or len(at) < _MANY:
            return (self.value_of(self.matches.rows(row), delivery) for row in at.tolist())
        return self._each_series(at, self.names[0], delivery)

    def _each_series(self, at: Rows, name: str, delivery: CallPlace) -> Iterator[Any]:
        """Slicing one Series costs a fraction of making one for each row."""
        matches = self.matches
        for first, last in spans(np.maximum(matches.stops[at] - matches.starts[at], 1), _SLICED, _SLICED):
            block = at[first:last]
            rows, counts = matches.all_rows(block)
            whole = self._direct(name, rows) if len(block) > 1 else None
            cells = None if whole is None else whole.array
            for start, stop in pairwise(offsets_of(counts).tolist()):
                if cells is None or start == stop:
                    yield self.series(name, rows[start:stop], delivery)
                else:
                    yield pd.Series(cells[start:stop], name=name, copy=False)  # no two rows share a cell

    def value_of(self, rows: Rows, delivery: CallPlace) -> Any:
        columns = {name: self.series(name, rows, delivery) for name in self.names}
        return series_frame(columns, len(rows)) if self.as_frame else columns[self.names[0]]

    def series(self, name: str, rows: Rows, delivery: CallPlace) -> Any:
        failures = self.failures.get(name)
        if len(rows) > _MANY and not failures and (direct := self._direct(name, rows)) is not None:
            return direct
        cells = self.source.cells(name).values(rows)
        if failures:
            located = (delivery.locate(cell) if type(cell) is Artifact else cell for cell in cells)
            cells = [failures.get(row, cell) for row, cell in zip(rows.tolist(), located, strict=True)]
        return argument_series(cells, delivery.locate, name)

    def _direct(self, name: str, rows: Rows) -> Any:
        """What `argument_series` would give, made by Arrow; None where that might differ."""
        if name in self.source.growing:
            return None
        cells = self.source.finished(name)
        if (blank := cells.sliced(0, 0)).encoding != "plain" or blank.array.type not in _DIRECT:
            return None
        array = cells.take(rows).array
        return None if array.null_count or not len(array) else array.to_pandas().rename(name).copy()

    def tokens(self, at: Rows) -> Iterable[Any]:
        matches, names = self.matches, self.names
        found: dict[tuple[int, int], Any] = {}
        state, done = hashlib.sha256(), (-1, -1)
        spans = zip(matches.starts[at].tolist(), matches.stops[at].tolist(), strict=True)
        for row, span in zip(at.tolist(), spans, strict=True):
            if matches.others or not matches.in_table_order:
                whole = hashlib.sha256(self.source.row_digests(self.names, matches.rows(row)).tobytes())
                yield hashing.rows_token(names, whole.digest(), self.as_frame)
                continue
            if span not in found:
                start, stop = span
                if start == done[0] and stop >= done[1]:  # a cumulation: hash only what it adds
                    start = done[1]
                else:
                    state = hashlib.sha256()
                rows = slice(start, stop) if matches.order is None else matches.order[start:stop]
                state.update(self.source.row_digests(self.names, rows).tobytes())
                found[span], done = hashing.rows_token(names, state.digest(), self.as_frame), span
            yield found[span]

    def identity(self, at: Rows) -> Any:
        matches = self.matches
        counts = np.maximum(matches.stops[at] - matches.starts[at], 0)
        if matches.others or (len(at) > 1 and counts.sum() > _MOST_IDENTIFIED):
            return None
        rows = matches.spanned(at)
        cells = [self.source.stored(name).identity(rows) for name in self.names]
        how = [list(self.names), self.as_frame, matches.in_table_order, counts.tobytes()]
        return ["selection", how, cells] if all(cells) else None

    def texts(self, at: Rows, delivery: CallPlace) -> Iterable[str]:
        first, locate = self.names[0], delivery.locate
        for rows in map(self.matches.rows, at.tolist()):
            cells = {name: self.source.cells(name).values(rows) for name in self.names}
            yield as_csv(cells, locate) if self.as_frame else as_lines(cells[first], locate)

    def column(self, delivery: CallPlace) -> Column:
        rows = np.full(self.count, -1, np.int64)
        for at in range(self.count):
            found = self.matches.rows(at)
            if (cells := len(found) * len(self.names)) == 1:
                rows[at] = found[0]
            else:
                message = f'one value is needed from table "{self.source.name}", but {cells} cells match'
                self.problems.setdefault(at, Failure(message))
        return self.source.cells(self.names[0]).take(rows)

    def reads(self, at: int) -> Iterator[CellsRead]:
        yield from super().reads(at)
        yield CellsRead(self.source, self.matches.rows(at), self.names, True)

    def reads_any(self, marked: Marked) -> Mask:
        mask, rows = super().reads_any(marked), marked(self.source, self.names)
        return mask if rows is None else mask | (self.matches.first_among(rows) >= 0)

    def nulls(self) -> Mask:
        names = [name for name in self.names if name not in self.source.growing]
        return self.matches.first_among(_null_mask(self.source, names)) >= 0

    def blanks(self) -> Mask:
        if not self.source.growing.keys().isdisjoint(self.names):
            return super().blanks()
        return self.matches.first_among(_text_mask(self.source, self.names)) < 0


def _text_mask(source: Source, names: Sequence[str]) -> Mask:
    masks = (~source.finished(name).blanks() for name in names)
    return source.kept(("has text", *names), lambda: any_of(source.length, masks))


def any_of(count: int, masks: Iterable[Mask]) -> Mask:
    return reduce(np.logical_or, masks, np.zeros(count, bool))


def _null_mask(source: Source, names: Sequence[str]) -> Mask:
    masks = (source.finished(name).nulls() for name in names)
    return source.kept(("nulls", *names), lambda: any_of(source.length, masks))
