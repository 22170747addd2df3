"""Classify a query by its tree: which functions aggregate, whether it is local, and whether it is refused.

It is refused if its result varies between runs, or if DuckDB would give it another meaning than its author's.
"""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from tablevault.builders.sql.sandbox import NO_VALUES, Sandbox, planning_sandbox, sql_names
from tablevault.builders.sql.syntax import Node, Printer, Query, find_all, modifier_of, walk, whole_number
from tablevault.errors import ArgumentError
from tablevault.store.records import Trace

ORDER_FREE = {"count", "count_star", "count_if", "countif", "min", "max", "bool_and", "bool_or", "histogram"}
"""Aggregates that give one result for any order of their rows."""
ORDER_FREE |= {"bit_and", "bit_or", "bit_xor", "median", "mad", "quantile", "quantile_cont", "quantile_disc"}
PICKING = {"first", "last", "any_value", "arbitrary", "arg_max", "arg_min", "argmax", "argmin", "max_by"}
"""Aggregates that give the first argument of one row."""
PICKING |= {"min_by", "arg_max_null", "arg_min_null", "arg_max_nulls_last", "arg_min_nulls_last"}
IN_ROW_ORDER = PICKING | {"list", "array_agg", "string_agg", "group_concat", "listagg"}
"""Aggregates that take their rows in the order of the keys. The others take them sorted by value."""

# The catalog does not mark these. It does mark `error`, whose result never varies.
_VARYING = {"current_setting", "reservoir_quantile", "version"}
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}


class _FunctionCatalog(NamedTuple):
    aggregates: set[str]
    varying: set[str]
    macros: list[tuple[str, str]]


@cache
def _catalog() -> _FunctionCatalog:
    fields = "function_name, function_type, stability, len(parameters), macro_definition"
    with planning_sandbox() as box:
        rows = box.connection.execute(f"SELECT {fields} FROM duckdb_functions()").fetchall()
    varying = {name for name, _, level, _, _ in rows if level == "VOLATILE"}
    # A function with arguments that is stable only within a query depends on the time zone, which is fixed.
    varying |= {name for name, _, level, arity, _ in rows if level == "CONSISTENT_WITHIN_QUERY" and not arity}
    aggregates = {name for name, kind, *_ in rows if kind == "aggregate"}
    macros = [(name, body) for name, kind, _, _, body in rows if kind == "macro"]
    return _FunctionCatalog(aggregates, varying - {"error"} | _VARYING, macros)


def is_aggregate(node: Node) -> bool:
    return node["class"] == "FUNCTION" and node["function_name"].lower() in _catalog().aggregates


def is_unnest(node: Node) -> bool:
    return node["class"] == "FUNCTION" and node["function_name"].lower() in ("unnest", "unlist")


def expansion(call: Node, printer: Printer, seen: frozenset[str] = frozenset()) -> list[Node]:
    """Every expression in the definition of a macro, and of the macros that it calls."""
    name = call["function_name"].lower()
    bodies = [printer.parse(body) for macro, body in _catalog().macros if macro == name and name not in seen]
    nodes = [node for node in walk(bodies) if "class" in node]
    calls = [node for node in nodes if node["class"] == "FUNCTION"]
    return nodes + [node for each in calls for node in expansion(each, printer, seen | {name})]


def refuse_varying(tree: Node, printer: Printer) -> None:
    for node in walk(tree):
        what, kind = None, node.get("class")
        if node.get("sample"):
            what = "sampling"
        elif kind == "PARAMETER":
            raise ArgumentError("a table's query takes no parameters; write the value into it")
        elif kind == "COLUMN_REF" and _varies(node):
            what = node["column_names"][0]
        elif kind in ("FUNCTION", "WINDOW") and any(map(_varies, [node, *expansion(node, printer)])):
            what = f"{node['function_name']}()"
        if what:
            raise ArgumentError(
                f"the query uses {what}, whose result varies from run to run, so later calls would be paid "
                "for again. Write a fixed value, or for a sample, ORDER BY md5(key::text) with a LIMIT."
            )


