"""The builder types that call no function: one runs an SQL query, and one copies cells."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from tablevault.builders import expanding
from tablevault.builders.expanding import SAMPLE, Earlier
from tablevault.builders.references.resolve import Use
from tablevault.builders.spec import ALL_COLUMNS, BuilderSpec, Count, Names, Setup
from tablevault.builders.sql.query_result import Find, QueryResult
from tablevault.errors import ArgumentError, FieldError, NotFoundError, advising, suggest
from tablevault.formats.yaml_file import BuilderFile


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
        return _no_call

    def is_free(self) -> bool:
        return True


def _no_call() -> None:
    raise AssertionError("the engine runs a query by itself")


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
            message = (
                "the primary key of the query's rows cannot be told. Select the keys of its tables, or give "
                f"primary_key: the columns that tell its rows apart, from {', '.join(self._outline.columns)}"
            )
            raise advising(FieldError(message, "query"), "primary_key")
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
