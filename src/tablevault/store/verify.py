"""Check a vault's files against their checksums, the catalog and the log, and mend what can be.

Errors from reading a damaged list or part are passed over, since that file is named where it is checked.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

import numpy as np

from tablevault.errors import FormatError
from tablevault.store import descriptions, disk, log, tables
from tablevault.store.calls import read_origins
from tablevault.store.catalog import DamagedCatalogError
from tablevault.store.columns import StoredColumn, in_other_places
from tablevault.store.corrections import chained, read_corrections
from tablevault.store.instances import Instance, archived_files, instance_by_id, live_instances
from tablevault.store.layout import DESCRIPTION
from tablevault.store.objects import Objects
from tablevault.store.parquet import read_ranges
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import all_tombstones
from tablevault.values.column import positions
from tablevault.values.records import Record

_Identity = tuple[int, int | Path, str]
"""A file, whichever link names it, and the checksum that it should have."""


def verify(store: Store) -> list[str]:
    """Each problem, as a path in the vault and what is wrong with it."""
    sound: set[_Identity] = set()
    if not (problems := _Check(store, sound).problems()):
        return []
    # A commit under way can look like damage, so look again with commits held off.
    with suppress(DamagedCatalogError), store.commit_lock():
        return _Check(store, sound).problems()
    return problems


class _Check:
    def __init__(self, store: Store, sound: set[_Identity]) -> None:
        """`sound` has the files that were found to be so, which are not hashed again."""
        self.store, self.layout = store, store.layout
        self._sound, self._damaged = sound, set[_Identity]()
        self._found: list[str] = []
        self._lists: set[str] = set()
        self._listed: set[str] = set()
        """The checksums of the parts, patches and ranges that have been checked."""
        self._segments: dict[str, tuple[str, ...]] = {}
        """Those that each range of origins names."""
        self._artifacts: dict[tuple[object, ...], StoredColumn] = {}
        """Of the table being checked: the last column whose artifacts were checked in each shared folder."""

    def problems(self) -> list[str]:
        try:
            self._vault()
        except FormatError as error:
            self._found.append(self.layout.scrub(str(error)))
        except FileNotFoundError as error:
            self._found.append(f"a file is missing: {self.layout.scrub(str(error))}")
        return list(dict.fromkeys(self._found))

    def _report(self, path: Path, problem: str) -> None:
        self._found.append(f"{self.layout.relative(path)}: {problem}")

    def _vault(self) -> None:
        layout, catalog = self.layout, self.store.catalog
        self.store.finish_commit()
        for problem in catalog.damage():
            self._report(layout.catalog, f"is damaged: {problem}")
        for problem in log.chain_problems(layout.log, catalog.fact("log_head", "")):
            self._report(layout.log, problem)
        for table in catalog.tables(deleted_too=True):
            self._description(layout.table(table) / DESCRIPTION, table)
            ids = catalog.instance_ids(table.id)
            self._artifacts.clear()
            for instance_id in [*ids, *catalog.instance_ids(table.id, archived=True)]:
                if instance := instance_by_id(self.store, instance_id):
                    self._instance(instance)
            if not table.deleted:
                known = {*ids, DESCRIPTION, layout.corrections(table).name}
                known |= {folder.name for folder in layout.shared_folders(table)}
                self._strays(filterfalse(tables.is_draft, _entries(layout.table(table), known)))
                self._corrections(table)
        self._strays(_entries(layout.tables, {table.name for table in catalog.tables()}))
        all_tombstones(layout)  # raises if one is damaged
        segments = catalog.segments()
        for info in segments:
            self._file(layout.segment(info.id), info.checksum)
        others = _entries(layout.calls, {layout.segment(info.id).name for info in segments})
        self._strays(path for path in others if path.suffix == ".parquet")
        for path in _entries(layout.objects, self._listed):
            self._file(path, path.name)

    def _corrections(self, table: TableInfo) -> None:
        checksum, read = "", 0
        for number in range(1, table.corrections + 1):
            try:
                read_corrections(path := self.layout.correction_file(table, number))
            except FileNotFoundError:
                self._report(path, "is missing")
            except FormatError:
                self._report(path, "is damaged: it is not a list of corrections")
            else:
                checksum, read = chained(checksum, path.read_bytes()), read + 1
        if read == table.corrections and checksum != table.corrections_checksum:
            self._report(self.layout.corrections(table), "is damaged: its files do not match their checksum")

    def _instance(self, instance: Instance) -> None:
        if not instance.folder.is_dir():
            self._report(instance.folder, "is in the catalog, but its folder is missing")
            return
        self._description(instance.folder / DESCRIPTION, instance.info)
        files = archived_files(instance.info) if instance.archived else instance.info.checksums
        kept = {instance.folder / name: checksum for name, checksum in files.items()}
        if not instance.archived and not instance.info.shared_files:
            with suppress(*disk.DAMAGE):
                kept.update(instance.artifacts())
        for path, checksum in kept.items():
            self._file(path, checksum)
        self._listed_files(instance)
        for info in instance.artifact_columns if instance.info.shared_files and not instance.archived else ():
            with suppress(*disk.DAMAGE):
                self._shared_artifacts(instance, instance.stored(info.name))
        for folder, _, found in os.walk(instance.folder):
            for path in (Path(folder, name) for name in found if not name.startswith(".")):
                is_gathered = instance.info.added_files and path.is_relative_to(instance.folder / "artifacts")
                if path not in kept and path != instance.folder / DESCRIPTION and not is_gathered:
                    self._report(path, "is not a file of this instance")
        if instance.archived:
            return
        for name in sorted(self._segments_of(instance)):
            if not self.store.catalog.segment(name):
                self._report(instance.folder, f"its call records {name} are missing")

    def _listed_files(self, instance: Instance) -> None:
        """Their paths do not tell whose they are, so each is named with the first instance that uses it."""
        for file, listed in instance.lists():
            if file.checksum in self._lists:
                continue
            with suppress(*disk.DAMAGE):
                for checksum in listed:
                    if checksum not in self._listed:
                        self._listed.add(checksum)
                        role = file.kind.role.format(file.owner)
                        user = f'{role} of "{instance.table.name}", instance {instance.info.id}'
                        self._file(instance.listed_path(checksum), checksum, f"; it belongs to {user}")
                self._lists.add(file.checksum)

    def _shared_artifacts(self, instance: Instance, column: StoredColumn) -> None:
        """Only those of the rows that differ from the last instance's."""
        place = instance.artifact_folder, column.info.folder, column.info.name
        earlier, rows = self._artifacts.get(place), positions(len(column))
        if earlier is not None:
            both = rows[: len(earlier)]
            rows = np.concatenate([both[in_other_places(earlier, both, column, both)], rows[len(both) :]])
        for cells in map(column.take, column.batches(rows)):
            for artifact in map(cells.artifact, cells.artifacts):
                self._file(Path(artifact.path), artifact.checksum)
        self._artifacts[place] = column

    def _segments_of(self, instance: Instance) -> set[str]:
        found = {name for builder in instance.info.builders for name in builder.segments}
        for builder in instance.info.builders:
            with suppress(*disk.DAMAGE):
                ranges = read_ranges(builder.calls if builder.more_segments else None, instance.path_of)
                for file in ranges.files.values():
                    if file not in self._segments:
                        self._segments[file] = read_origins(file, instance.path_of).used()
                    found.update(self._segments[file])
        return found

    def _file(self, path: Path, expected: str, suffix: str = "") -> None:
        try:
            status = path.stat()
            identity = (status.st_dev, status.st_ino or path, expected)
            if identity not in self._sound and identity not in self._damaged:
                (self._sound if disk.checksum(path) == expected else self._damaged).add(identity)
        except FileNotFoundError:
            self._report(path, f"is missing{suffix}")
        except OSError as error:
            self._report(path, f"cannot be read: {error.strerror}{suffix}")
        else:
            if identity in self._damaged:
                disk.distrust(path)  # so that the next execution does not link it, and mends it if it can
                self._report(path, f"is damaged: its content does not match its checksum{suffix}")

    def _description(self, path: Path, expected: Record) -> None:
        try:
            if path.read_bytes() == descriptions.dump(expected):
                return
            if descriptions.load(path, type(expected)).to_dict() != expected.to_dict():
                self._report(path, "differs from the catalog")
        except FileNotFoundError:
            self._report(path, "is missing")
        except FormatError:
            self._report(path, "is damaged: it is not a description")

    def _strays(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self._report(path, "is not in the catalog")


def _entries(folder: Path, known: set[str]) -> list[Path]:
    """Those of a folder that are neither hidden nor among the `known` names."""
    return sorted(folder / name for name in set(disk.names_in(folder)) - known if not name.startswith("."))


def mend(store: Store, objects: Objects, previous: Instance | None) -> int:
    """Give every instance good copies of what was found damaged, and count the files.

    Each file is replaced in one step by the content that it should have, so this needs no transaction.
    """
    suspects = objects.damaged | set(previous.damaged_files(objects.is_sound).values() if previous else ())
    if not (good := {checksum for checksum in suspects if objects.adopt(checksum)}):
        return 0
    objects.sync()
    with store.commit_lock():  # so that no instance is deleted or renamed meanwhile
        shared = {each for each in good if not disk.is_intact(store.layout.objects / each, each)}
        objects.publish(good)
        count, parts = 0, set[str]()
        for instance in live_instances(store):
            if not instance.folder.is_dir():
                continue
            own = ((instance.folder / name, checksum) for name, checksum in instance.info.checksums.items())
            for files in (own, instance.artifacts()):  # in this order, as the first has the artifacts' list
                with suppress(*disk.DAMAGE):
                    for path, checksum in files:
                        if checksum in good and not objects.is_sound(path, checksum):
                            disk.replace_with_link(objects.path(checksum), path)
                            count += 1
            with suppress(*disk.DAMAGE):
                parts.update(instance.listed_files() if shared else ())
    return count + len(parts & shared)
