"""The arithmetic of the audited walk.

Each prediction is audited with probability p, and the walk stops at disagreement number c + 1. More than
E wrong predictions get through only if at most c of the first E + 1 + c wrong ones were audited. So p is
set to make that as likely as the risk allowed, and nothing needs to be assumed about the classifier.
Here E is the `budget`, c the `tolerance` and p the `rate`.
"""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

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
