"""Finds where a copy looks for code as it runs. What it would find there was not copied."""

import ast
import importlib.util
import sys
from collections.abc import Iterator

from tablevault.builders.python.capture.installed import is_installed
from tablevault.builders.python.capture.paths import ImportedNames

_ATTRIBUTES = frozenset({"__subclasses__", "__globals__", "f_globals"})
_FUNCTIONS = frozenset({
    "importlib.util.spec_from_file_location", "importlib.machinery.SourceFileLoader", "inspect.getmodule",
    "pkgutil.resolve_name", "pydoc.locate", "runpy.run_module", "runpy.run_path",
})  # fmt: skip


def hidden_lookups(tree: ast.Module) -> Iterator[str]:
    """A warning for each."""
    names = ImportedNames([tree])
    nodes = list(ast.walk(tree))
    for node in nodes:
        if _looks_up(node, names):
            yield (
                f"call() does not copy the code that {ast.unparse(node)} finds, so the cells may be wrong, "
                "and an edit to that code leaves them as they are. Use those things by name, or in a list."
            )
    if any(names.path_of(node) in (("sys", "path"), ("site", "addsitedir")) for node in nodes):
        for module in dict.fromkeys(path[0] for path in names.imported):
            if module not in sys.modules and importlib.util.find_spec(module) is None:
                yield (
                    f'call() does not copy "{module}", which is imported after a change to sys.path, so an '
                    "edit to it leaves the old cells. Change sys.path at the top of the script instead."
                )


def _looks_up(node: ast.AST, names: ImportedNames) -> bool:
    match node:
        case ast.Attribute(_, name):
            return name in _ATTRIBUTES
        case ast.Subscript(table, key, ast.Load()) | ast.Call(ast.Attribute(table, "get"), [key, *_]):
            is_library = isinstance(key, ast.Constant) and is_installed(str(key.value))
            return names.path_of(table) == ("sys", "modules") and not is_library
        case ast.Call(function):
            return ".".join(names.path_of(function)) in _FUNCTIONS
    return False
