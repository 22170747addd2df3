"""Read a vault's tables, descriptions, marks, files and log."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tablevault.builders.folders import read_builders, read_modules
from tablevault.builders.references.resolve import Resolver
from tablevault.builders.references.syntax import parse_value
from tablevault.errors import ArgumentError, NotFoundError, ProcessError, suggest
from tablevault.provenance.actor import Actor
from tablevault.provenance.sources import Inputs, edge_of
from tablevault.reads.listing import COUNT, NUMBER, TEXT, TIME, Row, Types, frame_of
from tablevault.reads.metadata import metadata_frame
from tablevault.reads.processes import find_operation
from tablevault.reads.recorded import edge_to, edge_to_metadata, frame_content, saw
from tablevault.reads.unfinished import partial_frame
from tablevault.store import descriptions, log, names, tables
from tablevault.store.artifacts import in_whole_folder, whole_folder
from tablevault.store.corrections import open_conflicts
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_kept, find_table, take_snapshot
from tablevault.store.names import as_names
from tablevault.store.records import UNFINISHED
from tablevault.store.scanning import read_span
from tablevault.store.store import Store
from tablevault.values.column import Frame, Rows, is_consecutive, positions
from tablevault.values.convert import to_pandas

RowChoice = int | slice | Sequence[int] | None

_TREE_WIDTH = 20


def read_frame(
    actor: Actor,
    name: str,
    instance_id: str | None,
    version: str | None,
    columns: str | Sequence[str] | None,
    rows: RowChoice,
    process_id: str | None,
) -> tuple[Frame, dict[str, Any]]:
    """A table's cells, and the facts that go into a dataframe's `attrs`."""
    store = actor.store
    wanted = wanted_columns(columns)
    chosen = instance_id
    if isinstance(name, str) and name.startswith("_"):
        frame = columns_of(metadata_frame(store, name), name, wanted)
        check_no_instance(name, instance_id or version or process_id)
        saw([edge_to_metadata(name, frame)])
        return _cut(frame, rows), {}
    table = find_table(store, name)
    if process_id is not None:
        operation = find_operation(store, process_id)
        if operation.table_id != table.id:
            raise ArgumentError(f'operation {process_id} is not an execution of "{table.name}"')
        if operation.status in UNFINISHED:
            if actor.root_author != operation.root_author:
                raise ProcessError(
                    f"only {operation.root_author}, the author of {process_id}, can see its unfinished data"
                )
            frame = columns_of(partial_frame(store, process_id), name, wanted)
            return _cut(frame, rows), {"instance_id": None, "process_id": process_id}
        if (chosen := operation.instance_id) is None:
            raise NotFoundError(f"operation {process_id} has {operation.status} and left no instance")
    instance = find_instance(store, table, chosen, version)
    frame = in_whole_folder(instance, _cells(instance, wanted, rows))
    saw([edge_to(instance, wanted, chosen or version)], lambda: frame_content(frame))
    return frame, {"instance_id": instance.info.id}


def wanted_columns(columns: str | Sequence[str] | None) -> list[str] | None:
    return None if columns is None else list(dict.fromkeys(as_names("columns", columns)))


def check_no_instance(name: str, selector: str | None) -> None:
    if selector:
        raise ArgumentError(f'the metadata table "{name}" has no instances or versions')


def _cells(instance: Instance, wanted: list[str] | None, rows: RowChoice) -> Frame:
    chosen = None if rows is None else _positions(rows, instance.info.rows)
    if chosen is None or not len(chosen) or not is_consecutive(chosen):
        return instance.frame(wanted, chosen)
    span, named = (int(chosen[0]), int(chosen[-1]) + 1), instance.info.columns if wanted is None else wanted
    return Frame({name: read_span(instance.stored(name), *span) for name in named}, len(chosen))


def columns_of(frame: Frame, table: str, wanted: list[str] | None) -> Frame:
    for name in wanted or ():
        if name not in frame.columns:
            raise NotFoundError(f'table "{table}" has no column "{name}".{suggest(name, frame.columns)}')
    return frame if wanted is None else Frame({name: frame.columns[name] for name in wanted}, frame.length)


def _cut(frame: Frame, rows: RowChoice) -> Frame:
    return frame if rows is None else frame.take(_positions(rows, frame.length))


def _positions(rows: Any, length: int) -> Rows:
    if isinstance(rows, Integral) and not isinstance(rows, bool) and int(rows) >= 0:
        return positions(min(int(rows), length))
    try:
        if isinstance(rows, slice):
            return np.arange(*rows.indices(length), dtype=np.int64)
        given = np.asarray(rows)
    except (TypeError, ValueError):
        given = np.asarray(None)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise ArgumentError(f"rows takes a count from 0 up, a slice, or a list of positions, not {rows!r}")
    if given.size and not 0 <= given.min() <= given.max() < length:
        raise ArgumentError(f"rows names a position outside the table's {length:,} rows")
    return given.astype(np.int64)


def resolve(actor: Actor, reference: str) -> Any:
    if not isinstance(reference, str):
        raise ArgumentError(f"a reference is text, such as <<docs.text>>, not {reference!r}")
    part = parse_value(reference)
    inputs = Inputs(actor.store, partial(metadata_frame, actor.store), take_snapshot(actor.store))
    resolver = Resolver(inputs.find, {"author": actor.author})
    value = resolver.constant(part)
    edges = (edge_of(None, "", use) for use in list(resolver.uses))
    saw(edges, lambda: list(resolver.resolve(part, positions(1)).tokens(positions(1))))
    return value


def table_names(store: Store) -> list[str]:
    return [table.name for table in store.catalog.tables()]


def instance_ids(store: Store, name: str, version: str | None) -> list[str]:
    return store.catalog.instance_ids(find_table(store, name).id, version)


def description(store: Store, name: str | None, instance_id: str | None) -> dict[str, Any]:
    if name is None:
        if instance_id is not None:
            raise ArgumentError("an instance_id needs its table_name")
        return dict(descriptions.load_raw(store.layout.description))
    if instance_id is None:
        return find_table(store, name).to_dict()
    return find_kept(store, name, instance_id).info.to_dict()


def _chosen(store: Store, name: str, instance_id: str | None, version: str | None) -> Instance | Path:
    """The instance with that id, else the version's draft, else the latest instance."""
    if instance_id is not None:
        return find_kept(store, name, instance_id)
    table = find_table(store, name)
    if tables.read_draft(store.layout, table, names.check_version(version or "base")):
        return store.layout.draft(table, version or "base")
    return find_instance(store, table, version=version)


