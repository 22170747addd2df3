"""Ask a chat model directly, learn how its server takes a schema, and check that the prompt fitted."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from tablevault.builders.context import CallError
from tablevault.errors import warn
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage, token_count
from tablevault.models.provider import Json
from tablevault.models.question import ChatCodec, Question
from tablevault.models.refusals import FormatRefusal, Refusal, RowError, RowRefusal, record_error_group
from tablevault.models.sender import Sender
from tablevault.models.services import Structure
from tablevault.models.spec import likely_tokens, most_tokens

_CONTEXT_STEP = 256
"""Contexts, and their halves, are nearly always a multiple of this."""
_KEPT_TOKENS = 4
"""A prompt that is cut to half the context keeps up to this many more."""
_TEMPLATE_TOKENS = 128
"""Room for what a chat template adds."""
_OLLAMA_REMEDY = "Shorten it, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH."


class ChatCaller:
    """Threads may share it."""

    def __init__(self, codec: ChatCodec, sender: Sender, *, may_adapt: bool) -> None:
        self._codec, self._sender, self._may_adapt = codec, sender, may_adapt
        spec = codec.spec
        is_hosted = spec.address.is_official and spec.provider != "ollama"
        self._overflow = None if is_hosted else _OverflowCheck(sender.endpoint, spec.model_name)
        self._keeps_to_schemas = is_hosted and spec.provider in ("openai", "anthropic")

    def ask(self, **arguments: Any) -> Any:
        codec = self._codec
        question = codec.question(arguments)
        try:
            return self._ask(codec, question)
        except CallError as error:
            if isinstance(error, FormatRefusal) and self._may_adapt and codec.sends_schema:
                self._stop_sending_the_schema(codec)
                raise CallError(str(error), "wait") from None  # it cost nothing, so it uses no retry
            record_error_group(error)
            raise

    def _ask(self, codec: ChatCodec, question: Question) -> Any:
        request, expected = codec.request(question), codec.expected_tokens(question)
        codec.record_question(question)
        reply = self._sender.send(lambda endpoint: codec.provider.send(endpoint, request), expected)
        answer = codec.record_reply(reply, question)
        self._sender.used(answer.usage, expected)
        if self._overflow and answer.usage:
            self._overflow.check(codec.text_messages(question), reply, answer.usage)
        try:
            return codec.value(answer)
        except CallError:
            was_ignored = isinstance(answer.text, str) and bool(answer.text.strip()) and codec.sends_schema
            may_repeat_it = self._may_adapt and not self._keeps_to_schemas
            if was_ignored and may_repeat_it and self._codec.structure is Structure.NATIVE:
                self._codec = replace(codec, structure=Structure.BOTH)
            raise

    def _stop_sending_the_schema(self, codec: ChatCodec) -> None:
        if self._codec.structure is not Structure.PROMPT:
            self._codec = replace(codec, structure=Structure.PROMPT)
            warn(
                f"{codec.spec.model} refused the labels or the schema as structured output, so they go in "
                "the system message. Each answer is still checked."
            )


class _OverflowCheck:
    """Notices when a server dropped part of a prompt to fit its context. Threads may share it.

    Ollama does so in three ways: it cuts the prompt to the context or to half of it, it leaves out earlier
    turns, and it drops the start while it writes a long answer. Only its own API tells the context's size.
    """

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint, self._model = endpoint, model
        self._root = endpoint.address.url.removesuffix("/v1")
        self._context: int | None = None

    def check(self, messages: list[Json], reply: Json, usage: Usage) -> None:
        """Raises `RowError` if the model did not have all of `messages` before it."""
        text = "\n".join(message["content"] for message in messages)
        is_round = usage.input >= _CONTEXT_STEP and usage.input % _CONTEXT_STEP <= _KEPT_TOKENS
        is_short = is_round and usage.input < len(text.split())  # a word takes at least one token
        if self._endpoint.address.provider == "ollama" or reply.get("system_fingerprint") == "fp_ollama":
            self._check_ollama(messages, text, usage, is_round, is_short)
        elif is_short:
            raise _overflow_error(text, usage, None, "Shorten it, or give the server a larger context.")

    def _check_ollama(
        self, messages: list[Json], text: str, usage: Usage, is_round: bool, is_short: bool
    ) -> None:
        most = most_tokens(text) + _TEMPLATE_TOKENS
        if most + usage.output <= (self._context or _CONTEXT_STEP):
            return
        if self._context is None or usage.input + usage.output > self._context:  # it may have been raised
            self._context = self._read_context()
        context = self._context
        if is_short or (context and usage.input >= context):
            raise _overflow_error(text, usage, context, _OLLAMA_REMEDY)
        if context and usage.input + usage.output > context:
            raise RowError(
                f"the prompt and the answer took {usage.input + usage.output:,} tokens, and the context "
                f"holds {context:,}, so the start of the prompt was dropped on the way. {_OLLAMA_REMEDY}"
            )
        has_turns = any(message["role"] == "assistant" for message in messages)
        is_doubtful = is_round or has_turns or 2 * usage.input < likely_tokens(text)
        if is_doubtful and most > (context or 0):
            fits = self._fits(messages)
            if fits is False or (fits is None and is_round and 5 * usage.input < 4 * likely_tokens(text)):
                raise _overflow_error(text, usage, context, _OLLAMA_REMEDY)

    def _read_context(self) -> int | None:
        names = (self._model.lower(), f"{self._model.lower()}:latest")
        with suppress(Refusal, LookupError, TypeError):
            for each in self._endpoint.get(f"{self._root}/api/ps")["models"]:
                if str(each["name"]).lower() in names:
                    return token_count(each, "context_length")
        return None

    def _fits(self, messages: list[Json]) -> bool | None:
        """Ask for one token, in a request that may not be cut. None where Ollama's API cannot be reached."""
        body: Json = {"model": self._model, "messages": messages, "options": {"num_predict": 1}}
        body |= {"stream": False, "truncate": False, "shift": False}
        try:
            self._endpoint.post(f"{self._root}/api/chat", body)
        except RowRefusal:
            return False
        except Refusal as refusal:
            if self._context and refusal.is_transient:  # the API is there, and only failed this time
                raise CallError(f"it is not known whether the prompt fitted: {refusal}") from None
            return None
        return True


def _overflow_error(text: str, usage: Usage, context: int | None, remedy: str) -> RowError:
    size = f"of {context:,} tokens" if context else f"of about {usage.input:,} tokens"
    return RowError(
        f"the prompt does not fit the model's context {size}: the server dropped part of it, and read "
        f"{usage.input:,} tokens of its {len(text):,} characters. {remedy}"
    )
