"""Turns a name in a module's text into the dotted path of what was imported under it."""

import ast
from collections.abc import Iterable

Path = tuple[str, ...]


class ImportedNames:
    """Scopes are not told apart: a name that is imported anywhere counts everywhere."""

    def __init__(self, trees: Iterable[ast.AST]) -> None:
        self.imported: list[Path] = []
        self._paths: dict[str, Path] = {}
        nodes = [node for tree in trees for node in ast.walk(tree)]
        for node in nodes:
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                start = getattr(node, "module", None)
                for alias in node.names:
                    path = tuple((f"{start}.{alias.name}" if start else alias.name).split("."))
                    self.imported.append(path)
                    bound = path if start or alias.asname else path[:1]
                    self._paths[alias.asname or bound[-1]] = bound
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if path := self.path_of(value):
                    self._paths.setdefault(name, path)

    def path_of(self, node: ast.AST) -> Path:
        """Empty unless the node is part of something imported, as `decimal.getcontext().prec` is."""
        match node:
            case ast.Name(name):
                return self._paths.get(name, ())
            case ast.Attribute(value, name) if path := self.path_of(value):
                return (*path, name)
            case ast.Subscript(value):
                return self.path_of(value)
            case ast.Call(function, [], []) if (path := self.path_of(function)) and path[-1].startswith(
                "get"
            ):
                return path
        return ()
