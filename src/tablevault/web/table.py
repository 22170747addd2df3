"""A table's page: its state, the instance picker, the grid, and its sources' columns beside that."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from starlette.responses import RedirectResponse, Response

from tablevault.display.rendering import records
from tablevault.errors import NotFoundError
from tablevault.web.cells import form_for, texts
from tablevault.web.instances import GridColumn, InstanceView, picker_choices
from tablevault.web.pages import PageRequest, one_of
from tablevault.web.query import FILTER_KINDS, GridQuery, among, key_sql, table_sql
from tablevault.web.spread import spreads


def show(visit: PageRequest) -> Response:
    if "by" in visit.given:
        return _add_filter(visit)
    visit, shown, latest = _instances(visit)
    if "follow" in visit.given:
        return _follow(visit, shown, latest)
    query = _query(visit, _listed(visit, shown))
    row = visit.number("row") if "row" in visit.given else None
    paging, rows = query.page(visit.number("page", 1), row)
    return visit.render(
        "table.html",
        200 if not query.problems else 404 if isinstance(query.problems[0][2], NotFoundError) else 400,
        **_state(visit, shown, latest),
        instances=picker_choices(shown),
        query=query,
        tests=FILTER_KINDS,
        paging=paging,
        rows=rows,
        texts=texts(shown, shown.columns, rows),
        forms={each.name: form_for(visit, shown, each) for each in shown.columns},
        sources=_source_columns(shown),
        beside={each: _beside(shown, *each, rows) for each in query.beside},
        chosen_row=row,
    )


def show_state(visit: PageRequest) -> Response:
    """The counts, distributions and staleness alone, which the page asks for again after a save."""
    visit, shown, latest = _instances(visit)
    return visit.but(page=("tables", shown.table)).render("recount.html", **_state(visit, shown, latest))


def _instances(visit: PageRequest) -> tuple[PageRequest, InstanceView, InstanceView]:
    """The request, the instance that it names, and the latest. Links from the latest follow the latest."""
    latest = InstanceView.load(visit.tv, visit.text("table"))
    if visit.given.get("instance", latest.id) == latest.id:
        return visit.without("instance"), latest, latest
    return visit, InstanceView.from_request(visit), latest


def _query(visit: PageRequest, shown: InstanceView) -> GridQuery:
    sources = _source_columns(shown) if "source" in visit.given else {}
    beside = (sources[name] for name in visit.every("source") if name in sources)
    return replace(GridQuery.from_request(visit, shown), beside=tuple(beside))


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
    status = next((each for each in statuses if each["table"] == shown.table), None)
    return {"shown": shown, "latest": latest, "status_now": status, "spreads": spreads(_query(visit, shown))}


def _add_filter(visit: PageRequest) -> Response:
    """The form's three fields become one parameter, so that filters add up."""
    name, value = one_of("a filter", visit.given.get("test", "is"), FILTER_KINDS), visit.given.get("value")
    test, parameter = FILTER_KINDS[name], f"{name}.{visit.given['by']}"
    value = value if test.takes_value else "1"
    added = {parameter: [*visit.every(parameter), value] if test.adds_up else value} if value else {}
    return RedirectResponse(visit.again(by=None, test=None, value=None, **added), 303)


def _beside(shown: InstanceView, source: InstanceView, column: GridColumn, rows: list[int]) -> list[Any]:
    """For each of some rows of `shown`: the source's row with that key, if any, and its text."""
    places = _places(shown, source, tuple(rows))
    found = sorted(set(places.values()))
    by_row = dict(zip(found, texts(source, [column], found)[column.name], strict=True))
    return [(places[row], by_row[places[row]]) if row in places else (None, None) for row in rows]


def _source_columns(shown: InstanceView) -> dict[str, tuple[InstanceView, GridColumn]]:
    """The columns of each source whose key is part of this table's, so that a row has one match at most.

    Each comes with the instance that was read, which need not be its table's latest.
    """
    edges = (edge for edge in shown.facts["lineage"] if edge.get("table_id") != shown.table_id)
    read = {(edge["table"], edge["instance_id"]): None for edge in edges if edge.get("instance_id")}
    found = []
    for table, instance_id in read:
        with suppress(NotFoundError):  # it was deleted
            source = InstanceView.load(shown.tv, table, instance_id)
            shown.tv.get_arrow(source.table, source.id, columns=[], rows=0)
            if source.key and set(source.key) <= set(shown.key):
                found += [(source, each) for each in source.columns if each.name not in source.key]
    return {f"{source.table}.{column.name}": (source, column) for source, column in found}


@lru_cache(maxsize=8)
def _places(shown: InstanceView, source: InstanceView, rows: tuple[int, ...]) -> dict[int, int]:
    if shown.has_rows_of(source):
        return {row: row for row in rows}

    def keyed(view: InstanceView) -> str:
        return f"SELECT _row AS place, {key_sql(view, source.key)} AS parts FROM {table_sql(view)}"

    wanted = among(list(rows))
    found = shown.tv.sql(
        f"SELECT own.place, other.place FROM ({keyed(shown)} WHERE {wanted.text}) AS own "
        f"JOIN ({keyed(source)}) AS other USING (parts)",
        parameters=wanted.parameters,
    )
    return dict(found.to_numpy().tolist())
