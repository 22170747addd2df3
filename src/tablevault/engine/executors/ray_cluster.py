"""Make calls on a Ray cluster. Workers are sent all that they need; only the driver touches the vault."""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tablevault.builders.context import CallContext, CallError
from tablevault.builders.spec import MAX_THREADS
from tablevault.engine.calls.attempt import Outcome
from tablevault.engine.executors.base import Assignment, Executor
from tablevault.engine.executors.ray_actors import WorkerHandle, WorkerPool
from tablevault.engine.executors.ray_session import capacity, connect, ray
from tablevault.engine.executors.worker import POLL, failure, now, pack, unpack_outcome
from tablevault.values.plain import Artifact

MAX_LOSSES = 5
"""A call that loses its node this often may well be what brings nodes down, and fails."""


class RayExecutor(Executor):
    """Each worker is an actor with one call in flight, so `workers` bounds the work that is out."""

    def __init__(self, assignment: Assignment) -> None:
        connect()
        self.workers = assignment.workers or min(
            max(capacity(assignment.cpus, assignment.gpus), 1), MAX_THREADS
        )
        # Paths are written into arguments before a node is chosen, so they must suit every node.
        name = f"tablevault-{secrets.token_hex(12)}"
        self._root = os.path.join("/tmp" if os.name == "posix" else tempfile.gettempdir(), name)
        self._mention = re.compile(rf"{name}[/\\]+given[/\\]+([0-9a-f]{{32}})".encode())
        self._given: dict[bytes, tuple[str, Artifact]] = {}
        self._actors = WorkerPool(assignment, self._root, self.workers)

    def locate(self, artifact: Artifact) -> str:
        label = hashlib.sha256(os.fsencode(f"{artifact.checksum}/{artifact.name}")).hexdigest()[:32]
        path = os.path.join(self._root, "given", label, artifact.name)
        self._given[label.encode()] = path, artifact
        return path

    def folder(self, local: str) -> str:
        os.makedirs(self._root, 0o700, exist_ok=True)
        return os.path.join(self._root, "made", os.path.basename(local))

    def attempt(self, arguments: dict[str, Any], batch: int | None, context: CallContext) -> Outcome | None:
        start, packed = now(), pack(arguments)
        for _ in range(MAX_LOSSES):
            try:
                actor = self._actors.take(context.is_halting)
            except CallError as error:
                return failure(str(error), error.then, start, batch)
            if actor is None:
                return None
            is_reusable = False
            try:
                outcome = self._call(actor, packed, batch, context)
                is_reusable = True
                return outcome
            except ray.exceptions.RayTaskError as error:
                return failure(f"its Ray worker failed: {error.cause!r}", "retry", start, batch)
            except ray.exceptions.RayError as error:
                if not self._is_node_lost(actor, context):
                    return failure(f"its worker process ended. Ray says: {error}", "retry", start, batch)
                if context.is_halting():
                    return None
                self._actors.forget_node(actor.node)
            finally:
                self._actors.put_back(actor, is_reusable)
        return failure(f"its Ray node was lost {MAX_LOSSES} times", "retry", start, batch)

    def _call(
        self, actor: WorkerHandle, arguments: bytes, batch: int | None, context: CallContext
    ) -> Outcome | None:
        # A path may be anywhere in the arguments: in a prompt, a list or a dataframe.
        needed = dict(
            self._given[label] for label in self._mention.findall(arguments) if label in self._given
        )
        given = {
            path: Path(each.path).read_bytes() for path, each in needed.items() if path not in actor.holds
        }
        if context.is_halting():
            return None
        reply, is_told = actor.handle.call.remote(arguments, batch, context.folder, given), False
        while not ray.wait([reply], timeout=2 * POLL)[0]:
            if not is_told and context.is_halting():
                actor.handle.halt.remote()
                is_told = True
        outcome, made = ray.get(reply)
        actor.holds.update(given)
        for name, content in made.items():
            path = Path(context.folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return unpack_outcome(outcome)

    def _is_node_lost(self, actor: WorkerHandle, context: CallContext) -> bool:
        """Ray lists a dead node as alive for a while, so ask the node itself. True also on halting."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        if self._actors.is_closed:
            return True
        there = NodeAffinitySchedulingStrategy(actor.node, soft=False)
        remote: Any = ray.remote
        probe = remote(num_cpus=0, max_retries=0, scheduling_strategy=there)(lambda: None).remote()
        while not ray.wait([probe], timeout=2 * POLL)[0]:
            if context.is_halting():
                return True
        try:
            ray.get(probe)
        except ray.exceptions.RayError:
            return True
        return False

    def close(self) -> None:
        try:
            self._actors.close()
        finally:
            shutil.rmtree(self._root, ignore_errors=True)
