"""Read and write builder files: YAML 1.2's core schema, with the line of every value."""

import codecs
import copy
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarstring import LiteralScalarString

from tablevault.errors import BuilderError, TableVaultError
from tablevault.values.records import Record
from tablevault.values.tagged import is_utf8

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
"""Values in one file, counting each use of an alias in full."""
MAX_EXPANDED_CHARACTERS = 10_000_000
MAX_DEPTH = 50

Place = tuple[str | int, ...]

_CURLY = "‘’“”„"
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **{f"{sign}.{word}": float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", "Inf", "INF")},
    **dict.fromkeys((".nan", ".NaN", ".NAN"), float("nan")),
}


class BuilderFile(Record, frozen=True):
    name: str
    label: str
    """How messages name the file."""
    fields: dict[str, Any]
    lines: dict[Place, int]
    written_out: dict[str, Any] = {}
    """Those of `fields` in which shorthand for this row's cells was replaced with references."""

    def where(self, *place: str | int) -> str:
        while place and place not in self.lines:
            place = place[:-1]
        return f"{self.label}, line {self.lines.get(place, 1)}"

    def error(
        self, message: str, *place: str | int, kind: type[TableVaultError] = BuilderError
    ) -> TableVaultError:
        return kind.at(self.where(*place), message)


