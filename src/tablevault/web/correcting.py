"""Save a verdict on a cell: correct it, confirm it, withdraw either, or undo the last of these.

A request names the cell by the instance in which it was seen, and is refused if it has changed since.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.responses import Response

from tablevault.errors import ArgumentError, ConflictError, NotFoundError
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted
from tablevault.web.cells import cell_data, obstacle
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import PageRequest

VERDICTS = ("correct", "confirm", "undo", "withdraw")
_ONE_AT_A_TIME = threading.Lock()


def save(verdict: str, visit: PageRequest) -> Response:
    tv, seen, process_id = visit.tv, InstanceView.from_request(visit), visit.given.get("process_id")
    column = seen.column(visit.text("column"))
    if reason := obstacle(seen, column):
        raise ArgumentError(reason)
    key = seen.key_at(visit.number("row"))

    def cell_in(instance_id: str) -> dict[str, Any]:
        shown = InstanceView.load(tv, seen.table, instance_id)
        return cell_data(shown, shown.explain(key, column.name, depth=0))

    try:
        with _ONE_AT_A_TIME:
            # A page that was left while saving cannot know the outcome, so the next one sends it again.
            done = None
            with suppress(NotFoundError):
                done = tv.get_process(process_id) if process_id else None
            if done is None or done.status != "succeeded":
                write = partial(_write(visit, verdict, column), seen.table, key, column.name, seen=seen.id)
                done = tv.get_process(write(process_id=None if done else process_id))
    except ConflictError as error:
        if "application/json" not in visit.request.headers.get("accept", ""):
            raise
        return _json(409, message=str(error), cell=cell_in(error.instance_id))
    assert done.instance_id is not None  # a verdict ends with one, even if it changed nothing
    return _json(200, process_id=done.id, instance=done.instance_id, cell=cell_in(done.instance_id))


def _write(visit: PageRequest, verdict: str, column: GridColumn) -> Callable[..., str]:
    """The vault's method for a verdict, with the arguments that only this verdict has."""
    tv, given, reason = visit.tv, visit.given, visit.given.get("reason", "")
    if verdict == "correct":
        value = None if "null" in given and not given.get("value") else _parse(visit, column)
        return partial(tv.correct, value=value, reason=reason, strict="anyway" not in given)
    if verdict == "confirm":
        return partial(tv.confirm, reason=reason)
    return partial(tv.withdraw_correction, undoing=visit.text("undoing") if verdict == "undo" else None)


def _json(status: int, **content: Any) -> Response:
    """In ASCII, since a text may hold a lone surrogate."""
    return Response(json.dumps(content), status, media_type="application/json")


def _parse(visit: PageRequest, column: GridColumn) -> Any:
    """The vault itself reads numbers, dates and booleans from text."""
    text = visit.text("value")
    if not column.is_nested:
        return text if "exact" in visit.given else text.replace("\r\n", "\n")  # as a plain form sends breaks
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        wanted = type_wanted(column.type)
        raise ArgumentError(f'column "{column.name}" takes {wanted}, not {shorten(text)}') from None
