"""Copies one `def` or `class` statement, pointing each outside name at its captured value."""

import ast
import builtins
import importlib.util
import re
import sys
from collections.abc import Hashable, Iterable, Iterator, Set
from contextlib import suppress
from operator import attrgetter
from types import CellType, FunctionType, ModuleType
from typing import NamedTuple, Protocol, get_args

from tablevault.builders.python import syntax
from tablevault.builders.python.capture import sources
from tablevault.builders.python.capture.compare import Comparison
from tablevault.builders.python.capture.layout import quote, replace_nodes
from tablevault.builders.python.capture.sources import is_installed
from tablevault.builders.python.syntax import Function, NodePlace
from tablevault.errors import BuilderError

UNSET = object()
_position = attrgetter("lineno", "col_offset")
_IMPLICIT = frozenset({"__class__", "__module__", "__qualname__", "__annotations__", "__debug__"})


class Variable(NamedTuple):
    value: object
    """`UNSET` when it has none yet."""
    identity: Hashable = None
    """Equal wherever the same variable is mentioned, since a function may assign to it."""


class Environment:
    """The live values of the names that a function or class takes from around it."""

    def __init__(self, owner: FunctionType | type) -> None:
        functions = [owner] if isinstance(owner, FunctionType) else sources.methods_of(owner)
        self.globals = sources.namespace_of(owner)
        self._cells: dict[str, CellType] = {}
        for function in functions:
            self._cells.update(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        # What a decorator line or a class body took from an enclosing function is in no closure.
        self._enclosing: dict[str, object] = {}
        qualified = owner.__code__.co_qualname if isinstance(owner, FunctionType) else owner.__qualname__
        if "<locals>" in qualified:
            for frame in sources.running_frames():
                is_around = qualified.startswith(f"{frame.f_code.co_qualname}.<locals>.")
                if is_around and frame.f_globals is self.globals:
                    self._enclosing = {**frame.f_locals, **self._enclosing}
            if isinstance(owner, type):
                annotated = sources.annotations_of(owner).values()
                self._enclosing |= _classes_in([owner, *owner.__bases__, *annotated])

    def find(self, name: str, *, eager: bool = False, declared_global: bool = False) -> Variable:
        """`eager` is for a name that was evaluated when the definition ran."""
        if name in self._cells and not declared_global:
            with suppress(ValueError):
                return Variable(self._cells[name].cell_contents, id(self._cells[name]))
            return Variable(UNSET, id(self._cells[name]))
        if eager and name in self._enclosing:
            return Variable(self._enclosing[name], (id(self._enclosing[name]), name))
        return Variable(self.globals.get(name, vars(builtins).get(name, UNSET)), (id(self.globals), name))


def _classes_in(types: Iterable[object]) -> dict[str, object]:
    found: dict[str, object] = {}
    for item in types:
        if isinstance(item, type) and "<locals>" in item.__qualname__:
            found[item.__name__] = item
        found |= _classes_in(get_args(item))
    return found


class Namespace(Protocol):
    """What a definition needs from the module that it is copied into. `Collector` describes each part."""

    postponed: bool
    declared: set[str]

    def bind(self, variable: Variable, wanted: str, avoid: Set[str] = frozenset(), user: str = "") -> str: ...
    def expression(self, value: object, label: str) -> str: ...
    def import_submodule(self, path: str) -> None: ...


class DefinitionCopy:
    """The text of one function or class, rewritten to use the names that `namespace` assigns."""

    def __init__(self, namespace: Namespace, owner: FunctionType | type, text: str, postponed: bool) -> None:
        self._namespace = namespace
        self._owner = owner
        self._is_postponed = postponed
        self._environment = Environment(owner)
        self._text = text
        self._root = ast.parse(self._text).body[0]
        self._places = syntax.walk(self._root)
        self._locals = {each.binds for each in self._places if each.binds and each.scope.owner(each.binds)}
        self._generics = {each.name for place in self._places for each in syntax.type_parameters(place.node)}
        self._imported: dict[tuple[object, str], ModuleType] = {}
        self._edits: dict[ast.AST, str] = {}

    def text(self) -> str:
        if isinstance(self._owner, FunctionType) and isinstance(self._root, Function):
            self._check_standalone(self._owner)
            self._edits |= self._defaults(self._owner, self._root)
            if not self._is_postponed:
                self._edits |= self._annotations(self._owner, self._root)
        for place in self._places:
            if isinstance(place.node, ast.Import | ast.ImportFrom):
                self._import(place, place.node)
        for place in self._places:
            node = place.node
            if any(part in self._edits for part in (node, *place.ancestors())):
                continue
            if self._needs_quotes(place) and isinstance(node, ast.expr):
                self._edits[node] = quote(self._forward_reference(ast.unparse(node), place))
            elif isinstance(node, ast.Name):
                self._edits |= self._variable(place, place)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                self._declaration(place, node)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._names_in_text(place, node.value)
        return replace_nodes(self._text, self._root, self._edits)

    def _refuse(self, reason: str) -> BuilderError:
        return sources.cannot_copy(self._owner.__name__, reason)

    def _check_standalone(self, function: FunctionType) -> None:
        names = (syntax.last_name(place.node) for place in self._places)
        in_class = re.search(r"(^|\.)\w+\.(?!<locals>)", function.__code__.co_qualname)
        has_private = any(name.startswith("__") and not name.endswith("__") for name in names)
        if in_class and ("__class__" in function.__code__.co_freevars or has_private):
            reason = "it uses super() or private names of its class. Call it from a plain function."
            raise self._refuse(reason)

    def _defaults(self, function: FunctionType, node: Function) -> Iterator[tuple[ast.AST, str]]:
        """Edits that keep the values which the defaults got when the `def` ran."""
        pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        keywords = {parameter.arg: default for parameter, default in pairs if default}
        positional, live_keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        if len(positional) != len(node.args.defaults) or set(keywords) != set(live_keywords):
            raise self._refuse(f"its defaults have changed. {sources.RUN_AGAIN}")
        names = [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)]
        given = list(zip(names[len(names) - len(positional) :], node.args.defaults, positional, strict=True))
        given += [(name, default, live_keywords[name]) for name, default in keywords.items()]
        for name, default, value in given:
            # `os.environ["MODEL"]` may give another value wherever the copy is imported.
            looks_up = any(isinstance(part, ast.Subscript) for part in ast.walk(default))
            if looks_up or not self._still_gives(default, value):
                yield default, self._namespace.expression(value, f'the default of "{name}"')

    def _annotations(self, function: FunctionType, node: Function) -> Iterator[tuple[ast.AST, str]]:
        written = {parameter.arg: parameter.annotation for parameter in syntax.parameters(node.args)}
        live = sources.annotations_of(function)
        annotations = {name: each for name, each in {**written, "return": node.returns}.items() if each}
        for name, annotation in annotations.items():
            if "__wrapped__" in vars(function):  # Its own annotations have been overwritten.
                yield annotation, quote(ast.unparse(annotation))
            elif name in live and not _calls(annotation) and not self._still_gives(annotation, live[name]):
                yield annotation, self._namespace.expression(live[name], f'the type of "{name}"')

    def _still_gives(self, node: ast.expr, value: object) -> bool:
        if _calls(node):
            return False
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        if names & self._generics:
            return True
        values = {name: self._environment.find(name, eager=True).value for name in names}
        with suppress(Exception):
            now = eval(compile(ast.Expression(node), "<capture>", "eval"), values)
            # An equal copy of a mutable value is not enough: other code may change the original.
            if isinstance(node, ast.Name) and isinstance(value, list | dict | set):
                return now is value
            return Comparison({}, set()).same(value, now)
        return False

    def _import(self, place: NodePlace, node: ast.Import | ast.ImportFrom) -> None:
        """Replaces an import of the user's own code, inside the definition, by that code."""
        statements: list[str] = []
        copied = False
        for alias in node.names:
            bound = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.Import):
                module, kept = self._own_module(alias.name), ast.unparse(ast.Import([alias]))
                value: object = module if alias.asname or not module else sys.modules[bound]
            else:
                module = self._own_module("." * node.level + (node.module or ""))
                kept = ast.unparse(ast.ImportFrom(node.module, [alias], node.level))
                value = getattr(module, alias.name, UNSET)
                if module and value is UNSET:
                    value = self._own_module(f"{module.__name__}.{alias.name}")
            if module is None:
                statements.append(kept)
                continue
            copied = True
            if isinstance(value, ModuleType) and not is_installed(value.__name__):
                if sum(other.binds == bound for other in self._places if other.scope is place.scope) > 1:
                    raise self._refuse(f'it binds "{bound}" twice. Import that module once, at the top.')
                self._imported[place.scope.owner(bound), bound] = value
            else:
                variable = Variable(value, (id(vars(module)), alias.name))
                statements.append(f"{bound} = {self._namespace.bind(variable, alias.name, self._locals)}")
        if copied:
            self._edits[node] = "; ".join(statements) or "pass"

    def _own_module(self, name: str) -> ModuleType | None:
        try:
            name = importlib.util.resolve_name(name, str(self._environment.globals.get("__package__") or ""))
            top = name.partition(".")[0]
            if is_installed(top) or (top not in sys.modules and importlib.util.find_spec(top) is None):
                return None
            return importlib.import_module(name)
        except Exception as error:
            raise self._refuse(f'importing "{name}" raised {error!r}.') from error

    def _variable(self, place: NodePlace, at: NodePlace) -> dict[ast.AST, str]:
        """Binds the name at `place`, as seen from `at`. Gives the edit, if its spelling must change."""
        assert isinstance(place.node, ast.Name)
        name, scope = place.node.id, at.scope
        owner = scope.owner(name)
        if (owner, name) in self._imported:
            variable = Variable(self._imported[owner, name])
        elif name in _IMPLICIT or name in self._generics or not self._is_outside(name, at, place):
            return {}
        else:
            is_global = name in scope.declared_global
            variable = self._environment.find(name, eager=not scope.deferred, declared_global=is_global)

        avoid = self._locals - {name}
        while isinstance(module := variable.value, ModuleType) and not is_installed(module.__name__):
            parent, node = place.parent, place.parent_node
            if parent is None or not isinstance(node, ast.Attribute) or syntax.is_assigned(node):
                way_out = f"Use its contents by name: {name}.f()."
                raise self._refuse(f'it passes on or changes your module "{name}". {way_out}')
            place, name, avoid = parent, node.attr, self._locals
            variable = Variable(getattr(module, name, UNSET), (id(vars(module)), name))

        if variable.value is UNSET and at.in_annotation:
            return {}
        if isinstance(variable.value, ModuleType):
            self._import_submodules(variable.value, place)
        self._check_static(variable.value, place)
        bound = self._namespace.bind(variable, name, avoid, user=self._owner.__name__)
        return {} if bound == getattr(place.node, "id", None) else {place.node: bound}

    def _is_outside(self, name: str, at: NodePlace, place: NodePlace) -> bool:
        owner = at.scope.owner(name)
        if owner is None or owner.kind != "class" or place.binds:
            return owner is None
        # A class body reads the module's variable until it has given its own a value.
        statement = next(node for node in at.ancestors() if isinstance(node, ast.stmt))
        binders = (other for other in self._places if other.binds == name and other.scope is owner)
        earlier = (other.parent_node for other in binders if _position(other.node) < _position(statement))
        return all(isinstance(node, ast.AnnAssign) and not node.value for node in earlier)

    def _import_submodules(self, module: ModuleType, place: NodePlace) -> None:
        """`import xml` alone does not give `xml.dom`."""
        for node in place.ancestors():
            name = node.attr if isinstance(node, ast.Attribute) else ""
            inner = getattr(module, name, None) if name else None
            if not isinstance(inner, ModuleType) or inner.__name__ != f"{module.__name__}.{name}":
                break
            module = inner
        if "." in module.__name__:
            self._namespace.import_submodule(module.__name__)

    def _check_static(self, value: object, place: NodePlace) -> None:
        """Refuses code that finds names at run time, since the copy would lack them."""
        if value is importlib and place.parent and getattr(place.parent.node, "attr", "") == "import_module":
            value, place = importlib.import_module, place.parent
        call = place.parent_node
        arguments = call.args if isinstance(call, ast.Call) and call.func is place.node else []
        if value is importlib.import_module or value is builtins.__import__:
            target = getattr(arguments[0], "value", None) if arguments else None
            hidden = not (isinstance(target, str) and is_installed(target))
        else:
            hidden = value is globals or ((value is eval or value is exec) and len(arguments) < 2)
        if hidden:
            way_out = "Name those things directly, or add the whole module with create_code_module()."
            raise self._refuse(f"{ast.unparse(place.node)}() hides what it uses. {way_out}")

    def _declaration(self, place: NodePlace, node: ast.Global | ast.Nonlocal) -> None:
        """A variable of an enclosing function becomes one of the module."""
        is_global = isinstance(node, ast.Global)
        inner = [name for name in node.names if not is_global and place.scope.owner(name)]
        outer = []
        for name in (name for name in node.names if name not in inner):
            variable = self._environment.find(name, declared_global=is_global)
            bound = self._namespace.bind(variable, name, self._locals - {name})
            self._namespace.declared.add(bound)
            outer.append(bound)
            binders = (other.node for other in self._places if other.binds == name)
            if bound != name and not all(isinstance(binder, ast.Name) for binder in binders):
                raise self._refuse(f'two variables that it reaches are called "{name}". Rename one.')
        if outer and (not is_global or outer != node.names):
            statement = f"global {', '.join(outer)}"
            self._edits[node] = f"{statement}; nonlocal {', '.join(inner)}" if inner else statement

    def _needs_quotes(self, place: NodePlace) -> bool:
        """An annotation that Python kept as text, going into a module that would evaluate it."""
        outermost = place.in_annotation and place.parent is not None and not place.parent.in_annotation
        return outermost and self._is_postponed and not self._namespace.postponed

    def _forward_reference(self, text: str, at: NodePlace) -> str:
        root = ast.parse(text).body[0]
        edits: dict[ast.AST, str] = {}
        for place in syntax.walk(root):
            place.in_annotation = True
            if isinstance(place.node, ast.Name):
                edits |= self._variable(place, at)
            elif inner := syntax.quoted_type(place):
                edits[place.node] = repr(self._forward_reference(ast.unparse(inner), at))
        return replace_nodes(text, root, edits)

    def _names_in_text(self, place: NodePlace, text: str) -> None:
        if quoted := syntax.quoted_type(place):
            optional = place.but(in_annotation=True)
            if (respelled := self._forward_reference(ast.unparse(quoted), optional)) != ast.unparse(quoted):
                self._edits[place.node] = quote(respelled)
            return
        methods = (getattr(node.func, "attr", "") for node in place.ancestors() if isinstance(node, ast.Call))
        if next(methods, "") in ("query", "eval"):  # pandas reads `@name` from the caller's variables.
            for name in syntax.PANDAS_VARIABLE.findall(text):
                optional = place.but(node=ast.Name(name, ast.Load()), in_annotation=True)
                if self._variable(optional, optional):
                    raise self._refuse(f'two variables that it reaches are called "{name}". Rename one.')


def _calls(node: ast.expr) -> bool:
    """Evaluating it again could have an effect, or give another object."""
    kinds = ast.Call | ast.Lambda | ast.NamedExpr | ast.comprehension
    return any(isinstance(part, kinds) for part in ast.walk(node))
