"""The built-in module `matching`: find texts that are spelt alike, and gather pairs into clusters."""

from typing import Any

import numpy as np
import pandas as pd

from tablevault.builders.context import CURRENT, CallError
from tablevault.builders.functions.ranking import Measure, Scorer, cells_of, rank
from tablevault.builders.functions.trigrams import TrigramIndex
from tablevault.errors import ArgumentError
from tablevault.values.text import shorten


def similar(query: Any, texts: Any, values: Any = None, k: Any = None, scores: bool = False) -> Any:
    """The `values` of the `k` `texts` most like `query` by their character trigrams, best first.

    `values`, `k`, `scores`, ties and nulls are as in `vectors.nearest`. A score is from 0 to 1, and
    depends only on the query and the texts. A list of queries gives a list of results, and prepares
    the texts once; a builder does that by itself when only `query` depends on the row.
    """
    is_batch = isinstance(query, list)
    queries = query if is_batch else [query]
    wrong = {
        row: f"query must be one text, such as <<products.name[self.key]>>, not {shorten(each)}."
        for row, each in enumerate(queries)
        if not isinstance(each, str | None)
    }
    if wrong and not (is_batch and CURRENT.get()):
        raise ArgumentError(next(iter(wrong.values())))
    if is_batch:
        query = [None if row in wrong else each for row, each in enumerate(queries)]
    results = rank(_TRIGRAMS, query, texts, values, k, scores, many_queries=is_batch)
    for row, message in wrong.items():  # in a builder's batch, only that row fails
        results[row] = CallError(message, "fail_row")
    return results


def _prepare(texts: list[Any]) -> Scorer:
    for text in texts:
        if not isinstance(text, str):
            raise ArgumentError(f"texts must hold text, but one of them is {shorten(text)}.")
    return TrigramIndex(texts).cosines


_TRIGRAMS = Measure("texts", "<<products.name>>", _prepare)


def clusters(left: Any, right: Any) -> dict[str, list[Any]]:
    """A row for each `item` of the pairs, with its `cluster`: the least item that a chain of pairs reaches.

    Rows are in the order of the items, with numbers before text. An item paired with null is joined
    to nothing by that pair.
    """
    lefts, rights = _items("left", left), _items("right", right)
    if len(lefts) != len(rights):
        raise ArgumentError(
            f"left has {len(lefts):,} items but right has {len(rights):,}; take both from the same rows."
        )
    items = sorted({*lefts, *rights} - {None}, key=lambda item: (isinstance(item, str), item))
    places = {item: place for place, item in enumerate(items)}
    parents = list(range(len(items)))

    def least(place: int) -> int:
        while parents[place] != place:
            parents[place] = parents[parents[place]]
            place = parents[place]
        return place

    for one, other in zip(lefts, rights, strict=True):
        if one is not None and other is not None:
            low, high = sorted((least(places[one]), least(places[other])))
            parents[high] = low
    return {"item": items, "cluster": [items[least(place)] for place in range(len(items))]}


def _items(name: str, column: Any) -> list[Any]:
    if not isinstance(column, pd.Series | list | np.ndarray):
        raise ArgumentError(f"{name} must be one column, such as <<pairs.{name}>>, not {shorten(column)}.")
    cells = cells_of(pd.Series(column, dtype=object))
    # pandas turns whole numbers beside a null into floats, and 1.0 must name the same item as 1.
    items = [int(cell) if type(cell) is float and cell.is_integer() else cell for cell in cells]
    for row, item in enumerate(items):
        if item is not None and type(item) not in (str, int):
            raise ArgumentError(
                f"an item is text or a whole number, but {name} has {shorten(item)} in row {row}."
            )
    return items
