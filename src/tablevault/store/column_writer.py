"""Write a column, sharing the parts that an earlier column has too.

It is written from new slices, from an earlier column with a few cells set, or from some of that one's rows.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tablevault.errors import FormatError
from tablevault.store import disk, packing
from tablevault.store.columns import StoredColumn, batches_of
from tablevault.store.marks import Fact, Mark, with_marks, with_marks_changed
from tablevault.store.objects import Objects
from tablevault.store.parts import Part, PartList, Patch, put_part, schema_of
from tablevault.store.records import ColumnInfo
from tablevault.values import digests, slices
from tablevault.values.column import Column, Rows, failures_at, positions
from tablevault.values.equality import are_identical
from tablevault.values.lazy import pc
from tablevault.values.plain import Failure

Moved = Callable[[Rows], Rows]
"""Where some rows of an earlier column are likely to be now, or -1. Several guesses follow each other."""

_THREADS = 2


class ColumnWriter:
    """Use it in a `with` block. It holds a few parts' worth of cells at most.

    Slices may differ in type. The column gets the one that all their values would have had together.
    The names of artifacts must not clash between slices.
    """

    def __init__(
        self,
        objects: Objects,
        name: str,
        like: StoredColumn | None = None,
        *,
        moved: Moved = lambda rows: rows,
        is_key: bool = False,
    ) -> None:
        """`like` is the earlier column, whose files a pin or a lock must keep in the vault."""
        self._objects, self._name, self._is_key = objects, name, is_key
        self._like, self._moved = None, moved
        with suppress(*disk.DAMAGE):  # a damaged column is not shared
            if like is not None and like.listing and like.failed is not None:
                self._like = like
        self._field = self._like.listing.field if self._like is not None and self._like.info.parts else name
        self._pool = ThreadPoolExecutor(_THREADS, "tablevault-write")
        self._facts: dict[int, Fact] = {}
        self._start(Column.of([]))

    def _start(self, blank: Column) -> None:
        self._blank = self._waiting = blank
        self._totals = np.zeros(1, np.int64)
        """The size of the waiting cells up to each. The first `_used` of those are stored already."""
        self._used = self._stored = 0
        self._parts: list[Part | Future[Part]] = []
        self._links: dict[int, int] = {}
        """The first row of each part that is taken from `like`, by its number there."""
        self._hasher = digests.BlockHasher()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def __len__(self) -> int:
        return self._stored + len(self._waiting) - self._used

    def add(self, cells: Column) -> None:
        self._widen(cells)
        start = len(self)
        self._facts.update({start + row: why for row, why in cells.failed.items()})
        self._flush(is_last=False)
        cells, rest = slices.in_type(cells, self._blank), self._waiting.sliced(self._used, len(self._waiting))
        sizes = np.concatenate([np.diff(self._totals[self._used :]), slices.cell_sizes(cells)])
        self._waiting = slices.joined([rest, cells]) if len(rest) else cells
        self._totals, self._used = np.concatenate([[0], np.cumsum(sizes)]), 0

    def keep(self, start: int, stop: int) -> None:
        """Add these rows of `like`, with their marks. Whole parts are linked without being read."""
        like, shift = self._like, len(self) - start
        if like is None:
            raise FormatError(f'the earlier column "{self._name}" is damaged; verify() names the files')
        self._widen(like.blank)
        for number, (first, last) in enumerate(pairwise(like.starts)):
            if start <= first < last <= stop and self._can_link(like, number):
                self._flush(is_last=True)
                self._link(like.listing.parts[number], number)
            elif first < stop and start < last:
                for cells in like.slices(max(first, start), min(last, stop)):
                    self.add(cells)
        facts = like.marks.at(np.arange(start, stop)) if like.info.marks else {}
        self._facts.update({start + shift + at: fact for at, fact in facts.items()})

    def _widen(self, cells: Column) -> None:
        blank = slices.common_type(self._blank, cells) if len(self) else cells.sliced(0, 0)
        if len(self) and not slices.has_type_of(blank, self._blank):
            self._flush(is_last=True)
            earlier = self._so_far()
            self._start(blank)
            for each in earlier.slices():
                self.add(slices.in_type(each, blank))
        self._blank = blank

    @cached_property
    def _expected(self) -> dict[int, int]:
        """The number of each of `like`'s parts, by the row at which its cells may come again."""
        like = self._like
        if like is None or like.size <= packing.TINY_BYTES // 2:
            return {0: 0} if like and len(like) else {}
        rows = self._moved(np.array(like.starts[:-1], np.int64)).tolist()
        return dict(sorted((row, at % len(like.listing.parts)) for at, row in enumerate(rows) if row >= 0))

    def _flush(self, *, is_last: bool) -> None:
        """Store the waiting cells, but for a rest that later ones may join."""
        has_same_type = self._like and slices.has_type_of(self._like.blank, self._blank)
        edges = list(self._expected) if has_same_type else []
        while left := len(self._waiting) - self._used:
            totals, at = self._totals[self._used :], bisect_right(edges, self._stored)
            if self._like and at and edges[at - 1] == self._stored:
                part = self._like.listing.parts[number := self._expected[self._stored]]
                if left < part.rows and not is_last and totals[-1] - totals[0] <= 2 * part.size:
                    return
                if left >= part.rows and self._has_cells_of(self._like, number):
                    self._next(part.rows)
                    self._link(part, number)
                    continue
            count = min(left, edges[at] - self._stored) if at < len(edges) else left
            if totals[count] - totals[0] > packing.PART_BYTES * 3 // 2 or count > packing.PART_ROWS:
                fits = int(np.searchsorted(totals, totals[0] + packing.PART_BYTES, side="right")) - 1
                count = min(count, packing.PART_ROWS, max(1, fits))
            elif count == left and not is_last:
                return
            self._write(self._next(count), int(totals[count] - totals[0]))

    def _peek(self, count: int) -> Column:
        return slices.in_type(self._waiting.sliced(self._used, self._used + count), self._blank)

    def _next(self, count: int) -> Column:
        cells = self._peek(count)
        self._used += count
        if len(self) + count > digests.BLOCK:  # a shorter column is hashed at the end
            self._hasher.add(self._stored, cells)
        return cells

    def _has_cells_of(self, like: StoredColumn, number: int) -> bool:
        with suppress(*disk.DAMAGE):
            then = like.sliced(*like.starts[number : number + 2])
            return are_identical(then, self._peek(len(then))) and self._can_link(like, number)
        return False

    def _can_link(self, like: StoredColumn, number: int) -> bool:
        is_there = all(map(self._objects.is_there, like.listing.parts[number].files))
        return is_there and number not in self._links and slices.has_type_of(like.blank, self._blank)

    def _link(self, part: Part, number: int) -> None:
        self._parts.append(part)
        self._links[number] = self._stored
        self._stored += part.rows

    def _write(self, cells: Column, size: int) -> None:
        put = partial(put_part, self._objects, self._field, cells, size, is_key=self._is_key)
        if size < packing.PART_BYTES // 4:
            self._parts.append(put())
        else:
            for earlier in self._parts[-2 * _THREADS : 1 - 2 * _THREADS]:
                _ready(earlier)
            self._parts.append(self._pool.submit(put))
        self._stored += len(cells)

    def _so_far(self, marks: Mapping[int, Mark] | None = None) -> StoredColumn:
        blank, parts = self._blank, tuple(map(_ready, self._parts))
        listing = PartList(field=self._field, schema=schema_of(blank.array), pandas=blank.pandas, parts=parts)
        kind, encoding = blank.type_name, blank.encoding
        info = ColumnInfo(name=self._name, type=kind, encoding=encoding, digest="", checksum="")
        failed = {row: mark for row, mark in self._facts.items() if isinstance(mark, Failure)}
        info = with_marks(self._objects, info, {**self._facts, **(marks or {}), **failed})
        return StoredColumn.listed(listing.but(patches=tuple(self._patches())), info, self._objects.find)

    def _patches(self) -> Iterator[Patch]:
        """Those of the linked parts."""
        if self._like is None:
            return
        starts = self._like.starts
        for patch in self._like.listing.patches:
            owners = [bisect_right(starts, row) - 1 for row in patch.rows]
            owned = zip(patch.rows, owners, strict=True)
            rows = [row - starts[at] + self._links[at] if at in self._links else -1 for row, at in owned]
            if max(rows) >= 0:
                yield Patch(patch.cells, tuple(rows))

    def finish(self, marks: Mapping[int, Mark] | None = None) -> StoredColumn:
        """Store the rest. `marks` are set beside those that kept rows have."""
        like, everything = self._like, self._peek(len(self)) if not self._stored else None
        self._flush(is_last=True)
        if not self._parts:
            self._write(self._blank, 0)
        column = self._so_far(marks)
        if like and _is_same(column, like):
            files = {name: getattr(like.info, name) for name in ("digest", "checksum", "manifest", "parts")}
            return StoredColumn(column.info.but(**files), self._objects.find)
        if len(column) <= digests.BLOCK:
            cells = column.slices() if everything is None else [everything]
            digest = digests.digest_of_few(cells, column.blank)
        else:
            digest = self._long_digest(column)
        listing = packing.packed(self._objects, column, is_key=self._is_key)
        is_plain = not self._links or listing.parts[0] != column.listing.parts[0]
        is_plain |= bool(like and not like.info.parts and like.listing.pandas == listing.pandas)
        info = packing.with_listing(self._objects, column.info.but(digest=digest), listing, is_plain=is_plain)
        return StoredColumn(info, self._objects.find)

    def _long_digest(self, column: StoredColumn) -> str:
        """Blocks that were kept in their places are in the earlier digest, and are not read."""
        hashes, like = self._hasher.finish(len(column)), self._like
        missing = np.ones(digests.block_count(len(column)), bool)
        missing[list(hashes)] = False
        total = sum(hashes.values())
        if like and digests.is_sum(like.info.digest):
            kept = np.zeros(max(len(missing), digests.block_count(len(like))), bool)
            kept[: len(missing)] = missing & self._unmoved_blocks(column, like)
            others = ~kept[: digests.block_count(len(like))]
            if others.sum() < kept.sum():
                total += digests.total_of(like.blank, like.info.digest) - _sum_of(like, others)
                missing &= ~kept[: len(missing)]
        return digests.digest_of(column.blank, total + _sum_of(column, missing))

    def _unmoved_blocks(self, column: StoredColumn, like: StoredColumn) -> NDArray[np.bool_]:
        """Full blocks that lie wholly in linked parts which are where they were, with the same failures."""
        rows = np.zeros(digests.block_count(len(column)) * digests.BLOCK, bool)
        for number, start in self._links.items():
            rows[start : start + like.listing.parts[number].rows] = start == like.starts[number]
        rows[[row for row in column.failed.keys() ^ like.failed.keys() if row < len(rows)]] = False
        return np.asarray(rows.reshape(-1, digests.BLOCK).all(axis=1))


