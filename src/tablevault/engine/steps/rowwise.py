"""Run a builder that makes one call for each row, or for each batch of rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.engine import checkpoint
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.dispatch import Dispatcher, Task
from tablevault.engine.calls.provider_batches import call_off, run_remotely
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import AppliedCorrections
from tablevault.engine.prepare import Step
from tablevault.engine.run import NOT_MADE, Demand, Made, Run
from tablevault.engine.steps.arguments import Arguments, key_bytes, numbered
from tablevault.engine.steps.estimate import estimate_calls
from tablevault.engine.steps.index import earlier_cells
from tablevault.engine.steps.reuse import Keys, index_in, key_array
from tablevault.engine.steps.shape import Shape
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


def run_rowwise(run: Run, step: Step, applied: AppliedCorrections) -> Made:
    builder = step.builder
    if not (run.dry or run.choose_rows) and step.setup and not builder.spec.remote(step.setup):
        call_off(run, step, builder.pool(run.table.id))
    rows = _Rows(run, step, applied)
    if run.dry:
        rows.estimate()
    else:
        rows.make_calls()
    return rows.finish()


class _Rows:
    """Sorts the rows into corrected, kept, failed, reused and missing, and then fills in the missing."""

    def __init__(self, run: Run, step: Step, applied: AppliedCorrections) -> None:
        builder, count = step.builder, run.info.rows
        self._run, self._step, self._applied = run, step, applied
        self._own = run.own_source()
        self._arguments = Arguments(step, run.resolver(step, self._own), positions(count))
        self._shape = Shape(builder.columns, builder.spec.dtypes)
        self._settled = applied.fully_corrected_rows(builder.columns)
        problems = {row: why for row, why in self._arguments.problems.items() if row not in self._settled}
        kept = [row for row, why in problems.items() if row in run.carried and not why.inherited]
        self._earlier = earlier_cells(run, builder) if kept else None
        self._carried = {row: run.carried[row] for row in kept} if self._earlier else {}
        self._failed = {row: why.message for row, why in problems.items() if row not in self._carried}

        is_shared = builder.cache == "shared"
        keys = self._arguments.keys(builder.pool(run.table.id), None if is_shared else self._own)
        self._keys = keys if is_shared or self._own.primary_key else numbered(keys)
        self._look_up()

        needed = ~self._found
        needed[[*problems, *self._settled]] = False
        chosen = np.isin(positions(count), run.choose_rows(run)) if run.choose_rows else np.ones(count, bool)
        self._skipped = {row: problems[row] for row in self._failed if chosen[row]}
        self._failed |= dict.fromkeys(np.flatnonzero(needed & ~chosen).tolist(), NOT_MADE)
        missing = self._missing = np.flatnonzero(needed & chosen)
        self._leaders = missing[index_in(*[key_array(keys[missing])] * 2)] if is_shared else missing
        """For each missing row, the row whose call answers it."""
        self._calls = missing[self._leaders == missing]
        found = int((self._found & chosen).sum())
        self._reused = found - self._made_before + len(missing) - len(self._calls)

    def _look_up(self) -> None:
        run, builder = self._run, self._step.builder
        records = run.records(builder)
        places = records.find(self._keys)
        places[list(self._arguments.problems)] = -1
        self._values = records.values(places)
        if self._shape.can_misfit:
            places[_misfits(self._shape, self._values, places)] = -1
        self._found = places >= 0
        self._made_before = int(records.own[places[self._found]].sum())
        """Calls that this operation made before it was resumed."""
        edges = [run.edge(builder, *use) for use in self._arguments.uses]
        edges += [edge.but(builder=builder.name) for edge in records.edges.values()]
        self._made = Made({}, records.origins.take(places), edges, repeatable=not records.used_the_vault)

    def estimate(self) -> None:
        run, calls = self._run, self._calls
        later = [row for row, why in self._skipped.items() if why.message.endswith(NOT_MADE)]
        demand = Demand(
            make=len(calls) + len(later),
            reuse=self._reused,
            waiting=len(later),
            new_rows=_new_rows(run, calls),
            corrected=len(self._settled),
            skipped=len(self._skipped) - len(later),
        )
        rows = np.union1d(calls, np.array(later, np.int64))
        run.demands[self._step.builder.name] = estimate_calls(run, self._step, self._arguments, rows, demand)
        self._failed |= dict.fromkeys(self._missing.tolist(), NOT_MADE)

    def make_calls(self) -> None:
        run, step, builder = self._run, self._step, self._step.builder
        with closing(Dispatcher(run, step, run.info.rows, self._arguments.of, self._own.key)) as dispatcher:
            run.current = lambda: self._tally(dispatcher)
            for row, problem in self._skipped.items():
                if not problem.inherited:
                    dispatcher.fail([row], Fault(problem.message))
            if len(self._calls):
                checkpoint.save_rows(
                    run, builder, self._made.origins, self._keys, self._failed, self._applied
                )
            _call(run, step, dispatcher, self._arguments, self._keys, self._calls)
            answers = run.workspace.seal(dispatcher.journal)["value"]
        if run.control.reason:
            raise HaltedRun
        self._take_in(dispatcher, answers)
        if nulls := self._arguments.null_prompts():
            share = f"{nulls:,} of {run.info.rows:,} rows"
            run.note(f"{builder.name}: {share} had a null in their prompt, written as nothing")

    def _tally(self, dispatcher: Dispatcher) -> Tally:
        now = dispatcher.tally()
        return now.but(
            computed=now.computed + self._made_before,
            reused=self._reused,
            failed=len(dispatcher.faults.keys() | self._skipped),
            total=self._made_before + self._reused + len(self._calls) + len(self._skipped),
            builder=self._step.builder.name,
        )

    def _take_in(self, dispatcher: Dispatcher, answers: pa.ChunkedArray) -> None:
        made, missing, leaders, count = self._made, self._missing, self._leaders, self._run.info.rows
        if dispatcher.faults:
            lost = np.isin(leaders, list(dispatcher.faults))
            causes = (dispatcher.faults[leader] for leader in leaders[lost].tolist())
            self._failed.update(zip(missing[lost].tolist(), causes, strict=True))
        numbers = dispatcher.numbers[leaders]
        recorded, numbers = missing[numbers >= 0], numbers[numbers >= 0]
        made.origins.segment[recorded] = made.origins.index_of(dispatcher.journal.info.id)
        made.origins.number[recorded] = numbers
        order = positions(count)
        order[recorded] = count + numbers
        both = pa.chunked_array([self._values, *answers.chunks], pa.large_string())
        self._values = both.take(order).combine_chunks()
        made.repeatable &= dispatcher.repeatable
        made.edges += [edge.but(builder=self._step.builder.name) for edge in dispatcher.edges.values()]

    def finish(self) -> Made:
        absent = {*self._failed, *self._carried, *(row for row in self._settled if not self._found[row])}
        results = decode_results(self._values)
        for row in absent:
            results[row] = None
        self._made.columns = self._shape.columns_of(results, self._failed, absent)
        if self._earlier:
            _carry(self._made, self._carried, *self._earlier)
        return self._made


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
