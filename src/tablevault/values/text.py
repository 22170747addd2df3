"""Write values as text, the way that they appear inside a prompt."""

import csv
import datetime as dt
import io
import json
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from tablevault.values.plain import Artifact, named

Locate = Callable[[Artifact], str]


def as_text(value: Any, locate: Locate = lambda artifact: artifact.name) -> str:
    """One value, plainly: null is nothing, and a list or dict is JSON."""
    if type(value) is str:
        return value
    if value is None:
        return ""
    if type(value) is Artifact:
        return locate(value)
    if isinstance(value, list | dict | np.ndarray):
        return json.dumps(as_json(value), ensure_ascii=False)
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if type(value) is int:
        return str(Decimal(value))  # str() refuses more than 4,300 digits
    return value.isoformat() if isinstance(value, dt.date | dt.time) else str(value)


def as_lines(values: Sequence[Any], locate: Locate) -> str:
    return "\n".join([as_text(value, locate) for value in values])


def as_csv(columns: Mapping[str, Sequence[Any]], locate: Locate) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([as_text(cell, locate) for cell in row] for row in zip(*columns.values(), strict=True))
    return out.getvalue().removesuffix("\n")


def as_json(value: Any) -> Any:
    """A plain value in JSON's own types, for people to read. Unlike tagged JSON, it is one-way."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {as_text(key): as_json(item) for key, item in value.items()}
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, bool | int | float | str) else as_text(value)


def printable(text: str) -> str:
    """Text that can be encoded: each lone surrogate becomes its escape."""
    return text.encode("utf-8", "backslashreplace").decode()


def shorten(value: Any, width: int = 80) -> str:
    """A value as it is quoted in a message."""
    text = as_text(value) if type(value) is int else repr(named(value))
    return text if len(text) <= width else f"{text[: width - 3]}..."


def money(cost: float) -> str:
    """USD, with enough digits to show what a few calls cost."""
    return f"${cost:,.2f}" if cost >= 1 or not cost else f"${cost:.4f}" if cost >= 0.001 else f"${cost:.6f}"
