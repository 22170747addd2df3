"""The builder types that call a Python function, copy cells, or run an SQL query."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from pydantic import Field, field_validator

from tablevault.builders import expanding
from tablevault.builders.code import BuilderCode, find_built_in, find_code, signature_of
from tablevault.builders.context import CallError
from tablevault.builders.expanding import SAMPLE, Earlier
from tablevault.builders.references import syntax
from tablevault.builders.references.resolve import Use
from tablevault.builders.references.syntax import parse_value
from tablevault.builders.spec import ALL_COLUMNS, BuilderSpec, Count, Names, ReturnType, Setup
from tablevault.builders.sql.query_result import Find, QueryResult
from tablevault.errors import ArgumentError, FieldError, NotFoundError, advising, suggest
from tablevault.formats.yaml_file import BuilderFile

_BUILT_IN_BATCH = 4096
"""Enough rows that preparing the other arguments once for each batch is a small part of the work."""


class ColumnBuilder(BuilderSpec):
    """Makes columns with a Python function."""

    input_fields: ClassVar[tuple[str, ...]] = ("arguments",)
    neutral_fields: ClassVar[tuple[str, ...]] = (
        *("python_function", "code_module", "is_custom"),  # the code counts, and not its name
        "return_type",  # the engine counts the type that it works out
        *("batch_size", "cells", "texts"),
    )

    python_function: str
    """The function's name."""
    code_module: str
    """The vault module, or built-in module, that defines it."""
    is_custom: bool | None = None
    """With false, a built-in function is preferred to a vault module's of the same name."""
    arguments: dict[str, Any] = {}
    """The function's keyword arguments."""
    cells: list[str] = []
    """The parameters that get this row's cell of their name. Default: those with no argument or default."""
    texts: list[str] = []
    """The arguments in whose text `{name}` is this row's cell."""
    resources: dict[str, str] = {}
    """The version of each argument that is a live object, given to `build` with `resource`."""
    return_type: ReturnType | None = None
    """What one call makes. Default: row-wise if an argument depends on the row, else dataframe."""
    batch_size: Count = Field(32, ge=1)
    """Rows in one call, with return_type: batch."""

    @field_validator("code_module")
    @classmethod
    def _without_suffix(cls, name: str) -> str:
        return name.removesuffix(".py")

    def inputs(self) -> dict[tuple[str, ...], Any]:
        return {("arguments", name): value for name, value in self.arguments.items()}

    def code(self, modules: Mapping[str, str]) -> BuilderCode:
        return find_code(modules, self.code_module, self.python_function, self.is_custom)

    def with_built_in_defaults(self, modules: Mapping[str, str]) -> Self:
        """This builder with batch calls, if its function is a built-in that asks for them."""
        found = find_built_in(modules, self.code_module, self.python_function, self.is_custom)
        if found is None or found.batched is None or self.return_type not in (None, "batch"):
            return self
        varying = [name for name, value in self.arguments.items() if syntax.varies(parse_value(value))]
        if varying != [found.batched]:
            return self
        size = self.batch_size if "batch_size" in self.model_fields_set else _BUILT_IN_BATCH
        return self.model_copy(update={"return_type": "batch", "batch_size": size})

    def call_type(self, inputs_vary: bool) -> ReturnType:
        return self.return_type or ("row-wise" if inputs_vary else "dataframe")

    def rows_per_call(self) -> int:
        return self.batch_size

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        if found := find_built_in(setup.modules, self.code_module, self.python_function, self.is_custom):
            function = found.load(setup.working_directory)
        else:
            function = setup.loader.function(self.code_module, self.python_function)
        function = self._fitted(function, setup.row_columns)
        if not (missing := [name for name in self.resources if name not in setup.resources]):
            return partial(function, **setup.resources) if self.resources else function

        def refuse(**arguments: Any) -> NoReturn:
            message = f'its call needs the resource "{missing[0]}" ({self.resources[missing[0]]})'
            way_out = "Call build again, with resource(...) for that argument"
            raise CallError(f"{message}, which is not stored in the vault. {way_out}", "fail_run")

        return refuse

    def uses_executor(self) -> bool:
        return not self.resources  # a live object stays in its own process

    def _fitted(self, function: Callable[..., Any], columns: Sequence[str]) -> Callable[..., Any]:
        """Check the arguments against the signature. Give a function that takes them all by name."""
        try:
            signature = signature_of(function, follow_wrapped=False)
            passes_on = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
            inner = signature_of(function) if passes_on else signature
        except (TypeError, ValueError):  # some functions written in C have none
            return function
        given = [*self.arguments, *self.resources]
        parameters = inner.parameters.values()
        named = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        shown = f"{self.python_function}({', '.join(named)})"
        unknown = [name for name in given if name not in named]
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in parameters):
            hint = suggest(unknown[0], named)
            raise FieldError(f'{shown} takes no argument "{unknown[0]}".{hint}', "arguments", unknown[0])
        required = (each.name for each in parameters if each.default is each.empty)
        missing = [name for name in required if name in named and name not in given]
        if missing and inner is signature:  # otherwise a decorator may supply them
            hint = suggest(missing[0], columns)
            way_out = "add it to arguments, or name it for a column of this row"
            raise FieldError(f'{shown} needs the argument "{missing[0]}"; {way_out}.{hint}', "arguments")
        leading = [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_ONLY]
        if not leading:
            return function
        return lambda **named: function(*[named.pop(name, default) for name, default in leading], **named)


