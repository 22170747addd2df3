"""`ingest`: bring in documents, table files, a database's rows, or a dataframe."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from tablevault.builders.functions.ingesting import table_file
from tablevault.builders.functions.table_generation import read_options
from tablevault.builders.references.syntax import escape_all
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.ingest.intake import Intake, check_can_join, is_ingested, reads_files
from tablevault.errors import ArgumentError, FormatError, TableVaultError, suggest, warn
from tablevault.formats import incoming
from tablevault.formats.databases import database_address, is_database
from tablevault.formats.documents.files import OCR_SUFFIXES, is_document, require_ocr
from tablevault.formats.incoming import ARTIFACT_NAME, FILE_NAME, Batch, Incoming, IngestMode
from tablevault.formats.tables.files import format_of
from tablevault.formats.tables.options import FORMATS, FORMATS_OF
from tablevault.formats.yaml_file import builder_text, stored_arguments
from tablevault.provenance.actor import Actor
from tablevault.provenance.verdicts import correct_given_cells, report_orphans
from tablevault.store import names
from tablevault.store.arrivals import earlier_deliveries, remembered_dtypes
from tablevault.store.building import InstanceBuilder
from tablevault.store.corrections import standing_corrections
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.names import Names, as_names, check_text
from tablevault.store.notes import lapse_note
from tablevault.store.records import TableInfo
from tablevault.store.store import Store
from tablevault.store.unfinished import Options
from tablevault.store.watching import Watch, folder_patterns, list_files
from tablevault.values.convert import in_slices, is_table
from tablevault.values.keys import key_at
from tablevault.values.plain import UnstorableError
from tablevault.values.text import printable
from tablevault.writes.committing import committing_if_changed
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.external import Write, copied_from, frame_of, new_external, typed
from tablevault.writes.ingest import sources
from tablevault.writes.protocol import Operation, Overtaken, operate
from tablevault.writes.running import execution
from tablevault.writes.running.jobs import Request

Reading = Mapping[str, Any]
"""Options that say how to read a file."""


def ingest(
    actor: Actor, write: Write, mode: str, glob: Names, ocr: bool | None, query: str | None, options: Reading
) -> str:
    source, store, merging = write.data, actor.store, incoming.check_mode(mode)
    reading: dict[str, Any] = read_options(dict(options)).given()
    if query is not None and not is_database(source):
        raise ArgumentError("query needs a database as the source: sqlite:///shop.db, or a postgresql:// URL")
    previous = write.previous(store)
    is_new = previous is None or previous.info.version != write.version
    if previous and not is_new and merging == "replace" and not is_ingested(previous):
        warn(f'"{write.table}" was built. The ingest replaces its builders; {previous.info.id} keeps them')
    if is_table(source) or _is_records(source):
        _refuse("a dataframe", glob=glob, ocr=ocr or None, **reading)
        _warn_if_from_the_vault(store, write)
        return _ingest_rows(actor, write, merging)
    given, is_list = sources.named_sources(source), isinstance(source, list | tuple)
    paths = [sources.existing_path(store.layout, each) for each in given if sources.is_local(each)]
    is_single = not is_list and not is_database(source)
    if is_single and paths and glob is None and (parts := sources.parquet_pattern(paths[0])):
        paths = [parts]
    if kept := [name for name in reading.get("text_columns", ()) if name in remembered_dtypes(previous)]:
        write = write.but(dtypes=dict.fromkeys(kept, "text") | write.dtype_names())
    found = sources.documents_in(given[0], paths[0] if paths else None, reading) if is_single else None
    if is_database(source):
        _refuse("a database", glob=glob, ocr=ocr or None, **reading)
        key, dtypes = write.key(previous), _dtypes(write, previous)
        builders = _database_builders(store, given[0], query, merging, key, dtypes)
    elif found:
        (place, pattern), encoding = found, reading.pop("encoding", None)
        _refuse("a folder", dtypes=write.dtypes, **reading)
        _refuse("a pattern", glob=pattern and glob)
        if as_names("primary_key", write.primary_key) not in ([], key := [FILE_NAME]):
            raise ArgumentError("the primary key of a folder is file_name; leave primary_key out")
        text_arguments = store.reading(lambda: _text_arguments(write.previous(store), ocr, encoding))
        builders = _folder_builders(place, pattern or glob, merging, text_arguments)
        documents = Watch(place, True, folder_patterns(None, glob), True)
        if paths and paths[0].is_dir() and is_new and not list_files(documents):
            raise ArgumentError(f"{place} holds no file{f' that matches {glob}' if glob else ''}")
    else:
        watch = sources.watch_over(paths) if paths else None
        local = list(list_files(watch).values()) if watch else []
        if previous and (write.dtypes is None or write.dtype_names()):
            others = [each for each in given if not sources.is_local(each)]
            reading = _with_remembered(store, previous, reading, watch, [*local, *others])
        _refuse_documents(local, reading)
        _refuse("a file", glob=glob, ocr=ocr or None)
        if watch is None or len(paths) < len(given) or not (merging == "replace" or watch.has_pattern):
            return _ingest_files(actor, write, merging, reading)
        key = write.key(previous)
        files = watch if is_list or watch.has_pattern else paths[0]
        builders = _file_builders(files, merging, key, _dtypes(write, previous), reading)
    is_folder = found is not None
    if merging != "replace":
        with write.naming_errors():
            check_can_join(previous, key, merging, is_folder=is_folder, is_query=bool(query))
    how = Options(on_error="continue" if is_folder else "fail", **write.checking)
    request = Request(write.table, write.version, how, "ingest", builders, description=write.description)
    request = request.but(new_table_id=names.new_table_id(), mode=merging)
    try:
        done = store.catalog.operation(operation_id := execution.start(actor, request, write.process_id))
    except TableVaultError as error:
        if error.without_place:  # the user wrote none of these builders, so a place in one would mislead
            error.args = (f'cannot ingest "{write.table}": {error.without_place}',)
        raise
    instance = instance_by_id(store, done.instance_id) if done and done.instance_id else None
    if instance and is_folder and (instance.info.operation == operation_id or instance.info.failed):
        _report_files(instance, "ocr" in text_arguments)
    return operation_id


def _is_records(source: object) -> bool:
    return isinstance(source, list) and bool(source) and all(isinstance(each, dict) for each in source)


def _dtypes(write: Write, previous: Instance | None) -> dict[str, str]:
    """The types that are given, over those that the table remembers. An empty dict forgets those."""
    given = write.dtype_names()
    write.artifact_columns()  # refuses an unknown type
    return remembered_dtypes(previous) | given if given or write.dtypes is None else {}


_TABLE_OPTIONS = ("encoding", "decimal", "date_order", "null_values")


def _with_remembered(
    store: Store, previous: Instance, given: dict[str, Any], watch: Watch | None, files: list[str]
) -> dict[str, Any]:
    """The options that are given, over those of the table's last file.

    Another source gets only `_TABLE_OPTIONS`, as another file's `header_row` would drop rows unnoticed.
    """
    try:
        last = [each for each in earlier_deliveries(store.catalog, previous) if each.checksum][-1]
    except (IndexError, FormatError, FileNotFoundError):  # a replace is how a damaged table is mended
        return given
    is_again = watch and (
        [last.path] == list(map(store.layout.stored_path, files))
        or any((each.path, each.files) == (watch.path, watch.files) for each in previous.info.sources)
    )
    kept = {name: value for name, value in last.options.items() if is_again or name in _TABLE_OPTIONS}
    formats = {format_of(each, (kept | given).get("format")) or "csv" for each in files}
    kept = {name: value for name, value in kept.items() if formats.issubset(FORMATS_OF[name])}
    return read_options(kept | given).given()


def _refuse_documents(files: Iterable[str], reading: Reading) -> None:
    for path in map(Path, files):
        if is_document(path) and not format_of(path, reading.get("format")):
            raise ArgumentError(
                f"{path.name}: the suffix names no table format. To read it as a document, ingest its "
                f"folder with glob={path.name!r}. If it holds a table, pass format= with one of "
                f"{', '.join(FORMATS)}."
            ).advising("glob", "format")


def _refuse(kind: str, **options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ArgumentError(f"{given[0]} does not apply to {kind}; leave it out")


def _text_arguments(previous: Instance | None, ocr: bool | None, encoding: object) -> dict[str, Any]:
    """How to read documents: by default, as the table last did. Defaults stay out of the call keys."""
    builders = previous.info.builders if previous else ()
    readers = [each for each in builders if not each.index and reads_files(each)]
    kept = stored_arguments(previous.builder_texts()[readers[0].name]) if previous and readers else {}
    ocr, encoding = kept.get("ocr") is True if ocr is None else ocr, encoding or kept.get("encoding")
    if type(ocr) is not bool:
        raise ArgumentError(f"ocr must be True or False, not {ocr!r}")
    if ocr:
        require_ocr()
    return ({"ocr": True} if ocr else {}) | ({"encoding": encoding} if encoding else {})


def _index_builder(function: str, arguments: Mapping[str, Any], **more: Any) -> str:
    """Arguments and fields that are empty are left out."""
    given = escape_all({name: value for name, value in arguments.items() if value})
    fields = {"builder_type": "IndexBuilder", "changed_columns": [ALL_COLUMNS], "arguments": given}
    fields |= {"code_module": "ingesting", "python_function": function, "is_custom": False}
    return builder_text(fields | {name: value for name, value in more.items() if value})


def _folder_builders(place: str, glob: Names, mode: IngestMode, reading: Reading) -> dict[str, str]:
    arguments = {"folder_dir": place, "mode": mode, "glob": glob and as_names("glob", glob)}
    columns = {"changed_columns": [FILE_NAME, ARTIFACT_NAME], "primary_key": [FILE_NAME]}
    files = _index_builder("folder", arguments, **columns, dtypes={ARTIFACT_NAME: "artifact_string"})
    text: dict[str, Any] = {"builder_type": "ColumnBuilder", "changed_columns": ["text"]}
    text |= {"code_module": "documents", "python_function": "extract_text", "is_custom": False}
    text |= {"arguments": {"document": "<<self.artifact_name[index]>>", **reading}, "cache": "shared"}
    return {"files": files, "text": builder_text(text)}


def _file_builders(
    source: Path | Watch, mode: IngestMode, key: list[str], dtypes: dict[str, str], reading: Reading
) -> dict[str, str]:
    if isinstance(source, Watch):
        function = "table_files"
        place = {"folder_dir": source.path, "files": list(source.files), "mode": mode}
    else:
        function, place = "table_file", {"path": str(source)}
    arguments = {**place, "options": dict(reading), "dtypes": dtypes}
    return {"file": _index_builder(function, arguments, primary_key=escape_all(key), dtypes=dtypes)}


def _database_builders(
    store: Store, url: str, query: str | None, mode: IngestMode, key: list[str], dtypes: dict[str, str]
) -> dict[str, str]:
    if sources.is_local(address := database_address(url)):
        sources.existing_path(store.layout, address)
    if not isinstance(query, str) or not query.strip():
        message = 'a database needs a query, such as query="select * from orders"'
        raise ArgumentError(message).advising("query")
    arguments = {"address": address, "query": query, "mode": mode}
    return {"database": _index_builder("database", arguments, primary_key=escape_all(key), dtypes=dtypes)}


def _warn_if_from_the_vault(store: Store, write: Write) -> None:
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


def _report_files(instance: Instance, ocr: bool) -> None:
    failed: dict[int, str] = {}
    if instance.info.failed:
        for name in instance.info.columns:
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
        found = f"{len(empty):,} {files} gave no text ({listed}): {examples}."
        arguments = ["ocr", "glob"] if may_be_scans else ["glob"]
        warn(f"{found} A prompt would be paid for without it. {advice} them out with glob=.", *arguments)


def _some(shown: list[str], total: int) -> list[str]:
    return [*shown, f"and {total - len(shown):,} more"] if total > len(shown) else shown


def _ingest_rows(actor: Actor, write: Write, mode: IngestMode, files: Incoming | None = None) -> str:
    """Write rows that no builder will read again: `files`, or else a dataframe. Corrections carry on."""
    store, joins = actor.store, mode != "replace"
    logged = {"table": write.table, "description": write.description, "mode": mode if joins else None}
    logged |= write.checking
    with operate(actor, "ingest", write.process_id, **logged) as operation, write.naming_errors():
        check_text("description", write.description)
        rows = files or Incoming([_dataframe(operation, write, joins)], mode)
        request = Request(write.table, write.version, new_table_id=names.new_table_id(), mode=mode)
        table = execution.lock_version(operation, request)
        while not operation.has_ended:
            table = store.catalog.table(table.id) or table
            store.finish_commit()
            previous = write.previous(store)
            if not (joins and previous and not operation.hold(previous)):
                _attempt(operation, table, previous, write, rows)
    actor.announce(operation.info)
    return operation.id


def _ingest_files(actor: Actor, write: Write, mode: IngestMode, reading: Reading) -> str:
    """Table files that `refresh` will not read again."""
    if write.artifact_columns():
        raise ArgumentError("dtypes: a table file cannot bring artifacts; ingest it as a dataframe")
    with sources.fetched(actor.store.layout, sources.named_sources(write.data)) as files:
        batches, dtypes = [], _dtypes(write, write.previous(actor.store))
        for path, name in files.items():
            options = {"format": "csv", **reading} if name == sources.STANDARD_INPUT else dict(reading)
            (batch,) = table_file(path, options, dtypes).batches
            batches.append(batch.but(read=partial(batch.read, place=name), path=printable(name)))
        return _ingest_rows(actor, write, mode, Incoming(batches, mode))


def _dataframe(operation: Operation, write: Write, joins: bool) -> Batch:
    """A long column of vectors is left in the dataframe, and converted as it is stored."""
    data, previous = write.data, write.previous(operation.store)
    key, dtypes, records = write.key(previous), _dtypes(write, previous), data if _is_records(data) else []
    data = pd.DataFrame(records, dtype=object) if records else data
    declared = {*dtypes, *key}
    pairs = list(data.items()) if isinstance(data, pd.DataFrame) and data.columns.is_unique else []
    unread = {name: long for name, cells in pairs if name not in declared and (long := in_slices(cells))}
    if unread:
        data = data.copy(deep=False)
        for name in unread:
            data[name] = np.zeros(len(data), bool)
    if joins:  # the table's key must stay, so no error is to suggest going without one
        write = write.but(primary_key=key)
    frame = frame_of(data)
    present = {name: dtype for name, dtype in dtypes.items() if name in frame.columns}
    columns = typed(operation, write.but(dtypes=present | write.dtype_names()), frame, previous)
    return Batch(lambda: incoming.ColumnsWithGaps({**columns, **unread}, records), is_typed=True)


def _attempt(
    operation: Operation, table: TableInfo, previous: Instance | None, write: Write, rows: Incoming
) -> None:
    """Commits, unless a correction was made meanwhile: that belongs in this instance."""
    store, dtypes, key = operation.store, _dtypes(write, previous), write.key(previous)
    instance = InstanceBuilder(operation.workspace, new_external(table, 0, key), previous)
    taken = Intake(store, instance, table, key, dtypes, operation.id).take(rows)
    if unknown := [name for name in write.dtype_names() if name not in taken.columns]:
        hint = suggest(unknown[0], taken.columns)
        raise UnstorableError(f'dtypes names "{unknown[0]}", which is not a column.{hint}')
    if previous and taken.is_same and previous.info.corrections == table.corrections:
        instance, notes = Edit(operation, previous), []  # so that it goes on following whatever it followed
    else:
        lineage = copied_from(store, write.data, [table.id])
        instance.update(rows=taken.length, arrivals=taken.arrivals, lineage=lineage)
        instance.set_columns(taken.columns)
        standing = standing_corrections(store.layout, table)
        if lapsed := correct_given_cells(instance, standing, dtypes).lapsed:
            instance.note(lapse_note(table.name, lapsed))
        report_orphans(standing, previous.info if previous else None, instance)
        watched = previous.info.sources if previous and rows.mode != "replace" else ()
        notes = [f"refresh no longer reads {each.path}; its rows stay" for each in watched]
    instance.update(version=write.version, description=write.description)
    with suppress(Overtaken), committing_if_changed(operation, instance):
        if (store.catalog.table(table.id) or table).corrections != table.corrections:
            raise Overtaken
        operation.update(notes=(*taken.notes, *instance.info.notes, *operation.info.notes, *notes))
