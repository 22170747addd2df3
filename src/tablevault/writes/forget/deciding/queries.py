"""Which rows and cells of a query's result are lost with its sources' rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.provenance.stored_builder import QUERY_FIELD, BuilderInputs
from tablevault.store.instances import Instance
from tablevault.store.records import BuilderInfo, Edge, InstanceInfo
from tablevault.store.traces import Read
from tablevault.values.column import Rows, positions
from tablevault.writes.forget.deciding.losses import Losses, union
from tablevault.writes.forget.deciding.rows import follow_by_column, reads_harm

_NEIGHBOURLY = {
    *("limit", "offset", "fetch", "sample", "tablesample", "having", "qualify", "over", "except"),
    *("intersect", "left", "right", "full", "anti", "asof", "positional", "pivot", "_row"),
}
"""With one of these, taking a source row away may let other rows in, or change their order."""


@dataclass(frozen=True)
class _Hits:
    """The result's rows for which a read has lost some of its source rows, and all of them."""

    some: Rows
    every: Rows


def edge_of(info: InstanceInfo, builder: BuilderInfo, read: Read) -> Edge:
    place = (builder.name, read.table, read.selector)
    return next(each for each in info.lineage if (each.builder, each.table, each.selector) == place)


def follow_query(losses: Losses, instance: Instance, builder: BuilderInfo, edges: Sequence[Edge]) -> None:
    """`edges` are those that read a harmed column."""
    info, loss, trace = instance.info, losses.of[instance.info.id], builder.trace
    assert trace is not None
    inputs = BuilderInputs(losses.cache_for(instance), instance, builder)
    words = _words(str(inputs.file.fields.get(QUERY_FIELD, "")))
    loss.unsettled |= not _is_row_by_row(words)
    reads = [*trace.conditions, *(read for each in trace.columns.values() for read in each)]
    traced = [edge_of(info, builder, read) for read in reads]
    untraced = [e for e in edges if e not in traced and reads_harm(losses, instance, inputs, e)]
    is_exact = not info.by_hand and not builder.settings.get("keep_old")
    numbers = instance.source_rows(builder) if is_exact else pa.table({})

    def hits(read: Read, columns: Sequence[str]) -> _Hits | None:
        """None where that is known only by column."""
        harmed = losses.harmed(info, edge := edge_of(info, builder, read), columns)
        if harmed is not None and not len(harmed):
            return _Hits(harmed, harmed)
        if harmed is not None and read.rows in numbers.column_names:
            return _hits(numbers[read.rows], harmed)
        is_single = read.rows and pa.types.is_integer(instance.source_rows(builder)[read.rows].type)
        rows = losses.by_name(instance, edge) if is_single else None
        return None if rows is None else _Hits(rows, rows)

    for read in trace.conditions:
        found, gone = hits(read, read.columns), hits(read, ())
        loss.drop(gone.every if gone else positions(0))
        is_settled = found and gone and len(found.some) == len(gone.some)
        loss.unsettled |= not is_settled
    sourced, emptied = 0, np.zeros(info.rows, np.int64)
    for name, own in trace.columns.items():
        rows_gone = []
        for read in own if name in info.columns else ():
            found, gone = hits(read, read.columns), hits(read, ())
            rows_gone.append(gone.every if gone else positions(0))
            if name not in info.primary_key:
                loss.erase([name], found.some if found else positions(info.rows))
                loss.by_column.update([] if found else [builder.name])
            elif found is None or gone is None:
                untraced.append(edge_of(info, builder, read))
            else:
                # A group's key is also in its other rows. Any other key may be the lost cell itself.
                risky = found.every if _is_grouped_by(read, trace.conditions) else found.some
                loss.unsettled |= len(np.setdiff1d(risky, gone.every)) > 0
                loss.drop(risky)
        sourced += bool(rows_gone)
        emptied[union(rows_gone)] += 1
    if sourced and not info.primary_key:
        loss.drop(np.flatnonzero(emptied == sourced))
    loss.unsettled |= len(loss.dropped) == info.rows == 1  # a total over no rows is still a row
    follow_by_column(losses, instance, builder, untraced)


def _is_grouped_by(read: Read, conditions: Sequence[Read]) -> bool:
    deciding = (each for each in conditions if (each.table, each.selector) == (read.table, read.selector))
    return set(read.columns) <= {name for each in deciding for name in each.columns}


def _hits(numbers: pa.ChunkedArray, harmed: Rows) -> _Hits:
    cells = numbers.combine_chunks()
    if pa.types.is_integer(cells.type):
        rows = np.flatnonzero(np.isin(cells.fill_null(-1).to_numpy(), harmed))
        return _Hits(rows, rows)
    owners, read = pc.list_parent_indices(cells).to_numpy(), cells.flatten().fill_null(-1).to_numpy()
    is_harmed = np.isin(read, harmed)
    some = np.unique(owners[is_harmed]).astype(np.int64)
    return _Hits(some, np.setdiff1d(some, owners[~is_harmed & (read >= 0)]))


def _words(query: str) -> list[str]:
    """Its tokens, as DuckDB tells them apart."""
    text, starts = query.encode(), [start for start, _ in duckdb.tokenize(query)]
    pieces = (text[start:stop].split() for start, stop in zip(starts, [*starts[1:], len(text)], strict=False))
    return [each[0].decode(errors="replace").lower() for each in pieces if each]


def _is_row_by_row(words: Sequence[str]) -> bool:
    """Whether the query gives the same other rows once some source rows are gone."""
    pairs = set(pairwise(words))
    is_nested = words.count("select") > words.count("union") + 1
    return not (is_nested or _NEIGHBOURLY.intersection(words) or ("distinct", "on") in pairs)
