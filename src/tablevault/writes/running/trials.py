"""Runs that commit no instance: previews and scores."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd

from tablevault.engine.control import HaltedRun
from tablevault.engine.run import Mode, Run
from tablevault.errors import ArgumentError, ProcessError
from tablevault.provenance.actor import Actor
from tablevault.provenance.keys import check_sample, sample_of
from tablevault.store import disk, names
from tablevault.store.lookup import find_table, last_instance, version_meant
from tablevault.store.records import Lock
from tablevault.store.unfinished import Job, Options
from tablevault.values import convert
from tablevault.values.column import Column, Frame, Rows, positions
from tablevault.values.file_names import escaped
from tablevault.values.records import Mutable
from tablevault.writes.protocol import Writes, operate
from tablevault.writes.running.execution import execute_supervised
from tablevault.writes.running.jobs import Request, make_job, make_options, open_run
from tablevault.writes.running.score import Score, compared, score_of
from tablevault.writes.running.truth import Truth


class Trials(Writes):
    def preview(
        self,
        table_name: str,
        version: str | None = None,
        *,
        rows: int = 5,
        sample: int | None = None,
        seed: int = 0,
        on_error: str = "fail",
        max_cost: float | None = None,
    ) -> pd.DataFrame:
        """Compute the first `rows`, or else `sample` rows of the seeded sample, in its order.

        It commits no instance, and an execution reuses its calls.
        """
        version = version_meant(self._store, table_name, version)
        options = make_options(on_error=on_error, max_cost=max_cost)
        runs = TrialRuns(self._actor, table_name, options, "preview")
        if type(rows) is not int or rows < 1:
            raise ArgumentError(f"rows must be a whole number from 1 up, not {rows!r}")
        check_sample(sample, seed)
        chosen: Rows | None = None

        def first(run: Run) -> Rows:
            nonlocal chosen
            if chosen is None:
                own = run.instance.source()
                chosen = positions(min(rows, own.length)) if sample is None else sample_of(own, sample, seed)
            return chosen

        with runs.run(version, Mode(choose_rows=first)) as run:
            columns = {info.name: run.workspace.column(info).take(first(run)) for info in run.info.schema}
            columns = {name: _copied_out(run, column) for name, column in columns.items()}
        return convert.to_pandas(Frame(columns, len(first(run))))

    def score(
        self,
        table_name: str,
        version: str | None = None,
        *,
        gold: str | Mapping[str, str] | None = None,
        sample: int | None = None,
        seed: int = 0,
        against: str | None = None,
        max_cost: float | None = None,
    ) -> Score:
        """Measure a draft's or version's own answers, by default the current version's.

        `gold` is a reference to each row's right value, or a dict of them by column. Without it, the truth
        is the corrections and confirmations. `sample` takes that many rows of the seeded sample, and
        `against` compares with another version on the same rows. It pays only for the rows that it scores,
        commits no instance, and its calls are reused like any others.
        """
        version = version_meant(self._store, table_name, version)
        runs = TrialRuns(self._actor, table_name, make_options(on_error="continue", max_cost=max_cost))
        check_sample(sample, seed)
        if against == version:
            raise ArgumentError(f'against names the version that is being scored, "{version}"; name another')
        if against is not None:  # checked now, so that a slip in its name costs nothing
            make_job(self._actor, Request(table_name, against), find_table(self._store, table_name))
        result = runs.score(version, Truth(gold, sample, seed))
        return result if against is None else compared(result, runs.score(against, Truth(gold, sample, seed)))


class TrialRuns(Mutable):
    """Runs of some of a table's rows, under one cap. Their calls are recorded and billed like any others."""

    actor: Actor
    table: str
    options: Options
    kind: str = "score"
    computed: int = 0

    @contextmanager
    def run(self, version: str, mode: Mode, job: Job | None = None) -> Iterator[Run]:
        """With an earlier run's `job`, it reads the vault as that run did."""
        actor, kind, options = self.actor, self.kind, self.options
        logged = {"table": self.table, **options.to_dict()}
        with operate(actor, kind, None, **logged) as operation, ExitStack() as cleanup:
            operation.update(version=names.check_version(version))
            table = operation.lock_table(self.table, lambda table: [Lock(table.id, kind, exclusive=False)])
            if table.has_side_effects:
                risk = f"a {kind} would change the world outside"
                raise ArgumentError(f'"{table.name}" has side effects, so {risk}; execute it')
            job = (job or make_job(actor, Request(self.table, version), table)).but(options=options)
            run = open_run(actor, job, operation.workspace, operation, cleanup, mode)
            try:
                execute_supervised(actor, operation, run)
            except HaltedRun:
                halted = ProcessError(f"the {kind} was halted; its finished calls are kept")
                error = run.control.error or halted
                raise error from error.__cause__
            self.computed += run.progress.tally().computed
            if options.max_cost is not None:
                self.options = options.but(max_cost=max(0.0, options.max_cost - run.caller.budget.spent))
            yield run
            with operation.commit():
                pass
            actor.announce(operation.info)

    def score(self, version: str, truth: Truth, job: Job | None = None) -> Score:
        """Run the rows that have a truth, as if there were no corrections."""
        with self.run(version, Mode(choose_rows=truth.find, ignores_corrections=True), job) as run:
            truth.find(run)
            if run.job.from_draft and last_instance(self.actor.store, run.table, version):
                note = f'The figures of "{version}" are those of its draft, and not of its committed instance'
                truth.notes.append(note)
            return score_of(run, truth)


def _copied_out(run: Run, column: Column) -> Column:
    """A preview's artifacts belong to no instance, so they go to the system's temporary folder."""
    if not column.artifacts:
        return column
    folder = Path(tempfile.mkdtemp(prefix="tablevault-preview-"))
    for name, checksum in column.artifacts.items():
        data = Path(run.workspace.objects.find(checksum)).read_bytes()
        disk.write(folder / escaped(name), data, durable=False)
    return column.but(folder=str(folder))
