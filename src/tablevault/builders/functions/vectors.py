"""The built-in module `vectors`: find the candidates nearest to a vector."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.functions.ranking import Measure, Scorer, is_list_of, rank
from tablevault.errors import ArgumentError


def nearest(query: Any, vectors: Any, values: Any = None, k: Any = None, scores: bool = False) -> Any:
    """The `values` of the `k` `vectors` most like `query` by cosine, best first.

    `values` is a column or a dataframe with a row for each vector, and defaults to their positions.
    Without `k` the result is the best value itself, and not a list. With `scores` it is a dict of
    `nearest` and `score`, which fills two columns. Ties go to the earlier candidate, null candidates
    are skipped, and a null query gives null.

    With `return_type: batch` the candidates are prepared once for many rows, with the same results.
    """
    is_batch = is_list_of(query, (np.ndarray, list, type(None)))
    return rank(_COSINE, query, vectors, values, k, scores, many_queries=is_batch)


def _prepare(vectors: list[Any]) -> Scorer:
    rule = "vectors must hold vectors of one length"
    matrix = _numbers(vectors, 2, rule) if vectors else np.zeros((0, 0), np.float32)
    lengths = np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
    lengths = np.where(lengths > 0, lengths, 1)

    def cosines(given: Any) -> NDArray[np.floating[Any]]:
        query = _numbers(given, 1, "query must be one vector")
        if not len(matrix):
            return np.zeros(0, np.float32)
        if len(query) != matrix.shape[1]:
            counts = f"query has {len(query)} numbers but the vectors have {matrix.shape[1]}"
            raise ArgumentError(f"{counts}; embed both with one model.")
        # einsum sums every row alike, so equal candidates tie exactly; BLAS does not promise that.
        products: NDArray[np.float32] = np.einsum("ij,j->i", matrix, query / (np.linalg.norm(query) or 1))
        return products / lengths

    return cosines


_COSINE = Measure("vectors", "<<chunks.vector>>", _prepare)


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
