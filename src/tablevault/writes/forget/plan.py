"""All that one `forget` removes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product

import numpy as np

from tablevault.builders.spec import FEATURES_FIELD
from tablevault.store import log
from tablevault.store.calls import read_segment
from tablevault.store.records import QUERY_FIELD, Correction, InstanceInfo, OperationInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import ERASED, HashedKeys, Tombstone, covered_tables, forgotten_keys
from tablevault.values.column import Rows
from tablevault.values.records import Record
from tablevault.writes.forget.calls import SegmentLoss, find_calls, written_instances
from tablevault.writes.forget.corrections import lost_corrections, moved_cell
from tablevault.writes.forget.following import Start, follow
from tablevault.writes.forget.identity import Key, other_keys, rows_named
from tablevault.writes.forget.losses import ForgetScope, Losses, quotes_rows, union
from tablevault.writes.forget.quotes import Quotes, find_quotes


class ForgetPlan(Record, frozen=True):
    losses: Losses
    quotes: Quotes
    segments: list[SegmentLoss]
    corrections: Mapping[str, Correction]
    emptied: set[str]
    """The ids of the corrections that stay, without the answer that they replaced."""
    operations: set[str]
    """Those that were about lost rows alone, so that all their free text goes."""
    written: Mapping[str, bool]
    more_keys: Mapping[str, list[HashedKeys]]
    """By tombstone: other keys that its rows have had, which no tombstone has yet."""

    @property
    def tables(self) -> set[str]:
        return self.losses.tables | {each.info.table_id for each in self.segments}

    def text(self, text: str, table_id: str | None, operation: str = "", *, is_error: bool = False) -> str:
        """Free text of a table or an operation, as it is kept."""
        quotes = self.quotes
        if table_id in self.losses.tables:
            is_quote = quotes.in_error(text) if is_error else quotes.has_text(text)
        else:
            is_quote = quotes.has_text(text) if is_error else quotes.has_key(text)
        return ERASED if text and (is_quote or operation in self.operations) else text

    def operation(self, info: OperationInfo) -> OperationInfo:
        table_id = info.table_id
        if any(each.info.operation == info.id for each in self.segments):
            table_id = min(self.losses.covered)
        error = info.error and self.text(info.error, table_id, info.id, is_error=True)
        notes = tuple(self.text(note, table_id) for note in info.notes)
        texts = {name: str(value) for name, value in info.arguments.items() if name in log.TEXT_ARGUMENTS}
        kept = {name: self.text(text, table_id, info.id) for name, text in texts.items()}
        return info.but(error=error, notes=notes, arguments={**info.arguments, **kept})

    def correction(self, each: Correction) -> Correction:
        """As it is kept."""
        if each.id in self.corrections:
            facts = {n: getattr(each, n) for n in ("id", "author", "created", "operation", "instance_id")}
            return Correction(key="null", column=each.column, withdrawn=True, erased=True, **facts)
        if each.id in self.emptied and not each.withdrawn:
            each = each.but(replaced="null", failure=ERASED, prediction=None)
        reason = ERASED if self.quotes.has_text(each.reason) else each.reason
        failure = ERASED if self.quotes.in_error(each.failure or "") else each.failure
        judged = tuple(moved_cell(self.losses, each, cell) for cell in each.judged)
        return each.but(reason=reason, failure=failure, judged=judged)

    def lost_settings(self, info: InstanceInfo) -> dict[str, set[str]]:
        """By builder: the fields that were resolved from lost cells, as `examples` and `choices` can be."""
        losses, found = self.losses, defaultdict[str, set[str]](set)
        for edge in info.lineage if info.id in losses.reached and losses.scope.has(info.id) else ():
            builder, name = info.builder(edge.builder), edge.field.partition(".")[0]
            if builder and name in builder.settings and edge.field not in (QUERY_FIELD, FEATURES_FIELD):
                source = losses.live.get(edge.instance_id or "")
                is_altered = info.revision or info.id not in losses.live
                was_missed = is_altered and (source is None or source.info.revision)
                if losses.is_harmed(info, edge) or (losses.scope.is_check and was_missed):
                    found[builder.name].add(name)
        return found


def make_plan(
    store: Store, tombstones: Sequence[Tombstone], scope: ForgetScope, keys: Sequence[Key] = ()
) -> ForgetPlan:
    """`keys` are those of the first tombstone, where they are known."""
    losses = Losses(store, scope)
    start, more_keys = _find_rows(losses, tombstones)
    corrections = [each for history in losses.histories.values() for each in history]

    def walk(kept: set[str] | None) -> ForgetPlan:
        """A lost correction, or what a lost call wrote, may lead to more, so this goes on until none does."""
        nonlocal start
        losses.begin_walk(kept)
        while True:
            size, altered = sum(each.size for each in losses.of.values()), len(losses.altered_corrections)
            follow(losses, start)
            has_grown = sum(each.size for each in losses.of.values()) > size
            if has_grown or not size:
                quotes = find_quotes(losses, keys)
            calls = find_calls(losses, quotes)
            written, operations = written_instances(losses, calls)
            lost, emptied = lost_corrections(losses, quotes, operations)
            lost = {**start.corrections, **lost}
            plan = ForgetPlan(losses, quotes, calls.segments, lost, emptied, operations, written, more_keys)
            losses.altered_corrections = {each.id for each in corrections if plan.correction(each) != each}
            edges = [edge for name in losses.of for edge in losses.live[name].info.lineage]
            is_unsure = has_grown and (losses.has_stand_ins or any(edge.builder is None for edge in edges))
            is_read = len(losses.altered_corrections) > altered and any(map(quotes_rows, edges))
            is_same = written == start.written and lost.keys() == start.corrections.keys()
            if is_same and not (is_unsure or is_read):
                break
            start = start.but(corrections=lost, written=written, is_quoted=quotes.has_text)
        made = {each.operation for each in lost.values()}
        made -= {each.operation for each in corrections if each.id not in lost}
        quotes, segments = quotes.with_messages(calls.errors), _with_ingests(losses, quotes, calls.segments)
        return plan.but(quotes=quotes, segments=segments, operations=operations | made)

    plan = walk(None)
    return walk({each.id for each in corrections} - plan.corrections.keys()) if losses.has_doubts else plan


def _with_ingests(losses: Losses, quotes: Quotes, found: list[SegmentLoss]) -> list[SegmentLoss]:
    """The record of an ingest's call has no cells, but its path or its query may quote a row."""
    by_id = {each.info.id: each for each in found}
    for info in losses.store.catalog.segments():
        if info.index and not info.reusable and info.table_id in losses.covered:
            details = read_segment(losses.store.layout.segment(info.id), ["detail"])["detail"].to_pylist()
            if (mask := np.array([quotes.has_text(each or "") for each in details])).any():
                loss = by_id.setdefault(info.id, SegmentLoss(info, np.zeros_like(mask), 0, {}))
                loss.trimmed["detail"] = mask | loss.trimmed.get("detail", False)
    return list(by_id.values())


