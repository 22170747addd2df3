"""Train a classifier on answers bought in rounds, and forecast its errors. This affects only the savings.

It is a logistic regression on unit vectors, kept as plain arrays. Only fitting needs scikit-learn.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tablevault.engine.cascade.table import UNKNOWN, Floats, Ids, Labels, Positions, Table, draws, row_ids
from tablevault.errors import TableVaultError
from tablevault.values.records import Record

_INVERSE_PENALTY = 30
_MOST_ITERATIONS = 200
_ROUND_SHARE, _LEAST_ROUND = 0.02, 20
_UNSURE_SHARE = 0.75
_MOST_SHARE = 0.4
_TRIALS_KEPT = 3
_WORTHWHILE_GROWTH = 0.5
_ROWS_AT_ONCE = 20_000


class Predictions(NamedTuple):
    labels: Labels
    confidences: Floats
    """The classifier's own probability for the label. It is not calibrated."""
    margins: Floats
    """The log ratio of the two highest probabilities, which ranks rows better."""


class Classifier(Record, frozen=True, eq=False):
    labels: Labels
    """The labels that it has seen, in ascending order."""
    weights: Floats
    """A row for each label, whose last number is the intercept."""

    def predict(self, vectors: Floats) -> Predictions:
        vectors = _unit(vectors)
        # Unlike a matrix product, this gives a row the same scores whatever the rows and threads around it.
        scores = np.einsum("rd,ld->rl", vectors, self.weights[:, :-1]) + self.weights[:, -1]
        labels = self.labels[scores.argmax(axis=1)]
        scores -= scores.max(axis=1, keepdims=True)
        second = np.partition(scores, -2, axis=1)[:, -2] if len(self.labels) > 1 else scores[:, 0]
        return Predictions(labels, 1 / np.exp(scores).sum(axis=1), np.abs(second))


def fit(vectors: Floats, labels: Labels, start: Classifier | None = None) -> Classifier:
    """Train on at least one row. Starting from an earlier classifier saves time."""
    vectors, seen = _unit(vectors), np.unique(labels)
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


@contextmanager
def regression(**options: Any) -> Iterator[Any]:
    """A `LogisticRegression` to fit on one thread, which takes least CPU time at these sizes."""
    model, threads = load_libraries()
    with threads.limit(limits=1), warnings.catch_warnings():
        # It warns of labels seen once and of stopping early. Neither can harm the guarantee.
        warnings.simplefilter("ignore", UserWarning)
        if "C" in options and "alpha" in model().get_params():  # its name since scikit-learn 1.10
            options["alpha"] = 1 / options.pop("C")
        yield model(max_iter=_MOST_ITERATIONS, **options)


@cache
def load_libraries() -> tuple[Any, Any]:
    """Raises `TableVaultError` if the extra that training needs is not installed."""
    try:
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import ThreadpoolController
    except ImportError:
        message = 'a cascade needs the extra "cascade": run pip install ".[cascade]" in a clone of TableVault'
        raise TableVaultError(message) from None
    return LogisticRegression, ThreadpoolController()


def _unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, np.float32(1)), np.float32)


class Round(Record, frozen=True, eq=False):
    """Rows to ask, and what the classifier, if there was one, said of them beforehand."""

    ids: Ids
    predicted: Labels | None = None
    margins: Floats | None = None


class Trial(Record, frozen=True, eq=False):
    """How the predictions of one round turned out."""

    margins: Floats
    is_wrong: NDArray[np.bool_]


class Training(Record, frozen=True, eq=False):
    classifier: Classifier | None = None
    trained_on: Ids = msgspec.field(default_factory=row_ids)
    trials: tuple[Trial, ...] = ()
    rounds: tuple[Round, ...] = ()
    """The rounds for the coming walk. The last is being asked, and the classifier has not seen it yet."""

    @property
    def bought(self) -> Ids:
        return np.concatenate([row_ids(), *(each.ids for each in self.rounds)])

    def least_rounds(self, table: Table, rows: int) -> int:
        """How many rounds must be bought before so many new rows can be walked."""
        if self.trials:
            return 0
        return 1 if self.can_predict(table, rows) else 2

    def can_predict(self, table: Table, rows: int) -> bool:
        """Whether a first round of random rows is needless."""
        return self.classifier is not None or int((table.labels >= 0).sum()) >= round_size(rows)

    def can_improve(self, table: Table, rows: int) -> bool:
        """Whether the answers that the classifier has not seen, or could get for these rows, would matter."""
        unseen = int((table.labels >= 0).sum()) - len(table.present(self.trained_on)) + _MOST_SHARE * rows
        return not self.trials or unseen >= _WORTHWHILE_GROWTH * len(self.trained_on)

    def is_spent(self, rows: int) -> bool:
        return len(self.bought) > _MOST_SHARE * rows

    def with_trial(self, table: Table) -> "Training":
        """Compare the last round's answers with what was predicted."""
        last = self.rounds[-1]
        answers = table.answers_of(last.ids)
        is_known = answers != UNKNOWN
        if last.predicted is None or last.margins is None or not is_known.any():
            return self
        trial = Trial(last.margins[is_known], (answers != last.predicted)[is_known])
        return self.but(trials=(*self.trials, trial)[-_TRIALS_KEPT:])

    def refitted(self, table: Table) -> "Training":
        rows = table.where(table.labels >= 0)
        if not len(rows):
            return self
        classifier = fit(table.vectors(rows), table.labels[rows], self.classifier)
        return self.but(classifier=classifier, trained_on=table.ids[rows])

    def with_round(self, ids: Ids, predictions: Predictions | None, size: int, seed: int) -> "Training":
        """Choose `size` of the rows: mostly those with the least sure predictions, and some at random."""
        priority = draws(f"training {seed} {len(self.rounds)} ".encode(), ids)
        if predictions is not None:
            priority[np.lexsort((priority, predictions.margins))[: round(_UNSURE_SHARE * size)]] = -1
        chosen = np.argsort(priority, kind="stable")[:size]
        if predictions is None:
            added = Round(ids[chosen])
        else:
            added = Round(ids[chosen], predictions.labels[chosen], predictions.margins[chosen])
        return self.but(rounds=(*self.rounds, added))

    def forecast(self, margins: Floats) -> NDArray[np.float64]:
        """The chance that a prediction with each margin is wrong."""
        if not self.trials:
            return np.full(len(margins), 0.5)
        seen = np.concatenate([each.margins for each in self.trials]).astype(np.float64)
        is_wrong = np.concatenate([each.is_wrong for each in self.trials])
        # Half a right row and half a wrong one allow a fit when the trials hold only one kind.
        with regression() as model:
            inputs = np.append(seen, [seen.mean()] * 2)[:, None]
            weights = np.append(np.ones(len(seen)), [0.5, 0.5])
            model.fit(inputs, np.append(is_wrong, [False, True]), sample_weight=weights)
            return np.asarray(model.predict_proba(margins.astype(np.float64)[:, None])[:, 1])


def round_size(rows: int) -> int:
    return max(_LEAST_ROUND, math.ceil(_ROUND_SHARE * rows))


def predict_rows(classifier: Classifier, table: Table, rows: Positions) -> Predictions:
    """Holds only some of the vectors at a time."""
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    parts = [classifier.predict(table.vectors(rows[start : start + _ROWS_AT_ONCE])) for start in starts]
    return Predictions(*map(np.concatenate, zip(*parts, strict=True)))
