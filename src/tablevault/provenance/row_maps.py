"""Which source rows each row of an instance was made from. `explain`, corrections and `forget` all ask here.

A map is made only against an instance that has the very cells which were read, so it is never read
against shifted rows. Without one, it knows the columns and not the rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from tablevault.builders.functions.table_generation import create_data_table_from_table
from tablevault.builders.references.resolved import Resolved
from tablevault.builders.references.source import Source
from tablevault.builders.shape import match_names
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.provenance.flows import EXPLODE
from tablevault.provenance.sources import InstanceCache, instance_of
from tablevault.store.instances import Instance
from tablevault.store.records import QUERY_FIELD, BuilderInfo, Edge, InstanceInfo, Read, Trace
from tablevault.store.tombstones import forgotten_keys
from tablevault.values.column import AnyColumn, Column, Rows, as_rows, positions
from tablevault.values.hashing import is_list
from tablevault.values.keys import find_rows
from tablevault.values.lazy import pc
from tablevault.values.records import Record

CONDITION_FIELD = "condition"

Options = Mapping[str, Any]
Lost = Callable[[Instance, Sequence[str]], Rows]
"""The rows of an instance that have lost a cell in some columns, or are gone altogether."""


class SourceCells(Record, frozen=True):
    """Some cells that one reference read."""

    field: str
    reference: str
    table: str
    columns: Sequence[str]
    instance: Instance | None
    """None for a metadata table."""
    rows: Rows | None = None
    """None if they can no longer be told."""
    varies: bool = False
    """They were chosen for this row, and not read for all rows alike."""

    @property
    def count(self) -> int:
        return len(self.columns) * (1 if self.rows is None else len(self.rows))


def whole_columns(cache: InstanceCache, edge: Edge) -> SourceCells:
    """All that an edge may have read."""
    found = cache.instance(edge.instance_id)
    rows = positions(found.info.rows) if found and cache.read_by(edge) else None
    table = found.table.name if found else edge.table
    return SourceCells(edge.field, edge.reference, table, list(edge.columns), found, rows)


class RowMap(Record, frozen=True, kw_only=True):
    """For some of an instance's rows, among which positions count. This one knows only the columns."""

    read: SourceCells
    """All that it may have read."""
    edges: Sequence[Edge]
    """Its own, and those of the references inside it."""
    feeds: Sequence[str] = ()
    """The columns that it is read for."""
    role: Literal["value", "key", "group", "condition", "shared"] = "shared"
    """Whether the cells give a row a value, its identity, an identity that other source rows give it too, or
    the right to be there. `shared` is for an input of the builder as a whole."""
    is_local: bool = False
    """Taking a source row away changes only the rows that read it."""
    is_keyed: bool = False
    """Each row read only the source row that has its own key, which tells it even if the source is gone."""
    key_in: str | None = None
    """Likewise, each read only the source row whose key it has in this column."""

    def sources(self, at: int) -> list[SourceCells]:
        return [self.read]

    def affected(self, lost: Lost) -> Rows | None:
        """The rows that read a lost cell. None if that cannot be told."""
        return None

    def emptied(self, lost: Lost) -> Rows | None:
        """The rows that read nothing else."""
        return self.affected(lost)

    def _lost(self, lost: Lost) -> Rows:
        assert self.read.instance is not None
        return lost(self.read.instance, self.read.columns)


class ReferenceMap(RowMap, frozen=True, kw_only=True):
    """A reference, resolved again."""

    resolved: Resolved
    positional: Sequence[Instance] = ()
    """The other instances whose rows it finds by position."""
    has_moved: bool = False
    """The reader's positions are no longer those that its builder saw."""

    def sources(self, at: int) -> list[SourceCells]:
        """The cell that a lookup found comes before the cells that it was looked up by."""
        reads = ((instance_of(each.source), each) for each in [*self.resolved.reads(at)][::-1])
        place = self.read.field, self.read.reference
        return [SourceCells(*place, of.table.name, e.columns, of, e.rows, e.varies) for of, e in reads if of]

    def affected(self, lost: Lost) -> Rows | None:
        def marked(source: Source, names: Sequence[str]) -> NDArray[np.bool_] | None:
            rows = lost(instance, names) if (instance := instance_of(source)) else positions(0)
            return np.bincount(rows, minlength=source.length) > 0 if len(rows) else None

        return None if self.has_moved and self.positional else np.flatnonzero(self.resolved.reads_any(marked))


