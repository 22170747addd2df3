"""The audited walk: go down the predictions, surest first, until too many audits disagree.

All that the proof in `bound.py` needs is fixed when a walk starts. A row that is drawn for audit goes to the
model wherever the walk stops, so all audits can be asked at once, and answered in any order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tablevault.engine.cascade.bound import audit_rate, choose_tolerance
from tablevault.engine.cascade.classifier import Predictions
from tablevault.engine.cascade.table import (
    UNKNOWN,
    Flags,
    Floats,
    Ids,
    Labels,
    Positions,
    Settings,
    Table,
    draws,
)


@dataclass(frozen=True, eq=False)
class Walk:
    ids: Ids
    """In the walk's order, as are `predicted` and `confidences`."""
    predicted: Labels
    confidences: Floats
    trained_on: Ids
    """The rows whose answers and corrections trained the classifier that predicted."""
    agreement: float
    confidence: float
    budget: int
    tolerance: int
    rate: float
    salt: bytes
    audits: NDArray[np.int64]
    """The places in the walk that the salt drew, in ascending order."""
    answers: Labels
    """The model's first answer to each audit. It stays when the row is corrected, edited or removed."""

    @property
    def id(self) -> str:
        return self.salt[:4].hex()

    def with_answers(self, table: Table) -> "Walk":
        """The same object, unless the table has an answer to an audit that had none."""
        found = table.pick(table.answered, self.ids[self.audits])
        answers = np.where(self.answers == UNKNOWN, found, self.answers)
        return self if np.array_equal(answers, self.answers) else replace(self, answers=answers)

    @property
    def disagrees(self) -> Flags:
        """For each audit. One with no answer disagrees, whether it failed or can no longer be asked.

        That can only stop the walk sooner than the real answer would, so the bound holds even if the
        calls that fail are those that the classifier gets wrong, and still holds if a retry replaces it.
        """
        return np.asarray(self.answers != self.predicted[self.audits])

    def stop(self, disagrees: Flags | None = None) -> int:
        """How many places the walk covers, with the audit that stopped it. The model answers the rest."""
        places = self.audits[self.disagrees if disagrees is None else disagrees]
        return int(places[self.tolerance]) + 1 if len(places) > self.tolerance else len(self.ids)

    def kept(self) -> NDArray[np.intp]:
        """The places whose predictions stand."""
        is_kept = np.arange(len(self.ids)) < self.stop()
        is_kept[self.audits] = False
        return np.flatnonzero(is_kept)

    def satisfies(self, settings: Settings) -> bool:
        return self.agreement >= settings.agreement and self.confidence >= settings.confidence


def standing(walks: Sequence[Walk], table: Table) -> list[Positions]:
    """For each walk, the places whose predictions are cells of the table."""
    is_open, found = np.append(table.is_open, False), []
    for walk in walks:
        rows = table.find(walk.ids[places := walk.kept()])
        found.append(places[is_open[rows]])
        is_open[rows] = False
    return found


def start_walk(
    ids: Ids,
    predictions: Predictions,
    chances: NDArray[np.float64],
    *,
    trained_on: Ids,
    budget: int,
    settings: Settings,
    salt: bytes,
) -> Walk:
    """`chances` forecasts each prediction's error. Nothing else that is given may depend on the salt."""
    order = np.argsort(-predictions.margins, kind="stable")
    tolerance = choose_tolerance(budget, settings.confidence, chances[order])
    rate = audit_rate(budget, tolerance, settings.confidence)
    audits = np.flatnonzero(draws(salt, ids[order]) < rate).astype(np.int64)
    return Walk(
        ids=ids[order],
        predicted=predictions.labels[order],
        confidences=predictions.confidences[order],
        trained_on=trained_on,
        agreement=float(settings.agreement),
        confidence=float(settings.confidence),
        budget=budget,
        tolerance=tolerance,
        rate=rate,
        salt=salt,
        audits=audits,
        answers=np.full(len(audits), UNKNOWN, np.int32),
    )
