"""Read JSON and JSON Lines. Values keep the types that the file gives them."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

import pyarrow as pa

from tablevault.errors import ArgumentError, suggest
from tablevault.formats import limits
from tablevault.formats.incoming import ColumnsWithGaps
from tablevault.formats.tables.header import quoted
from tablevault.formats.tables.inference import Column, is_exact, to_column

_SPARSE = 10  # cells for each value that the file holds
_CHUNK_COST = 100  # cells that take as long to make as one more chunk of a column
_TOO_DEEP = f"has a value nested more than {limits.MAX_JSON_DEPTH} deep, which is the limit."
_NOT_SPACE = re.compile(r"\S")
_LIKELY_CAUSES = (
    (re.compile(r"//|/\*|#"), "JSON has no comments"),
    (re.compile(r"```"), "remove the Markdown fence"),
    (re.compile(r"['‘’“”]"), 'JSON takes straight double quotes (")'),
    (re.compile(r"True|False|None"), "JSON writes true, false and null"),
    (re.compile(r",?\s*[\]}]"), "look for a comma before the closing bracket"),
    (re.compile(r"\s*\Z"), "the file seems to be cut short"),
)


def read_json(text: str, name: str, records_key: str | None) -> dict[str, Column]:
    top, *others = (value for _, value in _values(text, name))
    if others and records_key is None:
        return read_json_lines(text, name)
    if others:
        raise ArgumentError(f"{name} holds several JSON values, each of them a row. Leave records_key out.")
    if records_key is not None:
        keys = [key for key in top if isinstance(top[key], list)] if isinstance(top, dict) else []
        if records_key not in keys:
            hint = suggest(records_key, keys)
            raise ArgumentError(f"{name} has no list under the key {quoted(records_key)}.{hint}")
        top = top[records_key]
    if isinstance(top, dict):
        return _from_object(top, name)
    rows = top if isinstance(top, list) else [top]
    if (odd := _odd_row(rows)) is not None:
        raise ArgumentError(f"{name}: item {odd + 1} is not an object, though other items are.")
    return _from_rows(rows, name)


def read_json_lines(text: str, name: str) -> dict[str, Column]:
    rows = [row for _, row in _values(text, name)]
    if (odd := _odd_row(rows)) is not None:
        line = _line(text, [offset for offset, _ in _values(text, name)][odd])
        raise ArgumentError(f"{name}, line {line}: this value is not an object, though others are.")
    if len(rows) == 1 and _is_records(rows[0]):
        message = f'{name} holds one list of objects, not one object a line. Pass format="json".'
        raise ArgumentError(message).advising("format")
    return _from_rows(rows, name)


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """Each top-level value with its offset; at least one. A value may span lines."""
    # Not strict: a raw tab or line break inside a string has only one reading.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_fraction, strict=False)
    if not (start := _NOT_SPACE.search(text)):
        raise ArgumentError(f"{name} is empty: it has no rows.")
    while start:
        offset = start.start()
        try:
            value, end = decoder.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            cause = next((f"; {hint}" for sign, hint in _LIKELY_CAUSES if sign.match(text, error.pos)), "")
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            message = f"{name}, line {_line(text, error.pos)}: not valid JSON ({problem}){cause}."
            raise ArgumentError(message) from None
        except RecursionError:
            raise ArgumentError(f"{name} {_TOO_DEEP}") from None
        except (ArgumentError, ValueError, InvalidOperation) as error:
            why = error if isinstance(error, ArgumentError) else "a number is too long. Write it as text."
            raise ArgumentError(f"{name}, in the value from line {_line(text, offset)}: {why}") from None
        yield offset, value
        start = _NOT_SPACE.search(text, end)


def _line(text: str, offset: int) -> int:
    return (text.count("\n", 0, offset) or text.count("\r", 0, offset)) + 1


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ArgumentError(f"an object has the key {quoted(key)} twice. Remove or rename one.")
    return result


def _fraction(text: str) -> float | Decimal:
    number = float(text)
    return number if is_exact(text, number) else Decimal(text)


def _is_records(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _odd_row(rows: list[Any]) -> int | None:
    if not any(isinstance(row, dict) for row in rows):
        return None
    return next((position for position, row in enumerate(rows) if not isinstance(row, dict)), None)


def _from_object(top: dict[str, Any], name: str) -> dict[str, Column]:
    one_row = 'format="jsonl" to read the whole object as one row'
    if wrapping := [key for key, value in top.items() if _is_records(value)]:
        if len(top) == 1:
            return _from_rows(top[wrapping[0]], name)
        problem = f"{name} holds an object, and the rows may be under one of its keys"
        remedy = f"Pass records_key={quoted(wrapping[0])} to read that list, or {one_row}."
        raise ArgumentError(f"{problem}. {remedy}").advising("records_key", "format")
    values = list(top.values())
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        limits.check_shape(name, len(values[0]), len(values))
        return {column: _column(cells, name) for column, cells in top.items()}
    if values and all(isinstance(value, dict) for value in values):
        remedy = f'Save it as a list of objects (orient="records" in pandas), or pass {one_row}.'
        raise ArgumentError(f"{name} holds an object of objects, whose keys may be rows or columns. {remedy}")
    return _from_rows([top], name)


def _from_rows(rows: list[Any], name: str) -> dict[str, Column]:
    if rows and not isinstance(rows[0], dict):
        return {"value": _column(rows, name)}
    columns = dict.fromkeys(key for row in rows for key in row)
    if not columns:
        raise ArgumentError(f"{name} is empty: it names no columns.")
    limits.check_shape(name, len(rows), len(columns))
    size, filled = len(rows) * len(columns), sum(map(len, rows))
    if size > (most := limits.grown(limits.JSON_CELLS, filled)):
        raise ArgumentError(
            f"{name} has {filled:,} values under {len(columns):,} keys, which would make {size:,} cells, and "
            f"the limit for so few values is {most:,}. Put the keys that vary into an object under one key."
        )
    if size <= _SPARSE * filled:
        dense = {each: _column([row.get(each) for row in rows], name) for each in columns}
        return ColumnsWithGaps(dense, rows)
    present: dict[str, dict[int, Any]] = {column: {} for column in columns}
    for number, row in enumerate(rows):
        for column, cell in row.items():
            present[column][number] = cell
    nulls = cache(lambda kind: pa.nulls(len(rows), kind))
    return ColumnsWithGaps({each: _spread(present[each], len(rows), name, nulls) for each in columns}, rows)


def _spread(cells: dict[int, Any], count: int, name: str, nulls: Callable[[pa.DataType], pa.Array]) -> Column:
    """A column from the cells of some rows. The runs of nulls in all such columns share their memory."""
    values = _column(list(cells.values()), name)
    if isinstance(values, list) or len(cells) * _CHUNK_COST > count:
        column: list[Any] = [None] * count
        for number, cell in cells.items():
            column[number] = cell
        return to_column(column)
    if values.type == pa.string():
        values = values.cast(pa.large_string())  # as it is stored; a later cast would copy the nulls
    blank, chunks, done = nulls(values.type), [], 0
    for place, number in enumerate(cells):
        chunks += [blank[done:number], values[place : place + 1]]
        done = number + 1
    return pa.chunked_array([*chunks, blank[done:]])


def _column(cells: list[Any], name: str) -> Column:
    column = to_column(cells)
    level = cells if isinstance(column, list) else []
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        if not (nested := [value for value in level if isinstance(value, list | dict)]):
            return column
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
    raise ArgumentError(f"{name} {_TOO_DEEP}")
