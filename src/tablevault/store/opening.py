"""Make a vault ready for use: create it, upgrade it, or rebuild its catalog from its files.

The catalog is rebuilt when it is lost, damaged or older than those files.
"""

import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tablevault.errors import ArgumentError, FormatError, NotFoundError, StorageError, warn
from tablevault.store import calls, descriptions, disk, log, names, system, tables
from tablevault.store.catalog import EVERYTHING, Catalog, DamagedCatalogError
from tablevault.store.corrections import chained
from tablevault.store.ending import clear_leftovers, recover
from tablevault.store.layout import DESCRIPTION, Layout
from tablevault.store.names import refuse_url
from tablevault.store.records import FORMAT, InstanceInfo, OperationInfo, SegmentInfo, TableInfo, VaultInfo
from tablevault.store.store import Store, writing

T = TypeVar("T")

_SYSTEM_FILES = (".DS_Store", "Thumbs.db", "lost+found")


def open_store(path: str | os.PathLike[str], author: str, description: str, create: bool | None) -> Store:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"the vault's path must be text or a Path, not {path!r}")
    refuse_url(path, "the vault's path")
    store = Store(Path(path).expanduser().resolve())
    layout = store.layout
    if not layout.description.is_file():
        if not _is_blank(layout) and not layout.description.is_file():
            raise FormatError(f"{layout.root} is not a vault, and is not empty; choose a new or empty folder")
        if create is False and not layout.description.is_file():
            raise NotFoundError(f"there is no vault at {layout.root}; `tablevault init` creates one")
        _create(store, VaultInfo(format=FORMAT, author=author, description=description, created=names.now()))
    store.format = checked_format(layout)
    try:
        store.catalog.probe()
        store.finish_commit()
        catch_up(store, author)
    except DamagedCatalogError:
        rebuild_catalog(store, author, only_if_damaged=True)
    recover(store)
    clear_leftovers(store)
    return store


def _is_blank(layout: Layout) -> bool:
    """Whether the folder is missing or empty, or holds only a creation that was cut short."""
    if not layout.root.exists():
        return True
    if not layout.root.is_dir():
        return False
    ours = {layout.git_attributes, layout.metadata, layout.catalog, layout.locks / "commit", *layout.folders}
    ours.add(layout.catalog.with_name(f"{layout.catalog.name}-journal"))
    for folder, subfolders, files in os.walk(layout.root):
        for name in [*subfolders, *files]:
            is_partial = name.startswith(".") and Path(folder) == layout.metadata
            if Path(folder, name) not in ours and name not in _SYSTEM_FILES and not is_partial:
                return False
    return True


def _create(store: Store, info: VaultInfo) -> None:
    layout = store.layout
    with writing():
        for folder in layout.folders:
            folder.mkdir(parents=True, exist_ok=True)
        with store.exclusive():
            if layout.description.exists():
                return
            for leftover in filter(Path.is_file, layout.metadata.iterdir()):
                leftover.unlink()
            protect_from_git(layout)
            Catalog.create(layout.catalog)
            _write_at_top(layout, layout.description, descriptions.dump(info))  # from here on, it is a vault


def protect_from_git(layout: Layout) -> None:
    """Keep git from changing line ends, which would change the files' checksums."""
    if not layout.git_attributes.exists():
        _write_at_top(layout, layout.git_attributes, b"* -text\n")


def checked_format(layout: Layout) -> int:
    found = descriptions.load_raw(layout.description)
    version = found.get("format") if isinstance(found, dict) else None
    if type(version) is not int or version < 1:
        raise FormatError(f"{layout.root} is not a vault: its description.yaml names no format")
    if version > FORMAT:
        limit = f"this release reads up to format {FORMAT}"
        raise FormatError(f"{layout.root} is in format {version}, but {limit}; upgrade TableVault")
    return version


def upgrade(store: Store) -> None:
    """Before a write: take the vault to today's format, so that a release which cannot read that refuses it.

    Files of earlier formats stay as they are, so this is one replacement of the vault's description.
    """
    if store.format < FORMAT:
        with writing(), store.exclusive():
            layout = store.layout
            if checked_format(layout) < FORMAT:
                info = descriptions.load(layout.description, VaultInfo).but(format=FORMAT)
                _write_at_top(layout, layout.description, descriptions.dump(info))
        store.format = FORMAT


def _write_at_top(layout: Layout, path: Path, data: bytes) -> None:
    """By way of the metadata folder, so that a kill leaves no stray file in the vault's own."""
    disk.write(staged := layout.metadata / f".{secrets.token_hex(4)}", data)
    os.replace(staged, path)
    system.sync([layout.root])


def rebuild_catalog(store: Store, author: str, *, only_if_damaged: bool = False) -> str | None:
    """Replace the catalog in one step, keeping the old file beside it. Gives the operation's id."""
    layout = store.layout
    with writing(), store.exclusive():
        checksums: dict[str, str] = {}
        with suppress(DamagedCatalogError):
            store.finish_commit()
            store.catalog.probe()
            if only_if_damaged:  # another process was quicker
                return None
            checksums = {info.id: info.checksum for info in store.catalog.segments()}
        fresh = layout.metadata / ".catalog"
        journals = [path.with_name(f"{path.name}-journal") for path in (fresh, layout.catalog)]
        system.unlink(fresh)
        system.unlink(journals[0])
        log.end_line(layout.log)
        catalog = Catalog.create(fresh)
        with catalog.atomic(write=True):
            _add_tables(layout, catalog)
            _add_segments(layout, catalog, _add_operations(layout, catalog), checksums)
        catalog.close()
        store.catalog.close()
        if layout.catalog.exists():
            system.unlink(kept := layout.damaged_catalog)
            keep = shutil.copyfile if os.name == "nt" else disk.link  # Windows may rewrite it in place
            keep(layout.catalog, kept)  # not moved: readers must never find the catalog missing
        system.unlink(journals[1])  # it would be played into the new file
        system.replace_database(fresh, layout.catalog)
        system.sync([layout.metadata])
        now = names.now()
        facts: dict[str, Any] = {"author": author, "root_author": author, "started": now, "ended": now}
        operation = OperationInfo(id=names.new_id("op"), kind="rebuild_catalog", status="succeeded", **facts)
        with store.transaction() as transaction:
            transaction.record(operation, "succeeded", author)
        return operation.id


