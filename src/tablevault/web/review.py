"""The review view: one row at a time from a queue, with its source beside its answer."""

from itertools import islice
from typing import Any

from starlette.responses import Response

from tablevault.errors import ArgumentError
from tablevault.web import states
from tablevault.web.contents import cell_data
from tablevault.web.evidence import evidence
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.labels import choices_of, form_for, obstacle
from tablevault.web.pages import PageRequest, one_of
from tablevault.web.queues import QUEUES
from tablevault.web.spread import spread_of

_MOST_CARDS = 25


def show(visit: PageRequest) -> Response:
    shown, column, queue = _chosen(visit)
    return visit.render(
        "review.html",
        **_progress(visit, shown, column, queue),
        columns=[each for each in shown.columns if not obstacle(shown, each)],
        form=form_for(visit, shown, column),
    )


def show_queue(visit: PageRequest) -> Response:
    """Some rows from a place in the queue on. The page asks for them before they are needed."""
    shown, column, queue = _chosen(visit)
    tv, count, cards = visit.tv, min(visit.number("count", 10), _MOST_CARDS), []
    for place, row in islice(QUEUES[queue].entries(tv, shown, column, visit.number("start", 0)), count):
        cell = tv.explain(shown.table, shown.key_at(tv, row), column.name, shown.id, depth=1)
        passages = evidence(visit, shown, cell)
        cards.append({"place": place, "cell": cell, "data": cell_data(tv, shown, cell), "passages": passages})
    return visit.render("cards.html", shown=shown, cards=cards)


def show_progress(visit: PageRequest) -> Response:
    return visit.render("progress.html", **_progress(visit, *_chosen(visit)))


def _progress(visit: PageRequest, shown: InstanceView, column: GridColumn, queue: str) -> dict[str, Any]:
    counts = states.counts(visit.tv, shown).get(column.name, {})
    checked, accuracy = sum(counts.get(each, 0) for each in states.CHECKED), None
    if queue == "sample":
        sample = visit.tv.get_verdicts(shown.table, column.name, sample=checked + 1)
        rest = sample.iloc[sample.attrs["total"] :]
        accuracy = {
            **sample.attrs,
            "is_unasked": len(rest) > 0 and rest["state"].iloc[0] != "unchecked",
            "is_broken": bool((rest["state"] != "unchecked").any()),
        }
    sizes = {name: each.size and each.size(shown, counts) for name, each in QUEUES.items()}
    return {
        "shown": shown,
        "column": column,
        "queue": queue,
        "queues": QUEUES,
        "sizes": sizes,
        "accuracy": accuracy,
    }


def _chosen(visit: PageRequest) -> tuple[InstanceView, GridColumn, str]:
    shown = InstanceView.latest(visit.tv, visit.text("table"))
    column = shown.column(visit.given["column"]) if "column" in visit.given else _likeliest(visit, shown)
    if reason := obstacle(shown, column):
        raise ArgumentError(reason)
    return shown, column, one_of("queue", visit.given.get("queue", "sample"), QUEUES)


def _likeliest(visit: PageRequest, shown: InstanceView) -> GridColumn:
    """The column that is most likely to be reviewed: labels that a builder gave."""

    def promise(column: GridColumn) -> tuple[bool, ...]:
        builder, spread = shown.builder_of(column), spread_of(visit.tv, shown, column)
        is_computed = builder is not None and not builder.get("index")
        return (
            not obstacle(shown, column),
            bool(choices_of(shown, column)),
            is_computed,
            bool(spread and spread.labels),
        )

    if not shown.columns:
        raise ArgumentError(f'table "{shown.table}" has no column to review')
    return max(shown.columns, key=promise)
