"""Ask a model until it gives a valid answer. Each turn, and each tool that it calls, is a step."""

import asyncio
import copy
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import msgspec

from tablevault.builders.attempt import fault_of
from tablevault.builders.context import CallError, record_detail
from tablevault.builders.loop import Loop
from tablevault.builders.spec import Setup
from tablevault.builders.steps import PendingStep, name_of_function
from tablevault.builders.this_row import required_parameters
from tablevault.models.asking import ChatCodec, Question, rejection
from tablevault.models.chat_caller import ChatCaller
from tablevault.models.local import ModelLocation
from tablevault.models.local_chat import LocalChat
from tablevault.models.provider import Answer, CalledATool, Json, ToolUse
from tablevault.models.refusals import RowError
from tablevault.models.sender import Sender, with_retries
from tablevault.models.spec import ModelSpec
from tablevault.models.tools import Tool
from tablevault.values import hashing, tagged
from tablevault.values.plain import plain
from tablevault.values.wording import counted

Validator = tuple[Callable[..., Any], Sequence[str]]
"""A function of an answer, and the names of the row's cells that it takes too."""


class Turn(msgspec.Struct, omit_defaults=True):
    """What is recorded as a turn's result: the model's text, or the tools that it called."""

    text: str = ""
    has_reasoned: bool = False
    uses: list[ToolUse] = []
    messages: list[Json] = []


class Models:
    """The connections and the models that one builder's steps share. Their requests run on one loop."""

    def __init__(self, setup: Setup) -> None:
        self._setup = Setup({}, setup.working_directory)
        self.loop, self.lock = Loop(), threading.Lock()
        self._channels: dict[str, Sender | LocalChat] = {}
        self.conversations: dict[Any, Any] = {}
        """For `ask`, by its fields."""
        setup.cleanup.callback(self._setup.cleanup.close)
        setup.cleanup.callback(self.loop.close)

    def channel(self, spec: ModelSpec) -> Sender | LocalChat:
        way = repr([getattr(spec, name) for name in (*_OF_THE_CONNECTION, *ModelSpec.neutral_fields)])
        if way not in self._channels:
            if spec.is_local:
                self._channels[way] = local = LocalChat(
                    ModelLocation(spec.model_name, None, self._setup.working_directory)
                )
                self._setup.cleanup.callback(local.close)
            else:
                self._channels[way] = Sender(spec, self._setup)
        return self._channels[way]


_OF_THE_CONNECTION = ("model", "base_url", "nthreads", "retries")


