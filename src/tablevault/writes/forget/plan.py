"""All that one `forget` removes."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tablevault.provenance.keys import rows_with_keys
from tablevault.provenance.sources import InstanceSource
from tablevault.store import log
from tablevault.store.corrections import correction_history
from tablevault.store.marks import Mark
from tablevault.store.records import Correction, Judged, OperationInfo, TableInfo
from tablevault.store.store import Store
from tablevault.writes.forget.calls import SegmentLoss, find_calls, written_instances
from tablevault.writes.forget.choosing import Chosen
from tablevault.writes.forget.following import Start, follow
from tablevault.writes.forget.losses import Losses
from tablevault.writes.forget.quotes import ERASED, Quotes, find_quotes


@dataclass(frozen=True)
class ForgetPlan:
    table: TableInfo
    chosen: Chosen
    losses: Losses
    quotes: Quotes
    segments: list[SegmentLoss]
    corrections: Mapping[str, Correction]
    operations: set[str]
    """Those that were about lost rows alone, so that all their free text goes."""
    written: Mapping[str, bool]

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
            table_id = self.table.id
        return info.but(
            error=info.error and self.text(info.error, table_id, info.id, is_error=True),
            notes=tuple(self.text(note, table_id) for note in info.notes),
            arguments={
                name: self.text(str(value), table_id, info.id) if name in log.TEXT_ARGUMENTS else value
                for name, value in info.arguments.items()
            },
        )


def make_plan(store: Store, table: TableInfo, chosen: Chosen) -> ForgetPlan:
    """A lost correction, or what a lost call wrote, may lead to more, so this goes on until none does."""
    losses, start = Losses(store), Start(table.id, chosen.hashed)
    while True:
        before = sum(each.size for each in losses.of.values())
        follow(losses, start)
        quotes = find_quotes(losses, table.id, chosen.keys)
        calls = find_calls(losses, quotes)
        written, operations = written_instances(losses, calls)
        corrections = lost_corrections(losses, operations)
        has_grown = sum(each.size for each in losses.of.values()) > before
        has_declared = any(e.builder is None for n in losses.of for e in losses.live[n].info.lineage)
        is_same = written == start.written and set(corrections) == set(start.corrections)
        if is_same and not (has_grown and (losses.has_stand_ins or has_declared)):
            break
        start = Start(table.id, chosen.hashed, corrections, written, quotes.has_text)
    quotes = Quotes(quotes.keys, quotes.texts, quotes.short, quotes.values)
    for message in calls.errors:
        quotes.add_message(message)
    operations |= _only_about(store, corrections)
    return ForgetPlan(table, chosen, losses, quotes, calls.segments, corrections, operations, written)


def _only_about(store: Store, lost: Mapping[str, Correction]) -> set[str]:
    """The operations that made lost corrections, and no others."""
    made = {each.operation for each in lost.values()}
    for table in store.catalog.tables() if made else ():
        history = correction_history(store.layout, table)
        made -= {each.operation for each in history if each.id not in lost}
    return made


def lost_corrections(losses: Losses, operations: Collection[str]) -> dict[str, Correction]:
    """By id. If one of a cell's goes they all do, as each has the value that the one before it replaced."""
    found: dict[str, Correction] = {}
    for table in losses.store.catalog.tables():
        history = correction_history(losses.store.layout, table)
        lost = {each.id for each in history if each.operation in operations}
        if history and table.id in losses.tables:
            lost |= {*_on_lost_cells(losses, table), *_made_on_lost_cells(losses, table, history)}
        cells = {(each.key, each.column) for each in history if each.id in lost}
        found |= {each.id: each for each in history if (each.key, each.column) in cells}
        losses.tables.update([table.id] if cells else [])
    return found


def _on_lost_cells(losses: Losses, table: TableInfo) -> Iterator[str]:
    for name, loss in losses.of.items():
        instance = losses.live[name]
        for column in instance.info.schema if instance.table.id == table.id else ():
            if column.marks and len(rows := loss.holding([column.name])):
                marks = instance.stored(column.name).marks.at(rows).values()
                yield from (mark.note for mark in marks if isinstance(mark, Mark) and mark.kind.is_verdict)


def _made_on_lost_cells(losses: Losses, table: TableInfo, history: Sequence[Correction]) -> Iterator[str]:
    by_base: dict[str, list[Correction]] = defaultdict(list)
    for each in history:
        by_base[each.instance_id].append(each)
    tests = {name: losses.key_test(name) for name in losses.tables}
    own = (loss for name, loss in losses.of.items() if losses.live[name].table.id == table.id)
    erased = {
        name for loss in own for name, rows in loss.erased.items() if len(np.setdiff1d(rows, loss.dropped))
    }
    for name, made in by_base.items():
        if name in losses.of:
            rows = rows_with_keys(InstanceSource(losses.live[name]), [each.key for each in made]).tolist()
            lost = {column: losses.of[name].holding([column]) for column in {each.column for each in made}}
            yield from (each.id for each, row in zip(made, rows, strict=True) if row in lost[each.column])
        for each in made:
            is_unknown = name not in losses.live
            if any(cell.table_id in tests and tests[cell.table_id](cell.key) for cell in each.judged) or (
                is_unknown and (tests[table.id](each.key) or each.column in erased)
            ):
                yield each.id


def as_kept(losses: Losses, quotes: Quotes, lost: Mapping[str, Correction], each: Correction) -> Correction:
    if each.id in lost:
        facts = {
            name: getattr(each, name) for name in ("id", "author", "created", "operation", "instance_id")
        }
        return Correction(key="null", column=each.column, withdrawn=True, erased=True, **facts)
    return each.but(
        reason=ERASED if quotes.has_text(each.reason) else each.reason,
        failure=ERASED if quotes.in_error(each.failure or "") else each.failure,
        judged=tuple(_moved(losses, each, cell) for cell in each.judged),
    )


def _moved(losses: Losses, correction: Correction, cell: Judged) -> Judged:
    """A row of a table with no key is named by its position, which the dropped rows change."""
    base = losses.live.get(correction.instance_id)
    info = base.info if base else losses.store.catalog.instance(correction.instance_id, archived=True)
    edge = next((each for each in info.lineage if each.table_id == cell.table_id), None) if info else None
    if info is None or edge is None or edge.primary_key or not cell.key.isdecimal():
        return cell
    row = int(cell.key)
    return cell.but(key=str(row - int(np.searchsorted(losses.dropped(info, edge), row))))
