"""The ledger: every attempt at a call, whether it is sealed, erased, or still in a journal."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.provenance.computed import answered_in
from tablevault.provenance.sources import InstanceCache
from tablevault.reads import listing
from tablevault.store import calls
from tablevault.store.calls import read_origins
from tablevault.store.instances import Instance
from tablevault.store.journal import SCHEMA
from tablevault.store.parquet import read_ranges
from tablevault.store.records import BuilderInfo, SegmentInfo
from tablevault.store.store import Store
from tablevault.store.workspace import Workspace
from tablevault.values import slices, tagged
from tablevault.values.column import CHUNK, Column, Frame, Rows, positions
from tablevault.values.equality import Mask
from tablevault.values.lazy import pc
from tablevault.values.text import printable

_SPEND = "input_tokens count, output_tokens count, cost number"
_USAGE = ["model", *listing.schema(_SPEND), "unpriced"]
TYPES = listing.schema(
    "table, table_id, builder, is_index flag, key, process_id, author, root_author, time time",
    f"latency number, requested_model, model, {_SPEND}, unpriced flag, error, result",
    "prompt, request, reply, detail, reads, erased flag, version, columns names, call, parent",
)

_SHARED_BYTES = 200
"""About what a call's row takes for the facts that it has from its segment."""
_IN_DETAIL = ("requested_model", "prompt", "request", "reply", "detail")
_STORED_AS = {
    "key": ("row",),
    "call": ("key",),
    "latency": ("duration",),
    "result": ("value",),
    "erased": ("value", "error"),
    **dict.fromkeys(_IN_DETAIL, ("detail",)),
    **{name: (name,) for name in ("time", *_USAGE, "error", "reads", "parent")},
}


def segments(store: Store) -> list[tuple[SegmentInfo, pa.Table | None]]:
    """Every segment with its totals, oldest first. One that is still a journal comes with its calls."""
    # The journals come first: one that is sealed meanwhile is then seen twice, and never missed.
    open_ones = {
        info.id: (calls.with_totals(info, table), table)
        for operation in store.catalog.unfinished()
        for info, table in Workspace.of(store.layout, operation.id).unsealed(store.catalog)
    }
    sealed = {info.id: (info, None) for info in store.catalog.segments()}
    return sorted((open_ones | sealed).values(), key=lambda each: each[0].created)


class Ledger:
    """Some columns of the calls made until now. Only what those columns need is read."""

    def __init__(self, store: Store, wanted: Collection[str] | None) -> None:
        self._layout = store.layout
        self._names = [name for name in TYPES if wanted is None or name in wanted]
        self._stored = sorted({each for name in self._names for each in _STORED_AS.get(name, ())})
        self._segments = segments(store)
        shared = _shared(store, [info for info, _ in self._segments])
        self._shared = listing.frame_of(TYPES, shared, set(self._names) - set(_STORED_AS)).columns

    def frames(self) -> Iterator[Frame]:
        """About a row group of calls at a time. Small segments come together."""
        tables, owners, size = [], [], 0
        for number, count, table in self._groups():
            tables.append(table)
            owners.append(np.full(count, number, np.int64))
            if (size := size + table.nbytes + _SHARED_BYTES * count) >= slices.BATCH_BYTES:
                yield self._frame(pa.concat_tables(tables), np.concatenate(owners))
                tables, owners, size = [], [], 0
        if tables:
            yield self._frame(pa.concat_tables(tables), np.concatenate(owners))

    def _groups(self) -> Iterator[tuple[int, int, pa.Table]]:
        """Each row group, after its segment's number and its length: a table with no columns has none."""
        for number, (info, table) in enumerate(self._segments):
            if not self._stored:
                starts = range(0, info.calls, CHUNK)
                yield from ((number, min(CHUNK, info.calls - start), pa.table({})) for start in starts)
            elif table is None:
                groups = calls.read_groups(self._layout.segment(info.id), self._stored)
                yield from ((number, len(group), group) for group in groups)
            else:
                yield number, len(table), table.select(self._stored)

    def _frame(self, records: pa.Table, owner: Rows) -> Frame:
        details = _details(records["detail"], self._names) if "detail" in self._stored else {}

        def cells(name: str) -> Any:
            if name not in _STORED_AS:
                return self._shared[name].array.take(owner)
            if name in details:
                return details[name]
            column = records[_STORED_AS[name][0]]
            match name:
                case "key" | "result":
                    return pa.chunked_array(list(map(listing.unquoted, column.chunks)), listing.TEXT)
                case "call":
                    return pa.chunked_array([[each.hex() for each in column.to_pylist()]], listing.TEXT)
                case "latency":
                    return pc.divide(column.cast(listing.NUMBER), 1e6)
                case "unpriced":
                    return column.fill_null(False)
                case "erased":
                    return pc.and_(column.is_null(), records["error"].is_null())
            return column

        return Frame({name: Column(cells(name)) for name in self._names}, len(owner))


def table_names(store: Store) -> dict[str | None, str]:
    """Today's name of each table, by its id. Deleted tables are among them."""
    return {table.id: table.name for table in store.catalog.tables(deleted_too=True)}


