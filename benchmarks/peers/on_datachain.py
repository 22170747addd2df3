"""The row workload in DataChain: map a typed function over a saved dataset, and save the result."""

from collections.abc import Iterable

import datachain as dc
import pandas as pd


def count(text: str) -> int:
    return text.count("a")


def load(table: str, docs: pd.DataFrame) -> None:
    dc.read_pandas(docs).save(table)


def compute(table: str) -> None:
    # `parallel` would shorten the wait, but only add to the CPU time that is compared.
    dc.read_dataset(table).map(answer=count).select("id", "answer").save(f"{table}_counts")


def read(table: str) -> Iterable[tuple[int, int]]:
    return dc.read_dataset(f"{table}_counts").to_list("id", "answer")
