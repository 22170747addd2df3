"""Read a finished instance, and stage and commit a new one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

import msgspec
import pyarrow as pa

from tablevault.errors import FormatError, NotFoundError, suggest
from tablevault.store import calls, columns, descriptions, disk, names, system, tables
from tablevault.store.calls import Origins
from tablevault.store.columns import Mark, Marked
from tablevault.store.layout import DESCRIPTION, Layout
from tablevault.store.moving import locate, ways_from_vault
from tablevault.store.objects import Objects
from tablevault.store.records import BuilderInfo, ColumnInfo, InstanceInfo, OperationInfo, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace
from tablevault.values.column import Column, Frame, folded

DATA_FOLDERS = ("data", "artifacts", "manifests", "marks")
"""What deleting an instance removes. The rest moves to the archive."""


def archived_files(info: InstanceInfo) -> dict[str, str]:
    """The checksum of each file that outlasts an instance's deletion, by its path."""
    return {name: sum_ for name, sum_ in info.checksums.items() if name.partition("/")[0] not in DATA_FOLDERS}


@dataclass(frozen=True)
class Instance:
    """A finished instance, read on demand."""

    layout: Layout
    table: TableInfo
    info: InstanceInfo
    archived: bool = False

    @property
    def folder(self) -> Path:
        return self.layout.instance(self.table, self.info.id, archived=self.archived)

    @property
    def artifact_folder(self) -> Path:
        return self.folder / "artifacts"

    @cached_property
    def _names(self) -> dict[str, str]:
        return {checksum: name for name, checksum in self.info.checksums.items()}

    def path_of(self, checksum: str) -> Path:
        return self.folder / self._names[checksum]

    def column_info(self, name: str) -> ColumnInfo:
        if (info := self.info.columns.get(name)) is None:
            raise NotFoundError(
                f'table "{self.table.name}" has no column "{name}".{suggest(name, self.info.columns)}'
            )
        return info

    def marked(self, name: str) -> Marked:
        info = self.column_info(name)
        return columns.read_column(info, self.path_of, str(self.artifact_folder / info.folder))

    def column(self, name: str) -> Column:
        return self.marked(name).column

    def marks(self, name: str) -> list[tuple[int, Mark]]:
        """A column's marks, failures included, without reading its cells."""
        return columns.read_marks(self.column_info(name), self.path_of)

    def key(self) -> list[Column]:
        return [self.column(name) for name in self.info.primary_key]

    def frame(self, wanted: Sequence[str] | None = None) -> Frame:
        wanted = list(self.info.columns) if wanted is None else wanted
        if self.info.rows < 50_000:
            return Frame({name: self.column(name) for name in wanted}, self.info.rows)
        with ThreadPoolExecutor() as pool:
            return Frame(dict(zip(wanted, pool.map(self.column, wanted), strict=True)), self.info.rows)

    def origins(self, builder: BuilderInfo) -> Origins:
        return (
            calls.read_origins(builder.calls, self.path_of) if builder.calls else Origins.none(self.info.rows)
        )

    def source_rows(self, builder: BuilderInfo) -> pa.Table:
        """For each row that a query made, the numbers of its source rows."""
        checksum = builder.source_rows
        return columns.read_table(self.path_of(checksum), checksum) if checksum else pa.table({})

    def _texts(self, folder: str) -> dict[str, str]:
        listed = (name for name in self.info.checksums if name.startswith(f"{folder}/"))
        return {PurePosixPath(name).stem: self.text(name) for name in listed}

    def text(self, name: str) -> str:
        """A builder or a module, by its path in the instance. Another link serves if that one is damaged."""
        checksum = self.info.checksums[name]
        try:
            return disk.read_checked(self.folder / name, checksum).decode()
        except (FormatError, FileNotFoundError):
            if not disk.is_sound(shared := self.layout.objects / checksum, checksum):
                raise
            return disk.read_checked(shared, checksum).decode()

    def builder_texts(self) -> dict[str, str]:
        return self._texts("builders")

    def module_texts(self) -> dict[str, str]:
        return self._texts("code")

    def artifacts(self) -> Iterator[tuple[Path, str]]:
        """The path and checksum of each artifact."""
        for info in self.info.schema:
            folder = self.artifact_folder / info.folder
            for name, checksum in columns.read_manifest(info, self.path_of).items():
                yield folder / name, checksum

    def locate(self, stored_path: str) -> str:
        """Where a file or folder that it names is now."""
        return locate(self.layout, self.info, stored_path)

    def damaged_files(self, is_sound: Callable[[Path, str], bool] = disk.is_sound) -> dict[Path, str]:
        """The checksum that each damaged or missing file should have.

        Artifacts can be far larger than the rest, so they are hashed only if they were touched, or if
        `verify` or a call has found them damaged.
        """
        own = {self.folder / name: checksum for name, checksum in self.info.checksums.items()}
        found = {path: checksum for path, checksum in own.items() if not is_sound(path, checksum)}
        with suppress(FormatError, FileNotFoundError):  # then the list of artifacts is among those found
            found |= {path: sum_ for path, sum_ in self.artifacts() if not disk.is_intact(path, sum_)}
        return found

    def link_into(
        self, objects: Objects, wanted: Sequence[ColumnInfo], builders: Sequence[BuilderInfo] = ()
    ) -> bool:
        """Link some columns' and builders' files into an operation's objects. False if one is damaged."""
        own = [checksum for info in wanted for checksum in (info.checksum, info.manifest, info.marks)]
        own += [checksum for each in builders for checksum in (each.calls, each.source_rows)]
        if not all(objects.adopt(checksum, self.path_of(checksum)) for checksum in own if checksum):
            return False
        return all(
            objects.adopt(checksum, f"{self.artifact_folder / info.folder}/{name}", quick=True)
            for info in wanted
            for name, checksum in columns.read_manifest(info, objects.path).items()
        )

    def require_linked(
        self, objects: Objects, wanted: Sequence[ColumnInfo], builders: Sequence[BuilderInfo] = ()
    ) -> None:
        if not self.link_into(objects, wanted, builders):
            raise FormatError(
                f'instance {self.info.id} of "{self.table.name}" is damaged; verify() names the files'
            )


