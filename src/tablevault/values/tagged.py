"""Tagged JSON: the stored text of any plain value.

What JSON has is written as it is. The rest is an object with one `$` key, such as
`{"$date": "2026-01-31"}`. A dict whose own keys could be mistaken for that is itself tagged.
"""

import base64
import datetime as dt
import math
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import numpy as np

from tablevault.values.plain import Artifact, plain, zone_name

_dump = msgspec.json.Encoder().encode
_load = msgspec.json.Decoder().decode
_MARK = b'{"$'


def encode(value: Any) -> bytes:
    """The stored text of `value`. Raises `UnstorableError` if it has none."""
    return _dump(tag(plain(value)))


def decode(text: bytes) -> Any:
    value = _load(text)
    return untag(value) if _MARK in text else value


def decode_all(texts: Iterable[bytes | None]) -> list[Any]:
    """Decode many values in one pass. A missing text gives None."""
    values: list[Any] = decode(b"[%b]" % b",".join([text or b"null" for text in texts]))
    return values


def is_utf8(text: str) -> bool:
    """False for text with a lone surrogate, which neither JSON nor Arrow can hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def tag(value: Any) -> Any:
    """A plain value in JSON's own types."""
    kind = type(value)
    if kind is str:
        return value if is_utf8(value) else {"$text": _base64(value.encode("utf-8", "surrogatepass"))}
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is list:
        return [tag(item) for item in value]
    if kind is dict:
        if all(type(key) is str and not key.startswith("$") and is_utf8(key) for key in value):
            return {key: tag(item) for key, item in value.items()}
        return {"$dict": [[tag(key), tag(item)] for key, item in value.items()]}
    name, write = _TAGGERS.get(kind, ("$timestamp", _moment_text))
    return {name: write(value)}


def untag(value: Any) -> Any:
    kind = type(value)
    if kind is list:
        return [untag(item) if type(item) in (list, dict) else item for item in value]
    if kind is not dict:
        return value
    if len(value) == 1:
        ((key, body),) = value.items()
        if key in _UNTAGGERS:
            return _UNTAGGERS[key](body)
    return {key: untag(item) for key, item in value.items()}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _moment_text(value: dt.datetime) -> str:
    name = zone_name(value)
    return value.isoformat() + (f"[{name}]" if name else "")


def _untag_datetime(text: str) -> dt.datetime:
    moment, _, zone = text.rstrip("]").partition("[")
    value = dt.datetime.fromisoformat(moment)
    if not zone:
        return value
    local = value.replace(tzinfo=ZoneInfo(zone))  # astimezone would overflow near the year 9999
    return local if local.utcoffset() == value.utcoffset() else local.replace(fold=1)


def _untag_timestamp(text: str) -> Any:
    import pandas as pd

    moment, _, zone = text.rstrip("]").partition("[")
    return pd.Timestamp(moment).tz_convert(zone) if zone else pd.Timestamp(moment)


def _tag_array(value: Any) -> Any:
    little = value.astype(value.dtype.newbyteorder("<"), copy=False)
    return [value.dtype.name, list(value.shape), _base64(little.tobytes())]


def _untag_array(body: list[Any]) -> Any:
    name, shape, data = body
    return np.frombuffer(base64.b64decode(data), np.dtype(name).newbyteorder("<")).astype(name).reshape(shape)


_TAGS: list[tuple[type, str, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (bytes, "$bytes", _base64, base64.b64decode),
    (dt.date, "$date", dt.date.isoformat, dt.date.fromisoformat),
    (dt.datetime, "$datetime", _moment_text, _untag_datetime),
    (dt.time, "$time", dt.time.isoformat, dt.time.fromisoformat),
    (dt.timedelta, "$duration", lambda v: [v.days, v.seconds, v.microseconds], lambda v: dt.timedelta(*v)),
    (Decimal, "$decimal", str, Decimal),
    (UUID, "$uuid", str, UUID),
    (np.ndarray, "$array", _tag_array, _untag_array),
    (Artifact, "$artifact", lambda v: [tag(v.name), v.checksum], lambda v: Artifact(untag(v[0]), v[1])),
]
"""The types that are always tagged: each with its tag, and how the tag's value is written and read."""
_TAGGERS = {kind: (name, write) for kind, name, write, _ in _TAGS}
_UNTAGGERS: dict[str, Callable[[Any], Any]] = {
    **{name: read for _, name, _, read in _TAGS},
    "$text": lambda body: base64.b64decode(body).decode("utf-8", "surrogatepass"),
    "$int": lambda body: int(body, 16),
    "$float": float,
    "$dict": lambda body: {untag(key): untag(item) for key, item in body},
    "$timestamp": _untag_timestamp,
}
