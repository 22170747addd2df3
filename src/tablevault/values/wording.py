"""Text as it is printed: made safe, drawn as a tree, or naming a type. It imports little."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Control characters, line separators, invisible spaces, the marks that reorder text, and lone surrogates.
UNSAFE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]"
)
_STROKES, _ASCII_STROKES = ("└── ", "├── ", "│   "), ("`-- ", "|-- ", "|   ")


def visible(text: str) -> str:
    """The text with its line breaks and tabs, and any other control character written as an escape."""
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """As `visible`, with line breaks and tabs escaped too."""
    return visible(text.replace("\r", "\\r").replace("\n", "\\n").replace("\t", "\\t"))


def encodable(text: str) -> str:
    """A printed form, with an escape for each character that standard output cannot encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@dataclass(frozen=True)
class Branch:
    text: str
    children: Sequence["Branch"] = ()
    whole: str = ""
    """A long value whose start `text` quotes. A notebook unfolds it."""


def draw(root: Branch) -> str:
    strokes = _STROKES if encodable("├") == "├" else _ASCII_STROKES
    return encodable("\n".join([one_line(root.text), *_lines(root.children, "", strokes)]))


def _lines(branches: Sequence[Branch], indent: str, strokes: Sequence[str]) -> Iterator[str]:
    last, other, trunk = strokes
    for number, branch in enumerate(branches, 1):
        is_last = number == len(branches)
        yield f"{indent}{last if is_last else other}{one_line(branch.text)}"
        yield from _lines(branch.children, indent + ("    " if is_last else trunk), strokes)


_KINDS = (
    (("int", "uint"), "whole number", "a whole number"),
    (("float", "double", "halffloat"), "number", "a number"),
    (("decimal",), "decimal", "a decimal number with no more digits than the others"),
    (("string",), "text", "text"),
    (("bool",), "true or false", "true or false"),
    (("date",), "date", "a date, such as 2020-05-06"),
    (("timestamp",), "date and time", "a date and time, such as 2020-05-06 14:30"),
    (("time",), "time", "a time, such as 14:30"),
    (("duration",), "duration", "a length of time"),
    (("binary",), "bytes", "bytes"),
    (("list",), "list", 'a list of items like the others, such as ["a", "b"] or [1, 2]'),
    (("struct",), "record", 'a record, such as {"name": "value"}'),
    (("vector",), "vector", "a list of numbers as long as the others"),
    (("artifact",), "file", "a file"),
    (("null",), "empty", "any value"),
    (("",), "mixed", 'a value in JSON, such as 3, "text" in double quotes, or [1, 2]'),
)


def type_label(type_name: str) -> str:
    """A short name, for a heading."""
    return next(label for starts, label, _ in _KINDS if type_name.startswith(starts))


def type_wanted(type_name: str) -> str:
    """What a cell of this type takes, to follow "it takes"."""
    return next(wanted for starts, _, wanted in _KINDS if type_name.startswith(starts))
