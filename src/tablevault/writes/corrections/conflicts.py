"""Refuse a verdict on a cell that has changed since its author looked at it."""

from collections.abc import Sequence

import numpy as np

from tablevault.errors import ConflictError
from tablevault.provenance.keys import key_texts, rows_with_keys
from tablevault.provenance.sources import InstanceSource
from tablevault.store.corrections import correction_history, find_correction
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, instance_by_id
from tablevault.store.names import check_text
from tablevault.store.records import Correction
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.equality import same_cell
from tablevault.values.keys import key_at
from tablevault.values.text import shorten


def check_unchanged(store: Store, base: Instance, seen: str | None, column: str, rows: Sequence[int]) -> None:
    """Raise `ConflictError` unless these cells of `base` are as they were in the instance `seen`.

    The caller holds the table's lock on corrections. A correction counts by its id and not by its value,
    so a newer verdict of an equal value is a change too.
    """
    if seen is None or not rows:
        return
    then = find_instance(store, base.table, check_text("seen", seen))
    is_behind = base.info.corrections != base.table.corrections  # then its marks may lack a newer verdict
    if then.info.id == base.info.id and not is_behind:
        return
    is_comparable = column in then.info.columns and then.info.primary_key == base.info.primary_key
    keys = key_texts(InstanceSource(base), np.array(rows, np.int64))
    earlier = rows_with_keys(InstanceSource(then), keys).tolist() if is_comparable else [-1] * len(rows)
    known, marked = _correction_ids(then, column) if is_comparable else {}, _correction_ids(base, column)
    recorded = _last_records(base, column) if is_behind else {}
    is_rebuilt = _built(store, then).info.id != _built(store, base).info.id
    for row, before in zip(rows, earlier, strict=True):
        last, mine = recorded.get(row), known.get(before)
        if last and not last.withdrawn:
            if last.id != mine:
                raise _overruled(store, base, row, last)
            if last.operation == then.info.operation and then.info.version != base.info.version:
                continue  # the caller has been shown that very verdict, on another version
        elif marked.get(row) != mine:
            if row in marked:
                raise _overruled(store, base, row, find_correction(base.layout, base.table, marked[row]))
            if last := last or _last_records(base, column).get(row):
                raise _overruled(store, base, row, last)
        if (
            is_rebuilt
            or before < 0
            or not same_cell(then.stored(column).value(before), base.stored(column).value(row))
        ):
            maker = _built(store, base) if is_rebuilt else base
            change = f"{maker.info.author} made a newer instance, in which it is {_shown(base, column, row)}"
            raise _conflict(base, column, row, change, base.info.id)


def _correction_ids(instance: Instance, column: str) -> dict[int, str]:
    return {row: mark.note for row, mark in instance.marks(column) if mark.kind.is_verdict}


def _last_records(base: Instance, column: str) -> dict[int, Correction]:
    """Each row's last correction or withdrawal, whichever version it was made on."""
    history = correction_history(base.layout, base.table, None, base.info.renames)
    own = [each for each in history if each.column == column and not each.lost_to]
    rows = rows_with_keys(InstanceSource(base), [each.key for each in own]).tolist() if own else []
    return dict(zip(rows, own, strict=True))


def _built(store: Store, instance: Instance) -> Instance:
    """The executed or written instance that this one is an edit of, or else itself."""
    while instance.info.edited and (
        origin := instance_by_id(store, instance.info.unedited or instance.info.origin or "")
    ):
        instance = origin
    return instance


def _overruled(store: Store, base: Instance, row: int, by: Correction) -> ConflictError:
    value, shows_it = shorten(tagged.decode(by.value.encode()), 200), base.info.id
    if by.withdrawn:
        change = f"withdrew its correction, and it is {_shown(base, by.column, row)}"
    else:
        change = f"confirmed it as {value}" if by.confirmed else f"changed it to {value}"
        if _correction_ids(base, by.column).get(row) != by.id and (
            made := store.catalog.operation(by.operation)
        ):
            change, shows_it = f'{change} in version "{made.version}"', made.instance_id or shows_it
    reason = f" (reason: {by.reason[:200]})" if by.reason else ""
    return _conflict(base, by.column, row, f"{by.author} {change}{reason}", shows_it)


def _shown(base: Instance, column: str, row: int) -> str:
    cells = base.stored(column)
    return "failed" if row in cells.failed else shorten(cells.value(row), 200)


def _conflict(base: Instance, column: str, row: int, change: str, instance_id: str) -> ConflictError:
    cell = f'"{base.table.name}", row {shorten(key_at(base.stored_key(), row))}, column "{column}"'
    error = ConflictError(f"{cell}: since you saw it, {change}. Nothing was changed.")
    error.instance_id = instance_id
    return error
