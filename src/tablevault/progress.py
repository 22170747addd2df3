"""Show an execution's progress in a terminal or a notebook."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tablevault.store.notes import waiting_note
from tablevault.store.records import Tally
from tablevault.values.text import money
from tablevault.values.wording import one_line


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def is_watched() -> bool:
    """Whether a person is likely to be looking."""
    return _in_notebook() or bool(sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb")


def say(line: str) -> None:
    print(one_line(line), file=sys.stdout if _in_notebook() else sys.stderr, flush=True)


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
        parts += [_speed(rate), f"{_clock(max(tally.total - done, 0) / rate)} left"]
    if tally.cost or tally.unpriced:
        parts.append("cost unknown" if tally.unpriced else money(tally.cost))
    return f"{name}: {', '.join(parts)}"


def _speed(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.1f}/s" if rate >= 1 else f"{rate * 60:.1f}/min"


def _clock(duration: float) -> str:
    minutes, seconds = divmod(round(duration), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


@contextmanager
def showing(title: str) -> Iterator[Callable[[Tally], None]]:
    """One line that is rewritten as the counts change, and removed at the end."""
    line = _NotebookLine() if _in_notebook() else _TerminalLine()
    since: dict[str | None, tuple[float, int]] = {}

    def show(tally: Tally) -> None:
        made = tally.computed + tally.failed  # reused calls take no time, so they would inflate the rate
        start, first = since.setdefault(tally.builder, (time.monotonic(), made))
        line.write(describe(title, tally, (made - first) / max(time.monotonic() - start, 1e-3)))

    try:
        yield show
    finally:
        line.clear()


class _TerminalLine:
    def __init__(self) -> None:
        self._live: Any = None

    def write(self, text: str) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            self._live = Live(
                console=Console(stderr=True),
                transient=True,
                auto_refresh=False,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._live.start()
        self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def clear(self) -> None:
        if self._live is not None:
            self._live.stop()


class _NotebookLine:
    def __init__(self) -> None:
        # Made here, on the cell's own thread, so that it appears under that cell.
        self._handle = sys.modules["IPython.display"].display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        self._handle.update({"text/plain": text}, raw=True)

    def clear(self) -> None:
        self.write("")
