"""Convert between frames and the tables of pandas, Arrow and Polars.

A column that is stored as JSON has no Arrow type that gives its values back exactly, but often one that keeps
their meaning: records with optional keys are records, and 9 beside 10.5 is a float. SQL, Arrow readers and
Parquet exports see that type. Only the places where types truly mix stay tagged JSON.
"""

import datetime as dt
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.values import tagged
from tablevault.values.column import SIMPLE_TYPES, AnyColumn, Column, Frame, positions
from tablevault.values.hashing import is_list
from tablevault.values.plain import Artifact, Failure, UnstorableError, plain
from tablevault.values.slices import Unread
from tablevault.values.tagged import is_utf8

SLICE_BYTES = 8 << 20
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas, Arrow or Polars table."""
    is_polars = type(value).__name__ == "DataFrame" and type(value).__module__.startswith("polars")
    return is_polars or isinstance(value, pd.DataFrame | pa.Table | pa.RecordBatch)


def table_columns(table: Any) -> list[tuple[Any, Any]]:
    """The name and cells of each column of a table. A pandas index with names counts as columns."""
    if isinstance(table, pd.DataFrame):
        named = [name for name in table.index.names if name is not None and name not in table.columns]
        return [*((name, table.index.get_level_values(name).to_series()) for name in named), *table.items()]
    table = table if isinstance(table, pa.Table | pa.RecordBatch) else table.to_arrow()
    return list(zip(table.schema.names, table.columns, strict=True))


def check_column_names(names: Sequence[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not name or not is_utf8(name) or "\0" in name:
            raise UnstorableError(f"column names must be non-empty text, but one is {name!r}; rename it")
    for name, count in Counter(names).items():
        if count > 1:
            raise UnstorableError(f'the column name "{name}" is used {count} times; rename or drop one')


def to_frame(table: Any) -> Frame:
    """A table as a frame. Raises `UnstorableError`, naming the column and row."""
    pairs = table_columns(table)
    check_column_names([name for name, _ in pairs])
    columns = {str(name): to_column(cells) for name, cells in pairs}
    for name, column in columns.items():
        for row, why in column.failed.items():
            raise UnstorableError(f'column "{name}", row {row}: {why}')
    return Frame(columns, len(table))


def to_column(cells: Any) -> Column:
    """A Series, an Arrow array or a sequence as a column. Cells that cannot be stored are failed."""
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return _from_arrow(cells)
    if isinstance(cells, np.ndarray) and cells.ndim == 1:
        cells = pd.Series(cells)
    if not isinstance(cells, pd.Series):
        return _from_objects(cells)
    dtype = cells.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        column = to_column(cells.astype(object))
        with suppress(UnstorableError):  # then the cells say why
            hint = tagged.encode([dtype.categories.tolist(), bool(dtype.ordered)]).decode()
            return column.but(pandas=f"category:{hint}")
        return column
    # Arrow would turn periods into numbers, and intervals into dicts.
    if dtype != np.dtype(object) and not isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
        with suppress(pa.ArrowException, UnicodeError, TypeError):
            column = _from_arrow(pa.array(cells))
            named = isinstance(cells.array, _MASKED) or str(dtype) == "string"
            return column.but(pandas=str(dtype)) if named else column
    return _from_objects(cells.astype(object).where(cells.notna(), None).tolist())


def in_slices(cells: pd.Series) -> Unread | None:
    """A long column of numpy arrays, to be converted a slice at a time. None for any other."""
    if cells.dtype != object:
        return None
    first = next((each for each in cells.array[:1000] if type(each) is np.ndarray), None)
    if first is None or len(cells) <= (step := max(1, SLICE_BYTES // max(first.nbytes, 8))):
        return None
    starts = range(0, len(cells), step)
    return Unread(len(cells), lambda: (to_column(cells.iloc[at : at + step]) for at in starts))


def _from_objects(cells: Sequence[Any]) -> Column:
    if set(map(type, cells)) <= {str, int, float, bool, type(None)}:
        return Column.of(cells)
    values, failed = [], {}
    for row, cell in enumerate(cells):
        try:
            values.append(plain(cell))
        except UnstorableError as error:
            values.append(None)
            failed[row] = cell if isinstance(cell, Failure) else Failure(str(error))
    return Column.of(values).but(failed=failed)


def _from_arrow(cells: Any) -> Column:
    array = cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
    kind = array.type
    if pa.types.is_fixed_size_list(kind) and kind.list_size:
        numeric = pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)
        if numeric and not any(chunk.flatten().null_count for chunk in array.chunks):
            return Column(array, "vector")
    if (stored := _stored_type(kind)) is not None:
        with suppress(pa.ArrowNotImplementedError):
            return Column(array if stored == kind else array.cast(stored))
    return _from_objects(array.to_pylist())


def _stored_type(kind: pa.DataType) -> pa.DataType | None:
    """The type that Parquet gives back unchanged for the same values, if there is one."""
    if isinstance(kind, pa.BaseExtensionType):
        return None
    if pa.types.is_dictionary(kind):
        return _stored_type(kind.value_type)
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        return pa.large_string()
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or type(kind) is pa.FixedSizeBinaryType:
        return pa.large_binary()
    if is_list(kind):
        item = _stored_type(kind.value_type)
        return None if item is None else pa.list_(item)
    if pa.types.is_struct(kind):
        fields = [(field.name, _stored_type(field.type)) for field in kind]
        return pa.struct(fields) if fields and all(item is not None for _, item in fields) else None
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return pa.timestamp("ms", kind.tz)
    if pa.types.is_time32(kind) or pa.types.is_date64(kind):
        return pa.date32() if pa.types.is_date64(kind) else pa.time64("us")
    simple = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or pa.types.is_null(kind)
    return kind if simple and not pa.types.is_interval(kind) else None


def to_series(column: Column) -> pd.Series:
    """A column for a reader: exact values in pandas' usual dtypes, and artifacts as paths."""
    array, kind = column.array, column.array.type
    if column.pandas.startswith("category"):
        hint = column.pandas.partition(":")[2]
        dtype = pd.CategoricalDtype(*tagged.decode(hint.encode())) if hint else "category"
        return to_series(column.but(pandas="")).astype(dtype)
    if column.encoding == "artifact":
        return _paths(column).to_pandas()
    if column.encoding != "plain" or pa.types.is_nested(kind):
        return _objects(column.values())
    if column.pandas:
        return array.to_pandas(types_mapper={kind: pd.api.types.pandas_dtype(column.pandas)}.get)
    if array.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        name = "boolean" if pa.types.is_boolean(kind) else str(kind).replace("u", "U").replace("int", "Int")
        return array.to_pandas(types_mapper={kind: pd.api.types.pandas_dtype(name)}.get)
    series = array.to_pandas()
    if array.null_count and pa.types.is_floating(kind) and series.isna().sum() > array.null_count:
        return _objects(column.values())  # both NaN and null, which a float column cannot tell apart
    return series if series.dtype.kind not in "biufmM" else series.copy()  # Arrow's memory is read-only


