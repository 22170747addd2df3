"""Set a few cells of a stored column, or take some of its rows, without writing the rest again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tablevault.store import packing
from tablevault.store.column_writer import ColumnWriter, put_slices, sum_of
from tablevault.store.columns import StoredColumn
from tablevault.store.marks import Fact, Mark, with_marks_changed
from tablevault.store.objects import Objects
from tablevault.store.parts import PartList, Patch, put_part
from tablevault.store.scanning import batches_of
from tablevault.values import digests, slices
from tablevault.values.column import Column, Rows, failures_at, positions
from tablevault.values.plain import Failure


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
    changed = {*cells, *flipped}
    if not changed:
        return StoredColumn(info, objects.find)
    patch = _patch(marked, cells) if column.size > packing.TINY_BYTES else None
    if patch is None:
        whole = replace(marked.whole().with_cells(cells) if cells else marked.whole(), failed=marked.failed)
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
    unchanged = digests.total_of(before.blank, before.info.digest) - sum_of(before, blocks)
    return digests.digest_of(after.blank, unchanged + sum_of(after, blocks))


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
        return replace(Column.of_artifacts([files[at] for at in picks]), failed=failures_at(failed, picks))

    def add(rows: Rows) -> None:
        for span in batches_of(sides(rows)):
            writer.add(cells(rows[span]))

    name, done = column.info.name, 0
    with ColumnWriter(
        objects, name, column, moved=lambda rows: np.full(len(rows), -1), is_key=is_key
    ) as writer:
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
