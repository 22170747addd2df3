"""Preserves a function's defaults and annotations, which were evaluated once, when its `def` ran."""

import ast
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from types import FunctionType

from tablevault.builders.python.analysis.scopes import Function, parameters
from tablevault.builders.python.capture.compare import Comparison
from tablevault.builders.python.capture.environment import Environment
from tablevault.builders.python.capture.literals import quote
from tablevault.builders.python.capture.sources import RUN_AGAIN
from tablevault.errors import BuilderError


class Header:
    """Replaces each default or annotation that would now evaluate differently with its original value."""

    def __init__(
        self, environment: Environment, write: Callable[[object, str], str], type_parameters: Set[str]
    ) -> None:
        self._environment = environment
        self._write = write
        self._type_parameters = type_parameters

    def defaults(self, function: FunctionType, node: Function) -> Iterator[tuple[ast.AST, str]]:
        keywords = {
            parameter.arg: default
            for parameter, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
            if default
        }
        positional, live_keywords = function.__defaults__ or (), function.__kwdefaults__ or {}
        if len(positional) != len(node.args.defaults) or set(keywords) != set(live_keywords):
            raise BuilderError(
                f'call() cannot copy "{function.__name__}": its defaults have changed. {RUN_AGAIN}'
            )
        names = [parameter.arg for parameter in (*node.args.posonlyargs, *node.args.args)]
        for name, default, value in [
            *zip(names[len(names) - len(positional) :], node.args.defaults, positional, strict=True),
            *((name, default, live_keywords[name]) for name, default in keywords.items()),
        ]:
            # `os.environ["MODEL"]` may give another value wherever the copy is imported.
            looks_up = any(isinstance(part, ast.Subscript) for part in ast.walk(default))
            if looks_up or not self._still_gives(default, value):
                yield default, self._write(value, f'the default of "{name}"')

    def annotations(self, function: FunctionType, node: Function) -> Iterator[tuple[ast.AST, str]]:
        written = {parameter.arg: parameter.annotation for parameter in parameters(node.args)}
        for name, annotation in {**written, "return": node.returns}.items():
            if annotation is None:
                continue
            if "__wrapped__" in vars(function):  # Its own annotations have been overwritten.
                yield annotation, quote(ast.unparse(annotation))
            elif name in function.__annotations__ and not _calls(annotation):
                value = function.__annotations__[name]
                if not self._still_gives(annotation, value):
                    yield annotation, self._write(value, f'the type of "{name}"')

    def _still_gives(self, node: ast.expr, value: object) -> bool:
        if _calls(node):
            return False
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        if names & self._type_parameters:
            return True
        values = {name: self._environment.find(name, eager=True).value for name in names}
        with suppress(Exception):
            now = eval(compile(ast.Expression(node), "<capture>", "eval"), values)
            # An equal copy of a mutable value is not enough: other code may change the original.
            if isinstance(node, ast.Name) and isinstance(value, list | dict | set):
                return now is value
            return Comparison({}, set()).same(value, now)
        return False


def _calls(node: ast.expr) -> bool:
    """Evaluating it again could have an effect, or give another object."""
    return any(
        isinstance(part, ast.Call | ast.Lambda | ast.NamedExpr | ast.comprehension) for part in ast.walk(node)
    )
