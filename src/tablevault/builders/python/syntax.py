"""Python's syntax trees: parse a vault module, find the scope of each name, and hash a tree.

Scopes and hashes are the same on every Python version. `symtable` is not usable here: it does not point at
nodes, and its answers changed in Python 3.12.
"""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal

from tablevault.errors import BuilderError
from tablevault.values.records import Mutable

# Spelling rather than meaning: the `u` prefix, type comments, and what a node's position implies.
_IGNORED_FIELDS = frozenset({"kind", "type_comment", "ctx"})
Function = ast.FunctionDef | ast.AsyncFunctionDef
PANDAS_VARIABLE = re.compile(r"(?<!\w)@([^\W\d]\w*)")
"""How the text of a pandas query names a variable of its caller."""
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def file_name(module: str) -> str:
    """The module's path inside a vault or an instance, as messages show it."""
    return f"code/{module}.py"


def syntax_error(module: str, error: Exception) -> BuilderError:
    """Turns an error from `ast.parse` or `compile` into a message with the file and line."""
    if isinstance(error, SyntaxError):
        return BuilderError(f"{file_name(module)}, line {error.lineno or 1}: {error.msg}")
    return BuilderError(f"{file_name(module)}: Python cannot read this file: {error}")


def parse(module: str, source: str) -> ast.Module:
    """Raises `BuilderError`, with file and line, when the source is not Python."""
    try:
        return ast.parse(source.removeprefix("\ufeff"), file_name(module))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise syntax_error(module, error) from error


def hash_syntax(root: ast.AST, names: Mapping[str, str], modules: Mapping[str, str]) -> str:
    """Hashes a tree, with stand-ins for the variables in `names` and the imported `modules`.

    Empty fields are left out, so a field that a later Python adds (`type_params`) changes nothing.
    """
    tokens: list[str] = []
    pending: list[object] = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.Constant):
            value = item.value  # Python refuses to write a very long integer in decimal.
            tokens.append(f"{type(value).__name__}:{hex(value) if isinstance(value, int) else ascii(value)}")
        elif isinstance(item, ast.AST):
            fields = _fields(item, names, modules)
            tokens.append(f"{type(item).__name__}({','.join(fields)})")
            pending.extend(reversed(fields.values()))
        elif isinstance(item, list):
            tokens.append(f"[{len(item)}]")
            pending.extend(reversed(item))
        else:
            tokens.append(ascii(item))
    return hashlib.sha256("\n".join(tokens).encode()).hexdigest()


def _fields(node: ast.AST, names: Mapping[str, str], modules: Mapping[str, str]) -> dict[str, object]:
    fields = {name: getattr(node, name, None) for name in node._fields if name not in _IGNORED_FIELDS}
    if isinstance(node, ast.Name):
        fields["id"] = names.get(node.id, node.id)
    elif isinstance(node, Function):
        fields["name"] = names.get(node.name, node.name)
    elif isinstance(node, ast.Import):
        fields["names"] = [[modules.get(alias.name, alias.name), alias.asname] for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and node.module:
        fields["module"] = modules.get(node.module, node.module)
    elif isinstance(node, ast.JoinedStr):
        fields["values"] = _pieces(node)
    elif isinstance(node, ast.FormattedValue) and node.format_spec:
        fields["format_spec"] = _pieces(node.format_spec)
    return {name: fields[name] for name in sorted(fields) if fields[name] not in (None, [])}


def _pieces(node: ast.expr) -> list[str | ast.expr]:
    """The parts of an f-string. Versions differ in where they split text and leave empty parts."""
    pieces: list[str | ast.expr] = []
    for part in node.values if isinstance(node, ast.JoinedStr) else [node]:
        if not (isinstance(part, ast.Constant) and isinstance(part.value, str)):
            pieces.append(part)
        elif pieces and isinstance(pieces[-1], str):
            pieces[-1] += part.value
        elif part.value:
            pieces.append(part.value)
    return pieces


class NameScope(Mutable, eq=False):
    kind: Literal["module", "class", "function", "comprehension"]
    parent: NameScope | None = None
    deferred: bool = False
    """Inside the body of a `def`, so not run by the statement itself."""
    bound: set[str] = set()
    declared_global: set[str] = set()
    declared_nonlocal: set[str] = set()

    def owner(self, name: str) -> NameScope | None:
        """The scope that holds `name` as seen from here; None when it lies outside the statement."""
        scope = self
        while scope.parent is not None:
            if scope is self or scope.kind != "class":
                if name in scope.declared_global:
                    return None
                if name in scope.bound and name not in scope.declared_nonlocal:
                    return scope
            scope = scope.parent
        return None


class NodePlace(Mutable, eq=False):
    """A syntax node, with its parent and its scope."""

    node: ast.AST
    parent: NodePlace | None
    scope: NameScope
    in_annotation: bool = False
    binds: str | None = None

    def chain(self) -> tuple[tuple[str, ...], NodePlace]:
        """For the name in `a.b.c`: the dotted path, and the place of the whole expression."""
        assert isinstance(self.node, ast.Name)
        path, place = [self.node.id], self
        while place.parent and isinstance(place.parent.node, ast.Attribute):
            path.append(place.parent.node.attr)
            place = place.parent
        return tuple(path), place

    @property
    def parent_node(self) -> ast.AST | None:
        return self.parent.node if self.parent else None

    def ancestors(self) -> Iterator[ast.AST]:
        place = self.parent
        while place:
            yield place.node
            place = place.parent


def walk(root: ast.AST) -> list[NodePlace]:
    """Every node of a top-level statement, parents first, in the same order on every Python version."""
    places: list[NodePlace] = []
    pending = [NodePlace(root, None, NameScope("module"))]
    while pending:
        place = pending.pop()
        places.append(place)
        _declare(place)
        pending.extend(reversed(list(_children(place))))
    return places


def last_name(node: ast.AST) -> str:
    """The `c` of `a.b.c`, or a variable's name. Empty for any other node."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def is_assigned(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)


def literal_argument(call: ast.Call) -> str | None:
    """The call's first argument, if that is literal text."""
    match call.args:
        case [ast.Constant(str(text)), *_]:
            return text
    return None


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    rest = [parameter for parameter in (arguments.vararg, arguments.kwarg) if parameter]
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *rest]


