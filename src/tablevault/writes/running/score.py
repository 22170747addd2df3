"""Measure a trial's cells against the truth, and one version against another."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tablevault.display.rendering import for_notebook
from tablevault.engine.run import Run
from tablevault.errors import ArgumentError, counted
from tablevault.reads.verdicts import NEGLIGIBLE, agrees_with, as_label, label_shares
from tablevault.store.calls import Origins, cost_of, read_origins
from tablevault.store.marks import as_mark
from tablevault.store.records import BuilderInfo
from tablevault.values import statistics
from tablevault.values.column import Rows
from tablevault.values.keys import key_text
from tablevault.values.plain import named
from tablevault.values.text import as_json, as_text, money, shorten
from tablevault.values.wording import encodable, one_line
from tablevault.writes.running.truth import Truth, loosely

_SHOWN, _SHARES_SHOWN = 3, 10
CHANCE = 0.05


@dataclass(frozen=True)
class Score:
    """How far a draft or version agrees with gold labels, or with a table's corrections and confirmations."""

    table: str
    version: str
    cells: tuple[dict[str, Any], ...]
    """For each: `key`, `column`, `expected`, `got`, `agrees`, `error`, and with a cascade, `predicted`."""
    cost: float | None
    """USD of the calls behind these cells, new or reused. None if one has no known price."""
    computed: int
    """Calls made just now."""
    interval: tuple[float, float] | None = None
    """The 95% interval of `agreement` over the whole table. None for hand-picked rows."""
    is_gold: bool = False
    confirmed: bool = False
    """Confirmations are among what it was scored against."""
    left_out: int = 0
    """Rows that have no gold label."""
    examples: int = 0
    """Rows that are left out because the prompt shows them as examples."""
    rows: int = 0
    """Of the whole table."""
    cost_per_1000: float | None = None
    """USD for 1,000 rows, in all columns."""
    against: str | None = None
    against_agreement: float | None = None
    wins: int | None = None
    """Rows that this version has right and `against` has not."""
    losses: int | None = None
    notes: tuple[str, ...] = ()
    skewed: bool = False
    """Far fewer of these cells are predicted than of the column's, so there is no `interval`."""
    shares: dict[Any, dict[str, Any]] = field(default_factory=dict)
    """For each label: its true `share` of the whole table, the 95% `interval`, and the `model`'s own."""

    @property
    def agreed(self) -> int:
        return sum(cell["agrees"] for cell in self.cells)

    @property
    def total(self) -> int:
        return len(self.cells)

    @property
    def agreement(self) -> float:
        return self.agreed / self.total

    @property
    def table_cost(self) -> float | None:
        """USD for all rows, counting the calls that are on record already."""
        return None if self.cost_per_1000 is None else self.cost_per_1000 * self.rows / 1000

    @property
    def p_value(self) -> float | None:
        if self.wins is None or self.losses is None:
            return None
        return statistics.mcnemar(self.wins, self.losses)

    @property
    def labels(self) -> dict[Any, dict[str, Any]]:
        """For each label: its `precision`, its `recall`, and the `count` of cells that should have it."""
        due, given = Counter(each for each, _ in self._pairs()), Counter(got for _, got in self._pairs())
        right = Counter(each for each, _ in self._pairs(lambda cell: cell["agrees"]))
        return {
            label: {
                "precision": right[label] / given[label] if given[label] else None,
                "recall": right[label] / due[label] if due[label] else None,
                "count": due[label],
            }
            for label in dict.fromkeys([*due, *(each for each in given if each is not None)])
        }

    @property
    def confusion(self) -> dict[Any, dict[Any, int]]:
        """For each expected label, how often each answer was given. A failed call's answer is None."""
        found: dict[Any, Counter[Any]] = defaultdict(Counter)
        for expected, got in self._pairs():
            found[expected][got] += 1
        return {label: dict(counts.most_common()) for label, counts in found.items()}

    @property
    def predicted(self) -> int:
        """How many of the cells a cascade's classifier made."""
        return sum(cell.get("predicted", False) for cell in self.cells)

    @property
    def predicted_agreed(self) -> int:
        return sum(cell["agrees"] for cell in self.cells if cell.get("predicted"))

    @property
    def kept(self) -> int:
        """How many of the cells are answers that `keep_answers` kept from an earlier prompt or model."""
        return sum(cell.get("kept", False) for cell in self.cells)

    def _pairs(self, where: Callable[[dict[str, Any]], bool] | None = None) -> list[tuple[Any, ...]]:
        """Each cell's expected label and answer."""
        has_several = len({cell["column"] for cell in self.cells}) > 1
        cells, sides = filter(where, self.cells), ("expected", "got")
        return [tuple(_label(each["column"], each[side], has_several) for side in sides) for each in cells]

    def to_dict(self) -> dict[str, Any]:
        derived = [name for name, each in vars(Score).items() if isinstance(each, property)]
        return {name: as_json(getattr(self, name)) for name in (*vars(self), *derived)}

    def __repr__(self) -> str:
        return encodable("\n  ".join(map(one_line, _report(self))))

    def _repr_html_(self) -> str:
        return for_notebook("score.html", score=self)


