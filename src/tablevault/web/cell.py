"""The panel that explains one cell."""

from typing import Any

from starlette.responses import Response

from tablevault.errors import ArtifactError
from tablevault.text.replies import words_in
from tablevault.web import artifacts
from tablevault.web.correcting import is_current, obstacle
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import PageRequest
from tablevault.web.spread import spread_of

_SHORT, _LONG = 20_000, 5_000_000


def show(visit: PageRequest) -> Response:
    tv, shown, row = visit.tv, InstanceView.from_request(visit), visit.number("row")
    column = shown.column(visit.text("column"))
    cell = tv.explain(shown.table, shown.key_at(tv, row), column.name, shown.id, depth=1)
    preview = damage = None
    try:
        if path := artifacts.locate(visit, shown, row, column.name):
            preview = artifacts.preview(path, max(1, visit.number("pdf_page", 1)))
    except ArtifactError as error:
        damage = str(error)
    return visit.render(
        "cell.html",
        shown=shown,
        column=column,
        cell=cell,
        place={"instance": shown.id, "row": row, "column": column.name},
        key=zip(shown.key, cell.key if len(shown.key) > 1 else [cell.key], strict=False),
        answer=words_in(cell.call.reply) if cell.call else None,
        preview=preview,
        damage=damage,
        limit=_LONG if "whole" in visit.given else _SHORT,
        obstacle=obstacle(shown, column),
        is_current=is_current(visit, shown, row, column),
        labels=_labels(
            visit, shown, column, cell.settings["choices"].value if "choices" in cell.settings else None
        ),
    )


def _labels(visit: PageRequest, shown: InstanceView, column: GridColumn, choices: Any) -> list[Any]:
    """The builder's choices, else the values in use. Sorted by name, so that shortcut keys stay put."""
    if column.type == "bool":
        return ["true", "false"]
    if isinstance(choices, list) and not column.is_nested:
        return choices[:30]
    spread = spread_of(visit.tv, shown, column)
    return sorted(label for label, _ in spread.labels if label) if spread else []
