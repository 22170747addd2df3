"""What the provenance file says of the exported cells: sources, builders, models, corrections and cost."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.cells.rows import key_texts
from tablevault.cells.sources import source_of
from tablevault.code.analysis.fingerprint import fingerprint
from tablevault.export.ancestry import ancestry, models_of, source_ids
from tablevault.export.cells import exact
from tablevault.export.selection import ExportedRows
from tablevault.store import calls, names
from tablevault.store.arrivals import ingested_files
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.journal import SCHEMA
from tablevault.store.origins import read_origins
from tablevault.store.parquet import read_ranges
from tablevault.store.records import BuilderInfo
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.equality import Mask

_USAGE = ["model", "input_tokens", "output_tokens", "cost", "unpriced"]
_CALLS_AT_ONCE = 1 << 18


def _by_model(records: pa.Table) -> pa.Table:
    """For each model: how many calls, and their totals."""
    sums = [(name, "sum") for name in _USAGE[1:]]
    totals = records.group_by("model", use_threads=False).aggregate([*sums, ([], "count_all")])
    return totals.rename_columns({"count_all": "calls", **{f"{name}_sum": name for name, _ in sums}})


def provenance(store: Store, selection: ExportedRows) -> dict[str, Any]:
    instance, texts = selection.instance, selection.instance.builder_texts()
    info = instance.info.but(
        rows=selection.count,
        primary_key=selection.primary_key,
        schema=tuple(map(instance.column_info, selection.columns)),
        builders=tuple(selection.builders),
        lineage=selection.lineage,
    )
    if info.edited and not selection.is_whole:
        info = info.but(description="")  # it is the reason for an edit, maybe of a cell that is left out
    exported = replace(instance, info=info)
    used = {builder.name: _calls(selection, builder) for builder in info.builders}
    everything = pa.concat_tables([_no_calls(), *used.values()])
    models = sorted(everything["model"].drop_null().unique().to_pylist())
    sources = ancestry(store, exported, with_edited=False).values()
    corrections, confirmations, failures = _marked_cells(selection)
    return {
        "exported": names.now(),
        **_described(store, exported),
        "where": selection.where,
        "instance_rows": instance.info.rows,
        "columns": [{"name": each.name, "type": each.type, "builder": each.builder} for each in info.schema],
        "sources": [_described(store, each) for each in sources if each is not exported],
        "builders": [
            {
                "name": builder.name,
                "type": builder.type,
                "columns": builder.columns,
                "text": texts[builder.name],
                "code": builder.code and builder.code.to_dict(),
                **_usage(used[builder.name]),
            }
            for builder in info.builders
        ],
        "code": _modules(selection),
        "packages": info.packages,
        "models": [
            {"model": model, **_usage(everything.filter(pc.equal(everything["model"], model)))}
            for model in models
        ],
        "cost": _usage(everything)["cost"],
        "corrections": corrections,
        "confirmations": confirmations,
        "failed": failures,
    }


def _described(store: Store, instance: Instance) -> dict[str, Any]:
    info, operation = instance.info, store.catalog.operation(instance.info.operation)
    same = (
        "version",
        "description",
        "author",
        "created",
        "status",
        "external",
        "rows",
        "primary_key",
        "by_hand",
    )
    return {
        "table": instance.table.name,
        "instance_id": info.id,
        **{name: getattr(info, name) for name in same},
        "root_author": operation.root_author if operation else info.author,
        "process_id": info.operation,
        "deleted": instance.archived,
        "made_from": source_ids(info),
        "ingested": [{"path": path, "checksum": checksum} for path, checksum in ingested_files(instance)],
        "requested_models": models_of(info),
        "checksums": {each.name: each.checksum for each in info.schema},
        "digests": {each.name: each.digest for each in info.schema},
    }


def _no_calls() -> pa.Table:
    return _by_model(SCHEMA.empty_table().select(_USAGE))


def _calls(selection: ExportedRows, builder: BuilderInfo) -> pa.Table:
    """Totals of the calls behind a builder's cells in the exported rows, each once, whenever it was made."""
    parts = [_no_calls()]
    for segment, is_used in _used_calls(selection, builder).items():
        path = selection.instance.layout.segment(segment)
        for start in range(0, len(is_used), _CALLS_AT_ONCE):
            if len(numbers := start + np.flatnonzero(is_used[start : start + _CALLS_AT_ONCE])):
                parts.append(_by_model(calls.read_calls(path, numbers, _USAGE)))
    return pa.concat_tables(parts)


