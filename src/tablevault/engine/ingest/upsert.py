"""Compare incoming rows with a table's, and merge them: earlier rows keep their places, new ones follow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store.column_writer import ColumnWriter, RowOrder, patched, taken
from tablevault.store.columns import StoredColumn, batches_of
from tablevault.store.objects import Objects
from tablevault.values import hashing
from tablevault.values.column import AnyColumn, Column, Rows, positions
from tablevault.values.equality import differing_cells
from tablevault.values.keys import find_rows
from tablevault.values.records import Record

Mask = NDArray[np.bool_]
Columns = Mapping[str, StoredColumn]
_ODD = np.uint64(0x9E3779B97F4A7C15)


def differing(old: StoredColumn, then: Rows, new: StoredColumn, now: Rows) -> Mask:
    """For pairs of rows. Cells that lie in the same place of the same file are not read."""
    differs = np.zeros(len(then), bool)
    for span in batches_of([(old, then), (new, now)]):
        if old.identity(then[span]) != new.identity(now[span]):
            differs[span] = differing_cells(old.take(then[span]), new.take(now[span]))
    return differs


def same_rows(old: Columns, then: Rows, new: Columns, now: Rows) -> Mask:
    """A column that only one side has counts as null on the other."""
    same = np.ones(len(then), bool)
    for name in {**old, **new}:
        left = np.flatnonzero(same)
        if name in old and name in new:
            same[left] = ~differing(old[name], then[left], new[name], now[left])
        else:
            same[left] = old[name].nulls()[then[left]] if name in old else new[name].nulls()[now[left]]
    return same


def match_by_content(old: Columns, new: Columns) -> Rows:
    """With no key: for each new row, an old one with the same cells, or -1. None is matched twice."""
    before, after = (len(next(iter(each.values()), ())) for each in (old, new))
    found, both = np.full(after, -1, np.int64), positions(min(before, after))
    if not (names := [name for name in new if name in old]):
        return found
    old, new = ({name: each[name] for name in names} for each in (old, new))
    unmoved = both[same_rows(old, both, new, both)]
    found[unmoved] = unmoved
    then, now = np.delete(positions(before), unmoved), np.flatnonzero(found < 0)
    if len(then) and len(now):
        hashes = [row_hashes(list(each.values()), rows) for each, rows in ((old, then), (new, now))]
        found[now] = np.append(then, -1)[find_rows(hashes[:1], hashes[1:])]
    return found


def row_hashes(columns: Sequence[AnyColumn], rows: Rows) -> Column:
    """One for each row. Equal rows are told apart by how many came before."""
    total = np.zeros(len(rows), np.uint64)
    for column in columns:
        parts = [hashing.digest_each((each,) for each in column.tokens(run)) for run in column.batches(rows)]
        if parts:
            total = total * _ODD + np.ascontiguousarray(np.concatenate(parts)[:, :8]).view(np.uint64).ravel()
    ranks = pd.Series(total).groupby(total, sort=False).cumcount().to_numpy(np.uint64)
    return Column(pa.chunked_array([(total * _ODD + ranks).view(np.int64)]))


MOST_PATCHED = 256
"""If more cells of a column change, the parts that have them are written again."""


class Merge(Record, frozen=True):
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
    fails = np.isin(merge.replacing, list(new.failed)).any()
    if len(merge.places) > MOST_PATCHED or old.blank.encoding == "artifact" or fails:
        return taken(objects, old, RowOrder(merge.order(), len(old)), new, is_key=is_key)
    with ColumnWriter(objects, old.info.name, old, is_key=is_key) as writer:
        writer.keep(0, len(old))
        if len(merge.added):
            for rows in new.batches(merge.added):
                writer.add(new.take(rows))
        column = writer.finish()
    if not len(merge.places):
        return column
    cells = dict(zip(merge.places.tolist(), new.values(merge.replacing), strict=True))
    return patched(objects, column, cells, dict.fromkeys(cells) if column.info.marks else {})
