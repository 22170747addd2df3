"""A table's corrections, as they are stored: one file for each change to them."""

import hashlib
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from itertools import chain, islice
from pathlib import Path

import msgspec

from tablevault.errors import FormatError
from tablevault.store import disk, tables
from tablevault.store.layout import Layout
from tablevault.store.parquet import readable
from tablevault.store.records import Correction, Rename, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace
from tablevault.values import tagged
from tablevault.values.plain import Artifact

_FEW = 8
encode_corrections = msgspec.json.Encoder().encode_lines


def find_correction(layout: Layout, table: TableInfo, correction_id: str) -> Correction:
    """Find one by its id, which is its file's stamp and its line's number, without reading all files.

    Stamps begin with the time, which tells where to look first. A clock may have been set back, so
    the other files are tried after that.
    """
    stamp, _, number = correction_id.rpartition("-")

    def line(revision: int, place: int) -> Correction | None:
        path = layout.correction_file(table, revision)
        with readable(path), path.open("rb") as file:
            text = next(islice(file, place, None), None)
            return msgspec.json.decode(text, type=Correction) if text else None

    def first_id(revision: int) -> str:
        return first.id if (first := line(revision, 0)) else ""

    revisions = range(1, table.corrections + 1)
    start = bisect_left(revisions, stamp.rpartition("_")[0], key=first_id)
    for revision in chain(revisions[start:], reversed(revisions[:start])):
        found = line(revision, int(number)) if first_id(revision) == f"{stamp}-0" else None
        if found and found.id == correction_id:
            return found
    raise FormatError(f'correction {correction_id} of "{table.name}" is missing; run verify')


def find_corrections(layout: Layout, table: TableInfo, ids: Collection[str]) -> dict[str, Correction]:
    """Some corrections by their ids. For more than a few, all files are read once."""
    if len(ids) <= _FEW:
        return {each: find_correction(layout, table, each) for each in ids}
    return {each.id: each for each in correction_history(layout, table)}


def correction_history(
    layout: Layout, table: TableInfo, revision: int | None = None, renames: Sequence[Rename] = ()
) -> list[Correction]:
    """Every correction and withdrawal up to a revision, oldest first, under its column's name of today."""
    files, history = correction_files(layout, table), []
    for number, (path, data) in enumerate(islice(files.items(), revision), 1):
        history += [_renamed(e, number, renames) for e in read_corrections(path, data) if not e.erased]
    if reduce(chained, files.values(), "") != table.corrections_checksum:
        raise disk.damaged(layout.corrections(table), "its files do not match their checksum")
    return history


def correction_files(layout: Layout, table: TableInfo) -> dict[Path, bytes]:
    """The content of each, in order."""
    paths = (layout.correction_file(table, number) for number in range(1, table.corrections + 1))
    return {path: disk.without_git_line_ends(path.read_bytes()) for path in paths if not table.deleted}


def _renamed(correction: Correction, revision: int, renames: Sequence[Rename]) -> Correction:
    for rename in renames:
        if rename.old == correction.column and (rename.until is None or revision <= rename.until):
            return correction.but(column=rename.new)
    return correction


def read_corrections(path: Path, data: bytes | None = None) -> list[Correction]:
    """`data` is the file's content, if that has been read."""
    with readable(path):
        return msgspec.json.Decoder(Correction).decode_lines(path.read_bytes() if data is None else data)


def standing_corrections(
    layout: Layout, table: TableInfo, revision: int | None = None, renames: Sequence[Rename] = ()
) -> list[Correction]:
    """The corrections that stand: the last for each key and column, unless it was withdrawn. Oldest first."""
    return standing_among(correction_history(layout, table, revision, renames))


def standing_among(history: Iterable[Correction]) -> list[Correction]:
    last: dict[tuple[str, str], Correction] = {}
    for each in (each for each in history if not each.lost_to and not each.erased):
        last.pop((each.key, each.column), None)
        last[each.key, each.column] = each
    return [each for each in last.values() if not each.withdrawn]


def artifacts_of(corrections: Iterable[Correction]) -> set[str]:
    values = (tagged.decode(each.value.encode()) for each in corrections)
    return {value.checksum for value in values if type(value) is Artifact}


def open_conflicts(layout: Layout, table: TableInfo) -> dict[str, list[Correction]]:
    """By the id of a correction that stands: the others that lost to it, until the cell is settled."""
    last: dict[tuple[str, str], Correction] = {}
    rivals: dict[str, dict[str, Correction]] = {}
    for each in correction_history(layout, table) if table.has_rivals else ():
        cell = (each.key, each.column)
        if not each.lost_to:
            last[cell] = each
            rivals[each.id] = dict(rivals.get(each.restored.of, {})) if each.restored else {}
        elif cell in last:
            rivals[last[cell].id][(each.restored or each).author] = each
    found = {}
    for winner in (each for each in last.values() if not each.withdrawn):
        if lost := [e for e in rivals[winner.id].values() if not e.withdrawn and e.value != winner.value]:
            found[winner.id] = lost
    return found


def file_id(data: bytes) -> str:
    """A file of corrections is known by the id of its first."""
    with readable("a file of corrections"):
        return msgspec.json.decode(data.partition(b"\n")[0], type=Correction).id


def chained(checksum: str, data: bytes) -> str:
    """The checksum of a table's corrections after one more file."""
    return hashlib.sha256(checksum.encode() + disk.without_git_line_ends(data)).hexdigest()


def add_corrections(
    transaction: Transaction, workspace: Workspace, table_id: str, more: Sequence[Correction]
) -> None:
    table = transaction.catalog.table(table_id)
    assert table is not None  # the operation's lock keeps it
    data = encode_corrections(more)
    checksum = chained(table.corrections_checksum, data)
    table = table.but(corrections=table.corrections + 1, corrections_checksum=checksum)
    transaction.move(workspace.stage(data), transaction.layout.correction_file(table, table.corrections))
    tables.save(transaction, workspace, table)
