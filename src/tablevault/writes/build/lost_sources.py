"""The tables that a refresh of all tables passes over, because what they are made from is gone."""

from collections.abc import Sequence

from tablevault.errors import (
    ArgumentError,
    BuilderError,
    ExecutionError,
    NotFoundError,
    TableReferenceError,
    TableVaultError,
)
from tablevault.provenance.staleness import Inspector
from tablevault.store.lookup import last_instance
from tablevault.store.store import Store
from tablevault.writes.running.jobs import Request

_FROM_A_SOURCE = (ArgumentError, BuilderError, ExecutionError, NotFoundError, TableReferenceError)
"""What a missing table or file can raise. A cap, a lock or a request to stop is never passed over."""


class LostSources:
    """A table is tried before it counts as one of these, since its code may no longer read the source."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lines: list[str] = []
        self._first: TableVaultError | None = None

    def explains(self, request: Request, error: TableVaultError) -> bool:
        """Whether the table that failed has lost a source. If so, it is kept for the report."""
        table = self._store.catalog.table_named(request.table)
        instance = last_instance(self._store, table, request.version) if table else None
        if instance is None or not isinstance(error, _FROM_A_SOURCE):
            return False
        if not (gone := Inspector(self._store).inspect(instance).doubts):
            return False
        self._lines.append(f'"{request.table}" cannot be refreshed: {"; ".join(gone)} ({error}).')
        self._first = self._first or error
        return True

    def text(self) -> str:
        """Empty if no table was passed over."""
        way_out = "Bring the source back, make the table from another one, or delete the table."
        return "\n".join([*self._lines, way_out]) if self._lines else ""

    def raise_any(self, added: Sequence[str]) -> None:
        """`added` are the other tables that got a new instance. The error has the first failure's type."""
        if self._first:
            listed = ", ".join(f'"{name}"' for name in dict.fromkeys(added))
            rest = f"The rest were refreshed: {listed}." if added else "No other table changed."
            raise type(self._first)(f"{self.text()} {rest}") from self._first
