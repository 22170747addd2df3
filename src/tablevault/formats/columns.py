"""Columns of Python values, typed by Arrow where it holds them exactly."""

import datetime
from typing import Any, TypeAlias

import pyarrow as pa

Column: TypeAlias = "pa.Array | pa.ChunkedArray | list[Any]"

LARGEST_EXACT_INTEGER = 2**53  # in a float

_ARROW_TYPES = {
    frozenset[type](): pa.string(),
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({datetime.date}): pa.date32(),
    frozenset({datetime.datetime}): pa.timestamp("us"),
    frozenset({datetime.time}): pa.time64("us"),
    frozenset({datetime.timedelta}): pa.duration("us"),
}


def to_column(cells: list[Any]) -> Column:
    """An Arrow array, or the list itself if it is mixed, nested, or holds what Arrow would refuse."""
    arrow_type = _ARROW_TYPES.get(frozenset(map(type, cells)) - {type(None)})
    if arrow_type is None:
        return cells
    try:
        return pa.array(cells, arrow_type)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        # An integer past 64 bits, or past 2^53 among floats; a lone surrogate.
        return cells
