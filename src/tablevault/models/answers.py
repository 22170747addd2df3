"""Turn a model's text into a value, if it is a valid one. A server may ignore the schema that it is sent."""

import copy
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from itertools import chain
from operator import getitem
from typing import Any

from pydantic import BaseModel

from tablevault.builders.context import CallError
from tablevault.errors import FieldError, suggest
from tablevault.models import schemas
from tablevault.models.schemas import ANSWER, Schema
from tablevault.values.plain import plain
from tablevault.values.text import as_json, shorten

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_EACH_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_AFTER_PROSE = re.compile(r"\A(?:[^\[{]*[:\n])? *([\[{].*[\]}])", re.DOTALL)
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_AROUND_A_LABEL = " \t\r\n.\"'`*"

# In JSON, the single backslash of LaTeX's \frac or \beta makes a control character of the next letter.
# A tab or a line break is usually meant, so those count only as the start of a command between dollar signs.
_MISREAD_BACKSLASH = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f]\w{0,3}"
    r"|\$[^$\n]*?(\t(heta|imes|ext[a-z]*|au|ilde|frac)|\r(ho|ight[a-z]*|angle)|\n(eq|abla))(?![a-z])(?=[^$]*\$)"
)

_EXACT_IN_A_FLOAT = 2**53
_KINDS = {dict: {"object"}, list: {"array"}, int: {"integer", "number"}, float: {"integer", "number"}}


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
        """An answer in its schema's types at every depth, so that all the rows of a column agree.

        JSON does not tell 3 from 3.0, and a model may order a record's fields as it likes or leave optional
        ones out. A column that held such differences could be stored only as text.
        """
        return self._conform(value, self._root)

    @cached_property
    def _validator(self) -> Any:
        return schemas.validator_of(self._schema)

    def allows(self, value: Any) -> bool:
        """Whether a stored answer fits. A null stands for a property that was left out."""
        errors = list(self._validator.iter_errors(value := copy.deepcopy(value)))
        return not errors or (_drop_nulls(value, errors) and self._validator.is_valid(value))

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

    def _conform(self, value: Any, part: Any, fills: bool = True) -> Any:
        """With `fills`, a record gains the properties that it lacks: their default, or null."""
        if type(value) not in _KINDS:
            return value
        rules = list(self._rules(value, part))
        if type(value) is dict:
            return self._record(value, rules, fills)
        if type(value) is list:
            return [self._conform(each, _item_rule(rules, at), fills) for at, each in enumerate(value)]
        kinds = [schemas.own_types(rule) for rule in rules]
        if any("number" in each for each in kinds):
            return float(value) if abs(value) <= _EXACT_IN_A_FLOAT else value
        return int(value) if any("integer" in each for each in kinds) and value == int(value) else value

    def _record(self, value: dict[str, Any], rules: list[Schema], fills: bool) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for rule in rules:
            for name, part in rule.get("properties", {}).items():
                if name in value:
                    record[name] = self._conform(record.get(name, value[name]), part, fills)
                elif fills and name not in record:
                    default = part.get("default") if isinstance(part, dict) else None
                    # A default is not filled in turn: in a recursive schema that would never end.
                    record[name] = self._conform(default, part, fills=False)
        others = {"allOf": [rule.get("additionalProperties") for rule in rules]}
        rest = {key: self._conform(item, others, fills) for key, item in value.items() if key not in record}
        return record | rest

    def _rules(self, value: Any, part: Any) -> Iterator[Schema]:
        """`part`, with what it refers to and the alternatives that `value` falls under."""
        if not isinstance(part, dict):
            return
        yield part
        inner = list(part.get("allOf", ()))
        if "$ref" in part:
            inner.append(schemas.target(self._schema, part["$ref"]))
        kinds, listed = _KINDS[type(value)], [*part.get("anyOf", ()), *part.get("oneOf", ())]
        options = [each for each in listed if isinstance(each, dict)]
        options = [each for each in options if "type" not in each or schemas.own_types(each) & kinds]
        if len(options) > 1 and type(value) in (dict, list):
            options = [each for each in options if self._validator.evolve(schema=each).is_valid(value)][:1]
        for each in (*inner, *options):
            yield from self._rules(value, each)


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
        near = [each for each in self._choices if _normal_label(each) == _normal_label(written)]
        if len(near) != 1 or value is None:
            labels = shorten(self._choices, 200)
            raise CallError(f"the answer {shorten(written, 200)} is not in choices {labels}")
        return near[0]


def check_backslashes(value: Any, prompt: str) -> None:
    """Raises `CallError` for control characters in a JSON answer, unless it quotes them from the prompt."""
    if isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            check_backslashes(each, prompt)
    elif isinstance(value, str) and not value.isprintable():
        for found in _MISREAD_BACKSLASH.finditer(value):
            if found[0] not in prompt:
                why = "in JSON, a backslash must be written twice"
                raise CallError(f"the answer holds a control character, in {found[0][-40:]!r}: {why}")


def _normal_label(label: Any) -> str:
    # A leading point is part of a number.
    return str(label).rstrip(_AROUND_A_LABEL).lstrip(_AROUND_A_LABEL.replace(".", "")).casefold()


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
        del reduce(getitem, steps, value)[name]
    return bool(paths)


def _with_causes(errors: Iterable[Any]) -> Iterator[Any]:
    for error in errors:
        yield error
        yield from _with_causes(error.context)


def _item_rule(rules: list[Schema], at: int) -> Any:
    for rule in rules:
        items = rule.get("items")
        leading = rule.get("prefixItems", items if isinstance(items, list) else ())
        if at < len(leading):
            return leading[at]
        if isinstance(items, dict):
            return items
    return None


class Example(BaseModel, frozen=True):
    """A prompt, and the answer that it should get."""

    input: str
    output: Any


def read_examples(rows: Any) -> Any:
    """Each row's input and output as JSON data; a table's other columns are dropped. Raises `ValueError`."""
    if rows is None:
        return None
    if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
        raise ValueError("it is a list of {input: ..., output: ...}, or a table with those columns")
    examples = []
    for number, row in enumerate(rows, 1):
        example = {}
        for name in Example.model_fields:
            if name not in row:
                raise ValueError(f'example {number} has no "{name}".{suggest(name, map(str, row))}')
            value = as_json(plain(row[name]))
            if value is None or value != value or not str(value).strip():
                raise ValueError(f"the {name} of example {number} is null or blank")
            example[name] = value
        examples.append({**example, "input": _example_text(example["input"])})
    return examples or None


def valid_examples(examples: Iterable[Example], form: AnswerFormat | None) -> tuple[tuple[str, Any], ...]:
    """Each input with its output: text, or with a `form` a value that is checked as an answer is."""
    valid = []
    for number, each in enumerate(examples, 1):
        try:
            output = _example_answer(each.output, form) if form else _example_text(each.output)
        except CallError as error:
            raise FieldError(f"examples: in example {number}, {error}", "examples") from None
        valid.append((each.input, output))
    return tuple(valid)


def _example_answer(output: Any, form: AnswerFormat) -> Any:
    """`output` is the answer, the JSON text of it, or the value of its only property."""
    texts = [_example_text(output), json.dumps(output)]
    if len(form.properties) == 1:
        texts.append(json.dumps(dict.fromkeys(form.properties, output)))
    for text in texts:
        with suppress(CallError):
            return form.read(text)
    return form.read(texts[0])  # for its error


def _example_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
