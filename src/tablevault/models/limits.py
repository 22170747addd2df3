"""Pace the requests to one endpoint, across all the builders and threads of this process that use it."""

import random
import threading
import time
import warnings
from weakref import WeakValueDictionary

from tablevault.builders.context import CallError, wait
from tablevault.errors import TableVaultWarning
from tablevault.models.refusals import Refusal

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 60.0
_RECHECK = 0.25
_LONGEST_SILENT_WAIT = 30.0
_LONGEST_WAIT = 3600.0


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

    @property
    def seconds_closed(self) -> float:
        return max(self._closed_until - time.monotonic(), 0.0)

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


def handle_refusal(refusal: Refusal, already: float = 0.0) -> CallError | None:
    """Warn of a long `Retry-After`, beyond what is `already` being waited. A very long one gives a pause."""
    seconds = refusal.retry_after or 0.0
    if seconds > _LONGEST_WAIT:
        return CallError(f"{refusal} It asks for a wait of {seconds / 3600:,.1f} hours.", "pause")
    if seconds - already > _LONGEST_SILENT_WAIT:
        warnings.warn(f"{refusal} Waiting {seconds:,.0f} s, as it asks.", TableVaultWarning, stacklevel=2)
    return None


def backoff(strikes: int) -> float:
    return min(_FIRST_BACKOFF * 2.0 ** min(strikes, 16), _LONGEST_BACKOFF) * random.uniform(0.5, 1)


# A server's limits span vaults and operations. A gate lasts only while some execution holds it.
_GATES: WeakValueDictionary[str, Gate] = WeakValueDictionary()
_LOCK = threading.Lock()


def gate_of(url: str) -> Gate:
    with _LOCK:
        return _GATES.setdefault(url, Gate())
