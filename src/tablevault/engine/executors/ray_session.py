"""Join a Ray cluster or start one, and ask what its nodes have."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from tablevault.errors import ArgumentError, ExecutionError

try:
    import ray
except ImportError as error:
    raise ArgumentError(
        'executor="ray" needs the extra "ray": run pip install ".[ray]" in a clone of TableVault'
    ) from error

__all__ = ["capacity", "connect", "ray"]

_connecting = threading.Lock()
"""Ray allows one connection for each process."""

_LOCAL_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_LOCAL_SWITCHES = ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")


def connect() -> None:
    """Use this process's connection, else `RAY_ADDRESS`, else a new local cluster. It lasts until exit."""
    with _connecting:
        if ray.is_initialized():
            return
        address = os.environ.get("RAY_ADDRESS") or "local"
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
            _knock(address)
            ray.init(address, logging_level=logging.ERROR)
    except BaseException as error:
        started.set_exception(error)
    else:
        started.set_result(None)
        threading.Event().wait()


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if port.isdigit() and host not in ("localhost", ""):  # Ray reads localhost as this machine's own address
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Whoever reaches Ray's ports can run code, and it swaps a given 127.0.0.1 for the outside address.

    Only its single-machine mode does not. Ray reads that switch on import, which may be long past,
    so the constant is set too. The other switch would upload the working directory under `uv run`.
    """
    from ray._private import ray_constants

    environment = {name: os.environ.get(name) for name in _LOCAL_ENVIRONMENT}
    switches = {name: getattr(ray_constants, name) for name in _LOCAL_SWITCHES}
    os.environ.update(_LOCAL_ENVIRONMENT)
    vars(ray_constants).update(dict.fromkeys(switches, False))
    try:
        yield
    finally:
        vars(ray_constants).update(switches)
        for name, value in environment.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def capacity(cpus: float, gpus: float) -> int:
    """How many workers of this size the live nodes hold. One that asks for nothing counts as one CPU."""
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    needs = {name: amount for name, amount in (("CPU", cpus), ("GPU", gpus)) if amount}
    fits = sum(
        min(
            int(node["Resources"].get(name, 0) / amount + 1e-9)
            for name, amount in (needs or {"CPU": 1}).items()
        )
        for node in nodes
        if node["Alive"]
    )
    return fits if needs else max(fits, 1)
