"""The queues of the review view: which rows of a column are waiting for a verdict, and in which order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tablevault.vault import TableVault
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.states import CHECKED, STATES, rows_in

Entries = Iterator[tuple[int, int]]
"""Each waiting row's place in the queue's order, and its position in the instance."""
_SAMPLE_STEP = 200


@dataclass(frozen=True)
class Queue:
    title: str
    entries: Callable[[TableVault, InstanceView, GridColumn, int], Entries]
    """From a place on."""
    size: Callable[[InstanceView, dict[str, int]], int] | None = None
    """From the column's count of each state. The sample has none: it is checked until it says enough."""
    is_rare: bool = False


def _sample(tv: TableVault, shown: InstanceView, column: GridColumn, start: int) -> Entries:
    checked = set(rows_in(tv, shown, CHECKED, column))
    while start < shown.rows:
        stop = start + len(checked) + _SAMPLE_STEP
        order = tv.get_verdicts(shown.table, column.name, sample=stop)["row"].tolist()
        yield from (
            (at, row)
            for at, row in enumerate(order[start:], start)
            if row not in checked and row < shown.rows
        )
        start = stop


def _unchecked(tv: TableVault, shown: InstanceView, column: GridColumn, start: int) -> Entries:
    checked = set(rows_in(tv, shown, CHECKED, column))
    return ((row, row) for row in range(start, shown.rows) if row not in checked)


def _in_state(state: str, tv: TableVault, shown: InstanceView, column: GridColumn, start: int) -> Entries:
    return ((row, row) for row in rows_in(tv, shown, (state,), column) if row >= start)


def _state_queue(state: str) -> Queue:
    return Queue(
        state.capitalize(),
        partial(_in_state, state),
        lambda shown, counts: counts.get(state, 0),
        STATES[state].is_rare,
    )


QUEUES = {
    "sample": Queue("Random sample", _sample),
    "unchecked": Queue(
        "Unchecked",
        _unchecked,
        lambda shown, counts: shown.rows - sum(counts.get(each, 0) for each in CHECKED),
    ),
    **{name: _state_queue(name) for name, state in STATES.items() if state.has_queue},
}