class IndexBuilder(ColumnBuilder):
    """Makes the rows, and their first columns, with a Python function."""


class CopyBuilder(BuilderSpec):
    """Makes a column from a reference, with no function."""

    input_fields: ClassVar[tuple[str, ...]] = ("value",)
    shorthand_fields: ClassVar[tuple[str, ...]] = input_fields

    value: str
    """A reference to the cell, such as <<meta.party[self.key]>>, or text with references in it."""

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        """For what cannot be copied in bulk, such as text or a selection."""
        return lambda value: value.to_dict("records") if hasattr(value, "columns") else value

    def uses_executor(self) -> bool:
        return False

    def is_free(self) -> bool:
        return True


class SQLBuilder(BuilderSpec):
    """Makes the rows, and their first columns, with a query over the vault's tables."""

    neutral_fields: ClassVar[tuple[str, ...]] = ("timeout", "memory_limit")

    changed_columns: Names = Field([ALL_COLUMNS], min_length=1)
    """The columns to keep. Default: all that the query gives."""
    query: str
    """One SELECT, in DuckDB's dialect."""
    explode: Names = []
    """Columns of lists of one length: each row becomes a row for each item."""
    spread: bool = False
    """With explode: a column for each field of the items, which are records."""
    samples: Count | None = Field(None, ge=1, le=100_000)
    """Each row becomes this many, and the key gains the column `sample`."""
    timeout: float | None = Field(3600, gt=0)
    """Seconds that the query may take."""
    memory_limit: str = "2GB"
    """What the query may use before it spills to disk."""

    def make_call(self, setup: Setup) -> Callable[..., Any]:
        def no_call() -> None:
            raise AssertionError("the engine runs a query by itself")

        return no_call

    def is_free(self) -> bool:
        return True


