"""Turn a question into a chat request, size it, and read and record the answer.

The start that a builder's requests share is marked, so that the provider charges a fraction for it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from os.path import commonprefix
from typing import Any, Literal

from tablevault.builders.context import CallError, current_call, record_detail
from tablevault.builders.spec import Estimate
from tablevault.errors import warn
from tablevault.models.answers import AnswerFormat, Choice, check_backslashes
from tablevault.models.prices import Pricing
from tablevault.models.prompt_files import TEXT, PromptFile, read_files
from tablevault.models.provider import Answer, Content, Json, Provider, split_reasoning
from tablevault.models.services import LIMIT_OMITS_REASONING, WITH_JSON_MODE, Structure
from tablevault.models.spec import ModelSpec, likely_tokens, most_tokens, sendable
from tablevault.values.records import Record

_FRAMING_TOKENS = 8
_MOST_FRAMING_TOKENS = 500
"""Room for the text that a provider adds, such as its instructions for structured output."""
_LIKELY_LABEL, _LIKELY_PROPERTY, _LIKELY_TEXT = 10, 30, 250
_ASSUMED_OUTPUT_LIMIT = 16_384
_SHORTEST_MARKED = 512
"""Estimated tokens. No provider caches under 1,024, but the estimate may be low, and a marker is free."""
_FEWEST_CACHED = {"haiku-4-5|opus-4-[56]": 4096, "haiku-3|3-haiku|3-5-haiku|sonnet-4-6": 2048}
_GPT = re.compile(r"(?:openai/)?gpt-(\d)(?:\.(\d+))?(?!\d)")
_FIRST_WITH_BREAKPOINTS = (5, 6)

Style = Literal["cache_control", "breakpoint", "automatic"]


def _cache_style(spec: ModelSpec) -> Style | None:
    """How the model's prompt cache is used. None where no saving can be counted on."""
    if "claude" in spec.model_name and spec.provider in ("anthropic", "bedrock", "vertex", "openrouter"):
        return "cache_control"
    if spec.provider in ("openai", "azure", "openrouter") and (gpt := _GPT.match(spec.model_name)):
        return "breakpoint" if (int(gpt[1]), int(gpt[2] or 0)) >= _FIRST_WITH_BREAKPOINTS else "automatic"
    return "automatic" if spec.provider in ("openai", "azure", "deepseek") else None


def _fewest_cached(model: str) -> int:
    """The provider ignores a marker with fewer tokens before it."""
    name = model.replace(".", "-")
    return next((tokens for names, tokens in _FEWEST_CACHED.items() if re.search(names, name)), 1024)


def _common_start(texts: Sequence[str]) -> str:
    """The whole of equal texts. Else it ends with a line, or before a space, so that no word is split."""
    start = commonprefix(list(texts))  # noqa: RUF071 (these are not paths)
    if len(set(texts)) > 1:
        line_end = start.rfind("\n") + 1
        start = start[: line_end if line_end > len(start) - 200 and line_end else max(start.rfind(" "), 0)]
    return start if start.strip() else ""


class SharedStart(Record, frozen=True):
    """A request holds, in this order, the system text, the examples, the files and the prompt."""

    ends_in: Literal["system", "examples", "files", "prompt"]
    text: str
    """The shared start of the system text or of the prompt, if it ends in one of those."""
    tokens: int

    def marked(
        self, provider: Provider, marker: Json, system: str, messages: list[Json]
    ) -> tuple[Content, list[Json]]:
        """The same system text and messages, with the marker's fields on the last shared part."""

        def split(text: str, start: str) -> list[Json]:
            if not start or not text.startswith(start):  # the sample missed this row
                return [provider.text_part(text)]
            if not (rest := text[len(start) :]).strip():  # a blank part is refused
                return [provider.text_part(text) | marker]
            return [provider.text_part(start) | marker, provider.text_part(rest)]

        if self.ends_in == "system":
            return system and split(system, self.text), messages
        if self.ends_in == "examples":
            at = len(messages) - (2 if provider.can_mark_answers else 3)
            parts = split(messages[at]["content"], messages[at]["content"])
        else:
            at, content = len(messages) - 1, messages[-1]["content"]
            *parts, last = [provider.text_part(content)] if isinstance(content, str) else content
            if self.ends_in == "prompt" and "text" in last:
                parts += split(last["text"], self.text)
            else:
                parts = [*parts[:-1], parts[-1] | marker, last] if parts else [last]
        return system, [*messages[:at], {**messages[at], "content": parts}, *messages[at + 1 :]]


