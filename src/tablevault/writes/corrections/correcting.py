"""Correct one cell, confirm cells, and withdraw either, unless they changed since their author saw them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tablevault.builders.folders import read_builders
from tablevault.errors import ArgumentError, ConflictError, DoubtfulValueError, NotFoundError, counted, warn
from tablevault.provenance.keys import find_row, find_rows_by_key, key_texts, rows_with_keys
from tablevault.provenance.sources import InstanceCache, InstanceSource
from tablevault.reads.explain.made_by import unedited
from tablevault.reads.processes import find_operation
from tablevault.store import corrections, names, tables
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance, find_instance, find_table
from tablevault.store.marks import as_mark
from tablevault.store.records import Correction, OperationInfo, Restoration
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.equality import same_cell
from tablevault.values.keys import key_at, key_text
from tablevault.values.plain import UnstorableError, plain
from tablevault.values.text import shorten
from tablevault.writes.committing import committing
from tablevault.writes.corrections import cell_values
from tablevault.writes.corrections.editing import Edit, apply_verdicts
from tablevault.writes.protocol import Overtaken, Writes, corrections_lock


class CorrectionWrites(Writes):
    def correct(
        self,
        table_name: str,
        key: Any,
        column: str,
        value: Any,
        *,
        reason: str = "",
        version: str | None = None,
        strict: bool | None = None,
        seen: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Commit a new instance with one cell set. It makes no call, and leaves what read that cell stale.

        The correction survives new prompts, models and code, and lapses when a source cell that it
        judged changes. `key` is the primary key's value, or a tuple. A value outside the builder's
        `choices` or `schema` gives a warning. One that looks like a misspelt choice raises `ArgumentError`,
        unless `strict` is False. With True, so do all those, a blank text, and a misspelt label in use.

        `seen` is the id of the instance in which you saw the cell. If the cell has had another verdict
        since, or the table was built again, this raises `ConflictError`, which says who did what. An
        equal verdict is no conflict: it stays, and nothing is changed.
        """

        def change(edit: Edit) -> None:
            base = edit.base
            _check_correctable(base, column)
            row = find_row(base, key)
            try:
                if base.column_info(column).encoding == "artifact":
                    fitted = cell_values.take_file(base.layout, edit.objects, plain(value))
                else:
                    fitted = cell_values.fit_cell(base.stored(column).blank, plain(value))
            except UnstorableError as error:
                raise ArgumentError(f"{_cell_name(base, key, column)}: {error}") from None
            if _check_unchanged(edit, seen, column, [row], meant=lambda shown: fitted):
                edit.operation.note("the cell had been given an equal verdict already")
                return
            maker = base.info.maker(column)
            if doubt := cell_values.objection(maker, column, fitted):
                if strict or (strict is None and cell_values.is_misspelt_choice(maker, fitted)):
                    raise DoubtfulValueError(doubt)
                warn(f"{doubt} It is set all the same.")
            if strict and (doubt := cell_values.likely_slip(maker, column, base.stored(column), row, fitted)):
                raise DoubtfulValueError(doubt)
            edit.correct({column: {row: fitted}}, reason)

        return self._edit("correct", table_name, column, change, process_id, version, reason)

    def confirm(
        self,
        table_name: str,
        keys: Any,
        column: str,
        *,
        reason: str = "",
        version: str | None = None,
        seen: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """Record that cells are right as they are, in one operation. `keys` is one key, or a list of them.

        A confirmed cell keeps its value, and lapses, as a corrected one does. Nothing downstream becomes
        stale. Cells that are corrected or confirmed already stay as they are; a failed one is refused.
        `seen` is as for `correct`.
        """

        def change(edit: Edit) -> None:
            base = edit.base
            _check_correctable(base, column)
            rows, cells = list(dict.fromkeys(find_rows_by_key(base, keys))), base.stored(column)
            _check_unchanged(edit, seen, column, rows, meant=lambda shown: shown)
            marks = {rows[at]: as_mark(fact) for at, fact in cells.marks.at(np.array(rows, np.int64)).items()}
            if failed := [row for row, mark in marks.items() if mark.state == "failed"]:
                cell = _cell_name(base, key_at(base.stored_key(), failed[0]), column)
                raise ArgumentError(f"{cell} is failed, so it has no value to confirm; correct it")
            if version is None and seen is None:
                _refuse_beside_a_draft(base)
            disputed = corrections.open_conflicts(base.layout, base.table)
            settled = {row for row, mark in marks.items() if mark.kind.holds and mark.note not in disputed}
            new = [row for row in rows if row not in settled]
            note = f"confirmed {counted(len(new), 'cell')}"
            if len(new) < len(rows):
                note += f"; {len(rows) - len(new):,} had been corrected or confirmed already"
            edit.operation.update(notes=(note,))
            values = dict(zip(new, cells.values(np.array(new, np.int64)), strict=True))
            # To settle a conflict for a corrected value is to correct the cell to it once more.
            again = {row: values.pop(row) for row in new if row in marks and marks[row].state == "corrected"}
            for chosen, confirms in ((values, True), (again, False)):
                if chosen:
                    edit.correct({column: chosen}, reason, confirms=confirms)

        return self._edit("confirm", table_name, column, change, process_id, version, reason)

    def withdraw_correction(
        self,
        table_name: str,
        key: Any,
        column: str,
        *,
        undoing: str | None = None,
        seen: str | None = None,
        process_id: str | None = None,
    ) -> str:
        """End a correction, and commit an instance with the computed value back.

        If today's builder was never asked for that cell, the cell is failed until a `refresh`. `seen` is
        as for `correct`.

        `undoing` is the id of an operation that corrected, confirmed or withdrew this cell. The cell then
        goes back to how it was before that: an earlier verdict returns with its author, reason and conflict.
        If the cell has had another verdict since, this raises `ConflictError`, unless `seen` shows it.
        """

        def change(edit: Edit) -> None:
            if undoing is not None:
                return _undo(edit, key, column, find_operation(self._store, undoing), seen)
            base = edit.base
            standing = corrections.standing_corrections(base.layout, base.table, None, base.info.renames)
            standing = [each for each in standing if each.column == column]
            try:
                _check_correctable(base, column)
                row: int | None = find_row(base, key)
            except NotFoundError:  # a correction outlives its row and its column
                if not any(each.key == key_text(key) for each in standing):
                    raise
                row = None
            _check_unchanged(edit, seen, column, [] if row is None else [row])
            if not (found := _of_row(standing, base, key, row)):
                raise NotFoundError(f"{_cell_name(base, key, column)} has no correction")
            _withdraw(edit, found, key, column, row)

        return self._edit("withdraw_correction", table_name, column, change, process_id, undoing=undoing)

    def _edit(
        self,
        kind: str,
        name: str,
        column: str,
        change: Callable[[Edit], None],
        process_id: str | None,
        version: str | None = None,
        reason: str = "",
        **logged: Any,
    ) -> str:
        """Commit a change to the latest instance. It is made again if another is committed meanwhile."""
        store = self._store
        with self._operate(kind, process_id, table=name, column=column, reason=reason, **logged) as operation:
            names.check_text("reason", reason)
            table = operation.lock_table(name, lambda table: [corrections_lock(table)])
            while not operation.has_ended:
                base = find_instance(store, find_table(store, table.name), version=version)
                if operation.hold(base):
                    store.finish_commit()
                    edit = Edit(operation, base)
                    edit.update(description=reason)
                    change(edit)
                    _commit(edit, version)
        return operation.id


def _withdraw(edit: Edit, found: list[Correction], key: Any, column: str, row: int | None) -> None:
    base, stamp = edit.base, edit.operation.stamp()
    # A version that still has a renamed column's old name sees its corrections under that name.
    if former := {each.old for each in base.info.renames if each.new == column and each.until is None}:
        standing = corrections.standing_corrections(base.layout, base.table)
        found = found + _of_row([each for each in standing if each.column in former], base, key, row)
    edit.update(description=f'withdrew a correction of "{column}"')
    edit.corrections += [
        each.but(id=names.new_id("fix"), withdrawn=True, judged=(), reason="", restored=None, **stamp)
        for each in found
    ]
    if row is not None and (mark := base.stored(column).mark(row)) and mark.kind.is_verdict:
        edit.withdraw(column, {row: mark})


def _undo(edit: Edit, key: Any, column: str, undone: OperationInfo, seen: str | None) -> None:
    """Corrections are only ever added to, so the verdict that `undone` replaced is recorded once more."""
    base, operation = edit.base, edit.operation
    _check_correctable(base, column)
    row = find_row(base, key)
    history = _of_row(_history_of(base, column), base, key, row)
    at = next((at for at, each in enumerate(history) if each.operation == undone.id), None)
    if at is None:
        operation.note(f"{undone.id} left no verdict on this cell, so there was nothing to undo")
        return
    last = history[-1]
    if history[at].id not in (last.id, last.restored and last.restored.of):
        _check_unchanged(edit, seen or undone.instance_id, column, [row])
    if at == 0 or history[at - 1].withdrawn:
        _withdraw(edit, [last], key, column, row)
        return
    before = history[at - 1]
    restored = Restoration(before.id, operation.info.author, names.now())
    copy = before.but(id=f"{names.new_id('fix')}-0", key=last.key, operation=operation.id, restored=restored)
    edit.corrections.append(copy)
    if (mark := base.stored(column).mark(row)) and mark.kind.is_verdict:
        edit.withdraw(column, {row: mark})
    apply_verdicts(edit, column, [(copy, row)])
    edit.update(description=f'restored a verdict of {before.author} on "{column}"')
    operation.note(edit.info.description)


def _refuse_beside_a_draft(base: Instance) -> None:
    """A preview shows the draft's answers, so its reader would confirm values that they never saw."""
    table, version = base.table, base.info.version
    folder = tables.draft_builders(base.layout, table, version)
    if (drafted := read_builders(folder, table.name)) and drafted != base.builder_texts():
        raise ArgumentError(
            f'"{table.name}" has a draft of "{version}", whose answers a preview shows and which are not '
            f'committed. Execute it first, or pass version="{version}" to confirm the committed cells'
        ).advising("version")


def _of_row(verdicts: list[Correction], base: Instance, key: Any, row: int | None) -> list[Correction]:
    """Those of one row, whatever type its key had when they were made. `row` is None if it is gone."""
    if row is None or not verdicts:
        return [each for each in verdicts if each.key == key_text(key)]
    rows = rows_with_keys(InstanceSource(base), [each.key for each in verdicts]).tolist()
    return [each for each, place in zip(verdicts, rows, strict=True) if place == row]


def _check_correctable(base: Instance, column: str) -> None:
    base.column_info(names.check_text("column", column))
    if not base.info.primary_key:
        raise ArgumentError(
            f'table "{base.table.name}" has no primary key, which a correction needs to find its row again. '
            "Give one to the table that its rows come from, with ingest(..., primary_key=...)."
        )
    if column in base.info.primary_key:
        why = f'column "{column}" is part of the primary key'
        raise ArgumentError(f"{why}, so it cannot be corrected; fix its source")


def _commit(edit: Edit, version: str | None) -> None:
    """Commits nothing, and leaves the operation running, if the base is no longer the latest instance."""
    operation, store, base = edit.operation, edit.operation.store, edit.base
    if not edit.corrections:
        with operation.commit(version=base.info.version, instance_id=base.info.id):
            return
    with suppress(Overtaken), committing(operation, edit, version=base.info.version) as transaction:
        latest = current_instance(store, store.catalog.table(base.table.id) or base.table, version)
        if latest and latest.info.id != base.info.id:
            raise Overtaken
        corrections.add_corrections(transaction, operation.workspace, base.table.id, edit.corrections)


def _check_unchanged(
    edit: Edit, seen: str | None, column: str, rows: Sequence[int], meant: Callable[[Any], Any] | None = None
) -> list[int]:
    """Raise `ConflictError` unless these cells of the base are as they were in the instance `seen`.

    The caller holds the table's lock on corrections. A correction counts by its id and not by its value,
    so one that repeats the value which was seen is a change too. `meant` gives the caller's verdict from
    the value that they saw. The rows that have had just that verdict since are no conflict, and are returned.
    """
    if seen is None or not rows:
        return []
    store, base = edit.operation.store, edit.base
    then = find_instance(store, base.table, names.check_text("seen", seen))
    is_behind = base.info.corrections != base.table.corrections  # then its marks may lack a newer verdict
    if then.info.id == base.info.id and not is_behind:
        return []
    is_comparable = column in then.info.columns and then.info.primary_key == base.info.primary_key
    keys = key_texts(InstanceSource(base), np.array(rows, np.int64))
    earlier = rows_with_keys(InstanceSource(then), keys).tolist() if is_comparable else [-1] * len(rows)
    known, marked = _correction_ids(then, column) if is_comparable else {}, _correction_ids(base, column)
    recorded = _last_records(base, column) if is_behind else {}
    built_then, built = (unedited(InstanceCache(store), each) for each in (then, base))
    is_rebuilt = built_then.info.id != built.info.id
    cells, disputed, agreed = base.stored(column), corrections.open_conflicts(base.layout, base.table), []
    for row, before in zip(rows, earlier, strict=True):
        last, mine, mark = recorded.get(row), known.get(before), cells.mark(row)
        standing = mark.note if mark and mark.kind.holds and (last is None or last.id == mark.note) else None
        is_new = standing not in (None, mine) and standing not in disputed and before >= 0
        if meant and is_new and same_cell(meant(then.stored(column).value(before)), cells.value(row)):
            agreed.append(row)
            continue
        if last and not last.withdrawn:
            if last.id != mine:
                raise _overruled(store, base, row, last)
            if last.operation == then.info.operation and then.info.version != base.info.version:
                continue  # the caller has been shown that very verdict, on another version
        elif marked.get(row) != mine:
            if row in marked:
                verdict = corrections.find_correction(base.layout, base.table, marked[row])
                raise _overruled(store, base, row, verdict)
            if last := last or _last_records(base, column).get(row):
                raise _overruled(store, base, row, last)
        is_kept = not is_rebuilt and before >= 0
        if not (is_kept and same_cell(then.stored(column).value(before), cells.value(row))):
            change = _replacement(store, then, built if is_rebuilt else base)
            change += f", in which it is {_shown(base, column, row)}"
            raise _conflict(base, column, row, change, base.info.id)
    return agreed


def _replacement(store: Store, then: Instance, now: Instance) -> str:
    """Who made `now` the latest instance in place of `then`, and how."""
    if then.info.version != now.info.version:
        for each in reversed(store.catalog.operations()):
            is_promotion = (each.kind, each.status) == ("promote", "succeeded")
            is_ours = each.table_id in (None, now.table.id) and each.version in (None, now.info.version)
            if is_promotion and is_ours and each.started > then.info.created:
                return f'{each.author} promoted version "{now.info.version}"'
    return f"{now.info.author} made a newer instance"


def _correction_ids(instance: Instance, column: str) -> dict[int, str]:
    return {row: mark.note for row, mark in instance.marks(column) if mark.kind.is_verdict}


def _history_of(base: Instance, column: str) -> list[Correction]:
    history = corrections.correction_history(base.layout, base.table, None, base.info.renames)
    return [each for each in history if each.column == column and not each.lost_to]


def _last_records(base: Instance, column: str) -> dict[int, Correction]:
    """Each row's last correction or withdrawal, whichever version it was made on."""
    own = _history_of(base, column)
    rows = rows_with_keys(InstanceSource(base), [each.key for each in own]).tolist() if own else []
    return dict(zip(rows, own, strict=True))


def _overruled(store: Store, base: Instance, row: int, by: Correction) -> ConflictError:
    value, shows_it = shorten(tagged.decode(by.value.encode()), 200), base.info.id
    if by.withdrawn:
        change = f"withdrew its correction, and it is {_shown(base, by.column, row)}"
    else:
        change = f"confirmed it as {value}" if by.confirmed else f"changed it to {value}"
        made = store.catalog.operation(by.operation)
        if made and _correction_ids(base, by.column).get(row) != by.id:
            change, shows_it = f'{change} in version "{made.version}"', made.instance_id or shows_it
    reason = f" (reason: {by.reason[:200]})" if by.reason else ""
    undo = f"{by.restored.author} restored the verdict in which " if by.restored else ""
    return _conflict(base, by.column, row, f"{undo}{by.author} {change}{reason}", shows_it)


def _shown(base: Instance, column: str, row: int) -> str:
    cells = base.stored(column)
    return "failed" if row in cells.failed else shorten(cells.value(row), 200)


def _conflict(base: Instance, column: str, row: int, change: str, instance_id: str) -> ConflictError:
    cell = _cell_name(base, key_at(base.stored_key(), row), column)
    error = ConflictError(f"{cell}: since you saw it, {change}. Nothing was changed.")
    error.instance_id = instance_id
    return error


def _cell_name(instance: Instance, key: object, column: str) -> str:
    return f'"{instance.table.name}", row {shorten(key)}, column "{column}"'
