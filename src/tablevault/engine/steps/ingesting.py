"""What the engine does for the built-in functions that read files."""

import os
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from tablevault.builders.context import record_detail
from tablevault.builders.spec import ALL_COLUMNS
from tablevault.engine.ingest.intake import Intake
from tablevault.engine.run import BuilderRun
from tablevault.errors import ArgumentError, counted
from tablevault.formats.decoding import encoding_note
from tablevault.formats.incoming import ARTIFACT_NAME, FILE_NAME, Incoming
from tablevault.store.arrivals import remembered_dtypes
from tablevault.store.calls import Origins, read_calls
from tablevault.store.notes import Note, NoteKind
from tablevault.store.parts import own_files
from tablevault.store.records import InstanceInfo, WholeResult
from tablevault.store.tombstones import forgotten_keys
from tablevault.store.watching import has_changed
from tablevault.values import tagged
from tablevault.values.plain import UnstorableError


def take_in(run: BuilderRun, incoming: Incoming) -> WholeResult:
    """Store the rows that a function of `ingesting` gave. Raises `UnstorableError`."""
    builder, spec = run.builder, run.builder.spec
    before = run.previous.info.sources if run.previous else ()
    if incoming.gone and (incoming.mode == "replace" or not before):
        raise incoming.gone
    takes_all = builder.columns in ([ALL_COLUMNS], [FILE_NAME, ARTIFACT_NAME])
    if not builder.is_index or spec.keep_old or not takes_all:
        message = f'it needs an index builder with changed_columns "{ALL_COLUMNS}", and no keep_old'
        raise UnstorableError(message)
    if incoming.mode != "replace" and run.job.previous and not run.previous:
        raise ArgumentError(f"instance {run.job.previous}, which the rows were to join, was deleted")
    if watched := before[0] if incoming.gone else incoming.watched:
        record_detail(watched=watched.to_dict())
    store, operation = run.records.store, run.records.operation or ""
    taken = Intake(store, run.instance, run.table, spec.primary_key, spec.dtypes, operation).take(incoming)
    infos = tuple(column.info.but(name=name) for name, column in taken.columns.items())
    objects = tuple(checksum for info in infos for checksum in own_files(info))
    return WholeResult(
        rows=taken.length, columns=infos, objects=objects, arrivals=taken.arrivals, notes=taken.notes
    )


def declared_dtypes(run: BuilderRun, columns: Collection[str]) -> dict[str, str]:
    """A builder's `dtypes`, without those that an ingest remembers for columns which it lacks this time."""
    code = run.builder.code
    optional = remembered_dtypes(run.previous) if code and code.reads_files else {}
    dtypes = run.builder.spec.dtypes
    return {name: dtypes[name] for name in dtypes if name in columns or name not in optional}


def has_same_files(run: BuilderRun, previous: InstanceInfo) -> bool:
    """For a builder that reads files, and is as it was. Rows that were forgotten since are counted again."""
    if not run.builder.is_index or not previous.sources or forgotten_keys(run.records.store, run.table):
        return False
    if previous.reads_database:
        return False
    (source,) = previous.sources
    is_elsewhere = previous.working_directory != run.job.working_directory
    if is_elsewhere and source.path not in run.builder.spec.inputs().values():
        return False  # a relative path now means another file
    with suppress(ArgumentError):
        return not has_changed(source, os.path.normpath(run.caller.layout.root / source.path))
    return False


def note_encodings_read(run: BuilderRun, origins: Origins) -> None:
    """Say in the summary how many of the documents that this run read had each encoding but UTF-8."""
    if not ((code := run.builder.code) and code.info.built_in and code.threads):
        return
    counts: Counter[str] = Counter()
    for segment, rows in origins.rows_by_segment().items():
        if segment in run.workspace.sealed:
            calls = read_calls(run.workspace.segment_path(segment), origins.number[rows], ["detail"])
            for detail in calls["detail"].drop_null().to_pylist():
                counts.update(tagged.decode(detail.encode()).get("encodings", ()))
    for encoding, count in counts.most_common():
        run.instance.note(Note(NoteKind.RUN, encoding_note(counted(count, "document"), encoding)))
