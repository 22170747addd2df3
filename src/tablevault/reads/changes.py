"""Find the rows and cells that differ between two instances, without reading the parts that they share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tablevault.provenance.computed import NOT_COMPUTED
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.scanning import batches_of, in_other_places
from tablevault.values.column import Column, Rows, positions
from tablevault.values.equality import Mask, differing_cells, renamed_artifacts
from tablevault.values.keys import find_rows
from tablevault.values.plain import Artifact, Failure

Instead = Callable[[Instance, str], Mapping[int, Any]]
"""For a column: the values, or failures, to compare in place of some rows' own."""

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


def changes(before: Instance, after: Instance, key: Sequence[str], instead: Instead) -> Iterator[Lines]:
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
            old, new = (_Side(each.stored(name), instead(each, name)) for each in (before, after))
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

    def __init__(self, stored: StoredColumn, instead: Mapping[int, Any]) -> None:
        self.stored, self.instead = stored, instead
        self.marked: Rows = np.array([*stored.failed, *instead], np.int64)
        """The rows about which the parts do not tell everything."""

    def take(self, rows: Rows) -> Column:
        column = self.stored.take(rows)
        listed = enumerate(rows.tolist()) if self.instead else ()
        if not (cells := {at: self.instead[row] for at, row in listed if row in self.instead}):
            return column
        failed = {at: cell for at, cell in cells.items() if isinstance(cell, Failure)}
        column = column.with_cells({at: None if at in failed else cell for at, cell in cells.items()})
        return replace(column, failed={**column.failed, **failed})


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