class ListedMap(RowMap, frozen=True, kw_only=True):
    """The source rows are known by number: one, or a list of them, for each row."""

    numbers: pa.Array

    def sources(self, at: int) -> list[SourceCells]:
        rows = np.unique(self._pairs(self.numbers[at : at + 1])[1])
        return [self.read.but(rows=rows)] if len(rows) else []

    def affected(self, lost: Lost) -> Rows:
        owners, rows = self._pairs(self.numbers)
        return np.unique(owners[np.isin(rows, self._lost(lost))])

    def emptied(self, lost: Lost) -> Rows:
        owners, rows = self._pairs(self.numbers)
        is_lost = np.isin(rows, self._lost(lost))
        return np.setdiff1d(owners[is_lost], owners[~is_lost])

    @staticmethod
    def _pairs(numbers: pa.Array) -> tuple[Rows, Rows]:
        """Each row, beside each of its source rows."""
        is_single = pa.types.is_integer(numbers.type)
        owners = positions(len(numbers)) if is_single else pc.list_parent_indices(numbers).to_numpy()
        rows = as_rows(numbers if is_single else numbers.flatten())
        return owners[rows >= 0].astype(np.int64), rows[rows >= 0]


class MatchedMap(RowMap, frozen=True, kw_only=True):
    """Each row came from a source row that has the same values in some columns."""

    own: Sequence[Column]
    theirs: Sequence[AnyColumn]
    is_unique: bool

    def sources(self, at: int) -> list[SourceCells]:
        wanted = [column.sliced(at, at + 1) for column in self.own]
        if self.is_unique:
            rows = find_rows(self.theirs, wanted)
            return [self.read.but(rows=rows[rows >= 0])]
        is_match = find_rows(wanted, [column.whole() for column in self.theirs]) >= 0
        return [self.read.but(rows=np.flatnonzero(is_match))]

    def affected(self, lost: Lost) -> Rows:
        if not len(rows := self._lost(lost)):
            return rows
        return np.flatnonzero(find_rows([column.take(rows) for column in self.theirs], self.own) >= 0)


def query_maps(
    trace: Trace, reader: InstanceInfo, numbers: pa.Table, whole: Callable[[Read], tuple[Edge, SourceCells]]
) -> Iterator[RowMap]:
    """`numbers` has the source rows of the rows that are asked about, as far as they are known."""
    values = [(column, read) for column, reads in trace.columns.items() for read in reads]
    for column, read in [*values, *((None, read) for read in trace.conditions)]:
        edge, cells = whole(read)
        # A key of the same name may come from another row, as in a join of a table with itself.
        key = {name: [(r.columns, r.rows) for r in trace.columns.get(name, ())] for name in edge.primary_key}
        has_key = all(found == [([name], read.rows)] for name, found in key.items())
        role = "condition" if column is None else "key" if column in reader.primary_key else "value"
        deciding = (e for e in trace.conditions if (e.table, e.selector) == (read.table, read.selector))
        if role == "key" and set(read.columns) <= {name for each in deciding for name in each.columns}:
            role = "group"
        field = QUERY_FIELD if read.role == "value" else CONDITION_FIELD
        facts: dict[str, Any] = {
            "read": cells.but(field=field, columns=read.columns),
            "edges": [edge],
            "feeds": [] if column is None else [column],
            "role": role,
            "is_local": bool(trace.is_local_to_groups),
            "is_keyed": read.rows is not None and has_key,
        }
        is_known = read.rows in numbers.column_names and cells.rows is not None
        yield ListedMap(numbers=numbers[read.rows].combine_chunks(), **facts) if is_known else RowMap(**facts)


