"""A table's page: its state, the instance picker and the grid."""

from typing import Any

from starlette.responses import RedirectResponse, Response

from tablevault.web import states
from tablevault.web.contents import place_of, texts
from tablevault.web.filters import TESTS
from tablevault.web.instances import InstanceView, picker_choices
from tablevault.web.labels import form_for
from tablevault.web.pages import PageRequest, one_of, records
from tablevault.web.query import GridQuery
from tablevault.web.sources import source_columns
from tablevault.web.spread import spreads
from tablevault.web.traits import traits_of


def show(visit: PageRequest) -> Response:
    if "by" in visit.given:
        return _add_filter(visit)
    tv, given = visit.tv, visit.given
    visit, shown, latest = _instances(visit)
    if "follow" in given:
        return _follow(visit, shown, latest)
    query = GridQuery.from_request(visit, _listed(visit, shown))
    row = visit.number("row") if "row" in given else None
    paging, rows = query.page(tv, visit.number("page", 1), row)
    sources = source_columns(tv, shown)
    return visit.render(
        "table.html",
        query.problems[0].status if query.problems else 200,
        **_state(visit, shown, latest),
        place_of=place_of,
        instances=picker_choices(tv, shown),
        query=query,
        tests=TESTS,
        paging=paging,
        rows=rows,
        texts=texts(tv, shown, shown.columns, rows),
        states=states.states_at(tv, shown, rows),
        spreads=spreads(tv, query),
        forms={each.name: form_for(visit, shown, each) for each in shown.columns},
        sources=sources,
        beside={
            sources[name]: sources[name].cells(tv, shown, rows)
            for name in visit.every("source")
            if name in sources
        },
        chosen=(row, given.get("column") or next((each.name for each in shown.columns), None)),
    )


def show_state(visit: PageRequest) -> Response:
    """The counts and the staleness alone, which the page asks for again after a save."""
    visit, shown, latest = _instances(visit)
    return visit.at("tables", shown.table).render("state.html", **_state(visit, shown, latest))


def _instances(visit: PageRequest) -> tuple[PageRequest, InstanceView, InstanceView]:
    """The request, the instance that it names, and the latest. Links from the latest follow the latest."""
    latest = InstanceView.latest(visit.tv, visit.text("table"))
    if visit.given.get("instance", latest.id) == latest.id:
        return visit.without("instance"), latest, latest
    return visit, InstanceView.from_request(visit), latest


def _follow(visit: PageRequest, seen: InstanceView, latest: InstanceView) -> Response:
    """Open a cell with the verdicts given since it was seen, each of which made a newer instance."""
    is_same_run = seen.built == latest.built and seen.has_rows_of(latest)
    cell = {name: visit.given.get(name) for name in ("row", "column")}
    return RedirectResponse(visit.again(follow=None, instance=None if is_same_run else seen.id, **cell), 303)


def _listed(visit: PageRequest, shown: InstanceView) -> InstanceView:
    """The instance whose filter results are being paged through.

    Corrected rows may cease to match. Were they dropped at once, the next page would skip as many.
    """
    if "listed" not in visit.given:
        return shown
    listed = InstanceView.load(visit.tv, shown.table, visit.text("listed"))
    return listed if listed.has_rows_of(shown) and listed.built == shown.built else shown


def _state(visit: PageRequest, shown: InstanceView, latest: InstanceView) -> dict[str, Any]:
    statuses = records(visit.tv.status()) if shown.id == latest.id else []
    return {
        "shown": shown,
        "latest": latest,
        "status_now": next((each for each in statuses if each["table"] == shown.table), None),
        "marked": states.counts(visit.tv, shown),
        "traits": traits_of(visit.tv, shown),
    }


def _add_filter(visit: PageRequest) -> Response:
    """The form's three fields become one parameter, so that filters add up."""
    name, value = one_of("a filter", visit.given.get("test", "is"), TESTS), visit.given.get("value")
    test, parameter = TESTS[name], f"{name}.{visit.given['by']}"
    value = value if test.takes_value else "1"
    added = {parameter: [*visit.every(parameter), value] if test.adds_up else value} if value else {}
    return RedirectResponse(visit.again(by=None, test=None, value=None, **added), 303)
