"""An execution from its locks to its commit: start it, and pause, resume or stop it from any process."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Literal

import msgspec

from tablevault.builders.context import CURRENT
from tablevault.engine import checkpoint
from tablevault.engine.calls.provider_batches import cancel_own_batches
from tablevault.engine.calls.recorder import AlikeFailuresError
from tablevault.engine.control import HaltedRun, catching_interrupts, watching
from tablevault.engine.execute import execute
from tablevault.engine.run import Run
from tablevault.errors import LockError, ProcessError, StorageError, TableVaultError, advising
from tablevault.provenance.actor import Actor
from tablevault.reads.processes import find_operation, wait_for
from tablevault.reads.staleness import Inspector, metadata_read
from tablevault.reads.unfinished import load_checkpoint, split_checkpoint
from tablevault.store import names, tables
from tablevault.store.building import InstanceBuilder
from tablevault.store.ending import ClaimedOperation, claim_if_idle, recover
from tablevault.store.opening import upgrade
from tablevault.store.records import UNFINISHED, InstanceInfo, OperationInfo, TableInfo, Tally
from tablevault.store.store import Transaction, storage_error, writing
from tablevault.store.unfinished import CLAIM_FILE, JOB_FILE, PROGRESS_FILE, Job
from tablevault.store.watching import ways_from_vault
from tablevault.values.keys import check_key
from tablevault.values.plain import UnstorableError
from tablevault.writes.checking import judge
from tablevault.writes.committing import committing_if_changed
from tablevault.writes.drafts import save_modules
from tablevault.writes.protocol import Operation, begin, draft_lock, operate, rolled_back_on_error, table_lock
from tablevault.writes.running.jobs import Request, is_drafted, make_job, open_run
from tablevault.writes.tables import new_table

_RESUMABLE = ("paused", "interrupted")


def start(actor: Actor, request: Request, process_id: str | None = None, *, background: bool = False) -> str:
    """Execute a request. Whatever can be checked is checked before this returns, even in the background."""
    if isinstance(process_id, str) and _is_resumable(actor, request, process_id):
        return resume(actor, process_id, request.options.max_cost, background=background)
    catalog, mode = actor.store.catalog, None if request.mode == "replace" else request.mode
    logged = request.options.to_dict() | {"description": request.description, "mode": mode}
    operation = begin(actor, request.kind, process_id, table=request.table, **logged)
    with rolled_back_on_error(operation), ExitStack() as cleanup:
        table = lock_version(operation, request)
        job = make_job(actor, request, table)
        replaced = filter(None, map(catalog.operation, operation.info.replaces))
        job = job.but(inherited=tuple(each.id for each in replaced if each.arguments.get("force_execute")))
        run = open_run(actor, job, operation.workspace, operation, cleanup)
        operation.update(arguments={**operation.info.arguments, "draft": job.from_draft})
        with actor.store.transaction() as transaction:
            transaction.record(operation.current(), "started", actor.author)
            if table.has_side_effects:  # earlier instances will no longer describe what is outside the vault
                now = catalog.table(table.id) or table
                tables.save(transaction, operation.workspace, now.but(retired=catalog.last_sequence()))
        operation.workspace.save(JOB_FILE, job)
        kept = ExitStack()
        kept.callback(operation.release)
        kept.push(cleanup.pop_all())
    return _launch(actor, operation, run, kept, background=background)


def lock_version(operation: Operation, request: Request) -> TableInfo:
    """Lock the version that is to be executed, making its table first where the request allows."""
    catalog = operation.store.catalog
    operation.update(version=names.check_version(request.version))
    if request.new_table_id and catalog.table_named(names.check_table_name(request.table)) is None:
        table = new_table(operation, request.table, request.new_table_id)

        def make(transaction: Transaction) -> None:
            if catalog.table_named(table.name) is None:
                operation.update(made_table=True, table_id=table.id)
                tables.create(transaction, operation.workspace, table)
                catalog.put_operation(operation.info)
                catalog.add_locks(operation.id, [draft_lock(table, request.version)])

        operation.lock([], then=make)

    def replaces(holder: OperationInfo) -> bool:
        is_spared = request.kind == "refresh" and holder.arguments.get("draft")  # a refresh touches no draft
        return operation.is_on_same_draft(holder) and not is_spared

    return operation.lock_draft(
        request.table,
        request.version,
        lambda t: [table_lock(t)] if t.has_side_effects else [],
        replaces=replaces,
        waits_for=lambda holder: request.mode != "replace" and holder.kind in ("ingest", "refresh"),
    )


def _is_resumable(actor: Actor, request: Request, process_id: str) -> bool:
    recover(actor.store)
    found = actor.store.catalog.operation(names.check_name("process_id", process_id))
    table = actor.store.catalog.table_named(str(request.table))
    is_same = found and table and (found.table_id, found.version) == (table.id, request.version)
    return bool(is_same and found and found.status in _RESUMABLE)


def resume(actor: Actor, process_id: str, max_cost: float | None, *, background: bool = False) -> str:
    """Go on under the same id, with the builders, code and inputs that the operation began with."""
    store = actor.store
    recover(store)
    found = store.catalog.operation(process_id)
    liveness = store.claim(process_id, wait=5) if found and found.status in _RESUMABLE else None
    found = store.catalog.operation(process_id)
    if liveness is None or found is None or found.status not in _RESUMABLE:
        if liveness:
            liveness.release()
        state = "is running" if found is None or found.status == "running" else f"has {found.status}"
        raise ProcessError(f"operation {process_id} {state}; only a paused or interrupted one can be resumed")
    operation = Operation(store, found, liveness)
    with writing(), ExitStack() as cleanup:
        cleanup.callback(operation.release)  # a resume that cannot begin leaves the operation as it was
        job = load_job(operation)
        upgrade(store)
        if max_cost is not None:
            job = job.but(options=job.options.but(max_cost=max_cost))
            operation.update(arguments={**found.arguments, "max_cost": max_cost})
        run = open_run(actor, job, operation.workspace, operation, cleanup)
        run.control.is_resumed = True
        run.progress.add(Tally(cost=found.tally.cost, unpriced=found.tally.unpriced))
        operation.workspace.save(JOB_FILE, job)
        operation.workspace.discard(CLAIM_FILE)
        with store.transaction() as transaction:
            operation.update(status="running", error=None, request=None, decided_by=actor.author)
            transaction.record(operation.info, "resumed", actor.author)
        kept = cleanup.pop_all()
    return _launch(actor, operation, run, kept, background=background)


def resume_interrupted(actor: Actor) -> None:
    """Resume each in turn. If any fails, the first error is raised once all have had their turn."""
    errors = []
    for each in actor.store.catalog.unfinished():
        now = actor.store.catalog.operation(each.id)  # a parent that was resumed takes its children over
        if now and now.status == "interrupted":
            try:
                resume(actor, each.id, None)
            except TableVaultError as error:
                errors.append(error)
    if errors:
        raise errors[0]


def load_job(operation: ClaimedOperation) -> Job:
    operation.workspace.create()
    if (job := operation.workspace.load(JOB_FILE, Job)) is None:
        way_out = "stop it, and execute again"
        raise ProcessError(f"the work folder of {operation.id} is lost, so it cannot go on; {way_out}")
    return job


def _launch(actor: Actor, operation: Operation, run: Run, cleanup: ExitStack, *, background: bool) -> str:
    """Carry out the run, and then close `cleanup`, which releases the operation last."""
    shown_to = Actor(actor.store, actor.author) if background else actor  # a plain actor shows nothing

    def carry_out() -> None:
        with cleanup:
            try:
                _commit(operation, run, execute_supervised(shown_to, operation, run))
            except BaseException as error:
                if operation.has_ended:
                    raise
                raised = _end_early(operation, run, error)
                shown_to.announce(operation.info)
                if raised is error:
                    raise
                raise raised from raised.__cause__
            shown_to.announce(operation.info)

    if background:
        in_background(operation, carry_out)
    else:
        carry_out()
    return operation.id


def in_background(operation: Operation, work: Callable[[], None]) -> None:
    def quietly() -> None:
        with suppress(TableVaultError, KeyboardInterrupt):  # get_process has the outcome
            work()

    threading.Thread(target=quietly, name=f"tablevault-{operation.id}").start()


def execute_supervised(actor: Actor, operation: Operation, run: Run) -> InstanceInfo:
    """Execute a run, and meanwhile watch for requests and Ctrl-C, show progress, and flush the journal."""

    def report() -> None:
        tally = run.progress.tally()
        operation.workspace.save(PROGRESS_FILE, tally, durable=False)
        show(tally)

    duties = (0.0, run.control.check_requests), (0.2, report), (0.9, operation.workspace.sync)
    with actor.progress(run.job.table) as show:
        try:
            with catching_interrupts(run.control), watching(run.control, *duties):
                return execute(run)
        finally:
            operation.update(tally=run.progress.tally(), notes=run.info.notes)


def _end_early(operation: Operation, run: Run, error: BaseException) -> BaseException:
    """Give the operation the state that its early end calls for. Gives what its caller is to see."""
    control = run.control
    control.check_requests()
    reason = control.reason if isinstance(error, HaltedRun) else None
    error = (control.error or error) if reason else error
    if isinstance(error, OSError):
        error = storage_error(error)
    control.halt("interrupt")
    by = operation.current().decided_by if operation.current().request else None
    author = by or run.caller.records.author
    stopped = f"operation {operation.id} was stopped by {author}; its finished calls are kept"
    resumes = f'resume_process("{operation.id}") goes on from here'
    with suppress(StorageError, OSError):  # then it is found dead, and its journals are sealed, later
        if reason == "materialize":
            materialize(operation, run.job, author)
            return ProcessError(stopped)
        if reason == "stop":
            operation.end("stopped", author)
            return ProcessError(stopped)
        if reason == "pause":
            operation.end("paused", author, error=control.error and str(control.error))
            paused = ProcessError(f"operation {operation.id} was paused by {author}; {resumes}")
            return advising(control.error or paused, resume_process=operation.id)
        cause = str(error) or type(error).__name__
        if isinstance(error, StorageError) or not isinstance(error, Exception):
            operation.end("interrupted", author, error=cause)
        else:
            operation.end("failed", author, error=cause, keep_table=isinstance(error, AlikeFailuresError))
    if isinstance(error, HaltedRun):
        halted = ProcessError(f"operation {operation.id} was halted; {resumes}")
        return halted.advising(resume_process=operation.id)
    return error


def _commit(operation: Operation, run: Run, info: InstanceInfo) -> None:
    job, instance = run.job, run.instance
    instance.attach_texts(job.builders, {name: job.modules[name] for name in checkpoint.modules_used(run)})
    instance.update(outside=ways_from_vault(operation.store.layout, info) or msgspec.UNSET)
    digest = partial(Inspector(operation.store).digest_of_others, info)
    seen = {name: digest(name, run.inputs.find(name, None).column) for name in metadata_read(info)}
    instance.update(metadata=seen or msgspec.UNSET)
    with committing_if_changed(operation, instance, job) as transaction:
        run.control.check_requests()
        if run.control.reason:
            raise HaltedRun
        save_modules(operation, transaction, {name: job.modules[name] for name in job.new_modules})
        cascades = [(each.pool, each.cascade.question) for each in info.builders if each.cascade]
        for pool, question in cascades:
            if (path := transaction.layout.open_cascade(job.table_id, job.version, pool, question)).exists():
                transaction.replace(path, operation.workspace.scratch())
        # A draft that was edited by hand during the run is kept, so that the edit is not lost.
        if job.from_draft and is_drafted(operation.store, run.table, job.version, job.builders):
            transaction.move(transaction.layout.draft(run.table, job.version), operation.workspace.scratch())


def materialize(claimed: ClaimedOperation, job: Job, author: str) -> None:
    """Stop an operation, and commit what it has made. Its draft stays, to be executed again."""
    store, workspace = claimed.store, claimed.workspace
    workspace.seal_all(store.catalog)
    point = load_checkpoint(workspace)
    info, rest = split_checkpoint(store, workspace, point) if point else (None, [])
    if point is None or info is None or not info.rows:
        claimed.end("stopped", author, notes=("it had made no rows yet, so no instance was added",))
        return
    instance = InstanceBuilder(workspace, info)
    for builder, made in rest:
        if builder.index:
            try:
                check_key(info.primary_key, [made.columns[name].whole() for name in info.primary_key])
            except UnstorableError as error:
                claimed.end("stopped", author, error=f"no instance was added: {error}")
                return
        instance.add(builder, made)
    instance.attach_texts(job.builders, {name: job.modules[name] for name in point.modules})
    instance.update(status="partial", outside=ways_from_vault(store.layout, instance.info) or msgspec.UNSET)
    refusal = judge(Operation(store, claimed.info, claimed.liveness), instance)
    instance.stage()
    claimed.stop_children(author)
    with claimed.ending("stopped", author, **({"error": str(refusal)} if refusal else {})) as transaction:
        claimed.info = claimed.info.but(instance_id=instance.commit(transaction, claimed.info))
        save_modules(claimed, transaction, {name: job.modules[name] for name in job.new_modules})


HALT_WAIT = 30.0
"""How long a pause or stop waits for the calls in flight. The request stands after that."""


def pause(actor: Actor, process_id: str) -> str:
    info = _unfinished(actor, process_id, "pause")
    if info.status == "running":
        _request(actor, info, "pause")
    return process_id


def stop(actor: Actor, process_id: str, *, keep: bool) -> str:
    info = _unfinished(actor, process_id, "stop")
    if info.status == "running":
        info = _request(actor, info, "materialize" if keep else "stop")
    if info.status == "running":
        return process_id
    with writing(), claim_if_idle(actor.store, process_id, wait=5) as claimed:
        if claimed:
            claimed.info = claimed.info.but(decided_by=actor.author)
            _cancel_batches(actor, claimed)
            if keep:
                materialize(claimed, load_job(claimed), actor.author)
            else:
                claimed.end("stopped", actor.author, error=None)
    if (info := find_operation(actor.store, process_id)).status == "running":  # resumed meanwhile
        return stop(actor, process_id, keep=keep)
    if info.status in UNFINISHED:
        raise LockError(f"another process is resuming or stopping {process_id}; try again in a moment")
    return process_id


def _unfinished(actor: Actor, process_id: str, verb: str) -> OperationInfo:
    try:
        info = find_operation(actor.store, process_id)
        if info.status not in UNFINISHED:
            raise ProcessError(f"operation {info.id} has {info.status}, so there is nothing to {verb}")
    except TableVaultError:
        with operate(actor, f"{verb}_process", None, target=process_id):  # log the refusal
            raise
    return info


def _request(
    actor: Actor, info: OperationInfo, request: Literal["pause", "stop", "materialize"]
) -> OperationInfo:
    """Ask a running operation and its running children to halt, and wait until it has."""
    store = actor.store
    with store.transaction() as transaction:
        family = [store.catalog.operation(info.id) or info, *store.catalog.descendants(info.id)]
        for each in family:
            if each.status == "running" and each.request in (None, "pause"):
                asked = "stop" if request == "materialize" and each.id != info.id else request
                event = "pause requested" if asked == "pause" else "stop requested"
                transaction.record(each.but(request=asked, decided_by=actor.author), event, actor.author)
    call = CURRENT.get()
    if call and call.operation in [each.id for each in family]:
        return info  # asked from inside one of its calls, which would wait for itself
    return wait_for(store, info.id, HALT_WAIT)


def _cancel_batches(actor: Actor, claimed: ClaimedOperation) -> None:
    """Cancel what the operation left with a provider, and record what that had finished."""
    job = claimed.workspace.load(JOB_FILE, Job)
    if job is None or not actor.store.layout.all_batch_notes(job.table_id):
        return
    with ExitStack() as cleanup:
        operation = Operation(actor.store, claimed.info, claimed.liveness)  # `claimed` still ends it
        run = open_run(actor, job, claimed.workspace, operation, cleanup)
        run.control.halt("stop")
        for step in run.steps:
            cancel_own_batches(run.caller, step)
