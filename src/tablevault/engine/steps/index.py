"""Run the index builder, a query or a function: the rows of an instance, and their keys."""

import numpy as np
import pyarrow as pa

from tablevault.builders.expanding import SAMPLE, sampled, unexpanded
from tablevault.builders.sql.query_result import Copied, QueryResult
from tablevault.builders.types import CheckedQuery, located_query
from tablevault.engine.checkpoint import builder_info
from tablevault.engine.ingest.upsert import Merge
from tablevault.engine.prepare import reads_pending_cells
from tablevault.engine.run import Bound, BuilderRun
from tablevault.engine.steps.copying import hold_artifacts
from tablevault.engine.steps.tabulate import leave_out_forgotten, with_dtypes
from tablevault.engine.steps.whole import run_whole
from tablevault.errors import ExecutionError, counted, suggest
from tablevault.provenance.computed import without_verdicts
from tablevault.provenance.flows import EXPLODE
from tablevault.provenance.sources import instance_of
from tablevault.store.building import Made
from tablevault.store.calls import Origins
from tablevault.store.column_writer import RowOrder, put_slices, taken
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Instance
from tablevault.store.notes import NoteKind
from tablevault.store.parquet import put_rows
from tablevault.store.records import Tally
from tablevault.store.tombstones import forgotten_keys
from tablevault.values.column import Column, failures_at, positions
from tablevault.values.keys import check_key, find_rows
from tablevault.values.plain import UnstorableError


def run_index(run: BuilderRun) -> Made:
    builder, key = run.builder, run.builder.spec.primary_key
    made = _run_query(run, builder.query) if builder.query else _run_function(run)
    if run.mode.dry and builder.query and reads_pending_cells(run.step, builder.query.explode):
        run.progress.rows_bound = "at least"
    _check(run, made)
    if builder.spec.keep_old and run.previous and list(run.previous.info.primary_key) == key:
        run.instance.carried = _keep_old(run, made, run.previous)
    run.instance.update(rows=len(made.origins.segment), primary_key=tuple(key))
    return made


def _run_function(run: BuilderRun) -> Made:
    builder, resolver = run.builder, run.resolver(run.step, None)
    if not (builder.code and builder.code.pairs_columns):
        parts, passes_on = [each.part for each in builder.inputs], builder_info(run).passes_failures_on
        resolver.avoid_failed_cells(parts, passes_them_on=passes_on, key=builder.spec.primary_key)
    made = run_whole(run, resolver)
    is_pending = run.mode.dry and reads_pending_cells(run.step)
    is_exploding = builder.code is not None and builder.code.info.function == EXPLODE
    left_out = {table: count for table, count in (resolver.left_out or {}).items() if count}
    if not is_pending:
        for table, count in left_out.items():
            run.warn(f'left out {count:,} rows of "{table}" that have failed cells', NoteKind.CELLS)
    elif is_exploding or left_out:
        run.progress.rows_bound = "at least"
    return made


def _check(run: BuilderRun, made: Made) -> None:
    file, key = run.builder.file, run.builder.spec.primary_key
    for name in key:
        if name not in made.columns:
            message = f'primary_key names "{name}", which is not a column.{suggest(name, made.columns)}'
            raise file.error(message, "primary_key")
        for row, why in made.columns[name].failed.items():
            raise file.error(f"row {row} has no key: {why}", "primary_key", kind=ExecutionError)
    if run.info.arrivals:
        return  # an ingest has checked its key
    cells = [made.columns[name] for name in key]
    digests = [each.info.digest if isinstance(each, StoredColumn) else "" for each in cells]
    sources = [use.source for _, use in run.step.uses]
    for known in filter(None, (run.previous, *map(instance_of, sources))):
        if digests == [known.column_info(name).digest for name in known.info.primary_key]:
            return  # these very cells are a key already
    keys = ((each, name) for each in sources for name in each.primary_key if name in key)
    inherited = {name for each, name in keys if each.finished(name).nulls().any()}
    try:
        check_key(key, [each.whole() for each in cells], nullable=key if run.builder.query else inherited)
    except UnstorableError as error:
        raise file.error(str(error), "primary_key", kind=ExecutionError) from None


