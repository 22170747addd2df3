"""Declared dtypes: their names, fitting values to them without changing their meaning, and categories."""

import datetime as dt
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from tablevault.errors import suggest
from tablevault.values import tagged
from tablevault.values.column import Column
from tablevault.values.hashing import is_list
from tablevault.values.plain import Artifact, UnstorableError
from tablevault.values.records import Record
from tablevault.values.tagged import is_utf8
from tablevault.values.text import shorten

_TEXT_NAMES = ("str", "string", "text", "utf8", "large_string", "string_view", "string[python]")
_ALIASES = {
    **dict.fromkeys(_TEXT_NAMES, pa.large_string()),
    **dict.fromkeys(("bytes", "binary", "large_binary", "binary_view"), pa.large_binary()),
    **dict.fromkeys(("bool", "boolean"), pa.bool_()),
    **dict.fromkeys(("int", "integer"), pa.int64()),
    **dict.fromkeys(("float", "double"), pa.float64()),
    **dict.fromkeys(("datetime", "timestamp", "datetime64"), pa.timestamp("us")),
    **dict.fromkeys(("timedelta", "duration", "timedelta64"), pa.duration("us")),
    "date": pa.date32(),
    "time": pa.time64("us"),
}
_ARTIFACT = ("artifact_string", "artifact")
_TRUTH = {"true": True, "false": False}
_LISTED = "category:"


class Dtype(Record, frozen=True):
    """A declared type. With no Arrow type, values are stored as they are."""

    name: str
    arrow: pa.DataType | None = None

    @property
    def is_artifact(self) -> bool:
        return self.name.lower() in _ARTIFACT

    def fit(self, value: Any) -> Any:
        """`value` in this type. Raises `UnstorableError` where that would change its meaning."""
        if self.arrow is None or value is None:
            return value
        if type(value) is float and value != value and not pa.types.is_floating(self.arrow):
            return None
        try:
            return _unchanged(value, convert(value, self.arrow), self.arrow)
        except (ValueError, TypeError, ArithmeticError):
            raise UnstorableError(f"{shorten(value)} does not fit the dtype {self.name}") from None

    def column(self, values: Sequence[Any]) -> Column:
        """A column of values that `fit` returned."""
        if self.is_artifact:
            return Column.of_artifacts(values)
        if self.name.lower() == "json":
            return Column.of_json(values)
        if self.arrow is None:
            column = Column.of(values)
            is_simple = column.encoding == "plain" and not pa.types.is_nested(column.array.type)
            is_category = is_simple and self.name.lower() == "category"
            return column.but(pandas="category") if is_category else column
        column = Column(pa.chunked_array([pa.array(values, self.arrow)]))
        keeps_name = re.fullmatch(r"string|boolean|U?Int\d+|Float(32|64)", self.name)
        return column.but(pandas=self.name) if keeps_name else column


def _unchanged(value: Any, fitted: Any, kind: pa.DataType) -> Any:
    """Arrow overflows floats and cuts times silently. Rounding a float is what a narrower type is for."""
    if pa.types.is_floating(kind):
        with np.errstate(over="ignore"):
            stored = float(kind.to_pandas_dtype()(fitted))
        if (type(value) is int and stored != value) or (math.isinf(stored) and not math.isinf(fitted)):
            raise ValueError
    elif pa.types.is_temporal(kind) and pa.scalar(fitted, kind).as_py() != fitted:
        raise ValueError
    return fitted


def parse_dtype(name: str) -> Dtype:
    """The dtype of a pandas or Arrow name. Raises `ValueError` for an unknown one."""
    if name.lower() in (*_ARTIFACT, "object", "json", "category"):
        return Dtype(name)
    try:
        return Dtype(name, _arrow_type(name.removesuffix("[pyarrow]").strip()))
    except (ValueError, KeyError, OSError):
        known = [*_ALIASES, *_ARTIFACT, "int64", "int32", "float64", "float32", "object", "json"]
        raise ValueError(f'"{name}" is not a dtype.{suggest(name, known)}') from None