def _label(column: str, value: Any, has_several: bool) -> Any:
    """If several columns are scored, a label is `column=value`."""
    return f"{column}={as_text(value)}" if has_several and value is not None else as_label(value)


def _report(score: Score) -> Iterator[str]:
    verdicts = "confirmations and corrections" if score.confirmed else "corrections"
    truth = "gold labels" if score.is_gold else verdicts
    counts = f"{score.agreed:,} of {score.total:,}"
    yield f"{score.table} ({score.version}) agrees with {counts} {truth} ({score.agreement:.0%})"
    if score.interval:
        yield f"95% interval: {score.interval[0]:.1%} to {score.interval[1]:.1%}"
    elif score.skewed:
        yield (
            "Far fewer of these cells are predicted than of the whole column, as the model had "
            "answered these rows, or they had verdicts, before the cascade's audit. So this is no "
            "estimate for the table. Take a sample with another seed."
        )
    else:
        way_out = "Use gold or sample for one."
        yield f"These rows were picked by hand, so this is no estimate for the whole table. {way_out}"
    if score.predicted:
        predicted = f"{score.predicted_agreed:,} of {score.predicted:,}"
        answered = f"{score.agreed - score.predicted_agreed:,} of {score.total - score.predicted:,}"
        yield f"Predicted by the classifier: {predicted} agree. Answered by the model: {answered}"
    elif any("predicted" in cell for cell in score.cells):
        yield "These are all the model's own answers: the cascade has predicted none of these rows"
    if score.kept:
        right = sum(cell["agrees"] for cell in score.cells if cell.get("kept"))
        yield f"Of {score.kept:,} kept from an earlier prompt or model, {right:,} agree"
    if score.against is not None:
        yield _comparison(score)
    if errors := [cell["error"] for cell in score.cells if cell["error"] is not None]:
        yield f"{counted(len(errors), 'failed cell')} counted as wrong, the first with: {errors[0][:200]}"
    missed = [(label, each) for label, each in score.labels.items() if each["count"] and each["recall"] < 1]
    if worst := sorted(missed, key=lambda pair: (pair[1]["recall"], -pair[1]["count"]))[:_SHOWN]:
        parts = (f"{_name(due)} (recall {each['recall']:.0%} of {each['count']:,})" for due, each in worst)
        yield f"Worst labels: {', '.join(parts)}"
    wrong = score._pairs(lambda cell: not cell["agrees"] and not cell["error"])
    if mixed := Counter(wrong).most_common(_SHOWN):
        parts = (f"{_name(due)} taken for {_name(got)} ({count:,})" for (due, got), count in mixed)
        yield f"Confusions: {', '.join(parts)}"
    shares = [(label, each) for label, each in score.shares.items() if each["interval"]]
    for label, each in shares[:_SHARES_SHOWN]:
        low, high = each["interval"]
        own = "by the sample alone" if each["model"] is None else f"the model says {each['model']:.1%}"
        yield f"Share of {_name(label)}: {each['share']:.1%} ({low:.1%} to {high:.1%}); {own}"
    if len(shares) > _SHARES_SHOWN:
        yield f"The shares of all {len(shares):,} labels are in shares"
    if score.cost_per_1000 is None or score.table_cost is None:
        yield "Cost: unknown, as a call has no known price"
    else:
        whole = f"about {money(score.table_cost)} for all {score.rows:,}"
        made = f"{counted(score.computed, 'call')} made now"
        yield f"Cost: {money(score.cost_per_1000)} for 1,000 rows, {whole}; {made}"
    yield from score.notes


