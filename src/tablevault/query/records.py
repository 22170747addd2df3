"""What a query reads and gives, and which source cells made each cell. Nothing here loads DuckDB."""

from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.values.column import Column

Table = tuple[str, str | None]
"""A table's name, and the version or instance that the query selects, if any."""
Role = Literal["value", "condition"]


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


class Read(msgspec.Struct, frozen=True, omit_defaults=True):
    """Some columns of one source, and where to find which of their rows were read."""

    table: str
    columns: list[str]
    """Empty where only the number of rows counts, and the table has no key."""
    selector: str | None = None
    role: Role = "value"
    rows: str | None = None
    """The column of `Result.rows` that holds the row numbers, or None if traced only by column."""


class Trace(msgspec.Struct, frozen=True, omit_defaults=True):
    columns: dict[str, list[Read]]
    conditions: list[Read] = []
    """What decided that a row is in the result, and in which group."""
    reason: str | None = None
    """Why some or all of the reads are traced only by column."""

    @property
    def by_cell(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class Result:
    columns: dict[str, Column]
    trace: Trace
    rows: pa.Table
    """For each output row, its source rows: a number, a list of numbers, or null for none.

    It has no columns, and so no rows, if nothing is traced by cell.
    """
    left_out: dict[str, int]
    """By table, how many rows have a failed cell that a condition, a join or a grouping read."""


@dataclass(frozen=True)
class SourceRows:
    table: str
    selector: str | None
    columns: list[str]
    rows: list[int] | None
    """In ascending order, or None if traced only by column."""
    role: Role


def sources_of(trace: Trace, rows: pa.Table, row: int, column: str) -> list[SourceRows]:
    """The source cells of one output cell: first its value's, then its row's conditions'."""
    found: list[SourceRows] = []
    for read in sorted([*trace.columns[column], *trace.conditions], key=lambda each: each.role != "value"):
        numbers = None if read.rows is None else _numbers(rows[read.rows][row])
        source = SourceRows(read.table, read.selector, read.columns, numbers, read.role)
        if numbers != [] and source not in found:
            found.append(source)
    return found


def _numbers(cell: pa.Scalar) -> list[int]:
    if not cell.is_valid:
        return []
    if pa.types.is_integer(cell.type):
        return [cell.as_py()]
    return list(np.unique(cell.values.drop_null().to_numpy()).tolist())


def flows(trace: Trace) -> dict[str, list[tuple[str, str | None, str, Role]]]:
    """The (table, selector, column, role) of each source column of each output column."""
    return {
        name: list(
            dict.fromkeys(
                (read.table, read.selector, column, read.role)
                for read in [*reads, *trace.conditions]
                for column in read.columns
            )
        )
        for name, reads in trace.columns.items()
    }
