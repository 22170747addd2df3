"""The parts of a rewritten query: relations whose hidden columns carry row numbers, order and failures.

Every column of the rewritten query has a name of its own, so each step is `SELECT *, ...` over the one
before, and DuckDB drops what is not used.

A row whose condition read a failed cell is *in doubt*. It stays until the last step, so that the groups
and windows that it might belong to can be failed.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import count
from typing import NamedTuple

import msgspec

from tablevault.builders.references.source import Source
from tablevault.builders.sql.query_result import Table
from tablevault.builders.sql.syntax import Node, Printer, find_all, reference
from tablevault.store.records import Role
from tablevault.values.column import AnyColumn
from tablevault.values.records import Mutable, Record

ROW_BITS = 40
"""A source cell's id is its column's number, shifted by this, plus its row number."""
SourceColumn = tuple[Table, str]


class Dependencies(Mutable):
    """Which columns determine which others. A *row name* stands for one row of a source or a step."""

    identity: list[str] = []
    """The row names that together tell one row of the relation from another."""
    rules: list[tuple[frozenset[str], frozenset[str]]] = []

    def add(self, known: Iterable[str], determined: Iterable[str]) -> None:
        self.rules.append((frozenset(known), frozenset(determined)))

    def equate(self, one: str, other: str) -> None:
        self.add([one], [other])
        self.add([other], [one])

    def _is_unique(self, columns: Iterable[str]) -> bool:
        known, size = set(columns), -1
        while size < len(known):
            size = len(known)
            for given, determined in self.rules:
                if given <= known:
                    known |= determined
        return known.issuperset(self.identity)

    def key(self, columns: Sequence[str]) -> list[int] | None:
        """The positions of some of `columns` that are unique, with none to spare. Earlier ones are kept."""
        kept = [at for at, name in enumerate(columns) if any(name in given for given, _ in self.rules)]
        if not self._is_unique(columns[at] for at in kept):
            return None
        for spare in reversed(kept.copy()):
            if self._is_unique(columns[at] for at in kept if at != spare):
                kept.remove(spare)
        return kept


class ColumnUse(NamedTuple):
    """A source column that was read."""

    table: Table
    column: str | None
    link: str | None
    """The column that holds the numbers of the rows that were read, or None if they are not known."""
    role: Role = "value"


class QueryCell(Record, frozen=True):
    """A column of the rewritten query."""

    value: str
    uses: tuple[ColumnUse, ...] = ()
    failed: str | None = None
    """The column with the id of a failed source cell that it read. None if it cannot fail."""
    copies: tuple[SourceColumn, ...] = ()
    origin: str | None = None
    """For a plain copy of one of `copies`: the column with the id of the source cell."""

    @property
    def node(self) -> Node:
        return {**reference(self.value), "cell": self}


class Named(Record, frozen=True):
    """A column as the user's query sees it."""

    name: str
    cell: QueryCell
    table: str = ""
    hidden: bool = False
    """Only its table's name reaches it, as with the sides of a USING column."""
    merged: bool = False
    """Its table's name does not reach it: it is the USING column."""


class Sort(NamedTuple):
    value: str
    direction: str = "ORDER_DEFAULT"
    nulls: str = "ORDER_DEFAULT"

    @property
    def node(self) -> Node:
        return {"type": self.direction, "null_order": self.nulls, "expression": reference(self.value)}


def order_by(sorts: Iterable[Sort]) -> str:
    terms: dict[str, str] = {}
    for value, direction, nulls in sorts:
        words = " DESC" if direction == "DESCENDING" else ""
        terms.setdefault(value, value + words + (" NULLS FIRST" if nulls.endswith("FIRST") else ""))
    return f" ORDER BY {', '.join(terms.values())}" if terms else ""


def least(failures: Iterable[str | None]) -> str | None:
    """The first of some failures, so that the one reported does not depend on the order of work."""
    present = list(dict.fromkeys(filter(None, failures)))
    return f"least({', '.join(present)})" if len(present) > 1 else next(iter(present), None)


def cells_in(tree: object) -> list[QueryCell]:
    return [node["cell"] for node in find_all(tree, lambda node: "cell" in node)]


def uses_of(cells: Iterable[QueryCell]) -> tuple[ColumnUse, ...]:
    return tuple(dict.fromkeys(use for cell in cells for use in cell.uses))