def quoted_type(place: NodePlace) -> ast.expr | None:
    """The expression in a forward reference such as the `"Item"` of `list["Item"]`."""
    node = place.node
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        return None
    in_subscript = False
    for ancestor in place.ancestors():
        if isinstance(ancestor, ast.Subscript):
            generic = last_name(ancestor.value)
            is_note = generic == "Annotated" and node in getattr(ancestor.slice, "elts", [])[1:]
            if generic == "Literal" or is_note:
                return None
            in_subscript = True
        elif isinstance(ancestor, ast.Call | ast.JoinedStr):
            return None
        elif not isinstance(ancestor, ast.expr):
            break
    if place.in_annotation or (in_subscript and not place.scope.deferred):
        with suppress(SyntaxError, ValueError):
            return ast.parse(node.value.strip(), mode="eval").body
    return None


def _declare(place: NodePlace) -> None:
    node = place.node
    if isinstance(node, ast.Name):
        place.binds = None if isinstance(node.ctx, ast.Load) else node.id
    elif isinstance(node, ast.arg):
        place.binds = node.arg
    elif isinstance(node, ast.alias):
        place.binds = node.asname or node.name.partition(".")[0]
    elif isinstance(node, Function | ast.ClassDef | ast.ExceptHandler | ast.MatchAs | ast.MatchStar):
        place.binds = node.name
    elif isinstance(node, ast.MatchMapping):
        place.binds = node.rest
    elif isinstance(node, ast.Global):
        place.scope.declared_global.update(node.names)
    elif isinstance(node, ast.Nonlocal):
        place.scope.declared_nonlocal.update(node.names)
    if place.binds:
        place.scope.bound.add(place.binds)


def _children(place: NodePlace) -> Iterator[NodePlace]:
    node, outer = place.node, place.scope

    def at(scope: NameScope, *nodes: ast.AST | None, annotation: bool = False) -> Iterator[NodePlace]:
        return (NodePlace(child, place, scope, annotation or place.in_annotation) for child in nodes if child)

    if isinstance(node, Function | ast.Lambda):
        inner = NameScope("function", outer, outer.deferred or not isinstance(node, ast.Lambda))
        yield from at(outer, *node.args.defaults, *node.args.kw_defaults)
        yield from at(inner, *parameters(node.args))
        if isinstance(node, ast.Lambda):
            yield from at(inner, node.body)
        else:
            annotations = [parameter.annotation for parameter in parameters(node.args)]
            yield from at(outer, *node.decorator_list)
            yield from at(outer, *annotations, node.returns, *type_parameters(node), annotation=True)
            yield from at(inner, *node.body)
    elif isinstance(node, ast.ClassDef):
        yield from at(outer, *node.decorator_list, *node.bases, *node.keywords)
        yield from at(outer, *type_parameters(node), annotation=True)
        yield from at(NameScope("class", outer, outer.deferred), *node.body)
    elif isinstance(node, _COMPREHENSIONS):
        inner = NameScope("comprehension", outer, outer.deferred)
        for position, loop in enumerate(node.generators):
            yield from at(inner if position else outer, loop.iter)
            yield from at(inner, loop.target, *loop.ifs)
        yield from at(inner, *((node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)))
    elif isinstance(node, ast.NamedExpr):
        home = outer
        while home.kind == "comprehension" and home.parent:
            home = home.parent
        yield from at(home, node.target)
        yield from at(outer, node.value)
    elif isinstance(node, ast.AnnAssign):
        yield from at(outer, node.target, node.value)
        yield from at(outer, node.annotation, annotation=True)
    elif not isinstance(node, ast.arg | ast.Name | ast.Constant):
        yield from at(outer, *ast.iter_child_nodes(node))


def type_parameters(node: ast.AST) -> list[Any]:
    return getattr(node, "type_params", [])


def imported_names(root: ast.AST, package: str = "") -> list[str]:
    """The dotted name of all that is imported anywhere in a tree. `package` anchors relative imports."""
    found = []
    for node in ast.walk(root):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            anchor = package.rsplit(".", node.level - 1)[0] if node.level else ""
            found += [".".join(filter(None, (anchor, node.module, alias.name))) for alias in node.names]
        elif isinstance(node, ast.Call) and last_name(node.func) in ("import_module", "__import__"):
            found += filter(None, [literal_argument(node)])
    return found