def _shared(store: Store, infos: Sequence[SegmentInfo]) -> Iterator[dict[str, Any]]:
    """What all the calls of a segment have in common."""
    tables, operation = table_names(store), cache(store.catalog.operation)
    for info in infos:
        parent, own = operation(info.author), operation(info.operation)
        yield {
            **listing.fields_of(info),
            "table": tables.get(info.table_id),
            "is_index": info.index,
            "version": own and own.version,
            "root_author": parent.root_author if parent else info.author,
        }


def _details(texts: pa.ChunkedArray, names: Collection[str]) -> dict[str, pa.ChunkedArray]:
    chunks: dict[str, list[pa.Array]] = {name: [] for name in _IN_DETAIL if name in names}
    for chunk in texts.chunks:
        is_blank = chunk.null_count == len(chunk)
        details = [] if is_blank else tagged.decode_all(chunk.cast(pa.large_binary()).to_pylist())
        for name, made in chunks.items():
            cells = [_text(each if name == "detail" else each and each.get(name)) for each in details]
            made.append(chunk if is_blank else pa.array(cells, listing.TEXT))
    return {name: pa.chunked_array(made, listing.TEXT) for name, made in chunks.items()}


def _text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value and printable(value)
    try:
        return listing.json_text(value)
    except UnicodeError:  # a lone surrogate, which only tagged JSON can hold
        return tagged.encode(value).decode()


_CALLS_AT_ONCE = 1 << 18
_COSTS = listing.schema(f"builder, columns names, calls count, {_SPEND}")


def costs(instance: Instance) -> Frame:
    every_row = np.ones(instance.info.rows, bool)
    used = ((each, calls_behind(instance, each, every_row)) for each in instance.info.builders)
    rows = ({"builder": each.name, "columns": each.columns, **usage(totals)} for each, totals in used)
    return listing.frame_of(_COSTS, rows)


def _by_model(records: pa.Table) -> pa.Table:
    """For each model: how many calls, and their totals."""
    sums = [(name, "sum") for name in _USAGE[1:]]
    totals = records.group_by("model", use_threads=False).aggregate([*sums, ([], "count_all")])
    return totals.rename_columns({"count_all": "calls", **{f"{name}_sum": name for name, _ in sums}})


def no_calls() -> pa.Table:
    return _by_model(SCHEMA.empty_table().select(_USAGE))


def calls_behind(instance: Instance, builder: BuilderInfo, chosen: Mask) -> pa.Table:
    """Totals of the calls behind a builder's cells in some rows, each once, whenever it was made."""
    parts = [no_calls()]
    path_of, steps = instance.layout.segment, dict[str, Rows]()
    for segment, is_used in _used_calls(instance, builder, chosen).items():
        for start in range(0, len(is_used), _CALLS_AT_ONCE):
            if len(numbers := start + np.flatnonzero(is_used[start : start + _CALLS_AT_ONCE])):
                parts.append(_by_model(calls.read_calls(path_of(segment), numbers, _USAGE)))
                for name, more in calls.steps_of({segment: numbers}, path_of).items():
                    steps[name] = np.union1d(steps.get(name, more), more)
    parts += [_by_model(calls.read_calls(path_of(name), each, _USAGE)) for name, each in steps.items()]
    return pa.concat_tables(parts)


def calls_credited(store: Store, instance: Instance, builder: BuilderInfo, chosen: Mask) -> pa.Table:
    """As `calls_behind`, but a confirmed cell counts for the call that gave it."""
    column = next((e for e in instance.info.schema if e.builder == builder.name and e.confirmed), None)
    if column is None or builder.index:
        return calls_behind(instance, builder, chosen)
    parts = [no_calls()]
    for then, rows in answered_in(InstanceCache(store), instance, column.name, np.flatnonzero(chosen)):
        if maker := then.info.maker(column.name):
            parts.append(calls_behind(then, maker, np.isin(positions(then.info.rows), rows)))
    return pa.concat_tables(parts)


def _used_calls(instance: Instance, builder: BuilderInfo, wanted: Mask) -> dict[str, Mask]:
    """For each segment, which of its calls made a wanted row."""
    path_of, used = instance.path_of, dict[str, Mask]()
    ranges = read_ranges(builder.calls, path_of)
    for number, file in ranges.files.items():
        chosen = np.flatnonzero(wanted[number * ranges.rows :][: ranges.rows])
        if not len(chosen):
            continue
        origins = read_origins(file, path_of).take(chosen)
        for segment, rows in origins.rows_by_segment().items():
            numbers, is_used = origins.number[rows], used.get(segment, np.zeros(0, bool))
            if (last := int(numbers.max())) >= len(is_used):
                is_used = used[segment] = np.pad(is_used, (0, 2 * last + 1 - len(is_used)))
            is_used[numbers] = True
    return used


def usage(records: pa.Table) -> dict[str, Any]:
    totals = {name: pc.sum(records[name]).as_py() for name in ("calls", *_USAGE[1:])}
    cost = None if totals.pop("unpriced") else totals["cost"] or 0.0
    return totals | {"calls": totals["calls"] or 0, "cost": cost}
