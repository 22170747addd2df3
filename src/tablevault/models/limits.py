"""Pace the requests to one endpoint, across all the builders and threads of this process that use it."""

import random
import threading
import time
from weakref import WeakValueDictionary

from tablevault.builders.context import wait

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 60.0
_RECHECK = 0.25


class Gate:
    """Requests are spread evenly over the minute, as providers also enforce limits over shorter spans."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed_until = self._next_request = self._next_tokens = 0.0
        self.strikes = 0
        """Backoffs since the last answer."""

    def enter(self, tokens: int, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        """Wait for this request's turn. A halt ends the wait, and the call."""
        while True:
            with self._lock:
                now = time.monotonic()
                due = max(
                    self._closed_until,
                    self._next_request if requests_per_minute else 0.0,
                    self._next_tokens if tokens_per_minute else 0.0,
                )
                if due <= now:
                    if requests_per_minute:
                        self._next_request = now + 60 / requests_per_minute
                    if tokens_per_minute:
                        self._next_tokens = now + 60 * tokens / tokens_per_minute
                    return
            wait(min(due - now, _RECHECK))

    def correct(self, tokens: int, tokens_per_minute: float) -> None:
        """A request used this many tokens more, or fewer, than it entered with."""
        with self._lock:
            self._next_tokens += 60 * tokens / tokens_per_minute

    def close_for(self, seconds: float | None) -> None:
        """Let nothing through for as long as the server asked, or with None for a growing time."""
        with self._lock:
            now = time.monotonic()
            if seconds is None:
                if now < self._closed_until:  # calls that were in flight together count once
                    return
                seconds = backoff(self.strikes)
                self.strikes += 1
            self._closed_until = max(self._closed_until, now + seconds)


def backoff(strikes: int) -> float:
    return min(_FIRST_BACKOFF * 2.0 ** min(strikes, 16), _LONGEST_BACKOFF) * random.uniform(0.5, 1)


# A server's limits span vaults and operations. A gate lasts only while some execution holds it.
_GATES: WeakValueDictionary[str, Gate] = WeakValueDictionary()
_LOCK = threading.Lock()


def gate_of(url: str) -> Gate:
    with _LOCK:
        return _GATES.setdefault(url, Gate())