def as_conditions(uses: Iterable[ColumnUse]) -> list[ColumnUse]:
    return [use._replace(role="condition") for use in uses]


def gathered(link: str, many: bool) -> str:
    """The aggregate that collects a group's row numbers."""
    return f"list_sort(list_distinct(flatten(list({link}))))" if many else f"list_sort(list({link}))"


class TableScan(Mutable):
    """One mention of a source in the query."""

    name: str
    table: Table
    link: str
    cells: dict[str, QueryCell]


class Context(Mutable):
    """What all parts of one query share."""

    printer: Printer
    source: Callable[[Table], Source]
    failing: Collection[SourceColumn] = ()
    scans: list[TableScan] = []
    used: dict[SourceColumn, int] = {}
    """The source columns to load, each with its number."""
    left_out: list[str] = []
    """Queries for the ids of the failed cells that put rows in doubt."""
    reasons: list[str] = []
    numberings: dict[str, tuple[list[str], list[str]]] = {}
    """For each column of `row_number()`: its partition's columns, and the row names of the rows numbered."""
    firsts: Dependencies = msgspec.field(default_factory=Dependencies)
    """What follows from keeping one row of each partition."""
    needs_one_thread: bool = False
    needs_types: bool = False
    """The names of the output columns are a guess until the types are known."""
    _numbers: "count[int]" = msgspec.field(default_factory=count)

    def name(self) -> str:
        return f"_q{next(self._numbers)}"

    def column(self, column: SourceColumn) -> AnyColumn:
        return self.source(column[0]).finished(column[1])

    def use(self, cell: QueryCell) -> QueryCell:
        for column in cell.copies:
            self.used.setdefault(column, len(self.used))
        return cell


class Relation(Mutable):
    """Rows on their way through the query. Each method adds a step."""

    context: Context
    _sql: str
    columns: list[Named] = []
    links: dict[str, bool] = {}
    """Each column of source row numbers, and whether it holds lists."""
    counted: list[ColumnUse] = []
    """What `count(*)` reads: the keys of the rows."""
    conditions: list[ColumnUse] = []
    sorts: list[Sort] = []
    """The order that the query asked for."""
    sorted_by: list[QueryCell] = []
    """The columns of `sorts`."""
    ties: list[Sort] = []
    """An order in which no two rows are equal."""
    doubt: str | None = None
    """The column with the id of the failed cell that puts a row in doubt."""
    keys: Dependencies = msgspec.field(default_factory=Dependencies)
    _added: list[str] = []

    @property
    def sql(self) -> str:
        """The relation as an item of a FROM clause."""
        self.step()
        return self._sql

    @property
    def order(self) -> list[Sort]:
        return [*self.sorts, *self.ties]

    def unread_sources(self, uses: Iterable[ColumnUse]) -> list[ColumnUse]:
        """A condition for each source that none of `uses` reads, since its rows count by being there."""
        read = {use.link for use in uses}
        return as_conditions(use for use in self.counted if use.link not in read)

    def add(self, expression: str) -> str:
        """A new column, which other expressions can use after the next `step`."""
        name = self.context.name()
        self._added.append(f"{expression} AS {name}")
        return name

    def add_failure(self, failures: Iterable[str | None]) -> str | None:
        first = least(failures)
        return first and self.add(first)

    def step(self) -> None:
        if self._added:
            self._sql = f"(SELECT *, {', '.join(self._added)} FROM {self._sql})"
            self._added = []

    def become(self, select: str) -> None:
        self._sql = f"({select})"

    def put_in_doubt(self, failures: Iterable[str | None]) -> None:
        """Rows with one of these failures will be left out, and counted."""
        if present := list(dict.fromkeys(filter(None, failures))):
            failed = f"{self.sql} WHERE {least(present)} IS NOT NULL"
            self.context.left_out.append(f"SELECT DISTINCT unnest([{', '.join(present)}]) FROM {failed}")
            self.doubt = self.add_failure([self.doubt, *present])
            self.step()

    def fail_columns(self, columns: list[Named], failure: str) -> list[Named]:
        """These columns, failed also in the rows that have `failure`."""
        self.step()
        names = [self.add_failure([each.cell.failed, failure]) for each in columns]
        self.step()
        return [each.but(cell=each.cell.but(failed=name)) for each, name in zip(columns, names, strict=True)]
