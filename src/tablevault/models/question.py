"""One row's question to a chat model: render it, size it, and read and record its answer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tablevault.builders.context import CallError, record_detail
from tablevault.builders.spec import Estimate
from tablevault.models.answers import AnswerFormat, Choice
from tablevault.models.attachments import TEXT, Attachment, read_attachments
from tablevault.models.prices import Pricing, Usage, token_count
from tablevault.models.provider import Answer, Json, Provider
from tablevault.models.spec import ModelSpec, likely_tokens, most_tokens, sendable

_FRAMING_TOKENS = 8
_MOST_FRAMING_TOKENS = 500
"""Room for the text that a provider adds, such as its instructions for structured output."""
_LIKELY_LABEL, _LIKELY_PROPERTY, _LIKELY_TEXT = 10, 30, 250
_ASSUMED_OUTPUT_LIMIT = 16_384
_MEDIA_MARGIN = 5
"""A PDF or image is taken to use at most this many times its likely tokens."""


@dataclass(frozen=True)
class Question:
    prompt: str
    system: str
    files: list[Attachment]


@dataclass(frozen=True)
class ChatCodec:
    """Turns a builder's rows into chat requests, and the replies into cell values."""

    spec: ModelSpec
    provider: Provider
    form: AnswerFormat | None
    pricing: Pricing

    @cached_property
    def _settings(self) -> Json:
        schema = self.form.sent if self.form else None
        return self.provider.settings(self.spec.model_name, self.spec.parameters, schema)

    @cached_property
    def _fixed_text(self) -> str:
        """What every request adds to the prompt, tools among the parameters included."""
        given = [self.form and self.form.sent, self.spec.parameters.get("tools")]
        return "".join(json.dumps(each) for each in given if each)

    def question(self, arguments: Mapping[str, Any]) -> Question:
        """Raises `CallError` for a row that cannot be sent."""
        files = read_attachments(arguments.get("files"), self.provider.request_bytes)
        if not files and not arguments["prompt"].strip():
            raise CallError("the prompt is empty, as the cells in it are null or blank", "fail_row")
        return Question(sendable(arguments["prompt"]), sendable(arguments.get("system", "")), files)

    def request(self, question: Question) -> Json:
        return self._with_parts(question, [self.provider.part(file) for file in question.files])

    def _with_parts(self, question: Question, parts: list[Json]) -> Json:
        text = [{"type": "text", "text": question.prompt}] if question.prompt.strip() else []
        content = [*parts, *text] if parts else question.prompt
        return self.provider.request(self._settings, question.system, content)

    def estimate(self, question: Question) -> Estimate:
        text = question.system + question.prompt + self._fixed_text
        given = _FRAMING_TOKENS + likely_tokens(text) + sum(file.likely_tokens() for file in question.files)
        limit = self.provider.output_limit(self.spec.parameters)
        if isinstance(self.form, Choice):
            likely = _LIKELY_LABEL
        else:
            likely = (_LIKELY_PROPERTY * len(self.form.properties) if self.form else 0) or _LIKELY_TEXT
        made = min(likely, limit or likely)
        cost = self.pricing.cost(Usage(given, made))
        if cost is None:
            return Estimate(given, made, cost)
        most_given = _MOST_FRAMING_TOKENS + most_tokens(text) + sum(map(_most_file_tokens, question.files))
        # Even a label may follow any amount of reasoning.
        most_made = (limit or _ASSUMED_OUTPUT_LIMIT) * (token_count(self.spec.parameters, "n") or 1)
        return Estimate(given, made, cost, self.pricing.cost(Usage(most_given, most_made)))

    def expected_tokens(self, question: Question) -> int:
        if not self.spec.tokens_per_minute:
            return 0
        estimate = self.estimate(question)
        return estimate.input_tokens + estimate.output_tokens

    def record_question(self, question: Question | None) -> None:
        record_detail(requested_model=self.spec.model, endpoint=self.spec.address.shown)
        if question is not None:
            request = self._with_parts(question, [file.summary() for file in question.files])
            record_detail(prompt=question.prompt, request=request)

    def record_reply(self, reply: Json) -> Answer:
        """Enter the reply in the ledger. It was paid for, whether or not it is valid."""
        answer = self.provider.read(reply, self.spec.parameters)
        record_detail(model=answer.model, reply=reply)
        self.pricing.report(answer.usage, answer.model)
        return answer

    def value(self, answer: Answer) -> Any:
        """Raises `CallError` for an answer that must not be served."""
        if isinstance(answer.text, CallError):
            raise answer.text
        if self.form is None:
            return answer.text
        value = self.form.read(answer.text)
        if len(self.form.properties) != 1:
            return value
        # A lone property fills the column whatever its name. The engine would look inside a dict for it.
        (name,), column = self.form.properties, self.spec.changed_columns[0]
        cell = value[name]
        return {column: cell} if isinstance(cell, dict) and column in cell else cell


def _most_file_tokens(file: Attachment) -> int:
    return most_tokens(file.as_text()) if file.media_type == TEXT else _MEDIA_MARGIN * file.likely_tokens()
