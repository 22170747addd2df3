"""The dataset card that makes a folder a Hugging Face dataset."""

from typing import Any

from tablevault.reads.export.placing import DATASET_FILE, DATASET_PROVENANCE
from tablevault.reads.export.selection import ExportedRows
from tablevault.values.wording import counted, one_line

# The card names the data file, so that `datasets` takes no other file in the folder for data.
_HEADER = """\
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


def dataset_card(selection: ExportedRows, record: dict[str, Any] | None) -> str:
    """Without `record`, the provenance, it tells only the table's name and shape."""
    instance = selection.instance
    name = instance.table.name
    lines = [_HEADER.format(name=name, path=DATASET_FILE), f"# {name}", ""]
    if record and instance.table.description:
        lines += [instance.table.description, ""]
    lines += [f"{counted(selection.count, 'row')}.", "", "| column | type |", "| --- | --- |"]
    for column in map(instance.column_info, selection.columns):
        lines.append(f"| {_escaped(column.name)} | {_escaped(_KINDS.get(column.encoding, column.type))} |")
    if record:
        lines += ["", "## How it was made", "", *_history(record)]
    return "\n".join(lines) + "\n"


def _history(record: dict[str, Any]) -> list[str]:
    sources = dict.fromkeys(each["table"] for each in record["sources"])
    models = {model for each in (record, *record["sources"]) for model in each["requested_models"]}
    link = f"[{DATASET_PROVENANCE}]({DATASET_PROVENANCE})"
    facts = {
        "Instance": record["instance_id"],
        "Rows where": record["where"],
        "Made from": ", ".join(sources),
        "Models, here and upstream": ", ".join(sorted(models)),
        "Cells corrected by hand": sum(not each["lapsed"] for each in record["corrections"]),
        "Cells confirmed by hand": sum(not each["lapsed"] for each in record["confirmations"]),
        "Cells predicted by a classifier, and not answered by the model": len(record["predicted"]),
        "Made from columns that have predicted cells": ", ".join(record["predicted_sources"]),
        "Failed cells, which are null": len(record["failed"]),
    }
    return [
        *(f"- {label}: {_escaped(str(fact))}" for label, fact in facts.items() if fact),
        "",
        f"Exported from TableVault. {link} has the prompts, code and cost.",
    ]


def _escaped(text: str) -> str:
    return one_line(text).replace("|", "\\|").replace("<", "\\<")
