"""Refuse a query that DuckDB would run with another meaning than its author's."""

import json
from collections.abc import Iterator, Mapping

from tablevault.builders.sql.sandbox import Sandbox, planning_sandbox, sql_names
from tablevault.builders.sql.syntax import Node, Query, walk
from tablevault.errors import ArgumentError

_SORTING = {"min", "max", "least", "greatest", "median", "quantile_disc", "list_aggr", "list_aggregate"}
_SORTING |= {f"{kind}_{name}" for kind in ("list", "array") for name in ("sort", "reverse_sort", "grade_up")}
_BY_SECOND = ("arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by")
_EQUALITIES = ("COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM")


def refuse_other_spellings(query: Query, columns: Mapping[str, list[str]]) -> None:
    """Of `Score` and `score`, SQL takes both names for the first. `columns` are by the query's tables."""
    for table, stored in columns.items():
        names = sql_names(stored)
        for in_sql, own in names.items():
            if in_sql != own:
                first = next(each for each in stored if each.encode().lower() == own.encode().lower())
                if query.spellings(own, table) - {first}:
                    raise ArgumentError(
                        f'table "{table}" has the columns "{first}" and "{own}", and SQL ignores case. '
                        f'Write "{first}" for the first, and "{in_sql}" for the second'
                    )


def refuse_mixed_as_text(box: Sandbox, query: Query, text: str) -> None:
    """Mixed values are JSON, which DuckDB takes for text. Its plan has the type of each expression."""
    if not any("arrow.json" in str(each.type) for blank in box.blanks.values() for each in blank.values()):
        return
    with planning_sandbox() as planning:
        for name, blank in box.blanks.items():  # a plan that scans Arrow data cannot be printed
            planning.register("_blank", blank)
            quoted = name.replace('"', '""')
            planning.connection.execute(f'CREATE TEMP TABLE IF NOT EXISTS "{quoted}" AS FROM _blank')
        ((plan,),) = planning.connection.execute("SELECT json_serialize_plan(?::VARCHAR)", [text]).fetchall()
    written = {
        node["query_location"] for node in walk(query.tree) if node.get("class") in ("CAST", "FUNCTION")
    }
    for node in walk(json.loads(plan)):
        for misused in filter(_is_mixed, _taken_for_text(node, written)):
            name = next(
                filter(None, (each.get("alias") for each in walk(misused) if "expression_class" in each)), "x"
            )
            raise ArgumentError(
                f'"{name}" has values of mixed types, so the query cannot sort, compare or read it as text. '
                f"Write {name} ->> '$' for a value's text, try_cast({name} AS double) for its number, or "
                f"{name} -> 0 for a list's first item; or declare the column in dtypes"
            )


def _is_mixed(expression: Node) -> bool:
    return any(each.get("alias") == "JSON" for each in walk(expression.get("return_type")))


def _taken_for_text(node: Node, written: set[int]) -> Iterator[Node]:
    """The operands of a plan's node that must not be JSON. `written` locates the query's casts and calls."""
    given, kind = node.get("children", []), str(node.get("comparison") or node.get("type"))
    name, is_implied = node.get("qname", {}).get("path", [""])[-1], node.get("query_location") not in written
    if "null_order" in node and "expression" in node:
        yield node["expression"]
    elif kind.startswith("COMPARE_"):
        sides = given or [node["left"], node["right"]]
        is_text = any(
            each["type"] in ("OPERATOR_CAST", "VALUE_CONSTANT", "VALUE_PARAMETER") for each in sides
        )
        if is_text or kind not in _EQUALITIES:
            yield from sides
    elif name in _SORTING or name.startswith(_BY_SECOND):
        yield from given if name in _SORTING else given[1:]
    elif is_implied and kind == "OPERATOR_CAST" and not _is_mixed(node):
        yield given[0]
    elif (
        is_implied and name == "json_extract" and '"$[' in json.dumps(given[1])
    ):  # x[1] counts from 0 in JSON
        yield given[0]
