"""A finished instance: which files it has, and how they are read.

To give instances another kind of file, add it to `KINDS`. It is then verified, mended, pushed, merged,
forgotten and archived as its entry says.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Literal

import pyarrow as pa

from tablevault.errors import FormatError, NotFoundError, suggest
from tablevault.store import disk, names, parts
from tablevault.store.calls import Origins, read_origin, read_origins
from tablevault.store.columns import StoredColumn
from tablevault.store.layout import Layout
from tablevault.store.marks import Mark, as_mark
from tablevault.store.objects import Objects
from tablevault.store.parquet import PathOf, is_list, read_rows_table
from tablevault.store.records import BuilderInfo, ColumnInfo, InstanceInfo, TableInfo
from tablevault.store.store import Store
from tablevault.store.watching import locate
from tablevault.values import hashing
from tablevault.values.column import Column, Frame, Rows
from tablevault.values.file_names import path_of
from tablevault.values.records import Record


class FileKind(Record, frozen=True):
    role: str
    """For messages. `{}` stands for the column or the builder that the file belongs to."""
    form: Literal["text", "file", "column", "ranges", "rows"]
    """A `column` may list its parts, and `ranges` may list other files. `rows` is a table in such ranges,
    with an entry for each row, which `InstanceBuilder` keeps in line with the rows by itself."""
    rows: Literal["follows", "stays", "goes"] = "stays"
    """What becomes of the file when rows are added, dropped or moved."""
    has_data: bool = False
    """It can hold something of users' cells."""
    is_archived: bool = False
    """It outlasts the deletion of its instance."""
    field: str | None = None
    """The field of the description that names it. With none, `checksums` alone does."""


KINDS = {
    "builders": FileKind('builder "{}"', "text", is_archived=True),
    "code": FileKind('module "{}"', "text", is_archived=True),
    "data": FileKind('column "{}"', "column", "follows", has_data=True, field="checksum"),
    "manifests": FileKind('the files of column "{}"', "file", "follows", has_data=True, field="manifest"),
    "marks": FileKind('the marks on column "{}"', "ranges", "follows", has_data=True, field="marks"),
    "arrivals": FileKind("the record of arrivals", "column", "follows", field="arrivals"),
    "calls": FileKind('the origins of builder "{}"', "ranges", "follows", is_archived=True, field="calls"),
    "sources": FileKind(
        'the source rows of builder "{}"', "rows", "follows", is_archived=True, field="source_rows"
    ),
    "cascades": FileKind('the cascade of builder "{}"', "ranges", has_data=True, field="cascade"),
    "blocks": FileKind('the block hashes of builder "{}"', "file", "goes", field="blocks"),
}
"""By the folder that the files lie in."""

DATA_FOLDERS = ("artifacts", *(folder for folder, kind in KINDS.items() if not kind.is_archived))
"""What deleting an instance removes. The rest moves to the archive."""


class Attachment(Record, frozen=True):
    """One file of an instance."""

    folder: str
    owner: str
    """The name of the column, builder or module that it belongs to."""
    checksum: str
    stem: str

    @property
    def kind(self) -> FileKind:
        return KINDS[self.folder]

    def path(self, path_of: PathOf) -> str:
        """In the instance's folder."""
        if self.kind.form == "text":
            return f"{self.folder}/{self.stem}.{'py' if self.folder == 'code' else 'yaml'}"
        return f"{self.folder}/{self.stem}.{'json' if is_list(path_of(self.checksum)) else 'parquet'}"

    def listed(self, path_of: PathOf) -> Iterable[str]:
        """The files that it lists, which lie only among the vault's objects. Artifacts are left out."""
        if self.kind.form == "column":
            return parts.listed_parts(self.checksum, path_of) if is_list(path_of(self.checksum)) else ()
        return parts.listed_ranges(self.checksum, path_of) if self.kind.form in ("ranges", "rows") else ()


