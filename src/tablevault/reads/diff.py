"""Compare two instances of a table: their rows, their cells, their builders and their code."""

import difflib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.provenance.computed import computed_cells
from tablevault.reads.changes import Instead, Lines, changes
from tablevault.reads.listing import TEXT
from tablevault.reads.recorded import edge_to, saw
from tablevault.store import names
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.names import CAPTURED_ENDING
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.values.column import Column, Rows, positions
from tablevault.values.convert import to_series
from tablevault.values.text import shorten

_OWN = ("column", "old", "new", "change")


def diff(
    store: Store, name: str, old: str | None, new: str | None, *, corrections: bool = True
) -> pd.DataFrame:
    before, after = _pair(store, find_table(store, name), old, new)
    key = after.info.primary_key if set(after.info.primary_key) == set(before.info.primary_key) else ()
    instead: Instead = (lambda instance, name: {}) if corrections else partial(_as_computed, store)
    result = _table(before, after, key, list(changes(before, after, key, instead)))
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
            is_captured = all(CAPTURED_ENDING.search(name) for name in (old, new))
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


def _as_computed(store: Store, instance: Instance, name: str) -> dict[int, Any]:
    """What the builder gave where an author's value stands. A cell never asked for is not made."""
    if not (ids := {row: mark.note for row, mark in instance.marks(name) if mark.kind.holds}):
        return {}
    history = {each.id: each for each in correction_history(instance.layout, instance.table)}
    return computed_cells(store, instance, name, {row: history[each] for row, each in ids.items()})


def _table(before: Instance, after: Instance, key: tuple[str, ...], parts: list[Lines]) -> pd.DataFrame:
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
            values = (value for part in parts for value in getattr(part, name) or [None] * len(part.new_rows))
            columns[name] = pd.Series(np.fromiter(values, object, len(order))[order], dtype=object)
        else:
            columns[name] = pa.array([getattr(part, name) for part in parts], TEXT).take(owner).to_pandas()
    return pd.DataFrame(columns)


def _keys(before: Instance, after: Instance, name: str, old_rows: Rows, new_rows: Rows) -> Column:
    new = after.stored(name).take(new_rows)
    if not len(gone := np.flatnonzero((new_rows < 0) & (old_rows >= 0))):
        return new
    return new.with_cells(dict(zip(gone.tolist(), before.stored(name).values(old_rows[gone]), strict=True)))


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
