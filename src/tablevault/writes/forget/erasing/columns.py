"""Write a column again without its lost cells. Parts that hold none of them are shared as they are."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq

from tablevault.store import packing
from tablevault.store.column_writer import ColumnWriter
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.marks import Fact, Mark, with_marks
from tablevault.store.objects import Objects
from tablevault.store.parquet import readable
from tablevault.store.parts import Patch, put_part
from tablevault.store.records import ColumnInfo
from tablevault.store.tombstones import key_part
from tablevault.values import slices
from tablevault.values.column import Column, Rows, positions
from tablevault.values.dtypes import categories, without_categories
from tablevault.values.plain import Failure, FailureKind
from tablevault.writes.forget.deciding.losses import Loss
from tablevault.writes.forget.deciding.plan import Plan

FORGOTTEN = Failure(
    "erased, as it was made from a forgotten row; refresh makes it again", FailureKind.NOT_MADE
)
_UNQUOTED = "it reads a cell that was erased by forget; refresh makes it again"


class ColumnEraser:
    """Instances share columns, so each is worked out once."""

    def __init__(self, plan: Plan, objects: Objects) -> None:
        self._plan, self._objects = plan, objects
        self._done: dict[tuple[object, ...], ColumnInfo] = {}
        self._hint = cache(self._read_hint)

    def without_loss(self, instance: Instance, info: ColumnInfo, loss: Loss) -> ColumnInfo:
        erased, is_key = loss.failed([info.name]), info.name in instance.info.primary_key
        state = (info.checksum, info.manifest, info.marks, is_key, loss.dropped.tobytes(), erased.tobytes())
        if state not in self._done:
            instance.require_linked(self._objects, [info])
            self._done[state] = self._rewritten(StoredColumn(info, self._objects.find), loss, erased, is_key)
        kept = ("name", "builder", "folder", "former_names")
        return self._done[state].but(**{name: getattr(info, name) for name in kept})

    def _rewritten(self, column: StoredColumn, loss: Loss, erased: Rows, is_key: bool) -> ColumnInfo:
        result, lost = column, np.union1d(loss.dropped, erased)
        unused = self._unused_categories(column, lost)
        if len(lost) or unused:
            hint = without_categories(column.blank.pandas, lambda each: key_part(each) in unused)
            like = None if unused else column
            with ColumnWriter(
                self._objects,
                column.info.name,
                like,
                moved=lambda rows: np.full(len(rows), -1),
                is_key=is_key,
            ) as writer:
                writer.add(replace(column.blank, pandas=hint))
                spans = list(pairwise(column.starts))
                is_hit = np.diff(np.searchsorted(lost, column.starts)) > 0
                for first, last, holds in slices.runs(is_hit | bool(unused)):
                    start, stop = spans[first][0], spans[last - 1][1]
                    if not holds:
                        writer.keep(start, stop)
                    for cells in _kept_cells(column, start, stop, loss.dropped, erased) if holds else ():
                        writer.add(replace(cells, pandas=hint))
                result = writer.finish()
        info = self._without_dead_patches(result)
        facts = self._facts(column, loss.dropped, erased)
        return (
            info
            if not len(lost) and facts == column.marks.all() and result is column
            else with_marks(self._objects, info, facts)
        )

    def _facts(self, column: StoredColumn, dropped: Rows, erased: Rows) -> dict[int, Fact]:
        facts: dict[int, Fact] = {}
        for row, fact in column.marks.all().items():
            if isinstance(fact, Failure) and fact.is_inherited and self._plan.quotes.in_error(fact.cause):
                facts[row] = Failure(_UNQUOTED, fact.kind)
            elif not (isinstance(fact, Mark) and fact.note in self._plan.corrections):
                facts[row] = fact
        facts |= dict.fromkeys(erased.tolist(), FORGOTTEN)
        rows = np.setdiff1d(np.fromiter(facts, np.int64, len(facts)), dropped)
        moved = rows - np.searchsorted(dropped, rows)
        return {now: facts[then] for then, now in zip(rows.tolist(), moved.tolist(), strict=True)}

    def _read_hint(self, checksum: str) -> str:
        with readable(path := self._objects.find(checksum)):
            return str((pq.read_schema(path).field(0).metadata or {}).get(b"tablevault.pandas", b"").decode())

    def _unused_categories(self, column: StoredColumn, lost: Rows) -> set[str]:
        """The lost values that its list, or any of its files, still names as a category."""
        hints = {column.blank.pandas}
        if column.info.parts:
            hints |= {self._hint(part.file) for part in column.listing.pieces}
        named = {key_part(each) for hint in hints for each in categories(hint)}
        unused = {text for text in named if self._plan.quotes.has_value(text)}
        for rows in column.batches(np.setdiff1d(positions(len(column)), lost)) if unused else ():
            unused.difference_update(map(key_part, column.values(rows)))
        return unused

    def _without_dead_patches(self, column: StoredColumn) -> ColumnInfo:
        """A patch's file may still have the cells of rows that it no longer counts for."""
        if not column.info.parts or all(min(each.rows) >= 0 for each in column.listing.patches):
            return column.info

        def live(patch: Patch) -> Patch:
            if len(rows := [row for row in patch.rows if row >= 0]) == len(patch.rows):
                return patch
            cells = column.take(np.array(rows, np.int64))
            size = int(slices.cell_sizes(cells).sum())
            return Patch(put_part(self._objects, column.listing.field, cells, size), tuple(rows))

        listing = column.listing.but(patches=tuple(map(live, column.listing.patches)))
        return packing.with_listing(self._objects, column.info, listing, is_plain=False)


def _kept_cells(column: StoredColumn, start: int, stop: int, dropped: Rows, erased: Rows) -> Iterator[Column]:
    for cells in column.slices(start, stop):
        rows = np.arange(start, start + len(cells))
        places = np.flatnonzero(~np.isin(rows, dropped))
        is_erased = np.isin(rows[places], erased)
        kept = cells.take(np.where(is_erased, -1, places))
        start += len(cells)
        if len(kept):
            yield replace(
                kept, failed={**kept.failed, **dict.fromkeys(np.flatnonzero(is_erased).tolist(), FORGOTTEN)}
            )
