"""Run an index builder that reads files as an ingest: its rows go through `engine.intake`."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tablevault.builders.builder import Builder
from tablevault.builders.context import CallError, Halted, record_detail
from tablevault.builders.functions import ingesting
from tablevault.builders.functions.table_generation import read_options
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.ingest.admitting import MissingKeyError
from tablevault.engine.ingest.taking import Intake
from tablevault.engine.run import Run
from tablevault.errors import ArgumentError
from tablevault.formats.decoding import encoding_note
from tablevault.formats.incoming import ARTIFACT_NAME, FILE_NAME, Incoming, from_folder, from_table_files
from tablevault.store.calls import read_calls
from tablevault.store.column_writer import put_slices
from tablevault.store.locations import url_scheme
from tablevault.store.notes import Note, NoteKind
from tablevault.store.origins import Origins
from tablevault.store.parts import own_files
from tablevault.store.records import WholeResult
from tablevault.store.watching import GoneError, Watch, folder_patterns
from tablevault.values import tagged
from tablevault.values.column import Column
from tablevault.values.plain import UnstorableError
from tablevault.values.wording import counted


def ingester(run: Run, builder: Builder, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """The function to call for `builder`: `otherwise`, unless it is one that `ingest` would write."""
    if not (builder.is_index and builder.code and builder.code.reads_files) or builder.spec.keep_old:
        return otherwise

    def call(**arguments: Any) -> Any:
        with ExitStack() as cleanup:
            if (incoming := _incoming(run, builder, arguments, cleanup)) is None:
                return otherwise(**arguments)
            if incoming.watched:
                record_detail(watched=incoming.watched.to_dict())
            try:
                return _take(run, builder, incoming).to_dict()
            except UnstorableError as error:
                raise CallError(str(error), "fail_row") from error
            except OSError as error:  # the vault's disk is at fault, and not the function
                run.control.halt("interrupt", error)
                raise Halted from None

    return call


def _incoming(run: Run, builder: Builder, given: dict[str, Any], cleanup: ExitStack) -> Incoming | None:
    assert builder.code is not None
    function, directory = (
        builder.code.info.function,
        run.caller.layout.working_directory(run.job.working_directory),
    )
    place = str(given.get("path", given.get("folder_dir")))
    path = os.path.normpath(os.path.join(directory, os.path.expanduser(place)))
    has_all = builder.columns == [ALL_COLUMNS] and not builder.artifact_columns
    is_folder = builder.columns == [FILE_NAME, ARTIFACT_NAME] and builder.spec.primary_key == [FILE_NAME]
    if function == "create_data_table_from_file" and has_all:
        options = read_options(given.get("options") or {})
        return replace(
            from_table_files(Watch(path), "replace", options, given.get("dtypes")), keeps_failed=True
        )
    if (
        function == "create_paper_table_from_folder"
        and is_folder
        and ARTIFACT_NAME in builder.artifact_columns
    ):
        patterns = folder_patterns(given.get("extension"), given.get("glob"))
        watch = Watch(path, True, patterns, bool(given.get("recursive")))
        return None if "copies" in given else from_folder(watch, "replace")
    if function == "folder" and is_folder and url_scheme(place):
        return ingesting.bucket_folder(cleanup, **given)
    if (function == "folder" and is_folder) or (function == "table_files" and has_all):
        try:
            return getattr(ingesting, function)(**{**given, "folder_dir": path})  # type: ignore[no-any-return]
        except GoneError:  # the rows that were added from there stay
            before = run.previous.info.sources if run.previous else ()
            if given.get("mode", "replace") == "replace" or not before:
                raise
            return Incoming([], given["mode"], before[0])
    return None


def _take(run: Run, builder: Builder, incoming: Incoming) -> WholeResult:
    if incoming.mode != "replace" and run.job.previous and not run.previous:
        raise ArgumentError(f"instance {run.job.previous}, which the rows were to join, was deleted")
    objects, spec, records = run.workspace.objects, builder.spec, run.caller.records
    intake = Intake(
        records.store,
        run.instance,
        run.table,
        spec.primary_key,
        spec.dtypes,
        records.operation or "",
    )
    try:
        taken = intake.take(incoming)
    except MissingKeyError as error:
        if len(incoming.batches) > 1 or incoming.mode != "replace":
            raise
        # With no other file to compare, the fault is the builder's, and the check of its key says where.
        empty = tuple(put_slices(objects, name, [Column.of([])]).info for name in error.columns)
        return WholeResult(rows=0, columns=empty, objects=tuple(each.checksum for each in empty))
    infos = tuple(column.info.but(name=name) for name, column in taken.columns.items())
    return WholeResult(
        rows=taken.length,
        columns=infos,
        objects=tuple(checksum for info in infos for checksum in own_files(info)),
        arrivals=taken.arrivals,
        notes=taken.notes,
    )


def note_encodings_read(run: Run, builder: Builder, origins: Origins) -> None:
    """Say in the summary how many of the documents that this run read had each encoding but UTF-8."""
    if not (builder.code and builder.code.info.built_in and builder.code.threads):
        return
    counts: Counter[str] = Counter()
    for segment, rows in origins.rows_by_segment().items():
        if segment in run.workspace.sealed:
            calls = read_calls(run.workspace.segment_path(segment), origins.number[rows], ["detail"])
            for detail in calls["detail"].drop_null().to_pylist():
                counts.update(tagged.decode(detail.encode()).get("encodings", ()))
    for encoding, count in counts.most_common():
        run.instance.note(Note(NoteKind.RUN, encoding_note(counted(count, "document"), encoding)))
