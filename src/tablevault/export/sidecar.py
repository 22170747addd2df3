"""What the provenance file says of an instance: sources, builders, models, corrections and cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tablevault.cells.rows import key_texts
from tablevault.cells.sources import source_of
from tablevault.export.ancestry import ancestry, models_of, source_ids
from tablevault.export.cells import exact
from tablevault.store import calls, names
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.journal import SCHEMA
from tablevault.store.records import BuilderInfo
from tablevault.store.store import Store
from tablevault.values import tagged

_USAGE = ["model", "input_tokens", "output_tokens", "cost", "unpriced"]


def provenance(store: Store, instance: Instance) -> dict[str, Any]:
    info, texts = instance.info, instance.builder_texts()
    used = {builder.name: _calls(instance, builder) for builder in info.builders}
    everything = pa.concat_tables([SCHEMA.empty_table().select(_USAGE), *used.values()])
    models = sorted(everything["model"].drop_null().unique().to_pylist())
    sources = ancestry(store, instance, with_edited=False).values()
    corrections, failures = _marked_cells(instance)
    return {
        "exported": names.now(),
        **_described(store, instance),
        "columns": [{"name": each.name, "type": each.type, "builder": each.builder} for each in info.schema],
        "sources": [_described(store, each) for each in sources if each is not instance],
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
        "code": instance.module_texts(),
        "packages": info.packages,
        "models": [
            {"model": model, **_usage(everything.filter(pc.equal(everything["model"], model)))}
            for model in models
        ],
        "cost": _usage(everything)["cost"],
        "corrections": corrections,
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
        "ingested": [{"path": each.path, "checksum": each.checksum} for each in info.sources],
        "requested_models": models_of(info),
        "checksums": {each.name: each.checksum for each in info.schema},
    }


def _calls(instance: Instance, builder: BuilderInfo) -> pa.Table:
    """The calls behind a builder's cells, each once, whenever they were made."""
    origins = instance.origins(builder)
    parts = [SCHEMA.empty_table().select(_USAGE)]
    for segment, rows in origins.rows_by_segment().items():
        numbers = np.unique(origins.number[rows])
        parts.append(calls.read_calls(instance.layout.segment(segment), numbers, _USAGE))
    return pa.concat_tables(parts)


def _usage(records: pa.Table) -> dict[str, Any]:
    totals = {name: pc.sum(records[name]).as_py() for name in _USAGE[1:]}
    return {
        "calls": len(records),
        "input_tokens": totals["input_tokens"],
        "output_tokens": totals["output_tokens"],
        "cost": None if totals["unpriced"] else totals["cost"] or 0.0,
    }


def _marked_cells(instance: Instance) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The corrections that hold or have lapsed, and the failed cells."""
    history = {each.id: each for each in correction_history(instance.layout, instance.table)}
    corrections, failures = [], []
    for cell, state, note in _marks(instance):
        if state == "failed":
            failures.append({**cell, "error": note})
        elif found := history.get(note):
            values = {"value": _read(found.value), "replaced": _read(found.replaced)}
            by = {"author": found.author, "reason": found.reason, "created": found.created}
            corrections.append({**cell, "lapsed": state == "lapsed", **values, **by})
    return corrections, failures


def _marks(instance: Instance) -> Iterator[tuple[dict[str, Any], str, str]]:
    own = source_of(instance)
    for name in instance.info.columns:
        if marks := instance.marks(name):
            keys = key_texts(own, np.array([row for row, _ in marks], np.int64))
            for (row, mark), key in zip(marks, keys, strict=True):
                yield {"row": row, "key": _read(key), "column": name}, mark.state, mark.note


def _read(text: str) -> Any:
    return exact(tagged.decode(text.encode()))
