"""Parse a query with DuckDB's parser, find what it reads, and change and print its tree."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection

from tablevault.errors import ArgumentError
from tablevault.values.records import Mutable

Node = dict[str, Any]
_QUERY_NODES = ("SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE")
_TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "unnest")
_WITH = re.compile(rb"with\b", re.IGNORECASE)
_ONE_SELECT = "sql takes one SELECT statement, and cannot change anything"


class UntraceableError(Exception):
    """The query uses something that row numbers cannot be carried through. The message names it."""


def walk(tree: Any) -> Iterator[Node]:
    """Every node, including those of subqueries."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for inner in tree.values() if isinstance(tree, dict) else tree:
            yield from walk(inner)


def rewrite(tree: Any, change: Callable[[Node], Node | None]) -> Any:
    """A copy with expressions replaced, outermost first. Where `change` gives None, it looks further in."""
    if isinstance(tree, list):
        return [rewrite(each, change) for each in tree]
    if not isinstance(tree, dict):
        return tree
    changed = change(tree) if "class" in tree else None
    return rewrite_inside(tree, change) if changed is None else changed


def rewrite_inside(node: Node, change: Callable[[Node], Node | None]) -> Node:
    """The body of a subquery is left alone, as its names mean other things."""
    return {name: inner if name == "subquery" else rewrite(inner, change) for name, inner in node.items()}


def find_all(tree: Any, wanted: Callable[[Node], bool]) -> list[Node]:
    """The outermost expressions that are `wanted`."""
    found: list[Node] = []

    def note(node: Node) -> Node | None:
        if not wanted(node):
            return None
        found.append(node)
        return node

    rewrite(tree, note)
    return found


def shape(tree: Any) -> Any:
    """A value that is equal for equal expressions, wherever they stand and whatever they are called."""
    if isinstance(tree, list):
        return tuple(map(shape, tree))
    if not isinstance(tree, dict):
        return tree
    names = (name for name in sorted(tree) if name not in ("alias", "cell") and "query_location" not in name)
    return tuple((name, shape(tree[name])) for name in names)


def is_subquery(node: Node) -> bool:
    return bool(node.get("class") == "SUBQUERY")


def modifier_of(query: Node, kind: str) -> Node | None:
    """The query's DISTINCT, ORDER or LIMIT clause."""
    return next((each for each in query["modifiers"] if each["type"] == f"{kind}_MODIFIER"), None)


def reference(*names: str) -> Node:
    return {"class": "COLUMN_REF", "type": "COLUMN_REF", "alias": "", "column_names": list(names)}


def arguments(call: Node) -> list[Node]:
    return [each["expression"] for each in call["arguments"]]


def with_arguments(call: Node, given: list[Node]) -> Node:
    return {**call, "arguments": [{"name": "", "expression": each} for each in given]}


def conjuncts(node: Node) -> list[Node]:
    if node["type"] != "CONJUNCTION_AND":
        return [node]
    return [part for child in node["children"] for part in conjuncts(child)]


def whole_number(node: Node) -> int | None:
    is_whole = node["class"] == "CONSTANT" and node["literal"]["kind"] == "INTEGER"
    return int(node["literal"]["text"]) if is_whole else None


def _tree_of(connection: DuckDBPyConnection, text: str, refusal: str = "the query cannot be run. {}") -> Node:
    ((answer,),) = connection.execute("SELECT json_serialize_sql(?::VARCHAR)", [text]).fetchall()
    parsed = json.loads(answer)
    if parsed["error"]:
        raise ArgumentError(refusal.format(parsed["error_message"]))
    return dict(parsed["statements"][0]["node"])


class Printer:
    """Turns expressions into text and back, with DuckDB's own rules."""

    def __init__(self, connection: DuckDBPyConnection) -> None:
        self._connection = connection
        self._select = _tree_of(connection, "SELECT 1")

    def parse(self, expression: str) -> Node:
        return dict(_tree_of(self._connection, f"SELECT {expression}")["select_list"][0])

    def modifiers(self, clauses: str) -> list[Node]:
        return list(_tree_of(self._connection, f"SELECT 1 {clauses}")["modifiers"])

    def statement(self, node: Node) -> str:
        whole = {"error": False, "statements": [{"node": node, "named_param_map": []}]}
        printed = self._connection.execute("SELECT json_deserialize_sql(?::VARCHAR)", [json.dumps(whole)])
        return str(printed.fetchall()[0][0])

    def text(self, expression: Node) -> str:
        bare = rewrite(expression, lambda node: reference(*node["column_names"]) if "cell" in node else None)
        select = {**self._select, "select_list": [{**bare, "alias": ""}]}
        return self.statement(select).removeprefix("SELECT ")


