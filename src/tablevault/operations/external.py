"""Write a table that was made outside the vault."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from tablevault.engine.corrections import AppliedCorrections, lapse_note, rows_with_keys
from tablevault.engine.inputs import Inputs
from tablevault.errors import ArgumentError
from tablevault.operations.actor import Actor
from tablevault.operations.corrections.comparing import compare, with_kept_marks
from tablevault.operations.corrections.correcting import corrections_lock
from tablevault.operations.drafts import require_draft
from tablevault.operations.incoming import checked, frame_of
from tablevault.operations.protocol import Operation, operate
from tablevault.operations.running.execution import lock_version
from tablevault.operations.running.jobs import Request
from tablevault.operations.tables import check_text
from tablevault.references.parse import parse_value
from tablevault.references.resolve import Resolver
from tablevault.references.source import Source
from tablevault.store import instances, names, tables
from tablevault.store.columns import Marked, put_column
from tablevault.store.instances import Instance, StagedInstance
from tablevault.store.lookup import find_table, instance_by_id, last_instance
from tablevault.store.records import ColumnInfo, Edge, InstanceInfo, TableInfo
from tablevault.store.unfinished import Host
from tablevault.text.wording import counted
from tablevault.values import tagged
from tablevault.values.column import Frame
from tablevault.values.plain import Artifact

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Write:
    data: Any
    table: str
    version: str = "base"
    description: str = ""
    primary_key: Names = None
    dtypes: Mapping[str, Any] | None = None
    dependencies: Names = None


def as_names(argument: str, given: Names) -> list[str]:
    listed = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) for name in listed):
        raise ArgumentError(f"{argument} takes a name or a list of names, not {given!r}")
    return list(listed)


def write_instance(actor: Actor, host: Host, write: Write, process_id: str | None) -> str:
    store = actor.store
    with operate(
        actor, "write_instance", process_id, table=write.table, description=write.description
    ) as operation:
        frame = frame_of(write.data, write.table)
        table = operation.lock_draft(write.table, write.version, lambda table: [corrections_lock(table)])
        draft = require_draft(store, table, write.version, external=True)
        base = _base(operation, write, table)
        frame, key = checked(operation, write.table, frame, _key(write), write.dtypes, base)
        facts = {
            "version": write.version,
            "description": check_text("description", write.description) or draft.description,
        }
        edges = _dependencies(operation, host, write)
        edit = None
        has_same_key = bool(base and key and tuple(key) == base.info.primary_key)
        if base and base.info.builders and has_same_key:
            edit, by_hand = compare(operation, base, frame, facts["description"])
            staged = edit.stage(external=True, by_hand=(*base.info.by_hand, *by_hand), **facts)
            staged = replace(staged, info=staged.info.but(lineage=(*staged.info.lineage, *edges)))
        else:
            keys = [frame.columns[name] for name in key]
            marked = {
                name: with_kept_marks(base, name, column, keys) if base and has_same_key else Marked(column)
                for name, column in frame.columns.items()
            }
            staged = _stage(
                operation,
                table,
                marked,
                key,
                base,
                origin=draft.origin or (base and base.info.id),
                lineage=edges,
                **facts,
            )
        with operation.commit() as transaction:
            if edit and base:
                _refuse_if_superseded(operation, base, write.version)
            if edit and edit.corrections:
                tables.add_corrections(transaction, operation.workspace, table.id, edit.corrections)
                count = len(edit.corrections)
                operation.update(notes=(f"{counted(count, 'changed cell')} kept as corrections",))
            operation.update(instance_id=staged.commit(transaction, operation.info).id)
            operation.update(arguments={**operation.info.arguments, "description": facts["description"]})
            transaction.move(store.layout.draft(table, write.version), operation.workspace.scratch())
    return operation.id


def ingest_table(actor: Actor, write: Write, process_id: str | None) -> str:
    """Write a table with no draft, making the vault's table if need be. Its corrections carry on."""
    store = actor.store
    with operate(actor, "ingest", process_id, table=write.table, description=write.description) as operation:
        frame = frame_of(write.data, write.table)
        found = store.catalog.table_named(names.check_table_name(write.table))
        last = last_instance(store, found) if found else None
        frame, key = checked(operation, write.table, frame, _key(write), write.dtypes, last)
        table = lock_version(
            operation, Request(write.table, write.version, new_table_id=names.new_table_id())
        )
        base = last_instance(store, table, write.version)
        marked = _with_corrections(operation, table, frame, key)
        facts = {"version": write.version, "description": check_text("description", write.description)}
        lapsed = sum(mark.state == "lapsed" for each in marked.values() for mark in each.marks.values())
        notes = (lapse_note(table.name, lapsed),) * bool(lapsed)
        operation.update(notes=notes)
        staged = _stage(operation, table, marked, key, base, notes=notes, **facts)
        with operation.commit() as transaction:
            if (
                base
                and base.info.sequence > table.retired
                and not base.info.builders
                and _cells(base.info) == _cells(staged.info)
            ):
                operation.update(
                    instance_id=base.info.id, notes=("nothing changed, so no instance was added",)
                )
            else:
                operation.update(instance_id=staged.commit(transaction, operation.info).id)
    actor.announce(operation.info)
    return operation.id


