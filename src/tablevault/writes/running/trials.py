"""Runs that commit no instance: previews and scores."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from tablevault.engine.control import HaltedRun
from tablevault.engine.execute import execute
from tablevault.engine.run import Mode, Run
from tablevault.errors import ArgumentError, ProcessError
from tablevault.provenance.actor import Actor
from tablevault.provenance.keys import check_sample, sample_of
from tablevault.store import disk, names
from tablevault.store.lookup import find_table, last_instance
from tablevault.store.records import Lock
from tablevault.store.unfinished import Options
from tablevault.values.column import Column, Frame, Rows, positions
from tablevault.writes.protocol import operate
from tablevault.writes.running.execution import supervised
from tablevault.writes.running.jobs import Request, make_job, open_run
from tablevault.writes.running.score import Score, compared, score_of
from tablevault.writes.running.truth import Gold, Truth, gold_truth, verdict_truth


@contextmanager
def _trial(actor: Actor, kind: str, request: Request, mode: Mode) -> Iterator[Run]:
    """Run some rows. Their calls are recorded and billed like any others."""
    with (
        operate(actor, kind, None, table=request.table, **request.options.to_dict()) as operation,
        ExitStack() as cleanup,
    ):
        operation.update(version=names.check_version(request.version))
        table = operation.lock_table(request.table, lambda table: [Lock(table.id, kind, exclusive=False)])
        if table.has_side_effects:
            raise ArgumentError(
                f'"{table.name}" has side effects, so a {kind} would change the world outside; execute it'
            )
        job = make_job(actor, request, table)
        run = open_run(actor, job, operation.workspace, operation, cleanup, mode)
        try:
            with supervised(actor, operation, run):
                execute(run)
        except HaltedRun:
            error = run.control.error or ProcessError(f"the {kind} was halted; its finished calls are kept")
            raise error from error.__cause__
        yield run
        with operation.commit():
            pass
        actor.announce(operation.info)


def preview(
    actor: Actor,
    name: str,
    version: str,
    rows: int,
    sample: int | None,
    seed: int,
    options: Options,
) -> Frame:
    if type(rows) is not int or rows < 1:
        raise ArgumentError(f"rows must be a whole number from 1 up, not {rows!r}")
    check_sample(sample, seed)
    chosen: list[Rows] = []

    def first(run: Run) -> Rows:
        if not chosen:
            own = run.instance.source()
            chosen.append(
                positions(min(rows, own.length)) if sample is None else sample_of(own, sample, seed)
            )
        return chosen[0]

    with _trial(actor, "preview", Request(name, version, options), Mode(choose_rows=first)) as run:
        columns = {info.name: run.workspace.column(info).take(first(run)) for info in run.info.schema}
        return Frame({name: _copied_out(run, column) for name, column in columns.items()}, len(first(run)))


def _copied_out(run: Run, column: Column) -> Column:
    """A preview's artifacts belong to no instance, so they go to the system's temporary folder."""
    if not column.artifacts:
        return column
    folder = Path(tempfile.mkdtemp(prefix="tablevault-preview-"))
    for name, checksum in column.artifacts.items():
        disk.write(folder / name, Path(run.workspace.objects.find(checksum)).read_bytes(), durable=False)
    return replace(column, folder=str(folder))


def score(
    actor: Actor,
    name: str,
    version: str,
    options: Options,
    *,
    gold: Gold,
    sample: int | None,
    seed: int,
    against: str | None,
) -> Score:
    """Run the rows that have a truth, as if there were no corrections."""
    check_sample(sample, seed)

    def one(version: str, options: Options) -> tuple[Score, float]:
        """Its score, and what that cost just now."""
        found: list[Truth] = []

        def truth(run: Run) -> Truth:
            if not found:
                found.append(
                    verdict_truth(run, sample, seed) if gold is None else gold_truth(run, gold, sample, seed)
                )
            return found[0]

        mode = Mode(choose_rows=lambda run: truth(run).rows, ignores_corrections=True)
        request = Request(name, version, options.but(on_error="continue"))
        with _trial(actor, "score", request, mode) as run:
            result = score_of(run, truth(run), is_gold=gold is not None)
        if run.job.from_draft and last_instance(actor.store, run.table, version):
            note = f'The figures of "{version}" are those of its draft, and not of its committed instance'
            result = replace(result, notes=(*result.notes, note))
        return result, run.caller.budget.spent

    if against is None:
        return one(version, options)[0]
    if against == version:
        raise ArgumentError(f'against names the version that is being scored, "{version}"; name another')
    make_job(actor, Request(name, against), find_table(actor.store, name))  # a slip in its name costs nothing
    result, spent = one(version, options)
    left = None if options.max_cost is None else max(0.0, options.max_cost - spent)
    return compared(result, one(against, options.but(max_cost=left))[0])
