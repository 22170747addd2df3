"""Turn stored records into what reads give: frames whose columns keep their types, and dataclasses."""

import dataclasses
import datetime as dt
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

import msgspec
import pandas as pd
import pyarrow as pa

from tablevault.store.layout import Layout
from tablevault.values.column import Column, Frame
from tablevault.values.lazy import pc
from tablevault.values.text import printable

TEXT = pa.large_string()
NUMBER = pa.float64()
TIME = pa.timestamp("us", "UTC")
_KINDS = {"names": pa.list_(TEXT), "count": pa.int64(), "number": NUMBER, "flag": pa.bool_(), "time": TIME}

Types = Mapping[str, pa.DataType]
Row = Mapping[str, Any]
T = TypeVar("T")


def schema(*lines: str) -> Types:
    """Columns in order, declared as in `"table, rows count, created time"`. One with no kind is text."""
    declared = (column.partition(" ") for line in lines for column in line.split(", "))
    return {name: _KINDS[kind] if kind else TEXT for name, _, kind in declared}


def fields_of(record: msgspec.Struct) -> dict[str, Any]:
    """A record's fields by name. Its `operation` is what users know as `process_id`."""
    fields = msgspec.structs.asdict(record)
    return {"process_id" if name == "operation" else name: value for name, value in fields.items()}


def shown_as(kind: type[T], row: Row, **given: Any) -> T:
    """A dataclass with the `given` fields, and the others of the same name from `row`."""
    names = {each.name for each in dataclasses.fields(cast(Any, kind))}
    return kind(**{name: row[name] for name in names & row.keys()} | given)


def frame_of(types: Types, rows: Iterable[Row], wanted: Collection[str] | None = None) -> Frame:
    """A field that a row lacks is null, and one with no column is left out. Times are given as ISO text."""
    listed, names = list(rows), [name for name in types if wanted is None or name in wanted]
    arrays = {name: _array([row.get(name) for row in listed], types[name]) for name in names}
    return Frame({name: Column(pa.chunked_array([array])) for name, array in arrays.items()}, len(listed))


def _array(cells: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == TIME:
        return pa.array([dt.datetime.fromisoformat(cell) if cell else None for cell in cells], kind)
    return pa.array([cell and printable(cell) for cell in cells] if kind == TEXT else cells, kind)


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def unquoted(texts: pa.Array) -> pa.Array:
    """Tagged JSON as a query wants it: text as it is, null as null, and anything else still JSON."""
    is_text = pc.starts_with(texts, '"').fill_null(False)
    if is_text.true_count:
        quoted = texts.filter(is_text).cast(pa.large_binary()).to_pylist()
        bare = pa.array(msgspec.json.decode(b"[%b]" % b",".join(quoted)), TEXT)
        return pc.if_else(pc.equal(texts, "null"), None, pc.replace_with_mask(texts, is_text, bare))
    return pc.if_else(pc.equal(texts, "null"), None, texts)


def with_artifact_names(frame: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Cut to a column's width, every artifact's path would look the same."""
    shown = frame.copy()
    for name, cells in frame.items():
        if any(isinstance(cell, str) and layout.artifact_name(cell) for cell in cells):
            shown[name] = cells.map(lambda cell: layout.artifact_name(str(cell)) or cell)
    return shown