def _cells(info: InstanceInfo) -> Any:
    return info.primary_key, [(column.name, column.digest, column.marks) for column in info.schema]


def _base(operation: Operation, write: Write, table: TableInfo) -> Instance | None:
    """The instance that the write goes over."""
    store = operation.store
    read_from = getattr(write.data, "attrs", {}).get("instance_id")
    base = instance_by_id(store, read_from) if isinstance(read_from, str) else None
    if base and base.table.id == table.id:
        _refuse_if_superseded(operation, base, write.version)
    if base is None or base.table.id != table.id or base.archived:
        base = last_instance(store, table, write.version) or last_instance(store, table)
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


def _dependencies(operation: Operation, host: Host, write: Write) -> tuple[Edge, ...]:
    inputs = Inputs(operation.store, host.metadata, hold=operation.hold)
    resolver = Resolver(inputs.find)
    for name in as_names("dependencies", write.dependencies):
        if "<<" not in name and not set(name) & set("(.[") and not name.startswith("_"):
            find_table(operation.store, name)
        resolver.check(parse_value(name if "<<" in name else f"<<{name}>>"))
    return tuple(inputs.edge(None, "dependencies", use, lambda name: None) for use in resolver.uses)


def _stage(
    operation: Operation,
    table: TableInfo,
    columns: Mapping[str, Marked],
    key: Sequence[str],
    base: Instance | None,
    **facts: Any,
) -> StagedInstance:
    before = base.info.columns if base else {}
    rows = len(next(iter(columns.values())).column)

    def put(name: str) -> ColumnInfo:
        return put_column(operation.workspace.objects, name, columns[name], before.get(name))

    with ThreadPoolExecutor() as pool:
        schema = tuple((pool.map if rows > 50_000 else map)(put, columns))
    info = InstanceInfo(
        table=table.name,
        table_id=table.id,
        external=True,
        rows=rows,
        primary_key=tuple(key),
        schema=schema,
        corrections=table.corrections,
        **facts,
    )
    return instances.stage(operation.workspace, info, {}, {})


def _with_corrections(
    operation: Operation, table: TableInfo, frame: Frame, key: list[str]
) -> dict[str, Marked]:
    """As in an index column, a correction holds while the value that it replaced is the same."""
    standing = [
        each
        for each in tables.corrections(operation.store.layout, table)
        if key and each.column in frame.columns and each.column not in key
    ]
    applied, columns = AppliedCorrections(), dict(frame.columns)
    own = Source(table.name, frame.length, list(columns), key, frame.columns.__getitem__)
    rows = rows_with_keys(own, [each.key for each in standing]).tolist() if standing else []
    for each, row in zip(standing, rows, strict=True):
        if row >= 0:
            value = tagged.decode(each.value.encode())
            holds = tagged.encode(columns[each.column].value(row)).decode() == each.replaced
            holds &= type(value) is not Artifact or operation.workspace.objects.adopt(value.checksum)
            applied.add(each, row, value, holds=holds)
    columns |= {name: columns[name].with_cells(cells) for name, cells in applied.cells.items()}
    return {name: Marked(column, applied.marks[name]) for name, column in columns.items()}
