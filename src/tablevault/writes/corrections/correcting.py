"""Correct one cell, confirm cells, and withdraw either."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tablevault.builders.folders import read_builders
from tablevault.errors import ArgumentError, DoubtfulValueError, NotFoundError, warn
from tablevault.provenance.actor import Actor
from tablevault.provenance.keys import find_row, find_rows_by_key, rows_with_keys
from tablevault.provenance.sources import InstanceSource
from tablevault.store import names, tables
from tablevault.store.corrections import (
    add_corrections,
    open_conflicts,
    standing_corrections,
)
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance, find_instance, find_table
from tablevault.store.marks import as_mark
from tablevault.store.names import check_text
from tablevault.store.records import Correction
from tablevault.values.keys import key_at, key_text
from tablevault.values.plain import UnstorableError, plain
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.committing import committing
from tablevault.writes.corrections.cell_values import fit_cell, likely_slip, objection, take_file
from tablevault.writes.corrections.conflicts import check_unchanged
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.protocol import Operation, Overtaken, corrections_lock, operate


def correct(
    actor: Actor,
    name: str,
    key: Any,
    column: str,
    value: Any,
    reason: str,
    version: str | None,
    process_id: str | None,
    *,
    strict: bool = False,
    seen: str | None = None,
) -> str:
    with operate(actor, "correct", process_id, table=name, column=column, reason=reason) as operation:
        check_text("reason", reason)

        def change(edit: Edit) -> None:
            base = edit.base
            row = _correctable(base, key, column)
            check_unchanged(actor.store, base, seen, column, [row])
            try:
                if base.column_info(column).encoding == "artifact":
                    fitted = take_file(actor.store.layout, operation.workspace.objects, plain(value))
                else:
                    fitted = fit_cell(base.stored(column).blank, plain(value))
            except UnstorableError as error:
                raise ArgumentError(
                    f'"{base.table.name}", row {shorten(key)}, column "{column}": {error}'
                ) from None
            maker = base.info.maker(column)
            if doubt := objection(maker, column, fitted):
                if strict:
                    raise DoubtfulValueError(doubt)
                warn(f"{doubt} It is set all the same.")
            if strict and (doubt := likely_slip(maker, column, base.stored(column), row, fitted)):
                raise DoubtfulValueError(doubt)
            edit.correct({column: {row: fitted}}, reason)

        _edit_latest(operation, name, version, reason, change)
    return operation.id


def confirm(
    actor: Actor,
    name: str,
    keys: Any,
    column: str,
    reason: str,
    version: str | None,
    process_id: str | None,
    *,
    seen: str | None = None,
) -> str:
    with operate(actor, "confirm", process_id, table=name, column=column, reason=reason) as operation:
        check_text("reason", reason)

        def change(edit: Edit) -> None:
            base = edit.base
            _check_correctable(base, column)
            rows, cells = list(dict.fromkeys(find_rows_by_key(base, keys))), base.stored(column)
            check_unchanged(actor.store, base, seen, column, rows)
            marks = {rows[at]: as_mark(fact) for at, fact in cells.marks.at(np.array(rows, np.int64)).items()}
            for row in (row for row, mark in marks.items() if mark.state == "failed"):
                raise ArgumentError(
                    f'"{base.table.name}", row {shorten(key_at(base.stored_key(), row))}, '
                    f'column "{column}" is failed, '
                    "so it has no value to confirm; correct it"
                )
            if version is None and seen is None:
                _refuse_beside_a_draft(base)
            disputed = open_conflicts(base.layout, base.table)
            new = [
                row
                for row in rows
                if row not in marks or not marks[row].kind.holds or marks[row].note in disputed
            ]
            note = f"confirmed {counted(len(new), 'cell')}"
            if len(new) < len(rows):
                note += f"; {len(rows) - len(new):,} had been corrected or confirmed already"
            operation.update(notes=(note,))
            values = dict(zip(new, cells.values(np.array(new, np.int64)), strict=True))
            # To settle a conflict for a corrected value is to correct the cell to it once more.
            again = {row: values.pop(row) for row in new if row in marks and marks[row].state == "corrected"}
            for chosen, confirms in ((values, True), (again, False)):
                if chosen:
                    edit.correct({column: chosen}, reason, confirms=confirms)

        _edit_latest(operation, name, version, reason, change)
    return operation.id


def _refuse_beside_a_draft(base: Instance) -> None:
    """A preview shows the draft's answers, so its reader would confirm values that they never saw."""
    table, version = base.table, base.info.version
    folder = tables.draft_builders(base.layout, table, version)
    if (drafted := read_builders(folder, table.name)) and drafted != base.builder_texts():
        raise ArgumentError(
            f'"{table.name}" has a draft of "{version}", whose answers a preview shows and which are not '
            f'committed. Execute it first, or pass version="{version}" to confirm the committed cells'
        ).advising("version")


