"""The history: one line for each operation, newest first, with what it changed and what it cost."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from tablevault.errors import ArgumentError, NotFoundError
from tablevault.vault import TableVault
from tablevault.web.pages import PageRequest, Paging, moment, plainly, records

_MOST_CELLS = 5
_OPERATIONS = """
SELECT process_id, kind, status, operation.root_author AS author, operation."table", version, started,
    computed, reused, failed, error, operation.description, arguments, notes,
    coalesce(known, 0) AS cost, coalesce(unknown, 0) AS unpriced,
    if(instance_id IN (SELECT instance_id FROM _instances WHERE NOT deleted), instance_id, NULL) AS kept
FROM _operations AS operation LEFT JOIN (
    SELECT process_id, sum(cost) AS known, count(*) FILTER (unpriced) AS unknown FROM _calls GROUP BY ALL
) USING (process_id)
ORDER BY operation._row DESC
"""
_CELLS = """
WITH verdicts AS (
    SELECT key, "column", value, replaced, confirmed, process_id, state, ended_in, _row AS place,
        lag(state) OVER cell = 'superseded' AS is_again, lag(value) OVER cell AS earlier
    FROM _corrections WINDOW cell AS (PARTITION BY table_id, key, "column" ORDER BY _row)
), changes AS (
    SELECT process_id, place, key, "column", if(confirmed, 'confirmed', 'corrected') AS change,
        if(is_again, earlier, replaced) AS old, value AS new FROM verdicts
    UNION ALL SELECT ended_in, place, key, "column", 'withdrawn', value, replaced
    FROM verdicts WHERE state = 'withdrawn'
)
SELECT process_id, key, "column", change, old, new, count(*) OVER (PARTITION BY process_id) AS cells
FROM changes WHERE list_contains(?, process_id)
QUALIFY row_number() OVER (PARTITION BY process_id ORDER BY place) <= ? ORDER BY place
"""


def show(visit: PageRequest) -> Response:
    tv, given = visit.tv, visit.given
    found, log = tv.sql(_OPERATIONS), tv.get_log()
    options = {
        "author": sorted({*found["author"], *log["author"].dropna()} - {*found["process_id"]}),
        **{name: sorted(found[name].dropna().unique()) for name in ("table", "status")},
    }
    if "author" in given:  # also what they paused, resumed or stopped
        acted = log.loc[log["author"] == given["author"], "process_id"]
        found = found[(found["author"] == given["author"]) | found["process_id"].isin(acted)]
    if "table" in given:
        given = given | {"table": _name_now(tv, given["table"], options["table"])}
    for name in {"table", "status", "process_id"} & given.keys():
        found = found[found[name] == given[name]]
    paging = Paging(visit.number("page", 1), len(found))
    lines = records(found.iloc[paging.start : paging.stop])
    for line in lines:
        line["arguments"] = json.loads(line["arguments"])
    # What happened to each operation between its start and its end, and the name that its table had then.
    events = defaultdict(list)
    for each in records(log[log["process_id"].isin([line["process_id"] for line in lines])]):
        events[each["process_id"]].append(each)
    return visit.render(
        "history.html",
        options=options,
        chosen=given,
        paging=paging,
        lines=lines,
        total=float(found["cost"].sum()),
        unpriced=int(found["unpriced"].sum()),
        cells=_cells(tv, lines, 1000 if "process_id" in given else _MOST_CELLS),
        events=events,
        altered=log.loc[log["event"] == "altered", "line"].tolist(),
    )


def deletion_of(tv: TableVault, table: str | None) -> str | None:
    """Who deleted the table of this name and when, if there is none now."""
    if table is None:
        return None
    with suppress(NotFoundError):
        tv.get_descriptions(table)
        return None
    found = tv.sql(
        'SELECT gone."table", deletion.root_author, deletion.ended '
        "FROM _tables AS gone JOIN _operations AS deletion USING (table_id) "
        "WHERE kind = 'delete_table' AND status = 'succeeded' "
        'AND (lower(gone."table") = lower($name) OR list_contains(aliases, $name)) ORDER BY ended DESC',
        parameters={"name": table},
    )
    if found.empty:
        return None
    name, author, time = found.iloc[0]
    return f'The table "{name}" was deleted by {author} at {moment(time)}. History keeps its past.'


def _name_now(tv: TableVault, name: str, logged: list[str]) -> str:
    """An old name finds the table's whole past."""
    with suppress(NotFoundError):
        return name if name in logged else str(tv.get_descriptions(name)["name"])
    return name


def _cells(tv: TableVault, lines: list[dict[str, Any]], most: int) -> dict[str, list[dict[str, Any]]]:
    """The cells that each operation corrected, confirmed or withdrew."""
    by_id, cells = {each["process_id"]: each for each in lines}, defaultdict(list)
    for cell in records(tv.sql(_CELLS, parameters=[list(by_id) or [""], most])):
        line = by_id[cell["process_id"]]
        # The answer that came back may be newer than the one that the correction replaced.
        if cell["change"] == "withdrawn" and line["kept"]:
            with suppress(ArgumentError, NotFoundError, ValueError):
                is_list = len(tv.get_descriptions(line["table"], line["kept"])["primary_key"]) > 1
                key = tuple(json.loads(cell["key"])) if is_list else cell["key"]
                value = tv.explain(line["table"], key, cell["column"], line["kept"], depth=0).value
                cell["new"] = None if value is None else plainly(tv, value)
        cells[cell["process_id"]].append(cell)
    return cells
