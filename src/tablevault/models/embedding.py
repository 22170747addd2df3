"""`EmbeddingBuilder`: a float32 vector for each row's text."""

import asyncio
from base64 import b64decode
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr, model_validator

from tablevault.builders.context import CallError, Halted, record_detail, report_usage
from tablevault.builders.spec import Count, Estimate, ReturnType, Setup
from tablevault.errors import FieldError, warn
from tablevault.models.fields import ModelFields
from tablevault.models.local import Encoder, ModelLocation, Pooling
from tablevault.models.prices import Usage, reported_cost, token_count
from tablevault.models.provider import text_of
from tablevault.models.refusals import Refusal, RowRefusal, record_error_group
from tablevault.models.sender import Sender, with_retries
from tablevault.models.services import WITH_EMBEDDINGS
from tablevault.models.spec import ModelSpec, likely_tokens, most_tokens, sendable

_HARMLESS_TEXT = "test"
_LOCAL_FIELDS = ("weights", "pooling", "max_tokens")
_SERVER_FIELDS = tuple(name for name in ModelFields.__annotations__ if name not in ("model", "timeout"))

Vectors = list[NDArray[np.float32] | CallError]


class EmbeddingBuilder(ModelSpec):
    """Makes a column of vectors with an embedding model."""

    providers: ClassVar[tuple[str, ...]] = (*WITH_EMBEDDINGS, "local")
    reserved_parameters: ClassVar[tuple[str, ...]] = ("input",)
    input_fields: ClassVar[tuple[str, ...]] = ("text",)
    text_fields: ClassVar[tuple[str, ...]] = ("text",)
    shorthand_fields: ClassVar[tuple[str, ...]] = ("text",)
    neutral_fields: ClassVar[tuple[str, ...]] = (*ModelSpec.neutral_fields, "batch_size")

    text: str
    """What to embed. Null or blank text gives a null vector."""
    batch_size: Count = Field(32, ge=1, le=2048)
    """Texts in one call."""
    weights: str | None = None
    """Local only: the ONNX file within the model's folder. Default: onnx/model.onnx."""
    pooling: Pooling | None = None
    """Local only: how tokens become one vector. Default: as the model's files say, else mean."""
    max_tokens: Count | None = Field(None, ge=3, lt=2**20)
    """Local only: the tokens read of each text. Default: the model's limit."""

    _is_earlier_release: bool = PrivateAttr(False)

    @model_validator(mode="after")
    def _fits_its_model(self) -> Self:
        if len(self.changed_columns) != 1:
            raise FieldError("an embedding makes one column", "changed_columns")
        self._refuse(*(_SERVER_FIELDS if self.is_local else _LOCAL_FIELDS))
        return self

    @property
    def _location(self) -> ModelLocation:
        return ModelLocation(self.model_name, self.weights, self._start)

    def fingerprint(self) -> Any:
        if not self.is_local:
            return super().fingerprint()
        location = self._location
        model = location.checksums() or [self.model, self.weights]
        # The first release misread a folder that names its pooling, so those vectors must not be reused.
        pooling = self.pooling or location.named_pooling()
        fields = [("model", model), ("pooling", pooling), ("max_tokens", self.max_tokens)]
        return fields if self._is_earlier_release else [*fields, ("revision", 2)]

    def earlier_calls(self) -> tuple[Self, str, Callable[[Any], bool]] | None:
        if not self.is_local:
            return None
        earlier, encoder = self.model_copy(), Encoder(self._location, self.pooling, self.max_tokens)
        earlier._is_earlier_release = True
        return earlier, "text", lambda text: encoder.agrees_with_earlier_releases(sendable(text))

    def call_type(self, inputs_vary: bool) -> ReturnType:
        return "batch" if inputs_vary else "row-wise"

    def rows_per_call(self) -> int:
        return self.batch_size

    def default_threads(self) -> int:
        return 1 if self.is_local else 4

    def estimate(self, arguments: Mapping[str, Any]) -> Estimate:
        text = arguments["text"]
        texts = [text] if isinstance(text, str) else text
        tokens, most = sum(map(likely_tokens, texts)), sum(map(most_tokens, texts))
        return Estimate(tokens, 0, self.pricing.cost(Usage(tokens)), self.pricing.cost(Usage(most)))

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        self._start = setup.working_directory
        if self.is_local:
            encoder = Encoder(self._location, self.pooling, self.max_tokens)
            return lambda text: _results(text, self._embed_locally(encoder, self._wanted(text)))
        served = _ServedEncoder(self, Sender(self, setup))

        async def call(text: str | list[str]) -> Any:
            return _results(text, await served.embed(self._wanted(text)))

        return call

    def _wanted(self, text: str | list[str]) -> list[str]:
        """The texts of a call that are not blank."""
        wanted = [sendable(each) for each in ([text] if isinstance(text, str) else text) if each.strip()]
        # The texts stay out: a row's record must not keep the texts of the rows beside it.
        request = {"model": self.model_name, "texts": len(wanted), **self.parameters}
        record_detail(requested_model=self.model, request=request)
        return wanted

    def _embed_locally(self, encoder: Encoder, texts: list[str]) -> Vectors:
        if not texts:
            return []
        encoder.load()
        encoded = [encoder.encode(text) for text in texts]
        record_detail(model=self.model_name)
        report_usage(0.0, sum(tokens for _, tokens in encoded), 0)
        return [vector for vector, _ in encoded]


