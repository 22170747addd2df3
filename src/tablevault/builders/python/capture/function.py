"""Captures a function: collects what it reaches, writes the module, and checks it by running it.

A copy notes what it took from the user's own packages, so that it can be made again after an edit to them.
For that the function is collected a second time, with imports in place of all that comes from them.
"""

import ast
import functools
import keyword
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from tablevault.builders.python import own_packages
from tablevault.builders.python.capture import layout, script
from tablevault.builders.python.capture.collector import Collector
from tablevault.builders.python.capture.compare import Comparison
from tablevault.builders.python.capture.computed import freeze, reads_on_import
from tablevault.builders.python.capture.definition import Variable
from tablevault.builders.python.capture.sources import RUN_AGAIN, SourceFinder, cannot_copy
from tablevault.builders.python.loader import ModuleLoader
from tablevault.builders.python.statements import DottedPath, read_module
from tablevault.builders.python.syntax import Function
from tablevault.errors import BuilderError

_Modules = Sequence[script.UserModule]


class CapturedFunction(NamedTuple):
    name: str
    source: str
    """The text of a self-contained module that defines `name`."""


class _Copy(NamedTuple):
    function: CapturedFunction
    collector: Collector
    reads: int
    """How often importing it still reads from outside."""


def capture(function: Callable[..., object]) -> CapturedFunction:
    """Copies `function` with the helpers, classes, imports and constants that it reaches.

    Constants, and what definitions compute on import, are taken by their value now. The copy is imported
    to find those values and to compare it with the live objects, so decorators and class bodies run
    again, up to a few times; the function is not called.

    Raises `BuilderError`, naming the cause, for a value that cannot be written as code, for a secret, for
    source that is missing or is not what is running, and for what the copy needs but cannot hold.
    """
    if not callable(function):
        raise BuilderError(f"call() takes a function, not {type(function).__name__}.")
    copy, collector, _ = _best_copy(function, _name_of(function))
    modules = script.user_modules(collector.namespaces, list(script.own_frames()))
    script.check_copy(copy.source, copy.name, modules)
    collector.function = copy.name
    origin = origin_of(function, collector, modules)
    return copy._replace(source=copy.source + origin.comment()) if origin else copy


def current_copies(modules: Mapping[str, str], builders: Collection[str], directory: str) -> dict[str, str]:
    """The new text of each module that the builders' texts name, if it was copied from an edited package."""
    copies = {}
    for name, text in modules.items():
        is_named = any(name in builder for builder in builders)
        if not (is_named and (edited := own_packages.edited_origin(text, directory))):
            continue
        origin, packages = edited
        if origin.source is None:
            message = f'{" or ".join(packages.names)} has changed since call() copied "{origin.function}"'
            way_out = "Run that script again, in a new process."
            raise BuilderError(f"{message}, and the script computes or sets values with it. {way_out}")
        with own_packages.imported_afresh(packages), closing(ModuleLoader({name: origin.source})) as loader:
            copy, collector, _ = _best_copy(loader.function(name, origin.function), origin.function)
            script.check_copy(copy.source, copy.name, script.user_modules(collector.namespaces))
        copies[name] = copy.source + msgspec.structs.replace(origin, digest=packages.digest).comment()
    return copies


def _best_copy(function: Callable[..., object], name: str) -> _Copy:
    """Copies a wrapper itself if its decorator line no longer gives it, or reads from outside."""
    try:
        copy = _copy(function, name, keep_decorators=True)
    except BuilderError as error:
        with suppress(BuilderError):
            return _copy(function, name, keep_decorators=False)
        raise error from error.__cause__
    if copy.reads:
        with suppress(BuilderError):
            return min(copy, _copy(function, name, keep_decorators=False), key=lambda each: each.reads)
    return copy


