"""Write cells as Parquet, CSV, JSON Lines and Excel, with no digit, byte or zone lost."""

import base64
import codecs
import datetime as dt
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.errors import ArgumentError
from tablevault.formats.tables.delimited import FORMULA
from tablevault.store.columns import scan
from tablevault.values import slices
from tablevault.values.column import AnyColumn, Column, Frame, chunks, positions
from tablevault.values.convert import to_arrow
from tablevault.values.equality import Mask
from tablevault.values.lazy import pq
from tablevault.values.plain import Artifact
from tablevault.values.records import Record
from tablevault.values.text import printable

_GROUP_BYTES = 24 << 20
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$|^$')

_EXCEL_ROWS = 1_048_575
"""Below the header."""
_EXCEL_COLUMNS = 16_384
_EXCEL_CHARACTERS = 32_767
_EXCEL_DIGITS = 15
_EXCEL_FIRST_DAY = dt.date(1900, 3, 1)
"""Excel counts a 29 February 1900, so programs disagree on earlier dates."""
_OTHER_FORMATS = "export it as Parquet, CSV or JSONL"


class ExportedCells(Record, frozen=True):
    """What goes into a data file."""

    whole: Mapping[str, AnyColumn]
    chosen: Mask
    """For each row of those columns, whether it is written."""
    convert: Callable[[Frame], Frame] = lambda frame: frame

    def frames(self) -> Iterator[Frame]:
        return (self.convert(frame) for _, frame in scan(self.whole, len(self.chosen), self.chosen))

    def rows(self) -> Iterator[tuple[Any, ...]]:
        for frame in self.frames():
            for rows in chunks(positions(frame.length)):
                yield from zip(*(column.values(rows) for column in frame.columns.values()), strict=True)


