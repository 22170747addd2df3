"""Merge the rows that two sides have ingested or written: three ways, by key.

The sides first get the same columns, types and key, as the side that changed those has them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import product

import msgspec
import numpy as np

from tablevault.engine.ingest import upsert
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.provenance.computed import without_verdicts
from tablevault.store.arrivals import Delivery, earlier_deliveries, earlier_numbers, recorded_arrivals
from tablevault.store.building import InstanceBuilder
from tablevault.store.column_writer import RowOrder, put_slices, taken
from tablevault.store.columns import StoredColumn
from tablevault.store.disputes import conflict_notes, disputes, settled
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.records import SELF, InstanceInfo
from tablevault.store.store import Store
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import Groups, find_rows
from tablevault.values.plain import UnstorableError
from tablevault.values.slices import has_type_of
from tablevault.writes.corrections.editing import Edit, follow_corrections
from tablevault.writes.external import new_external
from tablevault.writes.protocol import Operation


class MergeSide:
    """One instance's rows, without their corrections."""

    def __init__(self, store: Store, copy: InstanceBuilder) -> None:
        assert copy.base is not None
        self.instance, self.copy, self.key = copy.base, copy, copy.info.primary_key
        self.length = copy.info.rows
        self.columns = {name: without_verdicts(copy.objects, copy.base, name) for name in copy.info.columns}
        self.disputes: dict[int, Mark] = disputes(self.columns[self.key[0]]) if self.key else {}
        for name, column in self.columns.items():
            self.columns[name] = settled(copy.objects, column, self.disputes)
            copy.replace_column(self.columns[name].info.but(name=name))
        self.deliveries = earlier_deliveries(store.catalog, copy.base)
        copy.update(arrivals=recorded_arrivals(store.catalog, copy.base, copy.objects))
        self.is_reshaped = False

    def came_by(self, test: Callable[[Delivery], bool]) -> upsert.Mask:
        """For each row, whether the write that brought it passes a test. One added by hand does."""
        passes = np.array([*map(test, self.deliveries), True], bool)
        return passes[earlier_numbers(self.instance, positions(self.length))]

    def has_key(self, names: Sequence[str]) -> bool:
        return bool(names) and set(names) <= self.columns.keys() and is_key([self.columns[n] for n in names])

    def fits(self, key: Sequence[str]) -> bool:
        return self.key == key or self.has_key(key)

    def places_in(self, other: "MergeSide", key: Sequence[str], there: Sequence[str] = ()) -> Rows:
        """Where each row is there, or -1. With no key, a row is known by its cells."""
        if not self.length or not other.length:
            return np.full(self.length, -1, np.int64)
        if not key:
            return upsert.match_by_content(other.columns, self.columns)
        return find_rows([other.columns[n] for n in there or key], [self.columns[n].whole() for n in key])

    def rename(self, names: Mapping[str, str]) -> None:
        self.is_reshaped |= not names.keys().isdisjoint(self.columns)
        self.columns = {names.get(name, name): column for name, column in self.columns.items()}
        self.key = tuple(names.get(name, name) for name in self.key)

    def convert(self, name: str, blank: Column) -> bool:
        """Give a column another type, if all its cells fit that."""
        column = self.columns[name]
        try:
            cells = [with_dtypes({name: each}, {name: blank.type_name})[name] for each in column.slices()]
        except (UnstorableError, ValueError):  # a type that cannot be declared
            return False
        if sum(len(each.failed) for each in cells) > len(column.failed):
            return False
        typed = (each.but(pandas=blank.pandas) for each in cells)
        self.columns[name] = put_slices(self.copy.objects, name, [blank, *typed], is_key=name in self.key)
        self.is_reshaped = True
        return True


def is_key(columns: Sequence[StoredColumn]) -> bool:
    """Whether they tell all rows apart."""
    has_nulls = any(each.nulls().any() for each in columns)
    return not has_nulls and Groups([each.whole() for each in columns]).count == len(columns[0])


