"""The journal: each finished call, written before it counts as done.

A line is a CRC-32 in hex, a space, and JSON. The first line describes the segment that the journal
is sealed into; each other is one call. A damaged line loses only its own call.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any
from zlib import crc32

import msgspec
import pyarrow as pa

from tablevault.store import system
from tablevault.store.records import SegmentInfo
from tablevault.values.hashing import KEY_BYTES

_BATCH = 8_192
GROUP_BYTES = 4 << 20
"""About how much of the calls is held in memory, and lies in one row group of a segment."""
_FIELDS = 5
_HEADER_COPY = ".header"
_LINE_START = re.compile(rb'[0-9a-f]{8} \["')
_Raw = msgspec.Raw
_encode = msgspec.json.Encoder().encode


class Extra(msgspec.Struct, omit_defaults=True):
    """What only some calls have."""

    error: str | None = None
    row: str | None = None
    """The row's key as tagged JSON."""
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    unpriced: bool | None = None
    detail: str | None = None
    """JSON: the request, the raw reply, a traceback."""
    reads: str | None = None
    """JSON: what it read through `current_vault()`."""
    wrote: bool | None = None
    objects: list[str] | None = None
    steps: str | None = None
    """JSON: the segment and the number of each step that it made or replayed."""
    parent: str | None = None
    """Of a step: the key, in hex, of the call that made it."""
    reserved: float | None = None
    """USD that counted against `max_cost`, for a request that timed out."""


_ARROW_TYPES: dict[Any, pa.DataType] = {
    str | None: pa.large_string(),
    int | None: pa.int64(),
    float | None: pa.float64(),
    bool | None: pa.bool_(),
    list[str] | None: pa.list_(pa.string()),
}
EXTRA_TYPES = {each.name: _ARROW_TYPES[each.type] for each in msgspec.structs.fields(Extra)}
_NEVER_NULL = {"key": pa.binary(KEY_BYTES), "time": pa.timestamp("us", "UTC"), "duration": pa.int64()}
SCHEMA = pa.schema({**_NEVER_NULL, "value": pa.large_string(), **EXTRA_TYPES})

JournalEntry = tuple[bytes, int, int, bytes | None, Extra | None]
"""The key, the start and the duration in microseconds, the result as tagged JSON, and the rest."""

_decode_call = msgspec.json.Decoder(tuple[bytes, int, int, Extra | None, list[msgspec.Raw]]).decode


def _line(body: bytes) -> bytes:
    return b"%08x %b\n" % (crc32(body), body)


class Journal:
    """An open journal. Threads may share it."""

    def __init__(self, path: Path, info: SegmentInfo, keep: Callable[[pa.Table], None]) -> None:
        """`keep` is given all the calls, in batches."""
        self._path, self.info, self._keep = path, info, keep
        self._file: int | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._recent: list[Any] = []
        self.count = self._synced = self._recent_bytes = 0

    def append(self, key: bytes, time: int, duration: int, value: bytes | int) -> int:
        """Record one plain success, and give its number. Every row comes this way, so it is kept short.

        The value is tagged JSON, or a small integer, which is turned into that later and in bulk.
        """
        body = _encode((key, time, duration, None, (value if isinstance(value, int) else _Raw(value),)))
        line = b"%08x %b\n" % (crc32(body), body)
        with self._lock:
            if self._file is None:
                self._write(line)
            else:
                try:
                    written = os.write(self._file, line)
                except OSError:  # `_write` tries again, and deals with it
                    written = 0
                if written < len(line):
                    self._write(line[written:])
            self._recent += (key, time, duration, value, None)
            self.count = count = self.count + 1
            self._recent_bytes += len(line)
            if not count % _BATCH or self._recent_bytes > GROUP_BYTES:
                self._batch()
        return count - 1

    def extend(self, calls: Sequence[JournalEntry]) -> int:
        """Record calls that finished together, in one write, and give the first one's number."""
        rows = ((*call[:3], call[4], [] if call[3] is None else [_Raw(call[3])]) for call in calls)
        lines = b"".join([_line(_encode(row)) for row in rows])
        with self._lock:
            self._write(lines)
            self._recent += chain.from_iterable(calls)
            self.count += len(calls)
            self._recent_bytes += len(lines)
            if len(self._recent) >= _BATCH * _FIELDS or self._recent_bytes > GROUP_BYTES:
                self._batch()
            return self.count - len(calls)

    def _write(self, data: bytes) -> None:
        if self._file is None:
            if self._closed:
                raise OSError("the journal is closed")
            header = _line(_encode(self.info))
            self._path.with_suffix(_HEADER_COPY).write_bytes(header)
            self._file = system.open_for_append(self._path)
            data = header + data
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError:  # a later line would run into the torn one
            self._close()
            raise

    def _batch(self) -> None:
        recent, self._recent, self._recent_bytes = self._recent, [], 0
        if recent:
            self._keep(to_table(recent))

    def sync(self) -> None:
        if (count := self.count) > self._synced:
            system.sync([self._path] if self._synced else [self._path, self._path.parent])
            self._synced = count

    def _close(self) -> None:
        self._closed = True
        if self._file is not None:
            file, self._file = self._file, None
            os.close(file)

    def close(self, *, keeps_rest: bool = True) -> None:
        """Take no more calls."""
        with self._lock:
            self._close()
            if keeps_rest:
                self._batch()


