"""`max_cost`: reserve before each call, so that the cap is overshot by one call at most.

A call starts only while what is spent, plus what the calls in flight may still cost, is under the
cap. Until a builder has reported a cost, no more of its calls are in flight than have finished, and
one at first: a few calls that cost nothing do not show that the next are free.
"""

import asyncio
import threading
from collections.abc import Callable

from tablevault.builders.spec import Estimate
from tablevault.values.records import Mutable

_ROUNDING = 1e-9
_MARGIN = 2.0
"""A call with no known ceiling may cost this many times the dearest so far."""


class Budget:
    """An operation's spend and its children's. A child's calls count in every budget above it."""

    def __init__(self, cap: float | None, spent: float = 0.0, parent: "Budget | None" = None) -> None:
        self.cap = cap
        self.spent = spent
        self.reserved = 0.0
        self.in_flight = 0
        self.unknown = 0
        """Calls in flight whose cost cannot be guessed."""
        self.chain: list[Budget] = [self, *(parent.chain if parent else ())]
        self.changed: threading.Condition = parent.changed if parent else threading.Condition()

    @property
    def left(self) -> float | None:
        """USD until the nearest cap."""
        lefts = [budget.cap - budget.spent for budget in self.chain if budget.cap is not None]
        return (min(lefts) if min(lefts) > _ROUNDING else 0.0) if lefts else None

    def pay(self, cost: float) -> None:
        with self.changed:
            for budget in self.chain:
                budget.spent += cost


class Reservation(Mutable):
    budget: Budget
    amount: float | None
    held: bool = True

    def count(self, sign: int) -> None:
        for budget in self.budget.chain:
            budget.in_flight += sign
            budget.unknown += sign * (self.amount is None)
            budget.reserved += sign * (self.amount or 0.0)

    def release(self) -> None:
        with self.budget.changed:
            if self.held:
                self.held = False
                self.count(-1)
                self.budget.changed.notify_all()


class CostPredictor:
    """Learns what one builder's calls cost."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._dearest: float | None = None
        self._free_calls = 0
        self._over_estimate = 0.0
        self._first_in_line = asyncio.Lock()

    def reserve(self, estimate: Estimate | None, is_halting: Callable[[], bool]) -> Reservation | None:
        """Wait until a call may start. None at the cap, or if the run is halting."""
        budget = self._budget
        with budget.changed:
            while not self._has_room() and not is_halting():
                budget.changed.wait(0.025)
            if is_halting() or budget.left == 0:
                return None
            reservation = Reservation(budget, self._worst(estimate))
            reservation.count(1)
            return reservation

    def reserve_now(self, estimate: Estimate | None) -> Reservation | None:
        """None if the call would have to wait, or at the cap."""
        with self._budget.changed:
            return self.reserve(estimate, bool) if self._has_room() else None

    async def wait_for_room(
        self, estimate: Estimate | None, is_halting: Callable[[], bool]
    ) -> Reservation | None:
        """As `reserve`, but it does not block the event loop, where the calls in flight have to finish."""
        async with self._first_in_line:
            while True:
                with self._budget.changed:
                    if self._has_room() or is_halting():
                        return self.reserve(estimate, is_halting)
                await asyncio.sleep(0.005)

    def _has_room(self) -> bool:
        """Whether another call may start."""
        most_unknown = max(1, self._free_calls) if self._dearest is None else 1
        return all(
            budget.unknown < most_unknown and budget.spent + budget.reserved < budget.cap - _ROUNDING
            for budget in self._budget.chain
            if budget.cap is not None and budget.in_flight
        )

    def _worst(self, estimate: Estimate | None) -> float | None:
        if self._dearest is None:
            return None
        if estimate and estimate.ceiling is not None:
            return max(estimate.ceiling, self._dearest)
        return _MARGIN * max(self._dearest, self._over_estimate * (estimate.cost or 0.0) if estimate else 0.0)

    def learn(self, cost: float, estimate: Estimate | None) -> None:
        with self._budget.changed:
            if not cost:
                self._free_calls += 1
                return
            self._dearest = max(self._dearest or 0.0, cost)
            if estimate and estimate.cost:
                self._over_estimate = max(self._over_estimate, cost / estimate.cost)
