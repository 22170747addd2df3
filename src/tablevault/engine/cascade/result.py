"""What a finished cascade predicted, what it asked, and what its audits found."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tablevault.engine.cascade.bound import complement
from tablevault.engine.cascade.guarantee import Guarantee, guarantee
from tablevault.engine.cascade.state import State
from tablevault.engine.cascade.table import UNKNOWN, Floats, Labels, Positions, Settings, Table
from tablevault.engine.cascade.walk import Walk, standing
from tablevault.values.wording import counted

_LABELS_NAMED = 5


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


@dataclass(frozen=True)
class Counts:
    """Each of the table's rows is in one of these, whichever run asked it."""

    predicted: int
    training: int
    audits: int
    after_stop: int
    too_few: int
    """Sent to the model, because they came in a number too small to gain from a walk."""
    free: int
    """Answered, corrected or failed without the cascade's asking."""

    @property
    def asked(self) -> int:
        return self.training + self.audits + self.after_stop + self.too_few


@dataclass(frozen=True, eq=False)
class Result:
    walks: tuple[WalkResult, ...]
    counts: Counts
    by_label: tuple[LabelAudits, ...]
    """One for each choice."""
    rare_labels: tuple[int, ...]
    """Those on a smaller share of the rows than may disagree. Empty if nothing is predicted."""
    guarantee: Guarantee

    @property
    def is_too_small(self) -> bool:
        """Whether the table went to the model for that reason."""
        return self.counts.too_few > 0 and not self.walks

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


def summarize(state: State, table: Table, settings: Settings) -> Result:
    walks = tuple(map(partial(_walk_result, table), state.walks, standing(state.walks, table)))
    return Result(
        walks=walks,
        counts=_counts(state, table, sum(len(walk.rows) for walk in walks)),
        by_label=_by_label(state.walks, table.choices),
        rare_labels=_rare_labels(walks, table, settings),
        guarantee=guarantee(state.walks, table),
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


def _counts(state: State, table: Table, predicted: int) -> Counts:
    was_asked = table.answered != UNKNOWN
    was_asked[list(table.failed)] = True
    groups = (
        [state.bought],
        [walk.ids[walk.audits[walk.audits < walk.stop()]] for walk in state.walks],
        [walk.ids[walk.stop() :] for walk in state.walks],
        [state.too_few],
    )
    asked = [0] * len(groups)
    for place, group in enumerate(groups):
        for rows in map(table.present, group):
            asked[place] += int(was_asked[rows].sum())
            was_asked[rows] = False  # a row that failed in one group may have been asked again in another
    training, audits, after_stop, too_few = asked
    return Counts(predicted, training, audits, after_stop, too_few, len(table.keys) - predicted - sum(asked))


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
