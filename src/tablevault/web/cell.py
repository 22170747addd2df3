"""The panel that explains one cell."""

from starlette.responses import Response

from tablevault.errors import ArtifactError
from tablevault.reads.explain.replies import words_in
from tablevault.web import artifacts
from tablevault.web.contents import cell_data
from tablevault.web.instances import InstanceView
from tablevault.web.labels import obstacle
from tablevault.web.pages import PageRequest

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
        cell=cell,
        data=cell_data(tv, shown, cell),
        place={"instance": shown.id, "row": row, "column": column.name},
        answer=words_in(cell.call.reply) if cell.call else None,
        preview=preview,
        damage=damage,
        limit=_LONG if "whole" in visit.given else _SHORT,
        obstacle=obstacle(shown, column),
    )
