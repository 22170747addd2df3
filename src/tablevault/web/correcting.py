"""Correct a cell, or withdraw its correction."""

import json
from typing import Any

from starlette.responses import JSONResponse, Response

from tablevault.errors import ArgumentError, TableVaultError
from tablevault.values.text import as_text
from tablevault.web.instances import GridColumn, InstanceView, latest_id
from tablevault.web.pages import PageRequest, records


class Superseded(TableVaultError):
    """The table has changed since the page showed the cell that is being corrected."""


def obstacle(shown: InstanceView, column: GridColumn) -> str | None:
    """Why the page offers no correction for this column."""
    if not shown.key:
        return "This table has no primary key, which a correction needs."
    if column.name in shown.key:
        return "A key cannot be corrected; fix its source."
    if column.is_artifact:  # its value is a path, and a request must not make the server read one
        return "To correct an artifact, give tv.correct() the path of a file."
    if column.type == "binary":
        return "To correct bytes, use tv.correct()."
    return None


def correct(visit: PageRequest) -> Response:
    shown, key, column = _target(visit)
    value = None if "null" in visit.given else _parse(column, visit.text("value"))
    reason = visit.given.get("reason", "")
    strict = "anyway" not in visit.given
    return _outcome(
        visit, visit.tv.correct(shown.table, key, column.name, value, reason=reason, strict=strict)
    )


def withdraw(visit: PageRequest) -> Response:
    shown, key, column = _target(visit)
    return _outcome(visit, visit.tv.withdraw_correction(shown.table, key, column.name))


def _outcome(visit: PageRequest, process_id: str) -> Response:
    return JSONResponse({"process_id": process_id, "instance": visit.tv.get_process(process_id).instance_id})


def _target(visit: PageRequest) -> tuple[InstanceView, Any, GridColumn]:
    shown, row = InstanceView.from_request(visit), visit.number("row")
    column = shown.column(visit.text("column"))
    if reason := obstacle(shown, column):
        raise ArgumentError(reason)
    key = shown.key_at(visit.tv, row)
    if not is_current(visit, shown, row, column):
        raise Superseded(
            f'"{shown.table}" has a newer instance, in which this cell may differ. Nothing was changed. '
            "Open the latest instance and look again."
        )
    return shown, key, column


def is_current(visit: PageRequest, shown: InstanceView, row: int, column: GridColumn) -> bool:
    """Whether every newer instance only corrected other cells. That lets several people review at once."""
    latest = step = InstanceView.load(visit.tv, shown.table, latest_id(visit.tv, shown.table))
    if latest.id == shown.id:
        return True
    while step.id != shown.id:
        if not step.edited or step.origin is None:
            return False
        step = InstanceView.load(visit.tv, shown.table, step.origin)
    wanted = [*shown.key, column.name]
    if row >= latest.rows or not {each for each in shown.columns if each.name in wanted} <= {*latest.columns}:
        return False
    then, now = (
        records(visit.tv.get_dataframe(shown.table, each.id, columns=[column.name], rows=[row]))[0]
        for each in (shown, latest)
    )
    return as_text(then) == as_text(now) and shown.key_at(visit.tv, row) == latest.key_at(visit.tv, row)


def _parse(column: GridColumn, text: str) -> Any:
    """The vault itself reads numbers, dates and booleans from text."""
    if not column.is_nested:
        return text.replace("\r\n", "\n")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(
            f'column "{column.name}" takes JSON, with text in double quotes: {error}'
        ) from None
