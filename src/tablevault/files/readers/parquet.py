"""Read Parquet. Columns keep the types that the file gives them."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tablevault.errors import ArgumentError
from tablevault.files.readers import limits
from tablevault.files.readers.columns import Column
from tablevault.files.readers.isolation import run_isolated
from tablevault.files.readers.notices import quoted

_BATCH_ROWS = 1024
_WIDEST_NUMBER = 16


def read_parquet(data: bytes, path: Path) -> dict[str, Column]:
    name = path.name
    with _reading(name):
        file = pq.ParquetFile(pa.BufferReader(data))
        metadata, names = file.metadata, file.schema_arrow.names
        limits.check_shape(name, metadata.num_rows, len(names))
        expanded = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        limits.check_size(name, expanded, limits.MAX_PARQUET_EXPANDED_BYTES, "bytes when decompressed")
        if repeated := [column for column, count in Counter(names).items() if count > 1]:
            raise ArgumentError(f"{name} has several columns named {quoted(repeated[0])}. Rename them.")
        if not names:
            raise ArgumentError(f"{name} is empty: it names no columns.")
        if _most_decoded(metadata) > (limit := limits.most_decoded_bytes(len(data))):
            run_isolated(name, limits.for_parsing(len(data)), _measure, os.path.abspath(path), name, limit)
        table = file.read()
        table.validate(full=True)
    return dict(zip(names, map(_decoded, table.columns), strict=True))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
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
    with _reading(name), pq.ParquetFile(path) as file:
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            total += sum(max(_decoded(cells).nbytes, len(cells)) for cells in batch.columns)
            if total > limit:
                raise ArgumentError(
                    f"{name} has more than {limit:,} bytes when decoded, which is the limit for a file of "
                    "its size. If that is meant, read it with pyarrow and ingest the table."
                )