def renames(before: InstanceInfo, side: MergeSide, other: MergeSide) -> dict[str, str]:
    """A column that a side dropped, and one that it added with mostly the same cells, are one."""
    gone = [name for name in before.columns if name not in side.columns and name in other.columns]
    new = [name for name in side.columns if name not in before.columns and name not in other.columns]
    if not gone or not new:
        return {}
    shared = next((key for key in (other.key, side.key) if side.has_key(key) and other.has_key(key)), None)
    if shared is None and side.key and len(side.key) == len(other.key):
        places = side.places_in(other, side.key, other.key)
    else:
        places = side.places_in(other, shared or ())
    rows, found = np.flatnonzero(places >= 0), dict[str, str]()
    for old, name in product(gone, new):
        differs = upsert.differing(other.columns[old], places[rows], side.columns[name], rows)
        if 2 * differs.sum() < len(rows) and old not in found and name not in found.values():
            found[old] = name
    return found


def give_one_type(before: InstanceInfo | None, base: MergeSide | None, *sides: MergeSide) -> Iterator[str]:
    """Each column gets the type that one side gave it, or else the other's. Gives those that fit neither."""
    for name in [name for name in sides[0].columns if name in sides[1].columns]:
        one, other = (each.columns[name] for each in sides)
        if has_type_of(one.blank, other.blank) or one.nulls().all() or other.nulls().all():
            continue
        was = before.columns[name].type if before and name in before.columns else None
        ranks = [(each.info.type == was, each.blank.type_name != "string") for each in (one, other)]
        first, second = sides if ranks[0] <= ranks[1] else sides[::-1]
        if not any(a.convert(name, b.columns[name].blank) for a, b in ((second, first), (first, second))):
            yield name
            continue
        blank = first.columns[name].blank
        if base and name in base.columns and not has_type_of(base.columns[name].blank, blank):
            base.convert(name, blank)


Sides = tuple[Instance | None, Instance, Instance]
"""The last instance that both vaults had, ours, and theirs."""


