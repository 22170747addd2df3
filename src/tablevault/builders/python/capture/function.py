"""Captures a function: collects what it reaches, writes the module, and checks it by running it."""

import functools
import keyword
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

import msgspec

from tablevault.builders.python.capture.collector import Collector
from tablevault.builders.python.capture.compare import Comparison
from tablevault.builders.python.capture.computed import freeze, reads_on_import
from tablevault.builders.python.capture.layout import (
    refuse_secret,
    write_module,
)
from tablevault.builders.python.capture.packages import origin_of
from tablevault.builders.python.capture.script import check_copy, own_frames, user_modules
from tablevault.builders.python.capture.sources import RUN_AGAIN, SourceFinder
from tablevault.builders.python.loader import ModuleLoader
from tablevault.builders.python.own_packages import edited_origin, imported_afresh
from tablevault.errors import BuilderError


class CapturedFunction(NamedTuple):
    name: str
    source: str
    """The text of a self-contained module that defines `name`."""


class _Copy(NamedTuple):
    function: CapturedFunction
    collector: Collector
    reads: int
    """How often importing it still reads from outside."""


def capture(function: Callable[..., object]) -> CapturedFunction:
    """Copies `function` with the helpers, classes, imports and constants that it reaches.

    Constants, and what definitions compute on import, are taken by their value now. The copy is imported
    to find those values and to compare it with the live objects, so decorators and class bodies run
    again, up to a few times; the function is not called.

    Raises `BuilderError`, naming the cause, for a value that cannot be written as code, for a secret, for
    source that is missing or is not what is running, and for what the copy needs but cannot hold.
    """
    if not callable(function):
        raise BuilderError(f"call() takes a function, not {type(function).__name__}.")
    copy, collector, _ = _best_copy(function, _name_of(function))
    modules = user_modules(collector.namespaces, list(own_frames()))
    check_copy(copy.source, copy.name, modules)
    collector.function = copy.name
    origin = origin_of(function, collector, modules)
    return copy._replace(source=copy.source + origin.comment()) if origin else copy


def current_copies(modules: Mapping[str, str], builders: Collection[str], directory: str) -> dict[str, str]:
    """The new text of each module that the builders' texts name, if it was copied from an edited package."""
    copies = {}
    for name, text in modules.items():
        if not any(name in builder for builder in builders) or not (edited := edited_origin(text, directory)):
            continue
        origin, packages = edited
        if origin.source is None:
            raise BuilderError(
                f'{" or ".join(packages.names)} has changed since call() copied "{origin.function}", and the '
                "script computes or sets values with it. Run that script again, in a new process."
            )
        with imported_afresh(packages), closing(ModuleLoader({name: origin.source})) as loader:
            copy, collector, _ = _best_copy(loader.function(name, origin.function), origin.function)
            check_copy(copy.source, copy.name, user_modules(collector.namespaces))
        copies[name] = copy.source + msgspec.structs.replace(origin, digest=packages.digest).comment()
    return copies


def _best_copy(function: Callable[..., object], name: str) -> _Copy:
    """Copies a wrapper itself if its decorator line no longer gives it, or reads from outside."""
    try:
        copy = _copy(function, name, keep_decorators=True)
    except BuilderError as error:
        try:
            return _copy(function, name, keep_decorators=False)
        except BuilderError:
            raise error from error.__cause__
    if copy.reads:
        with suppress(BuilderError):
            return min(copy, _copy(function, name, keep_decorators=False), key=lambda each: each.reads)
    return copy


def _copy(function: Callable[..., object], wanted: str, keep_decorators: bool) -> _Copy:
    sources, postponed = SourceFinder(), True
    while True:
        collector = Collector(sources, wanted, keep_decorators, postponed)
        name = collector.collect(function)
        if postponed and collector.annotation_styles != {True}:
            collector.postponed = postponed = False
            if True in collector.annotation_styles:
                continue
        source = write_module(collector.items, postponed)
        refuse_secret(source, f'the code of "{name}"')
        if (differing := _first_difference(collector, source, name)) is None:
            break
        # A notebook may hold several class statements of one name.
        if not sources.try_next_statement(collector.originals[differing]):
            raise BuilderError(
                f'call() cannot copy "{differing}": its source no longer gives the object that is in use. '
                f"It, or a value in its definition, has changed since. {RUN_AGAIN}"
            )
    # What definitions compute on import is replaced by its value, if the copy stays like the original.
    items, frozen = freeze(collector.items, postponed, collector.expression)
    with suppress(BuilderError):
        text = write_module(items, postponed) if frozen else source
        if not frozen or _first_difference(collector, text, name) is None:
            collector.frozen = frozen
            return _Copy(CapturedFunction(name, text), collector, reads_on_import(items, postponed))
    return _Copy(CapturedFunction(name, source), collector, len(frozen))


def _name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return f"{_name_of(function.func)}_partial"
    name = getattr(function, "__name__", type(function).__name__)
    return name if name.isidentifier() and not keyword.iskeyword(name) else "anonymous"


def _first_difference(collector: Collector, source: str, name: str) -> str | None:
    """Imports the copy, and names the first object in it that is unlike the live one.

    Comparing bytecode verifies only function bodies. This check also covers decorators and class bodies.
    """
    with closing(ModuleLoader({"_captured": source})) as loader:
        try:
            copies = vars(loader.module("_captured"))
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
