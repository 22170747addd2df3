"""Plan a query, run it, and turn what it gives into columns and a trace. Importing this loads DuckDB."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from tablevault.builders.references.source import Source
from tablevault.builders.sql import classify, relation, sandbox, syntax
from tablevault.builders.sql.query_result import Copied, Find, Outline, QueryResult, Table, TableUse
from tablevault.builders.sql.rewrite import rewrite_query
from tablevault.builders.sql.sandbox import Arrays, Sandbox, numbered, planning_sandbox, scannable, sql_names
from tablevault.builders.sql.scope import SelectScope
from tablevault.errors import ArgumentError, ExecutionError, NotFoundError, TableVaultError, counted, suggest
from tablevault.store.columns import batches_of
from tablevault.store.records import REVISION, Read, Role, Trace
from tablevault.values.column import AnyColumn, Column, Frame, Rows, as_rows, positions
from tablevault.values.convert import without_added_keys
from tablevault.values.plain import Failure
from tablevault.values.text import shorten


def tables_named(text: str) -> list[Table]:
    """Raises `ArgumentError` for bad SQL, a write, a file access, or a result that varies between runs."""
    with _planning(text) as (_, query):
        return query.sources


def outline(text: str, find: Find) -> Outline:
    """What `run` would read and give. Errors that depend on types may show only in `run`.

    If the query is traced only by column or selects an `unnest`, this looks up the columns' types, and
    goes by names alone where a column cannot be opened. It reads no part of a long column.
    """
    with _planning(text) as (box, query):
        return _QueryPlan(box, query, text, find, None).outline


def run(
    text: str,
    find: Find,
    key: Sequence[str],
    *,
    timeout: float | None,
    memory_limit: str,
    spill_folder: str | Path | None,
) -> QueryResult:
    """Run the query. Equal sources give equal cells in equal order. `key` is not checked for uniqueness.

    The limits apply to DuckDB's work and reading. The cells that it computes are held in memory besides.
    """
    sandbox.check_timeout(timeout)
    with _planning(text) as (box, query):
        plan = _QueryPlan(box, query, text, find, key)
    for name in key:
        if name not in plan.outline.columns:
            known = suggest(name, plan.outline.columns)
            raise NotFoundError(f'the query gives no column "{name}" for the primary key.{known}')
    one_thread = plan.rows is None or plan.rows.context.needs_one_thread
    limited = sandbox.sandbox(memory_limit, spill_folder, one_thread=one_thread)
    with limited as box, sandbox.time_limit(box.connection, timeout):
        result = _run_rewritten(box, plan.rows) if plan.rows else _run_by_column(box, query, plan, key)
    return result.but(trace=classify.marked_local(result.trace, query))


def with_locality(trace: Trace, text: str) -> Trace:
    """The trace of the query `text`, with `is_local` and `is_local_to_groups` set where it lacks them."""
    if trace.is_local is not None:
        return trace
    with planning_sandbox() as box:
        return classify.marked_local(trace, syntax.parse_query(box.connection, text))


@contextmanager
def _planning(text: str) -> Iterator[tuple[Sandbox, syntax.Query]]:
    sandbox.check_text(text)
    with planning_sandbox() as box:
        query = syntax.parse_query(box.connection, text)
        for name in query.tables:
            if any(mark in syntax.split_name(name)[0] for mark in "./\\:"):
                problem = f'a query reads only the vault\'s tables, not "{name}"'
                raise ArgumentError(f"{problem}; ingest a file first")
        try:
            classify.refuse_varying(query.tree, syntax.Printer(box.connection))
            yield box, query
        except RecursionError:
            raise ArgumentError("the query is nested too deeply; split it into two tables") from None


class _QueryPlan:
    """A query checked against its sources, and rewritten if it can be. With no `key`, it is not run."""

    def __init__(
        self, box: Sandbox, query: syntax.Query, text: str, find: Find, key: Sequence[str] | None
    ) -> None:
        self._box, self._query, self._text = box, query, text
        self.sources = {table: find(*table) for table in query.sources}
        box.known = {name: source.names for (name, _), source in self.sources.items()}
        columns = {name: self.sources[syntax.split_name(name)].names for name in query.tables}
        classify.refuse_other_spellings(query, columns)
        self.rows: relation.Relation | None = None
        """The rewritten query, or None if it is traced only by column."""
        self.reason: str | None = None
        try:
            self.rows, self.outline = self._rewritten(key)
        except syntax.UntraceableError as error:
            self.reason = _reason([str(error)])
            reads = {table: self._named_columns(table) for table in self.sources}
            written = self._bind(reads, has_types=key is not None or self._can_load(reads))
            self.outline = Outline(numbered(written.columns), reads, None)

    def _rewritten(self, key: Sequence[str] | None) -> tuple[relation.Relation, Outline]:
        printer, sources, tree = syntax.Printer(self._box.connection), self.sources, self._query.tree
        context = relation.Context(printer, sources.__getitem__)
        rows = rewrite_query(tree, SelectScope(context), key or ())
        reads = {}
        for table, source in sources.items():
            used = [name for name in source.names if (table, name) in context.used]
            reads[table] = TableUse(used, self._takes_all(table))
        if key is not None:
            written = self._bind(reads)
            if failing := {each for each in context.used if context.column(each).failed}:
                scope = SelectScope(relation.Context(printer, context.source, failing))
                rows = rewrite_query(tree, scope, key)
            self._check_same(rows, written)
        elif context.needs_types and self._can_load(reads):
            self._check_same(rows, self._bind(reads))
        names = [each.name for each in rows.columns]
        values = [each.cell.value for each in rows.columns]
        if (places := rows.keys.key(values)) is None:  # only then, as stored tables must keep their keys
            places = rows.keys.but(rules=rows.keys.rules + context.firsts.rules).key(values)
        return rows, Outline(names, reads, None if places is None else [names[at] for at in places])

    def _takes_all(self, table: Table) -> bool:
        names = (name for name in self._query.tables if syntax.split_name(name) == table)
        return any(map(self._query.takes_all, names))

    def _named_columns(self, table: Table) -> TableUse:
        """Every column whose name the query mentions, whichever table it meant."""
        source, everything = self.sources[table], self._takes_all(table)
        names, key = sql_names(source.names), source.primary_key
        used = [own for name, own in names.items() if everything or self._query.names(name) or own in key]
        return TableUse(used, everything)

    def _check_same(self, rows: relation.Relation, written: duckdb.DuckDBPyRelation) -> None:
        """DuckDB must find the rewritten query valid, and of the same types as the original."""
        types = list(map(str, written.types))
        selected = ", ".join(each.cell.value for each in rows.columns)
        with suppress(duckdb.BinderException, duckdb.ParserException, duckdb.NotImplementedException):
            scans = _register_scans(self._box, rows.context)
            rewritten = self._box.connection.sql(f"{scans}SELECT {selected} FROM {rows.sql}")
            if list(map(str, rewritten.types)) == types:
                return
        construct = "a form that row numbers cannot be carried through, such as unnest of a record"
        raise syntax.UntraceableError(construct)

    def _can_load(self, reads: dict[Table, TableUse]) -> bool:
        with suppress(TableVaultError):
            for table, use in reads.items():
                for name in use.columns:
                    self.sources[table].finished(name).sliced(0, 0)
            return True
        return False

    def _bind(self, reads: dict[Table, TableUse], has_types: bool = True) -> duckdb.DuckDBPyRelation:
        """The query as written, over empty tables, so that DuckDB's errors speak of the user's own text."""
        for name in self._query.tables:
            source = self.sources[table := syntax.split_name(name)]
            typed = {own: source.finished(own) for own in reads[table].columns} if has_types else {}
            blanks = {own: scannable(column.sliced(0, 0), column) for own, column in typed.items()}
            names = sql_names(source.names)
            self._box.register(name, {each: blanks.get(own, pa.nulls(0)) for each, own in names.items()})
        bound = self._box.connection.sql(self._text)
        classify.refuse_mixed_as_text(self._box, self._query, self._text)
        return bound


def _run_by_column(box: Sandbox, query: syntax.Query, plan: _QueryPlan, key: Sequence[str]) -> QueryResult:
    """Run the query as written, over sources sorted by their keys. On one thread, that is repeatable."""
    uses = plan.outline.reads
    for name in query.tables:
        table = syntax.split_name(name)
        _refuse_failed(plan.sources[table], uses[table].columns, plan.reason)
        _register_sorted(box, name, plan.sources[table], uses[table].columns)
    printer = syntax.Printer(box.connection)
    names = numbered(box.connection.sql(printer.statement(query.tree)).columns)
    places = [*(names.index(name) for name in key), *range(len(names))]
    ties = printer.modifiers(f"ORDER BY {', '.join(str(at + 1) for at in dict.fromkeys(places))}")[0]
    modifiers = list(query.tree["modifiers"])
    if (own := syntax.modifier_of(query.tree, "ORDER")) is None:
        modifiers.insert(1 if syntax.modifier_of(query.tree, "DISTINCT") else 0, ties)
    elif own["orders"][0]["expression"]["class"] != "STAR":
        modifiers[modifiers.index(own)] = {**own, "orders": own["orders"] + ties["orders"]}
    result, types = box.fetch(printer.statement({**query.tree, "modifiers": modifiers}))
    read = [plan.sources[table].finished(name) for table, use in uses.items() for name in use.columns]
    made = zip(names, result.columns, types, strict=True)
    columns = {name: without_added_keys(sandbox.as_column(name, *each), read) for name, *each in made}
    reads = [Read(table, use.columns, selector) for (table, selector), use in uses.items()]
    trace = Trace({name: list(reads) for name in names}, [], plan.reason, revision=REVISION)
    return QueryResult(columns, trace, pa.table({}), {})


def _refuse_failed(source: Source, names: Sequence[str], reason: str | None) -> None:
    for name in names:
        if failed := source.finished(name).failed:
            row = min(failed)
            raise ExecutionError(
                f'column "{name}" of "{source.name}" has {counted(len(failed), "failed cell")}, as in row '
                f"{shorten(source.key(row))}: {failed[row]}. Which results depend on them cannot be told, "
                f"because {reason}. Mend those cells, or select the other rows into a table first."
            )


def _register_sorted(box: Sandbox, table: str, source: Source, names: Sequence[str]) -> None:
    in_sql = {own: name for name, own in sql_names(source.names).items()}
    columns = {in_sql[name]: source.finished(name) for name in names}

    def arrays(rows: Rows, frame: Frame) -> Arrays:
        return _scannable(frame, columns) or {in_sql[source.names[0]]: pa.nulls(len(rows))}

    if not source.primary_key:
        box.register_columns(table, columns, source.length, arrays)
        return
    keys = {f"key{at}": column for at, column in enumerate(source.key_columns)}
    box.register_columns(
        "_keys", keys, source.length, lambda rows, frame: {**_scannable(frame, keys), "position": rows}
    )
    order = box.fetch(f"SELECT position FROM _keys ORDER BY {', '.join(keys)}")[0].column(0).to_numpy()

    def at(rows: Rows) -> Arrays:
        return {name: scannable(column.take(rows), column) for name, column in columns.items()}

    wanted = [(column, order) for column in columns.values()]
    box.register(table, at(order[:0]), lambda: (at(order[batch]) for batch in batches_of(wanted)))


def _register_scans(box: Sandbox, context: relation.Context) -> str:
    """Hand the sources to DuckDB. Gives the WITH clause that names them."""
    entries = [_register_scan(box, context, scan) for scan in context.scans]
    return f"WITH {', '.join(entries)} " if entries else ""


def _register_scan(box: Sandbox, context: relation.Context, scan: relation.TableScan) -> str:
    source = context.source(scan.table)
    cells = {name: cell for name, cell in scan.cells.items() if (scan.table, name) in context.used}
    firsts = {name: context.used[scan.table, name] << relation.ROW_BITS for name in cells}

    def arrays(rows: Rows, frame: Frame) -> Arrays:
        """A batch of the source: its row numbers, its cells, and the ids of those that failed."""
        batch = {scan.link: pa.array(rows)}
        for name, cell in cells.items():
            batch[cell.value] = scannable(column := frame.columns[name], columns[name])
            if cell.failed:
                fine = np.ones(len(rows), bool)
                fine[list(column.failed)] = False
                batch[cell.failed] = pa.array(rows + firsts[name], mask=fine)
        return batch

    columns = {name: source.finished(name) for name in cells}
    box.register_columns(f"{scan.name}_rows", columns, source.length, arrays)
    origins = ["*", *(f"{scan.link} + {firsts[name]} AS {cell.origin}" for name, cell in cells.items())]
    return f"{scan.name} AS NOT MATERIALIZED (SELECT {', '.join(origins)} FROM {scan.name}_rows)"


def _run_rewritten(box: Sandbox, rows: relation.Relation) -> QueryResult:
    context, scans = rows.context, _register_scans(box, rows.context)
    cells = {each.name: each.cell for each in rows.columns}
    uses = [*relation.uses_of(cells.values()), *rows.conditions]
    unread = rows.unread_sources(uses)
    uses += unread
    read = dict.fromkeys(use.link for use in uses if use.link)
    links = {link: f"rows_{at}" for at, link in enumerate(read)}
    copied = {name for name, cell in cells.items() if _is_copy(context, cell)}
    wanted = [cell.origin if name in copied else cell.value for name, cell in cells.items()]
    wanted += [*(cell.failed for cell in cells.values()), *links]
    sure = f" WHERE {rows.doubt} IS NULL" if rows.doubt else ""
    selected = ", ".join(dict.fromkeys(filter(None, wanted)))
    table, kinds = box.fetch(f"{scans}SELECT {selected} FROM {rows.sql}{sure}{relation.order_by(rows.order)}")
    kind_of = dict(zip(table.column_names, kinds, strict=True))
    columns: dict[str, Column | Copied] = {}
    for name, cell in cells.items():
        failures = as_rows(table[cell.failed]) if cell.failed else None
        array = table[cell.origin if name in copied else cell.value]
        if failures is not None:
            array = array.take(pa.array(positions(len(array)), mask=failures >= 0))
        if name in copied:
            numbers, places = divmod(as_rows(array), 1 << relation.ROW_BITS)
            taken = [np.where(numbers == context.used[each], places, -1) for each in cell.copies]
            sources = list(zip(map(context.column, cell.copies), taken, strict=True))
            column = Copied(sources).whole_unless_large()
        else:
            computed = sandbox.as_column(name, array, kind_of[cell.value])
            column = without_added_keys(computed, map(context.column, context.used))
        columns[name] = column if failures is None else _with_failures(context, column, failures)
    reads = {name: _reads(cell.uses, links) for name, cell in cells.items()}
    reason = None if all(use.link for use in uses) else _reason(context.reasons)
    trace = Trace(reads, _reads([*rows.conditions, *unread], links), reason, revision=REVISION)
    source_rows = pa.table({name: table[link] for link, name in links.items()})
    return QueryResult(columns, trace, source_rows, _left_out(box, context, scans))


def _reason(constructs: Iterable[str]) -> str:
    return f"the query uses {' and '.join(dict.fromkeys(constructs))}"


def _reads(uses: Iterable[relation.ColumnUse], links: Mapping[str, str]) -> list[Read]:
    read: dict[tuple[str, str | None, Role, str | None], list[str]] = {}
    for table, column, link, role in dict.fromkeys(uses):
        columns = read.setdefault((*table, role, link and links[link]), [])
        if column is not None:
            columns.append(column)
    return [Read(table, names, selector, role, rows) for (table, selector, role, rows), names in read.items()]


def _is_copy(context: relation.Context, cell: relation.QueryCell) -> bool:
    """Plain columns of different types take the type that SQL gives their union."""
    columns = [context.column(each).sliced(0, 0) for each in cell.copies] if cell.origin else []
    has_one_type = len({each.array.type for each in columns}) == 1
    return has_one_type or any(each.encoding != "plain" for each in columns)


def _with_failures(context: relation.Context, column: Column | Copied, ids: Rows) -> Column | Copied:
    by_number, rows = list(context.used), np.flatnonzero(ids >= 0)

    @cache
    def why(cell_id: int) -> Failure:
        number, row = divmod(cell_id, 1 << relation.ROW_BITS)
        table, name = by_number[number]
        return context.source(table).failure_of_reader(name, row)

    return column.but(failed={**column.failed, **{row: why(int(ids[row])) for row in rows.tolist()}})


def _left_out(box: Sandbox, context: relation.Context, scans: str) -> dict[str, int]:
    by_number = list(context.used)
    found: set[tuple[Table, int]] = set()
    for select in context.left_out:
        ids = box.fetch(scans + select)[0].column(0).drop_null().to_pylist()
        found |= {(by_number[each >> relation.ROW_BITS][0], each % (1 << relation.ROW_BITS)) for each in ids}
    return dict(sorted(Counter(name for (name, _), _ in found).items()))


def _scannable(frame: Frame, whole: Mapping[str, AnyColumn]) -> Arrays:
    return {name: scannable(column, whole[name]) for name, column in frame.columns.items()}
