"""Send a chat model its requests, adapt to what its server refuses, and notice a prompt that it cut."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from tablevault.builders.context import CallError
from tablevault.builders.spec import Setup
from tablevault.errors import warn
from tablevault.models import refusals
from tablevault.models.asking import ChatCodec, Question, without_markers
from tablevault.models.endpoint import Endpoint
from tablevault.models.prices import Usage, token_count
from tablevault.models.provider import Answer, Json
from tablevault.models.sender import Sender
from tablevault.models.spec import likely_tokens, most_tokens

_CONTEXT_STEP = 256
"""Contexts, and their halves, are nearly always a multiple of this."""
_KEPT_TOKENS = 4
"""A prompt that is cut to half the context keeps up to this many more."""
_TEMPLATE_TOKENS = 128
"""Room for what a chat template adds."""
_OLLAMA_REMEDY = "Shorten it, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH."


class ChatCaller:
    """Asks the questions of one builder. The sample of a `setup` shows what its prompts share."""

    def __init__(self, codec: ChatCodec, sender: Sender, setup: Setup | None = None) -> None:
        self.codec, self._sender, self._unsampled = codec, sender, setup
        spec = codec.spec
        is_hosted = spec.address.is_official and spec.provider != "ollama"
        self._overflow = None if is_hosted else _OverflowCheck(sender.endpoint, spec.model_name)
        self._keeps_to_schemas = is_hosted and spec.provider in ("openai", "anthropic")

    async def ask(self, **arguments: Any) -> Any:
        if self._unsampled:
            self.codec, self._unsampled = self.codec.sharing(self._unsampled.sample()), None
        codec = self.codec
        if "files" in arguments:  # reading a document would hold up the other calls
            question = await asyncio.to_thread(codec.question, arguments)
        else:
            question = codec.question(arguments)
        try:
            answer, _ = await self.answer(question)
            try:
                return codec.cell(answer, question)
            except CallError:
                self.after_invalid(answer.text)
                raise
        except CallError as error:
            if error.then != "wait":
                refusals.record_error_group(error)
            raise

    async def answer(self, question: Question) -> tuple[Answer, Json]:
        """Send one request, and record it with its reply."""
        codec = self.codec
        request, expected = codec.request(question), 0
        if codec.spec.tokens_per_minute:
            estimate = codec.estimate(question)
            expected = estimate.input_tokens + estimate.output_tokens
        codec.record_question(question)
        send = partial(codec.provider.send, request=request)
        try:
            reply = await self._sender.send(send, expected, fills_cache=codec.shared is not None)
        except refusals.Refusal as refusal:
            if isinstance(refusal, refusals.MarkerRefusal) and codec.sends_markers:
                self.codec = without_markers(self.codec)
            elif not (isinstance(refusal, refusals.FormatRefusal) and codec.may_adapt and codec.sends_schema):
                raise
            elif self.codec.structure != "prompt":  # another call may have been first
                self.codec = self.codec.but(structure="prompt")
                warn(
                    f"{codec.spec.model} refused the labels or the schema as structured output, so they "
                    "go in the system message. Each answer is still checked."
                )
            raise CallError(str(refusal), "wait") from None  # it cost nothing, so it uses no retry
        answer = codec.record_reply(reply, question)
        self._sender.used(answer.usage, expected)
        if self._overflow and answer.usage:
            await self._overflow.check(codec.text_messages(question), reply, answer.usage)
        return answer, reply

    def after_invalid(self, text: str | CallError) -> None:
        """A server that ignores the schema in a request gets it in the system message too."""
        codec = self.codec
        was_ignored = isinstance(text, str) and bool(text.strip()) and codec.sends_schema
        if was_ignored and codec.may_adapt and not self._keeps_to_schemas and codec.structure == "native":
            self.codec = codec.but(structure="both")


class _OverflowCheck:
    """Notices when a server dropped part of a prompt to fit its context. Threads may share it.

    Ollama does so in three ways: it cuts the prompt to the context or to half of it, it leaves out earlier
    turns, and it drops the start while it writes a long answer. Only its own API tells the context's size.
    """

    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._endpoint, self._model = endpoint, model
        self._root = endpoint.address.url.removesuffix("/v1")
        self._context: int | None = None

    async def check(self, messages: list[Json], reply: Json, usage: Usage) -> None:
        """Raises `RowError` if the model did not have all of `messages` before it."""
        text = "\n".join(message["content"] for message in messages)
        is_round = usage.input >= _CONTEXT_STEP and usage.input % _CONTEXT_STEP <= _KEPT_TOKENS
        is_short = is_round and usage.input < len(text.split())  # a word takes at least one token
        if self._endpoint.address.provider != "ollama" and reply.get("system_fingerprint") != "fp_ollama":
            if is_short:
                raise _overflow_error(text, usage, None, "Shorten it, or give the server a larger context.")
            return
        most, total = most_tokens(text) + _TEMPLATE_TOKENS, usage.input + usage.output
        if most + usage.output <= (self._context or _CONTEXT_STEP):
            return
        if self._context is None or total > self._context:  # it may have been raised
            self._context = await asyncio.to_thread(self._read_context)
        context = self._context
        if is_short or (context and usage.input >= context):
            raise _overflow_error(text, usage, context)
        if context and total > context:
            why = f"the prompt and the answer took {total:,} tokens, and the context holds {context:,}"
            effect = "so the start of the prompt was dropped on the way"
            raise refusals.RowError(f"{why}, {effect}. {_OLLAMA_REMEDY}")
        has_turns = any(message["role"] == "assistant" for message in messages)
        is_doubtful = is_round or has_turns or 2 * usage.input < likely_tokens(text)
        if is_doubtful and most > (context or 0):
            fits = await self._fits(messages)
            if fits is False or (fits is None and is_round and 5 * usage.input < 4 * likely_tokens(text)):
                raise _overflow_error(text, usage, context)

    def _read_context(self) -> int | None:
        names = (self._model.lower(), f"{self._model.lower()}:latest")
        with suppress(refusals.Refusal, LookupError, TypeError):
            for each in self._endpoint.get(f"{self._root}/api/ps")["models"]:
                if str(each["name"]).lower() in names:
                    return token_count(each, "context_length")
        return None

    async def _fits(self, messages: list[Json]) -> bool | None:
        """Ask for one token, in a request that may not be cut. None where Ollama's API cannot be reached."""
        body: Json = {"model": self._model, "messages": messages, "options": {"num_predict": 1}}
        body |= {"stream": False, "truncate": False, "shift": False}
        try:
            self._endpoint.parse(await self._endpoint.exchange(f"{self._root}/api/chat", body))
        except refusals.RowRefusal:
            return False
        except refusals.Refusal as refusal:
            if self._context and refusal.is_transient:  # the API is there, and only failed this time
                raise CallError(f"it is not known whether the prompt fitted: {refusal}") from None
            return None
        return True


def _overflow_error(text: str, usage: Usage, context: int | None, remedy: str = _OLLAMA_REMEDY) -> CallError:
    size = f"of {context:,} tokens" if context else f"of about {usage.input:,} tokens"
    return refusals.RowError(
        f"the prompt does not fit the model's context {size}: the server dropped part of it, and read "
        f"{usage.input:,} tokens of its {len(text):,} characters. {remedy}"
    )
