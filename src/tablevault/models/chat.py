"""`LLMBuilder`: ask a chat model one question for each row."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from tablevault.builders.code import BuilderCode, find_code
from tablevault.builders.context import CallError, record_detail
from tablevault.builders.spec import CascadeOptions, Count, Estimate, Names, RemoteWork, Setup
from tablevault.errors import FieldError, suggest
from tablevault.models import conversation, schemas
from tablevault.models.answers import AnswerFormat, Choice, Example, read_examples, valid_examples
from tablevault.models.anthropic_protocol import AnthropicProtocol
from tablevault.models.asking import ChatCodec
from tablevault.models.batches import Batches
from tablevault.models.chat_caller import ChatCaller
from tablevault.models.local import ModelLocation
from tablevault.models.local_chat import LOCAL_CONTEXT, LocalChat, chat_checksums
from tablevault.models.openai_protocol import OpenAIProtocol, ResponsesProtocol, has_only_responses
from tablevault.models.prices import Price, token_count
from tablevault.models.provider import Provider, without_reasoning
from tablevault.models.refusals import record_error_group
from tablevault.models.sender import Sender
from tablevault.models.services import SERVICES, STRUCTURES, WITH_BATCHES
from tablevault.models.spec import ModelSpec, checked_by
from tablevault.values.column import Column


class LLMBuilder(ModelSpec):
    """Makes columns with a chat model."""

    providers: ClassVar[tuple[str, ...]] = tuple(SERVICES)
    reserved_parameters: ClassVar[tuple[str, ...]] = ("messages", "system", "stream")
    input_fields: ClassVar[tuple[str, ...]] = ("prompt", "system", "files", "validate_with")
    text_fields: ClassVar[tuple[str, ...]] = ("prompt", "system")
    shorthand_fields: ClassVar[tuple[str, ...]] = ("prompt", "system", "files")
    judging_input: ClassVar[str | None] = "validate_with"
    file_field: ClassVar[str | None] = "files"
    neutral_fields: ClassVar[tuple[str, ...]] = (
        *ModelSpec.neutral_fields,
        *("provider_batch", "max_batch_requests", "max_batch_bytes", "cascade"),
        *("tools", "max_turns", "validate", "validators"),  # a tool counts by its code
    )
    kept_keys: ClassVar[Mapping[str, str]] = {"cascade": "features"}

    prompt: str
    """The question, with references."""
    system: str | None = None
    """The system text, with references."""
    files: str | list[str] | None = None
    """References to artifacts or bytes that go with the prompt: PDF, image or text."""
    choices: list[Any] | None = Field(None, min_length=1)
    """The labels that the answer must be one of."""
    cascade: CascadeOptions | None = None
    """With choices: a local classifier labels the easy rows, and audits bound its disagreement."""
    answer_schema: Annotated[dict[str, Any] | None, checked_by(schemas.check)] = Field(None, alias="schema")
    """A JSON Schema that the answer must fit. Its properties fill changed_columns."""
    structured: Literal["native", "prompt"] | None = None
    """How the model is told choices or schema: in the request's own field, or in the system message."""
    examples: Annotated[list[Example] | None, BeforeValidator(read_examples)] = None
    """Inputs with their outputs, sent as earlier turns. It may be a reference to a table of them."""
    tools: Names = []
    """Functions that the model may call, each as module.function."""
    max_turns: Count = Field(10, ge=1)
    """With tools: the most turns before the row fails."""
    validators: Names = Field([], alias="validate")
    """Functions that raise for a bad answer, each as module.function. The model is told why."""
    validate_with: dict[str, Any] | None = None
    """Their arguments after the answer. Default: this row's cells of those names."""
    api: Literal["chat", "responses"] | None = None
    """Which of OpenAI's APIs to use. Default: the one that the model has."""
    provider_batch: bool = False
    """Use the provider's batch API: half the price, and answers within a day."""
    max_batch_requests: Count | None = Field(None, ge=1)
    """Requests in one provider batch. Default: the provider's limit."""
    max_batch_bytes: Count | None = Field(None, ge=1)
    """Bytes in one provider batch. Default: the provider's limit."""

    _order: list[Any] | None = PrivateAttr(None)

    @field_validator("files")
    @classmethod
    def _are_references(cls, files: str | list[str] | None) -> str | list[str] | None:
        for each in [files] if isinstance(files, str) else files or ():
            if "<<" not in each:
                advice = "Ingest the file, so that a change to it is seen, and refer to its artifact"
                example = "<<docs.artifact_name[self.key]>>"
                raise ValueError(f'"{each}" is not a reference. {advice}, as in {example}')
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
        if self.cascade and self.choices is None:
            raise FieldError("a cascade needs choices, as its classifier picks one of them", "cascade")
        config = self.parameters.get("output_config", {})
        if not isinstance(config, dict):
            raise FieldError("output_config must be a mapping", "parameters", "output_config")
        text = self.parameters.get("text", {}) if self._uses_responses else {}
        if not isinstance(text, dict):
            raise FieldError("text must be a mapping", "parameters", "text")
        if self._form and ("response_format" in self.parameters or "format" in config or "format" in text):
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

    @model_validator(mode="after")
    def _fits_its_provider(self) -> Self:
        if self.is_local:
            self._refuse("api", "base_url", "api_key_env", "headers_env")
        if self.service.sdk != "openai":
            self._refuse("api")
        if self.provider_batch and self.provider not in WITH_BATCHES:
            able = ", ".join(f"{name}/" for name in WITH_BATCHES)
            raise FieldError(f"provider_batch works only with {able} models", "provider_batch")
        if self.provider_batch and self.tools:
            raise FieldError("a provider batch has one turn, so it cannot have tools", "provider_batch")
        for name in ("input", "instructions"):
            if name in self.parameters and self._uses_responses:
                raise FieldError(f'"{name}" is set by the builder, and cannot be a parameter', "parameters")
        if (count := token_count(self.parameters, "n") or 1) > 1:
            why = f"with n: {count}, each call would pay for {count} answers, and only the first is kept."
            advice = f"For a row for each answer, leave n out and pass samples={count} to build"
            raise FieldError(f"{why} {advice}", "parameters")
        valid_examples(self.examples or (), self._form)
        return self

    @property
    def _uses_responses(self) -> bool:
        if self.api:
            return self.api == "responses"
        # A gateway may well serve such a model as chat.
        is_direct = self.provider == "azure" or (self.provider == "openai" and self.address.is_official)
        return is_direct and has_only_responses(self.model_name)

    @cached_property
    def _form(self) -> AnswerFormat | None:
        if self.choices is not None:
            return Choice(self.choices)
        return None if self.answer_schema is None else AnswerFormat(self.answer_schema)

    @cached_property
    def _codec(self) -> ChatCodec:
        structure = self.structured or STRUCTURES.get(self.provider, "native")
        pricing = self.pricing.but(is_batch=self.provider_batch)
        examples = valid_examples(self.examples or (), self._form)
        return ChatCodec(self, self.protocol, self._form, pricing, structure, examples, not self.structured)

    @property
    def direct_codec(self) -> ChatCodec:
        """For requests that are sent one by one, and so get no batch's discount."""
        return self._codec.but(pricing=self.pricing)

    @property
    def protocol(self) -> Provider:
        if self.service.sdk == "anthropic":
            return AnthropicProtocol()
        return (ResponsesProtocol if self._uses_responses else OpenAIProtocol)(self.provider)

    def fingerprint(self) -> Any:
        # As text, so that the order of properties counts: a model writes them in that order.
        fields = super().fingerprint()
        if self.is_local and (files := chat_checksums(ModelLocation(self.model_name, None, self._start))):
            fields = [(name, files if name == "model" else value) for name, value in fields]
        known = {"choices": self._order or sorted(self.choices or (), key=repr)}
        fields = [(name, known.get(name, each)) for name, each in fields]
        return [(name, json.dumps(each) if name == "schema" else each) for name, each in fields]

    def as_recorded(self, choices: list[Any]) -> Self | None:
        """Up to release 0.2.0 the order of `choices` counted. None unless these are the same labels."""
        if sorted(map(repr, choices)) != sorted(map(repr, self.choices or ())):
            return None
        recorded = self.model_copy()
        recorded._order = choices
        return recorded

    def earlier_fingerprints(self) -> list[Any]:
        written = self.choices and self.as_recorded(self.choices)
        found = [written.fingerprint(), *ModelSpec.earlier_fingerprints(written)] if written else []
        return [*found, *super().earlier_fingerprints()]

    def result_converter(self) -> Callable[[Any], Any] | None:
        if self._form is None:
            return without_reasoning
        return self._codec.retyped if self._form.has_nested_types else None

    def cascade_over(self) -> tuple[CascadeOptions, Sequence[Any]] | None:
        return (self.cascade, self.choices) if self.cascade and self.choices else None

    def default_threads(self) -> int:
        return 1 if self.is_local else 8

    def most_in_flight(self) -> int:
        return 1 if self.is_local else super().most_in_flight() if self.files else 1000

    def estimate(self, arguments: Mapping[str, Any]) -> Estimate:
        held = self.parameters.get("n_ctx", LOCAL_CONTEXT) if self.is_local else self.pricing.context
        try:
            return replace(self._codec.estimate(self._codec.question(arguments)), context=held)
        except CallError:  # the row will fail unsent, or its files are on a worker's machine
            return Estimate(0, 0, 0.0)

    def saving(self, sample: Sequence[Mapping[str, Any]], calls: int, *, has_all_cells: bool) -> float:
        # Prompts whose cells are not made yet only look alike.
        sample = sample if has_all_cells else [{**each, "prompt": "", "files": None} for each in sample]
        return self._codec.sharing(sample).saving(calls)

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        self._start = setup.working_directory
        if self.tools or self.validators:
            return self._with_steps(setup)
        if self.is_local:
            return partial(LocalChat(self, setup).ask, self.direct_codec)
        return ChatCaller(self.direct_codec, Sender(self, setup), setup).ask

    def _with_steps(self, setup: Setup) -> Callable[..., Any]:
        validators, setup.models = self._loaded_validators(setup), conversation.Models(setup)
        try:
            tools = conversation.tools_by_name(setup.loader.function(*_split(each)) for each in self.tools)
        except ValueError as error:
            raise FieldError(str(error), "tools") from None
        asking = conversation.Conversation(self.direct_codec, setup.models, tools, validators, self.max_turns)

        async def ask(validate_with: Mapping[str, Any] = {}, **arguments: Any) -> Any:
            record_detail(requested_model=self.model, prompt=arguments["prompt"])
            try:
                return await asking.answer(arguments, validate_with, blocks=False)
            except CallError as error:
                record_error_group(error)
                raise CallError(str(error), "fail_row" if error.then == "retry" else error.then) from None

        return ask

    def _loaded_validators(self, setup: Setup) -> conversation.Validators:
        try:
            functions = (setup.loader.function(*_split(each)) for each in self.validators)
            return conversation.checked_validators(functions, self.validate_with or ())
        except ValueError as error:
            raise FieldError(str(error), "validate") from None

    def helpers(self, modules: Mapping[str, str]) -> list[tuple[BuilderCode, bool]]:
        found = []
        for field, names in (("tools", self.tools), ("validate", self.validators)):
            try:
                found += [(find_code(modules, *_split(each), True), field == "tools") for each in names]
            except FieldError as error:
                raise FieldError(str(error), field) from None
        return found

    def can_give(self, result: Any) -> bool:
        if (form := self._codec.form) is None:
            return True
        bare = self._codec.bare(result)
        return form.allows(dict.fromkeys(form.properties, bare) if len(form.properties) == 1 else bare)

    def typed_column(self, name: str) -> Column | None:
        is_known = name not in self.dtypes and self.answer_schema is None
        return Column.of(self.choices or [""]) if is_known else super().typed_column(name)

    def judge(self, setup: Setup) -> Callable[[Any, Any], object] | None:
        def check(result: Any, cells: Mapping[str, Any]) -> None:
            if why := conversation.why_rejected(validators, self._codec.bare(result), cells):
                raise CallError(why)

        return check if (validators := self._loaded_validators(setup)) else None

    def remote(self, setup: Setup) -> Callable[[RemoteWork], None] | None:
        return self.collector(setup) if self.provider_batch else None

    def collector(self, setup: Setup) -> Callable[[RemoteWork], None]:
        codec = self._codec.but(pricing=self.pricing.but(is_batch=True), judge=self.judge(setup))
        provider, endpoint = codec.provider, self.new_endpoint()
        setup.cleanup.callback(endpoint.close)
        requests = min(self.max_batch_requests or provider.batch_requests, provider.batch_requests)
        size = min(self.max_batch_bytes or provider.batch_bytes, provider.batch_bytes)
        return lambda work: Batches(work, codec.sharing(setup.sample()), endpoint, requests, size).run()


def _split(name: str) -> tuple[str, str]:
    module, _, function = name.rpartition(".")
    if not module:
        raise FieldError(f'"{name}" must name its module too, as in "tools.{name}"')
    return module, function
