"""Stage the next revision of each instance that a plan alters."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.provenance.row_maps import query_edge
from tablevault.store.attachments import attachments
from tablevault.store.building import InstanceBuilder
from tablevault.store.instances import Instance
from tablevault.store.lookup import all_instances
from tablevault.store.parquet import put_rows, read_rows_table
from tablevault.store.patching import RowOrder, taken
from tablevault.store.records import SELF, BuilderInfo, Edge, InstanceInfo
from tablevault.store.traces import Trace
from tablevault.store.workspace import Workspace
from tablevault.values.column import Rows, positions
from tablevault.writes.forget.deciding.losses import Losses
from tablevault.writes.forget.deciding.plan import Plan
from tablevault.writes.forget.erasing.columns import FORGOTTEN, ColumnScrubber


def stage_revisions(plan: Plan, workspace: Workspace) -> Iterator[InstanceBuilder]:
    losses, scrubber = plan.losses, ColumnScrubber(plan, workspace.objects)
    revised = {name: _without_loss(losses, losses.live[name], scrubber, workspace) for name in losses.of}
    for instance in all_instances(losses.store):
        before = instance.info
        new = revised.get(before.id) or InstanceBuilder(workspace, before, instance)
        if before.id in revised:
            new.update(lineage=tuple(_followed(losses, before, edge, revised) for edge in before.lineage))
        if (info := _without_quotes(plan, new.info)) != before:
            new.info = info.but(revision=(before.revision or 0) + 1)
            if list(attachments(info)) != list(attachments(before)):
                new.stage(is_revision=True)
            yield new


def _without_loss(
    losses: Losses, instance: Instance, scrubber: ColumnScrubber, workspace: Workspace
) -> InstanceBuilder:
    info, loss = instance.info, losses.of[instance.info.id]
    new = InstanceBuilder.copy_of(workspace, instance)
    for name in info.columns:
        new.set_cells(name, {}, scrubber.marks_changed(instance.stored(name)))
        if len(erased := loss.failed([name])):
            new.replace_column(taken(new.objects, new.stored(name), _all_but(erased, info.rows)).info)
            new.set_cells(name, {}, dict.fromkeys(erased.tolist(), FORGOTTEN))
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
    if (index := info.index) and index.trace and index.source_rows:
        _renumber_sources(losses, new, index, index.trace)
    if len(loss.dropped):
        new.take_rows(np.delete(positions(info.rows), loss.dropped))
    for column in new.info.schema:
        new.replace_column(scrubber.scrubbed(column, is_key=column.name in info.primary_key))
    if new.info != info or loss.unsettled:
        builders = tuple(each.but(signature=None, blocks=None) for each in new.info.builders)
        new.update(
            builders=builders,
            unsettled=info.unsettled or (loss.unsettled and bool(builders)) or msgspec.UNSET,
        )
    return new


def _all_but(rows: Rows, count: int) -> RowOrder:
    """Every row in its place, with these left empty."""
    order = positions(count)
    order[rows] = -1
    return RowOrder(order, count)


def _followed(
    losses: Losses, reader: InstanceInfo, edge: Edge, revised: Mapping[str, InstanceBuilder]
) -> Edge:
    source = losses.live[reader.id] if edge.table == SELF else losses.source(reader, edge)
    if source is None or source.info.id not in revised:
        return edge
    return edge.following(source.info.columns, revised[source.info.id].info.columns)


def _renumber_sources(losses: Losses, new: InstanceBuilder, builder: BuilderInfo, trace: Trace) -> None:
    reads = [*trace.conditions, *(read for each in trace.columns.values() for read in each)]
    dropped = {read.rows: losses.dropped(new.info, query_edge(new.info, builder, read)) for read in reads}
    if any(map(len, dropped.values())):
        numbers = read_rows_table(builder.source_rows or "", new.objects.find)
        columns = {
            name: _renumbered(numbers[name].combine_chunks(), dropped.get(name, positions(0)))
            for name in numbers.column_names
        }
        new.attach("sources", builder.name, put_rows(new.objects, pa.table(columns)))


def _without_quotes(plan: Plan, info: InstanceInfo) -> InstanceInfo:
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
