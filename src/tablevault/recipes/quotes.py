"""Find a quote in a text, though a model changed its spaces, quote marks, hyphens or case."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from functools import cache
from itertools import accumulate

Span = tuple[int, int]

_MARKS = "\"'`´‘’‚‛“”„‟«»‹›′″ʼ-‐‑‒–—―−"
_AROUND = " \t\r\n.,;:…"
_NUMBER = re.compile(r"\d+")
_IN_A_NUMBER = re.compile(r"(?<=\d)[.,]?\d|(?<=\d[.,])\d")
_IN_A_WORD = re.compile(r"(?<=\w)\w")


@cache
def _folded(character: str) -> str:
    if character.isspace() or character in _MARKS or unicodedata.category(character) == "Cf":
        return ""
    return unicodedata.normalize("NFKD", character).casefold()


class Passage:
    """A text in which to place quotes, in the order in which a model gave them."""

    def __init__(self, text: str) -> None:
        folded = list(map(_folded, text))
        self._text, self._folded = text, "".join(folded)
        self._ends = list(accumulate(map(len, folded)))
        """For each character of the text, where it ends in the folded text."""
        self._taken: set[Span] = set()
        self._last = 0

    def place(self, quote: str) -> Span | None:
        """None if it is not there. Words that are quoted again get their next place, if they have one."""
        quote = quote.strip()
        if not (spans := self._spans(quote) or self._spans(quote.strip(_AROUND))):
            return None

        def badness(span: Span) -> tuple[bool | int, ...]:
            start, end = span
            cuts_a_word = any(_IN_A_WORD.match(self._text, edge) for edge in span)
            return cuts_a_word, span in self._taken, start < self._last, self._text[start:end] != quote, start

        self._taken.add(best := min(spans, key=badness))
        self._last = best[0]
        return best

    def _spans(self, quote: str) -> list[Span]:
        wanted, text = "".join(map(_folded, quote)), self._text
        if not any(map(str.isalnum, wanted)):
            return []
        # Marks at the quote's ends are folded away, so as many are taken back from the text.
        before, after = (len(quote) - len(strip(quote, _MARKS + " ")) for strip in (str.lstrip, str.rstrip))
        spans, numbers = [], _NUMBER.findall(quote)
        for found in re.finditer(re.escape(wanted), self._folded):
            start, end = bisect_right(self._ends, found.start()), bisect_left(self._ends, found.end()) + 1
            if text.startswith(quote, max(start - before, 0)):
                start = max(start - before, 0)
                end = start + len(quote)
            else:
                lead, tail = text[max(start - before, 0) : start], text[end : end + after]
                start -= len(lead) - len(lead.rstrip(_MARKS))
                end += len(tail) - len(tail.lstrip(_MARKS))
            # "30 days" is not in "130 days", nor "1020" in "10-20", nor "103" in "10³".
            cuts_a_number = any(_IN_A_NUMBER.match(text, edge) for edge in (start, end))
            if not cuts_a_number and _NUMBER.findall(text[start:end]) == numbers:
                spans.append((start, end))
        return spans
