"""Run a builder that reads its own earlier rows: in order, and one row at a time."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tablevault.builders.references.source import GrowingColumn
from tablevault.engine import checkpoint
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.run import BuilderRun
from tablevault.engine.steps.arguments import Arguments
from tablevault.engine.steps.classify import RowSorter, SortedRows
from tablevault.engine.turns import claim
from tablevault.provenance.verdicts import Verdicts, placed
from tablevault.store.building import Made
from tablevault.store.calls import Origins
from tablevault.values import tagged
from tablevault.values.column import positions
from tablevault.values.plain import NOT_MADE, Artifact, Failure


def run_sequential(run: BuilderRun, verdicts: Verdicts) -> Made:
    if run.step.setup and run.builder.spec.remote(run.step.setup):
        message = "a builder that reads its own earlier rows cannot send them off together"
        raise run.builder.file.error(message, "provider_batch")
    if run.builder.spec.keep_answers:
        message = "a builder that reads its own earlier rows cannot keep them"
        raise run.builder.file.error(message, "keep_answers")
    while not claim(run, None, run.records.pool_size(run.pool)):  # its keys are known only row by row
        pass
    return _Sequence(run, verdicts).make()


class _Sequence:
    def __init__(self, run: BuilderRun, verdicts: Verdicts) -> None:
        builder = run.builder
        self._run, self._verdicts = run, verdicts
        self._own = run.instance.source(builder.columns, builder.artifact_columns)
        self._own.growing = {name: GrowingColumn("") for name in builder.columns}
        self._resolver = run.resolver(run.step, self._own)
        chosen = run.chosen_rows()  # each needs all the rows before it
        self._total = run.info.rows if chosen is None else int(chosen.max(initial=-1)) + 1
        self._sorter = RowSorter(run, self._own, positions(self._total))
        self._cases = defaultdict(list)
        for correction, row in placed(run.corrections, builder.columns, self._own):
            self._cases[row].append((correction, row))
        self._origins = Origins.none(run.info.rows)
        self._shared: dict[bytes, tuple[bytes, tuple[str, int] | None]] = {}
        """With a shared cache: the calls that this run has made, by key."""
        self._dispatcher = Dispatcher(run.caller, run.step, run.info.rows, self._own.key)

    def make(self) -> Made:
        run, sorter, dispatcher = self._run, self._sorter, self._dispatcher
        with closing(dispatcher):
            if not run.mode.dry:
                run.progress.follow(lambda: sorter.tally(dispatcher).but(total=self._total))
                checkpoint.start_stream(run)
            for row in range(run.info.rows):
                self._add(row)
                run.control.raise_if_halted()
            dispatcher.seal()
        if run.mode.dry:
            run.progress.demands[run.builder.name] = sorter.estimate(None)
        grown = zip(self._own.growing.items(), dispatcher.shape.dtypes, strict=True)
        columns = {name: dtype.column(each.cells).but(failed=each.failed) for (name, each), dtype in grown}
        return sorter.made(columns, self._origins, None if run.mode.dry else dispatcher)

    def _add(self, row: int) -> None:
        run, names = self._run, self._run.builder.columns
        arguments = Arguments(run.builder, self._resolver, np.array([row], np.int64))
        if row in self._cases:
            uses = [use for _, use in self._sorter.uses | dict.fromkeys(arguments.uses)]
            run.check_verdicts(run.step, uses, self._own, self._cases[row], self._verdicts)
        corrected = {name: cells[row] for name in names if row in (cells := self._verdicts.cells[name])}
        sorted_row = self._sorter.sort(arguments, [0] if len(corrected) == len(names) else [])
        values, origin, failure = self._fill(row, arguments, sorted_row)
        if origin:
            self._origins.point(row, *origin)
        if not failure and not run.mode.dry:
            checkpoint.stream_row(run, row, values, origin)
        for name, value in zip(names, values, strict=True):
            value = corrected.get(name, value)
            if type(value) is Artifact:
                folder = run.workspace.view(value.checksum)
                run.workspace.place({value.name: value.checksum}, folder)
                value = replace(value, folder=str(folder))
            self._own.growing[name].cells.append(value)
            if failure and name not in corrected:
                self._own.growing[name].failed[row] = failure

    def _fill(
        self, row: int, arguments: Arguments, one: SortedRows
    ) -> tuple[list[Any], tuple[str, int] | None, Failure | None]:
        """A row's values, the call that made them, and why it has none."""
        run, dispatcher, blank = self._run, self._dispatcher, [None] * len(self._run.builder.columns)
        if one.carried and self._sorter.earlier:
            (columns, origins), then = self._sorter.earlier, one.carried[0]
            return [column.value(then) for column in columns], origins.at(then), columns[0].failed.get(then)
        if origin := one.origins.at(0):
            return self._cells(self._sorter.records.value(one.origins)), origin, None
        if not len(one.missing):
            if one.skipped and not run.mode.dry:
                dispatcher.fail_without_call({row: one.skipped[0]})
            return blank, None, one.failed.get(0)
        if run.mode.dry:
            return blank, None, NOT_MADE
        if shared := self._shared.get(key := one.keys.tobytes()):
            self._sorter.counts.make -= 1
            self._sorter.counts.reuse += 1
            return self._cells(shared[0]), shared[1], None
        dispatcher.use(arguments)
        if (result := dispatcher.call_one(row, key)) is None:
            return blank, dispatcher.origin(row), dispatcher.faults.get(row, NOT_MADE)
        if run.builder.cache == "shared":
            self._shared[key] = result, dispatcher.origin(row)
        return self._cells(result), dispatcher.origin(row), None

    def _cells(self, recorded: bytes) -> list[Any]:
        result, convert = tagged.decode(recorded), self._run.builder.spec.result_converter()
        return self._dispatcher.shape.split(convert(result) if convert else result)
