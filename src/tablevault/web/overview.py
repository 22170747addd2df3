"""The overview: lineage, each table's versions and state, unfinished and failed operations, and spend."""

from typing import Any

import pandas as pd
from starlette.responses import JSONResponse, Response

from tablevault.display.rendering import records
from tablevault.errors import ArgumentError, NotFoundError
from tablevault.values.text import money, shorten
from tablevault.vault import TableVault
from tablevault.web.instances import InstanceView
from tablevault.web.pages import PageRequest, rounded_to_add_up


def show(visit: PageRequest) -> Response:
    tv = visit.tv
    # Read these first: an operation that ends meanwhile is still listed, so the page will refresh itself.
    operations = watched(tv)
    tables = records(tv.status())
    ids = {each["table"]: each["instance_id"] for each in tables if each["instance_id"]}
    views = {name: InstanceView.load(tv, name, instance_id) for name, instance_id in ids.items()}
    names = {each.table_id: name for name, each in views.items()}
    reads = ((edge.get("table_id"), name) for name, each in views.items() for edge in each.facts["lineage"])
    edges = {(names[source], name) for source, name in reads if source in names}
    graph = {"tables": tables, "views": views, "edges": edges}
    return visit.render("overview.html", **operations, **graph, spend=spend(tv))


_RUNS = ["execute_instance", "build", "refresh", "run", "ingest"]
_MOST_FAILURES = 5


def watched(tv: TableVault) -> dict[str, Any]:
    """The unfinished operations and the failed runs. A run is listed until its version is run again."""
    active = list(tv.get_active_processes().values())
    found = tv.get_dataframe("_operations")[::-1]
    ended, found = found["ended"].count(), found[found["kind"].isin(_RUNS)]
    places = found.assign(table=found["table"].str.lower(), version=found["version"].fillna("base"))
    runs = records(found[~places.duplicated(["table", "version"])].drop(columns="notes"))
    failures = [each for each in runs if each["status"] == "failed"][:_MOST_FAILURES]
    return {"operations": active, "failures": failures, "ended": ended}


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


_WAYS = {
    "table": '"table"',
    "version": "\"table\" || ' (' || version || ')'",
    "column": "\"table\" || '.' || array_to_string(\"columns\", ', ')",
    "model": "coalesce(model, 'no model')",
    "author": "root_author",
}
_MOST_SHARES = 12


def spend(tv: TableVault) -> dict[str, Any]:
    """From one reading of the ledger, with unfinished runs. Each breakdown adds up to the same total."""
    names = ", ".join(f"coalesce({text}, 'unknown') AS by_{way}" for way, text in _WAYS.items())
    found = tv.sql(
        f"SELECT {names}, coalesce(sum(cost), 0) AS known, count(*) FILTER (unpriced) AS unknown "
        "FROM _calls WHERE cost <> 0 OR unpriced GROUP BY ALL"
    )
    total = float(found["known"].sum())
    ways = {way: _shares(found, f"by_{way}", total) for way in _WAYS} if len(found) else {}
    unpriced = int(found["unknown"].sum())  # calls that the total leaves out
    return {"total": money(total), "unpriced": unpriced, "ways": ways}


def _shares(found: pd.DataFrame, by: str, total: float) -> list[tuple[str, str, float, int]]:
    """For each part: its name, its cost, its share of the total, and its calls at an unknown price."""
    sums = found.groupby(by)[["known", "unknown"]].sum()
    listed = list(sums.sort_values("known", ascending=False, kind="stable").itertuples(name=None))
    if len(rest := listed[_MOST_SHARES - 1 :]) > 1:
        others = (f"{len(rest):,} others", sum(each[1] for each in rest), sum(each[2] for each in rest))
        listed = [*listed[: _MOST_SHARES - 1], others]
    texts = rounded_to_add_up([cost for _, cost, _ in listed], total)
    parts = zip(listed, texts, strict=True)
    return [(name, text, cost / total if total else 0, unpriced) for (name, cost, unpriced), text in parts]