def _used_calls(selection: ExportedRows, builder: BuilderInfo) -> dict[str, Mask]:
    """For each segment, which of its calls made an exported row."""
    path_of, used = selection.instance.path_of, dict[str, Mask]()
    ranges = read_ranges(builder.calls, path_of)
    for number, file in ranges.files.items():
        chosen = np.flatnonzero(selection.chosen[number * ranges.rows :][: ranges.rows])
        if not len(chosen):
            continue
        origins = read_origins(file, path_of).take(chosen)
        for segment, rows in origins.rows_by_segment().items():
            numbers, is_used = origins.number[rows], used.get(segment, np.zeros(0, bool))
            if (last := int(numbers.max())) >= len(is_used):
                is_used = used[segment] = np.pad(is_used, (0, 2 * last + 1 - len(is_used)))
            is_used[numbers] = True
    return used


def _usage(records: pa.Table) -> dict[str, Any]:
    totals = {name: pc.sum(records[name]).as_py() for name in _USAGE[1:]}
    return {
        "calls": pc.sum(records["calls"]).as_py() or 0,
        "input_tokens": totals["input_tokens"],
        "output_tokens": totals["output_tokens"],
        "cost": None if totals["unpriced"] else totals["cost"] or 0.0,
    }


def _marked_cells(selection: ExportedRows) -> tuple[list[dict[str, Any]], ...]:
    """The corrections and the confirmations that hold or have lapsed, and the failed cells."""
    instance = selection.instance
    history = {each.id: each for each in correction_history(instance.layout, instance.table)}
    corrections, confirmations, failures = [], [], []
    for cell, state, note in _marks(selection):
        if state == "failed":
            failures.append({**cell, "error": note})
        elif found := history.get(note):
            values = {"value": _read(found.value), "replaced": _read(found.replaced)}
            by = {"author": found.author, "reason": found.reason, "created": found.created}
            record = {**cell, "lapsed": state == "lapsed", **values, **by}
            if found.confirmed:
                confirmations.append(record)
            else:
                corrections.append(record)
    return corrections, confirmations, failures


def _marks(selection: ExportedRows) -> Iterator[tuple[dict[str, Any], str, str]]:
    """A `row` counts among the exported rows. A key that was left out of the data is left out here too."""
    instance, own = selection.instance, source_of(selection.instance)
    has_key = selection.primary_key == instance.info.primary_key
    for name in selection.columns:
        if marks := [(row, mark) for row, mark in instance.marks(name) if selection.chosen[row]]:
            rows = [row for row, _ in marks]
            keys = key_texts(own, np.array(rows, np.int64))
            places = accumulate(np.count_nonzero(selection.chosen[a:b]) for a, b in pairwise([0, *rows]))
            for (_, mark), key, place in zip(marks, keys, places, strict=True):
                cell = {"row": int(place), "key": _read(key) if has_key else None, "column": name}
                yield cell, mark.state, mark.note


def _modules(selection: ExportedRows) -> dict[str, str]:
    """The modules that the exported columns' builders need."""
    texts = selection.instance.module_texts()
    if len(selection.builders) == len(selection.instance.info.builders):
        return texts
    codes = [each.code for each in selection.builders if each.code and not each.code.built_in]
    needed = {name for code in codes for name in fingerprint(texts, code.module, code.function).modules}
    return {name: text for name, text in texts.items() if name in needed}


def _read(text: str) -> Any:
    return exact(tagged.decode(text.encode()))
