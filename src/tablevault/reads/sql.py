"""Run one SELECT over the vault's tables.

The columns that a query names are read here, a batch at a time, so DuckDB never sees a path.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pandas as pd
import pyarrow as pa
from duckdb.sqltypes import DuckDBPyType

from tablevault.builders.references.source import Source
from tablevault.builders.sql import sandbox
from tablevault.builders.sql.classify import refuse_mixed_as_text, refuse_other_spellings
from tablevault.builders.sql.sandbox import Arrays, Parameters, Sandbox, as_column, scannable, sql_names
from tablevault.builders.sql.syntax import Query, parse_query, split_name
from tablevault.errors import ArgumentError
from tablevault.reads import metadata
from tablevault.reads.ledger import Ledger
from tablevault.reads.listing import frame_of
from tablevault.reads.recorded import edge_to, edge_to_metadata, frame_content, is_recording, saw
from tablevault.store import names
from tablevault.store.lookup import Snapshot, find_instance, find_selected, find_table, take_snapshot
from tablevault.store.records import Edge
from tablevault.store.store import Store
from tablevault.values import convert
from tablevault.values.column import AnyColumn, Column, Frame, Rows, positions
from tablevault.values.records import Record
from tablevault.values.text import shorten

ROW = "_row"


class _Loaded(Record, frozen=True):
    columns: Mapping[str, AnyColumn]
    """Those that the query may use."""
    length: int
    known: list[str]
    edge: Edge
    ledger: Ledger | None = None
    """For the calls: what gives the cells, of which `columns` has only the types."""


def run_sql(
    store: Store,
    text: str,
    parameters: Parameters,
    timeout: float | None,
    memory_limit: str,
    given: Mapping[str, Source] = {},
) -> pd.DataFrame:
    """The tables in `given` stand before the vault's."""
    sandbox.check_text(text)
    if not isinstance(parameters, list | tuple | Mapping | None):
        raise ArgumentError(f"parameters takes a list for ?, or a dict for $name, not {shorten(parameters)}")
    sandbox.check_timeout(timeout)
    with sandbox.sandbox(memory_limit) as box:
        query = parse_query(box.connection, text)
        with box.reading():
            loaded = _load(store, query, given)
        for name, each in loaded.items():
            box.known.setdefault(each.edge.table, []).extend(sql_names(each.known))
            _register(box, name, each, query)
        refuse_mixed_as_text(box, query, text)
        with sandbox.time_limit(box.connection, timeout):
            table, kinds = box.fetch(text, parameters, max_bytes=box.memory)
    frame = _as_frame(table, kinds)
    saw([each.edge for each in loaded.values()], lambda: frame_content(frame))
    result = convert.to_pandas(frame)
    read = [each.edge.instance_id for each in loaded.values() if each.edge.instance_id]
    result.attrs.update(query=text, instance_ids=read)
    return result


def _load(store: Store, query: Query, given: Mapping[str, Source]) -> dict[str, _Loaded]:
    load = partial(_load_table, store, take_snapshot(store), query)
    loaded = {name: load(name, given.get(name.lower())) for name in query.tables}
    refuse_other_spellings(query, {name: each.known for name, each in loaded.items()})
    # To DuckDB, names that differ only in case are one table.
    merged: dict[str, _Loaded] = {}
    for name, each in loaded.items():
        first = merged.setdefault(name.lower(), each)
        if first.edge.instance_id != each.edge.instance_id:
            raise ArgumentError(
                f'SQL ignores case, so it cannot tell "{name}" from its twin; use instance ids'
            )
        if first.columns.keys() < each.columns.keys():
            merged[name.lower()] = each
    return merged


def _load_table(store: Store, snapshot: Snapshot, query: Query, name: str, given: Source | None) -> _Loaded:
    def used(known: list[str]) -> list[str]:
        return known if query.takes_all(name) else [column for column in known if query.names(column)]

    if given:
        stored = sql_names(given.names)
        cells = {each: given.stored(stored[each]) for each in used(list(stored))}
        return _Loaded(cells, given.length, given.names, Edge(field="", reference="", table=name, columns={}))
    if name.startswith("_"):
        known = list(metadata.TYPES[own := metadata.metadata_name(name)])
        if own == "_calls" and not is_recording():  # a record needs a digest of each whole column
            blank = frame_of(metadata.TYPES[own], (), used(known))
            return _Loaded(blank.columns, 0, known, edge_to_metadata(own, blank), Ledger(store, used(known)))
        frame = metadata.metadata_frame(store, own, used(known))
        return _Loaded(frame.columns, frame.length, known, edge_to_metadata(own, frame))
    table_name, selector = split_name(name)
    table = find_table(store, table_name, snapshot)
    if selector and names.is_id(selector):
        instance = find_instance(store, table, selector)
    else:
        instance = find_selected(store, table, selector, snapshot)
    stored = sql_names(list(instance.info.columns))
    wanted = {each: stored[each] for each in used(list(stored))}
    edge = edge_to(instance, None if query.takes_all(name) else wanted.values(), selector)
    columns = {each: instance.stored(column) for each, column in wanted.items()}
    return _Loaded(columns, instance.info.rows, list(stored.values()), edge)


def _register(box: Sandbox, name: str, loaded: _Loaded, query: Query) -> None:
    # A table needs one column to have a length, as for count(*).
    has_row = not loaded.columns or (query.names(ROW) and ROW not in map(str.lower, loaded.columns))

    def arrays(rows: Rows, frame: Frame) -> Arrays:
        cells = {each: scannable(column, loaded.columns[each]) for each, column in frame.columns.items()}
        return {**cells, ROW: pa.array(rows)} if has_row else cells

    def calls(ledger: Ledger) -> Iterator[Arrays]:
        start = 0
        for frame in ledger.frames():
            yield arrays(start + positions(frame.length), frame)
            start += frame.length

    if loaded.ledger:
        blank = Frame({each: column.whole() for each, column in loaded.columns.items()}, 0)
        box.register(name, arrays(positions(0), blank), partial(calls, loaded.ledger))
    else:
        box.register_columns(name, loaded.columns, loaded.length, arrays)


def _as_frame(table: pa.Table, kinds: Sequence[DuckDBPyType]) -> Frame:
    columns: dict[str, Column] = {}
    for name, array, kind in zip(table.column_names, table.columns, kinds, strict=True):
        if name == ROW and name in columns and columns[name].array.equals(array):
            continue  # as in SELECT _row, *
        unique, number = name, 0
        while unique in columns:
            unique = f"{name}_{(number := number + 1)}"
        columns[unique] = as_column(name, array, kind)
    return Frame(columns, len(table))
