"""Read, change and print the trees of DuckDB's parser."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import duckdb

from tablevault.errors import ArgumentError

Node = dict[str, Any]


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
    if node["class"] == "CONSTANT" and node["literal"]["kind"] == "INTEGER":
        return int(node["literal"]["text"])
    return None


class Printer:
    """Turns expressions into text and back, with DuckDB's own rules."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self._select = self._parse("SELECT 1")

    def _call(self, function: str, text: str) -> str:
        ((answer,),) = self._connection.execute(f"SELECT {function}(?::VARCHAR)", [text]).fetchall()
        return str(answer)

    def _parse(self, text: str) -> Node:
        parsed = json.loads(self._call("json_serialize_sql", text))
        if parsed["error"]:
            raise ArgumentError(f"the query cannot be run. {parsed['error_message']}")
        return dict(parsed["statements"][0]["node"])

    def parse(self, expression: str) -> Node:
        return dict(self._parse(f"SELECT {expression}")["select_list"][0])

    def modifiers(self, clauses: str) -> list[Node]:
        return list(self._parse(f"SELECT 1 {clauses}")["modifiers"])

    def statement(self, node: Node) -> str:
        whole = {"error": False, "statements": [{"node": node, "named_param_map": []}]}
        return self._call("json_deserialize_sql", json.dumps(whole))

    def text(self, expression: Node) -> str:
        bare = rewrite(expression, lambda node: reference(*node["column_names"]) if "cell" in node else None)
        select = {**self._select, "select_list": [{**bare, "alias": ""}]}
        return self.statement(select).removeprefix("SELECT ")
