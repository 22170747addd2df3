"""A labelling job on made-up vectors, whose true labels the stand-in server gives."""

import re

import numpy as np
import pandas as pd

from tablevault import llm

CHOICES = ["red", "green", "blue"]
_DRAW = np.random.default_rng(0)
TRUTH = _DRAW.integers(3, size=2000)
VECTORS = (np.eye(6)[TRUTH] + _DRAW.normal(0, 0.3, (2000, 6))).astype(np.float32)
PROMPT = "Which colour? <<docs.text[self.key]>>"
FEATURES = "<<docs.vector[self.key]>>"
PRICE = {"input": 1000, "output": 0}


def row_of(request):
    return int(re.search(r"item (\d+)", request.prompt)[1])


def truthfully(request):
    return {"answer": CHOICES[TRUTH[row_of(request)]]}


def docs(rows):
    rows = list(rows)
    return pd.DataFrame(
        {"id": rows, "text": [f"item {row:04}" for row in rows], "vector": list(VECTORS[rows])}
    )


class Labelling:
    def __init__(self, tv, server):
        self.tv, self.server = tv, server
        server.answer = truthfully
        server.requests.clear()

    def ingest(self, rows):
        self.tv.ingest("docs", rows if isinstance(rows, pd.DataFrame) else docs(rows), primary_key="id")

    def fields(self, agreement=0.9, **fields):
        cascade = agreement and {"agreement": agreement, "features": FEATURES}
        given = {"prompt": PROMPT, "model": "openai/mock", "choices": CHOICES, "cascade": cascade}
        return given | {"base_url": self.server.url, "price": PRICE, "retries": 0} | fields

    def build(self, agreement=0.9, column="colour", options=None, **fields):
        columns = {column: llm(**self.fields(agreement, **fields))}
        return self.tv.get_process(self.tv.build("out", rows="docs", columns=columns, **options or {}))

    def plan(self, agreement=0.9, **fields):
        self.build(agreement, options={"execute": False}, **fields)
        return self.tv.plan("out")

    def asked(self):
        """The rows that were asked since the last look, in order of their ids. None may be asked twice."""
        rows = sorted(map(row_of, self.server.requests))
        self.server.requests.clear()
        assert len(set(rows)) == len(rows)
        return rows

    def cells(self, instance=None, column="colour"):
        frame = self.tv.get_dataframe("out", instance)
        return dict(zip(frame["id"].astype(int), frame[column], strict=True))

    def marked(self, state="predicted", instance=None):
        """The note of each such cell, by its row's id."""
        marks, ids = self.tv.get_marks("out", instance), self.tv.get_dataframe("out", instance)["id"]
        return {int(ids[each.row]): each.note for each in marks.itertuples() if each.state == state}

    def wrong(self):
        return [row for row, cell in self.cells().items() if cell != CHOICES[TRUTH[row]]]
