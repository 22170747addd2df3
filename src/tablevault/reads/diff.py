"""Compare two instances of a table: their rows, their cells, their builders and their code."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.provenance.computed import NOT_COMPUTED, computed_cells
from tablevault.reads.listing import TEXT
from tablevault.reads.recorded import edge_to, saw
from tablevault.store import names
from tablevault.store.columns import StoredColumn, batches_of, in_other_places
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.names import CAPTURED_ENDING
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.values.column import Column, Rows, positions
from tablevault.values.convert import to_series
from tablevault.values.equality import Mask, differing_cells, renamed_artifacts
from tablevault.values.keys import find_rows
from tablevault.values.plain import Artifact, Failure
from tablevault.values.text import shorten

_OWN = ("column", "old", "new", "change")
_NO_ROW = np.array([-1], np.int64)
_WINDOW = 1 << 18
"""How many rows' positions are worked on at a time."""


@dataclass(frozen=True)
class Lines:
    """Some lines of a diff. A position of -1 means that the row is not in that instance."""

    change: str
    old_rows: Rows
    new_rows: Rows
    column: str | None = None
    old: list[Any] | None = None
    new: list[Any] | None = None


def diff(store: Store, name: str, old: str | None, new: str | None, *, corrections: bool) -> pd.DataFrame:
    before, after = _pair(store, find_table(store, name), old, new)
    key = after.info.primary_key if set(after.info.primary_key) == set(before.info.primary_key) else ()
    result = _table(before, after, key, list(_changes(store, before, after, key, corrections)))
    builders, modules = _with_modules_named_as(before, after)
    result.attrs.update(old=before.info.id, new=after.info.id)
    result.attrs["builders"] = _text_diffs(builders, after.builder_texts(), ".yaml")
    result.attrs["code"] = _text_diffs(modules, after.module_texts(), ".py")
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
    earlier = partial(store.catalog.latest, table.id, until=after.info.sequence - 1)
    if (info := earlier(after.info.version) or earlier()) is None:
        raise NotFoundError(f'table "{table.name}" has no instance before {after.info.id} to compare it with')
    return Instance(store.layout, table, info), after


def _table(before: Instance, after: Instance, key: tuple[str, ...], parts: list[Lines]) -> pd.DataFrame:
    """Changes of columns come first, then the new instance's rows in order, then the removed rows."""
    old_rows = np.concatenate([part.old_rows for part in parts])
    new_rows = np.concatenate([part.new_rows for part in parts])
    is_removed = (new_rows < 0) & (old_rows >= 0)
    order = np.argsort(np.where(is_removed, after.info.rows + old_rows, new_rows), kind="stable")
    old_rows, new_rows = old_rows[order], new_rows[order]
    owner = np.repeat(positions(len(parts)), [len(part.new_rows) for part in parts])[order]
    columns, gone = {}, np.flatnonzero(is_removed[order])
    for name in key:
        cells = after.stored(name).take(new_rows)
        if len(gone):
            values = before.stored(name).values(old_rows[gone])
            cells = cells.with_cells(dict(zip(gone.tolist(), values, strict=True)))
        columns[f"key_{name}" if name in _OWN else name] = to_series(cells)
    if not key:
        rows = np.maximum(old_rows, new_rows)
        columns["_row"] = to_series(Column(pa.chunked_array([pa.array(rows, mask=rows < 0)])))
    for name in _OWN:
        if name in ("old", "new"):
            listed = (value for part in parts for value in getattr(part, name) or [None] * len(part.new_rows))
            columns[name] = pd.Series(np.fromiter(listed, object, len(order))[order], dtype=object)
        else:
            columns[name] = pa.array([getattr(part, name) for part in parts], TEXT).take(owner).to_pandas()
    return pd.DataFrame(columns)


def _text_diffs(old: Mapping[str, str], new: Mapping[str, str], suffix: str) -> dict[str, str]:
    diffs = {}
    for name in sorted(old.keys() | new.keys()):
        was, now = old.get(name, "").splitlines(), new.get(name, "").splitlines()
        old_path = f"old/{name}{suffix}" if name in old else "/dev/null"
        new_path = f"new/{name}{suffix}" if name in new else "/dev/null"
        lines = difflib.unified_diff(was, now, old_path, new_path, lineterm="")
        if text := "".join(f"{line}\n" for line in lines):
            diffs[name] = text
    return diffs


def _changes(
    store: Store, before: Instance, after: Instance, key: Sequence[str], corrections: bool
) -> Iterator[Lines]:
    was, now = before.info.columns, after.info.columns
    is_aligned = all(was[name].digest == now[name].digest for name in key)
    if is_aligned:
        matched = positions(after.info.rows)
        matched[before.info.rows :] = -1
    else:
        matched = _match([before.stored(name) for name in key], [after.stored(name) for name in key])
        is_aligned = all(np.array_equal(*pair) for pair in _pairs(matched))

    yield from (Lines("column added", _NO_ROW, _NO_ROW, name) for name in now if name not in was)
    yield from (Lines("column removed", _NO_ROW, _NO_ROW, name) for name in was if name not in now)
    added = np.flatnonzero(matched < 0)
    yield Lines("added", np.full(len(added), -1), added)
    for name in now:
        if name in was and name not in key:
            old, new = (_Side(store, each, name, corrections) for each in (before, after))
            if old.instead or new.instead or not is_aligned or was[name].digest != now[name].digest:
                yield from _changed_cells(name, old, new, matched)
    removed = _unmatched(matched, before.info.rows)
    yield Lines("removed", removed, np.full(len(removed), -1))


