"""A table as references see it: columns loaded on demand, and the search for rows that conditions select."""

import copy
import datetime as dt
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import ROUND_CEILING, Decimal
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.errors import TableReferenceError, suggest
from tablevault.values import hashing
from tablevault.values.column import AnyColumn, Column, Rows, as_rows, chunks, offsets_of, positions
from tablevault.values.keys import FEW_KEYS, Groups, comparable, find_rows, in_type_of, key_at
from tablevault.values.lazy import pc
from tablevault.values.plain import Failure
from tablevault.values.records import Mutable, Record
from tablevault.values.text import shorten

T = TypeVar("T")
_Names = Sequence[str]
_Load = Callable[[str], AnyColumn]


_SEARCHES = 32
"""After this many searches by key, an index of all keys is quicker."""
_COMPARED = 262_144

_POSITIONS = Column.of([0])
"""Stands for the column of row positions, where a value must be put into its type."""
OWN_ROW = Column.of([])
"""Stands for an operand that is known to be the source's own key column, and so need not be read."""


class GrowingColumn(Mutable):
    """A column of the builder that is running, which may read its own earlier rows."""

    folder: str
    cells: list[Any] = []
    failed: dict[int, Failure] = {}

    def values(self, rows: Rows) -> list[Any]:
        return [copy.deepcopy(self.cells[row]) if row >= 0 else None for row in rows.tolist()]

    def tokens(self, rows: Rows) -> list[Any]:
        return [hashing.token(value) for value in self.values(rows)]

    def take(self, rows: Rows) -> Column:
        return Column.of(self.values(rows)).but(folder=self.folder)

    def batches(self, rows: Rows) -> Iterator[Rows]:
        return chunks(rows)


class Source:
    """One instance, or the instance being built."""

    def __init__(
        self, name: str, length: int, names: _Names, primary_key: _Names, load: _Load, artifacts: _Names = ()
    ) -> None:
        self.name = name
        self.length = length
        self.names = list(names)
        self.primary_key = list(primary_key)
        self.artifact_columns = set(artifacts)
        self.growing: dict[str, GrowingColumn] = {}
        self._load = load
        self._kept: dict[Any, Any] = {}
        self.searches = 0
        """How often a few rows were looked up by key."""

    def require(self, name: str) -> None:
        if name not in self.names:
            hint = suggest(name, self.names)
            raise TableReferenceError(f'table "{self.name}" has no column "{name}".{hint}')

    def stored(self, name: str) -> AnyColumn:
        """A finished column, whose cells are read only as they are asked for."""
        self.require(name)
        if name in self.growing:
            raise TableReferenceError(f'a builder cannot select rows by its own column "{name}"')
        return self.kept(("stored", name), lambda: self._load(name))

    def column(self, name: str) -> Column:
        """All of a column, which then stays in memory: in one piece, so that taking rows makes no copy."""
        if ("column", name) not in self._kept:
            whole = self.stored(name).whole()
            self._kept["column", name] = whole.but(array=pa.chunked_array([whole.flat]))
        return self._kept["column", name]  # type: ignore[no-any-return]

    def finished(self, name: str) -> AnyColumn:
        """As `stored`, or the column in memory if it is there already."""
        return self._kept[key] if (key := ("column", name)) in self._kept else self.stored(name)

    def cells(self, name: str) -> AnyColumn | GrowingColumn:
        return self.growing.get(name) or self.finished(name)

    @property
    def key_columns(self) -> list[AnyColumn]:
        return [self.finished(name) for name in self.primary_key]

    def key(self, row: int) -> Any:
        return key_at(self.key_columns, row)

    def failure_of_reader(self, name: str, row: int) -> Failure:
        """The failure of whatever reads this failed cell."""
        cell = f'"{name}" of "{self.name}", row {shorten(self.key(row))}'
        return self.cells(name).failed[row].passed_on(cell)

    def groups(self, names: _Names) -> Groups:
        return self.kept(("groups", *names), lambda: Groups([self.column(name) for name in names]))

    def is_unique(self, names: _Names) -> bool:
        """Whether equality on these columns can match at most one row."""
        if self.primary_key:
            return set(self.primary_key) <= set(names)

        def find_out() -> bool:
            has_null = np.any([self.column(name).nulls() for name in names], axis=0)
            return bool(np.bincount(self.groups(names).codes[~has_null]).max(initial=0) <= 1)

        return self.kept(("unique", *names), find_out)

    def row_digests(self, names: _Names, rows: Rows | slice) -> NDArray[np.uint8]:
        """The hash of each of `rows`, over the columns `names`."""
        if self.growing and not self.growing.keys().isdisjoint(names):
            return self._digests(names, np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)
        return self.kept(("digests", *names), lambda: self._digests(names, positions(self.length)))[rows]

    def _digests(self, names: _Names, rows: Rows) -> NDArray[np.uint8]:
        def tokens(name: str, chunk: Rows) -> Iterator[Any]:
            return chain.from_iterable(map((cells := self.cells(name)).tokens, cells.batches(chunk)))

        if not (len(rows) and names):
            return np.zeros((len(rows), hashing.KEY_BYTES), np.uint8)
        each_chunk = (zip(*(tokens(name, chunk) for name in names), strict=True) for chunk in chunks(rows))
        return np.concatenate([hashing.digest_each(each) for each in each_chunk])

    def kept(self, key: Any, make: Callable[[], T]) -> T:
        """Something derived from this source, made once."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]  # type: ignore[no-any-return]


class RowTest(Record, frozen=True):
    """One condition. Each operand has one cell for all rows, or one for each."""

    column: str | None
    equal: Column | None = None
    low: Column | None = None
    high: Column | None = None
    is_own_key: bool = False
    """`equal` is of the current row's key."""

    @property
    def varies(self) -> bool:
        return any(operand is not None and len(operand) > 1 for operand in (self.equal, self.low, self.high))

    def wanted(self, at: int) -> str:
        assert self.equal is not None
        return f"{self.column or 'index'} = {shorten(self.equal.value(at % len(self.equal)))}"


