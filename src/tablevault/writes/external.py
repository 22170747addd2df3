"""Write a table that was made outside the vault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tablevault.builders.references.parse import parse_value
from tablevault.builders.references.resolve import Resolver
from tablevault.errors import ArgumentError
from tablevault.provenance.actor import Actor
from tablevault.provenance.sources import Inputs, edge_of
from tablevault.reads.metadata import metadata_frame
from tablevault.store import names
from tablevault.store.building import InstanceBuilder
from tablevault.store.corrections import add_corrections
from tablevault.store.instances import Instance
from tablevault.store.lookup import find_table, instance_by_id, previous_instance
from tablevault.store.names import Names, as_names, check_text
from tablevault.store.records import Edge, InstanceInfo, TableInfo
from tablevault.store.store import Store
from tablevault.values.wording import counted
from tablevault.writes.committing import committing
from tablevault.writes.corrections.comparing import compare, write_columns
from tablevault.writes.drafts import require_draft
from tablevault.writes.ingest.incoming import admitted, frame_of, typed
from tablevault.writes.protocol import Operation, corrections_lock, operate
from tablevault.writes.versions import warn_if_displacing


@dataclass(frozen=True)
class Write:
    data: Any
    table: str
    version: str = "base"
    description: str = ""
    primary_key: Names = None
    dtypes: Mapping[str, Any] | None = None
    dependencies: Names = None


def write_instance(actor: Actor, write: Write, process_id: str | None) -> str:
    store = actor.store
    with operate(
        actor, "write_instance", process_id, table=write.table, description=write.description
    ) as operation:
        frame = frame_of(write.data, write.table)
        table = operation.lock_draft(write.table, write.version, lambda table: [corrections_lock(table)])
        draft = require_draft(store, table, write.version, external=True)
        base = _base(operation, write, table)
        frame, key = typed(operation, write.table, frame, _key(write), write.dtypes, base)
        frame = admitted(operation, table, frame, key)
        description = check_text("description", write.description) or draft.description
        edges, edit = _dependencies(operation, write), None
        if base and base.info.builders and key and tuple(key) == base.info.primary_key:
            instance: InstanceBuilder = (edit := compare(operation, base, frame, description))
        else:
            info = new_external(table, frame.length, key).but(origin=draft.origin or (base and base.info.id))
            instance = InstanceBuilder(operation.workspace, info, base)
            write_columns(instance, frame.columns, [frame.columns[name] for name in key])
        instance.update(
            version=write.version, description=description, lineage=(*instance.info.lineage, *edges)
        )
        warn_if_displacing(operation, instance.info)
        with committing(operation, instance) as transaction:
            if edit:
                _refuse_if_superseded(operation, edit.base, write.version)
            if edit and edit.corrections:
                add_corrections(transaction, operation.workspace, table.id, edit.corrections)
                kept = f"{counted(len(edit.corrections), 'changed cell')} kept as corrections"
                operation.update(notes=(*operation.info.notes, kept))
            operation.update(arguments={**operation.info.arguments, "description": description})
            transaction.move(store.layout.draft(table, write.version), operation.workspace.scratch())
    return operation.id


def new_external(table: TableInfo, rows: int, key: Sequence[str]) -> InstanceInfo:
    """The start of an instance that no builder makes."""
    facts: dict[str, Any] = {"rows": rows, "primary_key": tuple(key), "corrections": table.corrections}
    return InstanceInfo(table=table.name, table_id=table.id, version="base", external=True, **facts)


def ingested_key(store: Store, write: Write) -> list[str]:
    """The primary key of an ingest: the one given, or else that of the instance that it follows on from."""
    if (given := _key(write)) is not None:
        return given
    previous = previous_of(store, write)
    return list(previous.info.primary_key) if previous else []


def previous_of(store: Store, write: Write) -> Instance | None:
    """The instance that an ingest follows on from."""
    table = store.catalog.table_named(names.check_table_name(write.table))
    return previous_instance(store, table, names.check_version(write.version)) if table else None


def _base(operation: Operation, write: Write, table: TableInfo) -> Instance | None:
    """The instance that the write goes over."""
    store = operation.store
    read_from = getattr(write.data, "attrs", {}).get("instance_id")
    base = instance_by_id(store, read_from) if isinstance(read_from, str) else None
    if base and base.table.id == table.id:
        _refuse_if_superseded(operation, base, write.version)
    if base is None or base.table.id != table.id or base.archived:
        base = previous_instance(store, table, write.version)
    is_read = base and (base.info.builders or any(info.marks for info in base.info.schema))
    return base if base and (not is_read or operation.hold(base)) else None


def _refuse_if_superseded(operation: Operation, base: Instance, version: str) -> None:
    for each in (base.info.version, version):
        if newer := operation.store.catalog.latest(base.table.id, each, after=base.info.sequence):
            raise ArgumentError(
                f'the dataframe comes from instance {base.info.id} of "{base.table.name}", '
                f"which {newer.author} has superseded with {newer.id}, so this write would undo newer work. "
                "Read the table again and redo the edit, or call df.attrs.clear() to write it anyway."
            )


def _key(write: Write) -> list[str] | None:
    return None if write.primary_key is None else as_names("primary_key", write.primary_key)


def _dependencies(operation: Operation, write: Write) -> tuple[Edge, ...]:
    inputs = Inputs(operation.store, partial(metadata_frame, operation.store), hold=operation.hold)
    resolver = Resolver(inputs.find)
    for name in as_names("dependencies", write.dependencies):
        if "<<" not in name and not set(name) & set("(.[") and not name.startswith("_"):
            find_table(operation.store, name)
        resolver.check(parse_value(name if "<<" in name else f"<<{name}>>"))
    return tuple(edge_of(None, "dependencies", use) for use in resolver.uses)
