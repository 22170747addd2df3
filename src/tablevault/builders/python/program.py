"""Follows names across a set of vault modules, without running them."""

import ast
from collections.abc import Iterable, Mapping

from tablevault.builders.python.statements import DottedPath, Module, NameUse, Statement, read_module
from tablevault.builders.python.syntax import Function
from tablevault.values.records import Mutable

Symbol = tuple[str, str]
"""A module, and a name at its top level."""
_READ_VARIABLES = (("pandas", "eval"), ("polars", "sql"), ("polars", "SQLContext"))


class Reach(Mutable):
    """Everything some code can use. Dicts serve as ordered sets: the order numbers the modules."""

    statements: dict[Statement, None] = {}
    symbols: set[Symbol] = set()
    mutable: set[Symbol] = set()
    """The symbols that the code could change."""
    outside: set[tuple[DottedPath, str]] = set()
    """What it uses of builtins and installed packages, and how."""
    whole: set[str] = set()
    """Modules of which it may use any part."""
    named: set[str] = set()
    """Modules whose file name it can see."""


class Program:
    """The modules that importing `entry` loads, and those that the followed code loads later."""

    def __init__(self, sources: Mapping[str, str], entry: str) -> None:
        self.sources = sources
        self.entry = entry
        self.modules: dict[str, Module] = {}
        self.order: list[Statement] = []
        """Every loaded statement, in the order in which Python would run them."""
        self.load(entry)
        self.loaded_first = frozenset(self.modules)

    def load(self, name: str) -> Module:
        if name not in self.modules:
            self.modules[name] = read_module(name, self.sources[name])
            for statement in self.modules[name].statements:
                for imported in self.vault_imports(statement, eager=True):
                    self.load(imported)
                self.order.append(statement)
        return self.modules[name]

    def vault_imports(self, statement: Statement, *, eager: bool = False) -> list[str]:
        """The vault modules that a statement imports; with `eager`, only those outside its functions."""
        names = (imported.path[0] for imported in statement.imports if imported.eager or not eager)
        return [name for name in names if name in self.sources]

    def binders(self, module: str, name: str, seen: frozenset[str] = frozenset()) -> list[Statement]:
        """The statements that may bind the name, star imports included."""
        binders = self.load(module).binders
        found = list(binders.get(name, ()))
        for statement in binders.get("*", ()):
            origins = {imported.path[0] for imported in statement.imports if imported.name == "*"}
            is_unknown = self.is_reassigned(name) or not origins <= self.sources.keys()
            if is_unknown or any(self.binders(origin, name, seen | {module}) for origin in origins - seen):
                found.append(statement)
        return found

    def is_reassigned(self, name: str) -> bool:
        return any(name in module.reassigned for module in self.modules.values())


