"""Measure slices of a column, and join them: what working on a column a slice at a time needs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tablevault.values import hashing
from tablevault.values.column import Column, Rows

_ARTIFACT_BYTES = 512
"""What an artifact's name and checksum take as Python objects."""


def cell_sizes(column: Column) -> Rows:
    """About how many bytes each cell takes. It decides the kind of a digest, so it must not change."""
    if column.encoding == "artifact":
        return np.full(len(column), _ARTIFACT_BYTES, np.int64)
    return np.concatenate([np.zeros(0, np.int64), *map(_sizes, column.array.chunks)]).clip(8)


def _sizes(array: pa.Array) -> Rows:
    kind = array.type
    if hashing.is_bytes(kind):
        return np.asarray(pc.binary_length(array).fill_null(0).to_numpy(), np.int64) + 8
    if pa.types.is_struct(kind):
        return np.sum([_sizes(child) for child in array.flatten()], axis=0, dtype=np.int64)  # type: ignore[no-any-return]
    if not hashing.is_list(kind):
        return np.full(len(array), _width(kind), np.int64)
    lengths = np.asarray(pc.list_value_length(array).fill_null(0).to_numpy(), np.int64)
    if pa.types.is_primitive(kind.value_type):
        return lengths * _width(kind.value_type) + 8
    totals = np.concatenate([[0], np.cumsum(_sizes(array.flatten()))])
    return np.asarray(np.diff(totals[np.concatenate([[0], np.cumsum(lengths)])]) + 8, np.int64)


def _width(kind: pa.DataType) -> int:
    return 1 if pa.types.is_null(kind) else max(1, int(kind.bit_width) // 8)


def spans(sizes: Rows, most_bytes: int, most_rows: int) -> Iterator[tuple[int, int]]:
    """Cut cells of these sizes into runs within both limits. A larger cell has a run to itself."""
    totals, start = np.cumsum(sizes), 0
    while start < len(sizes):
        fits = int(np.searchsorted(totals, most_bytes + (totals[start - 1] if start else 0), side="right"))
        yield start, (start := min(max(fits, start + 1), start + most_rows))


def runs(mask: NDArray[np.bool_]) -> Iterator[tuple[int, int, bool]]:
    """The start, stop and value of each run of equal values."""
    edges = [0, *(np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist(), len(mask)] if len(mask) else []
    return ((start, stop, bool(mask[start])) for start, stop in pairwise(edges))


def has_type_of(column: Column, other: Column) -> bool:
    return bool(column.encoding == other.encoding and column.array.type == other.array.type)


def common_type(one: Column, other: Column) -> Column:
    """A column with no rows, of the type that `Column.of` would give the values of both."""
    one, other = one.sliced(0, 0), other.sliced(0, 0)
    if pa.types.is_null(one.array.type) or pa.types.is_null(other.array.type):
        return other if pa.types.is_null(one.array.type) else one
    kind = _common(one.array.type, other.array.type) if one.encoding == other.encoding else None
    if kind is None:
        return Column.of_json([])
    pandas = one.pandas
    if pandas != other.pandas:
        pandas = "category" if all(each.pandas.startswith("category") for each in (one, other)) else ""
    return Column(pa.chunked_array([pa.array([], kind)]), one.encoding, pandas)


def _common(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_list(one) and pa.types.is_list(other):
        item = _common(one.value_type, other.value_type)
        return None if item is None else pa.list_(item)
    if pa.types.is_struct(one) and pa.types.is_struct(other) and one.names == other.names:
        fields = [(a.name, _common(a.type, b.type)) for a, b in zip(one, other, strict=True)]
        return None if any(kind is None for _, kind in fields) else pa.struct(fields)
    return None


def in_type(column: Column, blank: Column) -> Column:
    """The same values in the type of `blank`, which must hold them, as one from `common_type` does."""
    if has_type_of(column, blank):
        return column if column.pandas == blank.pandas else replace(column, pandas=blank.pandas)
    if column.array.null_count == len(column):
        array = pa.chunked_array([pa.nulls(len(column), blank.array.type)])
    elif blank.encoding == "json":
        array = Column.of_json(column.values()).array
    else:
        array = pa.chunked_array([pa.array(column.values(), blank.array.type)])
    return Column(array, blank.encoding, blank.pandas, failed=column.failed)


def joined(slices: Sequence[Column]) -> Column:
    """One or more slices of one type, end to end. No cell is copied."""
    if len(slices) == 1:
        return slices[0]
    failed, start = {}, 0
    for each in slices:
        failed.update({start + row: why for row, why in each.failed.items()})
        start += len(each)
    return replace(
        slices[-1],
        array=pa.chunked_array(
            [chunk for each in slices for chunk in each.array.chunks], slices[-1].array.type
        ),
        artifacts={name: checksum for each in slices for name, checksum in each.artifacts.items()},
        folder=next((each.folder for each in slices if each.folder), ""),
        elsewhere={name: folder for each in slices for name, folder in each.elsewhere.items()},
        failed=failed,
    )


def as_lists(vectors: pa.Array) -> pa.Array:
    """Vectors as lists of any length. Not every Parquet reader takes a null among fixed-size lists."""
    valid = vectors.is_valid().to_numpy(zero_copy_only=False)
    offsets = np.concatenate([[0], np.cumsum(valid) * vectors.type.list_size]).astype(np.int32)
    return pa.ListArray.from_arrays(pa.array(offsets), vectors.flatten(), mask=pa.array(~valid))


def as_vectors(lists: pa.Array, size: int) -> pa.Array:
    """The reverse of `as_lists`."""
    valid = lists.is_valid().to_numpy(zero_copy_only=False)
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    matrix = np.zeros((len(lists), size), numbers.dtype)
    matrix[valid] = numbers.reshape(-1, size)
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), size, mask=pa.array(~valid))


@dataclass(frozen=True)
class Unread:
    """A column that is too long to hold. `read` gives its cells, a slice at a time."""

    length: int
    read: Callable[[], Iterable[Column]]

    def __len__(self) -> int:
        return self.length

    def whole(self) -> Column:
        held = list(self.read())
        blank = reduce(common_type, held)
        return joined([in_type(each, blank) for each in held])
