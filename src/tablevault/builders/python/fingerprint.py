"""The fingerprint of a function: a hash of all the vault code that can change what it returns.

Nothing here imports or runs that code. The digest is part of every call key, so it is a stored
format: a change to what is hashed makes every vault repeat its calls.
"""

import ast
import hashlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tablevault.builders.python.program import Program, Reach, ReachFinder, Symbol
from tablevault.builders.python.statements import NameUse, Statement
from tablevault.builders.python.syntax import Function, file_name, hash_syntax, imported_names
from tablevault.errors import BuilderError, suggest
from tablevault.values.records import Record

# Calls into these packages have no side effects, so `OTHER = re.compile(...)` is unrelated.
_PURE_PACKAGES = frozenset({
    "abc", "collections", "contextlib", "copy", "dataclasses", "datetime", "enum", "fractions", "functools",
    "itertools", "json", "math", "operator", "pathlib", "pydantic", "re", "string", "textwrap", "time",
    "types", "typing", "typing_extensions",
})  # fmt: skip
_PURE_PATHS = frozenset({"os.getenv", "os.path", "os.environ.get", "logging.getLogger", "decimal.Decimal"})
# These hold settings of the whole process, which any other package may read.
_PROCESS_PACKAGES = frozenset({"builtins", "decimal", "dotenv", "locale", "os", "sys", "warnings"})
_OUTSIDE: Symbol = ("", "")


class Effect(Record, frozen=True):
    """What one top-level statement may do when its module is imported."""

    reach: Reach
    packages: frozenset[str]
    """Installed packages whose state it may change."""
    unbounded: bool
    """It may change anything."""

    def matters_to(self, function: Reach) -> bool:
        changed = self.reach.mutable
        changes_code = any(symbol in function.symbols or symbol[0] in function.whole for symbol in changed)
        return self.unbounded or changes_code or any(path[0] in self.packages for path, _ in function.outside)


def _effect_of(program: Program, statement: Statement) -> Effect | None:
    """What the statement may do on import. None if it only binds names."""
    if statement.is_import:
        return None
    # Whether this module is imported depends on the block around the import.
    imports_conditionally = bool(program.vault_imports(statement, eager=True))
    if not (statement.runs or statement.probes or imports_conditionally):
        return None
    finder = ReachFinder(program)
    reach = finder.reach
    eager = (use for use in statement.uses if use.eager and not (use.in_annotation and use.how == "read"))
    finder.add_uses(statement.module, eager)
    if not (statement.runs or imports_conditionally or any(other.runs for other in reach.statements)):
        return None
    # A decorator or base class from the vault may call what it is given; installed ones do not.
    if statement.runs_own_functions or not all(other.stateless for other in reach.statements):
        finder.add_uses(statement.module, statement.uses)

    packages: set[str] = set()
    unbounded = imports_conditionally or bool(reach.whole) or statement.reads_frames
    for path, how in reach.outside:
        if path[0] == "builtins" and path[1:2] != ("open",) and how != "store":
            continue
        unbounded |= how == "store" or (statement.runs and not statement.is_definition)
        is_pure_path = any(".".join(path[: end + 1]) in _PURE_PATHS for end in range(len(path)))
        if not (is_pure_path or path[0] in _PURE_PACKAGES or (path, how) == (("os", "environ"), "read")):
            packages.add(path[0])
            unbounded |= how == "command" or path[0] in _PROCESS_PACKAGES
    unbounded |= any(not other.is_import and program.vault_imports(other) for other in reach.statements)
    return Effect(reach, frozenset(packages), unbounded)


class CodePrint(Record, frozen=True):
    digest: str
    """SHA-256 in hex, the same on every Python version."""
    modules: tuple[str, ...]
    """The vault modules that must be present to import and run the function, sorted."""
    imports: tuple[str, ...]
    """The installed packages that those modules import, the standard library aside, sorted."""
    reached_imports: tuple[str, ...]
    """The dotted names that the function's own code imports from outside the vault, sorted."""
    takes_any_keyword: bool
    """The function has `**kwargs`, or its signature cannot be told without running code."""


def fingerprint(modules: Mapping[str, str], module: str, function: str) -> CodePrint:
    """Fingerprints `function` of `module`, given the source of each vault module by name.

    Raises `BuilderError` when either is missing, or when a module that is needed does not parse.
    """
    if module not in modules:
        raise BuilderError(f'there is no code module "{module}".{suggest(module, sorted(modules))}')
    program = Program(modules, module)
    reach, effects = _trace(program, function)
    binders = program.binders(module, function)
    is_lazy = "__getattr__" in program.modules[module].binders
    if not (binders or module in reach.whole or program.is_reassigned(function) or is_lazy):
        statements = program.modules[module].statements
        known = [name for statement in statements if not statement.stateless for name in statement.binds]
        raise BuilderError(f'{file_name(module)} has no function "{function}".{suggest(function, known)}')

    node = binders[0].node if len(binders) == 1 and not program.is_reassigned(function) else None
    definition = node if isinstance(node, Function) and not node.decorator_list else None
    packages = {imported.path[0] for statement in program.order for imported in statement.imports}
    reached = {name for statement in reach.statements for name in imported_names(statement.node)}
    return CodePrint(
        reached_imports=tuple(sorted(name for name in reached if name.partition(".")[0] not in modules)),
        digest=_Digest(program, reach, effects, function, definition).hexdigest(),
        modules=tuple(sorted(program.modules)),
        imports=tuple(sorted(packages - {""} - set(modules) - sys.stdlib_module_names)),
        takes_any_keyword=definition is None or definition.args.kwarg is not None,
    )


