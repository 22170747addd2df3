"""Measure a run's cells against the table's corrections, which are its ground truth."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tablevault.engine.corrections import AppliedCorrections, judge, placed
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.errors import ArgumentError
from tablevault.references.source import Source
from tablevault.store import calls
from tablevault.store.records import Correction
from tablevault.values import hashing
from tablevault.values.plain import Artifact, named
from tablevault.values.text import as_json, money


@dataclass(frozen=True)
class Score:
    """How far a draft or version agrees with a table's corrections."""

    table: str
    version: str
    cells: tuple[dict[str, Any], ...]
    """For each corrected cell: `key`, `column`, `expected`, `got`, `agrees` and `error`."""
    cost: float | None
    """USD of the calls behind these cells, new or reused. None if one has no known price."""
    computed: int
    """Calls made just now."""

    @property
    def total(self) -> int:
        return len(self.cells)

    @property
    def agreed(self) -> int:
        return sum(cell["agrees"] for cell in self.cells)

    @property
    def agreement(self) -> float:
        return self.agreed / self.total

    def to_dict(self) -> dict[str, Any]:
        names = ("table", "version", "agreed", "total", "agreement", "cost", "computed")
        return {**{name: getattr(self, name) for name in names}, "cells": as_json(self.cells)}

    def __repr__(self) -> str:
        cost = "an unknown cost" if self.cost is None else f"a cost of {money(self.cost)}"
        share = f"{self.agreed} of {self.total} corrections ({self.agreement:.0%})"
        return f"{self.table} ({self.version}) agrees with {share}, at {cost}"


def score_of(run: Run, truth: Sequence[Correction]) -> Score:
    """Compare a finished run that did not apply `truth`. Lapsed corrections are left out."""
    own, cells = run.own_source(), []
    behind: set[tuple[str, int]] = set()
    run.corrections = list(truth)
    for step in run.steps[1:]:
        builder = run.info.builder(step.builder.name)
        assert builder is not None and builder.calls is not None
        origins = calls.read_origins(run.workspace.objects.path(builder.calls))
        for name, row, expected in _standing(run, step, own):
            got, error = own.column(name).value(row), own.column(name).failed.get(row)
            cells.append(
                {
                    "key": own.key(row),
                    "column": name,
                    "expected": named(expected),
                    "got": named(got),
                    "agrees": error is None and _agree(got, expected),
                    "error": error,
                }
            )
            if origin := origins.at(row):
                behind.add(origin)
    if not cells:
        raise ArgumentError(
            f'every correction of "{run.table.name}" has lapsed or lost its row, '
            "so there is nothing to score against"
        )
    return Score(run.table.name, run.job.version, tuple(cells), _cost(run, behind), run.tally().computed)


def _standing(run: Run, step: Step, own: Source) -> Iterator[tuple[str, int, Any]]:
    """The column, row and value of each of a builder's corrections that holds.

    The table's computed cells are themselves on trial here, so they make no correction lapse.
    """
    on_trial = {(run.table.id, name) for each in run.steps[1:] for name in each.builder.columns}
    cases = [
        (each.but(judged=tuple(c for c in each.judged if (c.table_id, c.column) not in on_trial)), row)
        for each, row in placed(run, step.builder.columns, own)
    ]
    judge(run, step.builder, [use for _, use in step.uses], own, cases, applied := AppliedCorrections())
    for name, values in applied.cells.items():
        yield from ((name, row, values[row]) for row in sorted(values))


def _agree(got: Any, expected: Any) -> bool:
    if type(got) is type(expected) is Artifact:
        return bool(got.checksum == expected.checksum)
    if {type(got), type(expected)} == {int, float}:
        return bool(got == expected)
    return hashing.digest(got) == hashing.digest(expected)


def _cost(run: Run, origins: Collection[tuple[str, int]]) -> float | None:
    numbers = defaultdict(list)
    for segment, number in sorted(origins):
        numbers[segment].append(number)
    records = []
    for segment, listed in numbers.items():
        path = run.workspace.segment_path(segment)
        records += calls.read_calls(path, np.array(listed), ["cost", "unpriced"]).to_pylist()
    if any(each["unpriced"] for each in records):
        return None
    return sum((each["cost"] or 0.0 for each in records), 0.0)
