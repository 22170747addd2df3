"""Run a builder that reads its own earlier rows: in order, and keyed row by row."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from tablevault.engine import checkpoint
from tablevault.engine.calls.attempt import Fault
from tablevault.engine.calls.dispatch import Dispatcher
from tablevault.engine.control import HaltedRun
from tablevault.engine.corrections import AppliedCorrections, judge, placed
from tablevault.engine.prepare import Step
from tablevault.engine.run import NOT_MADE, Demand, Made, Run
from tablevault.engine.steps.arguments import Arguments
from tablevault.engine.steps.estimate import estimate_calls
from tablevault.engine.steps.index import earlier_cells
from tablevault.references.resolve import Use
from tablevault.references.resolved import Delivery
from tablevault.references.source import GrowingColumn
from tablevault.store.calls import Origins
from tablevault.store.records import Tally
from tablevault.values import hashing, tagged
from tablevault.values.column import Column, positions
from tablevault.values.plain import Artifact, UnstorableError


def run_sequential(run: Run, step: Step, applied: AppliedCorrections) -> Made:
    if step.setup and step.builder.spec.remote(step.setup):
        raise step.builder.file.error(
            "a builder that reads its own earlier rows cannot send them off together", "provider_batch"
        )
    sequence = _Sequence(run, step, applied)
    with closing(sequence.dispatcher):
        if not run.dry:
            run.current = sequence.tally
            checkpoint.start_stream(run, step.builder)
        for row in range(run.info.rows):
            sequence.add(row)
            if run.control.reason:
                raise HaltedRun
        run.workspace.seal(sequence.dispatcher.journal)
    return sequence.made()


class _Sequence:
    def __init__(self, run: Run, step: Step, applied: AppliedCorrections) -> None:
        builder = self._builder = step.builder
        self._run, self._step, self._applied = run, step, applied
        self._own = run.own_source(builder.columns, builder.artifact_columns)
        self._own.growing = {name: GrowingColumn("") for name in builder.columns}
        self._resolver = run.resolver(step, self._own)
        self._records = run.records(builder)
        self._pool = builder.pool(run.table.id)
        self._chosen = set(range(int(run.choose_rows(run).max(initial=-1)) + 1)) if run.choose_rows else None
        self._cases = defaultdict(list)
        for correction, row in placed(run, builder.columns, self._own):
            self._cases[row].append((correction, row))
        self._origins = Origins.none(run.info.rows)
        self._uses: dict[tuple[str, Use], None] = {}
        self._seen: Counter[bytes] = Counter()
        self._shared: dict[bytes, tuple[bytes, tuple[str, int]]] = {}
        self._counts: Counter[str] = Counter()
        self._arguments: Arguments | None = None
        self.dispatcher = Dispatcher(run, step, run.info.rows, self._make_arguments, self._own.key)

    def _make_arguments(self, rows: Sequence[int], delivery: Delivery) -> dict[str, Any]:
        assert self._arguments is not None
        return self._arguments.of([0], delivery)

    def tally(self) -> Tally:
        now, counts = self.dispatcher.tally(), self._counts
        return now.but(
            computed=now.computed + counts["own"],
            reused=counts["reused"],
            failed=counts["failed"],
            total=self._run.info.rows if self._chosen is None else len(self._chosen),
            builder=self._builder.name,
        )

    def add(self, row: int) -> None:
        run, builder = self._run, self._builder
        arguments = self._arguments = Arguments(self._step, self._resolver, np.array([row], np.int64))
        self._uses.update(dict.fromkeys(arguments.uses))
        if row in self._cases:
            judge(run, builder, [use for _, use in self._uses], self._own, self._cases[row], self._applied)
        corrected = {
            name: cells[row] for name in builder.columns if row in (cells := self._applied.cells[name])
        }
        values, failure = self._values(row, arguments, is_settled=len(corrected) == len(builder.columns))
        self._counts["failed"] += bool(failure) and not str(failure).endswith(NOT_MADE)
        if not failure and not run.dry:
            checkpoint.stream_row(run, row, values, self._origins.at(row))
        for name, value in zip(builder.columns, values, strict=True):
            value = corrected.get(name, value)
            if type(value) is Artifact:
                value = replace(value, folder=str(run.workspace.folder / "view" / value.checksum))
                run.workspace.place(
                    {value.name: value.checksum}, run.workspace.folder / "view" / value.checksum
                )
            self._own.growing[name].cells.append(value)
            if failure and name not in corrected:
                self._own.growing[name].failed[row] = failure

    def _values(self, row: int, arguments: Arguments, *, is_settled: bool) -> tuple[list[Any], str | None]:
        """A row's values, or why it has none."""
        dispatcher, blank = self.dispatcher, [None] * len(self._builder.columns)
        if problem := arguments.problems.get(0):
            if not problem.inherited and row in self._run.carried and self._earlier:
                return self._carried(row)
            if not problem.inherited and not is_settled and not self._run.dry:
                dispatcher.fail([row], Fault(problem.message))
            self._counts["waiting"] += problem.message.endswith(NOT_MADE) and not is_settled
            return blank, None if is_settled else problem.message
        key = self._key(arguments)
        if found := self._recorded(key):
            try:
                values = dispatcher.shape.split(tagged.decode(found[0]))
            except UnstorableError:
                pass
            else:
                self._counts["own" if found[2] else "reused"] += 1
                self._point(row, *found[1])
                return values, None
        if is_settled:
            return blank, None
        if self._run.dry or (self._chosen is not None and row not in self._chosen):
            self._counts["make"] += 1
            return blank, NOT_MADE
        dispatcher.has_paths, dispatcher.last_result = arguments.has_paths, None
        dispatcher.work(iter([([row], [key], None)]), 1)
        origin = (dispatcher.journal.info.id, int(dispatcher.numbers[row]))
        if origin[1] >= 0:
            self._point(row, *origin)
        if dispatcher.last_result is None:
            return blank, dispatcher.faults.get(row, NOT_MADE)
        if self._builder.cache == "shared":
            self._shared[key] = dispatcher.last_result, origin
        return dispatcher.shape.split(tagged.decode(dispatcher.last_result)), None

    @cached_property
    def _earlier(self) -> tuple[list[Column], Origins] | None:
        return earlier_cells(self._run, self._builder)

    def _carried(self, row: int) -> tuple[list[Any], str | None]:
        assert self._earlier is not None
        (columns, origins), then = self._earlier, self._run.carried[row]
        if origin := origins.at(then):
            self._point(row, *origin)
        return [column.value(then) for column in columns], columns[0].failed.get(then)

    def _key(self, arguments: Arguments) -> bytes:
        is_shared = self._builder.cache == "shared"
        key = arguments.keys(self._pool, None if is_shared else self._own).tobytes()
        if is_shared or self._own.primary_key:
            return key
        place = self._seen[key]
        self._seen[key] += 1
        return hashing.digest_each([(key, place)]).tobytes() if place else key

    def _recorded(self, key: bytes) -> tuple[bytes, tuple[str, int], bool] | None:
        if key in self._shared:
            return *self._shared[key], False
        records = self._records
        if (place := records.find_one(key)) < 0 or (origin := records.origins.at(place)) is None:
            return None
        return records.table["value"][place].as_py().encode(), origin, bool(records.own[place])

    def _point(self, row: int, segment: str, number: int) -> None:
        self._origins.segment[row], self._origins.number[row] = self._origins.index_of(segment), number

    def made(self) -> Made:
        run, builder, counts = self._run, self._builder, self._counts
        if run.dry:
            demand = Demand(counts["make"] + counts["waiting"], counts["reused"], counts["waiting"])
            run.demands[builder.name] = estimate_calls(run, self._step, None, positions(0), demand)
        columns = {
            name: replace(dtype.column(grown.cells), failed=grown.failed)
            for (name, grown), dtype in zip(
                self._own.growing.items(), self.dispatcher.shape.dtypes, strict=True
            )
        }
        edges = [run.edge(builder, *use) for use in self._uses]
        edges += [
            each.but(builder=builder.name) for each in (self._records.edges | self.dispatcher.edges).values()
        ]
        repeatable = self.dispatcher.repeatable and not self._records.used_the_vault
        return Made(columns, self._origins, edges, repeatable=repeatable)
