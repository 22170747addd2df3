"""Ask a model until it gives a valid answer, and run the tools that it calls. Each of those is a step."""

import asyncio
import copy
import inspect
import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, repeat
from typing import Annotated, Any

import msgspec
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model

from tablevault.builders.attempt import fault_of
from tablevault.builders.context import CallError, record_detail
from tablevault.builders.functions.validating import problems_of
from tablevault.builders.loop import Loop
from tablevault.builders.spec import Setup
from tablevault.builders.steps import PendingStep, function_step, name_of_function
from tablevault.builders.this_row import required_parameters
from tablevault.errors import counted
from tablevault.models.asking import ChatCodec, Question, rejection
from tablevault.models.chat_caller import ChatCaller
from tablevault.models.local_chat import LocalChat
from tablevault.models.provider import Answer, CalledATool, Json, ToolUse, text_of
from tablevault.models.refusals import RowError
from tablevault.models.sender import Sender, with_retries
from tablevault.models.spec import ModelSpec, sendable
from tablevault.values import hashing, tagged
from tablevault.values.plain import plain
from tablevault.values.text import as_json, shorten

Validators = Sequence[tuple[Callable[..., Any], Sequence[str]]]
"""Functions of an answer, each with the names of the row's cells that it takes too."""
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises `ValueError` for a function whose signature gives no schema."""
        self.function, self.name = function, name_of_function(function)
        if not callable(function) or not _TOOL_NAME.fullmatch(self.name):
            shown = shorten(function)
            raise ValueError(f"a tool is a function with a name of plain letters, and not {shown}")
        try:
            parameters = _argument_fields(function)
            self._names = {f"field{at}": name for at, name in enumerate(parameters)}
            fields = {field: parameters[name] for field, name in self._names.items()}
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._arguments.model_json_schema()
        except (TypeError, ValueError, NameError, PydanticUserError) as error:
            why = str(error).partition("\n")[0]
            raise ValueError(f"the tool {self.name} has no usable signature: {why}") from None
        described = inspect.getdoc(function.func if isinstance(function, partial) else function) or self.name
        self.definition = {"name": self.name, "description": described, "parameters": schema}

    def run(self, text: str) -> tuple[str, bool]:
        """The result of a call with these arguments as the model is shown it, and whether it is an error."""
        try:
            given = self._arguments.model_validate_json(text or "{}")
        except ValidationError as error:
            return f"Error: the arguments do not fit: {problems_of(error)}", True
        values = {self._names[field]: value for field, value in given if field in given.model_fields_set}

        def work() -> dict[str, Any]:
            return {"result": plain(_awaited(self.function(**values)))}

        try:
            result = function_step(self.function, work, json.loads(text or "{}"))["result"]
        except Exception as error:  # the step is on record as failed, so the row's next try runs it again
            if isinstance(error, CallError) and error.then in ("fail_run", "pause"):
                raise
            return f"Error: {fault_of(error).message}", True
        shown = result if isinstance(result, str) else json.dumps(as_json(result), ensure_ascii=False)
        return sendable(shown), False


def _argument_fields(function: Callable[..., Any]) -> dict[str, Any]:
    """A field for each parameter. Its name is only an alias, since Pydantic keeps some names for itself."""
    fields: dict[str, Any] = {}
    for name, each in inspect.signature(function, eval_str=True).parameters.items():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f'a model gives each argument by its own name, and "{name}" has none')
        if name not in getattr(function, "keywords", ()):  # what a partial has bound is not the model's
            kind = Any if each.annotation is each.empty else each.annotation
            default = ... if each.default is each.empty else each.default
            fields[name] = Annotated[kind, Field(alias=name)], default
    return fields


def tools_by_name(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise ValueError(f'two tools have the name "{tool.name}"')
    return tools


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
        self.conversations: dict[Any, Conversation] = {}
        """For `ask`, by its fields."""
        setup.cleanup.callback(self._setup.cleanup.close)
        setup.cleanup.callback(self.loop.close)

    def channel(self, spec: ModelSpec) -> Sender | LocalChat:
        """Specs that reach one model in the same way share its connections, or its loaded weights."""
        fields = ("model", "base_url", "nthreads", "retries", *ModelSpec.neutral_fields)
        key = repr([getattr(spec, name) for name in fields])
        if key not in self._channels:
            self._channels[key] = (LocalChat if spec.is_local else Sender)(spec, self._setup)
        return self._channels[key]


class Conversation:
    """One way of asking, with its model, form of answer and tools. Threads may share it."""

    def __init__(
        self, codec: ChatCodec, models: Models, tools: Mapping[str, Tool], checks: Validators, most_turns: int
    ) -> None:
        spec, channel = codec.spec, models.channel(codec.spec)
        self._codec = codec = codec.but(tools=[each.definition for each in tools.values()])
        if tools and spec.is_local:  # llama.cpp takes no schema beside tools
            self._codec = codec.but(structure="prompt")
        self._loop, self._tools, self._validators, self._most_turns = models.loop, tools, checks, most_turns
        self._model = ChatCaller(codec, channel) if isinstance(channel, Sender) else channel
        self._fingerprint = hashing.digest(plain([spec.fingerprint(), codec.tools]))
        self._sample: list[Mapping[str, Any]] = []

    async def answer(
        self, arguments: Mapping[str, Any], cells: Mapping[str, Any], own: Validators = (), *, blocks: bool
    ) -> Any:
        """`own` are further validators, for this answer alone. Raises `CallError`.

        With `blocks` the coroutine is never suspended, so plain code can drive it.
        """

        async def off_the_loop(work: Callable[..., Any], *given: Any) -> Any:
            return work(*given) if blocks else await asyncio.to_thread(work, *given)

        codec, validators = self._codec, [*self._validators, *own]
        if "files" in arguments:
            question = await off_the_loop(codec.question, arguments)
        else:
            question = codec.question(arguments)
        self._learn_shared_start(arguments)
        later, rejected, turns, retries = list(question.later), list[Json](), 0, codec.spec.retries
        while True:
            turn, is_new = await self._turn(question.but(later=[*later, *rejected]), blocks)
            if turn.uses:
                if (turns := turns + 1) >= self._most_turns:
                    limit = counted(self._most_turns, "turn")
                    raise RowError(f"the model still called tools after {limit}; raise max_turns")
                results: list[Any] = [(use.id, *await off_the_loop(self._use, use)) for use in turn.uses]
                later += [*rejected, *turn.messages, *codec.provider.tool_results(results)]
                rejected = []
                continue
            answer, why = Answer(None, None, turn.text, "" if turn.has_reasoned else None), ""
            try:
                value = codec.value(answer, question)
            except CallError as error:
                why = str(error)
                if isinstance(self._model, ChatCaller):
                    self._model.after_invalid(turn.text)
            else:
                if validators:
                    why = await off_the_loop(why_rejected, validators, codec.bare(value), cells)
                if not why:
                    return value
            # A rejection that is replayed uses no retry, so a row that failed gets new tries next time.
            if is_new and (retries := retries - 1) < 0:
                raise RowError(why)
            rejected = rejection(turn.text, why)

    def _learn_shared_start(self, arguments: Mapping[str, Any]) -> None:
        """For the prompt cache: what the first two questions share, the rest are likely to."""
        if isinstance(self._model, ChatCaller) and len(self._sample) < 2 and arguments not in self._sample:
            self._sample.append(arguments)
            # Until there is a second, take it that only the prompt and the files differ.
            other = self._sample[0] if len(self._sample) > 1 else {**arguments, "prompt": "", "files": []}
            self._model.codec = self._model.codec.sharing([arguments, other])

    def _use(self, use: ToolUse) -> tuple[str, bool]:
        if use.name not in self._tools:
            return f'Error: there is no tool "{use.name}". The tools are {", ".join(self._tools)}.', True
        return self._tools[use.name].run(use.arguments)

    async def _turn(self, question: Question, blocks: bool) -> tuple[Turn, bool]:
        """The model's next turn, and whether it was asked for just now and not replayed."""
        files = [each.summary() for each in question.files]
        what = [self._fingerprint, question.system, question.prompt, files, question.later_text]
        first = PendingStep(what)
        if first.found:
            return msgspec.convert(tagged.decode(first.found.value), Turn), False
        spec, estimate = self._codec.spec, None
        if first.log.is_capped() and not spec.is_free():
            if why := spec.unpriced():
                first.log.refuse(f"max_cost cannot be enforced: {why}", for_cost=True)
            estimate = self._codec.estimate(question)
        tries, release = chain([first], map(PendingStep, repeat(what))), first.hold()

        async def ask() -> Any:
            send = partial(self._request, question)
            try:
                return await with_retries(lambda: next(tries).run_async(send, {}, estimate), spec.retries)
            finally:
                release()

        found = self._loop.awaited(ask()) if blocks else await self._loop.awaited_apart(ask())
        return msgspec.convert(found, Turn), True

    async def _request(self, question: Question) -> Json:
        """Gives the fields of a `Turn`."""
        if isinstance(self._model, ChatCaller):
            answer, reply = await self._model.answer(question)
        else:
            answer, reply = await asyncio.to_thread(self._model.answer, self._codec, question)
        if question.later:
            last = question.later[-1]
            record_detail(prompt=text_of(last["content"]) if last.get("role") == "user" else None)
        error = answer.text if isinstance(answer.text, CallError) else None
        if self._tools and (error is None or error.then == "retry" or isinstance(error, CalledATool)):
            with suppress(AttributeError, LookupError, TypeError, msgspec.ValidationError):
                uses, messages = self._codec.provider.tool_uses(reply)
                if found := msgspec.to_builtins(uses):
                    msgspec.convert(found, list[ToolUse])  # raises if the server garbled a field
                    return {"uses": found, "messages": messages}
        if error:
            raise error
        return {"text": answer.text} | ({} if answer.reasoning is None else {"has_reasoned": True})


def checked_validators(functions: Iterable[Callable[..., Any]], cells: Collection[str]) -> Validators:
    """Raises `ValueError` if one needs a cell that the row does not have."""
    validators = []
    for function in functions:
        names = required_parameters(function)[1:]
        if missing := [name for name in names if name not in cells]:
            name = name_of_function(function)
            raise ValueError(f'{name} takes "{missing[0]}", and this row has no such cell')
        validators.append((function, names))
    return validators


def why_rejected(validators: Validators, answer: Any, cells: Mapping[str, Any]) -> str:
    """Empty if every validator accepts the answer."""
    for function, names in validators:
        try:
            result = _awaited(function(copy.deepcopy(answer), **{name: cells[name] for name in names}))
        except CallError:
            raise
        except Exception as error:
            is_meant = isinstance(error, ValueError | AssertionError) and str(error)
            return str(error) if is_meant else fault_of(error).message
        if result is False and answer is not False:  # written as a test, and not to raise
            return f"it does not pass the check {name_of_function(function)}"
    return ""


def _awaited(result: Any) -> Any:
    """What a validator or a tool gives, whether it is a plain function or an `async def`."""
    with closing(Loop()) as loop:
        return loop.awaited(result)
