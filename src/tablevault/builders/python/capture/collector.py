"""Collects the definitions, constants and imports that a function reaches, and names each in one module."""

import builtins
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Hashable, Set
from contextlib import suppress
from types import FunctionType, ModuleType

from tablevault.builders.python.capture import layout, sources
from tablevault.builders.python.capture.compare import cell_values
from tablevault.builders.python.capture.definition import UNSET, DefinitionCopy, Variable
from tablevault.builders.python.capture.script import named_unions
from tablevault.errors import BuilderError
from tablevault.values.records import Mutable

# Two names for one of these must stay names for one object.
_WITH_IDENTITY = (list, dict, set, object, functools._lru_cache_wrapper)
# IPython adds builtins of its own, such as `display`, which the copy must import.
_STANDARD_BUILTINS = ("builtins", "_sitebuiltins")


class Collector(Mutable, eq=False):
    """Gathers every value that a function depends on into one `Namespace`, and gives each a name.

    A name stays as the user wrote it unless two modules or closures use it for different things.

    With `keep_decorators`, a decorated function is copied as it was written; without, its wrapper is
    copied like any other closure. `postponed` says that the module will postpone its annotations.
    `function` is the name of the function being captured.
    """

    finder: sources.SourceFinder
    function: str
    keep_decorators: bool
    postponed: bool
    items: list[layout.ModuleItem] = []
    originals: dict[str, object] = {}
    """The live functions, classes and mutable constants, by the name that defines their copy."""
    declared: set[str] = set()
    """The variables that some function declares `global` or `nonlocal`. A definition adds its own."""
    frozen: set[str] = set()
    """The definitions in which something computed on import was replaced by its value."""
    verified_code: set[Hashable] = set()
    annotation_styles: set[bool] = set()
    namespaces: list[dict[str, object]] = []
    """The globals of each definition that was copied."""
    _values: dict[str, object] = {}
    _variables: dict[Hashable, str] = {}
    _merged: set[str] = set()
    _unset: dict[str, str] = {}

    def bind(self, variable: Variable, wanted: str, avoid: Set[str] = frozenset(), user: str = "") -> str:
        """The top-level name that gives the variable's value: `wanted` if possible, and none in `avoid`."""
        value, identity = variable
        if identity in self._variables:
            name = self._variables[identity]
            if name in avoid:
                self._merged.add(name)
                return self._assign(self._claim(wanted, value, avoid), name)
            return name
        if wanted.startswith("__"):
            wanted = f"module_{wanted.strip('_')}" if wanted.endswith("__") else wanted.lstrip("_")
        is_constant = value is UNSET or type(value) in (*layout.SCALARS, tuple, frozenset)
        if not is_constant and self._values.get(wanted, UNSET) is value and wanted not in avoid:
            return self._remember(identity, wanted)
        if copy_name := self._name_of_copy(value) or self._define(value, wanted):
            if wanted in self._values and copy_name not in avoid:
                return self._remember(identity, copy_name)
            return self._remember(identity, self._assign(self._claim(wanted, value, avoid), copy_name))

        name = self._remember(identity, self._claim(wanted, value, avoid))
        if value is UNSET:
            self._unset[name] = wanted
        elif not self._import(value, name, wanted):
            if type(value) in _WITH_IDENTITY:
                self.originals[name] = value
            label = f'"{wanted}", which "{user}" uses' if user else f'"{wanted}"'
            self._assign(name, self._writer(label, wanted if user else "").write(value))
        return name

    def expression(self, value: object, label: str) -> str:
        """Source code that evaluates to `value`. `label` names the value in errors."""
        return self._writer(label).part(value)

    def _writer(self, label: str, variable: str = "") -> layout.LiteralWriter:
        unions = functools.partial(named_unions, self.namespaces)
        return layout.LiteralWriter(label, self._refer, self.function, variable, unions)

    def import_submodule(self, path: str) -> None:
        """Makes the module import a dotted path, such as `xml.dom`."""
        package = sys.modules[top := path.partition(".")[0]]
        if self._values.setdefault(top, package) is package:
            self.items.append(layout.ModuleItem(top, f"import {path}", "import"))
        else:
            self.bind(Variable(sys.modules[path]), path.replace(".", "_"))

    def collect(self, function: Callable[..., object]) -> str:
        """Adds the function with all that it reaches, and returns its top-level name."""
        export, parameters = sources.find_export(function, self.function), []
        with suppress(TypeError, ValueError):
            parameters = list(inspect.signature(function).parameters.values()) if export else []
        arguments = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]
        if export and arguments:  # A builder passes its arguments by keyword, which `len` does not accept.
            arguments += ["**options"] if len(parameters) > len(arguments) else []
            name, listed = self._claim(self.function, object()), ", ".join(arguments)
            module = Variable(sys.modules[export.module])
            bound = self.bind(module, export.module.rpartition(".")[2], avoid=set(arguments))
            target = ".".join([bound, export.name, *export.attributes])
            text = f"def {name}({listed}):\n    return {target}({listed})"
            self.items.append(layout.ModuleItem(name, text, "definition"))
            return name
        name = self.bind(Variable(function), self.function)
        if not self.items:  # A builtin needs no statement, except as the module's own function.
            self.items.append(layout.ModuleItem(name, f"from builtins import {name}", "import"))
        if unset := [written for each, written in self._unset.items() if each not in self.declared]:
            raise BuilderError(f'call() cannot copy "{unset[0]}", which has no value here. Define it first.')
        # Aliasing a variable, or merging two, is safe only if nothing assigns to it.
        if clashes := sorted(self._merged.intersection(self.declared)):
            reason = "a function assigns to it, and another variable that is reached has the same name."
            raise sources.cannot_copy(clashes[0], f"{reason} Rename one.")
        return name

    def _remember(self, identity: Hashable, name: str) -> str:
        if identity is not None:
            if name in self._variables.values():
                self._merged.add(name)
            self._variables[identity] = name
        return name

    def _claim(self, wanted: str, value: object, avoid: Set[str] = frozenset()) -> str:
        candidates = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in candidates if name not in self._values and name not in avoid)
        self._values[name] = value
        return name

    def _assign(self, name: str, text: str) -> str:
        self.items.append(layout.ModuleItem(name, f"{name} = {text}", "constant"))
        return name

    def _name_of_copy(self, value: object) -> str | None:
        return next((name for name, live in self.originals.items() if live is value), None)

    def _refer(self, value: object) -> str | None:
        """The name for a part of a constant, when that part is not written out in place."""
        if copy_name := self._name_of_copy(value):
            return copy_name
        if type(value) in layout.CONTAINERS:
            return None
        if isinstance(value, ModuleType):
            return self.bind(Variable(value), value.__name__.replace(".", "_"))
        if export := sources.find_export(value, ""):
            return self.bind(Variable(value), (export.name, *export.attributes)[-1])
        return self._define(value, "anonymous")

    def _import(self, value: object, name: str, wanted: str) -> bool:
        """Imports the value as `name`, if it is part of something installed."""
        home = getattr(value, "__module__", "builtins")
        if isinstance(value, ModuleType):
            if not sources.is_installed(value.__name__):
                message = f'call() cannot copy your module "{value.__name__}" as a value.'
                raise BuilderError(f"{message} Use its contents by name.")
            package, _, last = ("os.path" if value is os.path else value.__name__).rpartition(".")
            text = f"from {package} import {last}" if package else f"import {last}"
        elif type(value) in (*layout.SCALARS, *layout.CONTAINERS):
            return False
        elif vars(builtins).get(name, UNSET) is value and (name == "open" or home in _STANDARD_BUILTINS):
            return True
        elif (export := sources.find_export(value, wanted)) is None:
            return False
        elif export.attributes:
            owner = getattr(sys.modules[export.module], export.name)
            self._assign(name, ".".join([self.bind(Variable(owner), export.name), *export.attributes]))
            return True
        else:
            text, last = f"from {export.module} import {export.name}", export.name
        self.items.append(layout.ModuleItem(name, text if name == last else f"{text} as {name}", "import"))
        return True

    def _define(self, value: object, wanted: str) -> str | None:
        """Copies the statement that made the value, if it is a function or class of the user's."""
        owner = self._decorated_function(value, wanted) or value
        if isinstance(owner, type) and sources.is_own_class(owner):
            source = self.finder.of_class(owner)
            if owner.__name__ in self._values:
                message = f'call() cannot copy the class "{owner.__name__}"'
                way_out = "Rename one; in a notebook, run again the cells that use the class."
                raise BuilderError(f"{message}: something else that is reached has the same name. {way_out}")
        elif sources.is_own_function(owner):
            source = self.finder.of_function(owner)
        else:
            return None
        name = self._claim(getattr(source.node, "name", wanted), value)
        self.originals[name] = value
        self.namespaces.append(sources.namespace_of(owner))
        self.verified_code |= sources.signatures(source.code)
        self.annotation_styles.add(source.postponed)
        # A decorator that returned the function itself has done its work: what it set is copied below.
        text = layout.extract(source, name, decorated=owner is not value or isinstance(owner, type))
        text = DefinitionCopy(self, owner, text, source.postponed).text()
        if owner is value and isinstance(owner, FunctionType):
            text = "\n\n\n".join(filter(None, [text, "\n".join(self._attributes(owner, name))]))
        self.items.append(layout.ModuleItem(name, text, "definition"))
        return name

    def _decorated_function(self, value: object, wanted: str) -> FunctionType | None:
        """The user's function inside a wrapper that a decorator line made."""
        if isinstance(value, type | ModuleType) or type(value) in (*layout.SCALARS, *layout.CONTAINERS):
            return None
        can_copy_wrapper = sources.is_own_function(value) or type(value) is functools._lru_cache_wrapper
        if can_copy_wrapper and not self.keep_decorators:
            return None
        inner = [value]
        while "__wrapped__" in getattr(inner[-1], "__dict__", ()) and len(inner) < 100:
            inner.append(vars(inner[-1])["__wrapped__"])
        if len(inner) == 1 and not sources.is_own_function(value):
            held = cell_values(value) if isinstance(value, FunctionType) else getattr(value, "__dict__", {})
            inner += [item for item in held.values() if getattr(item, "__name__", None) == wanted]
        function = inner[-1]
        if function is value or inspect.ismethod(value) or not sources.is_own_function(function):
            return None
        return function if getattr(self.finder.of_function(function).node, "decorator_list", None) else None

    def _attributes(self, function: FunctionType, name: str) -> list[str]:
        """Statements that set what the `def` itself does not."""
        lines: list[str] = []
        attributes = dict(vars(function))
        as_defined = FunctionType(function.__code__, {}, closure=function.__closure__)
        given = {"__name__": name, "__doc__": as_defined.__doc__}
        if (wrapped := attributes.pop("__wrapped__", None)) is not None:
            label = f'what "{function.__name__}" wraps'
            update = self.expression(functools.update_wrapper, label)
            lines.append(f"{update}({name}, {self.expression(wrapped, label)})")
            given = {key: getattr(wrapped, key, None) for key in given}
        for key, expected in given.items():
            if (actual := getattr(function, key)) != expected and actual != "<lambda>":
                attributes[key] = actual
        targets = {f"{name}.{key}": value for key, value in attributes.items()}
        return lines + [f"{to} = {self.expression(value, layout.quote(to))}" for to, value in targets.items()]
