"""Make several rows from each row: one for each item of its lists, or for each sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.builders.sql.query_result import Copied
from tablevault.errors import ArgumentError
from tablevault.values.column import Column, Rows, positions
from tablevault.values.plain import Failure
from tablevault.values.records import Record
from tablevault.values.text import shorten

SAMPLE = "sample"
Earlier = Callable[[], Mapping[str, Column]]
"""Gives the columns that a table's rows had last time, with no cells."""


def items_of(lists: Mapping[str, Sequence[Any]]) -> tuple[Rows, list[int], dict[str, list[Any]]]:
    """The items of some columns of lists, side by side. Null and empty lists give none.

    Gives the row that each item comes from, its place in its list from 0, and the items by column.
    A failed list, given as a `Failure`, fails its items, and gives one if its length cannot be told.
    """
    counts: list[int] = []
    cells: dict[str, list[Any]] = {name: [] for name in lists}
    for row, given in enumerate(zip(*lists.values(), strict=True)):
        lengths = {}
        for name, cell in zip(lists, given, strict=True):
            if not isinstance(cell, list | np.ndarray | Failure | None):
                found = f'column "{name}" has {shorten(cell)} in row {row}'
                raise ArgumentError(f"explode needs lists, but {found}")
            if not isinstance(cell, Failure):
                lengths[name] = 0 if cell is None else len(cell)
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f'"{name}" has {length:,}' for name, length in lengths.items())
            raise ArgumentError(f"explode needs lists of one length, but in row {row} {listed}")
        count = max(lengths.values(), default=0)
        is_unknown = not count and len(lengths) < len(given)
        counts.append(1 if is_unknown else count)
        for name, cell in zip(lists, given, strict=True):
            if isinstance(cell, Failure):
                cells[name] += [cell] * counts[-1]
            else:
                cells[name] += list(cell) if count else [None] * counts[-1]
    places = [place for count in counts for place in range(count)]
    return np.repeat(positions(len(counts)), counts), places, cells


class Expanded(Record, frozen=True):
    columns: dict[str, Column | Copied]
    rows: Rows
    """The row that each row comes from."""
    came_from: dict[str, str | None]
    """The column that each column comes from."""


def unexpanded(columns: Mapping[str, Column | Copied]) -> Expanded:
    count = len(next(iter(columns.values())))
    return Expanded(dict(columns), positions(count), {name: name for name in columns})


def exploded(given: Expanded, names: list[str], position: str, spread: bool, earlier: Earlier) -> Expanded:
    """The other columns, then `position`, then the items; with `spread`, a record's fields in its place.

    With no record to tell the fields by, they are the `earlier` ones, so that what reads them still runs.
    """
    lists = {}
    for name in names:
        column = given.columns[name]
        lists[name] = [column.failed.get(row, cell) for row, cell in enumerate(column.values())]
    rows, places, items = items_of(lists)
    columns = {name: column.take(rows) for name, column in given.columns.items() if name not in names}
    came_from = {name: given.came_from[name] for name in columns} | {position: given.came_from[names[0]]}
    columns[position] = Column(pa.chunked_array([pa.array(places, pa.int64())]))
    found = {name: _fields(name, cells) if spread else None for name, cells in items.items()}
    unknown = [name for name, fields in found.items() if fields == []]
    had = earlier() if unknown else {}
    if position in had:
        taken = {SAMPLE, *columns, *names, *(field for fields in found.values() for field in fields or ())}
        had_items = list(had)[list(had).index(position) + 1 :]
        first = next((name for name in unknown if name not in had), unknown[0])
        found[first] = [field for field in had_items if field not in taken]
    for name, cells in items.items():
        for field in found[name] or [""]:
            if (new := field or name) in columns:
                message = f'the field "{new}" of "{name}" has the name of another column; rename one'
                raise ArgumentError(message)
            values = [cell.get(field) if field and type(cell) is dict else cell for cell in cells]
            failed = {row: cell for row, cell in enumerate(values) if isinstance(cell, Failure)}
            made = Column.of([None if row in failed else cell for row, cell in enumerate(values)])
            if name in unknown and new in had:
                made = had[new].take(np.full(len(cells), -1))
            columns[new] = made.but(failed=failed)
            came_from[new] = given.came_from[name]
    if spread and all(fields is None for fields in found.values()) and len(rows):
        raise ArgumentError(f'spread needs lists of records, but "{names[0]}" has none; leave spread out')
    return Expanded(columns, given.rows[rows], came_from)


def _fields(name: str, cells: Sequence[Any]) -> list[str] | None:
    """The fields of a column's records, in the order of first use. None if its items are not records."""
    present = [cell for cell in cells if cell is not None and not isinstance(cell, Failure)]
    if present and not any(type(cell) is dict for cell in present):
        return None
    for cell in present:
        if type(cell) is not dict or not all(type(field) is str and field for field in cell):
            raise ArgumentError(f'spread needs records with named fields, but "{name}" has {shorten(cell)}')
    return list(dict.fromkeys(field for cell in present for field in cell))


def sampled(given: Expanded, count: int) -> Expanded:
    """Each row `count` times, numbered from 0."""
    rows = np.repeat(positions(len(given.rows)), count)
    numbers = Column(pa.chunked_array([pa.array(positions(len(rows)) % count)]))
    columns = {name: column.take(rows) for name, column in given.columns.items()} | {SAMPLE: numbers}
    return Expanded(columns, given.rows[rows], given.came_from | {SAMPLE: None})
