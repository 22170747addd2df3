"""Splits a module into top-level statements, and notes what each one binds, uses and runs."""

import ast
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Literal

from tablevault.builders.python import syntax
from tablevault.errors import BuilderError
from tablevault.values.records import Mutable, Record

DottedPath = tuple[str, ...]
_LocalImports = dict[str, list[DottedPath]]

_FRAME_ATTRIBUTES = frozenset({"__globals__", "f_globals", "f_locals", "f_back", "f_code", "__builtins__"})
_MAIN_GUARDS = frozenset({"__name__ == '__main__'", "'__main__' == __name__"})
_IMMUTABLE = (ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.Load)


class NameUse(Record, frozen=True):
    """One mention of a module-level name, with the attributes that follow it."""

    path: DottedPath
    how: Literal["read", "call", "command", "store"] = "read"
    """A command is a call whose result is dropped, so it is made for its effect."""
    eager: bool = False
    """Evaluated on import, rather than inside a function."""
    in_annotation: bool = False
    imported: bool = False
    """The path starts at a module that a function imports, not at a name of this module."""
    argument: str | None = None
    """The first argument of a call, when that is literal text."""


class Import(Record, frozen=True):
    name: str | None
    """The module-level name bound (`*` for all); None for an import inside a function or class."""
    path: DottedPath
    eager: bool


class Statement(Mutable, eq=False):
    """Never changed once read: statements are cached and shared between threads."""

    module: str
    node: ast.stmt
    binds: list[str] = []
    uses: list[NameUse] = []
    imports: list[Import] = []
    variables: set[str] = set()
    """Names bound at any depth, other than by a plain `import name`."""
    runs: bool = False
    """It calls something or writes into an object on import."""
    probes: bool = False
    """It indexes or iterates on import, which changes a defaultdict or an iterator."""
    runs_own_functions: bool = False
    reads_frames: bool = False
    stateless: bool = False
    """An import or an immutable literal: it makes no object that could be changed."""
    plain_function: bool = False
    """An undecorated `def` with immutable defaults: calling it cannot change it."""

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def is_definition(self) -> bool:
        """Written to give a name a value, rather than for an effect."""
        if isinstance(self.node, ast.Assign | ast.AnnAssign):
            stores = any(use.how == "store" and use.eager for use in self.uses)
            return self.binds not in ([], ["_"]) and not stores
        return isinstance(self.node, syntax.Function | ast.ClassDef)


class Module(Record, frozen=True):
    statements: tuple[Statement, ...]
    binders: Mapping[str, list[Statement]]
    reassigned: frozenset[str]
    """Names that this module sets through `global` or as an attribute, here or elsewhere."""


@lru_cache(maxsize=128)
def read_module(name: str, source: str) -> Module:
    tree = syntax.parse(name, source)
    statements = tuple(_read(name, node) for node in _split(tree.body))
    if ast.get_docstring(tree, clean=False) is not None:
        statements[0].binds.append("__doc__")
    binders: dict[str, list[Statement]] = {}
    for statement in statements:
        for bound in statement.binds:
            binders.setdefault(bound, []).append(statement)
    stored = (use.path[-1] for statement in statements for use in statement.uses if use.how == "store")
    return Module(statements, binders, frozenset(stored))


