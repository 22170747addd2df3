"""Put a table's files of corrections in the source's order, with this vault's own after them."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import msgspec

from tablevault.sharing.items import refused
from tablevault.sharing.receiving.download import Parcel
from tablevault.sharing.receiving.tables import Matched, TableMatch
from tablevault.sharing.remote.objects import hash_of
from tablevault.store import corrections
from tablevault.store.corrections import correction_files, encode_corrections, read_corrections
from tablevault.store.records import Correction, TableInfo
from tablevault.store.shared import Item
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace


class JoinedCorrections:
    """It gives `match.after` its new count and checksum."""

    def __init__(self, workspace: Workspace, parcel: Parcel, tables: TableMatch, match: Matched) -> None:
        self.match, self._workspace, table = match, workspace, match.after
        items = items_of(parcel, tables, table)
        before = list(correction_files(workspace.layout, match.before).values()) if match.before else []
        own = {corrections.file_id(data): data for data in before}
        new = {each.id: _read(workspace, each, tables) for each in items if each.id not in own}
        theirs = [e.id for e in parcel.state.items.values() if e.kind == "corrections" and e.record]
        shared = dict.fromkeys(name for name in theirs if name in own or name in new)
        folder = workspace.layout.corrections(table)
        unshared = {name: read_corrections(folder, data) for name, data in own.items() if name not in shared}
        first = shared if parcel.has_order else [*(name for name in own if name not in unshared), *new]
        received = [each for name in first for each in new.get(name, ())]
        lost, self.conflicts = _lost(received, [each for lines in unshared.values() for each in lines])
        own |= {name: encode_corrections(lines) for name, lines in new.items()}
        for name, lines in unshared.items():
            if any(each.id in lost for each in lines):
                own[name] = encode_corrections([e.but(lost_to=lost.get(e.id, e.lost_to)) for e in lines])
        after = [own[name] for name in (*first, *unshared)]
        has_rivals = table.has_rivals or bool(lost) or any(each.lost_to for each in received)
        table = table.but(corrections=len(after), corrections_checksum=reduce(corrections.chained, after, ""))
        match.after = table.but(has_rivals=has_rivals or msgspec.UNSET)
        self.is_reordered, self.received = after[: len(before)] != before, len(received)
        self.stamps = {item.key: hash_of(own[item.id]) for item in items}
        self._artifacts = corrections.artifacts_of(corrections.standing_among(received))
        changed = ((at, data) for at, data in enumerate(after) if [data] != before[at : at + 1])
        self._files = {at + 1: workspace.stage(data) for at, data in changed}

    def commit(self, transaction: Transaction) -> None:
        self._workspace.objects.publish(self._artifacts)
        for number, staged in self._files.items():
            transaction.replace(staged, transaction.layout.correction_file(self.match.after, number))


def items_of(parcel: Parcel, tables: TableMatch, table: TableInfo) -> list[Item]:
    items = parcel.of_kind("corrections")
    return [e for e in items if e.record and tables.local_id(e.table) == table.id and not table.deleted]


def _read(workspace: Workspace, item: Item, tables: TableMatch) -> list[Correction]:
    """With this vault's ids for the tables."""
    lines = read_corrections(Path(workspace.objects.path(item.record or "")))
    if not lines or lines[0].id != item.id:
        raise refused("a file of corrections that is not the one that it names")
    return [e.but(judged=tuple(c.but(table_id=tables.local_id(c.table_id)) for c in e.judged)) for e in lines]


def _lost(theirs: Sequence[Correction], ours: Sequence[Correction]) -> tuple[dict[str, str], int]:
    """Of two verdicts that did not see each other, the first pushed holds.

    Gives the winner's id by that of each of ours that loses, and how many cells are then in conflict.
    """
    winners = {(each.key, each.column): each for each in theirs if not each.lost_to and not each.erased}
    last = {(each.key, each.column): each for each in ours if not each.erased}
    both = {cell: winner for cell, winner in winners.items() if cell in last and not winner.withdrawn}
    contested = {cell: e for cell, e in both.items() if last[cell].withdrawn or last[cell].value != e.value}
    lost = {each.id: contested[cell].id for each in ours if (cell := (each.key, each.column)) in contested}
    return lost, sum(not last[cell].withdrawn for cell in contested)
