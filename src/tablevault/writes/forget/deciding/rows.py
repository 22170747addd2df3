"""Which of the rows that an index builder made are lost with its sources' rows."""

from collections.abc import Sequence

import numpy as np

from tablevault.provenance.flows import passes_rows_on
from tablevault.provenance.index_rows import has_source_order, source_columns, source_rows
from tablevault.provenance.stored_builder import BuilderInputs
from tablevault.store.instances import Instance
from tablevault.store.records import BuilderInfo, Edge
from tablevault.values.column import positions
from tablevault.writes.forget.deciding.losses import Losses, union

_ROWS_FIELD = "arguments.df"


def follow_function(losses: Losses, instance: Instance, builder: BuilderInfo, edges: Sequence[Edge]) -> None:
    """`edges` are those that read a harmed column."""
    if passes_rows_on(builder):
        if not _follow_copy(losses, instance, builder, edges):
            _follow_lost_copy(losses, instance, builder, edges)
        return
    inputs = BuilderInputs(losses.cache_for(instance), instance, builder)
    follow_by_column(losses, instance, builder, [e for e in edges if reads_harm(losses, instance, inputs, e)])


def reads_harm(losses: Losses, instance: Instance, inputs: BuilderInputs, edge: Edge) -> bool:
    """For a reference that is the same for all rows: whether a cell that it selects is lost."""
    if (harmed := losses.harmed(instance.info, edge)) is None:
        return True
    selected = inputs.rows_read(edge)
    return bool(len(harmed if selected is None else np.intersect1d(selected, harmed)))


def follow_by_column(losses: Losses, instance: Instance, builder: BuilderInfo, edges: Sequence[Edge]) -> None:
    """Any row may hold what was lost. Only those with a kept source row's key stay, and only that."""
    if not edges:
        return
    info, loss = instance.info, losses.of[instance.info.id]
    loss.unsettled = True
    loss.by_column.add(builder.name)
    kept = set(info.primary_key)
    for edge in edges:
        rows = losses.by_name(instance, edge)
        loss.drop(positions(info.rows) if rows is None else rows)
        kept.update(edge.primary_key)
        for keys in losses.gone(edge.table_id):  # as where each row is a pair of source rows
            others = set(info.primary_key) - set(edge.primary_key) if len(keys.columns) == 1 else ()
            loss.drop(union(losses.matching(instance, keys, [name]) for name in others))
    loss.erase([name for name in builder.columns if name not in kept], positions(info.rows))


def _follow_lost_copy(
    losses: Losses, instance: Instance, builder: BuilderInfo, edges: Sequence[Edge]
) -> None:
    """Its source is deleted. Each row came from one source row, so the key is enough to tell which."""
    for edge in edges:
        if (rows := losses.by_name(instance, edge)) is None:
            follow_by_column(losses, instance, builder, [edge])
        else:
            losses.of[instance.info.id].drop(rows)


def _follow_copy(losses: Losses, instance: Instance, builder: BuilderInfo, edges: Sequence[Edge]) -> bool:
    """False if the source rows cannot be told."""
    info, loss, cache = instance.info, losses.of[instance.info.id], losses.cache_for(instance)
    arguments, found = BuilderInputs(cache, instance, builder).of_row(0)
    read = next((each for each in found if each.field == _ROWS_FIELD), None)
    if read is None or read.instance is None or read.rows is None or read.instance.info.id not in losses.of:
        return False
    lost = losses.of[read.instance.info.id]
    came_from, exploded = source_columns(builder, arguments, read.columns)
    options = {name for name, value in arguments.items() if value is not None}
    uses = BuilderInputs(cache, instance, builder).uses()
    loss.unsettled |= "nrows" in options or len(uses) > 1 or any(use.by_position for use in uses)
    if has_source_order(cache, instance, builder):
        behind = source_rows(cache.source(read.instance), arguments, read, exploded)

        def made_from(rows: np.ndarray) -> np.ndarray:
            return np.flatnonzero(np.isin(behind, rows))

        if len(behind) != info.rows:
            return False
    else:
        if not (names := [name for name in info.primary_key if came_from[name] != exploded]):
            return False
        source = read.instance

        def made_from(rows: np.ndarray) -> np.ndarray:
            return losses.matching(
                instance, losses.hashed(source, [came_from[n] for n in names], rows), names
            )

    loss.drop(made_from(lost.dropped))
    for name, given in came_from.items():
        if given in lost.erased and len(rows := np.setdiff1d(made_from(lost.erased[given]), loss.dropped)):
            if name in info.primary_key or given == exploded:
                loss.drop(rows)
                loss.unsettled = True
            else:
                loss.erase([name], rows)
    return True
