"""Run an index builder that is a query."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.builders.builder import located_query
from tablevault.builders.expanding import SAMPLE, sampled, unexpanded
from tablevault.builders.selecting_types import CheckedQuery
from tablevault.builders.sql.query_result import Copied, QueryResult
from tablevault.engine.prepare import Step, reads_pending_cells
from tablevault.engine.progress import Bound
from tablevault.engine.run import Run
from tablevault.engine.steps.copying import hold_artifacts
from tablevault.engine.steps.tabulate import rows_to_leave_out, with_dtypes
from tablevault.errors import ExecutionError
from tablevault.store.building import Made
from tablevault.store.columns import StoredColumn
from tablevault.store.notes import Note, NoteKind
from tablevault.store.origins import Origins
from tablevault.store.parquet import put_rows
from tablevault.store.records import Tally
from tablevault.store.tombstones import forgotten_keys, without_rows
from tablevault.values.column import Column, failures_at
from tablevault.values.keys import find_rows
from tablevault.values.wording import counted


def run_query(run: Run, step: Step, query: CheckedQuery) -> Made:
    builder = step.builder
    with located_query(builder.file):
        result = query.result
    if run.mode.dry and any(result.left_out.values()) and reads_pending_cells(step):
        result, run.progress.rows_bound = _with_undecided_rows(query, result)
    result = _without_forgotten(run, step, result)
    columns = _columns(run, step, result)
    failed = {row: why for column in columns.values() for row, why in column.failed.items()}
    own = [row for row, why in failed.items() if not why.is_inherited]
    if own and run.job.options.on_error != "continue":
        raise builder.file.error(f"row {min(own)}: {failed[min(own)]}", "query", kind=ExecutionError)
    run.progress.add(Tally(failed=len(failed)))
    for table, count in result.left_out.items():
        if count:
            text = (
                f'left out {counted(count, "row")} of "{table}", because a cell that decides on it is failed'
            )
            run.warn(Note(NoteKind.LEFT_OUT, text, builder.name))
    trace = msgspec.structs.replace(
        result.trace, columns={name: result.trace.columns[name] for name in columns}
    )
    numbers = put_rows(run.workspace.objects, result.rows) if result.rows.num_columns else None
    return Made(
        dict(columns),
        Origins.none(len(columns[builder.columns[0]])),
        [run.edge(builder, *use) for use in step.uses],
        facts={"trace": trace, "source_rows": numbers},
    )


def _without_forgotten(run: Run, step: Step, result: QueryResult) -> QueryResult:
    """Only for a table that was itself named in a `forget`, whose columns are then held whole."""
    if not forgotten_keys(run.caller.records.store, run.table):
        return result
    held = {name: column.whole() for name, column in result.columns.items()}
    gone, rows = rows_to_leave_out(run, held, step.builder.spec.primary_key), result.rows
    return replace(
        result,
        columns={name: without_rows(column, gone) for name, column in held.items()},
        rows=rows.take(np.delete(np.arange(len(rows)), gone)) if rows.num_columns else rows,
    )


def _columns(run: Run, step: Step, result: QueryResult) -> dict[str, Column | StoredColumn]:
    """Large copied columns go from their sources to the store a slice at a time."""
    spec, given = step.builder.spec, {name: result.columns[name] for name in step.builder.columns}
    unread = {
        name: column
        for name, column in given.items()
        if isinstance(column, Copied) and name not in spec.primary_key and name not in spec.dtypes
    }
    held = with_dtypes(
        {name: each.whole() for name, each in given.items() if name not in unread}, spec.dtypes
    )
    for column in held.values():
        hold_artifacts(run.workspace.objects, column)
    key = {name: held[name] for name in spec.primary_key if name in held}
    return {
        name: run.instance.put(name, unread[name].slices(), key, len(column))
        if name in unread
        else held[name]
        for name, column in given.items()
    }


def _with_undecided_rows(query: CheckedQuery, result: QueryResult) -> tuple[QueryResult, Bound]:
    """In a plan: a filter on cells that are not made yet may let all of their rows through."""
    source, reads = query.uses[0].source, result.trace.columns
    copied = [name for name in result.columns if name != SAMPLE or reads[name]]
    is_filter = (
        len(query.uses) == 1
        and source.primary_key
        and [name for name in query.key if name in copied] == source.primary_key
        and all([read.columns for read in reads[name]] == [[name]] for name in copied)
    )
    if not is_filter:
        return replace(result, left_out={}), "at least"
    deciding = (source.finished(name) for read in result.trace.conditions for name in read.columns)
    undecided = sorted({row for column in deciding for row, why in column.failed.items() if why.is_pending})
    kept = find_rows(
        [source.column(name) for name in source.primary_key],
        [result.columns[name].whole() for name in source.primary_key],
    )
    rows = np.union1d(kept, undecided).astype(np.int64)
    cells = {name: source.finished(name) for name in copied}
    expanded = unexpanded(
        {
            name: Copied([(each, rows)], failures_at(each.failed, rows)).whole_unless_large()
            for name, each in cells.items()
        }
    )
    if len(copied) < len(result.columns):
        expanded = sampled(expanded, query.samples or 1)
    return replace(result, columns=expanded.columns, rows=pa.table({}), left_out={}), "at most"
