"""Run a builder that makes one call for each row, or for each batch of rows."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa

from tablevault.engine import checkpoint
from tablevault.engine.calls.dispatch import Dispatcher, Task
from tablevault.engine.calls.provider_batches import cancel_earlier_batches, run_in_batches
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import AppliedCorrections
from tablevault.engine.instance import Made
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments, key_bytes
from tablevault.engine.steps.cautions import warn_of_prompts
from tablevault.engine.steps.reuse import Keys
from tablevault.engine.steps.shape import Shape
from tablevault.engine.steps.sorting import RowSorter, SortedRows, decode_results, fail_skipped
from tablevault.engine.turns import Turn
from tablevault.store.calls import Origins
from tablevault.values.column import Column, Rows, positions
from tablevault.values.failure import NOT_MADE

_TASKS_AT_ONCE = 1024
"""Arguments are made this many rows ahead, which bounds the memory that long prompts take."""


def run_rowwise(run: Run, step: Step, applied: AppliedCorrections) -> Made:
    builder, own = step.builder, run.instance.source()
    if run.mode.is_execution and step.setup and not builder.spec.remote(step.setup):
        cancel_earlier_batches(run.caller, step, run.progress)
    arguments = Arguments(step, run.resolver(step, own), positions(run.info.rows))
    corrected = applied.fully_corrected_rows(builder.columns)
    while True:
        turn = Turn(run, step)
        sorter = RowSorter(run, step, own, run.mode.choose_rows(run) if run.mode.choose_rows else None)
        rows = sorter.sort(arguments, corrected)
        sorter.release_records()
        if not len(rows.calls) or turn.take(rows.keys[rows.calls]):
            break
    has_calls = len(rows.calls) or any(why.is_pending for why in rows.skipped.values())
    cautions = warn_of_prompts(run, step, arguments) if has_calls else []
    dispatcher = None
    if run.mode.dry:
        sorter.estimate(arguments, cautions)
        rows.failed |= dict.fromkeys(rows.missing.tolist(), NOT_MADE)
    else:
        with closing(Dispatcher(run.caller, step, run.info.rows, arguments.of, own.key)) as dispatcher:
            run.progress.follow(partial(sorter.tally, dispatcher))
            fail_skipped(dispatcher, arguments.rows, rows.skipped)
            if len(rows.calls):
                checkpoint.save_rows(
                    run, builder, rows.origins, rows.keys, rows.failed, arguments.blank, applied
                )
            _call(run, step, dispatcher, arguments, rows.keys, rows.calls)
            answers = run.workspace.seal(dispatcher.journal)["value"]
        if run.control.reason:
            raise HaltedRun
        _add_answers(rows, dispatcher, answers)
        del answers
    made = sorter.made(_columns(step, rows, corrected | arguments.blank), rows.origins, dispatcher)
    if rows.carried and sorter.earlier:
        _carry(made, rows.carried, *sorter.earlier)
    return made


def _add_answers(rows: SortedRows, dispatcher: Dispatcher, answers: pa.ChunkedArray) -> None:
    """Give the missing rows the results, or the failures, of the calls just made."""
    missing, leaders, count = rows.missing, rows.leaders, len(rows.found)
    if dispatcher.faults:
        lost = np.isin(leaders, list(dispatcher.faults))
        causes = (dispatcher.faults[leader] for leader in leaders[lost].tolist())
        rows.failed.update(zip(missing[lost].tolist(), causes, strict=True))
    numbers = dispatcher.numbers[leaders]
    recorded, numbers = missing[numbers >= 0], numbers[numbers >= 0]
    rows.origins.point(recorded, dispatcher.journal.info.id, numbers)
    order = positions(count)
    order[recorded] = count + numbers
    both = pa.chunked_array([rows.values, *answers.chunks], pa.large_string())
    rows.values = both.take(order).combine_chunks()


def _columns(step: Step, rows: SortedRows, uncalled: Collection[int]) -> dict[str, Column]:
    absent = {*rows.failed, *rows.carried, *(row for row in uncalled if not rows.found[row])}
    results = decode_results(rows.values)
    for row in absent:
        results[row] = None
    if convert := step.builder.spec.result_converter():
        results = [each if each is None else convert(each) for each in results]
    return Shape(step.builder.columns, step.builder.spec.dtypes).columns_of(results, rows.failed, absent)


def _call(
    run: Run, step: Step, dispatcher: Dispatcher, arguments: Arguments, keys: Keys, calls: Rows
) -> None:
    builder = step.builder
    dispatcher.has_paths = arguments.has_paths
    assert step.setup is not None
    # A preview or a score is for someone who is waiting, so its few calls are made directly.
    if not run.mode.choose_rows and (remote := builder.spec.remote(step.setup)):
        run_in_batches(
            run.caller,
            remote,
            dispatcher,
            arguments,
            dict(zip(key_bytes(keys[calls]), calls.tolist(), strict=True)),
        )
    elif builder.return_type == "batch" and len(calls):
        size = builder.spec.rows_per_call()
        batches = (calls[start : start + size] for start in range(0, len(calls), size))
        dispatcher.work(
            ((rows.tolist(), key_bytes(keys[rows]), None) for rows in batches), -(-len(calls) // size)
        )
    elif len(calls):
        dispatcher.work(_row_tasks(dispatcher, arguments, keys, calls), len(calls))


def _row_tasks(dispatcher: Dispatcher, arguments: Arguments, keys: Keys, calls: Rows) -> Iterator[Task]:
    def block(start: int) -> Iterator[Task]:
        rows = calls[start : start + _TASKS_AT_ONCE]
        # Arguments with paths in them are made when the call has its folder.
        ready = [None] * len(rows) if arguments.has_paths else arguments.each(rows, dispatcher.delivery())
        return zip(zip(rows.tolist()), zip(key_bytes(keys[rows])), ready, strict=True)

    return chain.from_iterable(map(block, range(0, len(calls), _TASKS_AT_ONCE)))


def _carry(made: Made, carried: dict[int, int], columns: list[Column], origins: Origins) -> None:
    """Rows that `keep_old` keeps, and whose sources are gone, keep their cells too."""
    then = np.array(list(carried.values()), np.int64)
    for (name, column), earlier in zip(made.columns.items(), columns, strict=True):
        old = earlier.take(then)
        kept = column.with_cells(dict(zip(carried, old.values(), strict=True)))
        failed = {row: old.failed[at] for at, row in enumerate(carried) if at in old.failed}
        made.columns[name] = replace(kept, failed={**kept.failed, **failed})
    order = positions(count := len(made.origins.segment))
    order[list(carried)] = count + then
    made.origins = made.origins.followed_by(origins).take(order)
    made.repeatable = False
