"""The operation log: one JSON line for each decision, each holding the hash of the one before."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tablevault.store import system
from tablevault.store.records import Lock, OperationInfo, Record

_HASH_FIELD = b',"hash":"'


class Entry(Record, frozen=True, kw_only=True, omit_defaults=True):
    time: str
    event: str
    author: str
    """Who decided it, which for a stop may not be the operation's author."""
    operation: OperationInfo
    locks: tuple[Lock, ...] = ()
    segments: dict[str, int] = {}
    """The sequence of each of its call segments, by id, from which a rebuild orders them."""
    previous: str


def line_of(entry: Entry) -> tuple[str, str]:
    """The entry's line, and its hash: SHA-256 of the line without its `hash` field."""
    body = msgspec.json.encode(entry)
    digest = hashlib.sha256(body).hexdigest()
    return (body[:-1] + _HASH_FIELD + digest.encode() + b'"}\n').decode(), digest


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
    try:
        with open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 100, 0))
            return file.read().rpartition(_HASH_FIELD)[2][:64].decode(errors="replace")
    except FileNotFoundError:
        return ""


def read(path: Path) -> Iterator[tuple[Entry | None, str]]:
    """Each line's entry and true hash. A line that was altered, or is unreadable, has no entry."""
    if not path.exists():
        return
    with open(path, "rb") as file:
        for line in file:
            body, _, stated = line.rstrip(b"\r\n").rpartition(_HASH_FIELD)
            digest = stated.removesuffix(b'"}').decode(errors="replace")
            sound = hashlib.sha256(body + b"}").hexdigest() == digest
            try:
                yield msgspec.json.decode(line, type=Entry) if sound else None, digest
            except msgspec.DecodeError:
                yield None, digest


def chain_problems(path: Path, head: str) -> list[str]:
    """Where the chain of hashes is broken. `head` is the last hash, as the catalog has it."""
    problems, previous = [], ""
    for number, (entry, digest) in enumerate(read(path), 1):
        if entry is None:
            problems.append(f"line {number} was altered: it does not match its hash")
        elif entry.previous != previous:
            problems.append(
                f"line {number} breaks the hash chain: a line before it was removed, added or moved"
            )
        previous = digest
    if previous != head:
        problems.append(
            "the hash chain does not end where the catalog says: its last lines were removed or replaced"
        )
    return problems
