"""Tell from a builder's own text that some recorded calls cannot be its own, as an old prompt's cannot."""

from collections.abc import Mapping

from tablevault.builders.builder import Builder
from tablevault.builders.references import syntax
from tablevault.values import hashing
from tablevault.values.text import printable

Written = Mapping[str, tuple[str, str]]
"""How each argument starts and ends in every row. It holds nothing of any table's cells."""

_START, _END = 2000, 500


def written_of(builder: Builder) -> dict[str, tuple[str, str]]:
    ends = {each.name: _ends(each.part) for each in builder.inputs}
    return {name: (printable(a)[:_START], printable(b)[-_END:]) for name, (a, b) in ends.items() if a or b}


def _ends(part: syntax.Part) -> tuple[str, str]:
    match part:
        case syntax.Value(str(text)) | syntax.Literal(text):
            return text, text
        case syntax.Value(value):
            return (f"\0{hashing.digest(value)}",) * 2
        case syntax.Text(parts) if parts:
            first, last = (
                each.text if isinstance(each, syntax.Literal) else "" for each in (parts[0], parts[-1])
            )
            return first, last
    return "", ""


def may_share_calls(one: Written, other: Written) -> bool:
    pairs = ((one[name], other[name]) for name in one.keys() & other.keys())
    return all(
        (a.startswith(b) or b.startswith(a)) and (y.endswith(z) or z.endswith(y)) for (a, y), (b, z) in pairs
    )
