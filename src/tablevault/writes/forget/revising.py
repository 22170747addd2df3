"""Stage the next revision of each instance that a plan alters."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import chain

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tablevault.provenance.row_maps import query_edge
from tablevault.store import packing
from tablevault.store.attachments import attachments
from tablevault.store.building import InstanceBuilder
from tablevault.store.column_writer import RowOrder, patched, put_slices, taken
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.lookup import all_instances
from tablevault.store.marks import Fact, Mark
from tablevault.store.objects import Objects
from tablevault.store.parquet import put_rows, read_rows_table, readable
from tablevault.store.parts import Patch, own_files, put_part
from tablevault.store.records import SELF, BuilderInfo, ColumnInfo, Edge, InstanceInfo
from tablevault.store.tombstones import key_part
from tablevault.store.traces import Trace
from tablevault.store.workspace import Workspace
from tablevault.values import slices
from tablevault.values.column import Rows, positions
from tablevault.values.dtypes import categories, without_categories
from tablevault.values.plain import Failure, FailureKind
from tablevault.writes.forget.losses import Losses, union
from tablevault.writes.forget.plan import ForgetPlan

FORGOTTEN = Failure(
    "erased, as it was made from a forgotten row; refresh makes it again", FailureKind.NOT_MADE
)
_UNQUOTED = "it reads a cell that was erased by forget; refresh makes it again"


class ColumnScrubber:
    """Instances share columns, so each is worked out once."""

    def __init__(self, plan: ForgetPlan, objects: Objects) -> None:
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

    def marks_changed(self, facts: Mapping[int, Fact]) -> dict[int, Fact | None]:
        """Those that quote a lost row, or name a lost correction."""
        changes: dict[int, Fact | None] = {}
        for row, fact in facts.items():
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


def stage_revisions(plan: ForgetPlan, workspace: Workspace) -> Iterator[InstanceBuilder]:
    losses, scrubber = plan.losses, ColumnScrubber(plan, workspace.objects)
    revised: dict[str, InstanceBuilder] = {}
    for name in losses.of:  # each after its origin
        instance = losses.live[name]
        revised[name] = _without_loss(
            losses, instance, scrubber, workspace, revised.get(instance.info.origin or "")
        )
    borrowed = {each.info.id for each in losses.scope.borrowed}
    for instance in all_instances(losses.store):
        before, new = instance.info, InstanceBuilder(workspace, instance.info, instance)
        if before.id in borrowed:
            continue
        if before.id in revised:
            new = revised[before.id]
            new.update(lineage=tuple(_followed(losses, before, edge, revised) for edge in before.lineage))
        for name, fields in plan.lost_settings(before).items():
            builder = before.builder(name)
            kept = {k: v for k, v in builder.settings.items() if k not in fields} if builder else {}
            new.info = new.info.with_builder(name, settings=kept)
        if (info := _without_quotes(plan, new.info)) != before:
            new.info = info.but(revision=(before.revision or 0) + 1)
            if list(attachments(info)) != list(attachments(before)):
                new.stage(is_revision=True)
            yield new


def _without_loss(
    losses: Losses,
    instance: Instance,
    scrubber: ColumnScrubber,
    workspace: Workspace,
    origin: InstanceBuilder | None,
) -> InstanceBuilder:
    info, loss = instance.info, losses.of[instance.info.id]
    new = InstanceBuilder.copy_of(workspace, instance)
    ready = dict(_from_origin(losses, instance, origin, scrubber)) if origin and info.edited else {}
    new.update(schema=tuple(each for each in info.schema if each.name not in ready))
    for name in new.info.columns:
        new.set_cells(name, {}, scrubber.marks_changed(instance.stored(name).marks.all()))
        if len(rows := np.setdiff1d(loss.with_spared([name]), loss.dropped)):
            _erase_cells(new, name, rows, np.setdiff1d(rows, loss.at([name])))
    for file in attachments(new.info):
        columns = builder.columns if (builder := info.builder(file.owner)) else info.columns
        if not file.kind.has_data or (file.kind.rows == "follows" and file.kind.form != "rows"):
            continue
        if file.kind.form == "rows" and len(erased := loss.failed(columns)):
            new.take_entries(file, _all_but(erased, info.rows))
        elif file.kind.form != "rows" and (
            len(loss.at(columns)) or not loss.predicted.keys().isdisjoint(columns)
        ):
            new.attach(file.folder, file.owner, None)
    for builder in info.builders:
        if not builder.index and len(rows := np.setdiff1d(loss.with_spared(builder.columns), loss.dropped)):
            new.take_origins(builder.name, _all_but(rows, info.rows))
    if (index := info.index) and index.trace and index.source_rows:
        _renumber_sources(losses, new, index, index.trace)
    loss.unsettled |= any(losses.shifted(info, edge) for edge in info.lineage)
    if len(loss.dropped):
        new.take_rows(np.delete(positions(info.rows), loss.dropped))
    for column in new.info.schema:
        new.replace_column(scrubber.scrubbed(column, is_key=column.name in info.primary_key))
    new.update(schema=tuple(ready.get(name) or new.info.columns[name] for name in info.columns))
    if new.info != info or loss.unsettled:
        builders = tuple(each.but(signature=None, blocks=None) for each in new.info.builders)
        new.update(
            builders=builders,
            unsettled=info.unsettled or (loss.unsettled and bool(builders)) or msgspec.UNSET,
        )
    return new


def _from_origin(
    losses: Losses, edit: Instance, revised: InstanceBuilder, scrubber: ColumnScrubber
) -> Iterator[tuple[str, ColumnInfo]]:
    """An edit's columns, made by editing its revised origin again, which costs only what the edit changed."""
    origin, info = losses.live[revised.info.id], edit.info
    loss, then = losses.of[info.id], losses.of[origin.info.id]
    keys = [[each.column_info(name).digest for name in each.info.primary_key] for each in (edit, origin)]
    if (
        info.by_hand != origin.info.by_hand
        or keys[0] != keys[1]
        or not np.array_equal(loss.dropped, then.dropped)
    ):
        return
    for name, own in info.columns.items():
        before = origin.info.columns.get(name)
        if (
            before is None
            or own.encoding != "plain"
            or (own.type, own.builder) != (before.type, before.builder)
        ):
            continue
        column, lost = edit.stored(name), loss.at([name])
        rows = union([column.marks.differing(origin.stored(name).marks), np.setxor1d(lost, then.at([name]))])
        if not len(rows) and own.digest != before.digest:
            continue
        rows = np.setdiff1d(rows, loss.dropped)
        is_lost, found = np.isin(rows, lost), column.marks.at(rows)
        places = (rows - np.searchsorted(loss.dropped, rows)).tolist()
        marks = found | scrubber.marks_changed(found)
        facts = {place: FORGOTTEN if is_lost[at] else marks.get(at) for at, place in enumerate(places)}
        cells = dict(zip(places, column.values(np.where(is_lost, -1, rows)), strict=True)) if places else {}
        result = patched(revised.objects, revised.stored(name), cells, facts).info
        yield (
            name,
            result.but(name=name, builder=own.builder, folder=own.folder, former_names=own.former_names),
        )


