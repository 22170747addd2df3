"""What kind each SQL function is, from DuckDB's own catalog, and which ones a builder may not use."""

from dataclasses import dataclass
from functools import cache

from tablevault.builders.sql.sandbox import planning_sandbox
from tablevault.builders.sql.syntax import Node, Printer, walk
from tablevault.errors import ArgumentError

UNNEST = ("unnest", "unlist")
ORDER_FREE = frozenset(
    {"count", "count_star", "count_if", "countif", "min", "max", "bool_and", "bool_or", "bit_and", "bit_or"}
    | {"bit_xor", "median", "mad", "quantile", "quantile_cont", "quantile_disc", "histogram"}
)
"""Aggregates that give one result for any order of their rows."""
PICKING = frozenset(
    {"first", "last", "any_value", "arbitrary", "arg_max", "arg_min", "argmax", "argmin", "max_by", "min_by"}
    | {"arg_max_null", "arg_min_null", "arg_max_nulls_last", "arg_min_nulls_last"}
)
"""Aggregates that give the first argument of one row."""
IN_ROW_ORDER = PICKING | {"list", "array_agg", "string_agg", "group_concat", "listagg"}
"""Aggregates that take their rows in the order of the keys. The others take them sorted by value."""

# The catalog does not mark these. It does mark `error`, whose result never varies.
_VARYING = {"current_setting", "reservoir_quantile", "version"}
_CLOCKS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}


@dataclass(frozen=True)
class _Catalog:
    aggregates: frozenset[str]
    varying: frozenset[str]
    macros: list[tuple[str, str]]


@cache
def _catalog() -> _Catalog:
    with planning_sandbox() as box:
        rows = box.connection.execute(
            "SELECT function_name, function_type, stability, len(parameters), macro_definition "
            "FROM duckdb_functions()"
        ).fetchall()
    # A function with arguments that is stable only within a query depends on the time zone, which is fixed.
    varying = {
        name
        for name, _, stability, count, _ in rows
        if stability == "VOLATILE" or (stability == "CONSISTENT_WITHIN_QUERY" and not count)
    }
    return _Catalog(
        frozenset(name for name, kind, *_ in rows if kind == "aggregate"),
        frozenset(varying - {"error"} | _VARYING),
        [(name, body) for name, kind, _, _, body in rows if kind == "macro"],
    )


def is_aggregate(node: Node) -> bool:
    return node["class"] == "FUNCTION" and node["function_name"].lower() in _catalog().aggregates


def is_unnest(node: Node) -> bool:
    return node["class"] == "FUNCTION" and node["function_name"].lower() in UNNEST


def expansion(call: Node, printer: Printer, seen: frozenset[str] = frozenset()) -> list[Node]:
    """Every expression in the definition of a macro, and of the macros that it calls."""
    name = call["function_name"].lower()
    bodies = [printer.parse(body) for macro, body in _catalog().macros if macro == name and name not in seen]
    nodes = [node for node in walk(bodies) if "class" in node]
    calls = [node for node in nodes if node["class"] == "FUNCTION"]
    return nodes + [node for each in calls for node in expansion(each, printer, seen | {name})]


def refuse_varying(tree: Node, printer: Printer) -> None:
    for node in walk(tree):
        what = None
        if node.get("sample"):
            what = "sampling"
        elif node.get("class") == "PARAMETER":
            raise ArgumentError("a table's query takes no parameters; write the value into it")
        elif node.get("class") == "COLUMN_REF" and _varies(node):
            what = node["column_names"][0]
        elif node.get("class") in ("FUNCTION", "WINDOW") and any(
            map(_varies, [node, *expansion(node, printer)])
        ):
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
