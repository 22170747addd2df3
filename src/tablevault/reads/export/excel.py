"""Write cells as an Excel workbook. Text is never a formula, and what Excel would round is text."""

import datetime as dt
import math
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError
from tablevault.reads.export.cells import Cells, exact_text
from tablevault.values.text import printable

MAX_ROWS = 1_048_575
"""Below the header."""
MAX_COLUMNS = 16_384
MAX_CHARACTERS = 32_767
_DIGITS = 15
_FIRST_DAY = dt.date(1900, 3, 1)
"""Excel counts a 29 February 1900, so programs disagree on earlier dates."""
_WAY_OUT = "export it as Parquet, CSV or JSONL"


class _Unrounded(float):
    """XlsxWriter formats numbers with 16 digits, and some floats need 17."""

    def __format__(self, specification: str) -> str:
        return float.__repr__(self)


def write_workbook(cells: Cells, path: Path, table: str) -> None:
    import xlsxwriter

    sizes = ((cells.length, MAX_ROWS, "rows"), (len(cells.names), MAX_COLUMNS, "columns"))
    for count, limit, what in sizes:
        if count > limit:
            raise ArgumentError(f'"{table}" has {count:,} {what}, and Excel holds {limit:,}; {_WAY_OUT}')
    options = {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
    try:
        with xlsxwriter.Workbook(str(path), options) as workbook:
            _fill(workbook, cells, table)
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def _sheet_name(table: str) -> str:
    """Excel takes 31 characters, and keeps the name History for itself."""
    return f"{table}_" if table.lower() == "history" else table[:31]


def _fill(workbook: Any, cells: Cells, table: str) -> None:
    sheet, names = workbook.add_worksheet(_sheet_name(table)), cells.names
    sheet.freeze_panes(1, 0)
    looks = {
        dt.date: workbook.add_format({"num_format": "yyyy-mm-dd"}),
        dt.datetime: workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
    }
    for row, values in enumerate(chain([names], cells.rows())):
        for place, value in enumerate(values):
            if value is None:
                continue
            if type(value) is bool:
                sheet.write_boolean(row, place, value)
            elif _is_number(value):
                sheet.write_number(row, place, value if type(value) is int else _Unrounded(value))
            elif _is_moment(value):
                sheet.write_datetime(row, place, value, looks[type(value)])
            else:
                text = printable(exact_text(value))
                if (length := len(text.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
                    where = (
                        f'row {row - 1}, column "{names[place]}"' if row else f"the name of column {place}"
                    )
                    raise ArgumentError(
                        f'"{table}", {where} has {length:,} characters, and an Excel cell holds '
                        f"{MAX_CHARACTERS:,}; {_WAY_OUT}"
                    )
                _write_text(sheet, row, place, text)


def _write_text(sheet: Any, row: int, place: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own markup
        sheet.write_rich_string(row, place, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, place, text)


def _is_number(value: Any) -> bool:
    if type(value) is Decimal:
        is_short = value.is_finite() and len(value.as_tuple().digits) <= _DIGITS
        return is_short and Decimal(repr(float(value))) == value
    return (type(value) is int and abs(value) < 10**_DIGITS) or (
        type(value) is float and math.isfinite(value)
    )


def _is_moment(value: Any) -> bool:
    if type(value) is dt.datetime:
        return value.tzinfo is None and not value.microsecond and value.date() >= _FIRST_DAY
    return type(value) is dt.date and value >= _FIRST_DAY
