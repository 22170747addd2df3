"""Save a verdict on a cell: correct it, confirm it, withdraw either, or undo the last of these.

A request names the cell by the instance in which it was seen, and is refused if it has changed since.
"""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from starlette.responses import Response

from tablevault.errors import ArgumentError, ConflictError, NotFoundError
from tablevault.reads.explain.explanation import Explanation
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted
from tablevault.vault import TableVault
from tablevault.web.cells import cell_data, text_of
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.labels import obstacle
from tablevault.web.pages import PageRequest
from tablevault.web.states import CHECKED

_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class _SeenCell:
    """The cell that a request names, in the instance in which the reviewer saw it."""

    tv: TableVault
    seen: InstanceView
    key: Any
    column: GridColumn
    process_id: str | None

    def write(self, method: Callable[..., str], *value: Any, **options: Any) -> str:
        return method(
            self.seen.table,
            self.key,
            self.column.name,
            *value,
            seen=self.seen.id,
            process_id=self.process_id,
            **options,
        )

    def explain(self, instance_id: str) -> Explanation:
        return self.tv.explain(self.seen.table, self.key, self.column.name, instance_id, depth=0)

    def data(self, instance_id: str) -> dict[str, Any]:
        shown = InstanceView.load(self.tv, self.seen.table, instance_id)
        return cell_data(self.tv, shown, self.explain(instance_id))


def correct(visit: PageRequest) -> Response:
    tv, given = visit.tv, visit.given

    def write(cell: _SeenCell) -> str:
        value = None if "null" in given and not given.get("value") else _parse(visit, cell.column)
        return cell.write(tv.correct, value, reason=given.get("reason", ""), strict="anyway" not in given)

    return _save(visit, write)


def confirm(visit: PageRequest) -> Response:
    return _save(visit, lambda cell: cell.write(visit.tv.confirm, reason=visit.given.get("reason", "")))


def withdraw(visit: PageRequest) -> Response:
    return _save(visit, lambda cell: cell.write(visit.tv.withdraw_correction))


def undo(visit: PageRequest) -> Response:
    """Give the cell the verdict that it had in the instance `to`, or none if it had none."""

    def write(cell: _SeenCell) -> str:
        then, now = cell.explain(visit.text("to")), cell.explain(cell.seen.id)
        if then.state not in CHECKED:
            return cell.write(visit.tv.withdraw_correction)
        reason = then.correction.reason if then.correction else ""
        is_same = then.correction and now.correction and then.correction.id == now.correction.id
        texts = {text_of(cell.tv, cell.column, each.value) for each in (then, now)}
        if is_same or (then.state == "confirmed" and now.state not in CHECKED and len(texts) == 1):
            return cell.write(visit.tv.confirm, reason=reason)
        return cell.write(visit.tv.correct, then.value, reason=reason)

    return _save(visit, write)


def _save(visit: PageRequest, write: Callable[[_SeenCell], str]) -> Response:
    tv, seen = visit.tv, InstanceView.from_request(visit)
    column = seen.column(visit.text("column"))
    if reason := obstacle(seen, column):
        raise ArgumentError(reason)
    cell = _SeenCell(tv, seen, seen.key_at(tv, visit.number("row")), column, visit.given.get("process_id"))
    try:
        done = tv.get_process(_write_once(cell, write))
    except ConflictError as error:
        if "application/json" not in visit.request.headers.get("accept", ""):
            raise
        return _json({"message": str(error), "cell": cell.data(error.instance_id)}, 409)
    assert done.instance_id is not None  # a verdict ends with one, even if it changed nothing
    return _json({"process_id": done.id, "instance": done.instance_id, "cell": cell.data(done.instance_id)})


def _write_once(cell: _SeenCell, write: Callable[[_SeenCell], str]) -> str:
    """A page that was left while it was saving cannot know the outcome, so the next one sends it again."""
    with _ONE_AT_A_TIME:
        try:
            earlier = cell.tv.get_process(cell.process_id) if cell.process_id else None
        except NotFoundError:
            earlier = None
        if earlier is None:
            return write(cell)
        return earlier.id if earlier.status == "succeeded" else write(replace(cell, process_id=None))


def _json(content: dict[str, Any], status: int = 200) -> Response:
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
        raise ArgumentError(
            f'column "{column.name}" takes {type_wanted(column.type)}, not {shorten(text)}'
        ) from None
