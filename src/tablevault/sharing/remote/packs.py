"""The files that hold a remote's objects: packs of small ones, and large ones alone.

No name is ever used twice, so deleting a file can never remove a later upload of the same content.
"""

import hashlib
import re
import secrets
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tablevault.store import disk, system
from tablevault.store.places.parallel import in_parallel
from tablevault.store.places.place import Place

LARGE, MOST_BYTES, MOST_OBJECTS = 1 << 20, 16 << 20, 4096
HASH = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(r"objects/([0-9a-f]{64})-(?:([1-9][0-9]{0,3})\.pack|[0-9a-f]{32})")
_RECORD, _SALT = struct.Struct(">32sI"), 16


class Slot(NamedTuple):
    """Where an object is in its file."""

    hash: str
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class ObjectFile:
    key: str
    size: int
    hash: str
    """That of a pack's index, or of the one large object."""
    packed: int
    """The number of objects in a pack, and 0 for a large object."""

    @property
    def id(self) -> str:
        """What the log calls it."""
        return sha256(self.key.encode())


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def list_files(place: Place) -> list[ObjectFile]:
    """A file with any other name is not ours, and is left alone."""
    named = ((each, _NAME.fullmatch(each.key)) for each in place.listing("objects"))
    return [ObjectFile(each.key, each.size, name[1], int(name[2] or 0)) for each, name in named if name]


def new_large_key(hash: str) -> str:
    return f"objects/{hash}-{secrets.token_hex(16)}"


def new_index(sizes: Mapping[str, int]) -> tuple[str, bytes]:
    """A pack's key, and the index that its objects follow in this order."""
    records = (_RECORD.pack(bytes.fromhex(hash), size) for hash, size in sizes.items())
    index = secrets.token_bytes(_SALT) + b"".join(records)
    return f"objects/{sha256(index)}-{len(sizes)}.pack", index


def grouped(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """What goes in each file. The order is kept, so that objects used together are near each other."""
    pack: dict[str, int] = {}
    total = 0
    for hash, size in sizes.items():
        if size >= LARGE:
            yield {hash: size}
            continue
        if total + size > MOST_BYTES or len(pack) == MOST_OBJECTS:
            yield pack
            pack, total = {}, 0
        pack[hash] = size
        total += size
    if pack:
        yield pack


class Indexes:
    """Reads what files hold. An index never changes, so one kept in `cache` is not asked for again."""

    def __init__(self, place: Place, cache: Path | None) -> None:
        self._place, self._cache = place, cache

    def of(self, files: Sequence[ObjectFile]) -> Iterator[tuple[ObjectFile, list[Slot] | None]]:
        """Each file with its objects, or with None if it is damaged or gone."""
        for file, index in zip(files, in_parallel(self._index, files), strict=True):
            yield file, _slots(file, index) if file.packed else [Slot(file.hash, 0, file.size)]

    def remember(self, index: bytes) -> None:
        if self._cache:
            with suppress(OSError):  # it only saves requests
                disk.write(self._cache / sha256(index), index, durable=False)

    def keep_only(self, files: Iterable[ObjectFile]) -> None:
        if self._cache:
            kept = {file.hash for file in files}
            with suppress(OSError):
                for path in self._cache.iterdir():
                    if path.name not in kept and HASH.fullmatch(path.name):
                        system.unlink(path)

    def _index(self, file: ObjectFile) -> bytes | None:
        length = _SALT + file.packed * _RECORD.size
        if not 0 < file.packed <= MOST_OBJECTS or not length <= file.size <= length + MOST_BYTES:
            return None
        with suppress(OSError):
            if self._cache and sha256(kept := (self._cache / file.hash).read_bytes()) == file.hash:
                return kept if len(kept) == length else None
        index = self._place.get_range(file.key, 0, length)
        if index is None or len(index) != length or sha256(index) != file.hash:
            return None
        self.remember(index)
        return index


def _slots(file: ObjectFile, index: bytes | None) -> list[Slot] | None:
    if index is None:
        return None
    slots, end = [], len(index)
    for digest, size in _RECORD.iter_unpack(index[_SALT:]):
        slots.append(Slot(digest.hex(), end, end := end + size))
    return slots if end == file.size else None