def _trace(program: Program, function: str) -> tuple[Reach, dict[Statement, Effect]]:
    """What the function reaches, with the import-time statements that may change any of that."""
    while True:
        loaded = len(program.modules)
        finder = ReachFinder(program)
        finder.add_uses(program.entry, [NameUse((program.entry, function), "call", imported=True)])
        effects = {each: effect for each in list(program.order) if (effect := _effect_of(program, each))}
        counted: set[Statement] = set()
        while more := [s for s in effects if s not in counted and effects[s].matters_to(finder.reach)]:
            counted.update(more)
            for statement in more:
                finder.add_statement(statement)
        # A module that a function imports may patch one that was already analysed.
        if len(program.modules) == loaded:
            break
    for module in {statement.module: None for statement in finder.reach.statements}:
        for statement in program.modules[module].statements:
            if statement.imports and statement.imports[0].path[0] == "__future__":
                finder.add_statement(statement)
    return finder.reach, effects


@dataclass
class _Digest:
    """Hashes the counted statements as a set, and their order only where it can matter.

    Modules are numbered as they are met, so that their names do not count.
    """

    program: Program
    reach: Reach
    effects: Mapping[Statement, Effect]
    function: str
    definition: Function | None

    def __post_init__(self) -> None:
        self._numbers = {self.program.entry: "<0>"}
        self._anonymous = self.definition if self._name_is_irrelevant() else None
        self._hashes = {statement: self._hash(statement) for statement in self.reach.statements}

    def hexdigest(self) -> str:
        counted = [statement for statement in self.program.order if statement in self._hashes]
        content = {
            "function": None if self._anonymous else self.function,
            "statements": sorted(set(self._hashes.values())),
            "order": self._dependent_order(counted),
            "whole": [self._hashes[s] for s in counted if s.module in self.reach.whole],
            "named": sorted((name, self._number(name)) for name in sorted(self.reach.named)),
        }
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    def _number(self, module: str) -> str:
        return self._numbers.setdefault(module, f"<{len(self._numbers)}>")

    def _name_is_irrelevant(self) -> bool:
        """Whether the function's name cannot affect its result: only its own recursive calls mention it."""
        if self.definition is None or self.reach.whole:
            return False
        for statement in self.reach.statements:
            own = statement.node is self.definition
            if any(self.function in imported.path for imported in statement.imports):
                return False
            for use in statement.uses:
                recurses = own and use.path == (self.function,) and use.how in ("call", "command")
                if self.function in use.path[: 1 if own else None] and not recurses:
                    return False
        # A parameter or local of the same name would be renamed along with it.
        return self.function not in (node.arg for node in ast.walk(self.definition) if type(node) is ast.arg)

    def _hash(self, statement: Statement) -> str:
        program, module = self.program, self.program.modules[statement.module]
        prefix = self._number(statement.module)
        modules = {name: self._number(name) for name in program.vault_imports(statement)}
        names: dict[str, str] = {}
        for name in (use.path[0] for use in statement.uses):
            binders = module.binders.get(name, [])
            is_variable = any(name in other.variables for other in (statement, *binders))
            if name in program.sources and (binders or name in modules) and not is_variable:
                names[name] = self._number(name)
        if statement.node is self._anonymous:
            names[self.function] = "<function>"
        late = statement in self.effects and statement.module not in program.loaded_first
        return f"{prefix}{'late' if late else ''}{hash_syntax(statement.node, names, modules)}"

    def _dependent_order(self, counted: list[Statement]) -> list[list[list[str]]]:
        """For each symbol, its writers in order, with the readers between them as a set."""
        histories: dict[Symbol, list[tuple[bool, set[str]]]] = {}
        for statement in counted:
            reads, writes = self._footprint(statement)
            for symbol in reads | writes:
                history = histories.setdefault(symbol, [])
                if symbol in writes or not history or history[-1][0]:
                    history.append((symbol in writes, set()))
                history[-1][1].add(self._hashes[statement])
        ordered = (history for history in histories.values() if len(history) > 1)
        return sorted([sorted(step) for _, step in history] for history in ordered)

    def _footprint(self, statement: Statement) -> tuple[set[Symbol], set[Symbol]]:
        """The symbols that the statement reads and writes on import."""
        module = statement.module
        binders = self.program.modules[module].binders
        names = list(statement.binds)
        if "*" in names:
            shadowed = (name for name in binders if (module, name) in self.reach.symbols)
            names += [name for name in shadowed if statement in self.program.binders(module, name)]
        writes = {(module, name) for name in names}
        if statement.is_import:
            (imported,) = statement.imports
            if all(other.is_import and not other.variables for name in names for other in binders[name]):
                return writes, set()  # `import a.b` and `import a.c` bind one object in either order.
            if len(imported.path) > 1 and imported.path[0] in self.program.sources:
                if imported.name == "*":
                    return {symbol for symbol in self.reach.symbols if symbol[0] == imported.path[0]}, writes
                return {(imported.path[0], imported.path[1])}, writes
            # If a statement sets an attribute of the package, it matters when a name is taken from that.
            patched = {path[0] for path, how in self.reach.outside if how == "store"}
            return ({_OUTSIDE} if imported.path[1:] and imported.path[0] in patched else set()), writes
        finder = ReachFinder(self.program)
        finder.add_uses(module, (use for use in statement.uses if use.eager and not use.in_annotation))
        effect = self.effects.get(statement)
        reads = finder.reach.symbols | (effect.reach.symbols if effect else set())
        reads |= {(module, use.path[0]) for use in statement.uses if use.eager and not use.imported}
        if effect:
            writes |= effect.reach.mutable
            if effect.unbounded or effect.packages:
                writes.add(_OUTSIDE)
        if any(path[0] != "builtins" for path, _ in finder.reach.outside):
            reads.add(_OUTSIDE)
        return reads, writes
