"""Read and write records as `description.yaml` files."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from tablevault.errors import FormatError
from tablevault.values.records import Record

R = TypeVar("R", bound=Record)

_PLAIN = re.compile(r"[A-Za-z][A-Za-z0-9_./-]*( [A-Za-z0-9_./-]+)*")
_NOT_TEXT = ("null", "true", "false", "yes", "no", "y", "n", "on", "off")
_UNPRINTABLE = re.compile("[\\x7f-\\x9f\\u2028\\u2029\\ufeff\\ufffe\\uffff]")
_LONGEST_KEY = 250
"""YAML limits a key that has no `?` before it."""


def dump(record: Record) -> bytes:
    """Written directly: a general emitter would take most of the time that the commit lock is held."""
    return "".join(f"{line}\n" for line in _lines(record.to_dict())).encode()


def _lines(value: Any) -> list[str]:
    if not value or not isinstance(value, dict | list):
        return [_scalar(value)]
    lines = []
    if isinstance(value, list):
        for item in value:
            first, *rest = _lines(item)
            lines += [f"- {first}", *(f"  {line}" for line in rest)]
        return lines
    for key, item in value.items():
        if len(name := _scalar(key)) > _LONGEST_KEY:
            lines.append(f"? {name}")
            name = ""
        if item and isinstance(item, dict | list):
            lines += [f"{name}:", *(f"  {line}" for line in _lines(item))]
        else:
            lines.append(f"{name}: {_scalar(item)}")
    return lines


def _scalar(value: Any) -> str:
    """Text that means the same in YAML 1.1 and 1.2."""
    if type(value) is int:
        return str(value)
    if isinstance(value, str) and _PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    text = json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and "." not in text:
        return text.replace("e", ".0e")
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def load_raw(path: Path) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(path.read_text("utf-8"))
    except (YAMLError, UnicodeError) as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def load(path: Path, kind: type[R]) -> R:
    try:
        return msgspec.convert(load_raw(path), kind)
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} is damaged: {error}") from None
