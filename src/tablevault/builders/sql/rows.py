"""A query as the rows of a table: what it reads, what it gives, and which cells made each cell.

Importing this module loads DuckDB. `records` has what is needed to read a stored result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from tablevault.builders.references.source import Source
from tablevault.builders.sql import by_column, results
from tablevault.builders.sql.convert import numbered, scannable, sql_names
from tablevault.builders.sql.functions import refuse_varying
from tablevault.builders.sql.parse import Query, parse_query, split_name
from tablevault.builders.sql.records import Outline, Result, Table, TableUse
from tablevault.builders.sql.relation import Context, Relation
from tablevault.builders.sql.rewrite import rewrite_query
from tablevault.builders.sql.sandbox import (
    Sandbox,
    check_text,
    check_timeout,
    planning_sandbox,
    sandbox,
    time_limit,
)
from tablevault.builders.sql.scope import SelectScope
from tablevault.builders.sql.syntax import Printer, UntraceableError
from tablevault.errors import ArgumentError, NotFoundError, TableVaultError, suggest

Find = Callable[[str, str | None], Source]


@dataclass(frozen=True)
class _Plan:
    query: Query
    sources: dict[Table, Source]
    outline: Outline
    rows: Relation | None
    """The rewritten query, or None if it is traced only by column."""
    reason: str = ""


def tables_named(text: str) -> list[Table]:
    """Raises `ArgumentError` for bad SQL, a write, a file access, or a result that varies between runs."""
    with _planning(text) as (_, query):
        return list(dict.fromkeys(map(split_name, query.tables)))


def outline(text: str, find: Find) -> Outline:
    """What `run` would read and give. Errors that depend on types may show only in `run`.

    If the query is traced only by column or selects an `unnest`, this looks up the columns' types, and
    goes by names alone where a column cannot be opened. It reads no part of a long column.
    """
    with _planning(text) as (box, query):
        return _plan(box, query, text, find, None).outline


def run(
    text: str,
    find: Find,
    key: Sequence[str],
    *,
    timeout: float | None,
    memory_limit: str,
    spill_folder: str | Path | None,
) -> Result:
    """Run the query. Equal sources give equal cells in equal order. `key` is not checked for uniqueness.

    The limits apply to DuckDB's work and reading. The cells that it computes are held in memory besides.
    """
    check_timeout(timeout)
    with _planning(text) as (box, query):
        plan = _plan(box, query, text, find, key)
    for name in key:
        if name not in plan.outline.columns:
            known = suggest(name, plan.outline.columns)
            raise NotFoundError(f'the query gives no column "{name}" for the primary key.{known}')
    one_thread = plan.rows is None or plan.rows.context.needs_one_thread
    with (
        sandbox(memory_limit, spill_folder, one_thread=one_thread) as box,
        time_limit(box.connection, timeout),
    ):
        if plan.rows is None:
            return by_column.run_by_column(box, query, plan.sources, plan.outline.reads, key, plan.reason)
        return results.fetch_result(box, plan.rows, results.register_scans(box, plan.rows.context))


@contextmanager
def _planning(text: str) -> Iterator[tuple[Sandbox, Query]]:
    check_text(text)
    with planning_sandbox() as box:
        query = parse_query(box.connection, text)
        for name in query.tables:
            if any(mark in split_name(name)[0] for mark in "./\\:"):
                raise ArgumentError(
                    f'a query reads only the vault\'s tables, not "{name}"; ingest a file first'
                )
        try:
            refuse_varying(query.tree, Printer(box.connection))
            yield box, query
        except RecursionError:
            raise ArgumentError("the query is nested too deeply; split it into two tables") from None


def _plan(box: Sandbox, query: Query, text: str, find: Find, key: Sequence[str] | None) -> _Plan:
    """With no `key`, the plan is not to be run."""
    sources = {table: find(*table) for table in dict.fromkeys(map(split_name, query.tables))}
    box.known = {name: source.names for (name, _), source in sources.items()}
    try:
        return _traced(box, query, text, sources, key)
    except UntraceableError as error:
        reads = by_column.named_columns(query, sources)
        names = _bind(box, query, text, sources, reads, strict=key is not None).columns
        found = Outline(numbered(names), reads, None)
        return _Plan(query, sources, found, None, results.reason([str(error)]))


def _traced(
    box: Sandbox, query: Query, text: str, sources: dict[Table, Source], key: Sequence[str] | None
) -> _Plan:
    printer = Printer(box.connection)
    context = Context(printer, sources.__getitem__)
    rows = rewrite_query(query.tree, SelectScope(context), key or ())
    reads = {
        table: TableUse(
            [name for name in source.names if (table, name) in context.used],
            by_column.takes_all(query, table),
        )
        for table, source in sources.items()
    }
    if key is not None:
        written = _bind(box, query, text, sources, reads, strict=True)
        if failing := {(table, name) for table, name in context.used if sources[table].finished(name).failed}:
            rows = rewrite_query(query.tree, SelectScope(Context(printer, context.source, failing)), key)
        _check_same(box, rows, written)
    elif context.needs_types and _can_load(sources, reads):
        _check_same(box, rows, _bind(box, query, text, sources, reads, strict=True))
    names = [each.name for each in rows.columns]
    places = rows.keys.key([each.cell.value for each in rows.columns])
    return _Plan(
        query, sources, Outline(names, reads, None if places is None else [names[at] for at in places]), rows
    )


def _check_same(box: Sandbox, rows: Relation, written: duckdb.DuckDBPyRelation) -> None:
    """DuckDB must find the rewritten query valid, and of the same types as the one that the user wrote."""
    types = list(map(str, written.types))
    selected = ", ".join(each.cell.value for each in rows.columns)
    try:
        rewritten = box.connection.sql(
            f"{results.register_scans(box, rows.context)}SELECT {selected} FROM {rows.sql}"
        )
        if list(map(str, rewritten.types)) == types:
            return
    except (duckdb.BinderException, duckdb.ParserException, duckdb.NotImplementedException):
        pass
    raise UntraceableError("a form that row numbers cannot be carried through, such as unnest of a record")


def _can_load(sources: dict[Table, Source], reads: dict[Table, TableUse]) -> bool:
    try:
        for table, use in reads.items():
            for name in use.columns:
                sources[table].finished(name).sliced(0, 0)
    except TableVaultError:
        return False
    return True


def _bind(
    box: Sandbox,
    query: Query,
    text: str,
    sources: dict[Table, Source],
    reads: dict[Table, TableUse],
    strict: bool,
) -> duckdb.DuckDBPyRelation:
    """The query as written, over empty tables, so that DuckDB's errors speak of the user's own text."""
    has_types = strict or _can_load(sources, reads)
    for name in query.tables:
        source, used = sources[split_name(name)], reads[split_name(name)].columns
        arrays = {
            each: scannable(source.finished(own).sliced(0, 0)) if has_types and own in used else pa.nulls(0)
            for each, own in sql_names(source.names).items()
        }
        box.register(name, arrays)
    return box.connection.sql(text)
