"""Pause and stop operations, from any process."""

from contextlib import ExitStack
from typing import Literal

from tablevault.builders.context import CURRENT
from tablevault.engine.calls.provider_batches import cancel_own_batches
from tablevault.errors import LockError, TableVaultError
from tablevault.provenance.actor import Actor
from tablevault.reads.processes import find_operation, require_unfinished, wait_for
from tablevault.store.ending import ClaimedOperation, claim_if_idle
from tablevault.store.records import UNFINISHED, OperationInfo
from tablevault.store.store import writing
from tablevault.store.unfinished import JOB_FILE, Job
from tablevault.writes.protocol import Operation, operate
from tablevault.writes.running.execution import load_job, materialize
from tablevault.writes.running.jobs import open_run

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
        require_unfinished(info, verb)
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