class Question(Record, frozen=True):
    prompt: str
    system: str
    files: list[PromptFile]
    later: Sequence[Json] = ()
    """The messages that follow the prompt, in the provider's own form."""
    cells: Mapping[str, Any] | None = None
    """For the validators."""

    @property
    def later_text(self) -> str:
        return json.dumps(self.later, ensure_ascii=False) if self.later else ""


def rejection(answer: str, why: str) -> list[Json]:
    """The messages that show a model what was wrong with its answer."""
    said = [{"role": "assistant", "content": sendable(answer)}] if answer.strip() else []
    return [*said, {"role": "user", "content": sendable(f"That answer was rejected: {why}\n\nAnswer again.")}]


class ChatCodec(Record, frozen=True, dict=True):
    """Turns a builder's rows into chat requests, and the replies into cell values."""

    spec: ModelSpec
    provider: Provider
    form: AnswerFormat | None
    pricing: Pricing
    structure: Structure
    examples: tuple[tuple[str, Any], ...]
    """Each input, with its valid output."""
    may_adapt: bool
    """Whether `structure` may change to suit the server, as the builder did not choose it."""
    cache: Style | None = None
    shared: SharedStart | None = None
    tools: Sequence[Json] = ()
    judge: Callable[[Any, Any], object] | None = None
    """For a provider's batch, whose answers are no steps: the builder's validators."""

    @cached_property
    def sends_schema(self) -> bool:
        return self.form is not None and self.structure != "prompt" and self.provider.takes(self.form.sent)

    @property
    def _uses_json_mode(self) -> bool:
        return self.form is not None and not self.sends_schema and self.spec.provider in WITH_JSON_MODE

    @cached_property
    def _settings(self) -> Json:
        schema = self.form.sent if self.form and self.sends_schema else None
        mode = {"response_format": {"type": "json_object"}} if self._uses_json_mode else {}
        settings = self.provider.settings(self.spec.model_name, {**self.spec.parameters, **mode}, schema)
        if self.tools:
            for name, more in self.provider.tool_settings(self.tools).items():
                settings[name] = [*settings.get(name, ()), *more]
        return settings

    @cached_property
    def _instruction(self) -> str:
        if self.form is None or (self.sends_schema and self.structure == "native"):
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
        repeated = schema if self.structure == "both" else None
        given = [schema, repeated, self.examples, self.spec.parameters.get("tools"), self.tools]
        return "".join(json.dumps(each) for each in given if each)

    def question(self, arguments: Mapping[str, Any]) -> Question:
        """Raises `CallError` for a row that cannot be sent."""
        files = read_files(arguments["files"], self.provider.request_bytes) if "files" in arguments else []
        if not files and not arguments["prompt"].strip():
            raise CallError("the prompt is empty, as the cells in it are null or blank", "fail_row")
        prompt, system = sendable(arguments["prompt"]), sendable(arguments.get("system", ""))
        return Question(prompt, system, files, arguments.get("later", ()), arguments.get("validate_with"))

    def sharing(self, sample: Sequence[Mapping[str, Any]]) -> "ChatCodec":
        """A codec that uses the provider's prompt cache, for calls with arguments like these."""
        if (style := _cache_style(self.spec)) is None:
            return self
        start = self._shared_start(sample) if len(sample) > 1 else None
        return self.but(cache=style, shared=start if start and start.tokens >= _SHORTEST_MARKED else None)

    def _shared_start(self, sample: Sequence[Mapping[str, Any]]) -> SharedStart:
        systems = [self._system(sendable(each.get("system", ""))) for each in sample]
        system = _common_start(systems)
        if len(set(systems)) > 1:
            return SharedStart("system", system, likely_tokens(system))
        tokens = likely_tokens(system + self._fixed_text)
        start = SharedStart("examples" if self.examples else "system", system, tokens)
        if len({repr(each.get("files")) for each in sample}) == 1:
            with suppress(CallError):  # those rows fail unsent
                if files := read_files(sample[0].get("files"), self.provider.request_bytes):
                    start = SharedStart("files", "", tokens + sum(file.likely_tokens() for file in files))
                if prompt := _common_start([sendable(each["prompt"]) for each in sample]):
                    start = SharedStart("prompt", prompt, start.tokens + likely_tokens(prompt))
        return start

    def saving(self, calls: int) -> float:
        """USD that the prompt cache should save: one call writes the shared start, and the others read it."""
        if self.shared is None or (tokens := self.shared.tokens) < _fewest_cached(self.spec.model_name):
            return 0.0
        cost = partial(self.pricing.expected, tokens, 0, self.spec.parameters)
        plain, read, written = (each or 0.0 for each in (cost(), cost(read=tokens), cost(written=tokens)))
        return max(calls * plain - written - (calls - 1) * read, 0.0)

    @cached_property
    def _marker(self) -> Json:
        if self.cache == "breakpoint":
            return {"prompt_cache_breakpoint": {"mode": "explicit"}}
        # A batch's requests may run further apart than the usual five minutes.
        usual = {"type": "ephemeral", **({"ttl": "1h"} if self.pricing.is_batch else {})}
        return {"cache_control": self.spec.parameters.get("cache_control") or usual}

    @property
    def sends_markers(self) -> bool:
        return self.cache == "breakpoint" or (self.cache == "cache_control" and self.shared is not None)

    def request(self, question: Question) -> Json:
        text, settings = self._system(question.system), self._settings
        system: Content = text
        messages = self._messages(question, list(map(self.provider.file_part, question.files)))
        if self.shared and self.sends_markers:
            system, messages = self.shared.marked(self.provider, self._marker, text, messages)
        if self.cache == "breakpoint" and (self.shared or self._is_long(question)):
            # Otherwise each whole request is written to the cache, at a higher price, and never read.
            own = settings.get("prompt_cache_options")
            options = {"mode": "explicit", **own} if isinstance(own, dict) else own or {"mode": "explicit"}
            settings = {**settings, "prompt_cache_options": options}
        return self.provider.request(settings, system, [*messages, *question.later])

    def _is_long(self, question: Question) -> bool:
        text = question.system + question.prompt + self._fixed_text
        return bool(question.files) or likely_tokens(text) >= _SHORTEST_MARKED

    def _messages(self, question: Question, parts: list[Json]) -> list[Json]:
        text = [self.provider.text_part(question.prompt)] if question.prompt.strip() else []
        content = [*parts, *text] if parts else question.prompt
        return [*self._earlier_turns, {"role": "user", "content": content}]

    def _system(self, given: str) -> str:
        return "\n\n".join(filter(None, (given, self._instruction)))

    def text_messages(self, question: Question) -> list[Json]:
        """The request's messages, with text alone."""
        texts = [*(file.as_text() for file in question.files if file.media_type == TEXT), question.prompt]
        lead = [{"role": "system", "content": system}] if (system := self._system(question.system)) else []
        later = [each for each in question.later if each.get("content") and isinstance(each["content"], str)]
        return [*lead, *self._earlier_turns, {"role": "user", "content": "\n".join(texts)}, *later]

    def estimate(self, question: Question) -> Estimate:
        parameters, text = self.spec.parameters, question.system + question.prompt + question.later_text
        text += self._fixed_text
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
        most_given = framing + most_tokens(text) + sum(file.most_tokens() for file in question.files)
        if limit and self.spec.provider in LIMIT_OMITS_REASONING:
            limit += _ASSUMED_OUTPUT_LIMIT
        # Even a label may follow any amount of reasoning.
        most_made = limit or _ASSUMED_OUTPUT_LIMIT
        return Estimate(given, made, cost, self.pricing.ceiling(most_given, most_made, parameters))

    def record_question(self, question: Question | None) -> None:
        record_detail(requested_model=self.spec.model, endpoint=self.spec.address.shown)
        if question is not None:
            messages = [*self._messages(question, [f.summary() for f in question.files]), *question.later]
            request = self.provider.request(self._settings, self._system(question.system), messages)
            record_detail(prompt=question.prompt, request=request)

    def record_reply(self, reply: Json, question: Question | None) -> Answer:
        """Enter the reply in the ledger. It was paid for, whether or not it is valid."""
        answer = self.provider.read(reply, self.spec.parameters)
        if isinstance(answer.text, str):
            thought, text = split_reasoning(answer.text, question.prompt if question else "")
            if thought is not None:
                answer = answer.but(text=text, reasoning=thought or answer.reasoning)
        record_detail(model=answer.model, reply=reply)
        if answer.reasoning:
            record_detail(reasoning=answer.reasoning)
        self.pricing.report(answer.usage, answer.model)
        return answer

    def value(self, answer: Answer, question: Question | None = None) -> Any:
        """Raises `CallError` for an answer that must not be served."""
        if isinstance(answer.text, CallError):
            raise answer.text
        is_empty = not answer.text.strip()
        if is_empty and answer.reasoning is not None:
            raise CallError("the model reasoned, and then gave no answer")
        if self.form is not None:
            value = self.form.read(answer.text)
            if "\\" in answer.text and not isinstance(self.form, Choice):
                messages = self.text_messages(question) if question else []
                check_backslashes(value, "\n".join(message["content"] for message in messages))
            return self._result(self.form, value)
        if is_empty:
            record_detail(empty=True)
        return answer.text

    def cell(self, answer: Answer, question: Question | None) -> Any:
        """As `value`, for a builder's own call. The next try shows the model what was wrong."""
        try:
            value = self.value(answer, question)
            if self.judge and question:
                self.judge(value, question.cells)
        except CallError as error:
            if isinstance(answer.text, str) and answer.text.strip():
                current_call("llm").report.again = {"later": rejection(answer.text, str(error))}
            raise
        return value

    def _result(self, form: AnswerFormat, value: Any) -> Any:
        if len(form.properties) != 1:
            return value
        # A lone property fills the column whatever its name. The engine would look inside a dict for it.
        (name,), column = form.properties, self.spec.changed_columns[0]
        cell = value[name]
        return {column: cell} if isinstance(cell, dict) and column in cell else cell

    def bare(self, result: Any) -> Any:
        """A result without the wrapping that `_result` may have given it."""
        column, is_lone = self.spec.changed_columns[0], self.form and len(self.form.properties) == 1
        return result[column] if is_lone and isinstance(result, dict) and column in result else result

    def retyped(self, result: Any) -> Any:
        """A recorded result in the schema's types, which the first release gave only to its top level."""
        assert self.form is not None
        if len(self.form.properties) == 1:
            result = dict.fromkeys(self.form.properties, self.bare(result))
        return self._result(self.form, self.form.typed(result))


def without_markers(codec: ChatCodec) -> ChatCodec:
    """For the rest of a run whose server has refused them."""
    if codec.sends_markers:
        warn(f"{codec.spec.address.shown} refused the markers of a prompt cache, so they are left out.")
    return codec.but(cache=None, shared=None)
