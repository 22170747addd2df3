"""Send requests to a model: within its limits, recorded, and with a backoff after a refusal.

A `Sender` needs a running call's context and no builder. It works on any event loop, and plain code reaches
it through `builders.loop.Loop`.
"""

import math
import random
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

from tablevault.builders.context import CallError, current_call, record_detail, report_usage
from tablevault.builders.loop import wait_async
from tablevault.builders.spec import Setup
from tablevault.errors import warn
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage
from tablevault.models.refusals import Refusal
from tablevault.models.spec import ModelSpec

T = TypeVar("T")

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 60.0
_RECHECK = 0.25
_RECHECK_FOR_ROOM = 0.05
_MOST_WAITS = 100
_OVERLOADED = (None, 408, 429, 502, 503, 504, 529)
_LONGEST_SILENT_WAIT = 30.0
_LONGEST_WAIT = 3600.0

_MOST_BACKOFFS = 10
"""Backoffs in a row, about four minutes of them, after which the run pauses."""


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
    """How many requests to keep in flight: more until the server pushes back, and then fewer.

    A server pushes back by refusing requests, or by queueing them. A queue shows in the latency, which then
    grows in step with the requests in flight. So the limit changes in rounds, and each round's latency is
    compared with that of the round before. Answers that are merely long slow both rounds alike.
    The `Sender` holds a lock while it uses this, and adds to `in_flight`.
    """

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


class RateLimiter:
    """Paces the requests to one endpoint, across all the builders and threads of this process.

    Requests are spread evenly over the minute, as providers also enforce limits over shorter spans.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.blocked_until = self._next_request = self._next_tokens = 0.0
        self.backoffs = 0
        """Backoffs since the last answer."""

    def acquire(self, tokens: int, spec: ModelSpec) -> float:
        """Take a request's turn and give 0, or else give the seconds until there is one."""
        with self._lock:
            now = time.monotonic()
            request_due = self._next_request if spec.requests_per_minute else 0.0
            tokens_due = self._next_tokens if spec.tokens_per_minute else 0.0
            if (due := max(self.blocked_until, request_due, tokens_due)) > now:
                return due - now
            if spec.requests_per_minute:
                self._next_request = now + 60 / spec.requests_per_minute
            if spec.tokens_per_minute:
                self._next_tokens = now + 60 * tokens / spec.tokens_per_minute
            return 0.0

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


_RETRY: ContextVar[tuple[int, float]] = ContextVar("retry", default=(0, 0.0))
"""A call's failures in a row, and the delay before its next request. A call's retries run in one task."""


class Sender:
    def __init__(self, spec: ModelSpec, setup: Setup) -> None:
        self._spec = spec
        self.endpoint = spec.new_endpoint()
        with _LOCK:
            self._limiter = _LIMITERS.setdefault(spec.address.url or spec.provider, RateLimiter())
        first, most = spec.nthreads or spec.default_threads(), spec.nthreads or spec.most_in_flight()
        self._concurrency = concurrency = Concurrency(first, most, is_fixed=bool(spec.nthreads))
        self.has_answered = False
        setup.most_in_flight = lambda: concurrency.limit
        setup.cleanup.callback(self._close)

    def _close(self) -> None:
        self.endpoint.close()
        # A traceback may keep this object, and must not keep the shared limiter.
        self._limiter = RateLimiter()

    async def send(
        self, request: Callable[[Endpoint], Awaitable[T]], tokens: int, *, fills_cache: bool = False
    ) -> T:
        """The server's reply. `tokens` is what the request is expected to use. Raises `CallError`.

        With `fills_cache`, requests go one at a time until one is answered, so that the rest read the
        provider's prompt cache and do not all pay to write it.
        """
        failures, delay = _RETRY.get()
        await self.endpoint.connect_async()
        await wait_async(delay)
        while seconds := self._take_turn(tokens, fills_cache):
            await wait_async(min(seconds, _RECHECK))
        concurrency, start, latency, is_overloaded = self._concurrency, time.monotonic(), None, False
        load, is_warm = concurrency.in_flight, self.has_answered
        try:
            reply = await request(self.endpoint)
            latency = time.monotonic() - start if is_warm else None  # a server may first load its model
        except Refusal as refusal:
            is_overloaded = refusal.is_transient and refusal.status in _OVERLOADED
            record_refusal(refusal)
            self.used(Usage(0), tokens)
            raise self._error_for(refusal, failures) from None
        finally:
            with _LOCK:
                concurrency.finish(start, load, latency, is_overloaded=is_overloaded)
            record_detail(latency=round(time.monotonic() - start, 4))
        if failures:
            _RETRY.set((0, 0.0))
        self._limiter.backoffs = 0
        self.has_answered = True
        return reply

    def _take_turn(self, tokens: int, fills_cache: bool) -> float:
        """0 if the request may go now, and else the seconds after which to try again."""
        concurrency = self._concurrency
        with _LOCK:
            if concurrency.in_flight >= (1 if fills_cache and not self.has_answered else concurrency.limit):
                return _RECHECK_FOR_ROOM
            seconds = self._limiter.acquire(tokens, self._spec)
            if not seconds:
                concurrency.in_flight += 1
            return seconds

    def used(self, usage: Usage | None, expected: int) -> None:
        if usage and self._spec.tokens_per_minute:
            self._limiter.adjust_tokens(usage.input + usage.output - expected, self._spec.tokens_per_minute)

    def _error_for(self, refusal: Refusal, failures: int) -> CallError:
        _RETRY.set((failures, 0.0))
        if refusal.then == "wait" or (refusal.then == "retry" and refusal.retry_after is not None):
            handle_refusal(refusal, max(self._limiter.blocked_until - time.monotonic(), 0.0))
            self._limiter.block_for(refusal.retry_after)
            if self._limiter.backoffs > _MOST_BACKOFFS:
                return CallError(f"{refusal} It has refused every request for minutes.", "pause")
        elif refusal.then == "retry" and failures < self._spec.retries:
            _RETRY.set((failures + 1, backoff(failures)))
        elif refusal.wrong_address and not self.has_answered:  # so it is not this row's fault
            return CallError(refusal.wrong_address, "fail_run")
        else:
            _RETRY.set((0, 0.0))
        return refusal


async def with_retries(call: Callable[[], Awaitable[T]], retries: int) -> T:
    """Try again as the engine would, for a call that it does not retry. The `Sender` does the waiting."""
    left = {"retry": retries, "wait": _MOST_WAITS}
    while True:
        try:
            return await call()
        except CallError as error:
            if not left.get(error.then):
                raise
            left[error.then] -= 1


def record_refusal(refusal: Refusal) -> None:
    """A refused request is not billed. What an unanswered one cost cannot be known."""
    record_detail(status=refusal.status, reply=refusal.body)
    if refusal.status is not None:
        report_usage(0.0)
    elif refusal.timed_out:
        current_call("a request").report.timed_out = True
