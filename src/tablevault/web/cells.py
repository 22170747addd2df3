"""Cells as the pages show them: their texts, their evidence, the panel on one, and the verdicts on it.

A verdict names the cell by the instance in which it was seen, and is refused if it has changed since.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from starlette.responses import Response

from tablevault.display.rendering import records, without_vectors
from tablevault.errors import ArgumentError, ArtifactError, ConflictError, NotFoundError
from tablevault.reads.explain.explanation import Explanation
from tablevault.values.text import shorten
from tablevault.values.wording import type_wanted
from tablevault.web import artifacts
from tablevault.web.instances import WIDTH, GridColumn, InstanceView
from tablevault.web.pages import STATES, PageRequest, editable, plainly
from tablevault.web.spread import spread_of

_UNREAD = "[…]"
_LABELS_LOCK = threading.Lock()
_QUOTE = {"start": int, "end": int, "quote": str}
_BETWEEN_PAGES = "\n\n"

Piece = tuple[bool, str]
"""Whether a stretch of a text is highlighted, and the stretch."""


def texts(shown: InstanceView, columns: Sequence[GridColumn], rows: list[int]) -> dict[str, list[str | None]]:
    """Some cells by column, with None for null. Vectors, which may fill gigabytes, are not read."""
    found: dict[str, list[str | None]] = {each.name: [_UNREAD] * len(rows) for each in columns}
    values: dict[str, list[Any]] = {}
    if rows and (plain := [each.name for each in columns if not each.is_vector and each.type != "json"]):
        values |= shown.tv.get_arrow(shown.table, shown.id, columns=plain, rows=rows).to_pydict()
    if rows and (mixed := [each.name for each in columns if each.type == "json"]):  # Arrow has these tagged
        cells = records(shown.tv.get_dataframe(shown.table, shown.id, columns=mixed, rows=rows))
        values |= {name: [each[name] for each in cells] for name in mixed}
    for each in columns:
        if each.name in values:
            found[each.name] = [shown.text_of(each, value) for value in values[each.name]]
    return found


def cell_data(shown: InstanceView, cell: Explanation) -> dict[str, Any]:
    """A cell as the page's script takes it: see `static/cells.js`."""
    parts = cell.key if len(shown.key) > 1 else [cell.key]
    is_lapsed = cell.correction is not None and cell.correction.lapsed and cell.state != "failed"
    state = "conflict" if cell.correction and cell.correction.rivals else cell.state
    return shown.place | {
        "row": cell.row,
        "key": list(map(shown.text_of, map(shown.column, shown.key), parts)),
        "column": cell.column,
        "text": shown.text_of(shown.column(cell.column), cell.value),
        "isWhole": True,
        "state": "lapsed" if is_lapsed else state if state in STATES else "",
    }


@dataclass(frozen=True)
class Passage:
    title: str
    text: str | None
    link: str = field(compare=False)
    """To the cell in its table's grid."""
    picture: str | None = field(default=None, compare=False)
    row_name: str = ""
    """Its row's key, if that is not the key of the cell that is judged."""


def is_answer(shown: InstanceView, column: str) -> bool:
    """Whether a builder computed the column, and did not just copy it or bring it with the rows."""
    builder = shown.builder_of(shown.column(column))
    return builder is not None and not builder.get("index") and builder["type"] != "CopyBuilder"


def evidence(visit: PageRequest, shown: InstanceView, cell: Explanation) -> list[Passage]:
    """What a reviewer reads to judge a cell: the cells that it was made from, or else the rest of its row."""
    read = [each for each in cell.inputs if each.row is not None]
    is_group = len({(each.table, each.row) for each in read}) > 1
    if is_group or (read and is_answer(shown, cell.column)):
        read.sort(key=lambda each: each.key != cell.key)  # the row's own text before a shared prompt
        return [_source(visit, each, cell.key) for each in read]
    assert cell.row is not None
    left_out = (*shown.key, cell.column)
    others = [each for each in shown.columns if each.name not in left_out and not each.is_vector]
    link = partial(visit.link, "tables", shown.table, instance=shown.id, row=cell.row)
    found = texts(shown, others, [cell.row])
    return [Passage(name, text, link(column=name)) for name, (text,) in found.items()]


def _source(visit: PageRequest, cell: Explanation, own_key: Any) -> Passage:
    place = {"instance": cell.instance_id, "row": cell.row, "column": cell.column}
    title, link = f"{cell.table}.{cell.column}", visit.link("tables", cell.table, **place)
    row_name = "" if cell.key == own_key else plainly(visit.tv, cell.key)
    text = None if cell.value is None else plainly(visit.tv, without_vectors(cell.value))
    picture = None
    if isinstance(cell.value, str) and text != cell.value and cell.instance_id and cell.row is not None:
        with suppress(ArtifactError, NotFoundError):  # then its name is all that there is to show
            source = InstanceView.load(visit.tv, cell.table, cell.instance_id)
            if path := artifacts.locate(source, cell.row, cell.column):
                seen = artifacts.preview(path, 1)
                title, text, page = f"{title}: {text}", seen.text, 1 if seen.kind == "pdf" else None
                if seen.kind in ("image", "pdf"):
                    picture = visit.link("tables", cell.table, "artifact", **place, pdf_page=page)
    return Passage(title, text, link, picture, row_name)


