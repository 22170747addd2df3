"""The steps of one SELECT: expressions, conditions, unnest, limits, groups and windows.

A step that reads many rows at once takes them in a fixed order, so that its result is repeatable.
"""

from collections.abc import Sequence

from tablevault.builders.sql import relation, syntax
from tablevault.builders.sql.classify import IN_ROW_ORDER, ORDER_FREE, PICKING, is_aggregate, is_unnest
from tablevault.builders.sql.relation import QueryCell, Relation, Sort, cells_in, least, uses_of
from tablevault.builders.sql.syntax import Node, UntraceableError, arguments, find_all, rewrite, shape

_RANKS = ("rank", "dense_rank", "rank_dense", "percent_rank", "cume_dist")
_BY_POSITION = ("row_number", "ntile", "lead", "lag", "fill")
_FROM_FRAME = ("first_value", "last_value", "nth_value")


def plain_cell(node: Node) -> QueryCell | None:
    """The column, if the expression is nothing more than that."""
    return node["cell"] if "cell" in node and len(node["column_names"]) == 1 else None


def compute(rows: Relation, nodes: Sequence[Node]) -> list[QueryCell]:
    """A column for each expression."""
    rows.step()
    made: dict[object, QueryCell] = {}
    for node in nodes:
        if plain_cell(node) is None and shape(node) not in made:
            read = cells_in(node)
            failed = least(cell.failed for cell in read)
            value = rows.add(_guarded(rows, node, least([failed, rows.doubt])))
            made[shape(node)] = QueryCell(value, uses_of(read), failed and rows.add(failed))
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
    rows.conditions += relation.as_conditions(uses_of(cells_in(list(parts))))
    rows.put_in_doubt(failures)
    for one, other in equalities(parts):
        rows.keys.equate(one, other)
    for cell in filter(None, map(_held_to_one_number, parts)):
        if numbering := rows.context.numberings.get(cell.value):
            rows.context.firsts.add(*numbering)


def _held_to_one_number(part: Node) -> QueryCell | None:
    """The column in a condition that only one row number can meet, such as `n = 1` or `n < 2`."""
    if part["type"] == "COMPARE_EQUAL" and syntax.whole_number(part["left"]) is not None:
        return plain_cell(part["right"])
    number = syntax.whole_number(part["right"]) if part["class"] == "COMPARISON" else None
    is_first = (part["type"], number) in (("COMPARE_LESSTHANOREQUALTO", 1), ("COMPARE_LESSTHAN", 2))
    is_equal = part["type"] == "COMPARE_EQUAL" and number is not None
    return plain_cell(part["left"]) if is_first or is_equal else None


def unnest(rows: Relation, lists: Sequence[Node]) -> list[tuple[QueryCell, QueryCell]]:
    """A row for each item of some lists, side by side. Gives each list's item and its place, from 1."""
    cells = compute(rows, lists)
    rows.put_in_doubt(cell.failed for cell in cells)
    made = []
    for cell in cells:
        items = cell.value
        if cell.failed:  # one row stands in for the unknown items
            items = f"CASE WHEN {cell.failed} IS NULL THEN {items} ELSE [NULL] END"
        item, place = rows.add(f"unnest({items})"), rows.add(f"unnest(range(1, len({items}) + 1))")
        made.append((QueryCell(item, cell.uses, cell.failed), QueryCell(place, cell.uses, cell.failed)))
        rows.ties = [*rows.ties, Sort(place)]
    rows.step()
    rows.keys.identity = [*rows.keys.identity, made[0][1].value]
    rows.keys.add([made[0][1].value], [])
    return made


def lift_unnests(rows: Relation, nodes: list[Node]) -> list[Node]:
    if not (calls := {shape(call): call for call in find_all(nodes, is_unnest)}):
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
    clause = relation.order_by(rows.order)
    clause += "".join(f" {word} {rows.context.printer.text(node)}" for word, node in bounds.items() if node)
    rows.conditions += relation.as_conditions(uses_of(rows.sorted_by))
    rows.put_in_doubt(cell.failed for cell in rows.sorted_by)
    if rows.doubt is None:
        rows.become(f"SELECT * FROM {rows.sql}{clause}")
        return
    sure = f"SELECT * FROM {rows.sql} WHERE {rows.doubt} IS NULL{clause}"
    rows.become(f"({sure}) UNION ALL SELECT * FROM {rows.sql} WHERE {rows.doubt} IS NOT NULL")
    rows.columns = rows.fail_columns(rows.columns, rows.doubt)


