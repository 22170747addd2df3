"""`EmbeddingBuilder`: a float32 vector for each row's text."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import Field, PrivateAttr, model_validator

from tablevault.builders.context import CallError, record_detail, report_usage
from tablevault.builders.spec import Count, Estimate, FieldError, ReturnType, Setup
from tablevault.models.local import Encoder, ModelLocation, Pooling
from tablevault.models.prices import Usage
from tablevault.models.sender import Sender
from tablevault.models.served import Results, ServedEncoder
from tablevault.models.services import SERVICES
from tablevault.models.spec import ModelSpec, likely_tokens, most_tokens, sendable

_LOCAL_FIELDS = ("weights", "pooling", "max_tokens")
_SERVER_FIELDS = (
    "base_url",
    "api_key_env",
    "headers_env",
    "parameters",
    "requests_per_minute",
    "tokens_per_minute",
    "price",
)


class EmbeddingBuilder(ModelSpec):
    """Makes a column of vectors with an embedding model."""

    providers: ClassVar[tuple[str, ...]] = (
        *(name for name, service in SERVICES.items() if service.has_embeddings),
        "local",
    )
    reserved_parameters: ClassVar[tuple[str, ...]] = ("input",)
    input_fields: ClassVar[tuple[str, ...]] = ("text",)
    text_fields: ClassVar[tuple[str, ...]] = ("text",)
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

    _start: str = PrivateAttr(default_factory=os.getcwd)
    _checksums: dict[ModelLocation, Any] = PrivateAttr(default_factory=dict)
    _named_poolings: dict[ModelLocation, Pooling | None] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _fits_its_model(self) -> Self:
        if len(self.changed_columns) != 1:
            raise FieldError("an embedding makes one column", "changed_columns")
        for name in _SERVER_FIELDS if self.is_local else _LOCAL_FIELDS:
            if getattr(self, name):
                raise FieldError(f"{name} does not apply to a {self.provider}/ model", name)
        return self

    @property
    def is_local(self) -> bool:
        return self.provider == "local"

    @property
    def _location(self) -> ModelLocation:
        return ModelLocation(self.model_name, self.weights, self._start)

    def fingerprint(self) -> Any:
        if not self.is_local:
            return super().fingerprint()
        location = self._location
        if location not in self._checksums:
            self._checksums[location] = location.checksums()
            self._named_poolings[location] = location.named_pooling()
        model = self._checksums[location] or [self.model, self.weights]
        # The first release misread such a folder, so its vectors must not be reused.
        pooling = self.pooling or self._named_poolings[location]
        return [("model", model), ("pooling", pooling), ("max_tokens", self.max_tokens)]

    def call_type(self, inputs_vary: bool) -> ReturnType:
        return "batch" if inputs_vary else "row-wise"

    def rows_per_call(self) -> int:
        return self.batch_size

    def default_threads(self) -> int:
        return 1 if self.is_local else 4

    def is_free(self) -> bool:
        return self.is_local or super().is_free()

    def unpriced(self) -> str | None:
        return None if self.is_local else super().unpriced()

    def estimate(self, arguments: Mapping[str, Any]) -> Estimate:
        text = arguments["text"]
        texts = [text] if isinstance(text, str) else text
        tokens = sum(map(likely_tokens, texts))
        if self.is_local:
            return Estimate(tokens, 0, 0.0, 0.0)
        most = sum(map(most_tokens, texts))
        return Estimate(tokens, 0, self.pricing.cost(Usage(tokens)), self.pricing.cost(Usage(most)))

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        self._start = setup.working_directory
        embed: Callable[[list[str]], Results]
        if self.is_local:
            embed = partial(self._embed_locally, Encoder(self._location, self.pooling, self.max_tokens))
        else:
            embed = ServedEncoder(self, Sender(self, setup)).embed

        def call(text: str | list[str]) -> Any:
            texts = [sendable(each) for each in ([text] if isinstance(text, str) else text)]
            wanted = [each for each in texts if each.strip()]
            # The texts stay out: a row's record must not keep the texts of the rows beside it.
            request = {"model": self.model_name, "texts": len(wanted), **self.parameters}
            record_detail(requested_model=self.model, request=request)
            vectors = iter(embed(wanted) if wanted else ())
            results = [next(vectors) if each.strip() else None for each in texts]
            if isinstance(text, str) and isinstance(results[0], CallError):
                raise results[0]
            return results[0] if isinstance(text, str) else results

        return call

    def _embed_locally(self, encoder: Encoder, texts: list[str]) -> Results:
        encoder.load()
        encoded = [encoder.encode(text) for text in texts]
        record_detail(model=self.model_name)
        report_usage(0.0, sum(tokens for _, tokens in encoded), 0)
        return [vector for vector, _ in encoded]
