"""Keep forgotten rows out of those that an index builder makes, before any is stored."""

from collections.abc import Mapping

from tablevault.engine.run import Run
from tablevault.engine.steps.tabulate import Given
from tablevault.store.columns import StoredColumn
from tablevault.store.notes import Note, NoteKind
from tablevault.store.tombstones import (
    forgotten_keys,
    forgotten_rows,
    left_out_text,
    without_rows_of,
)
from tablevault.values.column import Rows
from tablevault.values.slices import Unread


def rows_to_leave_out(run: Run, columns: Mapping[str, Given], key: list[str]) -> Rows:
    """Notes their number on the instance."""
    present = key if columns.keys() >= set(key) else []  # a missing column is reported later
    rows = forgotten_rows(forgotten_keys(run.caller.records.store, run.table), columns, present)
    if len(rows):
        run.instance.note(Note(NoteKind.RUN, left_out_text(len(rows))))
    return rows


def left_out(cells: Given, rows: Rows) -> Given:
    if isinstance(cells, StoredColumn):
        cells = Unread(len(cells), cells.slices)
    return without_rows_of(cells, rows)
