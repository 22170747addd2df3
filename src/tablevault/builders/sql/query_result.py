"""What a query reads and gives, with the cells that it only copies. Nothing here loads DuckDB."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.builders.references.source import Source
from tablevault.store.columns import StoredColumn, batches_of
from tablevault.store.records import Trace
from tablevault.values import slices
from tablevault.values.column import AnyColumn, Column, Rows, failures_at, positions
from tablevault.values.plain import Failure
from tablevault.values.records import Record
from tablevault.values.slices import has_type_of

Table = tuple[str, str | None]
"""A table's name, and the version or instance that the query selects, if any."""
Find = Callable[[str, str | None], Source]


class Copied(Record, frozen=True, eq=False):
    """Cells that a query copies from its sources, not read yet. They bypass DuckDB, so they stay exact."""

    sources: list[tuple[AnyColumn, Rows]]
    """Each source column, and the row of it that each cell copies, or -1."""
    failed: Mapping[int, Failure] = {}

    def __len__(self) -> int:
        return len(self.sources[0][1])

    def take(self, rows: Rows) -> "Copied":
        sources = [(column, np.append(own, -1)[rows]) for column, own in self.sources]
        return Copied(sources, failures_at(self.failed, rows))

    def whole(self) -> Column:
        return self._read(slice(None)).but(failed=self.failed)

    def values(self) -> list[Any]:
        return self.whole().values()

    def slices(self) -> Iterator[Column]:
        for batch in batches_of(self.sources) if len(self) else [slice(0, 0)]:
            failed = failures_at(self.failed, np.arange(batch.start, batch.stop))
            yield self._read(batch).but(failed=failed)

    def whole_unless_large(self) -> "Column | Copied":
        """The names of artifacts, and a type for mixed sources, depend on all the cells together."""
        first, *others = (column.sliced(0, 0) for column, _ in self.sources)
        size = sum(column.size for column, _ in self.sources if isinstance(column, StoredColumn))
        is_uniform = first.encoding != "artifact" and all(has_type_of(each, first) for each in others)
        return self if is_uniform and size > slices.BATCH_BYTES else self.whole()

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
    if first.encoding != "artifact" and all(has_type_of(part, first) for part in parts):
        pandas = first.pandas if all(part.pandas == first.pandas for part in parts) else ""
        return Column(pa.chunked_array([part.flat for part in parts]), first.encoding, pandas)
    folder = first.folder if all(part.folder == first.folder for part in parts) else ""
    elsewhere = {name: each for part in parts for name, each in part.elsewhere.items()}
    values = [value for part in parts for value in part.values()]
    return Column.of(values).but(folder=folder, elsewhere=elsewhere)


class TableUse(Record, frozen=True):
    columns: list[str]
    """In the table's order. The key is always among them, since it orders the rows."""
    takes_all: bool
    """A column that the table gains would change the result, as with `*`."""


class Outline(Record, frozen=True):
    columns: list[str]
    reads: dict[Table, TableUse]
    primary_key: list[str] | None
    """None if it cannot be told, and empty if the query gives at most one row."""


class QueryResult(Record, frozen=True):
    columns: Mapping[str, Column | Copied]
    """Large columns that are only copied are still in their sources."""
    trace: Trace
    rows: pa.Table
    """For each output row, its source rows: a number, a list of numbers, or null for none.

    It has no columns, and so no rows, if nothing is traced by cell.
    """
    left_out: dict[str, int]
    """By table, how many rows have a failed cell that a condition, a join or a grouping read."""

    def source_rows(self, rows: Rows) -> pa.Table:
        """The source rows of some output rows."""
        return self.rows.take(rows) if self.rows.num_columns else self.rows
