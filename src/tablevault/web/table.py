"""A table's page: the instance picker and the grid."""

from starlette.responses import RedirectResponse, Response

from tablevault.web.instances import InstanceView, picker_choices
from tablevault.web.pages import PageRequest, records
from tablevault.web.query import STATES, TESTS, Filter, GridQuery, marks, texts
from tablevault.web.spread import spread_of


def show(visit: PageRequest) -> Response:
    tv, given, shown = visit.tv, visit.given, InstanceView.from_request(visit)
    if "by" in given:  # the form's three fields become one parameter, so that filters add up
        new = Filter(shown.column(given["by"]), given.get("test", "is"), given.get("value", ""))
        added = (
            {new.parameter: new.value if new.takes_value else "1"} if new.value or not new.takes_value else {}
        )
        return RedirectResponse(visit.again(by=None, test=None, value=None, **added), 303)
    query = GridQuery.from_request(visit, shown)
    row = visit.number("row") if "row" in given else None
    paging, rows = query.page(tv, visit.number("page", 1), row)
    marked = marks(tv, shown)
    counts = marked["state"].value_counts()
    return visit.render(
        "table.html",
        shown=shown,
        instances=picker_choices(tv, shown.table, shown.id),
        query=query,
        tests=TESTS,
        paging=paging,
        rows=texts(tv, shown, rows),
        spreads={each: spread for each in shown.columns if (spread := spread_of(tv, shown, each))},
        marked={state: int(counts[state]) for state in STATES if counts.get(state)},
        states={
            (each["row"], each["column"]): each["state"] for each in records(marked[marked["row"].isin(rows)])
        },
        chosen=(row, given.get("column") or next((each.name for each in shown.columns), None)),
    )
