"""The history: one line for each operation, newest first, with what it changed and what it cost."""

import json
from collections import defaultdict
from contextlib import suppress
from typing import Any

import msgspec
from starlette.responses import Response

from tablevault.display.rendering import records
from tablevault.errors import ArgumentError, NotFoundError
from tablevault.values import tagged
from tablevault.values.plain import named
from tablevault.vault import TableVault
from tablevault.web.pages import PageRequest, Paging, moment

_MOST_CELLS = 5
_OPERATIONS = """
WITH paid AS (
    SELECT process_id, root_author AS payer, coalesce(sum(cost), 0) AS known,
        count(*) FILTER (unpriced) AS unknown
    FROM _calls WHERE root_author = coalesce(?, root_author) GROUP BY ALL
)
SELECT process_id, kind, status, operation.root_author AS author, operation."table", version, started,
    computed, reused, failed, error, operation.description, arguments, notes,
    coalesce(known, 0) AS cost, coalesce(unknown, 0) AS unpriced, coalesce(payers, '[]') AS payers,
    if(instance_id IN (SELECT instance_id FROM _instances WHERE NOT deleted), instance_id, NULL) AS kept
FROM _operations AS operation LEFT JOIN (
    SELECT process_id, sum(known) AS known, sum(unknown)::BIGINT AS unknown,
        to_json(list({'name': payer, 'cost': known} ORDER BY payer))::VARCHAR AS payers FROM paid GROUP BY ALL
) USING (process_id)
ORDER BY operation._row DESC
"""
_CELLS = """
WITH verdicts AS (
    SELECT key, "column", value, replaced, confirmed, process_id, state, ended_in, verdict._row AS place,
        types[list_position("columns", "column")] AS type,
        if(len(primary_key) = 1, types[list_position("columns", primary_key[1])], NULL) AS key_type,
        lag(state) OVER cell = 'superseded' AS is_again, lag(value) OVER cell AS earlier
    FROM _corrections AS verdict
    LEFT JOIN (SELECT instance_id, "columns", types, primary_key FROM _instances) USING (instance_id)
    WINDOW cell AS (PARTITION BY table_id, key, "column" ORDER BY verdict._row)
), changes AS (
    SELECT process_id, place, key, "column", key_type, type,
        if(confirmed, 'confirmed', 'corrected') AS change, if(is_again, earlier, replaced) AS old,
        value AS new FROM verdicts
    UNION ALL SELECT ended_in, place, key, "column", key_type, type, 'withdrawn', value, replaced
    FROM verdicts WHERE state = 'withdrawn'
)
SELECT *, count(*) OVER (PARTITION BY process_id) AS cells
FROM changes WHERE list_contains(?, process_id)
QUALIFY row_number() OVER (PARTITION BY process_id ORDER BY place) <= ? ORDER BY place
"""


def show(visit: PageRequest) -> Response:
    tv, given = visit.tv, visit.given
    found, log = tv.sql(_OPERATIONS, parameters=[given.get("author")]), tv.get_log()
    options = {
        "author": sorted({*found["author"], *log["author"].dropna()} - {*found["process_id"]}),
        **{name: sorted(found[name].dropna().unique()) for name in ("table", "status")},
    }
    if "author" in given:  # also what they paused, resumed, stopped or paid for
        acted = log.loc[log["author"] == given["author"], "process_id"]
        is_theirs = (found["author"] == given["author"]) | found["process_id"].isin(acted)
        found = found[is_theirs | (found["cost"] > 0)]
    if "table" in given and given["table"] not in options["table"]:
        with suppress(NotFoundError):  # an old name finds the table's whole past
            given = given | {"table": tv.get_descriptions(given["table"])["name"]}
    for name in {"table", "status", "process_id"} & given.keys():
        found = found[found[name] == given[name]]
    paging = Paging(visit.number("page", 1), len(found))
    lines = records(found.iloc[paging.start : paging.stop])
    for line in lines:
        line.update({name: json.loads(line[name]) for name in ("arguments", "payers")})
    # What happened to each operation between its start and its end, and the name that its table had then.
    events = records(log[log["process_id"].isin([line["process_id"] for line in lines])])
    cells = _cells(tv, lines, 1000 if "process_id" in given else _MOST_CELLS)
    page = {"paging": paging, "lines": lines, "cells": cells, "events": events}
    totals = found[["cost", "unpriced"]].sum()
    altered = log.loc[log["event"] == "altered", "line"].tolist()
    return visit.render("history.html", options=options, chosen=given, totals=totals, altered=altered, **page)


def deletion_of(tv: TableVault, table: str | None) -> str | None:
    """Who deleted the table of this name and when, if there is none now."""
    with suppress(NotFoundError):  # with no name, this describes the vault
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


def _cells(tv: TableVault, lines: list[dict[str, Any]], most: int) -> dict[str, list[dict[str, Any]]]:
    """The cells that each operation corrected, confirmed or withdrew."""
    by_id, cells = {each["process_id"]: each for each in lines}, defaultdict(list)
    for cell in records(tv.sql(_CELLS, parameters=[list(by_id) or [""], most])):
        line = by_id[cell["process_id"]]
        key = _value(cell["key"], cell["key_type"])
        key = tuple(key) if type(key) is list else key
        old, new = (_value(cell[name], cell["type"]) for name in ("old", "new"))
        # The answer that came back may be newer than the one that the correction replaced.
        if cell["change"] == "withdrawn" and line["kept"]:
            with suppress(ArgumentError, NotFoundError):
                new = tv.explain(line["table"], key, cell["column"], line["kept"], depth=0).value
        cells[cell["process_id"]].append(cell | {"key": key, "old": old, "new": new})
    return cells


def _value(text: str | None, column_type: str | None) -> Any:
    """`_corrections` gives a text as it is, and any other value as tagged JSON."""
    if text is not None and column_type != "string":
        with suppress(ValueError, msgspec.DecodeError):  # a text in a column of mixed values
            return named(tagged.decode(text.encode()))
    return text
