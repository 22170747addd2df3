"""Send one builder's requests: rate-limited, recorded, and with a backoff after a refusal."""

import random
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from tablevault.builders.context import CallError, record_detail, report_usage, wait
from tablevault.builders.spec import Setup
from tablevault.errors import warn
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage
from tablevault.models.refusals import Refusal
from tablevault.models.spec import ModelSpec

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 60.0
_RECHECK = 0.25
_LONGEST_SILENT_WAIT = 30.0
_LONGEST_WAIT = 3600.0

_MOST_BACKOFFS = 10
"""Backoffs in a row, about four minutes of them, after which the run pauses."""


class RateLimiter:
    """Paces the requests to one endpoint, across all the builders and threads of this process.

    Requests are spread evenly over the minute, as providers also enforce limits over shorter spans.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.blocked_until = self._next_request = self._next_tokens = 0.0
        self.backoffs = 0
        """Backoffs since the last answer."""

    def acquire(self, tokens: int, spec: ModelSpec) -> None:
        """Wait for this request's turn. A pause or a stop ends the wait, by raising `Halted`."""
        while True:
            with self._lock:
                now = time.monotonic()
                due = max(
                    self.blocked_until,
                    self._next_request if spec.requests_per_minute else 0.0,
                    self._next_tokens if spec.tokens_per_minute else 0.0,
                )
                if due <= now:
                    if spec.requests_per_minute:
                        self._next_request = now + 60 / spec.requests_per_minute
                    if spec.tokens_per_minute:
                        self._next_tokens = now + 60 * tokens / spec.tokens_per_minute
                    return
            wait(min(due - now, _RECHECK))

    def adjust_tokens(self, tokens: int, tokens_per_minute: float) -> None:
        """Account for a request that used `tokens` more than its estimate (fewer, if negative)."""
        with self._lock:
            self._next_tokens += 60 * tokens / tokens_per_minute

    def block_for(self, seconds: float | None) -> None:
        """Block all requests for `seconds`, or with None for an exponential backoff."""
        with self._lock:
            now = time.monotonic()
            if seconds is None:
                if now < self.blocked_until:  # calls that were in flight together count once
                    return
                seconds = backoff(self.backoffs)
                self.backoffs += 1
            self.blocked_until = max(self.blocked_until, now + seconds)


def handle_refusal(refusal: Refusal, already_waiting: float = 0.0) -> None:
    """Pause the run if `Retry-After` is too long, and warn if it adds a long wait to `already_waiting`."""
    seconds = refusal.retry_after or 0.0
    if seconds > _LONGEST_WAIT:
        raise CallError(f"{refusal} It asks for a wait of {seconds / 3600:,.1f} hours.", "pause") from None
    if seconds - already_waiting > _LONGEST_SILENT_WAIT:
        warn(f"{refusal} Waiting {seconds:,.0f} s, as it asks.")


def backoff(backoffs: int) -> float:
    return min(_FIRST_BACKOFF * 2.0 ** min(backoffs, 16), _LONGEST_BACKOFF) * random.uniform(0.5, 1)


# A server's limits span vaults and operations. A limiter lasts only while some execution holds it.
_LIMITERS: WeakValueDictionary[str, RateLimiter] = WeakValueDictionary()
_LOCK = threading.Lock()


class _RetryState(threading.local):
    """The retries of the current row. A row's retries all run on one thread, so this is thread-local."""

    failures = 0
    delay = 0.0


class Sender:
    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        self._spec = spec
        self.endpoint = spec.new_endpoint()
        with _LOCK:
            self._limiter = _LIMITERS.setdefault(spec.address.url or spec.provider, RateLimiter())
        self._retry = _RetryState()
        self.has_answered = False
        setup.cleanup.callback(self._close)

    def _close(self) -> None:
        self.endpoint.close()
        # A traceback may keep this object, and must not keep the shared limiter.
        self._limiter = RateLimiter()

    def send(self, request: Callable[[Endpoint], dict[str, Any]], tokens: int) -> dict[str, Any]:
        """The server's reply. `tokens` is what the request is expected to use. Raises `CallError`."""
        retry = self._retry
        self.endpoint.connect()
        delay, retry.delay = retry.delay, 0.0
        wait(delay)
        self._limiter.acquire(tokens, self._spec)
        start = time.monotonic()
        try:
            reply = request(self.endpoint)
        except Refusal as refusal:
            record_refusal(refusal)
            self.used(Usage(0), tokens)
            raise self._error_for(refusal) from None
        finally:
            record_detail(latency=round(time.monotonic() - start, 4))
        self._limiter.backoffs = retry.failures = 0
        self.has_answered = True
        return reply

    def used(self, usage: Usage | None, expected: int) -> None:
        if usage and self._spec.tokens_per_minute:
            self._limiter.adjust_tokens(usage.input + usage.output - expected, self._spec.tokens_per_minute)

    def _error_for(self, refusal: Refusal) -> CallError:
        retry = self._retry
        if refusal.then == "wait" or (refusal.then == "retry" and refusal.retry_after is not None):
            handle_refusal(refusal, max(self._limiter.blocked_until - time.monotonic(), 0.0))
            self._limiter.block_for(refusal.retry_after)
            if self._limiter.backoffs > _MOST_BACKOFFS:
                return CallError(f"{refusal} It has refused every request for minutes.", "pause")
        elif refusal.then == "retry" and retry.failures < self._spec.retries:
            retry.delay = backoff(retry.failures)
            retry.failures += 1
        elif refusal.wrong_address and not self.has_answered:  # so it is not this row's fault
            return CallError(refusal.wrong_address, "fail_run")
        else:
            retry.failures = 0
        return refusal


def record_refusal(refusal: Refusal) -> None:
    """A refused request is not billed. What an unanswered one cost cannot be known."""
    record_detail(status=refusal.status, reply=refusal.body)
    if refusal.status is not None:
        report_usage(0.0)
