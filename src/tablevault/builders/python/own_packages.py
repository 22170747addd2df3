"""The user's own packages that a vault module imports: from `src/`, say, or an editable install.

Their files are found, parsed and hashed, and never run. A file counts if the function's imports lead
to it, directly or through other such files. Comments and layout do not count.

A package that was edited since this process imported it is imported again. Otherwise the old code's
results would be recorded as those of the new code.
"""

import ast
import hashlib
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from tablevault.builders.python.capture.installed import is_installed
from tablevault.builders.python.loader import nested_code
from tablevault.builders.python.syntax import hash_syntax, imported_names

_SUFFIXES = (".py", *EXTENSION_SUFFIXES)
_STARTED = time.time()
_seen: dict[str, tuple[object, str]] = {}
"""For each module: the import that was in use, by its spec, and its file's digest then."""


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


def drop_outdated(packages: OwnPackages) -> None:
    if not any(_is_outdated(name, file) for name, file in packages.files.items()):
        return
    for name in [name for name in list(sys.modules) if name.partition(".")[0] in packages.names]:
        del sys.modules[name]
    for file in packages.files.values():  # Python trusts its cache after an edit within the same second
        with suppress(OSError):
            os.unlink(importlib.util.cache_from_source(str(file.path)))
    importlib.invalidate_caches()


def remember_imported(packages: OwnPackages) -> None:
    for name, file in packages.files.items():
        if module := sys.modules.get(name):
            _seen[name] = (module.__spec__, file.digest)


def _is_outdated(name: str, file: OwnFile) -> bool:
    if (module := sys.modules.get(name)) is None:
        return False
    if name in _seen and _seen[name][0] is module.__spec__:
        return _seen[name][1] != file.digest
    return file.path.suffix == ".py" and _differs(module, file)


def _differs(module: ModuleType, file: OwnFile) -> bool:
    """For a module that the user imported: whether its functions and constants are not the file's."""
    try:
        tree = ast.parse(file.path.read_bytes())
        compiled = compile(tree, str(file.path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return True
    written = {_comparable(code) for code in nested_code(compiled)}
    if any(_comparable(code) not in written for code in _live_code(module)):
        return True
    if file.path.stat().st_mtime < _STARTED:  # then a constant that differs was set by the user's script
        return False
    literals = {
        target.id: node.value.value
        for node in tree.body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and node.value.value
        for target in node.targets
        if isinstance(target, ast.Name)
    }
    return any(vars(module).get(name) != value for name, value in literals.items())


def _live_code(module: ModuleType) -> Iterator[CodeType]:
    values = list(vars(module).values())
    classes = (each for each in values if isinstance(each, type) and each.__module__ == module.__name__)
    for value in [*values, *(member for kind in classes for member in vars(kind).values())]:
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(function, FunctionType) and function.__code__.co_filename == module.__file__:
            yield function.__code__


def _comparable(code: CodeType) -> tuple[object, ...]:
    constants = tuple(_comparable(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_qualname, code.co_code, code.co_names, constants
