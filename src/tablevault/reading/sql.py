"""Run one SELECT over the vault's tables.

The columns that a query names are read here and handed to the sandbox, so DuckDB never sees a path.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa

from tablevault.errors import ArgumentError
from tablevault.query.convert import as_column, scannable, sql_names
from tablevault.query.parse import Query, parse_query, split_name
from tablevault.query.sandbox import Parameters, check_text, check_timeout, sandbox, time_limit
from tablevault.reading import metadata
from tablevault.reading.recorded import edge_to, edge_to_metadata, frame_content, saw
from tablevault.store import names
from tablevault.store.lookup import Snapshot, find_instance, find_selected, find_table, take_snapshot
from tablevault.store.records import Edge
from tablevault.store.store import Store
from tablevault.values import convert
from tablevault.values.column import Column, Frame, positions
from tablevault.values.text import shorten

ROW = "_row"


@dataclass(frozen=True)
class _Loaded:
    frame: Frame
    """The columns that the query may use."""
    known: list[str]
    edge: Edge


def run_sql(
    store: Store, text: str, parameters: Parameters, timeout: float | None, memory_limit: str
) -> pd.DataFrame:
    check_text(text)
    if not isinstance(parameters, list | tuple | Mapping | None):
        raise ArgumentError(f"parameters takes a list for ?, or a dict for $name, not {shorten(parameters)}")
    check_timeout(timeout)
    with sandbox(memory_limit) as box:
        query = parse_query(box.connection, text)
        loaded = store.reading(lambda: _load(store, query))
        for name, each in loaded.items():
            box.known.setdefault(each.edge.table, []).extend(each.known)
            box.register(name, _as_arrow(each, query))
        with time_limit(box.connection, timeout):
            table, kinds = box.fetch(text, parameters, max_bytes=box.memory)
    result = _as_frame(table, kinds)
    saw([each.edge for each in loaded.values()], lambda: frame_content(result))
    return convert.to_pandas(result)


def _load(store: Store, query: Query) -> dict[str, _Loaded]:
    snapshot = take_snapshot(store)
    loaded = {name: _load_table(store, snapshot, query, name) for name in query.tables}
    # To DuckDB, names that differ only in case are one table.
    merged: dict[str, _Loaded] = {}
    for name, each in loaded.items():
        first = merged.setdefault(name.lower(), each)
        if first.edge.instance_id != each.edge.instance_id:
            raise ArgumentError(
                f'SQL ignores case, so it cannot tell "{name}" from its twin; use instance ids'
            )
        if first.frame.columns.keys() < each.frame.columns.keys():
            merged[name.lower()] = each
    return merged


def _load_table(store: Store, snapshot: Snapshot, query: Query, name: str) -> _Loaded:
    def used(known: list[str]) -> list[str]:
        return known if query.takes_all(name) else [column for column in known if query.names(column)]

    if name.startswith("_"):
        known = list(metadata.TYPES[own := metadata.metadata_name(name)])
        frame = metadata.metadata_frame(store, own, used(known))
        return _Loaded(frame, known, edge_to_metadata(own, frame))
    table_name, selector = split_name(name)
    table = find_table(store, table_name, snapshot)
    if selector and names.is_id(selector):
        instance = find_instance(store, table, selector)
    else:
        instance = find_selected(store, table, selector, snapshot)
    stored = sql_names(list(instance.info.columns))
    wanted = {each: stored[each] for each in used(list(stored))}
    frame = instance.frame(list(wanted.values()))
    edge = edge_to(instance, None if query.takes_all(name) else wanted.values(), selector)
    columns = {each: frame.columns[column] for each, column in wanted.items()}
    return _Loaded(Frame(columns, frame.length), list(stored), edge)


def _as_arrow(loaded: _Loaded, query: Query) -> pa.Table:
    arrays = {name: scannable(column) for name, column in loaded.frame.columns.items()}
    # A table needs one column to have a length, as for count(*).
    if not arrays or (query.names(ROW) and ROW not in map(str.lower, arrays)):
        arrays[ROW] = pa.array(positions(loaded.frame.length))
    return pa.table(arrays)


def _as_frame(table: pa.Table, kinds: Sequence[str]) -> Frame:
    columns: dict[str, Column] = {}
    for name, array, kind in zip(table.column_names, table.columns, kinds, strict=True):
        if name == ROW and name in columns and columns[name].array.equals(array):
            continue  # as in SELECT _row, *
        unique, number = name, 0
        while unique in columns:
            unique = f"{name}_{(number := number + 1)}"
        columns[unique] = as_column(name, array, kind)
    return Frame(columns, len(table))
