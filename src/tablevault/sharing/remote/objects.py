"""Upload and download a remote's objects, checking every hash. Small objects go together in packs.

No file's name is ever used twice, so deleting a file can never remove a later upload of the same content.
"""

import hashlib
import re
import secrets
import struct
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tablevault.errors import ArgumentError, FormatError, counted
from tablevault.sharing.remote.log import Pack
from tablevault.store import disk, system
from tablevault.store.places.place import Meter, OnProgress, Place, in_parallel, size_of
from tablevault.values.records import Record

LARGE, MOST_BYTES, MOST_OBJECTS = 1 << 20, 16 << 20, 4096
HASH = re.compile(r"[0-9a-f]{64}")
_NAME = re.compile(r"objects/([0-9a-f]{64})-(?:([1-9][0-9]{0,3})\.pack|[0-9a-f]{32})")
_RECORD, _SALT = struct.Struct(">32sI"), 16
Source = Path | bytes
_REQUEST_COST = 256 << 10
"""Reading through this many unwanted bytes is taken to cost as much as one more request."""


class Slot(NamedTuple):
    """Where an object is in its file."""

    hash: str
    start: int
    end: int


class ObjectFile(Record, frozen=True):
    key: str
    size: int
    hash: str
    """That of a pack's index, or of the one large object."""
    packed: int
    """The number of objects in a pack, and 0 for a large object."""

    @property
    def id(self) -> str:
        """What the log calls it."""
        return hash_of(self.key.encode())


_Plan = dict[ObjectFile, list[Slot]]


def hash_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def list_files(place: Place) -> list[ObjectFile]:
    return object_files((each.key, each.size) for each in place.listing("objects"))


def object_files(sizes: Iterable[tuple[str, int]]) -> list[ObjectFile]:
    """A file with any other name is not ours, and is left alone."""
    named = ((key, size, _NAME.fullmatch(key)) for key, size in sizes)
    return [ObjectFile(key, size, name[1], int(name[2] or 0)) for key, size, name in named if name]


def new_index(sizes: Mapping[str, int]) -> tuple[str, bytes]:
    """A pack's key, and the index that its objects follow in this order."""
    records = (_RECORD.pack(bytes.fromhex(hash), size) for hash, size in sizes.items())
    index = secrets.token_bytes(_SALT) + b"".join(records)
    return f"objects/{hash_of(index)}-{len(sizes)}.pack", index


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


class MissingObjectsError(FormatError):
    """The remote has no sound copy of some objects."""


def checked_hashes(hashes: Iterable[str]) -> set[str]:
    """A hash becomes a file's name, and may have come from the remote."""
    for each in (found := list(hashes)):
        if not isinstance(each, str) or not HASH.fullmatch(each):
            raise ArgumentError(f"an object's name is a SHA-256 in lower-case hex, not {ascii(each)[:80]}")
    return set(found)


