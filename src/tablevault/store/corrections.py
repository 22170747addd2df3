"""A table's corrections, as they are stored: one file for each change to them."""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import msgspec

from tablevault.errors import FormatError
from tablevault.store import tables
from tablevault.store.columns import readable
from tablevault.store.layout import Layout
from tablevault.store.records import Correction, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace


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


def correction_history(layout: Layout, table: TableInfo, revision: int | None = None) -> list[Correction]:
    """Every correction and withdrawal up to a revision, oldest first."""
    numbers = range(1, (table.corrections if revision is None else revision) + 1)
    return [each for number in numbers for each in read_corrections(layout.correction_file(table, number))]


def read_corrections(path: Path) -> list[Correction]:
    with readable(path):
        return msgspec.json.Decoder(Correction).decode_lines(path.read_bytes())


def standing_corrections(layout: Layout, table: TableInfo, revision: int | None = None) -> list[Correction]:
    """The corrections that stand: the last for each cell, unless it was withdrawn."""
    last = {(each.key, each.column): each for each in correction_history(layout, table, revision)}
    return [each for each in last.values() if not each.withdrawn]


def chained(checksum: str, data: bytes) -> str:
    """The checksum of a table's corrections after one more file."""
    return hashlib.sha256(checksum.encode() + data).hexdigest()


def add_corrections(
    transaction: Transaction, workspace: Workspace, table_id: str, more: Sequence[Correction]
) -> None:
    table = transaction.catalog.table(table_id)
    assert table is not None  # the operation's lock keeps it
    data = msgspec.json.Encoder().encode_lines(more)
    table = table.but(
        corrections=table.corrections + 1, corrections_checksum=chained(table.corrections_checksum, data)
    )
    transaction.move(workspace.stage(data), transaction.layout.correction_file(table, table.corrections))
    tables.save(transaction, workspace, table)
