"""Gather the batches of one ingest into columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tablevault.engine.ingest.batches import Admitted
from tablevault.engine.ingest.upsert import differing
from tablevault.errors import advising
from tablevault.store.columns import StoredColumn
from tablevault.values.column import Column, Rows, positions
from tablevault.values.keys import Groups, key_at
from tablevault.values.plain import UnstorableError
from tablevault.values.text import shorten


@dataclass(frozen=True)
class Gathered:
    """All the batches' rows, end to end. A *distinct* row stands for all of those with its key."""

    batches: Sequence[Admitted]
    columns: Mapping[str, StoredColumn]
    key: Sequence[Column]
    last_wins: bool

    @cached_property
    def batch_of(self) -> Rows:
        return np.repeat(positions(len(self.batches)), [each.length for each in self.batches])

    @cached_property
    def _groups(self) -> Rows | None:
        """Each row's distinct row, in the order of first appearance. None if no key comes twice."""
        if len(self.batches) < 2 or not self.key or (groups := Groups(self.key)).count == len(groups.codes):
            return None
        firsts = np.unique(groups.codes, return_index=True)[1]
        return np.argsort(np.argsort(firsts))[groups.codes].astype(np.int64)

    @property
    def has_repeats(self) -> bool:
        return self._groups is not None

    def rows(self, name: str | None = None) -> Rows:
        """For each distinct row, the row that counts. With `name`, among the batches that have that column.

        -1 where none has. Raises `UnstorableError` if two differ, unless the last wins.
        """
        has = np.array([name is None or name in each.columns for each in self.batches], bool)[self.batch_of]
        if (groups := self._groups) is None:
            return np.where(has, positions(len(has)), -1)
        rows = np.flatnonzero(has)[:: -1 if self.last_wins else 1]
        present, firsts = np.unique(groups[rows], return_index=True)
        chosen = np.full(groups.max() + 1, -1, np.int64)
        chosen[present] = rows[firsts]
        if name and not self.last_wins:
            again, column = rows[chosen[groups[rows]] != rows], self.columns[name]
            for row in again[differing(column, chosen[groups[again]], column, again)][:1].tolist():
                raise self.clash(row, name, self.batches[self.batch_of[chosen[groups[row]]]].batch.name)
        return chosen

    def clash(self, row: int, name: str, other: str, count: int = 1) -> UnstorableError:
        more = f" ({count:,} rows differ there)" if count > 1 else ""
        return advising(
            UnstorableError(
                f"{self.batches[self.batch_of[row]].batch.name}: the key {shorten(key_at(self.key, row))} "
                f'is in {other} already, with another value of "{name}"{more}. '
                'To let the later row replace the earlier, pass mode="upsert".'
            ),
            "mode",
        )