def _pairs(matched: Rows) -> Iterator[tuple[Rows, Rows]]:
    """The old and the new positions of the rows that both instances have."""
    for start in range(0, len(matched), _WINDOW):
        rows = start + np.flatnonzero(matched[start : start + _WINDOW] >= 0)
        yield matched[rows], rows


def _unmatched(matched: Rows, count: int) -> Rows:
    is_left = np.ones(count + 1, bool)
    is_left[matched] = False
    return np.flatnonzero(is_left[:count])


def _match(old: Sequence[StoredColumn], new: Sequence[StoredColumn]) -> Rows:
    """The old position of each new row, or -1. Only the keys outside shared parts are read."""
    matched = np.full(len(new[0]), -1, np.int64)
    for one, other in zip(old, new, strict=True):
        starts = {part.file: start for part, start in zip(one.listing.parts, one.starts, strict=False)}
        for part, start in zip(other.listing.parts, other.starts, strict=False):
            if part.file in starts:
                offsets = np.flatnonzero(matched[start : start + part.rows] < 0)
                then, now = starts[part.file] + offsets, start + offsets
                differs = [in_other_places(a, then, b, now) for a, b in zip(old, new, strict=True)]
                matched[now] = np.where(np.any(differs, axis=0), -1, then)
    then, now = _unmatched(matched, len(old[0])), np.flatnonzero(matched < 0)
    if len(then) and len(now):
        found = find_rows([each.take(then) for each in old], [each.take(now) for each in new])
        matched[now] = np.where(found < 0, -1, then[found])
    return matched


class _Side:
    """One instance's cells in a column."""

    def __init__(self, store: Store, instance: Instance, name: str, corrections: bool) -> None:
        self.stored = instance.stored(name)
        self.instead: dict[int, Any] = {}
        """Without `corrections`: the builder's value, or failure, where an author's value stands."""
        marks = [] if corrections else instance.marks(name)
        if ids := {row: mark.note for row, mark in marks if mark.kind.holds}:
            history = {each.id: each for each in correction_history(instance.layout, instance.table)}
            self.instead = computed_cells(store, instance, name, {row: history[ids[row]] for row in ids})
        self.marked: Rows = np.array([*self.stored.failed, *self.instead], np.int64)
        """The rows that may differ though their stored cells are the same."""

    def take(self, rows: Rows) -> Column:
        column = self.stored.take(rows)
        listed = enumerate(rows.tolist()) if self.instead else ()
        if not (cells := {at: self.instead[row] for at, row in listed if row in self.instead}):
            return column
        failed = {at: cell for at, cell in cells.items() if isinstance(cell, Failure)}
        column = column.with_cells({at: None if at in failed else cell for at, cell in cells.items()})
        return column.but(failed={**column.failed, **failed})


def _changed_cells(name: str, old: _Side, new: _Side, matched: Rows) -> Iterator[Lines]:
    for then, now in _pairs(matched):
        is_doubtful = in_other_places(old.stored, then, new.stored, now)
        is_doubtful |= np.isin(then, old.marked) | np.isin(now, new.marked)
        old_rows, new_rows = then[is_doubtful], now[is_doubtful]
        for batch in batches_of([(old.stored, old_rows), (new.stored, new_rows)]):
            were, are = old.take(old_rows[batch]), new.take(new_rows[batch])
            for change, mask in _kinds(were, are).items():
                if len(at := np.flatnonzero(mask)):
                    rows = old_rows[batch][at], new_rows[batch][at]
                    yield Lines(change, *rows, name, _values(were, at), _values(are, at))


def _kinds(old: Column, new: Column) -> dict[str, Mask]:
    had_failed, has_failed = _failed(old), _failed(new)
    is_unknown = _failed(old, NOT_COMPUTED) | _failed(new, NOT_COMPUTED)
    is_changed = (differing_cells(old, new) | had_failed) & ~has_failed
    return {
        "changed": is_changed & ~is_unknown,
        "failed": has_failed & ~had_failed & ~is_unknown,
        "not computed": is_unknown,
        "renamed": renamed_artifacts(old, new),
    }


def _failed(column: Column, only: Failure | None = None) -> Mask:
    mask = np.zeros(len(column), bool)
    mask[[row for row, why in column.failed.items() if only in (None, why)]] = True
    return mask


def _values(column: Column, rows: Rows) -> list[Any]:
    return [value.path if type(value) is Artifact else value for value in column.values(rows)]
