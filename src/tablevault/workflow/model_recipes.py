"""`llm()` and `embed()`: the columns of `build` that a model makes."""

from typing import Any

from pydantic import BaseModel

from tablevault.errors import ArgumentError, suggest
from tablevault.models.chat import LLMBuilder
from tablevault.models.embedding import EmbeddingBuilder
from tablevault.models.spec import ModelSpec, check_base_url, check_key_variable
from tablevault.references.parse import escape_all
from tablevault.workflow.recipes import Recipe


def llm(prompt: str, **fields: Any) -> Recipe:
    """Ask a chat model `prompt` for each row. `fields` are those of an `LLMBuilder` file.

    `schema` may be a Pydantic model. Only its JSON Schema is kept, so its Python validators do not run.
    Raises `ArgumentError` for an unknown field, a missing `model`, or a key given in place of its name.
    """
    schema = fields.get("schema")
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        fields["schema"] = escape_all(schema.model_json_schema())
    return _recipe("llm", LLMBuilder, {"prompt": prompt, **fields})


def embed(text: str, **fields: Any) -> Recipe:
    """Make a vector of `text` for each row. `fields` are those of an `EmbeddingBuilder` file.

    Raises `ArgumentError` as `llm` does.
    """
    return _recipe("embed", EmbeddingBuilder, {"text": text, **fields})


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
        forms = " or ".join(f'"{provider}/NAME"' for provider in kind.providers)
        raise ArgumentError(f"{function}() needs a model: {forms}.")
    for name, check in (("api_key_env", check_key_variable), ("base_url", check_base_url)):
        if isinstance(value := fields.get(name), str) and "<<" not in value:
            try:
                check(value)
            except ValueError as error:
                raise ArgumentError(f"{function}(): {name}: {error}.") from None
    given = {name: value for name, value in fields.items() if value is not None}
    return Recipe({"builder_type": kind.__name__, "model": given.pop("model"), **given})
