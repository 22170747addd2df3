"""The rule for merging rows: earlier ones keep their places, with any new cells, and new rows follow."""

from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from tablevault.engine.ingest.lining_up import fitted, nulls
from tablevault.errors import FormatError
from tablevault.store.column_writer import ColumnWriter, put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.corrections import find_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import Fact, Mark
from tablevault.store.objects import Objects
from tablevault.store.patching import patched
from tablevault.values import slices, tagged
from tablevault.values.column import Column, Rows, failures_at, positions
from tablevault.values.plain import Artifact, Failure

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

    def order(self, incoming: int) -> Rows:
        """Each merged row's position among the `incoming` rows followed by the earlier ones."""
        order = np.concatenate([incoming + positions(self.earlier), self.added])
        order[self.places] = self.replacing
        return order


def merged(
    objects: Objects, name: str, old: StoredColumn, new: StoredColumn, merge: Merge, *, is_key: bool = False
) -> StoredColumn:
    """For two columns of one type. Parts in which no cell changes are linked without being read."""
    if not len(merge.places) and not len(merge.added):
        return old
    if old.blank.encoding == "artifact":
        return _merged_artifacts(objects, name, old, new, merge)
    is_few = len(merge.places) <= MOST_PATCHED
    with ColumnWriter(objects, name, old, is_key=is_key) as writer:
        for start, stop in [(0, len(old))] if is_few else pairwise(old.starts):
            first, last = (0, 0) if is_few else np.searchsorted(merge.places, [start, stop]).tolist()
            if first == last:
                writer.keep(start, stop)
                continue
            part = Merge(
                stop - start, merge.places[first:last] - start, positions(last - first), positions(0)
            )
            both = slices.joined([new.take(merge.replacing[first:last]), old.sliced(start, stop)])
            writer.add(both.take(part.order(last - first)))
        for rows in new.batches(merge.added) if len(merge.added) else ():
            writer.add(new.take(rows))
        column = writer.finish()
    if not is_few or not len(merge.places):
        return column
    cells = dict(zip(merge.places.tolist(), new.values(merge.replacing), strict=True))
    return patched(objects, column, cells, dict.fromkeys(cells) if column.info.marks else {})


def _merged_artifacts(
    objects: Objects, name: str, old: StoredColumn, new: StoredColumn, merge: Merge
) -> StoredColumn:
    """A new file's name may clash with any other's, so all names are looked at. No file is."""
    order, given, had = merge.order(len(new)), new.whole(), old.whole()
    both = [*given.values(), *had.values(), None]
    failed = {**given.failed, **{len(new) + row: why for row, why in had.failed.items()}}
    column = Column.of_artifacts([both[row] for row in order.tolist()])
    return put_slices(objects, name, [replace(column, failed=failures_at(failed, order))], old)


def in_type(
    objects: Objects, name: str, old: StoredColumn | None, blank: Column, count: int, *, is_key: bool
) -> StoredColumn:
    """A column of the table in the type that it is to have; all null, if the table lacks it."""
    if old and slices.has_type_of(old.blank, blank):
        return old
    cells = (fitted(each, blank, name, "the table") for each in old.slices()) if old else nulls(blank, count)
    return put_slices(objects, name, chain([blank], cells), is_key=is_key)


def as_ingested(objects: Objects, previous: Instance, name: str) -> StoredColumn:
    """A column without its corrections, which are then checked against the merged rows as against any."""
    if (column := previous.lend(objects, name)) is None:
        raise FormatError(
            f'instance {previous.info.id} of "{previous.table.name}" is damaged; verify() names the files'
        )
    marks = {
        r: each for r, each in column.marks.all().items() if isinstance(each, Mark) and each.is_correction
    }
    if not marks:
        return column
    held = {row: mark.note for row, mark in marks.items() if mark.state == "corrected"}
    found = find_corrections(previous.layout, previous.table, list(held.values()))
    cells: dict[int, Any] = {}
    facts: dict[int, Fact | None] = dict.fromkeys(marks)
    for row, correction in ((row, found[note]) for row, note in held.items()):
        value = tagged.decode(correction.replaced.encode())
        if type(value) is not Artifact or objects.adopt(value.checksum):
            cells[row], facts[row] = value, Failure(correction.failure) if correction.failure else None
    return patched(objects, column, cells, facts)
