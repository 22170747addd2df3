"""Sealed call records, and the files that say which call made each row.

A segment is one Parquet file. A call is named by its segment and its row number there, which never
changes: erasing a call blanks its content and keeps its spend.
"""

import datetime as dt
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tablevault.store import disk, system
from tablevault.store.columns import put_table, read_table, readable
from tablevault.store.journal import SCHEMA, Extra, to_table
from tablevault.store.objects import Objects
from tablevault.store.records import SegmentInfo
from tablevault.values.column import Rows
from tablevault.values.hashing import KEY_BYTES

CONTENT = ("value", "error", "row", "detail", "reads", "objects")
"""The columns that may hold users' data."""

_INFO = b"tablevault.segment"
_ROW_GROUP = 65_536


def with_totals(info: SegmentInfo, calls: pa.Table) -> SegmentInfo:
    return info.but(
        calls=len(calls),
        errors=max(info.errors, len(calls) - calls["error"].null_count),
        cost=pc.sum(calls["cost"]).as_py() or 0.0,
        unpriced=pc.sum(calls["unpriced"]).as_py() or 0,
        has_objects=info.reusable and calls["objects"].null_count < len(calls),
    )


def write_segment(path: Path, info: SegmentInfo, calls: pa.Table) -> SegmentInfo:
    """Write calls durably, and give their description with its totals."""
    info = with_totals(info, calls)
    used = [name for name in calls.column_names if calls[name].null_count < len(calls)]
    table = calls.select(used).replace_schema_metadata({_INFO: msgspec.json.encode(info.but(checksum=""))})
    pq.write_table(
        table,
        path,
        compression={name: "none" if name == "key" else "zstd" for name in used},
        use_dictionary=["model"],
        column_encoding={name: "DELTA_BINARY_PACKED" for name in ("time", "duration") if name in used},
        row_group_size=_ROW_GROUP,
        write_page_checksum=True,
        write_statistics=False,
    )
    system.sync([path, path.parent])
    return info.but(checksum=disk.checksum(path))


def blank_calls(info: SegmentInfo) -> pa.Table:
    """What stands for calls whose file is beyond reading: their number, and their spend on the first."""
    time = int(dt.datetime.fromisoformat(info.created).timestamp() * 1e6)
    spend = Extra(cost=info.cost or None, unpriced=bool(info.unpriced) or None)
    return to_table([(bytes(KEY_BYTES), time, 0, None, None if at else spend) for at in range(info.calls)])


def segment_info(path: Path) -> SegmentInfo:
    """Raises `FormatError` if any of the file cannot be read."""
    with readable(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        for group in range(file.num_row_groups):
            file.read_row_group(group)
        info = msgspec.json.decode((pq.read_schema(path).metadata or {}).get(_INFO, b""), type=SegmentInfo)
    return info.but(checksum=disk.checksum(path))


def read_segment(path: Path, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    with readable(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        return _filled(file.read(_present(file, columns)), columns, file.metadata.num_rows)


def read_calls(path: Path, numbers: Rows, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    """The calls with these numbers, in that order. Only their row groups are read."""
    with readable(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        sizes = np.array([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
        ends = np.cumsum(sizes)
        group_of = np.searchsorted(ends, numbers, side="right")
        wanted = np.bincount(group_of, minlength=len(sizes)) > 0
        table = file.read_row_groups(np.flatnonzero(wanted).tolist(), _present(file, columns))
    skipped = np.cumsum(np.where(wanted, 0, sizes))
    return _filled(
        table.take(numbers - skipped[group_of]) if table.num_columns else table, columns, len(numbers)
    )


def _present(file: pq.ParquetFile, columns: Sequence[str]) -> list[str]:
    return [name for name in columns if name in file.schema_arrow.names]


def _filled(table: pa.Table, columns: Sequence[str], length: int) -> pa.Table:
    """With the columns that were left out of the file because they were all null."""
    kinds = {name: SCHEMA.field(name).type for name in columns}
    present = table.column_names
    return pa.table(
        {n: table[n].cast(kind) if n in present else pa.nulls(length, kind) for n, kind in kinds.items()}
    )


@dataclass
class Origins:
    """Which call made each row: an index into `segments` (or -1), and the call's number there."""

    segments: list[str]
    segment: Rows
    number: Rows

    @staticmethod
    def none(count: int) -> "Origins":
        return Origins([], np.full(count, -1, np.int64), np.zeros(count, np.int64))

    def index_of(self, segment_id: str) -> int:
        if segment_id not in self.segments:
            self.segments.append(segment_id)
        return self.segments.index(segment_id)

    def at(self, row: int) -> tuple[str, int] | None:
        return (self.segments[self.segment[row]], int(self.number[row])) if self.segment[row] >= 0 else None

    def point(self, rows: Rows | int, segment_id: str, numbers: Rows | int) -> None:
        """Say that `rows` were made by these calls of one segment."""
        self.segment[rows], self.number[rows] = self.index_of(segment_id), numbers

    def take(self, rows: Rows) -> "Origins":
        """The origins of `rows`; a negative position has none."""
        return Origins(
            list(self.segments), np.append(self.segment, -1)[rows], np.append(self.number, 0)[rows]
        )

    def followed_by(self, other: "Origins") -> "Origins":
        both = Origins(list(self.segments), self.segment, np.concatenate([self.number, other.number]))
        renumbered = np.array([*map(both.index_of, other.segments), -1], np.int64)
        both.segment = np.concatenate([self.segment, renumbered[other.segment]])
        return both

    def rows_by_segment(self) -> dict[str, Rows]:
        order = np.argsort(self.segment, kind="stable")
        bounds = np.searchsorted(self.segment[order], np.arange(len(self.segments) + 1))
        groups = {name: order[bounds[at] : bounds[at + 1]] for at, name in enumerate(self.segments)}
        return {name: rows for name, rows in groups.items() if len(rows)}

    def used(self) -> tuple[str, ...]:
        counts = np.bincount(self.segment + 1, minlength=len(self.segments) + 1)[1:]
        return tuple(sorted(name for name, count in zip(self.segments, counts, strict=True) if count))


def put_origins(objects: Objects, origins: Origins) -> str:
    used = origins.used()
    renumbered = np.array(
        [*(used.index(name) if name in used else -1 for name in origins.segments), -1], np.int32
    )
    indices = renumbered[origins.segment]
    segment = pa.DictionaryArray.from_arrays(pa.array(indices, mask=indices < 0), pa.array(used, pa.string()))
    table = pa.table({"segment": segment, "call": np.where(indices < 0, 0, origins.number)})
    return put_table(
        objects,
        table,
        use_dictionary=["segment"],
        column_encoding={"call": "DELTA_BINARY_PACKED"},
        write_statistics=False,
    )


def read_origins(checksum: str, path_of: Callable[[str], str | Path]) -> Origins:
    table = read_table(path_of(checksum), checksum)
    segment = table["segment"].unify_dictionaries().combine_chunks()
    indices = segment.indices.fill_null(-1).to_numpy().astype(np.int64)
    return Origins(segment.dictionary.to_pylist(), indices, table["call"].to_numpy().copy())
