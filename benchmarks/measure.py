"""Clocks, fresh processes, and the lines of the report."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Result:
    work: str
    measured: str
    """The figures that `value` comes from."""
    value: float
    unit: str = "×"
    at_most: float | None = None
    at_least: float | None = None

    def cells(self) -> tuple[str, ...]:
        if self.at_most is not None:
            target, is_met = f"≤ {self.at_most:g}{self.unit}", self.value <= self.at_most
        elif self.at_least is not None:
            target, is_met = f"≥ {self.at_least:g}{self.unit}", self.value >= self.at_least
        else:
            target, is_met = "", False
        value = f"{self.value:,.{2 if self.value < 100 else 0}f}{self.unit}"
        return self.work, self.measured, value, target, target and ("yes" if is_met else "**no**")


@dataclass
class Span:
    seconds: float = 0.0
    cpu: float = 0.0
    """Of all this process's threads, and of the children that it has waited for."""


def _cpu() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextmanager
def timed() -> Iterator[Span]:
    span, cpu, start = Span(), _cpu(), time.perf_counter()
    yield span
    span.seconds, span.cpu = time.perf_counter() - start, _cpu() - cpu


def peak_memory() -> int:
    """This process's largest resident size so far, in bytes."""
    if sys.platform == "linux":  # there, ru_maxrss starts from the parent's size
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def in_fresh_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def scaled(size: int, scale: float, least: int = 100) -> int:
    return max(least, round(size * scale))


def expect(what: str, found: object, wanted: object) -> None:
    """A time counts only if the work was done, and done right."""
    if found != wanted:
        raise AssertionError(f"{what}: expected {str(wanted)[:200]}, found {str(found)[:200]}")