def _sum_of(column: StoredColumn, blocks: NDArray[np.bool_]) -> int:
    """The sum of the hashes of some of a column's blocks."""
    spans = ((a * digests.BLOCK, b * digests.BLOCK) for a, b, is_wanted in slices.runs(blocks) if is_wanted)
    return sum(digests.sum_of_blocks(column.slices(start, stop), start) for start, stop in spans)


def _ready(part: Part | Future[Part]) -> Part:
    return part if isinstance(part, Part) else part.result()


def _is_same(column: StoredColumn, like: StoredColumn) -> bool:
    now, then = column.listing, like.listing
    has_same_files = (now.parts, now.patches, now.pandas) == (then.parts, then.patches, then.pandas)
    return has_same_files and column.failed.keys() == like.failed.keys()


def put_slices(
    objects: Objects,
    name: str,
    given: Iterable[Column],
    like: StoredColumn | None = None,
    *,
    marks: Mapping[int, Mark] | None = None,
    is_key: bool = False,
) -> StoredColumn:
    with ColumnWriter(objects, name, like, is_key=is_key) as writer:
        for cells in given:
            writer.add(cells)
        return writer.finish(marks)


def patched(
    objects: Objects, column: StoredColumn, cells: Mapping[int, Any], facts: Mapping[int, Fact | None]
) -> StoredColumn:
    """`column` with these cells set, which are then no longer failed, and these marks set or removed."""
    touched = np.array(sorted({*cells, *facts}), np.int64)
    before = column.marks.at(touched)
    had_failed = {int(touched[at]) for at, fact in before.items() if isinstance(fact, Failure)}
    facts = {**dict.fromkeys(had_failed.intersection(cells)), **facts}
    info = with_marks_changed(objects, column.info, facts)
    marked = StoredColumn.listed(column.listing, info, objects.find)
    flipped = (row for row, fact in facts.items() if isinstance(fact, Failure) != (row in had_failed))
    if not (changed := {*cells, *flipped}):
        return StoredColumn(info, objects.find)
    patch = _patch(marked, cells) if column.size > packing.TINY_BYTES else None
    if patch is None:
        whole = (marked.whole().with_cells(cells) if cells else marked.whole()).but(failed=marked.failed)
        marks = {row: fact for row, fact in marked.marks.all().items() if isinstance(fact, Mark)}
        info = put_slices(objects, info.name, [whole], column, marks=marks).info
        info = info.but(builder=column.info.builder, former_names=column.info.former_names)
        return StoredColumn(info, objects.find)
    result = StoredColumn.listed(_with_patch(objects, column, *patch), info, objects.find)
    info = info.but(digest=_digest(column, result, np.union1d(list(changed), patch[0]).astype(np.int64)))
    info = packing.with_listing(objects, info, packing.packed(objects, result), is_plain=False)
    return StoredColumn(info, objects.find)


