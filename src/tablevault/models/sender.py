"""Send one builder's requests: each in its turn, recorded, and with a backoff after a refusal."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tablevault.builders.context import CallError, record_detail, report_usage, wait
from tablevault.builders.spec import Setup
from tablevault.models.endpoint import Endpoint
from tablevault.models.limits import Gate, backoff, gate_of, handle_refusal
from tablevault.models.prices import Usage
from tablevault.models.refusals import Refusal, Unreachable
from tablevault.models.spec import ModelSpec

_MOST_STRIKES = 10
"""Backoffs in a row, about four minutes of them, after which the run pauses."""


class _Streak(threading.local):
    """A thread makes its row's retries one after another, so this is that row's history."""

    failures = 0
    delay = 0.0


class Sender:
    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        self._spec = spec
        self.endpoint = Endpoint(spec.address, spec.timeout)
        self._gate = gate_of(spec.address.url)
        self._streak = _Streak()
        self._has_answered = False
        setup.cleanup.callback(self._close)

    def _close(self) -> None:
        self.endpoint.close()
        self._gate = Gate()  # a traceback may keep this object, and must not keep the shared gate

    def send(self, request: Callable[[Endpoint], dict[str, Any]], tokens: int) -> dict[str, Any]:
        """The server's reply. `tokens` is what the request is expected to use. Raises `CallError`."""
        spec, streak = self._spec, self._streak
        self.endpoint.connect()
        delay, streak.delay = streak.delay, 0.0
        wait(delay)
        self._gate.enter(tokens, spec.requests_per_minute, spec.tokens_per_minute)
        start = time.monotonic()
        try:
            reply = request(self.endpoint)
        except Refusal as refusal:
            error = self._after(refusal)
            record_refusal(refusal)
            self.used(Usage(0), tokens)
            raise error from None
        finally:
            record_detail(latency=round(time.monotonic() - start, 4))
        self._gate.strikes = streak.failures = 0
        self._has_answered = True
        return reply

    def used(self, usage: Usage | None, expected: int) -> None:
        if usage and self._spec.tokens_per_minute:
            self._gate.correct(usage.input + usage.output - expected, self._spec.tokens_per_minute)

    def _after(self, refusal: Refusal) -> CallError:
        streak = self._streak
        if refusal.then == "wait" or (refusal.then == "retry" and refusal.retry_after is not None):
            if pause := handle_refusal(refusal, self._gate.seconds_closed):
                return pause
            self._gate.close_for(refusal.retry_after)
            if self._gate.strikes > _MOST_STRIKES:
                return CallError(f"{refusal} It has refused every request for minutes.", "pause")
        elif refusal.then == "retry" and streak.failures < self._spec.retries:
            streak.delay = backoff(streak.failures)
            streak.failures += 1
        elif isinstance(refusal, Unreachable) and not self._has_answered:  # so it is not this row's fault
            return CallError(f"{refusal}. Check base_url, and that the server is running.", "fail_run")
        else:
            streak.failures = 0
        return refusal


def record_refusal(refusal: Refusal) -> None:
    """A refused request is not billed. What an unanswered one cost cannot be known."""
    record_detail(status=refusal.status, reply=refusal.body)
    if refusal.status is not None:
        report_usage(0.0)
