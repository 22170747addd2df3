"""`ingest`: bring in a folder of documents, a table file, or a dataframe."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tablevault.builders.functions.table_generation import read_options
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.host import Host
from tablevault.errors import ArgumentError, TableVaultError
from tablevault.files.readers.documents import is_document, require_ocr
from tablevault.files.readers.options import FORMATS
from tablevault.files.readers.tables import format_of
from tablevault.files.readers.versions import FIRST_READER, check_reader
from tablevault.files.watching import Watch, folder_patterns, list_files
from tablevault.lineage.readers import kept_ocr, kept_reader
from tablevault.operations.actor import Actor
from tablevault.operations.external import Write, as_names, ingest_table, ingested_key
from tablevault.operations.incoming import dtype_names
from tablevault.operations.protocol import operate
from tablevault.operations.running import execution
from tablevault.operations.running.jobs import Request
from tablevault.operations.unchanged import unchanged_notes
from tablevault.references.parse import escape, escape_all
from tablevault.store import names
from tablevault.store.instances import Instance
from tablevault.store.locations import refuse_url
from tablevault.store.lookup import instance_by_id, last_instance
from tablevault.store.unfinished import Options
from tablevault.values.convert import is_table
from tablevault.workflow.ingest_report import report_files
from tablevault.workflow.recipes import builder_text
from tablevault.workflow.refresh import is_current
from tablevault.workflow.snapshots import warn_if_from_the_vault


def ingest(
    actor: Actor,
    host: Host,
    write: Write,
    glob: str | Sequence[str] | None,
    options: Mapping[str, Any],
    process_id: str | None,
    *,
    ocr: bool | None = None,
    reader: int | None = None,
) -> str:
    source, store = write.data, actor.store
    reading = read_options(dict(options)).given()
    if is_table(source):
        _refuse("a dataframe", glob=glob, ocr=ocr or None, reader=reader, **reading)
        warn_if_from_the_vault(store, write)
        return ingest_table(actor, write, process_id)
    path = _existing_path(actor, source)
    table = store.catalog.table_named(names.check_table_name(write.table))
    before = table and last_instance(store, table, names.check_version(write.version))
    reader = kept_reader(store, table, write.version) if reader is None else check_reader(reader)
    if path.is_dir():
        _refuse("a folder", dtypes=write.dtypes, **reading)
        if as_names("primary_key", write.primary_key) not in ([], ["file_name"]):
            raise ArgumentError("the primary key of a folder is file_name; leave primary_key out")
        ocr = kept_ocr(store, table, write.version) if ocr is None else ocr
        builders = _folder_builders(path, glob, _text_arguments(ocr, reader))
        if not before and not list_files(Watch(str(path), True, folder_patterns(None, glob), True)):
            raise ArgumentError(f"{path} holds no file{f' that matches {glob}' if glob else ''}")
    else:
        if is_document(path) and not format_of(path, reading.get("format")):
            raise ArgumentError(
                f"{path.name}: the suffix names no table format. To read it as a document, ingest its "
                f"folder with glob={path.name!r}. If it holds a table, pass format= with one of "
                f"{', '.join(FORMATS)}."
            )
        _refuse("a file", glob=glob, ocr=ocr or None)
        builders = _file_builders(
            path, ingested_key(store, write), dtype_names(write.dtypes), reading, reader
        )
    if before and not before.info.by_hand and is_current(store, before, builders, write.description):
        return _log_unchanged(actor, before, process_id)
    request = Request(
        write.table,
        write.version,
        Options(on_error="continue" if path.is_dir() else "fail"),
        "ingest",
        builders,
        only_if_changed=True,
        description=write.description,
        new_table_id=names.new_table_id(),
    )
    try:
        done = store.catalog.operation(operation_id := execution.start(actor, host, request, process_id))
    except TableVaultError as error:
        if error.without_place:  # the user wrote none of these builders, so a place in one would mislead
            error.args = (f'cannot ingest "{write.table}": {error.without_place}',)
        raise
    instance = instance_by_id(store, done.instance_id) if done and done.instance_id else None
    if instance and path.is_dir():
        report_files(instance, bool(ocr))
    return operation_id


def _existing_path(actor: Actor, source: object) -> Path:
    if not isinstance(source, str | os.PathLike) or "\0" in str(source) or not str(source):
        given = repr(source) if isinstance(source, str) else type(source).__name__
        raise ArgumentError(f"source is a folder, a file, or a pandas, Polars or Arrow table, not {given}")
    refuse_url(source, "the source")
    path = Path(os.path.abspath(os.path.expanduser(source)))
    if not os.path.exists(path):
        hint = " For a pattern, give the folder and pass glob=." if "*" in str(source) else ""
        raise ArgumentError(f"there is no file or folder {path}.{hint}")
    if path.resolve().is_relative_to(actor.store.layout.root):
        raise ArgumentError(
            f"{path} lies inside the vault; ingest from outside it, or use build with a reference"
        )
    return path


def _log_unchanged(actor: Actor, current: Instance, process_id: str | None) -> str:
    with (
        operate(actor, "ingest", process_id, table=current.table.name) as operation,
        operation.commit(
            table_id=current.table.id,
            version=current.info.version,
            instance_id=current.info.id,
            notes=unchanged_notes(actor.store, current.info),
        ),
    ):
        pass
    actor.announce(operation.info)
    return operation.id


def _refuse(kind: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ArgumentError(f"{given[0]} does not apply to {kind}; leave it out")


def _text_arguments(ocr: bool, reader: int) -> dict[str, Any]:
    """What the first release did is left unsaid, so that its builders and their calls stay the same."""
    if type(ocr) is not bool:
        raise ArgumentError(f"ocr must be True or False, not {ocr!r}")
    if ocr:
        require_ocr()
    return ({"ocr": True} if ocr else {}) | ({"reader": reader} if reader > FIRST_READER else {})


def _folder_builders(
    path: Path, glob: str | Sequence[str] | None, text_arguments: Mapping[str, Any]
) -> dict[str, str]:
    arguments = {"folder_dir": escape(str(path)), "artifact_folder": "~artifact_folder~", "recursive": True}
    files = {
        "builder_type": "IndexBuilder",
        "changed_columns": ["file_name", "artifact_name"],
        "primary_key": ["file_name"],
        "code_module": "table_generation",
        "python_function": "create_paper_table_from_folder",
        "is_custom": False,
        "arguments": arguments
        | ({"glob": [escape(each) for each in as_names("glob", glob)]} if glob else {}),
        "dtypes": {"artifact_name": "artifact_string"},
    }
    text = {
        "builder_type": "ColumnBuilder",
        "changed_columns": ["text"],
        "code_module": "documents",
        "python_function": "extract_text",
        "is_custom": False,
        "arguments": {"document": "<<self.artifact_name[index]>>", **text_arguments},
        "cache": "shared",
    }
    return {"files": builder_text(files), "text": builder_text(text)}


def _file_builders(
    path: Path, key: list[str], dtypes: dict[str, str], reading: Mapping[str, Any], reader: int
) -> dict[str, str]:
    fields: dict[str, Any] = {
        "builder_type": "IndexBuilder",
        "changed_columns": [ALL_COLUMNS],
        "code_module": "table_generation",
        "python_function": "create_data_table_from_file",
        "is_custom": False,
        "arguments": {"path": escape(str(path)), **({"options": escape_all(reading)} if reading else {})},
    }
    if reader > FIRST_READER and format_of(path, reading.get("format")) == "excel":
        fields["arguments"] |= {"reader": reader} | ({"dtypes": escape_all(dtypes)} if dtypes else {})
    if key:
        fields["primary_key"] = [escape(name) for name in key]
    if dtypes:
        fields["dtypes"] = dtypes
    return {"file": builder_text(fields)}
