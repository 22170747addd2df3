"""Correct one cell, and withdraw a correction."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tablevault.cells.rows import as_executed, find_row
from tablevault.engine.steps.shape import Shape
from tablevault.errors import ArgumentError, NotFoundError, TableVaultWarning, suggest
from tablevault.operations.actor import Actor
from tablevault.operations.cell_values import fit_cell, take_file
from tablevault.operations.corrections.editing import Edit
from tablevault.operations.corrections.judging import BY_HAND
from tablevault.operations.protocol import Operation, operate
from tablevault.operations.tables import check_text
from tablevault.store import calls, names
from tablevault.store.columns import Mark
from tablevault.store.corrections import add_corrections, find_correction, standing_corrections
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.records import BuilderInfo, Lock, TableInfo, WholeResult
from tablevault.values import tagged
from tablevault.values.keys import key_at, key_text
from tablevault.values.plain import Artifact, UnstorableError, plain
from tablevault.values.text import shorten


class Overtaken(Exception):
    """Another write committed while this one was being staged, so it must be staged again."""


class _NotOnRecord(Exception):
    """No recorded call holds the cell's computed value."""


def corrections_lock(table: TableInfo) -> Lock:
    return Lock(table.id, "corrections")


def correct(
    actor: Actor,
    name: str,
    key: Any,
    column: str,
    value: Any,
    reason: str,
    version: str | None,
    process_id: str | None,
) -> str:
    with operate(actor, "correct", process_id, table=name, column=column, reason=reason) as operation:
        check_text("reason", reason)

        def change(edit: Edit) -> None:
            base = edit.base
            row = _correctable(base, key, column)
            try:
                if base.column_info(column).encoding == "artifact":
                    fitted = take_file(actor.store.layout, operation.workspace.objects, plain(value))
                else:
                    fitted = fit_cell(base.column(column), plain(value))
            except UnstorableError as error:
                raise ArgumentError(
                    f'"{base.table.name}", row {shorten(key)}, column "{column}": {error}'
                ) from None
            maker = base.info.builder(base.column_info(column).builder)
            if (choices := maker.settings.get("choices") if maker else None) and fitted not in [
                None,
                *choices,
            ]:
                hint = suggest(fitted, map(str, choices))
                message = f'{shorten(fitted)} is not among the choices of "{column}", but is set.{hint}'
                warnings.warn(message, TableVaultWarning, stacklevel=5)
            edit.correct({column: {row: fitted}}, reason)

        _edit_latest(operation, name, version, reason, change)
    return operation.id


def withdraw_correction(actor: Actor, name: str, key: Any, column: str, process_id: str | None) -> str:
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
            text = key_text(key if row is None else key_at(base.key(), row))
            if (found := next((each for each in standing if each.key == text), None)) is None:
                raise NotFoundError(
                    f'"{base.table.name}", row {shorten(key)}, column "{column}" has no correction'
                )
            by = {"author": operation.info.author, "operation": operation.id, "created": names.now()}
            edit.corrections.append(
                found.but(id=names.new_id("fix"), withdrawn=True, judged=(), reason="", **by)
            )
            if (
                row is not None
                and (mark := dict(base.marks(column)).get(row))
                and mark.state in ("corrected", "lapsed")
            ):
                edit.marks[column][row] = None
                if mark.state == "corrected":
                    _restore(edit, column, row, mark)

        _edit_latest(operation, name, None, f'withdrew a correction of "{column}"', change)
    return operation.id


def _correctable(base: Instance, key: Any, column: str) -> int:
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
    return find_row(base, key)


def _restore(edit: Edit, column: str, row: int, mark: Mark) -> None:
    """Put back what today's builder gave. If it was never asked, the cell fails until the next execution."""
    base = edit.base
    builder = base.info.builder(base.column_info(column).builder)
    correction = find_correction(base.layout, base.table, mark.note)
    if is_by_hand := any(cell.digest == BY_HAND for cell in correction.judged):
        edit.marks[column][row] = Mark("written", edit.operation.id)
    try:
        if (
            builder is None
            or builder.index
            or is_by_hand
            or (builder.type == "CopyBuilder" and not builder.segments)
        ):
            value = tagged.decode(correction.replaced.encode())
        else:
            value = _computed(edit, builder, column, row)
        if type(value) is Artifact and not edit.operation.workspace.objects.adopt(value.checksum):
            raise _NotOnRecord
    except (_NotOnRecord, UnstorableError):
        value = None
        edit.marks[column][row] = Mark(
            "failed", "its correction was withdrawn; refresh the table to compute it"
        )
    edit.cells[column][row] = value


def _computed(edit: Edit, builder: BuilderInfo, column: str, row: int) -> Any:
    """The cell as the row's recorded call gave it."""
    base, workspace = edit.base, edit.operation.workspace
    if (origin := base.origins(builder).at(row)) is None:
        raise _NotOnRecord
    (record,) = calls.read_calls(base.layout.segment(origin[0]), np.array([origin[1]]), ["value"]).to_pylist()
    if record["value"] is None:
        raise _NotOnRecord
    shape, place = Shape(builder.columns, builder.settings.get("dtypes", {})), builder.columns.index(column)
    if builder.return_type in ("row-wise", "batch"):
        return shape.split(tagged.decode(record["value"].encode()))[place]
    result = WholeResult.decode(record["value"].encode())
    executed, rows = as_executed(edit.operation.store, base, np.array([row], np.int64))
    if executed.info.by_hand or not all(map(workspace.objects.adopt, result.objects)):
        raise _NotOnRecord
    stored = next(each for at, each in enumerate(result.columns) if at == place)
    cells = workspace.read_column(stored, placed=False).column.take(rows)
    if cells.failed:
        raise _NotOnRecord
    return shape.dtypes[place].fit(cells.value(0))


def _edit_latest(
    operation: Operation, name: str, version: str | None, description: str, change: Callable[[Edit], None]
) -> None:
    store = operation.store
    table = operation.lock_table(name, lambda table: [corrections_lock(table)])
    while True:
        base = find_instance(store, find_table(store, table.name), version=version)
        if not operation.hold(base):
            continue
        store.finish_commit()
        change(edit := Edit(operation, base))
        staged = edit.stage(description=description)
        try:
            with operation.commit(version=base.info.version) as transaction:
                if (latest := store.catalog.latest(table.id, version)) and latest.id != base.info.id:
                    raise Overtaken
                add_corrections(transaction, operation.workspace, table.id, edit.corrections)
                operation.update(instance_id=staged.commit(transaction, operation.info).id)
            return
        except Overtaken:
            continue
