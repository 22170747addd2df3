"""Turn a model's text into a value, if it is a valid one. A server may ignore the schema that it is sent."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from tablevault.builders.context import CallError
from tablevault.models import schemas
from tablevault.models.conform import Conformer
from tablevault.models.schemas import ANSWER, Schema
from tablevault.values.text import shorten

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_EACH_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_AFTER_PROSE = re.compile(r"\A(?:[^\[{]*[:\n])? *([\[{].*[\]}])", re.DOTALL)
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_AROUND_A_LABEL = " \t\r\n.\"'`*"


class AnswerFormat:
    """The answers that a JSON Schema allows."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._root = schemas.unfolded(schema)
        self.sent = schemas.as_object(schema)
        """The schema that the model is asked to follow."""

    @property
    def properties(self) -> dict[str, Any]:
        return dict(self._root.get("properties", {})) if schemas.is_object(self._root) else {}

    def instruction(self, as_json: bool) -> str:
        """What the system message says where the request's own field cannot say it."""
        schema = json.dumps(self.sent, ensure_ascii=False)
        return f"Answer with only a JSON object that fits this schema: {schema}"

    def written(self, value: Any, as_json: bool) -> str:
        """A valid answer as the model should write it."""
        return json.dumps(value if schemas.is_object(self._root) else {ANSWER: value}, ensure_ascii=False)

    @cached_property
    def has_nested_types(self) -> bool:
        """Whether `typed` may change an answer that was only typed at its top level."""
        tops = {id(self._root), *(id(part) for part in self.properties.values())}
        return any(
            "$ref" in part
            or (part is not self._root and "properties" in part)
            or (id(part) not in tops and bool(schemas.types_of(part) & {"number", "integer"}))
            for part in schemas.parts(self._root)
        )

    def typed(self, value: Any) -> Any:
        return Conformer(self._schema, self._validator).conform(value, self._root)

    @cached_property
    def _validator(self) -> Any:
        return schemas.validator_of(self._schema)

    def read(self, text: str) -> Any:
        """Raises `CallError` for an answer that does not fit."""
        from jsonschema.exceptions import best_match

        try:
            value = _parsed(text)
        except (ValueError, RecursionError):
            raise CallError(f"the answer is not JSON: {shorten(text, 200)}") from None
        if not schemas.is_object(self._root):
            value = _unwrapped(value)
        errors = list(self._validator.iter_errors(value))
        if errors and _drop_nulls(value, errors):
            errors = list(self._validator.iter_errors(value))
        if errors:
            error = best_match(errors)
            raise CallError(f"the answer does not fit the schema at {error.json_path}: {error.message[:300]}")
        return self.typed(value)


class Choice(AnswerFormat):
    """One of a list of labels."""

    def __init__(self, choices: Sequence[Any]) -> None:
        kinds = list(dict.fromkeys(_JSON_TYPES[type(each)] for each in choices))
        super().__init__({"type": kinds[0] if len(kinds) == 1 else kinds, "enum": list(choices)})
        self._choices = choices

    def instruction(self, as_json: bool) -> str:
        labels = json.dumps(list(self._choices), ensure_ascii=False)
        if as_json:
            return f'Answer with only the JSON object {{"{ANSWER}": LABEL}}, where LABEL is one of: {labels}'
        return f"Answer with exactly one of these labels, and nothing else: {labels}"

    def written(self, value: Any, as_json: bool) -> str:
        if as_json:
            return super().written(value, as_json)
        return value if isinstance(value, str) else json.dumps(value)

    def read(self, text: str) -> Any:
        """A bare label counts too, in any letter case, as long as only one choice can be meant."""
        if (bare := text.strip()) in self._choices:
            return bare
        try:
            # Compare a number with a text label as it was written: 1.10 is not "1.1".
            value, written = _unwrapped(_parsed(text)), _unwrapped(_parsed(text, str))
        except (ValueError, RecursionError):
            value = written = bare
        for each in self._choices:
            if each == value and isinstance(each, bool) == isinstance(value, bool):
                return each
        near = [each for each in self._choices if _folded(each) == _folded(written)]
        if len(near) != 1 or value is None:
            raise CallError(
                f"the answer {shorten(written, 200)} is not in choices {shorten(self._choices, 200)}"
            )
        return near[0]


def _folded(label: Any) -> str:
    text = str(label)
    # A leading point is part of a number.
    return text.rstrip(_AROUND_A_LABEL).lstrip(_AROUND_A_LABEL.replace(".", "")).casefold()


def _parsed(text: str, fraction: Callable[[str], Any] | None = None) -> Any:
    """The JSON that the text is, or else the one piece of JSON that its prose surrounds."""
    searches = (_FENCED, _EACH_FENCED, _AFTER_PROSE)
    for pieces in chain([[text]], (search.findall(text) for search in searches)):
        values = []
        for piece in pieces:
            with suppress(ValueError):
                values.append(json.loads(piece, parse_constant=_finite, parse_float=fraction or _finite))
        if any(each != values[0] for each in values):
            break  # there is no telling which is meant
        if values:
            return values[0]
    raise ValueError("it holds no JSON")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _unwrapped(value: Any) -> Any:
    return value[ANSWER] if isinstance(value, dict) and list(value) == [ANSWER] else value


def _drop_nulls(value: Any, errors: Iterable[Any]) -> bool:
    """Strict mode writes null for a property that it leaves out. `required` still catches a needed one."""
    paths = {tuple(error.absolute_path) for error in _with_causes(errors) if error.instance is None}
    paths = {path for path in paths if path and isinstance(path[-1], str)}
    for *steps, name in paths:
        holder = value
        for step in steps:
            holder = holder[step]
        del holder[name]
    return bool(paths)


def _with_causes(errors: Iterable[Any]) -> Iterator[Any]:
    for error in errors:
        yield error
        yield from _with_causes(error.context)
