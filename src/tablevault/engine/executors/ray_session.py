"""Join a Ray cluster or start one, and ask what its nodes have."""

import ipaddress
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from typing import Any

from tablevault.errors import ArgumentError, ExecutionError

__all__ = ["capacity", "connect", "ray"]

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
