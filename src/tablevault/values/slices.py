"""Work on a long column a slice at a time: measure slices, join them, and hold only a few in memory."""

import mmap
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.values import hashing
from tablevault.values.column import CHUNK, Column, Rows, chunks, offsets_of, take_from
from tablevault.values.lazy import pc
from tablevault.values.records import Record

_ARTIFACT_BYTES = 512
"""What an artifact's name and checksum take as Python objects."""
BATCH_BYTES = 8 << 20
_CACHE_BYTES = 16 << 20
_WHOLE_BYTES = 256 << 20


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
    return np.diff(offsets_of(_sizes(array.flatten()))[offsets_of(lengths)]) + 8


def _width(kind: pa.DataType) -> int:
    return 1 if pa.types.is_null(kind) else max(1, int(kind.bit_width) // 8)


def spans(sizes: Rows, most_bytes: int, most_rows: int) -> Iterator[tuple[int, int]]:
    """Cut cells of these sizes into runs within both limits. A larger cell has a run to itself."""
    totals, start = np.cumsum(sizes), 0
    while start < len(sizes):
        fits = int(np.searchsorted(totals, most_bytes + (totals[start - 1] if start else 0), side="right"))
        yield start, (start := min(max(fits, start + 1), start + most_rows))


def runs(mask: NDArray[Any]) -> Iterator[tuple[int, int, Any]]:
    """The start, stop and value of each run of equal values."""
    edges = [0, *(np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist(), len(mask)] if len(mask) else []
    return ((start, stop, mask[start].item()) for start, stop in pairwise(edges))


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
        return column if column.pandas == blank.pandas else column.but(pandas=blank.pandas)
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
    arrays = [chunk for each in slices for chunk in each.array.chunks]
    array = pa.chunked_array(arrays, slices[-1].array.type)
    files = {name: checksum for each in slices for name, checksum in each.artifacts.items()}
    folder = next((each.folder for each in slices if each.folder), "")
    elsewhere = {name: other for each in slices for name, other in each.elsewhere.items()}
    return slices[-1].but(array=array, artifacts=files, folder=folder, elsewhere=elsewhere, failed=failed)


def as_lists(vectors: pa.Array) -> pa.Array:
    """Vectors as lists of any length. Not every Parquet reader takes a null among fixed-size lists."""
    valid = vectors.is_valid().to_numpy(zero_copy_only=False)
    offsets = (offsets_of(valid) * vectors.type.list_size).astype(np.int32)
    return pa.ListArray.from_arrays(pa.array(offsets), vectors.flatten(), mask=pa.array(~valid))


def as_vectors(lists: pa.Array, size: int) -> pa.Array:
    """The reverse of `as_lists`."""
    valid = lists.is_valid().to_numpy(zero_copy_only=False)
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    matrix = np.zeros((len(lists), size), numbers.dtype)
    matrix[valid] = numbers.reshape(-1, size)
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), size, mask=pa.array(~valid))


class Unread(Record, frozen=True):
    """A column that is too long to hold. `read` gives its cells, a slice at a time."""

    length: int
    read: Callable[[], Iterable[Column]]

    def __len__(self) -> int:
        return self.length

    def whole(self) -> Column:
        held = list(self.read())
        blank = reduce(common_type, held)
        return joined([in_type(each, blank) for each in held])


