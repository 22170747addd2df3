"""Ask a chat model directly, and learn on the way how its server can be told the labels or the schema."""

from dataclasses import replace
from typing import Any

from tablevault.builders.context import CallError
from tablevault.errors import warn
from tablevault.models.overflow import OverflowCheck
from tablevault.models.question import ChatCodec, Question
from tablevault.models.refusals import FormatRefusal, record_error_group
from tablevault.models.sender import Sender
from tablevault.models.services import Structure


class ChatCaller:
    """Threads may share it."""

    def __init__(self, codec: ChatCodec, sender: Sender, *, may_adapt: bool) -> None:
        self._codec, self._sender, self._may_adapt = codec, sender, may_adapt
        spec = codec.spec
        is_hosted = spec.address.is_official and spec.provider != "ollama"
        self._overflow = None if is_hosted else OverflowCheck(sender.endpoint, spec.model_name)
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
