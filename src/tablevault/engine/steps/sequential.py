"""Run a builder that reads its own earlier rows: in order, and one row at a time."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tablevault.builders.references.resolved import Delivery
from tablevault.builders.references.source import GrowingColumn
from tablevault.engine import checkpoint
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.control import HaltedRun
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.engine.steps.cautions import warn_of_prompts
from tablevault.engine.steps.classify import RowSorter, SortedRows, fail_skipped
from tablevault.engine.turns import Turn
from tablevault.provenance.verdicts import Verdicts, placed
from tablevault.store.building import Made
from tablevault.store.origins import Origins
from tablevault.store.records import Tally
from tablevault.values import tagged
from tablevault.values.column import positions
from tablevault.values.plain import NOT_MADE, Artifact, Failure


def run_sequential(run: Run, step: Step, verdicts: Verdicts) -> Made:
    if step.setup and step.builder.spec.remote(step.setup):
        raise step.builder.file.error(
            "a builder that reads its own earlier rows cannot send them off together", "provider_batch"
        )
    while not Turn(run, step).take(None):  # its keys are known only row by row
        pass
    sequence = _Sequence(run, step, verdicts)
    with closing(sequence.dispatcher):
        if not run.mode.dry:
            run.progress.follow(sequence.tally)
            checkpoint.start_stream(run, step.builder)
        for row in range(run.info.rows):
            sequence.add(row)
            if run.control.reason:
                raise HaltedRun
        run.workspace.seal(sequence.dispatcher.journal)
    return sequence.made()


class _Sequence:
    def __init__(self, run: Run, step: Step, verdicts: Verdicts) -> None:
        builder = self._builder = step.builder
        self._run, self._step, self._applied = run, step, verdicts
        self._own = run.instance.source(builder.columns, builder.artifact_columns)
        self._own.growing = {name: GrowingColumn("") for name in builder.columns}
        self._resolver = run.resolver(step, self._own)
        choose = run.mode.choose_rows
        # A chosen row needs all the rows before it.
        self._total = int(choose(run).max(initial=-1)) + 1 if choose else run.info.rows
        self._sorter = RowSorter(run, step, self._own, positions(self._total))
        self._cases = defaultdict(list)
        for correction, row in placed(run.corrections, builder.columns, self._own):
            self._cases[row].append((correction, row))
        self._origins = Origins.none(run.info.rows)
        self._shared: dict[bytes, tuple[bytes, tuple[str, int] | None]] = {}
        """With a shared cache: the calls that this run has made, by key."""
        self._arguments: Arguments | None = None
        self._cautions: list[str] | None = None
        self.dispatcher = Dispatcher(run.caller, step, run.info.rows, self._make_arguments, self._own.key)

    def _make_arguments(self, rows: Sequence[int], delivery: Delivery) -> dict[str, Any]:
        assert self._arguments is not None
        return self._arguments.of([0], delivery)

    def tally(self) -> Tally:
        return self._sorter.tally(self.dispatcher).but(total=self._total)

    def add(self, row: int) -> None:
        run, builder = self._run, self._builder
        arguments = self._arguments = Arguments(self._step, self._resolver, np.array([row], np.int64))
        if row in self._cases:
            self._sorter.note_uses(arguments.uses)
            run.check_verdicts(self._step, self._sorter.uses, self._own, self._cases[row], self._applied)
        corrected = {
            name: cells[row] for name in builder.columns if row in (cells := self._applied.cells[name])
        }
        sorted_row = self._sorter.sort(arguments, [0] if len(corrected) == len(builder.columns) else [])
        values, origin, failure = self._fill(row, arguments, sorted_row)
        if origin:
            self._origins.point(row, *origin)
        if not failure and not run.mode.dry:
            checkpoint.stream_row(run, row, values, origin)
        for name, value in zip(builder.columns, values, strict=True):
            value = corrected.get(name, value)
            if type(value) is Artifact:
                run.workspace.place(
                    {value.name: value.checksum}, folder := run.workspace.view(value.checksum)
                )
                value = replace(value, folder=str(folder))
            self._own.growing[name].cells.append(value)
            if failure and name not in corrected:
                self._own.growing[name].failed[row] = failure

    def _fill(
        self, row: int, arguments: Arguments, one: SortedRows
    ) -> tuple[list[Any], tuple[str, int] | None, Failure | None]:
        """A row's values, the call that made them, and why it has none."""
        dispatcher, blank = self.dispatcher, [None] * len(self._builder.columns)
        if one.carried and self._sorter.earlier:
            (columns, origins), then = self._sorter.earlier, one.carried[0]
            return [column.value(then) for column in columns], origins.at(then), columns[0].failed.get(then)
        if one.found[0]:
            return (
                self._cells(tagged.decode(self._sorter.records.value(one.origins))),
                one.origins.at(0),
                None,
            )
        if not len(one.missing):
            if not self._run.mode.dry:
                fail_skipped(dispatcher, arguments.rows, one.skipped)
            return blank, None, one.failed.get(0)
        if self._cautions is None:
            self._cautions = warn_of_prompts(self._run, self._step, arguments)
        if self._run.mode.dry:
            return blank, None, NOT_MADE
        result, origin = self._call(row, arguments, one.keys.tobytes())
        if result is None:
            return blank, origin, dispatcher.faults.get(row, NOT_MADE)
        return self._cells(tagged.decode(result)), origin, None

    def _cells(self, result: Any) -> list[Any]:
        convert = self._builder.spec.result_converter()
        return self.dispatcher.shape.split(convert(result) if convert else result)

    def _call(
        self, row: int, arguments: Arguments, key: bytes
    ) -> tuple[bytes | None, tuple[str, int] | None]:
        if key in self._shared:
            self._sorter.count_as_reused()
            return self._shared[key]
        dispatcher = self.dispatcher
        dispatcher.has_paths, dispatcher.last_result = arguments.has_paths, None
        dispatcher.work(iter([([row], [key], None)]), 1)
        if dispatcher.last_result is not None and self._builder.cache == "shared":
            self._shared[key] = dispatcher.last_result, dispatcher.origin(row)
        return dispatcher.last_result, dispatcher.origin(row)

    def made(self) -> Made:
        if is_dry := self._run.mode.dry:
            self._run.progress.demands[self._builder.name] = self._sorter.estimate(None, self._cautions or ())
        growing, dtypes = self._own.growing, self.dispatcher.shape.dtypes
        columns = {
            name: replace(dtype.column(grown.cells), failed=grown.failed)
            for (name, grown), dtype in zip(growing.items(), dtypes, strict=True)
        }
        return self._sorter.made(columns, self._origins, None if is_dry else self.dispatcher)
