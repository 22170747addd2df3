"""Hold an execution at a known row, in this process or another."""

import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

from support import column, draft, module, wait_until, write_docs

from tablevault.builders.context import current_call

TEXTS = [f"text {number}" for number in range(6)]
LOUD = [text.upper() for text in TEXTS]
CODE = """
from guarantees.running import flag, wait_at_gate

def gated(text):
    note(text)
    if text == "text 3":
        wait_at_gate()
    return text.upper()

def flaky(text):
    note(text)
    if text in ("text 1", "text 4") and not flag("mended").exists():
        raise ValueError(f"cannot do {text}")
    return text.upper()

def shout(text):
    return note(text).upper()
"""


def flag(name):
    return Path(os.environ["TABLEVAULT_TEST_CALLS"]).with_name(name)


def wait_at_gate():
    """Stay in flight until the test opens the gate or, unless it is `stuck`, the run starts to halt."""
    is_halting = current_call("the gate").is_halting

    def may_go():
        if is_halting():
            flag("halting").touch()
        return flag("gate").exists() or (is_halting() and not flag("stuck").exists())

    wait_until(may_go, 120)


def prepare(tv, function="gated", **fields):
    write_docs(tv, len(TEXTS))
    module(tv, CODE)
    draft(tv, "out", loud=column("loud", function, **fields))


def start(tv, calls, **options):
    """Run "out" in the background, until its fourth call is in flight."""
    process_id = tv.execute_instance("out", background=True, **options)
    wait_until(lambda: "text 3" in calls.all())
    return process_id


def join_runs():
    """Wait until no background run has anything left to do."""
    for thread in threading.enumerate():
        if thread.name.startswith("tablevault-op"):
            thread.join()


def python(tv, code, author="alice"):
    """Another process, with the vault open as `tv`."""
    head = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"  # `&` ignores it
    head += f"from tablevault import *\ntv = TableVault({str(tv.path)!r}, {author!r})\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
