"""Check a schema's `format`s. jsonschema passes any text for those whose optional packages are absent."""

import re
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Any

# The offset is optional, as Pydantic gives these formats to naive times too.
_TIME = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)?"
_AMOUNT = r"\d+([.,]\d+)?"
_DURATION = r"-?P(?=.)(#Y)?(#M)?(#W)?(#D)?(T(?=.)(#H)?(#M)?(#S)?)?".replace("#", _AMOUNT)
_SCHEME = r"[A-Za-z][A-Za-z\d+.-]*:"
_URI = r"([\w.~:/?#\[\]@!$&'()*+,;=-]|%[\dA-Fa-f]{2})*"
_IRI = r'[^\x00-\x20<>"{}|\\^`]*'
_LABEL = r"[A-Za-z\d]([A-Za-z\d-]{0,61}[A-Za-z\d])?"
_POINTER = r"(/([^/~]|~[01])*)*"
_PATTERNS = {
    "time": _TIME,
    "duration": _DURATION,
    "uri": _SCHEME + _URI,
    "uri-reference": _URI,
    "iri": _SCHEME + _IRI,
    "iri-reference": _IRI,
    "hostname": rf"(?=.{{1,254}}$){_LABEL}(\.{_LABEL})*\.?",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}


def format_checker() -> Any:
    from jsonschema import Draft202012Validator, FormatChecker

    checker = FormatChecker(())
    checker.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)
    tests: dict[str, Callable[[str], bool]] = {"date-time": _is_date_time}
    tests |= {name: partial(_matches, pattern) for name, pattern in _PATTERNS.items()}
    for name, test in tests.items():
        checker.checks(name, ValueError)(partial(_passes, test))
    return checker


def _passes(test: Callable[[str], bool], value: Any) -> bool:
    return not isinstance(value, str) or test(value)


def _matches(pattern: str, text: str) -> bool:
    return re.fullmatch(pattern, text, re.ASCII) is not None


def _is_date_time(text: str) -> bool:
    return _matches(rf"\d{{4}}-\d\d-\d\d[Tt ]{_TIME}", text) and bool(date.fromisoformat(text[:10]))
