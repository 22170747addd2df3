"""Time one peer. This runs in the peer's environment, in a folder that holds `docs.json`.

A peer's module has `load`, which is not timed, `compute`, which is, and `read`. `servers` gives the
processes that work for it without being its children.
"""

import json
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import psutil


def cpu_seconds(servers: list[psutil.Process]) -> float:
    """Of this process, the servers, and all their descendants, whether running or ended."""
    roots = [psutil.Process(), *servers]
    total = 0.0
    for process in {*roots, *(child for root in roots for child in root.children(recursive=True))}:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def main(name: str) -> None:
    peer = import_module(f"on_{name}")
    servers = getattr(peer, "servers", list)
    docs = pd.DataFrame(json.loads(Path("docs.json").read_text()))
    try:
        for table, frame in (("warm_up", docs.head(10)), ("measured", docs)):
            peer.load(table, frame)
            start = cpu_seconds(servers())
            peer.compute(table)
            cpu = cpu_seconds(servers()) - start
        answers = [(int(key), int(answer)) for key, answer in peer.read(table)]
    finally:
        for server in (running := servers()):
            server.send_signal(signal.SIGINT)
        psutil.wait_procs(running, timeout=30)
    Path("result.json").write_text(json.dumps([version(name), cpu, answers]))


if __name__ == "__main__":
    main(sys.argv[1])
