"""Reads the text of the user's script and modules, and refuses what a copy depends on but cannot hold.

That is a change to an installed library, or code that is found as the function runs. Only the usual forms
are found, and nothing is run.
"""

import ast
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from tablevault.builders.python.capture import sources
from tablevault.builders.python.capture.layout import is_secret_name
from tablevault.builders.python.program import Program, ReachFinder
from tablevault.builders.python.statements import DottedPath, NameUse
from tablevault.builders.python.syntax import Function, imported_names, is_assigned, last_name

Globals = dict[str, Any]
_SETTER = re.compile(r"(set|(un)?register|install|configure)\w*|add_\w+|(manual_)?seed")
CONTAINER_METHODS = frozenset({"add", "append", "clear", "extend", "insert", "pop", "remove", "update"})
_OWN_GENERATORS = frozenset({"Random", "SystemRandom", "RandomState", "Generator", "default_rng"})
# These say how a program runs and what it prints, rather than what it computes.
_HARMLESS_PACKAGES = frozenset({
    "asyncio", "atexit", "faulthandler", "gc", "logging", "loguru", "multiprocessing", "os", "signal",
    "socket", "sys", "tablevault", "threading", "tqdm", "warnings",
})  # fmt: skip
_HARMLESS_SETTING = re.compile(
    r"display|printoptions|max_(rows|col)|chained_assignment|seterr|verbos|logging|progress|threads"
)
_CHANGED = (
    "it uses a library that your code changes with {}, and refresh() would run without that change. "
    "Make the change inside the function too."
)
_ATTRIBUTES = frozenset({"__subclasses__", "__globals__", "f_globals"})
_FIND_CODE = frozenset({
    "importlib.util.spec_from_file_location", "importlib.machinery.SourceFileLoader", "inspect.getmodule",
    "pkgutil.resolve_name", "pydoc.locate", "runpy.run_module", "runpy.run_path",
})  # fmt: skip


class ImportedNames:
    """Scopes are not told apart: a name that is imported anywhere counts everywhere."""

    def __init__(self, trees: Iterable[ast.AST], package: str = "") -> None:
        self.imported: list[DottedPath] = []
        self.paths: dict[str, DottedPath] = {}
        nodes = [node for tree in trees for node in ast.walk(tree)]
        for node in nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias, name in zip(node.names, imported_names(node, package), strict=True):
                    self.imported.append(path := tuple(name.split(".")))
                    bound = path if isinstance(node, ast.ImportFrom) or alias.asname else path[:1]
                    self.paths[alias.asname or bound[-1]] = bound
        for node in nodes:
            match node:
                case ast.Assign([ast.Name(name)], value) if path := self.path_of(value):
                    self.paths.setdefault(name, path)

    def path_of(self, node: ast.AST) -> DottedPath:
        """Empty unless the node is part of something imported, as `decimal.getcontext().prec` is."""
        match node:
            case ast.Name(name):
                return self.paths.get(name, ())
            case ast.Attribute(value, name) if path := self.path_of(value):
                return (*path, name)
            case ast.Subscript(value):
                return self.path_of(value)
            case ast.Call(function, [], []) if path := self.path_of(function):
                return path if path[-1].startswith("get") else ()
        return ()


class UserModule(NamedTuple):
    """The script, or one of the user's modules."""

    name: str
    namespace: Globals
    names: ImportedNames
    nodes: list[ast.AST]
    """Those that have run, as far as the text tells."""
    running: set[str]
    """The names of its functions that are running, and `<module>` while its top level is."""

    @property
    def can_be_imported(self) -> bool:
        """False for the script: importing that again would run it."""
        is_script = self.name == "__main__" or "<module>" in self.running
        return bool(self.namespace.get("__spec__")) and not is_script


def user_modules(defining: Iterable[Globals], frames: Sequence[FrameType] = ()) -> list[UserModule]:
    """The modules with these globals or these running frames, and the user's that those import."""
    found: dict[int, UserModule] = {}
    namespaces = [*defining, *(frame.f_globals for frame in frames)]
    for namespace in namespaces:
        if id(namespace) in found:
            continue
        is_file = os.path.isfile(file := str(namespace.get("__file__") or ""))
        candidates = sources.candidate_texts(file if is_file else None, namespace)
        texts = (next(candidates, ""),) if is_file else tuple(candidates)  # a notebook has many cells
        trees, names = _read(texts, str(namespace.get("__package__") or ""))
        nodes = list(_reached(trees, {frame.f_code.co_name for frame in frames}))
        running = {frame.f_code.co_name for frame in frames if frame.f_globals is namespace}
        found[id(namespace)] = UserModule(str(namespace.get("__name__")), namespace, names, nodes, running)
        for path in names.imported:
            for module in (".".join(path[: end + 1]) for end in range(len(path))):
                if module in sys.modules and not sources.is_installed(module):
                    namespaces.append(getattr(sys.modules[module], "__dict__", namespace))
    return list(found.values())


