"""What the calls behind an instance's cells cost, whichever operation paid for them."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.reading.listing import COUNT, NAMES, NUMBER, TEXT, Types, frame_of
from tablevault.reading.recorded import edge_to, frame_content, saw
from tablevault.store import calls
from tablevault.store.instances import Instance
from tablevault.store.journal import SCHEMA
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.records import BuilderInfo
from tablevault.store.store import Store
from tablevault.values.column import Rows, positions
from tablevault.values.convert import to_pandas

USAGE = ["model", "input_tokens", "output_tokens", "cost", "unpriced"]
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
    rows = positions(instance.info.rows)
    frame = frame_of(
        _COSTS,
        (
            {"builder": each.name, "columns": each.columns, **usage(calls_behind(instance, each, rows))}
            for each in instance.info.builders
        ),
    )
    saw([edge_to(instance, None, instance_id)], lambda: frame_content(frame))
    return to_pandas(frame)


def calls_behind(instance: Instance, builder: BuilderInfo, rows: Rows) -> pa.Table:
    """The calls behind a builder's cells in some rows, each once, whenever they were made."""
    origins = instance.origins(builder).take(rows)
    parts = [SCHEMA.empty_table().select(USAGE)]
    for segment, members in origins.rows_by_segment().items():
        numbers = np.unique(origins.number[members])
        parts.append(calls.read_calls(instance.layout.segment(segment), numbers, USAGE))
    return pa.concat_tables(parts)


def usage(records: pa.Table) -> dict[str, Any]:
    totals = {name: pc.sum(records[name]).as_py() for name in USAGE[1:]}
    return {
        "calls": len(records),
        "input_tokens": totals["input_tokens"],
        "output_tokens": totals["output_tokens"],
        "cost": None if totals["unpriced"] else totals["cost"] or 0.0,
    }
