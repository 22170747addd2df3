"""A table as references see it: columns loaded on demand, and the indexes built over them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tablevault.errors import TableReferenceError, suggest
from tablevault.values import hashing
from tablevault.values.column import Column, Rows, chunks, positions
from tablevault.values.failure import Failure
from tablevault.values.keys import Groups, key_at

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


class Source:
    """One instance, or the instance being built."""

    def __init__(
        self,
        name: str,
        length: int,
        names: Sequence[str],
        primary_key: Sequence[str],
        load: Callable[[str], Column],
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

    def require(self, name: str) -> None:
        if name not in self.names:
            raise TableReferenceError(
                f'table "{self.name}" has no column "{name}".{suggest(name, self.names)}'
            )

    def column(self, name: str) -> Column:
        self.require(name)
        if name in self.growing:
            raise TableReferenceError(f'a builder cannot select rows by its own column "{name}"')
        return self.kept(("column", name), lambda: self._load(name))

    def cells(self, name: str) -> Column | GrowingColumn:
        return self.growing.get(name) or self.column(name)

    def key(self, row: int) -> Any:
        return key_at([self.column(name) for name in self.primary_key], row)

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
        parts = [
            hashing.digest_each(zip(*(self.cells(name).tokens(chunk) for name in names), strict=True))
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
