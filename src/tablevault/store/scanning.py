"""Read several columns side by side, a batch of rows at a time."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tablevault.store import packing
from tablevault.store.columns import StoredColumn
from tablevault.values import slices
from tablevault.values.column import AnyColumn, Column, Frame, Rows

_MOST_ROWS = 65_536


def spans(
    columns: Collection[AnyColumn], length: int, most_bytes: int | None = None
) -> Iterator[tuple[int, int]]:
    """The start and stop of each batch. The first ones are smaller, for a reader that stops early."""
    most = min(slices.BATCH_BYTES, most_bytes or slices.BATCH_BYTES)
    stored = [each for each in columns if isinstance(each, StoredColumn) and length]
    edges = np.unique(np.concatenate([[0, length], *(each.starts for each in stored)]))
    totals = edges.astype(np.float64)  # so that they rise even where the parts have no size
    for each in stored:
        totals += np.interp(edges, each.starts, np.cumsum([0, *(part.size for part in each.listing.parts)]))
    start, size = 0, most // 8 + 1
    while start < length:
        fits = int(np.interp(np.interp(start, edges, totals) + size, totals, edges))
        yield start, (start := min(max(fits, start + 1), start + _MOST_ROWS))
        size = min(2 * size, most)


def read_rows(columns: Mapping[str, AnyColumn], rows: Rows) -> Frame:
    """One batch of a scan, whose rows rise. The parts before its last row are dropped from memory."""
    frame = Frame({name: column.take(rows) for name, column in columns.items()}, len(rows))
    for column in columns.values():
        if isinstance(column, StoredColumn) and len(rows):
            column.drop_before(int(rows[-1]))
    return frame


def scan(
    columns: Mapping[str, AnyColumn],
    length: int,
    chosen: NDArray[np.bool_] | None = None,
    most_bytes: int | None = None,
) -> Iterator[tuple[Rows, Frame]]:
    """The positions and cells of each batch. With `chosen`, only the parts that have such rows are read."""
    for start, stop in spans(columns.values(), length, most_bytes):
        rows = np.arange(start, stop) if chosen is None else start + np.flatnonzero(chosen[start:stop])
        if len(rows):
            yield rows, read_rows(columns, rows)


def least_memory(columns: Collection[AnyColumn]) -> int:
    """About how many bytes a scan holds, however small its batches: one part of each column."""
    return sum(min(each.size, packing.PART_BYTES) for each in columns if isinstance(each, StoredColumn))


def batches_of(wanted: Sequence[tuple[AnyColumn, Rows]]) -> Iterator[slice]:
    """For as many rows of each column, in any order: runs that are small enough to hold in every one."""
    count = len(wanted[0][1])
    for first in range(0, count, _MOST_ROWS):
        window = slice(first, first + _MOST_ROWS)
        lengths = ([len(batch) for batch in column.batches(rows[window])] for column, rows in wanted)
        start = first
        for stop in (first + np.unique(np.concatenate([np.cumsum(each) for each in lengths]))).tolist():
            yield slice(start, start := stop)


def read_span(column: StoredColumn, start: int, stop: int) -> Column:
    """Consecutive cells, left in their parts, since joining those would hold them twice."""
    return slices.joined([*column.slices(start, stop)] or [column.blank])


def in_other_places(one: StoredColumn, rows: Rows, other: StoredColumn, others: Rows) -> NDArray[np.bool_]:
    """Where two columns' cells may differ, as they are not the very same stored cell. None is read."""
    files: dict[tuple[str, str | None], int] = {}
    return np.asarray(one.locations(rows, files) != other.locations(others, files))
