"""Parquet files among the objects, and tables that are stored as one such file for each range of rows."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import pyarrow as pa

from tablevault.store import disk
from tablevault.store.objects import Objects
from tablevault.values.lazy import pq
from tablevault.values.records import Record

T = TypeVar("T")
PathOf = Callable[[str], str | Path]
"""Gives the file with a checksum."""
BY_ROW = 65_536
_ALL_ROWS = 2**62
_KEPT_BYTES = 64 << 20
_kept: ContextVar["_KeptFiles | None"] = ContextVar("kept_files", default=None)


@contextmanager
def readable(path: str | Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except (pa.ArrowException, OSError, msgspec.DecodeError) as error:
        raise disk.damaged(path, error) from None


def put_table(objects: Objects, table: pa.Table, compression: str = "zstd", **options: Any) -> str:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression=compression, write_page_checksum=True, **options)
    return objects.put_bytes(memoryview(sink.getvalue()))


class _KeptFiles(dict[object, Any]):
    size = 0


@contextmanager
def keeping_reads() -> Iterator[None]:
    """In the block, files that were read lately are not read again. A table's instances share most."""
    token = _kept.set(_KeptFiles())
    try:
        yield
    finally:
        _kept.reset(token)


def read_once(name: object, read: Callable[[], T], size: Callable[[T], int]) -> T:
    """What `read` gives, which nobody may change. `name` has the checksum of the file that it reads."""
    if (kept := _kept.get()) is None:
        return read()
    if name not in kept:
        if kept.size > _KEPT_BYTES:
            _kept.set(kept := _KeptFiles())
        kept[name] = read()
        kept.size += size(kept[name]) + 4096
    return cast(T, kept[name])


def read_table(path: str | Path, checksum: str) -> pa.Table:
    """Raises `FormatError` unless the file has this checksum. It is checked before anything parses it."""

    def read() -> pa.Table:
        return pq.ParquetFile(pa.BufferReader(disk.read_checked(path, checksum))).read(use_threads=False)

    with readable(path):
        return read_once(checksum, read, pa.Table.get_total_buffer_size)


def read_stored(checksum: str, path_of: PathOf, kind: type[T]) -> T:
    """A stored JSON file, checked against its checksum."""
    with readable(path := path_of(checksum)):
        return msgspec.json.decode(disk.read_checked(path, checksum), type=kind)


def read_record(path: Path, kind: type[T]) -> T:
    with readable(path):
        return msgspec.json.decode(path.read_bytes(), type=kind)


class Ranges(Record, frozen=True):
    """A table whose entries belong to an instance's rows, in one file for each `rows` of those."""

    rows: int
    files: dict[int, str]
    """The checksum of each range's file, by the range's number. A range with no entry has none."""


def put_ranges(objects: Objects, rows: int, files: Mapping[int, str]) -> str | None:
    """Gives the checksum of the list of the files. A first range alone needs no list."""
    if list(files) in ([], [0]):
        return files.get(0)
    return objects.put_bytes(msgspec.json.encode(Ranges(rows, dict(sorted(files.items())))))


def is_list(path: str | Path) -> bool:
    """Whether a stored file is JSON that lists other files, and not Parquet."""
    with open(path, "rb", buffering=0) as file:
        return file.read(1) == b"{"


def read_ranges(checksum: str | None, path_of: PathOf) -> Ranges:
    """A file with no list may hold any rows, as in format 1."""
    if checksum is None or not is_list(path_of(checksum)):
        return Ranges(_ALL_ROWS, {0: checksum} if checksum else {})
    return read_stored(checksum, path_of, Ranges)


def put_by_row(objects: Objects, count: int, put: Callable[[int, int], str]) -> str:
    """A table with one entry for each of `count` rows. `put` stores those from a start up to a stop."""
    starts = range(0, max(count, 1), BY_ROW)
    files = {start // BY_ROW: put(start, min(start + BY_ROW, count)) for start in starts}
    return put_ranges(objects, BY_ROW, files) or ""


def put_rows(objects: Objects, rows: pa.Table) -> str:
    """Store a table that has one entry for each row of an instance."""
    options: dict[str, Any] = {"write_statistics": False}
    if all(pa.types.is_integer(getattr(kind, "value_type", kind)) for kind in rows.schema.types):
        options |= {"use_dictionary": False, "column_encoding": "DELTA_BINARY_PACKED"}
    return put_by_row(objects, len(rows), lambda start, stop: put_table(objects, rows[start:stop], **options))


def read_rows_table(checksum: str, path_of: PathOf) -> pa.Table:
    files = read_ranges(checksum, path_of).files.values()
    return pa.concat_tables(read_table(path_of(file), file) for file in files)
