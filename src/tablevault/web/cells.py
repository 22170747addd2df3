"""Cells as the pages show them: their texts, what a reviewer judges one by, and the panel on one."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from tablevault.errors import ArtifactError, NotFoundError
from tablevault.reads.explain.explanation import Explanation, words_in
from tablevault.vault import TableVault
from tablevault.web import artifacts
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.labels import obstacle
from tablevault.web.pages import PageRequest, editable, plainly, records
from tablevault.web.states import STATES

_UNREAD = "[…]"


def texts(
    tv: TableVault, shown: InstanceView, columns: Sequence[GridColumn], rows: list[int]
) -> dict[str, list[str | None]]:
    """Some cells by column, with None for null. Vectors, which may fill gigabytes, are not read."""
    values: dict[str, list[Any]] = {}
    if rows and (plain := [each.name for each in columns if not each.is_vector and each.type != "json"]):
        values |= tv.get_arrow(shown.table, shown.id, columns=plain, rows=rows).to_pydict()
    if rows and (mixed := [each.name for each in columns if each.type == "json"]):  # Arrow has these tagged
        found = records(tv.get_dataframe(shown.table, shown.id, columns=mixed, rows=rows))
        values |= {name: [each[name] for each in found] for name in mixed}
    return {
        each.name: [text_of(tv, each, value) for value in values[each.name]]
        if each.name in values
        else [_UNREAD] * len(rows)
        for each in columns
    }


def text_of(tv: TableVault, column: GridColumn, value: Any) -> str | None:
    if value is None:
        return None
    return plainly(tv, value) if column.is_artifact else editable(value, column.is_nested)


def place_of(shown: InstanceView) -> dict[str, Any]:
    """What the page's script needs to know of the instance that a cell was seen in."""
    return {"table": shown.table, "instance": shown.id, "sequence": shown.sequence}


def cell_data(tv: TableVault, shown: InstanceView, cell: Explanation) -> dict[str, Any]:
    """A cell as the page's script takes it: see `static/cells.js`."""
    parts = cell.key if len(shown.key) > 1 else [cell.key]
    is_lapsed = cell.correction is not None and cell.correction.lapsed and cell.state != "failed"
    state = "conflict" if cell.correction and cell.correction.rivals else cell.state
    return place_of(shown) | {
        "row": cell.row,
        "key": [text_of(tv, shown.column(name), part) for name, part in zip(shown.key, parts, strict=False)],
        "column": cell.column,
        "text": text_of(tv, shown.column(cell.column), cell.value),
        "isWhole": True,
        "state": "lapsed" if is_lapsed else state if state in STATES else "",
    }


@dataclass(frozen=True)
class Passage:
    title: str
    text: str | None
    link: str
    """To the cell in its table's grid."""
    picture: str | None = None


def evidence(visit: PageRequest, shown: InstanceView, cell: Explanation) -> list[Passage]:
    """What a reviewer reads to judge a cell: the cells that it was made from, or else the rest of its row."""
    read = [each for each in cell.inputs if each.row is not None]
    builder = shown.builder_of(shown.column(cell.column))
    if read and builder and not builder.get("index") and builder["type"] != "CopyBuilder":
        read.sort(key=lambda each: each.key != cell.key)  # the row's own text before a shared prompt
        return [_source(visit, each) for each in read]
    assert cell.row is not None
    others = [
        each for each in shown.columns if each.name not in (*shown.key, cell.column) and not each.is_vector
    ]
    return [
        Passage(name, text, visit.link("tables", shown.table, instance=shown.id, row=cell.row, column=name))
        for name, (text,) in texts(visit.tv, shown, others, [cell.row]).items()
    ]


def _source(visit: PageRequest, cell: Explanation) -> Passage:
    place = {"instance": cell.instance_id, "row": cell.row, "column": cell.column}
    title, link = f"{cell.table}.{cell.column}", visit.link("tables", cell.table, **place)
    text = None if cell.value is None else plainly(visit.tv, cell.value)
    if isinstance(cell.value, str) and text != cell.value and cell.instance_id and cell.row is not None:
        with suppress(ArtifactError, NotFoundError):  # then its name is all that there is to show
            source = InstanceView.load(visit.tv, cell.table, cell.instance_id)
            if path := artifacts.locate(visit, source, cell.row, cell.column):
                seen = artifacts.preview(path, 1)
                picture = visit.link(
                    "tables", cell.table, "artifact", **place, pdf_page=1 if seen.kind == "pdf" else None
                )
                return Passage(
                    f"{title}: {text}", seen.text, link, picture if seen.kind in ("image", "pdf") else None
                )
    return Passage(title, text, link)


_SHORT, _LONG = 20_000, 5_000_000


def show_panel(visit: PageRequest) -> Response:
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
