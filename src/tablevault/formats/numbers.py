"""Read text as numbers where no digit is lost. Functions take a column's distinct texts, without nulls."""

from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.compute as pc

from tablevault.formats.columns import Column
from tablevault.formats.limits import MAX_INTEGER_DIGITS

# No plus sign and no leading zero: those mark phone numbers and codes.
_SIGN = "[-−]?"
_DIGITS = "(?:0|[1-9][0-9]*)"
_GAPS = " \u00a0\u202f\u2009'’"
_OTHER_MARK = {".": ",", ",": "."}
_ALWAYS_EXACT_DIGITS = 15


def _pattern(mark: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{_OTHER_MARK[mark]}{_GAPS}][0-9]{{3}})+"
    fraction = f"[{mark}][0-9]+"
    return f"{_SIGN}(?:(?:{_DIGITS}|{grouped})(?:{fraction})?|{fraction})(?:[eE][-+]?[0-9]+)?"


NUMBER = f"(?:{_pattern('.')}|{_pattern(',')})"


def matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, rf"\A(?:{pattern})\z")


def all_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.all(matches(texts, pattern)).as_py())


def are_integers(texts: pa.Array) -> bool:
    return all_match(texts, _SIGN + _DIGITS)


def are_codes(texts: pa.Array) -> bool:
    """Whether the only sign of a number is a bare exponent, as in the seat or the hash `12E3`."""
    return all_match(texts, "[0-9]+(?:[eE][0-9]+)?")


def possible_marks(texts: pa.Array) -> list[str]:
    """The decimal marks with which every text is a number."""
    return [mark for mark in _OTHER_MARK if all_match(texts, _pattern(mark))]


def contains(texts: pa.Array, characters: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, f"[{characters}]")).as_py())


def has_groups(texts: pa.Array, mark: str) -> bool:
    return contains(texts, _OTHER_MARK[mark] + _GAPS)


def parse_numbers(texts: pa.Array, mark: str) -> "Column | None":
    """The numbers, or None if one of them has more digits than its type would keep."""
    if has_groups(texts, mark):
        texts = pc.replace_substring_regex(texts, f"[{_OTHER_MARK[mark]}{_GAPS}]", "")
    texts = pc.replace_substring(pc.replace_substring(texts, mark, "."), "−", "-")
    return _floats(texts) if contains(texts, ".eE") else _integers(texts)


def is_exact(text: str, number: float) -> bool:
    """Whether the float, printed to as many digits as the text has, is that text's number."""
    shortest = repr(number)
    if text == shortest:
        return True
    try:
        written = Decimal(text)
    except InvalidOperation:
        return False
    digits = len(written.as_tuple().digits)
    return written in (Decimal(shortest), Decimal(f"{number:.{digits - 1}e}"))


def _integers(texts: pa.Array) -> "Column | None":
    try:
        return texts.cast(pa.int64())
    except pa.ArrowInvalid:
        if pc.max(pc.binary_length(texts)).as_py() > MAX_INTEGER_DIGITS:
            return None
        return [int(text) for text in texts.to_pylist()]


def _floats(texts: pa.Array) -> "pa.Array | None":
    try:
        numbers = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    long = pc.greater(pc.binary_length(texts), _ALWAYS_EXACT_DIGITS)
    extreme = pc.match_substring_regex(texts, "[eE][-+]?[0-9]{3}")
    doubtful = pc.and_(pc.or_(long, extreme), pc.not_equal(numbers.cast(pa.string()), texts))
    pairs = zip(texts.filter(doubtful).to_pylist(), numbers.filter(doubtful).to_pylist(), strict=True)
    return numbers if all(is_exact(text, number) for text, number in pairs) else None
