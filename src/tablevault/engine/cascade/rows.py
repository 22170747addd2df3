"""A builder's rows as its cascade sees them: their identities, and the labels on record."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from tablevault.builders.builder import Cascade
from tablevault.builders.references import syntax
from tablevault.engine.cascade.features import Features
from tablevault.engine.cascade.table import Table
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments, key_bytes
from tablevault.engine.steps.classify import SortedRows, decoded
from tablevault.engine.steps.keys import Repeats
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.tombstones import key_part, keys_at
from tablevault.values import hashing
from tablevault.values.column import Rows, positions


class CascadeRows:
    def __init__(
        self,
        run: Run,
        step: Step,
        cascade: Cascade,
        arguments: Arguments,
        rows: SortedRows,
        verdicts: Verdicts,
    ) -> None:
        self._run, self._sorted, column = run, rows, step.builder.columns[0]
        self.features = Features(run, step, cascade)
        self.question = _question(run, step, self.features)
        is_member = self.features.is_usable.copy()
        is_member[[*arguments.problems, *arguments.blank]] = False
        # A cell has one mark. The model answers a row whose correction has lapsed, which keeps that one.
        is_member[[row for row, mark in verdicts.marks[column].items() if not mark.kind.holds]] = False
        self.members: Rows = np.flatnonzero(is_member)
        """The instance's rows that the cascade covers. Its own positions count among these."""
        self._keys = _identities(run, arguments, self.features, self.members)
        self._labels = {_hashable(choice): place for place, choice in enumerate(cascade.choices)}
        self._choices = len(cascade.choices)
        self._places = np.where(is_member, np.cumsum(is_member) - 1, -1)
        self._corrections = {
            int(self._places[row]): self._label(value)
            for row, value in verdicts.cells[column].items()
            if is_member[row]
        }
        self._answers: dict[int, int | None] = {}

    def _label(self, value: Any) -> int | None:
        return self._labels.get(_hashable(value))

    def table(self) -> Table:
        """With the answers and the failures so far."""
        origins, failed = self._sorted.origins, self._sorted.failed
        lost = [int(self._places[row]) for row in failed if self._places[row] >= 0 and self._has_failed(row)]
        is_new = origins.segment[self.members] >= 0
        is_new[[*self._answers, *lost]] = False
        new = np.flatnonzero(is_new)
        results = chain.from_iterable(
            decoded(*self._run.caller.records.results(origins.take(self.members[new])))
        )
        self._answers = self._answers | dict(zip(new.tolist(), map(self._label, results), strict=True))
        return Table(
            self._keys,
            self._choices,
            lambda places: self.features.vectors(self.members[places]),
            self._answers,
            self._corrections,
            lost,
        )

    def _has_failed(self, row: int) -> bool:
        """A preview or a score leaves rows out, which is no failure."""
        return not self._sorted.failed[row].is_pending


def _hashable(value: Any) -> Any:
    """`1.0` is the label `1`, and `true` is not."""
    return (type(value) is bool, value) if isinstance(value, str | int | float) else None


def _identities(run: Run, arguments: Arguments, features: Features, rows: Rows) -> Sequence[bytes]:
    """Unlike call keys, these stay the same when the column is renamed or the key changes type."""
    columns = run.instance.source().key_columns
    names = (list(map(key_part, key)) for key in keys_at(columns, rows)) if columns else repeat([], len(rows))
    questions = key_bytes(arguments.keys("", among=rows))
    facts = zip(questions, features.tokens(rows), map(hashing.token, names), strict=True)
    return key_bytes(Repeats().numbered(hashing.digest_each(facts))) if len(rows) else []


def _question(run: Run, step: Step, features: Features) -> str:
    """A hash of the inputs without the row's part. A classifier serves only the question that it learnt."""
    resolver, first = run.resolver(step, run.instance.source()), positions(1)

    def shared(part: syntax.Part) -> Any:
        pieces = (syntax.Literal("\0") if syntax.varies(each) else each for each in syntax.pieces(part))
        resolved = resolver.resolve(syntax.Text(tuple(pieces)), first)
        return None if resolved.problems else list(resolved.tokens(first))

    return hashing.digest([[[each.name, shared(each.part)] for each in step.builder.inputs], features.width])
