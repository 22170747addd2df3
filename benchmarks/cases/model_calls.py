"""Model requests per CPU second, against OpenAI's SDK, Curator and bare aiohttp."""

import asyncio
import json
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import pandas as pd
import workload
from measure import Result, expect, scaled, timed
from peers.environments import Peer, run_script
from peers.fast_server import MODEL, fast_server

CURATOR = Peer("curator", "Curator", "bespokelabs-curator", 5_000, has_loopback=True)
IN_FLIGHT = (64, 1_000)
REPEATS = 3


def llm(folder: Path, scale: float) -> list[Result]:
    os.environ["OPENAI_API_KEY"] = "benchmark"  # so that a real key goes nowhere
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    docs = workload.documents(scaled(CURATOR.rows, scale))
    count, results = len(docs), []
    version, curator_seconds = _curator(folder / "curator", docs)
    with fast_server() as url:
        for client in (_tablevault, _sdk, _aiohttp):
            client(folder / "warm-up", url, docs.head(10), 2)
        for in_flight, curator in zip(IN_FLIGHT, curator_seconds, strict=True):
            # The fast clients take a few seconds, in which a busy machine's speed varies more.
            ours, bare = (
                median(client(folder / f"{in_flight}-{n}", url, docs, in_flight) for n in range(REPEATS))
                for client in (_tablevault, _aiohttp)
            )
            sdk = _sdk(folder, url, docs, in_flight)
            others = (
                ("OpenAI's SDK", sdk, 4),
                (f"Curator {version}", curator, 5),
                ("bare aiohttp", bare, None),
            )
            for name, seconds, target in others:
                work = f"{count:,} requests, {in_flight:,} in flight, against {name}"
                measured = f"{count / ours:,.0f} against {count / seconds:,.0f} requests per CPU second"
                results.append(Result(work, measured, seconds / ours, at_least=target))
    return results


def _wanted(docs: pd.DataFrame) -> list[str]:
    return [str(answer) for answer in workload.answers(docs)]


def _body(text: str) -> dict:
    return {"model": MODEL, "messages": [{"role": "user", "content": text}]}


def _tablevault(path: Path, url: str, docs: pd.DataFrame, in_flight: int) -> float:
    tv = workload.new_vault(path, docs)
    fields = {"model": f"openai/{MODEL}", "base_url": url, "prompt": workload.KEYED, "nthreads": in_flight}
    workload.draft(tv, "labels", answer={"builder_type": "LLMBuilder", **fields})
    with timed() as span:
        tv.execute_instance("labels")
    on_record = tv.sql("select count(*) as n from _calls where requested_model is not null")["n"][0]
    expect("calls on record", on_record, len(docs))
    workload.check(tv, "labels", _wanted(docs))
    return span.cpu


def _sdk(path: Path, url: str, docs: pd.DataFrame, in_flight: int) -> float:
    import openai

    def ask(text: str) -> str | None:
        return client.chat.completions.create(**_body(text)).choices[0].message.content

    with openai.OpenAI(base_url=url) as client, timed() as span, ThreadPoolExecutor(in_flight) as pool:
        found = list(pool.map(ask, docs["text"].tolist()))
    expect("answers of the SDK", found, _wanted(docs))
    return span.cpu


def _aiohttp(path: Path, url: str, docs: pd.DataFrame, in_flight: int) -> float:
    import aiohttp

    async def ask(session: aiohttp.ClientSession, turns: asyncio.Semaphore, text: str) -> str:
        async with turns, session.post(f"{url}/chat/completions", json=_body(text)) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    async def ask_all() -> list[str]:
        turns = asyncio.Semaphore(in_flight)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(ask(session, turns, text) for text in docs["text"].tolist()))

    with timed() as span:
        found = asyncio.run(ask_all())
    expect("answers of aiohttp", found, _wanted(docs))
    return span.cpu


def _curator(folder: Path, docs: pd.DataFrame) -> tuple[str, list[float]]:
    """Its version, and its CPU seconds at each number in flight."""
    folder.mkdir()
    (folder / "task.json").write_text(json.dumps({"texts": docs["text"].tolist(), "in_flight": IN_FLIGHT}))
    run_script(CURATOR, folder, "on_curator.py")
    version, runs = json.loads((folder / "result.json").read_text())
    for _, found in runs:
        expect("answers of Curator", found, _wanted(docs))
    return version, [seconds for seconds, _ in runs]
