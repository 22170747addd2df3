"""Which cascades may have learnt from a lost row. Each loses its state and its predicted cells."""

import numpy as np

from tablevault.store.instances import Instance
from tablevault.store.records import BuilderInfo
from tablevault.writes.forget.deciding.losses import Losses


def follow_classifier(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    """After the builder's other losses are known."""
    info, cascade = instance.info, builder.cascade
    predicted = sum(info.columns[name].predicted for name in builder.columns if name in info.columns)
    if not (cascade or predicted):
        return
    # `keep_old` carries predicted cells along, without the state that made them.
    has_lost_rows = not cascade or cascade.has_lost_rows or predicted > cascade.predicted or info.by_hand
    if (
        len(losses.of[info.id].holding(builder.columns))
        or (cascade and cascade.has_untraced_rows)
        or (has_lost_rows and _had_lost_rows(losses, instance))
    ):
        lose_classifier(losses, instance, builder)


def _had_lost_rows(losses: Losses, instance: Instance) -> bool:
    """Whether an earlier instance of the table did, or may have. Of a deleted one there is no telling."""
    catalog, table_id = losses.store.catalog, instance.info.table_id
    earlier = (
        loss
        for name, loss in losses.of.items()
        if losses.live[name].info.table_id == table_id and name != instance.info.id
    )
    return any(
        len(loss.dropped) or loss.erased or loss.predicted for loss in earlier
    ) or not losses.reached.isdisjoint(catalog.instance_ids(table_id, archived=True))


def lose_classifier(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    for name in builder.columns:
        losses.of[instance.info.id].predicted[name] = np.array(sorted(instance.predictions(name)), np.int64)
