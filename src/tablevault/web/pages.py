"""What every route shares: reading a request, making links, writing values and filling in templates."""

import datetime as dt
import json
import math
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import Response

from tablevault.display.rendering import environment, without_vectors
from tablevault.errors import ArgumentError, suggest
from tablevault.reads.explain.explanation import words_in
from tablevault.store import marks
from tablevault.values.records import Record
from tablevault.values.text import as_json, as_text, money, printable, shorten
from tablevault.values.wording import type_label
from tablevault.vault import TableVault

STATES = {name: state for name, state in marks.STATES.items() if state.tone}
"""The cell states that the pages set apart."""
CHECKED = tuple(name for name, state in STATES.items() if state.holds)


def editable(value: Any, is_json: bool = False) -> str:
    """Text that reads back as the value, for both the grid and the form. A time keeps its own zone."""
    if is_json or type(value) is bool:
        return json.dumps(as_json(value), ensure_ascii=False)
    return value.isoformat(" ") if isinstance(value, dt.datetime) else as_text(value)


def plainly(tv: TableVault, value: Any) -> str:
    """As `editable`, but an artifact by its name, and a key of several parts as a list of them."""
    if isinstance(value, str):
        return tv._store.layout.artifact_name(value) or value
    return ", ".join(plainly(tv, part) for part in value) if isinstance(value, tuple) else editable(value)


def moment(value: str | dt.datetime) -> str:
    time = dt.datetime.fromisoformat(value) if isinstance(value, str) else value
    return f"{time.astimezone(dt.UTC):%Y-%m-%d %H:%M:%S} UTC"


def rounded_to_add_up(costs: list[float], total: float) -> list[str]:
    """With the total's digits. The parts that lost the most to rounding down are rounded up."""
    whole, _, fraction = money(total).lstrip("$").replace(",", "").partition(".")
    scale = 10 ** len(fraction)
    units = [math.floor(cost * scale) for cost in costs]
    by_loss = sorted(range(len(costs)), key=lambda at: units[at] - costs[at] * scale)
    for at in by_loss[: max(0, int(whole + fraction) - sum(units))]:
        units[at] += 1
    return [f"${each / scale:,.{len(fraction)}f}" for each in units]


_TEMPLATES = environment("tablevault.web")
_TEMPLATES.globals["STATES"] = STATES
_TEMPLATES.filters |= {
    "indented": lambda value: json.dumps(as_json(without_vectors(value)), ensure_ascii=False, indent=2),
    "moment": moment,
    "percent": "{:.0%}".format,
    "plainly": jinja2.pass_context(lambda context, value: plainly(context["tv"], value)),
    "type_label": type_label,
    "without_vectors": without_vectors,
    "words_in": words_in,
}


PAGE_SIZE = 50
_PLACE = ("page", "row", "column", "listed")


class Paging:
    """The page nearest to `number`, among those that `total` rows fill."""

    def __init__(self, number: int, total: int, size: int = PAGE_SIZE) -> None:
        self.total, self.last = total, -(-total // size)
        self.number = max(1, min(number, self.last))
        self.start = (self.number - 1) * size
        self.stop = min(total, self.start + size)


class PageRequest(Record, frozen=True):
    """One HTTP request, with helpers to read its parameters, make links and render a template."""

    request: Request
    tv: TableVault
    given: dict[str, str]
    """The parameters of the path, the query and the form. Empty ones are left out of the query."""
    query: tuple[tuple[str, str], ...] = ()
    """The query alone, in which a name may come several times."""
    page: tuple[str, ...] = ()
    """The path of the page that the response will be a part of, if not the request's own."""

    def text(self, name: str) -> str:
        if name not in self.given:
            raise ArgumentError(f'the request has no "{name}"')
        return self.given[name]

    def number(self, name: str, default: int | None = None) -> int:
        if default is not None and name not in self.given:
            return default
        if not (text := self.text(name)).isdecimal() or len(text) > 18:
            raise ArgumentError(f"{name} must be a whole number from 0 up, not {shorten(text)}")
        return int(text)

    def every(self, name: str) -> list[str]:
        return [value for each, value in self.query if each == name]

    def without(self, *names: str) -> "PageRequest":
        given = {name: value for name, value in self.given.items() if name not in names}
        return self.but(given=given, query=tuple(pair for pair in self.query if pair[0] not in names))

    def kept(self, *but: str) -> list[tuple[str, str]]:
        """The parameters that say which rows are shown, and not where among them the user is."""
        return list(self.without(*_PLACE, *but).query)

    def link(self, /, *parts: str, **query: Any) -> str:
        return self._link(parts, query.items())

    def again(self, /, **changes: Any) -> str:
        """This page's link, with other parameters and no cell chosen. None removes a parameter."""
        parts = self.page or self.request.scope["path"].split("/")[2:]
        return self._link(parts, [*self.kept(*changes), *changes.items()])

    def toggled(self, name: str, value: str) -> str:
        """As `again`, with one value of a parameter added, or taken away if it is there."""
        values = self.every(name)
        values = [each for each in values if each != value] if value in values else [*values, value]
        return self.again(**{name: values})

    def _link(self, parts: Iterable[str], query: Iterable[tuple[str, Any]]) -> str:
        path = "/".join([self.request.scope["root_path"], *(quote(part, safe="") for part in parts or [""])])
        text = urlencode([pair for pair in query if pair[1] is not None], doseq=True, errors="replace")
        return f"{path}?{text}" if text else path

    def render(self, template: str, status: int = 200, /, **values: Any) -> Response:
        shared = {name: getattr(self, name) for name in ("tv", "given", "link", "again", "toggled", "kept")}
        shared["read_only"] = self.request.app.state.read_only
        text = _TEMPLATES.get_template(template).render(**shared, **values)
        return Response(printable(text), status, media_type=f"text/{template.rpartition('.')[2]}")


def one_of(name: str, given: str, known: Iterable[str]) -> str:
    if given not in (names := list(known)):
        raise ArgumentError(f"{name} cannot be {shorten(given)}.{suggest(given, names)}")
    return given
