"""A table as references see it: columns loaded on demand, and the indexes built over them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.errors import TableReferenceError, suggest
from tablevault.values import hashing
from tablevault.values.column import AnyColumn, Column, Rows, chunks, positions
from tablevault.values.keys import Groups, key_at
from tablevault.values.plain import Failure
from tablevault.values.text import shorten

T = TypeVar("T")


@dataclass
class GrowingColumn:
    """A column of the builder that is running, which may read its own earlier rows."""

    folder: str
    cells: list[Any] = field(default_factory=list)
    failed: dict[int, Failure] = field(default_factory=dict)

    def values(self, rows: Rows) -> list[Any]:
        return [copy.deepcopy(self.cells[row]) if row >= 0 else None for row in rows.tolist()]

    def tokens(self, rows: Rows) -> list[Any]:
        return [hashing.token(value) for value in self.values(rows)]

    def take(self, rows: Rows) -> Column:
        return replace(Column.of(self.values(rows)), folder=self.folder)

    def batches(self, rows: Rows) -> Iterator[Rows]:
        return chunks(rows)


class Source:
    """One instance, or the instance being built."""

    def __init__(
        self,
        name: str,
        length: int,
        names: Sequence[str],
        primary_key: Sequence[str],
        load: Callable[[str], AnyColumn],
        artifact_columns: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.length = length
        self.names = list(names)
        self.primary_key = list(primary_key)
        self.artifact_columns = set(artifact_columns)
        self.growing: dict[str, GrowingColumn] = {}
        self._load = load
        self._kept: dict[Any, Any] = {}
        self.searches = 0
        """How often a few rows were looked up by key."""

    def require(self, name: str) -> None:
        if name not in self.names:
            raise TableReferenceError(
                f'table "{self.name}" has no column "{name}".{suggest(name, self.names)}'
            )

    def stored(self, name: str) -> AnyColumn:
        """A finished column, whose cells are read only as they are asked for."""
        self.require(name)
        if name in self.growing:
            raise TableReferenceError(f'a builder cannot select rows by its own column "{name}"')
        return self.kept(("stored", name), lambda: self._load(name))

    def column(self, name: str) -> Column:
        """All of a column, which then stays in memory."""
        return self.kept(("column", name), lambda: _in_one_piece(self.stored(name).whole()))

    def finished(self, name: str) -> AnyColumn:
        """As `stored`, or the column in memory if it is there already."""
        return self._kept[key] if (key := ("column", name)) in self._kept else self.stored(name)

    def cells(self, name: str) -> AnyColumn | GrowingColumn:
        return self.growing.get(name) or self.finished(name)

    @property
    def key_columns(self) -> list[AnyColumn]:
        return [self.finished(name) for name in self.primary_key]

    def key(self, row: int) -> Any:
        return key_at(self.key_columns, row)

    def failure_of_reader(self, name: str, row: int) -> Failure:
        """The failure of whatever reads this failed cell."""
        cell = f'"{name}" of "{self.name}", row {shorten(self.key(row))}'
        return self.cells(name).failed[row].passed_on(cell)

    def groups(self, names: Sequence[str]) -> Groups:
        return self.kept(("groups", *names), lambda: Groups([self.column(name) for name in names]))

    def is_unique(self, names: Sequence[str]) -> bool:
        """Whether equality on these columns can match at most one row."""
        if self.primary_key:
            return set(self.primary_key) <= set(names)
        groups = self.groups(names)
        return self.kept(("unique", *names), lambda: groups.count == int((groups.codes >= 0).sum()))

    def row_digests(self, names: Sequence[str], rows: Rows | slice) -> NDArray[np.uint8]:
        """The hash of each of `rows`, over the columns `names`."""
        if self.growing and not self.growing.keys().isdisjoint(names):
            return self._digests(names, np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)
        return self.kept(("digests", *names), lambda: self._digests(names, positions(self.length)))[rows]

    def _digests(self, names: Sequence[str], rows: Rows) -> NDArray[np.uint8]:
        def tokens(name: str, chunk: Rows) -> Iterator[Any]:
            return chain.from_iterable(map((cells := self.cells(name)).tokens, cells.batches(chunk)))

        parts = [
            hashing.digest_each(zip(*(tokens(name, chunk) for name in names), strict=True))
            for chunk in chunks(rows)
        ]
        return (
            np.concatenate(parts) if parts and names else np.zeros((len(rows), hashing.KEY_BYTES), np.uint8)
        )

    def kept(self, key: Any, make: Callable[[], T]) -> T:
        """Something derived from this source, made once."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]  # type: ignore[no-any-return]


def _in_one_piece(column: Column) -> Column:
    """So that taking rows does not keep it in memory twice."""
    return replace(column, array=pa.chunked_array([column.flat]))
