"""What a recorded call inside a function costs, to make and to replay."""

import os
from pathlib import Path
from statistics import median

import workload
from measure import Result, expect, scaled, timed
from peers.fast_server import MODEL, fast_server

from tablevault import Recipe, TableVault, call, llm

IN_FLIGHT, STEPS_A_ROW, REPEATS = 64, 10, 3
MODULE = """
from tablevault import ask, ask_async

def plain(text, fields):
    return ask(text, **fields)

async def awaited(text, fields):
    return await ask_async(text, **fields)

def many(text, fields, count, edit):
    return {ask(text, **fields) for _ in range(count)}.pop()
"""


def steps(folder: Path, scale: float) -> list[Result]:
    os.environ["OPENAI_API_KEY"] = "benchmark"  # so that a real key goes nowhere
    count, results = scaled(5_000, scale), []
    with fast_server() as url:
        fields = {"model": f"openai/{MODEL}", "base_url": url}
        columns = {
            "`llm`": llm("{text}", **fields),
            "`ask`": call("asking.plain", fields=fields),
            "`ask_async`": call("asking.awaited", fields=fields),
        }
        _build(_vault(folder / "warm-up", 10), columns["`ask`"], 10)
        # In turns, so that a drift in the machine's speed falls on all alike.
        rounds = [
            [
                _build(_vault(folder / f"{n}-{m}", count), each, count)
                for m, each in enumerate(columns.values())
            ]
            for n in range(REPEATS)
        ]
        base, *others = map(median, zip(*rounds, strict=True))
        for name, cpu in zip(list(columns)[1:], others, strict=True):
            work = f"{count:,} rows of a function that only calls {name}, against `llm`"
            results.append(Result(work, f"{cpu:.2f} against {base:.2f} CPU seconds", cpu / base, at_most=1.3))

        total = scaled(100_000, scale)
        tv = _vault(folder / "replay", total // STEPS_A_ROW)
        made, replayed = (
            _build(tv, call("asking.many", fields=fields, count=STEPS_A_ROW, edit=edit), total)
            for edit in (0, 1)
        )
    measured = f"{replayed:.2f} against {made:.2f} CPU seconds to make them"
    return [*results, Result(f"replay {total:,} steps", measured, 100 * replayed / made, "%", at_most=10)]


def _vault(path: Path, rows: int) -> TableVault:
    tv = workload.new_vault(path, workload.documents(rows))
    tv.create_code_module("asking", text=MODULE)
    return tv


def _build(tv: TableVault, column: Recipe, requests: int) -> float:
    with timed() as span:
        tv.build("labels", rows="docs", columns={"answer": column.options(nthreads=IN_FLIGHT)})
    on_record = tv.sql("select count(*) as n from _calls where requested_model is not null")["n"][0]
    expect("requests on record", on_record, requests)
    workload.check(tv, "labels", [str(each) for each in workload.answers(tv.get_dataframe("docs"))])
    return span.cpu