def group(rows: Relation, keys: Sequence[QueryCell], calls: Sequence[Node] = ()) -> list[QueryCell]:
    """One row for each group, and a column for each aggregate. The keys keep their names."""
    context = rows.context
    rows.put_in_doubt(key.failed for key in keys)
    if rows.doubt:
        calls = [_with_plain_arguments(rows, call) for call in calls]
    source = rows.sql
    # Rows with a failed key form groups of their own, which stay in doubt.
    grouped = list(dict.fromkeys(name for key in keys for name in (key.value, key.failed) if name))
    selected = {name: name for name in grouped}
    selected |= {key.origin: f"min({key.origin})" for key in keys if key.origin}
    selected |= {link: relation.gathered(link, many) for link, many in rows.links.items()}

    def select(expression: str) -> str:
        selected[name := context.name()] = expression
        return name

    cells = []
    for call in calls:
        read = cells_in(call)
        if call["function_name"].lower() in IN_ROW_ORDER:
            read += rows.sorted_by
        failure = least([rows.doubt, *(cell.failed for cell in read)])
        value = select(context.printer.text(_ordered(rows, call)))
        cell = QueryCell(value, uses_of(read) or tuple(rows.counted), failure and select(f"min({failure})"))
        if picked := _picked(rows, call):
            cell = cell.but(copies=arguments(call)[0]["cell"].copies, origin=select(picked))
        cells.append(cell)
    doubt = rows.doubt
    all_in_doubt = f"CASE WHEN count({doubt}) = count(*) THEN min({doubt}) END"
    rows.doubt = select(all_in_doubt) if doubt and keys else None
    terms = ", ".join(f"{expression} AS {name}" for name, expression in selected.items())
    rows.become(f"SELECT {terms or 'count(*)'} FROM {source} GROUP BY {', '.join(grouped) or '()'}")
    if cells and (ungrouped := _ungrouped_failure(rows, source, keys)):
        cells = [cell.but(failed=rows.add_failure([cell.failed, ungrouped])) for cell in cells]
        rows.step()
    rows.links = dict.fromkeys(rows.links, True)
    rows.conditions += relation.as_conditions(uses_of(keys))
    rows.sorts, rows.sorted_by, rows.ties = [], [], [Sort(name) for name in grouped]
    rows.keys = relation.Dependencies([key.value for key in keys])
    rows.keys.add(rows.keys.identity, [cell.value for cell in cells])
    return cells


def _with_plain_arguments(rows: Relation, call: Node) -> Node:
    """Where rows are in doubt, `compute` keeps them from raising an error in an aggregate's argument."""
    if call["filter"] or call["distinct"]:
        return call
    given = [compute(rows, [each])[0].node if cells_in(each) else each for each in arguments(call)]
    return syntax.with_arguments(call, given)


def _ungrouped_failure(rows: Relation, source: str, keys: Sequence[QueryCell]) -> str | None:
    """A column with the failure of a row of `source` that has a failed key, and might belong here."""
    if (failure := least(key.failed for key in keys)) is None:
        return None
    known, fits = [], []
    for at, key in enumerate(keys):
        known.append(f"{key.value} AS key{at}, {key.failed or 'NULL'} AS failed{at}")
        fits.append(f"(failed{at} IS NOT NULL OR key{at} IS NOT DISTINCT FROM {key.value})")
    failed_keys = f"SELECT {', '.join(known)}, {failure} AS failure FROM {source} WHERE {failure} IS NOT NULL"
    name = rows.add(f"(SELECT min(failure) FROM ({failed_keys}) WHERE {' AND '.join(fits)})")
    rows.step()
    return name


def _inner_order(rows: Relation, call: Node) -> list[Node]:
    """What makes an aggregate's order total. Sorting numbers by value makes a float sum repeatable."""
    name = call["function_name"].lower()
    if name in ORDER_FREE:
        return []
    if name in IN_ROW_ORDER and not call["distinct"]:
        return [sort.node for sort in rows.order]
    return [{**Sort("").node, "expression": each} for each in arguments(call) if cells_in(each)]


def _ordered(rows: Relation, call: Node) -> Node:
    orders = [*call["order_bys"]["orders"], *_inner_order(rows, call)]
    return {**call, "order_bys": {**call["order_bys"], "orders": orders}}


