"""Cells in JSON's own types, with no digit, byte or zone lost."""

import base64
import datetime as dt
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import numpy as np

from tablevault.values.column import Frame, chunks, positions
from tablevault.values.plain import Artifact


def rows_of(frame: Frame) -> Iterator[tuple[Any, ...]]:
    for rows in chunks(positions(frame.length)):
        yield from zip(*(column.values(rows) for column in frame.columns.values()), strict=True)


def exact(value: Any) -> Any:
    """What JSON has stays as it is, and the rest becomes text."""
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple | np.ndarray):
        return [exact(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    if isinstance(value, dict):
        return {exact_text(key): exact(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dt.timedelta):
        seconds = Decimal(value // dt.timedelta(microseconds=1)).scaleb(-6).normalize()
        return f"{'-' if seconds < 0 else ''}PT{abs(seconds):f}S"
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    return value.name if type(value) is Artifact else str(value)


def exact_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    value = exact(value)
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)
