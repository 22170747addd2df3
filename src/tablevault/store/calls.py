"""Sealed call records, and the origins that say which call made each row.

A segment is one Parquet file. A call is named by its segment and its row number there, which never
changes: erasing a call blanks its content and keeps its spend.
"""

import datetime as dt
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store import disk, parquet, system
from tablevault.store.journal import GROUP_BYTES, SCHEMA, Extra, to_table
from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf, put_by_row, put_table, readable
from tablevault.store.records import BuilderInfo, SegmentInfo
from tablevault.values.column import Rows, positions
from tablevault.values.hashing import KEY_BYTES
from tablevault.values.lazy import pc, pq
from tablevault.values.records import Mutable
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


_LISTED = 8
"""A table that grows has a segment for each refresh, and its description must not grow with it."""


class Origins(Mutable):
    """Which call made each row: an index into `segments` (or -1), and the call's number there."""

    segments: list[str]
    segment: Rows
    number: Rows
    files: dict[int, str] = {}
    """The checksums of the ranges of rows that are stored as they are here, by number."""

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
        self._changed(rows)

    def _changed(self, rows: Rows | int) -> None:
        for number in np.unique(rows // parquet.BY_ROW).tolist() if self.files else ():
            self.files.pop(number, None)

    def take(self, rows: Rows) -> "Origins":
        """The origins of `rows`; a negative position has none."""
        taken, known = Origins.none(len(rows)), rows >= 0
        taken.segments, rows = list(self.segments), rows[known]
        taken.segment[known], taken.number[known] = self.segment[rows], self.number[rows]
        return taken

    def with_rows(self, rows: Rows, other: "Origins") -> "Origins":
        """These, with `other` in the place of `rows`."""
        both = Origins(list(self.segments), self.segment.copy(), self.number.copy(), dict(self.files))
        both._changed(rows)
        renumbered = np.array([*map(both.index_of, other.segments), -1], np.int64)
        both.segment[rows], both.number[rows] = renumbered[other.segment], other.number
        return both

    def followed_by(self, other: "Origins") -> "Origins":
        count, more = len(self.segment), len(other.segment)
        longer = self.take(np.pad(positions(count), (0, more), constant_values=-1))
        return longer.with_rows(count + positions(more), other)

    def rows_by_segment(self) -> dict[str, Rows]:
        order = np.argsort(self.segment, kind="stable")
        bounds = np.searchsorted(self.segment[order], np.arange(len(self.segments) + 1))
        groups = {name: order[bounds[at] : bounds[at + 1]] for at, name in enumerate(self.segments)}
        return {name: rows for name, rows in groups.items() if len(rows)}

    def used(self) -> tuple[str, ...]:
        counts = np.bincount(self.segment + 1, minlength=len(self.segments) + 1)[1:]
        return tuple(sorted(name for name, count in zip(self.segments, counts, strict=True) if count))


def cost_of(origins: Origins, segment_path: Callable[[str], Path]) -> float | None:
    """USD for these calls and their steps, each counted once. None if one has no known price."""
    total = 0.0
    chosen = {name: np.unique(origins.number[rows]) for name, rows in origins.rows_by_segment().items()}
    for name, numbers in (chosen | steps_of(chosen, segment_path)).items():
        spend = read_calls(segment_path(name), numbers, ["cost", "unpriced"])
        if pc.any(spend["unpriced"]).as_py():
            return None
        total += pc.sum(spend["cost"]).as_py() or 0.0
    return total


def put_origins(objects: Objects, origins: Origins) -> str:
    last: tuple[Rows, Rows] | None = None
    checksum = ""

    def put(start: int, stop: int) -> str:
        nonlocal last, checksum
        if (number := start // parquet.BY_ROW) not in origins.files:
            rows = origins.segment[start:stop], origins.number[start:stop]
            # One call for a whole column makes every range the same.
            if last is None or not all(map(np.array_equal, rows, last)):
                last, checksum = rows, put_origins_file(objects, Origins(origins.segments, *rows))
            origins.files[number] = checksum
        return origins.files[number]

    return put_by_row(objects, len(origins.segment), put)


def put_origins_file(objects: Objects, origins: Origins) -> str:
    """In one file, however many they are."""
    used = {name: number for number, name in enumerate(origins.used())}
    indices = np.array([*(used.get(name, -1) for name in origins.segments), -1], np.int32)[origins.segment]
    names = pa.array(list(used), pa.string())
    segment = pa.DictionaryArray.from_arrays(pa.array(indices, mask=indices < 0), names)
    table = pa.table({"segment": segment, "call": np.where(indices < 0, 0, origins.number)})
    options: dict[str, Any] = {"use_dictionary": ["segment"], "write_statistics": False}
    return put_table(objects, table, column_encoding={"call": "DELTA_BINARY_PACKED"}, **options)


def with_origins(objects: Objects, builder: BuilderInfo, origins: Origins) -> BuilderInfo:
    used, checksum = origins.used(), put_origins(objects, origins)
    return builder.but(calls=checksum, segments=used[:_LISTED], more_segments=len(used) > _LISTED)


def read_origins(checksum: str, path_of: PathOf) -> Origins:
    return _origins(parquet.read_rows_table(checksum, path_of))


def kept_origins(checksum: str, path_of: PathOf, mask: NDArray[np.bool_]) -> Origins:
    """For a table of any length, whose rows in `mask` have the stored origins. The others have none."""
    stored, ranges = read_origins(checksum, path_of), parquet.read_ranges(checksum, path_of)
    kept, count = Origins.none(len(mask)), min(len(mask), len(stored.segment))
    kept.segments = stored.segments
    np.copyto(kept.segment[:count], stored.segment[:count], where=mask[:count])
    np.copyto(kept.number[:count], stored.number[:count], where=mask[:count])
    if ranges.rows == parquet.BY_ROW:
        full = ((at, mask[at * ranges.rows : min((at + 1) * ranges.rows, count)]) for at in ranges.files)
        kept.files = {at: ranges.files[at] for at, rows in full if rows.sum() == ranges.rows}
    return kept


def read_origin(checksum: str, path_of: PathOf, row: int) -> tuple[str, int] | None:
    """Only the file that has the row is read."""
    ranges = parquet.read_ranges(checksum, path_of)
    file = ranges.files[row // ranges.rows]
    return _origins(parquet.read_table(path_of(file), file).slice(row % ranges.rows, 1)).at(0)


def _origins(table: pa.Table) -> Origins:
    segment = table["segment"].unify_dictionaries().combine_chunks()
    indices = segment.indices.fill_null(-1).to_numpy().astype(np.int64)
    numbers = np.require(table["call"].to_numpy(), requirements="W")
    return Origins(segment.dictionary.to_pylist(), indices, numbers)
