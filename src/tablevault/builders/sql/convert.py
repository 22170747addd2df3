"""Hand columns to DuckDB, and turn its results into columns."""

import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa

from tablevault.errors import ArgumentError
from tablevault.values import convert, tagged
from tablevault.values.column import Column


def sql_names(stored: list[str]) -> dict[str, str]:
    """Each column by its name in SQL, where names that differ only in ASCII case need a number."""
    taken, seen, found = {name.encode().lower() for name in stored}, set[bytes](), {}
    for name in stored:
        unique, number = name, 0
        while unique.encode().lower() in (taken | seen if number else seen):
            unique = f"{name}_{(number := number + 1)}"
        seen.add(unique.encode().lower())
        found[unique] = name
    return found


def numbered(names: list[str]) -> list[str]:
    """A name that is used again gains a number."""
    unique: list[str] = []
    seen: set[bytes] = set()
    for name in names:
        candidate, number = name, 0
        while candidate.encode().lower() in seen:
            candidate = f"{name}_{(number := number + 1)}"
        seen.add(candidate.encode().lower())
        unique.append(candidate)
    return unique


def scannable(column: Column) -> pa.ChunkedArray:
    array, kind = column.array, column.array.type
    if column.encoding == "json":
        return array.cast(pa.json_(pa.large_string()))
    if pa.types.is_decimal256(kind):
        return array.cast(pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string())
    if column.encoding == "vector" and pa.types.is_float16(kind.value_type):
        return array.cast(pa.list_(pa.float32(), kind.list_size))
    return array.cast(pa.float32()) if pa.types.is_float16(kind) else array


Arrays = Mapping[str, pa.Array | pa.ChunkedArray]


class Stream:
    """A table as a bare stream. Given the table itself, DuckDB would leave filters to Arrow's own rules.

    Each scan calls `read` anew, and may do so in any thread. DuckDB keeps only the text of what that
    raises, so the error itself is added to `errors`.
    """

    def __init__(
        self, blank: Arrays, read: Callable[[], Iterable[Arrays]], errors: list[BaseException]
    ) -> None:
        self._schema, self._read, self._errors = pa.table(blank).schema, read, errors

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for arrays in self._read():
                yield from pa.table(arrays, self._schema).to_batches()
        except (Exception, KeyboardInterrupt) as error:
            self._errors.append(error)
            raise


def as_column(name: str, array: pa.ChunkedArray, kind: str) -> Column:
    """One column of a result, whose SQL type is `kind`."""
    try:
        return _exact(array, kind)
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise ArgumentError(f'column "{name}" has no Python value ({error}); cast it to text') from None


def _exact(array: pa.ChunkedArray, kind: str) -> Column:
    if kind in ("HUGEINT", "UHUGEINT"):  # the type of every sum of whole numbers
        with suppress(pa.ArrowInvalid):
            return Column(array.cast(pa.int64()))
        return Column.of([None if each is None else int(each) for each in array.to_pylist()])
    if kind == "JSON":
        with suppress(ValueError, TypeError, LookupError, ArithmeticError):  # its $ keys are not our tags
            return Column.of([each and tagged.decode(each.encode()) for each in array.to_pylist()])
    if kind == "INTERVAL":
        return Column.of([each and _duration(*each) for each in array.to_pylist()])
    if "MAP(" in kind:
        return convert.to_column(array.to_pylist(maps_as_pydicts="lossy"))
    column = convert.to_column(array)
    if "DATE" in kind or "TIME" in kind:
        _check_range(column)
    return column


def _duration(months: int, days: int, nanoseconds: int) -> dt.timedelta:
    return dt.timedelta(days=30 * months + days, microseconds=nanoseconds // 1000)


def _check_range(column: Column) -> None:
    """SQL has dates that Python lacks, such as infinity, and the time 24:00. This raises for those."""
    if pa.types.is_temporal(column.array.type):
        numbers = column.array.drop_null().cast(f"int{column.array.type.bit_width}").to_numpy()
        if len(numbers):
            column.array.drop_null().take(np.array([numbers.argmin(), numbers.argmax()])).to_pylist()
        if pa.types.is_time(column.array.type):
            column.array.to_pandas()  # to_pylist would wrap 24:00 round to 00:00
