"""Search, filter, sort and page an instance, in SQL. Only a few pages' positions reach Python."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import TypeVar

from tablevault.errors import ArgumentError, NotFoundError, TableVaultError
from tablevault.vault import TableVault
from tablevault.web.filters import FILTER_KINDS, Condition, Filter, among, cell_sql, table_sql
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import PAGE_SIZE, PageRequest, Paging, one_of
from tablevault.web.states import STATES, rows_in

T = TypeVar("T")
_BLOCK = 20 * PAGE_SIZE


@dataclass(frozen=True)
class Problem:
    """A parameter that cannot be used. The page goes on without it, and says so."""

    parameter: str
    value: str
    error: TableVaultError

    @property
    def status(self) -> int:
        return 404 if isinstance(self.error, NotFoundError) else 400


@dataclass(frozen=True)
class GridQuery:
    """The search, filters and sort order that select the rows of the grid."""

    shown: InstanceView
    search: str = ""
    filters: tuple[Filter, ...] = ()
    state: str | None = None
    sort: GridColumn | None = None
    order: str = "asc"
    problems: tuple[Problem, ...] = field(default=(), compare=False)

    @classmethod
    def from_request(cls, visit: PageRequest, shown: InstanceView) -> "GridQuery":
        problems = []

        def read(name: str, parse: Callable[[str], T], value: str | None = None) -> T | None:
            if (value := value or visit.given.get(name)) is None:
                return None
            try:
                return parse(value)
            except (ArgumentError, NotFoundError) as error:
                problems.append(Problem(name, value, error))
                return None

        def parse_filter(parameter: str, value: str) -> Filter:
            test, _, name = parameter.partition(".")
            return Filter(shown.column(name), one_of("a filter", test, FILTER_KINDS), value)

        filters = [
            read(name, partial(parse_filter, name), value) for name, value in visit.query if "." in name
        ]
        return cls(
            shown,
            visit.given.get("q", "").strip(),
            tuple(filter(None, filters)),
            read("show", lambda text: one_of("show", text, STATES)),
            read("sort", shown.column),
            read("order", lambda text: one_of("order", text, ["asc", "desc"])) or "asc",
            tuple(problems),
        )

    @property
    def is_narrowed(self) -> bool:
        return bool(self.search or self.filters or self.state)

    def where(self, tv: TableVault) -> Condition:
        parts = [each.condition(tv, self.shown) for each in self.filters]
        if self.search:
            may_be_number = set(self.search.lower()) <= set("0123456789+-.einfa")  # writing them out is slow
            searched = [
                Filter(each, "has", self.search).condition(tv, self.shown)
                for each in self.shown.columns
                if not each.is_vector and (may_be_number or not each.is_number)
            ]
            parts.append(Condition.joined("OR", searched, "false"))
        if self.state:
            parts.append(among(rows_in(tv, self.shown, (self.state,), None)))
        return Condition.joined("AND", parts, "true")

    def page(self, tv: TableVault, number: int, row: int | None) -> tuple[Paging, list[int]]:
        """The positions on a page: the one that holds `row` if the query finds that, else `number`."""
        if row is not None and (place := self._place(tv, row)) is not None:
            number = place // PAGE_SIZE + 1
        paging = Paging.nearest(number, _count(tv, self) if self.is_narrowed else self.shown.rows)
        if not self.is_narrowed and not self.sort:
            return paging, list(range(paging.start, paging.stop))
        block, start = divmod(paging.start, _BLOCK)
        return paging, _block(tv, self, block)[start : start + PAGE_SIZE] if paging.total else []

    def _place(self, tv: TableVault, row: int) -> int | None:
        if not self.is_narrowed and not self.sort:
            return row if row < self.shown.rows else None
        place = f"row_number() OVER (ORDER BY {self.order_sql}) - 1"
        return next(iter(self.select(tv, place, f"QUALIFY _row = {row:d}")), None)

    def select(self, tv: TableVault, number: str, clauses: str = "") -> list[int]:
        """The values of one whole-number SQL expression over the rows that are found."""
        where = self.where(tv)
        text = f"SELECT {number} FROM {table_sql(self.shown)} WHERE {where.text} {clauses}"
        return [int(each) for each in tv.sql(text, parameters=where.parameters).iloc[:, 0]]

    @property
    def order_sql(self) -> str:
        return f"{cell_sql(self.sort)} {self.order} NULLS LAST, _row" if self.sort else "_row"


@lru_cache(maxsize=16)
def _count(tv: TableVault, query: GridQuery) -> int:
    first = _block(tv, query, 0)
    return len(first) if len(first) < _BLOCK else query.select(tv, "count(*)")[0]


@lru_cache(maxsize=16)
def _block(tv: TableVault, query: GridQuery, number: int) -> list[int]:
    """Some pages' positions. They are kept, so that turning a page seldom searches or sorts again."""
    return query.select(tv, "_row", f"ORDER BY {query.order_sql} LIMIT {_BLOCK} OFFSET {number * _BLOCK}")
