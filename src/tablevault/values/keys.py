"""Primary keys: check them, and find rows by them."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.values import tagged
from tablevault.values.column import AnyColumn, Column, Rows, as_rows, positions
from tablevault.values.dtypes import convert
from tablevault.values.lazy import pc
from tablevault.values.plain import UnstorableError, named
from tablevault.values.text import shorten

_FEW = 32
FEW_KEYS = 8
"""Up to this many keys are looked up one by one, without reading the whole key column."""


def comparable(column: Column) -> pa.Array:
    """The cells in a form that Arrow can hash, with equal values equal."""
    kind = column.array.type
    if pa.types.is_null(kind):
        return column.flat.cast(pa.large_string())
    if pa.types.is_nested(kind) or column.encoding == "json":
        return _as_json(column)
    return pc.add(column.flat.cast(pa.float64()), 0.0) if pa.types.is_floating(kind) else column.flat


def in_type_of(target: Column, given: Column) -> pa.Array:
    """`given` as it compares with `comparable(target)`. A value that the type cannot hold is null."""
    kind = target.array.type
    if target.encoding == "json" or pa.types.is_nested(kind):
        return _as_json(given)
    if kind == given.array.type and given.encoding != "json":
        return comparable(given)
    if pa.types.is_null(kind):
        return pa.nulls(len(given), pa.large_string())
    return comparable(Column(pa.chunked_array([pa.array([_or_null(v, kind) for v in given.values()], kind)])))


def _as_json(column: Column) -> pa.Array:
    """Among mixed values, 2.0 equals 2."""
    values = [int(v) if type(v) is float and v.is_integer() else v for v in column.values()]
    return Column.of_json(values).flat


def _or_null(value: Any, kind: pa.DataType) -> Any:
    try:
        return None if value is None else convert(value, kind)
    except (ValueError, TypeError, ArithmeticError):
        return None


class Groups:
    """The rows of a table, grouped by their values in some columns. Null is a value like any other."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._distinct: list[pa.Array] = []
        self._pairs: list[Rows] = []
        self._small: dict[int, dict[Any, int]] = {}
        self._probes = 0
        self.codes: Rows = positions(0)
        """Each row's group."""
        for number, column in enumerate(columns):
            encoded = comparable(column).dictionary_encode(null_encoding="encode")
            self._distinct.append(encoded.dictionary)
            codes = as_rows(encoded.indices)
            if number:
                paired = self._pair(self.codes, codes, number)
                self._pairs.append(np.unique(paired))
                codes = _find(self._pairs[-1], paired)
            self.codes = codes
        self.count = len(self._pairs[-1]) if self._pairs else len(self._distinct[0])

    def find(self, values: Sequence[Column]) -> Rows:
        """The group of each row of `values`, compared in the grouped columns' types; -1 if none."""
        found = positions(0)
        self._probes += 1
        for number, (column, given) in enumerate(zip(self._columns, values, strict=True)):
            codes = self._look_up(number, cells := in_type_of(column, given))
            if cells.null_count:  # neither a value that the type cannot hold, nor a failed cell, is null
                is_value = cells.is_null().to_numpy(zero_copy_only=False) & ~given.nulls()
                is_value[list(given.failed)] = True
                codes = np.where(is_value, -1, codes)
            found = _find(self._pairs[number - 1], self._pair(found, codes, number)) if number else codes
        return found

    def _pair(self, left: Rows, right: Rows, number: int) -> Rows:
        return np.where((left < 0) | (right < 0), -1, left * len(self._distinct[number]) + right)

    def _look_up(self, number: int, given: pa.Array) -> Rows:
        distinct = self._distinct[number]
        if len(given) > _FEW or self._probes <= _FEW:
            return as_rows(pc.index_in(given, value_set=distinct))
        if number not in self._small:  # asked row by row: Arrow would rebuild its hash table each time
            self._small[number] = {value: code for code, value in enumerate(distinct.to_pylist())}
        return np.array([self._small[number].get(value, -1) for value in given.to_pylist()], np.int64)


def _find(ordered: Rows, wanted: Rows) -> Rows:
    if not len(ordered):
        return np.full(len(wanted), -1, np.int64)
    places = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    return np.where(ordered[places] == wanted, places, -1)


