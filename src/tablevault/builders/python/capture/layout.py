"""Writes the text of a copy: definitions cut out of their files, values as expressions, and the module.

Each edited text is parsed again and compared with the tree that was meant. Where they differ, as in
`f"{x=}"`, the tree is written out instead: that loses the comments, never the meaning.
"""

import ast
import copy
import datetime
import enum
import functools
import io
import itertools
import logging
import math
import os
import re
import sys
import tokenize
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from keyword import iskeyword
from pathlib import Path, PurePath
from typing import Any, Literal
from zoneinfo import ZoneInfo

from tablevault.builders.python.capture.sources import DefinitionSource
from tablevault.builders.python.syntax import walk
from tablevault.errors import BuilderError
from tablevault.values.records import Mutable, Record

SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes)
CONTAINERS = (list, tuple, dict, set, frozenset)
_WIDTH = 80
# By whole words, since MAX_TOKENS and TOKENIZERS_PARALLELISM are settings.
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|_PASS|_PWD)(_|\d|$)")
_POINTER_NAME = re.compile(r"_(FILE|PATH|DIR|NAME|LIMIT|COUNT)$")
_SHORTEST = 4
_SHORTEST_INSIDE_TEXT = 12


class ModuleItem(Record, frozen=True):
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
    others = [line for line in kept if line not in standard]
    return ["\n".join(group) for group in (standard, others) if group]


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
    keyword = "class" if isinstance(node, ast.ClassDef) else "def"
    header = lines[node.lineno - 1]
    lines[node.lineno - 1] = header.replace(f"{keyword} {original.name}", f"{keyword} {name}", 1)
    start = min(part.lineno for part in (node, *node.decorator_list)) - 1
    end = node.end_lineno or node.lineno
    margin = header[: node.col_offset]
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
    starts = [0, *itertools.accumulate(len(line) + 1 for line in data.split(b"\n"))]
    nodes: list[Any] = list(edits)
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        start = starts[node.lineno - 1] + node.col_offset
        end = starts[node.end_lineno - 1] + node.end_col_offset
        data = data[:start] + edits[node].encode() + data[end:]
    return _checked(data.decode(errors="replace"), _Replacer(edits).visit(root))


@dataclass
class _Replacer(ast.NodeTransformer):
    edits: Mapping[ast.AST, str]

    def visit(self, node: ast.AST) -> Any:
        if node not in self.edits:
            return self.generic_visit(node)
        if isinstance(node, ast.stmt):
            return ast.parse(self.edits[node]).body
        new = ast.parse(self.edits[node], mode="eval").body
        if isinstance(new, ast.Name) and isinstance(node, ast.Name):
            new.ctx = node.ctx
        return new


def _checked(text: str, meant: ast.AST) -> str:
    with suppress(SyntaxError, ValueError):
        if [ast.dump(node) for node in ast.parse(text).body] == [ast.dump(meant)]:
            return text
    return ast.unparse(meant)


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
    kept = (line if index in inside else line.removeprefix(margin) for index, line in enumerate(lines))
    return "\n".join(kept)


