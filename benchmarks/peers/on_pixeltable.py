"""The row workload in Pixeltable: a computed column on the table that holds the texts."""

import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd
import pixeltable as pxt
import psutil


@pxt.udf
def count(text: str) -> int:
    return text.count("a")


def load(table: str, docs: pd.DataFrame) -> None:
    pxt.create_table(table, source=docs)


def compute(table: str) -> None:
    docs = pxt.get_table(table)
    docs.add_computed_column(answer=count(docs.text))


def read(table: str) -> Iterable[tuple[int, int]]:
    docs = pxt.get_table(table)
    return [(row["id"], row["answer"]) for row in docs.select(docs.id, docs.answer).collect()]


def servers() -> list[psutil.Process]:
    """The Postgres that Pixeltable started for this run's own home folder."""
    lock = Path(os.environ["PIXELTABLE_HOME"], "pgdata", "postmaster.pid")
    return [psutil.Process(int(lock.read_text().split()[0]))] if lock.exists() else []