class CheckedQuery:
    """An `SQLBuilder`, checked against the tables that it names. DuckDB loads when one is made."""

    def __init__(self, spec: SQLBuilder, find: Find, earlier: Earlier = dict) -> None:
        from tablevault.builders.sql.running import outline

        self._spec, self._find, self._earlier = spec, find, earlier
        self.samples, self.explode = spec.samples, spec.explode
        self._outline = outline(spec.query, find)
        self.uses: list[Use] = []
        for (name, selector), use in self._outline.reads.items():
            reference = f"<<{name}({selector})>>" if selector else f"<<{name}>>"
            self.uses.append(Use(reference, find(name, selector), tuple(use.columns), use.takes_all))
        if spec.keep_old:
            raise FieldError("a query gives just today's rows, so it cannot have keep_old", "keep_old")
        if spec.spread and not spec.explode:
            raise FieldError("spread needs explode, which names the column of records", "spread")
        for name in spec.explode:
            if name not in (known := self._outline.columns):
                raise FieldError(f'there is no column "{name}" to explode.{suggest(name, known)}', "explode")
        if spec.samples and SAMPLE in self._outline.columns:
            raise FieldError(f'there is a column "{SAMPLE}" already; rename it in the query', "samples")

    @property
    def _position(self) -> str:
        return "position" if "position" not in self._outline.columns else f"{self._spec.explode[0]}_position"

    @cached_property
    def key(self) -> list[str]:
        spec, found = self._spec, self._outline.primary_key
        if "primary_key" in spec.model_fields_set:
            key = list(spec.primary_key)
        elif found is None or not set(found).isdisjoint(spec.explode):
            message = "the primary key of the query's rows cannot be told. Select the keys of its tables"
            meaning = f"the columns that tell its rows apart, from {', '.join(self._outline.columns)}"
            raise advising(FieldError(f"{message}, or give primary_key: {meaning}", "query"), "primary_key")
        else:
            key = [*found, self._position] if spec.explode else list(found)
        return [*key, SAMPLE] if spec.samples and SAMPLE not in key else key

    @cached_property
    def columns(self) -> list[str]:
        """Only the data says which fields records have, so with `spread` this runs the query."""
        spec = self._spec
        if spec.spread:
            given = list(self.result.columns)
        else:
            given = [name for name in self._outline.columns if name not in spec.explode]
            given += [self._position, *spec.explode] if spec.explode else []
            given += [SAMPLE] if spec.samples else []
        wanted = given if spec.changed_columns == [ALL_COLUMNS] else spec.changed_columns
        for field, names in (("changed_columns", wanted), ("primary_key", self.key)):
            for name in names:
                if name not in given:
                    hint = self.no_fields or suggest(name, given)
                    raise FieldError(f'the query gives no column "{name}".{hint}', field)
        return wanted

    @property
    def no_fields(self) -> str:
        """A sentence to append to the message for a missing column, if `spread` found no record."""
        spec = self._spec
        if spec.spread and all(name in self.result.columns for name in spec.explode):
            return f' No list in "{spec.explode[0]}" has a record yet, so spread cannot tell their fields.'
        return ""

    @cached_property
    def result(self) -> QueryResult:
        from tablevault.builders.sql.running import run

        spec = self._spec
        order = [name for name in self.key if name in self._outline.columns and name not in spec.explode]
        with tempfile.TemporaryDirectory(prefix="tablevault-query-") as folder:
            limits: dict[str, Any] = {"timeout": spec.timeout, "memory_limit": spec.memory_limit}
            result = run(spec.query, self._find, order, **limits, spill_folder=folder)
        expanded = expanding.unexpanded(result.columns)
        if spec.explode:
            expanded = expanding.exploded(expanded, spec.explode, self._position, spec.spread, self._earlier)
        if spec.samples:
            expanded = expanding.sampled(expanded, spec.samples)
        if spec.explode or spec.samples:
            reads = {new: result.trace.columns[old] if old else [] for new, old in expanded.came_from.items()}
            trace = result.trace.but(columns=reads)
            result = QueryResult(expanded.columns, trace, result.source_rows(expanded.rows), result.left_out)
        return _without_failed_keys(result, [name for name in self.key if name in result.columns])


def _without_failed_keys(result: QueryResult, key: list[str]) -> QueryResult:
    """A row whose key is failed cannot be told from the others, so it is left out and counted."""
    failed = {row: name for name in key for row in result.columns[name].failed}
    if not failed:
        return result
    kept = np.setdiff1d(np.arange(len(result.columns[key[0]])), list(failed))
    table = next(read.table for name in failed.values() for read in result.trace.columns[name])
    columns = {name: column.take(kept) for name, column in result.columns.items()}
    left_out = result.left_out | {table: result.left_out.get(table, 0) + len(failed)}
    return result.but(columns=columns, rows=result.source_rows(kept), left_out=left_out)


@contextmanager
def located_query(file: BuilderFile) -> Iterator[None]:
    """Give a query's errors the file and line of its text."""
    try:
        yield
    except (ArgumentError, NotFoundError) as error:
        raise file.error(str(error), "query", kind=type(error)) from None
