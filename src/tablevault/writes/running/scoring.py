"""Measure a finished trial's cells against the truth, and one version against another."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from tablevault.engine.run import Run
from tablevault.errors import ArgumentError
from tablevault.store.marks import as_mark
from tablevault.store.origins import Origins, cost_of, read_origins
from tablevault.store.records import BuilderInfo
from tablevault.values import statistics
from tablevault.values.column import Rows
from tablevault.values.equality import same_cell, same_number
from tablevault.values.keys import key_text
from tablevault.values.plain import named
from tablevault.values.text import shorten
from tablevault.values.wording import counted
from tablevault.writes.running.score import Score
from tablevault.writes.running.truth import Truth, loosely


def score_of(run: Run, truth: Truth, *, is_gold: bool) -> Score:
    """`run` ignored the corrections, so these are its builders' own answers."""
    own, cells = run.instance.source(), []
    for name, expected in truth.cells.items():
        column, marks = own.column(name), run.instance.stored(name).marks.all()
        has_cascade = any(each.builder.cascade and name in each.builder.columns for each in run.steps)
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
                    **(
                        {"predicted": not (error or row not in marks or as_mark(marks[row]).kind.is_answer)}
                        if has_cascade
                        else {}
                    ),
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
    is_skewed = any(
        statistics.is_too_few(
            sum(cell.get("predicted", False) for cell in cells if cell["column"] == name),
            len(expected),
            _predicted_share(run, name),
        )
        for name, expected in truth.cells.items()
    )
    return Score(
        run.table.name,
        run.job.version,
        tuple(cells),
        _cost(run, scored),
        run.progress.tally().computed,
        # The cells of one row are not independent, so it is the rows that count as trials.
        interval=statistics.interval(round(share * len(rows)), len(rows))
        if truth.is_random and not is_skewed
        else None,
        skewed=is_skewed,
        is_gold=is_gold,
        confirmed=truth.has_confirmations,
        left_out=truth.left_out,
        rows=own.length,
        cost_per_1000=_cost_per_1000(run, rows),
        notes=tuple(truth.notes),
    )


def _predicted_share(run: Run, column: str) -> float:
    return run.info.columns[column].predicted / run.info.rows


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
        if share := _predicted_share(run, builder.columns[0]):  # these rows may have another share
            asked = len(rows) - len(run.instance.stored(builder.columns[0]).marks.at(rows))
            cost *= (1 - share) * len(rows) / max(asked, 1)
        total += cost / (run.info.rows if builder.return_type in ("dataframe", "generator") else len(rows))
    return 1000 * total


def _cost(run: Run, cells: Iterable[tuple[BuilderInfo, Rows]]) -> float | None:
    """Of the calls behind some builders' rows, each counted once."""
    made = Origins.none(0)
    for builder, rows in cells:
        assert builder.calls is not None
        made = made.followed_by(read_origins(builder.calls, run.workspace.objects.find).take(rows))
    return cost_of(made, run.workspace.segment_path)
