"""Looks up the live values of the names that a function or class takes from around it."""

import builtins
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType
from typing import get_args

from tablevault.builders.python.capture.sources import methods_of, namespace_of

UNSET = object()


@dataclass(frozen=True, slots=True)
class Variable:
    value: object
    """`UNSET` when it has none yet."""
    identity: Hashable
    """Equal wherever the same variable is mentioned, since a function may assign to it."""


class Environment:
    def __init__(self, owner: FunctionType | type) -> None:
        functions = [owner] if isinstance(owner, FunctionType) else methods_of(owner)
        self.globals = owner.__globals__ if isinstance(owner, FunctionType) else namespace_of(owner)
        self._cells: dict[str, CellType] = {
            name: cell
            for function in functions
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        }
        # What a decorator line or a class body took from an enclosing function is in no closure.
        self._enclosing: dict[str, object] = {}
        qualified = owner.__code__.co_qualname if isinstance(owner, FunctionType) else owner.__qualname__
        if "<locals>" in qualified:
            self._enclosing = _running_locals(qualified, self.globals)
            if isinstance(owner, type):
                annotations = vars(owner).get("__annotations__", {}).values()
                self._enclosing |= _classes_in([owner, *owner.__bases__, *annotations])

    def find(self, name: str, *, eager: bool = False, declared_global: bool = False) -> Variable:
        """`eager` is for a name that was evaluated when the definition ran."""
        if name in self._cells and not declared_global:
            try:
                return Variable(self._cells[name].cell_contents, id(self._cells[name]))
            except ValueError:
                return Variable(UNSET, id(self._cells[name]))
        if eager and name in self._enclosing:
            return Variable(self._enclosing[name], (id(self._enclosing[name]), name))
        return Variable(self.globals.get(name, vars(builtins).get(name, UNSET)), (id(self.globals), name))


def _running_locals(qualified: str, namespace: dict[str, object]) -> dict[str, object]:
    found: dict[str, object] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals is namespace and qualified.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            found = {**frame.f_locals, **found}
        frame = frame.f_back
    return found


def _classes_in(types: Iterable[object]) -> dict[str, object]:
    found: dict[str, object] = {}
    for item in types:
        if isinstance(item, type) and "<locals>" in item.__qualname__:
            found[item.__name__] = item
        found |= _classes_in(get_args(item))
    return found
