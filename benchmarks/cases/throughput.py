"""Rows per CPU second, against the peers and a hand-written loop."""

import hashlib
import sqlite3
from contextlib import closing
from pathlib import Path
from statistics import median

import pandas as pd
import workload
from measure import Result, expect, scaled, timed
from peers.environments import PEERS, run_peer

REPEATS = 3


def rows(folder: Path, scale: float) -> list[Result]:
    count = scaled(100_000, scale)
    docs = workload.documents(count)
    wanted = workload.answers(docs)
    workload.warm_up(folder)
    ours = count / median(_vault(folder / f"vault-{n}", docs, wanted) for n in range(REPEATS))
    loop = count / median(_sqlite_loop(folder / f"{n}.sqlite", docs, wanted) for n in range(REPEATS))

    rates = {}
    for peer in PEERS:
        given = docs[["id", "text"]].head(scaled(peer.rows, scale))
        version, cpu, found = run_peer(peer, folder / peer.name, given)
        expect(f"answers of {peer.name}", found, dict(zip(given["id"].tolist(), wanted, strict=False)))
        rates[f"{peer.title} {version}, {len(given):,} rows"] = len(given) / cpu

    def against(name: str, rate: float, target: float | None = None) -> Result:
        return Result(
            name, f"{ours:,.0f} against {rate:,.0f} rows per CPU second", ours / rate, at_least=target
        )

    return [
        against(f"{count:,} rows, against the fastest peer", max(rates.values()), 15),
        against("against a loop with one SQLite commit a row", loop, 2),
        *(against(f"against {name}", rate) for name, rate in rates.items()),
    ]


def _vault(path: Path, docs: pd.DataFrame, wanted: list[int]) -> float:
    tv = workload.new_vault(path, docs)
    workload.draft(tv, "counts", answer=workload.column("count"))
    span = workload.execute(tv, "counts", len(docs))
    workload.check(tv, "counts", wanted)
    return span.cpu


def _sqlite_loop(path: Path, docs: pd.DataFrame, wanted: list[int]) -> float:
    """What one writes to never pay twice: look the input's hash up, else call and commit."""
    texts = dict(zip(docs["id"].tolist(), docs["text"].tolist(), strict=True))
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.execute("PRAGMA synchronous=NORMAL")
        database.execute("CREATE TABLE calls (id INTEGER PRIMARY KEY, input BLOB, answer INTEGER)")
        with timed() as span:
            for key, text in texts.items():
                row = key, hashlib.sha256(text.encode()).digest()
                if not database.execute("SELECT 1 FROM calls WHERE id = ? AND input = ?", row).fetchone():
                    database.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?)", (*row, text.count("a")))
        found = dict(database.execute("SELECT id, answer FROM calls"))
    expect("answers of the loop", found, dict(zip(texts, wanted, strict=True)))
    return span.cpu
