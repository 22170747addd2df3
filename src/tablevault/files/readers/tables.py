"""Read a table file of any supported format into columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tablevault.errors import ArgumentError
from tablevault.files.readers import limits
from tablevault.files.readers.decoding import decode
from tablevault.files.readers.options import FORMATS, ReadOptions
from tablevault.files.readers.versions import NEWEST_READER

if TYPE_CHECKING:
    from tablevault.files.readers.columns import Column

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_FORMAT_OF_SUFFIX = {
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys(WORKBOOK_SUFFIXES, "excel"),
    ".json": "json",
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}


def format_of(path: str | Path, given: object = None) -> str | None:
    return str(given) if given else _FORMAT_OF_SUFFIX.get(Path(path).suffix.lower())


def read_table(
    path: Path, options: ReadOptions, reader: int = NEWEST_READER, dtypes: Mapping[str, str] | None = None
) -> "dict[str, Column]":
    """Each column's cells, in file order: Arrow, or a list where Arrow cannot hold them exactly.

    Raises `ArgumentError`, naming the file without its folder, when the file cannot be read or its
    layout is ambiguous. A column whose type is ambiguous stays text, with a `TableVaultWarning`.
    `reader` and `dtypes` bear only on a workbook: on its merged cells, and on numbers typed as text.
    """
    name = path.name
    format = format_of(path, options.format)
    if format is None:
        raise ArgumentError(
            f"{name}: the suffix names no table format. Pass format= with one of {', '.join(FORMATS)}."
        )
    options.check_format(name, format)
    if not (size := limits.file_size(path, limits.MAX_TABLE_BYTES, name)):
        raise ArgumentError(f"{name} is empty: it has no header and no rows.")

    if format == "excel":
        from tablevault.files.readers.workbooks import read_workbook

        return read_workbook(path, size, options, reader, dtypes or {})
    data = limits.read_bytes(path, limits.MAX_TABLE_BYTES, name)
    if format == "parquet":
        from tablevault.files.readers.parquet import read_parquet

        return read_parquet(data, path)

    text = decode(data, name, options.encoding, remedy="Pass the file's encoding=, or save it as UTF-8.")
    del data  # as large as the text, and no longer needed
    if format in ("json", "jsonl"):
        from tablevault.files.readers.records import read_json, read_json_lines

        return read_json(text, name, options.records_key) if format == "json" else read_json_lines(text, name)

    from tablevault.files.readers.delimited import read_delimited

    return read_delimited(text, name, options, "\t" if format == "tsv" else ",")
