"""Sealed call records.

A segment is one Parquet file. A call is named by its segment and its row number there, which never
changes: erasing a call blanks its content and keeps its spend.
"""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store import disk, system
from tablevault.store.journal import GROUP_BYTES, SCHEMA, Extra, to_table
from tablevault.store.parquet import readable
from tablevault.store.records import SegmentInfo
from tablevault.values.column import Rows
from tablevault.values.hashing import KEY_BYTES
from tablevault.values.lazy import pc, pq
from tablevault.values.slices import Pieces

CONTENT = ("value", "error", "row", "detail", "reads", "objects")
"""The columns that may hold users' data."""

_INFO = b"tablevault.segment"
_ROW_GROUP = 65_536


def with_totals(info: SegmentInfo, calls: pa.Table) -> SegmentInfo:
    return _with_more(_with_no_calls(info), calls)


def _with_no_calls(info: SegmentInfo) -> SegmentInfo:
    unspent = info.but(cost=0.0, reserved=0.0, unpriced=0)
    return unspent.but(calls=0, errors=0, has_objects=False, all_answered=True, checksum="")


def _with_more(info: SegmentInfo, calls: pa.Table) -> SegmentInfo:
    return info.but(
        calls=info.calls + len(calls),
        errors=info.errors + len(calls) - calls["error"].null_count,
        cost=info.cost + (pc.sum(calls["cost"]).as_py() or 0.0),
        reserved=info.reserved + (pc.sum(calls["reserved"]).as_py() or 0.0),
        unpriced=info.unpriced + (pc.sum(calls["unpriced"]).as_py() or 0),
        has_steps=info.has_steps or calls["steps"].null_count < len(calls),
        has_objects=info.has_objects or (info.reusable and calls["objects"].null_count < len(calls)),
        all_answered=info.all_answered and not calls["value"].null_count,
    )


