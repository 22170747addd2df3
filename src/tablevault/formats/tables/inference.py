"""Decide the type of each column of text. Where that would lose or guess something, it stays text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tablevault.errors import warn
from tablevault.formats.tables import parsing
from tablevault.formats.tables.header import quoted
from tablevault.formats.tables.options import ReadOptions
from tablevault.formats.tables.parsing import Column, all_match, matches

_BOOLEAN = "(?i:true|false)"
_MISSING = r"(?i:na|n/a|nan|null|none|-|\?|\\N|#[A-Z/0]+[!?]?)"
_TYPED = f"{parsing.NUMBER}|{_BOOLEAN}|{parsing.DATE}|{_MISSING}|"
_SAMPLE_CELLS = 100


class _Ambiguous(Exception):
    """Its arguments are why a column that looks typed stays text, and any option that would resolve that."""


@dataclass(frozen=True)
class _Conventions:
    options: ReadOptions
    inferred_decimal: str | None  # from the file's unambiguous columns
    comma_separated: bool


def infer_types(
    columns: Mapping[str, pa.ChunkedArray],
    name: str,
    options: ReadOptions,
    as_text: Collection[str] = (),
    *,
    comma_separated: bool,
) -> dict[str, Column]:
    as_text = options.text_columns_among(name, list(columns)).union(as_text)
    if options.null_values:
        nulls, null = pa.array(options.null_values, pa.string()), pa.scalar(None, pa.string())
        columns = {
            column: pc.if_else(pc.is_in(pc.utf8_trim_whitespace(cells), nulls), null, cells)
            for column, cells in columns.items()
        }
    candidates = {
        column: texts
        for column, cells in columns.items()
        if column not in as_text and (texts := _distinct_if_typed(cells)) is not None
    }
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
    if all_match(texts, parsing.NUMBER):
        return "int" if parsing.are_integers(texts) else None if parsing.are_codes(texts) else "float"
    if all_match(texts, parsing.DATE):
        return "datetime" if parsing.contains(texts, ":") else "date"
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
    if not parsing.contains(texts, ".,"):
        return None
    marks = parsing.possible_marks(texts)
    if len(marks) != 1 or not parsing.contains(texts, marks[0]):
        return None
    # In a comma-separated file, a quoted "1,2" is as likely a list as a number.
    return None if comma_separated and marks == [","] else marks[0]


def _parse(texts: pa.Array, conventions: _Conventions) -> "Column | None":
    if all_match(texts, parsing.NUMBER):
        return _numbers(texts, conventions)
    if all_match(texts, _BOOLEAN):
        return pc.equal(pc.utf8_lower(texts), "true")
    if all_match(texts, parsing.YEAR_LAST):
        return _year_last_dates(texts, conventions.options.date_order)
    if all_match(texts, parsing.DATE):
        if (values := parsing.parse_dates(texts)) is None:
            raise _Ambiguous("its dates differ in layout or time zone, or one of them does not exist.")
        return values
    missing = matches(texts, _MISSING)
    others = texts.filter(pc.invert(missing))
    if any(all_match(others, pattern) for pattern in (parsing.NUMBER, _BOOLEAN, parsing.DATE)):
        example = quoted(texts.filter(missing)[0].as_py())
        raise _Ambiguous(
            f"it holds {example}. Pass null_values=[{example}] if that means null.", "null_values"
        )
    is_number = matches(texts, parsing.NUMBER)
    # Digits with a leading zero or plus sign are codes, and their staying text is no surprise.
    odd = texts.filter(pc.invert(pc.or_(is_number, matches(texts, r"\+?[0-9]+"))))
    if len(odd) and _mostly(is_number):
        example = quoted(odd[0].as_py())
        raise _Ambiguous(
            f"{example} is not a number. Put the column in text_columns= if it is text.", "text_columns"
        )
    return None


def _mostly(flags: pa.Array) -> bool:
    return bool(2 * (pc.sum(flags).as_py() or 0) > len(flags))


def _numbers(texts: pa.Array, conventions: _Conventions) -> "Column | None":
    if parsing.are_integers(texts):
        values = parsing.parse_numbers(texts, ".")
    elif parsing.are_codes(texts):
        return None
    else:
        values = parsing.parse_numbers(texts, _decimal_mark(texts, conventions))
    if values is None:
        raise _Ambiguous("it has numbers with more digits than a float keeps.")
    if conventions.options.decimal is None:
        _check_distinct(texts, values)
    return values


def _decimal_mark(texts: pa.Array, conventions: _Conventions) -> str:
    marks = parsing.possible_marks(texts)
    if not marks:
        raise _Ambiguous("it mixes decimal points and decimal commas.")
    if given := conventions.options.decimal:
        if given not in marks:
            raise _Ambiguous(f'its numbers do not fit decimal="{given}".')
        return given
    if inferred := _inferred_decimal(texts, conventions.comma_separated):
        return inferred
    points_are_decimal = conventions.comma_separated or not parsing.contains(texts, ".")
    if points_are_decimal and not parsing.has_groups(texts, "."):
        return "."
    # Digits grouped by spaces alone may be phone numbers, whatever the other columns hold.
    if conventions.inferred_decimal in marks and not parsing.contains(texts, " "):
        return conventions.inferred_decimal
    example = quoted(texts.filter(pc.match_substring_regex(texts, "[0-9][^0-9eE]|^-?[.,]"))[0].as_py())
    choices = " or ".join(f'decimal="{mark}"' for mark in marks)
    raise _Ambiguous(
        f"{example} can be read in more than one way. Pass {choices} to read it as numbers.", "decimal"
    )


def _check_distinct(texts: pa.Array, values: Column) -> None:
    """Sections 1.1 and 1.10 are two keys, and would be one number."""
    if isinstance(values, list) or len(pc.unique(values)) == len(values):
        return
    seen: dict[float, str] = {}
    for text, value in zip(texts.to_pylist(), values.to_pylist(), strict=True):
        if (other := seen.setdefault(value, text)) != text:
            mark = parsing.possible_marks(texts)[0]
            raise _Ambiguous(
                f"{quoted(other)} and {quoted(text)} would become one number. "
                f'Pass decimal="{mark}" to read it as numbers.',
                "decimal",
            )


def _year_last_dates(texts: pa.Array, order: str | None) -> pa.Array:
    layouts = [layout for each, layout in parsing.YEAR_LAST_LAYOUTS.items() if order in (None, each)]
    readings = [values for layout in layouts if (values := parsing.parse_layout(texts, layout)) is not None]
    if not readings:
        how = f'with date_order="{order}"' if order else "either day first or month first"
        raise _Ambiguous(f"not all of its dates exist when read {how}.")
    if not readings[0].equals(readings[-1]):
        example = quoted(texts.filter(pc.not_equal(*readings))[0].as_py())
        raise _Ambiguous(
            f'{example} may have the day or the month first. Pass date_order="dmy" or date_order="mdy".',
            "date_order",
        )
    return readings[0]
