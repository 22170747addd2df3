"""The digest by which a stored column is known to be unchanged. It is stored, so it must never change.

It depends on the cells alone, and not on the files that hold them. A short column has `Column.digest`.
A long one has the sum of its blocks' hashes, so that a change is hashed by itself, and the rest is not read.
Format 1 gave every column `Column.digest`; the two kinds differ in length.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.values import hashing
from tablevault.values.column import Column, Rows, offsets_of
from tablevault.values.lazy import pc
from tablevault.values.records import Mutable
from tablevault.values.slices import cell_sizes, joined

BLOCK = 1024
SHORT_BYTES = 4 << 20
_MODULUS = 2**256

_Stream = tuple[memoryview, list[int]]
"""Bytes that grow row by row, and where in them each cut between rows falls."""


def is_sum(digest: str) -> bool:
    return len(digest) > 2 * hashing.KEY_BYTES


def block_count(rows: int) -> int:
    return -(-rows // BLOCK)


def digest_of(blank: Column, total: int) -> str:
    """From a column's type, given as a column with no rows, and the sum of its blocks' hashes."""
    return f"{(int(blank.digest, 16) + total) % _MODULUS:064x}"


def digest_of_few(slices: Iterable[Column], blank: Column) -> str:
    """For a column of one block. `slices` are all its cells, and are held only while they are small."""
    held, size, rest = [], 0, iter(slices)
    for cells in rest:
        held.append(cells)
        if (size := size + int(cell_sizes(cells).sum())) > SHORT_BYTES:
            return digest_of(blank, sum_of_blocks(chain(held, rest)))
    return joined(held or [blank]).digest


def total_of(blank: Column, digest: str) -> int:
    """The reverse of `digest_of`."""
    return int(digest, 16) - int(blank.digest, 16)


def sum_of_blocks(slices: Iterable[Column], start: int = 0) -> int:
    """For consecutive cells from the start of one block to the end of one, or of the column."""
    hasher = BlockHasher()
    for cells in slices:
        hasher.add(start, cells)
        start += len(cells)
    return sum(hasher.finish(start).values())


class BlockHasher(Mutable):
    """Hashes the blocks of which it is given every cell, in order and in slices of any length."""

    _hashes: dict[int, int] = {}
    _states: list[Any] | None = None
    _next: int = 0

    def add(self, start: int, cells: Column) -> None:
        if start != self._next:
            self._states = None
        stop = self._next = start + len(cells)
        edges = [start, *range((start // BLOCK + 1) * BLOCK, stop, BLOCK), stop] if len(cells) else [start]
        streams = list(_column_streams(cells, np.array(edges, np.int64) - start))
        for at, row in enumerate(edges[:-1]):
            if row % BLOCK == 0:
                self._states = [hashlib.sha256() for _ in streams]
            if self._states is not None:
                for state, (data, cuts) in zip(self._states, streams, strict=True):
                    state.update(data[cuts[at] : cuts[at + 1]])
                if edges[at + 1] % BLOCK == 0:
                    self._close(row // BLOCK)

    def _close(self, block: int) -> None:
        parts = [block.to_bytes(8, "little"), *(state.digest() for state in self._states or ())]
        self._hashes[block] = int.from_bytes(hashlib.sha256(b"".join(parts)).digest(), "big")
        self._states = None

    def finish(self, length: int) -> dict[int, int]:
        """The hash of each whole block, by its number. `length` is the column's."""
        if self._states is not None and self._next == length:
            self._close(length // BLOCK)
        return self._hashes


def _column_streams(cells: Column, cuts: Rows) -> Iterator[_Stream]:
    failed = np.zeros(len(cells), bool)
    failed[list(cells.failed)] = True
    yield _fixed(failed, cuts)
    yield from _streams(cells.flat, cuts)
    if cells.encoding == "artifact":
        yield from _streams(cells.checksums(), cuts)


def _streams(array: pa.Array, cuts: Rows) -> Iterator[_Stream]:
    kind = array.type
    if array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        yield _fixed(valid, cuts)
        array, cuts = array.drop_null(), offsets_of(valid)[cuts]
    else:
        yield _fixed(np.ones(len(array), bool), cuts)
    if hashing.is_list(kind):
        lengths = pc.list_value_length(array).to_numpy().astype(np.int64)
        yield _fixed(lengths, cuts)
        yield from _streams(array.flatten(), offsets_of(lengths)[cuts])
    elif pa.types.is_struct(kind):
        for child in array.flatten():
            yield from _streams(child, cuts)
    elif hashing.is_bytes(kind):
        _, ends, data = (array := array.cast(pa.large_binary())).buffers()
        offsets = np.frombuffer(ends, np.int64)[array.offset :][: len(array) + 1] if len(array) else cuts * 0
        yield _fixed(np.diff(offsets), cuts)
        yield memoryview(data or b""), offsets[cuts].tolist()
    elif pa.types.is_boolean(kind):
        yield _fixed(array.to_numpy(zero_copy_only=False), cuts)
    elif not pa.types.is_null(kind):
        yield memoryview(array.buffers()[1] or b""), ((cuts + array.offset) * (kind.bit_width // 8)).tolist()


def _fixed(numbers: Any, cuts: Rows) -> _Stream:
    return memoryview(numbers.view(np.uint8)), (cuts * numbers.itemsize).tolist()
