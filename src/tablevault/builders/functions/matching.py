"""The built-in module `matching`: find texts that are spelt alike, and gather pairs into clusters."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tablevault.builders.context import CURRENT, CallError
from tablevault.builders.functions.ranking import Measure, Scorer, cells_of, rank
from tablevault.errors import ArgumentError
from tablevault.values.text import shorten

_DROPPED = re.compile(r"[\W_]")
"""Punctuation, symbols, and the accents that NFKD has split from their letters."""
_BITS = 21
"""Of one character, so that a trigram fits in one number."""
_TEXTS_AT_ONCE = 2048
_SPACE = ord(" ")


def similar(query: Any, texts: Any, values: Any = None, k: Any = None, scores: bool = False) -> Any:
    """The `values` of the `k` `texts` most like `query` by their character trigrams, best first.

    `values`, `k`, `scores`, ties and nulls are as in `vectors.nearest`. A score is from 0 to 1, and
    depends only on the query and the texts. A list of queries gives a list of results, and prepares
    the texts once; a builder does that by itself when only `query` depends on the row.
    """
    is_batch = isinstance(query, list)
    queries = query if is_batch else [query]
    rule = "query must be one text, such as <<products.name[self.key]>>"
    not_texts = {row: each for row, each in enumerate(queries) if not isinstance(each, str | None)}
    wrong = {row: f"{rule}, not {shorten(each)}." for row, each in not_texts.items()}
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
        counts = f"left has {len(lefts):,} items but right has {len(rights):,}"
        raise ArgumentError(f"{counts}; take both from the same rows.")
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
            found = f"{name} has {shorten(item)} in row {row}"
            raise ArgumentError(f"an item is text or a whole number, but {found}.")
    return items


class TrigramIndex:
    """For each trigram, the texts that hold it. A query costs only what its own trigrams list.

    Texts are compared by the cosine of their character trigrams, weighted by TF-IDF. These rules decide the
    results of `similar`: after a change to them, raise its revision.
    """

    def __init__(self, texts: list[str]) -> None:
        self._size = len(texts)
        starts = range(0, len(texts) or 1, _TEXTS_AT_ONCE)
        parts = [_counted(texts[start : start + _TEXTS_AT_ONCE], start) for start in starts]
        grams, holders, counts = map(np.concatenate, zip(*parts, strict=True))
        del parts
        order = np.argsort(grams, kind="stable")
        grams, self._holders, counts = grams[order], holders[order], counts[order]
        del order, holders
        firsts = np.flatnonzero(np.diff(grams, prepend=-1))
        self._grams, self._bounds = grams[firsts], np.append(firsts, len(grams))
        del grams
        frequencies = np.diff(self._bounds)
        weights = self._weights(counts, np.repeat(frequencies, frequencies))
        weights /= np.sqrt(np.bincount(self._holders, weights * weights))[self._holders]
        self._unit_weights = weights

    def _weights(self, counts: NDArray[np.integer], frequencies: NDArray[np.integer]) -> NDArray[np.float64]:
        """`frequencies` say how many of the texts hold each trigram. The rarer, the more it counts."""
        weights: NDArray[np.float64] = counts * (np.log((1 + self._size) / (1 + frequencies)) + 1)
        return weights

    def cosines(self, query: str) -> NDArray[np.float64]:
        grams, _, counts = _counted([query], 0)
        # The two bounds are equal for a trigram that no text has.
        starts = self._bounds[np.searchsorted(self._grams, grams, "left")]
        stops = self._bounds[np.searchsorted(self._grams, grams, "right")]
        weights = self._weights(counts, stops - starts)
        weights /= np.sqrt((weights * weights).sum())
        # Each text's sum is taken in the order of the trigrams, so equal texts tie exactly.
        sums = np.zeros(self._size)
        for start, stop, weight in zip(starts.tolist(), stops.tolist(), weights.tolist(), strict=True):
            np.add.at(sums, self._holders[start:stop], self._unit_weights[start:stop] * weight)
        return sums.round(12)  # so that a text scores exactly 1 with itself


def _words(text: str) -> str:
    """The words in lower case, each between its own two spaces.

    A word with punctuation or accents counts also without them: `PS-LX350` is like `PSLX350`, and yet
    `C++` is not the same as `C#`.
    """
    words = unicodedata.normalize("NFKD", text).casefold().split()
    bare = [_DROPPED.sub("", word) for word in words if not word.isalnum()]
    return "".join([f" {word} " for word in words + bare if word])


def _counted(texts: list[str], first: int) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int32]]:
    """Each trigram of each text once: the trigram, the text's number from `first`, and the count."""
    spelt = [_words(text) for text in texts]
    letters = np.frombuffer("".join(spelt).encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
    holders = np.repeat(np.arange(first, first + len(texts), dtype=np.int32), [len(each) for each in spelt])
    within_word = letters[1:-1] != _SPACE
    grams = (letters[:-2] << 2 * _BITS | letters[1:-1] << _BITS | letters[2:])[within_word]
    order = np.argsort(grams, kind="stable")
    grams, holders = grams[order], holders[1:-1][within_word][order]
    firsts = np.flatnonzero(np.diff(grams, prepend=-1) | np.diff(holders, prepend=-1))
    return grams[firsts], holders[firsts], np.diff(firsts, append=len(grams)).astype(np.int32)
