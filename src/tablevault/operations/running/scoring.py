"""Measure a finished trial's cells against the truth, and one version against another."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tablevault.engine.run import Run
from tablevault.errors import ArgumentError
from tablevault.operations.running.score import Score
from tablevault.operations.running.truth import Truth, loosely
from tablevault.store import calls
from tablevault.store.origins import Origins, read_origins
from tablevault.store.records import BuilderInfo
from tablevault.text.wording import counted
from tablevault.values import statistics
from tablevault.values.column import Rows
from tablevault.values.equality import same_cell, same_number
from tablevault.values.keys import key_text
from tablevault.values.plain import named
from tablevault.values.text import shorten


def score_of(run: Run, truth: Truth, *, is_gold: bool) -> Score:
    """`run` ignored the corrections, so these are its builders' own answers."""
    own, cells = run.instance.source(), []
    for name, expected in truth.cells.items():
        column = own.column(name)
        for row, got in zip(expected, column.values(np.array(list(expected), np.int64)), strict=True):
            error = column.failed.get(row)
            cells.append(
                {
                    "key": own.key(row),
                    "column": name,
                    "expected": named(expected[row]),
                    "got": named(got),
                    "agrees": error is None
                    and (same_cell(got, expected[row]) or same_number(got, expected[row])),
                    "error": error.cause if error else None,
                }
            )
    near = [
        each
        for each in cells
        if not each["agrees"] and not each["error"] and loosely(each["got"]) == loosely(each["expected"])
    ]
    if is_gold and near:
        example = f"{shorten(near[0]['got'])} for {shorten(near[0]['expected'])}"
        truth.warn(
            run,
            f"{counted(len(near), 'answer')} differed from the gold label only in case, "
            f"spaces or type, and counted as wrong: {example}",
        )
    rows = truth.rows
    scored = [
        (each, np.array(list(truth.cells[name]), np.int64))
        for each in run.info.builders
        for name in each.columns
        if name in truth.cells
    ]
    share = sum(cell["agrees"] for cell in cells) / len(cells)
    return Score(
        run.table.name,
        run.job.version,
        tuple(cells),
        _cost(run, scored),
        run.progress.tally().computed,
        # The cells of one row are not independent, so it is the rows that count as trials.
        interval=statistics.interval(round(share * len(rows)), len(rows)) if truth.is_random else None,
        is_gold=is_gold,
        confirmed=truth.has_confirmations,
        left_out=truth.left_out,
        rows=own.length,
        cost_per_1000=_cost_per_1000(run, rows),
        notes=tuple(truth.notes),
    )


def compared(score: Score, other: Score) -> Score:
    """`score` with its wins and losses against `other`, over the cells that both have."""

    def agreeing(each: Score) -> dict[tuple[str, str], bool]:
        return {(key_text(cell["key"]), cell["column"]): cell["agrees"] for cell in each.cells}

    ours, theirs = agreeing(score), agreeing(other)
    if not (shared := ours.keys() & theirs.keys()):
        raise ArgumentError(f'"{score.version}" and "{other.version}" have no scored row in common')
    ahead: Counter[str] = Counter()
    for cell in shared:
        ahead[cell[0]] += ours[cell] - theirs[cell]
    notes = tuple(dict.fromkeys(score.notes + other.notes))
    if len(shared) < len(ours):
        notes += (f"The comparison covers the {len(shared):,} cells that both versions have",)
    return replace(
        score,
        computed=score.computed + other.computed,
        against=other.version,
        against_agreement=sum(theirs[cell] for cell in shared) / len(shared),
        wins=sum(lead > 0 for lead in ahead.values()),
        losses=sum(lead < 0 for lead in ahead.values()),
        notes=notes,
    )


def _cost_per_1000(run: Run, rows: Rows) -> float | None:
    """A call for a whole column is spread over all rows, and any other over its own."""
    total = 0.0
    for builder in run.info.builders:
        if (cost := _cost(run, [(builder, rows)])) is None:
            return None
        total += cost / (run.info.rows if builder.return_type in ("dataframe", "generator") else len(rows))
    return 1000 * total


def _cost(run: Run, cells: Iterable[tuple[BuilderInfo, Rows]]) -> float | None:
    """Of the calls behind some builders' rows, each counted once."""
    numbers: dict[str, set[int]] = defaultdict(set)
    for builder, rows in cells:
        assert builder.calls is not None
        origins: Origins = read_origins(builder.calls, run.workspace.objects.find).take(rows)
        for name, members in origins.rows_by_segment().items():
            numbers[name].update(origins.number[members].tolist())
    records: list[dict[str, Any]] = []
    for name, listed in numbers.items():
        path = run.workspace.segment_path(name)
        records += calls.read_calls(path, np.array(sorted(listed)), ["cost", "unpriced"]).to_pylist()
    if any(each["unpriced"] for each in records):
        return None
    return sum((each["cost"] or 0.0 for each in records), 0.0)
