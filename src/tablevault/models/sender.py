"""Send one builder's requests: rate-limited, recorded, and with a backoff after a refusal."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tablevault.builders.context import CallError, record_detail, report_usage, wait
from tablevault.builders.spec import Setup
from tablevault.models.endpoint import Endpoint
from tablevault.models.limits import RateLimiter, backoff, handle_refusal, limiter_for
from tablevault.models.prices import Usage
from tablevault.models.refusals import Refusal, Unreachable, WebPage
from tablevault.models.spec import ModelSpec

_MOST_BACKOFFS = 10
"""Backoffs in a row, about four minutes of them, after which the run pauses."""


class _RetryState(threading.local):
    """The retries of the current row. A row's retries all run on one thread, so this is thread-local."""

    failures = 0
    delay = 0.0


class Sender:
    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        self._spec = spec
        self.endpoint = spec.new_endpoint()
        self._limiter = limiter_for(spec.address.url or spec.provider)
        self._retry = _RetryState()
        self.has_answered = False
        setup.cleanup.callback(self._close)

    def _close(self) -> None:
        self.endpoint.close()
        self._limiter = (
            RateLimiter()
        )  # a traceback may keep this object, and must not keep the shared limiter

    def send(self, request: Callable[[Endpoint], dict[str, Any]], tokens: int) -> dict[str, Any]:
        """The server's reply. `tokens` is what the request is expected to use. Raises `CallError`."""
        spec, retry = self._spec, self._retry
        self.endpoint.connect()
        delay, retry.delay = retry.delay, 0.0
        wait(delay)
        self._limiter.acquire(tokens, spec.requests_per_minute, spec.tokens_per_minute)
        start = time.monotonic()
        try:
            reply = request(self.endpoint)
        except Refusal as refusal:
            error = self._error_for(refusal)
            record_refusal(refusal)
            self.used(Usage(0), tokens)
            raise error from None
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
            if pause := handle_refusal(refusal, self._limiter.seconds_blocked):
                return pause
            self._limiter.block_for(refusal.retry_after)
            if self._limiter.backoffs > _MOST_BACKOFFS:
                return CallError(f"{refusal} It has refused every request for minutes.", "pause")
        elif refusal.then == "retry" and retry.failures < self._spec.retries:
            retry.delay = backoff(retry.failures)
            retry.failures += 1
        elif isinstance(refusal, Unreachable) and not self.has_answered:  # so it is not this row's fault
            return CallError(f"{refusal}. Check base_url, and that the server is running.", "fail_run")
        elif isinstance(refusal, WebPage) and not self.has_answered:
            return CallError(str(refusal), "fail_run")
        else:
            retry.failures = 0
        return refusal


def record_refusal(refusal: Refusal) -> None:
    """A refused request is not billed. What an unanswered one cost cannot be known."""
    record_detail(status=refusal.status, reply=refusal.body)
    if refusal.status is not None:
        report_usage(0.0)
