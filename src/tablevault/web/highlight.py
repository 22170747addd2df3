"""Find the passages in which two texts differ, and leave out the long stretches between them."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Literal

_CONTEXT, _LONGEST_CHANGE, _MOST_WORDS = 70, 1200, 3000


@dataclass(frozen=True)
class Piece:
    kind: Literal["same", "changed", "gap"]
    text: str


def highlighted(old: str, new: str) -> tuple[list[Piece], list[Piece]]:
    """Texts that have little in common, such as two labels, are given with nothing marked."""
    one, other = (re.findall(r"\w+|\s+|.", text) for text in (old, new))
    start = _shared_start(one, other)
    end = _shared_start(one[start:][::-1], other[start:][::-1])
    left, right = one[start : len(one) - end], other[start : len(other) - end]
    middle = [("replace", 0, len(left), 0, len(right))]
    if max(len(left), len(right)) <= _MOST_WORDS:  # the search takes quadratic time
        middle = list(SequenceMatcher(None, left, right).get_opcodes())
    head, tail = "".join(one[:start]), "".join(one[len(one) - end :])
    runs = [
        (True, head, head),
        *((tag == "equal", "".join(left[a:b]), "".join(right[c:d])) for tag, a, b, c, d in middle),
        (True, tail, tail),
    ]
    if not any(is_same and text.strip() for is_same, text, _ in runs):
        return _cut("same", old, _LONGEST_CHANGE, 0), _cut("same", new, _LONGEST_CHANGE, 0)
    sides: tuple[list[Piece], list[Piece]] = ([], [])
    for number, (is_same, *pair) in enumerate(runs):
        for pieces, text in zip(sides, pair, strict=True):
            if is_same:
                pieces += _cut(
                    "same", text, _CONTEXT if number else 0, _CONTEXT if number < len(runs) - 1 else 0
                )
            else:
                pieces += _cut("changed", text, _LONGEST_CHANGE // 2, _LONGEST_CHANGE // 2)
    return sides


def _shared_start(one: list[str], other: list[str]) -> int:
    differing = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(one), len(other)))


def _cut(kind: Literal["same", "changed"], text: str, first: int, last: int) -> list[Piece]:
    """The text's first and last characters, where that saves enough to be worth a gap."""
    if (hidden := len(text) - first - last) <= _CONTEXT:
        return [Piece(kind, text)] if text else []
    pieces = [
        Piece(kind, text[:first]),
        Piece("gap", f"{hidden:,} characters"),
        Piece(kind, text[first + hidden :]),
    ]
    return [each for each in pieces if each.text]
