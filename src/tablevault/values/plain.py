"""What a cell can hold (a plain value, an artifact or a failure), and how other values become plain."""

import dataclasses
import datetime as dt
import enum
import os
from collections.abc import Mapping
from decimal import Decimal
from enum import StrEnum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from tablevault.values.file_names import path_of

MAX_DEPTH = 100
ATOMS = frozenset({type(None), bool, int, float, str, bytes})
IMMUTABLE = ATOMS | {dt.date, dt.datetime, dt.time, dt.timedelta, Decimal, UUID}


class FailureKind(StrEnum):
    """The values are stored, so they never change."""

    ERROR = "error"
    """Its own call or lookup failed."""
    NOT_MADE = "not made"
    """No call was made for it: the run was a plan or a preview, or was stopped."""
    INHERITED = "inherited"
    """It reads a failed cell."""
    WAITING = "waiting"
    """It reads a cell that is not made yet."""


@dataclasses.dataclass(frozen=True)
class Failure:
    """A built-in function may put one in its result, for a cell that it could not make."""

    cause: str
    kind: FailureKind = FailureKind.ERROR

    def __str__(self) -> str:
        return self.cause

    @property
    def is_inherited(self) -> bool:
        """The fault lies in another cell."""
        return self.kind in (FailureKind.INHERITED, FailureKind.WAITING)

    @property
    def is_pending(self) -> bool:
        """Nothing went wrong: making the missing calls would give it a value."""
        return self.kind in (FailureKind.NOT_MADE, FailureKind.WAITING)

    def passed_on(self, cell: str) -> "Failure":
        """The failure of whatever reads this one. `cell` says where this one is."""
        kind = FailureKind.WAITING if self.is_pending else FailureKind.INHERITED
        return Failure(f"it reads the failed cell {cell}: {self.cause}", kind)


NOT_MADE = Failure("not made yet", FailureKind.NOT_MADE)


class UnstorableError(ValueError):
    """A value has no stored form, or does not fit a declared dtype."""


@dataclasses.dataclass(frozen=True, slots=True)
class Artifact:
    """A file that a cell points to. Its name and content identify it; where it lies does not."""

    name: str
    checksum: str
    folder: str = dataclasses.field(default="", compare=False, repr=False)

    @property
    def path(self) -> str:
        return path_of(self.folder, self.name)


def named(value: Any) -> Any:
    """An artifact's name, and any other value as it is."""
    return value.name if type(value) is Artifact else value


def plain(value: Any, depth: int = 0) -> Any:
    """`value` as it will come back from the vault. Raises `UnstorableError` if it cannot."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if depth > MAX_DEPTH:
        raise UnstorableError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {_plain_key(key): plain(item, depth + 1) for key, item in value.items()}
    if kind.__module__.startswith("pandas") and kind.__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, dt.datetime):
        return _plain_datetime(value)
    if isinstance(value, dt.time) and value.tzinfo and value.utcoffset() is None:
        raise UnstorableError("a time in a named zone has no offset without its date; use a datetime")
    if kind in IMMUTABLE or kind is Artifact:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _plain_numpy(value, depth)
    return plain(_simpler(value), depth + 1)


def _plain_key(key: Any) -> Any:
    if type(result := plain(key)) not in IMMUTABLE:
        raise UnstorableError(f"a dict key of type {type(key).__name__} cannot be stored")
    return result


def _plain_datetime(value: Any) -> Any:
    if getattr(value, "nanosecond", 0):  # only a pandas Timestamp can hold it
        return value
    moment: dt.datetime = value.to_pydatetime() if hasattr(value, "to_pydatetime") else value
    if (offset := moment.utcoffset()) is None:
        return dt.datetime.combine(moment.date(), moment.time())
    name = zone_name(moment)
    zone = ZoneInfo(name) if name else dt.timezone(offset)
    return moment if moment.tzinfo is zone else moment.astimezone(zone)


def zone_name(value: dt.datetime) -> str | None:
    """The IANA name of a datetime's zone. UTC and fixed offsets have none."""
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    return None if name == "UTC" else name


def _plain_numpy(value: Any, depth: int) -> Any:
    if value.ndim and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
        if isinstance(value, np.ma.MaskedArray):
            return value.tolist()
        return np.asarray(value, dtype=value.dtype.newbyteorder("="))
    if value.dtype.kind in "mM":
        import pandas as pd

        if value.ndim:
            return plain(list(value), depth + 1)
        if value.dtype.kind == "M" and np.datetime_data(value.dtype)[0] == "D":
            return value.item()
        return plain(pd.Timestamp(value[()]) if value.dtype.kind == "M" else pd.Timedelta(value[()]))
    return plain(value.tolist(), depth + 1)


def _simpler(value: Any) -> Any:
    if isinstance(value, Failure):
        raise UnstorableError(value.cause)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, type) and callable(getattr(value, "model_dump", None)):
        return value.model_dump()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dt.timedelta):
        if getattr(value, "nanoseconds", 0):
            raise UnstorableError("a duration can be stored to the microsecond; round it")
        return dt.timedelta(value.days, value.seconds, value.microseconds)
    for number in (int, float):
        if isinstance(value, number):
            return number(value)
    kind = type(value)
    if kind.__module__.startswith("pandas") and kind.__name__ == "Series":
        labelled = len(value) and value.index.is_unique and all(type(key) is str for key in value.index)
        return value.to_dict() if labelled else value.tolist()
    raise UnstorableError(
        f"a value of type {kind.__name__} cannot be stored; use None, bool, numbers, text, bytes, dates, "
        "lists, dicts, NumPy arrays, dataclasses or Pydantic models, or write a file as an artifact"
    )
