"""What is guaranteed over a table whose predictions come from several walks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from tablevault.engine.cascade.bound import complement, error_budget
from tablevault.engine.cascade.table import Settings, Table
from tablevault.engine.cascade.walk import Walk, standing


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
