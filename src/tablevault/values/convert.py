"""Convert between frames and the tables of pandas, Arrow and Polars."""

import datetime as dt
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.values import tagged
from tablevault.values.column import AnyColumn, Column, Frame
from tablevault.values.hashing import is_list
from tablevault.values.plain import Artifact, Failure, UnstorableError, plain
from tablevault.values.slices import Unread
from tablevault.values.typed import is_mixed, typed

SLICE_BYTES = 8 << 20
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas, Arrow or Polars table."""
    if isinstance(value, pd.DataFrame | pa.Table | pa.RecordBatch):
        return True
    return type(value).__module__.startswith("polars") and type(value).__name__ == "DataFrame"


def table_columns(table: Any) -> list[tuple[Any, Any]]:
    """The name and cells of each column of a table. A pandas index with names counts as columns."""
    if isinstance(table, pd.DataFrame):
        named = [name for name in table.index.names if name is not None and name not in table.columns]
        return [*((name, table.index.get_level_values(name).to_series()) for name in named), *table.items()]
    table = table if isinstance(table, pa.Table | pa.RecordBatch) else table.to_arrow()
    return list(zip(table.schema.names, table.columns, strict=True))


def check_column_names(names: Sequence[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not name or not tagged.is_utf8(name) or "\0" in name:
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
            return replace(column, pandas=f"category:{hint}")
        return column
    # Arrow would turn periods into numbers, and intervals into dicts.
    if dtype != np.dtype(object) and not isinstance(dtype, pd.PeriodDtype | pd.IntervalDtype):
        with suppress(pa.ArrowException, UnicodeError, TypeError):
            column = _from_arrow(pa.array(cells))
            named = isinstance(cells.array, _MASKED) or str(dtype) == "string"
            return replace(column, pandas=str(dtype)) if named else column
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
    return replace(Column.of(values), failed=failed)


def _from_arrow(cells: Any) -> Column:
    array = cells if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
    kind = array.type
    if pa.types.is_fixed_size_list(kind) and kind.list_size:
        numeric = pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)
        if numeric and not any(chunk.flatten().null_count for chunk in array.chunks):
            return Column(array, "vector")
    stored = _stored_type(kind)
    if stored is not None:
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
        return to_series(replace(column, pandas="")).astype(dtype)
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