def to_table(fields: list[Any]) -> pa.Table:
    """From the fields of calls laid end to end, which spares the garbage collector a tuple for each."""
    keys, times, durations, values, extras = (fields[at::_FIELDS] for at in range(_FIELDS))
    columns: list[Any] = [
        pa.Array.from_buffers(pa.binary(KEY_BYTES), len(keys), [None, pa.py_buffer(b"".join(keys))]),
        pa.array(times, pa.int64()).cast(SCHEMA.field("time").type),
        pa.array(durations, pa.int64()),
        _texts(values),
    ]
    has_extras = any(extras)
    for name, kind in EXTRA_TYPES.items():
        cells = [extra and getattr(extra, name) for extra in extras] if has_extras else None
        columns.append(pa.nulls(len(keys), kind) if cells is None else pa.array(cells, kind))
    return pa.Table.from_arrays(columns, schema=SCHEMA)


def _texts(values: list[Any]) -> pa.Array:
    kinds = set(map(type, values))
    if kinds == {int}:
        return pa.array(values, pa.int64()).cast(pa.large_string())
    if int in kinds:
        values = [b"%d" % value if type(value) is int else value for value in values]
    return pa.array(values, pa.large_binary()).cast(pa.large_string())


class JournalReader:
    """A last line that was cut short is left out: its call never counted as done."""

    def __init__(self, path: Path) -> None:
        self._bodies = _bodies(path)
        header = next(self._bodies, None)
        if header is None and (copy := path.with_suffix(_HEADER_COPY)).exists():
            header = next(_bodies(copy), None)
        self.info = None if header is None else msgspec.json.decode(header, type=SegmentInfo)
        """None if both copies of the description are damaged, which loses every call."""
        self.lost = 0
        """Of the calls read so far. A damaged one stays as an error, so the others keep their numbers."""

    def batches(self) -> Iterator[pa.Table]:
        fields, size, time, has_costs = list[Any](), 0, 0, False
        for body in self._bodies:
            self.lost += body is None or self.info is None
            if body is None:
                extra = Extra(error="its record was damaged", unpriced=has_costs or None)
                fields += (bytes(KEY_BYTES), time, 0, None, extra)
            else:
                key, time, duration, more, value = _decode_call(body)
                has_costs |= bool(more and more.cost)
                fields += (key, time, duration, bytes(value[0]) if value else None, more)
                size += len(body)
            if len(fields) >= _BATCH * _FIELDS or size > GROUP_BYTES:
                yield to_table(fields)
                fields, size = [], 0
        if fields:
            yield to_table(fields)


def _bodies(path: Path) -> Iterator[bytes | None]:
    """Each line's JSON, or None for a damaged line."""
    with open(path, "rb") as file:
        was_damaged = False
        for line in file:
            if body := _sound_body(line):
                yield body
            elif line.endswith(b"\n"):
                # A byte that became a line break makes two of one line, and a lost line break one of two.
                if not was_damaged or _LINE_START.match(line):
                    yield None
                starts = (found.start() for found in _LINE_START.finditer(line, 1))
                if body := next(filter(None, (_sound_body(line[start:]) for start in starts)), None):
                    yield body
            was_damaged = not body


def _sound_body(line: bytes) -> bytes | None:
    body = line[9:-1]
    return body if body and line == _line(body) else None
