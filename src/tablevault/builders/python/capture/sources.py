"""Finds where a live function or class comes from: an installed package, or a statement of the user's.

Installed code stays an import. The user's own is copied, and its statement verified by compiling it again.
"""

import __future__

import ast
import dis
import importlib.util
import inspect
import io
import itertools
import linecache
import os
import re
import sys
import sysconfig
import tokenize
import traceback
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeGuard

from tablevault.builders.python.syntax import Function
from tablevault.errors import BuilderError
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
    for module in (each for each in modules if each not in ("builtins", "sys")):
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
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    # On Windows the standard library's extension modules lie beside it.
    return in_packages or any(path.is_relative_to(root) for root in (*roots, Path(sys.base_prefix, "DLLs")))


RUN_AGAIN = "Run its definition again (restart Python, or reload its module)."
_POSTPONED = __future__.annotations.compiler_flag

Definition = Function | ast.Lambda | ast.ClassDef
_HISTORY_LINES = 5000
_MAY_DEFINE = re.compile(r"@|(async\s+)?def\s|class\s|\S.*\blambda\b")


class DefinitionSource(Record, frozen=True):
    node: Definition
    text: str
    """The whole file or cell."""
    code: CodeType
    postponed: bool
    """Compiled under `from __future__ import annotations`."""


class SourceFinder:
    """Remembers, for one capture, what has been compiled and which class statements were wrong."""

    def __init__(self) -> None:
        self._compiled: dict[tuple[str, int], list[DefinitionSource]] = {}
        self._statements: dict[type, list[DefinitionSource]] = {}

    def of_function(self, function: FunctionType) -> DefinitionSource:
        code = function.__code__
        wanted = signature(code)
        for text in candidate_texts(code.co_filename, function.__globals__):
            named = self._named(text, code.co_name, code.co_flags & _POSTPONED)
            if matches := [source for source in named if signature(source.code) == wanted]:
                return min(matches, key=lambda source: abs(source.code.co_firstlineno - code.co_firstlineno))
        raise _missing(code.co_name, code.co_filename)

    def of_class(self, cls: type) -> DefinitionSource:
        if cls not in self._statements:
            self._statements[cls] = list(self._class_statements(cls))
        if not self._statements[cls]:
            raise _missing(cls.__name__, str(namespace_of(cls).get("__file__", "<stdin>")))
        return self._statements[cls][0]

    def try_next_statement(self, value: object) -> bool:
        """Discards the current candidate statement for a class. Returns whether another candidate remains."""
        remaining = self._statements.get(value, []) if isinstance(value, type) else []
        del remaining[:1]
        return bool(remaining)

    def _class_statements(self, cls: type) -> Iterator[DefinitionSource]:
        namespace, methods = namespace_of(cls), methods_of(cls)
        wanted = {signature(method.__code__) for method in methods}
        file = methods[0].__code__.co_filename if methods else namespace.get("__file__")
        flags = methods[0].__code__.co_flags & _POSTPONED if methods else 0
        if not methods and namespace.get("annotations") is __future__.annotations:
            flags = _POSTPONED if all(isinstance(item, str) for item in annotations_of(cls).values()) else 0
        seen = set()
        for text in candidate_texts(file, namespace):
            for source in reversed(self._named(text, cls.__name__, flags)):
                fits = isinstance(source.node, ast.ClassDef) and source.code.co_qualname == cls.__qualname__
                if fits and wanted <= signatures(source.code) and ast.dump(source.node) not in seen:
                    seen.add(ast.dump(source.node))
                    yield source

    def _named(self, text: str, name: str, flags: int) -> list[DefinitionSource]:
        if name.strip("<>") not in text and text.isascii():
            return []
        if (text, flags) not in self._compiled:
            self._compiled[text, flags] = list(_compile(text, flags))
        return [source for source in self._compiled[text, flags] if source.code.co_name == name]


def signature(code: CodeType) -> Hashable:
    """All of a code object that affects what it does; not where it stands in its file."""
    body = (code.co_name, code.co_code, code.co_flags, code.co_exceptiontable)
    counts = (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return body, counts, names, _constant(code.co_consts)


def signatures(code: CodeType) -> set[Hashable]:
    """The signatures of a code object and of all those nested in it."""
    inner = (signatures(each) for each in code.co_consts if isinstance(each, CodeType))
    return {signature(code)}.union(*inner)


def methods_of(cls: type) -> list[FunctionType]:
    """The functions that were written in the class's body."""
    found: list[FunctionType] = []
    pending: list[Any] = list(vars(cls).values())
    seen: set[int] = set()
    for value in pending:
        if id(value) in seen or value is None:
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType) and value.__code__.co_qualname.startswith(f"{cls.__qualname__}."):
            found.append(value)
        elif isinstance(value, FunctionType | classmethod | staticmethod | property):
            pending += [getattr(value, name, None) for name in ("__wrapped__", "fget", "fset", "fdel")]
        elif type(value).__module__ == "functools":
            pending += [getattr(value, name, None) for name in ("__wrapped__", "func")]
    return found


