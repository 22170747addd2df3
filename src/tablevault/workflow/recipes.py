"""Recipes: the fields of a builder file, as `build` takes them for a column."""

import io
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tablevault.errors import BuilderError

if TYPE_CHECKING:
    from tablevault.code.capture import CapturedFunction

_BUILT_IN_PACKAGE = "tablevault.builders.functions."


@dataclass(frozen=True)
class Recipe:
    """A builder without its `changed_columns`. `call`, `llm` and `embed` make one."""

    fields: Mapping[str, Any]
    function: "CapturedFunction | None" = None
    """Code that `build` saves as a module of the table."""

    def options(self, **fields: Any) -> "Recipe":
        """The same recipe with more builder fields, such as `nthreads`, `retries`, `dtypes` or `cache`."""
        return replace(self, fields={**self.fields, **fields})


def call(function: Callable[..., Any] | str, /, **arguments: Any) -> Recipe:
    """A column made by a Python function, for `TableVault.build`.

    The function's source is copied now, with the helpers, imports and constants that it reaches.
    `"module.function"` names one that is in the vault or built in. Arguments are plain values, and
    their text may hold references. Raises `BuilderError` for what cannot be copied.
    """
    from tablevault.code.capture import capture

    fields = {"builder_type": "ColumnBuilder", "arguments": arguments}
    if str(getattr(function, "__module__", "")).startswith(_BUILT_IN_PACKAGE):
        function = (
            f"{function.__module__.removeprefix(_BUILT_IN_PACKAGE)}.{getattr(function, '__name__', '')}"
        )
    if isinstance(function, str):
        module, _, name = function.rpartition(".")
        if not module:
            raise BuilderError(f'call takes a function, or its name as "module.function", not "{function}"')
        return Recipe({**fields, "code_module": module, "python_function": name})
    captured = capture(function)
    return Recipe({**fields, "python_function": captured.name}, captured)


def builder_text(fields: Mapping[str, Any]) -> str:
    """A builder file, as a person would write it."""
    from ruamel.yaml import YAML
    from ruamel.yaml.scalarstring import LiteralScalarString

    from tablevault.files import yaml_file

    first = ("builder_type", "changed_columns", "primary_key", "code_module", "python_function", "model")
    data = {
        name: _written(fields[name], name)
        for name in dict.fromkeys([*(each for each in first if each in fields), *fields])
    }

    def styled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: styled(item) for key, item in value.items()}
        return LiteralScalarString(value) if isinstance(value, str) and "\n" in value else value

    yaml, out = YAML(), io.StringIO()
    yaml.width = 1_000_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(styled(data), out)
    try:
        if repr(yaml_file.parse("", "", out.getvalue()).fields) == repr(data):
            return out.getvalue()
    except BuilderError:
        pass
    return _quoted(data) + "\n"  # for text that the plain styles would change


def _quoted(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_quoted(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    special = {"NaN": ".nan", "Infinity": ".inf", "-Infinity": "-.inf"}
    return special.get(text := json.dumps(value), text)


def _written(value: Any, name: str) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return [_written(item, name) for item in value]
    if isinstance(value, Mapping):
        return {_written(key, name): _written(item, str(key)) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return _written(value.item(), name)
    raise BuilderError(
        f'"{name}" is a {type(value).__name__}, which a builder file cannot hold. Use text, numbers, lists '
        "and dicts, or ingest the data and pass a reference to it."
    )
