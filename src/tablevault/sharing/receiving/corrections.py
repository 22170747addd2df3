"""Put a table's files of corrections in the source's order, with this vault's own after them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tablevault.sharing.items import hash_of, refused
from tablevault.sharing.receiving.download import Parcel
from tablevault.sharing.receiving.tables import Matched, TableMatch
from tablevault.store import disk
from tablevault.store.corrections import artifacts_of, chained, file_id, read_corrections, standing_among
from tablevault.store.records import Correction
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace

_encode = msgspec.json.Encoder().encode_lines


@dataclass(frozen=True)
class JoinedCorrections:
    match: Matched
    files: dict[int, Path]
    """The staged files, by their numbers."""
    is_reordered: bool
    received: int
    conflicts: int
    stamps: dict[str, str]
    artifacts: set[str]

    def commit(self, transaction: Transaction, workspace: Workspace) -> None:
        workspace.objects.publish(self.artifacts)
        for number, staged in self.files.items():
            transaction.replace(staged, transaction.layout.correction_file(self.match.after, number))


def join_corrections(
    workspace: Workspace, parcel: Parcel, tables: TableMatch, match: Matched, *, has_order: bool
) -> JoinedCorrections | None:
    """It also gives `match.after` its new count and checksum."""
    table, layout = match.after, workspace.layout
    items = [
        each
        for each in parcel.of_kind("corrections")
        if each.record and tables.local_id(each.table) == table.id
    ]
    if table.deleted or not items:
        return None
    paths = (
        [layout.correction_file(match.before, n + 1) for n in range(table.corrections)]
        if match.before
        else []
    )
    before = [disk.without_git_line_ends(path.read_bytes()) for path in paths]
    own = {file_id(data): data for data in before}
    new: dict[str, list[Correction]] = {}
    for item in (each for each in items if each.id not in own):
        lines = read_corrections(Path(workspace.objects.path(item.record or "")))
        if not lines or lines[0].id != item.id:
            raise refused("a file of corrections that is not the one that it names")
        new[item.id] = [_with_local_ids(each, tables) for each in lines]
    theirs = [each.id for each in parcel.state.items.values() if each.kind == "corrections" and each.record]
    shared = [each for each in theirs if each in own or each in new]
    unshared = {
        name: msgspec.json.Decoder(Correction).decode_lines(own[name]) for name in own.keys() - set(shared)
    }
    order = [
        *(shared if has_order else (name for name in own if name not in unshared)),
        *(() if has_order else new),
    ]
    order += [name for name in own if name in unshared]
    lost, conflicts = _lost(
        [c for name in order for c in new.get(name, ())],
        [c for name in order for c in unshared.get(name, ())],
    )
    own |= {name: _encode(lines) for name, lines in new.items()}
    for name, lines in unshared.items():
        if any(each.id in lost for each in lines):
            own[name] = _encode(
                [each.but(lost_to=lost[each.id]) if each.id in lost else each for each in lines]
            )
    after, checksum = [own[name] for name in order], ""
    for data in after:
        checksum = chained(checksum, data)
    has_rivals = (
        table.has_rivals or bool(lost) or any(each.lost_to for lines in new.values() for each in lines)
    )
    match.after = table.but(
        corrections=len(after), corrections_checksum=checksum, has_rivals=has_rivals or msgspec.UNSET
    )
    return JoinedCorrections(
        match,
        {at + 1: workspace.stage(data) for at, data in enumerate(after) if [data] != before[at : at + 1]},
        after[: len(before)] != before,
        sum(map(len, new.values())),
        conflicts,
        {item.key: hash_of(own[item.id]) for item in items},
        artifacts_of(standing_among(each for lines in new.values() for each in lines)),
    )


def _with_local_ids(correction: Correction, tables: TableMatch) -> Correction:
    judged = tuple(cell.but(table_id=tables.local_id(cell.table_id)) for cell in correction.judged)
    return correction.but(judged=judged)


def _lost(theirs: Sequence[Correction], ours: Sequence[Correction]) -> tuple[dict[str, str], int]:
    """Of two verdicts that did not see each other, the first pushed holds.

    Gives the winner's id by that of each of ours that loses, and how many cells are then in conflict.
    """
    winners = {(each.key, each.column): each for each in theirs if not each.lost_to and not each.erased}
    last = {(each.key, each.column): each for each in ours if not each.erased}
    contested = {
        cell: winner
        for cell, winner in winners.items()
        if cell in last
        and not winner.withdrawn
        and (last[cell].withdrawn or last[cell].value != winner.value)
    }
    lost = {each.id: contested[cell].id for each in ours if (cell := (each.key, each.column)) in contested}
    return lost, sum(not last[cell].withdrawn for cell in contested)
