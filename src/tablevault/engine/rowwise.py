"""Run a builder that makes one call for each row, or for each batch of rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.engine import checkpoint
from tablevault.engine.arguments import Arguments, key_bytes, numbered
from tablevault.engine.attempt import Fault
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import Verdict
from tablevault.engine.dispatch import Dispatcher, Task
from tablevault.engine.estimate import estimate_calls
from tablevault.engine.index import earlier_cells
from tablevault.engine.prepare import Step
from tablevault.engine.remote import call_off, run_remotely
from tablevault.engine.reuse import Keys, index_in, key_array
from tablevault.engine.shape import Shape
from tablevault.engine.state import NOT_MADE, Demand, Made, Run
from tablevault.store.calls import Origins
from tablevault.store.records import Tally
from tablevault.values import tagged
from tablevault.values.column import CHUNK, Column, Rows, chunks, positions
from tablevault.values.keys import find_rows
from tablevault.values.plain import UnstorableError

_TASKS_AT_ONCE = 1024
"""Arguments are made this many rows ahead, which bounds the memory that long prompts take."""


def decode_results(values: pa.Array) -> list[Any]:
    results: list[Any] = []
    for start in range(0, len(values), CHUNK):
        results += tagged.decode_all(values.slice(start, CHUNK).cast(pa.large_binary()).to_pylist())
    return results


def run_rowwise(run: Run, step: Step, verdict: Verdict) -> Made:
    builder, count = step.builder, run.info.rows
    if not (run.dry or run.choose_rows) and step.setup and not builder.spec.remote(step.setup):
        call_off(run, step, builder.pool(run.table.id))
    own = run.own_source()
    arguments = Arguments(step, run.resolver(step, own), positions(count))
    shape = Shape(builder.columns, builder.spec.dtypes)
    settled = verdict.settled_rows(builder.columns)
    problems = {row: problem for row, problem in arguments.problems.items() if row not in settled}
    carried = {
        row: run.carried[row] for row, why in problems.items() if row in run.carried and not why.inherited
    }
    if (earlier := earlier_cells(run, builder) if carried else None) is None:
        carried = {}
    failed = {row: problem.message for row, problem in problems.items() if row not in carried}

    keys = arguments.keys(builder.pool(run.table.id), None if builder.cache == "shared" else own)
    if builder.cache != "shared" and not own.primary_key:
        keys = numbered(keys)
    records = run.records(builder)
    places = records.find(keys)
    places[list(arguments.problems)] = -1
    values = records.values(places)
    if shape.can_misfit:
        places[_misfits(shape, values, places)] = -1
    origins = records.origins.take(places)
    made_before = int(records.own[places[places >= 0]].sum())
    made = Made({}, origins, [run.edge(builder, *use) for use in arguments.uses])
    made.repeatable = not records.used_the_vault
    made.edges += [edge.but(builder=builder.name) for edge in records.edges.values()]
    del records

    needed = places < 0
    needed[[*problems, *settled]] = False
    if run.choose_rows:
        chosen = np.isin(positions(count), run.choose_rows(run))
        failed |= dict.fromkeys(np.flatnonzero(needed & ~chosen).tolist(), NOT_MADE)
        needed &= chosen
    else:
        chosen = np.ones(count, bool)
    missing = np.flatnonzero(needed)
    leaders = missing[index_in(*[key_array(keys[missing])] * 2)] if builder.cache == "shared" else missing
    calls = missing[leaders == missing]
    reused = int(((places >= 0) & chosen).sum()) - made_before + len(missing) - len(calls)
    skipped = [row for row in problems if row not in carried and chosen[row]]

    if run.dry:
        later = np.array([row for row in skipped if problems[row].message.endswith(NOT_MADE)], np.int64)
        waiting = len(later)
        demand = Demand(
            len(calls) + waiting, reused, waiting, _new_rows(run, calls), len(settled), len(skipped) - waiting
        )
        run.demands[builder.name] = estimate_calls(run, step, arguments, np.union1d(calls, later), demand)
        failed |= dict.fromkeys(missing.tolist(), NOT_MADE)
    else:
        with closing(Dispatcher(run, step, count, arguments.of, own.key)) as dispatcher:
            total = made_before + reused + len(calls) + len(skipped)

            def tally() -> Tally:
                now, faults = dispatcher.tally(), len(dispatcher.faults.keys() | skipped)
                return now.but(
                    computed=now.computed + made_before,
                    reused=reused,
                    failed=faults,
                    total=total,
                    builder=builder.name,
                )

            run.current = tally
            for row in skipped:
                if not problems[row].inherited:
                    dispatcher.fail([row], Fault(problems[row].message))
            if len(calls):
                checkpoint.save_rows(run, builder, origins, keys, failed, verdict)
            _call(run, step, dispatcher, arguments, keys, calls)
            answers = run.workspace.seal(dispatcher.journal)["value"]
        numbers = dispatcher.numbers[leaders]
        if run.control.reason:
            raise HaltedRun
        if dispatcher.faults:
            lost = np.isin(leaders, list(dispatcher.faults))
            failed |= {
                row: dispatcher.faults[leader]
                for row, leader in zip(missing[lost].tolist(), leaders[lost].tolist(), strict=True)
            }
        recorded = missing[numbers >= 0]
        origins.segment[recorded] = origins.index_of(dispatcher.journal.info.id)
        origins.number[recorded] = numbers[numbers >= 0]
        order = positions(count)
        order[recorded] = count + numbers[numbers >= 0]
        values = pa.chunked_array([values, *answers.chunks], pa.large_string()).take(order).combine_chunks()
        made.repeatable &= dispatcher.repeatable
        made.edges += [edge.but(builder=builder.name) for edge in dispatcher.edges.values()]
        if nulls := arguments.null_prompts():
            run.note(
                f"{builder.name}: {nulls:,} of {count:,} rows had a null in their prompt, written as nothing"
            )

    absent = {*failed, *carried, *(row for row in settled if places[row] < 0)}
    results = decode_results(values)
    for row in absent:
        results[row] = None
    made.columns = shape.columns_of(results, failed, absent)
    if earlier:
        _carry(made, carried, *earlier)
    return made


def _call(
    run: Run, step: Step, dispatcher: Dispatcher, arguments: Arguments, keys: Keys, calls: Rows
) -> None:
    builder = step.builder
    dispatcher.has_paths = arguments.has_paths
    assert step.setup is not None
    # A preview or a score is for someone who is waiting, so its few calls are made directly.
    if not run.choose_rows and (remote := builder.spec.remote(step.setup)):
        run_remotely(
            run, remote, dispatcher, arguments, dict(zip(key_bytes(keys[calls]), calls.tolist(), strict=True))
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


def _misfits(shape: Shape, values: pa.Array, places: Rows) -> list[int]:
    """The rows whose recorded result does not fit today's columns and dtypes."""
    rows = []
    for chunk in chunks(np.flatnonzero(places >= 0)):
        for row, result in zip(chunk.tolist(), decode_results(values.take(chunk)), strict=True):
            try:
                shape.split(result)
            except UnstorableError:
                rows.append(row)
    return rows


def _new_rows(run: Run, rows: Rows) -> int:
    """How many of `rows` the previous instance did not have."""
    previous, key = run.previous, run.info.primary_key
    if previous is None or not len(rows):
        return len(rows)
    if not key or previous.info.primary_key != key:
        return int((rows >= previous.info.rows).sum())
    return int((find_rows(previous.key(), [run.own_column(name).take(rows) for name in key]) < 0).sum())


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
