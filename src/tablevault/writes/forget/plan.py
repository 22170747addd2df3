"""All that one `forget` removes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from tablevault.builders.spec import FEATURES_FIELD
from tablevault.provenance.row_maps import QUERY_FIELD
from tablevault.store import log
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.records import Correction, InstanceInfo, OperationInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import HashedKeys, Tombstone, covered_tables, forgotten_keys
from tablevault.values.column import Rows
from tablevault.writes.forget.calls import SegmentLoss, find_calls, written_instances
from tablevault.writes.forget.choosing import Key
from tablevault.writes.forget.corrections import lost_corrections, moved_cell, quoting_corrections
from tablevault.writes.forget.following import Start, follow
from tablevault.writes.forget.identity import other_keys, rows_named
from tablevault.writes.forget.losses import ForgetScope, Losses, quotes_rows, union
from tablevault.writes.forget.quotes import ERASED, Quotes, find_quotes


@dataclass(frozen=True)
class ForgetPlan:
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
        return info.but(
            error=info.error and self.text(info.error, table_id, info.id, is_error=True),
            notes=tuple(self.text(note, table_id) for note in info.notes),
            arguments={
                name: self.text(str(value), table_id, info.id) if name in log.TEXT_ARGUMENTS else value
                for name, value in info.arguments.items()
            },
        )

    def correction(self, each: Correction) -> Correction:
        """As it is kept."""
        if each.id in self.corrections:
            facts = {n: getattr(each, n) for n in ("id", "author", "created", "operation", "instance_id")}
            return Correction(key="null", column=each.column, withdrawn=True, erased=True, **facts)
        if each.id in self.emptied and not each.withdrawn:
            each = each.but(replaced="null", failure=ERASED, prediction=None)
        return each.but(
            reason=ERASED if self.quotes.has_text(each.reason) else each.reason,
            failure=ERASED if self.quotes.in_error(each.failure or "") else each.failure,
            judged=tuple(moved_cell(self.losses, each, cell) for cell in each.judged),
        )

    def altered_corrections(self) -> set[str]:
        return {each.id for each in _all_corrections(self.losses.store) if self.correction(each) != each}

    def lost_settings(self, info: InstanceInfo) -> dict[str, set[str]]:
        """By builder: the fields that were resolved from lost cells, as `examples` and `choices` can be."""
        losses, found = self.losses, defaultdict[str, set[str]](set)
        for edge in info.lineage if info.id in losses.reached and losses.scope.has(info.id) else ():
            builder, name = info.builder(edge.builder), edge.field.partition(".")[0]
            if builder and name in builder.settings and edge.field not in (QUERY_FIELD, FEATURES_FIELD):
                source = losses.live.get(edge.instance_id or "")
                was_missed = (source is None or source.info.revision) and (
                    info.revision or info.id not in losses.live
                )
                if losses.is_harmed(info, edge) or (losses.scope.is_check and was_missed):
                    found[builder.name].add(name)
        return found


def make_plan(
    store: Store, tombstones: Sequence[Tombstone], scope: ForgetScope, keys: Sequence[Key] = ()
) -> ForgetPlan:
    """`keys` are those of the first tombstone, where they are known."""
    losses = Losses(store, scope)
    rows, found = _find_rows(losses, tombstones)
    plan = _spread(losses, Start(rows), keys, found)
    if losses.has_doubts:
        kept = {each.id for each in _all_corrections(store)} - plan.corrections.keys()
        wider = Losses(store, scope, kept)
        wider.salt = losses.salt
        _find_rows(wider, tombstones)
        plan = _spread(wider, Start(rows, plan.corrections), keys, found)
    return plan


def _all_corrections(store: Store) -> Iterator[Correction]:
    for table in store.catalog.tables():
        yield from correction_history(store.layout, table)


def _find_rows(
    losses: Losses, tombstones: Sequence[Tombstone]
) -> tuple[dict[str, Rows], dict[str, list[HashedKeys]]]:
    """The rows of each covered instance, and for each tombstone the other keys that they have had."""
    tables, rows, more = losses.store.catalog.tables(deleted_too=True), dict[str, Rows](), {}
    for tombstone in tombstones:
        covered = covered_tables(tables, tombstone)
        ids = {tombstone.table_id, *(each.id for each in covered)}
        instances, stored = (
            losses.of_table(ids),
            [k for each in covered for k in forgotten_keys(losses.store, each)],
        )
        found = other_keys(losses, instances, tombstone.keys)
        more[tombstone.id] = [each for each in found if not _are_among(losses, instances, each, stored)]
        for name, some in rows_named(losses, instances, [*tombstone.keys, *found]).items():
            rows[name] = union([some, rows.get(name, some)])
        layouts = {
            info.primary_key
            for info in (*losses.deleted, *(e.info for e in instances))
            if info.table_id in ids
        }
        for table_id, keys in product(ids, [*tombstone.keys, *found]):
            losses.add_gone(table_id, keys.but(is_key=keys.is_key or keys.columns in layouts))
        losses.covered |= ids
    losses.tables |= losses.covered
    return rows, more


def _are_among(
    losses: Losses, instances: Sequence[Instance], keys: HashedKeys, stored: Sequence[HashedKeys]
) -> bool:
    """Whether the tombstones that the vault has name these rows in this way already."""
    alike = [each for each in stored if each.columns == keys.columns]
    named, known = (rows_named(losses, instances, each) for each in ([keys], alike))
    return all(np.isin(rows, known[name]).all() for name, rows in named.items())


def _spread(
    losses: Losses, start: Start, keys: Sequence[Key], more_keys: Mapping[str, list[HashedKeys]]
) -> ForgetPlan:
    """A lost correction, or what a lost call wrote, may lead to more, so this goes on until none does."""
    while True:
        before = sum(each.size for each in losses.of.values()), len(losses.altered_corrections)
        follow(losses, start)
        quotes = find_quotes(losses, keys)
        calls = find_calls(losses, quotes)
        written, operations = written_instances(losses, calls)
        lost = lost_corrections(losses, operations) if losses.kept is None else {}
        quoting, emptied = quoting_corrections(losses, quotes)
        corrections = {**start.corrections, **lost, **quoting}
        plan = ForgetPlan(
            losses, quotes, calls.segments, corrections, emptied, operations, written, more_keys
        )
        losses.altered_corrections = plan.altered_corrections()
        has_grown = sum(each.size for each in losses.of.values()) > before[0]
        edges = [edge for name in losses.of for edge in losses.live[name].info.lineage]
        is_unsure = has_grown and (losses.has_stand_ins or any(edge.builder is None for edge in edges))
        is_read = len(losses.altered_corrections) > before[1] and any(map(quotes_rows, edges))
        if (
            written == start.written
            and corrections.keys() == start.corrections.keys()
            and not (is_unsure or is_read)
        ):
            break
        start = Start(start.rows, corrections, written, quotes.has_text)
    quotes = Quotes(quotes.keys, quotes.texts, quotes.short, quotes.values)
    for message in calls.errors:
        quotes.add_message(message)
    return replace(plan, quotes=quotes, operations=operations | _only_about(losses.store, corrections))


def _only_about(store: Store, lost: Mapping[str, Correction]) -> set[str]:
    """The operations that made lost corrections, and no others."""
    made = {each.operation for each in lost.values()}
    for table in store.catalog.tables() if made else ():
        history = correction_history(store.layout, table)
        made -= {each.operation for each in history if each.id not in lost}
    return made