class _Interval(Record, frozen=True):
    """A range as bounds on each source row's rank. With no ranks, the rank is the position."""

    column: str | None
    ranks: Rows | None
    size: int
    low: Rows
    high: Rows


class Matches(Record, frozen=True):
    """For each row, the source rows `order[start:stop]` that also lie within `others`."""

    order: Rows | None
    starts: Rows
    stops: Rows
    in_table_order: bool = True
    others: Sequence[_Interval] = ()
    is_aligned: bool = False
    """Each row selects just the source row at its own position."""

    def rows(self, at: int) -> Rows:
        start, stop = self.starts[at], self.stops[at]
        rows = np.arange(start, stop, dtype=np.int64) if self.order is None else self.order[start:stop]
        for other in self.others:
            ranks = rows if other.ranks is None else other.ranks[rows]
            rows = rows[(ranks >= other.low[at]) & (ranks < other.high[at])]
        return rows if self.in_table_order else np.sort(rows)

    def spanned(self, at: Rows) -> Rows:
        """`order[start:stop]` for each of some rows, end to end."""
        counts = np.maximum(self.stops[at] - self.starts[at], 0)
        rows = np.repeat(self.starts[at] - offsets_of(counts)[:-1], counts) + positions(counts.sum())
        return rows if self.order is None else self.order[rows]

    def all_rows(self, at: Rows) -> tuple[Rows, Any]:
        """The `rows` of each of some rows, end to end, and how many each has."""
        if self.in_table_order and not self.others:
            return self.spanned(at), np.maximum(self.stops[at] - self.starts[at], 0)
        groups = list(map(self.rows, at.tolist()))
        return np.concatenate(groups), list(map(len, groups))

    def only(self) -> Rows:
        """Each row's one match, or -1."""
        if self.is_aligned:
            return self.starts
        found = self.stops > self.starts
        if self.order is None or not found.any():
            return np.where(found, self.starts, -1)
        return np.where(found, self.order[np.where(found, self.starts, 0)], -1)

    def first_among(self, marked: NDArray[np.bool_]) -> Rows:
        """For each row, a source row that it selects and that is marked, or -1."""
        if self.others or len(self.starts) == 1:
            hits = (rows[marked[rows]] for rows in map(self.rows, range(len(self.starts))))
            return np.array([hit[0] if len(hit) else -1 for hit in hits], np.int64)
        places = np.flatnonzero(marked if self.order is None else marked[self.order])
        nearest = np.append(places, len(marked))[np.searchsorted(places, self.starts)]
        return Matches(self.order, nearest, self.stops).only()


