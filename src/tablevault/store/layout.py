"""Where everything lies in a vault."""

import os
import re
from pathlib import Path

from tablevault.store import names
from tablevault.store.records import TableInfo
from tablevault.values import hashing
from tablevault.values.file_names import unescaped

DESCRIPTION = "description.yaml"
DRAFT_PREFIX = "draft-"
SHARED_FILES = "files"


class Layout:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.description = root / DESCRIPTION
        self.git_attributes = root / ".gitattributes"
        self.code = root / "code"
        self.tables = root / "tables"
        self.metadata = root / "metadata"
        self.catalog = self.metadata / "catalog.sqlite"
        self.damaged_catalog = self.metadata / "catalog.damaged"
        """The catalog that the last rebuild replaced."""
        self.log = self.metadata / "operations.jsonl"
        self.objects = self.metadata / "objects"
        self.calls = self.metadata / "calls"
        self.archive = self.metadata / "archive"
        self.tombstones = self.metadata / "forgotten"
        self.work = self.metadata / "work"
        self.locks = self.metadata / "locks"
        self.applied_tombstones = self.tombstones / "applied.txt"
        self.remotes = self.metadata / "remotes"
        self.default_remote = self.remotes / "default"
        self.unsettled = self.remotes / "unsettled.json"
        self.folders = (self.code, self.tables, self.objects, self.calls, self.archive, self.work, self.locks)

    def table(self, table: TableInfo) -> Path:
        return self.archive / table.id if table.deleted else self.tables / table.name

    def instance(self, table: TableInfo, instance_id: str, *, archived: bool = False) -> Path:
        return (self.archive / table.id if archived else self.table(table)) / instance_id

    def draft(self, table: TableInfo, version: str) -> Path:
        return self.table(table) / f"{DRAFT_PREFIX}{version}"

    def added_artifacts(self, table: TableInfo) -> Path:
        return self.table(table) / SHARED_FILES / "artifacts"

    def shared_folders(self, table: TableInfo) -> list[Path]:
        """The folders of artifacts that a table's instances share."""
        found = self.table(table).glob(f"{SHARED_FILES}*/")
        return [path for path in found if re.fullmatch(f"{SHARED_FILES}(-[0-9a-f]{{16}})?", path.name)]

    def corrections(self, table: TableInfo) -> Path:
        return self.table(table) / "corrections"

    def correction_file(self, table: TableInfo, revision: int) -> Path:
        return self.corrections(table) / f"{revision:06}.jsonl"

    def segment(self, segment_id: str) -> Path:
        return self.calls / f"{segment_id}.parquet"

    def batch_notes(self, table_id: str, pool: str) -> Path:
        """Where a builder keeps the ids of the batches that it has out with a provider."""
        return self.calls / f"{table_id}-{pool}.pending.json"

    def all_batch_notes(self, table_id: str) -> list[Path]:
        return list(self.calls.glob(f"{table_id}-*.json"))

    def open_cascade(self, table_id: str, version: str, pool: str, question: str) -> Path:
        """Where a builder keeps its cascade's state until an instance has it."""
        return self.calls / f"{table_id}-{hashing.digest([version, pool, question])}.cascade"

    def open_cascades(self, table_id: str) -> list[Path]:
        return sorted(self.calls.glob(f"{table_id}-*.cascade"))

    def unfinished_work(self, table_id: str) -> list[Path]:
        """What a table's builders keep for a later run, outside any operation."""
        return [*self.all_batch_notes(table_id), *self.open_cascades(table_id)]

    def first_seen(self, fingerprint: str) -> Path:
        return self.calls / f"{fingerprint}.first-seen"

    def module(self, name: str) -> Path:
        return self.code / f"{name}.py"

    def archived_module(self, name: str) -> Path:
        return self.archive / "code" / f"{names.new_id(name)}.py"

    def archived_builder(self, table: TableInfo, name: str) -> Path:
        return self.archive / table.id / "builders" / f"{names.new_id(name)}.yaml"

    def artifact_name(self, path: str) -> str | None:
        """The artifact's name, if `path` is one that a read of this vault gave."""
        if not path.startswith(f"{self.tables}{os.sep}"):
            return None
        parts = Path(path).relative_to(self.tables).parts
        if len(parts) < 4 or parts[2] != "artifacts":
            return None
        return unescaped("/".join(parts[4:] if parts[3].startswith(".") and len(parts) > 4 else parts[3:]))

    def stored_path(self, path: str) -> str:
        """A path as the vault keeps it: relative, if it lies inside."""
        return self.relative(Path(path)) if Path(path).is_relative_to(self.root) else path

    def working_directory(self, stored: str | None) -> str:
        """The stored directory, or today's where a vault was moved away from it."""
        path = self.root / stored if stored is not None else None
        return str(path) if path and path.is_dir() else os.getcwd()

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def scrub(self, text: str) -> str:
        """Text that is to be stored, without the vault's own location."""
        return text.replace(str(self.root), "<vault>")

    def unscrub(self, text: str) -> str:
        return text.replace("<vault>", str(self.root))


def is_vault(folder: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(folder, DESCRIPTION)) and os.path.isdir(Layout(Path(folder)).metadata)
