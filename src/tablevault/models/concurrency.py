"""How many requests to keep in flight: more until the server pushes back, and then fewer.

A server pushes back by refusing requests, or by queueing them. A queue shows in the latency, which then
grows in step with the requests in flight. So the limit changes in rounds, and each round's latency is
compared with that of the round before. Answers that are merely long slow both rounds alike.
"""

import math
import sys
import time

_FEWEST_IN_A_ROUND = 4
_QUEUEING = 0.7
"""Latency grows as a power of the requests in flight: 0 where they run side by side, and 1 in a queue."""
_FIRST_STEP, _LATER_STEP = 2.0, 1.25


def most_connections() -> int:
    """Half of the files that this process may have open."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit // 2


class Concurrency:
    """Its owner locks it, and adds to `in_flight`."""

    def __init__(self, first: int, most: int, *, is_fixed: bool) -> None:
        self.limit, self.in_flight = first, 0
        self._most, self._is_fixed = min(most, most_connections()), is_fixed
        self._step, self._has_fallen = _FIRST_STEP, False
        self._before: tuple[float, float] | None = None
        """The mean load and latency of the last round."""
        self._start_round(first)

    def _start_round(self, limit: int) -> None:
        self.limit, self._since = limit, time.monotonic()
        self._loads: list[int] = []
        self._seconds = 0.0

    def finish(self, start: float, load: int, latency: float | None, *, is_overloaded: bool) -> None:
        """Count a request that was sent at `start` as one of `load`. `latency` is None if it says nothing."""
        self.in_flight -= 1
        if self._is_fixed or start < self._since:  # it says nothing about the present limit
            return
        if is_overloaded:
            self._step, self._before = _LATER_STEP, None
            self._start_round(max(self.limit // 2, 1))
        elif latency:
            self._loads.append(load)
            self._seconds += latency
            if len(self._loads) >= max(self.limit, _FEWEST_IN_A_ROUND):
                self._start_round(self._next_limit())

    def _next_limit(self) -> int:
        load, latency = sum(self._loads) / len(self._loads), self._seconds / len(self._loads)
        before, self._before = self._before, (load, latency)
        change = math.log(load / before[0]) if before else 0.0
        if before and abs(change) > 0.1 and math.log(latency / before[1]) / change > _QUEUEING:
            self._has_fallen = True
            return max(int(self.limit / self._step), 1)
        if self._has_fallen:  # so the best limit is near
            self._step = _LATER_STEP
        if max(self._loads) < self.limit:  # a rate limit or the cap holds the requests back
            return self.limit
        return min(math.ceil(self.limit * self._step), self._most)