@dataclass(frozen=True)
class StagedInstance:
    """An instance whose files are all on disk, in a work folder."""

    workspace: Workspace
    folder: Path
    info: InstanceInfo
    objects: set[str]

    def commit(self, transaction: Transaction, operation: OperationInfo) -> InstanceInfo:
        catalog = transaction.catalog
        table = catalog.table(self.info.table_id)
        assert table is not None  # the operation's lock keeps it
        info = self.info.but(
            id=names.new_id(self.info.version),
            table=table.name,
            sequence=catalog.last_sequence() + 1,
            author=operation.author,
            operation=operation.id,
            created=names.now(),
        )
        disk.write(self.folder / DESCRIPTION, descriptions.dump(info))
        disk.seal(self.folder / DESCRIPTION)
        self.workspace.objects.publish(self.objects)
        catalog.add_instance(info)
        transaction.move(self.folder, transaction.layout.instance(table, info.id))
        if table.single_active or table.has_side_effects:
            tables.save(transaction, self.workspace, table.but(retired=info.sequence - 1))
        return info


def stage(
    workspace: Workspace, info: InstanceInfo, builders: Mapping[str, str], modules: Mapping[str, str]
) -> StagedInstance:
    """Lay out an instance whose columns are among the workspace's objects."""
    objects = workspace.objects
    files = {f"builders/{name}.yaml": objects.put_bytes(text.encode()) for name, text in builders.items()}
    files |= {f"code/{name}.py": objects.put_bytes(text.encode()) for name, text in modules.items()}
    files |= {f"calls/{builder.name}.parquet": builder.calls for builder in info.builders if builder.calls}
    files |= {f"sources/{each.name}.parquet": each.source_rows for each in info.builders if each.source_rows}
    artifacts: dict[str, str] = {}
    schema = []
    for number, column in enumerate(info.schema):
        stem = f"{number:04}-{names.slug(column.name)}"
        parts = {f"data/{stem}.parquet": column.checksum, f"manifests/{stem}.json": column.manifest}
        files |= {
            name: sum_ for name, sum_ in {**parts, f"marks/{stem}.parquet": column.marks}.items() if sum_
        }
        manifest = columns.read_manifest(column, objects.path)
        subfolder = f".{stem}" if _clashes(artifacts, manifest) else ""
        artifacts |= {f"{subfolder}/{name}".lstrip("/"): checksum for name, checksum in manifest.items()}
        schema.append(column.but(folder=subfolder))
    folder = workspace.scratch()
    (folder / "artifacts").mkdir(parents=True)
    workspace.place(files, folder)
    workspace.place(artifacts, folder / "artifacts")
    objects.sync()
    system.sync([folder.parent, *disk.folders_of(folder)])
    if not info.edited:
        own_code = (path for each in info.builders if each.own_code for path in each.own_code.folders)
        named = [info.working_directory or "", *(each.path for each in info.sources), *own_code]
        info = info.but(outside=ways_from_vault(workspace.layout, named) or msgspec.UNSET)
    info = info.but(schema=tuple(schema), checksums=dict(sorted(files.items())))
    return StagedInstance(workspace, folder, info, {*files.values(), *artifacts.values()})


def stage_remains(workspace: Workspace, info: InstanceInfo) -> Path:
    """What the archive keeps of an instance whose folder is lost, from the catalog and the objects."""
    kept = {name: sum_ for name, sum_ in archived_files(info).items() if workspace.objects.adopt(sum_)}
    (folder := workspace.scratch()).mkdir()
    workspace.place(kept, folder)
    disk.write(folder / DESCRIPTION, descriptions.dump(info))
    disk.seal(folder / DESCRIPTION)
    system.sync([folder.parent, *disk.folders_of(folder)])
    return folder


def _clashes(placed: Mapping[str, str], more: Mapping[str, str]) -> bool:
    """Whether two columns' artifacts cannot share a folder."""
    if not placed or not more:
        return False
    placed, more = ({folded(name): checksum for name, checksum in each.items()} for each in (placed, more))
    both = {**placed, **more}
    folders = {str(parent) for name in both if "/" in name for parent in PurePosixPath(name).parents}
    return any(both[name] != checksum for name, checksum in placed.items()) or not folders.isdisjoint(both)
