"""Make calls on a Ray cluster, which is joined or else started.

Workers are sent all that they need; only the driver touches the vault.
"""

import hashlib
import ipaddress
import logging
import os
import queue
import re
import secrets
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tablevault.builders.attempt import Outcome
from tablevault.builders.context import CallContext, CallError
from tablevault.builders.spec import MAX_THREADS
from tablevault.engine.executors.base import Assignment, Executor
from tablevault.engine.executors.worker import POLL, RayWorker, pack, unpack_outcome
from tablevault.errors import ArgumentError, ExecutionError
from tablevault.store.workers import GRACE
from tablevault.values.file_names import path_of
from tablevault.values.plain import Artifact
from tablevault.values.records import Mutable

MAX_LOSSES = 5
"""A call that loses its node this often may well be what brings nodes down, and fails."""

_connecting = threading.Lock()
"""Ray allows one connection for each process."""

_SINGLE_MACHINE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# The last would upload the working directory under `uv run`.
_OFF_LOCALLY = ("RAY_USAGE_STATS_ENABLED", _SINGLE_MACHINE, "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
_SWITCHES_MODULE = "ray._private.ray_constants"
_LOCAL_SWITCHES = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")


def _address() -> str:
    return os.environ.get("RAY_ADDRESS") or "local"


@contextmanager
def _local_environment() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in _OFF_LOCALLY}
    os.environ.update(dict.fromkeys(_OFF_LOCALLY, "0"))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


try:
    with _local_environment() if _address() == "local" else nullcontext():  # Ray reads them on import
        import ray
except ImportError as error:
    message = 'executor="ray" needs the extra "ray": run pip install ".[ray]" in a clone of TableVault'
    raise ArgumentError(message) from error


def connect() -> None:
    """Use this process's connection, else `RAY_ADDRESS`, else a new local cluster. It lasts until exit."""
    with _connecting:
        if ray.is_initialized():
            return
        address = _address()
        started: Future[None] = Future()
        threading.Thread(target=_hold, args=(address, started), name="tablevault-ray", daemon=True).start()
        try:
            started.result()
        except Exception as error:
            what = "start a local Ray cluster" if address == "local" else f"join Ray at RAY_ADDRESS={address}"
            raise ExecutionError(f"cannot {what}: {error}") from error


def _hold(address: str, started: Future[None]) -> None:
    """On Linux a local cluster dies with the thread that started it, so this one never ends."""
    try:
        if address == "local":
            with _on_loopback():
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
        else:
            # Ray itself tries a wrong address for minutes. It reads localhost as this machine's own address.
            host, _, port = address.removeprefix("ray://").rpartition(":")
            if port.isdigit() and host not in ("localhost", ""):
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            ray.init(address, logging_level=logging.ERROR)
    except BaseException as error:
        started.set_exception(error)
    else:
        started.set_result(None)
        threading.Event().wait()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Whoever reaches Ray's ports can run code, and it swaps a given 127.0.0.1 for the outside address.

    Only its single-machine mode does not. If the program imported Ray first, the environment came too late,
    so Ray's private copies are set too, where it still has them. Its public API then says if that worked.
    """
    constants = getattr(sys.modules.get(_SWITCHES_MODULE), "__dict__", {})
    before = {name: constants[name] for name in _LOCAL_SWITCHES if name in constants}
    constants.update(dict.fromkeys(before, False))
    try:
        with _local_environment():
            host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
            if not ipaddress.ip_address(host).is_loopback:
                raise RuntimeError(
                    f"it would listen on {host}, where other machines can reach it. Set {_SINGLE_MACHINE}=0 "
                    "before Ray is imported, or call ray.init yourself"
                )
            yield
    finally:
        constants.update(before)


def capacity(cpus: float, gpus: float) -> int:
    """How many workers of this size the live nodes hold. One that asks for nothing counts as one CPU."""
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    needs = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
    size, live = needs or {"CPU": 1}, (node["Resources"] for node in nodes if node["Alive"])
    fits = sum(min(int(has.get(name, 0) / amount + 1e-9) for name, amount in size.items()) for has in live)
    return fits if needs else max(fits, 1)


class _Actor(Mutable, eq=False):
    handle: Any
    node: str = ""
    """Empty until it has loaded the function."""
    holds: set[str] = set()
    """The paths of the artifacts that it has been sent."""


class _ActorPool:
    """One builder's actors. A call takes whichever is free first, since a new one may never find room."""

    def __init__(self, assignment: Assignment, root: str, limit: int) -> None:
        self._assignment, self._root, self._limit = assignment, root, limit
        # The second thread of each is for `halt`.
        options = {"num_cpus": assignment.cpus, "num_gpus": assignment.gpus, "max_concurrency": 2}
        remote: Any = ray.remote
        self._kind = remote(**options)(RayWorker)
        self._lock = threading.Lock()
        self._all: set[_Actor] = set()
        self._idle: queue.SimpleQueue[_Actor] = queue.SimpleQueue()
        self._wanted = 0
        """The calls that have a worker, or wait for one."""
        self._failed_starts = 0
        self._problem: str | None = None
        self.is_closed = False

    def take(self, is_halting: Callable[[], bool]) -> _Actor | None:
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

    def put_back(self, actor: _Actor, is_reusable: bool) -> None:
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
            why = f"has the {cpus:g} CPUs and {gpus:g} GPUs that each worker asks for"
            advice = "lower the builder's cpus or gpus, or add such a node"
            self._problem = f"no live node of the Ray cluster {why}; {advice}"

    def _top_up(self) -> None:
        with self._lock:
            if not self.is_closed and len(self._all) < min(self._limit, self._wanted):
                path = [entry for entry in sys.path if isinstance(entry, str)]
                actor = _Actor(self._kind.remote(self._assignment, self._root, path))
                self._all.add(actor)
                threading.Thread(target=self._load, args=(actor,), name="tablevault-ray", daemon=True).start()

    def _load(self, actor: _Actor) -> None:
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

    def _drop(self, actor: _Actor) -> None:
        with self._lock:
            self._all.discard(actor)
        if ray.is_initialized():  # else the call would start a cluster
            ray.kill(actor.handle)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            actors = list(self._all)
        try:
            if ray.is_initialized() and (loaded := [each for each in actors if each.node]):
                done = [each.handle.close.remote() for each in loaded]
                ray.wait(done, num_returns=len(done), timeout=GRACE if not self._wanted else 4 * POLL)
        finally:
            for actor in actors:
                self._drop(actor)


