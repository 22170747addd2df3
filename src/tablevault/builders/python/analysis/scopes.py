"""Works out which scope each name in a statement belongs to.

`symtable` is not usable here: it does not point at nodes, and its answers changed in Python 3.12.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

Function = ast.FunctionDef | ast.AsyncFunctionDef
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False, slots=True)
class Scope:
    kind: Literal["module", "class", "function", "comprehension"]
    parent: Scope | None = None
    deferred: bool = False
    """Inside the body of a `def`, so not run by the statement itself."""
    bound: set[str] = field(default_factory=set)
    declared_global: set[str] = field(default_factory=set)
    declared_nonlocal: set[str] = field(default_factory=set)

    def owner(self, name: str) -> Scope | None:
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


@dataclass(eq=False, slots=True)
class Place:
    """A syntax node, with its parent and its scope."""

    node: ast.AST
    parent: Place | None
    scope: Scope
    in_annotation: bool = False
    binds: str | None = None

    def chain(self) -> tuple[tuple[str, ...], Place]:
        """For the name in `a.b.c`: the dotted path, and the place of the whole expression."""
        assert isinstance(self.node, ast.Name)
        path, place = [self.node.id], self
        while place.parent and isinstance(place.parent.node, ast.Attribute):
            path.append(place.parent.node.attr)
            place = place.parent
        return tuple(path), place

    def ancestors(self) -> Iterator[ast.AST]:
        place = self.parent
        while place:
            yield place.node
            place = place.parent


def walk(root: ast.AST) -> list[Place]:
    """Every node of a top-level statement, parents first, in the same order on every Python version."""
    places: list[Place] = []
    pending = [Place(root, None, Scope("module"))]
    while pending:
        place = pending.pop()
        places.append(place)
        _declare(place)
        pending.extend(reversed(list(_children(place))))
    return places


def parameters(arguments: ast.arguments) -> list[ast.arg]:
    rest = [parameter for parameter in (arguments.vararg, arguments.kwarg) if parameter]
    return [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, *rest]


def quoted_type(place: Place) -> ast.expr | None:
    """The expression in a forward reference such as the `"Item"` of `list["Item"]`."""
    node = place.node
    if not (isinstance(node, ast.Constant) and isinstance(node.value, str)):
        return None
    in_subscript = False
    for ancestor in place.ancestors():
        if isinstance(ancestor, ast.Subscript):
            generic = getattr(ancestor.value, "id", None) or getattr(ancestor.value, "attr", None)
            is_note = generic == "Annotated" and node in getattr(ancestor.slice, "elts", [])[1:]
            if generic == "Literal" or is_note:
                return None
            in_subscript = True
        elif isinstance(ancestor, ast.Call | ast.JoinedStr):
            return None
        elif not isinstance(ancestor, ast.expr):
            break
    if not (place.in_annotation or (in_subscript and not place.scope.deferred)):
        return None
    try:
        return ast.parse(node.value.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None


def _declare(place: Place) -> None:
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


def _children(place: Place) -> Iterator[Place]:
    node, outer = place.node, place.scope

    def at(scope: Scope, *nodes: ast.AST | None, annotation: bool = place.in_annotation) -> Iterator[Place]:
        return (Place(child, place, scope, annotation) for child in nodes if child is not None)

    if isinstance(node, Function | ast.Lambda):
        inner = Scope("function", outer, outer.deferred or not isinstance(node, ast.Lambda))
        yield from at(outer, *node.args.defaults, *node.args.kw_defaults)
        yield from at(inner, *parameters(node.args))
        if isinstance(node, ast.Lambda):
            yield from at(inner, node.body)
        else:
            annotations = [parameter.annotation for parameter in parameters(node.args)]
            yield from at(outer, *node.decorator_list)
            yield from at(outer, *annotations, node.returns, *_type_parameters(node), annotation=True)
            yield from at(inner, *node.body)
    elif isinstance(node, ast.ClassDef):
        yield from at(outer, *node.decorator_list, *node.bases, *node.keywords)
        yield from at(outer, *_type_parameters(node), annotation=True)
        yield from at(Scope("class", outer, outer.deferred), *node.body)
    elif isinstance(node, _COMPREHENSIONS):
        inner = Scope("comprehension", outer, outer.deferred)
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


def _type_parameters(node: ast.AST) -> list[ast.AST]:
    return getattr(node, "type_params", [])