def annotations_of(value: object) -> dict[str, Any]:
    """Those of a function or class itself. One that Python 3.14 cannot evaluate yet is a `ForwardRef`."""
    if not isinstance(value, type | FunctionType):
        return {}
    if sys.version_info >= (3, 14):
        import annotationlib

        with suppress(NameError):
            return annotationlib.get_annotations(value)
        return annotationlib.get_annotations(value, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(value)


def namespace_of(owner: FunctionType | type) -> dict[str, Any]:
    """The globals under which the function or class was defined."""
    if functions := [owner] if isinstance(owner, FunctionType) else methods_of(owner):
        return functions[0].__globals__
    for names in (frame.f_globals for frame in running_frames()):
        if names.get("__name__") == owner.__module__ and names.get(owner.__name__) is owner:
            return names
    return getattr(sys.modules.get(owner.__module__), "__dict__", {})


def running_frames() -> Iterator[FrameType]:
    """The frames of this thread, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _constant(value: object) -> Hashable:
    if isinstance(value, CodeType):
        return signature(value)
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_constant, value))
    # `1 == 1.0` and `0.0 == -0.0`, but they are different constants.
    return type(value), repr(value) if isinstance(value, float | complex) else value


def _compile(text: str, flags: int) -> Iterator[DefinitionSource]:
    text = io.StringIO(text.removeprefix("\ufeff"), newline=None).read()
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return
    definitions = (node for node in ast.walk(tree) if isinstance(node, Definition))
    nodes = {(node.lineno, node.col_offset, isinstance(node, ast.Lambda)): node for node in definitions}
    # Notebooks compile one statement at a time, which can give other bytecode than a whole file.
    for body in (tree.body, *([statement] for statement in tree.body)):
        with suppress(SyntaxError):
            options = flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(ast.Module(body, []), "<capture>", "exec", options, dont_inherit=True)
            for code, line, column in _nested(module):
                if node := nodes.get((line, column, code.co_name == "<lambda>")):
                    yield DefinitionSource(node, text, code, bool(code.co_flags & _POSTPONED))


def _nested(code: CodeType) -> Iterator[tuple[CodeType, int, int]]:
    """Each nested code object, with the position of the statement or lambda that makes it."""
    if any(isinstance(item, CodeType) for item in code.co_consts):
        for instruction in dis.get_instructions(code):
            if isinstance(instruction.argval, CodeType) and (at := instruction.positions):
                yield instruction.argval, at.lineno or 0, at.col_offset or 0
                yield from _nested(instruction.argval)


def cannot_copy(name: str, reason: str) -> BuilderError:
    return BuilderError(f'call() cannot copy "{name}": {reason}')


def _missing(name: str, file: str) -> BuilderError:
    if file.startswith("<"):
        way_out = "Define it in a file or a notebook, or give its text to create_code_module()."
        return cannot_copy(name, f"Python kept no source for it ({file}). {way_out}")
    reason = f"{file} does not hold the `def` or `class` statement that is running."
    return cannot_copy(name, f"{reason} If the file was edited: {RUN_AGAIN}")


def candidate_texts(file: str | None, namespace: dict[str, object]) -> Iterator[str]:
    """The texts that may hold a definition, likeliest first: the file, its cached lines, then typed input."""
    if file:
        with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as stream:
            yield stream.read()
        yield "".join(linecache.getlines(file, namespace))
    if file and os.path.isfile(file) and namespace.get("__name__") != "__main__":
        return
    yield from itertools.chain(_cells(), _command(), _history())


def _cells() -> Iterator[str]:
    """IPython, and the REPL from Python 3.13, register each input with `linecache`."""
    entries = [*linecache.cache.items(), *getattr(linecache, "_interactive_cache", {}).items()]
    for key, entry in reversed(entries):
        # The module loader's entries have keys of their own type, and hold earlier copies.
        if type(key) in (str, tuple) and len(entry) == 4 and entry[1] is None:
            yield "".join(entry[2])


def _command() -> Iterator[str]:
    """The program of `python -c`, or of `python < file`. A pipe cannot be read twice."""
    position = len(sys.orig_argv) - len(sys.argv)
    if sys.argv[:1] == ["-c"] and position > 0:
        yield sys.orig_argv[position]
    elif sys.argv[:1] in (["-"], [""]) and hasattr(os, "pread"):
        with suppress(OSError, ValueError):
            yield os.pread(0, os.fstat(0).st_size, 0).decode()


def _history() -> Iterator[str]:
    """The statements typed at the prompt, newest first. The history does not mark where one ends."""
    if (readline := sys.modules.get("readline")) is None:
        return
    length = readline.get_current_history_length()
    items = (readline.get_history_item(index + 1) for index in range(max(0, length - _HISTORY_LINES), length))
    lines = "\n".join(item or "" for item in items).split("\n")
    starts = [index for index, line in enumerate(lines) if line[:1].strip()]
    ends = [*starts[1:], len(lines)]
    for position, start in reversed(list(enumerate(starts))):
        if not _MAY_DEFINE.match(lines[start]) or (start and lines[start - 1].startswith("@")):
            continue
        for end in ends[position : position + 100]:
            text = "\n".join(lines[start:end]) + "\n"
            with suppress(SyntaxError, ValueError):
                ast.parse(text)
                yield text
                break
