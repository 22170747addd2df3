"""Read the cells that are on screen, and no others."""

from collections.abc import Sequence
from typing import Any

from tablevault.reads.explain.explanation import Explanation
from tablevault.vault import TableVault
from tablevault.web.display import editable, plainly
from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import records
from tablevault.web.states import STATES

UNREAD = "[…]"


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
        else [UNREAD] * len(rows)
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
