"""Read Parquet. Columns keep the types that the file gives them."""

import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from tablevault.errors import ArgumentError, warn
from tablevault.formats import limits
from tablevault.formats.isolation import run_isolated
from tablevault.formats.tables.header import quoted
from tablevault.formats.tables.inference import infer_types
from tablevault.formats.tables.options import ReadOptions
from tablevault.values.column import Column
from tablevault.values.convert import to_column
from tablevault.values.lazy import pq
from tablevault.values.slices import Unread

HELD_BYTES = 32 << 20
"""A file that is larger when decoded is read a slice at a time, where the caller allows."""
_SLICE_BYTES, _MOST_ROWS = 8 << 20, 65_536
_BATCH_ROWS = 1024
_WIDEST_NUMBER = 16


def partition_values(path: str | Path, as_text: Collection[str] = ()) -> dict[str, Any]:
    """What the folders just above a file say, as in `label=pos/year=2024/`. It is typed as in CSV."""
    folders = takewhile(lambda folder: folder.find("=") > 0, reversed(Path(path).parent.parts))
    pairs = [map(unquote, folder.split("=", 1)) for folder in folders][::-1]
    texts = {column: pa.chunked_array([[value]]) for column, value in pairs}
    options = ReadOptions(null_values=["__HIVE_DEFAULT_PARTITION__"])
    return infer_types(texts, Path(path).name, options, as_text, comma_separated=True)


def read_parquet(
    path: Path, name: str, size: int, constants: Mapping[str, Any], *, in_slices: bool = False
) -> dict[str, Any]:
    """`constants` are columns of one cell, which every row gets unless the file has such a column."""
    stamp = _stamp(path, name)
    with _opened(path, name) as file:
        metadata, names = file.metadata, file.schema_arrow.names
        limits.check_shape(name, metadata.num_rows, len(names))
        expanded = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        most = limits.MAX_PARQUET_STREAMED_BYTES if in_slices else limits.MAX_PARQUET_EXPANDED_BYTES
        limits.check_size(name, expanded, most, "bytes when decompressed")
        if repeated := [column for column, count in Counter(names).items() if count > 1]:
            raise ArgumentError(f"{name} has several columns named {quoted(repeated[0])}. Rename them.")
        if not names:
            raise ArgumentError(f"{name} is empty: it names no columns.")
        if _most_decoded(metadata) > (limit := min(limits.grown(limits.PARQUET_DECODED_BYTES, size), most)):
            run_isolated(name, limits.for_parsing(size), _measure, os.path.abspath(path), name, limit)
        index = _range_index(file, name)
        if in_slices and max(expanded, 8 * metadata.num_rows * len(names)) > HELD_BYTES:
            rows = max(1, min(_MOST_ROWS, metadata.num_rows * _SLICE_BYTES // max(expanded, 1)))
            read = partial(_slices, path, name, stamp, rows, metadata.num_rows)
            columns = index | {column: Unread(metadata.num_rows, partial(read, column)) for column in names}
        else:
            table = file.read(use_threads=False)
            table.validate(full=True)
            columns = index | dict(zip(names, map(_decoded, table.columns), strict=True))
    for column, cell in constants.items():
        columns.setdefault(column, Unread(metadata.num_rows, partial(_repeated, cell, metadata.num_rows)))
    return columns


def _repeated(cell: Any, count: int) -> Iterator[Column]:
    for start in range(0, count or 1, _MOST_ROWS):
        yield to_column(cell).take(np.zeros(min(_MOST_ROWS, count - start), np.int64))


def _range_index(file: pq.ParquetFile, name: str) -> dict[str, Any]:
    """pandas stores a named index of evenly spaced numbers only as its start, stop and step."""
    match (file.schema_arrow.pandas_metadata or {}).get("index_columns"):
        case [{"name": str(column), "start": int(start), "stop": int(stop), "step": int(step)}]:
            if column in file.schema_arrow.names:
                return {}
            if len(range(start, stop, step)) == file.metadata.num_rows:
                return {column: pa.array(np.arange(start, stop, step))}
            remedy = "Write it again with index=True in pandas."
            warn(f"{name} does not hold its index {quoted(column)}. {remedy}")
    return {}


def _slices(path: Path, name: str, stamp: object, rows: int, total: int, column: str) -> Iterator[Column]:
    with _opened(path, name) as file:
        for batch in file.iter_batches(rows, columns=[column], use_threads=False):
            batch.validate(full=True)
            total -= len(batch)
            yield to_column(_decoded(batch.column(column)))
    if _stamp(path, name) != stamp:
        raise ArgumentError(f"{name} changed while it was being read. Ingest it again.")
    if total:
        raise ArgumentError(f"{name} is damaged: column {quoted(column)} is not as long as the file says.")


def _stamp(path: Path, name: str) -> tuple[int, ...]:
    with limits.accessing(name):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def _opened(path: str | Path, name: str) -> Iterator[pq.ParquetFile]:
    with limits.accessing(name), open(path, "rb", buffering=0) as source:
        try:
            yield pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        except ArgumentError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise ArgumentError(f"{name} is damaged, or is not a Parquet file: {error}") from None


def _decoded(cells: Any) -> Any:
    return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells


def _most_decoded(metadata: pq.FileMetaData) -> int:
    """A bound on the decoded size. A text that is stored once may be the value of every cell."""
    total = 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            is_text = chunk.physical_type.endswith("BYTE_ARRAY")
            total += chunk.num_values * (_WIDEST_NUMBER + (chunk.total_uncompressed_size if is_text else 0))
    return total


def _measure(path: str, name: str, limit: int) -> None:
    """Decode the file a little at a time, and refuse it as soon as it passes the limit."""
    total = 0
    with _opened(path, name) as file:
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            total += sum(max(_decoded(cells).nbytes, len(cells)) for cells in batch.columns)
            if total > limit:
                problem = f"{name} has more than {limit:,} bytes when decoded"
                remedy = "If that is meant, read it with pyarrow and ingest the table."
                raise ArgumentError(f"{problem}, which is the limit for a file of its size. {remedy}")
