"""Give an instance's artifacts their names, with few new files however many there are.

A few are linked into the instance's own folder. More go into a folder beside it, which later instances
share. Those that a later instance adds or changes are linked one by one into the table's `files`.
"""

import errno
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from tablevault.store import disk, system
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance, added_folder, file_stem
from tablevault.store.layout import SHARED_FILES
from tablevault.store.records import InstanceInfo, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace
from tablevault.values.column import Column, Frame, folded
from tablevault.values.file_names import path_of
from tablevault.values.records import Record

IN_EACH_INSTANCE = 12
LINKED_AGAIN = 256
"""If a table of up to so many rows changes its artifacts, they all get a new folder."""


class StagedArtifacts(Record, frozen=True):
    checksums: set[str] = set()
    """Of those that were linked anew."""
    shared: tuple[Path, str] | None = None
    """A new folder to share, and the name that it is to have."""
    added: dict[tuple[str, str], Path] = {}
    """The folder of each added one, by its name and checksum."""

    def commit(self, transaction: Transaction, table: TableInfo) -> None:
        if self.shared:
            transaction.move(self.shared[0], transaction.layout.table(table) / self.shared[1])
        root = str(transaction.layout.added_artifacts(table))
        for (name, checksum), staged in self.added.items():
            transaction.replace(staged, Path(added_folder(root, name, checksum)))  # one that is there stays


def stage_artifacts(
    workspace: Workspace, info: InstanceInfo, folder: Path, previous: Instance | None, *, is_planned: bool
) -> tuple[InstanceInfo, StagedArtifacts]:
    """`folder` is the new instance's. Gives `info` with the places of its artifacts."""
    columns = {each.name: workspace.column(each) for each in info.schema if each.encoding == "artifact"}
    if previous and previous.info.shared_files and previous.pin(workspace.objects):
        with suppress(*disk.DAMAGE):
            if shared := _sharing(workspace, info, columns, previous):
                return shared
    info, files = _with_subfolders(info, columns)
    is_own = is_planned or len(files) <= IN_EACH_INSTANCE
    name, root = f"{SHARED_FILES}-{secrets.token_hex(8)}", folder if is_own else workspace.scratch()
    (root / "artifacts").mkdir(parents=True)
    workspace.place(files, root / "artifacts")
    if not is_own:
        system.sync(disk.folders_of(root))
    info = info.but(shared_files=msgspec.UNSET if is_own else name, added_files=msgspec.UNSET)
    return info, StagedArtifacts(set(files.values()), None if is_own else (root, name))


def place_own_artifacts(workspace: Workspace, info: InstanceInfo, folder: Path) -> None:
    """For a revision, which only loses files. The sweep takes those from the folders that are shared."""
    if not info.shared_files:
        (folder / "artifacts").mkdir()
        for column in (each for each in info.schema if each.encoding == "artifact"):
            for files in workspace.column(column).artifacts():
                workspace.place(files, folder / "artifacts" / column.folder)


def _sharing(
    workspace: Workspace, info: InstanceInfo, columns: Mapping[str, StoredColumn], previous: Instance
) -> tuple[InstanceInfo, StagedArtifacts] | None:
    """None if a new folder is the better choice."""
    before = {each.name: each for each in previous.artifact_columns}
    if before.keys() != columns.keys():
        return None
    added, differs = set[tuple[str, str]](), False
    for name, now in columns.items():
        if now.info.digest != before[name].digest:
            then = workspace.column(before[name])
            had, has = (a.take(a.rows_not_in(b)).artifacts for a, b in ((then, now), (now, then)))
            added, differs = added | (has.items() - had.items()), differs or has != had
    if differs and (info.rows <= LINKED_AGAIN or 2 * len(added) > info.rows):
        return None
    kept = tuple(each.but(folder=before.get(each.name, each).folder) for each in info.schema)
    if differs and len(columns) > 1 and _with_subfolders(info, columns)[0].schema != kept:
        return None
    added_files = differs or previous.info.added_files
    info = info.but(schema=kept, shared_files=previous.info.shared_files, added_files=added_files)
    folders = {each: workspace.scratch() for each in added}
    for (name, checksum), folder in folders.items():
        workspace.place({name: checksum}, folder)
    system.sync([each for folder in folders.values() for each in disk.folders_of(folder)])
    return info, StagedArtifacts({checksum for _, checksum in added}, added=folders)


def _with_subfolders(
    info: InstanceInfo, columns: Mapping[str, StoredColumn]
) -> tuple[InstanceInfo, dict[str, str]]:
    """A column whose names clash with an earlier one's gets a sub-folder. Gives each file's checksum too."""
    files: dict[str, str] = {}
    schema = []
    for number, column in enumerate(info.schema):
        listed = columns[column.name].artifacts() if column.name in columns else ()
        own = {name: checksum for part in listed for name, checksum in part.items()}
        subfolder = f".{file_stem(number, column)}" if _clashes(files, own) else ""
        files |= {f"{subfolder}/{name}".lstrip("/"): checksum for name, checksum in own.items()}
        schema.append(column.but(folder=subfolder))
    return info.but(schema=tuple(schema)), files


def _clashes(placed: Mapping[str, str], more: Mapping[str, str]) -> bool:
    """Whether two columns' artifacts cannot share a folder."""
    if not placed or not more:
        return False
    placed, more = ({folded(name): checksum for name, checksum in each.items()} for each in (placed, more))
    both = {**placed, **more}
    folders = {str(parent) for name in both if "/" in name for parent in PurePosixPath(name).parents}
    return any(both[name] != checksum for name, checksum in placed.items()) or not folders.isdisjoint(both)


def whole_folder(instance: Instance) -> Path:
    """A folder with all of an instance's artifacts and no others."""
    if not instance.info.added_files:
        return instance.artifact_folder
    columns = instance.frame([each.name for each in instance.artifact_columns]).columns
    try:
        return _gather(instance, columns, instance.folder / "artifacts")
    except PermissionError:
        return _gather(instance, columns, Path(tempfile.mkdtemp(prefix="tablevault-artifacts-")))


def in_whole_folder(instance: Instance, frame: Frame) -> Frame:
    """Some of an instance's cells, with their artifacts in `whole_folder`, if the vault can be written to."""
    columns = {name: column for name, column in frame.columns.items() if column.artifacts}
    if instance.info.added_files and columns:
        with suppress(PermissionError):
            root = _gather(instance, columns, instance.folder / "artifacts")
            for name, column in columns.items():
                folder = root / instance.column_info(name).folder
                columns[name] = column.but(folder=str(folder), elsewhere={})
            return frame.but(columns=frame.columns | columns)
    return frame


def _gather(instance: Instance, columns: Mapping[str, Column], root: Path) -> Path:
    """These links are made when they are first asked for. No record names them."""
    try:
        root.mkdir(exist_ok=True)
        for name, column in columns.items():
            folder = root / instance.column_info(name).folder
            for artifact in map(column.artifact, column.artifacts):
                if not (target := Path(path_of(folder, artifact.name))).exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with suppress(FileExistsError):
                        disk.link(artifact.path, target)
    except OSError as error:
        if error.errno in (errno.EROFS, errno.ENOSPC):
            raise PermissionError from error
        raise
    return root
