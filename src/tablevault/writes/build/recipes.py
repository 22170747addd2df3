"""Recipes: the fields of a builder file, as `build` takes them for a column."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, Unpack

from tablevault.builders.code import signature_of
from tablevault.builders.spec import CommonOptions, ReturnType
from tablevault.builders.this_row import required_parameters
from tablevault.errors import ArgumentError, BuilderError
from tablevault.formats.yaml_file import builder_text as builder_text
from tablevault.values.text import shorten

if TYPE_CHECKING:
    from tablevault.builders.python.capture.function import CapturedFunction

_BUILT_IN_PACKAGE = "tablevault.builders.functions."


@dataclass(frozen=True)
class Resource:
    live: Any
    version: str


def resource(obj: Any, version: str) -> Resource:
    """An argument of `call` that hands a live object, such as a client or a fitted model, to the function.

    Only `version` counts in the call key, so change it whenever the object would answer differently.
    The object is not stored: where it is missing, recorded calls are reused but none can be made.
    """
    if not isinstance(version, str) or not version.strip():
        raise ArgumentError(f'a resource\'s version is text, such as "v1", not {shorten(version)}')
    return Resource(obj, version)


class RecipeOptions(CommonOptions, total=False):
    return_type: ReturnType
    """What one call of a function makes. Default: a row's cell if an argument depends on the row."""
    batch_size: int
    """Rows in one call, with `return_type="batch"`."""
    texts: Sequence[str]
    """The arguments of a `call` in whose text `{name}` is this row's cell."""
    changed_columns: str | Sequence[str]
    """For `rows`: the columns that the function makes."""
    primary_key: str | Sequence[str]
    """For `rows`: the columns that identify a row."""
    keep_old: bool
    """For `rows`: keep earlier rows that the function no longer gives."""


@dataclass(frozen=True)
class Recipe:
    """A builder without its `changed_columns`. `call`, `llm` and `embed` make one."""

    fields: Mapping[str, Any]
    function: "CapturedFunction | None" = None
    """Code that `build` saves as a module of the table."""
    resources: Mapping[str, Resource] = field(default_factory=dict)

    def options(self, **fields: Unpack[RecipeOptions]) -> "Recipe":
        """The same recipe with more builder fields, such as `nthreads`, `retries`, `dtypes` or `cache`."""
        return replace(self, fields={**self.fields, **fields})


def call(function: Callable[..., Any] | str, /, *by_position: Any, **arguments: Any) -> Recipe:
    """A column made by a Python function, for `TableVault.build`.

    The function's source is copied now, with the helpers, imports and constants that it reaches.
    `"module.function"` names one that is in the vault or built in. Arguments are plain values, and
    their text may hold references. A parameter with no argument and no default gets this row's cell of
    its name. Raises `BuilderError` for what cannot be copied.
    """
    from tablevault.builders.python.capture.function import capture
    from tablevault.builders.references.syntax import escape

    if by_position:
        example = _by_name(function, by_position)
        raise BuilderError(f"call takes the function's arguments by name, as in {example}")
    live = {name: value for name, value in arguments.items() if isinstance(value, Resource)}
    plain = {name: value for name, value in arguments.items() if name not in live}
    fields: dict[str, Any] = {"builder_type": "ColumnBuilder", "arguments": plain}
    if live:
        fields["resources"] = {name: escape(each.version) for name, each in live.items()}
    if str(getattr(function, "__module__", "")).startswith(_BUILT_IN_PACKAGE):
        module = function.__module__.removeprefix(_BUILT_IN_PACKAGE)
        function = f"{module}.{getattr(function, '__name__', '')}"
    if isinstance(function, str):
        module, _, name = function.rpartition(".")
        if not module:
            raise BuilderError(f'call takes a function, or its name as "module.function", not "{function}"')
        return Recipe({**fields, "code_module": module, "python_function": name}, resources=live)
    captured = capture(function)
    if cells := [name for name in required_parameters(function) if name not in arguments]:
        fields["cells"] = cells
    return Recipe({**fields, "python_function": captured.name}, captured, live)


def _by_name(function: Callable[..., Any] | str, values: Sequence[Any]) -> str:
    names: list[str] = []
    with suppress(TypeError, ValueError, NameError):
        names = [] if isinstance(function, str) else list(signature_of(function).parameters)
    pairs = zip(chain(names, repeat("NAME")), values, strict=False)
    given = (f"{name}={shorten(value)}" for name, value in pairs)
    return f"call({getattr(function, '__name__', repr(function))}, {', '.join(given)})"
