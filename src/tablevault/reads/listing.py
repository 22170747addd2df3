"""Turn what is stored into listings: frames whose columns keep their types, dataclasses and file trees."""

import dataclasses
import datetime as dt
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
import pandas as pd
import pyarrow as pa

from tablevault.store.corrections import open_conflicts
from tablevault.store.instances import Instance
from tablevault.store.layout import Layout
from tablevault.values.column import Column, Frame
from tablevault.values.lazy import pc
from tablevault.values.text import printable
from tablevault.values.wording import Branch, draw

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


_MARKS = schema("row count, column, state, note")
_TREE_WIDTH = 20


def marks(instance: Instance) -> Frame:
    conflicts = open_conflicts(instance.layout, instance.table)
    rows: list[Row] = []
    for column in instance.info.columns:
        for row, mark in instance.marks(column):
            state = "conflict" if mark.kind.holds and mark.note in conflicts else mark.state
            rows.append({"row": row, "column": column, "state": state, "note": mark.note})
    return frame_of(_MARKS, sorted(rows, key=lambda each: each["row"]))


class FileTree(str):
    """Text that a notebook shows as it is, and not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def file_tree(layout: Layout, root: Path) -> FileTree:
    """A long list is cut short, unless all the rest are folders. Internal folders are not opened."""
    internal = {layout.objects, layout.calls, layout.work, layout.locks}

    def branches(folder: Path) -> Iterator[Branch]:
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_dir(), entry.name))
        is_cut = not all(entry.is_dir() for entry in entries[_TREE_WIDTH:])
        for entry in entries[:_TREE_WIDTH] if is_cut else entries:
            is_opened = entry.is_dir(follow_symlinks=False) and Path(entry) not in internal
            name = f"{entry.name}/" if entry.is_dir() else entry.name
            yield Branch(name, list(branches(Path(entry))) if is_opened else ())
        if is_cut:
            yield Branch(f"... and {len(entries) - _TREE_WIDTH:,} more")

    return FileTree(draw(Branch(f"{root.name}/", list(branches(root)))))