def attachments(info: InstanceInfo) -> Iterator[Attachment]:
    """Every file of an instance but its description and its artifacts."""
    for number, column in enumerate(info.schema):
        yield from _named_by(column, column.name, file_stem(number, column))
    for column in info.arrivals.columns if info.arrivals else ():
        yield Attachment("arrivals", column.name, column.checksum, column.name)
    for builder in info.builders:
        yield from _named_by(builder, builder.name, builder.name)
    for path, checksum in info.checksums.items():
        folder, _, name = path.rpartition(".")[0].partition("/")
        if folder in KINDS and KINDS[folder].field is None:
            yield Attachment(folder, name, checksum, name)


def _named_by(record: ColumnInfo | BuilderInfo, owner: str, stem: str) -> Iterator[Attachment]:
    for folder, kind in KINDS.items():
        if kind.field and (value := getattr(record, kind.field, None)):
            yield Attachment(folder, owner, value if isinstance(value, str) else value.state, stem)


def archived_files(info: InstanceInfo) -> dict[str, str]:
    """The checksum of each file that outlasts an instance's deletion, by its path."""
    return {name: sum_ for name, sum_ in info.checksums.items() if name.partition("/")[0] not in DATA_FOLDERS}


def file_stem(number: int, column: ColumnInfo) -> str:
    return f"{number:04}-{names.slug(column.name)}"


