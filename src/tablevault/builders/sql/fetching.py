"""Run a rewritten query, and turn what it gives into columns, a trace and row numbers."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from tablevault.builders.sql.query_result import Copied, QueryResult, Table
from tablevault.builders.sql.relation import (
    ROW_BITS,
    ColumnUse,
    Context,
    QueryCell,
    Relation,
    SourceColumn,
    order_by,
    uses_of,
)
from tablevault.builders.sql.sandbox import Arrays, Sandbox, as_column, scannable
from tablevault.store.traces import Read, Role, Trace
from tablevault.values.column import AnyColumn, Column, Frame, Rows, as_rows, positions
from tablevault.values.plain import Failure

_ROW_MASK = (1 << ROW_BITS) - 1


def register_scans(box: Sandbox, context: Context) -> str:
    """Hand the sources to DuckDB. Gives the WITH clause that names them."""
    entries = []
    for scan in context.scans:
        source = context.source(scan.table)
        cells = {name: cell for name, cell in scan.cells.items() if (scan.table, name) in context.used}
        firsts = {name: context.used[scan.table, name] << ROW_BITS for name in cells}
        origins = ["*", *(f"{scan.link} + {firsts[name]} AS {cell.origin}" for name, cell in cells.items())]
        columns = {name: source.finished(name) for name in cells}
        box.register_columns(
            f"{scan.name}_rows", columns, source.length, partial(_scanned, scan.link, cells, firsts)
        )
        entries.append(f"{scan.name} AS NOT MATERIALIZED (SELECT {', '.join(origins)} FROM {scan.name}_rows)")
    return f"WITH {', '.join(entries)} " if entries else ""


def _scanned(
    link: str, cells: Mapping[str, QueryCell], firsts: Mapping[str, int], rows: Rows, frame: Frame
) -> Arrays:
    """A batch of a source: its row numbers, its cells, and the ids of those that failed."""
    arrays = {link: pa.array(rows)}
    for name, cell in cells.items():
        arrays[cell.value] = scannable(column := frame.columns[name])
        if cell.failed:
            fine = np.ones(len(rows), bool)
            fine[list(column.failed)] = False
            arrays[cell.failed] = pa.array(rows + firsts[name], mask=fine)
    return arrays


def fetch_result(box: Sandbox, rows: Relation, scans: str) -> QueryResult:
    context = rows.context
    cells = {each.name: each.cell for each in rows.columns}
    uses = [*uses_of(cells.values()), *rows.conditions]
    unread = rows.unread_sources(uses)
    uses += unread
    read = dict.fromkeys(use.link for use in uses if use.link)
    links = {link: f"rows_{at}" for at, link in enumerate(read)}
    copied = {name for name, cell in cells.items() if _is_copy(context, cell)}
    wanted = [cell.origin if name in copied else cell.value for name, cell in cells.items()]
    wanted += [*(cell.failed for cell in cells.values()), *links]
    sure = f" WHERE {rows.doubt} IS NULL" if rows.doubt else ""
    selected = ", ".join(dict.fromkeys(filter(None, wanted)))
    table, kinds = box.fetch(f"{scans}SELECT {selected} FROM {rows.sql}{sure}{order_by(rows.order)}")
    kind_of = dict(zip(table.column_names, kinds, strict=True))
    columns: dict[str, Column | Copied] = {}
    for name, cell in cells.items():
        failures = as_rows(table[cell.failed]) if cell.failed else None
        array = table[cell.origin if name in copied else cell.value]
        if failures is not None:
            array = array.take(pa.array(positions(len(array)), mask=failures >= 0))
        if name in copied:
            column = _copy(context, cell, as_rows(array))
        else:
            column = as_column(name, array, kind_of[cell.value])
        columns[name] = column if failures is None else _with_failures(context, column, failures)
    trace = Trace(
        {name: _reads(cell.uses, links) for name, cell in cells.items()},
        _reads([*rows.conditions, *unread], links),
        None if all(use.link for use in uses) else reason(context.reasons),
    )
    numbers = pa.table({name: table[link] for link, name in links.items()})
    return QueryResult(columns, trace, numbers, _left_out(box, context, scans))


def reason(constructs: Iterable[str]) -> str:
    return f"the query uses {' and '.join(dict.fromkeys(constructs))}"


def _reads(uses: Iterable[ColumnUse], links: Mapping[str, str]) -> list[Read]:
    found: dict[tuple[Table, Role, str | None], list[str]] = {}
    for use in dict.fromkeys(uses):
        columns = found.setdefault((use.table, use.role, use.link and links[use.link]), [])
        if use.column is not None:
            columns.append(use.column)
    return [
        Read(table, names, selector, role, rows) for ((table, selector), role, rows), names in found.items()
    ]


def _source(context: Context, column: SourceColumn) -> AnyColumn:
    return context.source(column[0]).finished(column[1])


def _is_copy(context: Context, cell: QueryCell) -> bool:
    """Plain columns of different types take the type that SQL gives their union."""
    columns = [_source(context, each).sliced(0, 0) for each in cell.copies] if cell.origin else []
    return len({each.array.type for each in columns}) == 1 or any(
        each.encoding != "plain" for each in columns
    )


def _copy(context: Context, cell: QueryCell, ids: Rows) -> Column | Copied:
    """The source cells with these ids."""
    sources = [
        (_source(context, each), np.where(ids >> ROW_BITS == context.used[each], ids & _ROW_MASK, -1))
        for each in cell.copies
    ]
    return Copied(sources).whole_unless_large()


def _with_failures(context: Context, column: Column | Copied, ids: Rows) -> Column | Copied:
    by_number = list(context.used)
    rows = np.flatnonzero(ids >= 0)
    why: dict[int, Failure] = {}
    for each in np.unique(ids[rows]).tolist():
        (table, name), row = by_number[each >> ROW_BITS], each & _ROW_MASK
        why[each] = context.source(table).failure_of_reader(name, row)
    failed = {row: why[each] for row, each in zip(rows.tolist(), ids[rows].tolist(), strict=True)}
    return replace(column, failed={**column.failed, **failed})


def _left_out(box: Sandbox, context: Context, scans: str) -> dict[str, int]:
    by_number = list(context.used)
    found: set[tuple[Table, int]] = set()
    for select in context.left_out:
        ids = box.fetch(scans + select)[0].column(0).drop_null().to_pylist()
        found |= {(by_number[each >> ROW_BITS][0], each & _ROW_MASK) for each in ids}
    return dict(sorted(Counter(name for (name, _), _ in found).items()))
