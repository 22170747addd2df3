"""Which cells of a column builder read a cell that is lost."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.references.resolved import Resolved
from tablevault.builders.references.source import Source
from tablevault.builders.spec import FEATURES_FIELD
from tablevault.provenance.inputs import BuilderInputs
from tablevault.store.instances import Instance
from tablevault.store.records import SELF, BuilderInfo, Edge
from tablevault.values.column import positions
from tablevault.writes.forget.deciding.classifiers import lose_classifier
from tablevault.writes.forget.deciding.losses import Losses
from tablevault.writes.forget.deciding.rows import reads_harm

_BY_OWN_KEY = "[self.key]>>"


def follow_cells(losses: Losses, instance: Instance, builder: BuilderInfo, edges: Sequence[Edge]) -> None:
    """`edges` are those to other tables that read a harmed column."""
    info, loss, cache = instance.info, losses.of[instance.info.id], losses.cache_for(instance)
    inputs, own = BuilderInputs(cache, instance, builder), cache.source(instance)
    columns = [name for name in builder.columns if name in info.columns]
    is_hit = np.zeros(info.rows, bool)

    def marked(source: Source, names: Sequence[str]) -> NDArray[np.bool_] | None:
        lost = losses.of.get(cache.owner(source).info.id)
        if lost is None or not len(rows := lost.at(names)):
            return None
        mask = np.zeros(source.length, bool)
        mask[rows] = True
        return mask

    is_unaligned = False
    for use in inputs.uses():
        if use.by_position and use.source is not own:
            lost = losses.of.get(cache.owner(use.source).info.id)
            is_unaligned |= not np.array_equal(lost.dropped if lost else [], loss.dropped)
            if info.unsettled or info.by_hand:  # positions are no longer those that the builder saw
                is_hit |= marked(use.source, use.columns) is not None
    loss.unsettled |= is_unaligned or (len(loss.dropped) > 0 and inputs.takes_position)

    references = list(inputs.references(positions(info.rows)))
    for resolved in references:
        is_hit |= resolved.reads_any(marked)
    followed = inputs.resolved_references
    for edge in edges:
        if (
            edge.field == FEATURES_FIELD
            or (edge.reference in followed and inputs.is_input(edge))
            or not reads_harm(losses, instance, inputs, edge)
        ):
            continue
        rows = losses.by_name(instance, edge) if edge.reference.endswith(_BY_OWN_KEY) else None
        is_hit[positions(info.rows) if rows is None else rows] = True
    for edge in info.lineage:  # one of its own columns, which was then dropped by hand
        if edge.builder == builder.name and edge.table == SELF and not edge.columns.keys() <= set(own.names):
            is_hit |= bool(edges) or loss.size > 0
    is_hit[loss.holding(columns)] = True
    if any(use.source is own and not set(columns).isdisjoint(use.columns) for use in inputs.uses()):
        _follow_earlier_rows(references, own, columns, is_hit)
    if is_hit.all() and info.rows - len(loss.dropped) > 1:
        loss.by_column.add(builder.name)
    loss.erase(columns, np.setdiff1d(np.flatnonzero(is_hit), loss.dropped))
    if inputs.features:
        features = inputs.resolved_features(positions(info.rows))
        if features.reads_any(marked).any() if features else any(e.field == FEATURES_FIELD for e in edges):
            lose_classifier(losses, instance, builder)


def _follow_earlier_rows(
    references: Sequence[Resolved], own: Source, columns: Sequence[str], is_hit: NDArray[np.bool_]
) -> None:
    """A builder that reads its own earlier rows passes a loss on from row to row."""
    first = int(is_hit.argmax()) if is_hit.any() else len(is_hit)
    for row in (first + np.flatnonzero(~is_hit[first:])).tolist():
        is_hit[row] = any(
            read.source is own and not set(columns).isdisjoint(read.columns) and is_hit[read.rows].any()
            for resolved in references
            for read in resolved.reads(row)
        )
