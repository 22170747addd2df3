"""Upload and download hashed objects, checking every hash."""

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tablevault.errors import ArgumentError, FormatError
from tablevault.sharing.remote import packs
from tablevault.sharing.remote.packs import ObjectFile, Slot
from tablevault.store import disk, system
from tablevault.store.places.errors import MissingObjectsError
from tablevault.store.places.parallel import Meter, OnProgress, for_each, in_parallel
from tablevault.store.places.place import Place
from tablevault.values.wording import counted

Source = Path | bytes
_REQUEST_COST = 256 << 10
"""Reading through this many unwanted bytes is taken to cost as much as one more request."""
_MOST_LISTINGS = 20


def checked_hashes(hashes: Iterable[str]) -> set[str]:
    """A hash becomes a file's name, and may have come from the remote."""
    found = set()
    for each in hashes:
        if not isinstance(each, str) or not packs.HASH.fullmatch(each):
            raise ArgumentError(f"an object's name is a SHA-256 in lower-case hex, not {ascii(each)[:80]}")
        found.add(each)
    return found


class Objects:
    def __init__(self, place: Place, cache: Path | None) -> None:
        self.place = place
        self.indexes = packs.Indexes(place, cache)

    def files(self) -> list[ObjectFile]:
        self.indexes.keep_only(files := packs.list_files(self.place))
        return files

    def absent(self, hashes: Collection[str], files: Sequence[ObjectFile]) -> set[str]:
        left = set(hashes)
        for _, slots in self.indexes.of(files):
            left.difference_update(slot.hash for slot in slots or ())
        return left

    def upload(self, sources: Mapping[str, Source], progress: OnProgress | None) -> None:
        sizes = {
            h: len(each) if isinstance(each, bytes) else each.stat().st_size for h, each in sources.items()
        }
        meter = Meter(sum(sizes.values()), progress)

        def send(group: dict[str, int]) -> None:
            hash, size = next(iter(group.items()))
            if size >= packs.LARGE:
                _check_source(hash, sources[hash], sources[hash])
                self.place.retrying(lambda: self.place.add(packs.new_large_key(hash), sources[hash], meter))
            else:
                self.place.retrying(lambda: self._send_pack(group, sources))
                meter.add(sum(group.values()))

        for_each(send, packs.grouped(sizes), meter)

    def fetch(self, hashes: Collection[str], folder: Path, progress: OnProgress | None) -> None:
        """Raises `MissingObjectsError` once all that can be had has arrived."""
        folder.mkdir(parents=True, exist_ok=True)
        left = {each for each in hashes if not _is_there(folder / each, each)}
        earlier = None
        for _ in range(_MOST_LISTINGS):  # a sweep may move objects to new packs while we read
            if not left or (files := self.files()) == earlier:
                break
            left, earlier = self.fetch_from(files, left, folder, progress), files
        system.sync([folder, *(folder / each for each in hashes if each not in left)])
        if left:
            raise self.missing(left)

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
        return MissingObjectsError(
            f"{self.place.name} has no sound copy of {counted(len(hashes), 'object')}, "
            f"such as {min(hashes)}: erased, or damaged there",
            hashes,
        )

    def _send_pack(self, sizes: Mapping[str, int], sources: Mapping[str, Source]) -> None:
        key, index = packs.new_index(sizes)
        parts = [index]
        for hash in sizes:
            source = sources[hash]
            parts.append(source if isinstance(source, bytes) else source.read_bytes())
            _check_source(hash, parts[-1], source)
        pack = b"".join(parts)
        parts.clear()
        self.place.add(key, pack)
        self.indexes.remember(index)

    def _plan(
        self, files: Sequence[ObjectFile], hashes: Collection[str], tried: Collection[tuple[str, str]]
    ) -> dict[ObjectFile, list[Slot]]:
        """One copy of each object. Only what is wanted is held, however much the remote has."""
        plan: dict[ObjectFile, list[Slot]] = {}
        left = set(hashes)
        for file, slots in self.indexes.of(files):
            for slot in slots or ():
                if slot.hash in left and (file.key, slot.hash) not in tried:
                    left.remove(slot.hash)
                    plan.setdefault(file, []).append(slot)
        return plan

    def _download(
        self, plan: Mapping[ObjectFile, list[Slot]], folder: Path, progress: OnProgress | None
    ) -> set[str]:
        meter = Meter(sum(slot.end - slot.start for slots in plan.values() for slot in slots), progress)

        def receive(work: tuple[ObjectFile, list[Slot]]) -> list[str]:
            file, slots = work
            partial = folder / f".{secrets.token_hex(8)}"
            try:
                if file.packed:
                    arrived = self._unpack(file, slots, partial)
                    meter.add(sum(slot.end - slot.start for slot in slots))
                    return arrived
                if self.place.download(file.key, partial, file.size, meter) != file.hash:
                    return []
                system.replace(partial, folder / file.hash)
                return [file.hash]
            finally:
                system.unlink(partial)

        reads = ((file, run) for file, slots in plan.items() for run in _runs(slots))
        return {hash for arrived in in_parallel(receive, reads, meter) for hash in arrived}

    def _unpack(self, file: ObjectFile, slots: list[Slot], partial: Path) -> list[str]:
        first, arrived = slots[0].start, []
        data = memoryview(self.place.get_range(file.key, first, slots[-1].end) or b"")
        for hash, start, end in slots:
            if packs.sha256(content := data[start - first : end - first]) == hash:
                partial.write_bytes(content)
                system.replace(partial, partial.with_name(hash))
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


def _is_there(path: Path, hash: str) -> bool:
    return path.is_file() and disk.checksum(path) == hash


def _check_source(hash: str, content: Source, source: Source) -> None:
    if (packs.sha256(content) if isinstance(content, bytes) else disk.checksum(content)) != hash:
        what = "the content given" if isinstance(source, bytes) else source
        raise FormatError(f"{what} does not have the SHA-256 {hash}, so it was not uploaded")
