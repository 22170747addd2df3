"""The marks on an instance's cells, and the operation log, as dataframes."""

from collections.abc import Iterator

import pandas as pd

from tablevault.reads.listing import COUNT, NUMBER, TEXT, TIME, Row, Types, frame_of
from tablevault.reads.recorded import edge_to, frame_content, saw
from tablevault.store import log
from tablevault.store.corrections import open_conflicts
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.store import Store
from tablevault.values.convert import to_pandas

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
