"""Find what made a cell: the instance in which it was executed or written, behind any edits since, and
the call, the file or the classifier that gave its value.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.builders.steps import Origin
from tablevault.formats.incoming import ARTIFACT_NAME
from tablevault.provenance.computed import answered_in
from tablevault.provenance.sources import InstanceCache
from tablevault.reads.explain import explanation
from tablevault.reads.listing import fields_of, shown_as
from tablevault.reads.recorded import arguments_of
from tablevault.store import calls
from tablevault.store.arrivals import Delivery
from tablevault.store.calls import cost_of, read_origins
from tablevault.store.instances import Instance
from tablevault.store.journal import SCHEMA
from tablevault.store.marks import Mark
from tablevault.store.names import url_scheme
from tablevault.store.records import BuilderInfo, RecordedRead, SegmentInfo, WalkInfo, Watched
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.column import Rows
from tablevault.values.keys import find_rows
from tablevault.values.lazy import pc
from tablevault.values.records import Record

_IN_DETAIL = ("prompt", "request", "reply", "requested_model", "traceback")
_COLUMNS = [name for name in SCHEMA.names if name not in ("value", "objects")]


class MadeBy(Record, frozen=True):
    """With no builder, an author wrote the cell."""

    instance: Instance
    row: int
    builder: BuilderInfo | None = None
    origin: Origin | None = None


def find_made_by(
    cache: InstanceCache, instance: Instance, row: int, column: str, mark: Mark | None
) -> MadeBy:
    if mark and mark.state == "written":
        return MadeBy(instance, row)
    if instance.column_info(column).builder is None:
        return MadeBy(_writer(cache, instance, column), row)
    if mark and mark.kind.is_older and column not in instance.info.given_columns:
        for maker, rows in answered_in(cache, instance, column, np.array([row])):
            if len(rows):
                instance, row = maker, int(rows[0])
                break
        else:
            return MadeBy(instance, row)
    if (executed := unedited(cache, instance)) is not instance and not executed.archived:
        if (then := same_row(cache, instance, row, executed)) < 0:  # added by hand, and corrected since
            return MadeBy(instance, row)
        instance, row = executed, then
    made_by = _executed(instance, row, column)
    return _kept_from(cache, made_by, column) or made_by


def unedited(cache: InstanceCache, instance: Instance) -> Instance:
    while instance.info.edited and (origin := cache.instance(instance.info.unedited or instance.info.origin)):
        instance = origin
    return instance


def same_row(cache: InstanceCache, instance: Instance, row: int, other: Instance) -> int:
    """The position in `other` of the row with the same key, or -1."""
    own, source = cache.source(instance), cache.source(other)
    wanted = [own.stored(name).take(np.array([row])) for name in source.primary_key]
    return int(find_rows(source.key_columns, wanted)[0])


def _executed(instance: Instance, row: int, column: str) -> MadeBy:
    builder = instance.info.maker(column)
    return MadeBy(instance, row, builder, instance.origin(builder, row) if builder else None)


def _kept_from(cache: InstanceCache, made_by: MadeBy, column: str) -> MadeBy | None:
    """A row that only `keep_old` keeps has its sources in the last execution that yielded it."""
    instance, catalog = made_by.instance, cache.store.catalog
    if (index := instance.info.index) is None or not index.settings.get("keep_old"):
        return None
    yielded = _executed(instance, made_by.row, instance.info.primary_key[0]).origin
    segment = catalog.segment(yielded[0]) if yielded else None
    operation = catalog.operation(segment.operation) if segment else None
    earlier = cache.instance(operation.instance_id) if operation else None
    if earlier is None or earlier.archived or earlier.info.id == instance.info.id:
        return None
    if column not in earlier.info.columns or earlier.info.primary_key != instance.info.primary_key:
        return None
    row = same_row(cache, instance, made_by.row, earlier)
    then = _executed(earlier, row, column) if row >= 0 else None
    return then if then and then.origin == made_by.origin else None


def _writer(cache: InstanceCache, instance: Instance, column: str) -> Instance:
    """The instance whose write brought in a column that no builder made."""
    if not instance.info.builders:
        return unedited(cache, instance)
    while instance.info.edited and (origin := cache.instance(instance.info.origin)):
        before = origin.info.columns.get(column)
        operation = cache.store.catalog.operation(instance.info.operation)
        is_write = operation is not None and operation.kind == "write_instance"
        if before is None or (is_write and before.digest != instance.column_info(column).digest):
            break
        instance = origin
    return instance


def source_file(cache: InstanceCache, cell: MadeBy, origin: Watched | Delivery) -> explanation.File | None:
    """The file that a cell's row was read from. Where a folder's file was not kept, the folder."""
    if (place := origin.path) is None:
        return None
    is_local, own = place != "-" and not url_scheme(place), cache.source(cell.instance)
    path = os.path.join(cell.instance.layout.root, place) if is_local else place
    if origin.folder:
        for name in cell.builder.columns if cell.builder else [ARTIFACT_NAME]:
            if name in own.artifact_columns and (file := own.stored(name).value(cell.row)):
                inside = os.path.join(path, *file.name.split("/")) if is_local else f"{path}/{file.name}"
                return explanation.File(path=inside, checksum=file.checksum)
    return explanation.File(path=path, checksum=origin.checksum or None, query=origin.query)


class Attempts(Record, frozen=True):
    """A call's record, after those of the failed tries that led to it."""

    segment: SegmentInfo
    records: list[dict[str, Any]]

    @property
    def reads(self) -> list[RecordedRead]:
        return msgspec.json.decode(self.records[-1]["reads"] or "[]", type=list[RecordedRead])

    def explained(
        self, store: Store, arguments: dict[str, Any], executed_by: str
    ) -> tuple[explanation.Call, tuple[explanation.StepCall, ...]]:
        """The call, with the cost of its steps; and those, after its own answers that were rejected."""
        rejected = [Attempts(self.segment, [each]) for each in self.records[:-1] if each["model"]]
        steps = list(self._steps(store))
        spent = [*self.records, *(each.records[0] for each in steps)]
        shown = tuple(each._as_step(executed_by) for each in (*rejected, *steps))
        return explanation.Call(**self._facts(spent, executed_by), arguments=arguments), shown

    def _steps(self, store: Store) -> Iterator["Attempts"]:
        """Those within a step come before it, as they ended first."""
        listed = msgspec.json.decode(self.records[-1]["steps"] or "[]", type=list[Origin])
        found = read_attempts(store, listed, alone=True)
        for step in filter(None, map(found.get, listed)):
            yield from step._steps(store)
            yield step

    def _as_step(self, executed_by: str) -> explanation.StepCall:
        record, facts = self.records[0], self._facts(self.records, executed_by)
        detail, value = (tagged.decode((record.get(name) or "null").encode()) for name in ("detail", "value"))
        function, arguments = (detail or {}).get("function"), (detail or {}).get("arguments", {})
        return explanation.StepCall(**facts, function=function, arguments=arguments, result=value)

    def _facts(self, spent: Sequence[dict[str, Any]], executed_by: str) -> dict[str, Any]:
        def total(name: str) -> Any:
            known = [each[name] for each in spent if each[name] is not None]
            return sum(known) if known else None

        last = self.records[-1]
        detail = tagged.decode((last["detail"] or "{}").encode())
        return {
            **{name: detail.get(name) for name in _IN_DETAIL},
            **{name: total(name) for name in ("input_tokens", "output_tokens")},
            "author": self.segment.author,
            "process_id": self.segment.operation,
            "time": last["time"].isoformat(timespec="microseconds"),
            "latency": last["duration"] / 1e6,
            "reused": self.segment.operation != executed_by,
            "model": last["model"],
            "cost": None if any(each["unpriced"] for each in spent) else total("cost"),
            "attempts": len(self.records),
            "errors": tuple(each["error"] for each in self.records if each["error"]),
            "reads": tuple({"method": each.method, "arguments": arguments_of(each)} for each in self.reads),
        }


