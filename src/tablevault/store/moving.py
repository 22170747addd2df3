"""Find the files that an instance read, after the project around its vault was moved or copied."""

import os
from contextlib import suppress
from pathlib import Path

from tablevault.errors import FormatError
from tablevault.store import descriptions
from tablevault.store.layout import Layout, is_vault
from tablevault.store.records import InstanceInfo, VaultInfo


def ways_from_vault(layout: Layout, info: InstanceInfo) -> dict[str, str]:
    """What an instance stores as `outside`."""
    own_code = (path for each in info.builders if each.own_code for path in each.own_code.folders)
    paths, ways = [info.working_directory or "", *(each.path for each in info.sources), *own_code], {}
    for path in filter(os.path.isabs, paths):
        with suppress(ValueError):  # on Windows, there is no way to another drive
            resolved = Path(path).parent.resolve() / Path(path).name
            ways[path] = Path(os.path.relpath(resolved, layout.root)).as_posix()
    return ways


def locate(layout: Layout, info: InstanceInfo, stored: str) -> str:
    """Where a path that an instance stored is now. One that moved along with the vault is found there."""
    path = os.path.normpath(layout.root / stored)
    way = (info.outside or {}).get(stored)
    moved = os.path.normpath(layout.root / way) if way else _beside_this_copy(layout, Path(path))
    if moved is None or not os.path.exists(moved):
        return path
    return path if os.path.exists(path) and os.path.samefile(path, moved) else moved


def _beside_this_copy(layout: Layout, path: Path) -> str | None:
    """The first release stored no way from the vault. Look around the path for the vault's original."""
    for project in layout.root.parents:
        if path.is_relative_to(project):
            break
        for original in path.parents:
            twin = Layout(original / layout.root.relative_to(project))
            with suppress(OSError, FormatError):
                if is_vault(twin.root) and _identity(twin) == _identity(layout):
                    return str(project / path.relative_to(original))
    return None


def _identity(layout: Layout) -> VaultInfo:
    """The same for a vault and its copies, also once one of them is upgraded."""
    return descriptions.load(layout.description, VaultInfo).but(format=0)
