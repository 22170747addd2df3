"""The rule for merging rows: earlier ones keep their places, with any new cells, and new rows follow."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tablevault.engine.ingest.lining_up import fitted, nulls
from tablevault.store.column_writer import ColumnWriter, put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.objects import Objects
from tablevault.store.patching import RowOrder, patched, taken
from tablevault.values import slices
from tablevault.values.column import Column, Rows, positions

MOST_PATCHED = 256
"""If more cells of a column change, the parts that have them are written again."""


@dataclass(frozen=True)
class Merge:
    """Incoming rows, by their positions, that go into `earlier` rows."""

    earlier: int
    places: Rows
    """The earlier rows that get new cells, in order."""
    replacing: Rows
    """The incoming row for each of those."""
    added: Rows
    """The incoming rows that follow. -1 gives null."""

    @staticmethod
    def of(earlier: int, found: Rows, rows: Rows, replaces: Any = True) -> "Merge":
        """`found` is the earlier place of each of `rows`, or -1. `replaces` may be a mask over them."""
        hits = np.flatnonzero((found >= 0) & replaces)
        hits = hits[np.argsort(found[hits])]
        return Merge(earlier, found[hits], rows[hits], rows[found < 0])

    def order(self) -> Rows:
        """Each merged row's position among the earlier rows followed by the incoming ones, or -1."""
        order = positions(self.earlier + len(self.added))
        for places, rows in ((self.places, self.replacing), (slice(self.earlier, None), self.added)):
            order[places] = np.where(rows < 0, -1, self.earlier + rows)
        return order


def merged(
    objects: Objects, old: StoredColumn, new: StoredColumn, merge: Merge, *, is_key: bool = False
) -> StoredColumn:
    """For two columns of one type. Parts in which no cell changes are linked without being read."""
    if not len(merge.places) and not len(merge.added):
        return old
    if len(merge.places) > MOST_PATCHED or old.blank.encoding == "artifact":
        return taken(objects, old, RowOrder(merge.order(), len(old)), new, is_key=is_key)
    with ColumnWriter(objects, old.info.name, old, is_key=is_key) as writer:
        writer.keep(0, len(old))
        for rows in new.batches(merge.added) if len(merge.added) else ():
            writer.add(new.take(rows))
        column = writer.finish()
    if not len(merge.places):
        return column
    cells = dict(zip(merge.places.tolist(), new.values(merge.replacing), strict=True))
    return patched(objects, column, cells, dict.fromkeys(cells) if column.info.marks else {})


def in_type(
    objects: Objects, name: str, old: StoredColumn | None, blank: Column, count: int, *, is_key: bool
) -> StoredColumn:
    """A column of the table in the type that it is to have; all null, if the table lacks it."""
    if old and slices.has_type_of(old.blank, blank):
        return old
    cells = (fitted(each, blank, name, "the table") for each in old.slices()) if old else nulls(blank, count)
    return put_slices(objects, name, chain([blank], cells), is_key=is_key)
