"""The program that a worker process runs.

It is sent an `Assignment` and answers whether it loaded. Then it answers each call, until it is
told to leave. Its standard input is a lifeline, which closes when the driver dies.
"""

import os
import queue
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from tablevault.store.system import ignore_interrupts

HALT = "halt"
LEAVE = "leave"


def main(descriptor: int) -> None:
    ignore_interrupts()
    if sys.platform == "win32":
        descriptor = socket.fromshare(sys.stdin.buffer.read()).detach()
    else:
        os.set_inheritable(descriptor, False)
    _hold_lifeline()
    channel = Connection(descriptor)

    # Loading this takes a while, so it waits until the driver's death would be noticed.
    from tablevault.engine.worker import Worker

    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    halting = threading.Event()
    threading.Thread(target=_listen, args=(channel, inbox, halting), daemon=True).start()
    assignment = inbox.get()
    worker = Worker(assignment, assignment.vault, halting.is_set)
    channel.send(worker.load())
    while (request := inbox.get()) != LEAVE:
        channel.send(worker.call(*request))
    worker.close()


def _hold_lifeline() -> None:
    """On Linux the kernel ends this process and those it started, even while C code holds the GIL."""
    if sys.platform == "linux":
        import fcntl

        lifeline = os.dup(0)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)


def _listen(channel: Connection, inbox: "queue.SimpleQueue[Any]", halting: threading.Event) -> None:
    try:
        while True:
            message = channel.recv()
            if message == HALT:
                halting.set()
            else:
                inbox.put(message)
    finally:
        kill_group(os.getpid())


def kill_group(leader: int) -> None:
    """End a worker, with the processes that its function started."""
    if sys.platform == "win32":
        os.kill(leader, signal.SIGTERM)
    else:
        os.killpg(leader, signal.SIGKILL)
