"""Ingest rows that no builder will read again: a dataframe, a download, or files that join a table."""

from contextlib import suppress

import numpy as np
import pandas as pd

from tablevault.builders.references.source import Source
from tablevault.engine.corrections import check_given_cells, report_orphans
from tablevault.engine.ingest.taking import Intake, Taken
from tablevault.engine.instance import Made
from tablevault.errors import ArgumentError, suggest
from tablevault.formats.incoming import Batch, Incoming, IngestMode
from tablevault.provenance.actor import Actor
from tablevault.store import names
from tablevault.store.columns import StoredColumn
from tablevault.store.corrections import standing_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import with_marks_changed
from tablevault.store.names import check_text
from tablevault.store.notes import lapse_note
from tablevault.store.origins import Origins
from tablevault.store.records import InstanceInfo, TableInfo
from tablevault.store.staging import stage
from tablevault.values.convert import in_slices
from tablevault.values.plain import UnstorableError
from tablevault.writes.corrections.correcting import Overtaken
from tablevault.writes.external import Write, ingested_key, previous_of
from tablevault.writes.ingest.incoming import dtype_names, frame_of, typed
from tablevault.writes.protocol import Operation, operate
from tablevault.writes.running.execution import lock_version
from tablevault.writes.running.jobs import Request
from tablevault.writes.unchanged import mend_earlier_files, unchanged_instance, unchanged_notes
from tablevault.writes.versions import warn_if_displacing


def ingest_rows(
    actor: Actor, write: Write, mode: IngestMode, process_id: str | None, files: Incoming | None = None
) -> str:
    """Write `files`, or else the write's dataframe, making the table if need be. Its corrections carry on."""
    store, joins = actor.store, mode != "replace"
    logged = {"description": write.description, "mode": mode if joins else None}
    with operate(actor, "ingest", process_id, table=write.table, **logged) as operation:
        check_text("description", write.description)
        incoming = files or Incoming([_dataframe(operation, write, joins)], mode)
        request = Request(write.table, write.version, new_table_id=names.new_table_id(), mode=mode)
        table = lock_version(operation, request)
        while not operation.has_ended:
            table = store.catalog.table(table.id) or table
            store.finish_commit()
            previous = previous_of(store, write)
            if not (joins and previous and not operation.hold(previous)):
                _attempt(operation, table, previous, write, incoming)
    actor.announce(operation.info)
    return operation.id


def _dataframe(operation: Operation, write: Write, joins: bool) -> Batch:
    """A long column of vectors is left in the dataframe, and converted as it is stored."""
    data, previous = write.data, previous_of(operation.store, write)
    key = ingested_key(operation.store, write)
    declared = {*dtype_names(write.dtypes), *key}
    pairs = list(data.items()) if isinstance(data, pd.DataFrame) and data.columns.is_unique else []
    unread = {name: long for name, cells in pairs if name not in declared and (long := in_slices(cells))}
    if unread:
        data = data.copy(deep=False)
        for name in unread:
            data[name] = np.zeros(len(data), bool)
    given = key if joins or write.primary_key is not None else None
    frame, _ = typed(operation, write.table, frame_of(data, write.table), given, write.dtypes, previous)
    return Batch(lambda: {**frame.columns, **unread}, is_typed=True)


def _attempt(
    operation: Operation, table: TableInfo, previous: Instance | None, write: Write, incoming: Incoming
) -> None:
    """Commits, unless a correction was made meanwhile: that belongs in this instance."""
    store, dtypes = operation.store, dtype_names(write.dtypes)
    key = ingested_key(store, write)
    intake = Intake(store, operation.workspace.objects, table, previous, key, dtypes, operation.id)
    try:
        taken = intake.take(incoming)
        for name in dtypes.keys() - taken.columns.keys():
            raise UnstorableError(
                f'dtypes names "{name}", which is not a column.{suggest(name, taken.columns)}'
            )
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{write.table}": {error}') from None
    info = _described(operation, table, previous, write, key, taken)
    mend_earlier_files(operation, info, {}, {})
    is_same = taken.is_same and previous and _says_no_more(previous, info)
    same = previous.info.id if previous and is_same else unchanged_instance(operation, info, {}, {})
    said = unchanged_notes(store, info) if same else _no_longer_followed(previous, incoming)
    staged = None if same else stage(operation.workspace, info, {}, {}, previous)
    if staged:
        warn_if_displacing(operation, info)
    with suppress(Overtaken), operation.commit() as transaction:
        if (store.catalog.table(table.id) or table).corrections != table.corrections:
            raise Overtaken
        operation.update(
            instance_id=staged.commit(transaction, operation.info).id if staged else same,
            notes=(*taken.notes, *info.notes, *operation.info.notes, *said),
        )


def _says_no_more(previous: Instance, info: InstanceInfo) -> bool:
    """Rows that the table has already leave it as it is, following whatever it followed."""
    before = previous.info
    return (
        (before.version, before.corrections) == (info.version, info.corrections)
        and before.sequence > previous.table.retired
        and info.description in ("", before.description)
    )


def _no_longer_followed(previous: Instance | None, incoming: Incoming) -> list[str]:
    sources = previous.info.sources if previous and incoming.mode != "replace" else ()
    return [f"refresh no longer reads {each.path}; its rows stay" for each in sources]


def _described(
    operation: Operation,
    table: TableInfo,
    previous: Instance | None,
    write: Write,
    key: list[str],
    taken: Taken,
) -> InstanceInfo:
    """The new instance, with the corrections that hold in it."""
    objects = operation.workspace.objects
    own = Source(table.name, taken.length, list(taken.columns), key, taken.columns.__getitem__)
    standing = standing_corrections(operation.store.layout, table)
    applied = check_given_cells(standing, own, dtype_names(write.dtypes), objects)
    applied.apply(made := Made(dict(taken.columns), Origins.none(0)), objects)
    notes = [lapse_note(table.name, applied.lapsed)] if applied.lapsed else []
    notes += report_orphans(standing, previous.info if previous else None, taken.columns)
    schema = []
    for name, column in made.columns.items():
        assert isinstance(column, StoredColumn)
        info = column.info.but(name=name, builder=None, folder="", former_names=())
        schema.append(with_marks_changed(objects, info, marks) if (marks := made.marks.get(name)) else info)
    return InstanceInfo(
        table=table.name,
        table_id=table.id,
        version=write.version,
        description=write.description,
        external=True,
        rows=taken.length,
        primary_key=tuple(key),
        schema=tuple(schema),
        arrivals=taken.arrivals,
        corrections=table.corrections,
    ).with_notes(notes)
