"""Runs that commit no instance: plans, previews and scores."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from tablevault.cells.rows import rows_with_keys
from tablevault.engine.control import HaltedRun
from tablevault.engine.execute import execute
from tablevault.engine.host import Host
from tablevault.engine.plan import Plan, plan_of
from tablevault.engine.run import Mode, Run
from tablevault.errors import ArgumentError, ProcessError
from tablevault.operations.actor import Actor
from tablevault.operations.protocol import operate
from tablevault.operations.running.execution import supervised
from tablevault.operations.running.jobs import Request, make_job, open_run
from tablevault.operations.running.scoring import Score as Score
from tablevault.operations.running.scoring import corrections_to_score, score_of
from tablevault.store import calls, disk, names
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_table
from tablevault.store.records import Lock
from tablevault.store.store import writing
from tablevault.store.unfinished import Options
from tablevault.store.workspace import Workspace
from tablevault.values.column import Column, Frame, Rows, positions


def plan(
    actor: Actor, host: Host, name: str, version: str, stale_above: Callable[[Instance], list[str]]
) -> Plan:
    """Takes no lock and writes nothing, unless the index builder turns out to cost money."""
    store = actor.store
    job = make_job(actor, Request(name, version), table := find_table(store, name))
    with writing(), tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        workspace = Workspace(store.layout, Path(folder).resolve())
        workspace.create()
        run = open_run(actor, host, job, workspace, None, cleanup, Mode(dry=True))
        index = run.steps[0].builder
        if table.has_side_effects and not index.is_free:
            raise ArgumentError(
                f'"{table.name}" has side effects, and a plan would run its index builder {index.name}'
            )
        try:
            execute(run)
        except HaltedRun:
            raise run.control.error or ProcessError("the plan was halted") from None
        finally:
            _keep_spend(actor, run)
        return replace(
            plan_of(run), stale_sources=tuple(stale_above(Instance(store.layout, table, run.info)))
        )


def _keep_spend(actor: Actor, run: Run) -> None:
    """The ledger misses no call that cost money, and a cached index builder is not paid for twice."""
    run.workspace.seal_all(actor.store.catalog)
    worth = [each for each in run.workspace.sealed.values() if each.cost or each.unpriced or each.reusable]
    if not worth:
        return
    with operate(actor, "plan", None, table=run.job.table) as operation:
        for info in worth:
            table = calls.read_segment(run.workspace.segment_path(info.id))
            for checksum in {each for listed in table["objects"].drop_null().to_pylist() for each in listed}:
                operation.workspace.objects.put_file(run.workspace.objects.path(checksum))
            operation.workspace.write_segment(info.but(operation=operation.id), table)
        with operation.commit(table_id=run.table.id, version=run.job.version):
            pass


@contextmanager
def _trial(actor: Actor, host: Host, kind: str, request: Request, mode: Mode) -> Iterator[Run]:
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
        run = open_run(actor, host, job, operation.workspace, operation, cleanup, mode)
        if mode.ignores_corrections:
            corrections_to_score(run)  # raises before any call if there are none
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


def preview(actor: Actor, host: Host, name: str, version: str, rows: int, options: Options) -> Frame:
    if type(rows) is not int or rows < 1:
        raise ArgumentError(f"rows must be a whole number from 1 up, not {rows!r}")

    def first(run: Run) -> Rows:
        return positions(min(rows, run.info.rows))

    with _trial(actor, host, "preview", Request(name, version, options), Mode(choose_rows=first)) as run:
        columns = {
            info.name: run.workspace.read_column(info, placed=False).column.take(first(run))
            for info in run.info.schema
        }
        return Frame({name: _copied_out(run, column) for name, column in columns.items()}, len(first(run)))


def _copied_out(run: Run, column: Column) -> Column:
    """A preview's artifacts belong to no instance, so they go to the system's temporary folder."""
    if not column.artifacts:
        return column
    folder = Path(tempfile.mkdtemp(prefix="tablevault-preview-"))
    for name, checksum in column.artifacts.items():
        disk.write(folder / name, Path(run.workspace.objects.path(checksum)).read_bytes(), durable=False)
    return replace(column, folder=str(folder))


def score(actor: Actor, host: Host, name: str, version: str, options: Options) -> Score:
    """Run the corrected rows as if there were no corrections."""

    def corrected_rows(run: Run) -> Rows:
        rows = rows_with_keys(run.instance.source(), [each.key for each in corrections_to_score(run)])
        return np.unique(rows[rows >= 0])

    request = Request(name, version, options.but(on_error="continue"))
    with _trial(
        actor, host, "score", request, Mode(choose_rows=corrected_rows, ignores_corrections=True)
    ) as run:
        result = score_of(run)
    return result