def _patch(column: StoredColumn, cells: Mapping[int, Any]) -> tuple[Rows, Column] | None:
    """The rows that change, and their cells. None if the column's type cannot hold them."""
    rows, blank = np.array(sorted(cells), np.int64), column.blank
    if not cells:
        return rows, blank
    if blank.encoding == "artifact":  # a new name may clash with any other
        after = (before := column.whole()).with_cells(cells)
        if not slices.has_type_of(after, blank):
            return None
        is_renamed = pc.not_equal(before.array, after.array).fill_null(False).to_numpy()
        return (rows := np.union1d(rows, np.flatnonzero(is_renamed))), after.take(rows)
    patch = column.take(rows).with_cells({at: cells[row] for at, row in enumerate(rows.tolist())})
    if slices.has_type_of(patch, blank):
        return rows, patch
    fits = slices.has_type_of(slices.common_type(blank, patch), blank)
    return (rows, slices.in_type(patch, blank)) if fits else None


def _with_patch(objects: Objects, column: StoredColumn, rows: Rows, cells: Column) -> PartList:
    """A small last patch is written again with the new cells, so that there are few files."""
    listing = packing.without_patches(column.listing, set(rows.tolist())).but(pandas=cells.pandas)
    if not len(rows):
        return listing
    patches = listing.patches
    if patches and patches[-1].cells.size <= packing.TINY_BYTES // 2:
        earlier = np.array([row for row in patches[-1].rows if row >= 0], np.int64)
        rows, cells = np.concatenate([earlier, rows]), slices.joined([column.take(earlier), cells])
        patches = patches[:-1]
    part = put_part(objects, listing.field, cells, int(slices.cell_sizes(cells).sum()))
    return listing.but(patches=(*patches, Patch(part, tuple(rows.tolist()))))


