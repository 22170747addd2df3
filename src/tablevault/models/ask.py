"""`ask`: a model call inside a function, recorded as steps of that function's call."""

import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from pydantic import ValidationError

from tablevault.builders.context import CURRENT, CallContext, CallError
from tablevault.builders.functions.validating import problems_of
from tablevault.builders.spec import Estimate
from tablevault.builders.steps import NOT_ON_RAY, unrecorded
from tablevault.errors import ArgumentError
from tablevault.models.chat import LLMBuilder
from tablevault.models.conversation import Conversation, Models, Tool, checked_validators, tools_by_name
from tablevault.models.fields import AskFields, as_builder_fields, check_fields
from tablevault.models.spec import sendable
from tablevault.values.text import shorten

Prompt = str | Sequence[Mapping[str, str]]
_MOST_KEPT = 256
_ROLES = ("system", "user", "assistant")
_LOCK = threading.Lock()
_FIELDS = frozenset(AskFields.__annotations__)


def ask(prompt: Prompt, **fields: Unpack[AskFields]) -> Any:
    """Ask a chat model, and give what `llm` would put in the cell.

    `prompt` is text or a list of `{role, content}`, and is sent as it is. Inside a builder's function each
    turn and tool call is recorded before it counts, and is replayed while its request is the same. Outside a
    run this just makes the call. Raises `CallError` in a run, and `ExecutionError` outside one.
    """
    try:
        _ask(prompt, dict(fields), blocks=True).send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("a blocking ask is never suspended")


async def ask_async(prompt: Prompt, **fields: Unpack[AskFields]) -> Any:
    """As `ask`, for an `async def` function."""
    return await _ask(prompt, dict(fields), blocks=False)


def estimate(prompts: Iterable[Prompt], **fields: Unpack[AskFields]) -> list[Estimate]:
    """What `ask` is expected to use for each prompt, found without sending it."""
    given = dict[str, Any](fields)
    system, files = given.pop("system", None), given.pop("files", None)
    spec = _checked(given)[0]
    return [spec.estimate(_arguments(each, system, files)) for each in prompts]


async def _ask(prompt: Prompt, fields: dict[str, Any], *, blocks: bool) -> Any:
    if (context := CURRENT.get()) is None:
        with unrecorded():
            return await _ask(prompt, fields, blocks=blocks)
    arguments = _arguments(prompt, fields.pop("system", None), fields.pop("files", None))
    given = fields.pop("validate", None) or []
    conversation = _conversation(context, fields)
    try:
        own = checked_validators(given if isinstance(given, list | tuple) else [given], context.arguments)
    except ValueError as error:
        raise ArgumentError(f"ask(): validate: {error}") from None
    return await conversation.answer(arguments, context.arguments, own, blocks=blocks)


def _arguments(prompt: Any, system: str | None, files: Any) -> dict[str, Any]:
    """The arguments that a call of `LLMBuilder` would have."""
    arguments: dict[str, Any] = {} if files is None else {"files": files}
    if isinstance(prompt, str):
        return {"prompt": prompt, "system": system or "", **arguments}
    messages = prompt if isinstance(prompt, list | tuple) and all(map(_is_message, prompt)) else []
    said = (each for each in messages if each["role"] != "system")
    turns = [{"role": each["role"], "content": sendable(each["content"])} for each in said]
    if not turns or {turns[0]["role"], turns[-1]["role"]} != {"user"}:
        wanted = "text, or a list of {role, content} with text whose first and last turns are the user's"
        raise ArgumentError(f"ask() takes {wanted}, and not {shorten(prompt)}")
    systems = filter(None, [system, *(each["content"] for each in messages if each["role"] == "system")])
    return {"prompt": turns[0]["content"], "system": "\n\n".join(systems), "later": turns[1:], **arguments}


def _is_message(each: Any) -> bool:
    return isinstance(each, Mapping) and each.get("role") in _ROLES and isinstance(each.get("content"), str)


def _conversation(context: CallContext, fields: dict[str, Any]) -> Conversation:
    """Checking the fields takes as long as a request, so the result is kept."""
    if context.setup is None or context.log is None:
        raise CallError(NOT_ON_RAY, "fail_run")
    with _LOCK:
        models: Models = context.setup.models or Models(context.setup)
        context.setup.models = models
    if found := models.conversations.get(key := _frozen(fields)):
        return found
    spec, tools, checks = _checked(fields)
    with models.lock:
        if len(models.conversations) >= _MOST_KEPT:
            models.conversations.clear()
        made = Conversation(spec.direct_codec, models, tools, [(each, ()) for each in checks], spec.max_turns)
        return models.conversations.setdefault(key, made)


def _checked(fields: dict[str, Any]) -> tuple[LLMBuilder, Mapping[str, Tool], list[Any]]:
    check_fields("ask", _FIELDS, fields)
    given = as_builder_fields("ask", fields, lambda value: value)
    functions, checks = given.pop("tools", ()), given.pop("validate", ())
    try:
        # No property of an answer has this column's name, so the answer is never wrapped in it.
        spec = LLMBuilder.without_table({"changed_columns": "\0", "prompt": "", **given})
        return spec, tools_by_name(functions), checks
    except ValidationError as error:
        raise ArgumentError(f"ask(): {problems_of(error)}") from None
    except ValueError as error:
        raise ArgumentError(f"ask(): {error}") from None


def _frozen(value: Any) -> Any:
    """A dictionary key, which is equal for fields that mean the same."""
    if isinstance(value, dict):
        return tuple([(name, _frozen(each)) for name, each in value.items()])
    if isinstance(value, list | tuple):
        return type(value), *map(_frozen, value)
    return (type(value), value) if isinstance(value, Hashable) else object()
