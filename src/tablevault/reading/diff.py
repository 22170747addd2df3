"""Compare two instances of a table: their rows, their cells, their builders and their code."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.operations.corrections.computed import NOT_COMPUTED, computed_cells
from tablevault.reading.listing import TEXT
from tablevault.reading.recorded import edge_to, saw
from tablevault.store import names
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.values.column import Column, Rows, positions
from tablevault.values.convert import to_series
from tablevault.values.equality import Mask, differing_cells, renamed_artifacts
from tablevault.values.failure import Failure
from tablevault.values.keys import find_rows
from tablevault.values.plain import Artifact
from tablevault.values.text import shorten

_OWN = ("column", "old", "new", "change")
_NO_ROW = np.array([-1], np.int64)


@dataclass(frozen=True)
class _Lines:
    """Some lines of the result. A position of -1 means that the row is not in that instance."""

    change: str
    old_rows: Rows
    new_rows: Rows
    column: str | None = None
    old: Column | None = None
    new: Column | None = None


def diff(
    store: Store, name: str, old: str | None, new: str | None, *, corrections: bool = True
) -> pd.DataFrame:
    before, after = _pair(store, find_table(store, name), old, new)
    key = after.info.primary_key if set(after.info.primary_key) == set(before.info.primary_key) else ()
    computed = None if corrections else partial(_as_computed, store)
    result = _table(before, after, key, list(_changes(before, after, key, computed)))
    builders, modules = _with_modules_named_as(before, after)
    result.attrs.update(
        old=before.info.id,
        new=after.info.id,
        builders=_text_diffs(builders, after.builder_texts(), ".yaml"),
        code=_text_diffs(modules, after.module_texts(), ".py"),
    )
    saw([edge_to(before, None, before.info.id), edge_to(after, None, new)], lambda: result.attrs)
    return result


def _with_modules_named_as(before: Instance, after: Instance) -> tuple[dict[str, str], dict[str, str]]:
    """The older builders and modules. Each version has its own module for a `call`, so those are paired."""
    builders, modules, newer = before.builder_texts(), before.module_texts(), after.module_texts()
    for one in before.info.builders:
        other = after.info.builder(one.name)
        if one.code and other and other.code:
            old, new = one.code.module, other.code.module
            is_captured = all(re.search(r"_[0-9a-f]{8}$", name) for name in (old, new))
            if is_captured and old in modules.keys() - newer and new not in modules:
                modules[new] = modules.pop(old)
                builders[one.name] = builders[one.name].replace(old, new)
    return builders, modules


def _pair(store: Store, table: TableInfo, old: str | None, new: str | None) -> tuple[Instance, Instance]:
    def chosen(argument: str, selector: str | None) -> Instance:
        if not isinstance(selector, str | None):
            raise ArgumentError(f"{argument} is an instance id or a version, not {shorten(selector)}")
        if selector is None or names.is_id(selector):
            return find_instance(store, table, selector)
        return find_instance(store, table, version=selector)

    after = chosen("new", new)
    if old is not None:
        return chosen("old", old), after
    if (info := store.catalog.latest(table.id, until=after.info.sequence - 1)) is None:
        raise NotFoundError(f'table "{table.name}" has no instance before {after.info.id} to compare it with')
    return Instance(store.layout, table, info), after


def _as_computed(store: Store, instance: Instance, name: str) -> Column:
    """A column as its builder gave it. A cell that the builder was never asked for is not made."""
    marked = instance.marked(name)
    if not (ids := {row: mark.note for row, mark in marked.marks.items() if mark.holds}):
        return marked.column
    history = {each.id: each for each in correction_history(instance.layout, instance.table)}
    cells = computed_cells(store, instance, name, {row: history[each] for row, each in ids.items()})
    failed = {row: cell for row, cell in cells.items() if isinstance(cell, Failure)}
    column = marked.column.with_cells({row: None if row in failed else cell for row, cell in cells.items()})
    return replace(column, failed={**column.failed, **failed})


def _changes(
    before: Instance,
    after: Instance,
    key: tuple[str, ...],
    computed: Callable[[Instance, str], Column] | None,
) -> Iterator[_Lines]:
    was, now = before.info.columns, after.info.columns
    if all(was[name].digest == now[name].digest for name in key):
        matched = np.where((every := positions(after.info.rows)) < before.info.rows, every, -1)
    elif before.info.rows and after.info.rows:
        matched = find_rows([before.column(name) for name in key], [after.column(name) for name in key])
    else:
        matched = np.full(after.info.rows, -1, np.int64)
    new_rows = np.flatnonzero(matched >= 0)
    old_rows = matched[new_rows]
    is_aligned = np.array_equal(old_rows, new_rows)

    yield from (_Lines("column added", _NO_ROW, _NO_ROW, name) for name in now if name not in was)
    yield from (_Lines("column removed", _NO_ROW, _NO_ROW, name) for name in was if name not in now)
    added = np.flatnonzero(matched < 0)
    yield _Lines("added", np.full(len(added), -1), added)
    for name in now:
        if (
            name in was
            and name not in key
            and (computed or not is_aligned or was[name].digest != now[name].digest)
        ):
            read = computed or Instance.column
            old, new = read(before, name).take(old_rows), read(after, name).take(new_rows)
            had_failed, has_failed = _failed(old), _failed(new)
            is_unknown = _failed(old, NOT_COMPUTED) | _failed(new, NOT_COMPUTED)
            is_changed = (differing_cells(old, new) | had_failed) & ~has_failed
            masks = {
                "changed": is_changed & ~is_unknown,
                "failed": has_failed & ~had_failed & ~is_unknown,
                "not computed": is_unknown,
                "renamed": renamed_artifacts(old, new),
            }
            for change, mask in masks.items():
                at = np.flatnonzero(mask)
                yield _Lines(change, old_rows[at], new_rows[at], name, old.take(at), new.take(at))
    is_gone = np.ones(before.info.rows, bool)
    is_gone[old_rows] = False
    yield _Lines("removed", (removed := np.flatnonzero(is_gone)), np.full(len(removed), -1))


def _failed(column: Column, only: Failure | None = None) -> Mask:
    mask = np.zeros(len(column), bool)
    mask[[row for row, why in column.failed.items() if only in (None, why)]] = True
    return mask


def _table(before: Instance, after: Instance, key: tuple[str, ...], parts: list[_Lines]) -> pd.DataFrame:
    """Changes of columns come first, then the new instance's rows in order, then the removed rows."""
    old_rows = np.concatenate([part.old_rows for part in parts])
    new_rows = np.concatenate([part.new_rows for part in parts])
    order = np.argsort(
        np.where((new_rows < 0) & (old_rows >= 0), after.info.rows + old_rows, new_rows), kind="stable"
    )
    old_rows, new_rows = old_rows[order], new_rows[order]
    owner = np.repeat(positions(len(parts)), [len(part.new_rows) for part in parts])[order]
    columns = {
        f"key_{name}" if name in _OWN else name: to_series(_keys(before, after, name, old_rows, new_rows))
        for name in key
    }
    if not key:
        rows = np.maximum(old_rows, new_rows)
        columns["_row"] = to_series(Column(pa.chunked_array([pa.array(rows, mask=rows < 0)])))
    for name in _OWN:
        if name in ("old", "new"):
            values = (value for part in parts for value in _values(getattr(part, name), len(part.new_rows)))
            columns[name] = pd.Series(np.fromiter(values, object, len(order))[order], dtype=object)
        else:
            columns[name] = pa.array([getattr(part, name) for part in parts], TEXT).take(owner).to_pandas()
    return pd.DataFrame(columns)


def _keys(before: Instance, after: Instance, name: str, old_rows: Rows, new_rows: Rows) -> Column:
    new = after.column(name).take(new_rows)
    if not len(gone := np.flatnonzero((new_rows < 0) & (old_rows >= 0))):
        return new
    return new.with_cells(dict(zip(gone.tolist(), before.column(name).values(old_rows[gone]), strict=True)))


def _values(column: Column | None, count: int) -> list[Any]:
    if column is None:
        return [None] * count
    return [value.path if type(value) is Artifact else value for value in column.values()]


def _text_diffs(old: Mapping[str, str], new: Mapping[str, str], suffix: str) -> dict[str, str]:
    diffs = {}
    for name in sorted(old.keys() | new.keys()):
        lines = difflib.unified_diff(
            old.get(name, "").splitlines(),
            new.get(name, "").splitlines(),
            f"old/{name}{suffix}" if name in old else "/dev/null",
            f"new/{name}{suffix}" if name in new else "/dev/null",
            lineterm="",
        )
        if text := "".join(f"{line}\n" for line in lines):
            diffs[name] = text
    return diffs
