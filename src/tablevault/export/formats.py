"""Write cells as Parquet, CSV and JSON Lines."""

import codecs
import json
import re
import shutil
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tablevault.export.cells import exact, exact_text, rows_of
from tablevault.values.column import Column, Frame
from tablevault.values.convert import to_arrow

# Text that begins with apostrophes gains one more, so that taking one off always gives the original.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$|^$')


def encoded(text: str) -> bytes:
    """UTF-8. A lone surrogate becomes its escape, which JSON reads back."""
    return text.encode("utf-8", "backslashreplace")


def write_parquet(frame: Frame, path: Path) -> None:
    columns = dict(frame.columns)
    for name, column in columns.items():
        if column.encoding == "vector" and column.array.null_count:
            # Not every Parquet reader takes a null fixed-size list.
            kind = pa.list_(column.array.type.value_type)
            columns[name] = Column(pa.chunked_array([pa.array(column.values(), kind)]))
    pq.write_table(to_arrow(Frame(columns, frame.length)), path, compression="zstd")


def write_jsonl(frame: Frame, path: Path) -> None:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    with path.open("wb") as file:
        for row in rows_of(frame):
            file.write(encoded(encode(dict(zip(frame.columns, map(exact, row), strict=True))) + "\n"))


def write_csv(frame: Frame, path: Path, *, raw: bool) -> None:
    """The `csv` module cannot write null as nothing and empty text as `""`, so this does not use it."""
    is_ascii = True
    with path.open("wb") as file:
        for row in chain([tuple(frame.columns)], rows_of(frame)):
            line = ",".join([_field(value, raw) for value in row]) or '""'  # readers skip a blank line
            is_ascii &= line.isascii()
            file.write(encoded(line + "\r\n"))
    if not raw and not is_ascii:  # without the mark, Excel assumes a legacy encoding
        body = path.rename(path.with_name(f"{path.name}.body"))
        with body.open("rb") as source, path.open("wb") as file:
            file.write(codecs.BOM_UTF8)
            shutil.copyfileobj(source, file)
        body.unlink()


def _field(value: Any, raw: bool) -> str:
    if value is None:
        return ""
    if type(value) in (int, Decimal) or (type(value) is float and value - value == 0):
        return str(value)
    text = exact_text(value)
    if not raw and _FORMULA.match(text):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
