"""Read the records of the calls that made a cell, or that trained the classifier which predicted it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.provenance.sources import InstanceCache
from tablevault.reads.explain.explanation import Audit, Call, Prediction, TrainingCalls
from tablevault.reads.explain.made_by import MadeBy
from tablevault.reads.recorded import arguments_of
from tablevault.store import calls
from tablevault.store.instances import Instance
from tablevault.store.journal import SCHEMA
from tablevault.store.marks import Mark
from tablevault.store.origins import cost_of, read_origins
from tablevault.store.records import RecordedRead, SegmentInfo, WalkInfo
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.column import Rows

Origin = tuple[str, int]
"""A segment, and a call's number in it."""

_COLUMNS = [name for name in SCHEMA.names if name not in ("value", "objects")]


@dataclass(frozen=True)
class Attempts:
    """A call's record, after those of the failed tries that led to it."""

    segment: SegmentInfo
    records: list[dict[str, Any]]

    @property
    def reads(self) -> list[RecordedRead]:
        return msgspec.json.decode(self.records[-1]["reads"] or "[]", type=list[RecordedRead])

    def call(self, arguments: dict[str, Any], executed_by: str) -> Call:
        last = self.records[-1]
        detail = tagged.decode((last["detail"] or "{}").encode())
        return Call(
            author=self.segment.author,
            process_id=self.segment.operation,
            time=last["time"].isoformat(timespec="microseconds"),
            latency=last["duration"] / 1e6,
            reused=self.segment.operation != executed_by,
            arguments=arguments,
            prompt=detail.get("prompt"),
            request=detail.get("request"),
            reply=detail.get("reply"),
            requested_model=detail.get("requested_model"),
            model=last["model"],
            input_tokens=self._total("input_tokens"),
            output_tokens=self._total("output_tokens"),
            cost=None if any(each["unpriced"] for each in self.records) else self._total("cost"),
            attempts=len(self.records),
            errors=tuple(each["error"] for each in self.records if each["error"]),
            traceback=detail.get("traceback"),
            reads=tuple({"method": each.method, "arguments": arguments_of(each)} for each in self.reads),
        )

    def _total(self, name: str) -> Any:
        known = [each[name] for each in self.records if each[name] is not None]
        return sum(known) if known else None


def read_attempts(store: Store, origins: Iterable[Origin]) -> dict[Origin, Attempts]:
    """Each segment is opened once, however many of its calls are wanted."""
    wanted: dict[str, set[int]] = defaultdict(set)
    for name, number in origins:
        wanted[name].add(number)
    found = {}
    for name, numbers in wanted.items():
        if segment := store.catalog.segment(name):
            tries = dict(_tries(store, segment, sorted(numbers)))
            every = sorted({each for listed in tries.values() for each in listed})
            table = calls.read_calls(store.layout.segment(name), np.array(every, np.int64), _COLUMNS)
            records = dict(zip(every, table.to_pylist(), strict=True))
            for number, listed in tries.items():
                found[name, number] = Attempts(segment, [records[each] for each in listed])
    return found


def _tries(store: Store, segment: SegmentInfo, numbers: list[int]) -> Iterator[tuple[int, list[int]]]:
    if not segment.errors:
        yield from ((number, [number]) for number in numbers)
        return
    table = calls.read_segment(store.layout.segment(segment.id), ["key", "error"])
    failed = pc.indices_nonzero(table["error"].is_valid()).cast(pa.int64())
    keys = table["key"].take(failed)
    for number in numbers:
        same = failed.filter(pc.equal(keys, table["key"][number])).to_pylist()
        yield number, [*(each for each in same if each < number), number]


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