class RemoteObjects:
    def __init__(self, place: Place, cache: Path | None) -> None:
        """A pack's index never changes, so one kept in `cache` is not asked for again."""
        self._place, self._cache = place, cache

    def files(self) -> list[ObjectFile]:
        """List the files, and take the indexes of all other packs out of the cache."""
        files = list_files(self._place)
        if self._cache:
            with suppress(OSError):
                for name in filter(HASH.fullmatch, set(disk.names_in(self._cache)) - {f.hash for f in files}):
                    system.unlink(self._cache / name)
        return files

    def contents(self, files: Sequence[ObjectFile]) -> Iterator[tuple[ObjectFile, list[Slot] | None]]:
        """Each file with its objects, or with None if it is damaged or gone."""
        for file, index in zip(files, in_parallel(self._index, files), strict=True):
            if index is None:
                yield file, None if file.packed else [Slot(file.hash, 0, file.size)]
                continue
            slots, end = [], len(index)
            for digest, size in _RECORD.iter_unpack(index[_SALT:]):
                slots.append(Slot(digest.hex(), end, end := end + size))
            yield file, slots if end == file.size else None

    def _remember(self, index: bytes) -> None:
        if self._cache:
            with suppress(OSError):  # it only saves requests
                disk.write(self._cache / hash_of(index), index, durable=False)

    def _index(self, file: ObjectFile) -> bytes | None:
        length = _SALT + file.packed * _RECORD.size
        if not 0 < file.packed <= MOST_OBJECTS or not length <= file.size <= length + MOST_BYTES:
            return None
        with suppress(OSError):
            if self._cache and hash_of(kept := (self._cache / file.hash).read_bytes()) == file.hash:
                return kept if len(kept) == length else None
        index = self._place.get_range(file.key, 0, length)
        if index is None or len(index) != length or hash_of(index) != file.hash:
            return None
        self._remember(index)
        return index

    def upload(self, sources: Mapping[str, Source], progress: OnProgress | None) -> list[Pack]:
        sizes = {hash: size_of(each) for hash, each in sources.items()}
        meter = Meter(sum(sizes.values()), progress)

        def content_of(hash: str) -> bytes:
            source = sources[hash]
            content = source if isinstance(source, bytes) else source.read_bytes()
            _check_source(hash, content, source)
            return content

        def send(group: dict[str, int]) -> Pack | None:
            hash, size = next(iter(group.items()))
            if size >= LARGE:
                _check_source(hash, sources[hash], sources[hash])
                self._place.add(f"objects/{hash}-{secrets.token_hex(16)}", sources[hash], meter)
                return None
            key, index = new_index(group)
            pack = b"".join([index, *map(content_of, group)])
            self._place.add(key, pack)
            self._remember(index)
            meter.add(sum(group.values()))
            return key, len(pack)

        sent = in_parallel(lambda group: self._place.retrying(partial(send, group)), grouped(sizes), meter)
        return list(filter(None, sent))

    def fetch_from(
        self, files: Sequence[ObjectFile], hashes: Collection[str], folder: Path, progress: OnProgress | None
    ) -> set[str]:
        """Gives the hashes of which these files have no sound copy."""
        left, tried = set(hashes), set[tuple[str, str]]()
        while left and (plan := self._plan(files, left, tried)):
            left -= self._download(plan, folder, progress)
            tried |= {(file.key, slot.hash) for file in plan for slot in plan[file] if slot.hash in left}
        return left

    def missing(self, hashes: Collection[str]) -> MissingObjectsError:
        lacking = f"no sound copy of {counted(len(hashes), 'object')}, such as {min(hashes)}"
        return MissingObjectsError(f"{self._place.name} has {lacking}: erased, or damaged there")

    def plan_sweep(
        self, files: Sequence[ObjectFile], needed: set[str]
    ) -> tuple[list[ObjectFile], set[str], list[ObjectFile]]:
        """The files to delete, the objects to copy out of them first, and unreadable files that must stay."""
        kept, to_delete, unreadable = [], [], []
        in_kept, to_copy = set[str](), set[str]()
        # Each pack costs every clone two requests, so several small ones are merged.
        small = {file for file in files if 0 < file.packed < MOST_OBJECTS // 4 and file.size < LARGE}
        for file, slots in self.contents(files):
            held = {slot.hash for slot in slots or ()}
            if slots is None:
                unreadable.append(file)
            elif held <= needed and in_kept.isdisjoint(held) and not (file in small and len(small) > 1):
                kept.append(file)
                in_kept |= held
            else:
                to_delete.append(file)
                to_copy |= held & needed
        # A second copy is given up only for one that is known to be sound.
        with tempfile.TemporaryDirectory(prefix="tablevault-sweep-") as folder:
            unsound = self.fetch_from(kept, to_copy & in_kept, Path(folder), None)
        if needed <= in_kept | to_copy:  # else an unreadable file may hold the only copy
            to_delete, unreadable = to_delete + unreadable, []
        return to_delete, to_copy - in_kept | unsound, unreadable

    def _plan(self, files: Sequence[ObjectFile], hashes: set[str], tried: set[tuple[str, str]]) -> _Plan:
        """One copy of each object. Only what is wanted is held, however much the remote has."""
        plan: _Plan = {}
        left = set(hashes)
        for file, slots in self.contents(sorted(files, key=lambda file: file.packed > 0)):
            for slot in slots or ():
                if slot.hash in left and (file.key, slot.hash) not in tried:
                    left.remove(slot.hash)
                    plan.setdefault(file, []).append(slot)
            if not left:
                break
        return plan

    def _download(self, plan: _Plan, folder: Path, progress: OnProgress | None) -> set[str]:
        meter = Meter(sum(slot.end - slot.start for slots in plan.values() for slot in slots), progress)

        def receive(work: tuple[ObjectFile, list[Slot]]) -> list[str]:
            file, slots = work
            staged = folder / f".{secrets.token_hex(8)}"
            try:
                if file.packed:
                    arrived = self._unpack(file, slots, staged)
                    meter.add(sum(slot.end - slot.start for slot in slots))
                    return arrived
                if self._place.download(file.key, staged, file.size, meter) != file.hash:
                    return []
                system.replace(staged, folder / file.hash)
                return [file.hash]
            finally:
                system.unlink(staged)

        reads = ((file, run) for file, slots in plan.items() for run in _runs(slots))
        return {hash for arrived in in_parallel(receive, reads, meter) for hash in arrived}

    def _unpack(self, file: ObjectFile, slots: list[Slot], staged: Path) -> list[str]:
        first, arrived = slots[0].start, []
        data = memoryview(self._place.get_range(file.key, first, slots[-1].end) or b"")
        for hash, start, end in slots:
            if hash_of(content := data[start - first : end - first]) == hash:
                staged.write_bytes(content)
                system.replace(staged, staged.with_name(hash))
                arrived.append(hash)
        return arrived


def _runs(slots: list[Slot]) -> Iterator[list[Slot]]:
    """The objects of one file that are near enough to read in one request."""
    run = slots[:1]
    for slot in slots[1:]:
        if slot.start - run[-1].end > _REQUEST_COST:
            yield run
            run = []
        run.append(slot)
    yield run


def _check_source(hash: str, content: Source, source: Source) -> None:
    if (hash_of(content) if isinstance(content, bytes) else disk.checksum(content)) != hash:
        what = "the content given" if isinstance(source, bytes) else source
        raise FormatError(f"{what} does not have the SHA-256 {hash}, so it was not uploaded")
