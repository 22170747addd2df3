"""Find the Arrow type that gives a list of plain values back exactly, if there is one."""

import datetime as dt
from collections.abc import Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import pyarrow as pa

from tablevault.values.plain import zone_name
from tablevault.values.tagged import is_utf8

_MAX_NESTING = 6
_SIMPLE = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.large_string(),
    bytes: pa.large_binary(),
    dt.date: pa.date32(),
    dt.timedelta: pa.duration("us"),
}


def faithful_array(values: Sequence[Any]) -> pa.Array | None:
    """The values as an Arrow array, or None where Arrow would change one of them."""
    kind = _type_of(values, 0)
    if kind is None:
        return None
    try:
        array = pa.array(values, kind)
    except (OverflowError, UnicodeError, pa.ArrowInvalid):  # a huge number, or a lone surrogate
        return None
    if pa.types.is_duration(kind) and array.to_pylist() != list(values):  # it wraps silently
        return None
    return array


def _type_of(values: Sequence[Any], depth: int) -> pa.DataType | None:
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.null()
    if len(kinds) > 1 or depth > _MAX_NESTING:
        return None
    (kind,) = kinds
    if kind in _SIMPLE:
        return None if depth and kind is dt.timedelta else _SIMPLE[kind]
    present = [value for value in values if value is not None]
    if kind is list:
        item = _type_of(list(chain.from_iterable(present)), depth + 1)
        return None if item is None else pa.list_(item)
    if kind is dict:
        return _struct_type(present, depth)
    if kind is dt.datetime:
        return _timestamp_type(present)
    if kind is Decimal:
        return _decimal_type(present)
    if kind is dt.time and all(value.tzinfo is None for value in present):
        return pa.time64("us")
    return None


def _struct_type(dicts: list[dict[Any, Any]], depth: int) -> pa.DataType | None:
    shapes = {tuple(value) for value in dicts}
    keys = shapes.pop()
    if shapes or not keys or not all(type(key) is str and is_utf8(key) and "\0" not in key for key in keys):
        return None
    fields = [(key, _type_of([value[key] for value in dicts], depth + 1)) for key in keys]
    return None if any(kind is None for _, kind in fields) else pa.struct(fields)


def _timestamp_type(moments: list[dt.datetime]) -> pa.DataType | None:
    zones = {zone_name(moment) or moment.utcoffset() for moment in moments}
    zone = zones.pop()
    if zones:
        return None
    if zone is not None and not all(1 < moment.year < 9999 for moment in moments):
        return None  # the same instant in UTC may lie outside what Python can hold
    if not isinstance(zone, dt.timedelta):
        return pa.timestamp("us", zone)
    minutes, rest = divmod(abs(zone), dt.timedelta(minutes=1))
    if rest:
        return None
    sign = "-" if zone < dt.timedelta(0) else "+"
    return pa.timestamp("us", f"{sign}{minutes // 60:02}:{minutes % 60:02}" if minutes else "UTC")


def _decimal_type(numbers: list[Decimal]) -> pa.DataType | None:
    parts = [number.as_tuple() for number in numbers]
    exponents = {part.exponent for part in parts}
    exponent = exponents.pop()
    if exponents or not isinstance(exponent, int) or not -38 <= exponent <= 0:
        return None
    if any(len(part.digits) > 38 or (part.sign and not any(part.digits)) for part in parts):
        return None
    return pa.decimal128(38, -exponent)
