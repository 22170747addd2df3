"""Run transfers side by side, and add up their progress."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeVar

OnProgress = Callable[[int, int], object]
"""Takes the bytes done and the bytes in all. It is called from any thread, one call at a time."""

_WORKERS = 8
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Meter:
    """The progress of one transfer. Once stopped, it ends each thread that reports to it."""

    def __init__(self, total: int, report: OnProgress | None) -> None:
        self._done, self._total, self._report = 0, total, report
        self._lock, self._is_stopped = threading.Lock(), False

    def add(self, count: int) -> None:
        """A negative count takes back the bytes of a try that failed."""
        if self._is_stopped:
            raise CancelledError
        with self._lock:
            self._done += count
            if self._report:
                self._report(min(self._done, self._total), self._total)

    def stop(self) -> None:
        self._is_stopped = True


def in_parallel(
    work: Callable[[_Item], _Result], items: Iterable[_Item], meter: Meter | None = None
) -> Iterator[_Result]:
    """The results in order, with only a few held at once. No thread outlives an error."""
    running: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(_WORKERS, "tablevault-remote") as pool:
        try:
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) >= 4 * _WORKERS:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except BaseException:
            if meter:
                meter.stop()
            pool.shutdown(cancel_futures=True)
            raise


def for_each(work: Callable[[_Item], object], items: Iterable[_Item], meter: Meter | None = None) -> None:
    deque(in_parallel(work, items, meter), maxlen=0)
