"""What the form offers for a column: its labels, or why it cannot be corrected here."""

import threading
from collections import defaultdict
from typing import Any

from tablevault.web.instances import GridColumn, InstanceView
from tablevault.web.pages import PageRequest, editable
from tablevault.web.spread import spread_of


class LabelKeys:
    """The labels of columns that declare none. A list only grows, so a number key keeps its meaning."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: dict[tuple[str, str], list[str]] = defaultdict(list)

    def of(self, shown: InstanceView, column: GridColumn, in_use: list[str]) -> list[str]:
        with self._lock:
            known = self._known[shown.table_id, column.name]
            known += sorted(set(in_use) - set(known))
            return list(known)


def obstacle(shown: InstanceView, column: GridColumn) -> str | None:
    """Why the page offers no correction for this column."""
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
    """As the page's script takes it."""
    why = obstacle(shown, column)
    return {
        "obstacle": why,
        "isJson": column.is_nested,
        "labels": [] if why else _labels(visit, shown, column),
    }


def choices_of(shown: InstanceView, column: GridColumn) -> list[Any]:
    choices = (shown.builder_of(column) or {}).get("settings", {}).get("choices")
    return choices if isinstance(choices, list) and not column.is_nested else []


def _labels(visit: PageRequest, shown: InstanceView, column: GridColumn) -> list[str]:
    if column.type == "bool":
        return ["true", "false"]
    if choices := choices_of(shown, column):
        return [editable(each) for each in choices]
    spread = spread_of(visit.tv, shown, column) if column.type == "string" else None
    keys: LabelKeys = visit.request.app.state.label_keys
    return keys.of(shown, column, [label for label, _ in spread.labels if label.strip()] if spread else [])
