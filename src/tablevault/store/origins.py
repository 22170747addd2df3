"""Which call made each row, and the files that say so."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf, put_by_row, put_table, read_by_row
from tablevault.store.records import BuilderInfo
from tablevault.values.column import Rows

_LISTED = 8
"""A table that grows has a segment for each refresh, and its description must not grow with it."""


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

    def with_rows(self, rows: Rows, other: "Origins") -> "Origins":
        """These, with `other` in the place of `rows`."""
        both = Origins(list(self.segments), self.segment.copy(), self.number.copy())
        renumbered = np.array([*map(both.index_of, other.segments), -1], np.int64)
        both.segment[rows], both.number[rows] = renumbered[other.segment], other.number
        return both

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
    def put(start: int, stop: int) -> str:
        part = Origins(origins.segments, origins.segment[start:stop], origins.number[start:stop])
        used = {name: number for number, name in enumerate(part.used())}
        indices = np.array([*(used.get(name, -1) for name in part.segments), -1], np.int32)[part.segment]
        names = pa.array(list(used), pa.string())
        segment = pa.DictionaryArray.from_arrays(pa.array(indices, mask=indices < 0), names)
        return put_table(
            objects,
            pa.table({"segment": segment, "call": np.where(indices < 0, 0, part.number)}),
            use_dictionary=["segment"],
            column_encoding={"call": "DELTA_BINARY_PACKED"},
            write_statistics=False,
        )

    return put_by_row(objects, len(origins.segment), put)


def with_origins(objects: Objects, builder: BuilderInfo, origins: Origins) -> BuilderInfo:
    used = origins.used()
    return builder.but(
        calls=put_origins(objects, origins), segments=used[:_LISTED], more_segments=len(used) > _LISTED
    )


def read_origins(checksum: str, path_of: PathOf) -> Origins:
    return _origins(read_by_row(checksum, path_of)[1])


def read_origin(checksum: str, path_of: PathOf, row: int) -> tuple[str, int] | None:
    start, tables = read_by_row(checksum, path_of, row)
    return _origins([tables[0].slice(row - start, 1)]).at(0)


def _origins(tables: list[pa.Table]) -> Origins:
    table = pa.concat_tables(tables)
    segment = table["segment"].unify_dictionaries().combine_chunks()
    indices = segment.indices.fill_null(-1).to_numpy().astype(np.int64)
    return Origins(
        segment.dictionary.to_pylist(), indices, np.require(table["call"].to_numpy(), requirements="W")
    )