@lru_cache(maxsize=64)
def _read(texts: tuple[str, ...], package: str) -> tuple[list[ast.Module], ImportedNames]:
    trees = []
    for text in texts:
        with suppress(SyntaxError, ValueError):
            trees.append(ast.parse(text))
    return trees, ImportedNames(trees, package)


def own_frames() -> Iterator[FrameType]:
    """Up to the script or the cell that is running. What is beyond that only launched it."""
    for frame in sources.running_frames():
        name = frame.f_globals.get("__name__")
        if name == "__main__" or (name in sys.modules and not sources.is_installed(str(name))):
            yield frame
        if name == "__main__" and frame.f_code.co_name == "<module>":
            return


def named_unions(namespaces: Iterable[Globals]) -> Iterator[object]:
    """Each `Optional[...]` and `Union[...]` in an assignment of these modules, or of those they import."""
    for module in user_modules(namespaces):
        assigned = (node.value for node in module.nodes if isinstance(node, ast.Assign | ast.AnnAssign))
        for node in (node for value in assigned if value for node in ast.walk(value)):
            if isinstance(node, ast.Subscript) and last_name(node.value) in ("Optional", "Union"):
                with suppress(Exception):
                    yield eval(ast.unparse(node), module.namespace)


def check_copy(source: str, function: str, modules: Iterable[UserModule]) -> None:
    """Raises `BuilderError` if the copy would not do what the function does in the script."""
    if reason := next(_obstacles(source, function, modules), None):
        raise sources.cannot_copy(function, reason)


def _obstacles(source: str, function: str, modules: Iterable[UserModule]) -> Iterator[str]:
    tree = ast.parse(source)
    names, nodes = ImportedNames([tree]), list(ast.walk(tree))
    used = {path for node in nodes if (path := names.path_of(node))}
    for node in nodes:
        if _looks_up(node, names):
            yield f"{ast.unparse(node)} hides the code that it finds. Use those things by name, or in a list."
    if used & {("sys", "path"), ("site", "addsitedir")}:
        for top, *_ in names.imported:
            if top not in sys.modules and importlib.util.find_spec(top) is None:
                yield f'it changes sys.path to import "{top}". Change it at the top of the script instead.'
    finder = ReachFinder(Program({"_captured": source}, "_captured"))
    finder.add_uses("_captured", [NameUse((function,))])
    if any(path[:2] in (("sys", "argv"), ("argparse", "ArgumentParser")) for path, _ in finder.reach.outside):
        way_out = "Read the value into a constant at the top of the script, or pass it as an argument."
        yield f"it reads the command line (sys.argv), which differs under refresh(). {way_out}"
    repeated = {path for path, _ in changes(nodes, names)}
    for module in modules:
        file = os.path.basename(module.namespace.get("__file__") or "")
        for path, node in changes(module.nodes, module.names):
            if path not in repeated and _matters(path, node, used):
                yield _CHANGED.format(".".join(path) + (f" ({file}, line {node.lineno})" if file else ""))
    yield from (_CHANGED.format(".".join(path)) for path in sorted(used - repeated) if _is_replaced(path))


def changes(nodes: Iterable[ast.AST], names: ImportedNames) -> Iterator[tuple[DottedPath, ast.expr]]:
    """Each place where the nodes change something imported, with the path of what they change."""
    for node in nodes:
        match node:
            case ast.Attribute() | ast.Subscript() if is_assigned(node) and (path := names.path_of(node)):
                yield path, node
            case ast.Expr(ast.Call(ast.Name("setattr"), [owner, ast.Constant(str(name)), _]) as call):
                if path := names.path_of(owner):
                    yield (*path, name), call
            case ast.Expr(ast.Call(function) as call) if path := names.path_of(function):
                if _SETTER.fullmatch(path[-1]) or (len(path) > 2 and path[-1] in CONTAINER_METHODS):
                    yield path, call
        for decorator in getattr(node, "decorator_list", ()):
            path = names.path_of(getattr(decorator, "func", decorator))
            if path and path[-1].startswith("register"):
                yield path, decorator


def _matters(path: DottedPath, node: ast.expr, used: set[DottedPath]) -> bool:
    is_harmless = path[0] in _HARMLESS_PACKAGES or _HARMLESS_SETTING.search(ast.unparse(node))
    if is_harmless or is_secret_name(path[-1]):
        return False
    if path[-1].endswith("seed"):
        drawn = (each for each in used if each[: len(path) - 1] == path[:-1] and len(each) >= len(path))
        return any(_OWN_GENERATORS.isdisjoint(each) for each in drawn)
    return any(each[0] == path[0] for each in used) and sources.is_installed(path[0])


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
        return module in sys.modules and not sources.is_installed(module)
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


def _looks_up(node: ast.AST, names: ImportedNames) -> bool:
    match node:
        case ast.Attribute(_, name):
            return name in _ATTRIBUTES
        case ast.Subscript(table, key, ast.Load()) | ast.Call(ast.Attribute(table, "get"), [key, *_]):
            is_library = isinstance(key, ast.Constant) and sources.is_installed(str(key.value))
            return names.path_of(table) == ("sys", "modules") and not is_library
        case ast.Call(function):
            return ".".join(names.path_of(function)) in _FIND_CODE
    return False
