"""Turn a model's text into a value, if it is a valid one. A server may ignore the schema that it is sent."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from tablevault.builders.context import CallError
from tablevault.models import schemas
from tablevault.models.schemas import ANSWER, Schema
from tablevault.values.text import shorten

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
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
        if not self.properties:
            return _typed(value, self._root)
        listed = {
            name: _typed(value.get(name, part.get("default") if isinstance(part, dict) else None), part)
            for name, part in self.properties.items()
        }
        return listed | {name: item for name, item in value.items() if name not in listed}


class Choice(AnswerFormat):
    """One of a list of labels."""

    def __init__(self, choices: Sequence[Any]) -> None:
        kinds = list(dict.fromkeys(_JSON_TYPES[type(each)] for each in choices))
        super().__init__({"type": kinds[0] if len(kinds) == 1 else kinds, "enum": list(choices)})
        self._choices = choices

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
    fenced = _FENCED.fullmatch(text.strip())
    return json.loads(fenced[1] if fenced else text, parse_constant=_finite, parse_float=fraction or _finite)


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


def _typed(value: Any, schema: Any) -> Any:
    """JSON does not tell 3 from 3.0, but a column that holds both would lose its type."""
    kinds = schemas.types_of(schema) - {"null"}
    if kinds == {"number"} and type(value) is int and abs(value) <= 2**53:
        return float(value)
    return int(value) if kinds == {"integer"} and type(value) is float else value
