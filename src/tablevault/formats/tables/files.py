"""Read a table file of any supported format into columns."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tablevault.errors import ArgumentError
from tablevault.formats import limits
from tablevault.formats.decoding import decode_table
from tablevault.formats.isolation import run_isolated
from tablevault.formats.tables.options import FORMATS, ReadOptions

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_FORMAT_OF_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet"}
_FORMAT_OF_SUFFIX |= {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_FORMAT_OF_SUFFIX |= dict.fromkeys(WORKBOOK_SUFFIXES, "excel")
CODECS = {".gz": "gzip", ".zst": "zstd"}
_BLOCK = 1 << 20


def format_of(path: str | Path, given: object = None) -> str | None:
    return str(given) if given else _FORMAT_OF_SUFFIX.get(unpacked_name(path).suffix.lower())


def read_table(
    path: Path,
    options: ReadOptions,
    dtypes: Mapping[str, str] | None = None,
    *,
    as_text: Collection[str] = (),
    in_slices: bool = False,
    place: str | None = None,
) -> dict[str, Any]:
    """Each column's cells, in file order: Arrow, or a list where Arrow cannot hold them exactly.

    Raises `ArgumentError`, naming the file without its folder, when the file cannot be read or its
    layout is ambiguous. A column whose type is ambiguous stays text, with a `TableVaultWarning`.
    No type is inferred for the columns in `as_text`, or those that `dtypes` declares as text.
    With `in_slices`, the columns of a long Parquet file are `Unread`. `place` is where a copy came from.
    """
    from tablevault.values.dtypes import parse_dtype

    name, dtypes = path.name, dtypes or {}
    text_type = parse_dtype("text").arrow
    as_text = {*as_text, *(each for each in dtypes if parse_dtype(dtypes[each]).arrow == text_type)}
    if (format := format_of(path, options.format)) is None:
        message = f"{name}: the suffix names no table format. Pass format= with one of {', '.join(FORMATS)}."
        raise ArgumentError(message).advising("format")
    options.check_format(name, format)
    most = limits.MAX_PARQUET_BYTES if in_slices and format == "parquet" else limits.MAX_TABLE_BYTES
    with unpacked(path, format, limits.file_size(path, most, name)) as content:
        if not (size := content.stat().st_size):
            raise ArgumentError(f"{name} is empty: it has no header and no rows.")
        if format == "excel":
            from tablevault.formats.tables import sheets, workbooks

            allowance = limits.for_parsing(size)
            sheet = run_isolated(content.name, allowance, sheets.load_sheet, content.absolute(), options)
            return workbooks.sheet_columns(sheet, content.name, options, dtypes, as_text)
        if format == "parquet":
            from tablevault.formats.tables.parquet import partition_values, read_parquet

            constants = partition_values(place or path, as_text)
            return read_parquet(content, name, size, constants, in_slices=in_slices and content == path)
        data = limits.read_bytes(content, limits.MAX_TABLE_BYTES, name)
    text = decode_table(data, name, options.encoding)
    del data  # as large as the text, and no longer needed
    if format in ("json", "jsonl"):
        from tablevault.formats.tables.json_rows import read_json, read_json_lines

        return read_json(text, name, options.records_key) if format == "json" else read_json_lines(text, name)

    from tablevault.formats.tables.delimited import read_delimited

    return read_delimited(text, name, options, "\t" if format == "tsv" else ",", as_text)


def unpacked_name(path: str | Path) -> Path:
    return Path(path).with_suffix("") if Path(path).suffix.lower() in CODECS else Path(path)


@contextmanager
def unpacked(path: Path, format: str, size: int) -> Iterator[Path]:
    """The file itself, or a temporary one with its content if it is compressed with gzip or Zstandard.

    The content is refused as soon as it passes the limit for the file's `size`.
    """
    is_packed = size > 0 and unpacked_name(path) != path
    if is_packed and format == "parquet":  # `a.parquet.gz` is often plain Parquet with compressed pages
        with limits.accessing(path.name), open(path, "rb") as source:
            is_packed = source.read(4) != b"PAR1"
    if not is_packed:
        yield path
        return
    limit = min(limits.grown(limits.UNPACKED_BYTES, size), limits.MAX_TABLE_BYTES)
    with tempfile.TemporaryDirectory(prefix="tablevault-unpacked-") as folder:
        with open(target := Path(folder, unpacked_name(path).name), "wb") as file:
            for block in _blocks(path):
                if file.tell() + len(block) > limit:
                    problem = f"{path.name} has more than {limit:,} bytes when unpacked"
                    remedy = "If that is meant, unpack it and ingest the result."
                    raise ArgumentError(f"{problem}, which is the limit for a file of its size. {remedy}")
                file.write(block)
        yield target


def _blocks(path: Path) -> Iterator[bytes]:
    import pyarrow as pa

    codec = CODECS[path.suffix.lower()]
    with limits.accessing(path.name), open(path, "rb") as file:
        try:
            stream = pa.CompressedInputStream(file, codec)
            while block := stream.read(_BLOCK):
                yield block
        except (pa.ArrowException, OSError) as error:
            raise ArgumentError(f"{path.name} is damaged, or is not a {codec} file: {error}") from None
