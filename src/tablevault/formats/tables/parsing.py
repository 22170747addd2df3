"""Make typed columns from Python values, and from text that spells numbers or dates.

The functions for text take a column's distinct texts, without nulls, and lose no digit.
"""

import datetime
import re
from decimal import Decimal, InvalidOperation
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from tablevault.formats.limits import MAX_INTEGER_DIGITS

Column: TypeAlias = "pa.Array | pa.ChunkedArray | list[Any]"

LARGEST_EXACT_INTEGER = 2**53  # in a float

_ARROW_TYPES = {
    frozenset[type](): pa.string(),
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({datetime.date}): pa.date32(),
    frozenset({datetime.datetime}): pa.timestamp("us"),
    frozenset({datetime.time}): pa.time64("us"),
    frozenset({datetime.timedelta}): pa.duration("us"),
}


def to_column(cells: list[Any]) -> Column:
    """An Arrow array, or the list itself if it is mixed, nested, or holds what Arrow would refuse."""
    arrow_type = _ARROW_TYPES.get(frozenset(map(type, cells)) - {type(None)})
    if arrow_type is None:
        return cells
    try:
        return pa.array(cells, arrow_type)
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        # An integer past 64 bits, or past 2^53 among floats; a lone surrogate.
        return cells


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
    if contains(texts, ".eE"):
        return _floats(texts)
    try:
        return texts.cast(pa.int64())
    except pa.ArrowInvalid:
        if pc.max(pc.binary_length(texts)).as_py() > MAX_INTEGER_DIGITS:
            return None
        return [int(text) for text in texts.to_pylist()]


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


_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, None)
}

_YEAR = "[12][0-9]{3}"
_PART = "[0-9]{1,2}"
_NAME = "[A-Za-z]{3,9}"
_ZONE = "Z|[-+][0-9]{2}(?::?[0-9]{2})?"
_SECONDS = r":[0-9]{2}(?:\.[0-9]{1,6})?"
_ISO = (
    f"(?:[1-9][0-9]{{3}}|0001)-[0-9]{{2}}-[0-9]{{2}}(?:[T ][0-9]{{2}}:[0-9]{{2}}(?:{_SECONDS})?(?:{_ZONE})?)?"
)
_TIME = f"(?:,?[T ](?P<hour>{_PART})(?P<rest>:[0-9]{{2}}(?:{_SECONDS})?)(?: ?(?P<half>[AaPp])[Mm])?)?"
_PLAIN_LAYOUTS = (
    f"(?P<year>{_YEAR})[-/](?P<month>{_PART})[-/](?P<day>{_PART})",
    rf"(?P<year>{_YEAR})\.(?P<month>[0-9]{{2}})\.(?P<day>[0-9]{{2}})",
    rf"(?P<day>{_PART})\.?[- ](?P<month>{_NAME})\.?,?[- ](?P<year>{_YEAR})",
    rf"(?P<month>{_NAME})\.? (?P<day>{_PART}),? (?P<year>{_YEAR})",
)
YEAR_LAST_LAYOUTS = {
    "dmy": f"(?P<day>{_PART})[-/.](?P<month>{_PART})[-/.](?P<year>{_YEAR})",
    "mdy": f"(?P<month>{_PART})[-/.](?P<day>{_PART})[-/.](?P<year>{_YEAR})",
}
_GROUP_NAME = re.compile(r"\?P<\w+>")

YEAR_LAST = _GROUP_NAME.sub("?:", YEAR_LAST_LAYOUTS["dmy"] + _TIME)
DATE = "|".join([_ISO, YEAR_LAST, *(_GROUP_NAME.sub("?:", layout + _TIME) for layout in _PLAIN_LAYOUTS)])


def parse_dates(texts: pa.Array) -> "pa.Array | None":
    """Dates that start with the year or name the month; None unless all are real and of one layout."""
    if all_match(texts, _ISO):
        return _from_iso(texts)
    readings = (parse_layout(texts, layout) for layout in _PLAIN_LAYOUTS)
    return next((dates for dates in readings if dates is not None), None)


def parse_layout(texts: pa.Array, layout: str) -> "pa.Array | None":
    """Dates in this layout, each perhaps with a time; None unless all are real."""
    pattern = re.compile(layout + _TIME)
    if not pattern.fullmatch(texts[0].as_py()):
        return None
    iso = []
    for text in texts.to_pylist():
        match = pattern.fullmatch(text)
        if match is None:
            return None
        month = int(match["month"]) if match["month"].isdigit() else _MONTHS.get(match["month"].lower(), 0)
        stamp = f"{match['year']}-{month:02}-{match['day']:0>2}"
        if match["hour"]:
            hour = int(match["hour"])
            if match["half"]:
                if not 1 <= hour <= 12:
                    return None
                hour = hour % 12 + (12 if match["half"] in "Pp" else 0)
            stamp += f"T{hour:02}{match['rest']}"
        iso.append(stamp)
    return _from_iso(pa.array(iso, pa.string()))


def _from_iso(texts: pa.Array) -> "pa.Array | None":
    try:
        if pc.max(pc.binary_length(texts)).as_py() == len("2024-01-31"):
            return texts.cast(pa.date32())
        written = pc.unique(pc.replace_substring_regex(texts, "^.{10}(?:[T ][0-9:.]+)?", "")).to_pylist()
        zones = set(map(_zone, written))
        # A column has one zone, so differing offsets would be lost.
        return texts.cast(pa.timestamp("us", zones.pop())) if len(zones) == 1 else None
    except pa.ArrowInvalid:
        return None


def _zone(offset: str) -> str | None:
    if not offset:
        return None
    digits = offset[1:].replace(":", "").ljust(4, "0")
    return "UTC" if digits == "0000" else f"{offset[0]}{digits[:2]}:{digits[2:]}"
