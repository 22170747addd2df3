"""Decides whether a statement that runs on import can change what a function computes."""

from dataclasses import dataclass

from tablevault.builders.python.analysis.program import Program, Reach, Tracer
from tablevault.builders.python.analysis.statements import Path, Statement

# Calls into these packages have no side effects, so `OTHER = re.compile(...)` is unrelated.
_PURE_PACKAGES = frozenset({
    "abc", "collections", "contextlib", "copy", "dataclasses", "datetime", "enum", "fractions", "functools",
    "itertools", "json", "math", "operator", "pathlib", "pydantic", "re", "string", "textwrap", "time",
    "types", "typing", "typing_extensions",
})  # fmt: skip
_PURE_PATHS = (
    ("os", "getenv"),
    ("os", "path"),
    ("os", "environ", "get"),
    ("logging", "getLogger"),
    ("decimal", "Decimal"),
)
# These hold settings of the whole process, which any other package may read.
_PROCESS_PACKAGES = frozenset({"builtins", "decimal", "dotenv", "locale", "os", "sys", "warnings"})


@dataclass(frozen=True, slots=True)
class Effect:
    """What one top-level statement may do when its module is imported."""

    reach: Reach
    packages: frozenset[str]
    """Installed packages whose state it may change."""
    unbounded: bool
    """It may change anything."""

    def matters_to(self, function: Reach) -> bool:
        return (
            self.unbounded
            or not self.reach.mutable.isdisjoint(function.symbols)
            or any(module in function.whole for module, _ in self.reach.mutable)
            or any(path[0] in self.packages for path, _ in function.outside)
        )


def effect_of(program: Program, statement: Statement) -> Effect | None:
    """None for a statement that only binds names."""
    if statement.is_import:
        return None
    # Whether this module is imported depends on the block around the import.
    imports_conditionally = any(
        imported.eager and imported.path[0] in program.sources for imported in statement.imports
    )
    if not (statement.runs or statement.probes or imports_conditionally):
        return None
    tracer = Tracer(program)
    reach = tracer.reach
    eager = (use for use in statement.uses if use.eager and not (use.in_annotation and use.how == "read"))
    tracer.add_uses(statement.module, eager)
    if not (statement.runs or imports_conditionally or any(other.runs for other in reach.statements)):
        return None
    # A decorator or base class from the vault may call what it is given; installed ones do not.
    if statement.runs_own_functions or not all(other.stateless for other in reach.statements):
        tracer.add_uses(statement.module, statement.uses)

    packages: set[str] = set()
    unbounded = imports_conditionally or bool(reach.whole) or statement.reads_frames
    for path, how in reach.outside:
        if path[0] == "builtins" and path[1:2] != ("open",) and how != "store":
            continue
        unbounded |= how == "store" or (statement.runs and not statement.is_definition)
        if not _is_pure(path, how):
            packages.add(path[0])
            unbounded |= how == "command" or path[0] in _PROCESS_PACKAGES
    unbounded |= any(not other.is_import and program.vault_imports(other) for other in reach.statements)
    return Effect(reach, frozenset(packages), unbounded)


def _is_pure(path: Path, how: str) -> bool:
    return (
        path[0] in _PURE_PACKAGES
        or any(path[: len(pure)] == pure for pure in _PURE_PATHS)
        or (path, how) == (("os", "environ"), "read")
    )
