"""Give a column its type, from Python values or from text that spells numbers or dates.

The functions for text take a column's distinct texts, without nulls. Where a type would lose a digit or
guess something, the column stays text.
"""

import re
from collections.abc import Collection, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal, InvalidOperation
from typing import Any, TypeAlias

import pyarrow as pa

from tablevault.errors import warn
from tablevault.formats.limits import MAX_INTEGER_DIGITS
from tablevault.formats.tables.header import quoted
from tablevault.formats.tables.options import ReadOptions
from tablevault.values.lazy import pc
from tablevault.values.records import Record

Column: TypeAlias = "pa.Array | pa.ChunkedArray | list[Any]"
_Texts: TypeAlias = "Mapping[str, pa.ChunkedArray]"

LARGEST_EXACT_INTEGER = 2**53  # in a float

_PLAIN_TYPES = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_TIME_TYPES = {date: pa.date32(), datetime: pa.timestamp("us"), time: pa.time64("us")}
_TIME_TYPES |= {timedelta: pa.duration("us")}
_ARROW_TYPES = {frozenset[type]({kind}): arrow for kind, arrow in (_PLAIN_TYPES | _TIME_TYPES).items()}
_ARROW_TYPES |= {frozenset(): pa.string(), frozenset({int, float}): pa.float64()}


def to_column(cells: list[Any]) -> Column:
    """An Arrow array, or the list itself if it is mixed, nested, or holds what Arrow would refuse."""
    if (arrow_type := _ARROW_TYPES.get(frozenset(map(type, cells)) - {type(None)})) is None:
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
_ISO_DATE = "(?:[1-9][0-9]{3}|0001)-[0-9]{2}-[0-9]{2}"
_ISO = f"{_ISO_DATE}(?:[T ][0-9]{{2}}:[0-9]{{2}}(?:{_SECONDS})?(?:{_ZONE})?)?"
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
        if (match := pattern.fullmatch(text)) is None:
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


_BOOLEAN = "(?i:true|false)"
_MISSING = r"(?i:na|n/a|nan|null|none|-|\?|\\N|#[A-Z/0]+[!?]?)"
_TYPED = f"{NUMBER}|{_BOOLEAN}|{DATE}|{_MISSING}|"
_SAMPLE_CELLS = 100


class _Ambiguous(Exception):
    """Its arguments are why a column that looks typed stays text, and any option that would resolve that."""


class _Conventions(Record, frozen=True):
    options: ReadOptions
    inferred_decimal: str | None  # from the file's unambiguous columns
    comma_separated: bool


def infer_types(
    columns: _Texts, name: str, options: ReadOptions, as_text: Collection[str] = (), *, comma_separated: bool
) -> dict[str, Column]:
    as_text = options.text_columns_among(name, list(columns)).union(as_text)
    if options.null_values:
        nulls, null = pa.array(options.null_values, pa.string()), pa.scalar(None, pa.string())
        is_null = {each: pc.is_in(pc.utf8_trim_whitespace(columns[each]), nulls) for each in columns}
        columns = {each: pc.if_else(is_null[each], null, columns[each]) for each in columns}
    distinct = {each: _distinct_if_typed(columns[each]) for each in columns if each not in as_text}
    candidates = {column: texts for column, texts in distinct.items() if texts is not None}
    inferred = {_inferred_decimal(texts, comma_separated) for texts in candidates.values()} - {None}
    conventions = _Conventions(options, inferred.pop() if len(inferred) == 1 else None, comma_separated)
    result: dict[str, Column] = dict(columns)
    for column, texts in candidates.items():
        try:
            values = _parse(texts, conventions)
        except _Ambiguous as ambiguity:
            reason, *advised = ambiguity.args
            warn(f"{name}: column {quoted(column)} stays text, as {reason}", *advised)
            continue
        if values is not None:
            positions = pc.index_in(pc.utf8_trim_whitespace(columns[column]), texts)
            if isinstance(values, list):
                result[column] = [None if at is None else values[at] for at in positions.to_pylist()]
            else:
                result[column] = values.take(positions)
    return result


def looks_typed(cells: Column) -> str | None:
    """The dtype that suits a column of text, if it holds only numbers or only dates."""
    if isinstance(cells, list) or cells.type != pa.string() or (texts := _distinct_if_typed(cells)) is None:
        return None
    texts = texts.filter(pc.invert(matches(texts, _MISSING)))
    if all_match(texts, NUMBER):
        return "int" if are_integers(texts) else None if are_codes(texts) else "float"
    if all_match(texts, DATE):
        return "datetime" if contains(texts, ":") else "date"
    return None


def _distinct_if_typed(cells: pa.ChunkedArray) -> "pa.Array | None":
    """The distinct trimmed texts, or None if the column is plainly text."""
    cells = cells.drop_null()
    if not _mostly(matches(pc.utf8_trim_whitespace(cells[:_SAMPLE_CELLS]), _TYPED)):
        return None
    # A file that distinguishes empty text from null has empty text only in text columns.
    if pc.any(pc.equal(cells, "")).as_py():
        return None
    texts = pc.unique(pc.utf8_trim_whitespace(cells))
    texts = texts.filter(pc.not_equal(texts, ""))
    return texts if len(texts) else None


