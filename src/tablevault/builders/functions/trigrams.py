"""Compare texts by the cosine of their character trigrams, weighted by TF-IDF.

These rules decide the results of `matching.similar`. After a change to them, raise its revision.
"""

import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

_DROPPED = re.compile(r"[\W_]")
"""Punctuation, symbols, and the accents that NFKD has split from their letters."""
_BITS = 21
"""Of one character, so that a trigram fits in one number."""
_TEXTS_AT_ONCE = 2048
_SPACE = ord(" ")


class TrigramIndex:
    """For each trigram, the texts that hold it. A query costs only what its own trigrams list."""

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
