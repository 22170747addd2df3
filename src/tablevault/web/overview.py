"""The overview: lineage, staleness, spend, and the operations that are not finished."""

from starlette.responses import JSONResponse, Response

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.values.text import shorten
from tablevault.web import graph
from tablevault.web.pages import PageRequest, records


def show(visit: PageRequest) -> Response:
    tv = visit.tv
    # Read these first: an operation that ends meanwhile is still listed, so the page will refresh itself.
    operations = list(tv.get_active_processes().values())
    tables = records(tv.status())
    edges = tv.sql(
        'SELECT DISTINCT source_table, "table" FROM _lineage '
        "WHERE list_contains(?, instance_id) ORDER BY 1, 2",
        parameters=[[each["instance_id"] or "" for each in tables] or [""]],
    )
    spend = tv.sql(
        "SELECT coalesce(sum(cost), 0) AS known, count(*) FILTER (unpriced) AS unpriced FROM _calls"
    )
    return visit.render(
        "overview.html",
        description=tv.get_descriptions().get("description"),
        tables=tables,
        drawing=graph.draw([each["table"] for each in tables], edges.itertuples(index=False, name=None)),
        box=(graph.NODE_WIDTH, graph.NODE_HEIGHT),
        spend=records(spend)[0],
        operations=operations,
    )


def show_operations(visit: PageRequest) -> Response:
    return visit.render("operations.html", operations=list(visit.tv.get_active_processes().values()))


def control_operation(visit: PageRequest) -> Response:
    tv, process_id = visit.tv, visit.text("process_id")
    match visit.text("action"):
        case "pause":
            tv.pause_process(process_id)
        case "stop":
            tv.stop_process(process_id)
        case "resume":
            tv.resume_process(process_id, max_cost=_cap(visit.given.get("max_cost", "")), background=True)
            visit.request.app.state.resumed.add(process_id)
        case other:
            raise NotFoundError(f"an operation can pause, resume or stop, not {shorten(other)}")
    return JSONResponse(tv.get_process(process_id).to_dict())


def _cap(text: str) -> float | None:
    try:
        return float(text.strip().removeprefix("$")) if text.strip() else None
    except ValueError:
        raise ArgumentError(f"the cap is a number of USD, such as 2.50, not {shorten(text)}") from None