def _varies(node: Node) -> bool:
    if node["class"] == "COLUMN_REF":
        return ".".join(node["column_names"]).lower() in _CLOCKS
    name = node.get("function_name", "").lower()
    return name in _catalog().varying or (name == "age" and len(node["arguments"]) < 2)


def marked_local(trace: Trace, query: Query) -> Trace:
    """The query's trace, with `is_local` and `is_local_to_groups` set."""
    reads = [*trace.conditions, *(read for each in trace.columns.values() for read in each)]
    is_complete = trace.by_cell and {(read.table, read.selector) for read in reads}.issuperset(query.sources)
    nodes = list(walk(query.tree))
    if not is_complete or any(map(_depends_on_other_rows, nodes)):
        return trace.but(is_local=False, is_local_to_groups=False)
    grouping = list(filter(_groups_rows, nodes))
    has_semi_join = any(node.get("join_type") == "SEMI" for node in nodes)
    last = _last_steps(query.tree)
    is_local_to_groups = all(node in last and not _rearranges_groups(node) for node in grouping)
    return trace.but(is_local=not grouping and not has_semi_join, is_local_to_groups=is_local_to_groups)


def _depends_on_other_rows(node: Node) -> bool:
    """Whether taking a source row away may add a result row, or change one that does not name it."""
    match node.get("type"):
        case "JOIN":
            is_plain = node["ref_type"] in ("REGULAR", "CROSS", "NATURAL")
            return not is_plain or node["join_type"] not in ("INNER", "SEMI")
        case "SET_OPERATION_NODE":
            return node["setop_type"] not in ("UNION", "UNION_BY_NAME")
        case "DISTINCT_MODIFIER":
            return bool(node["distinct_on_targets"])
        case "LIMIT_MODIFIER":
            return True
    return node.get("class") in ("SUBQUERY", "WINDOW") or any(map(node.get, ("having", "qualify", "sample")))


def _groups_rows(node: Node) -> bool:
    match node.get("type"):
        case "SET_OPERATION_NODE":
            return not node["setop_all"]
        case "SELECT_NODE":
            has_group_by = node["group_sets"] or node["aggregate_handling"] == "FORCE_AGGREGATES"
            return bool(has_group_by or _aggregates(node) or modifier_of(node, "DISTINCT"))
    return False


def _last_steps(query: Node) -> list[Node]:
    """The query, and each branch of a UNION whose rows reach the result as they are."""
    if query["type"] != "SET_OPERATION_NODE" or query["modifiers"]:
        return [query]
    inner = [step for child in query["children"] for step in _last_steps(child)]
    return [query, *(step for step in inner if query["setop_all"] or not _aggregates(step))]


def _aggregates(query: Node) -> list[Node]:
    return find_all([query.get("select_list"), query["modifiers"]], is_aggregate)


def _rearranges_groups(query: Node) -> bool:
    """Whether an aggregate's value may decide how many rows there are, or their order."""
    if not _aggregates(query):
        return False
    items = query["select_list"]
    if modifier_of(query, "DISTINCT") or find_all(items, is_unnest):
        return True
    aliases: set[str] = set()

    def is_aggregated(node: Node) -> bool:
        is_alias = node["class"] == "COLUMN_REF" and node["column_names"][0].lower() in aliases
        return is_alias or is_aggregate(node)

    for item in items:
        if find_all(item, is_aggregated):
            aliases.add(item["alias"].lower())
    order = modifier_of(query, "ORDER")
    terms = [each["expression"] for each in order["orders"]] if order else []
    for term in terms:
        number = whole_number(term)
        # `*` stands for several columns, so with one the positions cannot be told from the text.
        if term["class"] == "STAR" or (number and any(item["class"] == "STAR" for item in items)):
            return True
        if find_all(items[number - 1] if number else term, is_aggregated):
            return True
    return False


