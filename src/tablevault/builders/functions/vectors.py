"""The built-in module `vectors`: find the candidates nearest to a vector."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tablevault.errors import ArgumentError


def nearest(query: Any, vectors: Any, values: Any = None, k: Any = None, scores: bool = False) -> Any:
    """The `values` of the `k` `vectors` most like `query` by cosine, best first.

    `values` is a column or a dataframe with a row for each vector, and defaults to their positions.
    Without `k` the result is the best value itself, and not a list. With `scores` it is a dict of
    `nearest` and `score`, which fills two columns. Ties go to the earlier candidate, null candidates
    are skipped, and a null query gives null.

    With `return_type: batch` the candidates are prepared once for many rows, with the same results.
    """
    if type(scores) is not bool:
        raise ArgumentError(f"scores must be true or false, not {scores!r}.")
    given = {"query": query, "vectors": vectors, "values": values, "k": k}
    by_row = {
        "query": _is_list_of(query, (np.ndarray, list, type(None))),
        "vectors": _is_list_of(vectors, (pd.Series,)),
        "values": _is_list_of(values, (pd.Series, pd.DataFrame)),
        "k": _is_list_of(k, (int,)),
    }
    counts = {len(given[name]) for name in given if by_row[name]}
    if not counts:
        return _Candidates.of(vectors, values).nearest(query, k, scores)
    if len(counts) > 1:
        raise ArgumentError("query, vectors, values and k must have one item for each row of a batch.")
    shared = None if by_row["vectors"] or by_row["values"] else _Candidates.of(vectors, values)
    results = []
    for row in range(counts.pop()):
        own = {name: value[row] if by_row[name] else value for name, value in given.items()}
        candidates = shared or _Candidates.of(own["vectors"], own["values"])
        results.append(candidates.nearest(own["query"], own["k"], scores))
    return results


def _is_list_of(value: Any, kinds: tuple[type, ...]) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kinds) for item in value)


@dataclass(frozen=True)
class _Candidates:
    matrix: NDArray[np.float32]
    lengths: NDArray[np.float32]
    positions: list[int]
    values: Any

    @staticmethod
    def of(vectors: Any, values: Any) -> "_Candidates":
        if not isinstance(vectors, pd.Series | list | np.ndarray):
            raise ArgumentError("vectors must be one column of vectors, such as <<chunks.vector>>.")
        if not isinstance(values, pd.Series | pd.DataFrame | list | None):
            raise ArgumentError("values must be a column or a table, such as <<chunks.text>>.")
        if values is not None and len(values) != len(vectors):
            raise ArgumentError(f"there are {len(vectors):,} vectors but {len(values):,} values.")
        cells = vectors.tolist() if isinstance(vectors, pd.Series) else vectors
        positions = [at for at, cell in enumerate(cells) if cell is not None]
        if not positions:
            return _Candidates(np.zeros((0, 0), np.float32), np.zeros(0, np.float32), [], values)
        matrix = _numbers([cells[at] for at in positions], 2, "vectors must hold vectors of one length")
        lengths = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
        return _Candidates(matrix, np.where(lengths > 0, lengths, 1), positions, values)

    def nearest(self, query: Any, k: Any, with_scores: bool) -> Any:
        if k is not None and (type(k) is not int or k < 1):
            raise ArgumentError(f"k must be a whole number from 1, not {k!r}.")
        found: Any = None
        score: Any = None
        if query is not None:
            best, score = self._best(_numbers(query, 1, "query must be one vector"), k or 1)
            found = self._values_at([self.positions[at] for at in best])
            if k is None:
                found, score = (found[0], score[0]) if found else (None, None)
        return {"nearest": found, "score": score} if with_scores else found

    def _best(self, query: NDArray[np.float32], k: int) -> tuple[list[int], list[float]]:
        if not self.positions:
            return [], []
        if len(query) != self.matrix.shape[1]:
            raise ArgumentError(
                f"query has {len(query)} numbers but the vectors have {self.matrix.shape[1]}; "
                "embed both with one model."
            )
        # einsum sums every row alike, so equal candidates tie exactly; BLAS does not promise that.
        cosines = np.einsum("ij,j->i", self.matrix, query / (np.linalg.norm(query) or 1)) / self.lengths
        cut = max(len(cosines) - k, 0)
        close = np.flatnonzero(cosines >= np.partition(cosines, cut)[cut])
        best = close[np.argsort(-cosines[close], kind="stable")[:k]]
        return best.tolist(), np.clip(cosines[best], -1, 1).tolist()

    def _values_at(self, rows: list[int]) -> list[Any]:
        if isinstance(self.values, pd.DataFrame):
            return list(self.values.iloc[rows].to_dict("records"))
        if isinstance(self.values, pd.Series):
            return list(self.values.iloc[rows].tolist())
        return rows if self.values is None else [self.values[row] for row in rows]


def _numbers(value: Any, dimensions: int, rule: str) -> NDArray[np.float32]:
    try:
        array = np.asarray(value)
    except ValueError:  # rows of differing lengths
        array = np.zeros(0)
    if array.ndim != dimensions or array.dtype.kind not in "iuf" or not array.size:
        raise ArgumentError(f"{rule}, as an EmbeddingBuilder makes.")
    array = array.astype(np.float32, copy=False)
    if not np.isfinite(array).all():
        raise ArgumentError(f"{rule}, with no NaN or infinity.")
    return array
