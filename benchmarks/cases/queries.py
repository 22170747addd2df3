"""A join and a group as tables, against DuckDB alone, from and to Parquet."""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measure import Result, expect, scaled, timed

from tablevault import TableVault

_TRIES = 3


def join(folder: Path, scale: float) -> list[Result]:
    ours = "select id, text, amount, name from facts join parties using (party)"
    bare = (
        "select id, text, amount, name, f.file_row_number, p.file_row_number from {facts} f "
        "join {parties} p using (party) order by id"
    )
    return _compare(folder, scale, "a join", ours, bare)


def group(folder: Path, scale: float) -> list[Result]:
    ours = "select party, count(*) as n, sum(amount) as total, list(text) as texts from facts group by party"
    bare = (
        "select party, count(*) as n, sum(amount) as total, list(text order by id) as texts, "
        "list(file_row_number order by id) from {facts} group by party order by party"
    )
    return _compare(folder, scale, "a group", ours, bare)


def _compare(folder: Path, scale: float, what: str, ours: str, bare: str) -> list[Result]:
    count = scaled(1_000_000, scale, least=1000)
    small, _ = _best(folder / "small", count // 10, ours, bare)
    built, alone = _best(folder / "large", count, ours, bare)
    return [
        Result(
            f"{what} over {count:,} rows, with its commit, against DuckDB alone",
            f"{built:.2f} s against {alone:.2f} s",
            built / alone,
            at_most=5,
        ),
        Result(
            f"time, from {count // 10:,} to {count:,} rows",
            f"{small:.2f} s, then {built:.2f} s",
            built / small,
            at_most=12,
        ),
    ]


def _best(folder: Path, count: int, ours: str, bare: str) -> tuple[float, float]:
    """The least of a few times, for a build and for DuckDB alone."""
    dice, parties = np.random.default_rng(0), max(count // 100, 1)
    ids = dice.permutation(count)
    facts = {
        "id": ids,
        "party": dice.integers(parties, size=count),
        "amount": dice.integers(1000, size=count),
        "text": [f"promise number {each}" for each in ids],
    }
    tables = {
        "facts": facts,
        "parties": {"party": range(parties), "name": [f"party {n}" for n in range(parties)]},
    }
    tv, files = TableVault(folder / "vault", "bench", progress=False), {}
    for name, columns in tables.items():
        tv.ingest(name, table := pa.table(columns), primary_key=table.column_names[0])
        pq.write_table(table, path := folder / f"{name}.parquet")
        files[name] = f"read_parquet('{path}', file_row_number=true)"
    built, alone = [], []
    for turn in range(_TRIES):
        with timed() as span:
            tv.build(f"made{turn}", rows=ours)
        built.append(span.seconds)
        made = tv.get_arrow(f"made{turn}")
        tv.delete_table(f"made{turn}")  # or the next try would find its files stored already
        with timed() as span, duckdb.connect() as connection:
            connection.execute(f"copy ({bare.format(**files)}) to '{folder / 'out.parquet'}'")
        alone.append(span.seconds)
    wanted = pq.read_table(folder / "out.parquet")
    for name in made.column_names:
        expect(name, made[name].to_pylist(), wanted[name].to_pylist())
    return min(built), min(alone)
