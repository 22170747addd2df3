"""The fields that the model builders share."""

import json
import os
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PrivateAttr, field_validator

from tablevault.builders.spec import BuilderSpec, Count
from tablevault.errors import FieldError
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Price, Pricing
from tablevault.models.services import API_VERSION, REPORT_COST, SERVICES, Address, Service

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTES_PER_TOKEN = 4
_MOST_LARGE_IN_FLIGHT = 32
"""For requests with files or many texts, which take memory."""
_NEUTRAL_PARAMETERS = (
    *("service_tier", "speed", "inference_geo"),
    *("store", "metadata", "user", "safety_identifier"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)
"""They decide the price, the speed or what the provider keeps, and never the answer."""
_TIERS = ("auto", "default", "flex", "priority", "scale", "standard_only")
_OTHER_NAMES = {"google": "gemini", "claude": "anthropic", "grok": "xai", "aws": "bedrock"}


def sendable(text: str) -> str:
    """Text that can be encoded. Text from PDFs often holds lone surrogates."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def most_tokens(text: str) -> int:
    """An upper bound on the token count: no tokenizer makes more than one token per byte."""
    return len(text.encode(errors="replace"))


def likely_tokens(text: str) -> int:
    return -(-most_tokens(text) // _BYTES_PER_TOKEN)


def check_key_variable(name: str) -> None:
    """Raises `ValueError`, without repeating what may be a key."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or re.search(r"(?=\w*[a-z])(?=\w*\d)[A-Za-z\d]{24}", name):
        raise ValueError("it is the name of an environment variable, such as MY_API_KEY, and never the key")


def check_base_url(url: str) -> None:
    """Raises `ValueError`, without repeating what may hold a password."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("it must be an address such as http://localhost:8000/v1")
    if "@" in parts.netloc or (parts.query and not API_VERSION.fullmatch(parts.query)):
        why = "it is stored in the vault, so it can hold no password, and no query but api-version"
        raise ValueError(f"{why}; use api_key_env")


def check_headers(headers: Mapping[str, Any]) -> None:
    """Raises `ValueError`, without repeating what may be a key."""
    for name, variable in headers.items():
        if not re.fullmatch(r"[\w.-]+", str(name), re.ASCII):
            raise ValueError("it maps the name of a header, such as X-Team, to an environment variable")
        try:
            check_key_variable(str(variable))
        except ValueError as error:
            raise ValueError(f"for {name}, {error}") from None


def checked_by(check: Callable[[Any], None]) -> AfterValidator:
    """A field's validator, from a function that raises `ValueError`. None is not checked."""

    def validate(value: Any) -> Any:
        if value is not None:
            check(value)
        return value

    return AfterValidator(validate)


def model_forms(providers: tuple[str, ...]) -> str:
    return f"PROVIDER/NAME, where PROVIDER is one of {', '.join(providers)}"


def _provider_hint(written: str, providers: tuple[str, ...]) -> str:
    """A sentence and a space, or nothing."""
    name = written.partition(":")[0].strip().lower()
    if name in SERVICES and name not in providers:
        return f"{SERVICES[name].title} has no embeddings here. "
    meant = [_OTHER_NAMES[name]] if name in _OTHER_NAMES else get_close_matches(name, providers, 1, 0.75)
    if name == "grok":  # xAI's model, and one letter from another provider
        meant.append("groq")
    prefixes = [f"{each}/" for each in meant if each in providers and each != written]
    return f"Did you mean {' or '.join(prefixes)}? " if prefixes else ""


def _with_parameters(fields: Mapping[str, Any], parameters: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """A fingerprint in its stored order: by name, with the address last."""
    fields = {**fields, "parameters": dict(sorted(parameters.items()))} if parameters else fields
    return sorted(fields.items(), key=lambda item: (item[0] == "base_url", item[0]))


class ModelSpec(BuilderSpec):
    providers: ClassVar[tuple[str, ...]] = ()
    json_fields: ClassVar[tuple[str, ...]] = ("parameters",)
    reserved_parameters: ClassVar[tuple[str, ...]] = ()
    neutral_fields: ClassVar[tuple[str, ...]] = (
        *("api_key_env", "headers_env"),
        *("requests_per_minute", "tokens_per_minute", "price", "timeout"),
    )

    model: str
    """The provider, a slash, and the model's name."""
    base_url: Annotated[str | None, checked_by(check_base_url)] = None
    """A compatible server. No key is sent to it unless api_key_env names one."""
    api_key_env: Annotated[str | None, checked_by(check_key_variable)] = None
    """The name of the environment variable that holds the key."""
    headers_env: Annotated[dict[str, str], checked_by(check_headers)] = Field(default_factory=dict)
    """More headers, each with the name of the environment variable that holds its value."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """Added to each request as given."""
    retries: Count = Field(3, ge=0, le=100)
    """More tries after an invalid answer, a server error or a time-out."""
    requests_per_minute: Positive | None = None
    """A limit on the requests to this endpoint."""
    tokens_per_minute: Positive | None = None
    """A limit on the input and output tokens at this endpoint."""
    price: Price | None = None
    """USD per million input and output tokens, in place of the list price."""
    timeout: Positive = 600
    """Seconds to wait for an answer."""

    _start: str = PrivateAttr(default_factory=os.getcwd)

    @field_validator("model")
    @classmethod
    def _has_provider(cls, model: str) -> str:
        provider, _, name = model.partition("/")
        if provider not in cls.providers or not name.strip():
            tip = f"{_provider_hint(provider, cls.providers)}A compatible server is openai/NAME with base_url"
            raise ValueError(f'"{model}" must be {model_forms(cls.providers)}. {tip}')
        return model

    @field_validator("parameters")
    @classmethod
    def _can_be_sent(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        for name in (*cls.reserved_parameters, "model", "api_key"):
            if name in parameters:
                raise ValueError(f'"{name}" is set by the builder, and cannot be a parameter')
        try:
            json.dumps(parameters, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise ValueError(f"they must be JSON data: {error}") from None
        return dict(sorted(parameters.items()))  # their order must not count in the call key

    @classmethod
    def without_table(cls, fields: Mapping[str, Any]) -> Self:
        """For a model that is called outside any builder file. Raises `ValidationError`."""
        return cls.model_validate({"builder_type": cls.__name__, "changed_columns": ["answer"], **fields})

    def _refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise FieldError(f"{name} does not apply to a {self.provider}/ model", name)

    @property
    def provider(self) -> str:
        return self.model.partition("/")[0]

    @property
    def model_name(self) -> str:
        return self.model.partition("/")[2]

    @property
    def is_local(self) -> bool:
        return self.provider == "local"

    @property
    def service(self) -> Service:
        return SERVICES[self.provider]

    @cached_property
    def address(self) -> Address:
        return Address.of(self.provider, self.base_url, self.api_key_env)

    @cached_property
    def pricing(self) -> Pricing:
        is_listed = not self.is_local and self.service.price_list
        price = self.price or (None if is_listed else Price(input=0, output=0))
        return Pricing(self.provider, self.model_name, "" if self.is_local else self.address.url, price)

    def new_endpoint(self) -> Endpoint:
        return Endpoint(self.address, self.timeout, self.headers_env)

    def fingerprint(self) -> Any:
        apart = ("base_url", "parameters")
        fields = {name: each for name, each in super().fingerprint() if name not in apart}
        # The address counts even when the environment sets it: another server may hold another model.
        fields |= {} if self.address.is_official else {"base_url": self.address.server}
        return _with_parameters(fields, self._deciding_parameters)

    @property
    def _deciding_parameters(self) -> dict[str, Any]:
        return {name: each for name, each in self.parameters.items() if name not in _NEUTRAL_PARAMETERS}

    def earlier_fingerprints(self) -> list[Any]:
        if self.is_local:
            return []
        # Up to release 0.2.0 every parameter counted.
        tiers = ({**self._deciding_parameters, "service_tier": tier} for tier in _TIERS)
        fields = {name: each for name, each in self.fingerprint() if name != "parameters"}
        return [_with_parameters(fields, each) for each in (self.parameters, *tiers)]

    def most_in_flight(self) -> int:
        """With no `nthreads`, the calls in flight start at `default_threads` and may rise to this."""
        return _MOST_LARGE_IN_FLIGHT

    def uses_executor(self) -> bool:
        return self.is_local  # rate limits and keys belong to one process

    def is_free(self) -> bool:
        return self.pricing.price is not None and self.pricing.price.is_zero

    def unpriced(self) -> str | None:
        needs_no_list = self.is_local or self.provider in REPORT_COST
        if needs_no_list or self.pricing.expected(1, 0, self.parameters) is not None:
            return None
        price = "price: {input: ..., output: ...} in USD per million tokens, with 0 for a server of your own"
        return f'the price of "{self.model}" is not known; add {price}'
