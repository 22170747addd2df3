"""Read Parquet. Columns keep the types that the file gives them."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from tablevault.errors import ArgumentError
from tablevault.files.readers import limits
from tablevault.files.readers.columns import Column
from tablevault.files.readers.notices import quoted


def read_parquet(data: bytes, name: str) -> dict[str, Column]:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        metadata, names = file.metadata, file.schema_arrow.names
        limits.check_shape(name, metadata.num_rows, len(names))
        expanded = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        limits.check_size(name, expanded, limits.MAX_PARQUET_EXPANDED_BYTES, "bytes when decompressed")
        if repeated := [column for column, count in Counter(names).items() if count > 1]:
            raise ArgumentError(f"{name} has several columns named {quoted(repeated[0])}. Rename them.")
        if not names:
            raise ArgumentError(f"{name} is empty: it names no columns.")
        table = file.read()
        table.validate(full=True)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ArgumentError(f"{name} is damaged, or is not a Parquet file: {error}") from None
    return {
        column: cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
        for column, cells in zip(names, table.columns, strict=True)
    }
