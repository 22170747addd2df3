"""Cuts a definition out of its file and edits it, keeping its comments and layout.

Each result is parsed again and compared with the tree that was meant. Where they differ, as in
`f"{x=}"`, the tree is written out instead: that loses the comments, never the meaning.
"""

import ast
import copy
import io
import tokenize
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tablevault.builders.python.analysis.scopes import Function
from tablevault.builders.python.capture.sources import DefinitionSource


def extract(source: DefinitionSource, name: str, *, decorated: bool) -> str:
    """The definition as a top-level statement called `name`. A lambda becomes a `def`."""
    original = source.node
    if isinstance(original, ast.Lambda):
        return f"def {name}({ast.unparse(original.args)}):\n    return {ast.unparse(original.body)}"
    node = copy.copy(original)
    node.name = name
    node.decorator_list = original.decorator_list if decorated else []
    lines = source.text.split("\n")
    lines[node.lineno - 1] = _rename(lines[node.lineno - 1], original, name)
    start = min(part.lineno for part in (node, *node.decorator_list)) - 1
    end = node.end_lineno or node.lineno
    margin = lines[node.lineno - 1][: node.col_offset]
    while end < len(lines) and lines[end].lstrip().startswith("#") and lines[end].index("#") > len(margin):
        end += 1
    with suppress(tokenize.TokenError, SyntaxError):
        return _checked(_dedent(lines[start:end], margin), node)
    return ast.unparse(node)


def replace(text: str, root: ast.stmt, edits: Mapping[ast.AST, str]) -> str:
    """Puts new text in place of some nodes of `root`, which is `text` parsed. Modifies `root`."""
    if not edits:
        return text
    data = text.encode()
    starts = [0]
    for line in data.split(b"\n"):
        starts.append(starts[-1] + len(line) + 1)
    nodes: list[Any] = list(edits)
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        start, end = (
            starts[node.lineno - 1] + node.col_offset,
            starts[node.end_lineno - 1] + node.end_col_offset,
        )
        data = data[:start] + edits[node].encode() + data[end:]
    return _checked(data.decode(errors="replace"), _Replacer(edits).visit(root))


class _Replacer(ast.NodeTransformer):
    def __init__(self, edits: Mapping[ast.AST, str]) -> None:
        self._edits = edits

    def visit(self, node: ast.AST) -> Any:
        if node not in self._edits:
            return self.generic_visit(node)
        if isinstance(node, ast.stmt):
            return ast.parse(self._edits[node]).body
        new = ast.parse(self._edits[node], mode="eval").body
        if isinstance(new, ast.Name) and isinstance(node, ast.Name):
            new.ctx = node.ctx
        return new


def _checked(text: str, meant: ast.AST) -> str:
    with suppress(SyntaxError, ValueError):
        if [ast.dump(node) for node in ast.parse(text).body] == [ast.dump(meant)]:
            return text
    return ast.unparse(meant)


def _rename(line: str, node: Function | ast.ClassDef, name: str) -> str:
    keyword = "class" if isinstance(node, ast.ClassDef) else "def"
    return line.replace(f"{keyword} {node.name}", f"{keyword} {name}", 1)


def _dedent(lines: list[str], margin: str) -> str:
    """Unlike `textwrap.dedent`, leaves the inside of a string of several lines alone."""
    inside: set[int] = set()
    opened: list[int] = []
    for token in tokenize.generate_tokens(io.StringIO("\n".join(lines) + "\n").readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            opened.append(token.start[0])
        elif kind.endswith("STRING_END"):
            inside.update(range(opened.pop(), token.end[0]))
        elif kind == "STRING":
            inside.update(range(token.start[0], token.end[0]))
    return "\n".join(
        line if index in inside else line.removeprefix(margin) for index, line in enumerate(lines)
    )
