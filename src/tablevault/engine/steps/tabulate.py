"""Turn the result of a call for all rows into columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tablevault.builders.shape import Shape, match_names
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.run import BuilderRun
from tablevault.errors import suggest
from tablevault.store import tombstones
from tablevault.store.columns import StoredColumn
from tablevault.store.notes import Note, NoteKind
from tablevault.values.column import Column, Rows, positions
from tablevault.values.convert import check_column_names, is_table, table_columns, to_column
from tablevault.values.dtypes import parse_dtype
from tablevault.values.keys import find_rows, key_at
from tablevault.values.plain import Failure, UnstorableError, plain
from tablevault.values.slices import Unread
from tablevault.values.text import shorten

_ARRAYS = (np.ndarray, pd.Series, pd.Index, pa.Array, pa.ChunkedArray)
_SEQUENCES = (list, tuple, range, *_ARRAYS, StoredColumn, Unread)

Given = Column | StoredColumn | Unread
"""Only built-in functions give the last two."""


def tabulate(result: Any, columns: Sequence[str]) -> Mapping[str, Given]:
    """A table, a dict of columns, or a sequence of rows, as `columns`. Raises `UnstorableError`."""
    if is_table(result):
        pairs = table_columns(result)
        if isinstance(result, pd.DataFrame) and len(result.columns) == len(columns) < len(pairs):
            pairs = pairs if all(name in dict(pairs) for name in columns) else list(result.items())
    elif isinstance(result, Mapping) and all(isinstance(cells, _SEQUENCES) for cells in result.values()):
        pairs = list(result.items())
    elif isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | set | frozenset):
        return _from_rows(result if isinstance(result, _SEQUENCES) else list(result), columns)
    else:
        why = f"it must give a dataframe, or a list with an item for each row, but it gave {shorten(result)}."
        raise UnstorableError(f"{why} For one call per row, set return_type: row-wise.")
    given = [name for name, _ in pairs]
    if list(columns) == [ALL_COLUMNS]:
        columns = given
    if len(set(given)) < len(given) or columns is given:
        check_column_names(given)
    if not given:
        return {name: Column.of([]) for name in columns}
    cells = dict(pairs)
    made = {
        name: cells[source] if isinstance(cells[source], StoredColumn | Unread) else to_column(cells[source])
        for name, source in zip(columns, match_names(columns, given), strict=True)
    }
    if len({len(column) for column in made.values()}) > 1:
        lengths = ", ".join(f"{name}: {len(column)}" for name, column in made.items())
        raise UnstorableError(f"its columns differ in length ({lengths})")
    return made


def row_order(result: Any, key: Mapping[str, Column], count: int) -> tuple[Rows | None, bool]:
    """Where in `result` each of the table's rows is, if it says so; and whether it says so by key.

    Sorting, merging and grouping move rows, so a result is matched by the primary key where it has
    it, and else by a pandas index that is the positions in another order.
    """
    table = result.to_frame(name=0) if isinstance(result, pd.Series) else result
    given = dict(table_columns(table)) if is_table(table) else table if isinstance(table, Mapping) else {}
    if key and all(name in given for name in key):
        order = find_rows([to_column(given[name]) for name in key], list(key.values()))
        if len(lost := np.flatnonzero(order < 0)):
            raise UnstorableError(
                f"its result has no row with the key {shorten(key_at(list(key.values()), int(lost[0])))}"
            )
        return order, True
    index = table.index if isinstance(table, pd.DataFrame) else None
    if index is not None and index.dtype.kind in "iu" and not index.is_monotonic_increasing:
        order = np.argsort(index.to_numpy()).astype(np.int64)
        if np.array_equal(index.to_numpy()[order], positions(count)):
            return order, False
    return None, False


def _from_rows(rows: Any, columns: Sequence[str]) -> dict[str, Column]:
    if list(columns) == [ALL_COLUMNS]:
        message = f'with changed_columns "{ALL_COLUMNS}" it must give a dataframe or a dict of columns'
        raise UnstorableError(message)
    is_flat = not isinstance(rows, list | tuple) and getattr(rows, "dtype", None) != np.dtype(object)
    if len(columns) == 1 and is_flat:
        return {columns[0]: to_column(pd.Series(rows) if isinstance(rows, pd.Index | range) else rows)}
    if isinstance(rows, pd.Series):
        rows = rows.where(rows.notna(), None)
    shape = Shape(columns, {})
    values, failed = [], {}
    for number, row in enumerate(rows):
        try:
            row = row[0] if type(row) is tuple and len(row) == len(columns) == 1 else row
            values.append(shape.split(plain(row)))
        except UnstorableError as error:
            values.append([None] * len(columns))
            failed[number] = Failure(str(error))
    made = [Column.of([row[at] for row in values]).but(failed=failed) for at in range(len(columns))]
    return dict(zip(columns, made, strict=True))


def with_dtypes(columns: Mapping[str, Column], dtypes: Mapping[str, str]) -> dict[str, Column]:
    """The columns in their declared types. A cell that does not fit is failed."""
    typed = dict(columns)
    for name, declared in dtypes.items():
        if name not in columns:
            raise UnstorableError(f'dtypes names "{name}", which is not a column.{suggest(name, columns)}')
        dtype, column = parse_dtype(declared), columns[name]
        if declared == "object" or (dtype.is_artifact and column.encoding == "artifact"):
            continue
        if column.encoding == "plain" and dtype.arrow == column.array.type:
            typed[name] = column.but(pandas=dtype.column([]).pandas)
            continue
        values, failed = column.values(), dict(column.failed)
        for row, value in enumerate(values):
            try:
                values[row] = dtype.fit(value)
            except UnstorableError as error:
                values[row], failed[row] = None, Failure(f'{error}, declared for "{name}"')
        typed[name] = dtype.column(values).but(failed=failed)
    return typed


def leave_out_forgotten(run: BuilderRun, columns: dict[str, Any]) -> Rows:
    """Take the forgotten rows out of an index builder's columns, and note their number. Gives those rows."""
    key = run.builder.spec.primary_key
    present = key if columns.keys() >= set(key) else []  # a missing column is reported later
    forgotten = tombstones.forgotten_keys(run.records.store, run.table)
    rows = tombstones.forgotten_rows(forgotten, columns, present)
    if len(rows):
        run.instance.note(Note(NoteKind.RUN, tombstones.left_out_text(len(rows))))
        for name, cells in columns.items():
            cells = Unread(len(cells), cells.slices) if isinstance(cells, StoredColumn) else cells
            columns[name] = tombstones.without_rows_of(cells, rows)
    return rows
