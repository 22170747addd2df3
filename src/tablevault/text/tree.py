"""Draw trees of text that are safe to print, whatever the data holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tablevault.text.escaping import one_line


@dataclass(frozen=True)
class Branch:
    text: str
    children: Sequence["Branch"] = ()


def draw(root: Branch) -> str:
    return "\n".join([one_line(root.text), *_lines(root.children, "")])


def _lines(branches: Sequence[Branch], indent: str) -> Iterator[str]:
    for number, branch in enumerate(branches, 1):
        is_last = number == len(branches)
        yield f"{indent}{'└── ' if is_last else '├── '}{one_line(branch.text)}"
        yield from _lines(branch.children, indent + ("    " if is_last else "│   "))
