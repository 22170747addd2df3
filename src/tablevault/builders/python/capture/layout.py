"""Writes the text of a copy: cuts definitions out of their files, edits them, and arranges the module.

Each edited text is parsed again and compared with the tree that was meant. Where they differ, as in
`f"{x=}"`, the tree is written out instead: that loses the comments, never the meaning.
"""

import ast
import copy
import io
import sys
import tokenize
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from tablevault.builders.python.capture.sources import DefinitionSource
from tablevault.builders.python.syntax import Function, walk


@dataclass(frozen=True, slots=True)
class ModuleItem:
    """The statements that give one top-level name its value."""

    name: str
    text: str
    kind: Literal["import", "constant", "definition"]


def write_module(items: Sequence[ModuleItem], postponed: bool) -> str:
    text = "from __future__ import annotations\n\n" if postponed else ""
    text += "\n\n".join(_import_groups({item.text for item in items if item.kind == "import"}))
    previous = "import"
    for item in _in_running_order([item for item in items if item.kind != "import"]):
        blank_lines = 2 if "definition" in (previous, item.kind) else 1 if previous == "import" else 0
        text = text.rstrip("\n") + "\n" * (blank_lines + 1) + item.text
        previous = item.kind
    return text.strip("\n") + "\n"


def _import_groups(lines: set[str]) -> list[str]:
    plain = [line for line in lines if line.startswith("import ")]
    # `import a.b` binds `a` too.
    kept = sorted(line for line in plain if not any(other.startswith(f"{line}.") for other in plain))
    names: dict[str, list[str]] = {}
    for line in sorted(lines.difference(plain)):
        start, _, name = line.partition(" import ")
        names.setdefault(start, []).append(name)
    kept += [f"{start} import {', '.join(imported)}" for start, imported in names.items()]
    standard = [line for line in kept if line.split()[1].partition(".")[0] in sys.stdlib_module_names]
    return [
        "\n".join(group) for group in (standard, [line for line in kept if line not in standard]) if group
    ]


def _in_running_order(items: list[ModuleItem]) -> list[ModuleItem]:
    """Each item after those that it needs on import, and after what those may call then."""
    names = {item.name for item in items}
    needs: dict[str, set[str]] = {name: set() for name in names}
    mentions: dict[str, set[str]] = {name: set() for name in names}
    for item in items:
        for place in walk(ast.parse(item.text)):
            if isinstance(node := place.node, ast.Name) and node.id in names - {item.name}:
                owner = place.scope.owner(node.id)
                if owner is None or owner.kind == "class":
                    mentions[item.name].add(node.id)
                    if not place.scope.deferred and not place.binds:
                        needs[item.name].add(node.id)
    may_need = {name: _closure(needs[name], mentions) - {name} for name in names}

    waiting = sorted(items, key=lambda item: item.kind != "constant" or bool(needs[item.name]))
    ordered: list[ModuleItem] = []
    done: set[str] = set()
    while waiting:
        ready = (item for wants in (may_need, needs) for item in waiting if wants[item.name] <= done)
        item = next(ready, waiting[0])
        waiting.remove(item)
        ordered.append(item)
        done.add(item.name)
    return ordered


def _closure(start: set[str], edges: dict[str, set[str]]) -> set[str]:
    found, pending = set(start), list(start)
    while pending:
        more = edges[pending.pop()] - found
        found |= more
        pending += more
    return found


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


def replace_nodes(text: str, root: ast.stmt, edits: Mapping[ast.AST, str]) -> str:
    """Puts new text in place of some nodes of `root`, which is `text` parsed. Modifies `root`."""
    if not edits:
        return text
    data = text.encode()
    starts = [0]
    for line in data.split(b"\n"):
        starts.append(starts[-1] + len(line) + 1)
    nodes: list[Any] = list(edits)
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        start = starts[node.lineno - 1] + node.col_offset
        end = starts[node.end_lineno - 1] + node.end_col_offset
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
