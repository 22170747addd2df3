"""The keyword fields of `llm`, `embed` and `ask`, as an editor sees them and as a builder takes them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import EnumType
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Required, TypedDict, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from tablevault.builders.functions.validating import fits_schema
from tablevault.builders.spec import CommonOptions
from tablevault.errors import ArgumentError, suggest
from tablevault.models.answers import read_examples
from tablevault.values.text import shorten

if TYPE_CHECKING:
    import pandas as pd


SETTINGS_HINT = "Settings of the model, such as temperature, go in parameters={...}."
_RUNS_CODE = re.compile(r"'type': 'function-|'post_init': ['T]")
"""In the description of a type that has validators."""


class ModelFields(TypedDict, total=False):
    model: Required[str]
    """The provider, a slash, and the model's name."""
    base_url: str | None
    """A compatible server. No key is sent to it unless `api_key_env` names one."""
    api_key_env: str | None
    """The name of the environment variable that holds the key."""
    headers_env: Mapping[str, str]
    """More headers, each with the name of the environment variable that holds its value."""
    parameters: Mapping[str, Any]
    """Added to each request as given, such as `{"temperature": 0}`."""
    requests_per_minute: float | str | None
    """A limit on the requests to this endpoint."""
    tokens_per_minute: float | str | None
    """A limit on the input and output tokens at this endpoint."""
    price: Mapping[str, float] | None
    """USD per million `input` and `output` tokens, in place of the list price."""
    timeout: float
    """Seconds to wait for an answer."""


class ChatFields(ModelFields, total=False):
    system: str | None
    """The system text."""
    files: Any
    """Artifacts or bytes that go with the prompt: PDF, image or text."""
    choices: Iterable[Any] | None
    """The labels that the answer must be one of: a list, an array, an `Enum`, or a reference."""
    schema: Any
    """A JSON Schema, a Pydantic model, or a type such as `list[Model]`, which the answer must fit."""
    structured: Literal["native", "prompt"] | None
    """How the model is told `choices` or `schema`: in the request's own field, or in the system text."""
    examples: "str | Sequence[Mapping[str, Any]] | pd.DataFrame | None"
    """Each with an `input` and an `output`. They are sent as earlier turns."""
    tools: Sequence[Callable[..., Any] | str]
    """Functions that the model may call. Their signatures and docstrings say how."""
    max_turns: int
    """With `tools`: the most turns before the row fails. Default: 10."""
    validate: Callable[..., Any] | str | None
    """Gets the answer, and this row's cells by its other parameters' names. What it raises is sent back."""
    api: Literal["chat", "responses"] | None
    """Which of OpenAI's APIs to use. Default: the one that the model has."""


class AskFields(ChatFields, total=False):
    retries: int
    """More tries after an invalid answer, a server error or a time-out. Default: 3."""


class LLMFields(ChatFields, CommonOptions, total=False):
    cascade: Mapping[str, Any] | None
    """With `choices`: a local classifier labels the easy rows, as in `{"agreement": 0.95}`."""
    provider_batch: bool
    """Use the provider's batch API: half the price, and answers within a day."""
    max_batch_requests: int | None
    """Requests in one provider batch."""
    max_batch_bytes: int | None
    """Bytes in one provider batch."""


class EmbedFields(ModelFields, CommonOptions, total=False):
    batch_size: int
    """Texts in one call."""
    weights: str | None
    """Local only: the ONNX file within the model's folder."""
    pooling: Literal["mean", "cls", "last"] | None
    """Local only: how tokens become one vector."""
    max_tokens: int | None
    """Local only: read only this many tokens of each text."""


def as_builder_fields(
    function: str, fields: Mapping[str, Any], escaped: Callable[[Any], Any]
) -> dict[str, Any]:
    """With plain data in place of types, arrays and dataframes, and without what is None.

    `validate` becomes a list, which starts with the validators of a Pydantic `schema`.
    """
    found = {name: value for name, value in fields.items() if value is not None}
    given = found.get("validate", [])
    validators = list(given) if isinstance(given, list | tuple) else [given]
    for name, written in (("schema", _schema), ("choices", _choices), ("examples", _examples)):
        if not isinstance(value := found.get(name), str | list | tuple | Mapping | None):
            try:
                found[name] = escaped(written(value))
            except ValueError as error:
                raise ArgumentError(f"{function}(): {name}: {error}.") from None
            if name == "schema" and _RUNS_CODE.search(repr(TypeAdapter(value).core_schema)):
                validators.insert(0, partial(fits_schema, value))
    return found | ({"validate": validators} if validators else {})


def check_fields(function: str, known: Collection[str], fields: Mapping[str, Any]) -> None:
    parameters = fields.get("parameters")
    if "api_key" in fields or (isinstance(parameters, dict) and "api_key" in parameters):
        advice = "Put the key in an environment variable, and give that variable's name as api_key_env."
        raise ArgumentError(f"{function}() takes no key, as its fields are stored in the vault. {advice}")
    for name in fields:
        if name not in known:
            hints = f"{suggest(name, sorted(known))} {SETTINGS_HINT}"
            raise ArgumentError(f'{function}() has no field "{name}".{hints}')


def _schema(kind: Any) -> Any:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind.model_json_schema()
    if not isinstance(kind, type) and get_origin(kind) is None:
        raise ValueError(f"it is a JSON Schema or a type, and not {shorten(kind)}")
    try:
        return TypeAdapter(kind).json_schema()
    except PydanticUserError as error:
        raise ValueError(f"{kind} has no JSON Schema: {error.message}") from None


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
    # A set's order changes from run to run.
    return sorted(items, key=repr) if isinstance(labels, set | frozenset) else items


def _examples(table: Any) -> Any:
    return read_examples(table.to_dict("records")) if hasattr(table, "to_dict") else table
