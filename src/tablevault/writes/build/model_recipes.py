"""`llm()` and `embed()`: the columns of `build` that a model makes."""

from collections.abc import Callable, Iterable, Mapping
from enum import EnumType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from tablevault.builders.references.syntax import escape_all
from tablevault.errors import ArgumentError, suggest
from tablevault.models.answers import read_examples
from tablevault.models.chat import LLMBuilder
from tablevault.models.embedding import EmbeddingBuilder
from tablevault.models.spec import ModelSpec, check_base_url, check_headers, check_key_variable, model_forms
from tablevault.values.text import shorten
from tablevault.writes.build.recipes import Recipe


def llm(prompt: str, **fields: Any) -> Recipe:
    """Ask a chat model `prompt` for each row. `fields` are those of an `LLMBuilder` file.

    `schema` may be a Pydantic model, or a type such as `list[Model]`. Only its JSON Schema is kept, so its
    Python validators do not run. `choices` may be an array, a Series, a set or an `Enum`, and `examples`
    a dataframe.
    Raises `ArgumentError` for an unknown field, a missing `model`, or a key given in place of its name.
    """
    for name, written in (("schema", _schema), ("choices", _choices), ("examples", _examples)):
        if not isinstance(fields.get(name), str | list | tuple | Mapping | None):
            fields[name] = escape_all(written(fields[name]))
    return _recipe("llm", LLMBuilder, {"prompt": prompt, **fields})


def embed(text: str, **fields: Any) -> Recipe:
    """Make a vector of `text` for each row. `fields` are those of an `EmbeddingBuilder` file.

    Raises `ArgumentError` as `llm` does.
    """
    return _recipe("embed", EmbeddingBuilder, {"text": text, **fields})


def _schema(kind: Any) -> Any:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind.model_json_schema()
    if not isinstance(kind, type) and get_origin(kind) is None:
        raise ArgumentError(f"llm(): schema is a JSON Schema or a type, and not {shorten(kind)}.")
    try:
        return TypeAdapter(kind).json_schema()
    except PydanticUserError as error:
        raise ArgumentError(f"llm(): schema {kind} has no JSON Schema: {error.message}") from None


def _choices(labels: Any) -> Any:
    """The labels of a collection, without the nulls that a column may have."""
    import pandas as pd

    if get_origin(labels) is Literal:
        return list(get_args(labels))
    if isinstance(labels, EnumType):
        return [each.value for each in list[Any](labels)]
    if getattr(labels, "ndim", 1) != 1 or not isinstance(labels, Iterable):
        return labels
    given = labels.to_pylist() if hasattr(labels, "to_pylist") else labels
    items = [each.item() if hasattr(each, "item") else each for each in given if pd.isna(each) is not True]
    # A set's order changes from run to run, and the order counts in the call key.
    return sorted(items, key=repr) if isinstance(labels, set | frozenset) else items


def _examples(table: Any) -> Any:
    try:
        return read_examples(table.to_dict("records")) if hasattr(table, "to_dict") else table
    except ValueError as error:
        raise ArgumentError(f"llm(): examples: {error}.") from None


def _recipe(function: str, kind: type[ModelSpec], fields: dict[str, Any]) -> Recipe:
    """What could be a secret is checked here, before any builder file holds it."""
    known = {info.alias or name for name, info in kind.model_fields.items()} | {"n_threads"}
    known -= {"builder_type", "changed_columns"}
    parameters = fields.get("parameters")
    if "api_key" in fields or (isinstance(parameters, dict) and "api_key" in parameters):
        raise ArgumentError(
            f"{function}() takes no key, as its fields are stored in the vault. Put the key in an "
            "environment variable, and give that variable's name as api_key_env."
        )
    for name in fields:
        if name not in known:
            raise ArgumentError(
                f'{function}() has no field "{name}".{suggest(name, sorted(known))} '
                "Settings of the model, such as temperature, go in parameters={...}."
            )
    if fields.get("model") is None:
        raise ArgumentError(f"{function}() needs a model: {model_forms(kind.providers)}.")
    checks: list[tuple[str, type, Callable[[Any], None]]] = [
        ("api_key_env", str, check_key_variable),
        ("base_url", str, check_base_url),
        ("headers_env", dict, check_headers),
    ]
    for name, expected, check in checks:
        if isinstance(value := fields.get(name), expected) and "<<" not in str(value):
            try:
                check(value)
            except ValueError as error:
                raise ArgumentError(f"{function}(): {name}: {error}.") from None
    given = {name: value for name, value in fields.items() if value is not None}
    return Recipe({"builder_type": kind.__name__, "model": given.pop("model"), **given})