def _keep_old(run: BuilderRun, made: Made, previous: Instance) -> dict[int, int]:
    """Earlier rows keep their places, with today's cells where there are any. New rows follow.

    Gives the earlier position of each row that the builder no longer makes.
    """
    before, count, objects = previous.info.rows, len(made.origins.segment), run.workspace.objects
    key, found = run.builder.spec.primary_key, np.full(count, -1)
    if count and before:
        for name in key:
            then, now = previous.column_info(name).type, made.columns[name].sliced(0, 0).type_name
            if then != now and not ("int" in then and "int" in now):
                message = f'keep_old cannot match the old rows: the key "{name}" was {then}, and is now {now}'
                raise run.builder.file.error(message, "keep_old", kind=ExecutionError)
        found = find_rows(previous.key(), [made.columns[name].whole() for name in key])
    order = RowOrder(Merge.of(before, found, positions(count)).order(), before)
    previous.require_linked(objects, previous.info.part(made.columns.keys() & previous.info.columns.keys()))
    is_kept = order.rows < before
    for name, cells in made.columns.items():
        new = cells if isinstance(cells, StoredColumn) else put_slices(objects, name, [cells])
        if name in previous.info.columns and is_kept.any():
            old = without_verdicts(objects, previous, name)
            made.columns[name] = taken(objects, old, order, new, is_key=name in key)
        else:
            among_new = RowOrder(np.maximum(order.rows - before, -1), count)
            made.columns[name] = taken(objects, new, among_new, is_key=name in key)
    earlier = previous.origins(index) if (index := previous.info.index) else Origins.none(before)
    made.origins = earlier.followed_by(made.origins).take(order.rows)
    return {row: row for row in np.flatnonzero(is_kept).tolist()}


def _run_query(run: BuilderRun, query: CheckedQuery) -> Made:
    builder = run.builder
    with located_query(builder.file):
        result = query.result
    if run.mode.dry and any(result.left_out.values()) and reads_pending_cells(run.step):
        result, run.progress.rows_bound = _with_undecided_rows(query, result)
    if forgotten_keys(run.records.store, run.table):  # only then are its columns held whole
        held = {name: column.whole() for name, column in result.columns.items()}
        gone, rows = leave_out_forgotten(run, held), result.rows
        rows = rows.take(np.delete(np.arange(len(rows)), gone)) if rows.num_columns else rows
        result = result.but(columns=dict(held), rows=rows)
    columns = _columns(run, result)
    failed = {row: why for column in columns.values() for row, why in column.failed.items()}
    own = [row for row, why in failed.items() if not why.is_inherited]
    if own and run.job.options.on_error != "continue":
        raise builder.file.error(f"row {min(own)}: {failed[min(own)]}", "query", kind=ExecutionError)
    run.progress.add(Tally(failed=len(failed)))
    for table, count in result.left_out.items():
        if count:
            what = f'{counted(count, "row")} of "{table}"'
            run.warn(f"left out {what}, because a cell that decides on it is failed", NoteKind.LEFT_OUT)
    trace = result.trace.but(columns={name: result.trace.columns[name] for name in columns})
    numbers = put_rows(run.workspace.objects, result.rows) if result.rows.num_columns else None
    origins, facts = Origins.none(len(columns[builder.columns[0]])), {"trace": trace, "source_rows": numbers}
    return Made(columns, origins, run.edges(run.step.uses), facts=facts)


def _columns(run: BuilderRun, result: QueryResult) -> dict[str, Column | StoredColumn]:
    """Large copied columns go from their sources to the store a slice at a time."""
    spec, given = run.builder.spec, {name: result.columns[name] for name in run.builder.columns}
    needed = {*spec.primary_key, *spec.dtypes}
    unread = {name: each for name, each in given.items() if isinstance(each, Copied) and name not in needed}
    held = {name: each.whole() for name, each in given.items() if name not in unread}
    held = with_dtypes(held, spec.dtypes)
    for column in held.values():
        hold_artifacts(run.workspace.objects, column)
    key = {name: held[name] for name in spec.primary_key if name in held}
    stored = {name: run.instance.put(name, each.slices(), key, len(each)) for name, each in unread.items()}
    return {name: stored[name] if name in stored else held[name] for name in given}


def _with_undecided_rows(query: CheckedQuery, result: QueryResult) -> tuple[QueryResult, Bound]:
    """In a plan: a filter on cells that are not made yet may let all of their rows through."""
    source, reads = query.uses[0].source, result.trace.columns
    copied = [name for name in result.columns if name != SAMPLE or reads[name]]
    keeps_key = source.primary_key and [name for name in query.key if name in copied] == source.primary_key
    are_copies = ([read.columns for read in reads[name]] == [[name]] for name in copied)
    if not (len(query.uses) == 1 and keeps_key and all(are_copies)):  # it is no filter
        return result.but(left_out={}), "at least"
    deciding = (source.finished(name) for read in result.trace.conditions for name in read.columns)
    undecided = sorted({row for column in deciding for row, why in column.failed.items() if why.is_pending})
    key = [result.columns[name].whole() for name in source.primary_key]
    passed = find_rows(list(map(source.column, source.primary_key)), key)
    rows = np.union1d(passed, undecided).astype(np.int64)
    cells = {name: source.finished(name) for name in copied}
    copies = {name: Copied([(each, rows)], failures_at(each.failed, rows)) for name, each in cells.items()}
    expanded = unexpanded({name: each.whole_unless_large() for name, each in copies.items()})
    if len(copied) < len(result.columns):
        expanded = sampled(expanded, query.samples or 1)
    return result.but(columns=expanded.columns, rows=pa.table({}), left_out={}), "at most"
