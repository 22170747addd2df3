"""Read one sheet of an Excel or OpenDocument workbook. Cells keep the types that the workbook gives them."""

import datetime
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from tablevault.errors import ArgumentError, suggest
from tablevault.files.readers import limits
from tablevault.files.readers.columns import LARGEST_EXACT_INTEGER, Column, to_column
from tablevault.files.readers.decoding import OLE_SIGNATURE, ZIP_SIGNATURE
from tablevault.files.readers.header import (
    SAMPLE_ROWS,
    Row,
    cell_text,
    find_header,
    is_blank,
    name_columns,
    warn_of_totals,
)
from tablevault.files.readers.notices import quoted, warn
from tablevault.files.readers.options import ReadOptions

# Cells that have content (their tag does not close itself), in any column and past column Z.
_CELL_ROW = re.compile(rb' r="[A-Z]{1,7}([0-9]{1,10})"[^<>/]*>')
_FAR_CELL = re.compile(rb' r="(?:[A-Z]{2,7}[0-9]|[A-Z][0-9]{7})')
_CELL_COLUMN = re.compile(rb' r="([A-Z]{1,7})[0-9]{1,10}"[^<>/]*>')
_ERROR_CELL = b' t="e"'
_SCAN_BYTES = 1 << 22
_LONGEST_TAG_BYTES = 256


def read_workbook(data: bytes, name: str, options: ReadOptions) -> dict[str, Column]:
    title, grid = _load(data, name, options.sheet)
    source = f"{name}, sheet {quoted(title)}"
    rows = list(_rows(grid, options.header_row or 1))
    if not rows and not options.header_row:
        raise ArgumentError(f"{source} is empty: it has no header and no rows.")
    header = find_header(rows[:SAMPLE_ROWS], options.header_row, f"{source}, row")
    body = [row.cells for row in rows if header is None or row.number > header.number]
    cells = [[row[position] for row in body] for position in range(len(rows[0].cells))]
    positions = name_columns(header, [not all(map(is_blank, column)) for column in cells], f"{source}, row")
    if len(body) > 1:
        warn_of_totals(body[-1], source)
    as_text = options.text_columns_among(source, list(positions))
    nulls = {"", *(options.null_values or ())}
    columns = {column: _column(cells[at], nulls, column in as_text) for column, at in positions.items()}
    for column, values in columns.items():
        if isinstance(values, list) and (texts := [cell for cell in values if isinstance(cell, str)]):
            warn(
                f"{source}: column {quoted(column)} mixes text, such as {quoted(texts[0])}, with other "
                "types, and each cell keeps its own. Pass text_columns= or null_values= to give it one type."
            )
    return columns


def _load(data: bytes, name: str, wanted: str | int | None) -> tuple[str, list[list[Any]]]:
    if not data.startswith((ZIP_SIGNATURE, OLE_SIGNATURE)):
        raise ArgumentError(
            f'{name} is not a workbook. If it is text under a workbook\'s suffix, pass format="csv".'
        )
    try:
        if data.startswith(ZIP_SIGNATURE):
            _inspect_sheets(data, name)
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as workbook:
            sheet = _only_sheet(workbook, name) if wanted is None else _named_sheet(workbook, name, wanted)
            last_row, last_column = sheet.end or (0, 0)
            _check_cells(name, last_row + 1, last_column + 1)
            return sheet.name, sheet.to_python(skip_empty_area=False)
    except BaseException as error:
        expected = (
            CalamineError,
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            RuntimeError,
            ValueError,
            OSError,
        )
        # A panic in the Rust parser is no `Exception`, and its class cannot be imported.
        if not isinstance(error, expected) and type(error).__name__ != "PanicException":
            raise
        if isinstance(error, PasswordError) or "EncryptedPackage".encode("utf-16-le") in data:
            raise ArgumentError(f"{name} is encrypted. Save a copy without the password.") from None
        raise ArgumentError(f"{name} is damaged, or is not a workbook: {error}.") from None


def _inspect_sheets(data: bytes, name: str) -> None:
    """Look in an .xlsx file for what the parser handles badly.

    It allocates a sheet's whole rectangle, so one far-off cell would end the process, and it gives
    an error cell as an empty one.
    """
    has_errors = False
    with limits.open_archive(name, data) as archive:
        for member in archive.namelist():
            if "worksheets/" not in member.lower() or not member.lower().endswith(".xml"):
                continue
            reaches_far = False
            for block in _blocks(archive, member):
                has_errors = has_errors or _ERROR_CELL in block
                reaches_far = reaches_far or _FAR_CELL.search(block) is not None
            if reaches_far:
                rows = columns = 0
                for block in _blocks(archive, member):
                    rows = max([rows, *map(int, set(_CELL_ROW.findall(block)))])
                    columns = max([columns, *map(_column_number, set(_CELL_COLUMN.findall(block)))])
                _check_cells(name, rows, columns)
    if has_errors:
        warn(f"{name} has cells with formula errors, such as #DIV/0! or #N/A. They are read as null.")


def _blocks(archive: zipfile.ZipFile, member: str) -> Iterator[bytes]:
    block = b""
    with archive.open(member) as stream:
        while more := stream.read(_SCAN_BYTES):
            block = block[-_LONGEST_TAG_BYTES:] + more
            yield block


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _check_cells(name: str, rows: int, columns: int) -> None:
    if rows * columns > limits.MAX_SHEET_CELLS:
        raise ArgumentError(
            f"{name} has a sheet of {rows:,} rows by {columns:,} columns, and the limit is "
            f"{limits.MAX_SHEET_CELLS:,} cells. Delete any stray cells far from the table, or split it."
        )


def _only_sheet(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    visible = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
    ]
    filled = list(islice((sheet for sheet in map(workbook.get_sheet_by_name, visible) if sheet.height), 2))
    if len(filled) == 1:
        return filled[0]
    names = ", ".join(map(quoted, workbook.sheet_names))
    if filled:
        raise ArgumentError(f"{name} has several sheets with data. Pass sheet= with one of {names}.")
    raise ArgumentError(f"{name} is empty: no visible sheet has data. Its sheets are {names}.")


def _named_sheet(workbook: CalamineWorkbook, name: str, wanted: str | int) -> CalamineSheet:
    names = workbook.sheet_names
    # The command line gives a position as text, and YAML gives the name 2024 as a number.
    by_position = {str(position): title for position, title in enumerate(names, 1)}
    by_name = {title: title for title in names}
    known = by_name | by_position if isinstance(wanted, int) else by_position | by_name
    if str(wanted) not in known:
        raise ArgumentError(f"{name} has no sheet {quoted(wanted)}.{suggest(wanted, names)}")
    return workbook.get_sheet_by_name(known[str(wanted)])


def _rows(grid: list[list[Any]], first: int) -> Iterator[Row]:
    previous = first - 1
    for number, cells in enumerate(grid[previous:], first):
        if not all(map(is_blank, cells)):
            yield Row(number, cells, after_gap=number > previous + 1)
            previous = number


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
