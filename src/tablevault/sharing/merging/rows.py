"""Merge the rows that two sides have ingested or written: three ways, by key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import msgspec
import numpy as np

from tablevault.builders.references.source import Source
from tablevault.engine.corrections import check_given_cells
from tablevault.engine.ingest import comparing
from tablevault.engine.ingest.earlier import earlier_deliveries, earlier_numbers
from tablevault.engine.ingest.merging import Merge, as_ingested, merged
from tablevault.engine.instance import Made
from tablevault.store.arrivals import as_cells, lend_arrivals, put_deliveries
from tablevault.store.column_writer import put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.corrections import standing_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import with_marks_changed
from tablevault.store.notes import Note, NoteKind
from tablevault.store.objects import Objects
from tablevault.store.origins import Origins, with_origins
from tablevault.store.records import SELF, Arrivals, ColumnInfo, Edge, InstanceInfo
from tablevault.store.staging import StagedInstance, stage
from tablevault.values import slices
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import find_rows, key_at
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.protocol import Operation

Columns = Mapping[str, StoredColumn]
_SHOWN = 5


@dataclass(frozen=True)
class _Side:
    instance: Instance
    columns: Columns
    """Without their corrections."""

    @staticmethod
    def of(instance: Instance, objects: Objects) -> "_Side":
        return _Side(instance, {name: as_ingested(objects, instance, name) for name in instance.info.columns})

    def __len__(self) -> int:
        return self.instance.info.rows

    def places_in(self, other: "_Side | None") -> Rows:
        """Where each row is there, or -1. With no key, a row is known by its cells."""
        key = self.instance.info.primary_key
        if other is None or not len(self) or not len(other):
            return np.full(len(self), -1, np.int64)
        if not key:
            return comparing.match_by_content(other.columns, self.columns)
        return find_rows([other.columns[name] for name in key], [self.columns[name].whole() for name in key])

    def differs_from(self, other: "_Side | None", places: Rows) -> comparing.Mask:
        differs, rows = np.ones(len(self), bool), np.flatnonzero(places >= 0)
        if other is not None:
            differs[rows] = ~comparing.same_rows(other.columns, places[rows], self.columns, rows)
        return differs


def merge_rows(
    operation: Operation, base: Instance | None, ours: Instance, theirs: Instance
) -> StagedInstance:
    """Their rows, with what this side added, changed and removed. In a clash, their row holds."""
    objects = operation.workspace.objects
    mine, other = _Side.of(ours, objects), _Side.of(theirs, objects)
    both = _Side.of(base, objects) if base and base.info.primary_key == ours.info.primary_key else None
    merge, kept, clashes = _decide(both, mine, other)
    order = merge.order(len(mine))[kept]
    dropped = (
        both.columns.keys() - (mine.columns.keys() & other.columns.keys()) if both is not None else set()
    )
    names = [name for name in {**other.columns, **mine.columns} if name not in dropped]
    columns = {name: _column(objects, name, mine, other, merge, kept) for name in names}
    own = Source(ours.table.name, len(order), names, ours.info.primary_key, columns.__getitem__)
    has_builders = [each.columns for each in ours.info.builders] == [
        each.columns for each in theirs.info.builders
    ]
    builders = []
    for builder, twin in zip(ours.info.builders, theirs.info.builders, strict=True) if has_builders else ():
        origins = ours.origins(builder).followed_by(theirs.origins(twin)).take(order)
        builders.append(with_origins(objects, builder.but(signature=None, blocks=None), origins))
    computed = {name for each in builders if not each.index for name in each.columns}
    standing = [each for each in standing_corrections(ours.layout, ours.table) if each.column not in computed]
    check_given_cells(standing, own, {}, objects).apply(made := Made(dict(columns), Origins.none(0)), objects)
    makers = {name: each.name for each in builders for name in each.columns}
    schema = []
    for name, column in made.columns.items():
        assert isinstance(column, StoredColumn)
        info = column.info.but(name=name, builder=makers.get(name))
        schema.append(with_marks_changed(objects, info, marks) if (marks := made.marks.get(name)) else info)
    plain = InstanceInfo(
        table=ours.table.name, table_id=ours.table.id, version=ours.info.version, external=True
    )
    result = (
        ours.info.but(edited=False, unedited=None, aside=msgspec.UNSET, revision=msgspec.UNSET)
        if builders
        else plain
    ).but(
        description=f"merged with {theirs.info.id}",
        origin=ours.info.id,
        rows=len(order),
        primary_key=ours.info.primary_key,
        schema=tuple(schema),
        builders=tuple(builders),
        lineage=tuple(_with_digests(ours, schema)) if builders else (),
        arrivals=_arrivals(operation, ours, theirs, order),
        corrections=ours.table.corrections,
    )
    texts = (ours.builder_texts(), ours.module_texts()) if builders else ({}, {})
    return stage(
        operation.workspace, result.with_notes(_clash_notes(ours, clashes)), *texts, theirs, is_received=True
    )


def _decide(base: _Side | None, mine: _Side, other: _Side) -> tuple[Merge, comparing.Mask, Rows]:
    """Gives how our rows go into theirs, which of the merged rows stay, and our rows that clash."""
    there, was, they_had = mine.places_in(other), mine.places_in(base), other.places_in(base)
    we_changed, they_changed = mine.differs_from(base, was), other.differs_from(base, they_had)
    is_contested = np.append(they_changed, False)[there]
    differs = we_changed & mine.differs_from(other, there)
    rows = np.flatnonzero(differs & ~is_contested)
    merge = Merge.of(len(other), there[rows], rows)
    kept = np.ones(len(other) + len(merge.added), bool)
    kept[: len(other)] = they_changed
    kept[there[there >= 0]] = True
    return merge, kept, np.flatnonzero(differs & is_contested)


def _column(
    objects: Objects, name: str, mine: _Side, other: _Side, merge: Merge, kept: comparing.Mask
) -> StoredColumn:
    is_key = name in mine.instance.info.primary_key
    blanks = [side.columns[name].blank for side in (other, mine) if name in side.columns]
    blank = slices.common_type(blanks[0], blanks[-1])

    def typed(side: _Side) -> StoredColumn:
        column = side.columns.get(name)
        if column and slices.has_type_of(column.blank, blank):
            return column
        cells = column.slices() if column else [Column.of([None] * len(side))]
        return put_slices(
            objects, name, chain([blank], (slices.in_type(each, blank) for each in cells)), is_key=is_key
        )

    column = merged(objects, name, typed(other), typed(mine), merge, is_key=is_key)
    if kept.all():
        return column
    cells = chain([column.blank], map(column.take, column.batches(np.flatnonzero(kept))))
    return put_slices(
        objects, name, cells, column, moved=np.where(kept, np.cumsum(kept) - 1, -1).take, is_key=is_key
    )


def _with_digests(ours: Instance, schema: list[ColumnInfo]) -> Iterator[Edge]:
    now = {each.name: each.digest for each in schema}
    for edge in ours.info.lineage:
        own = {name: now.get(name, digest) for name, digest in edge.columns.items()}
        yield edge.but(columns=own) if edge.table == SELF else edge


def _arrivals(operation: Operation, ours: Instance, theirs: Instance, order: Rows) -> Arrivals:
    store, objects = operation.store, operation.workspace.objects
    first, second = earlier_deliveries(store, theirs), earlier_deliveries(store, ours)
    places = {each: at for at, each in enumerate(first)}
    more = [each for each in dict.fromkeys(second) if each not in places]
    places |= {each: at for at, each in enumerate(more, len(first))}
    renumbered = np.array([*map(places.__getitem__, second), -1], np.int64)
    numbers = [earlier_numbers(each, positions(each.info.rows)) for each in (ours, theirs)]
    rows, deliveries = lend_arrivals(theirs, objects) or (None, None)
    cells = as_cells(np.concatenate([renumbered[numbers[0]], numbers[1]])[order])
    return Arrivals(
        put_slices(objects, "row", cells, rows).info,
        put_deliveries(objects, more if deliveries else [*first, *more], deliveries),
    )


def _clash_notes(ours: Instance, rows: Rows) -> list[Note]:
    if not len(rows):
        return []
    keys = ", ".join(shorten(key_at(ours.stored_key(), row)) for row in rows[:_SHOWN].tolist())
    text = (
        f"{counted(len(rows), 'row')} in conflict ({keys}{', ...' if len(rows) > _SHOWN else ''}): both "
        f"sides changed them, and the first pushed hold. The others are in {ours.info.id}"
    )
    return [Note(NoteKind.CONFLICT, text)]
