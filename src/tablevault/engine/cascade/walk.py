"""The audited walk: go down the predictions, surest first, until too many audits disagree.

Each prediction is audited with probability p, and the walk stops at disagreement number c + 1. More than
E wrong predictions get through only if at most c of the first E + 1 + c wrong ones were audited. So p is
set to make that as likely as the risk allowed, and nothing needs to be assumed about the classifier.
Here E is the `budget`, c the `tolerance` and p the `rate`.

All that this proof needs is fixed when a walk starts. A row that is drawn for audit goes to the model
wherever the walk stops, so all audits can be asked at once, and answered in any order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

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
from tablevault.values.statistics import at_most

TOLERANCES = (2, 3, 5, 8, 12, 20, 30, 50)


def complement(share: float) -> Fraction:
    """One minus a share as it was written: in floating point, 1 - 0.9 is less than 0.1."""
    return 1 - Fraction(str(share))


def error_budget(agreement: float, rows: int) -> int:
    """How many of the rows may differ from the model's answer."""
    return math.floor(complement(agreement) * rows)


@lru_cache(maxsize=256)
def audit_rate(budget: int, tolerance: int, confidence: float) -> float:
    """The least share to audit, rounded up, for the budget to hold with that confidence."""
    risk, low, high = float(complement(confidence)), 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        if at_most(tolerance, budget + 1 + tolerance, middle) > risk:
            low = middle
        else:
            high = middle
    return high


def passable_errors(budget: int, confidence: float) -> float:
    """About how many wrong predictions a walk can pass before it stops."""
    tolerance = math.isqrt(budget)
    return (tolerance + 1) / audit_rate(budget, tolerance, confidence)


def choose_tolerance(budget: int, confidence: float, chances: NDArray[np.float64]) -> int:
    """The tolerance expected to avoid most calls, given each row's chance of error in the walk's order.

    A bad forecast costs savings, and never the guarantee.
    """
    errors = np.cumsum(chances)

    def avoided(tolerance: int) -> float:
        rate = audit_rate(budget, tolerance, confidence)
        return (1 - rate) * float(_poisson_at_most(tolerance, rate * errors).sum())

    return max(TOLERANCES, key=avoided)


def _poisson_at_most(count: int, means: NDArray[np.float64]) -> NDArray[np.float64]:
    term = np.exp(-means)
    total: NDArray[np.float64] = term.copy()
    for events in range(1, count + 1):
        term *= means / events
        total += term
    return total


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