def to_pandas(frame: Frame) -> pd.DataFrame:
    columns = {name: to_series(column) for name, column in frame.columns.items()}
    return series_frame(columns, frame.length)


def to_arrow(frame: Frame, whole: Mapping[str, AnyColumn]) -> pa.Table:
    """Some rows of the columns `whole`, for a reader: artifacts as paths, and JSON columns typed."""
    fields, arrays = [], []
    for name, column in frame.columns.items():
        array, encoding = _paths(column) if column.encoding == "artifact" else column.array, column.encoding
        if encoding == "json":
            array = typed(column, whole[name])
            encoding = "json" if is_mixed(whole[name]) else "plain"
        narrow = {pa.large_string(): pa.string(), pa.large_binary(): pa.binary()}.get(array.type)
        if narrow is not None and array.get_total_buffer_size() < 2**31:
            array = array.cast(narrow)
        fields.append(pa.field(name, array.type, metadata={"tablevault.encoding": encoding}))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def _paths(column: Column) -> pa.ChunkedArray:
    paths = [artifact and artifact.path for artifact in column.values()]
    return pa.chunked_array([pa.array(paths, pa.large_string())])


def _objects(values: Sequence[Any]) -> pd.Series:
    return pd.Series(np.fromiter(values, object, len(values)), dtype=object, copy=False)