def read_attempts(store: Store, origins: Iterable[Origin], *, alone: bool = False) -> dict[Origin, Attempts]:
    """Each segment is opened once. With `alone`, a call has its result, and not the tries before it."""
    wanted: dict[str, set[int]] = defaultdict(set)
    for name, number in origins:
        wanted[name].add(number)
    found, columns = {}, SCHEMA.names if alone else _COLUMNS
    for name, numbers in wanted.items():
        if segment := store.catalog.segment(name):
            tries = {each: [each] for each in sorted(numbers)}
            if segment.errors and not alone:
                tries = dict(_tries(store, segment, tries))
            every = sorted({each for listed in tries.values() for each in listed})
            table = calls.read_calls(store.layout.segment(name), np.array(every, np.int64), columns)
            records = dict(zip(every, table.to_pylist(), strict=True))
            for number, listed in tries.items():
                found[name, number] = Attempts(segment, [records[each] for each in listed])
    return found


def _tries(store: Store, segment: SegmentInfo, numbers: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
    """Each call's number, and the numbers of its failed tries and itself."""
    table = calls.read_segment(store.layout.segment(segment.id), ["key", "error"])
    failed = pc.indices_nonzero(table["error"].is_valid()).cast(pa.int64())
    keys = table["key"].take(failed)
    for number in numbers:
        same = failed.filter(pc.equal(keys, table["key"][number])).to_pylist()
        yield number, [*(each for each in same if each < number), number]


def explain_prediction(
    cache: InstanceCache, made_by: MadeBy, mark: Mark, label: Any, *, lists_keys: bool
) -> explanation.Prediction:
    (confidence, walk_id), cascade = mark.prediction, made_by.builder.cascade if made_by.builder else None
    if cascade is None or (walk := cascade.walk(walk_id)) is None:
        return explanation.Prediction(confidence=confidence)
    own = [each for each in cascade.labels if each.label == label]
    find = partial(_training, cache.store, made_by.instance, walk, lists_keys)
    training = cache.source(made_by.instance).kept(("training", walk_id, lists_keys), lambda: tuple(find()))
    facts = fields_of(walk) | {"most_wrong": min(walk.budget, walk.predicted)}
    facts["label_audits"] = sum(each.audits for each in own)
    facts["label_disagreements"] = sum(each.disagreements for each in own)
    audit = shown_as(explanation.PredictionAudit, facts)
    return shown_as(explanation.Prediction, facts, confidence=confidence, training=training, audit=audit)


def _training(
    store: Store, instance: Instance, walk: WalkInfo, lists_keys: bool
) -> Iterator[explanation.TrainingCalls]:
    origins = read_origins(walk.training_calls, instance.path_of)
    made: dict[tuple[str, str], list[Rows]] = defaultdict(list)
    by_segment = origins.rows_by_segment()
    segments = filter(None, map(store.catalog.segment, by_segment))
    for segment in sorted(segments, key=lambda each: each.sequence):
        made[segment.operation, segment.author].append(by_segment[segment.id])
    for (operation, author), groups in made.items():
        own, keys = origins.take(np.concatenate(groups)), list[str]()
        if lists_keys:
            for name, rows in own.rows_by_segment().items():
                records = calls.read_calls(store.layout.segment(name), np.unique(own.number[rows]), ["row"])
                keys += records["row"].drop_null().to_pylist()
        yield explanation.TrainingCalls(
            process_id=operation,
            author=author,
            calls=len(own.number),
            cost=cost_of(own, store.layout.segment),
            keys=tuple(tagged.decode_all(key.encode() for key in keys)),
        )
