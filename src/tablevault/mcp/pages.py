"""Answers of a bounded size, each saying where the next page starts."""

import json
from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from tablevault.errors import ArgumentError
from tablevault.values.plain import plain
from tablevault.values.text import as_json, printable

MAX_CHARACTERS = 20_000
MAX_CELL = 1_000

Offset = Annotated[int, Field(ge=0, lt=2**62, description="The next_offset of the page before.")]
Limit = Annotated[int, Field(ge=1, le=200, description="The most rows to give.")]


def as_text(value: Any) -> str:
    return printable(json.dumps(as_json(value), ensure_ascii=False))


def document(value: Any, offset: int = 0) -> str:
    """A value as JSON. A long one comes in pieces of `text`, which joined are that JSON."""
    text = as_text(value)
    if not offset and len(text) <= MAX_CHARACTERS:
        return text
    end = offset + MAX_CHARACTERS // 2 - 100  # quoting it again can double it
    piece = {"text": text[offset:end], "length": len(text), "next_offset": end if end < len(text) else None}
    return as_text(piece)


def rows(frame: pd.DataFrame, offset: int, limit: int, **facts: Any) -> str:
    """`frame` begins at `offset`. A row past `limit` only shows that there is a next page."""
    head = {**facts, "columns": list(frame.columns)}
    room = MAX_CHARACTERS - len(as_text(head)) - 100
    page: list[list[Any]] = []
    shown = frame.iloc[:limit].astype(object)
    for row in shown.where(shown.notna(), None).itertuples(index=False, name=None):
        width = MAX_CELL
        while len(as_text(cells := [_cut(cell, width) for cell in row])) > room and not page and width:
            width //= 2
        if (room := room - len(as_text(cells)) - 2) < 0:
            break
        page.append(cells)
    if room < 0 and not page:
        raise ArgumentError(f"a row of {len(frame.columns):,} columns does not fit a page; ask for fewer")
    return as_text(
        {**head, "rows": page, "next_offset": offset + len(page) if len(page) < len(frame) else None}
    )


def _cut(cell: Any, width: int) -> Any:
    value = as_json(plain(cell))
    text = value if isinstance(value, str) else as_text(value) if isinstance(value, list | dict) else ""
    return value if len(text) <= width else {"begins": text[:width], "length": len(text)}
