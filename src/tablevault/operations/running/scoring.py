"""Measure a run's cells against the table's corrections, which are its ground truth."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tablevault.engine.corrections import AppliedCorrections, placed
from tablevault.engine.prepare import Step, computed_columns
from tablevault.engine.run import Run
from tablevault.errors import ArgumentError
from tablevault.references.source import Source
from tablevault.store import calls
from tablevault.store.corrections import standing_corrections
from tablevault.store.records import Correction
from tablevault.values.equality import same_cell, same_number
from tablevault.values.plain import named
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


def corrections_to_score(run: Run) -> list[Correction]:
    """The corrections of computed cells. Raises `ArgumentError` if there are none."""
    standing = standing_corrections(
        run.caller.layout, run.table, run.job.corrections, run.corrections.renames
    )
    computed = computed_columns(run.steps)
    if not (found := [each for each in standing if each.column in computed]):
        raise ArgumentError(
            f'table "{run.table.name}" has no corrections of computed cells to score against; '
            "add some with correct"
        )
    return found


def score_of(run: Run) -> Score:
    """Compare a finished run, which ignored the corrections, with them. Lapsed ones are left out."""
    own, cells = run.instance.source(), []
    behind: set[tuple[str, int]] = set()
    truth = corrections_to_score(run)
    for step in run.steps[1:]:
        builder = run.info.builder(step.builder.name)
        assert builder is not None and builder.calls is not None
        origins = calls.read_origins(builder.calls, run.workspace.objects.path)
        for name, row, expected in _standing(run, step, own, truth):
            got, error = own.column(name).value(row), own.column(name).failed.get(row)
            cells.append(
                {
                    "key": own.key(row),
                    "column": name,
                    "expected": named(expected),
                    "got": named(got),
                    "agrees": error is None and (same_cell(got, expected) or same_number(got, expected)),
                    "error": error.cause if error else None,
                }
            )
            if origin := origins.at(row):
                behind.add(origin)
    if not cells:
        raise ArgumentError(
            f'every correction of "{run.table.name}" has lapsed or lost its row, '
            "so there is nothing to score against"
        )
    return Score(
        run.table.name, run.job.version, tuple(cells), _cost(run, behind), run.progress.tally().computed
    )


def _standing(
    run: Run, step: Step, own: Source, truth: Sequence[Correction]
) -> Iterator[tuple[str, int, Any]]:
    """The column, row and value of each of a builder's corrections that holds.

    The table's computed cells are what is being scored, so they make no correction lapse.
    """
    scored = {
        (run.table.id, name)
        for name in computed_columns(run.steps) | {each.old for each in run.corrections.renames}
    }
    cases = [
        (each.but(judged=tuple(c for c in each.judged if (c.table_id, c.column) not in scored)), row)
        for each, row in placed(truth, step.builder.columns, own)
    ]
    run.corrections.check(
        step.builder, [use for _, use in step.uses], own, cases, applied := AppliedCorrections()
    )
    for name, values in applied.cells.items():
        yield from ((name, row, values[row]) for row in sorted(values))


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