class SegmentWriter:
    """Writes calls as they come, and holds one row group of them at most."""

    def __init__(self, path: Path, info: SegmentInfo) -> None:
        self._path, self._errors = path, info.errors
        self._info = _with_no_calls(info)
        self._waiting: list[pa.Table] = []
        self._file: pq.ParquetWriter | None = None

    def add(self, calls: pa.Table) -> None:
        self._info = _with_more(self._info, calls)
        self._waiting.append(calls)
        size = sum(each.nbytes for each in self._waiting)
        if sum(map(len, self._waiting)) >= _ROW_GROUP or size >= GROUP_BYTES:
            self._write(SCHEMA.names)

    def _write(self, names: Sequence[str]) -> None:
        table = pa.concat_tables(self._waiting).select(names)
        self._waiting = []
        self._file = self._file or pq.ParquetWriter(
            self._path,
            table.schema,
            compression={name: "none" if name == "key" else "zstd" for name in names},
            use_dictionary=["model"],
            column_encoding=dict.fromkeys(("time", "duration"), "DELTA_BINARY_PACKED"),
            write_page_checksum=True,
            write_statistics=False,
        )
        if len(table):
            self._file.write_table(table, min(_ROW_GROUP, 2 * GROUP_BYTES * len(table) // table.nbytes + 1))

    def close(self) -> SegmentInfo | None:
        """Make the file durable, and give its description with its totals. With no call, there is neither."""
        if not self._info.calls:
            return None
        info = self._info.but(errors=max(self._errors, self._info.errors))  # an erased call's still counts
        if self._waiting:
            used = [name for name in SCHEMA.names if any(t[name].null_count < len(t) for t in self._waiting)]
            self._write(SCHEMA.names if self._file else used)
        assert self._file is not None
        self._file.add_key_value_metadata({_INFO: msgspec.json.encode(info)})
        self._file.close()
        system.sync([self._path, self._path.parent])
        return info.but(checksum=disk.checksum(self._path))

    def abandon(self) -> None:
        if self._file:
            with suppress(OSError, pa.ArrowException):
                self._file.close()


def write_segment(path: Path, info: SegmentInfo, calls: Iterable[pa.Table]) -> SegmentInfo | None:
    writer = SegmentWriter(path, info)
    try:
        for each in calls:
            writer.add(each)
        return writer.close()
    finally:
        writer.abandon()


def blank_calls(info: SegmentInfo) -> pa.Table:
    """What stands for calls whose file is beyond reading: their number, and their spend on the first."""
    time = int(dt.datetime.fromisoformat(info.created).timestamp() * 1e6)
    spend = Extra(cost=info.cost or None, unpriced=bool(info.unpriced) or None)
    entries = ((bytes(KEY_BYTES), time, 0, None, None if at else spend) for at in range(info.calls))
    return to_table(list(chain.from_iterable(entries)))


@contextmanager
def _opened(path: Path) -> Iterator["pq.ParquetFile"]:
    with readable(path), pa.OSFile(str(path)) as source:  # closed even if damaged, so Windows can replace it
        yield pq.ParquetFile(source, page_checksum_verification=True)


def _read(file: "pq.ParquetFile", groups: Sequence[int], names: Sequence[str], *, threads: bool) -> pa.Table:
    """Some row groups. Columns that were left out of the file, because they were all null, are filled in."""
    present = [name for name in names if name in file.schema_arrow.names]
    table = file.read_row_groups(groups, present, use_threads=threads)
    length = sum(file.metadata.row_group(group).num_rows for group in groups)
    kinds = [(name, SCHEMA.field(name).type) for name in names]
    return pa.table({n: table[n].cast(kind) if n in present else pa.nulls(length, kind) for n, kind in kinds})


def segment_info(path: Path) -> SegmentInfo:
    """Raises `FormatError` if any of the file cannot be read."""
    with _opened(path) as file:
        for group in range(file.num_row_groups):
            file.read_row_group(group)
        info = msgspec.json.decode((file.metadata.metadata or {}).get(_INFO, b""), type=SegmentInfo)
    return info.but(checksum=disk.checksum(path))


def count_in(path: Path) -> int:
    with readable(path):
        return int(pq.read_metadata(path).num_rows)


def read_segment(path: Path, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    with _opened(path) as file:
        return _read(file, range(file.num_row_groups), columns, threads=True)


def read_groups(path: Path, columns: Sequence[str] = SCHEMA.names) -> Iterator[pa.Table]:
    """All the calls, a row group at a time."""
    with _opened(path) as file:
        for group in range(file.num_row_groups):
            yield _read(file, [group], columns, threads=False)


def read_calls(path: Path, numbers: Rows, columns: Sequence[str] = SCHEMA.names) -> pa.Table:
    """The calls with these numbers, in that order. Only their row groups are read."""
    with _opened(path) as file:
        sizes = np.array([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
        group_of = np.searchsorted(np.cumsum(sizes), numbers, side="right")
        wanted = np.bincount(group_of, minlength=len(sizes)) > 0
        table = _read(file, np.flatnonzero(wanted).tolist(), columns, threads=True)
    skipped = np.cumsum(np.where(wanted, 0, sizes))
    return table.take(numbers - skipped[group_of])


def segment_objects(path: Path, skipped: NDArray[np.bool_] | None = None) -> list[str]:
    """The checksums of the objects that a segment's calls name, leaving out the `skipped` calls."""
    named = read_segment(path, ["objects"])["objects"]
    return list(pc.list_flatten(named if skipped is None else named.filter(~skipped)).unique().to_pylist())


def steps_of(chosen: Mapping[str, Rows], segment_path: Callable[[str], Path]) -> dict[str, Rows]:
    """The steps of some calls, and the steps within those, by segment."""
    found: dict[str, set[int]] = defaultdict(set)
    waiting = dict(chosen)
    while waiting:
        name, numbers = waiting.popitem()
        listed, new = read_calls(segment_path(name), numbers, ["steps"])["steps"], defaultdict(list)
        for text in listed.drop_null().to_pylist():
            for segment, number in msgspec.json.decode(text):
                if number not in found[segment]:
                    found[segment].add(number)
                    new[segment].append(number)
        waiting |= {each: np.array([*waiting.get(each, ()), *more], np.int64) for each, more in new.items()}
    return {name: np.array(sorted(numbers), np.int64) for name, numbers in found.items()}


class Results:
    """The recorded results in some segments, as tagged JSON. They are read as they are needed."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.starts = [0]
        """Where among `pieces` each segment's first call is."""
        groups, counts, sizes = [], [], []
        for path in paths:
            with readable(path):
                metadata = pq.read_metadata(path)
            self.starts.append(self.starts[-1] + metadata.num_rows)
            for number in range(metadata.num_row_groups):
                group = metadata.row_group(number)
                columns = map(group.column, range(group.num_columns))
                size = sum(each.total_uncompressed_size for each in columns if each.path_in_schema == "value")
                groups.append((path, number))
                counts.append(group.num_rows)
                sizes.append(size + 8 * group.num_rows)
        self.pieces = Pieces(pa.large_string(), counts, sizes, lambda at: _values(*groups[at]))


def _values(path: Path, group: int) -> pa.Array:
    with _opened(path) as file:
        return _read(file, [group], ["value"], threads=False)["value"].combine_chunks()


Keys = NDArray[np.uint8]
"""One call key in each row."""


def key_array(keys: Keys) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(keys).reshape(-1))
    return pa.FixedSizeBinaryArray.from_buffers(pa.binary(KEY_BYTES), len(keys), [None, data])


def index_in(wanted: pa.Array, among: pa.Array) -> Rows:
    """The first position of each wanted key, or -1."""
    return pc.index_in(wanted, value_set=among).fill_null(-1).to_numpy().astype(np.int64)  # type: ignore[no-any-return]