def _find_rows(losses: Losses, tombstones: Sequence[Tombstone]) -> tuple[Start, dict[str, list[HashedKeys]]]:
    """The rows of each covered instance; and by tombstone, their other keys that none has yet."""
    tables = losses.store.catalog.tables(deleted_too=True)
    rows, named, more = dict[str, Rows](), [], defaultdict(list)
    for tombstone in tombstones:
        covered = covered_tables(tables, tombstone)
        ids = {tombstone.table_id, *(each.id for each in covered)}
        instances = losses.of_table(ids)
        rows_of = partial(rows_named, losses, instances)
        stored = [keys for each in covered for keys in forgotten_keys(losses.store, each)]
        found = other_keys(losses, instances, tombstone.keys)
        for keys in found:
            known = rows_of([each for each in stored if each.columns == keys.columns])
            if not all(np.isin(some, known[name]).all() for name, some in rows_of([keys]).items()):
                more[tombstone.id].append(keys)
        for name, some in rows_of([*tombstone.keys, *found]).items():
            rows[name] = union([some, rows.get(name, some)])
        layouts = {info.primary_key for info in losses.infos if info.table_id in ids}
        for table_id, keys in product(ids, [*tombstone.keys, *found]):
            named.append((table_id, keys.but(is_key=keys.is_key or keys.columns in layouts)))
        losses.covered |= ids
    return Start(rows, named), more
