"""The user's own packages that a vault module imports: from `src/`, say, or an editable install.

Their files are found, parsed and hashed, and never run. A file counts if the function's imports lead
to it, directly or through other such files. Comments and layout do not count.
"""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path

from tablevault.builders.python.analysis.names import imported_names
from tablevault.builders.python.analysis.syntax import hash_syntax
from tablevault.builders.python.capture.installed import is_installed

_SUFFIXES = (".py", *EXTENSION_SUFFIXES)


@dataclass(frozen=True)
class OwnFile:
    path: Path
    digest: str


@dataclass(frozen=True)
class OwnPackages:
    files: dict[str, OwnFile]
    """By module name."""
    folders: tuple[str, ...]
    """The entries of `sys.path` that hold them."""

    @property
    def digest(self) -> str:
        listed = sorted(f"{name} {file.digest}" for name, file in self.files.items())
        return hashlib.sha256("\n".join(listed).encode()).hexdigest()[:32]

    @property
    def names(self) -> list[str]:
        return sorted({name.partition(".")[0] for name in self.files})


def find_own_packages(imports: Iterable[str], also_in: Sequence[str] = ()) -> OwnPackages | None:
    """`imports` are dotted names. `also_in` has folders to try for what this process cannot import."""
    files: dict[str, OwnFile] = {}
    roots: dict[str, list[Path]] = {}
    waiting, seen = list(imports), set[str]()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        top, *rest = name.split(".")
        if top not in roots:
            roots[top] = _roots(top, also_in)
        if rest:
            waiting.append(name.rpartition(".")[0])
        for root in roots[top]:
            if rest[-1:] == ["*"]:  # `__all__` may name any module of the package
                waiting += _modules_below(root.joinpath(*rest[:-1]), name.removesuffix(".*"))
            elif path := _file(root.joinpath(*rest)):
                package = name if path.name == "__init__.py" else name.rpartition(".")[0]
                digest, imported = _read(path.read_bytes(), package)
                files[name] = OwnFile(path, digest)
                waiting += imported
    folders = {str(root.parent) for name in files for root in roots[name.partition(".")[0]]}
    return OwnPackages(files, tuple(sorted(folders))) if files else None


def _roots(top: str, also_in: Sequence[str]) -> list[Path]:
    """The package's folders, or the module's path without its suffix. Nothing for an installed one."""
    if not top or top == "__main__" or top in sys.stdlib_module_names or is_installed(top):
        return []
    spec = None
    with suppress(ValueError, ImportError):  # a module that was made in memory
        spec = importlib.util.find_spec(top)
    if spec is None and (spec := PathFinder.find_spec(top, list(also_in))) is None:
        return []
    if spec.submodule_search_locations is not None:
        return [Path(folder).absolute() for folder in spec.submodule_search_locations]
    return [Path(spec.origin).absolute().with_name(top)] if spec.origin and spec.has_location else []


def _file(stem: Path) -> Path | None:
    candidates = (stem / "__init__.py", *(stem.with_name(stem.name + suffix) for suffix in _SUFFIXES))
    return next((path for path in candidates if path.is_file()), None)


def _modules_below(folder: Path, package: str) -> list[str]:
    paths = (path.relative_to(folder).with_suffix("") for path in folder.rglob("*.py"))
    return [".".join([package, *path.parts]).removesuffix(".__init__") for path in paths]


@lru_cache(maxsize=1024)
def _read(content: bytes, package: str) -> tuple[str, tuple[str, ...]]:
    """A file's digest, and what it imports."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError, RecursionError):  # compiled code, for one
        return hashlib.sha256(content).hexdigest(), ()
    imported = imported_names(tree, package)
    if package and any(name.partition(".")[0] in ("importlib", "pkgutil") for name in imported):
        imported.append(f"{package.partition('.')[0]}.*")  # it may import any of its package by name
    return hash_syntax(tree, {}, {}), tuple(imported)
