"""Cells in JSON's own types, with no digit, byte or zone lost."""

import base64
import datetime as dt
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from tablevault.values.column import Frame, chunks, positions
from tablevault.values.plain import Artifact


@dataclass(frozen=True)
class Cells:
    """What goes into a data file."""

    blank: Frame
    """The columns, with no rows."""
    length: int
    frames: Iterable[Frame]
    """The rows, a batch at a time. They can be read once."""
    has_null: Callable[[str], bool]
    """Whether a column has a null in any batch."""

    @staticmethod
    def of(frame: Frame) -> "Cells":
        blank = Frame({name: column.sliced(0, 0) for name, column in frame.columns.items()}, 0)
        return Cells(blank, frame.length, [frame], lambda name: bool(frame.columns[name].array.null_count))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.blank.columns)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for frame in self.frames:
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
