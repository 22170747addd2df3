"""The review view: one row at a time from a queue of rows, with its source beside its answer."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from starlette.responses import Response

from tablevault.errors import ArgumentError
from tablevault.web.cells import cell_data, choices_of, evidence, form_for, is_answer, obstacle, quoted_source
from tablevault.web.instances import WIDTH, GridColumn, InstanceView
from tablevault.web.pages import CHECKED, STATES, PageRequest, one_of
from tablevault.web.spread import spread_of

_SAMPLE_STEP = 200
_MOST_CARDS = 25
_QUEUES = ("sample", "unchecked", *(name for name, state in STATES.items() if state.queue))
"""Every queue but the first two holds the rows in the state of its name."""


def _waiting(shown: InstanceView, column: GridColumn, queue: str, start: int) -> Iterator[tuple[int, int]]:
    """From a place in a queue on: each waiting row's place in the queue, and its position in the instance."""
    if queue in STATES:
        yield from ((row, row) for row in shown.rows_in((queue,), column) if row >= start)
        return
    checked = set(shown.rows_in(CHECKED, column))
    if queue == "unchecked":
        yield from ((row, row) for row in range(start, shown.rows) if row not in checked)
        return
    while start < shown.rows:
        stop = start + len(checked) + _SAMPLE_STEP
        order = shown.tv.get_verdicts(shown.table, column.name, sample=stop)["row"].tolist()
        for place, row in enumerate(order[start:], start):
            if row not in checked and row < shown.rows:
                yield place, row
        start = stop


def show(visit: PageRequest) -> Response:
    shown, column, queue = _chosen(visit)
    return visit.render("review.html", **_tally(shown, column, queue), form=form_for(visit, shown, column))


def show_queue(visit: PageRequest) -> Response:
    """Some rows from a place in the queue on. The page asks for them before they are needed."""
    shown, column, queue = _chosen(visit)
    count, cards = min(visit.number("count", 10), _MOST_CARDS), []
    rows: Iterable[tuple[int, int]] = islice(_waiting(shown, column, queue, visit.number("start", 0)), count)
    if "row" in visit.given:  # just that one, as it was in some instance, whether or not it is waiting
        shown, rows = InstanceView.from_request(visit), [(0, visit.number("row"))]
    for place, row in rows:
        cell = shown.explain(shown.key_at(row), column.name, width=visit.number("width", WIDTH))
        sources = {"passages": evidence(visit, shown, cell), "quoted": quoted_source(shown, cell)}
        cards.append({"place": place, "cell": cell, "data": cell_data(shown, cell), **sources})
    return visit.render("cards.html", shown=shown, cards=cards)


def show_progress(visit: PageRequest) -> Response:
    aside = [int(each) for each in visit.every("aside") if each.isdecimal() and len(each) < 19]
    return visit.render("progress.html", **_tally(*_chosen(visit), aside))


def _tally(shown: InstanceView, column: GridColumn, queue: str, aside: Sequence[int] = ()) -> dict[str, Any]:
    counts = shown.state_counts().get(column.name, {})
    checked, accuracy = sum(counts.get(each, 0) for each in CHECKED), None
    if queue == "sample":
        size = checked + len(aside) + 1
        sample = shown.tv.get_verdicts(shown.table, column.name, sample=size, set_aside=aside)
        rest = sample.iloc[sample.attrs["total"] + sample.attrs.get("set_aside", 0) :]
        has_verdict = (rest["state"] != "unchecked").tolist()
        accuracy = {**sample.attrs, "is_unasked": any(has_verdict[:1]), "is_broken": any(has_verdict)}
    columns = [each for each in shown.columns if not obstacle(shown, each)]
    chosen = {"shown": shown, "column": column, "queue": queue}
    return chosen | {"columns": columns, "queues": _QUEUES, "checked": checked, "accuracy": accuracy}


def _chosen(visit: PageRequest) -> tuple[InstanceView, GridColumn, str]:
    shown = InstanceView.load(visit.tv, visit.text("table"))
    column = shown.column(visit.given["column"]) if "column" in visit.given else _likeliest(shown)
    if reason := obstacle(shown, column):
        raise ArgumentError(reason)
    return shown, column, one_of("queue", visit.given.get("queue", "sample"), _QUEUES)


def _likeliest(shown: InstanceView) -> GridColumn:
    """The column that is most likely to be reviewed: labels that a builder gave."""

    def rank(column: GridColumn) -> tuple[bool, ...]:
        is_computed, spread = is_answer(shown, column.name), spread_of(shown, column)
        has_labels = bool(spread and spread.labels)
        return not obstacle(shown, column), bool(choices_of(shown, column)), is_computed, has_labels

    if not shown.columns:
        raise ArgumentError(f'table "{shown.table}" has no column to review')
    return max(shown.columns, key=rank)
