"""Captures a function: collects what it reaches, writes the module, and checks it by running it."""

import ast
import functools
import inspect
import keyword
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from tablevault.builders.python.capture.collector import Collector
from tablevault.builders.python.capture.compare import Comparison
from tablevault.builders.python.capture.computed import freeze, reads_on_import
from tablevault.builders.python.capture.installed import find_export
from tablevault.builders.python.capture.layout import ModuleItem, write_module
from tablevault.builders.python.capture.literals import refuse_secret
from tablevault.builders.python.capture.sources import RUN_AGAIN, SourceFinder
from tablevault.builders.python.capture.uncopied import hidden_lookups, library_changes
from tablevault.builders.python.loader import ModuleLoader
from tablevault.errors import BuilderError, warn


@dataclass(frozen=True, slots=True)
class CapturedFunction:
    name: str
    source: str
    """The text of a self-contained module that defines `name`."""


@dataclass(frozen=True, slots=True)
class _Copy:
    function: CapturedFunction
    reads: list[str]
    """A warning for each thing that importing it reads from outside."""
    namespaces: list[dict[str, object]]


def capture(function: Callable[..., object]) -> CapturedFunction:
    """Copies `function` with the helpers, classes, imports and constants that it reaches.

    Constants, and what definitions compute on import, are taken by their value now. The copy is imported
    to find those values and to compare it with the live objects, so decorators and class bodies run
    again, up to a few times; the function is not called. What it is seen to depend on, but does not
    hold, is named in a `TableVaultWarning`.

    Raises `BuilderError`, naming the cause, for a value that cannot be written as code, for a
    secret, and for source that is missing or is not what is running.
    """
    if not callable(function):
        raise BuilderError(f"call() takes a function, not {type(function).__name__}.")
    copy = _best_copy(function)
    tree = ast.parse(copy.function.source)
    for message in dict.fromkeys(
        [*copy.reads, *hidden_lookups(tree), *library_changes(tree, copy.namespaces)]
    ):
        warn(message)
    return copy.function


def _best_copy(function: Callable[..., object]) -> _Copy:
    """Copies a wrapper itself if its decorator line no longer gives it, or reads from outside."""
    try:
        copy = _copy(function, keep_decorators=True)
    except BuilderError as error:
        try:
            return _copy(function, keep_decorators=False)
        except BuilderError:
            raise error from error.__cause__
    if copy.reads:
        with suppress(BuilderError):
            return min(copy, _copy(function, keep_decorators=False), key=lambda each: len(each.reads))
    return copy


def _copy(function: Callable[..., object], keep_decorators: bool) -> _Copy:
    sources = SourceFinder()
    postponed = True
    while True:
        collector = Collector(
            sources, _name_of(function), keep_decorators=keep_decorators, postponed=postponed
        )
        name = _collect(collector, function)
        if postponed and collector.annotation_styles != {True}:
            postponed = False
            if True in collector.annotation_styles:
                continue
        collector.check_variables()
        source = write_module(collector.items, postponed)
        refuse_secret(source, f'the code of "{name}"')
        differing = _first_difference(collector, source, name)
        if differing is None:
            return _with_computed_values(collector, CapturedFunction(name, source), postponed)
        # A notebook may hold several class statements of one name.
        if not sources.try_next_statement(collector.originals[differing]):
            raise BuilderError(
                f'call() cannot copy "{differing}": its source no longer gives the object that is in use. '
                f"It, or a value in its definition, has changed since. {RUN_AGAIN}"
            )


def _with_computed_values(collector: Collector, as_written: CapturedFunction, postponed: bool) -> _Copy:
    """Replaces what definitions compute on import by its value, if the copy stays like the original."""
    name = as_written.name
    frozen = freeze(collector.items, postponed, collector.expression)
    if not frozen.replaced:
        return _Copy(as_written, reads_on_import(frozen.items, postponed), collector.namespaces)
    source = write_module(frozen.items, postponed)
    with suppress(BuilderError):
        if _first_difference(collector, source, name) is None:
            reads = reads_on_import(frozen.items, postponed)
            return _Copy(CapturedFunction(name, source), reads, collector.namespaces)
    return _Copy(as_written, frozen.replaced, collector.namespaces)


def _collect(collector: Collector, function: Callable[..., object]) -> str:
    name = _name_of(function)
    export = find_export(function, name)
    if export is None or not (positional := _positional_only(function)):
        name = collector.bind(function, name)
        if not collector.items:  # A builtin needs no statement, except as the module's own function.
            collector.items.append(ModuleItem(name, f"from builtins import {name}", "import"))
        return name
    # A builder passes its arguments by keyword, which `len` and its like do not accept.
    takes_more = len(inspect.signature(function).parameters) > len(positional)
    return collector.adapt(name, export, positional, takes_more)


def _name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return f"{_name_of(function.func)}_partial"
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() and not keyword.iskeyword(name) else "anonymous"


def _positional_only(function: Callable[..., object]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY and p.default is p.empty]


def _first_difference(collector: Collector, source: str, name: str) -> str | None:
    """Imports the copy, and names the first object in it that is unlike the live one.

    Comparing bytecode verifies only function bodies. This check also covers decorators and class bodies.
    """
    probe = "def __namespace__(): return __namespace__.__globals__"
    with closing(ModuleLoader({"_captured": f"{source}\n{probe}\n"})) as loader:
        try:
            copies = loader.function("_captured", "__namespace__")()
        except BuilderError as error:
            raise BuilderError(
                f'call() cannot copy "{name}": the copy fails on import with {error.__cause__!r}. '
                "Put the code in a module, and add that with create_code_module()."
            ) from error.__cause__
        pairs = {id(live): copies[copy_name] for copy_name, live in collector.originals.items()}
        for copy_name, live in collector.originals.items():
            if not Comparison(pairs, collector.verified_code).same_inside(live, copies[copy_name]):
                return copy_name
        return None