def builder_texts(store: Store, name: str, instance_id: str | None, version: str | None) -> dict[str, str]:
    def read() -> dict[str, str]:
        chosen = _chosen(store, name, instance_id, version)
        return (
            read_builders(chosen / "builders", name) if isinstance(chosen, Path) else chosen.builder_texts()
        )

    return store.between_commits(read)


def module_texts(
    store: Store, name: str | None, instance_id: str | None, version: str | None
) -> dict[str, str]:
    def read() -> dict[str, str]:
        chosen = None if name is None else _chosen(store, name, instance_id, version)
        return chosen.module_texts() if isinstance(chosen, Instance) else read_modules(store.layout.code)

    return store.between_commits(read)


def artifact_folder(store: Store, name: str, instance_id: str | None, version: str | None) -> Path:
    instance = find_instance(store, find_table(store, name), instance_id, version)
    saw(
        [edge_to(instance, None, instance_id or version)],
        lambda: [each.digest for each in instance.info.schema],
        lambda: [instance.stored(name).whole_digest for name in instance.info.columns],
    )
    return whole_folder(instance)


class FileTree(str):
    """Text that a notebook shows as it is, and not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def file_tree(store: Store, name: str | None, instance_id: str | None, version: str | None) -> FileTree:
    def read() -> FileTree:
        root = store.layout.root if name is None else store.layout.table(find_table(store, name))
        if name is not None and (instance_id or version):
            chosen = _chosen(store, name, instance_id, version)
            root = chosen if isinstance(chosen, Path) else chosen.folder
        internal = {store.layout.objects, store.layout.calls, store.layout.work, store.layout.locks}
        return FileTree("\n".join([f"{root.name}/", *_branches(root, "", internal)]))

    return store.between_commits(read)


def _branches(folder: Path, indent: str, internal: set[Path]) -> Iterator[str]:
    entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_dir(), entry.name))
    hidden = (
        max(0, len(entries) - _TREE_WIDTH)
        if not all(entry.is_dir() for entry in entries[_TREE_WIDTH:])
        else 0
    )
    for number, entry in enumerate(entries[: len(entries) - hidden], 1):
        is_last = number == len(entries)
        yield f"{indent}{'└── ' if is_last else '├── '}{entry.name}{'/' if entry.is_dir() else ''}"
        if entry.is_dir(follow_symlinks=False) and Path(entry.path) not in internal:
            yield from _branches(Path(entry.path), indent + ("    " if is_last else "│   "), internal)
    if hidden:
        yield f"{indent}└── ... and {hidden:,} more"


_MARKS: Types = {"row": COUNT, "column": TEXT, "state": TEXT, "note": TEXT}
_LOG: Types = {
    "line": COUNT,
    "time": TIME,
    "event": TEXT,
    "author": TEXT,
    "process_id": TEXT,
    "kind": TEXT,
    "table": TEXT,
    "version": TEXT,
    "status": TEXT,
    "error": TEXT,
    "started_by": TEXT,
    "parent": TEXT,
    "instance_id": TEXT,
    "computed": COUNT,
    "reused": COUNT,
    "failed": COUNT,
    "cost": NUMBER,
    "hash": TEXT,
}


def marks(store: Store, name: str, instance_id: str | None) -> pd.DataFrame:
    instance = find_instance(store, find_table(store, name), instance_id)
    conflicts = open_conflicts(store.layout, instance.table)
    rows: list[Row] = [
        {
            "row": row,
            "column": column,
            "state": "conflict" if mark.kind.holds and mark.note in conflicts else mark.state,
            "note": mark.note,
        }
        for column in instance.info.columns
        for row, mark in instance.marks(column)
    ]
    frame = frame_of(_MARKS, sorted(rows, key=lambda each: each["row"]))
    saw([edge_to(instance, None, instance_id)], lambda: frame_content(frame))
    result = to_pandas(frame)
    result.attrs["instance_id"] = instance.info.id
    return result


def log_lines(store: Store) -> pd.DataFrame:
    entries = store.between_commits(lambda: list(log.read(store.layout.log)))  # so no line is half written
    return to_pandas(frame_of(_LOG, _log_rows(entries)))


def _log_rows(entries: list[tuple[log.Entry | None, str]]) -> Iterator[Row]:
    for number, (entry, digest) in enumerate(entries, 1):
        if entry is None:
            yield {"line": number, "event": "altered", "error": "the line does not match its hash"}
            continue
        operation, tally = entry.operation, entry.operation.tally
        same = ("kind", "table", "version", "status", "error", "parent", "instance_id")
        yield {
            **{name: getattr(operation, name) for name in same},
            **{name: getattr(tally, name) for name in ("computed", "reused", "failed")},
            "line": number,
            "time": entry.time,
            "event": entry.event,
            "author": entry.author,
            "process_id": operation.id,
            "started_by": operation.author,
            "cost": None if tally.unpriced else tally.cost,
            "hash": digest,
        }
