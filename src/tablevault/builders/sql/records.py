"""What a query reads and gives. Nothing here loads DuckDB."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from tablevault.builders.sql.copies import Copied
from tablevault.store.traces import Trace
from tablevault.values.column import Column

Table = tuple[str, str | None]
"""A table's name, and the version or instance that the query selects, if any."""


@dataclass(frozen=True)
class TableUse:
    columns: list[str]
    """In the table's order. The key is always among them, since it orders the rows."""
    takes_all: bool
    """A column that the table gains would change the result, as with `*`."""


@dataclass(frozen=True)
class Outline:
    columns: list[str]
    reads: dict[Table, TableUse]
    primary_key: list[str] | None
    """None if it cannot be told, and empty if the query gives at most one row."""


@dataclass(frozen=True)
class Result:
    columns: Mapping[str, Column | Copied]
    """Large columns that are only copied are still in their sources."""
    trace: Trace
    rows: pa.Table
    """For each output row, its source rows: a number, a list of numbers, or null for none.

    It has no columns, and so no rows, if nothing is traced by cell.
    """
    left_out: dict[str, int]
    """By table, how many rows have a failed cell that a condition, a join or a grouping read."""
