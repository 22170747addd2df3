"""The user's own packages, in `src/` or an editable install, that a module imports or `call()` copied from.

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
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType

import msgspec

from tablevault.builders.outside import OutsideReads
from tablevault.builders.python.capture.sources import is_installed, methods_of, signature, signatures
from tablevault.builders.python.syntax import hash_syntax, imported_names, parse
from tablevault.values.records import Record

_SUFFIXES = (".py", *EXTENSION_SUFFIXES)
_STARTED = time.time()
_ORIGIN_MARK = "# Copied in part from your own packages, and again after an edit to them: "
_seen: dict[str, tuple[object, str]] = {}
"""For each module: the import that was in use, by its spec, and its file's digest then."""


class OwnFile(Record, frozen=True):
    path: Path
    digest: str

    def text(self) -> str:
        return importlib.util.decode_source(self.path.read_bytes())


class OwnPackages(Record, frozen=True):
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


class CopyOrigin(msgspec.Struct):
    """What `call()` copied from the user's packages. It is stored as a comment, so is in no call key."""

    function: str
    imports: list[str]
    folders: list[str]
    """Where the packages were, from the working directory."""
    digest: str
    source: str | None
    """The module with imports in place of the copied parts. None if only the script can make the copy."""

    def comment(self) -> str:
        return f"\n\n{_ORIGIN_MARK}{msgspec.json.encode(self).decode()}\n"


def edited_origin(module_text: str, working_directory: str) -> tuple[CopyOrigin, OwnPackages] | None:
    """The packages that a module was copied from, if they are here and have been edited since."""
    comment = module_text.rpartition(_ORIGIN_MARK)[2].partition("\n")[0]
    try:
        origin = msgspec.json.decode(comment, type=CopyOrigin)
    except msgspec.DecodeError:  # It is no copy, or was edited by hand.
        return None
    folders = [os.path.join(working_directory, each) for each in origin.folders]
    packages = find_own_packages(origin.imports, folders)
    return (origin, packages) if packages and packages.digest != origin.digest else None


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
                below = (path.relative_to(root) for path in root.joinpath(*rest[:-1]).rglob("*.py"))
                dotted = (".".join([top, *each.with_suffix("").parts]) for each in below)
                waiting += (each.removesuffix(".__init__") for each in dotted)
            elif path := next(filter(Path.is_file, _candidates(root.joinpath(*rest))), None):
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


def _candidates(stem: Path) -> list[Path]:
    return [stem / "__init__.py", *(stem.with_name(stem.name + suffix) for suffix in _SUFFIXES)]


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
    if any(_is_outdated(name, file) for name, file in packages.files.items()):
        _drop(packages)


@contextmanager
def imported_afresh(packages: OwnPackages) -> Iterator[None]:
    """Inside, imports run the packages' files again. Afterwards the process has its earlier modules back."""
    dropped, added = _drop(packages), [folder for folder in packages.folders if folder not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        _drop(packages)
        sys.modules.update(dropped)
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _drop(packages: OwnPackages) -> dict[str, ModuleType]:
    for file in packages.files.values():  # Python trusts its cache after an edit within the same second
        with suppress(OSError):
            os.unlink(importlib.util.cache_from_source(str(file.path)))
    importlib.invalidate_caches()
    tops = packages.names
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


def drop_readers(packages: OwnPackages, outside: OutsideReads) -> None:
    """A package that has read a file or a variable may still hold what it read, so is imported again."""
    readers = {code.co_filename for site in outside.sites for code, _ in site}
    if any(str(file.path) in readers for file in packages.files.values()):
        _drop(packages)


def remember_imported(packages: OwnPackages) -> None:
    for name, file in packages.files.items():
        if module := sys.modules.get(name):
            _seen[name] = (module.__spec__, file.digest)


def _is_outdated(name: str, file: OwnFile) -> bool:
    if (module := sys.modules.get(name)) is None:
        return False
    if name in _seen and _seen[name][0] is module.__spec__:
        return _seen[name][1] != file.digest
    if file.path.suffix != ".py":
        return False
    # The user imported it, so compare its functions and constants with the file's.
    try:
        written = signatures(compile(file.path.read_bytes(), str(file.path), "exec", dont_inherit=True))
    except (SyntaxError, ValueError):
        return True
    values = list(vars(module).values())
    values += [method for each in values if isinstance(each, type) for method in methods_of(each)]
    codes = (each.__code__ for each in values if isinstance(each, FunctionType))
    live = {signature(code) for code in codes if code.co_filename == module.__file__}
    return not live <= written or has_old_constants(name, file)


def has_old_constants(name: str, file: OwnFile) -> bool:
    """Whether a module's file was edited while this process ran, and gives a constant another value."""
    # In an older file, a constant that differs was set by the user's script.
    if name not in sys.modules or file.path.suffix != ".py" or file.path.stat().st_mtime < _STARTED:
        return False
    literals: dict[str, object] = {}
    for node in parse(name, file.text()).body:
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and node.value.value:
            literals |= {each.id: node.value.value for each in node.targets if isinstance(each, ast.Name)}
    return any(vars(sys.modules[name]).get(key) != value for key, value in literals.items())
