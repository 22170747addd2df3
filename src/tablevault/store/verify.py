"""Check a vault's files against their checksums, the catalog and the log."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tablevault.errors import FormatError
from tablevault.store import descriptions, disk, log, tables
from tablevault.store.catalog import DamagedCatalogError
from tablevault.store.corrections import chained, read_corrections
from tablevault.store.instances import Instance, archived_files
from tablevault.store.layout import DESCRIPTION
from tablevault.store.lookup import instance_by_id
from tablevault.store.records import Record, TableInfo
from tablevault.store.store import Store


def verify(store: Store) -> list[str]:
    """Each problem, as a path in the vault and what is wrong with it."""
    if not (problems := _Check(store).problems()):
        return []
    # A commit under way can look like damage, so look again with commits held off.
    with suppress(DamagedCatalogError), store.commit_lock():
        return _Check(store).problems()
    return problems


class _Check:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.layout = store.layout
        self._hashed: dict[tuple[int, int], str] = {}
        self._seen: set[Any] = set()
        """What instances share, and has been checked."""

    def problems(self) -> list[str]:
        found = []
        try:
            for path, problem in self._all():
                found.append(f"{self.layout.relative(path)}: {problem}")
        except FormatError as error:
            found.append(self.layout.scrub(str(error)))
        except FileNotFoundError as error:
            found.append(f"a file is missing: {self.layout.scrub(str(error))}")
        return found

    def _all(self) -> Iterator[tuple[Path, str]]:
        layout, catalog = self.layout, self.store.catalog
        self.store.finish_commit()
        yield from ((layout.catalog, f"is damaged: {problem}") for problem in catalog.damage())
        yield from (
            (layout.log, problem) for problem in log.chain_problems(layout.log, catalog.fact("log_head", ""))
        )
        for table in catalog.tables(deleted_too=True):
            yield from self._description(layout.table(table) / DESCRIPTION, table)
            ids = catalog.instance_ids(table.id)
            for instance_id in [*ids, *catalog.instance_ids(table.id, archived=True)]:
                if instance := instance_by_id(self.store, instance_id):
                    yield from self._instance(instance)
            if not table.deleted:
                known = {*ids, DESCRIPTION, layout.corrections(table).name}
                known |= {folder.name for folder in layout.shared_folders(table)}
                yield from (
                    each for each in self._strays(layout.table(table), known) if not tables.is_draft(each[0])
                )
                yield from self._corrections(table)
        yield from self._strays(layout.tables, {table.name for table in catalog.tables()})
        segments = catalog.segments()
        for info in segments:
            yield from self._file(layout.segment(info.id), info.checksum)
        strays = self._strays(layout.calls, {layout.segment(info.id).name for info in segments})
        yield from (each for each in strays if each[0].suffix == ".parquet")
        for path in self._entries(layout.objects):
            yield from self._file(path, path.name)

    def _corrections(self, table: TableInfo) -> Iterator[tuple[Path, str]]:
        checksum, read = "", 0
        for number in range(1, table.corrections + 1):
            try:
                read_corrections(path := self.layout.correction_file(table, number))
            except FileNotFoundError:
                yield path, "is missing"
            except FormatError:
                yield path, "is damaged: it is not a list of corrections"
            else:
                checksum, read = chained(checksum, path.read_bytes()), read + 1
        if read == table.corrections and checksum != table.corrections_checksum:
            yield self.layout.corrections(table), "is damaged: its files do not match their checksum"

    def _instance(self, instance: Instance) -> Iterator[tuple[Path, str]]:
        if not instance.folder.is_dir():
            yield instance.folder, "is in the catalog, but its folder is missing"
            return
        yield from self._description(instance.folder / DESCRIPTION, instance.info)
        files = archived_files(instance.info) if instance.archived else instance.info.checksums
        kept = {instance.folder / name: checksum for name, checksum in files.items()}
        segments: set[str] = set()
        with suppress(FormatError, FileNotFoundError):  # the damaged list is named with the other files
            listed = set(instance.listed_files()) - self._seen
            kept |= {
                instance.listed_path(each): each for each in listed if not instance.listed_path(each).exists()
            }
            self._seen |= listed
            if not instance.archived and instance.artifacts_key not in self._seen:
                self._seen.add(instance.artifacts_key)
                kept.update(instance.artifacts())
        with suppress(FormatError, FileNotFoundError):
            segments.update(name for builder in instance.info.builders for name in instance.segments(builder))
        for path, checksum in kept.items():
            yield from self._file(path, checksum)
        for folder, _, found in os.walk(instance.folder):
            for path in (Path(folder, name) for name in found if not name.startswith(".")):
                is_gathered = instance.info.added_files and path.is_relative_to(instance.folder / "artifacts")
                if path not in kept and path != instance.folder / DESCRIPTION and not is_gathered:
                    yield path, "is not a file of this instance"
        for name in segments:
            if not instance.archived and not self.store.catalog.segment(name):
                yield instance.folder, f"its call records {name} are missing"

    def _file(self, path: Path, expected: str) -> Iterator[tuple[Path, str]]:
        try:
            status = path.stat()
            identity = (status.st_dev, status.st_ino)
            if identity not in self._hashed or not status.st_ino:
                self._hashed[identity] = disk.checksum(path)
        except FileNotFoundError:
            yield path, "is missing"
        except OSError as error:
            yield path, f"cannot be read: {error.strerror}"
        else:
            if self._hashed[identity] != expected:
                disk.distrust(path)  # so that the next execution does not link it, and mends it if it can
                yield path, "is damaged: its content does not match its checksum"

    def _description(self, path: Path, expected: Record) -> Iterator[tuple[Path, str]]:
        try:
            if path.read_bytes() == descriptions.dump(expected):
                return
            if descriptions.load(path, type(expected)).to_dict() != expected.to_dict():
                yield path, "differs from the catalog"
        except FileNotFoundError:
            yield path, "is missing"
        except FormatError:
            yield path, "is damaged: it is not a description"

    def _strays(self, folder: Path, known: set[str]) -> Iterator[tuple[Path, str]]:
        return ((path, "is not in the catalog") for path in self._entries(folder) if path.name not in known)

    @staticmethod
    def _entries(folder: Path) -> list[Path]:
        return (
            sorted(path for path in folder.iterdir() if not path.name.startswith("."))
            if folder.is_dir()
            else []
        )
