"""`ingest`: bring in a folder of documents, a table file, or a dataframe."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tablevault.builders.builder import ALL_COLUMNS
from tablevault.builders.functions.table_generation import read_options
from tablevault.builders.functions.watching import Watch, folder_patterns, list_files
from tablevault.engine.job import Host, Options
from tablevault.errors import ArgumentError, TableVaultWarning
from tablevault.lineage.staleness import Inspector
from tablevault.operations import execution
from tablevault.operations.actor import Actor
from tablevault.operations.external import Write, as_names, ingest_table
from tablevault.operations.jobs import Request
from tablevault.operations.protocol import operate
from tablevault.references.parse import escape
from tablevault.store import names
from tablevault.store.instances import Instance
from tablevault.store.lookup import instance_by_id, last_instance
from tablevault.values.convert import is_table
from tablevault.values.keys import key_at
from tablevault.workflow.recipes import builder_text

_SHOWN = 5


def ingest(
    actor: Actor,
    host: Host,
    write: Write,
    glob: str | Sequence[str] | None,
    options: Mapping[str, Any],
    process_id: str | None,
) -> str:
    source, store = write.data, actor.store
    reading = read_options(dict(options)).given()
    if is_table(source):
        _refuse("a dataframe", glob=glob, **reading)
        return ingest_table(actor, write, process_id)
    if not isinstance(source, str | os.PathLike) or "\0" in str(source) or not str(source):
        raise ArgumentError(
            f"source is a folder, a file, or a pandas, Polars or Arrow table, not {type(source).__name__}"
        )
    path = Path(os.path.abspath(Path(source).expanduser()))
    if not os.path.exists(path):
        raise ArgumentError(f"there is no file or folder {path}")
    if path.resolve().is_relative_to(store.layout.root):
        raise ArgumentError(
            f"{path} lies inside the vault; ingest from outside it, or use build with a reference"
        )
    table = store.catalog.table_named(names.check_table_name(write.table))
    before = table and last_instance(store, table, names.check_version(write.version))
    if path.is_dir():
        _refuse("a folder", dtypes=write.dtypes, **reading)
        if as_names("primary_key", write.primary_key) not in ([], ["file_name"]):
            raise ArgumentError("the primary key of a folder is file_name; leave primary_key out")
        builders = _folder_builders(path, glob)
        if not before and not list_files(Watch(str(path), True, folder_patterns(None, glob), True)):
            raise ArgumentError(f"{path} holds no file{f' that matches {glob}' if glob else ''}")
    else:
        _refuse("a file", glob=glob)
        key = before.info.primary_key if before and write.primary_key is None else write.primary_key
        builders = _file_builders(path, as_names("primary_key", key), write.dtypes, reading)
    if before and _is_current(actor, before, builders, write.description):
        with operate(actor, "ingest", process_id, table=before.table.name) as operation:
            notes = ("nothing changed, so no instance was added",)
            with operation.commit(
                table_id=before.table.id, version=write.version, instance_id=before.info.id, notes=notes
            ):
                pass
        actor.announce(operation.info)
        return operation.id
    request = Request(
        write.table,
        write.version,
        Options(on_error="continue" if path.is_dir() else "fail"),
        "ingest",
        builders,
    )
    request = replace(
        request, only_if_changed=True, description=write.description, new_table_id=names.new_table_id()
    )
    done = store.catalog.operation(operation_id := execution.start(actor, host, request, process_id))
    if (
        done
        and done.instance_id
        and (instance := instance_by_id(store, done.instance_id))
        and instance.info.failed
    ):
        _report_failures(instance)
    return operation_id


def _refuse(kind: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ArgumentError(f"{given[0]} does not apply to {kind}; leave it out")


def _is_current(actor: Actor, before: Instance, builders: dict[str, str], description: str) -> bool:
    return (
        before.info.sequence > before.table.retired
        and not before.info.by_hand
        and description in ("", before.info.description)
        and actor.store.reading(before.builder_texts) == builders
        and not Inspector(actor.store).inspect(before).reasons
    )


def _folder_builders(path: Path, glob: str | Sequence[str] | None) -> dict[str, str]:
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
        "arguments": {"document": "<<self.artifact_name[index]>>"},
        "cache": "shared",
    }
    return {"files": builder_text(files), "text": builder_text(text)}


def _file_builders(
    path: Path, key: list[str], dtypes: Mapping[str, Any] | None, reading: Mapping[str, Any]
) -> dict[str, str]:
    fields: dict[str, Any] = {
        "builder_type": "IndexBuilder",
        "changed_columns": [ALL_COLUMNS],
        "code_module": "table_generation",
        "python_function": "create_data_table_from_file",
        "is_custom": False,
        "arguments": {"path": escape(str(path)), **({"options": dict(reading)} if reading else {})},
    }
    if key:
        fields["primary_key"] = [escape(name) for name in key]
    if dtypes:
        fields["dtypes"] = {name: getattr(kind, "__name__", str(kind)) for name, kind in dtypes.items()}
    return {"file": builder_text(fields)}


def _report_failures(instance: Instance) -> None:
    failed: dict[int, str] = {}
    for name in instance.info.columns:
        failed = {row: mark.note for row, mark in instance.marks(name) if mark.state == "failed"} | failed
    key = instance.key()
    lines = [
        f"  {key_at(key, row)}: {why.removeprefix('ArgumentError: ')}"
        for row, why in sorted(failed.items())[:_SHOWN]
    ]
    more = [f"  and {len(failed) - _SHOWN:,} more"] * (len(failed) > _SHOWN)
    head = f'{len(failed):,} of {instance.info.rows:,} files in "{instance.table.name}" could not be read, so their text is failed:'
    warnings.warn("\n".join([head, *lines, *more]), TableVaultWarning, stacklevel=4)
