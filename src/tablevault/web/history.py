"""The operation log, newest first, by author, table and status."""

from starlette.responses import Response

from tablevault.web.pages import PageRequest, Paging, records


def show(visit: PageRequest) -> Response:
    log = visit.tv.get_log().iloc[::-1]
    # The line that began a long-finished operation says "running", which would read as its state now.
    log = log.assign(status=log["status"].where(log["status"] != "running").fillna(log["event"]))
    options = {name: sorted(log[name].dropna().unique()) for name in ("author", "table", "status")}
    for name in (*options, "process_id"):
        if name in visit.given:
            log = log[log[name] == visit.given[name]]
    paging = Paging.nearest(visit.number("page", 1), len(log))
    lines = records(log.iloc[paging.start : paging.stop])
    described = visit.tv.sql(
        "SELECT process_id, description FROM _operations WHERE list_contains(?, process_id)",
        parameters=[[each["process_id"] or "" for each in lines] or [""]],
    )
    descriptions = {each["process_id"]: each["description"] for each in records(described)}
    return visit.render(
        "history.html", options=options, paging=paging, lines=lines, descriptions=descriptions
    )
