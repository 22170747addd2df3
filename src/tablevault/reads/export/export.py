"""Export an instance: write its files, and put them in place together."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from tablevault.errors import ArgumentError, ArtifactError, warn
from tablevault.reads.export import formats, output
from tablevault.reads.export.formats import ExportedCells
from tablevault.reads.export.lineage import predicted_sources, prov_document, run_events
from tablevault.reads.export.output import DATASET, DATASET_FILE, Destination, Places
from tablevault.reads.export.selection import ExportedRows, RunSql, select
from tablevault.reads.export.sidecar import dataset_card, provenance
from tablevault.store import disk
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.scanning import scan
from tablevault.store.store import Store
from tablevault.values.column import Column, Frame
from tablevault.values.file_names import escaped
from tablevault.values.plain import Artifact
from tablevault.values.wording import counted

_LINEAGE = ("prov", "openlineage")
_FORMATS = (*output.DATA_FORMATS, DATASET, *_LINEAGE)


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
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
    destination = Destination(path, store.layout.root, request.format, _FORMATS, request.raw)
    kind = destination.kind
    if type(request.provenance) is not bool:
        raise ArgumentError(f"provenance is True or False, not {request.provenance!r}")
    if kind == DATASET and destination.target is None:
        raise ArgumentError(f"{kind} is a folder, so it cannot go to standard output; name a folder")
    is_narrowed = request.columns is not None or request.where is not None or not request.provenance
    if kind in _LINEAGE and is_narrowed:
        raise ArgumentError(
            f"{kind} is the lineage of a whole instance; columns, where and provenance apply only to data"
        )

    def write(file: Path, places: Places | None) -> None:
        table = find_table(store, request.table)
        instance = find_instance(store, table, request.instance_id, request.version)
        if kind == "prov":
            _save(file, _json(prov_document(store, instance), indent=2))
        elif kind == "openlineage":
            _save(file, "".join(map(_json, run_events(store, instance))))
        else:
            writer = _Writer(store, destination, select(instance, request.columns, request.where, run_sql))
            if places:
                writer.write_all(file.parent, places, request.provenance)
            else:
                writer.write_alone(file)

    return destination.publish(lambda file, places: store.reading(lambda: write(file, places)))


@dataclass(frozen=True)
class _Writer:
    store: Store
    destination: Destination
    selection: ExportedRows

    def write_alone(self, path: Path) -> None:
        """The data, with nothing beside it."""
        with_files = set[str]()
        self._write_data(path, "", lambda column, artifact, relative: with_files.add(column))
        _warn_of_marked_cells(self.store, self.selection)
        if names := ", ".join(f'"{name}"' for name in self.selection.columns if name in with_files):
            warn(f"standard output has only the names of the files in {names}; export to a file to copy them")

    def write_all(self, folder: Path, places: Places, with_provenance: bool) -> None:
        if places.card and not self.selection.count:
            raise ArgumentError("there is no row to export, and Hugging Face cannot open an empty dataset")
        disk.remove(folder)  # `Store.reading` may try again
        data = DATASET_FILE if places.card else places.data.name
        (folder / data).parent.mkdir(parents=True)
        copied: dict[str, str] = {}

        def copy(column: str, artifact: Artifact, relative: str) -> None:
            """Never a link: an edit to an exported file must not reach the vault."""
            if relative in copied:
                return
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source := Path(artifact.path), folder / relative)
            if disk.checksum(folder / relative) != artifact.checksum:
                raise ArtifactError(f"the artifact {source} is damaged; verify() lists all the damage")
            copied[relative] = artifact.checksum

        self._write_data(folder / data, places.artifacts.name, copy)
        files = {data: disk.checksum(folder / data), **copied}
        record = provenance(self.store, self.selection) if with_provenance else None
        if places.card:
            _save(card := folder / places.card.name, dataset_card(self.selection, record))
            files[card.name] = disk.checksum(card)
        if record:
            head = {"format": self.destination.kind, "raw": bool(self.destination.raw), "files": files}
            _save(folder / places.provenance.name, _json(head | record, indent=2))
            return
        if len(files) > 1:
            _save(folder / places.listing.name, _json({"files": files}, indent=2))
        _warn_of_marked_cells(self.store, self.selection)

    def _write_data(self, path: Path, folder: str, on_artifact: Callable[[str, Artifact, str], None]) -> None:
        """An artifact is written as a path in `folder`. `on_artifact` gets each with its column and path."""
        selection, instance = self.selection, self.selection.instance

        def relative(column: str, name: str) -> str:
            return "/".join(filter(None, (folder, instance.column_info(column).folder, escaped(name))))

        def with_paths(frame: Frame) -> Frame:
            columns = dict(frame.columns)
            for name, cells in frame.columns.items():
                for file in cells.artifacts:
                    on_artifact(name, cells.artifact(file), relative(name, file))
                if cells.encoding == "artifact":
                    paths = [each and relative(name, each.name) for each in cells.values()]
                    columns[name] = Column(pa.chunked_array([paths], pa.large_string()))
            return replace(frame, columns=columns)

        blank = Frame({name: column.blank for name, column in selection.stored.items()}, 0)
        frames = (
            with_paths(frame) for _, frame in scan(selection.stored, instance.info.rows, selection.chosen)
        )
        cells = ExportedCells(
            with_paths(blank), selection.count, frames, selection.has_null, selection.stored
        )
        self.destination.write_data(cells, path, instance.table.name)


def _warn_of_marked_cells(store: Store, selection: ExportedRows) -> None:
    """With no provenance file, nothing else tells failed cells from nulls, or predictions from answers."""
    chosen, instance = selection.chosen, selection.instance
    if count := sum(int(chosen[list(instance.predictions(name))].sum()) for name in selection.columns):
        warn(
            f"the export does not tell the model's answers from {counted(count, 'cell')} that a classifier "
            "predicted; a provenance file would"
        )
    elif columns := predicted_sources(store, instance, selection.lineage):
        warn(
            f"the export does not say that it rests on cells of {', '.join(columns)} that a classifier "
            "predicted; a provenance file would"
        )
    if count := sum(int(chosen[list(column.failed)].sum()) for column in selection.stored.values()):
        warn(f"the export has null in place of {counted(count, 'failed cell')}")


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def _save(path: Path, text: str) -> None:
    path.write_bytes(formats.encoded(text))
