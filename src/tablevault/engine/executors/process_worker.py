"""The program that a worker process runs.

It is sent an `Assignment` and answers whether it loaded. Then it answers each call, until it is
told to leave. Its standard input is a lifeline, which closes when the driver dies.
"""

import os
import queue
import threading
from multiprocessing.connection import Connection
from typing import Any

from tablevault.store import system

HALT = "halt"
LEAVE = "leave"


def main(descriptor: int) -> None:
    channel = Connection(system.join_driver(descriptor))

    # Loading this takes a while, so it waits until the driver's death would be noticed.
    from tablevault.engine.executors.worker import Worker

    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    halting = threading.Event()
    threading.Thread(target=_listen, args=(channel, inbox, halting), daemon=True).start()
    assignment = inbox.get()
    worker = Worker(assignment, assignment.vault, halting.is_set)
    channel.send(worker.load())
    while (request := inbox.get()) != LEAVE:
        channel.send(worker.call(*request))
    worker.close()


def _listen(channel: Connection, inbox: "queue.SimpleQueue[Any]", halting: threading.Event) -> None:
    try:
        while True:
            message = channel.recv()
            if message == HALT:
                halting.set()
            else:
                inbox.put(message)
    finally:
        system.kill_group(os.getpid())
