"""Search, filter, sort and page an instance in SQL.

A request's values are read in their column's type, and always bound. Only a few pages' positions reach
Python.
"""

import datetime as dt
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, TypeVar

from tablevault.errors import ArgumentError, NotFoundError, TableVaultError
from tablevault.values.records import Record
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import CHECKED, PAGE_SIZE, STATES, PageRequest, Paging, one_of

T = TypeVar("T")
_BLOCK = 20 * PAGE_SIZE


class Condition(Record, frozen=True):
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


def key_sql(shown: InstanceView, names: tuple[str, ...]) -> str:
    """Some key columns as a list of texts, which is equal for the same key in another table."""
    return f"[{', '.join(f'CAST({cell_sql(shown.column(name))} AS VARCHAR)' for name in names)}]"


def _local_sql(column: GridColumn) -> str:
    """The cell, and for a zoned time the time on its zone's clocks, which is what the grid shows."""
    cell = cell_sql(column)
    if column.type == "json":  # whichever type SQL gives it
        return f"to_json({cell})"
    if not (zone := re.fullmatch(r"timestamp\[\w+, tz=([\w/+:-]+)\]", column.type)):
        return cell
    if offset := re.fullmatch(r"([+-])(\d\d):?(\d\d)", zone[1]):
        return f"(timezone('UTC', {cell}) {offset[1]} INTERVAL {int(offset[2]) * 60 + int(offset[3])} MINUTE)"
    return f"timezone('{zone[1]}', {cell})"


def _text_sql(column: GridColumn) -> str:
    return f"CAST({_local_sql(column)} AS VARCHAR)"


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


class FilterKind(Record, frozen=True):
    """A way to test a cell, such as "contains"."""

    words: str
    takes_value: bool = True
    adds_up: bool = False
    """A second filter of this kind on a column narrows the first, and does not replace it."""
    operator: str = ""


