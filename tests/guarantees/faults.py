"""Faults for a child process, injected by wrapping the calls that change a disk or a catalog."""

import builtins
import errno
import io
import os
import signal
import sqlite3
import sys
import threading

import pyarrow.parquet as pq

from tablevault.store import system

SOAK = int(os.environ.get("TABLEVAULT_SOAK") or 0)

_TAKE_SPACE = ("mkdir", "link", "write", "open", "write_table", "commit")
_CHANGES = ("mkdir", "link", "write", "replace", "rename", "unlink", "rmdir", "utime", "chmod")


class Faults:
    """Counts the main thread's steps, and strikes after the one numbered `at`.

    A step is a call that changed something: a kill anywhere between two steps leaves the same disk.
    `kill` is SIGKILL, `interrupt` is Ctrl-C, and after `full` nothing that takes space succeeds.
    """

    def __init__(self, root, kind=None, at=0):
        self.root, self.kind, self.at = str(root), kind, at
        self.steps = []
        self.is_full = False

    def step(self, name, path):
        path = str(path)
        if threading.current_thread() is not threading.main_thread() or not path.startswith(self.root):
            return
        self.steps.append(f"{name} {path[len(self.root) + 1 :]}")
        if len(self.steps) != self.at:
            return
        if self.kind == "kill":
            os.kill(os.getpid(), 9)  # SIGKILL; Windows ends the process with this code
        elif self.kind == "interrupt":
            signal.raise_signal(signal.SIGINT)
        else:
            self.is_full = True

    def install(self):
        for name in _CHANGES:
            setattr(os, name, self._wrapped(name, getattr(os, name)))
        pq.write_table = self._wrapped("write_table", pq.write_table)
        plain_open, creating = io.open, self._wrapped("open", io.open)

        def opening(file, mode="r", *args, **kwargs):
            return (plain_open if mode.strip("bt") == "r" else creating)(file, mode, *args, **kwargs)

        io.open = builtins.open = opening
        self._watch_catalog()

    def _wrapped(self, name, function):
        def wrapped(*args, **kwargs):
            path = args[name in ("link", "replace", "rename", "write_table")]
            path = f"{self.root}/(journal)" if name == "write" else path
            if self.is_full and name in _TAKE_SPACE and str(path).startswith(self.root):
                if name == "write":
                    function(args[0], args[1][: len(args[1]) // 2])
                if name != "mkdir" or not os.path.exists(path):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            result = function(*args, **kwargs)
            self.step(name, path)
            return result

        return wrapped

    def _watch_catalog(self):
        faults, connect = self, sqlite3.connect

        class Connection(sqlite3.Connection):
            committed = 0

            def execute(self, sql, *parameters):
                if sql != "COMMIT" or self.total_changes == self.committed:
                    return super().execute(sql, *parameters)
                self.committed = self.total_changes
                faults.step("update", f"{faults.root}/(catalog)")
                if faults.is_full:
                    error = sqlite3.OperationalError("database or disk is full")
                    error.sqlite_errorname = "SQLITE_FULL"
                    raise error
                result = super().execute(sql)
                faults.step("commit", f"{faults.root}/(catalog)")
                return result

        sqlite3.connect = lambda *args, **kwargs: connect(*args, **{**kwargs, "factory": Connection})


def skip_flushes(assign=setattr):
    """Only a power cut loses what was not flushed, and flushing is much of a small write's time."""
    connect = sqlite3.connect

    def unflushed(*args, factory=sqlite3.Connection, **kwargs):
        class Connection(factory):
            def execute(self, sql, *parameters):
                return super().execute(sql.replace("synchronous=FULL", "synchronous=OFF"), *parameters)

        return connect(*args, factory=Connection, **kwargs)

    assign(os, "fsync", lambda descriptor: None)
    assign(system, "_MANY_FILES", sys.maxsize)
    assign(sqlite3, "connect", unflushed)


def refuse_links(assign=setattr):
    def link(source, target, **options):
        os.stat(source)
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    assign(os, "link", link)