_SORTING = {"min", "max", "least", "greatest", "median", "quantile_disc", "list_aggr", "list_aggregate"}
_SORTING |= {f"{kind}_{name}" for kind in ("list", "array") for name in ("sort", "reverse_sort", "grade_up")}
_BY_SECOND = ("arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by")
_EQUALITIES = ("COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM")
_FROM_TEXT = ("OPERATOR_CAST", "VALUE_CONSTANT", "VALUE_PARAMETER")
_SPAN = ("query_location", "query_location_length")


def refuse_other_spellings(query: Query, columns: Mapping[str, list[str]]) -> None:
    """Of `Score` and `score`, SQL takes both names for the first. `columns` are by the query's tables."""
    for table, stored in columns.items():
        for in_sql, own in sql_names(stored).items():
            if in_sql != own:
                first = next(each for each in stored if each.encode().lower() == own.encode().lower())
                if query.spellings(own, table) - {first}:
                    raise ArgumentError(
                        f'table "{table}" has the columns "{first}" and "{own}", and SQL ignores case. '
                        f'Write "{first}" for the first, and "{in_sql}" for the second'
                    )


def refuse_mixed_as_text(box: Sandbox, query: Query, text: str) -> None:
    """Mixed values are JSON, which DuckDB takes for text. Its plan has the type of each expression."""
    kinds = (array.type for blank in box.blanks.values() for array in blank.values())
    if not any("arrow.json" in str(kind) and kind != NO_VALUES for kind in kinds):
        return
    with planning_sandbox() as planning:
        for name, blank in box.blanks.items():  # a plan that scans Arrow data cannot be printed
            planning.register("_blank", blank)
            quoted = name.replace('"', '""')
            planning.connection.execute(f'CREATE TEMP TABLE IF NOT EXISTS "{quoted}" AS FROM _blank')
        ((plan,),) = planning.connection.execute("SELECT json_serialize_plan(?::VARCHAR)", [text]).fetchall()
    written = {(node.get("class"), *map(node.get, _SPAN)) for node in walk(query.tree)}
    for node in walk(json.loads(plan)):
        for misused in filter(_is_mixed, _taken_for_text(node, written)):
            name = next((each["alias"] for each in walk(misused) if each.get("type") == "BOUND_REF"), "")
            raise ArgumentError(
                f'the query sorts, compares or reads values of mixed types as text, in "{name}". '
                "Of such a value v, write v ->> '$' for its text, try_cast(v AS double) for its number, or "
                "v -> 0 for its first item; or declare the column in dtypes"
            )


def _is_mixed(expression: Node) -> bool:
    """With `to_json`, the query or one of DuckDB's macros asks for JSON text."""
    is_json = any(each.get("alias") == "JSON" for each in walk(expression.get("return_type")))
    return is_json and "to_json" not in map(_function_name, walk(expression))


def _function_name(node: Node) -> str:
    return str(node.get("qname", {}).get("path", [""])[-1])


def _taken_for_text(node: Node, written: set[tuple[Any, ...]]) -> list[Node]:
    """The operands of a plan's node that must not be JSON. `written` has the query's own expressions."""
    given: list[Node] = node.get("children", [])
    kind, name = str(node.get("comparison") or node.get("type")), _function_name(node)
    span = tuple(map(node.get, _SPAN))
    if "null_order" in node and "expression" in node:
        return [node["expression"]]
    if kind.startswith("COMPARE_"):
        sides = given or [node["left"], node["right"]]
        is_between_values = kind in _EQUALITIES and not any(each["type"] in _FROM_TEXT for each in sides)
        return [] if is_between_values else sides
    if name.startswith(_BY_SECOND):
        return given[1:]
    is_implied_cast = kind == "OPERATOR_CAST" and ("CAST", *span) not in written and not _is_mixed(node)
    # In JSON, v[1] is the second item.
    is_index = name == "json_extract" and ("FUNCTION", *span) not in written and '"$[' in json.dumps(given[1])
    return given if name in _SORTING or is_implied_cast or is_index else []
