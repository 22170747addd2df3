"""Which source cells made each cell of a query's result, as an instance stores it."""

from typing import Literal

import msgspec

Role = Literal["value", "condition"]
REVISION = 1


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

    revision: int = 0
    """Of what queries mean. In 0, every JSON column was text, and `score` could stand for `Score`."""

    @property
    def by_cell(self) -> bool:
        return self.reason is None
