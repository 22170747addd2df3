"""Run a builder that makes one call for each row, or for each batch of rows."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.references.resolved import Delivery
from tablevault.engine import checkpoint
from tablevault.engine.calls.dispatch import Dispatcher, Task
from tablevault.engine.calls.provider_batches import cancel_earlier_batches, run_in_batches
from tablevault.engine.cascade.running import CascadeRun, Predicted
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import AppliedCorrections
from tablevault.engine.instance import Made
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments, key_bytes
from tablevault.engine.steps.cautions import warn_of_prompts
from tablevault.engine.steps.results import stored_columns, whole_columns
from tablevault.engine.steps.reuse import Keys, index_in, key_array
from tablevault.engine.steps.sorting import RowSorter, SortedRows, fail_skipped
from tablevault.engine.steps.unchanged_rows import block_hashes, put_block_hashes, unchanged_rows
from tablevault.engine.turns import Turn
from tablevault.formats.documents.files import is_plain_text
from tablevault.store.calls import read_segment
from tablevault.store.origins import Origins
from tablevault.values.column import CHUNK, Column, Rows, chunks, positions
from tablevault.values.failure import NOT_MADE


def run_rowwise(run: Run, step: Step, applied: AppliedCorrections) -> Made:
    builder, own = step.builder, run.instance.source()
    if run.mode.is_execution and step.setup and not builder.spec.remote(step.setup):
        cancel_earlier_batches(run.caller, step, run.progress)
    arguments = Arguments(step, run.resolver(step, own), positions(run.info.rows))
    corrected = applied.fully_corrected_rows(builder.columns)
    hashes = [] if builder.cascade else block_hashes(run, step, arguments)
    has_rounds = builder.cascade is not None and run.mode.is_execution
    while True:
        turn, unchanged = Turn(run, step), unchanged_rows(run, step, arguments, applied, hashes)
        sorter = RowSorter(run, step, own, run.mode.choose_rows(run) if run.mode.choose_rows else None)
        rows = sorter.sort(arguments, corrected, unchanged)
        if not len(rows.calls) or turn.take(None if has_rounds else rows.call_keys):
            break
    cascade = builder.cascade and CascadeRun(run, step, builder.cascade, arguments, sorter, rows, applied)
    if cascade and not has_rounds:
        cascade.take_standing()
    has_calls = len(rows.calls) or any(why.is_pending for why in rows.skipped.values())
    cautions = warn_of_prompts(run, step, arguments) if has_calls else []
    dispatcher = None
    if run.mode.dry:
        sorter.estimate(arguments, cautions)
        if cascade:
            run.progress.demands[builder.name] = cascade.with_range(run.progress.demands[builder.name])
        rows.failed |= dict.fromkeys(rows.missing.tolist(), NOT_MADE)
    else:
        if len(rows.calls):
            checkpoint.save_rows(
                run, builder, rows.origins, (rows.missing, rows.keys), rows.failed, arguments.blank, applied
            )
        dispatcher = _ask(
            run, step, arguments, sorter, rows, cascade.rounds() if cascade and has_rounds else None
        )
    has_files = builder.artifact_columns or sorter.records.has_files or (dispatcher and dispatcher.has_files)
    origins, failed, carried = rows.origins, rows.failed, rows.carried
    del rows  # its keys are as large as all that is still needed
    predicted = cascade.predicted if cascade else Predicted()
    if has_files or carried or cascade:
        columns = whole_columns(run, step, origins, failed, predicted.values)
        if carried and sorter.earlier and run.previous:
            origins = _carry(columns, origins, carried, *sorter.earlier)
            before = run.previous.predictions(builder.columns[0])
            predicted.marks |= {row: before[then] for row, then in carried.items() if then in before}
        made = sorter.made(columns, origins, dispatcher)
    else:
        made = sorter.made(stored_columns(run, step, origins, failed, unchanged), origins, dispatcher)
    made.marks, made.cascade = {builder.columns[0]: predicted.marks}, cascade.info if cascade else None
    made.repeatable &= not carried
    made.blocks = put_block_hashes(run, hashes) if made.repeatable else None
    return made


def _ask(
    run: Run,
    step: Step,
    arguments: Arguments,
    sorter: RowSorter,
    rows: SortedRows,
    rounds: Iterator[Rows] | None,
) -> Dispatcher:
    """Make the missing calls, or each round's, and add the answers to `rows`. Gives the last dispatcher."""
    done: list[Dispatcher] = []
    for asked in [rows] if rounds is None else map(rows.only, rounds):
        own = run.instance.source()
        with closing(Dispatcher(run.caller, step, run.info.rows, arguments.of, own.key)) as dispatcher:
            run.progress.follow(partial(sorter.tally, *done, dispatcher))
            fail_skipped(dispatcher, arguments.rows, {} if done else rows.skipped)
            _call(run, step, dispatcher, arguments, asked.call_keys, asked.calls)
            run.workspace.seal(dispatcher.journal)
        if run.control.reason:
            raise HaltedRun
        _add_answers(asked, dispatcher)
        if rounds is not None:
            _add_collected(run, rows, dispatcher)
        done.append(dispatcher)
    return done[-1]


