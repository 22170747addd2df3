"""Keep two runs from paying for the same call: the later one waits, and then reuses the answer.

A run that is about to make calls leaves their keys in its work folder, as its claim. It has no claim
while it waits, so no two runs can wait for each other.
"""

import numpy as np

from tablevault.builders.context import CURRENT
from tablevault.engine.run import BuilderRun, Run
from tablevault.store.calls import Keys, index_in, key_array
from tablevault.store.notes import Note, NoteKind
from tablevault.store.unfinished import CLAIM_FILE
from tablevault.store.workspace import Workspace
from tablevault.values.hashing import KEY_BYTES

_POLL = 0.05


def claim(run: BuilderRun, keys: Keys | None, pool_size: int) -> bool:
    """Claim the missing calls; with None, the whole pool. False if they must be looked up again.

    `pool_size` is what the pool's was just before they were looked up.
    """
    if run.mode.dry or run.builder.cache == "never" or run.builder.is_free:
        return True
    # An operation inside a call may be what the other run is waiting for.
    may_wait = run.mode.is_execution and CURRENT.get() is None and run.records.only_from is None
    with run.records.store.exclusive():
        other = _rival(run, keys) if may_wait else None
        if other is None:
            if may_wait and run.records.pool_size(run.pool) != pool_size:
                return False
            claimed = b"" if keys is None else np.ascontiguousarray(keys).reshape(-1).data
            run.workspace.save_bytes(CLAIM_FILE, [run.pool.encode(), claimed])
            return True
    run.workspace.discard(CLAIM_FILE)
    text = f"waited for {other}, which was making the same calls"
    with run.progress.waiting(run.builder.name, other):
        while _has_claim(run, other) and run.caller.is_running(other):
            run.control.sleep(_POLL)
            run.control.raise_if_halted()
    if (note := Note(NoteKind.RUN, text, run.builder.name)) not in run.info.typed_notes:
        run.instance.note(note)
    return False


def _rival(run: BuilderRun, keys: Keys | None) -> str | None:
    """A running operation that has claimed some of these calls."""
    for each in run.records.store.catalog.unfinished():
        if each.status == "running" and each.id != run.records.operation and _has_claim(run, each.id):
            claimed = Workspace.of(run.caller.layout, each.id).load_bytes(CLAIM_FILE)[len(run.pool) :]
            theirs = np.frombuffer(claimed, np.uint8).reshape(-1, KEY_BYTES)
            if keys is None or not len(theirs) or (index_in(key_array(keys), key_array(theirs)) >= 0).any():
                return each.id
    return None


def _has_claim(run: BuilderRun, other: str) -> bool:
    return Workspace.of(run.caller.layout, other).load_bytes(CLAIM_FILE, len(run.pool)) == run.pool.encode()


def end_turn(run: Run) -> None:
    """Publish the calls of the builder that has finished, and only then give up its claim."""
    run.records.publish()
    run.workspace.discard(CLAIM_FILE)
