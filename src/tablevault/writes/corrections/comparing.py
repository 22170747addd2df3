"""Compare a written table with the computed instance that it goes over. Changed cells become corrections."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tablevault.errors import ArgumentError
from tablevault.store.building import InstanceBuilder
from tablevault.store.corrections import standing_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.values.column import Column, Frame, Rows, positions
from tablevault.values.equality import same_cell, same_number
from tablevault.values.keys import find_rows, key_at
from tablevault.values.plain import Artifact, UnstorableError
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.corrections.cell_values import fit_cell
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.protocol import Operation


def compare(operation: Operation, base: Instance, frame: Frame, reason: str) -> Edit:
    known, key_names = base.info.columns, base.info.primary_key
    key = [frame.columns[name] for name in key_names]
    rows = find_rows(base.key(), key)
    has_same_rows = np.array_equal(rows, positions(base.info.rows))
    edit = Edit(operation, base)
    edit.update(external=True, by_hand=(*base.info.by_hand, *_by_hand(base, frame, rows)))
    written = {
        name: cells for name, cells in frame.columns.items() if name not in known or not known[name].builder
    }
    edit.keep_columns([name for name in frame.columns if name not in written])
    if not has_same_rows:
        edit.take_rows(rows)
    changed: dict[str, dict[int, Any]] = {}
    for name, column in frame.columns.items():
        if name not in written and (not has_same_rows or column.digest != known[name].digest):
            old, added = base.column(name), {}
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
                    added[row] = value
                elif not _is_same(before, value):
                    changed.setdefault(name, {})[row] = value
            edit.set_cells(name, added, dict.fromkeys(added, Mark("written", operation.id)))
    write_columns(edit, written, key)
    edit.keep_columns(list(frame.columns))
    edit.correct(changed, reason, places=rows)
    return edit


def write_columns(instance: InstanceBuilder, columns: Mapping[str, Column], key: Sequence[Column]) -> None:
    """A written cell that is as it was in the base keeps its correction."""
    instance.set_columns(columns)
    if (base := instance.base) is None or not key or base.info.primary_key != instance.info.primary_key:
        return
    marked = [name for name in columns if name in base.info.columns and base.column_info(name).marks]
    standing = {each.id for each in standing_corrections(base.layout, base.table)} if marked else set()
    for name in marked:
        if marks := {row: mark for row, mark in base.marks(name) if mark.note in standing}:
            then = np.array(list(marks), np.int64)
            now = find_rows(key, [each.take(then) for each in base.key()])
            before, after = base.stored(name).values(then), columns[name].values(now)
            cells = zip(now.tolist(), marks.values(), before, after, strict=True)
            instance.set_cells(
                name, {}, {row: mark for row, mark, old, new in cells if row >= 0 and _is_same(old, new)}
            )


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