def _add_collected(run: Run, rows: SortedRows, dispatcher: Dispatcher) -> None:
    """A provider's batch from an earlier run may have answered rows that this round did not ask."""
    name = dispatcher.journal.info.id
    if name in run.workspace.sealed:
        calls = read_segment(run.workspace.segment_path(name), ["key", "error"])
        answered = np.flatnonzero(calls["error"].is_null().to_numpy())
        places = index_in(key_array(rows.keys), calls["key"].take(answered).combine_chunks())
        is_new = (places >= 0) & (rows.origins.segment[rows.missing] < 0)
        rows.origins.point(rows.missing[is_new], name, answered[places[is_new]])


def _add_answers(rows: SortedRows, dispatcher: Dispatcher) -> None:
    """Give the missing rows the records, or the failures, of the calls just made."""
    missing, leaders = rows.missing, rows.leaders
    if dispatcher.faults:
        lost = np.isin(leaders, list(dispatcher.faults))
        causes = (dispatcher.faults[leader] for leader in leaders[lost].tolist())
        rows.failed.update(zip(missing[lost].tolist(), causes, strict=True))
    for these, theirs in zip(chunks(missing), chunks(leaders), strict=True):
        numbers = dispatcher.numbers[theirs]
        rows.origins.point(these[numbers >= 0], dispatcher.journal.info.id, numbers[numbers >= 0])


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
            dict(zip(key_bytes(keys), calls.tolist(), strict=True)),
        )
    elif builder.return_type == "batch" and len(calls):
        size = builder.spec.rows_per_call()
        batches = (slice(start, start + size) for start in range(0, len(calls), size))
        dispatcher.work(
            ((calls[at].tolist(), key_bytes(keys[at]), None) for at in batches), -(-len(calls) // size)
        )
    elif len(calls):
        # Threads that wait for no parser only take the interpreter from each other, at each system call.
        if (is_plain := _plain_documents(step, arguments, calls)) is not None:
            dispatcher.work(_row_tasks(dispatcher, arguments, keys[is_plain], calls[is_plain]), 1)
            keys, calls = keys[~is_plain], calls[~is_plain]
        if len(calls):
            dispatcher.work(_row_tasks(dispatcher, arguments, keys, calls), len(calls))


def _plain_documents(step: Step, arguments: Arguments, calls: Rows) -> NDArray[np.bool_] | None:
    """Which calls of a built-in reader of documents are for plain text. None if there are none."""
    code, documents = step.builder.code, arguments.resolved.get("document")
    if not (code and code.threads and documents and documents.has_paths) or step.builder.spec.nthreads:
        return None
    names = documents.values(calls, Delivery(lambda artifact: artifact.name))
    is_plain = np.array([type(name) is str and is_plain_text(name) for name in names], bool)
    return is_plain if is_plain.any() else None


def _row_tasks(dispatcher: Dispatcher, arguments: Arguments, keys: Keys, calls: Rows) -> Iterator[Task]:
    def block(start: int) -> Iterator[Task]:
        rows = calls[start : start + CHUNK]
        # Arguments with paths in them are made when the call has its folder.
        ready = [None] * len(rows) if arguments.has_paths else arguments.each(rows, dispatcher.delivery())
        return zip(zip(rows.tolist()), zip(key_bytes(keys[start : start + CHUNK])), ready, strict=True)

    return chain.from_iterable(map(block, range(0, len(calls), CHUNK)))


def _carry(
    columns: dict[str, Column],
    origins: Origins,
    carried: dict[int, int],
    before: list[Column],
    earlier: Origins,
) -> Origins:
    """Rows that `keep_old` keeps, and whose sources are gone, keep their cells too."""
    then = np.array(list(carried.values()), np.int64)
    for (name, column), old in zip(columns.items(), (each.take(then) for each in before), strict=True):
        kept = column.with_cells(dict(zip(carried, old.values(), strict=True)))
        failed = {row: old.failed[at] for at, row in enumerate(carried) if at in old.failed}
        columns[name] = replace(kept, failed={**kept.failed, **failed})
    return origins.with_rows(np.array(list(carried), np.int64), earlier.take(then))
