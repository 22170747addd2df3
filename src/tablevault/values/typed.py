"""The Arrow type in which SQL, Arrow readers and Parquet exports see a column that is stored as JSON.

Such a column has no type that gives its values back exactly, but it often has one that keeps their
meaning: records with optional keys are records, and 9 beside 10.5 is a float. Only the places where
types truly mix stay tagged JSON.
"""

import datetime as dt
from collections import defaultdict
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from tablevault.values import tagged
from tablevault.values.column import AnyColumn, Column, positions

_TEXT = pa.large_string()
_MOST_FIELDS = 256
"""Dicts with more keys between them are maps, such as counts of words, and stay JSON."""
_MOST_DEPTH = 16
_DIGITS = 38
_TYPES: dict[Any, pa.DataType] = {
    **dict.fromkeys((str, UUID), _TEXT),
    bool: pa.bool_(),
    bytes: pa.large_binary(),
    dt.date: pa.date32(),
    dt.time: pa.time64("us"),
    dt.timedelta: pa.duration("us"),
    dt.datetime: pa.timestamp("us"),
    (dt.datetime, "zoned"): pa.timestamp("us", "UTC"),
}


class _Place:
    """What all of a column's values have in one place: at the top, in a field, or among a list's items."""

    def __init__(self) -> None:
        self.kinds: set[Any] = set()
        self.inner: dict[Any, _Place] = defaultdict(_Place)
        """The fields of records, or under None the items of lists."""
        self.largest: int | Decimal = 0
        self.scale = 0
        self.is_mixed = False

    def add(self, values: list[Any], depth: int = 0) -> None:
        if self.is_mixed:
            return
        values = [each.tolist() if type(each) is np.ndarray else each for each in values if each is not None]
        self.kinds |= {(type(each), "zoned") if getattr(each, "tzinfo", 0) else type(each) for each in values}
        inner: dict[Any, list[Any]] = defaultdict(list)
        if self.kinds == {list}:
            inner[None] = list(chain.from_iterable(values))
        elif self.kinds == {dict}:
            for key, item in chain.from_iterable(map(dict.items, values)):
                inner[key].append(item)
            keys = {*self.inner, *inner}
            self.is_mixed = len(keys) > _MOST_FIELDS or not _are_field_names(keys)
        elif self.kinds <= {int, float, Decimal}:
            exact = [Decimal(each) for each in values if type(each) is not float]
            finite = [each for each in exact if each.is_finite()]
            self.largest = max([self.largest, *map(Decimal.copy_abs, finite)])
            self.scale = max([self.scale, *(-int(each.as_tuple().exponent) for each in finite)])
            self.is_mixed = len(finite) < len(exact) or self._number_type() is None
        else:
            is_storable = self.kinds != {str} or all(map(tagged.is_utf8, values))
            self.is_mixed = len(self.kinds) > 1 or not self.kinds <= _TYPES.keys() or not is_storable
        self.is_mixed |= depth > _MOST_DEPTH
        if not self.is_mixed:
            for key, items in inner.items():
                self.inner[key].add(items, depth + 1)

    def _number_type(self) -> pa.DataType | None:
        """None if no type holds every number exactly."""
        if float in self.kinds:
            return pa.float64() if Decimal not in self.kinds and self.largest <= 2**53 else None
        if Decimal not in self.kinds and self.largest < 2**63:
            return pa.int64()
        fits = self.scale <= _DIGITS and self.largest < 10 ** (_DIGITS - self.scale)
        return pa.decimal128(_DIGITS, self.scale) if fits else None

    @property
    def is_json(self) -> bool:
        """Parquet has no record without fields."""
        return self.is_mixed or (self.kinds == {dict} and not self.inner)

    def arrow_type(self, json_type: pa.DataType) -> pa.DataType:
        if self.is_json:
            return json_type
        if not self.kinds:
            return pa.null()
        inner = {key: each.arrow_type(json_type) for key, each in self.inner.items()}
        if inner:
            return pa.list_(inner[None]) if list in self.kinds else pa.struct(inner)
        return _TYPES.get(next(iter(self.kinds))) or self._number_type()

    def fitted(self, value: Any) -> Any:
        """A value as Arrow takes it for this place."""
        if value is not None and self.is_json:
            return tagged.encode(value)
        value = value.tolist() if type(value) is np.ndarray else value
        if type(value) is list:
            return list(map(self.inner[None].fitted, value))
        if type(value) is dict:
            return {key: self.inner[key].fitted(item) for key, item in value.items()}
        return str(value) if type(value) is UUID else value


_SURVEYED: WeakKeyDictionary[AnyColumn, _Place] = WeakKeyDictionary()


def _are_field_names(keys: set[Any]) -> bool:
    """Whether SQL, which ignores case, can tell each of these keys from the others."""
    names = {key.lower() for key in keys if type(key) is str and tagged.is_utf8(key) and "\0" not in key}
    return len(names - {""}) == len(keys)


def _surveyed(column: AnyColumn) -> _Place:
    if column not in _SURVEYED:
        top = _Place()
        for rows in column.batches(positions(len(column))):
            if not top.is_mixed:
                top.add(column.values(rows))
        _SURVEYED[column] = top
    return _SURVEYED[column]


def is_mixed(column: AnyColumn) -> bool:
    """Whether each cell of a JSON column stays one JSON text."""
    return _surveyed(column).is_json


def typed(cells: Column, column: AnyColumn, json_type: pa.DataType = _TEXT) -> pa.ChunkedArray:
    """Some cells of a JSON `column`, in the type of all its cells, which the first call reads through."""
    top = _surveyed(column)
    if top.is_json:
        return cells.array.cast(json_type)
    kind = top.arrow_type(_TEXT)
    batches = (map(top.fitted, cells.values(rows)) for rows in cells.batches(positions(len(cells))))
    array = pa.chunked_array([pa.array(list(batch), kind) for batch in batches], kind)
    return array.cast(top.arrow_type(json_type))