def decode(data: bytes, label: str) -> str:
    """The text of a builder file or module, however an editor saved it."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeError as error:
        line = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise BuilderError(f"{label}, line {line}: the file is not UTF-8 text; save it as UTF-8") from None


def parse(name: str, label: str, text: str) -> BuilderFile:
    fields, lines = _parsed(label, text)
    return BuilderFile(name, label, copy.deepcopy(fields), dict(lines))


@lru_cache(64)
def _parsed(label: str, text: str) -> tuple[dict[str, Any], dict[Place, int]]:
    if len(text) > MAX_BYTES or len(text.encode(errors="replace")) > MAX_BYTES:
        raise BuilderError(f"{label} is over the limit of {MAX_BYTES:,} bytes; keep long text in a table")
    text = text.removeprefix("\ufeff")
    reader = _Reader(label, YAML(typ="safe", pure=True).parse(text))
    try:
        fields = reader.document()
    except YAMLError as error:
        raise BuilderError(_explain(label, text, error)) from None
    except (AssertionError, OverflowError, ValueError) as error:  # raised by bugs in the parser
        line = max(reader.lines.values(), default=1)
        raise BuilderError(f"{label}, line {line}: this is not valid YAML: {error}") from None
    if not isinstance(fields, dict):
        found = "it has no fields" if fields is None else "it is not a set of `name: value` fields"
        message = f"{label}, line 1: {found}; a builder needs builder_type and changed_columns at least"
        raise BuilderError(message)
    return fields, reader.lines


def stored_arguments(text: str) -> dict[str, Any]:
    """The `arguments` of a builder that an instance stores, as they are written."""
    arguments = parse("", "", text).fields.get("arguments")
    return arguments if isinstance(arguments, dict) else {}


def _explain(label: str, text: str, error: YAMLError) -> str:
    mark, start = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    number = mark.line if mark else text[: getattr(error, "position", 0)].count("\n")
    lines = text.splitlines()[min(number, start.line if start else number) : number + 1]
    problem = getattr(error, "problem", None) or str(error).splitlines()[0]
    context = getattr(error, "context", None) or ""
    if start and start.line != number and re.search("quoted|flow|simple key", context):
        problem = f"{problem}, {context} that starts on line {start.line + 1}"
    hint, last = "", lines[-1] if lines else ""
    if "\\t" in problem or "\t" in last:
        hint = " The line has a tab; YAML needs spaces."
    elif any("\u00a0" in line for line in text.splitlines()[max(number - 1, 0) : number + 1]):
        hint = " This line or the one before has a no-break space; use ordinary spaces."
    elif last.startswith("```"):
        hint = " Remove the Markdown code fence."
    elif any(quote in last for quote in _CURLY):
        hint = " The line has typographic quotes; use straight ones (' or \")."
    elif "<<" in last:
        hint = " Put text that holds a reference in quotes, or in a | block."
    elif "mapping values" in problem:
        hint = " Check the indentation, and put text that holds ': ' in quotes."
    return f"{label}, line {number + 1}: this is not valid YAML: {problem}.{hint}"


class _Reader:
    """Builds values from the parser's events, so that the limits hold before anything is expanded."""

    def __init__(self, label: str, stream: Iterator[Any]) -> None:
        self.lines: dict[Place, int] = {}
        self._label = label
        self._stream = stream
        self._anchors: dict[str, tuple[Any, int, int, int]] = {}
        self._values = self._characters = self._deepest = 0

    def _error(self, event: Any, message: str) -> BuilderError:
        return BuilderError(f"{self._label}, line {event.start_mark.line + 1}: {message}")

    def document(self) -> Any:
        found = None
        for event in self._stream:
            if isinstance(event, events.NodeEvent) and (value := self._value(event, ())) is not None:
                if found is not None:
                    raise self._error(event, "a second YAML document starts here; a file holds one builder")
                found = value
        return found

    def _value(self, event: Any, place: Place) -> Any:
        before, outer = (self._values, self._characters), self._deepest
        self._deepest = len(place)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"the alias *{event.anchor} has no finished anchor; put such text in quotes"
                raise self._error(event, message)
            value, values, characters, depth = self._anchors[event.anchor]
            self._deepest += depth
            self._count(event, values, characters)
        else:
            self._count(event, 1, len(getattr(event, "value", "")))
            value = self._new_value(event, place)
            if event.anchor:
                size = (self._values - before[0], self._characters - before[1], self._deepest - len(place))
                self._anchors[event.anchor] = (value, *size)
        self._deepest = max(outer, self._deepest)
        return value

    def _count(self, event: Any, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._deepest > MAX_DEPTH:
            raise self._error(event, f"values are nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES or self._characters > MAX_EXPANDED_CHARACTERS:
            limit = f"{MAX_VALUES:,} values or {MAX_EXPANDED_CHARACTERS:,} characters"
            raise self._error(event, f"with its aliases expanded, the file is over the limit of {limit}")

    def _new_value(self, event: Any, place: Place) -> Any:
        tag = str(event.tag or "").replace("tag:yaml.org,2002:", "!!")
        if tag not in ("", "!!str", "!!int", "!!float", "!!bool", "!!null", "!!map", "!!seq"):
            raise self._error(event, f"the tag {tag} is not supported; put text that starts with ! in quotes")
        if isinstance(event, events.ScalarEvent):
            return self._scalar(event, is_text=tag == "!!str" or (bool(event.style) and not tag))
        if isinstance(event, events.MappingStartEvent):
            return self._mapping(place)
        items: list[Any] = []
        while not isinstance(event := next(self._stream), events.SequenceEndEvent):
            self.lines[(*place, len(items))] = event.start_mark.line + 1
            items.append(self._value(event, (*place, len(items))))
        return items

    def _scalar(self, event: Any, *, is_text: bool) -> Any:
        text: str = event.value
        if not is_utf8(text):  # JSON writes a character past U+FFFF as two escapes
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        if is_text:
            return text
        if text and text[0] in _CURLY and (text[-1] in _CURLY or not any(c in text[1:] for c in _CURLY)):
            raise self._error(event, f"{text[:60]} has typographic quotes; use straight ones (' or \")")
        if text.startswith("\u00a0") or text.endswith("\u00a0"):
            message = "the line has a no-break space, as pasted text often does; use ordinary spaces"
            raise self._error(event, message)
        if text in _WORDS:
            return _WORDS[text]
        if re.fullmatch(r"[-+]?[0-9]{1,4000}", text):
            return int(text)
        if re.fullmatch(r"0o[0-7]{1,3000}|0x[0-9a-fA-F]{1,3000}", text):
            return int(text, 0)
        return float(text) if _FLOAT.fullmatch(text) else text

    def _mapping(self, place: Place) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        while not isinstance(event := next(self._stream), events.MappingEndEvent):
            if not isinstance(event, events.ScalarEvent):
                message = "a key must be plain text; put text that starts with { or [ in quotes"
                raise self._error(event, message)
            key = self._scalar(event, is_text=bool(event.style))
            if key in own:
                message = f'the key "{key}" is given twice, first on line {self.lines[(*place, key)]}'
                raise self._error(event, message)
            self.lines[(*place, key)] = event.start_mark.line + 1
            value = self._value(next(self._stream), (*place, key))
            if key != "<<" or event.style:
                own[key] = value
                continue
            for other in reversed(value if isinstance(value, list) else [value]):
                if not isinstance(other, dict):
                    raise self._error(event, "the merge key << takes mappings only")
                merged |= other
        return merged | own


def builder_text(fields: Mapping[str, Any]) -> str:
    """A builder file, as a person would write it."""
    first = ["builder_type", "changed_columns", "primary_key"]
    first += ["query", "code_module", "python_function", "model"]
    data = {name: _written(fields[name], name) for name in dict.fromkeys([*first, *fields]) if name in fields}

    def styled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: styled(item) for key, item in value.items()}
        return LiteralScalarString(value) if isinstance(value, str) and "\n" in value else value

    yaml, out = YAML(), io.StringIO()
    yaml.width = 1_000_000
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.dump(styled(data), out)
    with suppress(BuilderError):
        if repr(parse("", "", out.getvalue()).fields) == repr(data):
            return out.getvalue()
    return _quoted(data) + "\n"  # for text that the plain styles would change


def _quoted(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_quoted(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    special = {"NaN": ".nan", "Infinity": ".inf", "-Infinity": "-.inf"}
    return special.get(text := json.dumps(value), text)


def _written(value: Any, name: str) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return [_written(item, name) for item in value]
    if isinstance(value, Mapping):
        return {_written(key, name): _written(item, str(key)) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        return _written(value.item(), name)
    raise BuilderError(
        f'"{name}" is a {type(value).__name__}, which a builder file cannot hold. Use text, numbers, lists '
        "and dicts, or ingest the data and pass a reference to it. For a client or a fitted model, pass "
        f'{name}=resource(..., version="v1") to call, or make it in a function with @functools.cache.'
    )
