"""Locate and fingerprint the function that a builder names, without running anything."""

import inspect
import sys
from collections.abc import Mapping
from functools import partial

from tablevault.builders.functions.registry import BUILT_INS, BuiltIn
from tablevault.builders.python.fingerprint import fingerprint
from tablevault.errors import BuilderError, FieldError, suggest
from tablevault.store.records import CodeInfo
from tablevault.store.system import usable_cores
from tablevault.values.records import Record

if sys.version_info >= (3, 14):  # An annotation may name what is imported only for type checkers.
    from annotationlib import Format

    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature_of = inspect.signature


class BuilderCode(Record, frozen=True):
    """The Python function that a builder calls."""

    info: CodeInfo
    modules: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    reached_imports: tuple[str, ...] = ()
    sees_order: bool = False
    """It takes `**kwargs`, so the order of its arguments may change its result."""
    pure: bool = False
    """Its result follows from its arguments alone."""
    reads_files: bool = False
    ignores_names: bool = False
    """It sees only the content and suffix of an artifact, so a renamed file needs no new call."""
    pairs_columns: bool = False
    """It reads its arguments side by side, so no failed cell may be left out of one of them."""
    threads: int | None = None
    """Calls in flight, where the builder does not say."""


def find_built_in(
    modules: Mapping[str, str], module: str, function: str, is_custom: bool | None
) -> BuiltIn | None:
    return BUILT_INS.get(module, {}).get(function) if is_custom is False or module not in modules else None


def find_code(modules: Mapping[str, str], module: str, function: str, is_custom: bool | None) -> BuilderCode:
    info = partial(CodeInfo, module=module, function=function, is_custom=is_custom)
    if found := find_built_in(modules, module, function, is_custom):
        return BuilderCode(
            info(built_in=True, fingerprint=f"{module}.{function}@{found.revision}"),
            pure=found.path_argument is None,
            reads_files=found.path_argument is not None,
            ignores_names=found.ignores_names,
            pairs_columns=found.pairs_columns,
            threads=usable_cores() if found.reads_documents else None,
        )
    if module not in modules and module in BUILT_INS:
        message = f'the built-in module "{module}" has no function "{function}".'
        raise FieldError(message + suggest(function, BUILT_INS[module]), "python_function")
    if module not in modules:
        hint = suggest(module, [*modules, *BUILT_INS])
        raise FieldError(f'there is no module "{module}".{hint}', "code_module")
    try:
        traced = fingerprint(modules, module, function)
    except BuilderError as error:
        raise FieldError(str(error), "python_function") from None
    own = info(built_in=False, fingerprint=traced.digest)
    return BuilderCode(own, traced.modules, traced.imports, traced.reached_imports, traced.takes_any_keyword)
