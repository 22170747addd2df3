"""Warns of what a copy depends on but does not hold: changes to libraries, and code found as it runs.

This reads the text for the usual forms. It cannot find them all, and it runs nothing.
"""

import ast
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

from tablevault.builders.python.capture.installed import is_installed
from tablevault.builders.python.capture.layout import is_secret_name
from tablevault.builders.python.capture.sources import candidate_texts, running_frames
from tablevault.builders.python.statements import DottedPath
from tablevault.builders.python.syntax import Function, is_assigned

Globals = dict[str, Any]
_SETTER = re.compile(r"(set|(un)?register|install|configure)\w*|add_\w+|(manual_)?seed")
_CONTAINER_METHODS = frozenset({"add", "append", "clear", "extend", "insert", "pop", "remove", "update"})
_OWN_GENERATORS = frozenset({"Random", "SystemRandom", "RandomState", "Generator", "default_rng"})
# These say how a program runs and what it prints, rather than what it computes.
_HARMLESS_PACKAGES = frozenset({
    "asyncio", "atexit", "faulthandler", "gc", "logging", "loguru", "multiprocessing", "os", "signal",
    "socket", "sys", "tablevault", "threading", "tqdm", "warnings",
})  # fmt: skip
_HARMLESS_SETTING = re.compile(
    r"display|printoptions|max_(rows|col)|chained_assignment|seterr|verbos|logging|progress|threads"
)
_ATTRIBUTES = frozenset({"__subclasses__", "__globals__", "f_globals"})
_FUNCTIONS = frozenset({
    "importlib.util.spec_from_file_location", "importlib.machinery.SourceFileLoader", "inspect.getmodule",
    "pkgutil.resolve_name", "pydoc.locate", "runpy.run_module", "runpy.run_path",
})  # fmt: skip


class ImportedNames:
    """Scopes are not told apart: a name that is imported anywhere counts everywhere."""

    def __init__(self, trees: Iterable[ast.AST]) -> None:
        self.imported: list[DottedPath] = []
        self._paths: dict[str, DottedPath] = {}
        nodes = [node for tree in trees for node in ast.walk(tree)]
        for node in nodes:
            if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                start = getattr(node, "module", None)
                for alias in node.names:
                    path = tuple((f"{start}.{alias.name}" if start else alias.name).split("."))
                    self.imported.append(path)
                    bound = path if start or alias.asname else path[:1]
                    self._paths[alias.asname or bound[-1]] = bound
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if path := self.path_of(value):
                    self._paths.setdefault(name, path)

    def path_of(self, node: ast.AST) -> DottedPath:
        """Empty unless the node is part of something imported, as `decimal.getcontext().prec` is."""
        match node:
            case ast.Name(name):
                return self._paths.get(name, ())
            case ast.Attribute(value, name) if path := self.path_of(value):
                return (*path, name)
            case ast.Subscript(value):
                return self.path_of(value)
            case ast.Call(function, [], []) if path := self.path_of(function):
                return path if path[-1].startswith("get") else ()
        return ()


def library_changes(copy: ast.Module, namespaces: Iterable[Globals]) -> Iterator[str]:
    """A warning for each change, in `namespaces`, the running modules, and the user's that they import."""
    names = ImportedNames([copy])
    nodes = list(ast.walk(copy))
    used = {path for node in nodes if (path := names.path_of(node))}
    repeated = {path for path, _ in _changes(nodes, names)}
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    if not used:
        return
    named: set[DottedPath] = set()
    frames = list(_own_frames())
    running = {frame.f_code.co_name for frame in frames}
    for file, trees, own_names in _modules([*namespaces, *(frame.f_globals for frame in frames)]):
        for path, node in _changes(_reached(trees, running), own_names):
            if path[:2] == ("os", "environ"):
                variable = _variable_set_by(node)
                if not variable or variable not in texts or is_secret_name(variable):
                    continue
                path = ("os", f'environ["{variable}"]')
            elif path in repeated or not _matters(path, node, used):
                continue
            if path not in named:
                named.add(path)
                yield _warning(path, f" ({file}, line {node.lineno})" if file else "")
    yield from (_warning(path, "") for path in sorted(used - named) if _is_replaced(path))


def _warning(path: DottedPath, where: str) -> str:
    return (
        f"call() does not copy the change that your code makes with {'.'.join(path)}{where}, so editing it "
        "leaves the old cells, and refresh() runs without it. Make the change inside the function."
    )


def _changes(nodes: Iterable[ast.AST], names: ImportedNames) -> Iterator[tuple[DottedPath, ast.expr]]:
    for node in nodes:
        match node:
            case ast.Attribute() | ast.Subscript() if is_assigned(node) and (path := names.path_of(node)):
                yield path, node
            case ast.Expr(ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]) as call):
                if path := names.path_of(owner):
                    yield (*path, name), call
            case ast.Expr(ast.Call(function) as call) if path := names.path_of(function):
                if _SETTER.fullmatch(path[-1]) or (len(path) > 2 and path[-1] in _CONTAINER_METHODS):
                    yield path, call
        for decorator in getattr(node, "decorator_list", ()):
            path = names.path_of(getattr(decorator, "func", decorator))
            if path and path[-1].startswith("register"):
                yield path, decorator