class RayExecutor(Executor):
    """Each worker is an actor with one call in flight, so `workers` bounds the work that is out."""

    def __init__(self, assignment: Assignment) -> None:
        connect()
        self.workers = assignment.workers or min(capacity(assignment.cpus, assignment.gpus) or 1, MAX_THREADS)
        # Paths are written into arguments before a node is chosen, so they must suit every node.
        name = f"tablevault-{secrets.token_hex(12)}"
        self._root = os.path.join("/tmp" if os.name == "posix" else tempfile.gettempdir(), name)
        self._mention = re.compile(rf"{name}[/\\]+given[/\\]+([0-9a-f]{{32}})".encode())
        self._given: dict[bytes, tuple[str, Artifact]] = {}
        self._actors = _ActorPool(assignment, self._root, self.workers)

    def locate(self, artifact: Artifact) -> str:
        label = hashlib.sha256(os.fsencode(f"{artifact.checksum}/{artifact.name}")).hexdigest()[:32]
        path = path_of(os.path.join(self._root, "given", label), artifact.name)
        self._given[label.encode()] = path, artifact
        return path

    def folder(self, local: str) -> str:
        os.makedirs(self._root, 0o700, exist_ok=True)
        return os.path.join(self._root, "made", os.path.basename(local))

    def _attempt(self, arguments: dict[str, Any], batch: int | None, context: CallContext) -> Outcome | None:
        packed = pack(arguments)
        for _ in range(MAX_LOSSES):
            if (actor := self._actors.take(context.is_halting)) is None:
                return None
            is_reusable = False
            try:
                outcome = self._call(actor, packed, batch, context)
                is_reusable = True
                return outcome
            except ray.exceptions.RayTaskError as error:
                raise CallError(f"its Ray worker failed: {error.cause!r}", "retry") from None
            except ray.exceptions.RayError as error:
                if not self._is_node_lost(actor, context):
                    raise CallError(f"its worker process ended. Ray says: {error}", "retry") from None
                if context.is_halting():
                    return None
                self._actors.forget_node(actor.node)
            finally:
                self._actors.put_back(actor, is_reusable)
        raise CallError(f"its Ray node was lost {MAX_LOSSES} times", "retry")

    def _call(self, actor: _Actor, packed: bytes, batch: int | None, context: CallContext) -> Outcome | None:
        # A path may be anywhere in the arguments: in a prompt, a list or a dataframe.
        needed = (self._given[label] for label in self._mention.findall(packed) if label in self._given)
        lacking = {path: artifact for path, artifact in needed if path not in actor.holds}
        given = {path: Path(artifact.path).read_bytes() for path, artifact in lacking.items()}
        if context.is_halting():
            return None
        reply, is_told = actor.handle.call.remote(packed, batch, context.folder, given), False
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

    def _is_node_lost(self, actor: _Actor, context: CallContext) -> bool:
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