class Instance(Record, frozen=True, dict=True):
    """A finished instance, read on demand."""

    layout: Layout
    table: TableInfo
    info: InstanceInfo
    archived: bool = False
    is_pinned: bool = False
    """It is archived, and an unfinished operation still shares its files."""

    @cached_property
    def folder(self) -> Path:
        return self.layout.instance(self.table, self.info.id, archived=self.archived)

    @property
    def artifact_folder(self) -> Path:
        """Where most of its artifacts lie: all of them and no others, unless `info.added_files`."""
        shared = self.info.shared_files
        return (self.layout.table(self.table) / shared if shared else self.folder) / "artifacts"

    @cached_property
    def _names(self) -> dict[str, str]:
        return {checksum: name for name, checksum in self.info.checksums.items()}

    def path_of(self, checksum: str) -> Path:
        name = self._names.get(checksum)
        is_own = name and not (self.archived and name.partition("/")[0] in DATA_FOLDERS)
        return self.folder / self._names[checksum] if is_own else self.listed_path(checksum)

    def listed_path(self, checksum: str) -> Path:
        """Of a file that a list names."""
        return self.layout.objects / checksum

    def column_info(self, name: str) -> ColumnInfo:
        if (info := self.info.columns.get(name)) is None:
            hint = suggest(name, self.info.columns)
            raise NotFoundError(f'table "{self.table.name}" has no column "{name}".{hint}')
        return info

    def stored(self, name: str) -> StoredColumn:
        """A column, of which nothing is read yet."""
        info = self.column_info(name)
        return StoredColumn(info, self.path_of, partial(self._place, self.artifact_folder / info.folder))

    def _place(self, folder: Path, cells: Column) -> Column:
        return cells.but(folder=str(folder), elsewhere=self._added(cells.artifacts))

    def _added(self, artifacts: Mapping[str, str]) -> dict[str, str]:
        """The folder of each that was added since its shared folder was made."""
        if not self.info.added_files:
            return {}
        root = str(self.layout.added_artifacts(self.table))
        folders = {name: added_folder(root, name, checksum) for name, checksum in artifacts.items()}
        return {name: folder for name, folder in folders.items() if os.path.isdir(folder)}

    def column(self, name: str) -> Column:
        return self.stored(name).whole()

    def marks(self, name: str) -> list[tuple[int, Mark]]:
        """A column's marks, failures included, without reading its cells."""
        return [(row, as_mark(fact)) for row, fact in self.stored(name).marks.all().items()]

    def predictions(self, name: str) -> dict[int, Mark]:
        """The marks of a column's predicted cells."""
        marks = self.marks(name) if name in self.info.columns and self.info.columns[name].predicted else ()
        return {row: mark for row, mark in marks if mark.state == "predicted"}

    def key(self) -> list[Column]:
        return [self.column(name) for name in self.info.primary_key]

    def stored_key(self) -> list[StoredColumn]:
        return [self.stored(name) for name in self.info.primary_key]

    def frame(self, wanted: Sequence[str] | None = None, rows: Rows | None = None) -> Frame:
        """With `rows`, only the parts that have those are read."""
        stored = {name: self.stored(name) for name in (self.info.columns if wanted is None else wanted)}
        if rows is None:
            return Frame({name: column.whole() for name, column in stored.items()}, self.info.rows)
        return Frame({name: column.take(rows) for name, column in stored.items()}, len(rows))

    def origins(self, builder: BuilderInfo) -> Origins:
        return read_origins(builder.calls, self.path_of) if builder.calls else Origins.none(self.info.rows)

    def origin(self, builder: BuilderInfo, row: int) -> tuple[str, int] | None:
        return read_origin(builder.calls, self.path_of, row) if builder.calls else None

    def segments(self, builder: BuilderInfo) -> tuple[str, ...]:
        """Those that its rows' calls lie in."""
        return self.origins(builder).used() if builder.more_segments else builder.segments

    def source_rows(self, builder: BuilderInfo) -> pa.Table:
        """For each row that a query made, the numbers of its source rows."""
        checksum = builder.source_rows
        return read_rows_table(checksum, self.path_of) if checksum else pa.table({})

    def _texts(self, folder: str) -> dict[str, str]:
        listed = (name for name in self.info.checksums if name.startswith(f"{folder}/"))
        return {PurePosixPath(name).stem: self.text(name) for name in listed}

    def text(self, name: str) -> str:
        """A builder or a module, by its path in the instance. Another link serves if that one is damaged."""
        checksum = self.info.checksums[name]
        try:
            return disk.read_checked(self.folder / name, checksum).decode()
        except disk.DAMAGE:
            if not disk.is_sound(shared := self.layout.objects / checksum, checksum):
                raise
            return disk.read_checked(shared, checksum).decode()

    def builder_texts(self) -> dict[str, str]:
        return self._texts("builders")

    def module_texts(self) -> dict[str, str]:
        return self._texts("code")

    @property
    def artifact_columns(self) -> list[ColumnInfo]:
        return [info for info in self.info.schema if info.encoding == "artifact"]

    @property
    def artifacts_key(self) -> tuple[object, ...]:
        """Equal for instances whose `artifacts` are the very same files."""
        listed = ((each.folder, each.digest) for each in self.artifact_columns)
        return self.artifact_folder, self.info.added_files, *listed

    def artifacts(self) -> Iterator[tuple[Path, str]]:
        """The path and checksum of each artifact."""
        for info in self.artifact_columns:
            folder = self.artifact_folder / info.folder
            for files in self.stored(info.name).artifacts():
                added = self._added(files)
                for name, checksum in files.items():
                    yield Path(path_of(added.get(name, folder), name)), checksum

    def lists(self) -> Iterator[tuple[Attachment, Iterable[str]]]:
        """Each of its files that lists others, and the files that it lists. Those are read on demand."""

        def listed(file: Attachment) -> Iterator[str]:
            path_of = self.path_of if self.path_of(file.checksum).exists() else self.listed_path
            yield from file.listed(path_of)

        has_data = not self.archived or self.is_pinned
        for file in attachments(self.info) if self._lists else ():
            if file.checksum in self._lists and (has_data or file.kind.is_archived):
                yield file, listed(file)

    @cached_property
    def _lists(self) -> set[str]:
        files = self.info.checksums.items()
        return {sum_ for name, sum_ in files if name.endswith(".json") and not name.startswith("manifests/")}

    def listed_files(self) -> Iterator[str]:
        """The objects that its own files list: the parts of what is too long for one file."""
        return (checksum for _, listed in self.lists() for checksum in listed)

    def locate(self, stored_path: str) -> str:
        """Where a file or folder that it names is now."""
        return locate(self.layout, self.info, stored_path)

    def damaged_files(self, is_sound: Callable[[Path, str], bool] = disk.is_sound) -> dict[Path, str]:
        """The checksum that each damaged or missing file should have.

        Artifacts and parts can be far larger than the rest, so they are hashed only if they were touched, or
        if `verify` or a read has found them damaged.
        """
        own = {self.folder / name: checksum for name, checksum in self.info.checksums.items()}
        found = {path: checksum for path, checksum in own.items() if not is_sound(path, checksum)}
        with suppress(*disk.DAMAGE):  # then a list is among those found
            listed = ((self.listed_path(checksum), checksum) for checksum in self.listed_files())
            found |= {path: sum_ for path, sum_ in listed if not disk.is_intact(path, sum_)}
            found |= {path: sum_ for path, sum_ in self.artifacts() if not disk.is_intact(path, sum_)}
        return found

    def pin(self, objects: Objects) -> bool:
        """Keep the objects that its files list in the vault, for an operation. False if it was deleted."""
        if self.info.shared_files or self._lists:
            objects.pin(self.info.id)
        return self.folder.is_dir()

    def lend(self, objects: Objects, name: str) -> StoredColumn | None:
        """A column whose files an operation may share. None if there is no such column, or it is damaged."""
        if (info := self.info.columns.get(name)) is None or not self.pin(objects):
            return None
        is_held = all(objects.adopt(each, self.path_of(each)) for each in parts.own_files(info))
        return StoredColumn(info, objects.find) if is_held else None

    def link_into(self, objects: Objects, part: InstanceInfo, *, checks_all: bool = True) -> bool:
        """Let an operation share the files of `part`, which is some of its `info`. False if one is damaged.

        Without `checks_all`, the files that are only listed, however many, are not looked at.
        """
        files = list(attachments(part))
        if not self.pin(objects) or not all(self._adopt(objects, each) for each in files):
            return False
        parts_and_ranges = (checksum for each in files for checksum in each.listed(objects.find))
        if checks_all and not all(map(objects.is_there, parts_and_ranges)):
            return False
        columns = (StoredColumn(info, objects.find) for info in part.schema if info.encoding == "artifact")
        lists = ((self.artifact_folder / c.info.folder, each) for c in columns for each in c.artifacts())
        artifacts = ((path_of(folder, name), sum_) for folder, each in lists for name, sum_ in each.items())
        if self.info.shared_files:
            return not checks_all or all(objects.is_there(checksum) for _, checksum in artifacts)
        return all(objects.adopt(checksum, path, quick=True) for path, checksum in artifacts)

    def _adopt(self, objects: Objects, file: Attachment) -> bool:
        if objects.adopt(file.checksum, self.path_of(file.checksum)):
            return True
        if file.kind.form == "text":  # git may have changed its line ends, which reading it undoes
            objects.put_bytes(self.text(file.path(self.path_of)).encode())
        return file.kind.form == "text"

    def require_linked(self, objects: Objects, part: InstanceInfo) -> None:
        if not self.link_into(objects, part, checks_all=False):
            raise self.damage()

    def damage(self) -> FormatError:
        which = f'instance {self.info.id} of "{self.table.name}"'
        return FormatError(f"{which} is damaged; verify() names the files")


def added_folder(root: str, name: str, checksum: str) -> str:
    """Each added artifact has a folder to itself, so that its name can clash with no other."""
    return os.path.join(root, f".{hashing.digest([name, checksum])}")


def instance_by_id(store: Store, instance_id: str) -> Instance | None:
    """An instance of any table, even a deleted one."""
    for archived in (False, True):
        info = store.catalog.instance(instance_id, archived=archived)
        if info and (table := store.catalog.table(info.table_id)):
            return Instance(store.layout, table, info, archived)
    return None


def live_instances(store: Store) -> list[Instance]:
    known = {table.id: table for table in store.catalog.tables()}
    return [Instance(store.layout, known[info.table_id], info) for info in store.catalog.instances()]
