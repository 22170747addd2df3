"""Draw trees of text that are safe to print, whatever the data holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Branch:
    text: str
    children: Sequence["Branch"] = ()


def visible(text: str) -> str:
    """Each character that could move the cursor, recolour a terminal or reorder text becomes its escape."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def draw(root: Branch) -> str:
    return "\n".join([visible(root.text), *_lines(root.children, "")])


def _lines(branches: Sequence[Branch], indent: str) -> Iterator[str]:
    for number, branch in enumerate(branches, 1):
        is_last = number == len(branches)
        yield f"{indent}{'└── ' if is_last else '├── '}{visible(branch.text)}"
        yield from _lines(branch.children, indent + ("    " if is_last else "│   "))
