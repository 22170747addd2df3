"""What the recipes share: their fields, the room in a request, and asking several at once."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import zip_longest
from typing import Any

from tablevault import ArgumentError, Recipe, ask, call, llm
from tablevault.builders.functions.documents import split_text
from tablevault.plugins import CallError, Estimate, estimate

Fields = Mapping[str, Any]
AskAll = Callable[..., list[Any]]

_BYTES_PER_TOKEN = 3
"""English has over 4, so this leaves room for numbers, code and other languages."""
_WITH_UNKNOWN_CONTEXT = 2000
_LEAST_ROOM = 120
_IN_FLIGHT = 8
_OPTIONS = ("description", "dtypes", "nthreads", "cache", "when", "keep_answers", "dependencies")
_ONLY_FOR_LLM = ("files", "cascade", "provider_batch", "max_batch_requests", "max_batch_bytes")


def recipe(name: str, function: Any, own: Fields, given: dict[str, Any], *refused: str) -> Recipe:
    """A call of `function` with its `own` arguments and `llm`'s fields. Raises `ArgumentError`.

    The argument `revision` stands for the recipes' code in call keys. Raise it when their results change.
    """
    for field in (*_ONLY_FOR_LLM, *refused):
        if given.get(field) is not None:
            raise ArgumentError(f'{name}() does not take "{field}".')
    own = {**own, "max_input_tokens": given.pop("max_input_tokens", None), "revision": 1}
    for field in ("max_input_tokens", "count"):
        if (number := own.get(field)) is not None and (type(number) is not int or number < 1):
            raise ArgumentError(f"{name}(): {field} is a whole number from 1, not {number!r}.")
    if not isinstance(source := next(iter(own.values())), str) or not re.search(r"\{.+\}|<<", source):
        raise ArgumentError(f'{name}() takes a reference, such as "{{text}}", and not the text itself.')
    fields = checked(name, given)
    options = {field: fields.pop(field) for field in _OPTIONS if field in fields}
    # Functions are copied with the code, as arguments are plain data.
    code = {field: list(fields.pop(field)) for field in ("tools", "validate") if field in fields}
    for field, functions in code.items():
        if not all(map(callable, functions)):
            raise ArgumentError(f"{name}(): {field} takes functions, and not their names.")
    fields["cells"] = list(map(_cells_taken, code.get("validate", ()))) or None
    arguments = {field: each for field, each in {**own, **fields}.items() if each is not None}
    texts = [each for each in ("text", "items", "prompt", "system", "cells") if each in arguments]
    made = call(partial(function, **code) if code else function, **arguments)
    return made.options(**{"texts": texts, "nthreads": 4, **options})


def checked(name: str, fields: Fields) -> dict[str, Any]:
    """As `llm` would store them, with a type's JSON Schema in its place and its validators in `validate`."""
    try:
        found = llm("", **fields).fields
    except ArgumentError as error:
        raise ArgumentError(name + str(error).removeprefix("llm")) from None
    return {field: each for field, each in found.items() if field not in ("builder_type", "prompt")}


def _cells_taken(validator: Callable[..., Any]) -> dict[str, str]:
    _, *others = inspect.signature(validator).parameters.values()
    named = (each for each in others if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return {each.name: f"{{{each.name}}}" for each in named if each.default is each.empty}


def for_ask(validate: Any = (), cells: Any = (), revision: int = 1, **fields: Any) -> dict[str, Any]:
    """Each validator is given the row's cells that it takes."""
    bound = [partial(each, **taken or {}) for each, taken in zip_longest(validate, cells)]
    return {**fields, "validate": bound}


def room(instruction: str, fields: Fields, limit: int | None, most: float = float("inf")) -> int:
    """The bytes of text that fit beside the rest of a request.

    With no `limit`, a request takes half of the model's context, or `most` tokens if that is less.
    """
    (fixed,) = estimate([instruction], **fields)
    limit = limit or int(min(most, fixed.context // 2 if fixed.context else _WITH_UNKNOWN_CONTEXT))
    left = limit * _BYTES_PER_TOKEN - fixed.input_tokens * 4  # an estimate has 4 bytes to a token
    if left < _LEAST_ROOM:
        message = f"the prompt, schema and examples leave no room in {limit:,} tokens; raise max_input_tokens"
        raise CallError(message, "fail_row")
    return left


def size(text: str) -> int:
    return len(text.encode(errors="replace"))


def pieces(text: str, most: int, characters: int | None = None) -> Iterator[str]:
    """As `split_text`, with `most` in bytes."""
    characters = characters or most
    for piece in split_text(text, characters):
        yield from [piece] if size(piece) <= most else pieces(piece, most, characters * 2 // 3)


def as_texts(name: str, given: Any) -> list[str]:
    """A cell or a column as a list, with empty text for null. Raises `CallError` for anything else."""
    items = given.tolist() if hasattr(given, "tolist") else given if isinstance(given, list) else [given]
    for item in items:
        if not isinstance(item, str | None):
            message = f"{name}() takes a text or a list of texts, and was given {type(item).__name__}"
            raise CallError(message, "fail_row")
    return [item or "" for item in items]


def at_once(work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """The results in order. After a failure, the items that have not started are dropped."""
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        return list(pool.map(work, items))


def ask_each(prompts: list[str], **fields: Any) -> list[Any]:
    return at_once(partial(ask, **fields), prompts)


def tell_plan(function: Any, usual_answer: Callable[[str], Any]) -> None:
    """Let `plan` run the function with an `ask_all` that sends nothing, and gives the usual answers."""

    def expected_requests(**arguments: Any) -> list[Estimate]:
        def pretend(prompts: list[str], **fields: Any) -> list[Any]:
            found.extend(estimate(prompts, **fields))
            return list(map(usual_answer, prompts))

        found: list[Estimate] = []
        function(**arguments, ask_all=pretend)
        return found

    function.expected_requests = expected_requests
