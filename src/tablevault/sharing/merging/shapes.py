"""Give the two sides of a merge the same columns, types and key, as the side that changed them has them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from tablevault.engine.ingest import upsert
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.provenance.computed import without_verdicts
from tablevault.store.arrivals import (
    Delivery,
    earlier_deliveries,
    earlier_numbers,
    recorded_arrivals,
)
from tablevault.store.building import InstanceBuilder
from tablevault.store.column_writer import put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.disputes import disputes, settled
from tablevault.store.marks import Mark
from tablevault.store.records import InstanceInfo
from tablevault.store.store import Store
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import Groups, find_rows
from tablevault.values.plain import UnstorableError
from tablevault.values.slices import has_type_of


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
        typed = (replace(each, pandas=blank.pandas) for each in cells)
        self.columns[name] = put_slices(self.copy.objects, name, [blank, *typed], is_key=name in self.key)
        self.is_reshaped = True
        return True


def is_key(columns: Sequence[StoredColumn]) -> bool:
    """Whether they tell all rows apart."""
    return Groups([each.whole() for each in columns]).count == len(columns[0]) and not any(
        each.nulls().any() for each in columns
    )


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


def give_one_type(
    before: InstanceInfo | None, base: MergeSide | None, sides: Sequence[MergeSide]
) -> list[str]:
    """Each column gets the type that one side gave it, or else the other's. Gives those that fit neither."""
    mixed = []
    for name in (name for name in sides[0].columns if name in sides[1].columns):
        one, other = (each.columns[name] for each in sides)
        if has_type_of(one.blank, other.blank) or one.nulls().all() or other.nulls().all():
            continue
        was = before.columns[name].type if before and name in before.columns else None
        first, second = sorted(
            sides,
            key=lambda s: (s.columns[name].info.type == was, s.columns[name].blank.type_name != "string"),
        )
        if not (
            second.convert(name, first.columns[name].blank) or first.convert(name, second.columns[name].blank)
        ):
            mixed.append(name)
        elif (
            base
            and name in base.columns
            and not has_type_of(base.columns[name].blank, first.columns[name].blank)
        ):
            base.convert(name, first.columns[name].blank)
    return mixed
