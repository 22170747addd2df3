"""Size limits, checked before the work that they bound."""

import io
import stat
import zipfile
from pathlib import Path

from tablevault.errors import ArgumentError

MAX_TABLE_BYTES = 2_000_000_000
MAX_DOCUMENT_BYTES = 1_000_000_000
MAX_EXPANDED_BYTES = 4_000_000_000  # a workbook or .docx, unzipped
MAX_PARQUET_EXPANDED_BYTES = 16_000_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 1_000_000_000
MAX_SHEET_CELLS = 100_000_000  # a sheet is held as a full rectangle, empty cells included
MAX_JSON_DEPTH = 100
MAX_INTEGER_DIGITS = 4_000  # Python itself refuses to convert integers not much longer


def read_bytes(path: Path, limit: int) -> bytes:
    """The content of a regular file of at most `limit` bytes."""
    try:
        status = path.stat()
        # Opening a pipe or a device could wait, or read, for ever.
        if not stat.S_ISREG(status.st_mode):
            raise ArgumentError(f"{path.name} is not a regular file.")
        check_size(path.name, status.st_size, limit, "bytes")
        return path.read_bytes()
    except OSError as error:
        # The original error holds the absolute path, which must not be recorded.
        raise ArgumentError(f"{path.name} cannot be read: {error.strerror}.") from None


def check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise ArgumentError(
            f"{name} has {size:,} {unit}, and the limit is {limit:,}. Split it into smaller files."
        )


def check_shape(name: str, rows: int, columns: int) -> None:
    check_size(name, columns, MAX_COLUMNS, "columns")
    check_size(name, rows * columns, MAX_CELLS, "cells")


def open_archive(name: str, data: bytes) -> zipfile.ZipFile:
    """A zip archive of bounded size: `zipfile` reads no more of a member than the size it declares."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    expanded = sum(member.file_size for member in archive.infolist())
    check_size(name, expanded, MAX_EXPANDED_BYTES, "bytes when unzipped")
    return archive
