"""Rewrite a query, clause by clause, into one that carries its sources' row numbers."""

from collections.abc import Sequence

from tablevault.builders.sql import joins, relation, steps, syntax
from tablevault.builders.sql.classify import is_aggregate, is_unnest
from tablevault.builders.sql.relation import ColumnUse, Named, QueryCell, Relation, Sort
from tablevault.builders.sql.sandbox import numbered, sql_names
from tablevault.builders.sql.scope import SelectScope, same_name
from tablevault.builders.sql.syntax import Node, UntraceableError, conjuncts, find_all
from tablevault.errors import ArgumentError

Outputs = list[tuple[str, Node]]


def rewrite_query(node: Node, outer: SelectScope, key: Sequence[str] = ()) -> Relation:
    """`key` names the output columns that break ties. Raises `UntraceableError`."""
    scope = outer.inner()
    for entry in node["cte_map"]["map"]:
        scope.tables = {**scope.tables, entry["key"].lower(): {**entry["value"], "tables": scope.tables}}
    rows = _select(node, scope) if node["type"] == "SELECT_NODE" else _union(node, scope)
    by_key = [Sort(each.cell.value) for name in key for each in rows.columns if each.name == name]
    rows.ties = [*by_key, *rows.ties]
    if limit := syntax.modifier_of(node, "LIMIT"):
        steps.limit(rows, limit)
    return rows


def _union(node: Node, scope: SelectScope) -> Relation:
    if node["type"] != "SET_OPERATION_NODE":
        raise UntraceableError("a recursive query")
    if node["setop_type"] not in ("UNION", "UNION_BY_NAME"):
        raise UntraceableError(node["setop_type"])
    branches = [rewrite_query(child, scope) for child in node["children"]]
    rows = joins.union_all(branches, node["setop_type"] == "UNION_BY_NAME")
    if not node["setop_all"]:
        steps.group(rows, [each.cell for each in rows.columns])
    scope.columns = rows.columns
    outputs = [(each.name, each.cell.node) for each in rows.columns]
    orders = _orders(node, outputs)
    by = [_output(each["expression"], outputs) for each in orders]
    if not all(by):
        raise UntraceableError("a UNION that is ordered by something other than its columns")
    _sort(rows, orders, relation.cells_in(by))
    return rows


def _select(node: Node, scope: SelectScope) -> Relation:
    if len(node["group_sets"]) > 1:
        raise UntraceableError("ROLLUP, CUBE or GROUPING SETS")
    rows = _from(node["from_table"], scope)
    scope.columns = rows.columns
    outputs = _outputs(node, scope)
    if node["where_clause"]:
        steps.keep(rows, _lift_subqueries(rows, scope, conjuncts(scope.resolve(node["where_clause"]))))
    keys = _group_keys(node, scope, outputs)
    aggregates = find_all([[tree for _, tree in outputs], node["modifiers"], node["qualify"]], is_aggregate)
    is_grouped = bool(node["group_sets"] or node["having"] or keys or aggregates)
    grouped = {cell.value for cell in map(steps.plain_cell, keys) if cell}

    def resolve(tree: Node) -> Node:
        return scope.resolve(tree, lambda cell: not is_grouped or cell.value in grouped)

    orders = _orders(node, outputs)
    distinct = syntax.modifier_of(node, "DISTINCT")
    targets = [each["expression"] for each in orders] + (distinct["distinct_on_targets"] if distinct else [])
    nodes = [tree for _, tree in outputs] + [_output(each, outputs) or resolve(each) for each in targets]
    having, qualify = (conjuncts(resolve(node[key])) if node[key] else [] for key in ("having", "qualify"))
    if is_grouped:
        everything = syntax.rewrite(
            [*nodes, *having, *qualify],
            lambda each: _lift_subqueries(rows, scope, [each])[0] if is_aggregate(each) else None,
        )
        if find_all(keys, lambda each: each["class"] in ("SUBQUERY", "WINDOW") or is_unnest(each)):
            raise UntraceableError("a group whose key is a subquery or unnest")
        lifted = iter(steps.lift_groups(rows, keys, everything))
        nodes, having, qualify = ([next(lifted) for _ in part] for part in (nodes, having, qualify))
    if having:
        steps.keep(rows, _lift_subqueries(rows, scope, having))
    nodes = steps.lift_windows(rows, _lift_subqueries(rows, scope, nodes))
    if qualify:
        steps.keep(rows, steps.lift_windows(rows, _lift_subqueries(rows, scope, qualify), own_row=True))
    cells = steps.compute(rows, steps.lift_unnests(rows, nodes))
    shown, rest = cells[: len(outputs)], cells[len(outputs) :]
    sorted_by, distinct_on = rest[: len(orders)], rest[len(orders) :]
    rows.columns = list(map(Named, numbered([name for name, _ in outputs]), shown))
    if distinct and not distinct_on:
        if not {cell.value for cell in sorted_by} <= {cell.value for cell in shown}:
            raise UntraceableError("DISTINCT with an order by other columns")
        steps.group(rows, shown)
    _sort(rows, orders, sorted_by)
    if distinct_on:
        steps.keep(rows, [steps.first_of_each(rows, distinct_on)])
    return rows


