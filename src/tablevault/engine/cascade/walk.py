"""The audited walk: go down the predictions, surest first, until too many audits disagree.

Each prediction is audited with probability p, and none stands after disagreement number c + 1. More than
E wrong predictions get through only if at most c of the first E + 1 + c wrong ones were audited. That is
made as likely as the risk allowed, and nothing needs to be assumed about the classifier.
Here E is the `budget`, c the `tolerance` and p the `rate`.

A table's walks are one sequence. The first sets p, and those of later rows go on with the same p and the
same count of disagreements, while E and c follow the table's size. So the risk is taken only once.

A walk's predictions and draws are fixed when it starts. A row that is drawn for audit goes to the model
wherever the walk stops, so all audits can be asked at once, and answered in any order.
"""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.spec import CascadeOptions
from tablevault.engine.cascade.table import UNKNOWN, Flags, Floats, Ids, Labels, Positions, Table
from tablevault.values.records import Record
from tablevault.values.statistics import at_most, upper_bound

TOLERANCES = (2, 3, 5, 8, 12, 20, 30, 50)
_ROUNDING = 1 + 1e-9
"""A rate is set to meet the risk exactly, and another machine may round the sum differently."""


def complement(share: float) -> Fraction:
    """One minus a share as it was written: in floating point, 1 - 0.9 is less than 0.1."""
    return 1 - Fraction(str(share))


def error_budget(agreement: float, rows: int) -> int:
    """How many of the rows may differ from the model's answer."""
    return math.floor(complement(agreement) * rows)


@lru_cache(maxsize=256)
def audit_rate(budget: int, tolerance: int, confidence: float) -> float:
    """The least share to audit for the budget to hold with that confidence."""
    return upper_bound(tolerance, budget + 1 + tolerance, 1 - confidence)


@lru_cache(maxsize=256)
def table_tolerance(rate: float, rows: int, options: CascadeOptions) -> int:
    """The most disagreements that a table's walks may pass together. It is -1 if no prediction may stand."""
    budget, risk = error_budget(options.agreement, rows), (1 - options.confidence) * _ROUNDING
    return bisect(range(rows), risk, key=lambda count: at_most(count, budget + 1 + count, rate)) - 1


def passable_errors(budget: int, confidence: float) -> float:
    """About how many wrong predictions a walk can pass before it stops."""
    tolerance = math.isqrt(budget)
    return (tolerance + 1) / audit_rate(budget, tolerance, confidence)


def choose_tolerance(budget: int, confidence: float, errors: NDArray[np.float64]) -> int:
    """The tolerance expected to avoid most calls, given the errors forecast up to each place of the walk.

    A bad forecast costs savings, and never the guarantee.
    """
    from scipy.special import pdtr  # the Poisson distribution function

    def avoided(tolerance: int) -> float:
        rate = audit_rate(budget, tolerance, confidence)
        return (1 - rate) * float(pdtr(tolerance, rate * errors).sum())

    return max(TOLERANCES, key=avoided)


class Walk(Record, frozen=True, eq=False):
    ids: Ids
    """In the walk's order, as are `predicted` and `confidences`."""
    predicted: Labels
    confidences: Floats
    trained_on: Ids
    """The rows whose answers and corrections trained the classifier that predicted."""
    agreement: float
    confidence: float
    budget: int
    """The whole table's when the walk started, as are `agreement` and `confidence`."""
    tolerance: int
    """What the earlier walks had left. It falls if the table's does, and at -1 no prediction stands."""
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
        found = table.answers_of(self.ids[self.audits])
        answers = np.where(self.answers == UNKNOWN, found, self.answers)
        return self if np.array_equal(answers, self.answers) else self.but(answers=answers)

    @property
    def disagrees(self) -> Flags:
        """For each audit. One with no answer disagrees, whether it failed or can no longer be asked.

        That can only stop the walk sooner than the real answer would, so the bound holds even if the
        calls that fail are those that the classifier gets wrong, and still holds if a retry replaces it.
        """
        return np.asarray(self.answers != self.predicted[self.audits])

    def stop(self, *, hopeful: bool = False) -> int:
        """How many places the walk covers. With `hopeful`, the audits that have no answer yet agree."""
        places = self.audits[self.disagrees & (self.answers != UNKNOWN) if hopeful else self.disagrees]
        stops = np.concatenate([[0], places + 1, [len(self.ids)]])
        return int(stops[min(self.tolerance, len(places)) + 1])

    def counted_audits(self) -> tuple[Labels, Labels]:
        """The predictions and the answers, up to the stop."""
        is_counted = self.audits < self.stop()
        return self.predicted[self.audits[is_counted]], self.answers[is_counted]

    @property
    def disagreements(self) -> int:
        """Up to the stop."""
        return min(int(self.disagrees.sum()), self.tolerance + 1)

    def kept(self) -> NDArray[np.intp]:
        """The places whose predictions stand."""
        is_kept = np.arange(len(self.ids)) < self.stop()
        is_kept[self.audits] = False
        return np.flatnonzero(is_kept)


def within(walks: Sequence[Walk], tolerance: int) -> Iterator[Walk]:
    """The walks, cut short so that together they pass no more disagreements than this."""
    for walk in walks:
        yield walk.but(tolerance=tolerance) if tolerance < walk.tolerance else walk
        tolerance = max(-1, tolerance - walk.disagreements)


def standing(walks: Sequence[Walk], table: Table) -> Iterator[tuple[Walk, Positions]]:
    """Each walk, with the places whose predictions are cells of the table."""
    is_open = np.append(table.is_open, False)
    for walk in walks:
        rows = table.find(walk.ids[places := walk.kept()])
        yield walk, places[is_open[rows]]
        is_open[rows] = False
