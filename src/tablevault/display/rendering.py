"""Fill in HTML templates, and write values as they are shown there."""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tablevault.display import graph
from tablevault.errors import counted
from tablevault.values.text import as_text, money
from tablevault.values.wording import visible

if TYPE_CHECKING:
    import jinja2


def for_notebook(template: str, **values: Any) -> str:
    """HTML that holds its own styles, and loads nothing."""
    return visible(environment("tablevault.display").get_template(template).render(values))


@cache
def environment(package: str) -> "jinja2.Environment":
    """For a package's templates, which may use this package's. Whatever they write is escaped."""
    import jinja2

    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(each) for each in (package, "tablevault.display")])
    made = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    made.globals |= {"lay_out": graph.draw, "NODE_HEIGHT": graph.NODE_HEIGHT}
    made.filters |= {"cost": cost_text, "counted": counted, "records": records, "thousands": "{:,}".format}
    made.filters["cell_text"] = lambda value: as_text(without_vectors(value))
    made.filters["clip"] = lambda text, width: text if len(text) <= width else f"{text[: width - 1]}…"
    return made


def without_vectors(value: Any) -> Any:
    """The value, with a note of each vector's length in place of its numbers."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iuf":
        return f"<vector of {counted(len(value), 'number')}>"
    if isinstance(value, dict):
        return {key: without_vectors(item) for key, item in value.items()}
    return [without_vectors(item) for item in value] if isinstance(value, list) else value


def cost_text(cost: float | None) -> str:
    return "unknown" if cost is None else money(cost)


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """A dataframe's rows, with None for each kind of null."""
    rows: list[dict[str, Any]] = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return rows