def _sort(rows: Relation, orders: list[Node], sorted_by: list[QueryCell]) -> None:
    if orders:
        rows.ties, rows.sorted_by = rows.order, sorted_by
        pairs = zip(sorted_by, orders, strict=True)
        rows.sorts = [Sort(cell.value, order["type"], order["null_order"]) for cell, order in pairs]


def _orders(node: Node, outputs: Outputs) -> list[Node]:
    modifier = syntax.modifier_of(node, "ORDER")
    orders: list[Node] = modifier["orders"] if modifier else []
    if len(orders) == 1 and (all_ := orders[0]["expression"])["class"] == "STAR" and not all_["expr"]:
        return [{**orders[0], "expression": {"class": "OUTPUT", "tree": tree}} for _, tree in outputs]
    return orders


def _output(node: Node, outputs: Outputs) -> Node | None:
    """The output column that an item of ORDER BY stands for, by its name or its number."""
    if node["class"] == "OUTPUT":
        return dict(node["tree"])
    if node["class"] == "COLUMN_REF" and len(names := node["column_names"]) == 1:
        return next((tree for name, tree in reversed(outputs) if same_name(name, names[0])), None)
    if (number := syntax.whole_number(node)) is None:
        return None
    if not 1 <= number <= len(outputs):
        raise ArgumentError(f"the query has no column number {number}; it selects {len(outputs)}")
    return outputs[number - 1][1]


def _outputs(node: Node, scope: SelectScope) -> Outputs:
    outputs: Outputs = []
    for item in node["select_list"]:
        if item["class"] == "STAR":
            outputs += scope.star(item)
            continue
        tree, name = scope.resolve(item), item["alias"]
        if name:
            scope.aliases[name.lower()] = tree
        elif item["class"] == "COLUMN_REF":  # spelled as its table spells it
            written, cell = item["column_names"][-1], steps.plain_cell(tree)
            own = (each.name for each in scope.columns if each.cell == cell and same_name(each.name, written))
            name = next(own, written)
        outputs.append((name or scope.context.printer.text(item), tree))
    return outputs


def _group_keys(node: Node, scope: SelectScope, outputs: Outputs) -> list[Node]:
    if node["aggregate_handling"] == "FORCE_AGGREGATES":  # GROUP BY ALL
        mixed = [tree for _, tree in outputs if find_all(tree, is_aggregate)]
        if any("cell" in each for each in find_all(mixed, lambda n: "cell" in n or is_aggregate(n))):
            raise UntraceableError("GROUP BY ALL with a column beside an aggregate in one expression")
        return [tree for _, tree in outputs if relation.cells_in(tree) and not find_all(tree, is_aggregate)]
    return [
        (_output(each, outputs) if syntax.whole_number(each) is not None else None) or scope.resolve(each)
        for each in node["group_expressions"]
    ]


def _lift_subqueries(rows: Relation, scope: SelectScope, nodes: list[Node]) -> list[Node]:
    def change(node: Node) -> Node | None:
        if not syntax.is_subquery(node):
            return None
        child = syntax.rewrite_inside(node, change)["child"]
        tested = steps.compute(rows, [child])[0] if child else None
        seen = scope.but(is_correlated=False)
        noted = len(rows.context.left_out)
        inner = rewrite_query(node["subquery"]["node"], seen)
        del rows.context.left_out[noted:]  # the failure is passed on to whatever reads the subquery
        return joins.subquery(rows, node, inner, tested, seen.is_correlated).node

    return list(syntax.rewrite(nodes, change))


def _from(node: Node, scope: SelectScope) -> Relation:
    match node["type"]:
        case "EMPTY" | "TABLE_FUNCTION":
            one_row = Relation(scope.context, f"(SELECT 0 AS {scope.context.name()})")
            return one_row if node["type"] == "EMPTY" else _items(one_row, node, scope)
        case "BASE_TABLE" if not node["at_clause"]:
            name = ".".join(node["qualified_name"]["path"])
            if entry := scope.tables.get(name.lower()):
                around = SelectScope(scope.context, [], scope.outer, entry["tables"])
                rows = _aliased(rewrite_query(entry["query_node"], around), name, entry["aliases"])
            else:
                rows = _scan(name, scope.context)
            return _aliased(rows, node["alias"] or name, node["column_name_alias"])
        case "SUBQUERY":
            rows = rewrite_query(node["subquery"]["node"], scope)
            return _aliased(rows, node["alias"] or "unnamed_subquery", node["column_name_alias"])
        case "EXPRESSION_LIST":
            return _values(node, scope)
        case "JOIN" if not node["alias"] and node["ref_type"] in ("REGULAR", "CROSS", "NATURAL"):
            return _join(node, scope)
    raise UntraceableError(f"a {node['ref_type']} join" if "ref_type" in node else node["type"])