def quoted_source(shown: InstanceView, cell: Explanation) -> dict[str, Any] | None:
    """The `cell` that this one's records were extracted from, and its `pages` with their quotes marked."""
    assert cell.row is not None
    column, quotes = cell.column, _quotes(cell.value)
    if not quotes and _QUOTE.keys() <= {each.name for each in shown.columns}:  # a record, spread over the row
        row = shown.tv.get_arrow(shown.table, shown.id, columns=list(_QUOTE), rows=[cell.row])
        column, quotes = "quote", _quotes(row.to_pylist())
    waiting = [shown.explain(shown.key_at(cell.row), column, depth=4)] if quotes else []
    while waiting:
        source = waiting.pop(0)
        waiting += source.inputs
        pages = source.value if isinstance(source.value, list) else [source.value]
        if source.field == "arguments.text" and all(isinstance(each, str | None) for each in pages):
            text = _BETWEEN_PAGES.join(filter(None, pages))
            if spans := sorted((start, end) for start, end, quote in quotes if text[start:end] == quote):
                return {"cell": source, "pages": list(_marked_pages(pages, spans))}
    return None


def _quotes(value: Any) -> list[tuple[Any, ...]]:
    listed = (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict))
    found = (tuple(map(each.get, _QUOTE)) for each in listed)
    return [each for each in found if all(map(isinstance, each, _QUOTE.values()))]


def _marked_pages(pages: list[str | None], spans: list[tuple[int, int]]) -> Iterator[list[Piece]]:
    """Spans count in the joined pages, are in order, and may overlap or run over a page's end."""
    offset = 0
    for page in (each or "" for each in pages):
        edges = [0]
        for start, end in spans:
            if (first := max(start - offset, edges[-1])) < (last := min(end - offset, len(page))):
                edges += [first, last]
        yield [(at % 2 == 1, page[a:b]) for at, (a, b) in enumerate(pairwise([*edges, len(page)]))]
        offset += len(page) + len(_BETWEEN_PAGES) if page else 0


def obstacle(shown: InstanceView, column: GridColumn) -> str | None:
    """Why the page offers no correction for this column."""
    if shown.is_rejected:
        return "These rows failed a check and were kept from readers, so they cannot be corrected."
    if not shown.key:
        return "This table has no primary key, which a correction needs."
    if column.name in shown.key:
        return "A key cannot be corrected; fix its source."
    if column.is_artifact:  # its value is a path, and a request must not make the server read one
        return "To correct an artifact, give tv.correct() the path of a file."
    if column.type.startswith(("binary", "duration")):
        return "To correct bytes or a duration, use tv.correct()."
    return None


def form_for(visit: PageRequest, shown: InstanceView, column: GridColumn) -> dict[str, Any]:
    """What the correction form offers for a column, as the page's script takes it."""
    why = obstacle(shown, column)
    labels = [] if why else _labels(visit, shown, column)
    return {"obstacle": why, "isJson": column.is_nested, "labels": labels}


def choices_of(shown: InstanceView, column: GridColumn) -> list[Any]:
    choices = (shown.builder_of(column) or {}).get("settings", {}).get("choices")
    return choices if isinstance(choices, list) and not column.is_nested else []


def _labels(visit: PageRequest, shown: InstanceView, column: GridColumn) -> list[str]:
    if column.type == "bool":
        return ["true", "false"]
    if choices := choices_of(shown, column):
        return [editable(each) for each in choices]
    spread = spread_of(shown, column) if column.type == "string" else None
    in_use = {label for label, _ in spread.labels if label.strip()} if spread else set()
    with _LABELS_LOCK:  # the list only grows, so that a number key keeps its meaning
        known = visit.request.app.state.labels.setdefault((shown.table_id, column.name), [])
        known += sorted(in_use - set(known))
        return list(known)


def show_panel(visit: PageRequest) -> Response:
    shown, row = InstanceView.from_request(visit), visit.number("row")
    column = shown.column(visit.text("column"))
    cell = shown.explain(shown.key_at(row), column.name, width=visit.number("width", WIDTH))
    preview = damage = None
    try:
        if path := artifacts.locate(shown, row, column.name):
            preview = artifacts.preview(path, max(1, visit.number("pdf_page", 1)))
    except ArtifactError as error:
        damage = str(error)
    about = {"cell": cell, "data": cell_data(shown, cell), "quoted": quoted_source(shown, cell)}
    file = {"preview": preview, "damage": damage}
    return visit.render("cell.html", shown=shown, **about, **file, obstacle=obstacle(shown, column))


VERDICTS = ("correct", "confirm", "undo", "withdraw")
_ONE_AT_A_TIME = threading.Lock()


def save(verdict: str, visit: PageRequest) -> Response:
    """Correct a cell, confirm it, withdraw either, or undo the last of these."""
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
