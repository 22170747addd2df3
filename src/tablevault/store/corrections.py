"""Find one correction by its id, without reading the table's whole history."""

from bisect import bisect_left
from itertools import chain, islice

import msgspec

from tablevault.errors import FormatError
from tablevault.store.columns import readable
from tablevault.store.layout import Layout
from tablevault.store.records import Correction, TableInfo


def find_correction(layout: Layout, table: TableInfo, correction_id: str) -> Correction:
    """An id is its file's stamp and its line's number.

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
