"""One row's question to a chat model: render it, size it, and read and record its answer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tablevault.builders.context import CallError, record_detail
from tablevault.builders.spec import Estimate
from tablevault.models.answers import AnswerFormat, Choice
from tablevault.models.attachments import TEXT, Attachment, read_attachments
from tablevault.models.prices import Pricing, token_count
from tablevault.models.provider import Answer, Json, Provider, split_reasoning
from tablevault.models.services import Structure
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
    structure: Structure
    examples: tuple[tuple[str, Any], ...]
    """Each input, with its valid output."""

    @cached_property
    def sends_schema(self) -> bool:
        if self.form is None or self.structure is Structure.PROMPT:
            return False
        return self.provider.takes(self.form.sent)

    @property
    def _uses_json_mode(self) -> bool:
        return self.form is not None and not self.sends_schema and self.spec.service.has_json_mode

    @cached_property
    def _settings(self) -> Json:
        schema = self.form.sent if self.form and self.sends_schema else None
        mode = {"response_format": {"type": "json_object"}} if self._uses_json_mode else {}
        return self.provider.settings(self.spec.model_name, {**self.spec.parameters, **mode}, schema)

    @cached_property
    def _instruction(self) -> str:
        if self.form is None or (self.sends_schema and self.structure is Structure.NATIVE):
            return ""
        return sendable(self.form.instruction(self.sends_schema or self._uses_json_mode))

    @cached_property
    def _earlier_turns(self) -> list[Json]:
        turns, as_json = [], self.sends_schema or self._uses_json_mode
        for given, output in self.examples:
            said = self.form.written(output, as_json) if self.form else output
            turns.append({"role": "user", "content": sendable(given)})
            turns.append({"role": "assistant", "content": sendable(said)})
        return turns

    @cached_property
    def _fixed_text(self) -> str:
        """What every request adds to the prompt, tools among the parameters included."""
        schema = self.form and self.form.sent
        repeated = schema if self.structure is Structure.BOTH else None
        given = [schema, repeated, self.examples, self.spec.parameters.get("tools")]
        return "".join(json.dumps(each) for each in given if each)

    def question(self, arguments: Mapping[str, Any]) -> Question:
        """Raises `CallError` for a row that cannot be sent."""
        files = read_attachments(arguments.get("files"), self.provider.request_bytes)
        if not files and not arguments["prompt"].strip():
            raise CallError("the prompt is empty, as the cells in it are null or blank", "fail_row")
        return Question(sendable(arguments["prompt"]), sendable(arguments.get("system", "")), files)

    def request(self, question: Question) -> Json:
        return self._with_parts(question, list(map(self._part, question.files)))

    def _part(self, file: Attachment) -> Json:
        is_text = file.media_type == TEXT
        return self.provider.text_part(file.as_text()) if is_text else self.provider.media_part(file)

    def _with_parts(self, question: Question, parts: list[Json]) -> Json:
        text = [self.provider.text_part(question.prompt)] if question.prompt.strip() else []
        last = {"role": "user", "content": [*parts, *text] if parts else question.prompt}
        return self.provider.request(self._settings, self._system(question), [*self._earlier_turns, last])

    def _system(self, question: Question) -> str:
        return "\n\n".join(filter(None, (question.system, self._instruction)))

    def text_messages(self, question: Question) -> list[Json]:
        """The request's messages, with text alone."""
        texts = [*(file.as_text() for file in question.files if file.media_type == TEXT), question.prompt]
        lead = [{"role": "system", "content": system}] if (system := self._system(question)) else []
        return [*lead, *self._earlier_turns, {"role": "user", "content": "\n".join(texts)}]

    def estimate(self, question: Question) -> Estimate:
        parameters, text = self.spec.parameters, question.system + question.prompt + self._fixed_text
        given = _FRAMING_TOKENS + likely_tokens(text) + sum(file.likely_tokens() for file in question.files)
        limit = self.provider.output_limit(parameters)
        if isinstance(self.form, Choice):
            likely = _LIKELY_LABEL
        else:
            likely = (_LIKELY_PROPERTY * len(self.form.properties) if self.form else 0) or _LIKELY_TEXT
        made = min(likely, limit or likely)
        cost = self.pricing.expected(given, made, parameters)
        if cost is None:
            return Estimate(given, made, cost)
        framing = _MOST_FRAMING_TOKENS + 2 * _FRAMING_TOKENS * len(self.examples)
        most_given = framing + most_tokens(text) + sum(map(_most_file_tokens, question.files))
        if limit and self.spec.service.limit_omits_reasoning:
            limit += _ASSUMED_OUTPUT_LIMIT
        # Even a label may follow any amount of reasoning.
        most_made = (limit or _ASSUMED_OUTPUT_LIMIT) * (token_count(parameters, "n") or 1)
        return Estimate(given, made, cost, self.pricing.ceiling(most_given, most_made, parameters))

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

    def record_reply(self, reply: Json, question: Question | None) -> Answer:
        """Enter the reply in the ledger. It was paid for, whether or not it is valid."""
        answer = self.provider.read(reply, self.spec.parameters)
        if isinstance(answer.text, str):
            thought, text = split_reasoning(answer.text, question.prompt if question else "")
            if thought is not None:
                answer = replace(answer, text=text, reasoning=thought or answer.reasoning)
        record_detail(model=answer.model, reply=reply)
        if answer.reasoning:
            record_detail(reasoning=answer.reasoning)
        self.pricing.report(answer.usage, answer.model)
        return answer

    def value(self, answer: Answer) -> Any:
        """Raises `CallError` for an answer that must not be served."""
        if isinstance(answer.text, CallError):
            raise answer.text
        is_empty = not answer.text.strip()
        if is_empty and answer.reasoning is not None:
            raise CallError("the model reasoned, and then gave no answer")
        if self.form is not None:
            return self._result(self.form, self.form.read(answer.text))
        if is_empty:
            record_detail(empty=True)
        return answer.text

    def _result(self, form: AnswerFormat, value: Any) -> Any:
        if len(form.properties) != 1:
            return value
        # A lone property fills the column whatever its name. The engine would look inside a dict for it.
        (name,), column = form.properties, self.spec.changed_columns[0]
        cell = value[name]
        return {column: cell} if isinstance(cell, dict) and column in cell else cell

    def retyped(self, result: Any) -> Any:
        """A recorded result in the schema's types, which the first release gave only to its top level."""
        assert self.form is not None
        if len(self.form.properties) == 1:
            (name,), column = self.form.properties, self.spec.changed_columns[0]
            result = {name: result[column] if isinstance(result, dict) and column in result else result}
        return self._result(self.form, self.form.typed(result))


def _most_file_tokens(file: Attachment) -> int:
    return most_tokens(file.as_text()) if file.media_type == TEXT else _MEDIA_MARGIN * file.likely_tokens()