def _erase_cells(new: InstanceBuilder, name: str, rows: Rows, spared: Rows) -> None:
    """A spared cell is written anew too, since the answer under its verdict may still lie in a part."""
    column = new.stored(name)
    verdicts = dict(zip(spared.tolist(), column.values(spared), strict=True))
    marks = {int(spared[at]): mark for at, mark in column.marks.at(spared).items()}
    new.replace_column(taken(new.objects, column, _all_but(rows, new.info.rows)).info)
    new.set_cells(name, verdicts, dict.fromkeys(rows.tolist(), FORGOTTEN) | marks)


def _all_but(rows: Rows, count: int) -> RowOrder:
    """Every row in its place, with these left empty."""
    order = positions(count)
    order[rows] = -1
    return RowOrder(order, count)


def _followed(
    losses: Losses, reader: InstanceInfo, edge: Edge, revised: Mapping[str, InstanceBuilder]
) -> Edge:
    source = losses.live[reader.id] if edge.table == SELF else losses.source(reader, edge)
    if source is None and (shifted := losses.shifted(reader, edge)):
        now = revised[shifted.info.id].info.columns if shifted.info.id in revised else shifted.info.columns
        return edge.but(
            columns=edge.columns | {name: now[name].digest for name in edge.columns if name in now}
        )
    if source is None or source.info.id not in revised:
        return edge
    return edge.following(source.info.columns, revised[source.info.id].info.columns)


def _renumber_sources(losses: Losses, new: InstanceBuilder, builder: BuilderInfo, trace: Trace) -> None:
    reads = [*trace.conditions, *(read for each in trace.columns.values() for read in each)]
    dropped = {read.rows: losses.dropped(new.info, query_edge(new.info, builder, read)) for read in reads}
    if any(losses.shifted(new.info, query_edge(new.info, builder, read)) for read in reads):
        numbers = losses.of[new.info.id].source_rows
        is_known = numbers is not None and {read.rows for read in reads} - {None} == set(numbers.column_names)
        new.attach("sources", builder.name, put_rows(new.objects, numbers) if is_known else None)
    elif any(map(len, dropped.values())):
        numbers = read_rows_table(builder.source_rows or "", new.objects.find)
        columns = {
            name: _renumbered(numbers[name].combine_chunks(), dropped.get(name, positions(0)))
            for name in numbers.column_names
        }
        new.attach("sources", builder.name, put_rows(new.objects, pa.table(columns)))


def _without_quotes(plan: ForgetPlan, info: InstanceInfo) -> InstanceInfo:
    table_id = info.table_id
    notes = [replace(note, text=plan.text(note.text, table_id)) for note in info.typed_notes]
    return (info if tuple(notes) == info.typed_notes else info.with_notes(notes)).but(
        description=plan.text(info.description, table_id, info.operation),
        by_hand=tuple(plan.text(each, table_id, is_error=True) for each in info.by_hand),
    )


def _renumbered(numbers: pa.Array, dropped: Rows) -> pa.Array:
    """Source rows, one or a list for each row, as they are numbered once some are dropped."""
    if not len(dropped):
        return numbers
    if pa.types.is_integer(numbers.type):
        rows = numbers.fill_null(-1).to_numpy()
        is_gone = (rows < 0) | np.isin(rows, dropped)
        return pa.array(rows - np.searchsorted(dropped, rows), numbers.type, mask=is_gone)
    rows = _renumbered(numbers.flatten(), dropped)
    owners = pc.list_parent_indices(numbers).filter(rows.is_valid()).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=len(numbers)))])
    return pa.LargeListArray.from_arrays(offsets, rows.drop_null()).cast(numbers.type)
