"""Write out the shorthand for this row's cells: `{name}` in a text, and a function's own parameters."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tablevault.builders.builder import located, type_of
from tablevault.builders.code import find_built_in, signature_of
from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import outside_references, quote
from tablevault.builders.spec import FEATURES, as_list
from tablevault.builders.types import ColumnBuilder
from tablevault.errors import FieldError, NotFoundError, nearest, suggest
from tablevault.formats.yaml_file import BuilderFile
from tablevault.store.names import split_selector
from tablevault.values.records import Record

_BRACES = re.compile(r"""\\\{|(?<!\{)\{([^\s{}"':][^{}"':\n]*)\}""")
_OF_OTHER_TOOLS = re.compile(
    r"""(?<!\\)\{\{\s*(?:\w+\.)?(\w+)\s*(?:\|[^{}]*)?\}\}"""  # Jinja and Mustache
    r"""|(?<![\\{])\{\{?\s*\w+\[["'](\w+)["']\]\s*\}\}?"""
    r"""|(?<![\\{])\{(?:\s+(\w+)\s*|(\w+)(?:\s+|![rs]|:[<>^,.\d]+[a-z%]?))\}"""  # str.format
    r"""|%\((\w+)\)s"""
    r"""|(?<![\\{])\{(\w+)(?:\[[-\d:]+\]|\.\w+\([^{}]*\))\}"""  # an f-string that lost its f
    r"""|(?<!<)<\w+\.(\w+)(?:\[[^\]<>]*\])?>(?!>)|(?<!<)<\w+\.(\w+)\[[^\]<>]*\]>>"""  # too few brackets
)
_parsed = lru_cache(maxsize=64)(ast.parse)
_SHORTEST_MISSPELT = 3
"""A shorter name, as in the formula x_{i}, is near too many others."""


class ThisRow(Record, frozen=True):
    """The cells that a builder can name without saying where they are."""

    own: Sequence[str]
    """The columns that the table's other builders make."""
    sources: Mapping[str, Source]
    """The tables that have this row too, each by how a reference names it."""
    row: str
    """The condition that finds this row in those."""
    find: Callable[[str, str | None], Source]

    @property
    def names(self) -> list[str]:
        shared = (name for source in self.sources.values() for name in source.names)
        return list(dict.fromkeys([*self.own, *shared]))

    def reference(self, name: str) -> str | None:
        """None if there is no such column. Raises `FieldError` if several tables have it."""
        if name in self.own:
            return f"<<self.{quote(name)}[index]>>"
        having = [table for table, source in self.sources.items() if name in source.names]
        if len(having) > 1:
            tables = " and of ".join(having)
            raise FieldError(f'"{name}" is a column of {tables}; write {{{having[0]}.{name}}}')
        return f"<<{having[0]}.{quote(name)}[{self.row}]>>" if having else None

    def written_out(self, value: Any) -> Any:
        """A field's value, with a reference for each `{name}`. Raises `FieldError` for a likely slip."""
        if isinstance(value, list):
            return [self.written_out(each) for each in value]
        if isinstance(value, dict):
            return {name: self.written_out(each) for name, each in value.items()}
        return outside_references(value, self._in_text) if isinstance(value, str) else value

    def _in_text(self, text: str) -> str:
        for found in _OF_OTHER_TOOLS.finditer(text):
            self._refuse_if_near(found[0], next(filter(None, found.groups())))
        return _BRACES.sub(self._for_braces, text)

    def _for_braces(self, found: re.Match[str]) -> str:
        if (name := found[1]) is None:
            return "{"
        if reference := self.reference(name):
            return reference
        table, _, column = name.partition(".")
        if column and re.fullmatch(r"[\w-]+(\([\w-]+\))?", table):
            with suppress(NotFoundError):
                source = self.find(*split_selector(table))
                if column not in source.names:
                    hint = suggest(column, source.names)
                    raise FieldError(f'table "{source.name}" has no column "{column}".{hint}')
                return f"<<{table}.{quote(column)}[{self.row}]>>"
        if re.fullmatch(r"(\w+\.)?\w+", name):
            self._refuse_if_near(found[0], column or name)
        return found[0]

    def _refuse_if_near(self, written: str, name: str) -> None:
        near = nearest(name, self.names) if len(name) >= _SHORTEST_MISSPELT else None
        if meant := (name if name in self.names else near):
            way_out = " For a brace that is text, write \\{" if "{" in written else ""
            message = f"{written} would be sent as it is. For this row's cell, write {{{meant}}}."
            raise FieldError(message + way_out)


def with_references(file: BuilderFile, row: ThisRow, modules: Mapping[str, str]) -> BuilderFile:
    """The builder with references in place of its shorthand."""
    fields, kind, changed = file.fields, type_of(file), {}
    for name in fields.keys() & {"when", "validate_with", *kind.shorthand_fields}:
        with located(file, name):
            changed[name] = row.written_out(fields[name])
    if isinstance(cascade := fields.get("cascade"), dict) and "features" in cascade:
        with located(file, *FEATURES):
            changed["cascade"] = {**cascade, "features": row.written_out(cascade["features"])}
    if issubclass(kind, ColumnBuilder) and isinstance(arguments := fields.get("arguments") or {}, dict):
        for name in ("cells", "texts", "resources"):
            if not isinstance(fields.get(name) or [], list | dict):
                raise file.error(f"{name} must list names", name)
        given = {*arguments, *(fields.get("resources") or ())}
        module = str(fields.get("code_module")).removesuffix(".py")
        function = str(fields.get("python_function"))
        needed = fields.get("cells") or _needed_by(module, function, fields.get("is_custom"), modules)
        with located(file, "arguments"):
            cells = {name: row.reference(name) for name in needed if name not in given}
            texts = {name: row.written_out(arguments.get(name)) for name in fields.get("texts") or ()}
        if found := {name: each for name, each in (texts | cells).items() if each}:
            changed["arguments"] = {**arguments, **found}
    if isinstance(taken := changed.get("validate_with"), dict):  # loading the validator names what is missing
        changed["validate_with"] = {name: cell for name, cell in taken.items() if cell != f"{{{name}}}"}
    if isinstance(validators := fields.get("validate"), str | list) and "validate_with" not in fields:
        needed = []
        for each in as_list(validators):
            module, _, function = str(each).rpartition(".")
            needed += _needed_by(module, function, True, modules)[1:]
        changed["validate_with"] = {name: cell for name in needed if (cell := row.reference(name))} or None
    changed = {name: value for name, value in changed.items() if value != fields.get(name)}
    return file.but(fields={**fields, **changed}, written_out=changed)


def required_parameters(function: Callable[..., Any]) -> list[str]:
    """The names of the parameters that have no default."""
    with suppress(TypeError, ValueError):  # some functions written in C have no signature
        parameters = signature_of(function).parameters.values()
        named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
        return [each.name for each in named if each.default is each.empty]
    return []


def _needed_by(module: str, function: str, is_custom: bool | None, modules: Mapping[str, str]) -> list[str]:
    """The parameters with no default of a builder's function, found without running the vault's code."""
    if built_in := find_built_in(modules, module, function, is_custom):
        return required_parameters(built_in.load(""))
    with suppress(SyntaxError, ValueError, RecursionError):  # checking the builder says what is wrong
        for node in reversed(_parsed(modules.get(module, "").removeprefix("\ufeff")).body):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function:
                leading = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
                keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
                by_name = [each.arg for each, default in keywords if not default]
                return leading[: len(leading) - len(node.args.defaults)] + by_name
    return []
