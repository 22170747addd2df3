"""The calls that a cascade avoids, against BARGAIN: python benchmarks/cascade.py banking77.csv.gz

The file has the columns `text` and `label`, and its labels play the model. BARGAIN gets the predictions,
the order and the error budget of the cascade's own walk, and is charged for the same training rows.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from measure import Result, expect, timed
from peers.environments import Peer, run_script

from tablevault.cascade.bound import complement, error_budget
from tablevault.cascade.classifier import require_extra
from tablevault.cascade.state import State
from tablevault.cascade.steps import Ask, advance
from tablevault.cascade.table import Settings, Table
from tablevault.models.local import Encoder, ModelLocation

BARGAIN = Peer("bargain", "BARGAIN", "bargain==0.1.3", 0)
MODEL = "Xenova/all-MiniLM-L6-v2"
TARGETS = {0.95: 72, 0.90: 82}
SEEDS = range(5)
PEER_RUNS = 3
"""For each seed."""


@dataclass(frozen=True)
class Outcome:
    """Shares of all rows, in percent."""

    avoided: float
    agreement: float
    peer_avoided: float
    peer_agreement: float
    cpu: float


def embed(texts: list[str], cache: Path | None) -> np.ndarray:
    if cache is not None and cache.exists():
        return np.load(cache)
    encoder = Encoder(ModelLocation(MODEL, None, "."), None, None)
    encoder.load()
    vectors = np.stack([encoder.encode(text)[0] for text in texts])
    if cache is not None:
        np.save(cache, vectors)
    return vectors


def run_once(vectors: np.ndarray, labels: np.ndarray, settings: Settings) -> Outcome:
    size, choices = len(labels), int(labels.max()) + 1
    keys, answers, state = [b"%d" % row for row in range(size)], {}, State()
    entropy = np.random.default_rng([settings.seed, 0]).bytes(16)
    with timed() as span:
        while True:
            table = Table(keys, choices, vectors.__getitem__, answers)
            step = advance(state, table, settings, entropy)
            state = step.state
            if not isinstance(step, Ask):
                break
            answers = answers | {row: int(labels[row]) for row in step.rows.tolist()}
    (result,), (walk,) = step.result.walks, state.walks
    expect("rows asked or predicted", sorted([*answers, *result.rows.tolist()]), list(range(size)))
    wrong = int((result.labels != labels[result.rows]).sum())
    task = {
        "predicted": walk.predicted.tolist(),
        "answers": labels[table.find(walk.ids)].tolist(),
        "target": 1 - error_budget(settings.agreement, size) / len(walk.ids),
        "delta": float(complement(settings.confidence)),
        "seeds": [settings.seed * PEER_RUNS + run for run in range(PEER_RUNS)],
    }
    with tempfile.TemporaryDirectory(prefix="tv-bench-") as folder:
        Path(folder, "task.json").write_text(json.dumps(task))
        run_script(BARGAIN, Path(folder), "on_bargain.py")
        peer = json.loads(Path(folder, "result.json").read_text())
    return Outcome(
        avoided=100 * (1 - len(answers) / size),
        agreement=100 * (1 - wrong / size),
        peer_avoided=100 * (len(walk.ids) - mean(run["asked"] for run in peer)) / size,
        peer_agreement=100 * (1 - max(run["wrong"] for run in peer) / size),
        cpu=span.cpu,
    )


def variant(name: str, vectors: np.ndarray, labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    draw = np.random.default_rng([seed, 1])
    if name == "1,000 rows":
        rows = draw.choice(len(labels), 1000, replace=False)
        return vectors[rows], labels[rows]
    if name == "10% of labels random":
        rows, noisy = draw.choice(len(labels), len(labels) // 10, replace=False), labels.copy()
        noisy[rows] = draw.integers(labels.max() + 1, size=len(rows))
        return vectors, noisy
    return vectors, labels


def measure(vectors: np.ndarray, labels: np.ndarray) -> Iterator[Result]:
    require_extra()  # so that its import is not timed
    for name in ("all rows", "1,000 rows", "10% of labels random"):
        for agreement, target in TARGETS.items():
            runs = [
                run_once(*variant(name, vectors, labels, seed), Settings(agreement, seed=seed))
                for seed in SEEDS
            ]
            ours, theirs = mean(run.avoided for run in runs), mean(run.peer_avoided for run in runs)
            work, has_target = f"{name}, at {agreement:.2f}", name == "all rows"
            each = ", ".join(f"{run.avoided:.1f}" for run in runs)
            measured = f"{each}; least agreement {min(run.agreement for run in runs):.2f}%"
            yield Result(
                f"calls avoided, {work}", measured, ours, "%", at_least=target if has_target else None
            )
            least = min(run.peer_agreement for run in runs)
            measured = f"{ours:.1f}% against {theirs:.1f}%, whose least agreement was {least:.2f}%"
            yield Result(
                f"against BARGAIN, {work}", measured, ours / theirs, at_least=1 if has_target else None
            )
            yield Result(f"CPU time, {work}", "without embedding", mean(run.cpu for run in runs), " s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--vectors", type=Path, help="a .npy file that keeps this data's vectors between runs"
    )
    options = parser.parse_args()
    data = pd.read_csv(options.data)
    vectors = embed(data["text"].tolist(), options.vectors)
    expect("vectors", len(vectors), len(data))
    print("| work | measured | result | target | met |\n" + "| --- " * 5 + "|")
    for result in measure(vectors, pd.factorize(data["label"], sort=True)[0]):
        print(f"| {' | '.join(result.cells())} |", flush=True)


if __name__ == "__main__":
    main()