class LiteralWriter(Mutable):
    """Writes a live value as an expression, the same in every process, and refuses a secret's value.

    `refer` gives the name of a function, class or module that the value holds, else None.
    Errors call the value `label`. Their sample code calls it `variable`, and gives it to `function`.
    """

    label: str
    refer: Callable[[object], str | None]
    function: str = "f"
    variable: str = ""
    named_unions: Callable[[], Iterable[object]] = tuple
    """The types that the user wrote with `Optional` or `Union`. Python 3.14 makes those equal to `a | b`."""
    _open: set[int] = set()

    def write(self, value: object, depth: int = 0) -> str:
        if type(value) in SCALARS:
            return self._scalar(value)
        if id(value) in self._open:
            raise BuilderError(f"call() cannot copy {self.label}: it contains itself.")
        if depth and (name := self.refer(value)):
            return name
        self._open.add(id(value))
        try:
            text = self._container(value, depth + 1) or self._record(value) or self._reference(value)
        finally:
            self._open.discard(id(value))
        if text is not None:
            return text
        kind = type(value)
        full_name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        name = self.variable or kind.__name__.lower()
        made = "..." if depth and self.variable else f"{kind.__name__}(...)"
        raise BuilderError(
            f"call() cannot copy {self.label}: it {'holds' if depth else 'is'} a {full_name} object, "
            "which cannot be written as code.\n"
            "Either make it in a cached factory, and call that inside the function:\n"
            f"    @functools.cache\n    def get_{name.lower()}(): return {made}\n"
            "or pass it as an argument, with a version that you change when its answers would:\n"
            f'    call({self.function}, {name}=resource({name}, version="v1"))\n'
            "If it is a table of data, ingest it and pass a reference."
        )

    def part(self, value: object) -> str:
        return self.write(value, depth=1)

    def _scalar(self, value: object) -> str:
        if isinstance(value, str | bytes):
            refuse_secret(value if isinstance(value, str) else value.decode(errors="replace"), self.label)
            return quote(value)
        if isinstance(value, float) and not math.isfinite(value):
            return self._call(float, str(value))
        if isinstance(value, complex):
            return self._call(complex, value.real, value.imag)
        if isinstance(value, int) and value.bit_length() > 2000:
            return hex(value)  # Python refuses very long decimal numbers.
        return "..." if value is ... else repr(value)

    def _container(self, value: object, depth: int) -> str | None:
        if type(value) not in CONTAINERS or not isinstance(value, Iterable):
            return None
        if isinstance(value, dict):
            pairs = [f"{self.write(key, depth)}: {self.write(item, depth)}" for key, item in value.items()]
            return _enclose("{", pairs, "}", depth)
        items = [self.write(item, depth) for item in value]
        if isinstance(value, list):
            return _enclose("[", items, "]", depth)
        if isinstance(value, tuple):
            return f"({items[0]},)" if len(items) == 1 else _enclose("(", items, ")", depth)
        if not items:
            return self._call(type(value))
        braces = _enclose("{", sorted(items), "}", depth)
        return braces if isinstance(value, set) else f"{self.part(frozenset)}({braces})"

    def _record(self, value: typing.Any) -> str | None:
        kind = type(value)
        if kind is re.Pattern:
            flags = [f"{self.part(re)}.{flag.name}" for flag in re.RegexFlag(value.flags & ~re.UNICODE)]
            arguments = [self.part(value.pattern), *([" | ".join(sorted(flags))] if flags else [])]
            return f"{self.part(re)}.compile({', '.join(arguments)})"
        if isinstance(value, PurePath) and kind.__module__.partition(".")[0] == "pathlib":
            return self._call(Path if isinstance(value, Path) else kind, str(value))
        if kind is Decimal:
            return self._call(Decimal, str(value))
        if kind is datetime.date:
            return self._call(kind, value.year, value.month, value.day)
        if kind in (datetime.datetime, datetime.time):
            day = (value.year, value.month, value.day) if kind is datetime.datetime else ()
            clock = (value.hour, value.minute, value.second, value.microsecond)
            extras = {name: getattr(value, name) for name in ("tzinfo", "fold") if getattr(value, name)}
            return self._call(kind, *day, *clock, **extras)
        if kind is datetime.timedelta:
            units = ("days", "seconds", "microseconds")
            return self._call(kind, **{unit: getattr(value, unit) for unit in units if getattr(value, unit)})
        if kind is datetime.timezone:
            return self._call(kind, *value.__getinitargs__())
        if kind is ZoneInfo and value.key:
            return self._call(kind, value.key)
        if isinstance(value, logging.Logger):
            name = "" if kind is logging.RootLogger else quote(value.name)
            return f"{self.part(logging)}.getLogger({name})"
        if kind is logging.LoggerAdapter:
            return self._call(kind, value.logger, value.extra)
        if kind is range:
            return self._call(kind, value.start, value.stop, value.step)
        return self._call(object) if kind is object else None

    def _reference(self, value: typing.Any) -> str | None:
        """Values that are put together from functions and classes."""
        kind = type(value)
        if kind is functools.partial:
            return self._call(kind, value.func, *value.args, **value.keywords)
        if kind is functools._lru_cache_wrapper:
            cache = self._call(functools.lru_cache, **value.cache_parameters())
            return f"{cache}({self.part(value.__wrapped__)})"
        if isinstance(value, enum.Enum):
            named = value.name and value.name.isidentifier()
            return f"{self.part(kind)}.{value.name}" if named else self._call(kind, value.value)
        if kind in (types.MethodType, types.BuiltinMethodType):
            owner = value.__self__
            if not isinstance(owner, types.ModuleType) and getattr(owner, value.__name__, None) == value:
                text = self.part(owner)
                return f"{f'({text})' if type(owner) in (int, float) else text}.{value.__name__}"
        if kind is types.MethodDescriptorType:
            return f"{self.part(value.__objclass__)}.{value.__name__}"
        return self._type(value)

    def _type(self, value: typing.Any) -> str | None:
        if type(value) is typing.TypeVar:
            options = ("bound", "covariant", "contravariant")
            given = {name: option for name in options if (option := getattr(value, f"__{name}__"))}
            return self._call(typing.TypeVar, value.__name__, *value.__constraints__, **given)
        if type(value) is typing.ForwardRef:
            return quote(value.__forward_arg__)
        if (origin := typing.get_origin(value)) is None:
            return None
        arguments = ["None" if item is type(None) else self.part(item) for item in typing.get_args(value)]
        if origin is types.UnionType and not self._is_named_union(value):
            return " | ".join(arguments)
        return f"{self.part(origin)}[{', '.join(arguments) or '()'}]"

    def _is_named_union(self, union: object) -> bool:
        """Whether a union is one that Python 3.11 would have made a `typing.Union`, and wrote as such."""
        if sys.version_info < (3, 14):
            return False
        is_plain = all(isinstance(each, type | types.GenericAlias) for each in typing.get_args(union))
        return not is_plain or union in self.named_unions()

    def _call(self, function: object, /, *arguments: object, **keywords: object) -> str:
        parts = [self.part(argument) for argument in arguments]
        if all(name.isidentifier() and not iskeyword(name) for name in keywords):
            parts += [f"{name}={self.part(argument)}" for name, argument in keywords.items()]
        else:
            parts.append(f"**{self.part(keywords)}")
        return f"{self.part(function)}({', '.join(parts)})"


