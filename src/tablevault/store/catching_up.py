"""Notice a catalog that is older than the vault's files, as after a restored backup or a hasty copy."""

import os
from contextlib import suppress
from pathlib import Path

from tablevault.errors import FormatError, StorageError, warn
from tablevault.store import descriptions, log, names
from tablevault.store.layout import DESCRIPTION
from tablevault.store.rebuild import rebuild_catalog
from tablevault.store.records import InstanceInfo, TableInfo
from tablevault.store.store import Store


def catch_up(store: Store, author: str, *, only_by_log: bool = False) -> None:
    """Rebuild the catalog if it is behind. The check lists the tables' folders, and reads no data."""

    def find() -> str | None:
        return _behind_the_log(store) or (None if only_by_log else _behind_the_folders(store))

    with suppress(FileNotFoundError):  # a commit is moving things, so the check below decides
        if not find():
            return
    with store.commit_lock():
        if not (missing := find()):
            return
        try:
            rebuild_catalog(store, author)
            outcome = "It has been rebuilt from them; verify() lists anything else that is missing."
        except StorageError:
            outcome = "It cannot be rebuilt without writing, so reads show the vault as it was earlier."
    message = (
        f"the catalog of {store.layout.root} was behind the vault's files: it lacked {missing}. {outcome}"
    )
    warn(message)


def _behind_the_log(store: Store) -> str | None:
    last = log.last_hash(store.layout.log)
    if last == (head := store.catalog.fact("log_head", "")) or not store.is_commit_finished:
        return None
    is_continued = any(entry and entry.previous == head for entry, _ in log.read(store.layout.log))
    return "the last operations in the log" if is_continued else None


def _behind_the_folders(store: Store) -> str | None:
    """Only what a rebuild would take in counts. A folder that someone copied or damaged is left to verify."""
    layout = store.layout
    known = {table.name: table for table in store.catalog.tables()}
    ids = store.catalog.all_instance_ids()
    for name in os.listdir(layout.tables) if layout.tables.is_dir() else ():
        table = known.get(name)
        if (stored := _newer_table(layout.tables / name, table)) is not None:
            return f'the table "{stored.name}" as it is now'
        if table is None:
            continue
        if layout.correction_file(table, table.corrections + 1).exists():
            return f'corrections of "{name}"'
        for folder in sorted(set(os.listdir(layout.table(table))) - ids):
            if names.is_id(folder) and _is_new_instance(store, table, folder):
                return f'the instance {folder} of "{name}"'
    return None


def _newer_table(folder: Path, known: TableInfo | None) -> TableInfo | None:
    with suppress(FormatError, OSError):
        if known is None or (folder / DESCRIPTION).read_bytes() != descriptions.dump(known):
            stored = descriptions.load(folder / DESCRIPTION, TableInfo)
            is_newer = known is None or stored.id != known.id or stored.retired > known.retired
            return stored if stored.name == folder.name and is_newer else None
    return None


def _is_new_instance(store: Store, table: TableInfo, instance_id: str) -> bool:
    with suppress(FormatError, OSError):
        info = descriptions.load(store.layout.instance(table, instance_id) / DESCRIPTION, InstanceInfo)
        is_in_place = (info.id, info.table_id) == (instance_id, table.id)
        return is_in_place and not store.catalog.has_sequence(info.sequence)
    return False
