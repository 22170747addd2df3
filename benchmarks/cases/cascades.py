"""The calls that a cascade avoids, against BARGAIN, and how often its guarantee is missed.

TABLEVAULT_BANKING77 names a CSV file with the columns `text` and `label`. The tests' stand-in server answers
with those labels. BARGAIN gets the predictions, the order and the error budget of the cascade's own walk, and
is charged for the same training rows.
"""

import json
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from unittest import mock

import numpy as np
import pandas as pd
from measure import Result, expect, scaled, timed
from peers.environments import Peer, run_script

from tablevault import TableVault, TableVaultWarning, embed, llm
from tablevault.builders.spec import CascadeOptions
from tablevault.engine.cascade import steps
from tablevault.engine.cascade.classifier import load_libraries
from tablevault.engine.cascade.steps import State
from tablevault.engine.cascade.table import UNKNOWN, Positions, Table, row_ids
from tablevault.engine.cascade.walk import error_budget, standing
from tablevault.models.local import SMALL_MODEL, SMALL_WEIGHTS
from tablevault.values.statistics import at_most

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from model_server import ModelServer

BARGAIN = Peer("bargain", "BARGAIN", "bargain==0.1.3", 0)
TARGETS = {0.95: 72, 0.90: 82}
SEEDS = range(5)
PEER_RUNS = 3
"""For each seed."""
SKIPPED = [Result("skipped", "TABLEVAULT_BANKING77 does not name the data", math.nan, "")]


@dataclass(frozen=True)
class Outcome:
    """Shares of all rows, in percent."""

    avoided: float
    agreement: float
    peer_avoided: float
    peer_agreement: float
    cpu: float


class Banking:
    """The texts are embedded once, by the model that a cascade uses by default, and given as `features`."""

    def __init__(self, folder: Path, scale: float, server: ModelServer) -> None:
        data = pd.read_csv(os.environ["TABLEVAULT_BANKING77"])
        data = data.sample(min(len(data), scaled(len(data), scale, 1000)), random_state=0).sort_index()
        self.labels, names = pd.factorize(data["label"], sort=True)
        self.folder, self.server, self.choices, self.runs = folder, server, list(names), 0
        self.tv = TableVault(folder / "vault", author="bench", progress=False)
        self.tv.ingest(
            "docs", pd.DataFrame({"id": range(len(data)), "text": list(data["text"])}), primary_key="id"
        )
        vector = embed("<<docs.text[self.key]>>", model=f"local/{SMALL_MODEL}", weights=SMALL_WEIGHTS)
        with timed() as self.embedding:
            self.tv.build("vectors", rows="docs", columns={"vector": vector})
        load_libraries()  # so that its import is not timed

    def run(self, labels: np.ndarray, agreement: float, seed: int, rows: np.ndarray) -> Outcome:
        self.server.requests.clear()
        self.server.answer = lambda request: {
            "answer": self.choices[labels[int(re.match(r"\d+", request.prompt)[0])]]
        }
        recipe = llm(
            "<<docs.id[self.key]>>: <<docs.text[self.key]>>",
            model="openai/stand-in",
            base_url=self.server.url,
            choices=self.choices,
            cascade={"agreement": agreement, "seed": seed, "features": "<<vectors.vector[self.key]>>"},
        )
        self.runs += 1
        table, where = (
            f"run{self.runs}",
            None if len(rows) == len(labels) else f"id in {tuple(rows.tolist())}",
        )
        with _watched() as seen:
            self.tv.build(table, rows="docs", where=where, columns={"label": recipe})
        cells = self.tv.get_dataframe(table)
        ids, asked = cells["id"].to_numpy(), len(self.server.requests)
        expect("rows asked or predicted", asked + len(self.tv.get_marks(table)), len(rows))
        wrong = int((cells["label"] != np.array(self.choices)[labels[ids]]).sum())
        (walk,) = seen.state.walks
        task = {
            "predicted": walk.predicted.tolist(),
            "answers": labels[ids[seen.table.find(walk.ids)]].tolist(),
            "target": 1 - walk.budget / len(walk.ids),
            "delta": 0.05,
            "seeds": [seed * PEER_RUNS + run for run in range(PEER_RUNS)],
        }
        (self.folder / "task.json").write_text(json.dumps(task))
        run_script(BARGAIN, self.folder, "on_bargain.py")
        peer = json.loads((self.folder / "result.json").read_text())
        return Outcome(
            avoided=100 * (1 - asked / len(rows)),
            agreement=100 * (1 - wrong / len(rows)),
            peer_avoided=100 * (len(walk.ids) - mean(run["asked"] for run in peer)) / len(rows),
            peer_agreement=100 * (1 - max(run["wrong"] for run in peer) / len(rows)),
            cpu=seen.cpu,
        )


@dataclass
class _Seen:
    state: State | None = None
    table: Table | None = None
    cpu: float = 0.0


@contextmanager
def _watched() -> Iterator[_Seen]:
    """Time the method's own steps inside a build, and keep its last state."""
    seen = _Seen()

    def advance(state: State, table: Table, options: CascadeOptions) -> tuple[State, Positions]:
        with timed() as span:
            state, rows = steps.advance(state, table, options)
        seen.state, seen.table, seen.cpu = state, table, seen.cpu + span.cpu
        return state, rows

    with mock.patch("tablevault.engine.cascade.running.advance", advance), warnings.catch_warnings():
        warnings.simplefilter("ignore", TableVaultWarning)  # each of 77 labels is rare
        yield seen


