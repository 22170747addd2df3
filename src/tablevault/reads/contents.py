"""Read the cells of a table: all at once, or as Arrow record batches, a few parts at a time."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.errors import ArgumentError, NotFoundError, ProcessError, suggest
from tablevault.provenance.actor import Actor
from tablevault.provenance.flows import COPY
from tablevault.provenance.sources import InstanceCache
from tablevault.reads import ledger, metadata
from tablevault.reads.listing import frame_of
from tablevault.reads.processes import find_operation
from tablevault.reads.recorded import edge_to, edge_to_metadata, frame_content, is_recording, saw
from tablevault.reads.unfinished import partial_frame
from tablevault.store.artifacts import in_whole_folder
from tablevault.store.columns import StoredColumn, read_rows, read_span, scan, spans
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.names import as_names
from tablevault.store.records import UNFINISHED
from tablevault.store.store import Store
from tablevault.values import convert
from tablevault.values.column import AnyColumn, Column, Frame, Rows, is_consecutive, positions
from tablevault.values.keys import find_rows

RowChoice = int | slice | Sequence[int] | None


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
    store, wanted = actor.store, _wanted_columns(columns)
    if isinstance(name, str) and name.startswith("_"):
        frame = _columns_of(metadata.metadata_frame(store, name), name, wanted)
        _check_no_instance(name, instance_id or version or process_id)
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
            frame = _columns_of(partial_frame(store, process_id), name, wanted)
            return _cut(frame, rows), {"instance_id": None, "process_id": process_id}
        if (instance_id := operation.instance_id) is None:
            raise NotFoundError(f"operation {process_id} has {operation.status} and left no instance")
    instance = find_instance(store, table, instance_id, version)
    frame = in_whole_folder(instance, _cells(instance, wanted, rows))
    saw([edge_to(instance, wanted, instance_id or version)], lambda: frame_content(frame))
    return frame, {"instance_id": instance.info.id}


def as_arrow(store: Store, frame: Frame, instance_id: str | None) -> pa.Table:
    """What `read_frame` gave. Some of an instance's rows have the types that all of them have."""
    whole: dict[str, AnyColumn] = dict(frame.columns)
    mixed = [name for name, column in frame.columns.items() if column.encoding == "json"]
    if mixed and (instance := instance_by_id(store, instance_id or "")):
        whole |= {name: instance.stored(name) for name in mixed}
    return convert.to_arrow(frame, whole)


def _wanted_columns(columns: str | Sequence[str] | None) -> list[str] | None:
    return None if columns is None else list(dict.fromkeys(as_names("columns", columns)))


def _check_no_instance(name: str, selector: str | None) -> None:
    if selector:
        raise ArgumentError(f'the metadata table "{name}" has no instances or versions')


def _cells(instance: Instance, wanted: list[str] | None, rows: RowChoice) -> Frame:
    chosen = None if rows is None else _positions(rows, instance.info.rows)
    if chosen is None or not len(chosen) or not is_consecutive(chosen):
        return instance.frame(wanted, chosen)
    span, named = (int(chosen[0]), int(chosen[-1]) + 1), instance.info.columns if wanted is None else wanted
    return Frame({name: read_span(instance.stored(name), *span) for name in named}, len(chosen))


def _columns_of(frame: Frame, table: str, wanted: list[str] | None) -> Frame:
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


def read_frames(
    store: Store, name: str, instance_id: str | None, version: str | None, columns: str | Sequence[str] | None
) -> tuple[Mapping[str, AnyColumn], Iterator[Frame]]:
    """The columns, and their cells in batches. The instance is chosen, and the read recorded, at once."""
    wanted = _wanted_columns(columns)
    if isinstance(name, str) and name.startswith("_"):
        _check_no_instance(name, instance_id or version)
        name = metadata.metadata_name(name)
        blank = _columns_of(frame_of(metadata.TYPES[name], ()), name, wanted)
        if name == "_calls" and not is_recording():
            return blank.columns, ledger.Ledger(store, blank.columns).frames()
        frame = _columns_of(metadata.metadata_frame(store, name, wanted), name, wanted)
        saw([edge_to_metadata(name, frame)], lambda: frame_content(frame))
        return blank.columns, (cells for _, cells in scan(frame.columns, frame.length))
    instance = find_instance(store, find_table(store, name), instance_id, version)
    stored = {each: instance.stored(each) for each in (instance.info.columns if wanted is None else wanted)}
    frames = _scan(store, instance, stored)
    digests = [[each, column.info.digest] for each, column in stored.items()]
    saw([edge_to(instance, wanted, instance_id or version)], lambda: digests)
    return stored, frames


def _scan(store: Store, instance: Instance, columns: dict[str, StoredColumn]) -> Iterator[Frame]:
    """A reader takes no lock, so before each batch it checks whether its instance was moved or changed."""
    batches = list(spans(columns.values(), instance.info.rows))

    def read(rows: Rows) -> Frame:
        nonlocal instance, columns
        info, now = instance.info, instance_by_id(store, instance.info.id)
        if now is None or now.archived or now.info.checksums != info.checksums:
            raise NotFoundError(
                f'instance {info.id} of "{instance.table.name}" was deleted, or had rows erased, while it '
                f"was being read; the batches so far have {rows[0]:,} of its {info.rows:,} rows"
            )
        if now.folder != instance.folder:  # the table was renamed
            instance, columns = now, {name: now.stored(name) for name in columns}
        return in_whole_folder(now, read_rows(columns, rows))

    return (store.reading(partial(read, np.arange(*span))) for span in batches)


def at_least_one(columns: Mapping[str, AnyColumn], frames: Iterator[Frame]) -> Iterator[Frame]:
    """The batches that `read_frames` gave, or one with no rows."""
    yield next(frames, None) or _blank(columns)
    yield from frames


def _blank(columns: Mapping[str, AnyColumn]) -> Frame:
    return Frame({name: column.sliced(0, 0) for name, column in columns.items()}, 0)


def as_batches(columns: Mapping[str, AnyColumn], frames: Iterator[Frame]) -> pa.RecordBatchReader:
    schema = convert.to_arrow(_blank(columns), columns).schema

    def batch(frame: Frame) -> pa.RecordBatch:
        table = convert.to_arrow(frame, columns)
        arrays = [table[name] for name in schema.names]
        arrays = [each.chunk(0) if each.num_chunks == 1 else each.combine_chunks() for each in arrays]
        return pa.RecordBatch.from_arrays(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, map(batch, at_least_one(columns, frames)))


def beside_source(store: Store, instance: Instance, own: Frame) -> Frame:
    """An instance's first or all cells, with those that the sources of its rows had for each."""
    info, cache, before = instance.info, InstanceCache(store), dict[str, Column]()
    index, edges = info.index, []
    for edge in info.lineage:
        source = cache.read_or_current(edge) if index and edge.builder == index.name else None
        if source is None or index is None:
            continue
        key = source.info.primary_key
        if key and set(key) <= set(info.columns):
            rows = find_rows(source.stored_key(), [own.columns[name] for name in key])
        elif index.code and index.code.function == COPY and source.info.rows == info.rows:
            rows = positions(own.length)
        else:
            continue
        before = source.frame(rows=rows).columns | before
        edges.append(edge_to(source, None, source.info.id))
    key_cells = {name: own.columns[name] for name in info.primary_key}
    both = Frame(key_cells | before | own.columns, own.length)
    saw(edges, lambda: frame_content(both))
    return both
