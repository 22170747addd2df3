"""Arranges the collected pieces as a module: imports, constants, then definitions."""

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tablevault.builders.python.analysis.scopes import walk


@dataclass(frozen=True, slots=True)
class Item:
    """The statements that give one top-level name its value."""

    name: str
    text: str
    kind: Literal["import", "constant", "definition"]


def write_module(items: Sequence[Item], postponed: bool) -> str:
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


def _in_running_order(items: list[Item]) -> list[Item]:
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
    ordered: list[Item] = []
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