def _copy(function: Callable[..., object], wanted: str, keep_decorators: bool) -> _Copy:
    sources, postponed = SourceFinder(), True
    while True:
        collector = Collector(sources, wanted, keep_decorators, postponed)
        name = collector.collect(function)
        if postponed and collector.annotation_styles != {True}:
            collector.postponed = postponed = False
            if True in collector.annotation_styles:
                continue
        source = layout.write_module(collector.items, postponed)
        layout.refuse_secret(source, f'the code of "{name}"')
        if (differing := _first_difference(collector, source, name)) is None:
            break
        # A notebook may hold several class statements of one name.
        if not sources.try_next_statement(collector.originals[differing]):
            hint = f"It, or a value in its definition, has changed since. {RUN_AGAIN}"
            raise cannot_copy(differing, f"its source no longer gives the object that is in use. {hint}")
    # What definitions compute on import is replaced by its value, if the copy stays like the original.
    items, frozen = freeze(collector.items, postponed, collector.expression)
    with suppress(BuilderError):
        text = layout.write_module(items, postponed) if frozen else source
        if not frozen or _first_difference(collector, text, name) is None:
            collector.frozen = frozen
            return _Copy(CapturedFunction(name, text), collector, reads_on_import(items, postponed))
    return _Copy(CapturedFunction(name, source), collector, len(frozen))


def _name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return f"{_name_of(function.func)}_partial"
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() and not keyword.iskeyword(name) else "anonymous"


def _first_difference(collector: Collector, source: str, name: str) -> str | None:
    """Imports the copy, and names the first object in it that is unlike the live one.

    Comparing bytecode verifies only function bodies. This check also covers decorators and class bodies.
    """
    with closing(ModuleLoader({"_captured": source})) as loader:
        try:
            copies = vars(loader.module("_captured"))
        except BuilderError as error:
            cause = error.__cause__
            way_out = "Put the code in a module, and add that with create_code_module()."
            raise cannot_copy(name, f"the copy fails on import with {cause!r}. {way_out}") from cause
        pairs = {id(live): copies[copy_name] for copy_name, live in collector.originals.items()}
        for copy_name, live in collector.originals.items():
            if not Comparison(pairs, collector.verified_code).same_inside(live, copies[copy_name]):
                return copy_name
        return None


class _Linker(Collector):
    """Collects a function again, but imports what the user's modules hold, where they can be imported."""

    modules: Mapping[int, script.UserModule] = {}
    """By the id of their globals."""
    imports: set[str] = set()

    def bind(self, variable: Variable, wanted: str, avoid: Set[str] = frozenset(), user: str = "") -> str:
        value, identity = variable
        if isinstance(identity, tuple) and identity[0] in self.modules and identity not in self._variables:
            module, name = self.modules[identity[0]], identity[1]
            if module.can_be_imported and name in module.namespace:
                return self._link(module, name)
            # The script may have it by `from package import name`.
            starred = [(*path[:-1], name) for path in module.names.imported if path[-1] == "*"]
            if link := self._first_link(value, [module.names.paths.get(name, (name,)), *starred]):
                return self._remember(identity, self._assign(self._claim(wanted, value, avoid), link))
        return super().bind(variable, wanted, avoid, user)

    def _define(self, value: object, wanted: str) -> str | None:
        path = (str(getattr(value, "__module__", "")), str(getattr(value, "__name__", "")))
        return self._first_link(value, [path]) or super()._define(value, wanted)

    def _first_link(self, value: object, paths: list[DottedPath]) -> str | None:
        importable = {module.name: module for module in self.modules.values() if module.can_be_imported}
        for *home, name in paths:
            if (module := importable.get(".".join(home))) and module.namespace.get(name, self) is value:
                return self._link(module, name)
        return None

    def _link(self, module: script.UserModule, name: str) -> str:
        alias = f"own_{module.name.replace('.', '_')}"
        self.imports.add(module.name)
        self.items.append(layout.ModuleItem(alias, f"import {module.name} as {alias}", "import"))
        return f"{alias}.{name}"


