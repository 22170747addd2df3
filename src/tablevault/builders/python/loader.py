"""Runs vault modules from their text, isolated from installed modules and from other loaders."""

import builtins
import importlib
import importlib.util
import io
import linecache
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, ModuleType
from typing import Any, Self

from tablevault.builders.python.syntax import file_name, syntax_error
from tablevault.errors import BuilderError, suggest


class ModuleLoader:
    """One private copy of a set of vault modules. It may be shared by threads.

    Each module runs once, on first use. While the loader is open its modules are in `sys.modules`
    under a unique package name, because dataclasses, Pydantic, `typing` and `pickle` look there.
    """

    def __init__(self, modules: Mapping[str, str]) -> None:
        self._sources = {name: source.removeprefix("\ufeff") for name, source in modules.items()}
        self._package = f"_tablevault_{uuid.uuid4().hex}"
        self._lock = threading.RLock()
        self._started: dict[str, ModuleType] = {}
        self._finished: dict[str, ModuleType] = {}
        self._closed = False
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._importlib = ModuleType("importlib")
        replaced = {"import_module": self._import_module, "__import__": self._import}
        vars(self._importlib).update(replaced, __getattr__=lambda name: getattr(importlib, name))

    def module(self, name: str) -> ModuleType:
        """Raises `BuilderError` when the module is missing, or its import fails, with that error as cause."""
        if name not in self._sources:
            raise BuilderError(f'there is no code module "{name}".{suggest(name, sorted(self._sources))}')
        if self._closed:
            raise BuilderError(f"{file_name(name)} cannot be used: its loader is closed.")
        try:
            return self._load(name)
        except (Exception, SystemExit) as error:
            raise self._import_failure(name, error) from error

    def function(self, module: str, name: str) -> Callable[..., Any]:
        """Imports `module` and returns its callable `name`. Raises `BuilderError`."""
        loaded = self.module(module)
        try:
            found: object = getattr(loaded, name)
        except AttributeError:
            hint = suggest(name, (key for key, value in vars(loaded).items() if callable(value)))
            raise BuilderError(f'{file_name(module)} has no function "{name}".{hint}') from None
        if not callable(found):
            raise BuilderError(f'{file_name(module)}: "{name}" is {type(found).__name__}, not a function.')
        return found

    def has(self, module_name: str) -> bool:
        """Whether this is the `__name__` of one of its modules."""
        return module_name.startswith(f"{self._package}.")

    def close(self) -> None:
        """Takes the modules out of `sys.modules`. Closing twice is harmless."""
        with self._lock:
            self._closed = True
            for name in self._started:
                sys.modules.pop(f"{self._package}.{name}", None)
            sys.modules.pop(self._package, None)

    def _load(self, name: str) -> ModuleType:
        if name in self._finished:
            return self._finished[name]
        with self._lock:
            if name in self._started:  # An import cycle, or another thread came first.
                return self._started[name]
            if self._closed:
                raise ImportError(f"{file_name(name)} cannot be imported: its execution has ended")
            code = _compile(name, self._sources[name])
            module = importlib.util.module_from_spec(ModuleSpec(f"{self._package}.{name}", None))
            vars(module).update(__file__=code.co_filename, __builtins__=self._builtins)
            if self._package not in sys.modules:
                spec = ModuleSpec(self._package, None, is_package=True)
                sys.modules[self._package] = importlib.util.module_from_spec(spec)
            private_name = module.__name__
            self._started[name] = sys.modules[private_name] = module
            try:
                exec(code, vars(module))
            except BaseException:
                del self._started[name]
                sys.modules.pop(private_name, None)
                raise
            self._finished[name] = module
            return module

    def _import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level:
            raise ImportError("vault modules import each other by plain name, without a leading dot")
        top = name.partition(".")[0]
        # C code imports through its caller's builtins, in this form, and must get the installed module.
        from_c = fromlist == [] and globals is locals and globals is not None
        if top in self._sources and not (from_c and (top in sys.modules or importlib.util.find_spec(top))):
            return self._import_module(name)
        module = builtins.__import__(name, globals, locals, fromlist or (), 0)
        return self._importlib if module is importlib else module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        if name.startswith(".") and (package or "").startswith(self._package):
            raise ImportError("vault modules import each other by plain name, without a leading dot")
        top = name.partition(".")[0]
        if top not in self._sources:
            module = importlib.import_module(name, package)
            return self._importlib if module is importlib else module
        if top != name:
            reason = f"{file_name(top)} is not a package"
            raise ModuleNotFoundError(f"No module named {name!r}; {reason}", name=name)
        return self._load(name)

    def _import_failure(self, module: str, error: BaseException) -> BuilderError:
        names = {file_name(name): name for name in self._sources}
        if isinstance(error, SyntaxError) and str(error.filename) in names:
            return syntax_error(names[str(error.filename)], error)
        place = file_name(module)
        for frame, line in traceback.walk_tb(error.__traceback__):
            if frame.f_builtins is self._builtins and isinstance(frame.f_code.co_filename, _FileName):
                place = f"{frame.f_code.co_filename}, line {line}"
        reason = f"{type(error).__name__}: {error}".removesuffix(": ").replace(f"{self._package}.", "")
        return BuilderError(f"{place}: importing the module raised {reason}")


class _FileName(str):
    """A file name that `linecache` tells apart from the same name with other text.

    Tracebacks find their lines by file name alone, and two loaders may both have `code/x.py`.
    """

    source: str

    def __new__(cls, name: str, source: str) -> Self:
        self = super().__new__(cls, name)
        self.source = source
        return self

    def __hash__(self) -> int:
        return hash((str(self), self.source))

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def _compile(name: str, source: str) -> CodeType:
    path = _FileName(file_name(name), source)
    try:
        code = compile(source, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        error.filename = str(path)  # Python leaves it out for a NUL byte.
        raise
    # With no modification time the entry is never checked against the disk. It outlives the loader,
    # since an error is usually printed after its execution has ended.
    linecache.cache[path] = (len(source), None, io.StringIO(source, newline=None).readlines(), path)
    return _with_file_name(code, path)


def _with_file_name(code: CodeType, path: str) -> CodeType:
    inner = (_with_file_name(item, path) if isinstance(item, CodeType) else item for item in code.co_consts)
    return code.replace(co_filename=path, co_consts=tuple(inner))