def argument_series(values: list[Any], locate: Callable[[Artifact], str], name: str) -> pd.Series:
    """Cells as a function receives them: None for null, and positions that count from zero.

    The dtype follows from these values alone. If it followed the column's other rows, equal call
    keys could stand for different arguments.
    """
    kinds = set(map(type, values))
    if Artifact in kinds:
        values = [value and locate(value) for value in values]
    if len(kinds) == 1 and kinds <= {bool, int, float, str, Artifact, dt.datetime, dt.timedelta}:
        with suppress(UnicodeError, OverflowError):
            return pd.Series(values, name=name)
    return _objects(values).rename(name)


def series_frame(columns: Mapping[str, pd.Series], length: int) -> pd.DataFrame:
    return pd.DataFrame(columns, index=pd.RangeIndex(length), copy=False)


_TEXT = pa.large_string()
_MOST_FIELDS = 256
"""Dicts with more keys between them are maps, such as counts of words, and stay JSON."""
_MOST_DEPTH = 16
_DIGITS = 38
_TYPES: dict[Any, pa.DataType] = {**SIMPLE_TYPES, UUID: _TEXT, dt.time: pa.time64("us")}
_TYPES |= {dt.timedelta: pa.duration("us"), dt.datetime: pa.timestamp("us")}
_TYPES[dt.datetime, "zoned"] = pa.timestamp("us", "UTC")


class _Place:
    """What all of a column's values have in one place: at the top, in a field, or among a list's items."""

    def __init__(self) -> None:
        self.kinds: set[Any] = set()
        self.inner: dict[Any, _Place] = defaultdict(_Place)
        """The fields of records, or under None the items of lists."""
        self.largest: int | Decimal = 0
        self.scale = 0
        self.is_mixed = False
        self.count = self.nulls = 0

    def add(self, values: list[Any], depth: int = 0) -> None:
        if self.is_mixed:
            return
        self.count += len(values)
        self.nulls += sum(each is None for each in values)
        values = [each.tolist() if type(each) is np.ndarray else each for each in values if each is not None]
        self.kinds |= {(type(each), "zoned") if getattr(each, "tzinfo", 0) else type(each) for each in values}
        inner: dict[Any, list[Any]] = defaultdict(list)
        if self.kinds == {list}:
            inner[None] = list(chain.from_iterable(values))
        elif self.kinds == {dict}:
            for key, item in chain.from_iterable(map(dict.items, values)):
                inner[key].append(item)
            keys = {*self.inner, *inner}
            names = {key.lower() for key in keys if type(key) is str and is_utf8(key) and "\0" not in key}
            # SQL, which ignores case, must tell each key from the others.
            self.is_mixed = len(keys) > _MOST_FIELDS or len(names - {""}) != len(keys)
        elif self.kinds <= {int, float, Decimal}:
            exact = [Decimal(each) for each in values if type(each) is not float]
            finite = [each for each in exact if each.is_finite()]
            self.largest = max([self.largest, *map(Decimal.copy_abs, finite)])
            self.scale = max([self.scale, *(-int(each.as_tuple().exponent) for each in finite)])
            self.is_mixed = len(finite) < len(exact) or self._number_type() is None
        else:
            is_storable = self.kinds != {str} or all(map(is_utf8, values))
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

    def optional_keys(self) -> Iterator[tuple[frozenset[str], set[str]]]:
        """For each kind of record in or under this place: all its keys, and those that some records lack."""
        if not self.is_json:
            records = self.count - self.nulls
            if keys := {key for key, each in self.inner.items() if key and each.count < records}:
                yield frozenset(self.inner), keys
            for each in self.inner.values():
                yield from each.optional_keys()


_SURVEYED: WeakKeyDictionary[AnyColumn, _Place] = WeakKeyDictionary()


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


def without_added_keys(made: Column, read: Iterable[AnyColumn]) -> Column:
    """A query's column without the null fields that `typed` gave the records in the columns that it read."""
    is_nested = made.encoding == "json" or pa.types.is_nested(made.array.type)
    surveys = (_surveyed(each) for each in read if is_nested and each.sliced(0, 0).encoding == "json")
    if not (optional := dict(pair for each in surveys for pair in each.optional_keys())):
        return made

    def as_it_came(value: Any) -> Any:
        if type(value) is not dict:
            return list(map(as_it_came, value)) if type(value) is list else value
        keys = optional.get(frozenset(value), ())
        return {key: as_it_came(each) for key, each in value.items() if each is not None or key not in keys}

    return to_column(list(map(as_it_came, made.values())))
