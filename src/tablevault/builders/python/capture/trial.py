"""Imports a copy once, and reports the values that chosen expressions take meanwhile."""

import ast
import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tablevault.builders.python.capture.layout import Item, write_module
from tablevault.builders.python.loader import ModuleLoader
from tablevault.errors import BuilderError

Listener = Callable[[ast.AST, Any], None]
_RELAY = """
listeners = []
def listen(listener): listeners.append(listener)
def __seen__(number, value):
    listeners[0](number, value)
    return value
"""


def observe(
    items: Sequence[Item],
    postponed: bool,
    trees: Mapping[Item, ast.Module],
    chosen: Sequence[ast.AST],
    listener: Listener,
) -> None:
    """`chosen` are nodes of `trees`, which are some of the items parsed. The trees are left as they are.

    An import that fails reports what it got to. The error is for the plain copy's import to raise.
    """
    watched = [Item("__seen__", "from _relay import __seen__", "import")]
    numbers = {node: number for number, node in enumerate(chosen)}
    for item in items:
        watched.append(
            replace(item, text=ast.unparse(_wrap(trees[item], numbers))) if item in trees else item
        )
    loader = ModuleLoader({"_relay": _RELAY, "_captured": write_module(watched, postponed)})
    try:
        loader.function("_relay", "listen")(lambda number, value: listener(chosen[number], value))
        with suppress(BuilderError):
            loader.function("_captured", "__seen__")
    finally:
        loader.close()


def _wrap(node: Any, numbers: Mapping[ast.AST, int]) -> Any:
    """A copy of the tree, in which each numbered node passes its value through `__seen__`."""
    if isinstance(node, list):
        return [_wrap(each, numbers) for each in node]
    if not isinstance(node, ast.AST):
        return node
    new: Any = copy.copy(node)
    for name, value in ast.iter_fields(node):
        setattr(new, name, _wrap(value, numbers))
    return ast.Call(ast.Name("__seen__"), [ast.Constant(numbers[node]), new], []) if node in numbers else new