def _split(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """One statement per imported name, and none for what runs only as a script."""
    for node in body:
        if isinstance(node, ast.Import):
            yield from (ast.Import([alias]) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (ast.ImportFrom(node.module, [alias], node.level) for alias in node.names)
        elif isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS:
            yield from _split(node.orelse)
        else:
            yield node


def _read(module: str, node: ast.stmt) -> Statement:
    statement = Statement(module, node)
    places = syntax.walk(node)
    local_imports: _LocalImports = {}
    for place in places:
        if place.binds:
            _note_binding(statement, place, local_imports)
    methods = {place.binds for place in places[1:] if isinstance(place.node, syntax.Function)}
    for place in places:
        if isinstance(place.node, ast.Name):
            statement.uses.extend(_uses(place, local_imports))
        elif isinstance(place.node, ast.Constant):
            statement.uses.extend(_uses_in_text(place, local_imports))
        elif isinstance(place.node, ast.Attribute) and place.node.attr in _FRAME_ATTRIBUTES:
            statement.reads_frames = True
        if not place.scope.deferred:
            statement.runs |= _runs(place.node)
            statement.probes |= _probes(place.node) and not place.in_annotation
            called = ast.walk(place.node) if isinstance(place.node, ast.Call) else ()
            statement.runs_own_functions |= any(getattr(part, "id", "") in methods for part in called)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        statement.stateless = isinstance(node.value, ast.JoinedStr) or _immutable(node.value)
    elif isinstance(node, syntax.Function):
        defaults = [*node.args.defaults, *node.args.kw_defaults]
        is_fixed = all(isinstance(default, ast.Name) or _immutable(default) for default in defaults)
        statement.plain_function = is_fixed and not node.decorator_list
    else:
        statement.stateless = statement.is_import
    return statement


def _note_binding(statement: Statement, place: syntax.NodePlace, local_imports: _LocalImports) -> None:
    name, node, eager = place.binds, place.node, not place.scope.deferred
    assert name is not None
    top_level = place.scope.kind == "module"
    is_global = place.scope.owner(name) is None
    if top_level and name not in statement.binds:
        statement.binds.append(name)
    elif is_global and not top_level:
        statement.uses.append(NameUse((name,), "store", eager))
    if not isinstance(node, ast.alias):
        statement.variables.add(name)
        return
    source = place.parent_node
    if isinstance(source, ast.ImportFrom):
        path = (*("." if source.level else source.module or "").split("."), node.name)
    else:
        path = tuple(node.name.split(".")) if node.asname else (name,)
    if path != (name,) or node.asname:
        statement.variables.add(name)
    statement.imports.append(Import(name if top_level else None, path, eager))
    if not top_level:
        local_imports.setdefault(name, []).append(path)
        if is_global or place.scope.kind == "class":
            # Other statements can get at it, under a name that cannot be followed.
            statement.uses.append(NameUse(path, eager=eager, imported=True))


def _uses(place: syntax.NodePlace, local_imports: _LocalImports) -> Iterator[NameUse]:
    path, whole = place.chain()
    node, parent = whole.node, whole.parent_node
    if place.binds and not isinstance(parent, ast.AugAssign):
        return
    how: Literal["read", "call", "command", "store"] = "read"
    argument = None
    if isinstance(parent, ast.Call) and parent.func is node and whole.parent:
        how = "command" if isinstance(whole.parent.parent_node, ast.Expr) else "call"
        argument = syntax.literal_argument(parent)
    elif node in getattr(parent, "decorator_list", ()):
        how = "call"
    elif syntax.is_assigned(parent if isinstance(parent, ast.Subscript) and parent.value is node else node):
        how = "store"
    if path == ("__name__",) and isinstance(parent, ast.Call) and "getLogger" in ast.unparse(parent.func):
        return
    owner = place.scope.owner(path[0])
    inside_function = place.scope.kind == "function"
    if path[0] in ("locals", "vars", "dir") and (inside_function or getattr(parent, "args", None)):
        how = "read"  # They show the module's names only when called bare, at its top level.
    eager = not place.scope.deferred
    # A class body falls back on the module for a name that it has not bound yet.
    if owner is None or owner.kind == "class":
        yield NameUse(path, how, eager, place.in_annotation, argument=argument)
    if owner is not None:
        for start in local_imports.get(path[0], ()):
            yield NameUse(start + path[1:], how, eager, place.in_annotation, True, argument)


def _uses_in_text(place: syntax.NodePlace, local_imports: _LocalImports) -> Iterator[NameUse]:
    """Names that libraries look up from text: forward references, and pandas' `@name`."""
    assert isinstance(place.node, ast.Constant)
    if not isinstance(text := place.node.value, str):
        return
    if quoted := syntax.quoted_type(place):
        for inner in syntax.walk(ast.Expr(quoted)):
            if isinstance(inner.node, ast.Name):
                path = inner.chain()[0]
                yield NameUse(path, in_annotation=True)
                for start in local_imports.get(path[0], ()):
                    yield NameUse(start + path[1:], in_annotation=True, imported=True)
            elif isinstance(inner.node, ast.Constant):
                inner.in_annotation = True
                yield from _uses_in_text(inner, local_imports)
    yield from (NameUse((name,)) for name in syntax.PANDAS_VARIABLE.findall(text))


def _runs(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return syntax.is_assigned(node)
    if isinstance(node, ast.ClassDef | syntax.Function):
        return any(getattr(node, field, None) for field in ("bases", "keywords", "decorator_list"))
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Call | ast.AugAssign | ast.With)


def _probes(node: ast.AST) -> bool:
    if isinstance(node, ast.Tuple | ast.List):
        return syntax.is_assigned(node)
    return isinstance(node, ast.Subscript | ast.For | ast.Starred | ast.ListComp | ast.SetComp | ast.DictComp)


def _immutable(node: ast.expr | None) -> bool:
    return node is None or all(isinstance(part, _IMMUTABLE) for part in ast.walk(node))


def uses_name(module: str, source: str, name: str) -> bool:
    """Whether the module uses `name` as a variable, an attribute or an import. False if it does not parse."""
    try:
        statements = read_module(module, source).statements
    except BuilderError:
        return False
    paths = [use.path for statement in statements for use in statement.uses]
    paths += [imported.path for statement in statements for imported in statement.imports]
    return any(name in path for path in paths)
