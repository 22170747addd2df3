"""The operations that need an eye: unfinished ones, and runs that failed. Pause, resume and stop."""

from typing import Any

from starlette.responses import JSONResponse, Response

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.values.text import shorten
from tablevault.vault import TableVault
from tablevault.web.pages import PageRequest, records

_RUNS = ["execute_instance", "build", "refresh", "run", "ingest"]
_MOST_FAILURES = 5


def show(visit: PageRequest) -> Response:
    return visit.render("operations.html", **watched(visit.tv))


def watched(tv: TableVault) -> dict[str, Any]:
    """A failed run stays listed until that version of its table is run again."""
    active = list(tv.get_active_processes().values())
    found = tv.get_dataframe("_operations")[::-1]
    found = found[found["kind"].isin(_RUNS)]
    places = found.assign(table=found["table"].str.lower(), version=found["version"].fillna("base"))
    runs = records(found[~places.duplicated(["table", "version"])].drop(columns="notes"))
    return {
        "operations": active,
        "failures": [each for each in runs if each["status"] == "failed"][:_MOST_FAILURES],
        "last_run": f"{runs[0]['process_id']}:{runs[0]['status']}" if runs else "",
    }


def control(visit: PageRequest) -> Response:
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
