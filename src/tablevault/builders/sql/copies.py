"""Cells that a query copies from its sources. They never pass through DuckDB, so they stay as they are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.store.columns import StoredColumn
from tablevault.store.scanning import batches_of
from tablevault.values import pieces
from tablevault.values.column import AnyColumn, Column, Rows, failures_at, positions
from tablevault.values.failure import Failure
from tablevault.values.slices import has_type_of


@dataclass(frozen=True, eq=False)
class Copied:
    """A column of such cells, none of which is read yet."""

    sources: list[tuple[AnyColumn, Rows]]
    """Each source column, and the row of it that each cell copies, or -1."""
    failed: Mapping[int, Failure] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sources[0][1])

    def take(self, rows: Rows) -> "Copied":
        sources = [(column, np.append(own, -1)[rows]) for column, own in self.sources]
        return Copied(sources, failures_at(self.failed, rows))

    def whole(self) -> Column:
        return replace(self._read(slice(None)), failed=self.failed)

    def values(self) -> list[Any]:
        return self.whole().values()

    def slices(self) -> Iterator[Column]:
        for batch in batches_of(self.sources) if len(self) else [slice(0, 0)]:
            failed = failures_at(self.failed, np.arange(batch.start, batch.stop))
            yield replace(self._read(batch), failed=failed)

    def whole_unless_large(self) -> "Column | Copied":
        """The names of artifacts, and a type for mixed sources, depend on all the cells together."""
        first, *others = (column.sliced(0, 0) for column, _ in self.sources)
        size = sum(column.size for column, _ in self.sources if isinstance(column, StoredColumn))
        is_uniform = first.encoding != "artifact" and all(has_type_of(each, first) for each in others)
        return self if is_uniform and size > pieces.BATCH_BYTES else self.whole()

    def _read(self, batch: slice) -> Column:
        wanted = [(column, rows[batch]) for column, rows in self.sources]
        if len(wanted) == 1:
            return wanted[0][0].take(wanted[0][1])
        parts, order, start = [], np.full(len(wanted[0][1]), -1), 0
        for column, rows in wanted:
            own = np.flatnonzero(rows >= 0)
            parts.append(column.take(rows[own]))
            order[own], start = start + positions(len(own)), start + len(own)
        return _joined(parts).take(order)


def _joined(parts: list[Column]) -> Column:
    first = parts[0]
    folder = first.folder if all(part.folder == first.folder for part in parts) else ""
    kinds = {(part.array.type, part.encoding) for part in parts}
    if len(kinds) > 1 or first.encoding == "artifact":
        elsewhere = {name: each for part in parts for name, each in part.elsewhere.items()}
        return replace(
            Column.of([value for part in parts for value in part.values()]),
            folder=folder,
            elsewhere=elsewhere,
        )
    pandas = first.pandas if all(part.pandas == first.pandas for part in parts) else ""
    return Column(pa.chunked_array([part.flat for part in parts]), first.encoding, pandas)