def _arrow_type(name: str) -> pa.DataType:
    if name.lower() in _ALIASES:
        return _ALIASES[name.lower()]
    if found := re.fullmatch(r"(?:large_)?list[<\[](?:item: *)?(.+)[>\]]", name):
        return pa.list_(_arrow_type(found[1]))
    if found := re.fullmatch(r"(?:datetime64|timestamp)\[(s|ms|us|ns)(?:, *(?:tz=)?(.+))?\]", name):
        if found[2]:
            ZoneInfo(found[2])
        return pa.timestamp("ms" if found[1] == "s" else found[1], found[2])  # Parquet has no seconds
    if found := re.fullmatch(r"timedelta64\[(s|ms|us|ns)\]", name):
        return pa.duration(found[1])
    if found := re.fullmatch(r"decimal(?:128)?\((\d+), *(\d+)\)", name):
        return pa.decimal128(int(found[1]), int(found[2]))
    kind = pa.type_for_alias(name.lower())
    if pa.types.is_interval(kind) or pa.types.is_null(kind) or kind == pa.float16():
        raise ValueError
    return pa.date32() if pa.types.is_date64(kind) else pa.time64("us") if pa.types.is_time32(kind) else kind


def convert(value: Any, kind: pa.DataType) -> Any:
    """A non-null plain value as the Python value of an Arrow type.

    Text is parsed, and numbers change type where they stay equal. Anything else raises `ValueError`,
    `TypeError` or `ArithmeticError`.
    """
    if type(value) is Artifact:
        value = value.name
    if pa.types.is_large_string(kind) or pa.types.is_string(kind):
        if isinstance(value, list | dict | bytes | np.ndarray) or not is_utf8(text := str(value)):
            raise TypeError
        return text
    if pa.types.is_boolean(kind):
        value = _TRUTH.get(value.strip().lower()) if isinstance(value, str) else value
        if not isinstance(value, int | float) or value not in (0, 1):
            raise ValueError
        return bool(value)
    if is_list(kind):
        if not isinstance(value, list | np.ndarray):
            raise TypeError
        items = value if isinstance(value, list) else value.tolist()
        return [None if item is None else convert(item, kind.value_type) for item in items]
    if pa.types.is_integer(kind):
        number = Decimal(value) if isinstance(value, str) else value
        if number != number:
            return None
        if not -(2**64) < number < 2**64 or int(number) != number:
            raise ValueError
        value = int(number)
    elif pa.types.is_floating(kind):
        return float(value)
    elif pa.types.is_decimal(kind):
        value = Decimal(str(value))
    elif pa.types.is_temporal(kind):
        value = _convert_temporal(value, kind)
    elif type(value) is str and not pa.types.is_struct(kind) and not pa.types.is_null(kind):
        value = value.encode()
    pa.scalar(value, kind)  # refuses what is out of range
    return value


def _convert_temporal(value: Any, kind: pa.DataType) -> Any:
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        value = dt.time.fromisoformat(value) if isinstance(value, str) else value
        if not isinstance(value, dt.timedelta if pa.types.is_duration(kind) else dt.time):
            raise TypeError
        return value
    if isinstance(value, str):
        value = dt.datetime.fromisoformat(value)
    elif type(value) is dt.date:
        value = dt.datetime.combine(value, dt.time())
    if not isinstance(value, dt.datetime):
        raise TypeError
    if pa.types.is_date(kind):
        if value.time() != dt.time():
            raise ValueError
        return value.date()
    if kind.tz is None and value.tzinfo is not None:
        raise ValueError
    if kind.tz is not None and value.tzinfo is None:
        return value.replace(tzinfo=pa.scalar(0, kind).as_py().tzinfo)
    return value


def categories(hint: str) -> list[Any]:
    return tagged.decode(hint.removeprefix(_LISTED).encode())[0] if hint.startswith(_LISTED) else []


def without_categories(hint: str, is_gone: Callable[[Any], bool]) -> str:
    if not any(map(is_gone, categories(hint))):
        return hint
    listed, is_ordered = tagged.decode(hint.removeprefix(_LISTED).encode())
    return _LISTED + tagged.encode([[each for each in listed if not is_gone(each)], is_ordered]).decode()
