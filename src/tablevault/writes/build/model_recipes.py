"""`llm()` and `embed()`: the columns of `build` that a model makes."""

from collections.abc import Callable
from typing import Any, Unpack

from tablevault.builders.references.syntax import escape_all
from tablevault.errors import ArgumentError
from tablevault.models.chat import LLMBuilder
from tablevault.models.embedding import EmbeddingBuilder
from tablevault.models.fields import EmbedFields, LLMFields, as_builder_fields, check_fields
from tablevault.models.spec import ModelSpec, check_base_url, check_headers, check_key_variable, model_forms
from tablevault.writes.build.recipes import Recipe


def llm(prompt: str, **fields: Unpack[LLMFields]) -> Recipe:
    """Ask a chat model `prompt` for each row. In it, `{name}` is this row's cell.

    Tools, validators and a Pydantic `schema` with validators are copied into the vault, as by `call`.
    Raises `ArgumentError` for an unknown field, a missing `model`, or a key given in place of its name.
    """
    return _recipe("llm", LLMBuilder, {"prompt": prompt, **as_builder_fields("llm", fields, escape_all)})


def embed(text: str, **fields: Unpack[EmbedFields]) -> Recipe:
    """Make a vector of `text` for each row. In it, `{name}` is this row's cell.

    Raises `ArgumentError` as `llm` does.
    """
    return _recipe("embed", EmbeddingBuilder, {"text": text, **fields})


def _recipe(function: str, kind: type[ModelSpec], fields: dict[str, Any]) -> Recipe:
    """What could be a secret is checked here, before any builder file holds it."""
    known = {info.alias or name for name, info in kind.model_fields.items()} | {"n_threads"}
    check_fields(function, known - {"builder_type", "changed_columns"}, fields)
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
