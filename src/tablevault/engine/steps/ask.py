"""Ask for the rows that are missing a call."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.attempt import Fault
from tablevault.builders.builder import Builder
from tablevault.builders.references.resolved import CallPlace
from tablevault.engine import checkpoint
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.calls.provider_batches import BatchWork
from tablevault.engine.calls.recorder import Recorder, Task, row_keys
from tablevault.engine.plan import even_sample
from tablevault.engine.run import BuilderRun, Demand, Run
from tablevault.engine.steps.arguments import Arguments, key_bytes
from tablevault.engine.steps.classify import RowSorter, SortedRows
from tablevault.engine.steps.unchanged_rows import block_hashes, unchanged_rows
from tablevault.engine.turns import claim
from tablevault.formats.documents.files import is_plain_text
from tablevault.formats.incoming import FORMULA_FAILURES
from tablevault.provenance.verdicts import Verdicts
from tablevault.store.calls import Keys, index_in, key_array, read_segment
from tablevault.store.marks import Mark
from tablevault.store.records import Tally
from tablevault.values.column import CHUNK, Rows, chunks, positions
from tablevault.values.plain import NOT_MADE, Failure

_SAMPLE = 64


class Asking:
    """The plain way to fill the missing rows: a call for each. A cascade is another."""

    def __init__(self, run: BuilderRun, verdicts: Verdicts) -> None:
        """Sorts the rows. It waits for any other run that is making their calls, and claims the rest."""
        self.run, self.verdicts = run, verdicts
        builder, own = run.builder, run.instance.source()
        self.arguments = Arguments(builder, run.resolver(run.step, own), positions(run.info.rows))
        corrected = verdicts.fully_corrected_rows(builder.columns)
        self.hashes = block_hashes(run, self.arguments)
        while True:
            pool_size = run.records.pool_size(run.pool)
            self.unchanged = unchanged_rows(run, self.arguments, verdicts, self.hashes)
            self.sorter = RowSorter(run, own, run.chosen_rows())
            self.rows = self.sorter.sort(self.arguments, corrected, self.unchanged)
            # A cascade learns only round by round which of the rows it will ask.
            claimed = None if builder.cascade and run.mode.is_execution else self.rows.call_keys
            if not len(self.rows.calls) or claim(run, claimed, pool_size):
                break
        self.values: dict[int, Any] = {}
        """The results of the rows that it filled with no call."""
        self.marks: dict[int, Mark] = {}
        self.facts: dict[str, Any] = {}
        """For the builder's description."""

    def rounds(self) -> Iterator[SortedRows]:
        """The rows to call for, at least once. Each round's answers are in before the next is chosen."""
        yield self.rows

    def planned(self, demand: Demand) -> Demand:
        """For a plan. `demand` counts a call for each missing row."""
        return demand

    def ask(self) -> Dispatcher | None:
        """Add the answers to the classified rows. Gives the last round's dispatcher. A plan only counts."""
        run, rows, arguments = self.run, self.rows, self.arguments
        if run.mode.dry:
            run.progress.demands[run.builder.name] = self.planned(self.sorter.estimate(arguments))
            rows.failed |= dict.fromkeys(rows.missing.tolist(), NOT_MADE)
            return None
        if len(rows.calls):
            checkpoint.save_rows(run, rows, arguments.blank, self.verdicts)
        done: list[Dispatcher] = []
        for asked in self.rounds():
            own = run.instance.source()
            with closing(Dispatcher(run.caller, run.step, run.info.rows, row_keys(own))) as dispatcher:
                run.progress.follow(partial(self.sorter.tally, *done, dispatcher))
                dispatcher.fail_without_call({} if done else rows.skipped)
                dispatcher.use(arguments)
                _call(run, dispatcher, asked.call_keys, asked.calls)
                dispatcher.seal()
            run.control.raise_if_halted()
            _add_answers(asked, dispatcher)
            if asked is not rows:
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


def _call(run: BuilderRun, dispatcher: Dispatcher, keys: Keys, calls: Rows) -> None:
    builder = run.builder
    assert run.step.setup is not None
    run.step.setup.sample = lambda: list(even_sample(dispatcher.arguments, calls, _SAMPLE))
    # A preview or a score is for someone who is waiting, so its few calls are made directly.
    if not run.mode.choose_rows and (remote := builder.spec.remote(run.step.setup)):
        BatchWork(dispatcher, dict(zip(key_bytes(keys), calls.tolist(), strict=True))).hand_over(remote)
    elif builder.return_type == "batch" and len(calls):
        size = builder.spec.rows_per_call()
        starts = range(0, len(calls), size)
        batches = (slice(start, start + size) for start in starts)
        dispatcher.work(((calls[at].tolist(), key_bytes(keys[at]), None) for at in batches), len(starts))
    elif len(calls):
        # Threads that wait for no parser only take the interpreter from each other, at each system call.
        if (is_plain := _plain_documents(builder, dispatcher.arguments, calls)) is not None:
            dispatcher.work(_row_tasks(dispatcher, keys[is_plain], calls[is_plain]), 1)
            keys, calls = keys[~is_plain], calls[~is_plain]
        if len(calls):
            dispatcher.work(_row_tasks(dispatcher, keys, calls), len(calls))


def _plain_documents(builder: Builder, arguments: Arguments, calls: Rows) -> NDArray[np.bool_] | None:
    """Which calls of a built-in reader of documents are for plain text. None if there are none."""
    code, documents = builder.code, arguments.resolved.get("document")
    if not (code and code.threads and documents and documents.has_paths) or builder.spec.nthreads:
        return None
    names = documents.values(calls, CallPlace(lambda artifact: artifact.name))
    is_plain = np.array([type(name) is str and is_plain_text(name) for name in names], bool)
    return is_plain if is_plain.any() else None


def _row_tasks(dispatcher: Dispatcher, keys: Keys, calls: Rows) -> Iterator[Task]:
    def block(start: int) -> Iterator[Task]:
        rows, arguments = calls[start : start + CHUNK], dispatcher.arguments
        # Arguments with paths in them are made when the call has its folder.
        ready = [None] * len(rows) if arguments.has_paths else arguments.each(rows, dispatcher.delivery())
        return zip(zip(rows.tolist()), zip(key_bytes(keys[start : start + CHUNK])), ready, strict=True)

    return chain.from_iterable(map(block, range(0, len(calls), CHUNK)))


def fail_cells(run: BuilderRun, failed: Mapping[int, Failure]) -> None:
    """Count cells that failed outside a call, and apply `on_error` to the first that this run caused."""
    run.progress.add(Tally(failed=len(failed)))
    formulas = FORMULA_FAILURES.values()
    if own := [row for row, why in failed.items() if not why.is_inherited and why not in formulas]:
        recorder = Recorder(run.caller, run.builder, 0, run.instance.source().key)
        recorder.fail([min(own)], Fault(failed[min(own)].cause))
    run.control.raise_if_halted()
