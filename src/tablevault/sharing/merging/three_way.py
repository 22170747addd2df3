"""Merge the rows that two sides have ingested or written: three ways, by key."""

from collections.abc import Collection, Sequence
from functools import partial

import msgspec
import numpy as np

from tablevault.engine.ingest import upsert
from tablevault.sharing.merging.shapes import MergeSide, give_one_type, is_key, renames
from tablevault.store.arrivals import (
    Delivery,
)
from tablevault.store.building import InstanceBuilder
from tablevault.store.column_writer import RowOrder, taken
from tablevault.store.instances import Instance
from tablevault.store.marks import Fact, Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.records import SELF
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import find_rows
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.corrections.following import follow_corrections
from tablevault.writes.external import new_external
from tablevault.writes.protocol import Operation


def merge_rows(
    base: Instance | None, ours: Instance, theirs: Instance, since: Collection[str], operation: Operation
) -> Edit:
    """Their rows, with what this side added, changed and removed. In a clash, their row holds.

    `since` has the operations that either side made after `base`, which tell as much if that is deleted.
    """
    return _RowMerge(operation, base, ours, theirs, since).run()


class _RowMerge:
    def __init__(
        self,
        operation: Operation,
        base: Instance | None,
        ours: Instance,
        theirs: Instance,
        since: Collection[str],
    ) -> None:
        def side(instance: Instance) -> MergeSide:
            return MergeSide(operation.store, InstanceBuilder.copy_of(operation.workspace, instance))

        self._catalog, self._since, self._edit = operation.store.catalog, since, Edit(operation, ours)
        self._mine, self._other = MergeSide(operation.store, self._edit), side(theirs)
        self._before, self._base = (
            base.info if base else None,
            side(base) if base and not base.archived else None,
        )
        self._sides = [each for each in (self._mine, self._other, self._base) if each]
        self._conflicts: list[str] = []

    def run(self) -> Edit:
        edit, mine, other = self._edit, self._mine, self._other
        had, key_then = self._follow_renames()
        for name in give_one_type(self._before, self._base, [other, mine]):
            self._conflicts.append(f'the sides gave "{name}" types that cannot be made one, so it has both')
        key = mine.key if other.key == key_then else other.key
        # Rows are matched by the key that the side which kept it wrote them with.
        usable = (
            each
            for each in (key_then, key, mine.key)
            if each and all(s.key == each or s.has_key(each) for s in (mine, other))
        )
        by = next(usable, ())
        there = self._match(by)
        self._share_new_columns(had, by)
        order, clashes = self._decide(by, there)
        self._lay_out(self._columns(had))
        edit.take_rows(order, other.copy)
        self._set_key(key, by, key_then)
        follow_corrections(edit)
        self._mark_disputes(order, there, clashes)
        edit.corrected.clear()  # the calls of both sides were made with these verdicts in place
        places = f"The sides' own rows are in {mine.instance.info.id} and {other.instance.info.id}"
        notes = [Note(NoteKind.CONFLICT, f"{text}. {places}") for text in self._conflicts]
        edit.info = edit.info.with_notes([*self._open_conflicts(), *notes])
        edit.update(description=f"merged with {other.instance.info.id}")
        return edit

    def _follow_renames(self) -> tuple[list[str], tuple[str, ...] | None]:
        """Gives the columns and the key of the base, under their new names."""
        if (before := self._before) is None:
            return [], None
        names = renames(before, self._mine, self._base or self._other)
        names |= renames(before, self._other, self._base or self._mine)
        for side in self._sides:
            side.rename(names)
        return [names.get(n, n) for n in before.columns], tuple(names.get(n, n) for n in before.primary_key)

    def _in_base(self, side: MergeSide, key: Sequence[str]) -> Rows:
        base = self._base
        if base is None:
            return np.full(side.length, -1, np.int64)
        return side.places_in(base, key if base.key == key or base.has_key(key) else ())

    def _match(self, key: Sequence[str]) -> Rows:
        """Where each of our rows is among theirs. With no key, rows that both appended are different ones."""
        mine, other = self._mine, self._other
        if key:
            return mine.places_in(other, key)
        there, free = np.full(mine.length, -1, np.int64), []
        if self._base:
            places = np.full(self._base.length + 1, -1, np.int64)
            places[self._in_base(other, ())] = positions(other.length)
            there = np.append(places[:-1], -1)[self._in_base(mine, ())]
        for side, twin in ((mine, other), (other, mine)):
            is_appended = side.came_by(partial(self._is_own_append, twin))
            free.append(np.flatnonzero((self._in_base(side, ()) < 0) & ~is_appended))
        if names := [name for name in mine.columns if name in other.columns]:
            own, theirs = (
                upsert.row_hashes([s.columns[n] for n in names], rows)
                for s, rows in zip((mine, other), free, strict=True)
            )
            there[free[0]] = np.append(free[1], -1)[find_rows([theirs], [own])]
        return there

    def _is_own_append(self, other: MergeSide, delivery: Delivery) -> bool:
        """In one vault, it would have added its rows whatever the other side had written."""
        operation = self._catalog.operation(delivery.operation) if delivery.operation in self._since else None
        is_repeat = delivery.checksum and any(
            each.checksum == delivery.checksum and delivery.is_same_file(each) for each in other.deliveries
        )
        return bool(operation and operation.arguments.get("mode") == "append" and not is_repeat)

    def _share_new_columns(self, had: Collection[str], key: Sequence[str]) -> None:
        """A column that one side added is no change to its rows, so the others get its cells."""
        mine, other, objects = self._mine, self._other, self._edit.objects
        for giver, taker in ((mine, other), (other, mine)):
            for name in [name for name in giver.columns if name not in had and name not in taker.columns]:
                for side in filter(None, (taker, self._base)):
                    by = key if side.key == key or side.has_key(key) else ()
                    order = RowOrder(side.places_in(giver, by), giver.length)
                    side.columns[name], side.is_reshaped = taken(objects, giver.columns[name], order), True

    def _changed(self, side: MergeSide, key: Sequence[str]) -> upsert.Mask:
        if self._base is None:
            return side.came_by(lambda each: self._before is None or each.operation in self._since)
        return self._differs(side, self._base, self._in_base(side, key))

    def _differs(self, side: MergeSide, other: MergeSide, places: Rows) -> upsert.Mask:
        """In the columns that both have."""
        differs, rows = np.ones(side.length, bool), np.flatnonzero(places >= 0)
        one, two = (
            {n: c for n, c in a.columns.items() if n in b.columns} for a, b in ((other, side), (side, other))
        )
        differs[rows] = ~upsert.same_rows(one, places[rows], two, rows)
        return differs

    def _decide(self, key: Sequence[str], there: Rows) -> tuple[Rows, Rows]:
        """The merged rows, as positions among ours followed by theirs; and their rows that won a clash."""
        mine, other = self._mine, self._other
        we_changed, they_changed = self._changed(mine, key), self._changed(other, key)
        is_contested, differs = np.append(they_changed, False)[there], self._differs(mine, other, there)
        is_ours = ~differs | (we_changed & ~is_contested)
        order, kept = mine.length + positions(other.length), they_changed.copy()
        order[there[is_ours & (there >= 0)]] = np.flatnonzero(is_ours & (there >= 0))
        kept[there[there >= 0]] = True
        added = np.flatnonzero(is_ours & (there < 0))
        return np.concatenate([order[kept], added]), there[differs & we_changed & is_contested]

    def _columns(self, had: Collection[str]) -> list[str]:
        """One that a side dropped goes, unless it may have been renamed and the other has written to it."""
        mine, other = self._mine, self._other
        first, second = (
            (mine, other)
            if list(other.instance.info.columns) == list(self._before.columns if self._before else ())
            else (other, mine)
        )
        names = list({**first.columns, **second.columns})
        dropped = [
            name for name in had if name in names and not (name in mine.columns and name in other.columns)
        ]
        for side, twin in ((mine, other), (other, mine)):
            has_new = any(name not in had for name in side.instance.info.columns if name in names)
            lacking = [name for name in dropped if name not in side.columns]
            if lacking and has_new and self._changed(twin, twin.key).any():
                self._conflicts.append(
                    f"one side put other columns in place of {', '.join(lacking)}, "
                    "to which the other wrote, so all are kept"
                )
                dropped = [name for name in dropped if name not in lacking]
        return [name for name in names if name not in dropped]

    def _lay_out(self, names: Sequence[str]) -> None:
        """Give our copy these columns. It keeps its builders only if they would make both sides' rows."""
        edit, sides = self._edit, (self._mine, self._other)
        own, theirs = ([(each.columns, side.key) for each in side.instance.info.builders] for side in sides)
        is_plain = not own or own != theirs or any(side.is_reshaped for side in sides)
        edit.update(origin=edit.base.info.id, edited=False, unedited=None, revision=msgspec.UNSET)
        for side in sides if is_plain else ():
            info = side.copy.info
            copies = tuple(edge for edge in info.lineage if edge.builder is None and edge.table != SELF)
            plain = new_external(edit.base.table, side.length, ())
            side.copy.info = plain.but(
                version=info.version, origin=info.origin, arrivals=info.arrivals, lineage=copies
            )
            side.copy.set_columns(side.columns)
        edit.set_columns(
            {name: Column.of([None] * edit.info.rows) for name in names if name not in edit.info.columns}
        )
        edit.keep_columns(names)

    def _set_key(
        self, key: tuple[str, ...], matched_by: tuple[str, ...], was: tuple[str, ...] | None
    ) -> None:
        edit, keys = self._edit, {self._mine.key, self._other.key}
        fits = set(key) <= edit.info.columns.keys() and (
            not key or key == matched_by or is_key([edit.stored(n) for n in key])
        )
        if not fits:
            self._conflicts.append(
                f"the new primary key ({', '.join(key)}) does not tell both sides' rows apart"
            )
        elif len(keys) > 1 and was not in keys:
            self._conflicts.append("each side chose another primary key, and that of the first pushed holds")
        edit.update(
            primary_key=key if fits else matched_by if set(matched_by) <= edit.info.columns.keys() else ()
        )

    def _mark_disputes(self, order: Rows, there: Rows, clashes: Rows) -> None:
        """An earlier dispute stays, unless the base had it and one side has settled it."""
        mine, other, edit = self._mine, self._other, self._edit
        if not edit.info.primary_key or not (len(clashes) or mine.disputes or other.disputes):
            return
        merged = np.full(mine.length + other.length + 1, -1, np.int64)
        merged[order] = positions(len(order))
        pairs = np.flatnonzero(there >= 0)
        merged[pairs] = merged[mine.length + there[pairs]] = np.maximum(
            merged[pairs], merged[mine.length + there[pairs]]
        )
        own, theirs = (
            {int(merged[start + row]): mark for row, mark in side.disputes.items()}
            for side, start in ((mine, 0), (other, mine.length))
        )
        earlier = set(self._base.disputes.values()) if self._base else set()
        marks: dict[int, Fact | None] = {
            row: mark
            for row, mark in (own | theirs).items()
            if mark not in earlier or (row in own and row in theirs)
        }
        marks |= dict.fromkeys(
            merged[mine.length + clashes].tolist(), Mark("disputed", mine.instance.info.id)
        )
        marks.pop(-1, None)
        edit.set_cells(edit.info.primary_key[0], {}, marks)

    def _open_conflicts(self) -> list[Note]:
        """Likewise for the conflicts that are about the whole table."""
        own, theirs = (
            [n for n in s.instance.info.typed_notes if n.kind is NoteKind.CONFLICT]
            for s in (self._mine, self._other)
        )
        earlier = self._before.typed_notes if self._before else ()
        return [n for n in dict.fromkeys([*theirs, *own]) if n not in earlier or (n in own and n in theirs)]