_TAKE_NO_VALUE = ("empty", *STATES, "checked", "unchecked")
FILTER_KINDS = {
    "is": FilterKind("is", operator="="),
    "not": FilterKind("is not", adds_up=True, operator="IS DISTINCT FROM"),
    "has": FilterKind("contains", adds_up=True),
    "min": FilterKind("is at least", operator=">="),
    "max": FilterKind("is at most", operator="<="),
    **{name: FilterKind(f"is {name}", takes_value=False) for name in _TAKE_NO_VALUE},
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

    def condition(self, shown: InstanceView) -> Condition:
        text = _text_sql(self.column)
        if self.test in STATES:
            return among(shown.rows_in((self.test,), self.column))
        if self.test in ("checked", "unchecked"):
            return among(shown.rows_in(CHECKED, self.column), "IN" if self.test == "checked" else "NOT IN")
        if self.test in ("empty", "filled"):
            return Condition(f"coalesce({text}, '') {'=' if self.test == 'empty' else '<>'} ''")
        if self.test == "has":
            return Condition(f"contains(lower({text}), lower(?))", (self.value,))
        return self._comparison()

    def _comparison(self) -> Condition:
        try:
            cell, kind, value = _operands(self.column, self.value)
        except (ValueError, ArithmeticError, KeyError):
            column = self.column
            wanted = "numbers, such as 1000 or 0.5" if column.is_number else type_wanted(column.type)
            raise ArgumentError(f'column "{column.name}" holds {wanted}, not {shorten(self.value)}') from None
        return Condition(f"{cell} {FILTER_KINDS[self.test].operator} TRY_CAST(? AS {kind})", (value,))


def among(rows: list[int], word: str = "IN") -> Condition:
    """As one text, which binds far faster than a long list."""
    return Condition(f"_row {word} (SELECT unnest(CAST(? AS BIGINT[])))", (str(rows),))


def _operands(column: GridColumn, given: str) -> tuple[str, str, str]:
    """What to compare, the SQL type to compare it in, and the value in that type's spelling."""
    cell, text = cell_sql(column), given.strip()
    if column.type == "json" and re.fullmatch(r"-?\d+(\.\d+)?", text):
        return f"TRY_CAST({_text_sql(column)} AS DOUBLE)", "DOUBLE", text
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


@dataclass(frozen=True)
class GridQuery:
    """The search, filters and sort order that select the rows of the grid."""

    shown: InstanceView
    search: str = ""
    filters: tuple[Filter, ...] = ()
    state: str | None = None
    sort: GridColumn | None = None
    order: str = "asc"
    problems: tuple[tuple[str, str, TableVaultError], ...] = field(default=(), compare=False)
    """Each parameter that cannot be used, its value, and why. The page goes on without it, and says so."""
    beside: tuple[tuple[InstanceView, GridColumn], ...] = ()
    """The columns of source tables that are on show, which the search covers too."""

    @classmethod
    def from_request(cls, visit: PageRequest, shown: InstanceView) -> "GridQuery":
        problems = []

        def read(name: str, parse: Callable[[str], T], value: str | None = None) -> T | None:
            if (value := value or visit.given.get(name)) is None:
                return None
            try:
                return parse(value)
            except (ArgumentError, NotFoundError) as error:
                problems.append((name, value, error))
                return None

        def parse_filter(parameter: str, value: str) -> Filter:
            test, _, name = parameter.partition(".")
            return Filter(shown.column(name), one_of("a filter", test, FILTER_KINDS), value)

        filters = [read(name, partial(parse_filter, name), text) for name, text in visit.query if "." in name]
        search = visit.given.get("q", "").strip()
        state = read("show", lambda text: one_of("show", text, STATES))
        sort = read("sort", shown.column)
        order = read("order", lambda text: one_of("order", text, ["asc", "desc"])) or "asc"
        return cls(shown, search, tuple(filter(None, filters)), state, sort, order, tuple(problems))

    @property
    def is_narrowed(self) -> bool:
        return bool(self.search or self.filters or self.state)

    def where(self) -> Condition:
        parts = [each.condition(self.shown) for each in self.filters]
        if self.search:
            may_be_number = set(self.search.lower()) <= set("0123456789+-.einfa")  # writing them out is slow
            own = (each for each in self.shown.columns if may_be_number or not each.is_number)
            filters = (Filter(each, "has", self.search) for each in own if not each.is_vector)
            searched = [each.condition(self.shown) for each in filters]
            searched += [self._found_in(source, each) for source, each in self.beside if not each.is_vector]
            parts.append(Condition.joined("OR", searched, "false"))
        if self.state:
            parts.append(among(self.shown.rows_in((self.state,))))
        return Condition.joined("AND", parts, "true")

    def _found_in(self, source: InstanceView, column: GridColumn) -> Condition:
        found = Filter(column, "has", self.search).condition(source)
        keys = f"SELECT {key_sql(source, source.key)} FROM {table_sql(source)} WHERE {found.text}"
        return Condition(f"{key_sql(self.shown, source.key)} IN ({keys})", found.parameters)

    def page(self, number: int, row: int | None) -> tuple[Paging, list[int]]:
        """The positions on a page: the one that holds `row` if the query finds that, else `number`."""
        if not self.is_narrowed and not self.sort:
            if row is not None and row < self.shown.rows:
                number = row // PAGE_SIZE + 1
            paging = Paging(number, self.shown.rows)
            return paging, list(range(paging.start, paging.stop))
        place = f"row_number() OVER (ORDER BY {self.order_sql}) - 1"
        if row is not None and (places := self.select(place, f"QUALIFY _row = {row:d}")):
            number = places[0] // PAGE_SIZE + 1
        paging = Paging(number, _count(self) if self.is_narrowed else self.shown.rows)
        block, start = divmod(paging.start, _BLOCK)
        return paging, _block(self, block)[start : start + PAGE_SIZE] if paging.total else []

    def select(self, number: str, clauses: str = "") -> list[int]:
        """The values of one whole-number SQL expression over the rows that are found."""
        where = self.where()
        text = f"SELECT {number} FROM {table_sql(self.shown)} WHERE {where.text} {clauses}"
        return [int(each) for each in self.shown.tv.sql(text, parameters=where.parameters).iloc[:, 0]]

    @property
    def order_sql(self) -> str:
        terms = [cell_sql(self.sort)] if self.sort else []
        if self.sort and self.sort.type == "json":  # numbers by value, and then the rest by their text
            terms = [f"TRY_CAST({_text_sql(self.sort)} AS DOUBLE)", _text_sql(self.sort)]
        return ", ".join([*(f"{term} {self.order} NULLS LAST" for term in terms), "_row"])


@lru_cache(maxsize=16)
def _count(query: GridQuery) -> int:
    first = _block(query, 0)
    return len(first) if len(first) < _BLOCK else query.select("count(*)")[0]


@lru_cache(maxsize=16)
def _block(query: GridQuery, number: int) -> list[int]:
    """Some pages' positions. They are kept, so that turning a page seldom searches or sorts again."""
    return query.select("_row", f"ORDER BY {query.order_sql} LIMIT {_BLOCK} OFFSET {number * _BLOCK}")