def origin_of(
    function: Callable[..., object], copied: Collector, modules: _Modules
) -> own_packages.CopyOrigin | None:
    """None if all of the copy is from the script: `__main__`, and the modules that are being imported."""
    followed = {id(each.namespace): each for each in modules if each.can_be_imported}
    if not followed:
        return None
    by_id = {id(module.namespace): module for module in modules}
    linker = _Linker(copied.finder, copied.function, copied.keep_decorators, copied.postponed, modules=by_id)
    source = None
    with suppress(BuilderError, SyntaxError):
        linker.collect(function)
        if copied.frozen.isdisjoint(linker.originals):
            source = layout.write_module(linker.items, linker.postponed)
    # What a package made for the script, a closure or a value, cannot be imported from it.
    definers = (followed[key] for key in map(id, linker.namespaces) if key in followed)
    made = {module.name for module in definers if not module.running}
    made |= _computed_from(modules, {item.name for item in linker.items})
    if (packages := own_packages.find_own_packages(linker.imports | made)) is None:
        return None
    is_changed = _is_changed_by(modules, packages, copied)
    # The objects that were copied may be from before an edit. Then no digest describes them.
    is_old = not is_changed and any(own_packages.has_old_constants(*each) for each in packages.files.items())
    imported = {id(getattr(sys.modules.get(each.name), "__dict__", None)) for each in followed.values()}
    digest = "" if is_old or imported != followed.keys() else packages.digest
    folders = list(packages.folders)
    with suppress(ValueError):  # One is on another drive.
        folders = [Path(os.path.relpath(folder)).as_posix() for folder in folders]
    source = None if made or is_changed else source
    return own_packages.CopyOrigin(copied.function, sorted(linker.imports | made), folders, digest, source)


def _computed_from(modules: _Modules, wanted: Set[str]) -> set[str]:
    """The imported names from which running code got the `wanted` values, as in `P = lib.prompt()`."""
    own = {module.name for module in modules}
    made_from: dict[str, set[str]] = defaultdict(set)
    for module in (each for each in modules if each.running):
        for name, value in (pair for node in module.nodes for pair in _assignments(node)):
            for part in ast.walk(value):
                made_from[name] |= made_from[getattr(part, "id", "")]
                if (path := module.names.path_of(part)) and path[0] in own:
                    made_from[name].add(".".join(path))
    return {source for name in wanted for source in made_from[name]}


def _assignments(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """Each name that a statement sets, with the expression that gives its value, or a function's default."""
    if isinstance(node, Function):
        return [(node.name, each) for each in (*node.args.defaults, *node.args.kw_defaults) if each]
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For):
        return []
    value = node.iter if isinstance(node, ast.For) else node.value
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = [each.id for target in targets for each in ast.walk(target) if isinstance(each, ast.Name)]
    return [(name, value) for name in names] if value else []


def _is_changed_by(modules: _Modules, packages: own_packages.OwnPackages, copied: Collector) -> bool:
    """Whether the script sets something in the packages, or calls them and they can set a copied constant."""
    tops, is_called = packages.names, False
    for module in (each for each in modules if each.running or each.name not in packages.files):
        if any(path[0] in tops for path, _ in script.changes(module.nodes, module.names)):
            return True
        called = [node.func for node in module.nodes if isinstance(node, ast.Call)]
        called += [each for node in module.nodes for each in getattr(node, "decorator_list", ())]
        is_called |= any(top in tops for node in called for top in module.names.path_of(node)[:1])
        is_called |= module.name in packages.files
    constants = {item.name for item in copied.items if item.kind == "constant"}
    if not (is_called and constants):
        return False
    texts = {name: file.text() for name, file in packages.files.items() if file.path.suffix == ".py"}
    statements = (each for name, text in texts.items() for each in read_module(name, text).statements)
    uses = (use for each in statements for use in each.uses if not use.eager and constants & set(use.path))
    return any(use.how == "store" or use.path[-1] in script.CONTAINER_METHODS for use in uses)
