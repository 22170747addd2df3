"""Run the index builder: the rows of an instance, and their keys."""

import numpy as np

from tablevault.builders.builder import Builder
from tablevault.engine.checkpoint import builder_info
from tablevault.engine.ingest.upsert import Merge
from tablevault.engine.prepare import Step, reads_pending_cells
from tablevault.engine.run import Run
from tablevault.engine.steps.query import run_query
from tablevault.engine.steps.whole import run_whole
from tablevault.errors import ExecutionError, suggest
from tablevault.provenance.computed import without_verdicts
from tablevault.provenance.flows import EXPLODE
from tablevault.provenance.sources import instance_of
from tablevault.store.building import Made
from tablevault.store.column_writer import RowOrder, put_slices, taken
from tablevault.store.columns import StoredColumn
from tablevault.store.notes import Note, NoteKind
from tablevault.store.origins import Origins
from tablevault.values.column import Column, positions
from tablevault.values.keys import check_key, find_rows
from tablevault.values.plain import UnstorableError


def run_index(run: Run, step: Step) -> Made:
    builder, key = step.builder, step.builder.spec.primary_key
    made = run_query(run, step, builder.query) if builder.query else _run_function(run, step)
    if run.mode.dry and builder.query and reads_pending_cells(step, builder.query.explode):
        run.progress.rows_bound = "at least"
    _check(run, step, made)
    keeps_old = builder.spec.keep_old and run.previous and list(run.previous.info.primary_key) == key
    run.instance.carried = _keep_old(run, step, made, key) if keeps_old else {}
    run.instance.update(rows=len(made.origins.segment), primary_key=tuple(key))
    return made


def _run_function(run: Run, step: Step) -> Made:
    builder, resolver = step.builder, run.resolver(step, None)
    if not (builder.code and builder.code.pairs_columns):
        resolver.avoid_failed_cells(
            [each.part for each in builder.inputs],
            passes_them_on=builder_info(run, step).passes_failures_on,
            key=builder.spec.primary_key,
        )
    made = run_whole(run, step, resolver)
    is_pending = run.mode.dry and reads_pending_cells(step)
    is_exploding = builder.code is not None and builder.code.info.function == EXPLODE
    if is_pending and (is_exploding or any((resolver.left_out or {}).values())):
        run.progress.rows_bound = "at least"
    for table, count in () if is_pending else (resolver.left_out or {}).items():
        if count:
            text = f'left out {count:,} rows of "{table}" that have failed cells'
            run.warn(Note(NoteKind.CELLS, text, builder.name))
    return made


def _check(run: Run, step: Step, made: Made) -> None:
    file, key = step.builder.file, step.builder.spec.primary_key
    for name in key:
        if name not in made.columns:
            message = f'primary_key names "{name}", which is not a column.{suggest(name, made.columns)}'
            raise file.error(message, "primary_key")
        for row, why in made.columns[name].failed.items():
            raise file.error(f"row {row} has no key: {why}", "primary_key", kind=ExecutionError)
    if run.info.arrivals:
        return  # an ingest has checked its key
    digests = [
        each.info.digest if isinstance(each, StoredColumn) else "" for each in map(made.columns.get, key)
    ]
    for known in filter(None, (run.previous, *(instance_of(use.source) for _, use in step.uses))):
        if digests == [known.column_info(name).digest for name in known.info.primary_key]:
            return  # these very cells are a key already
    try:
        check_key(key, [made.columns[name].whole() for name in key])
    except UnstorableError as error:
        raise file.error(str(error), "primary_key", kind=ExecutionError) from None


def _keep_old(run: Run, step: Step, made: Made, key: list[str]) -> dict[int, int]:
    """Earlier rows keep their places, with today's cells where there are any. New rows follow.

    Gives the earlier position of each row that the builder no longer makes.
    """
    previous = run.previous
    assert previous is not None
    count = len(made.origins.segment)
    for name in key if count and previous.info.rows else ():
        then, now = previous.column_info(name).type, made.columns[name].sliced(0, 0).type_name
        if then != now and not ("int" in then and "int" in now):
            message = f'keep_old cannot match the old rows: the key "{name}" was {then}, and is now {now}'
            raise step.builder.file.error(message, "keep_old", kind=ExecutionError)
    found = (
        find_rows(previous.key(), [made.columns[name].whole() for name in key])
        if count and previous.info.rows
        else np.full(count, -1)
    )
    before, objects = previous.info.rows, run.workspace.objects
    order = RowOrder(Merge.of(before, found, positions(count)).order(), before)
    previous.require_linked(objects, previous.info.part(made.columns.keys() & previous.info.columns.keys()))
    is_kept = order.rows < before
    for name, cells in made.columns.items():
        new = cells if isinstance(cells, StoredColumn) else put_slices(objects, name, [cells])
        if name in previous.info.columns and is_kept.any():
            made.columns[name] = taken(
                objects, without_verdicts(objects, previous, name), order, new, is_key=name in key
            )
        else:
            made.columns[name] = taken(
                objects, new, RowOrder(np.maximum(order.rows - before, -1), count), is_key=name in key
            )
    index = previous.info.index
    made.origins = (
        (previous.origins(index) if index else Origins.none(before))
        .followed_by(made.origins)
        .take(order.rows)
    )
    return {row: row for row in np.flatnonzero(is_kept).tolist()}


def earlier_cells(run: Run, builder: Builder) -> tuple[list[Column], Origins] | None:
    """A builder's columns in the previous instance, for the kept rows whose sources are gone."""
    previous = run.previous
    if previous is None or not set(builder.columns) <= set(previous.info.columns):
        return None
    previous.require_linked(run.workspace.objects, previous.info.part(builder.columns))
    maker = previous.info.maker(builder.columns[0])
    origins = previous.origins(maker) if maker else Origins.none(previous.info.rows)
    return [previous.column(name) for name in builder.columns], origins
