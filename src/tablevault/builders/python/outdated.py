"""Make Python import a package of the user's again, if it was edited since this process imported it.

Otherwise the old code's results would be recorded as those of the new code.
"""

import ast
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType

from tablevault.builders.python.own_packages import OwnFile, OwnPackages

_STARTED = time.time()
_seen: dict[str, tuple[object, str]] = {}
"""For each module: the import that was in use, by its spec, and its file's digest then."""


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
        compiled = list(_code_in(compile(tree, str(file.path), "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return True
    written = {_essence(code) for code in compiled}
    if any(_essence(code) not in written for code in _live_code(module)):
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
        function = (
            getattr(value, "__func__", value) if isinstance(value, staticmethod | classmethod) else value
        )
        if isinstance(function, FunctionType) and function.__code__.co_filename == module.__file__:
            yield function.__code__


def _code_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_in(constant)


def _essence(code: CodeType) -> tuple[object, ...]:
    constants = tuple(_essence(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.co_qualname, code.co_code, code.co_names, constants
