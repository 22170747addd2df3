"""Which source cells made each cell of a query's result, as an instance stores it."""

from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

Role = Literal["value", "condition"]


class Read(msgspec.Struct, frozen=True, omit_defaults=True):
    """Some columns of one source, and where to find which of their rows were read."""

    table: str
    columns: list[str]
    """Empty where only the number of rows counts, and the table has no key."""
    selector: str | None = None
    role: Role = "value"
    rows: str | None = None
    """The column of the `sources` file that holds the row numbers. None if traced only by column."""


class Trace(msgspec.Struct, frozen=True, omit_defaults=True):
    columns: dict[str, list[Read]]
    conditions: list[Read] = []
    """What decided that a row is in the result, and in which group."""
    reason: str | None = None
    """Why some or all of the reads are traced only by column."""
    is_local: bool | None = None
    """Taking a source row away only takes away the result rows that name it, and adds or changes none.

    None in a trace that 0.2.0 stored; `with_locality` works out both fields from the query's text.
    """
    is_local_to_groups: bool | None = None
    """Taking a source row away may change or take away the result rows that name it, and affects no other.

    No row is added or moved. It holds if `is_local` does, and also for a semi join, and for GROUP BY,
    DISTINCT or UNION as the last step. A row may then name several rows of one source.
    """

    @property
    def by_cell(self) -> bool:
        return self.reason is None


@dataclass(frozen=True)
class SourceRows:
    table: str
    selector: str | None
    columns: list[str]
    rows: list[int] | None
    """In ascending order, or None if traced only by column."""
    role: Role


def sources_of(trace: Trace, rows: pa.Table, row: int | None, column: str | None) -> list[SourceRows]:
    """The source cells of one output cell: first its value's, then its row's conditions'.

    With no `column`, only the latter. With no `row`, only by column.
    """
    found: list[SourceRows] = []
    reads = [*(trace.columns[column] if column is not None else ()), *trace.conditions]
    for read in sorted(reads, key=lambda each: each.role != "value"):
        numbers = None if read.rows is None or row is None else _numbers(rows[read.rows][row])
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
