"""Write raised, lowered and struck-out text, and equations, so that none runs into a number beside it.

A reader wraps such text with `marked` as it goes. What to write depends on the text on both sides, so
`written_out` settles that at the end.
"""

import re
from enum import StrEnum


class Style(StrEnum):
    """The values are Unicode noncharacters, which are set aside for a program's own use."""

    PLAIN = ""
    RAISED = "\ufdd0"
    RAISED_AGAIN = "\ufdd1"
    LOWERED = "\ufdd2"
    STRUCK = "\ufdd3"
    EQUATION = "\ufdd4"


_END = "\ufdd5"
_MARKS = re.compile("[\ufdd0-\ufdd5]")
_PIECE = re.compile("([\ufdd0-\ufdd4])([^\ufdd0-\ufdd5]*)\ufdd5")
_FRACTION = re.compile("\ufdd0([0-9]+)\ufdd5([/⁄∕])\ufdd2([0-9]+)\ufdd5")
# An editor may split one exponent into several runs of text.
_SPLIT_STYLES = (Style.RAISED, Style.RAISED_AGAIN, Style.LOWERED, Style.STRUCK)
_ONE_TERM = re.compile(r"[-+−–]?(?:[0-9]+(?:[.,][0-9]+)*|[^\W\d_]+)|\([^()]*\)")
_ORDINALS = frozenset({"st", "nd", "rd", "th", "e", "er", "re", "ère", "ème", "o", "a", "º", "ª"})
_ABBREVIATIONS = frozenset({"tm", "sm", "me", "lle", "o", "e", "er", "º", "ª"})


def marked(text: str, style: Style) -> str:
    return f"{style}{text}{_END}" if style and text else text


def written_out(text: str) -> str:
    """Gives `10^4`, `101_2` and `3 1/2`. What reads well without a sign, such as 1st or H2O, has none."""
    if _END not in text:
        return text
    for style in _SPLIT_STYLES:
        text = re.sub(f"{style}[^\ufdd0-\ufdd5]*(?:{_END}{style}[^\ufdd0-\ufdd5]*)+", _as_one_piece, text)
    return _MARKS.sub("", _PIECE.sub(_piece, _FRACTION.sub(_fraction, text)))


def grouped(text: str) -> str:
    """The text in parentheses, unless it is one number or one word."""
    return text if _ONE_TERM.fullmatch(text) else f"({text})"


def _as_one_piece(match: re.Match[str]) -> str:
    return match[0][0] + _MARKS.sub("", match[0])


def _neighbours(match: re.Match[str]) -> tuple[str, str]:
    """The character on each side. A piece that follows sets itself apart, so it counts as none."""
    before = _MARKS.sub("", match.string[max(0, match.start() - 2) : match.start()])
    return before[-1:], match.string[match.end() : match.end() + 1]


def _fraction(match: re.Match[str]) -> str:
    before, after = _neighbours(match)
    return _apart(before, "".join(match.groups()), after)


def _apart(before: str, text: str, after: str) -> str:
    left = " " if before.isdigit() and text[:1].isdigit() else ""
    right = " " if text[-1:].isdigit() and after.isdigit() else ""
    return left + text + right


def _piece(match: re.Match[str]) -> str:
    style, whole = match.groups()
    before, after = _neighbours(match)
    if style in (Style.STRUCK, Style.EQUATION):
        return _apart(before, whole, after)
    if not (text := whole.strip()):
        return whole
    left, _, right = whole.partition(text)
    before, after = left[-1:] or before, right[:1] or after
    if text[-1].isdigit() and after.isdigit():
        needs_sign = True
    elif style == Style.LOWERED:
        needs_sign = before.isdigit() and any(map(str.isalnum, text))
    else:
        needs_sign = _is_power(before, text)
    if not needs_sign:
        return whole
    sign = "_" if style == Style.LOWERED else "^"
    return f"{left}{sign}{f'({text})' if after.isalnum() else grouped(text)}{right}"


def _is_power(before: str, text: str) -> bool:
    text = text.partition("[")[0]  # a citation sets itself apart
    if before in ("", "\n", "\t") or not any(map(str.isalnum, text)):
        return False
    return text.lower() not in (_ORDINALS if before.isdigit() else _ABBREVIATIONS)
