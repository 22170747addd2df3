"""Where everything lies in a vault."""

from dataclasses import dataclass
from pathlib import Path

from tablevault.store.records import TableInfo

DESCRIPTION = "description.yaml"
DRAFT_PREFIX = "draft-"


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def description(self) -> Path:
        return self.root / DESCRIPTION

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def tables(self) -> Path:
        return self.root / "tables"

    @property
    def metadata(self) -> Path:
        return self.root / "metadata"

    @property
    def catalog(self) -> Path:
        return self.metadata / "catalog.sqlite"

    @property
    def log(self) -> Path:
        return self.metadata / "operations.jsonl"

    @property
    def objects(self) -> Path:
        return self.metadata / "objects"

    @property
    def calls(self) -> Path:
        return self.metadata / "calls"

    @property
    def archive(self) -> Path:
        return self.metadata / "archive"

    @property
    def work(self) -> Path:
        return self.metadata / "work"

    @property
    def locks(self) -> Path:
        return self.metadata / "locks"

    @property
    def folders(self) -> list[Path]:
        return [self.code, self.tables, self.objects, self.calls, self.archive, self.work, self.locks]

    def table(self, table: TableInfo) -> Path:
        return self.archive / table.id if table.deleted else self.tables / table.name

    def instance(self, table: TableInfo, instance_id: str, *, archived: bool = False) -> Path:
        return (self.archive / table.id if archived else self.table(table)) / instance_id

    def draft(self, table: TableInfo, version: str) -> Path:
        return self.table(table) / f"{DRAFT_PREFIX}{version}"

    def corrections(self, table: TableInfo) -> Path:
        return self.table(table) / "corrections"

    def correction_file(self, table: TableInfo, revision: int) -> Path:
        return self.corrections(table) / f"{revision:06}.jsonl"

    def segment(self, segment_id: str) -> Path:
        return self.calls / f"{segment_id}.parquet"

    def pool_notes(self, pool: str) -> Path:
        return self.calls / f"{pool}.pending.json"

    def relative(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def scrub(self, text: str) -> str:
        """Text that is to be stored, without the vault's own location."""
        return text.replace(str(self.root), "<vault>")
