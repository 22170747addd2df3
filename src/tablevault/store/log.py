"""The operation log: one JSON line for each decision, each holding the hash of the one before."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tablevault.store import system
from tablevault.store.records import Lock, OperationInfo
from tablevault.values.records import Record

_HASH_FIELD = b',"hash":"'
_TEXT_FIELD = b',"text":'
TEXT_ARGUMENTS = ("reason", "description", "skip_checks")


class Entry(Record, frozen=True, kw_only=True, omit_defaults=True):
    time: str
    event: str
    author: str
    """Who decided it, which for a stop may not be the operation's author."""
    operation: OperationInfo
    locks: tuple[Lock, ...] = ()
    segments: dict[str, int] = {}
    """The sequence of each of its call segments, by id, from which a rebuild orders them."""
    tables: tuple[str, ...] = ()
    """If it made calls: the ids of the tables that it held, which those calls may have read."""
    text_hash: str = ""
    """Of its free text and a salt beside that. Once the salt is erased, it confirms no guess."""
    previous: str


class _Text(Record, frozen=True, omit_defaults=True):
    """An operation's free text. It may quote a row, so the hash leaves it out and `forget` can erase it."""

    error: str | None = None
    notes: tuple[str, ...] = ()
    arguments: dict[str, Any] = {}
    salt: str = ""
    erased: bool = False


def line_of(entry: Entry, *, is_text_apart: bool = True) -> tuple[str, str]:
    """The entry's line, and its hash: SHA-256 of the line without its `text` and `hash` fields.

    An entry that has a `text_hash` is one whose text was erased, so it keeps that hash and gets no salt.
    """
    operation, rest = entry.operation, b""
    said = {name: value for name, value in operation.arguments.items() if name in TEXT_ARGUMENTS}
    if is_text_apart and (text := _Text(operation.error, operation.notes, said)) != _Text():
        others = {name: value for name, value in operation.arguments.items() if name not in said}
        entry = entry.but(operation=operation.but(error=None, notes=(), arguments=others))
        said_now = text.but(erased=True) if entry.text_hash else text.but(salt=secrets.token_hex(16))
        rest = _TEXT_FIELD + (data := msgspec.json.encode(said_now))
        entry = entry.but(text_hash=entry.text_hash or hashlib.sha256(data).hexdigest())
    body = msgspec.json.encode(entry)
    digest = hashlib.sha256(body).hexdigest()
    return (body[:-1] + rest + _HASH_FIELD + digest.encode() + b'"}\n').decode(), digest


def damaged_line(stated: str) -> bytes:
    """Stands for an altered line that cannot be kept, and still shows as one."""
    return b'{"erased":true' + _HASH_FIELD + "".join(filter(str.isalnum, stated[:64])).encode() + b'"}\n'


def append(path: Path, offset: int, text: str) -> None:
    """Add lines that belong at `offset`, wherever an earlier try at this stopped."""
    data = text.encode()
    with open(path, "ab+") as file:
        file.seek(min(offset, file.seek(0, os.SEEK_END)))
        tail = file.read()
        if data not in tail:
            file.write(data[len(tail) :] if data.startswith(tail) else data)
    system.sync([path])


def end_line(path: Path) -> None:
    """End a torn last line whose rest is lost, so that it does not spoil the next one."""
    with open(path, "ab+") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read() not in (b"", b"\n"):
            file.write(b"\n")


def size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def last_hash(path: Path) -> str:
    """The hash that the last line states. Only the end of the file is read."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 100, 0))
        return file.read().rpartition(_HASH_FIELD)[2][:64].decode(errors="replace")
    return ""


def read(path: Path) -> Iterator[tuple[Entry | None, str]]:
    """Each line's entry and true hash. A line that was altered, or is unreadable, has no entry."""
    if path.exists():
        with open(path, "rb") as file:
            yield from map(parse, file)


def parse(line: bytes) -> tuple[Entry | None, str]:
    body, _, stated = line.rstrip(b"\r\n").rpartition(_HASH_FIELD)
    digest = stated.removesuffix(b'"}').decode(errors="replace")
    start, name, end = body.rpartition(b',"previous":"')
    end, has_text, text = end.partition(_TEXT_FIELD)
    if hashlib.sha256(start + name + end + b"}").hexdigest() != digest:
        return None, digest
    try:
        entry = msgspec.json.decode(start + name + end + b"}", type=Entry)
        said = msgspec.json.decode(text, type=_Text) if has_text else None
    except (msgspec.DecodeError, UnicodeError):
        return None, digest
    if said is None:
        return None if entry.text_hash else entry, digest
    if not said.erased and hashlib.sha256(text).hexdigest() != entry.text_hash:
        return None, digest
    texts = {name: value for name, value in said.arguments.items() if name in TEXT_ARGUMENTS}
    operation = entry.operation.but(error=said.error, notes=said.notes)
    return entry.but(operation=operation.but(arguments=operation.arguments | texts)), digest


def chain_problems(path: Path, head: str) -> list[str]:
    """Where the chain of hashes is broken. `head` is the last hash, as the catalog has it."""
    found, previous = [], ""
    for number, (entry, digest) in enumerate(read(path), 1):
        if entry is None:
            found.append(f"line {number} was altered: it does not match its hash")
        elif entry.previous != previous:
            found.append(f"line {number} breaks the hash chain: a line before it was removed, added or moved")
        previous = digest
    ending = "the hash chain does not end where the catalog says: its last lines were removed or replaced"
    return found if previous == head else [*found, ending]
