"""Export an instance: write its files, and put them in place together."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from tablevault.errors import ArgumentError, ArtifactError, counted, warn
from tablevault.reads.export import output
from tablevault.reads.export.formats import ExportedCells
from tablevault.reads.export.lineage import predicted_sources, prov_document, run_events
from tablevault.reads.export.output import Destination, Places
from tablevault.reads.export.selection import ExportedRows, RunSql, select
from tablevault.reads.export.sidecar import Provenance, dataset_card, provenance
from tablevault.reads.staleness import Inspector
from tablevault.store import disk
from tablevault.store.arrivals import ingested_files
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.store import Store
from tablevault.values.column import Column, Frame
from tablevault.values.file_names import escaped
from tablevault.values.plain import Artifact
from tablevault.values.records import Record
from tablevault.values.text import printable


class ExportRequest(Record, frozen=True):
    """The arguments of `TableVault.export`."""

    table: str
    instance_id: str | None
    version: str | None
    format: str | None
    raw: bool
    columns: str | Sequence[str] | None
    where: str | None
    provenance: bool


def export(
    store: Store, request: ExportRequest, path: str | os.PathLike[str], run_sql: RunSql
) -> list[Path] | list[str]:
    """Gives what it wrote: the data, a dataset's card, the provenance file, and the folder of artifacts."""
    destination = Destination(path, store.layout.root, request.format, output.FORMATS, request.raw)
    kind = destination.kind
    if type(request.provenance) is not bool:
        raise ArgumentError(f"provenance is True or False, not {request.provenance!r}")
    if kind == output.DATASET and destination.target is None:
        raise ArgumentError(f"{kind} is a folder, so it cannot go to standard output; name a folder")
    is_narrowed = request.columns is not None or request.where is not None or not request.provenance
    if kind in output.LINEAGE_FORMATS and is_narrowed:
        raise ArgumentError(
            f"{kind} is the lineage of a whole instance; columns, where and provenance apply only to data"
        )

    def write(file: Path, places: Places | None) -> None:
        table = find_table(store, request.table)
        instance = find_instance(store, table, request.instance_id, request.version)
        if places and places.data.is_file():
            _refuse_own_input(store, instance, places.data)
        selection = select(instance, request.columns, request.where, run_sql)
        if stale := selection.why_stale(store):
            warn(f'the export of "{table.name}" is stale: {"; ".join(stale)}')
        if kind == "prov":
            _save(file, _json(prov_document(store, instance, stale), indent=2))
        elif kind == "openlineage":
            _save(file, "".join(map(_json, run_events(store, instance, stale))))
        else:
            record = provenance(store, selection, stale) if places and request.provenance else None
            if places:
                _write_files(destination, selection, file.parent, places, record)
            elif artifacts := _write_data(destination, selection, file, ""):
                names = ", ".join(dict.fromkeys(f'"{column}"' for column, _ in artifacts.values()))
                advice = "export to a file to copy them"
                warn(f"standard output has only the names of the files in {names}; {advice}")
            if not record:
                _warn_of_marked_cells(store, selection)

    return destination.publish(lambda file, places: store.reading(lambda: write(file, places)))


def _refuse_own_input(store: Store, instance: Instance, target: Path) -> None:
    for each in (instance, *Inspector(store).above(instance)):
        for path in (each.locate(stored) for stored, _ in ingested_files(each)):
            if os.path.isfile(path) and target.samefile(path):
                raise ArgumentError(f'"{each.table.name}" was ingested from {path}; export to another file')


def _write_files(
    destination: Destination, selection: ExportedRows, folder: Path, places: Places, record: Provenance | None
) -> None:
    if places.card and not selection.count:
        raise ArgumentError("there is no row to export, and Hugging Face cannot open an empty dataset")
    disk.remove(folder)  # `Store.reading` may try again
    data = output.DATASET_FILE if places.card else places.data.name
    (folder / data).parent.mkdir(parents=True)
    artifacts = _write_data(destination, selection, folder / data, places.artifacts.name)
    files = {data: disk.checksum(folder / data)}
    for name, (_, artifact) in artifacts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(artifact.path, folder / name)  # never a link: an edit must not reach the vault
        files[name] = disk.checksum(folder / name)
        if files[name] != artifact.checksum:
            raise ArtifactError(f"the artifact {artifact.path} is damaged; verify() lists all the damage")
    if places.card:
        _save(card := folder / places.card.name, dataset_card(selection, record))
        files[card.name] = disk.checksum(card)
    if record:
        head = {"format": destination.kind, "raw": bool(destination.raw), "files": files}
        _save(folder / places.provenance.name, _json(head | record, indent=2))
    elif len(files) > 1:
        _save(folder / places.listing.name, _json({"files": files}, indent=2))


def _write_data(
    destination: Destination, selection: ExportedRows, path: Path, folder: str
) -> dict[str, tuple[str, Artifact]]:
    """An artifact is written as a path in `folder`. Gives each such path's column and artifact."""
    instance, artifacts = selection.instance, {}

    def relative(column: str, name: str) -> str:
        return "/".join(filter(None, (folder, instance.column_info(column).folder, escaped(name))))

    def with_paths(frame: Frame) -> Frame:
        columns = dict(frame.columns)
        for name, cells in frame.columns.items():
            for file in cells.artifacts:
                artifacts[relative(name, file)] = name, cells.artifact(file)
            if cells.encoding == "artifact":
                paths = [each and relative(name, each.name) for each in cells.values()]
                columns[name] = Column(pa.chunked_array([paths], pa.large_string()))
        return frame.but(columns=columns)

    cells = ExportedCells(selection.stored, selection.chosen, with_paths)
    destination.write_data(cells, path, instance.table.name)
    return artifacts


def _warn_of_marked_cells(store: Store, selection: ExportedRows) -> None:
    """With no provenance file, nothing else tells failed cells from nulls, or predictions from answers."""
    chosen, instance = selection.chosen, selection.instance
    ending = "that a classifier predicted; a provenance file would"
    if count := sum(int(chosen[list(instance.predictions(name))].sum()) for name in selection.columns):
        warn(f"the export does not tell the model's answers from {counted(count, 'cell')} {ending}")
    elif columns := predicted_sources(store, instance, selection.lineage):
        warn(f"the export does not say that it rests on cells of {', '.join(columns)} {ending}")
    if count := sum(int(chosen[list(column.failed)].sum()) for column in selection.stored.values()):
        warn(f"the export has null in place of {counted(count, 'failed cell')}")


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def _save(path: Path, text: str) -> None:
    path.write_bytes(printable(text).encode())
