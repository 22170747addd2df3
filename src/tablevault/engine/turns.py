"""Keep two runs from paying for the same call: the later one waits, and then reuses the answer.

A run that is about to make calls leaves their keys in its work folder, as its claim. It has no claim
while it waits, so no two runs can wait for each other.
"""

import numpy as np

from tablevault.builders.context import CURRENT
from tablevault.engine.control import HaltedRun
from tablevault.engine.prepare import Step
from tablevault.engine.run import Run
from tablevault.store.calls import Keys, index_in, key_array
from tablevault.store.notes import Note, NoteKind
from tablevault.store.unfinished import CLAIM_FILE
from tablevault.store.workspace import Workspace
from tablevault.values.hashing import KEY_BYTES

_POLL = 0.05


class Turn:
    """Make one just before looking up a builder's calls."""

    def __init__(self, run: Run, step: Step) -> None:
        self._run, self._builder, self._records = run, step.builder, run.caller.records
        self._pool = step.builder.pool(run.table.id)
        self._size = self._records.pool_size(self._pool)

    def take(self, keys: Keys | None) -> bool:
        """Claim the missing calls; with None, the whole pool. False if they must be looked up again."""
        run, store = self._run, self._records.store
        if run.mode.dry or self._builder.cache == "never" or self._builder.is_free:
            return True
        # An operation inside a call may be what the other run is waiting for.
        may_wait = run.mode.is_execution and CURRENT.get() is None and self._records.only_from is None
        with store.exclusive():
            other = self._other(keys) if may_wait else None
            if other is None:
                if may_wait and self._records.pool_size(self._pool) != self._size:
                    return False
                claimed = b"" if keys is None else np.ascontiguousarray(keys).reshape(-1).data
                run.workspace.save_bytes(CLAIM_FILE, [self._pool.encode(), claimed])
                return True
        self._wait_for(other)
        return False

    def _other(self, keys: Keys | None) -> str | None:
        """A running operation that has claimed some of these calls."""
        store = self._records.store
        for each in store.catalog.unfinished():
            if each.status == "running" and each.id != self._records.operation and self._has_claim(each.id):
                claim = Workspace.of(store.layout, each.id).load_bytes(CLAIM_FILE)[len(self._pool) :]
                theirs = np.frombuffer(claim, np.uint8).reshape(-1, KEY_BYTES)
                if (
                    keys is None
                    or not len(theirs)
                    or (index_in(key_array(keys), key_array(theirs)) >= 0).any()
                ):
                    return each.id
        return None

    def _has_claim(self, operation_id: str) -> bool:
        workspace = Workspace.of(self._records.store.layout, operation_id)
        return workspace.load_bytes(CLAIM_FILE, len(self._pool)) == self._pool.encode()

    def _wait_for(self, other: str) -> None:
        run = self._run
        run.workspace.discard(CLAIM_FILE)
        text = f"waited for {other}, which was making the same calls"
        with run.progress.waiting(self._builder.name, other):
            while self._has_claim(other) and run.caller.is_running(other):
                run.control.sleep(_POLL)
                if run.control.reason:
                    raise HaltedRun
        if (note := Note(NoteKind.RUN, text, self._builder.name)) not in run.info.typed_notes:
            run.instance.note(note)


def end_turn(run: Run) -> None:
    """Publish the calls of the builder that has finished, and only then give up its claim."""
    run.caller.records.publish()
    run.workspace.discard(CLAIM_FILE)
