"""Counts calls without trusting the vault's own counts."""

import itertools

_ticks = itertools.count()
tick = _ticks.__next__
"""Threads may share it."""


class Calls:
    """The calls made since this object was."""

    def __init__(self) -> None:
        self._start = tick()

    def total(self) -> int:
        self._start += 1  # reading the counter moves it
        return tick() - self._start
