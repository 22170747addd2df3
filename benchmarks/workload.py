"""The row workload: count one letter in each of many 200-character texts."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from counter import Calls
from measure import Span, expect, timed

from tablevault import TableVault

LENGTH = 200
GROUP = 4
KEYED = "<<docs.text[id::<<self.id[index]>>]>>"

MODULE = """
import asyncio
import os
import time

from counter import tick


def count(text):
    tick()
    return text.count("a")


def count_all(text):
    tick()
    return "".join(text.tolist()).count("a")


def count_slowly(text, seconds):
    time.sleep(seconds)
    return count(text)


async def count_later(text, seconds):
    await asyncio.sleep(seconds)
    return count(text)


def count_hard(text, rounds):
    total = 0
    for _ in range(rounds):
        for letter in text:
            total += letter == "a"
    return total // rounds


def count_plus(text, more):
    return count(text) + more


def shout(text):
    tick()
    return text.upper()


def save(text, name, folder):
    tick()
    with open(os.path.join(folder, f"{name}.txt"), "w") as file:
        file.write(text)
    return f"{name}.txt"
"""


def documents(rows: int, seed: int = 0) -> pd.DataFrame:
    """The columns `id`, `group` and `text`. Ids are shuffled, so that none is its position."""
    random = np.random.default_rng(seed)
    letters = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz     ", np.uint8)
    data = letters[random.integers(len(letters), size=rows * LENGTH, dtype=np.uint8)]
    offsets = np.arange(rows + 1, dtype=np.int64) * LENGTH
    texts = pa.LargeStringArray.from_buffers(rows, pa.py_buffer(offsets), pa.py_buffer(data))
    ids = random.permutation(rows)
    return pa.table({"id": ids, "group": ids // GROUP, "text": texts}).to_pandas()


def answers(docs: pd.DataFrame) -> list[int]:
    return [text.count("a") for text in docs["text"].tolist()]


def open_vault(path: Path) -> TableVault:
    return TableVault(path, author="benchmark", progress=False)


def new_vault(path: Path, docs: pd.DataFrame) -> TableVault:
    tv = open_vault(path)
    tv.create_code_module("work", text=MODULE)
    write(tv, "docs", docs)
    return tv


def write(tv: TableVault, table: str, frame: pd.DataFrame) -> None:
    if table not in tv.get_tables():
        tv.create_table(table)
    tv.create_instance(table, external=True)
    tv.write_instance(frame, table, primary_key="id")


def column(function: str, text: str = KEYED, nthreads: int | None = None, **arguments: Any) -> dict[str, Any]:
    fields = {"builder_type": "ColumnBuilder", "code_module": "work", "python_function": function}
    return {
        **fields,
        "arguments": {"text": text, **arguments},
        **({"nthreads": nthreads} if nthreads else {}),
    }


def draft(tv: TableVault, table: str, index: tuple[str, ...] = ("id",), **columns: dict[str, Any]) -> None:
    """Open a draft with the documents' `index` columns, and a builder for each of `columns`."""
    builders = {name: {**fields, "changed_columns": [name]} for name, fields in columns.items()}
    builders["index"] = {
        "builder_type": "IndexBuilder",
        "changed_columns": index,
        "primary_key": ["id"],
        "code_module": "table_generation",
        "python_function": "create_data_table_from_table",
        "arguments": {"df": f"<<docs.{{{','.join(index)}}}>>"},
    }
    tv.create_table(table, exist_ok=True)
    tv.create_instance(table)
    for name, fields in builders.items():
        tv.create_builder_file(table, name, text=json.dumps(fields))


def execute(tv: TableVault, table: str, calls: int) -> Span:
    """Time a whole execution, from planning to the commit, which must make just so many calls."""
    made = Calls()
    with timed() as span:
        tv.execute_instance(table)
    expect(f"calls for {table}", made.total(), calls)
    return span


def check(tv: TableVault, table: str, wanted: list[Any]) -> None:
    expect(f"cells of {table}", tv.get_arrow(table, columns="answer")["answer"].to_pylist(), wanted)


def warm_up(folder: Path) -> None:
    """Load what is imported on first use, which is no part of any tool's speed."""
    tv = new_vault(folder / "warm-up", documents(10))
    draft(tv, "counts", answer=column("count"))
    execute(tv, "counts", 10)
    tv.get_dataframe("counts")
