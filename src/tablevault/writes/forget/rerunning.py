"""Run a query again without the lost rows: a cell that comes out the same did not come from them."""

from functools import cache

import numpy as np
import pyarrow as pa

from tablevault.builders.references.source import Source
from tablevault.builders.types import CheckedQuery, SQLBuilder
from tablevault.engine.ingest.upsert import row_hashes
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.errors import FieldError, NotFoundError, TableVaultError
from tablevault.reads.metadata import metadata_frame
from tablevault.store.corrections import find_corrections
from tablevault.store.instances import Instance
from tablevault.store.records import QUERY_FIELD, BuilderInfo, Edge, InstanceInfo
from tablevault.values import tagged
from tablevault.values.column import AnyColumn, Column, positions
from tablevault.values.equality import differing_cells
from tablevault.values.keys import find_rows
from tablevault.writes.forget.losses import Loss, Losses


def follow_by_running(losses: Losses, instance: Instance, builder: BuilderInfo) -> bool:
    """Add the losses of a query's instance. False if it cannot be run, as when a source table is gone."""
    info, loss = instance.info, losses.of[instance.info.id]
    read = (edge for edge in info.lineage if (edge.builder, edge.field) == (builder.name, QUERY_FIELD))
    edges = {(edge.table, edge.selector): edge for edge in read}
    keeps_failed = bool(builder.trace and builder.trace.by_cell)
    find = cache(lambda *table: _without_losses(losses, info, edges[table], keeps_failed))
    try:
        spec = SQLBuilder.model_validate({"builder_type": builder.type, **builder.settings})
        result = CheckedQuery(spec, find).result
        names = [name for name in builder.columns if name in info.columns and name in result.columns]
        dtypes = {name: dtype for name, dtype in spec.dtypes.items() if name in names}
        now = with_dtypes({name: result.columns[name].whole() for name in names}, dtypes)
    except (TableVaultError, FieldError):
        return False
    if not now or not now.keys() >= set(info.primary_key):
        return False
    then = {name: _as_given(instance, name) for name in names}
    all_rows = positions(len(now[names[0]]))
    if info.primary_key:
        places = find_rows([now[name] for name in info.primary_key], instance.key())
    else:
        before = row_hashes(list(then.values()), positions(info.rows))
        places = find_rows([row_hashes(list(now.values()), all_rows)], [before])
    rows = np.flatnonzero(places >= 0)
    loss.drop(np.flatnonzero(places < 0))
    loss.erase([name for name in builder.columns if name not in now], rows)
    for name, cells in then.items():
        differs = differing_cells(cells.take(rows), now[name].take(places[rows]))
        loss.erase([name], np.setdiff1d(rows[differs], list(cells.failed)).astype(np.int64))
    is_local = builder.trace is not None and builder.trace.is_local_to_groups
    loss.unsettled |= not (is_local and np.array_equal(places[rows], all_rows))
    if any(losses.shifted(info, edge) for edge in edges.values()):
        numbers = result.rows
        loss.source_rows = numbers.take(pa.array(places, mask=places < 0)) if numbers.num_columns else numbers
    return True


def _as_given(instance: Instance, name: str) -> Column:
    """A column without its corrections."""
    cells = instance.stored(name).whole()
    if not instance.column_info(name).corrected:
        return cells
    marks = {row: mark.note for row, mark in instance.marks(name) if mark.state == "corrected"}
    found, values = find_corrections(instance.layout, instance.table, list(marks.values())), cells.values()
    for row, note in marks.items():
        values[row] = tagged.decode(found[note].replaced.encode())
    return Column.of(values).but(failed=cells.failed)


def _without_losses(losses: Losses, reader: InstanceInfo, edge: Edge, keeps_failed: bool) -> Source:
    """What an edge read, or what is most like it, with no lost row, and with null for each lost cell."""
    if edge.table.lower() == "_corrections":
        frame = metadata_frame(losses.store, edge.table)
        ids = frame.columns["correction_id"].values()
        kept = np.flatnonzero([each not in losses.altered_corrections for each in ids])
        return Source(edge.table, len(kept), list(frame.columns), (), lambda n: frame.columns[n].take(kept))
    if (source := losses.source(reader, edge) or losses.shifted(reader, edge)) is None:
        losses.has_stand_ins = True
        then = losses.store.catalog.instance(edge.instance_id or "", archived=True)
        if not (others := successors(losses, edge)):
            raise NotFoundError(f'what "{edge.table}" held at the time is not kept')
        source = next((each for each in others if then and each.info.sequence > then.sequence), others[-1])
    info, loss = source.info, losses.of.get(source.info.id, Loss())
    rows = np.delete(positions(info.rows), loss.dropped)

    def load(name: str) -> AnyColumn:
        cells = source.stored(name).take(np.where(np.isin(rows, loss.at([name])), -1, rows))
        return cells if keeps_failed else cells.but(failed={})

    names = [name for name in info.columns if name in edge.columns or not edge.whole]
    files = [each.name for each in source.artifact_columns]
    return Source(edge.table, len(rows), names, info.primary_key, load, files)


def successors(losses: Losses, edge: Edge) -> list[Instance]:
    """For a deleted instance: the others of its table, or of one that has since had the table's name."""
    named = losses.store.catalog.table_named(edge.table)
    others = losses.of_table([edge.table_id or ""]) or losses.of_table([named.id] if named else [])
    return [each for each in others if edge.columns.keys() <= each.info.columns.keys()]
