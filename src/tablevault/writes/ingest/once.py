"""Ingest rows that no builder will read again: a dataframe, a download, or files that join a table."""

from contextlib import suppress

import numpy as np
import pandas as pd

from tablevault.engine.ingest.intake import Intake
from tablevault.errors import ArgumentError, suggest
from tablevault.formats.incoming import Batch, Incoming, IngestMode
from tablevault.provenance.actor import Actor
from tablevault.provenance.verdicts import correct_given_cells, report_orphans
from tablevault.store import names
from tablevault.store.building import InstanceBuilder
from tablevault.store.corrections import standing_corrections
from tablevault.store.instances import Instance
from tablevault.store.names import check_text
from tablevault.store.notes import lapse_note
from tablevault.store.records import TableInfo
from tablevault.values.convert import in_slices
from tablevault.values.plain import UnstorableError
from tablevault.writes.committing import (
    committing_news,
)
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.external import (
    Write,
    dtype_names,
    frame_of,
    ingested_key,
    new_external,
    previous_of,
    typed,
)
from tablevault.writes.protocol import Operation, Overtaken, operate
from tablevault.writes.running.execution import lock_version
from tablevault.writes.running.jobs import Request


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
    store, dtypes, key = operation.store, dtype_names(write.dtypes), ingested_key(operation.store, write)
    instance = InstanceBuilder(operation.workspace, new_external(table, 0, key), previous)
    try:
        taken = Intake(store, instance, table, key, dtypes, operation.id).take(incoming)
        for name in dtypes.keys() - taken.columns.keys():
            raise UnstorableError(
                f'dtypes names "{name}", which is not a column.{suggest(name, taken.columns)}'
            )
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{write.table}": {error}') from None
    if previous and taken.is_same and previous.info.corrections == table.corrections:
        instance, notes = Edit(operation, previous), []  # so that it goes on following whatever it followed
    else:
        instance.update(rows=taken.length, arrivals=taken.arrivals)
        instance.set_columns(taken.columns)
        standing = standing_corrections(store.layout, table)
        if lapsed := correct_given_cells(instance, standing, dtypes).lapsed:
            instance.note(lapse_note(table.name, lapsed))
        for note in report_orphans(standing, previous.info if previous else None, taken.columns):
            instance.note(note)
        notes = _no_longer_followed(previous, incoming)
    instance.update(version=write.version, description=write.description)
    with suppress(Overtaken), committing_news(operation, instance):
        if (store.catalog.table(table.id) or table).corrections != table.corrections:
            raise Overtaken
        operation.update(notes=(*taken.notes, *instance.info.notes, *operation.info.notes, *notes))


def _no_longer_followed(previous: Instance | None, incoming: Incoming) -> list[str]:
    sources = previous.info.sources if previous and incoming.mode != "replace" else ()
    return [f"refresh no longer reads {each.path}; its rows stay" for each in sources]
