"""What a finished cascade predicted and asked, what its audits found, and what it guarantees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial

import numpy as np

from tablevault.engine.cascade.table import UNKNOWN, Floats, Ids, Labels, Positions, Settings, Table
from tablevault.engine.cascade.walk import Walk, complement, error_budget, standing
from tablevault.values.wording import counted

_LABELS_NAMED = 5


@dataclass(frozen=True)
class Guarantee:
    """With this confidence, at most `most_wrong` rows hold a prediction that the model would not give."""

    rows: int
    most_wrong: int
    confidence: float
    failed: int = 0
    """Rows that hold nothing, since their call failed. They do not count as agreeing."""

    @property
    def agreement(self) -> float:
        return float(self._share)

    @property
    def _share(self) -> Fraction:
        return Fraction(self.rows - self.most_wrong - self.failed, self.rows) if self.rows else Fraction(1)

    def meets(self, settings: Settings) -> bool:
        """Once the failed rows are answered."""
        allowed = error_budget(settings.agreement, self.rows)
        return self.most_wrong <= allowed and self.confidence >= settings.confidence

    def __str__(self) -> str:
        agreement = _percent(self._share)
        confidence = _percent(1 - complement(self.confidence))
        return f"agrees with the model on at least {agreement} of rows, with {confidence} confidence"


def guarantee(walks: Sequence[Walk], table: Table) -> Guarantee:
    """The walks' budgets add up, and so do their risks.

    Removing rows does not shrink a walk's budget, since all its errors may be in the rows that remain.
    But a walk with no more predictions left than its budget counts only those, and adds no risk.
    """
    most_wrong, risk = 0, Fraction(0)
    for walk, places in zip(walks, standing(walks, table), strict=True):
        most_wrong += min(len(places), walk.budget)
        if len(places) > walk.budget:
            risk += complement(walk.confidence)
    return Guarantee(len(table.keys), most_wrong, max(float(1 - risk), 0.0), len(table.failed))


def _percent(share: Fraction) -> str:
    """Rounded down, so that it never claims too much."""
    return f"{math.floor(share * 10_000) / 100:g}%"


@dataclass(frozen=True)
class LabelAudits:
    audits: int
    """Of rows that were predicted to have this label."""
    disagreements: int
    """Among those."""
    missed: int
    """Audits in which the model gave this label and the classifier another."""


@dataclass(frozen=True, eq=False)
class WalkResult:
    id: str
    rows: Positions
    """The rows that take this walk's predictions, as `labels` and `confidences` give them."""
    labels: Labels
    confidences: Floats
    trained_on: Positions
    """The rows that trained its classifier, except any that have since been edited or removed."""
    audits: int
    """Up to the stop."""
    disagreements: int
    unanswered: int
    """Audits that failed or could no longer be asked. They are among the disagreements."""
    budget: int
    confidence: float


@dataclass(frozen=True, eq=False)
class CascadeResult:
    walks: tuple[WalkResult, ...]
    by_label: tuple[LabelAudits, ...]
    """One for each choice."""
    rare_labels: tuple[int, ...]
    """Those on a smaller share of the rows than may disagree. Empty if nothing is predicted."""
    guarantee: Guarantee
    is_too_small: bool
    """Whether the table went to the model because it has too few rows to gain from a walk."""

    @property
    def predicted(self) -> int:
        return sum(len(walk.rows) for walk in self.walks)

    def rare_label_warning(self, choices: Sequence[object]) -> str | None:
        if not self.rare_labels:
            return None
        names = ", ".join(f'"{choices[label]}"' for label in self.rare_labels[:_LABELS_NAMED])
        if len(self.rare_labels) > _LABELS_NAMED:
            names += f" and {len(self.rare_labels) - _LABELS_NAMED:,} more"
        return (
            f"the cascade could miss most rows of {counted(len(self.rare_labels), 'label')} rarer than the "
            f"disagreement allowed: {names}. Raise agreement, or remove the cascade, if rare labels matter."
        )


def summarize(walks: Sequence[Walk], too_few: Ids, table: Table, settings: Settings) -> CascadeResult:
    """`too_few` are the rows that were sent to the model in place of a walk."""
    was_asked = table.answered != UNKNOWN
    was_asked[list(table.failed)] = True
    results = tuple(map(partial(_walk_result, table), walks, standing(walks, table)))
    return CascadeResult(
        walks=results,
        by_label=_by_label(walks, table.choices),
        rare_labels=_rare_labels(results, table, settings),
        guarantee=guarantee(walks, table),
        is_too_small=not walks and bool(was_asked[table.present(too_few)].any()),
    )


def _counted_audits(walk: Walk) -> tuple[Labels, Labels]:
    """The predictions and the answers, up to the stop."""
    is_counted = walk.audits < walk.stop()
    return walk.predicted[walk.audits[is_counted]], walk.answers[is_counted]


def _walk_result(table: Table, walk: Walk, places: Positions) -> WalkResult:
    predicted, answers = _counted_audits(walk)
    return WalkResult(
        id=walk.id,
        rows=table.find(walk.ids[places]),
        labels=walk.predicted[places],
        confidences=walk.confidences[places],
        trained_on=np.sort(table.present(walk.trained_on)),
        audits=len(answers),
        disagreements=int((predicted != answers).sum()),
        unanswered=int((answers == UNKNOWN).sum()),
        budget=walk.budget,
        confidence=walk.confidence,
    )


def _by_label(walks: Sequence[Walk], choices: int) -> tuple[LabelAudits, ...]:
    counts = np.zeros((3, choices), np.int64)
    for predicted, answers in map(_counted_audits, walks):
        differs = predicted != answers
        for place, labels in enumerate((predicted, predicted[differs], answers[differs & (answers >= 0)])):
            counts[place] += np.bincount(labels, minlength=choices)
    return tuple(LabelAudits(*each) for each in counts.T.tolist())


def _rare_labels(walks: Sequence[WalkResult], table: Table, settings: Settings) -> tuple[int, ...]:
    if not any(len(walk.rows) for walk in walks):
        return ()
    column = np.concatenate([table.labels[table.labels >= 0], *(walk.labels for walk in walks)])
    allowed = complement(settings.agreement) * len(table.keys)
    counts = np.bincount(column, minlength=table.choices).tolist()
    return tuple(label for label, count in enumerate(counts) if count < allowed)