def copy_maps(
    cache: InstanceCache, reader: Instance, builder: BuilderInfo, table: RowMap, options: Options, rows: Rows
) -> list[RowMap]:
    """For a built-in function that makes each row from one of `table`. `options` are its other arguments."""
    read, info = table.sources(0)[0], reader.info
    untold = [table.but(role="key", feeds=builder.columns, is_local=True, is_keyed=True)]
    if not isinstance(table, ReferenceMap) or read.instance is None or read.rows is None:
        return untold
    own, source, selected = cache.source(reader), cache.source(read.instance), read.rows
    came_from, exploded = _source_columns(builder, options, read.columns)
    names = [name for name in info.primary_key if came_from[name] != exploded]
    given = [came_from[name] for name in names]
    is_unique = bool(source.primary_key) and set(source.primary_key) <= set(given)
    has_moved = builder.settings.get("keep_old") or info.by_hand or info.unsettled
    make: Callable[..., RowMap] | None = None
    if not (has_moved or forgotten_keys(cache.store, reader.table) or (exploded and is_unique)):
        key = ("rows given", read.reference, repr(options))
        behind = source.kept(key, lambda: _rows_given(source, selected, options, exploded))
        make = partial(ListedMap, numbers=pa.array(behind[rows])) if len(behind) == info.rows else None
    if make is None and names:
        keys = [own.stored(name).take(rows) for name in names]
        make = partial(MatchedMap, own=keys, theirs=list(map(source.finished, given)), is_unique=is_unique)
    if make is None:
        return [RowMap(read=read, edges=table.edges, role="key", feeds=builder.columns)]
    is_local = options.get("nrows") is None and len(table.edges) == 1 and not table.positional
    make = partial(make, edges=table.edges[:1], is_local=is_local)
    maps = []
    for name, origin in came_from.items():
        role = "key" if name in info.primary_key or origin == exploded else "value"
        maps.append(make(read=read.but(columns=[origin]), feeds=[name], role=role))
    return maps


def _source_columns(
    builder: BuilderInfo, arguments: Options, read: Sequence[str]
) -> tuple[dict[str, str], str | None]:
    """The source column of each of the builder's columns, and the one that it explodes."""
    gave = {name: name for name in read}
    exploded = None
    if builder.code and builder.code.function == EXPLODE:
        exploded = arguments.get("column") or read[-1]
        del gave[exploded]
        gave |= {arguments.get("position", "position"): exploded, exploded: exploded}
    made = list(gave) if builder.columns == (ALL_COLUMNS,) else builder.columns
    given = match_names(made, list(gave))
    return {name: gave[each] for name, each in zip(made, given, strict=True)}, exploded


def _rows_given(source: Source, rows: Rows, options: Options, exploded: str | None) -> Rows:
    """The source row of each row that the function gives."""
    if exploded:
        return np.repeat(rows, _counts(source.stored(exploded), rows))
    return np.asarray(create_data_table_from_table(pd.Series(rows), **options).iloc[:, 0], np.int64)


def _counts(column: AnyColumn, rows: Rows) -> Rows:
    lengths = [np.zeros(0, np.int64)]
    for lists in map(column.take, column.batches(rows)):
        if is_list(lists.array.type):
            lengths.append(pc.list_value_length(lists.array).fill_null(0).to_numpy())
        else:
            lengths.append(np.array([0 if each is None else len(each) for each in lists.values()], np.int64))
    is_failed = np.isin(rows, list(column.failed))  # a failed list gives a row
    return np.asarray(np.concatenate(lengths) + is_failed)


def query_edge(info: InstanceInfo, builder: BuilderInfo, read: Read) -> Edge:
    place = (builder.name, read.table, read.selector)
    return next(each for each in info.lineage if (each.builder, each.table, each.selector) == place)
