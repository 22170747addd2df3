"""Logistic regression on unit vectors, kept as plain arrays. Only fitting needs scikit-learn."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tablevault.engine.cascade.table import Floats, Labels
from tablevault.errors import ArgumentError, TableVaultError

_INVERSE_PENALTY = 30
_MOST_ITERATIONS = 200


@dataclass(frozen=True, eq=False)
class Predictions:
    labels: Labels
    confidences: Floats
    """The classifier's own probability for the label. It is not calibrated."""
    margins: Floats
    """The log ratio of the two highest probabilities, which ranks rows better."""


@dataclass(frozen=True, eq=False)
class Classifier:
    labels: Labels
    """Those that it has seen, in ascending order."""
    weights: Floats
    """A row for each label, whose last number is the intercept."""

    def predict(self, vectors: Floats) -> Predictions:
        vectors = _unit(vectors, self)
        # Unlike a matrix product, this gives a row the same scores whatever the rows and threads around it.
        scores = np.einsum("rd,ld->rl", vectors, self.weights[:, :-1]) + self.weights[:, -1]
        labels = self.labels[scores.argmax(axis=1)]
        scores -= scores.max(axis=1, keepdims=True)
        second = np.partition(scores, -2, axis=1)[:, -2] if len(self.labels) > 1 else scores[:, 0]
        return Predictions(labels, 1 / np.exp(scores).sum(axis=1), np.abs(second))


def fit(vectors: Floats, labels: Labels, start: Classifier | None = None) -> Classifier:
    """Train on at least one row. Starting from an earlier classifier saves time."""
    vectors, seen = _unit(vectors, start), np.unique(labels)
    weights = np.zeros((len(seen), vectors.shape[1] + 1), np.float32)
    if len(seen) == 1:
        return Classifier(seen, weights)
    if start is not None:
        weights[np.isin(seen, start.labels)] = start.weights[np.isin(start.labels, seen)]
    if len(seen) == 2:  # scikit-learn keeps only the difference of the two rows
        weights = weights[1:] - weights[:1]
    with regression(C=_INVERSE_PENALTY, warm_start=True) as model:
        model.coef_, model.intercept_ = weights[:, :-1], weights[:, -1]
        model.fit(vectors, labels)
    weights = np.column_stack([model.coef_, model.intercept_]).astype(np.float32)
    return Classifier(seen, np.vstack([-weights, weights]) / 2 if len(seen) == 2 else weights)


def require_extra() -> None:
    """Raise `TableVaultError` if a classifier could not be trained."""
    _libraries()


@contextmanager
def regression(**options: Any) -> Iterator[Any]:
    """A `LogisticRegression` to fit on one thread, which takes least CPU time at these sizes."""
    model, threads = _libraries()
    with threads.limit(limits=1), warnings.catch_warnings():
        # It warns of labels seen once and of stopping early. Neither can harm the guarantee.
        warnings.simplefilter("ignore", UserWarning)
        yield model(max_iter=_MOST_ITERATIONS, **options)


@cache
def _libraries() -> tuple[Any, Any]:
    try:
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import ThreadpoolController
    except ImportError:
        raise TableVaultError(
            'a cascade needs the extra "cascade": run pip install ".[cascade]" in a clone of TableVault'
        ) from None
    return LogisticRegression, ThreadpoolController()


def _unit(vectors: Floats, classifier: Classifier | None) -> Floats:
    vectors = np.ascontiguousarray(vectors, np.float32)
    if vectors.ndim != 2 or not vectors.shape[1] or not np.isfinite(vectors).all():
        raise ArgumentError("a cascade's features must be vectors of one length, with only finite numbers")
    if classifier is not None and (width := classifier.weights.shape[1] - 1) != vectors.shape[1]:
        raise ArgumentError(
            f"a cascade's classifier was trained on vectors of length {width}, not {vectors.shape[1]}"
        )
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, np.float32(1)), np.float32)
