"""Read a table file of any supported format into columns."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError
from tablevault.formats import limits
from tablevault.formats.compressed import is_packed, unpacked, unpacked_name
from tablevault.formats.decoding import decode
from tablevault.formats.options import FORMATS, ReadOptions
from tablevault.formats.versions import NEWEST_READER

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
    return str(given) if given else _FORMAT_OF_SUFFIX.get(unpacked_name(path).suffix.lower())


def read_table(
    path: Path,
    options: ReadOptions,
    reader: int = NEWEST_READER,
    dtypes: Mapping[str, str] | None = None,
    *,
    in_slices: bool = False,
) -> dict[str, Any]:
    """Each column's cells, in file order: Arrow, or a list where Arrow cannot hold them exactly.

    Raises `ArgumentError`, naming the file without its folder, when the file cannot be read or its
    layout is ambiguous. A column whose type is ambiguous stays text, with a `TableVaultWarning`.
    `reader` and `dtypes` bear only on a workbook: on its merged cells, and on numbers typed as text.
    With `in_slices`, the columns of a long Parquet file are `Unread`.
    """
    name = path.name
    format = format_of(path, options.format)
    if format is None:
        raise ArgumentError(
            f"{name}: the suffix names no table format. Pass format= with one of {', '.join(FORMATS)}."
        ).advising("format")
    options.check_format(name, format)
    most = limits.MAX_PARQUET_BYTES if in_slices and format == "parquet" else limits.MAX_TABLE_BYTES
    if (size := limits.file_size(path, most, name)) and is_packed(path, format):
        with unpacked(path, size) as inner:
            return _read(inner, name, format, options, reader, dtypes, in_slices=False)
    return _read(path, name, format, options, reader, dtypes, in_slices=in_slices)


def _read(
    path: Path,
    name: str,
    format: str,
    options: ReadOptions,
    reader: int,
    dtypes: Mapping[str, str] | None,
    *,
    in_slices: bool,
) -> dict[str, Any]:
    if not (size := path.stat().st_size):
        raise ArgumentError(f"{name} is empty: it has no header and no rows.")
    if format == "excel":
        from tablevault.formats.workbooks import read_workbook

        return read_workbook(path, size, options, reader, dtypes or {})
    if format == "parquet":
        from tablevault.formats.parquet import read_parquet

        return read_parquet(path, name, size, in_slices=in_slices)

    data = limits.read_bytes(path, limits.MAX_TABLE_BYTES, name)
    text = decode(data, name, options.encoding, remedy="Pass the file's encoding=, or save it as UTF-8.")
    del data  # as large as the text, and no longer needed
    if format in ("json", "jsonl"):
        from tablevault.formats.records import read_json, read_json_lines

        return read_json(text, name, options.records_key) if format == "json" else read_json_lines(text, name)

    from tablevault.formats.delimited import read_delimited

    return read_delimited(text, name, options, "\t" if format == "tsv" else ",")