class Conversation:
    """One way of asking, with its model, form of answer and tools. Threads may share it."""

    def __init__(
        self, codec: ChatCodec, models: Models, tools: Mapping[str, Tool], *, may_adapt: bool
    ) -> None:
        spec = codec.spec
        self._codec = codec = replace(codec, tools=[each.definition for each in tools.values()])
        if tools and spec.is_local:  # llama.cpp takes no schema beside tools
            self._codec = replace(codec, structure="prompt")
        self._loop, self._tools, self._channel = models.loop, tools, models.channel(spec)
        self._caller = (
            None
            if isinstance(self._channel, LocalChat)
            else ChatCaller(codec, self._channel, None, may_adapt=may_adapt)
        )
        self._basis = hashing.digest(plain([spec.fingerprint(), codec.tools]))
        self._sample: list[Mapping[str, Any]] = []

    async def answer(
        self,
        arguments: Mapping[str, Any],
        validators: Sequence[Validator],
        cells: Mapping[str, Any],
        most_turns: int,
        *,
        blocks: bool,
    ) -> Any:
        """With `blocks` it is never suspended, so plain code can drive it. Raises `CallError`."""

        async def aside(work: Callable[[], Any]) -> Any:
            return work() if blocks else await asyncio.to_thread(work)

        codec = self._codec
        question = (
            await aside(partial(codec.question, arguments))
            if "files" in arguments
            else codec.question(arguments)
        )
        self._learn_shared_start(arguments)
        later, rejected, turns, retries = list(question.later), list[Json](), 1, codec.spec.retries
        while True:
            turn, is_new = await self._turn(
                replace(question, later=[*later, *rejected]) if later or rejected else question, blocks
            )
            if turn.uses:
                if (turns := turns + 1) > most_turns:
                    raise RowError(
                        f"the model still called tools after {counted(most_turns, 'turn')}; raise max_turns"
                    )
                results: list[Any] = [(use.id, *await aside(partial(self._use, use))) for use in turn.uses]
                later, rejected = (
                    [*later, *rejected, *turn.messages, *codec.provider.tool_results(results)],
                    [],
                )
                continue
            try:
                value = codec.value(
                    Answer(None, None, turn.text, "" if turn.has_reasoned else None), question
                )
            except CallError as error:
                why = str(error)
                if self._caller:
                    self._caller.after_invalid(turn.text)
            else:
                if (
                    not validators
                    or (why := await aside(partial(why_rejected, validators, codec.bare(value), cells))) == ""
                ):
                    return value
            # A rejection that is replayed uses no retry, so a row that failed gets new tries next time.
            if is_new and (retries := retries - 1) < 0:
                raise RowError(why)
            rejected = rejection(turn.text, why)

    def _learn_shared_start(self, arguments: Mapping[str, Any]) -> None:
        """For the prompt cache: what the first two questions share, the rest are likely to."""
        if self._caller and len(self._sample) < 2 and arguments not in self._sample:
            self._sample.append(arguments)
            if len(self._sample) > 1:
                self._caller.codec = self._caller.codec.sharing(self._sample)

    def _use(self, use: ToolUse) -> tuple[str, bool]:
        if use.name not in self._tools:
            return f'Error: there is no tool "{use.name}". The tools are {", ".join(self._tools)}.', True
        return self._tools[use.name].run(use.arguments)

    async def _turn(self, question: Question, blocks: bool) -> tuple[Turn, bool]:
        """And whether it was made just now."""
        files = [each.summary() for each in question.files]
        what = [self._basis, question.system, question.prompt, files, question.later_text]
        first = PendingStep(what)
        if first.found:
            return msgspec.convert(tagged.decode(first.found.value), Turn), False
        spec, estimate = self._codec.spec, None
        if first.log.is_capped() and not spec.is_free():
            if why := spec.unpriced():
                first.log.refuse(f"max_cost cannot be enforced: {why}", for_cost=True)
            estimate = self._codec.estimate(question)
        tries, release = chain([first], map(PendingStep, repeat(what))), first.hold()

        async def made() -> Any:
            try:
                return await with_retries(
                    lambda: next(tries).run_async(partial(self._request, question), estimate=estimate),
                    spec.retries,
                )
            finally:
                release()

        found = self._loop.awaited(made()) if blocks else await self._loop.awaited_apart(made())
        return msgspec.convert(found, Turn), True

    async def _request(self, question: Question) -> Json:
        if self._caller:
            answer, reply = await self._caller.answer(question)
        else:
            assert isinstance(self._channel, LocalChat)
            answer, reply = await asyncio.to_thread(self._channel.answer, self._codec, question)
        if question.later:
            last = question.later[-1]
            record_detail(
                prompt=last["content"]
                if last.get("role") == "user" and isinstance(last["content"], str)
                else None
            )
        error = answer.text if isinstance(answer.text, CallError) else None
        if self._tools and (error is None or error.then == "retry" or isinstance(error, CalledATool)):
            with suppress(AttributeError, LookupError, TypeError, msgspec.ValidationError):
                uses, messages = self._codec.provider.tool_uses(reply)
                if found := msgspec.to_builtins(msgspec.convert(msgspec.to_builtins(uses), list[ToolUse])):
                    return {"uses": found, "messages": messages}
        if error:
            raise error
        return {"text": answer.text} | ({} if answer.reasoning is None else {"has_reasoned": True})


def checked_validator(function: Callable[..., Any], cells: Collection[str]) -> Validator:
    """Raises `ValueError` if it needs a cell that the row does not have."""
    names = required_parameters(function)[1:]
    for name in names:
        if name not in cells:
            raise ValueError(f'{name_of_function(function)} takes "{name}", and this row has no such cell')
    return function, names


def why_rejected(validators: Sequence[Validator], answer: Any, cells: Mapping[str, Any]) -> str:
    """Why the answer is rejected, or nothing."""
    for function, names in validators:
        try:
            with closing(Loop()) as loop:
                result = loop.awaited(
                    function(copy.deepcopy(answer), **{name: cells[name] for name in names})
                )
        except CallError:
            raise
        except Exception as error:
            is_meant = isinstance(error, ValueError | AssertionError) and str(error)
            return str(error) if is_meant else fault_of(error).message
        if result is False and answer is not False:  # written as a test, and not to raise
            return f"it does not pass the check {name_of_function(function)}"
    return ""