def exact(value: Any) -> Any:
    """What JSON has stays as it is, and the rest becomes text."""
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple | np.ndarray):
        return [exact(item) for item in (value.tolist() if isinstance(value, np.ndarray) else value)]
    if isinstance(value, dict):
        return {exact_text(key): exact(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, dt.timedelta):
        seconds = Decimal(value // dt.timedelta(microseconds=1)).scaleb(-6).normalize()
        return f"{'-' if seconds < 0 else ''}PT{abs(seconds):f}S"
    if isinstance(value, dt.date | dt.time):
        return value.isoformat()
    return value.name if type(value) is Artifact else str(value)


def exact_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    value = exact(value)
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def write_parquet(cells: ExportedCells, path: Path) -> None:
    blank = cells.convert(Frame({name: column.sliced(0, 0) for name, column in cells.whole.items()}, 0))
    # Not every Parquet reader takes a null fixed-size list.
    vectors = [name for name, column in blank.columns.items() if column.encoding == "vector"]
    as_lists = [name for name in vectors if cells.whole[name].nulls()[cells.chosen].any()]

    def table_of(frame: Frame) -> pa.Table:
        arrays = {name: slices.as_lists(frame.columns[name].flat) for name in as_lists}
        lists = {name: Column(pa.chunked_array([array])) for name, array in arrays.items()}
        return to_arrow(Frame(frame.columns | lists, frame.length), cells.whole)

    schema = table_of(blank).schema
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        waiting, size = [], 0
        for table in map(table_of, cells.frames()):
            waiting.append(table if table.schema == schema else table.cast(schema))
            if (size := size + table.nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, size = [], 0
        if waiting:
            writer.write_table(pa.concat_tables(waiting))


def write_jsonl(cells: ExportedCells, path: Path) -> None:
    """A lone surrogate becomes its escape, which JSON reads back."""
    encode, names = json.JSONEncoder(ensure_ascii=False).encode, tuple(cells.whole)
    with path.open("wb") as file:
        for row in cells.rows():
            file.write(printable(encode(dict(zip(names, map(exact, row), strict=True))) + "\n").encode())


def write_csv(cells: ExportedCells, path: Path, *, raw: bool) -> None:
    """The `csv` module cannot write null as nothing and empty text as `""`, so this does not use it."""
    is_ascii = True
    with path.open("wb") as file:
        for row in chain([tuple(cells.whole)], cells.rows()):
            line = ",".join([_csv_field(value, raw) for value in row]) or '""'  # readers skip a blank line
            is_ascii &= line.isascii()
            file.write(printable(line + "\r\n").encode())
    if not raw and not is_ascii:  # without the mark, Excel assumes a legacy encoding
        body = path.rename(path.with_name(f"{path.name}.body"))
        with body.open("rb") as source, path.open("wb") as file:
            file.write(codecs.BOM_UTF8)
            shutil.copyfileobj(source, file)
        body.unlink()


def _csv_field(value: Any, raw: bool) -> str:
    if value is None:
        return ""
    if type(value) in (int, Decimal) or (type(value) is float and value - value == 0):
        return str(value)
    text = exact_text(value)
    if not raw and FORMULA.match(text):  # the quotes tell `ingest` that the apostrophe was added
        return "\"'" + text.replace('"', '""') + '"'
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


class _Unrounded(float):
    """XlsxWriter formats numbers with 16 digits, and some floats need 17."""

    def __format__(self, specification: str) -> str:
        return float.__repr__(self)


def write_workbook(cells: ExportedCells, path: Path, table: str) -> None:
    """Text is never a formula, and what Excel would round is text."""
    import xlsxwriter

    sizes = ((int(cells.chosen.sum()), _EXCEL_ROWS, "rows"), (len(cells.whole), _EXCEL_COLUMNS, "columns"))
    for count, most, what in sizes:
        if count > most:
            raise ArgumentError(f'"{table}" has {count:,} {what}, and Excel holds {most:,}; {_OTHER_FORMATS}')
    options = {"constant_memory": True, "tmpdir": str(path.parent), "use_zip64": True}
    try:
        with xlsxwriter.Workbook(str(path), options) as workbook:
            _fill_sheet(workbook, cells, table)
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def _fill_sheet(workbook: Any, cells: ExportedCells, table: str) -> None:
    # Excel takes 31 characters, and keeps the name History for itself.
    title = f"{table}_" if table.lower() == "history" else table[:31]
    sheet, names = workbook.add_worksheet(title), tuple(cells.whole)
    sheet.freeze_panes(1, 0)
    styles = {
        dt.date: workbook.add_format({"num_format": "yyyy-mm-dd"}),
        dt.datetime: workbook.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
    }
    for row, values in enumerate(chain([names], cells.rows())):
        for place, value in enumerate(values):
            if value is None:
                continue
            if type(value) is bool:
                sheet.write_boolean(row, place, value)
            elif _is_excel_number(value):
                sheet.write_number(row, place, value if type(value) is int else _Unrounded(value))
            elif _is_excel_date(value):
                sheet.write_datetime(row, place, value, styles[type(value)])
            else:
                text = printable(exact_text(value))
                if (length := len(text.encode("utf-16-le")) // 2) > _EXCEL_CHARACTERS:
                    cell = f'row {row - 1}, column "{names[place]}"' if row else f"the name of column {place}"
                    raise ArgumentError(
                        f'"{table}", {cell} has {length:,} characters, and an Excel cell holds '
                        f"{_EXCEL_CHARACTERS:,}; {_OTHER_FORMATS}"
                    )
                _write_text(sheet, row, place, text)


def _write_text(sheet: Any, row: int, place: int, text: str) -> None:
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own markup
        sheet.write_rich_string(row, place, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, place, text)


def _is_excel_number(value: Any) -> bool:
    if type(value) is Decimal:
        is_short = value.is_finite() and len(value.as_tuple().digits) <= _EXCEL_DIGITS
        return is_short and Decimal(repr(float(value))) == value
    is_finite_float = type(value) is float and math.isfinite(value)
    return is_finite_float or (type(value) is int and abs(value) < 10**_EXCEL_DIGITS)


def _is_excel_date(value: Any) -> bool:
    if type(value) is dt.datetime:
        return value.tzinfo is None and not value.microsecond and value.date() >= _EXCEL_FIRST_DAY
    return type(value) is dt.date and value >= _EXCEL_FIRST_DAY
