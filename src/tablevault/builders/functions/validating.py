"""Run a Pydantic schema's own validators on an answer. Modules that `llm` stores import this."""

import json
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError


def fits_schema(kind: Any, answer: Any) -> None:
    """Raises `ValueError`."""
    adapter, names = _adapter(kind)
    whole = {names[0]: answer} if len(names) == 1 else answer  # a lone property is the cell itself
    try:
        adapter.validate_json(json.dumps(whole))
    except ValidationError as error:
        try:  # null may stand for a field that was left out
            adapter.validate_json(json.dumps(_without_nulls(whole)))
        except ValidationError:
            raise ValueError(problems_of(error)) from None


@lru_cache(maxsize=64)
def _adapter(kind: Any) -> tuple[TypeAdapter[Any], list[str]]:
    schema = (adapter := TypeAdapter(kind)).json_schema()
    root = schema["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return adapter, list(root.get("properties", ()))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def problems_of(error: ValidationError) -> str:
    found = ((".".join(map(str, each["loc"])), each["msg"]) for each in error.errors())
    return "; ".join(f"{place}: {message}" if place else message for place, message in found)