def _results(name: str, run: Callable[[float, int], Outcome], *, has_targets: bool) -> Iterator[Result]:
    for agreement, target in TARGETS.items():
        runs, work = [run(agreement, seed) for seed in SEEDS], f"{name}, at {agreement:.2f}"
        ours, theirs = mean(each.avoided for each in runs), mean(each.peer_avoided for each in runs)
        shares = ", ".join(f"{each.avoided:.1f}" for each in runs)
        measured = f"{shares}; least agreement {min(each.agreement for each in runs):.1f}%"
        yield Result(f"{work}: calls avoided", measured, ours, "%", at_least=target if has_targets else None)
        least = min(each.peer_agreement for each in runs)
        measured = f"{ours:.1f}% against {theirs:.1f}%, whose least agreement was {least:.1f}%"
        yield Result(f"{work}: against BARGAIN", measured, ours / theirs, at_least=1 if has_targets else None)
        if has_targets:
            yield Result(
                f"{work}: the classifier's CPU time",
                "without embedding",
                mean(each.cpu for each in runs),
                " s",
            )


def cascade(folder: Path, scale: float) -> list[Result]:
    if "TABLEVAULT_BANKING77" not in os.environ:
        return SKIPPED
    with ModelServer() as server:
        data = Banking(folder, scale, server)
        rows = np.arange(len(data.labels))
        results = _results(
            f"{len(rows):,} rows", lambda *terms: data.run(data.labels, *terms, rows), has_targets=True
        )
        return [*results, Result("embedding those rows: CPU time", SMALL_MODEL, data.embedding.cpu, " s")]


def cascade_limits(folder: Path, scale: float) -> list[Result]:
    if "TABLEVAULT_BANKING77" not in os.environ:
        return SKIPPED
    with ModelServer() as server:
        data = Banking(folder, scale, server)
        size = len(data.labels)

        def small(agreement: float, seed: int) -> Outcome:
            rows = np.random.default_rng([seed, 1]).choice(size, 1000, replace=False)
            return data.run(data.labels, agreement, seed, rows)

        def noisy(agreement: float, seed: int) -> Outcome:
            draw, labels = np.random.default_rng([seed, 1]), data.labels.copy()
            labels[draw.choice(size, size // 10, replace=False)] = draw.integers(
                len(data.choices), size=size // 10
            )
            return data.run(labels, agreement, seed, np.arange(size))

        return [
            *_results("1,000 rows", small, has_targets=False),
            *_results("10% of labels random", noisy, has_targets=False),
        ]


def _finish(
    state: State, vectors: np.ndarray, answers: np.ndarray, seed: int, labels: np.ndarray, later: np.ndarray
) -> tuple[State, int]:
    """Run a cascade at 0.95 with no vault, filling in `answers`. Gives its state and its wrong cells.

    The model answers with `labels` during training, and with `later` otherwise.
    """
    ids = row_ids(b"%d" % row for row in range(len(answers)))
    while True:
        table = Table(ids, vectors.__getitem__, answers.copy(), answers.copy(), [])
        state, rows = steps.advance(state, table, CascadeOptions(agreement=0.95, seed=seed))
        if not len(rows):
            break
        answers[rows] = (labels if state.training.rounds else later)[rows]
    return state, sum(
        int((walk.predicted[places] != later[table.find(walk.ids[places])]).sum())
        for walk, places in standing(state.walks, table)
    )


def cascade_appends(folder: Path, scale: float) -> list[Result]:
    """The rows are shuffled. Of all 13,083, the first build has 7,083, and each of 30 appends has 200."""
    if "TABLEVAULT_BANKING77" not in os.environ:
        return SKIPPED
    with ModelServer() as server:
        data = Banking(folder, scale, server)
    all_vectors = np.stack(data.tv.get_dataframe("vectors")["vector"]).astype(np.float32)
    size, avoided, agreements = len(data.labels), [], []
    daily = size * 200 // 13_083
    for seed in SEEDS:
        order = np.random.default_rng(seed).permutation(size)
        vectors, labels = all_vectors[order], data.labels[order]
        state, answers, asked = State(), np.full(size, UNKNOWN, np.int32), []
        for rows in range(size - 30 * daily, size + 1, daily):
            state, wrong = _finish(state, vectors, answers[:rows], seed, labels, labels)
            asked.append(int((answers != UNKNOWN).sum()))
            agreements.append(100 * (1 - wrong / rows))
        avoided.append(100 * (1 - (asked[-1] - asked[0]) / (30 * daily)))
    measured = f"{', '.join(f'{each:.1f}' for each in avoided)}; least agreement {min(agreements):.1f}%"
    return [Result(f"30 appends of {daily} rows: calls avoided", measured, mean(avoided), "%")]


def cascade_bound(folder: Path, scale: float) -> list[Result]:
    """Whole cascades on 1,000 made-up rows, with no vault. The bound is tight, so chance is allowed for."""
    runs, size = scaled(1000, scale), 1000
    truth = np.random.default_rng(0).integers(2, size=size)
    noise = np.random.default_rng(1).normal(size=(size, 4)).astype(np.float32)
    clear = np.eye(2, dtype=np.float32)[truth]
    most = next(count for count in range(runs) if at_most(count, runs, 0.05) >= 0.99)

    def is_missed(vectors: np.ndarray, after_training: np.ndarray, seed: int) -> bool:
        _, wrong = _finish(State(), vectors, np.full(size, UNKNOWN, np.int32), seed, truth, after_training)
        return wrong > error_budget(0.95, size)

    def result(name: str, vectors: np.ndarray, after_training: np.ndarray) -> Result:
        misses = sum(is_missed(vectors, after_training, seed) for seed in range(runs))
        measured = f"{misses} of {runs:,} seeds, at 95% confidence"
        return Result(f"misses with {name}", measured, 100 * misses / runs, "%", at_most=100 * most / runs)

    return [
        result("a useless classifier", noise, truth),
        result("one that is sure and always wrong", clear, 1 - truth),
    ]
