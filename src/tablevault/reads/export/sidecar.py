"""What is written beside the exported cells: the provenance file, with their sources, builders, models,
corrections and cost, and the card that makes a folder a Hugging Face dataset.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from tablevault.builders.python.fingerprint import fingerprint
from tablevault.errors import counted
from tablevault.provenance.keys import key_texts
from tablevault.provenance.sources import InstanceSource
from tablevault.reads.export.formats import exact
from tablevault.reads.export.lineage import ancestry, predicted_sources, source_ids
from tablevault.reads.export.output import DATASET_FILE, DATASET_PROVENANCE
from tablevault.reads.export.selection import ExportedRows
from tablevault.reads.ledger import calls_credited, no_calls, usage
from tablevault.store import names
from tablevault.store.arrivals import ingested_files
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance
from tablevault.store.marks import COUNTED, STATES, Mark
from tablevault.store.store import Store
from tablevault.values import tagged
from tablevault.values.column import Column
from tablevault.values.convert import is_mixed, typed
from tablevault.values.lazy import pc
from tablevault.values.wording import one_line

# The card names the data file, so that `datasets` takes no other file in the folder for data.
_CARD_HEADER = """\
---
pretty_name: "{name}"
configs:
- config_name: default
  data_files:
  - split: train
    path: {path}