class _Select(Mutable):
    """One SELECT."""

    takes_all: bool = False
    """It uses columns without naming them, as `*` and a natural join do."""


class Query(Mutable):
    """A parsed query, with the tables and the names that it uses."""

    tree: Node
    _uses: dict[str, list[tuple[_Select, str]]] = {}
    _written: set[tuple[str, ...]] = set()
    """Each name as it is spelled, in its parts."""
    _whole: set[str] = set()
    """Names that may stand for a table's whole row, in lower case."""
    _with_clauses: int = 0

    @property
    def tables(self) -> list[str]:
        return list(self._uses)

    @property
    def sources(self) -> list[tuple[str, str | None]]:
        """Each table that the query reads, with its selector."""
        return list(dict.fromkeys(map(split_name, self._uses)))

    def names(self, column: str) -> bool:
        return any(part.lower() == column.lower() for name in self._written for part in name)

    def spellings(self, column: str, table: str) -> set[str]:
        """How the query spells a column's name, except where another table's name stands before it."""
        others = {alias for name, uses in self._uses.items() if name != table for _, alias in uses}
        others -= {alias for _, alias in self._uses[table]}
        parts = (part for name in self._written if name[0].lower() not in others for part in name)
        return {part for part in parts if part.lower() == column.lower()}

    def takes_all(self, table: str) -> bool:
        return any(scope.takes_all or alias in self._whole for scope, alias in self._uses[table])

    def _visit(self, node: Any, scope: _Select, defined: frozenset[str]) -> None:
        if isinstance(node, list):
            for each in node:
                self._visit(each, scope, defined)
        if not isinstance(node, dict):
            return
        kind = node.get("type") if isinstance(node.get("type"), str) else ""
        if kind and kind.endswith("_NODE"):
            if kind not in _QUERY_NODES:
                raise ArgumentError(_ONE_SELECT)
            scope = _Select()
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

    def _note(self, kind: str, node: Node, scope: _Select, defined: frozenset[str]) -> None:
        match kind:
            case "BASE_TABLE":
                name = ".".join(filter(None, (node["catalog_name"], node["schema_name"], node["table_name"])))
                if name.lower() not in defined:
                    self._uses.setdefault(name, []).append((scope, (node["alias"] or name).lower()))
                    scope.takes_all |= bool(node["column_name_alias"])
            case "COLUMN_REF":
                self._written.add(tuple(node["column_names"]))
                self._whole.add(node["column_names"][-1].lower())
            case "STAR":
                self._written.update((name,) for name in node["exclude_list"] if isinstance(name, str))
                self._written.update((each["key"],) for each in node["replace_list"])
                self._written.update((each["key"]["column"],) for each in node["rename_list"])
                if node["relation_name"]:
                    self._whole.add(node["relation_name"].lower())
                    self._written.add((node["relation_name"],))  # it may be a column of records
                else:
                    scope.takes_all = True
            case "POSITIONAL_REFERENCE" | "PIVOT":
                scope.takes_all = True
            case "JOIN":
                self._written.update((name,) for name in node["using_columns"])
                scope.takes_all |= node["ref_type"] == "NATURAL" or bool(node["alias"])
            case "SHOW_REF" if node["query"] is None:
                raise ArgumentError("to list the tables, use SELECT * FROM _tables")
            case "TABLE_FUNCTION":
                if (name := node["function"].get("function_name", "")).lower() not in _TABLE_FUNCTIONS:
                    raise ArgumentError(
                        f"sql reads only the vault's tables, so {name}(...) is not allowed. To name an "
                        'instance or a version, use double quotes, as in "labels(base)".'
                    )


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


def parse_query(connection: DuckDBPyConnection, text: str) -> Query:
    """Raises DuckDB's own error for bad syntax."""
    if [each.type for each in connection.extract_statements(text)] != [duckdb.StatementType.SELECT]:
        hint = "; a PIVOT must list its values with IN" if "pivot" in text.lower() else ""
        raise ArgumentError(_ONE_SELECT + hint)
    try:
        query = Query(_tree_of(connection, text, _ONE_SELECT + " ({})"))
        query._visit(query.tree, _Select(), frozenset())
    except RecursionError:
        raise ArgumentError("the query is nested too deeply; use IN in place of a long chain of OR") from None
    if query._with_clauses < _written_with_clauses(text):
        # DuckDB drops the inner one in silence, so its names would be taken for the vault's tables.
        raise ArgumentError(
            "a query takes one WITH, and in WITH a AS (...) (WITH b AS (...) SELECT ...) it has two. "
            "Join them, as in WITH a AS (...), b AS (...) SELECT ..., or put FROM before the inner query"
        )
    return query
