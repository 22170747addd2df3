"""Take what is left of lost rows out of a column that no longer has them."""

from dataclasses import replace
from functools import cache
from itertools import chain

import numpy as np
import pyarrow.parquet as pq

from tablevault.store import packing
from tablevault.store.column_writer import put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.marks import Fact, Mark
from tablevault.store.objects import Objects
from tablevault.store.parquet import readable
from tablevault.store.parts import Patch, own_files, put_part
from tablevault.store.records import ColumnInfo
from tablevault.store.tombstones import key_part
from tablevault.values import slices
from tablevault.values.column import positions
from tablevault.values.dtypes import categories, without_categories
from tablevault.values.plain import Failure, FailureKind
from tablevault.writes.forget.deciding.plan import Plan

FORGOTTEN = Failure(
    "erased, as it was made from a forgotten row; refresh makes it again", FailureKind.NOT_MADE
)
_UNQUOTED = "it reads a cell that was erased by forget; refresh makes it again"


class ColumnScrubber:
    """Instances share columns, so each is worked out once."""

    def __init__(self, plan: Plan, objects: Objects) -> None:
        self._plan, self._objects = plan, objects
        self._done: dict[tuple[str, ...], ColumnInfo] = {}
        self._hint = cache(self._read_hint)

    def scrubbed(self, info: ColumnInfo, *, is_key: bool) -> ColumnInfo:
        if (files := tuple(own_files(info))) not in self._done:
            column = StoredColumn(info, self._objects.find)
            if unused := self._unused_categories(column):
                hint = without_categories(column.blank.pandas, lambda each: key_part(each) in unused)
                cells = (replace(each, pandas=hint) for each in chain([column.blank], column.slices()))
                marks = {row: fact for row, fact in column.marks.all().items() if isinstance(fact, Mark)}
                column = put_slices(self._objects, info.name, cells, marks=marks, is_key=is_key)
            self._done[files] = self._without_dead_patches(column)
        return self._done[files].but(name=info.name)

    def marks_changed(self, column: StoredColumn) -> dict[int, Fact | None]:
        """Those that quote a lost row, or name a lost correction."""
        changes: dict[int, Fact | None] = {}
        for row, fact in column.marks.all().items():
            if isinstance(fact, Mark):
                changes |= {row: None} if fact.note in self._plan.corrections else {}
            elif fact.is_inherited and self._plan.quotes.in_error(fact.cause):
                changes[row] = Failure(_UNQUOTED, fact.kind)
        return changes

    def _read_hint(self, checksum: str) -> str:
        with readable(path := self._objects.find(checksum)):
            return str((pq.read_schema(path).field(0).metadata or {}).get(b"tablevault.pandas", b"").decode())

    def _unused_categories(self, column: StoredColumn) -> set[str]:
        """The lost values that its list, or any of its files, still names as a category."""
        hints = {column.blank.pandas}
        if column.info.parts:
            hints |= {self._hint(part.file) for part in column.listing.pieces}
        named = {key_part(each) for hint in hints for each in categories(hint)}
        unused = {text for text in named if self._plan.quotes.has_value(text)}
        for rows in column.batches(positions(len(column))) if unused else ():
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
