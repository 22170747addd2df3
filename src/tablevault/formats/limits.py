"""Size limits, checked before the work that they bound."""

import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tablevault.errors import ArgumentError
from tablevault.values.records import Record

N = TypeVar("N", int, float)

MAX_TABLE_BYTES = 2_000_000_000
MAX_DOCUMENT_BYTES = 1_000_000_000
MAX_EXPANDED_BYTES = 4_000_000_000  # a workbook or a document, unzipped
MAX_PARQUET_BYTES = 200_000_000_000  # it is read a batch at a time, and other tables whole
MAX_PARQUET_EXPANDED_BYTES = 16_000_000_000  # of one that is held whole
MAX_PARQUET_STREAMED_BYTES = 1_000_000_000_000
MAX_COLUMNS = 20_000
MAX_CELLS = 1_000_000_000
MAX_SHEET_CELLS = 100_000_000  # the parser holds a full rectangle, empty cells included
MAX_JSON_DEPTH = 100
MAX_INTEGER_DIGITS = 4_000  # Python itself refuses to convert integers not much longer

# A small file can stand for a great deal, so these limits grow with a file's size: a base, and more per byte.
PARSER_MEMORY = 600_000_000, 200
PARSER_SECONDS = 20.0, 20e-6
OCR_MEMORY = 3_000_000_000, 10
OCR_SECONDS = 120.0
TEXT_CHARACTERS = 50_000_000, 100
PARQUET_DECODED_BYTES = 250_000_000, 1000
UNPACKED_BYTES = 100_000_000, 200
JSON_CELLS = 40_000_000, 500  # more for each value, and not each byte. A stored null takes memory too


class Allowance(Record, frozen=True):
    """What a reader process may use on one file."""

    kind: str
    """A process serves one kind of work, as OCR's models stay in its memory."""
    memory: int
    seconds: float
    kept_memory: int
    """A process that holds more than this afterwards is not used again."""

    def passed(self, name: str, limit: str) -> ArgumentError:
        problem = f"{name} takes more than {limit} to read, which is the limit for a file of its size"
        return ArgumentError(f"{problem}. It may be damaged. Save it again from its program, or split it.")


def for_parsing(size: int) -> Allowance:
    return Allowance("parsing", grown(PARSER_MEMORY, size), grown(PARSER_SECONDS, size), 200_000_000)


def for_ocr(size: int) -> Allowance:
    """For one page."""
    return Allowance("ocr", grown(OCR_MEMORY, size), OCR_SECONDS, 1_500_000_000)


def grown(limit: tuple[N, N], size: int) -> N:
    """One of the limits that grow, for a file of this size."""
    base, per_byte = limit
    return base + per_byte * size


def file_size(path: Path, limit: int, name: str) -> int:
    """The size of a regular file of at most `limit` bytes."""
    with accessing(name):
        status = path.stat()
    # Opening a pipe or a device could wait, or read, for ever.
    if not stat.S_ISREG(status.st_mode):
        raise ArgumentError(f"{name} is not a regular file.")
    check_size(name, status.st_size, limit, "bytes")
    return status.st_size


def read_bytes(path: Path, limit: int, name: str) -> bytes:
    """The content of a regular file of at most `limit` bytes."""
    file_size(path, limit, name)
    with accessing(name):
        return path.read_bytes()


@contextmanager
def accessing(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # The original error holds the absolute path, which must not be recorded.
        raise ArgumentError(f"{name} cannot be read: {error.strerror}.") from None


def check_size(name: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        message = f"{name} has {size:,} {unit}, and the limit is {limit:,}. Split it into smaller files."
        raise ArgumentError(message)


def check_shape(name: str, rows: int, columns: int) -> None:
    check_size(name, columns, MAX_COLUMNS, "columns")
    check_size(name, rows * columns, MAX_CELLS, "cells")
