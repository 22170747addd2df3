"""Pace the requests to one endpoint, across all the builders and threads of this process that use it."""

import random
import threading
import time
from weakref import WeakValueDictionary

from tablevault.builders.context import CallError, wait
from tablevault.errors import warn
from tablevault.models.refusals import Refusal

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 60.0
_RECHECK = 0.25
_LONGEST_SILENT_WAIT = 30.0
_LONGEST_WAIT = 3600.0


class RateLimiter:
    """Requests are spread evenly over the minute, as providers also enforce limits over shorter spans."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocked_until = self._next_request = self._next_tokens = 0.0
        self.backoffs = 0
        """Backoffs since the last answer."""

    def acquire(
        self, tokens: int, requests_per_minute: float | None, tokens_per_minute: float | None
    ) -> None:
        """Wait for this request's turn. A pause or a stop ends the wait, by raising `Halted`."""
        while True:
            with self._lock:
                now = time.monotonic()
                due = max(
                    self._blocked_until,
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

    def adjust_tokens(self, tokens: int, tokens_per_minute: float) -> None:
        """Account for a request that used `tokens` more than its estimate (fewer, if negative)."""
        with self._lock:
            self._next_tokens += 60 * tokens / tokens_per_minute

    @property
    def seconds_blocked(self) -> float:
        return max(self._blocked_until - time.monotonic(), 0.0)

    def block_for(self, seconds: float | None) -> None:
        """Block all requests for `seconds`, or with None for an exponential backoff."""
        with self._lock:
            now = time.monotonic()
            if seconds is None:
                if now < self._blocked_until:  # calls that were in flight together count once
                    return
                seconds = backoff(self.backoffs)
                self.backoffs += 1
            self._blocked_until = max(self._blocked_until, now + seconds)


def handle_refusal(refusal: Refusal, already_waiting: float = 0.0) -> CallError | None:
    """Check a refusal's `Retry-After`. If it is too long to wait, return an error that pauses the run.

    Otherwise return None, with a warning if it adds a long wait to the current one, `already_waiting`.
    """
    seconds = refusal.retry_after or 0.0
    if seconds > _LONGEST_WAIT:
        return CallError(f"{refusal} It asks for a wait of {seconds / 3600:,.1f} hours.", "pause")
    if seconds - already_waiting > _LONGEST_SILENT_WAIT:
        warn(f"{refusal} Waiting {seconds:,.0f} s, as it asks.")
    return None


def backoff(backoffs: int) -> float:
    return min(_FIRST_BACKOFF * 2.0 ** min(backoffs, 16), _LONGEST_BACKOFF) * random.uniform(0.5, 1)


# A server's limits span vaults and operations. A limiter lasts only while some execution holds it.
_LIMITERS: WeakValueDictionary[str, RateLimiter] = WeakValueDictionary()
_LOCK = threading.Lock()


def limiter_for(url: str) -> RateLimiter:
    with _LOCK:
        return _LIMITERS.setdefault(url, RateLimiter())
