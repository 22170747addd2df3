"""Explain a cell that a cascade's classifier made."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tablevault.provenance.sources import InstanceCache
from tablevault.reads.explain.explanation import Audit, Prediction, TrainingCalls
from tablevault.reads.explain.made_by import MadeBy
from tablevault.store import calls
from tablevault.store.cascades import WalkInfo
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.origins import cost_of, read_origins
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.column import Rows


def explain_prediction(
    cache: InstanceCache, made_by: MadeBy, mark: Mark, label: Any, *, lists_keys: bool
) -> Prediction:
    (confidence, walk_id), cascade = mark.prediction, made_by.builder.cascade if made_by.builder else None
    if cascade is None or (walk := cascade.walk(walk_id)) is None:
        return Prediction(confidence=confidence)
    own = [each for each in cascade.labels if each.label == label]
    return Prediction(
        confidence=confidence,
        trained_on=walk.trained_on,
        training=cache.source(made_by.instance).kept(
            ("training", walk_id, lists_keys),
            lambda: tuple(_training(cache.store, made_by.instance, walk, lists_keys)),
        ),
        audit=Audit(
            predicted=walk.predicted,
            audits=walk.audits,
            disagreements=walk.disagreements,
            unanswered=walk.unanswered,
            most_wrong=min(walk.budget, walk.predicted),
            confidence=walk.confidence,
            label_audits=sum(each.audits for each in own),
            label_disagreements=sum(each.disagreements for each in own),
        ),
    )


def _training(store: Store, instance: Instance, walk: WalkInfo, lists_keys: bool) -> Iterator[TrainingCalls]:
    origins = read_origins(walk.training_calls, instance.path_of)
    made: dict[tuple[str, str], list[Rows]] = defaultdict(list)
    by_segment = origins.rows_by_segment()
    for segment in sorted(
        filter(None, map(store.catalog.segment, by_segment)), key=lambda each: each.sequence
    ):
        made[segment.operation, segment.author].append(by_segment[segment.id])
    for (operation, author), groups in made.items():
        own, keys = origins.take(np.concatenate(groups)), list[str]()
        for name, rows in own.rows_by_segment().items() if lists_keys else ():
            records = calls.read_calls(store.layout.segment(name), np.unique(own.number[rows]), ["row"])
            keys += records["row"].drop_null().to_pylist()
        yield TrainingCalls(
            process_id=operation,
            author=author,
            calls=len(own.number),
            cost=cost_of(own, store.layout.segment),
            keys=tuple(tagged.decode_all(key.encode() for key in keys)),
        )
