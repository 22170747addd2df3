"""Assemble a row-wise builder's columns from the recorded results of its rows' calls."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from tablevault.builders.builder import Builder
from tablevault.builders.shape import Shape
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.run import BuilderRun, Run
from tablevault.engine.steps import unchanged_rows
from tablevault.engine.steps.ask import Asking
from tablevault.engine.steps.classify import SortedRows, decoded
from tablevault.engine.steps.unchanged_rows import put_block_hashes
from tablevault.store.building import Made
from tablevault.store.calls import Origins
from tablevault.store.columns import StoredColumn
from tablevault.values import slices
from tablevault.values.column import Column, Rows, failures_at, positions
from tablevault.values.dtypes import Dtype
from tablevault.values.plain import Failure

_INFERRED_AT_ONCE = 1024


def assemble(run: BuilderRun, asking: Asking, dispatcher: Dispatcher | None) -> Made:
    """A plan has no `dispatcher`."""
    builder, sorter, rows, marks = run.builder, asking.sorter, asking.rows, asking.marks
    origins, carried = rows.origins, rows.carried
    rows.release()
    has_files = builder.artifact_columns or sorter.records.has_files or (dispatcher and dispatcher.has_files)
    if has_files or carried or asking.values:
        columns = _whole_columns(run, rows, asking.values)
        if carried and sorter.earlier and run.previous:
            origins = _carry(columns, rows, *sorter.earlier)
            before = run.previous.predictions(builder.columns[0])
            marks |= {row: before[then] for row, then in carried.items() if then in before}
        made = sorter.made(columns, origins, dispatcher)
    else:
        made = sorter.made(_stored_columns(run, asking), origins, dispatcher)
    made.marks = dict.fromkeys(builder.columns, sorter.marks | marks)
    made.repeatable &= not carried
    blocks = put_block_hashes(run, asking.hashes) if made.repeatable else None
    made.facts = asking.facts | {"blocks": blocks}
    return made


def _whole_columns(run: BuilderRun, rows: SortedRows, given: Mapping[int, Any]) -> dict[str, Column]:
    """In memory, as for artifacts, whose names depend on each other. `given` has results of no call."""
    recorded, places = run.records.results(rows.origins)
    places[list(rows.failed)] = -1
    results = [each for batch in decoded(recorded, places) for each in batch]
    for row, result in given.items():
        results[row], places[row] = result, 0
    return _columns(run.builder, results, places, rows.failed)


def _columns(
    builder: Builder, results: list[Any], places: Rows, failed: dict[int, Failure]
) -> dict[str, Column]:
    if convert := builder.spec.result_converter():
        results = [each if each is None else convert(each) for each in results]
    absent = set(np.flatnonzero(places < 0).tolist())
    return Shape(builder.columns, builder.spec.dtypes).columns_of(results, failed, absent)


def _stored_columns(run: BuilderRun, asking: Asking) -> dict[str, StoredColumn]:
    """Written a batch of rows at a time. Blocks of unchanged rows are taken from the previous instance."""
    builder, count = run.builder, run.info.rows
    origins, failed, unchanged = asking.rows.origins, asking.rows.failed, asking.unchanged
    is_kept = np.zeros(count, bool)
    if unchanged:
        size = unchanged_rows.BLOCK_ROWS
        is_kept = np.repeat(np.logical_and.reduceat(unchanged.mask, np.arange(0, count, size)), size)[:count]
    others = np.flatnonzero(~is_kept) if unchanged else None
    results, places = run.records.results(origins if others is None else origins.take(others))
    places[list(failed) if others is None else np.searchsorted(others, list(failed))] = -1

    def batches(start: int, stop: int) -> Iterator[dict[str, Column]]:
        first = start if others is None else int(np.searchsorted(others, start))
        for batch in decoded(results, places[first : first + stop - start]) if count else [[]]:
            rows = positions(len(batch))
            yield _columns(builder, batch, places[first + rows], failures_at(failed, start + rows))
            start, first = start + len(batch), first + len(batch)

    with ExitStack() as stack:
        writers = {name: stack.enter_context(run.instance.writer(name)) for name in builder.columns}
        for start, stop, keeps in slices.runs(is_kept) if count else [(0, 0, False)]:
            if keeps:
                for writer in writers.values():
                    writer.keep(start, stop)
                continue
            for columns in batches(start, stop):
                for name, writer in writers.items():
                    writer.add(columns[name])
        stored = {name: writer.finish() for name, writer in writers.items()}
    if not is_kept.any():
        return stored
    dtypes = dict(zip(builder.columns, Shape(builder.columns, builder.spec.dtypes).dtypes, strict=True))
    return {name: _as_inferred(run, each, dtypes[name]) for name, each in stored.items()}


def _as_inferred(run: Run, column: StoredColumn, dtype: Dtype) -> StoredColumn:
    """Kept rows bring the type that their column had, which rows that are now gone may have decided."""

    def inferred(rows: Rows) -> Column:
        cells = column.take(rows)
        return dtype.column(cells.values()).but(failed=cells.failed)

    stored, size = column.batches(positions(len(column))), _INFERRED_AT_ONCE
    batches = [batch[start : start + size] for batch in stored for start in range(0, len(batch), size)]
    blank = Column.of([])
    for rows in batches:
        blank = slices.common_type(blank, inferred(rows))
        if slices.has_type_of(blank, column.blank) and blank.pandas == column.blank.pandas:
            return column
    return run.instance.put(column.info.name, map(inferred, batches))


def _carry(columns: dict[str, Column], rows: SortedRows, before: list[Column], earlier: Origins) -> Origins:
    """Rows that `keep_old` keeps, and whose sources are gone, keep their cells too."""
    carried, then = rows.carried, np.array(list(rows.carried.values()), np.int64)
    for (name, column), old in zip(columns.items(), (each.take(then) for each in before), strict=True):
        kept = column.with_cells(dict(zip(carried, old.values(), strict=True)))
        failed = {row: old.failed[at] for at, row in enumerate(carried) if at in old.failed}
        columns[name] = kept.but(failed={**kept.failed, **failed})
    return rows.origins.with_rows(np.array(list(carried), np.int64), earlier.take(then))
