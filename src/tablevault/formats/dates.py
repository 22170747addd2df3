"""Read text as dates and times. Functions take a column's distinct texts, without nulls."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from tablevault.formats.numbers import all_match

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
_ORDERED_LAYOUTS = {
    "dmy": f"(?P<day>{_PART})[-/.](?P<month>{_PART})[-/.](?P<year>{_YEAR})",
    "mdy": f"(?P<month>{_PART})[-/.](?P<day>{_PART})[-/.](?P<year>{_YEAR})",
}
_UNNAMED_TIME = re.sub(r"\?P<\w+>", "?:", _TIME)

YEAR_LAST = f"{_PART}[-/.]{_PART}[-/.]{_YEAR}{_UNNAMED_TIME}"
DATE = "|".join(
    [_ISO, YEAR_LAST, *(re.sub(r"\?P<\w+>", "?:", layout) + _UNNAMED_TIME for layout in _PLAIN_LAYOUTS)]
)


def parse_dates(texts: pa.Array) -> "pa.Array | None":
    """Dates that start with the year or name the month; None unless all are real and of one layout."""
    if all_match(texts, _ISO):
        return _from_iso(texts)
    readings = (_from_layout(texts, layout) for layout in _PLAIN_LAYOUTS)
    return next((dates for dates in readings if dates is not None), None)


def parse_year_last(texts: pa.Array, order: str) -> "pa.Array | None":
    """Dates such as 01/02/2024, read day first (dmy) or month first (mdy); None unless all are real."""
    return _from_layout(texts, _ORDERED_LAYOUTS[order])


def _from_layout(texts: pa.Array, layout: str) -> "pa.Array | None":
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
