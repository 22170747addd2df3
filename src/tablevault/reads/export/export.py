"""Export an instance: write its files, and put them in place together."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from tablevault.errors import ArgumentError, ArtifactError, warn
from tablevault.reads.export import formats, huggingface, output
from tablevault.reads.export.formats import ExportedCells
from tablevault.reads.export.lineage import predicted_sources, prov_document, run_events
from tablevault.reads.export.output import DATASET, Destination
from tablevault.reads.export.placing import DATASET_FILE, Places
from tablevault.reads.export.selection import ExportedRows, RunSql, select
from tablevault.reads.export.sidecar import provenance
from tablevault.store import disk
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_instance, find_table
from tablevault.store.store import Store
from tablevault.values.column import Column, Frame
from tablevault.values.wording import counted

_LINEAGE: dict[str, Callable[[Store, Instance], str]] = {
    "prov": lambda store, instance: _json(prov_document(store, instance), indent=2),
    "openlineage": lambda store, instance: "".join(map(_json, run_events(store, instance))),
}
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
    _check(request, destination.kind, destination.target)
    writer = _Writer(store, request, destination.kind, run_sql)
    return destination.publish(lambda path, places: store.reading(lambda: writer.write(path, places)))


def _check(request: ExportRequest, kind: str, target: Path | None) -> None:
    if type(request.provenance) is not bool:
        raise ArgumentError(f"provenance is True or False, not {request.provenance!r}")
    if kind == DATASET and target is None:
        raise ArgumentError(f"{kind} is a folder, so it cannot go to standard output; name a folder")
    is_narrowed = request.columns is not None or request.where is not None or not request.provenance
    if kind in _LINEAGE and is_narrowed:
        raise ArgumentError(
            f"{kind} is the lineage of a whole instance; columns, where and provenance apply only to data"
        )


@dataclass(frozen=True)
class _Writer:
    store: Store
    request: ExportRequest
    kind: str
    run_sql: RunSql

    def write(self, path: Path, places: Places | None) -> None:
        if places is None:
            self._write_alone(path)
            return
        disk.remove(folder := path.parent)  # `Store.reading` may try again
        folder.mkdir()
        self._write_all(folder, places)

    def _write_alone(self, path: Path) -> None:
        """One file, with nothing beside it."""
        if self.kind in _LINEAGE:
            _save(path, _LINEAGE[self.kind](self.store, self._instance()))
            return
        selection = self._selection()
        with_files = set[str]()

        def note_files(frame: Frame) -> None:
            with_files.update(name for name, column in frame.columns.items() if column.artifacts)

        self._write_data(selection, path, "", note_files)
        _warn_of_marked_cells(self.store, selection)
        if names := ", ".join(f'"{name}"' for name in selection.columns if name in with_files):
            warn(f"standard output has only the names of the files in {names}; export to a file to copy them")

    def _write_all(self, folder: Path, places: Places) -> None:
        selection = self._selection()
        if places.card and not selection.count:
            raise ArgumentError("there is no row to export, and Hugging Face cannot open an empty dataset")
        data = DATASET_FILE if places.card else places.data.name
        (folder / data).parent.mkdir(exist_ok=True)
        copied: dict[str, str] = {}
        copy = partial(_copy_artifacts, selection.instance, folder, places.artifacts.name, copied)
        self._write_data(selection, folder / data, places.artifacts.name, copy)
        files = {data: disk.checksum(folder / data), **copied}
        record = provenance(self.store, selection) if self.request.provenance else None
        if places.card:
            _save(card := folder / places.card.name, huggingface.dataset_card(selection, record))
            files[card.name] = disk.checksum(card)
        if record:
            head = {"format": self.kind, "raw": bool(self.request.raw), "files": files}
            _save(folder / places.provenance.name, _json(head | record, indent=2))
            return
        if len(files) > 1:
            _save(folder / places.listing.name, _json({"files": files}, indent=2))
        _warn_of_marked_cells(self.store, selection)

    def _instance(self) -> Instance:
        table = find_table(self.store, self.request.table)
        return find_instance(self.store, table, self.request.instance_id, self.request.version)

    def _selection(self) -> ExportedRows:
        return select(self._instance(), self.request.columns, self.request.where, self.run_sql)

    def _write_data(
        self, selection: ExportedRows, path: Path, artifacts: str, on_batch: Callable[[Frame], None]
    ) -> None:
        """`artifacts` is the folder that the cells name. `on_batch` sees each batch before it is written."""
        instance, kind = selection.instance, "parquet" if self.kind == DATASET else self.kind

        def frames() -> Iterator[Frame]:
            for frame in selection.frames():
                on_batch(frame)
                yield _with_relative_paths(instance, frame, artifacts)

        blank = Frame({name: column.blank for name, column in selection.stored.items()}, 0)
        cells = ExportedCells(
            _with_relative_paths(instance, blank, artifacts), selection.count, frames(), selection.has_null
        )
        output.write_data(cells, path, kind, instance.table.name, raw=self.request.raw)


def _warn_of_marked_cells(store: Store, selection: ExportedRows) -> None:
    """With no provenance file to list them, nothing else would tell them from nulls and answers."""
    if count := selection.count_predicted():
        warn(
            f"the export does not tell the model's answers from {counted(count, 'cell')} that a classifier "
            "predicted; a provenance file would"
        )
    elif columns := predicted_sources(store, selection.instance, selection.lineage):
        warn(
            f"the export does not say that it rests on cells of {', '.join(columns)} that a classifier "
            "predicted; a provenance file would"
        )
    if count := selection.count_failed():
        warn(f"the export has null in place of {counted(count, 'failed cell')}")


def _relative_path(instance: Instance, column: str, folder: str, name: str) -> str:
    return "/".join(filter(None, (folder, instance.column_info(column).folder, name)))


def _with_relative_paths(instance: Instance, frame: Frame, folder: str) -> Frame:
    """The cells, with each artifact as the path of its copy in `folder`."""
    columns = dict(frame.columns)
    for name, column in frame.columns.items():
        if column.encoding == "artifact":
            paths = [each and _relative_path(instance, name, folder, each.name) for each in column.values()]
            columns[name] = Column(pa.chunked_array([paths], pa.large_string()))
    return replace(frame, columns=columns)


def _copy_artifacts(
    instance: Instance, staged: Path, folder: str, copied: dict[str, str], frame: Frame
) -> None:
    """Copies, and never links: an edit to an exported file must not reach the vault.

    `copied` has the checksum of each copy by its path, and gains these.
    """
    for column, cells in frame.columns.items():
        for name, checksum in cells.artifacts.items():
            source, relative = Path(cells.artifact(name).path), _relative_path(instance, column, folder, name)
            if relative in copied:
                continue
            (staged / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, staged / relative)
            if disk.checksum(staged / relative) != checksum:
                raise ArtifactError(f"the artifact {source} is damaged; verify() lists all the damage")
            copied[relative] = checksum


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def _save(path: Path, text: str) -> None:
    path.write_bytes(formats.encoded(text))