def _digest(before: StoredColumn, after: StoredColumn, rows: Rows) -> str:
    if len(after) <= digests.BLOCK:
        return digests.digest_of_few(after.slices(), after.blank)
    if not digests.is_sum(before.info.digest):
        return digests.digest_of(after.blank, digests.sum_of_blocks(after.slices()))
    blocks = np.bincount(rows // digests.BLOCK) > 0
    unchanged = digests.total_of(before.blank, before.info.digest) - _sum_of(before, blocks)
    return digests.digest_of(after.blank, unchanged + _sum_of(after, blocks))


class RowOrder:
    """New rows, as positions among some stored ones. -1 gives an empty row."""

    def __init__(self, rows: Rows, length: int) -> None:
        """Positions from `length` on are those of another table's rows, which follow."""
        self.rows, self.length = rows, length
        is_break = (np.diff(rows) != 1) | (rows[1:] == 0) | (rows[1:] == length)
        self._places = np.concatenate([[0], np.flatnonzero(is_break) + 1, [len(rows)]]) if len(rows) else rows
        self.identity = (length, self._places.tobytes(), rows[self._places[:-1]].tobytes())

    def whole_runs(self, starts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """The place, start and stop of each run of consecutive rows that has all of some part."""
        places = self._places[:-1]
        first = self.rows[places]
        last = first + np.diff(self._places)
        has_part = np.searchsorted(starts, first) + 1 < np.searchsorted(starts, last, side="right")
        return zip(*(each[has_part & (first >= 0)].tolist() for each in (places, first, last)), strict=True)


def taken(
    objects: Objects,
    column: StoredColumn,
    order: RowOrder,
    other: StoredColumn | None = None,
    *,
    is_key: bool = False,
) -> StoredColumn:
    """The cells and marks at some rows. A part that stays whole is linked unread, and no other is."""
    blank = slices.common_type(column.blank, other.blank) if other else column.blank

    def sides(rows: Rows) -> list[tuple[StoredColumn, Rows]]:
        own = (column, np.where(rows < order.length, rows, -1))
        return [own, (other, np.maximum(rows - order.length, -1))] if other else [own]

    def cells(rows: Rows) -> Column:
        both = [slices.in_type(side.take(at), blank) for side, at in sides(rows)]
        if len(both) == 1:
            return both[0]
        picks = positions(len(rows)) + len(rows) * (rows >= order.length)
        if blank.encoding != "artifact":
            return slices.joined(both).take(picks)
        files = [*both[0].values(), *both[1].values()]  # their names may clash, which this settles
        failed = {**both[0].failed, **{len(rows) + row: why for row, why in both[1].failed.items()}}
        return Column.of_artifacts([files[at] for at in picks]).but(failed=failures_at(failed, picks))

    def add(rows: Rows) -> None:
        for span in batches_of(sides(rows)):
            writer.add(cells(rows[span]))

    name, done = column.info.name, 0
    writer = ColumnWriter(objects, name, column, moved=lambda rows: np.full(len(rows), -1), is_key=is_key)
    with writer:
        writer.add(blank)
        if other and blank.encoding == "artifact":
            writer.add(cells(order.rows))
        else:
            for place, start, stop in order.whole_runs(column.starts):
                add(order.rows[done:place])
                writer.keep(start, stop)
                done = place + stop - start
            add(order.rows[done:])
        facts = (side.marks.at(at) for side, at in sides(order.rows) if side.info.marks)
        marks = {row: fact for each in facts for row, fact in each.items() if isinstance(fact, Mark)}
        return writer.finish(marks)
