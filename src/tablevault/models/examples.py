"""A chat builder's `examples`: read them, and check each output as an answer would be checked."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ConfigDict

from tablevault.builders.context import CallError
from tablevault.builders.spec import FieldError
from tablevault.errors import suggest
from tablevault.models.answers import AnswerFormat
from tablevault.values.plain import plain
from tablevault.values.text import as_json


class Example(BaseModel):
    """A prompt, and the answer that it should get."""

    model_config = ConfigDict(frozen=True)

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
        examples.append({**example, "input": _text(example["input"])})
    return examples or None


def valid_examples(examples: Iterable[Example], form: AnswerFormat | None) -> tuple[tuple[str, Any], ...]:
    """Each input with its output: text, or with a `form` the value of a valid answer."""
    valid = []
    for number, each in enumerate(examples, 1):
        try:
            valid.append((each.input, _answer(each.output, form) if form else _text(each.output)))
        except CallError as error:
            raise FieldError(f"examples: in example {number}, {error}", "examples") from None
    return tuple(valid)


def _answer(output: Any, form: AnswerFormat) -> Any:
    """`output` is the answer, the JSON text of it, or the value of its only property."""
    texts = [_text(output), json.dumps(output)]
    if len(form.properties) == 1:
        texts.append(json.dumps(dict.fromkeys(form.properties, output)))
    for text in texts:
        with suppress(CallError):
            return form.read(text)
    return form.read(texts[0])  # for its error


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
