"""The names that code uses and imports. Comments and text do not count."""

import ast

from tablevault.builders.python.analysis.statements import read_module
from tablevault.errors import BuilderError


def uses_name(module: str, source: str, name: str) -> bool:
    """As a variable, an attribute of one, or an import. A module that does not parse uses nothing."""
    try:
        statements = read_module(module, source).statements
    except BuilderError:
        return False
    paths = [use.path for statement in statements for use in statement.uses]
    paths += [imported.path for statement in statements for imported in statement.imports]
    return any(name in path for path in paths)


def imported_names(root: ast.AST, package: str = "") -> list[str]:
    """The dotted name of all that is imported anywhere in a tree. `package` anchors relative imports."""
    found = []
    for node in ast.walk(root):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            anchor = package.rsplit(".", node.level - 1)[0] if node.level else ""
            found += [".".join(filter(None, (anchor, node.module, alias.name))) for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if called in ("import_module", "__import__") and isinstance(node.args[0].value, str):
                found.append(node.args[0].value)
    return found
