"""Which call made each row, and the files that say so."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store import calls, parquet
from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf, put_by_row, put_table
from tablevault.store.records import BuilderInfo
from tablevault.values.column import Rows, positions
from tablevault.values.lazy import pc
from tablevault.values.records import Mutable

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
    for name, numbers in (chosen | calls.steps_of(chosen, segment_path)).items():
        spend = calls.read_calls(segment_path(name), numbers, ["cost", "unpriced"])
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
