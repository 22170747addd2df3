"""Statistics of counts."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

_TAIL = 0.025
_BAD_LUCK = 0.001


def at_most(count: int, trials: int, chance: float) -> float:
    """The probability of `count` successes or fewer."""
    if count >= trials or chance <= 0:
        return 1.0
    if chance >= 1:
        return 0.0
    successes = np.arange(count + 1)
    ways = np.concatenate([[0.0], np.cumsum(np.log(trials - successes[:-1]) - np.log(successes[1:]))])
    logs = ways + successes * np.log(chance) + (trials - successes) * np.log1p(-chance)
    return min(1.0, float(np.exp(logs).sum()))


def is_too_few(count: int, trials: int, chance: float) -> bool:
    """Whether so few successes are more than bad luck."""
    return at_most(count, trials, chance) < _BAD_LUCK


@lru_cache(maxsize=4096)
def interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% Clopper-Pearson interval of a share."""
    return 1 - upper_bound(trials - successes, trials, _TAIL), upper_bound(successes, trials, _TAIL)


def upper_bound(successes: int, trials: int, risk: float) -> float:
    """The least chance of success, rounded up, at which so few successes are no likelier than `risk`."""
    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if at_most(successes, trials, middle) > risk else (low, middle)
    return high


def mcnemar(wins: int, losses: int) -> float:
    """The exact two-sided p-value for two ways being equally good, from the cases where only one is right."""
    return min(1.0, 2 * at_most(min(wins, losses), wins + losses, 0.5))


def stratified(groups: Sequence[tuple[int, int, int, float]]) -> tuple[float, float, float]:
    """A share of all rows, and the ends of its 95% interval, from a random sample that falls into groups.

    Each group is its rows, those in the sample, the successes among those, and a guess for want of any.
    The groups' exact intervals are joined by MOVER, as a normal approximation fails for rare successes.
    """
    total, share, below, above = sum(each[0] for each in groups), 0.0, 0.0, 0.0
    for rows, trials, successes, guess in groups:
        seen, (low, high) = successes / trials if trials else guess, interval(successes, trials)
        weight = rows * max(rows - trials, 0) / total**2  # the sampled rows themselves are known
        share += seen * rows / total
        below += weight * (seen - low) ** 2
        above += weight * (high - seen) ** 2
    return share, share - below**0.5, share + above**0.5