class Pieces:
    """One long array in pieces, of which only a few are in memory at a time. Threads may share it.

    Rows that are asked for out of order would decode each piece again and again. Once that shows, the array
    is held whole, or if it is too large for that, unpacked into a temporary file.
    """

    def __init__(
        self, kind: pa.DataType, counts: Sequence[int], sizes: Sequence[int], load: Callable[[int], pa.Array]
    ) -> None:
        """`counts` and `sizes` have each piece's rows and bytes."""
        self._kind, self._load, self._sizes = kind, load, sizes
        self.starts = offsets_of(counts)
        """The first row of each piece, and then the length of the array."""
        self._row_sizes = np.append(np.array(sizes, np.int64) // np.maximum(counts, 1), 0).astype(np.int64)
        self._total = sum(sizes)
        self._cache: OrderedDict[int, pa.Array] = OrderedDict()
        self._cached = self._loaded = self._taken = 0
        self._whole: pa.Array | None = None
        self._unpacked: _Unpacked | None = None
        self._lock = threading.Lock()

    def owners(self, rows: Rows) -> Rows:
        """The piece of each row; -1 for a negative row."""
        return np.searchsorted(self.starts, rows, side="right") - 1

    def batches(self, rows: Rows) -> Iterator[Rows]:
        """`rows` in runs that are small enough to be held as Python objects."""
        for chunk in chunks(rows):
            if int(self._row_sizes.max()) * len(chunk) <= BATCH_BYTES:
                yield chunk
            else:
                sizes = self._row_sizes[self.owners(chunk)]
                yield from (chunk[start:stop] for start, stop in spans(sizes, BATCH_BYTES, CHUNK))

    def take(self, rows: Rows) -> pa.Array:
        """A negative position gives null."""
        if self._whole is not None:
            return take_from(self._whole, rows)
        if not len(rows):
            return pa.array([], self._kind)
        owners = self.owners(rows)
        order = None if (owners[1:] >= owners[:-1]).all() else np.argsort(owners, kind="stable")
        if order is not None:
            owners, rows = owners[order], rows[order]
        found = [self._take_in(owner, rows[start:stop]) for start, stop, owner in runs(owners)]
        self._hold_if_reloaded_often()
        taken = found[0] if len(found) == 1 else pa.concat_arrays(found)
        return taken if order is None else taken.take(np.argsort(order, kind="stable"))

    def _take_in(self, number: int, rows: Rows) -> pa.Array:
        if number < 0:
            return pa.nulls(len(rows), self._kind)
        self._taken += int(self._row_sizes[number]) * len(rows)
        piece = self._unpacked.piece(number) if self._unpacked else self._piece(number)
        taken = take_from(piece, rows - self.starts[number])
        # A view of a few rows would keep the whole piece in memory.
        return taken if 2 * len(taken) > len(piece) and not self._unpacked else pa.concat_arrays([taken])

    def _piece(self, number: int) -> pa.Array:
        with self._lock:
            if number not in self._cache:
                self._cache[number] = self._load(number)
                self._cached += self._sizes[number]
                self._loaded += self._sizes[number]
                while self._cached > _CACHE_BYTES and len(self._cache) > 1:
                    self._cached -= self._sizes[self._cache.popitem(last=False)[0]]
            self._cache.move_to_end(number)
            return self._cache[number]

    def drop_before(self, row: int) -> None:
        """Free the pieces that end before a row."""
        with self._lock:
            for number in [each for each in self._cache if self.starts[each + 1] <= row]:
                del self._cache[number]
                self._cached -= self._sizes[number]

    def _hold_if_reloaded_often(self) -> None:
        if self._loaded <= max(2 * self._total, 4 * self._taken):
            return
        with self._lock:
            if self._whole is None and self._unpacked is None:
                pieces = map(self._load, range(len(self._sizes)))
                if self._total <= _WHOLE_BYTES:
                    self._whole = pa.concat_arrays(list(pieces))
                else:
                    self._unpacked = _Unpacked(self._kind, pieces)
                self._cache.clear()
                self._cached = self._loaded = 0


class _Unpacked:
    """Pieces in a nameless temporary file, in the form that they have in memory."""

    def __init__(self, kind: pa.DataType, pieces: Iterator[pa.Array]) -> None:
        self._schema = pa.schema({"cells": kind})
        self._file = tempfile.TemporaryFile(prefix="tablevault-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places = []
        for piece in pieces:
            start = self._file.tell()
            self._places.append((start, self._file.write(pa.record_batch([piece], self._schema).serialize())))
            self._file.write(bytes(-self._file.tell() % mmap.ALLOCATIONGRANULARITY))
        self._file.flush()

    def piece(self, number: int) -> pa.Array:
        """Mapped anew each time, so that what was read does not stay resident."""
        start, size = self._places[number]
        mapped = mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
        return pa.ipc.read_record_batch(pa.py_buffer(mapped), self._schema).column(0)
