"""What `vectors.nearest` and `matching.similar` share: batches, ties, values and scores."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tablevault.errors import ArgumentError
from tablevault.values.records import Record

Scorer = Callable[[Any], NDArray[np.floating[Any]]]
"""Gives a query's cosine with each candidate. Equal candidates must get exactly equal numbers."""


class Measure(Record, frozen=True):
    """One way to compare a query with candidates."""

    argument: str
    """The name of the argument that holds the candidates."""
    example: str
    prepare: Callable[[list[Any]], Scorer]
    """Takes the candidates that are not null."""


def rank(
    measure: Measure, query: Any, candidates: Any, values: Any, k: Any, scores: bool, *, many_queries: bool
) -> Any:
    """The result for one row, or a list of them if any argument has an item for each row of a batch."""
    if type(scores) is not bool:
        raise ArgumentError(f"scores must be true or false, not {scores!r}.")
    given = {"query": query, "candidates": candidates, "values": values, "k": k}
    kinds = {"candidates": (pd.Series,), "values": (pd.Series, pd.DataFrame), "k": (int,)}
    by_row = {"query": many_queries} | {name: is_list_of(given[name], kinds[name]) for name in kinds}
    counts = {len(given[name]) for name in given if by_row[name]}
    if not counts:
        return _Candidates(measure, candidates, values).best(query, k, scores)
    if len(counts) > 1:
        names = f"query, {measure.argument}, values and k"
        raise ArgumentError(f"{names} must have one item for each row of a batch.")
    shared = None if by_row["candidates"] or by_row["values"] else _Candidates(measure, candidates, values)
    results = []
    for row in range(counts.pop()):
        own = {name: value[row] if by_row[name] else value for name, value in given.items()}
        prepared = shared or _Candidates(measure, own["candidates"], own["values"])
        results.append(prepared.best(own["query"], own["k"], scores))
    return results


def is_list_of(value: Any, kinds: tuple[type, ...]) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kinds) for item in value)


def cells_of(column: Any) -> list[Any]:
    """The cells of a Series, a list or an array, with None for each of pandas' nulls."""
    if isinstance(column, pd.Series):
        return list(column.astype(object).where(column.notna(), None).tolist())
    return list(column)


class _Candidates:
    def __init__(self, measure: Measure, candidates: Any, values: Any) -> None:
        name = measure.argument
        if not isinstance(candidates, pd.Series | list | np.ndarray):
            raise ArgumentError(f"{name} must be one column of {name}, such as {measure.example}.")
        if not isinstance(values, pd.Series | pd.DataFrame | list | None):
            raise ArgumentError("values must be a column or a table, such as <<chunks.text>>.")
        if values is not None and len(values) != len(candidates):
            raise ArgumentError(f"there are {len(candidates):,} {name} but {len(values):,} values.")
        cells = cells_of(candidates)
        self._positions = [at for at, cell in enumerate(cells) if cell is not None]
        self._scorer = measure.prepare([cells[at] for at in self._positions])
        self._values = values

    def best(self, query: Any, k: Any, with_scores: bool) -> Any:
        if k is not None and (type(k) is not int or k < 1):
            raise ArgumentError(f"k must be a whole number from 1, not {k!r}.")
        if query is None:
            return {"nearest": None, "score": None} if with_scores else None
        cosines = self._scorer(query)
        best = _highest(cosines, k or 1)
        found: Any = self._values_at([self._positions[at] for at in best.tolist()])
        score: Any = np.clip(cosines[best], -1, 1).tolist()
        if k is None:
            found, score = (found[0], score[0]) if found else (None, None)
        return {"nearest": found, "score": score} if with_scores else found

    def _values_at(self, rows: list[int]) -> list[Any]:
        if isinstance(self._values, pd.DataFrame):
            return list(self._values.iloc[rows].to_dict("records"))
        if isinstance(self._values, pd.Series):
            return list(self._values.iloc[rows].tolist())
        return rows if self._values is None else [self._values[row] for row in rows]


def _highest(numbers: NDArray[np.floating[Any]], k: int) -> NDArray[np.intp]:
    """The positions of the `k` highest, best first, and ties in their order."""
    cut = len(numbers) - k
    close = np.flatnonzero(numbers >= (np.partition(numbers, cut)[cut] if cut > 0 else -np.inf))
    return close[np.argsort(-numbers[close], kind="stable")[:k]]
