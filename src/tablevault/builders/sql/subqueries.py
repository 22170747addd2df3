"""A subquery inside an expression: IN, EXISTS, or one value."""

from tablevault.builders.sql.relation import Cell, Relation, as_conditions, gathered, least
from tablevault.builders.sql.syntax import Node, UntraceableError

_OPERATORS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "<>",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
}


def exists(rows: Relation, inner: Relation, *, by_cell: bool) -> Cell:
    sure = f"{inner.sql} WHERE {inner.doubt} IS NULL" if inner.doubt else inner.sql
    value = f"EXISTS (SELECT 1 FROM {sure})"
    failure = inner.doubt and f"CASE WHEN NOT {value} THEN (SELECT min({inner.doubt}) FROM {inner.sql}) END"
    cell = Cell(value, () if inner.conditions else tuple(inner.counted), failure)
    return _as_column(rows, inner, cell, inner.sql if by_cell else None)


def subquery(rows: Relation, node: Node, inner: Relation, tested: Cell | None, is_correlated: bool) -> Cell:
    """`tested` is the left side of IN or ANY."""
    if node["subquery_type"] == "EXISTS":
        return exists(rows, inner, by_cell=is_correlated)
    if len(inner.columns) != 1:
        raise UntraceableError("a subquery of several columns inside an expression")
    given, source = inner.columns[0].cell, inner.sql
    failure = least([inner.doubt, given.failed])
    values = f"(SELECT {given.value} FROM {source}{f' WHERE {failure} IS NULL' if failure else ''})"
    if tested is None:
        cell = Cell(values, given.uses, failure and f"(SELECT min({failure}) FROM {source})")
        return _as_column(rows, inner, cell, source if is_correlated else None)
    operator = _OPERATORS[node["comparison_type"]]
    value = f"({tested.value} {operator} ANY {values})"
    matches = f"{source} WHERE {tested.value} {operator} {given.value}"
    if failure:
        # A null makes NOT IN unknown, so it counts like a match.
        possible = f"{failure} IS NOT NULL AND ({tested.value} {operator} {given.value}) IS NOT false"
        unknown = f" OR {given.failed} IS NOT NULL" if given.failed else ""
        first = f"(SELECT min({failure}) FROM {source} WHERE {possible}{unknown})"
        failure = f"CASE WHEN {value} IS NOT true THEN {first} END"
    cell = Cell(value, tested.uses + given.uses, least([tested.failed, failure]))
    return _as_column(rows, inner, cell, matches if operator == "=" else None)


def _as_column(rows: Relation, inner: Relation, cell: Cell, read: str | None) -> Cell:
    """`read` gives the inner rows that one outer row read. Without it, each reads them all."""
    rows.step()
    uses = [*cell.uses, *as_conditions(inner.conditions)]
    links: dict[str | None, str | None] = {}
    for link, many in inner.links.items():
        if read is None:
            links[link] = None
            rows.context.reasons.append("a subquery that every row reads in full")
        elif any(use.link == link for use in uses):
            links[link] = name = rows.add(f"(SELECT {gathered(link, many)} FROM {read})")
            rows.links[name] = True
    relinked = tuple(use._replace(link=links.get(use.link, use.link)) for use in uses)
    column = Cell(rows.add(cell.value), relinked, rows.add_failure([cell.failed]))
    rows.step()
    return column
