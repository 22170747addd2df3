"""Write a builder file."""

import io
import json
import os
from collections.abc import Mapping
from typing import Any

from tablevault.errors import BuilderError


def builder_text(fields: Mapping[str, Any]) -> str:
    """A builder file, as a person would write it."""
    from ruamel.yaml import YAML
    from ruamel.yaml.scalarstring import LiteralScalarString

    from tablevault.files import yaml_file

    first = (
        "builder_type",
        "changed_columns",
        "primary_key",
        "query",
        "code_module",
        "python_function",
        "model",
    )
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
        "and dicts, or ingest the data and pass a reference to it. For a client or a fitted model, pass "
        f'{name}=resource(..., version="v1") to call, or make it in a function with @functools.cache.'
    )
