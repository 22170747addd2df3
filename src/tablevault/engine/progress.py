"""Count a run's calls: those made so far, or in a plan those that would be."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from tablevault.store.records import Tally

Bound = Literal["at most", "at least"]


def weakest(*bounds: Bound | None) -> Bound | None:
    """Of a count that rests on counts with these bounds. One that may be too low spoils every upper bound."""
    return "at least" if "at least" in bounds else "at most" if "at most" in bounds else None


_SUMMED = ("computed", "reused", "failed", "total", "cost", "unpriced")


@dataclass
class Demand:
    """The calls that one builder needs, as a plan reports them."""

    make: int = 0
    reuse: int = 0
    waiting: int = 0
    """Among `make`: calls whose inputs are not made yet."""
    new_rows: int = 0
    corrected: int = 0
    blank: int = 0
    skipped: int = 0
    predicted: int = 0
    fewest: int | None = None
    """With a cascade, for which `make` is the most calls that it can be."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    cautions: tuple[str, ...] = ()


class RunProgress:
    """Other threads read `tally` while the run goes on."""

    def __init__(self) -> None:
        self.demands: dict[str, Demand] = {}
        """By builder. Only a plan fills in all of them."""
        self.rows_bound: Bound | None = None
        """In a plan, where the rows depend on cells that are not made yet: how their count errs."""
        self._expected: dict[str, int] = {}
        """The calls of each builder that has not begun to count for itself."""
        self._state: tuple[Tally, Callable[[], Tally]] = (Tally(), Tally)

    def expect(self, calls: dict[str, int]) -> None:
        """Count the builders to come in the total, once the rows are known."""
        self._expected = calls

    def follow(self, current: Callable[[], Tally]) -> None:
        """`current` gives the counts of the builder that is running."""
        self._state = (self._state[0], current)

    def add(self, more: Tally) -> None:
        """Count what lies outside the running builder's own counts."""
        self._state = (added(self._state[0], more), self._state[1])

    @contextmanager
    def waiting(self, builder: str, other: str) -> Iterator[None]:
        """Show that the run waits for another operation."""
        before = self._state[1]
        self.follow(lambda: Tally(builder=builder, waiting_for=other))
        try:
            yield
        finally:
            self.follow(before)

    def finish_builder(self, name: str) -> None:
        self._expected = {each: count for each, count in self._expected.items() if each != name}
        self._state = (added(self._state[0], self._state[1]()), Tally)

    def tally(self) -> Tally:
        finished, current = self._state
        now = current()
        coming = (count for name, count in self._expected.items() if name != now.builder or now.waiting_for)
        return added(finished, now.but(total=now.total + sum(coming)))


def added(before: Tally, now: Tally) -> Tally:
    return now.but(**{name: getattr(before, name) + getattr(now, name) for name in _SUMMED})
