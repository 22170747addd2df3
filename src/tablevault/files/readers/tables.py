"""Read a table file of any supported format into columns."""

from pathlib import Path
from typing import TYPE_CHECKING

from tablevault.errors import ArgumentError
from tablevault.files.readers import limits
from tablevault.files.readers.decoding import decode
from tablevault.files.readers.options import FORMATS, ReadOptions

if TYPE_CHECKING:
    from tablevault.files.readers.columns import Column

_FORMAT_OF_SUFFIX = {
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"), "excel"),
    ".json": "json",
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}


def read_table(path: Path, options: ReadOptions) -> "dict[str, Column]":
    """Each column's cells, in file order: Arrow, or a list where Arrow cannot hold them exactly.

    Raises `ArgumentError`, naming the file without its folder, when the file cannot be read or its
    layout is ambiguous. A column whose type is ambiguous stays text, with a `TableVaultWarning`.
    """
    name = path.name
    format = options.format or _FORMAT_OF_SUFFIX.get(path.suffix.lower())
    if format is None:
        raise ArgumentError(
            f"{name}: the suffix names no table format. Pass format= with one of {', '.join(FORMATS)}."
        )
    options.check_format(name, format)
    data = limits.read_bytes(path, limits.MAX_TABLE_BYTES)
    if not data:
        raise ArgumentError(f"{name} is empty: it has no header and no rows.")

    if format == "excel":
        from tablevault.files.readers.workbooks import read_workbook

        return read_workbook(data, name, options)
    if format == "parquet":
        from tablevault.files.readers.parquet import read_parquet

        return read_parquet(data, name)

    text = decode(data, name, options.encoding, remedy="Pass the file's encoding=, or save it as UTF-8.")
    del data  # as large as the text, and no longer needed
    if format in ("json", "jsonl"):
        from tablevault.files.readers.records import read_json, read_json_lines

        return read_json(text, name, options.records_key) if format == "json" else read_json_lines(text, name)

    from tablevault.files.readers.delimited import read_delimited

    return read_delimited(text, name, options, "\t" if format == "tsv" else ",")
