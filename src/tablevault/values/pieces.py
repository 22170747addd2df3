"""One long array that lies in pieces, of which only a few are in memory at a time."""

import mmap
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tablevault.values.column import CHUNK, Rows, chunks, take_from
from tablevault.values.slices import spans

BATCH_BYTES = 8 << 20
_CACHE_BYTES = 16 << 20
_WHOLE_BYTES = 256 << 20


class Pieces:
    """Threads may share it.

    Rows that are asked for out of order would decode each piece again and again. Once that shows, the array
    is held whole, or if it is too large for that, unpacked into a temporary file.
    """

    def __init__(
        self, kind: pa.DataType, counts: Sequence[int], sizes: Sequence[int], load: Callable[[int], pa.Array]
    ) -> None:
        """`counts` and `sizes` have each piece's rows and bytes."""
        self._kind, self._load, self._sizes = kind, load, sizes
        self.starts: Rows = np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
        """Of each piece, and then the length."""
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
        edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        found = [self._take_in(int(owners[start]), rows[start:stop]) for start, stop in pairwise(edges)]
        self._notice_waste()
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

    def _notice_waste(self) -> None:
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
