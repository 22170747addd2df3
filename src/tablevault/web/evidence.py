"""What a reviewer reads to judge a cell: the cells that it was made from, or else the rest of its row."""

from contextlib import suppress
from dataclasses import dataclass

from tablevault.errors import ArtifactError, NotFoundError
from tablevault.reads.explain.explanation import Explanation
from tablevault.web import artifacts
from tablevault.web.contents import texts
from tablevault.web.display import plainly
from tablevault.web.instances import InstanceView
from tablevault.web.pages import PageRequest


@dataclass(frozen=True)
class Passage:
    title: str
    text: str | None
    link: str
    """To the cell in its table's grid."""
    picture: str | None = None


def evidence(visit: PageRequest, shown: InstanceView, cell: Explanation) -> list[Passage]:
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
