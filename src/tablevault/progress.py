"""Show a write's progress in a terminal or a notebook, and then its outcome."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import takewhile
from typing import Any
from weakref import WeakSet

import pandas as pd

from tablevault.display.rendering import for_notebook
from tablevault.errors import TableVaultError
from tablevault.reads.api import Reads
from tablevault.reads.contents import beside_source
from tablevault.reads.listing import with_artifact_names
from tablevault.reads.processes import Process
from tablevault.store.notes import waiting_note
from tablevault.store.records import Tally
from tablevault.values.column import positions
from tablevault.values.convert import to_pandas
from tablevault.values.text import money
from tablevault.values.wording import one_line

_VAULTS: WeakSet[Any] = WeakSet()
"""The vaults that are open in a notebook."""
_SUMMARIES: dict[str, Any] = {}
"""The display of each summary that the running cell has shown, by operation."""
_FIRST_ROWS = 5


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def _in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def is_watched() -> bool:
    """Whether a person is likely to be looking."""
    return _in_notebook() or bool(sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb")


def announce(process: Process) -> None:
    if (shown := say(one_line(process.summary()))) is not None:
        _SUMMARIES[process.id] = shown


def say(line: str) -> Any:
    """Gives the display, in a notebook."""
    if _in_notebook():
        return _display(line)
    print(line, file=sys.stderr, flush=True)
    return None


def describe(title: str, tally: Tally, rate: float) -> str:
    """The line for a run that makes `rate` calls a second."""
    name = f"{title}.{tally.builder}" if tally.builder else title
    if tally.waiting_for:
        return f"{name}: {waiting_note(tally.waiting_for)}"
    if tally.moved:
        return f"{name}: {tally.moved[0] / 1e6:,.1f} of {tally.moved[1] / 1e6:,.1f} MB"
    if not tally.total:
        return f"{name}: working"
    done = tally.computed + tally.reused + tally.failed
    parts = [f"{done:,}/{tally.total:,} done", f"{tally.reused:,} reused", f"{tally.failed:,} failed"]
    if rate > 0:
        speed = f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"
        parts += [speed, f"{_clock(max(tally.total - done, 0) / rate)} left"]
    if tally.cost or tally.unpriced:
        parts.append("cost unknown" if tally.unpriced else money(tally.cost))
    return f"{name}: {', '.join(parts)}"


def _clock(duration: float) -> str:
    minutes, seconds = divmod(round(duration), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextmanager
def showing(title: str) -> Iterator[Callable[[Tally], None]]:
    """One line that is rewritten as the counts change, and removed at the end."""
    since: dict[str | None, tuple[float, int]] = {}

    def show(tally: Tally) -> None:
        made = tally.computed + tally.failed  # reused calls take no time, so they would inflate the rate
        start, first = since.setdefault(tally.builder, (time.monotonic(), made))
        write(describe(title, tally, (made - first) / max(time.monotonic() - start, 1e-3)))

    with _notebook_line() if _in_notebook() else _terminal_line() as write:
        yield show


@contextmanager
def _terminal_line() -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console(stderr=True)
    live = Live(console=console, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty())

    def write(text: str) -> None:
        live.start()  # not before there is a line, so that a quick run leaves the terminal alone
        live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    try:
        yield write
    finally:
        live.stop()


@contextmanager
def _notebook_line() -> Iterator[Callable[[str], None]]:
    handle = _display("")  # here, on the cell's own thread, so that it appears under that cell
    try:
        yield lambda text: handle.update({"text/plain": text}, raw=True)
    finally:
        handle.update({}, raw=True)


def _display(text: str) -> Any:
    return sys.modules["IPython.display"].display({"text/plain": text}, raw=True, display_id=True)


def show_results_of(tv: Reads) -> None:
    """Have IPython show what this vault's writes and `diff` return.

    Those stay plain strings, lists and dataframes, since msgspec and YAML refuse a subclass of `str`.
    """
    if (shell := _shell()) and tv._actor.call is None:
        _add_formatters(shell)
        _VAULTS.add(tv)


@cache
def _add_formatters(shell: Any) -> None:
    shell.events.register("pre_run_cell", lambda cell: _SUMMARIES.clear())
    formatter = shell.display_formatter.formatters["text/html"]
    for kind in (str, list, pd.DataFrame):
        formatter.for_type(kind, partial(_as_html, formatter.for_type(kind)))


def _as_html(earlier: Callable[[Any], Any] | None, value: Any) -> Any:
    """A value that is no result of ours is shown as before: by the `earlier` formatter, or by itself."""
    if isinstance(value, pd.DataFrame):
        if value.attrs.keys() >= {"old", "new", "builders", "code"} and "change" in value:
            return for_notebook("diff.html", diff=value)
    elif type(value) in (str, list):
        ids = [value] if isinstance(value, str) else value
        if ids and len(writes := list(takewhile(bool, map(_outcome, ids)))) == len(ids):
            for process_id in _SUMMARIES.keys() & ids:  # or they would be shown twice
                _SUMMARIES.pop(process_id).update({}, raw=True)
            return for_notebook("writes.html", writes=writes)
    return earlier(value) if earlier else getattr(value, "_repr_html_", lambda: None)()


def _outcome(value: Any) -> tuple[Process, Any, pd.DataFrame | None] | None:
    """If the value is the id of an operation: that, any instance that it has, and the first rows."""
    if type(value) is str and (value.startswith("op_") or value in _SUMMARIES):
        for tv in list(_VAULTS):
            with suppress(TableVaultError):  # it is not this vault's
                process = tv.get_process(value)
                if process.rows is None:
                    return process, None, None
                instance = tv._instance(process.table, process.instance_id)
                first = instance.frame(rows=positions(min(_FIRST_ROWS, instance.info.rows)))
                rows = to_pandas(beside_source(tv._store, instance, first))
                return process, instance, with_artifact_names(rows, tv._store.layout)
    return None