def _aliased(rows: Relation, table: str, names: Sequence[str]) -> Relation:
    """The relation under the name `table`, with `names` for its first columns."""
    pairs = zip([*names, *(each.name for each in rows.columns[len(names) :])], rows.columns, strict=False)
    rows.columns = [Named(name, each.cell, table) for name, each in pairs]
    return rows


def _scan(name: str, context: relation.Context) -> Relation:
    table, link = syntax.split_name(name), context.name()
    source = context.source(table)
    cells = {}
    for column in source.names:
        value, uses = context.name(), (ColumnUse(table, column, link),)
        failed = context.name() if (table, column) in context.failing else None
        cells[column] = QueryCell(value, uses, failed, ((table, column),), context.name())
    context.scans.append(scan := relation.TableScan(context.name(), table, link, cells))
    key = [context.use(cells[column]).value for column in source.primary_key]
    keys = relation.Dependencies([link])
    keys.add([link], [cell.value for cell in cells.values()])
    if key:
        keys.add(key, [link])
    columns = [Named(name, cells[column]) for name, column in sql_names(source.names).items()]
    counted = [ColumnUse(table, each, link) for each in source.primary_key] or [ColumnUse(table, None, link)]
    ties = [Sort(each) for each in key or [link]]
    return Relation(context, scan.name, columns, links={link: False}, counted=counted, ties=ties, keys=keys)


def _values(node: Node, scope: SelectScope) -> Relation:
    context = scope.context
    if any(each.get("class") in ("COLUMN_REF", "SUBQUERY") for each in syntax.walk(node["values"])):
        raise UntraceableError("VALUES that are not constants")
    number, *names = (context.name() for _ in range(len(node["values"][0]) + 1))
    lines = (f"({at}, {', '.join(map(context.printer.text, row))})" for at, row in enumerate(node["values"]))
    sql = f"(SELECT * FROM (VALUES {', '.join(lines)}) AS v({number}, {', '.join(names)}))"
    columns = [Named(f"col{at}", QueryCell(name), node["alias"]) for at, name in enumerate(names)]
    return Relation(context, sql, columns, ties=[Sort(number)], keys=relation.Dependencies([number]))


def _items(rows: Relation, node: Node, scope: SelectScope) -> Relation:
    """`unnest`, `range` or `generate_series` in a FROM clause, after the tables in `rows`."""
    call, before = node["function"], rows.columns
    name = call["function_name"].lower()
    if name.startswith("json_") or (name == "unnest" and len(call["arguments"]) != 1):
        raise UntraceableError(f"{name}() with these arguments")
    items = scope.but(columns=before).resolve(syntax.arguments(call)[0] if name == "unnest" else call)
    ((item, place),) = steps.unnest(rows, _lift_subqueries(rows, scope.but(columns=before), [items]))
    rows.columns = [Named(name, item)]
    if node["with_ordinality"] == "WITH_ORDINALITY":
        rows.columns.append(Named("ordinality", place))
    if name != "unnest":
        rows.keys.add([item.value], [place.value])
    if node["alias"] and not node["column_name_alias"]:
        rows.columns[0] = Named(node["alias"], item)
    rows.columns = before + _aliased(rows, node["alias"] or name, node["column_name_alias"]).columns
    return rows


def _join(node: Node, scope: SelectScope) -> Relation:
    context, kind = scope.context, node["join_type"]
    left = _from(node["left"], scope)
    if node["right"]["type"] == "TABLE_FUNCTION" and node["ref_type"] == "CROSS":
        return _items(left, node["right"], scope)
    beside, noted = scope.but(columns=left.columns, is_correlated=False), len(context.left_out)
    right = _from(node["right"], beside.inner())
    if beside.is_correlated:
        del context.left_out[noted:]  # they cannot run without the left side
    parts = joins.join_condition(node, left, right, scope)
    if kind in ("SEMI", "ANTI"):
        steps.keep(right, parts)
        del context.left_out[noted:]
        found = joins.exists(left, right, by_cell=True).node
        negated = {**context.printer.parse("NOT found"), "children": [found]}
        steps.keep(left, [found if kind == "SEMI" else negated])
        return left
    rows = joins.join(node, left, right, parts)
    if beside.is_correlated:
        rows.put_in_doubt([right.doubt])
    return rows