def _results(text: str | list[str], vectors: Vectors) -> Any:
    """A call's result, from the vectors of its texts that are not blank."""
    if not isinstance(text, str):
        rest = iter(vectors)
        return [next(rest) if each.strip() else None for each in text]
    if vectors and isinstance(vectors[0], CallError):
        raise vectors[0]
    return vectors[0] if vectors else None


class _ServedEncoder:
    """Embeds texts on a server, and finds the text at fault in a refused request."""

    def __init__(self, spec: ModelSpec, sender: Sender) -> None:
        self._spec, self._sender = spec, sender
        self._lock = asyncio.Lock()
        self._has_warned = False
        self._refuses_all: str | None = None

    async def embed(self, texts: list[str]) -> Vectors:
        try:
            return await self._embed(texts) if texts else []
        except CallError as error:
            record_error_group(error)
            raise

    async def _embed(self, texts: list[str]) -> Vectors:
        if self._refuses_all:
            raise CallError(self._refuses_all, "fail_run")
        try:
            return await self._request(texts)
        except Refusal as refusal:
            is_server_error = (refusal.status or 0) >= 500 and refusal.retry_after is None
            if refusal.then == "retry" and is_server_error and len(texts) > 1:
                await self._request([_HARMLESS_TEXT])  # if this fails too, no text is at fault
            elif refusal.then != "fail_row":
                raise
            elif len(texts) == 1 or not isinstance(refusal, RowRefusal):
                await self._check_that_some_text_passes()
            if len(texts) == 1:
                return [refusal]
        # One bad text gets the whole request refused; find it, and keep the others.
        middle = len(texts) // 2
        return await self._embed_part(texts[:middle]) + await self._embed_part(texts[middle:])

    async def _check_that_some_text_passes(self) -> None:
        """Until the server has answered once, the fault may be in the request and not in any text."""
        async with self._lock:
            if not self._sender.has_answered and not self._refuses_all:
                try:
                    await self._request([_HARMLESS_TEXT])
                except Refusal as refusal:
                    if refusal.then != "fail_row":
                        raise
                    advice = "It refuses even a text of one word, so check model and parameters."
                    self._refuses_all = f"{refusal} {advice}"
        if self._refuses_all:
            raise CallError(self._refuses_all, "fail_run")

    async def _request(self, texts: list[str]) -> Vectors:
        spec, sender = self._spec, self._sender
        body = {"model": spec.model_name, "input": texts, **spec.parameters}
        expected = sum(map(likely_tokens, texts))
        record_detail(endpoint=spec.address.shown)
        reply = await sender.send(lambda endpoint: endpoint.ask("/embeddings", body), expected)
        answered, counts = text_of(reply.get("model")), reply.get("usage")
        tokens = token_count(counts, "prompt_tokens")
        tokens = token_count(counts, "total_tokens") if tokens is None else tokens
        if tokens is None:
            record_detail(usage_estimated=True)
            if not (self._has_warned or spec.is_free()):
                warn(f"{spec.model} reports no usage, so its tokens and cost are estimated from the texts.")
            self._has_warned = True
        usage = Usage(expected if tokens is None else tokens, reported_cost=reported_cost(counts))
        kept = {name: value for name, value in reply.items() if name != "data"}
        record_detail(model=answered, status=200, reply=kept)
        spec.pricing.report(usage, answered)
        sender.used(usage, expected)
        return _read_vectors(reply, len(texts))

    async def _embed_part(self, texts: list[str]) -> Vectors:
        """Retries by itself and never raises, as that would throw away the parts that are paid for."""
        try:
            return await with_retries(partial(self._embed, texts), self._spec.retries)
        except Halted:
            return [CallError("the operation was paused or stopped first", "pause")] * len(texts)
        except CallError as error:
            return [error] * len(texts)


def _read_vectors(reply: dict[str, Any], count: int) -> Vectors:
    try:
        found = {item.get("index", at): item["embedding"] for at, item in enumerate(reply["data"])}
        ordered = [found[at] for at in range(count)]
        rows = [np.frombuffer(b64decode(row), "<f4") if isinstance(row, str) else row for row in ordered]
        matrix = np.array(rows, np.float32)
    except (AttributeError, KeyError, TypeError, ValueError):
        matrix = np.zeros(0, np.float32)
    if matrix.ndim != 2 or not matrix.size or not np.isfinite(matrix).all():
        raise CallError(f"the reply does not hold {count} vectors of numbers, all of one length")
    return list(matrix)