def find_rows(key: Sequence[AnyColumn], wanted: Sequence[Column]) -> Rows:
    """The position of each wanted key among the unique keys `key`, or -1. Null matches null."""
    count = len(wanted[0])
    if count <= FEW_KEYS < len(key[0]) and (found := _find_by_hints(key, wanted)) is not None:
        return found
    whole = [column.whole() for column in key]
    if 16 * count > len(whole[0]):
        return _find_all(whole, wanted)
    # One scan costs far less than a hash table of every key.
    among = np.ones(len(whole[0]), bool)
    for column, given in zip(whole, wanted, strict=True):
        is_wanted = pc.is_in(comparable(column), value_set=in_type_of(column, given))
        among &= is_wanted.to_numpy(zero_copy_only=False)
    return _find_among(whole, wanted, np.flatnonzero(among))


def _find_by_hints(key: Sequence[AnyColumn], wanted: Sequence[Column]) -> Rows | None:
    """None unless all are found. A hint may be wrong, so it never shows that a key is absent."""
    likely = [positions(0)]
    for at in range(len(wanted[0])):
        value = wanted[0].sliced(at, at + 1)
        if (rows := key[0].likely_rows(value)) is None:
            return None
        cells = key[0].take(rows)
        is_equal = pc.equal(comparable(cells), in_type_of(cells, value)[0]).fill_null(False)
        likely.append(rows[is_equal.to_numpy(zero_copy_only=False)])
    found = _find_among(key, wanted, np.unique(np.concatenate(likely)))
    return found if (found >= 0).all() else None


def _find_among(key: Sequence[AnyColumn], wanted: Sequence[Column], rows: Rows) -> Rows:
    return np.append(rows, -1)[_find_all([column.take(rows) for column in key], wanted)]


def _find_all(key: Sequence[Column], wanted: Sequence[Column]) -> Rows:
    groups = Groups(key)
    row_of = np.full(groups.count + 1, -1, np.int64)
    row_of[groups.codes] = positions(len(groups.codes))
    return row_of[groups.find(wanted)]


def key_at(key: Sequence[AnyColumn], row: int) -> Any:
    """A row's key as users write it: one value, a tuple, or the position if there is no key."""
    parts = [named(column.value(row)) for column in key]
    return row if not parts else parts[0] if len(parts) == 1 else tuple(parts)


def key_text(key: Any) -> str:
    """A key as tagged JSON, the form in which records name a row."""
    return tagged.encode(key).decode()


def check_key(
    names: Sequence[str], key: Sequence[Column], ignored: Rows | None = None, *, nullable: Container[str] = ()
) -> None:
    """Raise `UnstorableError` unless every row but the `ignored` has a key of its own.

    Only the `nullable` columns may hold null, as a query's key does for a group or an unmatched row.
    """
    numbers: Rows | range = range(len(key[0]) if key else 0)
    if key and ignored is not None and len(ignored):
        numbers = kept = np.delete(np.arange(len(numbers)), ignored)
        key = [column.take(kept) for column in key]
    for name, column in zip(names, key, strict=True):
        blank = column.array.is_null(nan_is_null=True)
        if name in nullable:
            blank = pc.and_(blank, column.array.is_valid())  # NaN does not equal itself
        if pc.any(blank).as_py():
            row, what = numbers[pc.index(blank, True).as_py()], "NaN" if name in nullable else "null"
            problem = f'the primary key column "{name}" is {what} in row {row}'
            raise UnstorableError(f"{problem}; every row needs a key")
    cells = comparable(key[0]) if len(key) == 1 and not key[0].array.null_count else pa.array([])
    if pa.types.is_integer(cells.type):
        cells = pa.array(np.sort(cells.to_numpy()))
    if len(cells) > 1 and pc.all(pc.less(cells[:-1], cells[1:])).as_py():
        return  # keys in order need no hash table
    if key and (groups := Groups(key)).count < len(groups.codes):
        repeated = np.flatnonzero(np.bincount(groups.codes)[groups.codes] > 1)
        first, second = np.flatnonzero(groups.codes == groups.codes[repeated[0]])[:2]
        shown, rows = shorten(key_at(key, int(first))), f"rows {numbers[first]} and {numbers[second]}"
        rule = f"the key ({', '.join(names)}) must be unique"
        raise UnstorableError(f"duplicate primary key {shown} in {rows}; {rule}")
