"""Read one sheet of an Excel or OpenDocument workbook. Cells keep the types that the workbook gives them."""

import datetime
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from tablevault.errors import ArgumentError, warn
from tablevault.formats import limits
from tablevault.formats.columns import LARGEST_EXACT_INTEGER, Column, to_column
from tablevault.formats.header import (
    SAMPLE_ROWS,
    cell_text,
    find_header,
    is_blank,
    name_columns,
    warn_of_totals,
)
from tablevault.formats.inference import infer_types, looks_typed
from tablevault.formats.isolation import run_isolated
from tablevault.formats.merges import Sheet, header_and_body, numbered_rows
from tablevault.formats.notices import quoted
from tablevault.formats.options import ReadOptions
from tablevault.formats.sheets import load_sheet
from tablevault.formats.versions import FIRST_READER
from tablevault.values.dtypes import parse_dtype


def read_workbook(
    path: Path, size: int, options: ReadOptions, reader: int, dtypes: Mapping[str, str]
) -> dict[str, Column]:
    name = path.name
    sheet = run_isolated(
        name, limits.for_parsing(size), load_sheet, os.path.abspath(path), name, options.sheet
    )
    return sheet_columns(sheet, name, options, reader, dtypes)


def sheet_columns(
    sheet: Sheet, name: str, options: ReadOptions, reader: int, dtypes: Mapping[str, str]
) -> dict[str, Column]:
    source = f"{name}, sheet {quoted(sheet.title)}"
    rows = list(numbered_rows(sheet.rows, options.header_row or 1))
    if not rows and not options.header_row:
        raise ArgumentError(f"{source} is empty: it has no header and no rows.")
    if rows and reader > FIRST_READER and sheet.blocks:
        header, rows = header_and_body(sheet, options.header_row, f"{source}, row")
    else:
        header = find_header(rows[:SAMPLE_ROWS], options.header_row, f"{source}, row")
        rows = [row for row in rows if header is None or row.number > header.number]
    body = [row.cells for row in rows]
    cells = [[row[position] for row in body] for position in range(len(sheet.columns))]
    has_values = [not all(map(is_blank, column)) for column in cells]
    positions = name_columns(header, has_values, f"{source}, row", sheet.columns)
    if len(body) > 1:
        warn_of_totals(body[-1], source)
    as_text = options.text_columns_among(source, list(positions))
    nulls = {"", *(options.null_values or ())}
    columns = {column: _column(cells[at], nulls, column in as_text) for column, at in positions.items()}
    declared = {column for column, dtype in dtypes.items() if _is_spelled(dtype)}
    columns |= _parsed({each: columns[each] for each in columns if each in declared}, source, options)
    for column, values in columns.items():
        if column in dtypes or column in as_text:
            continue
        if isinstance(values, list) and (texts := [cell for cell in values if isinstance(cell, str)]):
            warn(
                f"{source}: column {quoted(column)} mixes text, such as {quoted(texts[0])}, with other "
                "types, and each cell keeps its own. Pass dtypes=, text_columns= or null_values= to give it "
                "one type.",
                "dtypes",
                "text_columns",
                "null_values",
            )
        elif reader > FIRST_READER and (dtype := looks_typed(values)):
            kind = "numbers" if dtype in ("int", "float") else "dates"
            warn(
                f"{source}: column {quoted(column)} stays text, as its {kind} were typed as text. "
                f'Pass dtypes={{{quoted(column)}: "{dtype}"}} to convert them, or put the column in '
                "text_columns= if it is text.",
                "dtypes",
                "text_columns",
            )
    return columns


def _is_spelled(dtype: str) -> bool:
    """Whether values of this type have several spellings."""
    kind, types = parse_dtype(dtype).arrow, pa.types
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_date, types.is_timestamp)
    return kind is not None and any(test(kind) for test in tests)


def _parsed(columns: Mapping[str, Column], source: str, options: ReadOptions) -> dict[str, Column]:
    """The columns, with their cells of text read as those of a CSV file are."""
    cells = {name: each if isinstance(each, list) else each.to_pylist() for name, each in columns.items()}
    texts = {
        name: pa.chunked_array([[cell if isinstance(cell, str) else None for cell in each]], pa.string())
        for name, each in cells.items()
    }
    conventions = ReadOptions(decimal=options.decimal, date_order=options.date_order)
    parsed = {}
    for name, read in infer_types(texts, source, conventions, comma_separated=False).items():
        pairs = zip(cells[name], read if isinstance(read, list) else read.to_pylist(), strict=True)
        parsed[name] = [new if isinstance(old, str) else old for old, new in pairs]
    return parsed


def _column(cells: list[Any], nulls: set[str], as_text: bool) -> Column:
    if len(nulls) > 1:
        cells = [None if cell_text(cell).strip() in nulls else cell for cell in cells]
    cells = [None if cell == "" else cell for cell in cells]
    if as_text:
        return to_column([None if cell is None else cell_text(cell) for cell in cells])
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {datetime.date, datetime.datetime}:
        # The parser gives a time of midnight as a date.
        midnight = datetime.time()
        cells = [datetime.datetime.combine(c, midnight) if type(c) is datetime.date else c for c in cells]
    elif float in kinds:
        # A workbook has only one type of number.
        cells = [int(cell) if _is_whole(cell) else cell for cell in cells]
    return to_column(cells)


def _is_whole(cell: object) -> bool:
    return isinstance(cell, float) and cell.is_integer() and abs(cell) <= LARGEST_EXACT_INTEGER
