"""Merge the rows that two sides have ingested or written: three ways, by key."""

import msgspec
import numpy as np

from tablevault.engine.ingest import upsert
from tablevault.provenance.computed import without_verdicts
from tablevault.store.arrivals import (
    recorded_arrivals,
)
from tablevault.store.building import InstanceBuilder
from tablevault.store.instances import Instance
from tablevault.store.notes import Note, NoteKind
from tablevault.store.store import Store
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import find_rows, key_at
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.corrections.following import follow_corrections
from tablevault.writes.external import new_external
from tablevault.writes.protocol import Operation

_SHOWN = 5


class _MergeSide:
    """One instance's rows, without their corrections."""

    def __init__(self, store: Store, copy: InstanceBuilder) -> None:
        assert copy.base is not None
        self.instance, self.copy = copy.base, copy
        self.columns = {name: without_verdicts(copy.objects, copy.base, name) for name in copy.info.columns}
        for name, column in self.columns.items():
            copy.replace_column(column.info.but(name=name))
        copy.update(arrivals=recorded_arrivals(store.catalog, copy.base, copy.objects))

    def __len__(self) -> int:
        return self.instance.info.rows

    def places_in(self, other: "_MergeSide | None") -> Rows:
        """Where each row is there, or -1. With no key, a row is known by its cells."""
        key = self.instance.info.primary_key
        if other is None or not len(self) or not len(other):
            return np.full(len(self), -1, np.int64)
        if not key:
            return upsert.match_by_content(other.columns, self.columns)
        return find_rows([other.columns[name] for name in key], [self.columns[name].whole() for name in key])

    def differs_from(self, other: "_MergeSide | None", places: Rows) -> upsert.Mask:
        differs, rows = np.ones(len(self), bool), np.flatnonzero(places >= 0)
        if other is not None:
            differs[rows] = ~upsert.same_rows(other.columns, places[rows], self.columns, rows)
        return differs


def merge_rows(operation: Operation, base: Instance | None, ours: Instance, theirs: Instance) -> Edit:
    """Their rows, with what this side added, changed and removed. In a clash, their row holds."""

    def side(instance: Instance) -> _MergeSide:
        return _MergeSide(operation.store, InstanceBuilder.copy_of(operation.workspace, instance))

    mine, other = _MergeSide(operation.store, edit := Edit(operation, ours)), side(theirs)
    both = side(base) if base and base.info.primary_key == ours.info.primary_key else None
    edit.update(origin=ours.info.id, edited=False, unedited=None, revision=msgspec.UNSET)
    if [each.columns for each in ours.info.builders] != [
        each.columns for each in theirs.info.builders
    ] or not ours.info.builders:
        plain = new_external(ours.table, len(mine), ours.info.primary_key)
        edit.info = plain.but(version=ours.info.version, origin=ours.info.id, arrivals=edit.info.arrivals)
        edit.set_columns(mine.columns)
    edit.set_columns(
        {name: Column.of([None] * len(mine)) for name in other.columns if name not in mine.columns}
    )
    dropped = (
        both.columns.keys() - (mine.columns.keys() & other.columns.keys()) if both is not None else set()
    )
    edit.keep_columns([name for name in {**other.columns, **mine.columns} if name not in dropped])
    order, clashes = _decide(both, mine, other)
    edit.take_rows(order, other.copy)
    follow_corrections(edit)
    edit.corrected.clear()  # the calls of both sides were made with these verdicts in place
    edit.info = edit.info.with_notes(_clash_notes(ours, clashes)).but(
        description=f"merged with {theirs.info.id}"
    )
    return edit


def _decide(base: _MergeSide | None, mine: _MergeSide, other: _MergeSide) -> tuple[Rows, Rows]:
    """The merged rows, as positions among ours followed by theirs; and our rows that clash."""
    there, was, they_had = mine.places_in(other), mine.places_in(base), other.places_in(base)
    we_changed, they_changed = mine.differs_from(base, was), other.differs_from(base, they_had)
    is_contested, differs = np.append(they_changed, False)[there], mine.differs_from(other, there)
    is_ours = ~differs | (we_changed & ~is_contested)
    order, kept = len(mine) + positions(len(other)), they_changed
    order[there[is_ours & (there >= 0)]] = np.flatnonzero(is_ours & (there >= 0))
    kept[there[there >= 0]] = True
    added = np.flatnonzero(is_ours & (there < 0))
    return np.concatenate([order[kept], added]), np.flatnonzero(differs & we_changed & is_contested)


def _clash_notes(ours: Instance, rows: Rows) -> list[Note]:
    if not len(rows):
        return []
    keys = ", ".join(shorten(key_at(ours.stored_key(), row)) for row in rows[:_SHOWN].tolist())
    text = (
        f"{counted(len(rows), 'row')} in conflict ({keys}{', ...' if len(rows) > _SHOWN else ''}): both "
        f"sides changed them, and the first pushed hold. The others are in {ours.info.id}"
    )
    return [Note(NoteKind.CONFLICT, text)]
