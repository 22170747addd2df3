"""Start, hand out and replace the Ray actors that make one builder's calls."""

import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tablevault.builders.context import CallError
from tablevault.engine.executors.base import Assignment
from tablevault.engine.executors.ray_session import capacity, ray
from tablevault.engine.executors.ray_worker import RayWorker
from tablevault.engine.executors.worker import POLL

_GRACE = 5.0
"""Seconds that idle workers get to clean up."""


@dataclass(eq=False)
class WorkerHandle:
    handle: Any
    node: str = ""
    """Empty until it has loaded the function."""
    holds: set[str] = field(default_factory=set)
    """The paths of the artifacts that it has been sent."""


class WorkerPool:
    """One builder's workers. A call takes whichever is free first, since a new one may never find room."""

    def __init__(self, assignment: Assignment, root: str, limit: int) -> None:
        self._assignment, self._root, self._limit = assignment, root, limit
        # The second thread of each is for `halt`.
        options = {"num_cpus": assignment.cpus, "num_gpus": assignment.gpus, "max_concurrency": 2}
        remote: Any = ray.remote
        self._kind = remote(**options)(RayWorker)
        self._lock = threading.Lock()
        self._all: set[WorkerHandle] = set()
        self._idle: queue.SimpleQueue[WorkerHandle] = queue.SimpleQueue()
        self._wanted = 0
        """The calls that have a worker, or wait for one."""
        self._failed_starts = 0
        self._problem: str | None = None
        self.is_closed = False

    def take(self, is_halting: Callable[[], bool]) -> WorkerHandle | None:
        """None if the operation halts first. Raises `CallError` if there can be no worker."""
        with self._lock:
            self._wanted += 1
        actor, check_at = None, time.monotonic() + 0.5
        try:
            while not (is_halting() or self.is_closed):
                if self._problem:
                    raise CallError(self._problem, "fail_run")
                self._top_up()
                with suppress(queue.Empty):
                    actor = self._idle.get(timeout=4 * POLL)
                    if actor in self._all:
                        return actor
                    actor = None
                if time.monotonic() > check_at:
                    self._check_room()
                    check_at = time.monotonic() + 2
            return None
        finally:
            with self._lock:
                self._wanted -= actor is None

    def put_back(self, actor: WorkerHandle, is_reusable: bool) -> None:
        with self._lock:
            self._wanted -= 1
        if is_reusable:
            self._idle.put(actor)
        else:
            self._drop(actor)

    def forget_node(self, node: str) -> None:
        """Spare other calls the idle workers of a lost node."""
        with self._lock:
            self._all -= {actor for actor in self._all if actor.node == node}

    def _check_room(self) -> None:
        cpus, gpus = self._assignment.cpus, self._assignment.gpus
        if not capacity(cpus, gpus):
            self._problem = (
                f"no live node of the Ray cluster has the {cpus:g} CPUs and {gpus:g} GPUs that each worker "
                "asks for; lower the builder's cpus or gpus, or add such a node"
            )

    def _top_up(self) -> None:
        with self._lock:
            if not self.is_closed and len(self._all) < min(self._limit, self._wanted):
                path = [entry for entry in sys.path if isinstance(entry, str)]
                actor = WorkerHandle(self._kind.remote(self._assignment, self._root, path))
                self._all.add(actor)
                threading.Thread(target=self._load, args=(actor,), name="tablevault-ray", daemon=True).start()

    def _load(self, actor: WorkerHandle) -> None:
        try:
            actor.node, why = ray.get(actor.handle.load.remote())
        except Exception as error:
            with self._lock:
                self._failed_starts += 1
                if self._failed_starts > self._limit + 1:  # a lost node takes at most `limit` with it
                    self._problem = (
                        "Ray workers end as they start; every node needs this Python version, TableVault "
                        f"and the packages that the function imports. Ray says: {error}"
                    )
            self._drop(actor)
            return
        if why:
            self._problem = f"a Ray worker could not load the function: {why}"
        else:
            self._failed_starts = 0
            self._idle.put(actor)

    def _drop(self, actor: WorkerHandle) -> None:
        with self._lock:
            self._all.discard(actor)
        if ray.is_initialized():  # else the call would start a cluster
            ray.kill(actor.handle)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            actors = list(self._all)
        try:
            if ray.is_initialized() and (
                done := [each.handle.close.remote() for each in actors if each.node]
            ):
                ray.wait(done, num_returns=len(done), timeout=_GRACE if not self._wanted else 4 * POLL)
        finally:
            for actor in actors:
                self._drop(actor)
