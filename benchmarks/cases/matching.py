"""`matching.similar` over two long lists of product names."""

import random
from itertools import accumulate
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase, digits

import pandas as pd
from measure import Result, expect, peak_memory, scaled, timed

from tablevault import TableVault, call


def similar(folder: Path, scale: float) -> list[Result]:
    draw = random.Random(0)
    names = _names(draw, scaled(100_000, scale))
    sources = draw.sample(range(len(names)), scaled(20_000, scale))
    queries = [_misspelt(draw, names[source]) for source in sources]
    tv = TableVault(folder / "vault", "bench", progress=False)
    for table, texts in (("a", queries), ("b", names)):
        tv.ingest(table, pd.DataFrame({"id": range(len(texts)), "name": texts}), primary_key="id")
    near = call("matching.similar", query="<<a.name[self.key]>>", texts="<<b.name>>", values="<<b.id>>", k=10)
    with timed() as span:
        tv.build("candidates", rows="a", columns={"near": near})
    found = tv.get_dataframe("candidates")["near"]
    missed = [source for source, ids in zip(sources, found, strict=True) if source not in ids]
    expect("names that were not among their ten candidates", missed, [])
    work = f"peak memory, {len(queries):,} texts against {len(names):,}"
    measured = f"ten candidates each, in {span.cpu:.0f} CPU seconds"
    return [Result(work, measured, peak_memory() / 1e6, " MB", at_most=2000)]


def _names(draw: random.Random, count: int) -> list[str]:
    """Seven words, of which some are common and most are rare, and a model number."""
    words = ["".join(draw.choices(ascii_lowercase, k=draw.randint(3, 9))) for _ in range(5000)]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    models = ("".join(draw.choices(ascii_uppercase + digits, k=8)) for _ in range(count))
    return [
        f"{' '.join(draw.choices(words, cum_weights=weights, k=7))} {each[:3]}-{each[3:]}" for each in models
    ]


def _misspelt(draw: random.Random, name: str) -> str:
    at = draw.randrange(len(name))
    return (name[:at] + name[at + 1 :]).replace("-", "").title()
