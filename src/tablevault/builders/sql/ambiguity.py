"""Refuse a query that DuckDB would run with another meaning than its author's."""

import json
from collections.abc import Mapping
from typing import Any

from tablevault.builders.sql.sandbox import NO_VALUES, Sandbox, planning_sandbox, sql_names
from tablevault.builders.sql.syntax import Node, Query, walk
from tablevault.errors import ArgumentError

_SORTING = {"min", "max", "least", "greatest", "median", "quantile_disc", "list_aggr", "list_aggregate"}
_SORTING |= {f"{kind}_{name}" for kind in ("list", "array") for name in ("sort", "reverse_sort", "grade_up")}
_BY_SECOND = ("arg_min", "arg_max", "argmin", "argmax", "min_by", "max_by")
_EQUALITIES = ("COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_DISTINCT_FROM", "COMPARE_NOT_DISTINCT_FROM")
_FROM_TEXT = ("OPERATOR_CAST", "VALUE_CONSTANT", "VALUE_PARAMETER")
_SPAN = ("query_location", "query_location_length")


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
