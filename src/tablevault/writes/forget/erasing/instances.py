"""Stage the next revision of each instance that a plan alters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.store import descriptions, disk, system
from tablevault.store.arrivals import lend_arrivals
from tablevault.store.instances import Instance
from tablevault.store.layout import DESCRIPTION
from tablevault.store.lookup import instance_by_id
from tablevault.store.objects import Objects
from tablevault.store.origins import with_origins
from tablevault.store.parquet import put_source_rows
from tablevault.store.records import SELF, BuilderInfo, ColumnInfo, Edge, InstanceInfo
from tablevault.store.staging import data_files
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace
from tablevault.values.column import Rows, positions
from tablevault.writes.forget.deciding.losses import Loss, Losses
from tablevault.writes.forget.deciding.plan import Plan
from tablevault.writes.forget.deciding.queries import edge_of
from tablevault.writes.forget.erasing.columns import ColumnEraser

Schemas = Mapping[str, Mapping[str, ColumnInfo]]
"""The columns that each instance is to have, by its id."""


@dataclass(frozen=True)
class Revision:
    before: Instance
    info: InstanceInfo
    staged: Path
    """Its new folder, or its new description if no other file changes."""
    objects: set[str]

    def commit(self, transaction: Transaction, workspace: Workspace) -> None:
        workspace.objects.publish(self.objects)
        transaction.catalog.revise_instance(self.info)
        if self.staged.is_dir():
            transaction.move(self.before.folder, workspace.scratch())
            transaction.move(self.staged, self.before.folder)
        else:
            transaction.replace(self.staged, self.before.folder / DESCRIPTION)


def stage_revisions(plan: Plan, workspace: Workspace) -> Iterator[Revision]:
    losses, eraser = plan.losses, ColumnEraser(plan, workspace.objects)
    schemas = {
        name: {
            each.name: eraser.without_loss(losses.live[name], each, loss)
            for each in losses.live[name].info.schema
        }
        for name, loss in losses.of.items()
    }
    deleted = (
        instance_by_id(losses.store, each.id) for each in losses.store.catalog.instances(archived=True)
    )
    for instance in (*losses.live.values(), *filter(None, deleted)):
        before = instance.info
        info = _revised(losses, instance, schemas, workspace.objects) if before.id in schemas else before
        if before.arrivals and info.rows != before.rows:
            loss = Loss(losses.of[before.id].dropped)
            info = info.but(
                arrivals=before.arrivals.but(rows=eraser.without_loss(instance, before.arrivals.rows, loss))
            )
        if (info := _without_quotes(plan, info)) == before:
            continue
        info = info.but(revision=(before.revision or 0) + 1)
        if (info.schema, info.builders) != (before.schema, before.builders):
            yield _stage_folder(workspace, instance, info)
        else:
            disk.seal(staged := workspace.stage(descriptions.dump(info)))
            yield Revision(instance, info, staged, set())


def _without_quotes(plan: Plan, info: InstanceInfo) -> InstanceInfo:
    table_id = info.table_id
    notes = [replace(note, text=plan.text(note.text, table_id)) for note in info.typed_notes]
    return (info if tuple(notes) == info.typed_notes else info.with_notes(notes)).but(
        description=plan.text(info.description, table_id, info.operation),
        by_hand=tuple(plan.text(each, table_id, is_error=True) for each in info.by_hand),
    )


def _revised(losses: Losses, instance: Instance, schemas: Schemas, objects: Objects) -> InstanceInfo:
    info, loss = instance.info, losses.of[instance.info.id]
    schema = tuple(schemas[info.id].values())
    lineage = tuple(_followed(losses, instance, edge, schemas) for edge in info.lineage)
    if (schema, lineage) == (info.schema, info.lineage) and not (loss.unsettled or loss.predicted):
        return info
    instance.require_linked(objects, [], info.builders)
    return info.but(
        rows=info.rows - len(loss.dropped),
        schema=schema,
        builders=tuple(_builder(losses, instance, each, loss, objects) for each in info.builders),
        lineage=lineage,
        unsettled=info.unsettled or (loss.unsettled and bool(info.builders)) or msgspec.UNSET,
    )


def _followed(losses: Losses, instance: Instance, edge: Edge, schemas: Schemas) -> Edge:
    """With the new digest of each column that it read as it was, so that nothing looks stale."""
    source = instance if edge.table == SELF else losses.source(instance.info, edge)
    if source is None or source.info.id not in schemas:
        return edge
    then, now = source.info.columns, schemas[source.info.id]
    return edge.but(
        columns={
            name: now[name].digest if name in then and then[name].digest == digest else digest
            for name, digest in edge.columns.items()
        }
    )


def _builder(
    losses: Losses, instance: Instance, builder: BuilderInfo, loss: Loss, objects: Objects
) -> BuilderInfo:
    info, result = instance.info, builder.but(signature=None, blocks=None)
    if not loss.predicted.keys().isdisjoint(builder.columns):
        result = result.but(cascade=None)
    kept = np.delete(positions(info.rows), loss.dropped)
    if builder.calls and len(loss.dropped):
        result = with_origins(objects, result, instance.origins(builder).take(kept))
    if builder.trace and builder.source_rows and len(numbers := instance.source_rows(builder)) == info.rows:
        reads = [
            *builder.trace.conditions,
            *(read for each in builder.trace.columns.values() for read in each),
        ]
        dropped = {read.rows: losses.dropped(info, edge_of(info, builder, read)) for read in reads}
        columns = {
            name: _renumbered(numbers[name].take(kept).combine_chunks(), dropped.get(name, positions(0)))
            for name in numbers.column_names
        }
        result = result.but(source_rows=put_source_rows(objects, pa.table(columns)))
    return result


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


def _stage_folder(workspace: Workspace, instance: Instance, info: InstanceInfo) -> Revision:
    """Shared folders of artifacts stay where they are. The sweep takes the lost files from them."""
    objects = workspace.objects
    files = {
        name: objects.put_bytes(instance.text(name).encode())
        for name in instance.info.checksums
        if name.startswith(("builders/", "code/"))
    }
    lend_arrivals(instance, objects)
    data, listed = data_files(objects, info)
    info = info.but(checksums=dict(sorted((files := files | data).items())))
    (folder := workspace.scratch()).mkdir()
    workspace.place(files, folder)
    if not info.shared_files:
        (folder / "artifacts").mkdir()
        for column in info.schema:
            for artifacts in workspace.column(column).artifacts() if column.encoding == "artifact" else ():
                workspace.place(artifacts, folder / "artifacts" / column.folder)
    disk.write(folder / DESCRIPTION, descriptions.dump(info))
    disk.seal(folder / DESCRIPTION)
    system.sync([folder.parent, *disk.folders_of(folder)])
    return Revision(instance, info, folder, {*files.values(), *listed})
