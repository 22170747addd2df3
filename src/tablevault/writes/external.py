"""Write a table that was made outside the vault, with the files that its cells point to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tablevault.builders.references.resolve import Resolver
from tablevault.builders.references.syntax import parse_value
from tablevault.engine.ingest.batches import admit
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.errors import ArgumentError, ArtifactError, suggest
from tablevault.formats.incoming import Batch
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
from tablevault.store.tombstones import forgotten_keys, forgotten_rows, left_out_text
from tablevault.values.column import Column, Frame
from tablevault.values.convert import is_table, to_frame
from tablevault.values.dtypes import parse_dtype
from tablevault.values.plain import UnstorableError
from tablevault.values.wording import counted
from tablevault.writes.committing import committing
from tablevault.writes.corrections.cell_values import take_file
from tablevault.writes.corrections.comparing import compare, write_columns
from tablevault.writes.drafts import require_draft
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


def frame_of(data: Any, table: str) -> Frame:
    if not is_table(data):
        raise ArgumentError(f"the data must be a pandas, Polars or Arrow table, not {type(data).__name__}")
    try:
        frame = to_frame(data)
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{table}": {error}') from None
    if not frame.columns:
        raise ArgumentError(f'cannot write "{table}": the table has no columns')
    return frame


def dtype_names(dtypes: Mapping[str, Any] | None) -> dict[str, str]:
    """Types given as names, or as classes such as `str`, as names."""
    if not isinstance(dtypes, Mapping | None) and not hasattr(dtypes, "items"):
        raise ArgumentError(f"dtypes takes a dict from column names to types, not {dtypes!r}")
    given = () if dtypes is None else dtypes.items()
    return {name: getattr(kind, "__name__", str(kind)) for name, kind in given}


def typed(
    operation: Operation,
    table: str,
    frame: Frame,
    primary_key: list[str] | None,
    dtypes: Mapping[str, Any] | None,
    base: Instance | None,
) -> tuple[Frame, list[str]]:
    """The frame with its artifacts copied in and its dtypes applied, and its key: by default, the base's.

    Its cells and keys are checked later, once it is known which rows were forgotten.
    """
    kinds = dtype_names(dtypes)
    try:
        with_files = {name for name, kind in kinds.items() if parse_dtype(kind).is_artifact}
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"dtypes: {error}") from None
    before = base.info.schema if base else ()
    with_files |= {info.name for info in before if info.encoding == "artifact" and info.name not in kinds}
    key = list(base.info.primary_key if base else ()) if primary_key is None else primary_key
    try:
        columns = {
            name: _artifacts(operation, name, column)
            if name in with_files or _has_stored_paths(operation, column)
            else column
            for name, column in frame.columns.items()
        }
        columns = with_dtypes(columns, kinds)
        for name in key:
            if name not in columns:
                way_out = " Pass primary_key=[] for none." if primary_key is None else suggest(name, columns)
                raise UnstorableError(f'the primary key column "{name}" is missing.{way_out}')
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{table}": {error}') from None
    except ArtifactError as error:
        raise ArtifactError(f'cannot write "{table}": {error}') from None
    return Frame(columns, frame.length), key


def admitted(operation: Operation, table: TableInfo, frame: Frame, key: list[str]) -> Frame:
    """The rows that were not forgotten, checked. Call it once the table is locked against a `forget`."""
    leave_out = partial(forgotten_rows, forgotten_keys(operation.store, table), primary_key=key)
    try:
        rows = admit(Batch(lambda: frame.columns, is_typed=True), key, {}, leave_out, keeps_failed=False)
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{table.name}": {error}') from None
    operation.update(notes=(left_out_text(rows.left_out),) if rows.left_out else ())
    return Frame({name: cells.whole() for name, cells in rows.columns.items()}, rows.length)


def _has_stored_paths(operation: Operation, column: Column) -> bool:
    """A path that a read of this vault gave is an artifact, whatever column it has been put in."""
    first = column.array.drop_null()[:1].to_pylist() if column.type_name == "string" else []
    return bool(first and operation.store.layout.artifact_name(first[0]))


def _artifacts(operation: Operation, name: str, column: Column) -> Column:
    files = []
    for row, value in enumerate(column.values()):
        try:
            files.append(take_file(operation.store.layout, operation.workspace.objects, value))
        except ArtifactError as error:
            raise ArtifactError(f'column "{name}", row {row}: {error}') from None
    return Column.of_artifacts(files)
