"""Stored columns, whose cells are read as they are needed: one alone, or several side by side in batches."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.store import disk, parts, system
from tablevault.store.marks import Fact, Mark, StoredMarks, as_mark
from tablevault.store.parquet import PathOf, read_stored, read_table, readable
from tablevault.store.parts import Part, PartList
from tablevault.store.records import ColumnInfo
from tablevault.values import digests, hashing, slices
from tablevault.values.column import AnyColumn, Column, Frame, Rows, failures_at, is_consecutive, positions
from tablevault.values.keys import in_type_of
from tablevault.values.lazy import pq
from tablevault.values.plain import Failure
from tablevault.values.records import Record
from tablevault.values.slices import Pieces

_READ_WHOLE = 8 << 20
"""A larger file, which only format 1 has, is read a row group at a time."""
_NAMED = pa.struct({"name": pa.large_string(), "checksum": pa.large_string()})


class _Piece(Record, frozen=True):
    """A part, or one row group of it."""

    part: Part
    rows: int
    size: int
    group: int | None = None


class StoredColumn:
    """It has the methods of `AnyColumn`. A damaged file raises `FormatError` when it is read."""

    def __init__(
        self, info: ColumnInfo, path_of: PathOf, place: Callable[[Column], Column] = lambda cells: cells
    ) -> None:
        """`place` says where the artifacts of some cells lie."""
        self.info, self.path_of, self._place = info, path_of, place
        self._small: pa.Table | None = None
        self._checked: set[str] = set()

    @staticmethod
    def listed(listing: PartList, info: ColumnInfo, path_of: PathOf) -> "StoredColumn":
        """One whose list is not stored yet."""
        column = StoredColumn(info, path_of)
        column.listing = listing
        return column

    @cached_property
    def listing(self) -> PartList:
        """A column that is one file has no list of its own, so this one is made from that file."""
        if self.info.parts:
            return read_stored(self.info.checksum, self.path_of, PartList)
        checksum = self.info.checksum
        if os.path.getsize(path := self.path_of(checksum)) <= _READ_WHOLE:
            table = self._small = read_table(path, checksum)
            rows, size = len(table), table.nbytes
        else:
            groups = self._groups(checksum)
            with self._open(checksum) as file:
                table = file.schema_arrow.empty_table()
            rows, size = sum(rows for rows, _ in groups), sum(size for _, size in groups)
        first, schema = table.schema.field(0), parts.schema_of(parts.cells_in(table[:0]))
        pandas = (first.metadata or {}).get(b"tablevault.pandas", b"").decode()
        part = Part(file=checksum, rows=rows, size=size, has_blanks=True, manifest=self.info.manifest)
        return PartList(field=first.name, schema=schema, pandas=pandas, parts=(part,))

    def _open(self, checksum: str) -> "pq.ParquetFile":
        path = self.path_of(checksum)
        if checksum not in self._checked and disk.checksum(path) != checksum:
            raise disk.found_damaged(path)
        self._checked.add(checksum)
        with readable(path):
            return pq.ParquetFile(path)

    def _groups(self, checksum: str) -> list[tuple[int, int]]:
        with self._open(checksum) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            return [(group.num_rows, group.total_byte_size) for group in groups]

    @cached_property
    def blank(self) -> Column:
        """The column's type, as a column with no rows."""
        return Column(_no_cells(self.listing.schema), self.info.encoding, self.listing.pandas)

    @cached_property
    def starts(self) -> list[int]:
        """The first row of each part, and then the length."""
        return [0, *accumulate(part.rows for part in self.listing.parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __bool__(self) -> bool:
        return True

    @property
    def size(self) -> int:
        """About how many bytes it would take in memory."""
        return sum(part.size for part in self.listing.parts)

    @cached_property
    def _layout(self) -> list[_Piece]:
        found = []
        for part in self.listing.pieces:
            if part.size > _READ_WHOLE and part.rows > 1 and self._small is None:
                found += [_Piece(part, *group, at) for at, group in enumerate(self._groups(part.file))]
            else:
                found.append(_Piece(part, part.rows, part.size))
        return found

    @cached_property
    def _pieces(self) -> Pieces:
        """The parts' cells, and then the patches'."""
        kind = _NAMED if self.info.encoding == "artifact" else self.blank.array.type
        counts, sizes = ([getattr(each, name) for each in self._layout] for name in ("rows", "size"))
        # The copy keeps this from being a cycle, whose cells only the garbage collector would free.
        reader = StoredColumn(self.info, self.path_of)
        reader._small, reader._checked = self._small, self._checked
        return Pieces(kind, counts, sizes, partial(reader._load, self._layout))

    def _load(self, layout: list[_Piece], number: int) -> pa.Array:
        part, group = layout[number].part, layout[number].group
        if group is not None:
            with self._open(part.file) as file, readable(self.path_of(part.file)):
                table = file.read_row_group(group)
        else:
            table = read_table(self.path_of(part.file), part.file) if self._small is None else self._small
        cells = parts.cells_in(table)
        if self.info.encoding != "artifact":
            return cells
        files = parts.read_manifest(part.manifest, self.path_of) if part.manifest else {}
        checksums = pa.array([name and files[name] for name in cells.to_pylist()], pa.large_string())
        return pa.StructArray.from_arrays([cells, checksums], fields=list(_NAMED))

    @cached_property
    def patched(self) -> tuple[Rows, Rows]:
        """The rows that patches set, in order, and where among the pieces their cells are."""
        rows = np.array([row for patch in self.listing.patches for row in patch.rows], np.int64)
        order = np.argsort(rows)[np.count_nonzero(rows < 0) :]
        return rows[order], len(self) + order

    def _addresses(self, rows: Rows) -> Rows:
        patched, addresses = self.patched
        if not len(patched):
            return rows
        places = np.minimum(np.searchsorted(patched, rows), len(patched) - 1)
        return np.where(patched[places] == rows, addresses[places], rows)

    @cached_property
    def marks(self) -> StoredMarks:
        return StoredMarks(self.info.marks, self.path_of)

    @cached_property
    def failed(self) -> Mapping[int, Failure]:
        return _failures(self.marks.all()) if self.info.failed else {}

    def mark(self, row: int) -> Mark | None:
        fact = self.marks.at(np.array([row], np.int64)).get(0)
        return as_mark(fact) if fact else None

    def _bare(self, rows: Rows) -> Column:
        """With no failures, and no place for the artifacts."""
        array, blank = self._pieces.take(self._addresses(rows)), self.blank
        if blank.encoding != "artifact":
            return Column(pa.chunked_array([array]), blank.encoding, blank.pandas)
        names, checksums = array.flatten()
        files = dict(zip(names.drop_null().to_pylist(), checksums.drop_null().to_pylist(), strict=True))
        return Column(pa.chunked_array([names]), "artifact", blank.pandas, files)

    def take(self, rows: Rows) -> Column:
        cells = self._bare(rows)
        if self.info.failed:
            is_read = "failed" in self.__dict__
            failed = failures_at(self.failed, rows) if is_read else _failures(self.marks.at(rows))
            cells = cells.but(failed=failed)
        return self._place(cells) if cells.artifacts else cells

    def sliced(self, start: int, stop: int) -> Column:
        return self.take(np.arange(start, min(stop, len(self)), dtype=np.int64))

    def slices(self, start: int = 0, stop: int | None = None) -> Iterator[Column]:
        """The cells from `start` up to `stop`, a part at a time."""
        stop = len(self) if stop is None else min(stop, len(self))
        edges = self._pieces.starts
        cuts = [start, *edges[(edges > start) & (edges < stop)].tolist(), stop] if start < stop else []
        return (self.sliced(*span) for span in pairwise(cuts))

    def drop_before(self, row: int) -> None:
        """Free the parts that a reader has passed."""
        self._pieces.drop_before(row)

    def whole(self) -> Column:
        if len(self._layout) < 4 or self.info.encoding == "artifact" or self.listing.patches:
            return slices.joined([*self.slices()] or [self.blank])
        with ThreadPoolExecutor(min(8, system.usable_cores())) as pool:
            arrays = list(pool.map(partial(self._load, self._layout), range(len(self._layout))))
        return self.blank.but(array=pa.chunked_array(arrays), failed=self.failed)

    def values(self, rows: Rows) -> list[Any]:
        cells = self._bare(rows)
        return (self._place(cells) if cells.artifacts else cells).values()

    def value(self, row: int) -> Any:
        return self.values(np.array([row], np.int64))[0]

    def tokens(self, rows: Rows) -> list[Any]:
        return self._bare(rows).tokens(positions(len(rows)))

    def batches(self, rows: Rows) -> Iterator[Rows]:
        return self._pieces.batches(rows)

    def nulls(self) -> NDArray[np.bool_]:
        return self._mask(Column.nulls)

    def blanks(self) -> NDArray[np.bool_]:
        return self._mask(Column.blanks)

    def _mask(self, test: Callable[[Column], NDArray[np.bool_]]) -> NDArray[np.bool_]:
        mask, spans = np.zeros(len(self), bool), zip(self.listing.parts, self.starts, strict=False)
        doubtful = (start + positions(part.rows) for part, start in spans if part.has_blanks)
        for rows in (*doubtful, self.patched[0]):
            for batch in self.batches(rows):
                mask[batch] = test(self._bare(batch))
        return mask

    def identity(self, rows: Rows) -> bytes:
        """From the files that hold the cells, and their places in them."""
        addresses, pieces = self._addresses(rows), self._pieces
        if len(rows) and addresses[0] >= 0 and is_consecutive(addresses):
            first, last = pieces.owners(addresses[[0, -1]]).tolist()
            used, places = range(first, last + 1), [int(addresses[0] - pieces.starts[first]), len(rows)]
        else:
            owners = pieces.owners(addresses)
            numbers, ranks = np.unique(owners, return_inverse=True)
            offsets = np.where(owners < 0, -1, addresses - pieces.starts[owners])
            used, places = numbers[numbers >= 0].tolist(), [ranks.tobytes(), offsets.tobytes()]  # type: ignore[list-item]
        held = [self._layout[at] for at in used]
        files = [(each.part.file, each.part.manifest, each.group) for each in held]
        return hashlib.sha256(hashing.pack([files, places])).digest()

    def locations(self, rows: Rows, files: dict[tuple[str, str | None], int]) -> Rows:
        """A number for the file and place of each cell. `files` numbers the files, and gains this one's."""
        pieces, addresses = self.listing.pieces, self._addresses(rows)
        starts = np.cumsum([0, *(part.rows for part in pieces)])
        owners = np.searchsorted(starts, addresses, side="right") - 1
        numbers = np.zeros(len(pieces), np.int64)
        for at in np.flatnonzero(np.bincount(owners)).tolist():
            numbers[at] = files.setdefault((pieces[at].file, pieces[at].manifest), len(files))
        return np.asarray((numbers[owners] << 40) + addresses - starts[owners], np.int64)

    def likely_rows(self, value: Column) -> Rows | None:
        filters = {at: part.filter for at, part in enumerate(self.listing.parts) if part.filter}
        wanted = parts.hashes_of(in_type_of(self.blank, value)) if filters else None
        if wanted is None or self.info.encoding == "json":
            return None
        with suppress(OSError):
            answers = parts.may_hold([self.path_of(each) for each in filters.values()], wanted)
            absent = {at for at, may_hold in zip(filters, answers, strict=True) if not may_hold}
            spans = (span for at, span in enumerate(pairwise(self.starts)) if at not in absent)
            return np.concatenate([positions(0), *(np.arange(*span) for span in spans)])
        return None

    def artifacts(self) -> Iterator[Mapping[str, str]]:
        """The checksum of each artifact by its name, a part at a time."""
        if self.info.parts and self.listing.patches:
            return (self._bare(rows).artifacts for rows in self.batches(positions(len(self))))
        manifests = parts.manifests(self.info, self.path_of)
        return (parts.read_manifest(each, self.path_of) for each in manifests)

    def rows_not_in(self, other: "StoredColumn") -> Rows:
        """The rows whose cells lie in files that `other` does not have."""
        shared = {(part.file, part.manifest) for part in other.listing.pieces}
        is_own = np.array([(each.part.file, each.part.manifest) not in shared for each in self._layout])
        return np.flatnonzero(is_own[self._pieces.owners(self._addresses(positions(len(self))))])

    def has_digest(self, digest: str) -> bool:
        """Whether it has the cells that gave `digest`, of either kind. Between kinds, that reads them all."""
        if digests.is_sum(digest) == digests.is_sum(self.info.digest):
            return digest == self.info.digest
        if digests.is_sum(digest):
            return digest == digests.digest_of(self.blank, digests.sum_of_blocks(self.slices()))
        return digest == self.whole_digest

    @property
    def whole_digest(self) -> str:
        """`Column.digest`, which call keys and format 1 use."""
        return self.whole().digest if digests.is_sum(self.info.digest) else self.info.digest


def _failures(facts: Mapping[int, Fact]) -> dict[int, Failure]:
    return {row: fact for row, fact in facts.items() if isinstance(fact, Failure)}


@lru_cache(64)
def _no_cells(schema: bytes) -> pa.ChunkedArray:
    return pa.chunked_array([pa.array([], pa.ipc.read_schema(pa.py_buffer(schema)).field(0).type)])


_MOST_ROWS = 65_536


def spans(
    columns: Collection[AnyColumn], length: int, most_bytes: int | None = None
) -> Iterator[tuple[int, int]]:
    """The start and stop of each batch. The first ones are smaller, for a reader that stops early."""
    most = min(slices.BATCH_BYTES, most_bytes or slices.BATCH_BYTES)
    stored = [each for each in columns if isinstance(each, StoredColumn) and length]
    edges = np.unique(np.concatenate([[0, length], *(each.starts for each in stored)]))
    totals = edges.astype(np.float64)  # so that they rise even where the parts have no size
    for each in stored:
        totals += np.interp(edges, each.starts, np.cumsum([0, *(part.size for part in each.listing.parts)]))
    start, size = 0, most // 8 + 1
    while start < length:
        fits = int(np.interp(np.interp(start, edges, totals) + size, totals, edges))
        yield start, (start := min(max(fits, start + 1), start + _MOST_ROWS))
        size = min(2 * size, most)


def read_rows(columns: Mapping[str, AnyColumn], rows: Rows) -> Frame:
    """One batch of a scan, whose rows rise. The parts before its last row are dropped from memory."""
    frame = Frame({name: column.take(rows) for name, column in columns.items()}, len(rows))
    for column in columns.values():
        if isinstance(column, StoredColumn) and len(rows):
            column.drop_before(int(rows[-1]))
    return frame


def scan(
    columns: Mapping[str, AnyColumn],
    length: int,
    chosen: NDArray[np.bool_] | None = None,
    most_bytes: int | None = None,
) -> Iterator[tuple[Rows, Frame]]:
    """The positions and cells of each batch. With `chosen`, only the parts that have such rows are read."""
    for start, stop in spans(columns.values(), length, most_bytes):
        rows = np.arange(start, stop) if chosen is None else start + np.flatnonzero(chosen[start:stop])
        if len(rows):
            yield rows, read_rows(columns, rows)


def batches_of(wanted: Sequence[tuple[AnyColumn, Rows]]) -> Iterator[slice]:
    """For as many rows of each column, in any order: runs that are small enough to hold in every one."""
    count = len(wanted[0][1])
    for first in range(0, count, _MOST_ROWS):
        window = slice(first, first + _MOST_ROWS)
        lengths = ([len(batch) for batch in column.batches(rows[window])] for column, rows in wanted)
        start = first
        for stop in (first + np.unique(np.concatenate([np.cumsum(each) for each in lengths]))).tolist():
            yield slice(start, start := stop)


def read_span(column: StoredColumn, start: int, stop: int) -> Column:
    """Consecutive cells, left in their parts, since joining those would hold them twice."""
    return slices.joined([*column.slices(start, stop)] or [column.blank])


def in_other_places(one: StoredColumn, rows: Rows, other: StoredColumn, others: Rows) -> NDArray[np.bool_]:
    """Where two columns' cells may differ, as they are not the very same stored cell. None is read."""
    files: dict[tuple[str, str | None], int] = {}
    return np.asarray(one.locations(rows, files) != other.locations(others, files))
