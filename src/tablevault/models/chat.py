"""`LLMBuilder`: ask a chat model one question for each row."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from tablevault.builders.context import CallError
from tablevault.builders.spec import Count, Estimate, FieldError, RemoteWork, Setup
from tablevault.errors import suggest
from tablevault.models import schemas
from tablevault.models.answers import AnswerFormat, Choice
from tablevault.models.anthropic_protocol import AnthropicProtocol
from tablevault.models.batches import Batches
from tablevault.models.endpoint import Endpoint
from tablevault.models.openai_protocol import OpenAIProtocol
from tablevault.models.prices import Price
from tablevault.models.provider import Provider
from tablevault.models.question import ChatCodec
from tablevault.models.sender import Sender
from tablevault.models.spec import ModelSpec


class LLMBuilder(ModelSpec):
    """Makes columns with a chat model."""

    providers: ClassVar[tuple[str, ...]] = ("openai", "anthropic")
    reserved_parameters: ClassVar[tuple[str, ...]] = ("messages", "system", "stream")
    input_fields: ClassVar[tuple[str, ...]] = ("prompt", "system", "files")
    text_fields: ClassVar[tuple[str, ...]] = ("prompt", "system")
    neutral_fields: ClassVar[tuple[str, ...]] = (
        *ModelSpec.neutral_fields,
        "provider_batch",
        "max_batch_requests",
        "max_batch_bytes",
    )

    prompt: str
    """The question, with references."""
    system: str | None = None
    """The system text, with references."""
    files: str | list[str] | None = None
    """References to artifacts that go with the prompt: PDF, image or text."""
    choices: list[Any] | None = Field(None, min_length=1)
    """The labels that the answer must be one of."""
    answer_schema: dict[str, Any] | None = Field(None, alias="schema")
    """A JSON Schema that the answer must fit. Its properties fill changed_columns."""
    provider_batch: bool = False
    """Use the provider's batch API: half the price, and answers within a day."""
    max_batch_requests: Count | None = Field(None, ge=1)
    """Requests in one provider batch. Default: the provider's limit."""
    max_batch_bytes: Count | None = Field(None, ge=1)
    """Bytes in one provider batch. Default: the provider's limit."""

    @field_validator("files")
    @classmethod
    def _are_references(cls, files: str | list[str] | None) -> str | list[str] | None:
        for each in [files] if isinstance(files, str) else files or ():
            if "<<" not in each:
                raise ValueError(
                    f'"{each}" is not a reference. Ingest the file, so that a change to it is seen, and '
                    "refer to its artifact, as in <<docs.artifact_name[self.key]>>"
                )
        return files

    @field_validator("choices", mode="before")
    @classmethod
    def _are_labels(cls, choices: Any) -> Any:
        choices = choices.tolist() if hasattr(choices, "tolist") else choices  # a column of another table
        # A column of one row arrives as its cell. Text with a comma is more likely a list with no brackets.
        if isinstance(choices, str | int | float) and "," not in str(choices):
            choices = [choices]
        if not isinstance(choices, list):
            return choices
        for each in choices:
            if not isinstance(each, str | int | float) or (type(each) is float and not math.isfinite(each)):
                raise ValueError(f"each must be text, a number, true or false, and {each!r} is not")
        return list({(type(each), each): each for each in choices}.values())

    @field_validator("answer_schema")
    @classmethod
    def _is_schema(cls, schema: schemas.Schema | None) -> schemas.Schema | None:
        if schema is not None:
            schemas.check(schema)
        return schema

    @field_validator("price")
    @classmethod
    def _prices_output(cls, price: Price | None) -> Price | None:
        if price is not None and "output" not in price.model_fields_set:
            raise ValueError("a chat model needs output too: {input: ..., output: ...}")
        return price

    @model_validator(mode="after")
    def _fills_its_columns(self) -> Self:
        if self.choices is not None and self.answer_schema is not None:
            raise FieldError("give choices or schema, and not both", "choices")
        config = self.parameters.get("output_config", {})
        if not isinstance(config, dict):
            raise FieldError("output_config must be a mapping", "parameters", "output_config")
        if self._form and ("response_format" in self.parameters or "format" in config):
            raise FieldError("choices and schema set the format; leave it out of parameters", "parameters")
        if len(self.changed_columns) > 1:
            properties = self._form.properties if self._form else {}
            if not properties:
                raise FieldError("several columns need a schema with a property for each", "changed_columns")
            for name in self.changed_columns:
                if name not in properties:
                    message = f'the schema has no property "{name}".{suggest(name, properties)}'
                    raise FieldError(message, "changed_columns")
        return self

    @cached_property
    def _form(self) -> AnswerFormat | None:
        if self.choices is not None:
            return Choice(self.choices)
        return None if self.answer_schema is None else AnswerFormat(self.answer_schema)

    @cached_property
    def _codec(self) -> ChatCodec:
        provider: Provider = OpenAIProtocol() if self.provider == "openai" else AnthropicProtocol()
        return ChatCodec(self, provider, self._form, replace(self.pricing, is_batch=self.provider_batch))

    def fingerprint(self) -> Any:
        # As text, so that the order of properties counts: a model writes them in that order.
        fields = super().fingerprint()
        return [(name, json.dumps(value) if name == "schema" else value) for name, value in fields]

    def default_threads(self) -> int:
        return 8

    def estimate(self, arguments: Mapping[str, Any]) -> Estimate:
        try:
            return self._codec.estimate(self._codec.question(arguments))
        except CallError:  # the row will fail unsent, or its files are on a worker's machine
            return Estimate(0, 0, 0.0)

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        codec, sender = replace(self._codec, pricing=self.pricing), Sender(self, setup)

        def call(**arguments: Any) -> Any:
            question = codec.question(arguments)
            request, expected = codec.request(question), codec.expected_tokens(question)
            codec.record_question(question)
            reply = sender.send(lambda endpoint: codec.provider.send(endpoint, request), expected)
            answer = codec.record_reply(reply)
            sender.used(answer.usage, expected)
            return codec.value(answer)

        return call

    def remote(self, setup: Setup) -> Callable[[RemoteWork], None] | None:
        return self.collector(setup) if self.provider_batch else None

    def collector(self, setup: Setup) -> Callable[[RemoteWork], None]:
        codec = replace(self._codec, pricing=replace(self.pricing, is_batch=True))
        provider, endpoint = codec.provider, Endpoint(self.address, self.timeout)
        setup.cleanup.callback(endpoint.close)
        requests = min(self.max_batch_requests or provider.batch_requests, provider.batch_requests)
        size = min(self.max_batch_bytes or provider.batch_bytes, provider.batch_bytes)
        return lambda work: Batches(work, codec, endpoint, requests, size).run()
