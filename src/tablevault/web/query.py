"""Search, filter, sort and page an instance, in SQL. Request values are always bound parameters."""

from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from tablevault.errors import ArgumentError, suggest
from tablevault.values.text import shorten
from tablevault.vault import TableVault
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import PAGE_SIZE, PageRequest, Paging, records

TESTS = {
    "is": "is",
    "not": "is not",
    "has": "contains",
    "min": "is at least",
    "max": "is at most",
    "empty": "is empty",
    "filled": "is not empty",
}
STATES = ("failed", "corrected", "confirmed", "lapsed")
_OPERATORS = {"is": "=", "not": "IS DISTINCT FROM", "min": ">=", "max": "<="}
_CELL_WIDTH = 120


def _source(shown: InstanceView) -> str:
    table = _quoted(f"{shown.table}({shown.id})")
    if aliases := ", ".join(each.alias for each in shown.columns if each.alias):
        return f"(SELECT row_number() OVER () - 1 AS _row, {aliases} FROM {table} AS stored({aliases}))"
    return table


def _cell(column: GridColumn) -> str:
    return column.alias or _quoted(column.name)


def _cell_text(column: GridColumn) -> str:
    return f"CAST({_cell(column)} AS VARCHAR)"


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))


@dataclass(frozen=True)
class Filter:
    column: GridColumn
    test: str
    value: str

    @property
    def parameter(self) -> str:
        return f"{self.test}.{self.column.name}"

    @property
    def takes_value(self) -> bool:
        return self.test not in ("empty", "filled")

    def condition(self) -> tuple[str, list[Any]]:
        text = _cell_text(self.column)
        if not self.takes_value:
            return f"coalesce({text}, '') {'=' if self.test == 'empty' else '<>'} ''", []
        if self.test == "has":
            return f"contains(lower({text}), lower(?))", [self.value]
        if not self.column.is_number:
            return f"{text} {_OPERATORS[self.test]} ?", [self.value]
        try:
            number = Decimal(self.value)
            is_whole = abs(number) < 2**64 and number == int(number)
        except ArithmeticError:
            raise ArgumentError(
                f'column "{self.column.name}" holds numbers, and {shorten(self.value)} is not one'
            ) from None
        # A float cannot tell large integers apart, and 0.1 is another number in 32 bits than in 64.
        kind = "FLOAT" if self.column.type == "float" else "HUGEINT" if is_whole else "DOUBLE"
        given = str(int(number) if is_whole else float(number))
        return f"{_cell(self.column)} {_OPERATORS[self.test]} TRY_CAST(? AS {kind})", [given]


@dataclass(frozen=True)
class GridQuery:
    """The search, filters and sort order that select the rows of the grid."""

    shown: InstanceView
    search: str
    filters: tuple[Filter, ...]
    state: str | None
    sort: GridColumn | None
    order: str

    @classmethod
    def from_request(cls, visit: PageRequest, shown: InstanceView) -> "GridQuery":
        given, filters = visit.given, []
        for parameter, value in given.items():
            test, is_filter, name = parameter.partition(".")
            if is_filter:
                filters.append(Filter(shown.column(name), _one_of("a filter", test, list(TESTS)), value))
        return cls(
            shown,
            given.get("q", ""),
            tuple(filters),
            _one_of("show", given["show"], list(STATES)) if "show" in given else None,
            shown.column(given["sort"]) if "sort" in given else None,
            _one_of("order", given.get("order", "asc"), ["asc", "desc"]),
        )

    def page(self, tv: TableVault, number: int, row: int | None) -> tuple[Paging, list[int]]:
        """The positions on a page: the one that holds `row` if the query finds that, else `number`."""
        found = _positions(tv, self)
        if row is not None and len(places := np.flatnonzero(found == row)):
            number = int(places[0]) // PAGE_SIZE + 1
        paging = Paging.nearest(number, len(found))
        return paging, found[paging.start : paging.stop].tolist()


@lru_cache(maxsize=8)
def _positions(tv: TableVault, query: GridQuery) -> npt.NDArray[np.int64]:
    """Every row that matches, in order. It is kept, so turning a page neither searches nor sorts again."""
    shown, conditions = query.shown, [each.condition() for each in query.filters]
    if query.search:
        may_be_number = set(query.search.lower()) <= set("0123456789+-.einfa")  # writing them out is slow
        columns = [
            each for each in shown.columns if not each.is_vector and (may_be_number or not each.is_number)
        ]
        searched = [Filter(each, "has", query.search).condition() for each in columns]
        either = " OR ".join(text for text, _ in searched) or "false"
        conditions.append((f"({either})", [query.search] * len(searched)))
    found = np.arange(shown.rows, dtype=np.int64)
    if conditions or query.sort:
        where = " AND ".join(text for text, _ in conditions) or "true"
        order = f"{_cell(query.sort)} {query.order} NULLS LAST, " if query.sort else ""
        found = tv.sql(
            f"SELECT _row FROM {_source(shown)} WHERE {where} ORDER BY {order}_row",
            parameters=[value for _, values in conditions for value in values],
        )["_row"].to_numpy(np.int64)
    if query.state:
        marked = marks(tv, shown)
        found = found[np.isin(found, marked["row"][marked["state"] == query.state])]
    return found


@lru_cache(maxsize=4)
def marks(tv: TableVault, shown: InstanceView) -> pd.DataFrame:
    found = tv.get_marks(shown.table, shown.id)
    return found[found["state"].isin(STATES)]


def texts(tv: TableVault, shown: InstanceView, rows: list[int]) -> list[tuple[int, list[str | None]]]:
    """The start of each cell in some rows. Vectors, which may fill gigabytes, are not read."""
    if not rows:
        return []
    starts = [
        "'[…]'" if each.is_vector else f"left({_cell_text(each)}, {_CELL_WIDTH})" for each in shown.columns
    ]
    named = (f"{start} AS text{number}" for number, start in enumerate(starts))
    found = tv.sql(
        f"SELECT {', '.join(['_row', *named])} FROM {_source(shown)} "
        f"WHERE _row IN ({', '.join('?' * len(rows))})",
        parameters=rows,
    )
    by_row = {each.pop("_row"): list(each.values()) for each in records(found)}
    return [(row, by_row[row]) for row in rows]


def _one_of(name: str, given: str, known: list[str]) -> str:
    if given not in known:
        raise ArgumentError(f"{name} cannot be {shorten(given)}.{suggest(given, known)}")
    return given
