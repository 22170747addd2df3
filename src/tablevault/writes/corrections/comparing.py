"""Compare a written table with the computed instance that it goes over. Changed cells become corrections."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tablevault.errors import ArgumentError
from tablevault.store.columns import Marked
from tablevault.store.corrections import standing_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.values.column import Column, Frame, Rows, positions
from tablevault.values.equality import same_cell, same_number
from tablevault.values.keys import find_rows, key_at
from tablevault.values.plain import Artifact, UnstorableError
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.cell_values import fit_cell
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.protocol import Operation


def compare(operation: Operation, base: Instance, frame: Frame, reason: str) -> tuple[Edit, list[str]]:
    """Gives the edit, and what else than cells was changed by hand."""
    known, key_names = base.info.columns, base.info.primary_key
    key = [frame.columns[name] for name in key_names]
    rows = find_rows(base.key(), key)
    has_same_rows = np.array_equal(rows, positions(base.info.rows))
    edit = Edit(operation, base, None if has_same_rows else rows, list(frame.columns))
    changed: dict[str, dict[int, Any]] = {}
    for name, column in frame.columns.items():
        if name not in known or known[name].builder is None:
            edit.added[name] = with_kept_marks(base, name, column, key)
        elif not has_same_rows or column.digest != known[name].digest:
            old = base.column(name)
            for row, (before, given) in enumerate(zip(old.values(rows), column.values(), strict=True)):
                is_new = rows[row] < 0
                if not is_new and (name in key_names or _is_same(before, given)):
                    continue
                try:
                    value = _in_stored_type(old, column, given)
                except UnstorableError as error:
                    where = f'row {shorten(key_at(key, row))}, column "{name}"'
                    raise ArgumentError(f'cannot write "{base.table.name}": {where}: {error}') from None
                if is_new:
                    edit.cells[name][row] = value
                    edit.marks[name][row] = Mark("written", operation.id)
                elif not _is_same(before, value):
                    changed.setdefault(name, {})[row] = value
    if changed:
        edit.correct(changed, reason)
    return edit, _by_hand(base, frame, rows)


def with_kept_marks(base: Instance, name: str, column: Column, key: Sequence[Column]) -> Marked:
    """A written column, in which a cell that is as it was in `base` keeps its correction."""
    marks = dict(base.marks(name)) if name in base.info.columns else {}
    if marks:
        standing = {each.id for each in standing_corrections(base.layout, base.table)}
        marks = {row: mark for row, mark in marks.items() if mark.note in standing}
    if not marks:
        return Marked(column)
    then = np.array(list(marks), np.int64)
    now = find_rows(key, [each.take(then) for each in base.key()])
    cells = zip(now.tolist(), marks.values(), base.column(name).values(then), column.values(now), strict=True)
    return Marked(column, {row: mark for row, mark, old, new in cells if row >= 0 and _is_same(old, new)})


def _by_hand(base: Instance, frame: Frame, rows: Rows) -> list[str]:
    kept = rows[rows >= 0]
    counts = {"added": len(rows) - len(kept), "dropped": base.info.rows - len(kept)}
    changes = [f"{counted(count, 'row')} {verb}" for verb, count in counts.items() if count]
    if (np.diff(kept) < 0).any():
        changes.append("rows reordered")
    changes += [f'column "{name}" added' for name in frame.columns if name not in base.info.columns]
    return changes + [f'column "{name}" dropped' for name in base.info.columns if name not in frame.columns]


def _in_stored_type(stored: Column, given: Column, value: Any) -> Any:
    """pandas changes types by itself, as when a null makes whole numbers floats.

    A whole column of another type was meant to be so. A stray cell of another type is a mistake.
    """
    try:
        return value if type(value) is Artifact else fit_cell(stored, value)
    except UnstorableError:
        if given.encoding == "json":
            raise
        return value


def _is_same(stored: Any, given: Any) -> bool:
    """Equal, or changed only as a trip through pandas or a CSV file changes a value."""
    if type(stored) is float and stored != stored and given is None:
        return True
    if type(stored) is str and type(given) in (int, float, bool):
        return stored == str(given)
    return (type(stored) is int and same_number(stored, given)) or same_cell(stored, given)
