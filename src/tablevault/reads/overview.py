"""Reports on the state of a vault: an instance's marked cells, and a folder's files."""

import os
from collections.abc import Iterator
from pathlib import Path

from tablevault.reads.listing import Row, frame_of, schema
from tablevault.store.corrections import open_conflicts
from tablevault.store.instances import Instance
from tablevault.store.layout import Layout
from tablevault.values.column import Frame
from tablevault.values.wording import Branch, draw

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
