"""Writes a live value as an expression, the same in every process, and refuses a secret's value."""

import datetime
import enum
import functools
import logging
import math
import os
import re
import types
import typing
from collections.abc import Callable, Iterable
from decimal import Decimal
from keyword import iskeyword
from pathlib import Path, PurePath
from zoneinfo import ZoneInfo

from tablevault.errors import BuilderError

SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes)
CONTAINERS = (list, tuple, dict, set, frozenset)
_WIDTH = 80
# By whole words, since MAX_TOKENS and TOKENIZERS_PARALLELISM are settings.
_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|_PASS|_PWD)(_|\d|$)")
_POINTER_NAME = re.compile(r"_(FILE|PATH|DIR|NAME|LIMIT|COUNT)$")
_SHORTEST = 4
_SHORTEST_INSIDE_TEXT = 12


class LiteralWriter:
    """`refer` gives the name of a function, class or module that the value holds, else None.

    Errors call the value `label`. Their sample code calls it `variable`, and gives it to `function`.
    """

    def __init__(
        self, label: str, refer: Callable[[object], str | None], function: str = "f", variable: str = ""
    ) -> None:
        self._function = function
        self._variable = variable
        self._label = label
        self._refer = refer
        self._open: set[int] = set()

    def write(self, value: object, depth: int = 0) -> str:
        if type(value) in SCALARS:
            return self._scalar(value)
        if id(value) in self._open:
            raise BuilderError(f"call() cannot copy {self._label}: it contains itself.")
        if depth and (name := self._refer(value)):
            return name
        self._open.add(id(value))
        try:
            text = self._container(value, depth + 1) or self._record(value) or self._reference(value)
        finally:
            self._open.discard(id(value))
        if text is None:
            raise self._refusal(type(value), is_part=depth > 0)
        return text

    def part(self, value: object) -> str:
        return self.write(value, depth=1)

    def _refusal(self, kind: type, is_part: bool) -> BuilderError:
        full_name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        name = self._variable or kind.__name__.lower()
        made = "..." if is_part and self._variable else f"{kind.__name__}(...)"
        return BuilderError(
            f"call() cannot copy {self._label}: it {'holds' if is_part else 'is'} a {full_name} object, "
            "which cannot be written as code.\n"
            "Either make it in a cached factory, and call that inside the function:\n"
            f"    @functools.cache\n    def get_{name.lower()}(): return {made}\n"
            "or pass it as an argument, with a version that you change when its answers would:\n"
            f'    call({self._function}, {name}=resource({name}, version="v1"))\n'
            "If it is a table of data, ingest it and pass a reference."
        )

    def _scalar(self, value: object) -> str:
        if isinstance(value, str | bytes):
            refuse_secret(value if isinstance(value, str) else value.decode(errors="replace"), self._label)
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
            options = {
                name: getattr(value, f"__{name}__") for name in ("bound", "covariant", "contravariant")
            }
            given = {name: option for name, option in options.items() if option}
            return self._call(typing.TypeVar, value.__name__, *value.__constraints__, **given)
        if type(value) is typing.ForwardRef:
            return quote(value.__forward_arg__)
        if (origin := typing.get_origin(value)) is None:
            return None
        arguments = ["None" if item is type(None) else self.part(item) for item in typing.get_args(value)]
        if origin is types.UnionType:
            return " | ".join(arguments)
        return f"{self.part(origin)}[{', '.join(arguments) or '()'}]"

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
        raise BuilderError(
            f"call() will not copy {label}: it holds the value of {variable}, and a vault stores no "
            f'secret. Read it inside the function instead: os.environ["{variable}"].'
        )
