"""An operation's work folder: everything that it has made and not yet committed."""

import itertools
import os
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec
import pyarrow as pa

from tablevault.errors import ArtifactError
from tablevault.store import calls, disk
from tablevault.store.calls import segment_objects
from tablevault.store.catalog import Catalog
from tablevault.store.columns import StoredColumn
from tablevault.store.journal import Journal, JournalReader
from tablevault.store.layout import Layout
from tablevault.store.objects import PINS, Objects
from tablevault.store.records import BuilderInfo, ColumnInfo, SegmentInfo
from tablevault.store.store import Transaction
from tablevault.values.column import Column
from tablevault.values.file_names import escaped

T = TypeVar("T")


class Workspace:
    def __init__(self, layout: Layout, folder: Path) -> None:
        self.layout, self.folder = layout, folder
        self.objects = Objects(folder / "objects", layout.objects)
        self.sealed: dict[str, SegmentInfo] = {}
        """Segments that are written and not yet in the catalog."""
        self.taken: dict[tuple[object, ...], ColumnInfo] = {}
        """The columns that `InstanceBuilder.take_rows` has written, by what they were made from."""
        self.origins_taken: dict[object, BuilderInfo] = {}
        self._journals: dict[Journal, calls.SegmentWriter] = {}
        self._names = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())

    @staticmethod
    def of(layout: Layout, operation_id: str) -> "Workspace":
        return Workspace(layout, layout.work / operation_id)

    def create(self) -> None:
        for name in ("objects", "journals", "scratch"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        disk.remove(self.folder)

    def scratch(self) -> Path:
        """A path that nothing has, for a staged file or folder, or for one that is thrown away."""
        return self.folder / "scratch" / next(self._names)

    def stage(self, data: bytes) -> Path:
        disk.write(path := self.scratch(), data)
        return path

    def save(self, name: str, record: object, *, durable: bool = True) -> None:
        self.save_bytes(name, msgspec.json.encode(record), durable=durable)

    def save_bytes(self, name: str, data: disk.Content, *, durable: bool = False) -> None:
        disk.write(self.folder / name, data, durable=durable)

    def append_bytes(self, name: str, data: bytes) -> None:
        with open(self.folder / name, "ab") as file:
            file.write(data)

    def load_bytes(self, name: str, most: int = -1) -> bytes:
        with suppress(FileNotFoundError), open(self.folder / name, "rb") as file:
            return file.read(most)
        return b""

    def discard(self, name: str) -> None:
        disk.remove(self.folder / name)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def load(self, name: str, kind: type[T]) -> T | None:
        """What `save` wrote, or None if it is missing or a power cut tore it."""
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(self.load_bytes(name), type=kind)
        return None

    def column(self, info: ColumnInfo, *, placed: bool = False) -> StoredColumn:
        """A column from this operation's objects. With `placed`, the artifacts that are read get paths."""
        if not placed:
            return StoredColumn(info, self.objects.find)
        folder, done = self.view(info.checksum), set[str]()

        def place(cells: Column) -> Column:
            self.place({name: each for name, each in cells.artifacts.items() if name not in done}, folder)
            done.update(cells.artifacts)
            return cells.but(folder=str(folder))

        return StoredColumn(info, self.objects.find, place)

    def view(self, name: str) -> Path:
        """A folder in which artifacts that belong to no instance yet can be given their names."""
        return self.folder / "view" / name[:16]

    def place(self, artifacts: Mapping[str, str], folder: Path) -> None:
        """Give objects their names in a folder."""
        made = set()
        for name, checksum in artifacts.items():
            leaves_folder = name.startswith("/") or ".." in name.split("/")
            if leaves_folder or not checksum.isalnum():  # as a pulled record could have it
                raise ArtifactError(f"{name[:200]!r} is not a name that an artifact can have")
            target = os.path.join(folder, escaped(name))
            if (parent := os.path.dirname(target)) not in made:
                os.makedirs(parent, exist_ok=True)
                made.add(parent)
            try:
                disk.link(self.objects.find(checksum), target)
            except FileExistsError:
                if not self.objects.is_sound(target, checksum):
                    raise ArtifactError(
                        f'the artifact "{name}" cannot be stored, as this file system takes its name for '
                        "another's; give the files names that differ in more than case"
                    ) from None

    def open_journal(self, info: SegmentInfo) -> Journal:
        writer = calls.SegmentWriter(self.segment_path(info.id, staged=True), info)
        journal = Journal(self.folder / "journals" / f"{info.id}.log", info, writer.add)
        self._journals[journal] = writer
        return journal

    def sync(self) -> None:
        """Make the calls so far survive a power cut; first the files that they name."""
        self.objects.sync()
        for journal in list(self._journals):
            journal.sync()

    def seal(self, journal: Journal) -> None:
        """Close a journal and write its segment."""
        journal.close()
        if info := self._journals[journal].close():
            self.sealed[info.id] = info
        del self._journals[journal]

    def seal_all(self, catalog: Catalog) -> int:
        """Seal every journal here, also those that a dead process left. Gives how many calls were lost."""
        for journal, writer in self._journals.items():
            journal.close(keeps_rest=False)
            writer.abandon()
        self._journals = {}
        lost = 0
        for reader in self._unsealed(catalog):
            if reader.info:
                self.write_segment(reader.info, reader.batches())
            else:
                deque(reader.batches(), maxlen=0)
            lost += reader.lost
        return lost

    def unsealed(self, catalog: Catalog) -> Iterator[tuple[SegmentInfo, pa.Table]]:
        """The calls in journals that have no segment yet."""
        for reader in self._unsealed(catalog):
            if reader.info and (batches := list(reader.batches())):
                yield reader.info, pa.concat_tables(batches)

    def _unsealed(self, catalog: Catalog) -> Iterator[JournalReader]:
        paths = sorted((self.folder / "journals").glob("*.log"), key=lambda path: path.stat().st_mtime_ns)
        for path in paths:
            if path.stem not in self.sealed and not catalog.segment(path.stem):
                yield JournalReader(path)

    def write_segment(self, info: SegmentInfo, batches: Iterable[pa.Table]) -> None:
        if written := calls.write_segment(self.segment_path(info.id, staged=True), info, batches):
            self.sealed[info.id] = written

    def segment_path(self, segment_id: str, *, staged: bool = False) -> Path:
        if staged or segment_id in self.sealed:
            return self.folder / "journals" / f"{segment_id}.parquet"
        return self.layout.segment(segment_id)

    def commit_segments(self, transaction: Transaction) -> None:
        """Add the sealed segments to the vault. Call `objects.sync` first."""
        for info in self.sealed.values():
            if transaction.catalog.segment(info.id):  # committed just before an interrupt
                continue
            path = self.segment_path(info.id)
            if info.has_objects:
                self.objects.publish(segment_objects(path))
            transaction.catalog.put_segment(info)
            transaction.move(path, self.layout.segment(info.id))


def operations_on_disk(layout: Layout) -> set[str]:
    """The ids of the operations that have a work folder or a lock file. Stray files there are removed."""
    found = {path.stem for path in layout.locks.glob("*.lock") if not path.name.startswith(".")}
    for name in disk.names_in(layout.work):
        if name.startswith(".") or (layout.work / name).is_file():  # left by a file browser, say
            disk.remove(layout.work / name)
        else:
            found.add(name)
    return found


def pinned_instances(layout: Layout, operation_id: str) -> list[str]:
    """The ids of the instances whose files an operation shares."""
    return disk.names_in(layout.work / operation_id / PINS)