def _readable(paths: Iterable[Path], read: Callable[[Path], T]) -> Iterator[tuple[Path, T]]:
    """One damaged file must not keep the rest shut away. It stays on disk, where `verify` names it."""
    for path in sorted(paths):
        with suppress(FormatError):
            yield path, read(path)


def _add_tables(layout: Layout, catalog: Catalog) -> None:
    """A folder that someone copied has another's description, so each must lie where that says."""
    paths = [*layout.tables.glob(f"*/{DESCRIPTION}"), *layout.archive.glob(f"*/{DESCRIPTION}")]
    for path, table in _readable(paths, lambda path: descriptions.load(path, TableInfo)):
        if path.parent == layout.table(table):
            catalog.put_table(_with_later_corrections(layout, table))
            if table.deleted:
                catalog.add_erasure(table.id, EVERYTHING)
    for archived, root in ((False, layout.tables), (True, layout.archive)):
        paths = [path for path in root.glob(f"*/*/{DESCRIPTION}") if not tables.is_draft(path.parent)]
        for path, info in _readable(paths, lambda path: descriptions.load(path, InstanceInfo)):
            owner = catalog.table(info.table_id)
            if owner and path.parent == layout.instance(owner, info.id, archived=archived):
                # An instance that was left out of an earlier rebuild may have lost its place to a newer one.
                if not catalog.has_sequence(info.sequence):
                    catalog.add_instance(info, archived=archived)
                if archived and not owner.deleted:
                    catalog.add_erasure(owner.id, info.id)


def _with_later_corrections(layout: Layout, described: TableInfo) -> TableInfo:
    """A copy made during a write can have a file of corrections that its description does not count."""
    table = described
    while (path := layout.correction_file(table, table.corrections + 1)).exists():
        checksum = chained(table.corrections_checksum, path.read_bytes())
        table = table.but(corrections=table.corrections + 1, corrections_checksum=checksum)
    if table is not described:
        disk.write(layout.table(table) / DESCRIPTION, descriptions.dump(table))
    return table


def _add_operations(layout: Layout, catalog: Catalog) -> list[log.Entry]:
    """Gives the log's entries."""
    lines = list(log.read(layout.log))
    entries = [entry for entry, _ in lines if entry]
    catalog.set_fact("log_head", lines[-1][1] if lines else "")
    last = {entry.operation.id: entry for entry in entries}
    for entry in last.values():
        catalog.put_operation(entry.operation)
    for operation in catalog.unfinished():
        catalog.add_locks(operation.id, last[operation.id].locks)
    return entries


def _add_segments(layout: Layout, catalog: Catalog, entries: list[log.Entry], sums: dict[str, str]) -> None:
    """In the order of their commits, since the newest answer to a call is the one that is reused.

    The log gives that order. The first release logged no sequences, so its segments come first, in the
    order in which their operations ended. Those of an operation that is still running come last.
    """
    sequences = {name: sequence for entry in entries for name, sequence in entry.segments.items()}
    ended = {e.operation.id: at for at, e in enumerate(entries) if e.operation.status != "running"}
    running = {each.id for each in catalog.unfinished() if each.status == "running"}

    def place(info: SegmentInfo) -> tuple[int, int, str]:
        if info.id in sequences:
            return 1, sequences[info.id], ""
        return 2 if info.operation in running else 0, ended.get(info.operation, 0), info.created

    found = (info for _, info in _readable(layout.calls.glob("*.parquet"), calls.segment_info))
    tables = sorted(catalog.tables(deleted_too=True), key=lambda table: not table.deleted)
    owners = {each: table.id for table in tables for each in table.ids}
    owners |= {table.id: table.id for table in tables}
    sequence = 0
    for info in sorted(found, key=place):
        if sums.get(info.id, info.checksum) == info.checksum:
            sequence = max(sequence + 1, sequences.get(info.id, 0))
            owner = owners.get(info.table_id, info.table_id)
            catalog.put_segment(info.but(sequence=sequence, table_id=owner))


def catch_up(store: Store, author: str, *, only_by_log: bool = False) -> None:
    """Rebuild the catalog if it is behind. The check lists the tables' folders, and reads no data."""

    def find() -> str | None:
        return _behind_the_log(store) or (None if only_by_log else _behind_the_folders(store))

    with suppress(FileNotFoundError):  # a commit is moving things, so the check below decides
        if not find():
            return
    with store.commit_lock():
        if not store.is_commit_finished or not (missing := find()):
            return
        problem = f"the catalog of {store.layout.root} was behind the vault's files: it lacked {missing}"
        try:
            rebuild_catalog(store, author)
        except StorageError as error:  # reads would show the vault as it was earlier
            raise StorageError(f"{problem}. To rebuild it, open a copy that can be written to") from error
    warn(f"{problem}. It has been rebuilt from them; verify() lists anything else that is missing.")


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
    for name in disk.names_in(layout.tables):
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
