"""Parses a vault module, and hashes syntax identically on every Python version."""

import ast
import hashlib
from collections.abc import Iterator, Mapping

from tablevault.errors import BuilderError

# Spelling rather than meaning: the `u` prefix, type comments, and what a node's position implies.
_IGNORED_FIELDS = frozenset({"kind", "type_comment", "ctx"})


def file_name(module: str) -> str:
    """The module's path inside a vault or an instance, as messages show it."""
    return f"code/{module}.py"


def syntax_error(module: str, error: Exception) -> BuilderError:
    """Turns an error from `ast.parse` or `compile` into a message with the file and line."""
    if isinstance(error, SyntaxError):
        return BuilderError(f"{file_name(module)}, line {error.lineno or 1}: {error.msg}")
    return BuilderError(f"{file_name(module)}: Python cannot read this file: {error}")


def parse(module: str, source: str) -> ast.Module:
    """Raises `BuilderError`, with file and line, when the source is not Python."""
    try:
        return ast.parse(source.removeprefix("\ufeff"), file_name(module))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise syntax_error(module, error) from error


def hash_syntax(root: ast.AST, names: Mapping[str, str], modules: Mapping[str, str]) -> str:
    """Hashes a tree, with stand-ins for the variables in `names` and the imported `modules`.

    Empty fields are left out, so a field that a later Python adds (`type_params`) changes nothing.
    """
    tokens: list[str] = []
    pending: list[object] = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.Constant):
            tokens.append(_constant(item.value))
        elif isinstance(item, ast.AST):
            fields = dict(_fields(item, names, modules))
            tokens.append(f"{type(item).__name__}({','.join(fields)})")
            pending.extend(reversed(fields.values()))
        elif isinstance(item, list):
            tokens.append(f"[{len(item)}]")
            pending.extend(reversed(item))
        else:
            tokens.append(ascii(item))
    return hashlib.sha256("\n".join(tokens).encode()).hexdigest()


def _constant(value: object) -> str:
    # Python refuses to write a very long integer in decimal.
    return f"{type(value).__name__}:{hex(value) if isinstance(value, int) else ascii(value)}"


def _fields(
    node: ast.AST, names: Mapping[str, str], modules: Mapping[str, str]
) -> Iterator[tuple[str, object]]:
    fields = {name: getattr(node, name, None) for name in node._fields if name not in _IGNORED_FIELDS}
    if isinstance(node, ast.Name):
        fields["id"] = names.get(node.id, node.id)
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        fields["name"] = names.get(node.name, node.name)
    elif isinstance(node, ast.Import):
        fields["names"] = [[modules.get(alias.name, alias.name), alias.asname] for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and node.module:
        fields["module"] = modules.get(node.module, node.module)
    elif isinstance(node, ast.JoinedStr):
        fields["values"] = _pieces(node)
    elif isinstance(node, ast.FormattedValue) and node.format_spec:
        fields["format_spec"] = _pieces(node.format_spec)
    return ((name, fields[name]) for name in sorted(fields) if fields[name] not in (None, []))


def _pieces(node: ast.expr) -> list[str | ast.expr]:
    """The parts of an f-string. Versions differ in where they split text and leave empty parts."""
    pieces: list[str | ast.expr] = []
    for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if not (isinstance(part, ast.Constant) and isinstance(part.value, str)):
            pieces.append(part)
        elif pieces and isinstance(pieces[-1], str):
            pieces[-1] += part.value
        elif part.value:
            pieces.append(part.value)
    return pieces
