"""Filters on a column, read in its type, and the SQL for them. A request's values are always bound."""

import datetime as dt
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from tablevault.errors import ArgumentError
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted
from tablevault.vault import TableVault
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.states import CHECKED, STATES, rows_in


@dataclass(frozen=True)
class Condition:
    text: str
    parameters: tuple[Any, ...] = ()

    @classmethod
    def joined(cls, word: str, parts: list["Condition"], otherwise: str) -> "Condition":
        text = f" {word} ".join(f"({each.text})" for each in parts)
        return cls(text or otherwise, tuple(value for each in parts for value in each.parameters))


def table_sql(shown: InstanceView) -> str:
    table = _quoted(f"{shown.table}({shown.id})")
    if aliases := ", ".join(each.alias for each in shown.columns if each.alias):
        return f"(SELECT row_number() OVER () - 1 AS _row, {aliases} FROM {table} AS stored({aliases}))"
    return table


def cell_sql(column: GridColumn) -> str:
    return column.alias or _quoted(column.name)


def _local_sql(column: GridColumn) -> str:
    """The cell, and for a zoned time the time on its zone's clocks, which is what the grid shows."""
    cell = cell_sql(column)
    if not (zone := re.fullmatch(r"timestamp\[\w+, tz=([\w/+:-]+)\]", column.type)):
        return cell
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone[1]):
        return f"(timezone('UTC', {cell}) {offset[1]} INTERVAL {int(offset[2]) * 60 + int(offset[3])} MINUTE)"
    return f"timezone('{zone[1]}', {cell})"


def _text_sql(column: GridColumn) -> str:
    return f"CAST({_local_sql(column)} AS VARCHAR)"


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


@dataclass(frozen=True)
class FilterKind:
    """A way to test a cell, such as "contains"."""

    words: str
    takes_value: bool = True
    adds_up: bool = False
    """A second filter of this kind on a column narrows the first, and does not replace it."""
    operator: str = ""


FILTER_KINDS = {
    "is": FilterKind("is", operator="="),
    "not": FilterKind("is not", adds_up=True, operator="IS DISTINCT FROM"),
    "has": FilterKind("contains", adds_up=True),
    "min": FilterKind("is at least", operator=">="),
    "max": FilterKind("is at most", operator="<="),
    **{name: FilterKind(f"is {name}", takes_value=False) for name in ("empty", *STATES, "unchecked")},
    "filled": FilterKind("is not empty", takes_value=False),
}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


@dataclass(frozen=True)
class Filter:
    column: GridColumn
    test: str
    value: str

    def __post_init__(self) -> None:
        if FILTER_KINDS[self.test].operator:
            self._comparison()

    @property
    def parameter(self) -> str:
        return f"{self.test}.{self.column.name}"

    @property
    def words(self) -> str:
        test = FILTER_KINDS[self.test]
        return f"{self.column.name} {test.words} {self.value if test.takes_value else ''}".strip()

    def condition(self, tv: TableVault, shown: InstanceView) -> Condition:
        text = _text_sql(self.column)
        if self.test in STATES:
            return among(rows_in(tv, shown, (self.test,), self.column))
        if self.test == "unchecked":
            return among(rows_in(tv, shown, CHECKED, self.column), "NOT IN")
        if self.test in ("empty", "filled"):
            return Condition(f"coalesce({text}, '') {'=' if self.test == 'empty' else '<>'} ''")
        if self.test == "has":
            return Condition(f"contains(lower({text}), lower(?))", (self.value,))
        return self._comparison()

    def _comparison(self) -> Condition:
        try:
            cell, kind, value = _operands(self.column, self.value)
        except (ValueError, ArithmeticError, KeyError):
            wanted = (
                "numbers, such as 1000 or 0.5" if self.column.is_number else type_wanted(self.column.type)
            )
            raise ArgumentError(
                f'column "{self.column.name}" holds {wanted}, not {shorten(self.value)}'
            ) from None
        return Condition(f"{cell} {FILTER_KINDS[self.test].operator} TRY_CAST(? AS {kind})", (value,))


def among(rows: list[int], word: str = "IN") -> Condition:
    """As one text, which binds far faster than a long list."""
    return Condition(f"_row {word} (SELECT unnest(CAST(? AS BIGINT[])))", (str(rows),))


def _operands(column: GridColumn, given: str) -> tuple[str, str, str]:
    """What to compare, the SQL type to compare it in, and the value in that type's spelling."""
    cell, text = cell_sql(column), given.strip()
    if column.is_number:
        number = Decimal(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
        is_whole = abs(number) < 2**64 and number == int(number)
        # A float cannot tell large integers apart, and 0.1 is another number in 32 bits than in 64.
        kind = "FLOAT" if column.type == "float" else "HUGEINT" if is_whole else "DOUBLE"
        return cell, kind, str(int(number) if is_whole else float(number))
    if column.type == "bool":
        return cell, "BOOLEAN", str(_TRUTH[text.lower()])
    if column.type.startswith(("date", "timestamp")):
        time = dt.datetime.fromisoformat(text)
        if len(text) <= len("2020-05-06"):  # a day stands for all its moments
            return f"CAST({_local_sql(column)} AS DATE)", "DATE", str(time.date())
        if time.tzinfo and "tz=" in column.type:
            return cell, "TIMESTAMPTZ", time.isoformat()
        return _local_sql(column), "TIMESTAMP", str(time.replace(tzinfo=None))
    if column.type.startswith("time"):
        return cell, "TIME", str(dt.time.fromisoformat(text))
    return _text_sql(column), "VARCHAR", given