def match(source: Source, tests: Sequence[RowTest], count: int) -> Matches:
    """The rows of `source` that pass all `tests`, for each of `count` rows.

    The source is sorted once, by the equality columns and one range column. What each row selects is
    then one slice of that order, found by binary search.
    """
    equal = {test.column: test.equal for test in tests if test.column is not None and test.equal is not None}
    if len(tests) == len(equal) and (by_key := _match_by_key(source, equal, count)):
        return by_key
    if len(tests) == 1 and (by_position := _match_by_position(source, tests[0], count)):
        return by_position
    ranges = [test for test in tests if test.column is None or test.equal is None]
    ranges.sort(key=lambda test: (test.equal is None, not test.varies))  # search by the most selective
    intervals = [_interval(source, test, count) for test in ranges or [RowTest(None)]]
    main, others = intervals[0], intervals[1:]
    for other in [other for other in others if other.column == main.column]:
        main = main.but(low=np.maximum(main.low, other.low), high=np.minimum(main.high, other.high))
    others = [other for other in others if other.column != main.column]
    high = np.maximum(main.low, main.high)
    if not equal and main.column is None:
        return Matches(None, main.low, high, others=others)

    names = list(equal)
    group = source.groups(names).find(list(equal.values())) if equal else np.zeros(1, np.int64)
    for test in tests:
        if test.column is None or test.equal is None:
            continue
        if test.equal is not equal[test.column]:  # a column that is tested twice must equal both values
            again = source.groups(names).find(list({**equal, test.column: test.equal}.values()))
            group = np.where(group == again, group, -1)
        if test.column and test.column not in source.primary_key and not test.is_own_key:
            group = np.where(test.equal.nulls(), -1, group)  # null equals null only in a key
    order, sort_keys = source.kept(("order", main.column, *names), lambda: _sort(source, names, main))
    base = group * (main.size + 1)
    starts, stops = np.searchsorted(sort_keys, base + main.low), np.searchsorted(sort_keys, base + high)
    by_own_key = any(test.is_own_key for test in tests)
    if names and by_own_key and not source.primary_key and source.is_unique(names):
        stops = np.where(stops - starts > 1, starts, stops)  # one row is expected, and several have null
    return Matches(order, starts, stops, main.column is None, others)


def _match_by_position(source: Source, test: RowTest, count: int) -> Matches | None:
    """For rows that each ask for their own position, as in `[index]`. None for any other."""
    given = test.equal
    if test.column is not None or given is None or given.array.type != pa.int64() or given.array.null_count:
        return None
    rows = positions(count + 1)
    is_own = len(given) == count <= source.length and np.array_equal(given.flat.to_numpy(), rows[:-1])
    return Matches(None, rows[:-1], rows[1:], is_aligned=True) if is_own else None


def _match_by_key(source: Source, equal: dict[str, Column], count: int) -> Matches | None:
    """Lookups by the primary key that need no index of it. None for any other."""
    if not equal or set(equal) != set(source.primary_key):
        return None
    same = (each is OWN_ROW or _is_same(source.finished(name), each) for name, each in equal.items())
    if count == source.length and all(same):
        rows = positions(count + 1)  # the source's own keys in the source's order, as they often are
        return Matches(None, rows[:-1], rows[1:], is_aligned=True)
    source.searches += 1
    if count > FEW_KEYS or source.searches > _SEARCHES or any(len(each) != count for each in equal.values()):
        return None
    rows = find_rows(source.key_columns, [equal[name] for name in source.primary_key])
    return Matches(None, np.maximum(rows, 0), rows + 1)


def _is_same(cells: AnyColumn, given: Column) -> bool:
    spans = ((start, start + _COMPARED) for start in range(0, len(cells), _COMPARED))
    pairs = ((cells.sliced(*span), given.sliced(*span)) for span in spans)
    alike = (a.encoding == b.encoding and a.array.equals(b.array) for a, b in pairs)
    return len(given) == len(cells) and all(alike)


def _sort(source: Source, names: _Names, by: _Interval) -> tuple[Rows, Rows]:
    codes = source.groups(names).codes if names else np.zeros(source.length, np.int64)
    ranks = positions(source.length) if by.ranks is None else by.ranks
    rows = np.flatnonzero(ranks >= 0)
    sort_keys = codes[rows] * (by.size + 1) + ranks[rows]
    order = np.argsort(sort_keys, kind="stable")
    return rows[order], sort_keys[order]


