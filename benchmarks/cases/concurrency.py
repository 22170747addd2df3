"""Many calls at once, against the barest way to make them."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import workload
from measure import Result, Span, expect, scaled, timed

DELAY = 0.05
MODEL = "gpt-4o-mini"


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


def _serve(parent: Connection) -> None:
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from model_server import ModelServer

    with ModelServer(lambda request: str(request.prompt.count("a")), delay=DELAY) as server:
        parent.send(server.url)
        while parent.recv():
            parent.send(len(server.requests))
            server.requests.clear()


@contextmanager
def _model_server() -> Iterator[tuple[str, Callable[[], int]]]:
    """Its address, and a function that gives the requests since it was last called.

    It has its own process, so that it does not share the client's interpreter lock.
    """
    near, far = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=_serve, args=(far,), daemon=True)
    server.start()
    far.close()

    def requests() -> int:
        near.send(True)
        return int(near.recv())

    try:
        yield near.recv(), requests
    finally:
        server.kill()
        server.join()


def llm(folder: Path, scale: float) -> list[Result]:
    os.environ["OPENAI_API_KEY"] = "benchmark"  # so that a real key goes nowhere
    with _model_server() as (url, requests):
        _ask(folder / "warm-up", url, requests, 2, 2)
        return [_ask(folder / f"vault-{n}", url, requests, scaled(100 * n, scale, n), n) for n in (16, 64)]


def _ask(path: Path, url: str, requests: Callable[[], int], count: int, threads: int) -> Result:
    import openai

    docs = workload.documents(count)
    wanted = [str(answer) for answer in workload.answers(docs)]
    with openai.OpenAI(base_url=url) as client:

        def ask(text: str) -> str | None:
            reply = client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": text}])
            return reply.choices[0].message.content

        bare = _bare(ask, docs["text"].tolist(), threads, wanted)
    expect("requests of the bare SDK", requests(), count)

    tv = workload.new_vault(path, docs)
    fields = {"model": f"openai/{MODEL}", "base_url": url, "prompt": workload.KEYED, "nthreads": threads}
    workload.draft(tv, "labels", answer={"builder_type": "LLMBuilder", **fields})
    with timed() as span:
        tv.execute_instance("labels")
    expect("requests", requests(), count)
    workload.check(tv, "labels", wanted)
    return _ratio(f"{count:,} requests of 50 ms, {threads} in flight, against the bare SDK", span, bare, 1.15)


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
