"""The operation log, newest first, by author, table and status."""

from starlette.responses import Response

from tablevault.web.pages import Paging, Visit, records


def show(visit: Visit) -> Response:
    log = visit.tv.get_log().iloc[::-1]
    # The line that began a long-finished operation says "running", which would read as its state now.
    log = log.assign(status=log["status"].where(log["status"] != "running").fillna(log["event"]))
    options = {name: sorted(log[name].dropna().unique()) for name in ("author", "table", "status")}
    for name in (*options, "process_id"):
        if name in visit.given:
            log = log[log[name] == visit.given[name]]
    paging = Paging.nearest(visit.number("page", 1), len(log))
    return visit.render(
        "history.html", options=options, paging=paging, lines=records(log.iloc[paging.start : paging.stop])
    )