def _comparison(score: Score) -> str:
    assert score.wins is not None and score.losses is not None and score.p_value is not None
    losses = "1 loss" if score.losses == 1 else f"{score.losses:,} losses"
    facts = f"{counted(score.wins, 'win')}, {losses}, p = {score.p_value:.2g}"
    better = score.version if score.wins > score.losses else score.against
    if score.p_value >= CHANCE:
        words = "The difference could be chance" if score.wins != score.losses else "Neither is ahead"
    elif score.interval:
        words = f"{better} is better, by more than chance explains"
    else:
        words = f"{better} is ahead, but rows that were picked for one version's mistakes favour any other"
    return f"Against {score.against} ({score.against_agreement:.0%}): {facts}. {words}."


def _name(label: Any) -> str:
    return label[:60] if isinstance(label, str) and label.strip() else shorten(label, 60)


def scored_cells(run: Run, name: str, rows: list[int], expected: dict[int, Any]) -> list[dict[str, Any]]:
    own, cells = run.instance.source(), []
    column, marks = own.column(name), run.instance.stored(name).marks.all()
    builder = next(each.builder for each in run.steps if name in each.builder.columns)
    for row, got in zip(rows, column.values(np.array(rows, np.int64)), strict=True):
        due, error = expected[row], column.failed.get(row)
        cell = {"key": own.key(row), "column": name, "expected": named(due), "got": named(got)}
        cell["agrees"] = error is None and agrees_with(got, due)
        cell["error"] = error.cause if error else None
        if builder.spec.keep_answers:
            cell["kept"] = row in marks and as_mark(marks[row]).kind.is_older
        if builder.cascade:
            cell["predicted"] = not error and row in marks and not as_mark(marks[row]).kind.is_answer
        cells.append(cell)
    return cells


def score_of(run: Run, truth: Truth) -> Score:
    """`run` ignored the corrections, so these are its builders' own answers."""
    checked = {name: scored_cells(run, name, list(due), due) for name, due in truth.cells.items()}
    examples = truth.leave_out_examples(run)
    cells = [cell for name, due in truth.cells.items() for cell in scored_cells(run, name, list(due), due)]
    wrong = (each for each in cells if not each["agrees"] and not each["error"])
    near = [each for each in wrong if loosely(each["got"]) == loosely(each["expected"])]
    if truth.gold is not None and near:
        example = f"{shorten(near[0]['got'])} for {shorten(near[0]['expected'])}"
        how = "only in case, spaces or type, and counted as wrong"
        truth.warn(run, f"{counted(len(near), 'answer')} differed from the gold label {how}: {example}")
    rows = truth.rows
    makers = ((each, name) for each in run.info.builders for name in each.columns if name in truth.cells)
    scored = [(each, np.array(list(truth.cells[name]), np.int64)) for each, name in makers]
    share = sum(cell["agrees"] for cell in cells) / len(cells)
    predicted = Counter(cell["column"] for cell in cells if cell.get("predicted"))
    counts = ((predicted[name], len(due), _predicted_share(run, name)) for name, due in truth.cells.items())
    is_skewed = any(statistics.is_too_few(*each) for each in counts)
    # The cells of one row are not independent, so it is the rows that count as trials.
    interval = statistics.interval(round(share * len(rows)), len(rows))
    # Examples are picked by label, so a sample is not random without them; but their answers are unfair.
    uses_answers, shares = not is_skewed and examples <= NEGLIGIBLE * len(rows), dict[Any, Any]()
    for name, some in checked.items():
        pairs, column = [(each["expected"], each["got"]) for each in some], run.instance.stored(name)
        found = label_shares(column, pairs, is_random=truth.is_random, uses_answers=uses_answers)
        shares |= {_label(name, label, len(checked) > 1): each for label, each in found.items()}
    return Score(
        run.table.name,
        run.job.version,
        tuple(cells),
        _cost(run, scored),
        run.progress.tally().computed,
        interval=interval if truth.is_random and not is_skewed else None,
        skewed=is_skewed,
        shares=shares,
        is_gold=truth.gold is not None,
        confirmed=truth.has_confirmations,
        left_out=truth.left_out,
        examples=examples,
        rows=run.instance.source().length,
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
    wins, losses = sum(lead > 0 for lead in ahead.values()), sum(lead < 0 for lead in ahead.values())
    agreement = sum(theirs[cell] for cell in shared) / len(shared)
    score = replace(score, computed=score.computed + other.computed, notes=notes)
    return replace(score, against=other.version, against_agreement=agreement, wins=wins, losses=losses)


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
