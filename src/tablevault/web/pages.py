"""What every route shares: reading a request, making links, and filling in templates."""

import datetime as dt
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import jinja2
import pandas as pd
from starlette.requests import Request
from starlette.responses import HTMLResponse

from tablevault.errors import ArgumentError
from tablevault.text.wording import counted
from tablevault.values.text import as_json, as_text, money, printable, shorten
from tablevault.vault import TableVault

PAGE_SIZE = 50
_ARTIFACTS = re.compile(r"^.*?[/\\]tables[/\\][\w-]+[/\\][\w-]+[/\\]artifacts[/\\]")


@dataclass(frozen=True)
class Paging:
    number: int
    total: int
    """Rows, on all pages."""

    @classmethod
    def nearest(cls, number: int, total: int) -> "Paging":
        return cls(max(1, min(number, cls(1, total).last)), total)

    @property
    def last(self) -> int:
        return -(-self.total // PAGE_SIZE)

    @property
    def start(self) -> int:
        return (self.number - 1) * PAGE_SIZE

    @property
    def stop(self) -> int:
        return min(self.total, self.start + PAGE_SIZE)


@dataclass(frozen=True)
class PageRequest:
    """One HTTP request, with helpers to read its parameters, make links and render a template."""

    request: Request
    given: dict[str, str]
    """The parameters of the path, the query and the form. Empty ones are left out of the query."""

    @classmethod
    async def of(cls, request: Request) -> "PageRequest":
        query = {name: value for name, value in request.query_params.items() if value}
        form = parse_qsl((await request.body()).decode(errors="replace"), keep_blank_values=True)
        return cls(request, {**query, **dict(form), **request.path_params})

    @property
    def tv(self) -> TableVault:
        vault: TableVault = self.request.app.state.tv
        return vault

    @property
    def read_only(self) -> bool:
        return bool(self.request.app.state.read_only)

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

    def link(self, /, *parts: str, **query: Any) -> str:
        path = "/".join([self.request.scope["root_path"], *(quote(part, safe="") for part in parts or [""])])
        pairs = {name: value for name, value in query.items() if value is not None}
        return f"{path}?{urlencode(pairs, errors='replace')}" if pairs else path

    def again(self, /, **changes: Any) -> str:
        """This page's link, with other parameters and no cell chosen. None removes a parameter."""
        query = {name: value for name, value in self.request.query_params.items() if value}
        parts = self.request.scope["path"].split("/")[2:]
        return self.link(*parts, **{**query, "page": None, "row": None, "column": None, **changes})

    def render(self, template: str, /, status: int = 200, **values: Any) -> HTMLResponse:
        shared = {"link": self.link, "again": self.again, "given": self.given, "read_only": self.read_only}
        text = _templates().get_template(template).render(tv=self.tv, **shared, **values)
        return HTMLResponse(printable(text), status)


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """A dataframe's rows, with None for each kind of null."""
    rows: list[dict[str, Any]] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows


def _cost(cost: float | None) -> str:
    return "unknown" if cost is None else money(cost)


def _moment(value: str | dt.datetime) -> str:
    time = dt.datetime.fromisoformat(value) if isinstance(value, str) else value
    return f"{time.astimezone(dt.UTC):%Y-%m-%d %H:%M:%S} UTC"


@jinja2.pass_context
def _plainly(context: jinja2.runtime.Context, value: Any) -> str:
    """As the grid shows it: an artifact by its name, and a boolean as in JSON."""
    if isinstance(value, str) and value.startswith(str(context["tv"].path)):
        return _ARTIFACTS.sub("", value)
    return _editable(value, isinstance(value, tuple))


def _editable(value: Any, is_json: bool) -> str:
    return (
        json.dumps(as_json(value), ensure_ascii=False) if is_json or type(value) is bool else as_text(value)
    )


def _clip(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _without(given: dict[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: value for name, value in given.items() if name not in names}


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tablevault.web"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        clip=_clip,
        cost=_cost,
        counted=counted,
        moment=_moment,
        plainly=_plainly,
        editable=_editable,
        indented=lambda value: json.dumps(
            as_json(dict(value) if isinstance(value, Mapping) else value), ensure_ascii=False, indent=2
        ),
        thousands="{:,}".format,
        without=_without,
    )
    return templates
