"""`ingest`: bring in a folder of documents, table files, or a dataframe."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from tablevault.builders.functions.ingesting import table_file
from tablevault.builders.functions.table_generation import read_options
from tablevault.builders.references.syntax import escape_all
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.ingest.intake import check_can_join, reads_files
from tablevault.errors import ArgumentError, TableVaultError, warn
from tablevault.formats.documents.files import OCR_SUFFIXES, is_document, require_ocr
from tablevault.formats.incoming import (
    ARTIFACT_NAME,
    FILE_NAME,
    Incoming,
    IngestMode,
    check_mode,
)
from tablevault.formats.tables.files import format_of
from tablevault.formats.tables.options import FORMATS
from tablevault.formats.yaml_file import builder_text, stored_arguments
from tablevault.provenance.actor import Actor
from tablevault.store import names
from tablevault.store.instances import Instance
from tablevault.store.lookup import instance_by_id, last_instance, previous_instance
from tablevault.store.names import as_names
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.store.unfinished import Options
from tablevault.store.watching import Watch, folder_patterns, list_files
from tablevault.values.convert import is_table
from tablevault.values.dtypes import parse_dtype
from tablevault.values.keys import key_at
from tablevault.values.plain import UnstorableError
from tablevault.values.text import printable
from tablevault.writes.external import Write, dtype_names, ingested_key, previous_of
from tablevault.writes.ingest.once import ingest_rows
from tablevault.writes.ingest.sources import (
    STANDARD_INPUT,
    bucket_address,
    existing_path,
    fetched,
    is_local,
    named_sources,
    watch_over,
)
from tablevault.writes.running import execution
from tablevault.writes.running.jobs import Request


def ingest(
    actor: Actor,
    write: Write,
    glob: str | Sequence[str] | None,
    options: Mapping[str, Any],
    process_id: str | None,
    *,
    ocr: bool | None = None,
    mode: str = "replace",
) -> str:
    source, store, merging = write.data, actor.store, check_mode(mode)
    reading = read_options(dict(options)).given()
    if is_table(source):
        _refuse("a dataframe", glob=glob, ocr=ocr or None, **reading)
        warn_if_from_the_vault(store, write)
        return ingest_rows(actor, write, merging, process_id)
    sources, is_list = named_sources(source), isinstance(source, list | tuple)
    paths = [existing_path(store.layout, each) for each in sources if is_local(each)]
    table = store.catalog.table_named(names.check_table_name(write.table))
    before = table and last_instance(store, table, names.check_version(write.version))
    is_folder = not is_list and (paths[0].is_dir() if paths else _is_bucket_folder(sources[0], reading))
    if is_folder:
        encoding = reading.pop("encoding", None)
        _refuse("a folder", dtypes=write.dtypes, **reading)
        if as_names("primary_key", write.primary_key) not in ([], key := [FILE_NAME]):
            raise ArgumentError("the primary key of a folder is file_name; leave primary_key out")
        kept = _kept_text_arguments(store, table, write.version)
        ocr = kept.get("ocr") is True if ocr is None else ocr
        place = str(paths[0]) if paths else bucket_address(sources[0])
        builders = _folder_builders(
            place, glob, merging, _text_arguments(ocr, encoding or kept.get("encoding"))
        )
        documents = Watch(place, True, folder_patterns(None, glob), True)
        if paths and not before and not list_files(documents):
            raise ArgumentError(f"{place} holds no file{f' that matches {glob}' if glob else ''}")
    else:
        watch = watch_over(paths) if paths else None
        _refuse_documents(list_files(watch).values() if watch else (), reading)
        _refuse("a file", glob=glob, ocr=ocr or None)
        if watch is None or len(paths) < len(sources) or not (merging == "replace" or watch.has_pattern):
            return _ingest_once(actor, write, merging, sources, reading, process_id)
        key = ingested_key(store, write)
        files = watch if is_list or watch.has_pattern else paths[0]
        builders = _file_builders(files, merging, key, dtype_names(write.dtypes), reading)
    if merging != "replace":
        try:
            check_can_join(previous_of(store, write), key, merging, is_folder=is_folder)
        except UnstorableError as error:
            raise ArgumentError(f'cannot write "{write.table}": {error}') from None
    request = Request(
        write.table,
        write.version,
        Options(on_error="continue" if is_folder else "fail"),
        "ingest",
        builders,
        only_if_changed=True,
        description=write.description,
        new_table_id=names.new_table_id(),
        mode=merging,
    )
    try:
        done = store.catalog.operation(operation_id := execution.start(actor, request, process_id))
    except TableVaultError as error:
        if error.without_place:  # the user wrote none of these builders, so a place in one would mislead
            error.args = (f'cannot ingest "{write.table}": {error.without_place}',)
        raise
    instance = instance_by_id(store, done.instance_id) if done and done.instance_id else None
    if instance and is_folder and (instance.info.operation == operation_id or instance.info.failed):
        report_files(instance, bool(ocr))
    return operation_id


def _is_bucket_folder(source: str, reading: Mapping[str, Any]) -> bool:
    names_a_table = "*" in source or format_of(source, reading.get("format"))
    return source != STANDARD_INPUT and (source.endswith("/") or not names_a_table)


def _refuse_documents(files: Iterable[str], reading: Mapping[str, Any]) -> None:
    for path in map(Path, files):
        if is_document(path) and not format_of(path, reading.get("format")):
            raise ArgumentError(
                f"{path.name}: the suffix names no table format. To read it as a document, ingest its "
                f"folder with glob={path.name!r}. If it holds a table, pass format= with one of "
                f"{', '.join(FORMATS)}."
            ).advising("glob", "format")


def _ingest_once(
    actor: Actor,
    write: Write,
    mode: IngestMode,
    sources: Sequence[str],
    reading: Mapping[str, Any],
    process_id: str | None,
) -> str:
    """Table files that `refresh` will not read again."""
    dtypes, batches = dtype_names(write.dtypes), []
    for kind in dtypes.values():
        try:
            if parse_dtype(kind).is_artifact:
                raise ValueError("a table file cannot bring artifacts; ingest it as a dataframe")
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"dtypes: {error}") from None
    with fetched(actor.store.layout, sources) as files:
        for path, name in files.items():
            options = {"format": "csv", **reading} if name == STANDARD_INPUT else dict(reading)
            (batch,) = table_file(path, options, dtypes).batches
            batches.append(replace(batch, path=printable(name)))
        return ingest_rows(actor, write, mode, process_id, Incoming(batches, mode))


def _refuse(kind: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ArgumentError(f"{given[0]} does not apply to {kind}; leave it out")


def _kept_text_arguments(store: Store, table: TableInfo | None, version: str) -> dict[str, Any]:
    """The arguments with which a table last read its documents. It keeps `ocr` and `encoding` by default."""

    def kept() -> dict[str, Any]:
        if table and (before := previous_instance(store, table, version)):
            for builder in before.info.builders:
                if not builder.index and reads_files(builder):
                    return stored_arguments(before.builder_texts()[builder.name])
        return {}

    return store.reading(kept)


def _text_arguments(ocr: bool, encoding: object) -> dict[str, Any]:
    """Defaults are left out, as an argument counts in the key of each call."""
    if type(ocr) is not bool:
        raise ArgumentError(f"ocr must be True or False, not {ocr!r}")
    if ocr:
        require_ocr()
    return ({"ocr": True} if ocr else {}) | ({"encoding": encoding} if encoding else {})


def _index_builder(function: str, arguments: Mapping[str, Any], **more: Any) -> str:
    """Arguments and fields that are empty are left out."""
    given = escape_all({name: value for name, value in arguments.items() if value})
    fields: dict[str, Any] = {
        "builder_type": "IndexBuilder",
        "changed_columns": [ALL_COLUMNS],
        "arguments": given,
    }
    fields |= {"code_module": "ingesting", "python_function": function, "is_custom": False}
    return builder_text(fields | {name: value for name, value in more.items() if value})


def _folder_builders(
    place: str, glob: str | Sequence[str] | None, mode: IngestMode, text_arguments: Mapping[str, Any]
) -> dict[str, str]:
    files = _index_builder(
        "folder",
        {"folder_dir": place, "mode": mode, "glob": glob and as_names("glob", glob)},
        changed_columns=[FILE_NAME, ARTIFACT_NAME],
        primary_key=[FILE_NAME],
        dtypes={ARTIFACT_NAME: "artifact_string"},
    )
    text = {
        "builder_type": "ColumnBuilder",
        "changed_columns": ["text"],
        "code_module": "documents",
        "python_function": "extract_text",
        "is_custom": False,
        "arguments": {"document": "<<self.artifact_name[index]>>", **text_arguments},
        "cache": "shared",
    }
    return {"files": files, "text": builder_text(text)}


def _file_builders(
    source: Path | Watch, mode: IngestMode, key: list[str], dtypes: dict[str, str], reading: Mapping[str, Any]
) -> dict[str, str]:
    function, place = "table_file", dict[str, Any](path=str(source))
    if isinstance(source, Watch):
        function, place = (
            "table_files",
            {"folder_dir": source.path, "files": list(source.files), "mode": mode},
        )
    arguments = place | {"options": dict(reading), "dtypes": dtypes}
    return {"file": _index_builder(function, arguments, primary_key=escape_all(key), dtypes=dtypes)}


def warn_if_from_the_vault(store: Store, write: Write) -> None:
    facts = getattr(write.data, "attrs", {})
    query, instance_id = facts.get("query"), facts.get("instance_id")
    source = instance_by_id(store, instance_id) if isinstance(instance_id, str) else None
    own = store.catalog.table_named(str(write.table))
    if isinstance(query, str):
        what, rows = "a query", repr(query)
    elif source and (own is None or own.id != source.table.id):
        what, rows = f'"{source.table.name}"', f'"{source.table.name}", where="..."'
    else:
        return
    warn(
        f'"{write.table}" is ingested from {what} as it is now, so it will not follow its source, and '
        f'explain will stop at it. For a table that does: build("{write.table}", rows={rows}). '
        "To keep a snapshot with no warning, call df.attrs.clear() first."
    )


_SHOWN = 5


def report_files(instance: Instance, ocr: bool) -> None:
    failed: dict[int, str] = {}
    for name in instance.info.columns if instance.info.failed else ():
        failed = {row: mark.note for row, mark in instance.marks(name) if mark.state == "failed"} | failed
    empty = [row for row in np.flatnonzero(instance.stored("text").blanks()).tolist() if row not in failed]
    if not failed and not empty:
        return
    key, files = instance.key(), f'of {instance.info.rows:,} files in "{instance.table.name}"'
    if failed:
        causes = _some([f"{key_at(key, row)}: {failed[row]}" for row in sorted(failed)[:_SHOWN]], len(failed))
        warn("\n  ".join([f"{len(failed):,} {files} could not be read, so their text is failed:", *causes]))
    if empty:
        names = key[0].values(np.array(empty, np.int64))
        kinds = Counter(PurePosixPath(name).suffix.lower() for name in names)
        listed = ", ".join(f"{count:,} {kind or 'with no suffix'}" for kind, count in kinds.most_common())
        may_be_scans = not ocr and not OCR_SUFFIXES.isdisjoint(kinds)
        advice = "Pass ocr=True to read scans and pictures, or leave" if may_be_scans else "You can leave"
        examples = ", ".join(_some(names[:_SHOWN], len(names)))
        warn(
            f"{len(empty):,} {files} gave no text ({listed}): {examples}. "
            f"A prompt would be paid for without it. {advice} them out with glob=.",
            *(["ocr"] if may_be_scans else []),
            "glob",
        )


def _some(shown: list[str], total: int) -> list[str]:
    return [*shown, f"and {total - len(shown):,} more"] if total > len(shown) else shown