def _interval(source: Source, test: RowTest, count: int) -> _Interval:
    if test.column is None:
        like, ranks, distinct, size = _POSITIONS, None, None, source.length
    else:
        name = test.column
        like, ranks, distinct = source.kept(("ranks", name), lambda: _rank(source, name))
        size = len(distinct)
    exact = test.equal is not None

    def place(bound: Column | None, default: int, step: int = 0) -> tuple[Any, Any]:
        if bound is None:
            return default, True
        cells = in_type_of(like, bound) if exact else _checked_bound(like, test.column, bound)
        known = cells.is_valid().to_numpy(zero_copy_only=False)
        given = cells.drop_null().to_numpy(zero_copy_only=False)
        places = np.zeros(len(cells), np.int64)
        places[known] = np.clip(given, -1, size) + step if distinct is None else distinct.searchsorted(given)
        return np.clip(places, 0, size), known

    low, low_known = place(test.equal if exact else test.low, 0)
    high, high_known = place(test.equal, size, 1) if exact else place(test.high, size)
    high = np.where(low_known & high_known, high, 0)
    return _Interval(test.column, ranks, size, np.broadcast_to(low, count), np.broadcast_to(high, count))


def _range_bound(like: Column, bound: Column) -> Column:
    """Bounds that are finer than the column's type, rounded up: both ends then select the same rows."""
    kind = like.array.type
    if kind == bound.array.type or (pa.types.is_integer(kind) and pa.types.is_integer(bound.array.type)):
        return bound

    def rounded(value: Any) -> Any:
        if pa.types.is_date(kind):
            moment = dt.datetime.fromisoformat(value) if isinstance(value, str) else value
            if isinstance(moment, dt.datetime):
                return moment.date() + dt.timedelta(days=moment.time() != dt.time())
        if pa.types.is_decimal(kind):
            return Decimal(str(value)).quantize(Decimal(1).scaleb(-kind.scale), ROUND_CEILING)
        if pa.types.is_integer(kind):
            return math.ceil(min(max(Decimal(value), Decimal(-(2**63))), Decimal(2**63 - 1)))
        return value

    values = bound.values()
    for row, value in enumerate(values):
        with suppress(ArithmeticError, TypeError, ValueError):
            values[row] = rounded(value)
    return Column.of(values)


def _checked_bound(like: Column, name: str | None, bound: Column) -> pa.Array:
    """Raises for a bound that cannot be compared, which would otherwise silently select no row."""
    cells = in_type_of(like, _range_bound(like, bound))
    if cells.null_count > bound.array.null_count and not pa.types.is_null(like.array.type):
        for value, cell in zip(bound.values(), cells.to_pylist(), strict=True):
            if cell is None and value is not None and value == value:
                raise TableReferenceError(f"the bound {shorten(value)} {_incomparable(name, like)}")
    return cells


def written_operand(
    place: str, source: Source, name: str | None, text: str, quoted: bool, is_bound: bool
) -> Column:
    """A value in the reference `place`. Raises if it cannot be compared with the column `name`."""
    like = _POSITIONS if name is None else source.stored(name).sliced(0, 0)
    given = Column.of([text])
    if like.encoding == "json":
        return given if quoted else Column.of([_number_or_text(text)])
    fitted = in_type_of(like, _range_bound(like, given) if is_bound else given)
    is_number = pa.types.is_integer(like.array.type) and not isinstance(_number_or_text(text), str)
    if fitted.null_count and not is_number and not pa.types.is_null(like.array.type):
        raise TableReferenceError(f"{place}: {text!r} {_incomparable(name, like)}")
    return given


def _number_or_text(text: str) -> Any:
    if not re.fullmatch(r"-?(0|[1-9]\d{0,99})(\.\d+)?([eE][-+]?\d+)?", text):
        return text
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _incomparable(name: str | None, like: Column) -> str:
    what = "a position" if name is None else f'column "{name}", which holds {like.type_name}'
    return f"cannot be compared with {what}"


def _rank(source: Source, name: str) -> tuple[Column, Rows, Any]:
    column = source.column(name)
    if column.encoding == "json" or pa.types.is_nested(column.array.type):
        values = column.values()
        if not all(value is None or type(value) in (int, float) for value in values):
            raise TableReferenceError(f'column "{name}" holds {column.type_name} values, which have no order')
        column = Column.of([None if value is None else float(value) for value in values])
    elif pa.types.is_integer(column.array.type) and column.array.type != pa.uint64():
        column = Column(column.array.cast(pa.int64()))  # a bound may lie outside a narrower type
    cells = comparable(column)
    distinct = pc.unique(cells.filter(pc.invert(cells.is_null(nan_is_null=True)))).sort()
    ranks = as_rows(pc.index_in(cells, value_set=distinct))
    return column, ranks, distinct.to_numpy(zero_copy_only=False)
