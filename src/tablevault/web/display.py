"""Values as the pages write them. The grid and the form share one spelling of each."""

import datetime as dt
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import jinja2

from tablevault.values.text import as_json, as_text, money
from tablevault.values.wording import counted, type_label
from tablevault.vault import TableVault

_ARTIFACTS = re.compile(r"^/tables/[^/]+/[^/]+/artifacts/(?:\.[0-9a-f]{16,}/)?")
"""An instance's own folder, one that instances share, or that of a file which was added to a shared one."""


def editable(value: Any, is_json: bool = False) -> str:
    """Text that reads back as the value. A time keeps its own zone."""
    if is_json or type(value) is bool:
        return json.dumps(as_json(value), ensure_ascii=False)
    return value.isoformat(" ") if isinstance(value, dt.datetime) else as_text(value)


def plainly(tv: TableVault, value: Any) -> str:
    """As `editable`, but an artifact by its name, and a key of several parts as a list of them."""
    if isinstance(value, str) and value.startswith(str(tv.path)):
        inside = value.removeprefix(str(tv.path)).replace(os.sep, "/")
        return _ARTIFACTS.sub("", inside) if _ARTIFACTS.match(inside) else value
    return ", ".join(plainly(tv, part) for part in value) if isinstance(value, tuple) else editable(value)


def moment(value: str | dt.datetime) -> str:
    time = dt.datetime.fromisoformat(value) if isinstance(value, str) else value
    return f"{time.astimezone(dt.UTC):%Y-%m-%d %H:%M:%S} UTC"


def cost_text(cost: float | None) -> str:
    return "unknown" if cost is None else money(cost)


def rounded_to_add_up(costs: list[float], total: float) -> list[str]:
    """With the total's digits. The parts that lost the most to rounding down are rounded up."""
    whole, _, fraction = money(total).lstrip("$").replace(",", "").partition(".")
    scale = 10 ** len(fraction)
    units = [math.floor(cost * scale) for cost in costs]
    by_loss = sorted(range(len(costs)), key=lambda at: units[at] - costs[at] * scale)
    for at in by_loss[: max(0, int(whole + fraction) - sum(units))]:
        units[at] += 1
    return [f"${each / scale:,.{len(fraction)}f}" for each in units]


def _indented(value: Any) -> str:
    return json.dumps(
        as_json(dict(value) if isinstance(value, Mapping) else value), ensure_ascii=False, indent=2
    )


FILTERS: dict[str, Callable[..., Any]] = {
    "clip": lambda text, width: text if len(text) <= width else f"{text[: width - 1]}…",
    "cost": cost_text,
    "counted": counted,
    "indented": _indented,
    "moment": moment,
    "percent": "{:.0%}".format,
    "plainly": jinja2.pass_context(lambda context, value: plainly(context["tv"], value)),
    "thousands": "{:,}".format,
    "type_label": type_label,
}