def quote(value: str | bytes) -> str:
    """Double quotes where they need no escape, and a prompt of several lines as it reads."""
    if isinstance(value, str) and "\n" in value.strip() and value.replace("\n", "").isprintable():
        block = f'"""{value}"""'
        if "\\" not in value and '"""' not in value and not value.endswith('"'):
            return block
    text = repr(value)
    return text.replace("'", '"') if text.count("'") == 2 and '"' not in text else text


def _enclose(opening: str, items: list[str], closing: str, depth: int) -> str:
    line = ", ".join(items)
    if len(line) <= _WIDTH and "\n" not in line:
        return f"{opening}{line}{closing}"
    lines = "".join(f"{'    ' * depth}{item},\n" for item in items)
    return f"{opening}\n{lines}{'    ' * (depth - 1)}{closing}"


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.upper())) and not _POINTER_NAME.search(name.upper())


def secret_in(text: str) -> str | None:
    """The secret environment variable whose value is `text`, or is in it and too long to be a coincidence."""
    for variable, value in sorted(os.environ.items()):
        found = value in text if len(value) >= _SHORTEST_INSIDE_TEXT else value == text
        if found and len(value) >= _SHORTEST and is_secret_name(variable):
            return variable
    return None


def refuse_secret(text: str, label: str) -> None:
    if variable := secret_in(text):
        reason = f"it holds the value of {variable}, and a vault stores no secret"
        way_out = f'Read it inside the function instead: os.environ["{variable}"].'
        raise BuilderError(f"call() will not copy {label}: {reason}. {way_out}")
