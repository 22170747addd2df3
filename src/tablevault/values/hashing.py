"""Hashes of values and of Arrow arrays. They are stored, so they must never change.

A value is hashed as SHA-256 over MessagePack, which tags every type. What MessagePack has no
exact form for travels as an extension that holds its tagged JSON.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.values import tagged
from tablevault.values.lazy import pc

KEY_BYTES = 16

pack = msgspec.msgpack.Encoder().encode
_DIGEST = type(hashlib.sha256()).digest
_TAGGED, _SERIES, _DATAFRAME, _OPAQUE = 1, 2, 3, 4


def token(value: Any) -> Any:
    """What stands for a plain value in a hash. Equal tokens mean equal values of equal types."""
    kind = type(value)
    if value is None or kind is bool or kind is bytes or kind is msgspec.msgpack.Ext:
        return value
    if kind is str and tagged.is_utf8(value):
        return value
    if (kind is int and -(2**63) <= value < 2**63) or (kind is float and value == value):
        return value
    if kind is list or kind is tuple:
        return [token(item) for item in value]
    if kind is dict and all(type(key) is str and tagged.is_utf8(key) for key in value):
        return {key: token(item) for key, item in value.items()}
    return msgspec.msgpack.Ext(_TAGGED, tagged.encode(value))


def rows_token(columns: Iterable[str], rows_digest: bytes, as_frame: bool) -> Any:
    """The token of a Series or a dataframe. A function can see the columns' names, so they count."""
    return msgspec.msgpack.Ext(_DATAFRAME if as_frame else _SERIES, pack([rows_digest, *columns]))


def opaque_token(parts: Any) -> Any:
    """The token of something that no plain value equals, such as text with a path in it."""
    return msgspec.msgpack.Ext(_OPAQUE, pack(parts))


def digest(value: Any) -> str:
    """A 128-bit hash of a plain value, as hex."""
    return hashlib.sha256(pack(token(value))).hexdigest()[: 2 * KEY_BYTES]


def digest_each(tokens: Iterable[Any]) -> NDArray[np.uint8]:
    """The 128-bit hash of each token, one per row of the result."""
    whole = b"".join(map(_DIGEST, map(hashlib.sha256, map(pack, tokens))))
    return np.frombuffer(whole, np.uint8).reshape(-1, 32)[:, :KEY_BYTES]


def array_digest(array: pa.ChunkedArray, label: str) -> str:
    """A hash of an array's type and cells, whatever its chunks, offsets and Arrow version."""
    state = hashlib.sha256(label.encode())
    _feed(state, array)
    return state.hexdigest()[: 2 * KEY_BYTES]


def _feed(state: Any, array: pa.ChunkedArray) -> None:
    kind = array.type
    state.update(b"|%d,%d|" % (len(array), array.null_count))
    if array.null_count:
        state.update(np.packbits(array.is_null().to_numpy()))
        array = array.drop_null()
    if is_list(kind):
        state.update(b"list")
        _feed(state, pc.list_value_length(array).cast(pa.int64()))
        _feed(state, pc.list_flatten(array))
    elif pa.types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            state.update(pack(field.name))
            _feed(state, child)
    elif is_bytes(kind):
        state.update(b"text" if kind in (pa.string(), pa.large_string()) else b"bytes")
        array = array.cast(pa.large_binary())
        _feed(state, pc.binary_length(array))
        for chunk in filter(len, array.chunks):
            offsets = np.frombuffer(chunk.buffers()[1], np.int64)
            start, stop = offsets[chunk.offset], offsets[chunk.offset + len(chunk)]
            if stop > start:
                state.update(memoryview(chunk.buffers()[2])[start:stop])
    elif pa.types.is_boolean(kind):
        state.update(b"bool")
        state.update(np.packbits(array.to_numpy().astype(bool)))
    elif not pa.types.is_null(kind):
        state.update(str(kind).encode())
        width = kind.bit_width // 8
        for chunk in filter(len, array.chunks):
            data = memoryview(chunk.buffers()[1])
            state.update(data[chunk.offset * width : (chunk.offset + len(chunk)) * width])


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_bytes(kind: pa.DataType) -> bool:
    """Text, or binary data."""
    return kind in (pa.large_string(), pa.string(), pa.large_binary(), pa.binary())
