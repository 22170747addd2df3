"""Open a vault, or create one."""

import os
import secrets
from pathlib import Path

from tablevault.errors import ArgumentError, FormatError, NotFoundError
from tablevault.store import descriptions, disk, names, system
from tablevault.store.catalog import Catalog, DamagedCatalogError
from tablevault.store.layout import Layout
from tablevault.store.names import refuse_url
from tablevault.store.rebuild import catch_up, rebuild_catalog
from tablevault.store.records import FORMAT, VaultInfo
from tablevault.store.store import Store, writing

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
            for leftover in layout.metadata.iterdir():
                if leftover.is_file():
                    leftover.unlink()
            protect_from_git(layout)
            Catalog.create(layout.catalog)
            _describe(layout, info)  # from here on, it is a vault


def protect_from_git(layout: Layout) -> None:
    """Keep git from changing line ends, which would change the files' checksums."""
    if not layout.git_attributes.exists():
        staged = layout.metadata / f".attributes-{secrets.token_hex(4)}"
        disk.write(staged, b"* -text\n", durable=False)
        os.replace(staged, layout.git_attributes)


def checked_format(layout: Layout) -> int:
    found = descriptions.load_raw(layout.description)
    version = found.get("format") if isinstance(found, dict) else None
    if type(version) is not int or version < 1:
        raise FormatError(f"{layout.root} is not a vault: its description.yaml names no format")
    if version > FORMAT:
        raise FormatError(
            f"{layout.root} is in format {version}, but this release reads up to format {FORMAT}; "
            "upgrade TableVault"
        )
    return version


def upgrade(store: Store) -> None:
    """Before a write: take the vault to today's format, so that a release which cannot read that refuses it.

    Files of earlier formats stay as they are, so this is one replacement of the vault's description.
    """
    if store.format < FORMAT:
        with writing(), store.exclusive():
            layout = store.layout
            if checked_format(layout) < FORMAT:
                _describe(layout, descriptions.load(layout.description, VaultInfo).but(format=FORMAT))
        store.format = FORMAT


def _describe(layout: Layout, info: VaultInfo) -> None:
    disk.write(staged := layout.metadata / ".description", descriptions.dump(info))
    os.replace(staged, layout.description)
    system.sync([layout.root])
