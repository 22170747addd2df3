"""Lay out a new instance in a work folder, and commit it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tablevault.store import descriptions, disk, names, parts, system, tables
from tablevault.store.artifacts import StagedArtifacts, file_stem, stage_artifacts
from tablevault.store.instances import Instance, archived_files
from tablevault.store.layout import DESCRIPTION
from tablevault.store.moving import ways_from_vault
from tablevault.store.objects import Objects
from tablevault.store.parquet import is_list
from tablevault.store.records import InstanceInfo, OperationInfo, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace


@dataclass(frozen=True)
class StagedInstance:
    """An instance whose files are all on disk, in a work folder."""

    workspace: Workspace
    folder: Path
    info: InstanceInfo
    objects: set[str]
    artifacts: StagedArtifacts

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
        self.enter(transaction, table, info)
        if table.single_active or table.has_side_effects:
            tables.save(transaction, self.workspace, table.but(retired=info.sequence - 1))
        return info

    def enter(self, transaction: Transaction, table: TableInfo, info: InstanceInfo) -> None:
        """`info` has its id, its author and its place in the vault's order."""
        disk.write(self.folder / DESCRIPTION, descriptions.dump(info))
        disk.seal(self.folder / DESCRIPTION)
        self.workspace.objects.publish(self.objects)
        self.artifacts.commit(transaction, table)
        transaction.catalog.add_instance(info)
        transaction.move(self.folder, transaction.layout.instance(table, info.id))


def stage(
    workspace: Workspace,
    info: InstanceInfo,
    builders: Mapping[str, str],
    modules: Mapping[str, str],
    previous: Instance | None = None,
    *,
    is_planned: bool = False,
    is_received: bool = False,
) -> StagedInstance:
    """Lay out an instance whose columns are among the workspace's objects.

    It may share the artifact folder of `previous`, an instance of the same table. With `is_received`, its
    builders ran elsewhere.
    """
    objects = workspace.objects
    files = {f"builders/{name}.yaml": objects.put_bytes(text.encode()) for name, text in builders.items()}
    files |= {f"code/{name}.py": objects.put_bytes(text.encode()) for name, text in modules.items()}
    data, listed = data_files(objects, info)
    (folder := workspace.scratch()).mkdir()
    workspace.place(files := files | data, folder)
    info, artifacts = stage_artifacts(workspace, info, folder, previous, is_planned=is_planned)
    objects.sync()
    system.sync([folder.parent, *disk.folders_of(folder)])
    if not info.edited and not is_received:
        own_code = (path for each in info.builders if each.own_code for path in each.own_code.folders)
        named = [info.working_directory or "", *(each.path for each in info.sources), *own_code]
        info = info.but(outside=ways_from_vault(workspace.layout, named) or msgspec.UNSET)
    info = info.but(checksums=dict(sorted(files.items())))
    used = {*files.values(), *listed, *artifacts.checksums}
    return StagedInstance(workspace, folder, info, used & objects.own(), artifacts)


def data_files(objects: Objects, info: InstanceInfo) -> tuple[dict[str, str], list[str]]:
    """The checksums of the instance's own files by their paths, and those of the objects that they list."""
    files, listed = {}, list[str]()

    def add(stem: str, checksum: str | None) -> None:
        if checksum:
            files[f"{stem}.json" if is_list(objects.find(checksum)) else f"{stem}.parquet"] = checksum

    for builder in info.builders:
        for folder, checksum in builder.row_files.items():
            add(f"{folder}/{builder.name}", checksum)
            listed += parts.listed_ranges(checksum, objects.find)
        add(f"blocks/{builder.name}", builder.blocks)
    for number, column in enumerate(info.schema):
        for folder, checksum in (
            ("data", column.checksum),
            ("manifests", column.manifest),
            ("marks", column.marks),
        ):
            add(f"{folder}/{file_stem(number, column)}", checksum)
        listed += parts.listed_files(column, objects.find)
    for column in info.arrivals.columns if info.arrivals else ():
        add(f"arrivals/{column.name}", column.checksum)
        listed += parts.listed_files(column, objects.find)
    return files, listed


def stage_remains(workspace: Workspace, info: InstanceInfo) -> Path:
    """What the archive keeps of an instance whose folder is lost, from the catalog and the objects."""
    kept = {name: sum_ for name, sum_ in archived_files(info).items() if workspace.objects.adopt(sum_)}
    (folder := workspace.scratch()).mkdir()
    workspace.place(kept, folder)
    disk.write(folder / DESCRIPTION, descriptions.dump(info))
    disk.seal(folder / DESCRIPTION)
    system.sync([folder.parent, *disk.folders_of(folder)])
    return folder
