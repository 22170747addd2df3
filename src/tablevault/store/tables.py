"""Tables and their drafts, as they are stored."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from tablevault.errors import ArgumentError
from tablevault.store import descriptions, disk, names, system
from tablevault.store.catalog import EVERYTHING, Catalog
from tablevault.store.layout import DESCRIPTION, DRAFT_PREFIX, Layout
from tablevault.store.records import DraftInfo, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace

BUILDER_SUFFIXES = (".yaml", ".yml")


def save(transaction: Transaction, workspace: Workspace, table: TableInfo) -> None:
    transaction.catalog.put_table(table)
    staged = workspace.stage(descriptions.dump(table))
    transaction.replace(staged, transaction.layout.table(table) / DESCRIPTION)


def create(transaction: Transaction, workspace: Workspace, table: TableInfo) -> None:
    take_name(transaction, workspace, table.name, table.id)
    save(transaction, workspace, table)


def archive(transaction: Transaction, workspace: Workspace, table: TableInfo) -> None:
    """Delete a table whose instances and drafts are being archived. Its description stays there too."""
    save(transaction, workspace, table.but(deleted=True))
    transaction.move(transaction.layout.table(table), workspace.scratch())
    transaction.catalog.add_erasure(table.id, EVERYTHING)


def take_name(transaction: Transaction, workspace: Workspace, name: str, table_id: str) -> None:
    """Make `name` free for a table, by ending another table's alias."""
    other = transaction.catalog.table_named(name)
    if other is None and transaction.is_taken(transaction.layout.tables / name):
        problem = f'the folder tables/{name} is in the way of a table "{name}"'
        raise ArgumentError(f"{problem}; move it out of the vault")
    if other is None or other.id == table_id:
        return
    if names.normal(other.name) == names.normal(name):
        raise ArgumentError(f'table "{other.name}" exists already; choose another name')
    aliases = tuple(alias for alias in other.aliases if names.normal(alias) != names.normal(name))
    save(transaction, workspace, other.but(aliases=aliases))


def read_draft(layout: Layout, table: TableInfo, version: str) -> DraftInfo | None:
    path = layout.draft(table, version) / DESCRIPTION
    return descriptions.load(path, DraftInfo) if path.is_file() else None


def draft_versions(layout: Layout, table: TableInfo) -> list[str]:
    folders = filter(is_draft, layout.table(table).glob(f"{DRAFT_PREFIX}*/"))
    return sorted(folder.name.removeprefix(DRAFT_PREFIX) for folder in folders)


def is_draft(folder: Path) -> bool:
    """An instance's folder may start with the same word, if its version does."""
    return folder.name.startswith(DRAFT_PREFIX) and not names.is_id(folder.name)


def draft_builders(layout: Layout, table: TableInfo, version: str) -> Path:
    return layout.draft(table, version) / "builders"


def save_draft(
    transaction: Transaction,
    workspace: Workspace,
    table: TableInfo,
    draft: DraftInfo,
    builders: Mapping[str, str],
) -> None:
    """Open a draft. One that it replaces goes to the archive."""
    folder = workspace.scratch()
    (folder / "builders").mkdir(parents=True)
    for name, text in builders.items():
        disk.write(folder / "builders" / f"{name}.yaml", text.encode())
    disk.write(folder / DESCRIPTION, descriptions.dump(draft))
    system.sync([folder.parent])
    archive_draft(transaction, table, draft.version)
    transaction.move(folder, transaction.layout.draft(table, draft.version))


def archive_draft(transaction: Transaction, table: TableInfo, version: str) -> None:
    if (draft := transaction.layout.draft(table, version)).exists():
        transaction.move(draft, transaction.layout.archive / table.id / "drafts" / names.new_id(version))


def current_version(catalog: Catalog, table: TableInfo) -> str | None:
    """In a table of an earlier release, it is that of the instance which readers got there."""
    if table.current or table.has_one_instance:
        return table.current or None
    latest = catalog.latest(table.id)
    return latest.version if latest else None


def with_current(catalog: Catalog, table: TableInfo, version: str) -> TableInfo:
    been = catalog.versions(table.id) if table.been_current is msgspec.UNSET else table.been_current
    return table.but(current=version, been_current=tuple(sorted({*been, version})))