class RowMerge:
    """Their rows, with what this side added, changed and removed. In a clash, their row holds."""

    def __init__(self, operation: Operation, sides: Sides, since: Collection[str]) -> None:
        """`since` has the operations of either side after the base, which tell as much if that is deleted."""

        def side(instance: Instance) -> MergeSide:
            return MergeSide(operation.store, InstanceBuilder.copy_of(operation.workspace, instance))

        base, ours, theirs = sides
        self._catalog, self._since, self._edit = operation.store.catalog, since, Edit(operation, ours)
        self._mine, self._other = MergeSide(operation.store, self._edit), side(theirs)
        self._before = base.info if base else None
        self._base = side(base) if base and not base.archived else None
        self._conflicts: list[str] = []

    def run(self) -> Edit:
        edit, mine, other = self._edit, self._mine, self._other
        had, key_then = self._follow_renames()
        for name in give_one_type(self._before, self._base, other, mine):
            self._conflicts.append(f'the sides gave "{name}" types that cannot be made one, so it has both')
        key = mine.key if other.key == key_then else other.key
        # Rows are matched by the key that the side which kept it wrote them with.
        by = next((e for e in (key_then, key, mine.key) if e and mine.fits(e) and other.fits(e)), ())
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
        for side in filter(None, (self._mine, self._other, self._base)):
            side.rename(names)
        return [names.get(n, n) for n in before.columns], tuple(names.get(n, n) for n in before.primary_key)

    def _in_base(self, side: MergeSide, key: Sequence[str]) -> Rows:
        if (base := self._base) is None:
            return np.full(side.length, -1, np.int64)
        return side.places_in(base, key if base.fits(key) else ())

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
            own = upsert.row_hashes([mine.columns[name] for name in names], free[0])
            theirs = upsert.row_hashes([other.columns[name] for name in names], free[1])
            there[free[0]] = np.append(free[1], -1)[find_rows([theirs], [own])]
        return there

    def _is_own_append(self, other: MergeSide, delivery: Delivery) -> bool:
        """In one vault, it would have added its rows whatever the other side had written."""
        operation = self._catalog.operation(delivery.operation) if delivery.operation in self._since else None
        equal = (each for each in other.deliveries if each.checksum == delivery.checksum)
        is_repeat = delivery.checksum and any(map(delivery.is_same_file, equal))
        return bool(operation and operation.arguments.get("mode") == "append" and not is_repeat)

    def _share_new_columns(self, had: Collection[str], key: Sequence[str]) -> None:
        """A column that one side added is no change to its rows, so the others get its cells."""
        mine, other, objects = self._mine, self._other, self._edit.objects
        for giver, taker in ((mine, other), (other, mine)):
            for name in [name for name in giver.columns if name not in had and name not in taker.columns]:
                for side in filter(None, (taker, self._base)):
                    order = RowOrder(side.places_in(giver, key if side.fits(key) else ()), giver.length)
                    side.columns[name], side.is_reshaped = taken(objects, giver.columns[name], order), True

    def _changed(self, side: MergeSide, key: Sequence[str]) -> upsert.Mask:
        if self._base is None:
            return side.came_by(lambda each: self._before is None or each.operation in self._since)
        return self._differs(side, self._base, self._in_base(side, key))

    def _differs(self, side: MergeSide, other: MergeSide, places: Rows) -> upsert.Mask:
        """In the columns that both have."""
        differs, rows = np.ones(side.length, bool), np.flatnonzero(places >= 0)
        one = {name: column for name, column in other.columns.items() if name in side.columns}
        two = {name: side.columns[name] for name in one}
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
        is_as_before = list(other.instance.info.columns) == list(self._before.columns if self._before else ())
        names = list(mine.columns | other.columns if is_as_before else other.columns | mine.columns)
        dropped = [name for name in had if (name in mine.columns) != (name in other.columns)]
        for side, twin in ((mine, other), (other, mine)):
            has_new = any(name not in had for name in side.instance.info.columns if name in names)
            lacking = [name for name in dropped if name not in side.columns]
            if lacking and has_new and self._changed(twin, twin.key).any():
                replaced = f"one side put other columns in place of {', '.join(lacking)}"
                self._conflicts.append(f"{replaced}, to which the other wrote, so all are kept")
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
            plain = new_external(edit.base.table, side.length, ()).but(version=info.version, lineage=copies)
            side.copy.info = plain.but(origin=info.origin, arrivals=info.arrivals)
            side.copy.set_columns(side.columns)
        edit.set_columns({n: Column.of([None] * edit.info.rows) for n in names if n not in edit.info.columns})
        edit.keep_columns(names)

    def _set_key(self, key: tuple[str, ...], used: tuple[str, ...], was: tuple[str, ...] | None) -> None:
        """The rows were matched by `used`."""
        edit, keys = self._edit, {self._mine.key, self._other.key}
        has_columns = set(key) <= edit.info.columns.keys()
        if not (has_columns and (key in ((), used) or is_key([edit.stored(name) for name in key]))):
            named = ", ".join(key)
            self._conflicts.append(f"the new primary key ({named}) does not tell both sides' rows apart")
            key = used if set(used) <= edit.info.columns.keys() else ()
        elif len(keys) > 1 and was not in keys:
            self._conflicts.append("each side chose another primary key, and that of the first pushed holds")
        edit.update(primary_key=key)

    def _mark_disputes(self, order: Rows, there: Rows, clashes: Rows) -> None:
        """An earlier dispute stays, unless the base had it and one side has settled it."""
        mine, other, edit = self._mine, self._other, self._edit
        if not edit.info.primary_key or not (len(clashes) or mine.disputes or other.disputes):
            return
        merged = np.full(mine.length + other.length + 1, -1, np.int64)
        merged[order] = positions(len(order))
        pairs = np.flatnonzero(there >= 0)
        twins = mine.length + there[pairs]
        merged[pairs] = merged[twins] = np.maximum(merged[pairs], merged[twins])
        own = {int(merged[row]): mark for row, mark in mine.disputes.items()}
        theirs = {int(merged[mine.length + row]): mark for row, mark in other.disputes.items()}
        earlier = set(self._base.disputes.values()) if self._base else set()
        both = own.keys() & theirs.keys()
        marks = {row: mark for row, mark in (own | theirs).items() if mark not in earlier or row in both}
        disputed = Mark("disputed", mine.instance.info.id)
        marks |= dict.fromkeys(merged[mine.length + clashes].tolist(), disputed)
        marks.pop(-1, None)
        edit.set_cells(edit.info.primary_key[0], {}, marks)

    def _open_conflicts(self) -> list[Note]:
        """Likewise for the conflicts that are about the whole table."""
        own, theirs = conflict_notes(self._mine.instance.info), conflict_notes(self._other.instance.info)
        earlier = self._before.typed_notes if self._before else ()
        return [n for n in dict.fromkeys([*theirs, *own]) if n not in earlier or (n in own and n in theirs)]
