"""Many calls at once, against the barest way to make them."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import workload
from measure import Result, Span, expect, scaled, timed

DELAY = 0.05


def _bare(function: Callable[[str], Any], texts: list[str], threads: int, wanted: list[Any]) -> Span:
    with timed() as span, ThreadPoolExecutor(threads) as pool:
        found = list(pool.map(function, texts))
    expect("answers of the bare pool", found, wanted)
    return span


def _ratio(work: str, ours: Span, bare: Span, target: float) -> Result:
    measured = f"{ours.seconds:.2f} s against {bare.seconds:.2f} s"
    return Result(work, measured, ours.seconds / bare.seconds, at_most=target)


def waiting(folder: Path, scale: float) -> list[Result]:
    def count_slowly(text: str) -> int:
        time.sleep(DELAY)
        return text.count("a")

    docs = workload.documents(scaled(6_400, scale))
    wanted = workload.answers(docs)
    workload.warm_up(folder)
    tv = workload.new_vault(folder / "vault", docs)
    bare = _bare(count_slowly, docs["text"].tolist(), 64, wanted)
    results = []
    for table, function in (("threads", "count_slowly"), ("async", "count_later")):
        workload.draft(tv, table, answer=workload.column(function, nthreads=64, seconds=DELAY))
        span = workload.execute(tv, table, len(docs))
        workload.check(tv, table, wanted)
        work = f"{len(docs):,} calls of 50 ms, 64 in flight, {table}, against a thread pool"
        results.append(_ratio(work, span, bare, 1.05))
    return results


def processes(folder: Path, scale: float) -> list[Result]:
    docs = workload.documents(scaled(400, scale, 10))
    workload.warm_up(folder)
    seconds = []
    for executor, workers in ((None, 1), ("processes", 2)):
        tv = workload.new_vault(folder / f"vault-{workers}", docs)
        workload.draft(tv, "counts", answer=workload.column("count_hard", nthreads=workers, rounds=5_000))
        with timed() as span:
            operation = tv.execute_instance("counts", executor=executor)
        # The counter does not see into other processes.
        expect("calls on record", tv.get_process(operation).computed, len(docs))
        workload.check(tv, "counts", workload.answers(docs))
        seconds.append(span.seconds)
    work = f"{len(docs):,} CPU-bound calls, speed-up of two processes"
    return [
        Result(work, f"{seconds[1]:.2f} s against {seconds[0]:.2f} s", seconds[0] / seconds[1], at_least=1.7)
    ]