def _inferred_decimal(texts: pa.Array, comma_separated: bool) -> str | None:
    """The decimal mark, if the column has fractions that can be read one way only."""
    if not contains(texts, ".,"):
        return None
    marks = possible_marks(texts)
    if len(marks) != 1 or not contains(texts, marks[0]):
        return None
    # In a comma-separated file, a quoted "1,2" is as likely a list as a number.
    return None if comma_separated and marks == [","] else marks[0]


def _parse(texts: pa.Array, conventions: _Conventions) -> "Column | None":
    if all_match(texts, NUMBER):
        return _numbers(texts, conventions)
    if all_match(texts, _BOOLEAN):
        return pc.equal(pc.utf8_lower(texts), "true")
    if all_match(texts, YEAR_LAST):
        return _year_last_dates(texts, conventions.options.date_order)
    if all_match(texts, DATE):
        if (values := parse_dates(texts)) is None:
            raise _Ambiguous("its dates differ in layout or time zone, or one of them does not exist.")
        return values
    missing = matches(texts, _MISSING)
    others = texts.filter(pc.invert(missing))
    if any(all_match(others, pattern) for pattern in (NUMBER, _BOOLEAN, DATE)):
        example = quoted(texts.filter(missing)[0].as_py())
        message = f"it holds {example}. Pass null_values=[{example}] if that means null."
        raise _Ambiguous(message, "null_values")
    is_number = matches(texts, NUMBER)
    # Digits with a leading zero or plus sign are codes, and their staying text is no surprise.
    odd = texts.filter(pc.invert(pc.or_(is_number, matches(texts, r"\+?[0-9]+"))))
    if len(odd) and _mostly(is_number):
        example = quoted(odd[0].as_py())
        message = f"{example} is not a number. Put the column in text_columns= if it is text."
        raise _Ambiguous(message, "text_columns")
    return None


def _mostly(flags: pa.Array) -> bool:
    return bool(2 * (pc.sum(flags).as_py() or 0) > len(flags))


def _numbers(texts: pa.Array, conventions: _Conventions) -> "Column | None":
    is_whole = are_integers(texts)
    if not is_whole and are_codes(texts):
        return None
    values = parse_numbers(texts, "." if is_whole else _decimal_mark(texts, conventions))
    if values is None:
        raise _Ambiguous("it has numbers with more digits than a float keeps.")
    if conventions.options.decimal or isinstance(values, list) or len(pc.unique(values)) == len(values):
        return values
    seen: dict[float, str] = {}  # sections 1.1 and 1.10 are two keys, and would be one number
    for text, value in zip(texts.to_pylist(), values.to_pylist(), strict=True):
        if (other := seen.setdefault(value, text)) != text:
            problem = f"{quoted(other)} and {quoted(text)} would become one number"
            remedy = f'Pass decimal="{possible_marks(texts)[0]}" to read it as numbers.'
            raise _Ambiguous(f"{problem}. {remedy}", "decimal")
    return values


def _decimal_mark(texts: pa.Array, conventions: _Conventions) -> str:
    if not (marks := possible_marks(texts)):
        raise _Ambiguous("it mixes decimal points and decimal commas.")
    if given := conventions.options.decimal:
        if given not in marks:
            raise _Ambiguous(f'its numbers do not fit decimal="{given}".')
        return given
    if inferred := _inferred_decimal(texts, conventions.comma_separated):
        return inferred
    points_are_decimal = conventions.comma_separated or not contains(texts, ".")
    if points_are_decimal and not has_groups(texts, "."):
        return "."
    # Digits grouped by spaces alone may be phone numbers, whatever the other columns hold.
    if conventions.inferred_decimal in marks and not contains(texts, " "):
        return conventions.inferred_decimal
    example = quoted(texts.filter(pc.match_substring_regex(texts, "[0-9][^0-9eE]|^-?[.,]"))[0].as_py())
    choices = " or ".join(f'decimal="{mark}"' for mark in marks)
    message = f"{example} can be read in more than one way. Pass {choices} to read it as numbers."
    raise _Ambiguous(message, "decimal")


def _year_last_dates(texts: pa.Array, order: str | None) -> pa.Array:
    layouts = [layout for each, layout in YEAR_LAST_LAYOUTS.items() if order in (None, each)]
    readings = [values for layout in layouts if (values := parse_layout(texts, layout)) is not None]
    if not readings:
        how = f'with date_order="{order}"' if order else "either day first or month first"
        raise _Ambiguous(f"not all of its dates exist when read {how}.")
    if not readings[0].equals(readings[-1]):
        example = quoted(texts.filter(pc.not_equal(*readings))[0].as_py())
        message = f'{example} may have the day or the month first. Pass date_order="dmy" or date_order="mdy".'
        raise _Ambiguous(message, "date_order")
    return readings[0]
