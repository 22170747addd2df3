"""The numbers that a program puts before clauses, headings and notes, and that a file does not spell out."""

from enum import Enum, auto


class Numerals(Enum):
    DECIMAL = auto()
    TWO_DIGITS = auto()
    ORDINAL = auto()
    LOWER_LETTER = auto()
    UPPER_LETTER = auto()
    LOWER_ROMAN = auto()
    UPPER_ROMAN = auto()


NUMERALS_BY_EXAMPLE = {
    "1": Numerals.DECIMAL,
    "a": Numerals.LOWER_LETTER,
    "A": Numerals.UPPER_LETTER,
    "i": Numerals.LOWER_ROMAN,
    "I": Numerals.UPPER_ROMAN,
}
"""As HTML and OpenDocument name them."""

_ROMAN = {1000: "m", 900: "cm", 500: "d", 400: "cd", 100: "c", 90: "xc", 50: "l", 40: "xl"}
_ROMAN |= {10: "x", 9: "ix", 5: "v", 4: "iv", 1: "i"}
_LARGEST_SPELLED = 3999


def numeral(number: int, kind: Numerals, *, repeats_letters: bool = False) -> str:
    """After z come aa and ab, or with `repeats_letters`, as in Word, aa and bb."""
    if kind is Numerals.DECIMAL or not 0 < number <= _LARGEST_SPELLED:
        return str(number)
    if kind is Numerals.TWO_DIGITS:
        return f"{number:02}"
    if kind is Numerals.ORDINAL:
        ending = "th" if 10 < number % 100 < 14 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
        return f"{number}{ending}"
    text = ""
    if kind in (Numerals.LOWER_ROMAN, Numerals.UPPER_ROMAN):
        for value, letters in _ROMAN.items():
            times, number = divmod(number, value)
            text += letters * times
    else:
        while number:
            number, place = divmod(number - 1, 26)
            text = chr(ord("a") + place) + text
            if repeats_letters:
                text, number = text * (number + 1), 0
    return text.upper() if kind in (Numerals.UPPER_LETTER, Numerals.UPPER_ROMAN) else text


def whole_number(text: str | None, default: int) -> int:
    """A number from an attribute. Like the programs that show a document, this overlooks a bad one."""
    try:
        return int(text) if text and len(text) < 12 else default
    except ValueError:
        return default


class Notes:
    """Footnotes and endnotes, written as in Markdown: `[^1]` in the text, and `[^1]: ...` after it."""

    def __init__(self) -> None:
        self._counts = {False: 0, True: 0}
        self._notes: list[str] = []

    def add(self, text: str, *, is_endnote: bool = False, label: str = "") -> str:
        """Gives the mark to put in the text."""
        self._counts[is_endnote] += 1
        label = label or numeral(
            self._counts[is_endnote], Numerals.LOWER_ROMAN if is_endnote else Numerals.DECIMAL
        )
        self._notes.append(f"[^{label}]: {text.strip()}")
        return f"[^{label}]"

    def after(self, text: str) -> str:
        return "\n\n".join([text, *self._notes])
