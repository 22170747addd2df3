"""Save a verdict on a cell: correct it, confirm it, withdraw either, or undo the last of these.

A request names the cell by the instance in which it was seen, and is refused if it has changed since.
"""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.responses import Response

from tablevault.errors import ArgumentError, ConflictError, NotFoundError
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted
from tablevault.web.cells import cell_data, obstacle
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import PageRequest

_ONE_AT_A_TIME = threading.Lock()


class _SeenCell:
    """The cell that a request names, in the instance in which the reviewer saw it."""

    def __init__(self, visit: PageRequest) -> None:
        self.tv, self.seen = visit.tv, InstanceView.from_request(visit)
        self.column = self.seen.column(visit.text("column"))
        if reason := obstacle(self.seen, self.column):
            raise ArgumentError(reason)
        self.key = self.seen.key_at(visit.number("row"))
        self.process_id = visit.given.get("process_id")

    def write(self, method: Callable[..., str], *value: Any, **options: Any) -> str:
        place = self.seen.table, self.key, self.column.name
        return method(*place, *value, seen=self.seen.id, process_id=self.process_id, **options)

    def data(self, instance_id: str) -> dict[str, Any]:
        shown = InstanceView.load(self.tv, self.seen.table, instance_id)
        return cell_data(shown, shown.explain(self.key, self.column.name, depth=0))


def _saving(write: Callable[[PageRequest, _SeenCell], str]) -> Callable[[PageRequest], Response]:
    """Make a route of a function that writes one verdict and returns its operation's id."""

    def write_once(visit: PageRequest, cell: _SeenCell) -> str:
        """A page that was left while saving cannot know the outcome, so the next one sends it again."""
        with _ONE_AT_A_TIME:
            with suppress(NotFoundError):
                if cell.process_id:
                    earlier = cell.tv.get_process(cell.process_id)
                    if earlier.status == "succeeded":
                        return earlier.id
                    cell.process_id = None
            return write(visit, cell)

    def save(visit: PageRequest) -> Response:
        cell = _SeenCell(visit)
        try:
            done = visit.tv.get_process(write_once(visit, cell))
        except ConflictError as error:
            if "application/json" not in visit.request.headers.get("accept", ""):
                raise
            return _json(409, message=str(error), cell=cell.data(error.instance_id))
        assert done.instance_id is not None  # a verdict ends with one, even if it changed nothing
        return _json(200, process_id=done.id, instance=done.instance_id, cell=cell.data(done.instance_id))

    return save


@_saving
def correct(visit: PageRequest, cell: _SeenCell) -> str:
    given = visit.given
    value = None if "null" in given and not given.get("value") else _parse(visit, cell.column)
    return cell.write(visit.tv.correct, value, reason=given.get("reason", ""), strict="anyway" not in given)


@_saving
def confirm(visit: PageRequest, cell: _SeenCell) -> str:
    return cell.write(visit.tv.confirm, reason=visit.given.get("reason", ""))


@_saving
def withdraw(visit: PageRequest, cell: _SeenCell) -> str:
    return cell.write(visit.tv.withdraw_correction)


@_saving
def undo(visit: PageRequest, cell: _SeenCell) -> str:
    return cell.write(visit.tv.withdraw_correction, undoing=visit.text("undoing"))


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
