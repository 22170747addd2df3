"""Export an instance: choose the format, write the files, and put them in place together."""

import json
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from tablevault.errors import ArgumentError, ArtifactError, suggest
from tablevault.export import excel, formats, placing
from tablevault.export.openlineage import run_events
from tablevault.export.sidecar import provenance
from tablevault.export.w3c_prov import prov_document
from tablevault.store import disk
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.store import Store
from tablevault.values.column import Column, Frame

_SUFFIXES = {
    ".prov.json": "prov",
    ".openlineage.jsonl": "openlineage",
    ".parquet": "parquet",
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "excel",
}
_LINEAGE: dict[str, Callable[[Store, Instance], str]] = {
    "prov": lambda store, instance: _json(prov_document(store, instance), indent=2),
    "openlineage": lambda store, instance: "".join(map(_json, run_events(store, instance))),
}


def export(
    store: Store,
    table_name: str,
    path: str | os.PathLike[str],
    instance_id: str | None,
    version: str | None,
    format: str | None,
    raw: bool,
) -> list[Path]:
    """Gives the file at `path`, then its provenance file, then the folder of its artifacts if it has any."""
    target = placing.checked_target(path, store.layout.root)
    kind = _format_of(target, format)
    if raw and kind != "csv":
        raise ArgumentError(f"raw applies to CSV only, and this export is {kind}")
    sidecar = target.with_name(f"{target.name}.provenance.json")
    artifacts = target.with_name(f"{target.name}.artifacts")
    paths = [target] if kind in _LINEAGE else [target, sidecar, artifacts]

    def write(folder: Path) -> None:
        instance = find_instance(store, find_table(store, table_name), instance_id, version)
        if kind in _LINEAGE:
            _save(folder / target.name, _LINEAGE[kind](store, instance))
            return
        frame = _with_relative_paths(instance, artifacts.name)
        if kind == "excel":
            excel.write_workbook(frame, folder / target.name, instance.table.name)
        elif kind == "csv":
            formats.write_csv(frame, folder / target.name, raw=raw)
        else:
            (formats.write_parquet if kind == "parquet" else formats.write_jsonl)(frame, folder / target.name)
        files = {target.name: disk.checksum(folder / target.name)}
        files |= _copy_artifacts(instance, folder, artifacts.name)
        record = {"format": kind, "raw": bool(raw), "files": files, **provenance(store, instance)}
        _save(folder / sidecar.name, _json(record, indent=2))

    with placing.staging(target) as staging:
        if kind not in _LINEAGE:
            placing.check_replaceable(sidecar, artifacts)
        store.reading(lambda: write(staging.emptied()))
        return staging.publish(paths)


def _format_of(target: Path, given: str | None) -> str:
    known = list(dict.fromkeys(_SUFFIXES.values()))
    if given is None:
        name = target.name.lower()
        if found := next((kind for suffix, kind in _SUFFIXES.items() if name.endswith(suffix)), None):
            return found
        raise ArgumentError(
            f'the name "{target.name}" does not tell the format; end it with one of {", ".join(_SUFFIXES)}, '
            "or pass format"
        )
    kind = _SUFFIXES.get(f".{given}".lower(), str(given).lower())
    if kind not in known:
        raise ArgumentError(f"format is one of {', '.join(known)}, not {given!r}.{suggest(given, known)}")
    return kind


def _with_relative_paths(instance: Instance, folder: str) -> Frame:
    """The cells, with each artifact as the path of its copy, seen from the data file."""
    frame = instance.frame()
    columns = dict(frame.columns)
    for info in instance.info.schema:
        if info.encoding == "artifact":
            prefix = f"{folder}/{info.folder}".rstrip("/")
            paths = [each and f"{prefix}/{each.name}" for each in columns[info.name].values()]
            columns[info.name] = Column(pa.chunked_array([paths], pa.large_string()))
    return replace(frame, columns=columns)


def _copy_artifacts(instance: Instance, folder: Path, name: str) -> dict[str, str]:
    """Copies, and never links: an edit to an exported file must not reach the vault."""
    copied = {}
    for source, checksum in instance.artifacts():
        relative = f"{name}/{source.relative_to(instance.artifact_folder).as_posix()}"
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / relative)
        if disk.checksum(folder / relative) != checksum:
            raise ArtifactError(f"the artifact {source} is damaged; verify() lists all the damage")
        copied[relative] = checksum
    return copied


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def _save(path: Path, text: str) -> None:
    path.write_bytes(formats.encoded(text))
