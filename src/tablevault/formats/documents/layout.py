"""Write as plain text what a document shows by its layout: raised text, numbering, notes and tables.

A reader wraps raised, lowered and struck-out text, and equations, with `marked` as it goes. None may run
into a number beside it, which depends on the text on both sides, so `written_out` settles that at the end.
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
        runs = f"{style}[^\ufdd0-\ufdd5]*(?:{_END}{style}[^\ufdd0-\ufdd5]*)+"
        text = re.sub(runs, lambda match: match[0][0] + _MARKS.sub("", match[0]), text)
    text = _FRACTION.sub(lambda match: _apart(match, "".join(match.groups())), text)
    return _MARKS.sub("", _PIECE.sub(_piece, text))


def grouped(text: str) -> str:
    """The text in parentheses, unless it is one number or one word."""
    return text if _ONE_TERM.fullmatch(text) else f"({text})"


def _neighbours(match: re.Match[str]) -> tuple[str, str]:
    """The character on each side. A piece that follows sets itself apart, so it counts as none."""
    before = _MARKS.sub("", match.string[max(0, match.start() - 2) : match.start()])
    return before[-1:], match.string[match.end() : match.end() + 1]


def _apart(match: re.Match[str], text: str) -> str:
    """The text that replaces a match, with a space on each side where it would run into a number."""
    before, after = _neighbours(match)
    left = " " if before.isdigit() and text[:1].isdigit() else ""
    right = " " if text[-1:].isdigit() and after.isdigit() else ""
    return left + text + right


def _piece(match: re.Match[str]) -> str:
    style, whole = match.groups()
    if style in (Style.STRUCK, Style.EQUATION):
        return _apart(match, whole)
    if not (text := whole.strip()):
        return whole
    left, _, right = whole.partition(text)
    before, after = _neighbours(match)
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


# The Symbol font, in which documents often set a minus sign, a unit's μ or a comparison.
_SYMBOLS = {
    **dict(zip(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ", "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ", strict=True)),
    **dict(zip(b"abcdefghijklmnopqrstuvwxyz", "αβχδεφγηιϕκλμνοπθρστυϖωξψζ", strict=True)),
    **dict(zip(b"-\xa2\xa3\xa4\xa5\xac\xae\xb0\xb1\xb2\xb3\xb4", "−′≤⁄∞←→°±″≥×", strict=True)),
    **dict(zip(b"\xb5\xb6\xb7\xb8\xb9\xba\xbb\xd6\xd7\xe5\xf2", "∝∂•÷≠≡≈√⋅∑∫", strict=True)),
    **{code: chr(code) for code in b" !#%&()+,./0123456789:;<=>?[]_{|}~"},
}


def symbol(code: int) -> str:
    """The character of the Symbol font with this code, to which Word may have added 0xF000. Empty if rare."""
    return _SYMBOLS.get(code & 0xFF, "")


_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}
LARGEST_SPELLED = 3999


def numeral(number: int, first: str, *, repeats_letters: bool = False) -> str:
    """`first` is how the list writes 1: a, A, i or I. Any other gives digits.

    After z come aa and ab, or with `repeats_letters`, as in Word, aa and bb.
    """
    if first not in ("a", "A", "i", "I") or not 0 < number <= LARGEST_SPELLED:
        return str(number)
    text = ""
    if first in ("i", "I"):
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    else:
        while number:
            number, place = divmod(number - 1, 26)
            text = chr(ord("a") + place) + text
            if repeats_letters:
                text, number = text * (number + 1), 0
    return text.upper() if first.isupper() else text


class Notes:
    """Footnotes and endnotes, written as in Markdown: `[^1]` in the text, and `[^1]: ...` after it."""

    def __init__(self) -> None:
        self._counts = {False: 0, True: 0}
        self._notes: list[str] = []

    def add(self, text: str, *, is_endnote: bool = False, label: str = "") -> str:
        """Gives the mark to put in the text."""
        self._counts[is_endnote] += 1
        label = label or numeral(self._counts[is_endnote], "i" if is_endnote else "1")
        self._notes.append(f"[^{label}]: {text.strip()}")
        return f"[^{label}]"

    def after(self, text: str) -> str:
        return "\n\n".join([text, *self._notes])


MAX_SPAN = 1000  # as in browsers
_LONGEST_REPEATED = 200


def repeated(text: str) -> str:
    """What the rows below show for a cell that spans them. A long one is a page's layout, and not a value."""
    return " ".join(text.split()) if len(text) <= _LONGEST_REPEATED else ""


class Grid:
    """Collects a table's rows, for formats that have a placeholder where a cell from above goes on."""

    def __init__(self) -> None:
        self._above: list[str] = []
        self._row: list[str] = []
        self._used = 0

    def skip(self, columns: int) -> None:
        self._row += [""] * min(columns, MAX_SPAN)

    def add(self, text: str, columns: int = 1, *, continues: bool = False) -> None:
        text = " ".join(text.split())
        if continues and not text and len(self._row) < len(self._above):
            text = repeated(self._above[len(self._row)])
        self._row.append(text)
        self._used = len(self._row)
        self.skip(columns - 1)

    def end_row(self) -> str:
        line = "\t".join(self._row[: self._used])
        self._above, self._row, self._used = self._row, [], 0
        return line
