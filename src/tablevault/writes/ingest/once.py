"""Ingest rows that no builder will read again: a dataframe, a download, or files that join a table."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tablevault.builders.functions.ingesting import table_file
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
from tablevault.values.text import printable
from tablevault.writes.committing import committing_if_changed
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.external import Write, frame_of, new_external, typed
from tablevault.writes.ingest.sources import STANDARD_INPUT, fetched, named_sources
from tablevault.writes.protocol import Operation, Overtaken, operate
from tablevault.writes.running.execution import lock_version
from tablevault.writes.running.jobs import Request


def ingest_rows(actor: Actor, write: Write, mode: IngestMode, files: Incoming | None = None) -> str:
    """Write `files`, or else the write's dataframe, making the table if need be. Its corrections carry on."""
    store, joins = actor.store, mode != "replace"
    logged = {"table": write.table, "description": write.description, "mode": mode if joins else None}
    with operate(actor, "ingest", write.process_id, **logged) as operation, write.naming_errors():
        check_text("description", write.description)
        incoming = files or Incoming([_dataframe(operation, write, joins)], mode)
        request = Request(write.table, write.version, new_table_id=names.new_table_id(), mode=mode)
        table = lock_version(operation, request)
        while not operation.has_ended:
            table = store.catalog.table(table.id) or table
            store.finish_commit()
            previous = write.previous(store)
            if not (joins and previous and not operation.hold(previous)):
                _attempt(operation, table, previous, write, incoming)
    actor.announce(operation.info)
    return operation.id


def ingest_files(actor: Actor, write: Write, mode: IngestMode, reading: Mapping[str, Any]) -> str:
    """Table files that `refresh` will not read again."""
    if write.artifact_columns():
        raise ArgumentError("dtypes: a table file cannot bring artifacts; ingest it as a dataframe")
    with fetched(actor.store.layout, named_sources(write.data)) as files:
        batches = []
        for path, name in files.items():
            options = {"format": "csv", **reading} if name == STANDARD_INPUT else dict(reading)
            (batch,) = table_file(path, options, write.dtype_names()).batches
            batches.append(replace(batch, path=printable(name)))
        return ingest_rows(actor, write, mode, Incoming(batches, mode))


def _dataframe(operation: Operation, write: Write, joins: bool) -> Batch:
    """A long column of vectors is left in the dataframe, and converted as it is stored."""
    data, previous = write.data, write.previous(operation.store)
    key = write.key(previous)
    declared = {*write.dtype_names(), *key}
    pairs = list(data.items()) if isinstance(data, pd.DataFrame) and data.columns.is_unique else []
    unread = {name: long for name, cells in pairs if name not in declared and (long := in_slices(cells))}
    if unread:
        data = data.copy(deep=False)
        for name in unread:
            data[name] = np.zeros(len(data), bool)
    if joins:  # the table's key must stay, so no error is to suggest going without one
        write = replace(write, primary_key=key)
    columns = typed(operation, write, frame_of(data), previous)
    return Batch(lambda: {**columns, **unread}, is_typed=True)


def _attempt(
    operation: Operation, table: TableInfo, previous: Instance | None, write: Write, incoming: Incoming
) -> None:
    """Commits, unless a correction was made meanwhile: that belongs in this instance."""
    store, dtypes, key = operation.store, write.dtype_names(), write.key(previous)
    instance = InstanceBuilder(operation.workspace, new_external(table, 0, key), previous)
    taken = Intake(store, instance, table, key, dtypes, operation.id).take(incoming)
    if unknown := [name for name in dtypes if name not in taken.columns]:
        hint = suggest(unknown[0], taken.columns)
        raise UnstorableError(f'dtypes names "{unknown[0]}", which is not a column.{hint}')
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
        sources = previous.info.sources if previous and incoming.mode != "replace" else ()
        notes = [f"refresh no longer reads {each.path}; its rows stay" for each in sources]
    instance.update(version=write.version, description=write.description)
    with suppress(Overtaken), committing_if_changed(operation, instance):
        if (store.catalog.table(table.id) or table).corrections != table.corrections:
            raise Overtaken
        operation.update(notes=(*taken.notes, *instance.info.notes, *operation.info.notes, *notes))
