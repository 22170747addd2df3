"""A filter on one column: what the user typed, read in the column's type, as a condition in SQL."""

import datetime as dt
import re
from dataclasses import dataclass
from decimal import Decimal

from tablevault.errors import ArgumentError
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted
from tablevault.vault import TableVault
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.sqltext import Condition, cell_sql, local_sql, text_sql
from tablevault.web.states import CHECKED, STATES, rows_in


@dataclass(frozen=True)
class Test:
    words: str
    takes_value: bool = True
    adds_up: bool = False
    """A second filter of this kind on a column narrows the first, and does not replace it."""
    operator: str = ""


TESTS = {
    "is": Test("is", operator="="),
    "not": Test("is not", adds_up=True, operator="IS DISTINCT FROM"),
    "has": Test("contains", adds_up=True),
    "min": Test("is at least", operator=">="),
    "max": Test("is at most", operator="<="),
    **{name: Test(f"is {name}", takes_value=False) for name in ("empty", *STATES, "unchecked")},
    "filled": Test("is not empty", takes_value=False),
}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


@dataclass(frozen=True)
class Filter:
    column: GridColumn
    test: str
    value: str

    def __post_init__(self) -> None:
        if TESTS[self.test].operator:
            self._comparison()

    @property
    def parameter(self) -> str:
        return f"{self.test}.{self.column.name}"

    @property
    def words(self) -> str:
        test = TESTS[self.test]
        return f"{self.column.name} {test.words} {self.value if test.takes_value else ''}".strip()

    def condition(self, tv: TableVault, shown: InstanceView) -> Condition:
        text = text_sql(self.column)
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
        return Condition(f"{cell} {TESTS[self.test].operator} TRY_CAST(? AS {kind})", (value,))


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
            return f"CAST({local_sql(column)} AS DATE)", "DATE", str(time.date())
        if time.tzinfo and "tz=" in column.type:
            return cell, "TIMESTAMPTZ", time.isoformat()
        return local_sql(column), "TIMESTAMP", str(time.replace(tzinfo=None))
    if column.type.startswith("time"):
        return cell, "TIME", str(dt.time.fromisoformat(text))
    return text_sql(column), "VARCHAR", given
