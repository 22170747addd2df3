"""The steps of one SELECT that work row by row: expressions, conditions, unnest and limits."""

from collections.abc import Sequence

from tablevault.builders.sql.functions import is_unnest
from tablevault.builders.sql.relation import (
    Cell,
    Named,
    Relation,
    Sort,
    as_conditions,
    cells_in,
    least,
    order_by,
    uses_of,
)
from tablevault.builders.sql.syntax import Node, UntraceableError, arguments, find_all, rewrite, shape


def plain_cell(node: Node) -> Cell | None:
    """The column, if the expression is nothing more than that."""
    return node["cell"] if "cell" in node and len(node["column_names"]) == 1 else None


def compute(rows: Relation, nodes: Sequence[Node]) -> list[Cell]:
    """A column for each expression."""
    rows.step()
    made: dict[object, Cell] = {}
    for node in nodes:
        if plain_cell(node) is None and shape(node) not in made:
            read = cells_in(node)
            failed = least(cell.failed for cell in read)
            value = rows.add(_guarded(rows, node, least([failed, rows.doubt])))
            made[shape(node)] = Cell(value, uses_of(read), failed and rows.add(failed))
    rows.step()
    return [plain_cell(node) or made[shape(node)] for node in nodes]


def _guarded(rows: Relation, node: Node, failure: str | None) -> str:
    """An expression must not raise an error for a row that its condition might have kept from it."""
    text = rows.context.printer.text(node)
    if failure is None:
        return text
    raises = find_all(node, lambda each: each.get("function_name") == "error")
    return text if raises else f"CASE WHEN {failure} IS NULL THEN {text} ELSE TRY({text}) END"


def loosened(rows: Relation, parts: Sequence[Node]) -> tuple[str, list[str]]:
    """A condition that also holds where a failed cell might make it hold, and those failures."""
    terms, failures = [], []
    for part in parts:
        text = rows.context.printer.text(part)
        own = [cell.failed for cell in cells_in(part) if cell.failed]
        terms.append(f"({least(own)} IS NOT NULL OR {text})" if own else text)
        failures += own
    return " AND ".join(terms) or "true", failures


def equalities(parts: Sequence[Node]) -> list[tuple[str, str]]:
    sides = [(plain_cell(p["left"]), plain_cell(p["right"])) for p in parts if p["type"] == "COMPARE_EQUAL"]
    return [(left.value, right.value) for left, right in sides if left and right]


def keep(rows: Relation, parts: Sequence[Node]) -> None:
    """Keep the rows for which all of `parts` hold."""
    condition, failures = loosened(rows, parts)
    rows.become(f"SELECT * FROM {rows.sql} WHERE {condition}")
    rows.conditions += as_conditions(uses_of(cells_in(list(parts))))
    rows.put_in_doubt(failures)
    for one, other in equalities(parts):
        rows.keys.equate(one, other)


def unnest(rows: Relation, lists: Sequence[Node]) -> list[tuple[Cell, Cell]]:
    """A row for each item of some lists, side by side. Gives each list's item and its place, from 1."""
    cells = compute(rows, lists)
    rows.put_in_doubt(cell.failed for cell in cells)
    made = []
    for cell in cells:
        items = cell.value
        if cell.failed:  # one row stands in for the unknown items
            items = f"CASE WHEN {cell.failed} IS NULL THEN {items} ELSE [NULL] END"
        item, place = rows.add(f"unnest({items})"), rows.add(f"unnest(range(1, len({items}) + 1))")
        made.append((Cell(item, cell.uses, cell.failed), Cell(place, cell.uses, cell.failed)))
        rows.ties = [*rows.ties, Sort(place)]
    rows.step()
    rows.keys.identity = [*rows.keys.identity, made[0][1].value]
    rows.keys.add([made[0][1].value], [])
    return made


def lift_unnests(rows: Relation, nodes: list[Node]) -> list[Node]:
    calls = {shape(call): call for call in find_all(nodes, is_unnest)}
    if not calls:
        return nodes
    if any(len(call["arguments"]) != 1 or find_all(call["arguments"], is_unnest) for call in calls.values()):
        raise UntraceableError("unnest of more than one level")
    rows.context.needs_types = True  # a record gives a column for each field
    made = unnest(rows, [arguments(call)[0] for call in calls.values()])
    items = {key: item.node for key, (item, _) in zip(calls, made, strict=True)}
    return list(rewrite(nodes, lambda node: items[shape(node)] if is_unnest(node) else None))


def limit(rows: Relation, modifier: Node) -> None:
    """A row in doubt takes no place. It could displace any row, so none of its cells is known."""
    bounds = {"LIMIT": modifier["limit"], "OFFSET": modifier["offset"]}
    named = find_all(list(bounds.values()), lambda node: node["class"] in ("SUBQUERY", "COLUMN_REF"))
    if modifier.get("limit_type") != "ROW_COUNT" or named:
        raise UntraceableError("a LIMIT that is not a fixed number of rows")
    clause = order_by(rows.order)
    clause += "".join(f" {word} {rows.context.printer.text(node)}" for word, node in bounds.items() if node)
    rows.conditions += as_conditions(uses_of(rows.sorted_by))
    rows.put_in_doubt(cell.failed for cell in rows.sorted_by)
    if rows.doubt is None:
        rows.become(f"SELECT * FROM {rows.sql}{clause}")
        return
    rows.become(
        f"(SELECT * FROM {rows.sql} WHERE {rows.doubt} IS NULL{clause}) "
        f"UNION ALL SELECT * FROM {rows.sql} WHERE {rows.doubt} IS NOT NULL"
    )
    rows.columns = rows.fail_columns(rows.columns, rows.doubt)


def named(names: Sequence[str], cells: Sequence[Cell]) -> list[Named]:
    return [Named(name, cell) for name, cell in zip(names, cells, strict=True)]