class ReachFinder:
    """Builds a `Reach` by following names transitively, until no new statement is found."""

    def __init__(self, program: Program) -> None:
        self.reach = Reach()
        self._program = program
        self._pending: list[Statement] = []
        self._followed: set[tuple[str, DottedPath, str, str | None]] = set()

    def add_uses(self, module: str, uses: Iterable[NameUse]) -> None:
        self._follow(module, uses)
        self._drain()

    def add_statement(self, statement: Statement) -> None:
        self._include(statement)
        self._drain()

    def _drain(self) -> None:
        while self._pending:
            statement = self._pending.pop()
            for name in self._program.vault_imports(statement):
                self._program.load(name)
            self._follow(statement.module, statement.uses)
            if len(statement.binds) > 1 or not (statement.stateless or statement.plain_function):
                # Names bound together may be one object: `A = B = []`.
                skipped = {"*", *(imported.name for imported in statement.imports)}
                self._read(statement.module, *(name for name in statement.binds if name not in skipped))
            if statement.reads_frames:
                self._everything_loaded(statement.module)

    def _include(self, statement: Statement) -> None:
        if statement not in self.reach.statements:
            self.reach.statements[statement] = None
            self._pending.append(statement)

    def _follow(self, module: str, uses: Iterable[NameUse]) -> None:
        for use in uses:
            follow = self._import if use.imported else self._name
            follow(module, use.path, use)

    def _read(self, module: str, *names: str) -> None:
        self._follow(module, [NameUse((name,)) for name in names])

    def _name(self, module: str, path: DottedPath, use: NameUse) -> None:
        name, rest = path[0], path[1:]
        key = (module, path, use.how, use.argument)
        # The length bounds a cycle of imports that adds an attribute on each round.
        if key in self._followed or len(path) > len(use.path) + 32:
            return
        self._followed.add(key)
        self.reach.symbols.add((module, name))
        binders = self._program.binders(module, name)
        called = not rest and use.how in ("call", "command")
        is_fixed = all(binder.stateless or (called and binder.plain_function) for binder in binders)
        if self._program.is_reassigned(name) or not is_fixed:
            self.reach.mutable.add((module, name))
        for binder in binders:
            self._include(binder)
            for imported in binder.imports:
                if imported.name == name:
                    self._import(module, imported.path + rest, use)
                elif imported.name == "*":
                    self._import(module, imported.path[:-1] + path, use)
                    if imported.path[0] in self._program.sources:
                        self._read(imported.path[0], "__all__")
        if name not in self._program.modules[module].binders:
            self._outside(module, ("builtins", *path), use)

    def _import(self, module: str, path: DottedPath, use: NameUse) -> None:
        target = path[0]
        if target not in self._program.sources:
            self._outside(module, path, use)
        elif len(path) == 1 or path[1] in ("__dict__", "__getattribute__", "__setattr__", "__class__"):
            self._whole(target)
        else:
            self._name(target, path[1:], use)
            if "__getattr__" in self._program.modules[target].binders:
                self._read(target, "__getattr__")

    def _outside(self, module: str, path: DottedPath, use: NameUse) -> None:
        self.reach.outside.add((path, use.how))
        match path:
            case ("importlib", "metadata" | "resources", *_):
                pass
            case ("importlib", "import_module") | ("builtins", "__import__") if use.argument:
                if (target := use.argument.partition(".")[0]) in self._program.sources:
                    self._whole(target)
                else:
                    self._outside(module, (target,), NameUse((target,)))
            case ("importlib", *_) | ("builtins", "__import__" | "exec" | "__builtins__", *_) | ("builtins",):
                for name in sorted(self._program.sources):
                    self.reach.named.add(name)
                    self._whole(name)
            case ("builtins", "globals" | "eval" | "__annotations__", *_):
                self._whole(module)
            case ("builtins", "locals" | "vars" | "dir") if use.how != "read":
                self._whole(module)
            case ("builtins", "__name__" | "__file__" | "__spec__", *_):
                self.reach.named.add(module)
            case ("inspect", "cleandoc" | "signature" | "getdoc" | "Parameter", *_):
                pass
            case ("sys", "modules" | "_getframe", *_) | ("sys",) | ("inspect", *_):
                self._everything_loaded(module)
            case _ if path[0] in ("duckdb", "numexpr", "pandasql") or path in _READ_VARIABLES:
                self._variables(module)
                self._variables(self._program.entry)

    def _variables(self, module: str) -> None:
        """For a package that finds its caller's variables by the names in a query."""
        for statement in self._program.load(module).statements:
            if isinstance(statement.node, Function | ast.ClassDef):
                stored = (use.path[0] for use in statement.uses if use.how == "store" and not use.imported)
                self._read(module, *stored)
            elif not statement.is_import:
                self._read(module, *(name for name in statement.binds if name != "*"))
            elif (imported := statement.imports[0]).path[0] in self._program.sources and imported.path[1:]:
                if imported.name == "*":
                    self._include(statement)
                    self._whole(imported.path[0])
                else:
                    self._read(module, *statement.binds)

    def _everything_loaded(self, module: str) -> None:
        self._whole(module)
        self._whole(self._program.entry)

    def _whole(self, module: str) -> None:
        if module in self.reach.whole:
            return
        self.reach.whole.add(module)
        for statement in self._program.load(module).statements:
            self._include(statement)
            self.reach.symbols.update((module, name) for name in statement.binds)
            self.reach.mutable.update((module, name) for name in statement.binds)
            for imported in statement.imports:
                if imported.path[0] in self._program.sources:
                    self._whole(imported.path[0])
                else:
                    self.reach.outside.add((imported.path, "read"))
