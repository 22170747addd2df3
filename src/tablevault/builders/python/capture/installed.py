"""Tells installed code, which stays an import, from the user's own, which is copied."""

import importlib.util
import itertools
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from typing import TypeGuard

from tablevault.values.records import Record

# The portable names of platform-specific modules.
_PUBLIC_NAMES = dict.fromkeys(("posixpath", "ntpath", "genericpath"), "os.path") | {"posix": "os", "nt": "os"}


class Export(Record, frozen=True):
    """Where an installed object can be imported from."""

    module: str
    name: str
    attributes: tuple[str, ...] = ()


def is_installed(module: str) -> bool:
    """A package installed in editable mode is the user's own: an edit to it must be seen."""
    top = module.partition(".")[0]
    if top in ("tablevault", "__main__", ""):
        return top == "tablevault"
    if top in sys.modules:
        namespace = getattr(sys.modules[top], "__dict__", {})
        file, folders = namespace.get("__file__"), namespace.get("__path__")
    elif spec := importlib.util.find_spec(top):
        file, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    else:
        return False
    places = [file] if file else list(folders or ())
    return all(map(_in_library, places)) if places else top in sys.stdlib_module_names


def is_own_function(value: object) -> TypeGuard[FunctionType]:
    if not isinstance(value, FunctionType):
        return False
    module = str(value.__globals__.get("__name__", "__main__"))
    namespace = getattr(sys.modules.get(module), "__dict__", None)
    return not (namespace is value.__globals__ and is_installed(module))


def is_own_class(value: object) -> bool:
    return isinstance(value, type) and not is_installed(value.__module__)


def find_export(value: object, hint: str) -> Export | None:
    """The shortest import that gives this very object. `hint` is the name that the user knows it by."""
    if is_own_function(value) or is_own_class(value):
        return None
    owners = (getattr(value, "__module__", None), type(value).__module__, "sys")
    modules = [name for owner in owners if isinstance(owner, str) for name in _importable_as(owner)]
    names = (getattr(value, "__name__", None), getattr(value, "__qualname__", None), hint)
    for module, path in itertools.product(modules, [name for name in names if isinstance(name, str)]):
        with suppress(Exception):  # Lazy modules raise all kinds of errors for a name that they lack.
            if attrgetter(path)(sys.modules[module]) is value:
                first, *rest = path.split(".")
                return Export(module, first, tuple(rest))
    for module in modules:
        if module not in ("builtins", "sys"):
            for name, exported in sorted(vars(sys.modules[module]).items()):
                if exported is value and not name.startswith("_"):
                    return Export(module, name)
    return None


def _importable_as(module: str) -> list[str]:
    parts = module.split(".")
    names = [".".join(parts[: length + 1]) for length in range(len(parts))]
    public = _PUBLIC_NAMES.get(module, module.lstrip("_") if len(parts) == 1 else "")
    return [name for name in (public, *names) if name in sys.modules and is_installed(name)]


@cache
def _in_library(place: str) -> bool:
    path = Path(place).absolute()
    roots = (Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    # On Windows the standard library's extension modules lie beside it.
    return any(path.is_relative_to(root) for root in (*roots, Path(sys.base_prefix, "DLLs")))
