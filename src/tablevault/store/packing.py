"""How large a column's parts are, and the rewriting that keeps small ones and patches few."""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import groupby

import msgspec
import numpy as np

from tablevault.store.columns import StoredColumn
from tablevault.store.objects import Objects
from tablevault.store.parts import Part, PartList, put_part
from tablevault.store.records import ColumnInfo
from tablevault.values import slices
from tablevault.values.column import AnyColumn

PART_BYTES = 2 << 20
PART_ROWS = 65_536
TINY_BYTES = 32 << 10
"""So little is written again with each change, which costs less than another file."""
MOST_PATCHED = 4096
_SMALL_IN_A_ROW = 16

Span = tuple[int, int]
"""Parts by number, from the first up to the second."""


def packed(objects: Objects, column: StoredColumn, *, is_key: bool = False) -> PartList:
    """The same cells, with long runs of small parts joined, and the most patched parts written again."""
    joined = _small_runs(column.listing.parts)
    taken = {number for span in joined for number in range(*span)}
    spans = sorted([*joined, *((at, at + 1) for at in _most_patched(column) if at not in taken)])
    listing, parts = column.listing, list(column.listing.parts)
    for first, last in reversed(spans):
        start, stop = column.starts[first], column.starts[last]
        parts[first:last] = _rewritten(objects, column, start, stop, is_key)
        listing = without_patches(listing, range(start, stop))
    return listing.but(parts=tuple(parts))


def _small_runs(parts: Sequence[Part]) -> list[Span]:
    """Joining only a long run means that a growing table writes each row about twice."""
    found = []
    for is_small, run in groupby(range(len(parts)), lambda at: parts[at].size < PART_BYTES // 16):
        numbers = list(run)
        size = sum(parts[at].size for at in numbers)
        is_due = len(numbers) >= _SMALL_IN_A_ROW or not TINY_BYTES < size < PART_BYTES // 4
        if is_small and len(numbers) > 1 and is_due:
            found.append((numbers[0], numbers[-1] + 1))
    return found


def _most_patched(column: StoredColumn) -> list[int]:
    rows = column.patched[0]
    if len(rows) <= MOST_PATCHED:
        return []
    counts = np.bincount(np.searchsorted(column.starts, rows, side="right") - 1)
    order = np.argsort(-counts, kind="stable")
    return order[: np.searchsorted(np.cumsum(counts[order]), len(rows) - MOST_PATCHED) + 1].tolist()  # type: ignore[no-any-return]


def _rewritten(objects: Objects, column: StoredColumn, start: int, stop: int, is_key: bool) -> list[Part]:
    cells = slices.joined(list(column.slices(start, stop)))
    sizes, put = slices.cell_sizes(cells), partial(put_part, objects, column.listing.field, is_key=is_key)
    spans = slices.spans(sizes, PART_BYTES * 3 // 2, PART_ROWS)
    return [put(cells.sliced(a, b), int(sizes[a:b].sum())) for a, b in spans]


def without_patches(listing: PartList, rows: range | set[int]) -> PartList:
    patches = (p.but(rows=tuple(-1 if row in rows else row for row in p.rows)) for p in listing.patches)
    return listing.but(patches=tuple(each for each in patches if max(each.rows) >= 0))


def with_listing(objects: Objects, info: ColumnInfo, listing: PartList, *, is_plain: bool) -> ColumnInfo:
    """`info` with its files. With `is_plain`, a single part says its own type and needs no list."""
    if is_plain and len(listing.parts) == 1 and not listing.patches:
        return info.but(checksum=listing.parts[0].file, manifest=listing.parts[0].manifest, parts=0)
    checksum = objects.put_bytes(msgspec.json.encode(listing))
    return info.but(checksum=checksum, manifest=None, parts=len(listing.parts))


def least_memory(columns: Collection[AnyColumn]) -> int:
    """About how many bytes a scan holds, however small its batches: one part of each column."""
    return sum(min(each.size, PART_BYTES) for each in columns if isinstance(each, StoredColumn))
