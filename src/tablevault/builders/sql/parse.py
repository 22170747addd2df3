"""Find out what an SQL query reads, from DuckDB's own parse of it, and refuse all but one SELECT."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import duckdb

from tablevault.errors import ArgumentError

_QUERY_NODES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE")
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "unnest")
_WITH = re.compile(rb"with\b", re.IGNORECASE)
_ONE_SELECT = "sql takes one SELECT statement, and cannot change anything"


@dataclass
class _Scope:
    """One SELECT."""

    takes_all: bool = False
    """It uses columns without naming them, as `*` and a natural join do."""


@dataclass
class Query:
    """Names of columns are in lower case, since SQL ignores case."""

    tree: dict[str, Any] = field(default_factory=dict)
    _uses: dict[str, list[tuple[_Scope, str]]] = field(default_factory=dict)
    _words: set[str] = field(default_factory=set)
    _whole: set[str] = field(default_factory=set)
    """Names that may stand for a table's whole row."""
    _with_clauses: int = 0

    @property
    def tables(self) -> list[str]:
        return list(self._uses)

    def names(self, column: str) -> bool:
        return column.lower() in self._words

    def takes_all(self, table: str) -> bool:
        return any(scope.takes_all or alias in self._whole for scope, alias in self._uses[table])

    def _visit(self, node: Any, scope: _Scope, defined: frozenset[str]) -> None:
        if isinstance(node, list):
            for each in node:
                self._visit(each, scope, defined)
        if not isinstance(node, dict):
            return
        kind = node.get("type") if isinstance(node.get("type"), str) else ""
        if kind and kind.endswith("_NODE"):
            if kind not in _QUERY_NODES:
                raise ArgumentError(_ONE_SELECT)
            scope = _Scope()
            self._with_clauses += 1 if node["cte_map"]["map"] else 0
            for entry in node["cte_map"]["map"]:
                self._visit(entry["value"], scope, defined)
                defined |= {entry["key"].lower()}
        elif kind:
            self._note(kind, node, scope, defined)
        for name, inner in node.items():
            if (kind, name) == ("RECURSIVE_CTE_NODE", "right"):  # only after UNION does it see itself
                own = node["cte_name"].lower()
                self._visit(inner, scope, defined | {own, f"recurring.{own}"})
            elif name != "cte_map":
                self._visit(inner, scope, defined)

    def _note(self, kind: str, node: dict[str, Any], scope: _Scope, defined: frozenset[str]) -> None:
        match kind:
            case "BASE_TABLE":
                name = ".".join(filter(None, (node["catalog_name"], node["schema_name"], node["table_name"])))
                if name.lower() not in defined:
                    self._uses.setdefault(name, []).append((scope, (node["alias"] or name).lower()))
                    scope.takes_all |= bool(node["column_name_alias"])
            case "COLUMN_REF":
                self._words.update(name.lower() for name in node["column_names"])
                self._whole.add(node["column_names"][-1].lower())
            case "STAR" if node["relation_name"]:
                self._whole.add(node["relation_name"].lower())
                self._words.update(_excluded(node))
            case "STAR":
                scope.takes_all = True
                self._words.update(_excluded(node))
            case "POSITIONAL_REFERENCE" | "PIVOT":
                scope.takes_all = True
            case "JOIN":
                self._words.update(name.lower() for name in node["using_columns"])
                scope.takes_all |= node["ref_type"] == "NATURAL" or bool(node["alias"])
            case "SHOW_REF" if node["query"] is None:
                raise ArgumentError("to list the tables, use SELECT * FROM _tables")
            case "TABLE_FUNCTION":
                if (name := node["function"].get("function_name", "")).lower() not in _TABLE_FUNCTIONS:
                    raise ArgumentError(
                        f"sql reads only the vault's tables, so {name}(...) is not allowed. To name an "
                        'instance or a version, use double quotes, as in "labels(base)".'
                    )


def _excluded(star: dict[str, Any]) -> list[str]:
    return [name.lower() for name in star["exclude_list"] if isinstance(name, str)]


def _written_with_clauses(text: str) -> int:
    """Each WITH that starts the text or follows a bracket, so not that of `WITH TIME ZONE`."""
    data, count, before = text.encode(), 0, b"("
    for start, kind in duckdb.tokenize(text):  # the positions count bytes
        if before == b"(" and kind == duckdb.token_type.keyword and _WITH.match(data, start):
            count += 1
        if kind != duckdb.token_type.comment:
            before = data[start : start + 1]
    return count


def split_name(name: str) -> tuple[str, str | None]:
    """The table and the selector in a name such as `labels(v2)`."""
    match = re.fullmatch(r"([^()]*)\((.+)\)", name)
    return (match[1].strip(), match[2].strip()) if match else (name, None)


def parse_query(connection: duckdb.DuckDBPyConnection, text: str) -> Query:
    """Raises DuckDB's own error for bad syntax."""
    if [each.type for each in connection.extract_statements(text)] != [duckdb.StatementType.SELECT]:
        hint = "; a PIVOT must list its values with IN" if "pivot" in text.lower() else ""
        raise ArgumentError(_ONE_SELECT + hint)
    ((serialized,),) = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [text]).fetchall()
    query = Query()
    try:
        if (parsed := json.loads(serialized))["error"]:
            raise ArgumentError(f"{_ONE_SELECT} ({parsed['error_message']})")
        query.tree = parsed["statements"][0]["node"]
        query._visit(parsed["statements"], _Scope(), frozenset())
    except RecursionError:
        raise ArgumentError("the query is nested too deeply; use IN in place of a long chain of OR") from None
    if query._with_clauses < _written_with_clauses(text):
        # DuckDB drops the inner one in silence, so its names would be taken for the vault's tables.
        raise ArgumentError(
            "a query takes one WITH, and in WITH a AS (...) (WITH b AS (...) SELECT ...) it has two. "
            "Join them, as in WITH a AS (...), b AS (...) SELECT ..., or put FROM before the inner query"
        )
    return query