def _variable_set_by(node: ast.expr) -> str | None:
    match node:
        case ast.Subscript(_, ast.Constant(str(name))) | ast.Call(_, [ast.Constant(str(name)), _]):
            return name
    return None


def _matters(path: DottedPath, node: ast.expr, used: set[DottedPath]) -> bool:
    is_harmless = path[0] in _HARMLESS_PACKAGES or _HARMLESS_SETTING.search(ast.unparse(node))
    if is_harmless or is_secret_name(path[-1]):
        return False
    if path[-1].endswith("seed"):
        drawn = (each for each in used if each[: len(path) - 1] == path[:-1] and len(each) >= len(path))
        return any(_OWN_GENERATORS.isdisjoint(each) for each in drawn)
    return any(each[0] == path[0] for each in used) and is_installed(path[0])


def _is_replaced(path: DottedPath) -> bool:
    """Whether the user's code stands in the library's place now, however it got there."""
    if path[0] not in sys.modules or path[0] in _HARMLESS_PACKAGES:
        return False
    value: object = sys.modules[path[0]]
    for name in path[1:]:
        value = inspect.getattr_static(value, name, None)
    # Libraries also generate functions, which belong to no module.
    if isinstance(value, FunctionType):
        module = str(value.__globals__.get("__name__"))
        return module in sys.modules and not is_installed(module)
    return isinstance(value, type) and value.__module__ == "__main__"


def _reached(trees: list[ast.Module], running: set[str]) -> Iterator[ast.AST]:
    """The nodes at the top level, and in the functions that are running or are called from those nodes."""
    called = set(running)
    waiting: dict[str, list[ast.stmt]] = {}
    pending: list[ast.AST] = list(trees)
    for node in pending:
        yield node
        if isinstance(node, Function):
            waiting.setdefault(node.name, []).extend(node.body)
            name = node.name
        else:
            pending += ast.iter_child_nodes(node)
            name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
            called.add(name)
        if name in called:
            pending += waiting.pop(name, [])


def _own_frames() -> Iterator[FrameType]:
    """Up to the script or the cell that is running. What is beyond that only launched it."""
    for frame in running_frames():
        name = frame.f_globals.get("__name__")
        if name == "__main__" or (name in sys.modules and not is_installed(str(name))):
            yield frame
        if name == "__main__" and frame.f_code.co_name == "<module>":
            return


def _modules(namespaces: list[Globals]) -> Iterator[tuple[str, list[ast.Module], ImportedNames]]:
    """Each module's file name, if it has one, and its text: the file, or a notebook's cells."""
    seen: set[int] = set()
    for namespace in namespaces:
        if id(namespace) in seen:
            continue
        seen.add(id(namespace))
        file = str(namespace.get("__file__") or "")
        file = file if os.path.isfile(file) else ""
        candidates = candidate_texts(file, namespace)
        trees, names = _read((next(candidates, ""),) if file else tuple(candidates))
        yield os.path.basename(file), trees, names
        for path in names.imported:
            for module in (".".join(path[: end + 1]) for end in range(len(path))):
                if module in sys.modules and not is_installed(module):
                    namespaces.append(getattr(sys.modules[module], "__dict__", namespace))


@lru_cache(maxsize=64)
def _read(texts: tuple[str, ...]) -> tuple[list[ast.Module], ImportedNames]:
    trees = []
    for text in texts:
        with suppress(SyntaxError, ValueError):
            trees.append(ast.parse(text))
    return trees, ImportedNames(trees)


def hidden_lookups(tree: ast.Module) -> Iterator[str]:
    """A warning for each place where the copy looks for code as it runs."""
    names = ImportedNames([tree])
    nodes = list(ast.walk(tree))
    for node in nodes:
        if _looks_up(node, names):
            yield (
                f"call() does not copy the code that {ast.unparse(node)} finds, so the cells may be wrong, "
                "and an edit to that code leaves them as they are. Use those things by name, or in a list."
            )
    if any(names.path_of(node) in (("sys", "path"), ("site", "addsitedir")) for node in nodes):
        for module in dict.fromkeys(path[0] for path in names.imported):
            if module not in sys.modules and importlib.util.find_spec(module) is None:
                yield (
                    f'call() does not copy "{module}", which is imported after a change to sys.path, so an '
                    "edit to it leaves the old cells. Change sys.path at the top of the script instead."
                )


def _looks_up(node: ast.AST, names: ImportedNames) -> bool:
    match node:
        case ast.Attribute(_, name):
            return name in _ATTRIBUTES
        case ast.Subscript(table, key, ast.Load()) | ast.Call(ast.Attribute(table, "get"), [key, *_]):
            is_library = isinstance(key, ast.Constant) and is_installed(str(key.value))
            return names.path_of(table) == ("sys", "modules") and not is_library
        case ast.Call(function):
            return ".".join(names.path_of(function)) in _FUNCTIONS
    return False