---
"""
_KINDS = {"artifact": "path of a file in this folder", "json": "mixed values, as JSON text"}
Provenance = dict[str, Any]


def provenance(store: Store, selection: ExportedRows, stale: list[str]) -> Provenance:
    instance, texts = selection.instance, selection.instance.builder_texts()
    schema = tuple(map(instance.column_info, selection.columns))
    info = instance.info.but(rows=selection.count, primary_key=selection.primary_key, schema=schema)
    info = info.but(builders=tuple(selection.builders), lineage=selection.lineage)
    if info.edited and not (selection.has_all_columns and selection.count == instance.info.rows):
        info = info.but(description="")  # it is the reason for an edit, maybe of a cell that is left out
    exported = instance.but(info=info)
    used = {each.name: calls_credited(store, instance, each, selection.chosen) for each in info.builders}
    everything = pa.concat_tables([no_calls(), *used.values()])
    models = sorted(everything["model"].drop_null().unique().to_pylist())
    by_model = {model: everything.filter(pc.equal(everything["model"], model)) for model in models}
    builders = []
    for each in info.builders:
        own = {"name": each.name, "type": each.type, "columns": each.columns, "text": texts[each.name]}
        builders.append({**own, "code": each.code and each.code.to_dict(), **usage(used[each.name])})
    sources = ancestry(store, exported, with_edited=False).values()
    return {
        "exported": names.now(),
        **_described(store, exported),
        "stale": stale,
        "where": selection.where,
        "instance_rows": instance.info.rows,
        "columns": [{"name": each.name, "type": each.type, "builder": each.builder} for each in info.schema],
        "sources": [_described(store, each) for each in sources if each is not exported],
        "builders": builders,
        "code": _modules(selection),
        "packages": info.packages,
        "models": [{"model": model, **usage(totals)} for model, totals in by_model.items()],
        "cost": usage(everything)["cost"],
        **_marked_cells(selection),
        "predicted_sources": predicted_sources(store, instance, selection.lineage),
    }


def _described(store: Store, instance: Instance) -> dict[str, Any]:
    info, operation = instance.info, store.catalog.operation(instance.info.operation)
    same = ["version", "description", "author", "created", "status", "external"]
    same += ["rows", "primary_key", "by_hand"]
    models = {str(model) for each in info.builders if (model := each.settings.get("model"))}
    return {
        "table": instance.table.name,
        "instance_id": info.id,
        **{name: getattr(info, name) for name in same},
        "root_author": operation.root_author if operation else info.author,
        "process_id": info.operation,
        "deleted": instance.archived,
        "made_from": source_ids(info),
        "ingested": [{"path": path, "checksum": checksum} for path, checksum in ingested_files(instance)],
        "requested_models": sorted(models),
        "cascades": info.cascades,
        "checksums": {each.name: each.checksum for each in info.schema},
        "digests": {each.name: each.digest for each in info.schema},
    }


def _marked_cells(selection: ExportedRows) -> dict[str, list[dict[str, Any]]]:
    """The corrections and the confirmations that hold or have lapsed, and the cells of each other state."""
    instance = selection.instance
    history = {each.id: each for each in correction_history(instance.layout, instance.table)}
    others = (name for name in COUNTED if not STATES[name].is_verdict)
    listed: dict[str, list[dict[str, Any]]] = {name: [] for name in ("corrections", "confirmations", *others)}
    for cell, mark in _marks(selection):
        if mark.state in listed:
            listed[mark.state].append(cell | mark.kind.facts(mark.note))
        elif found := history.get(mark.note):
            values = {"value": _read(found.value), "replaced": _read(found.replaced)}
            by = {"author": found.author, "reason": found.reason, "created": found.created}
            record = {**cell, "lapsed": not mark.kind.holds, **values, **by}
            listed["confirmations" if found.confirmed else "corrections"].append(record)
    return listed


def _marks(selection: ExportedRows) -> Iterator[tuple[dict[str, Any], Mark]]:
    """A `row` counts among the exported rows. A key that was left out of the data is left out here too."""
    instance, own = selection.instance, InstanceSource(selection.instance)
    has_key = selection.primary_key == instance.info.primary_key
    for name in selection.columns:
        if marks := [(row, mark) for row, mark in instance.marks(name) if selection.chosen[row]]:
            rows = [row for row, _ in marks]
            keys = key_texts(own, np.array(rows, np.int64))
            places = accumulate(np.count_nonzero(selection.chosen[a:b]) for a, b in pairwise([0, *rows]))
            for (_, mark), key, place in zip(marks, keys, places, strict=True):
                yield {"row": int(place), "key": _read(key) if has_key else None, "column": name}, mark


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


def dataset_card(selection: ExportedRows, record: Provenance | None) -> str:
    """Without `record`, the provenance, it tells only the table's name and shape."""
    instance = selection.instance
    name = instance.table.name
    lines = [_CARD_HEADER.format(name=name, path=DATASET_FILE), f"# {name}", ""]
    if record and instance.table.description:
        lines += [instance.table.description, ""]
    lines += [f"{counted(selection.count, 'row')}.", "", "| column | type |", "| --- | --- |"]
    for column in map(instance.column_info, selection.columns):
        kind, cells = _KINDS.get(column.encoding, column.type), selection.stored[column.name]
        if column.encoding == "json" and not is_mixed(cells):
            kind = Column(typed(cells.blank, cells)).type_name
        lines.append(f"| {_escaped(column.name)} | {_escaped(kind)} |")
    if record:
        lines += ["", "## How it was made", "", *_history(record)]
    return "\n".join(lines) + "\n"


def _history(record: Provenance) -> list[str]:
    sources = dict.fromkeys(each["table"] for each in record["sources"])
    models = {model for each in (record, *record["sources"]) for model in each["requested_models"]}
    link = f"[{DATASET_PROVENANCE}]({DATASET_PROVENANCE})"
    facts = {
        "Instance": record["instance_id"],
        "Stale when it was exported, because": "; ".join(record["stale"]),
        "Rows where": record["where"],
        "Made from": ", ".join(sources),
        "Models, here and upstream": ", ".join(sorted(models)),
        "Cells corrected by hand": sum(not each["lapsed"] for each in record["corrections"]),
        "Cells confirmed by hand": sum(not each["lapsed"] for each in record["confirmations"]),
        "Cells predicted by a classifier, and not answered by the model": len(record["predicted"]),
        "Made from columns that have predicted cells": ", ".join(record["predicted_sources"]),
        "Failed cells, which are null": len(record["failed"]),
    }
    items = [f"- {label}: {_escaped(str(fact))}" for label, fact in facts.items() if fact]
    return [*items, "", f"Exported from TableVault. {link} has the prompts, code and cost."]


def _escaped(text: str) -> str:
    return one_line(text).replace("|", "\\|").replace("<", "\\<")