def _picked(rows: Relation, call: Node) -> str | None:
    """For an aggregate that picks a plain copy, the same aggregate over the source cells' ids."""
    name, given = call["function_name"].lower(), arguments(call)
    cell = plain_cell(given[0]) if given else None
    if cell is None or cell.origin is None or call["distinct"]:
        return None
    printer = rows.context.printer
    if name in ("min", "max") and len(given) == 1:
        picking = printer.parse(f"arg_{name}({cell.origin}, {cell.value})")
        return printer.text({**picking, "filter": call["filter"]})
    if name not in PICKING or len(given) > 2:
        return None
    origin = printer.parse(f"CASE WHEN {cell.value} IS NOT NULL THEN {cell.origin} END")
    return printer.text(syntax.with_arguments(_ordered(rows, call), [origin, *given[1:]]))


def lift_groups(rows: Relation, keys: list[Node], nodes: list[Node]) -> list[Node]:
    """Group the rows, and give `nodes` in terms of the groups."""
    cells = compute(rows, keys)
    calls = {shape(call): call for call in find_all(nodes, is_aggregate)}
    made = dict(zip(calls, group(rows, cells, list(calls.values())), strict=True))
    made |= {shape(key): cell for key, cell in zip(keys, cells, strict=True)}
    return list(rewrite(nodes, lambda node: made[shape(node)].node if shape(node) in made else None))


def lift_windows(rows: Relation, nodes: list[Node], *, own_row: bool = False) -> list[Node]:
    """A window reads other rows, so its value is traced by column. With `own_row`, to its own row only."""

    def change(node: Node) -> Node | None:
        if node["class"] != "WINDOW":
            return None
        cell = _window(rows, node)
        if own_row:
            return cell.node
        rows.context.reasons.append("a window function")
        others = [*cell.uses, *rows.conditions]
        return cell.but(uses=tuple(use._replace(link=None) for use in others)).node

    return list(rewrite(nodes, change))


def _window(rows: Relation, node: Node) -> QueryCell:
    read = cells_in(node) + ([] if node["orders"] else rows.sorted_by)
    keys = compute(rows, node["partitions"])
    ungrouped = _ungrouped_failure(rows, rows.sql, keys)
    node = _ordered_window(rows, {**node, "partitions": [key.node for key in keys]})
    value = rows.add(rows.context.printer.text(node))
    if node["function_name"].lower() == "row_number":
        rows.context.numberings[value] = [key.value for key in keys], rows.keys.identity
    failure = least([rows.doubt, ungrouped, *(cell.failed for cell in read)])
    partition = f"PARTITION BY {', '.join(key.value for key in keys)}" if keys else ""
    failed = failure and rows.add(f"min({failure}) OVER ({partition})")
    rows.step()
    return QueryCell(value, uses_of(read) or tuple(rows.counted), failed)


def _ordered_window(rows: Relation, node: Node) -> Node:
    name, ties = node["function_name"].lower(), [sort.node for sort in rows.order]
    if name in _RANKS:
        return node
    if by_rows := name in _BY_POSITION or "ROWS" in node["start"] + node["end"]:
        node = {**node, "orders": node["orders"] + ties}
    if name in ORDER_FREE:
        return node
    if name in _BY_POSITION or name in _FROM_FRAME or name in IN_ROW_ORDER:
        if by_rows and not node["arg_orders"] and not node["distinct"]:
            return node
        inner = _inner_order(rows, node) if node["distinct"] else node["orders"] + ties
        return {**node, "arg_orders": node["arg_orders"] + inner}
    if not node["orders"]:
        return {**node, "arg_orders": node["arg_orders"] + _inner_order(rows, node)}
    # Sorting each moving frame would take quadratic time. One thread adds up sorted rows the same way.
    rows.context.needs_one_thread = True
    rows.become(f"SELECT * FROM {rows.sql}{relation.order_by(rows.order)}")
    return node


def first_of_each(rows: Relation, keys: Sequence[QueryCell]) -> Node:
    """The condition for DISTINCT ON."""
    numbering = rows.context.printer.parse("row_number() OVER ()")
    place = _window(rows, {**numbering, "partitions": [key.node for key in keys]})
    rows.keys.add([key.value for key in keys], rows.keys.identity)
    return {**rows.context.printer.parse("place = 1"), "left": place.node}
