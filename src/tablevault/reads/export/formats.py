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

from tablevault.reads.export.cells import Cells, exact, exact_text
from tablevault.values import slices
from tablevault.values.column import Column, Frame
from tablevault.values.convert import to_arrow

_GROUP_BYTES = 24 << 20
# Text that begins with apostrophes gains one more, so that taking one off always gives the original.
_FORMULA = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|^\s|\s$|^$')


def encoded(text: str) -> bytes:
    """UTF-8. A lone surrogate becomes its escape, which JSON reads back."""
    return text.encode("utf-8", "backslashreplace")


def write_parquet(cells: Cells, path: Path) -> None:
    # Not every Parquet reader takes a null fixed-size list.
    vectors = [name for name, column in cells.blank.columns.items() if column.encoding == "vector"]
    as_lists = list(filter(cells.has_null, vectors))

    def table_of(frame: Frame) -> pa.Table:
        lists = {
            name: Column(pa.chunked_array([slices.as_lists(frame.columns[name].flat)])) for name in as_lists
        }
        return to_arrow(Frame(frame.columns | lists, frame.length))

    schema = table_of(cells.blank).schema
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        waiting, size = [], 0
        for table in map(table_of, cells.frames):
            waiting.append(table if table.schema == schema else table.cast(schema))
            if (size := size + table.nbytes) >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, size = [], 0
        if waiting:
            writer.write_table(pa.concat_tables(waiting))


def write_jsonl(cells: Cells, path: Path) -> None:
    encode, names = json.JSONEncoder(ensure_ascii=False).encode, cells.names
    with path.open("wb") as file:
        for row in cells.rows():
            file.write(encoded(encode(dict(zip(names, map(exact, row), strict=True))) + "\n"))


def write_csv(cells: Cells, path: Path, *, raw: bool) -> None:
    """The `csv` module cannot write null as nothing and empty text as `""`, so this does not use it."""
    is_ascii = True
    with path.open("wb") as file:
        for row in chain([cells.names], cells.rows()):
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