def withdraw_correction(
    actor: Actor, name: str, key: Any, column: str, process_id: str | None, *, seen: str | None = None
) -> str:
    with operate(actor, "withdraw_correction", process_id, table=name, column=column) as operation:

        def change(edit: Edit) -> None:
            base = edit.base
            standing = [
                each
                for each in standing_corrections(actor.store.layout, base.table, None, base.info.renames)
                if each.column == column
            ]
            try:
                row: int | None = _correctable(base, key, column)
            except NotFoundError:  # a correction outlives its row and its column
                if not any(each.key == key_text(key) for each in standing):
                    raise
                row = None
            check_unchanged(actor.store, base, seen, column, [] if row is None else [row])
            if not (found := _of_row(standing, base, key, row)):
                raise NotFoundError(
                    f'"{base.table.name}", row {shorten(key)}, column "{column}" has no correction'
                )
            by = {"author": operation.info.author, "operation": operation.id, "created": names.now()}
            edit.corrections += [
                each.but(id=names.new_id("fix"), withdrawn=True, judged=(), reason="", **by)
                for each in found + _of_row(_under_former_names(base, column), base, key, row)
            ]
            if row is not None and (mark := base.stored(column).mark(row)) and mark.kind.is_verdict:
                edit.withdraw(column, {row: mark})

        _edit_latest(operation, name, None, f'withdrew a correction of "{column}"', change)
    return operation.id


def _of_row(corrections: list[Correction], base: Instance, key: Any, row: int | None) -> list[Correction]:
    """Those of one row, whatever type its key had when they were made. `row` is None if it is gone."""
    if row is None or not corrections:
        return [each for each in corrections if each.key == key_text(key)]
    rows = rows_with_keys(InstanceSource(base), [each.key for each in corrections]).tolist()
    return [each for each, place in zip(corrections, rows, strict=True) if place == row]


def _under_former_names(base: Instance, column: str) -> list[Correction]:
    """A renamed column's corrections, as a version that still has the old name sees them."""
    former = {each.old for each in base.info.renames if each.new == column and each.until is None}
    standing = standing_corrections(base.layout, base.table) if former else []
    return [each for each in standing if each.column in former]


def _correctable(base: Instance, key: Any, column: str) -> int:
    _check_correctable(base, column)
    return find_row(base, key)


def _check_correctable(base: Instance, column: str) -> None:
    base.column_info(check_text("column", column))
    if not base.info.primary_key:
        raise ArgumentError(
            f'table "{base.table.name}" has no primary key, which a correction needs to find its row again. '
            "Give one to the table that its rows come from, with ingest(..., primary_key=...)."
        )
    if column in base.info.primary_key:
        raise ArgumentError(
            f'column "{column}" is part of the primary key, so it cannot be corrected; fix its source'
        )


def _edit_latest(
    operation: Operation, name: str, version: str | None, description: str, change: Callable[[Edit], None]
) -> None:
    store = operation.store
    table = operation.lock_table(name, lambda table: [corrections_lock(table)])
    while not operation.has_ended:
        base = find_instance(store, find_table(store, table.name), version=version)
        if not operation.hold(base):
            continue
        store.finish_commit()
        change(edit := Edit(operation, base))
        if not edit.corrections:
            with operation.commit(version=base.info.version, instance_id=base.info.id):
                return
        edit.update(description=description)
        with suppress(Overtaken), committing(operation, edit, version=base.info.version) as transaction:
            latest = current_instance(store, store.catalog.table(table.id) or table, version)
            if latest and latest.info.id != base.info.id:
                raise Overtaken
            add_corrections(transaction, operation.workspace, table.id, edit.corrections)
