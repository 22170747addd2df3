"""All that one `forget` removes."""

from collections.abc import Mapping
from dataclasses import dataclass

from tablevault.store import log
from tablevault.store.corrections import correction_history
from tablevault.store.records import Correction, OperationInfo, TableInfo
from tablevault.store.store import Store
from tablevault.writes.forget.deciding.calls import SegmentLoss, find_calls, written_instances
from tablevault.writes.forget.deciding.choosing import Chosen
from tablevault.writes.forget.deciding.corrections import lost_corrections
from tablevault.writes.forget.deciding.following import Start, follow
from tablevault.writes.forget.deciding.losses import Losses
from tablevault.writes.forget.deciding.quotes import ERASED, Quotes, find_quotes


@dataclass(frozen=True)
class Plan:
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


def make_plan(store: Store, table: TableInfo, chosen: Chosen) -> Plan:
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
    return Plan(table, chosen, losses, quotes, calls.segments, corrections, operations, written)


def _only_about(store: Store, lost: Mapping[str, Correction]) -> set[str]:
    """The operations that made lost corrections, and no others."""
    made = {each.operation for each in lost.values()}
    for table in store.catalog.tables() if made else ():
        history = correction_history(store.layout, table)
        made -= {each.operation for each in history if each.id not in lost}
    return made
