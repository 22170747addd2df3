"""What the calls behind an instance's cells cost, whichever operation paid for them."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.reads.listing import COUNT, NAMES, NUMBER, TEXT, Types, frame_of
from tablevault.reads.recorded import edge_to, frame_content, saw
from tablevault.store import calls
from tablevault.store.instances import Instance
from tablevault.store.journal import SCHEMA
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.origins import read_origins
from tablevault.store.parquet import read_ranges
from tablevault.store.records import BuilderInfo
from tablevault.store.store import Store
from tablevault.values.convert import to_pandas
from tablevault.values.equality import Mask

_USAGE = ["model", "input_tokens", "output_tokens", "cost", "unpriced"]
_CALLS_AT_ONCE = 1 << 18
_COSTS: Types = {
    "builder": TEXT,
    "columns": NAMES,
    "calls": COUNT,
    "input_tokens": COUNT,
    "output_tokens": COUNT,
    "cost": NUMBER,
}


def costs(store: Store, name: str, instance_id: str | None) -> pd.DataFrame:
    instance = find_instance(store, find_table(store, name), instance_id)
    rows = np.ones(instance.info.rows, bool)
    frame = frame_of(
        _COSTS,
        (
            {"builder": each.name, "columns": each.columns, **usage(calls_behind(instance, each, rows))}
            for each in instance.info.builders
        ),
    )
    saw([edge_to(instance, None, instance_id)], lambda: frame_content(frame))
    return to_pandas(frame)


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
    for segment, is_used in _used_calls(instance, builder, chosen).items():
        path = instance.layout.segment(segment)
        for start in range(0, len(is_used), _CALLS_AT_ONCE):
            if len(numbers := start + np.flatnonzero(is_used[start : start + _CALLS_AT_ONCE])):
                parts.append(_by_model(calls.read_calls(path, numbers, _USAGE)))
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
    totals = {name: pc.sum(records[name]).as_py() for name in _USAGE[1:]}
    return {
        "calls": pc.sum(records["calls"]).as_py() or 0,
        "input_tokens": totals["input_tokens"],
        "output_tokens": totals["output_tokens"],
        "cost": None if totals["unpriced"] else totals["cost"] or 0.0,
    }
