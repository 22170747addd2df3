"""Write a table that was made outside the vault."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tablevault.engine.corrections import rows_with_keys
from tablevault.engine.inputs import Inputs
from tablevault.engine.job import Host
from tablevault.engine.tabulate import with_dtypes
from tablevault.errors import ArgumentError, ArtifactError, suggest
from tablevault.operations.actor import Actor
from tablevault.operations.cells import fit_cell, stored_name, take_file
from tablevault.operations.correcting import corrections_lock
from tablevault.operations.drafts import require_draft
from tablevault.operations.editing import Edit
from tablevault.operations.execution import lock_version
from tablevault.operations.jobs import Request
from tablevault.operations.protocol import Operation, operate
from tablevault.operations.tables import check_text
from tablevault.references.parse import parse_value
from tablevault.references.resolve import Resolver
from tablevault.references.source import Source
from tablevault.store import instances, names, tables
from tablevault.store.columns import Mark, Marked, put_column
from tablevault.store.instances import Instance, StagedInstance
from tablevault.store.lookup import find_table, instance_by_id, last_instance
from tablevault.store.records import ColumnInfo, Edge, InstanceInfo, TableInfo
from tablevault.values import hashing, tagged
from tablevault.values.column import Column, Frame, positions
from tablevault.values.convert import is_table, to_frame
from tablevault.values.dtypes import parse_dtype
from tablevault.values.keys import check_key, find_rows
from tablevault.values.plain import Artifact, UnstorableError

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
        frame = _frame(write)
        table = operation.lock_draft(write.table, write.version, lambda table: [corrections_lock(table)])
        draft = require_draft(store, table, write.version, external=True)
        base = _base(operation, write, table)
        frame, key = _checked(operation, write, frame, base)
        facts = {
            "version": write.version,
            "description": check_text("description", write.description) or draft.description,
        }
        edges = _dependencies(operation, host, write)
        edit = None
        if base and base.info.builders and key and tuple(key) == base.info.primary_key:
            edit, by_hand = _compare(operation, base, frame, facts["description"])
            staged = edit.stage(external=True, by_hand=(*base.info.by_hand, *by_hand), **facts)
            staged = replace(staged, info=staged.info.but(lineage=(*staged.info.lineage, *edges)))
        else:
            marked = {name: Marked(column) for name, column in frame.columns.items()}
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
                operation.update(notes=(f"{len(edit.corrections):,} changed cells became corrections",))
            operation.update(instance_id=staged.commit(transaction, operation.info).id)
            operation.update(arguments={**operation.info.arguments, "description": facts["description"]})
            transaction.move(store.layout.draft(table, write.version), operation.workspace.scratch())
    return operation.id


def ingest_table(actor: Actor, write: Write, process_id: str | None) -> str:
    """Write a table with no draft, making the vault's table if need be. Its corrections carry on."""
    store = actor.store
    with operate(actor, "ingest", process_id, table=write.table, description=write.description) as operation:
        frame = _frame(write)
        found = store.catalog.table_named(names.check_table_name(write.table))
        frame, key = _checked(operation, write, frame, last_instance(store, found) if found else None)
        table = lock_version(
            operation, Request(write.table, write.version, new_table_id=names.new_table_id())
        )
        base = last_instance(store, table, write.version)
        marked = _with_corrections(operation, table, frame, key)
        facts = {"version": write.version, "description": check_text("description", write.description)}
        staged = _stage(operation, table, marked, key, base, **facts)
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


def _frame(write: Write) -> Frame:
    if not is_table(write.data):
        raise ArgumentError(
            f"the data must be a pandas, Polars or Arrow table, not {type(write.data).__name__}"
        )
    try:
        frame = to_frame(write.data)
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{write.table}": {error}') from None
    if not frame.columns:
        raise ArgumentError(f'cannot write "{write.table}": the table has no columns')
    return frame


def _base(operation: Operation, write: Write, table: TableInfo) -> Instance | None:
    """The instance that the write goes over."""
    store = operation.store
    read_from = getattr(write.data, "attrs", {}).get("instance_id")
    base = instance_by_id(store, read_from) if isinstance(read_from, str) else None
    if base and base.table.id == table.id:
        _refuse_if_superseded(operation, base, write.version)
    if base is None or base.table.id != table.id or base.archived:
        base = last_instance(store, table, write.version) or last_instance(store, table)
    return base if base and (not base.info.builders or operation.hold(base)) else None


def _refuse_if_superseded(operation: Operation, base: Instance, version: str) -> None:
    for each in (base.info.version, version):
        if newer := operation.store.catalog.latest(base.table.id, each, after=base.info.sequence):
            raise ArgumentError(
                f'the dataframe comes from instance {base.info.id} of "{base.table.name}", which {newer.author} has '
                f"superseded with {newer.id}, so this write would undo newer work. Read the table again and redo "
                "the edit, or call df.attrs.clear() to write it anyway."
            )


def _checked(
    operation: Operation, write: Write, frame: Frame, base: Instance | None
) -> tuple[Frame, list[str]]:
    """The frame with its artifacts copied in and its dtypes applied, and its primary key."""
    layout, columns = operation.store.layout, dict(frame.columns)
    try:
        dtypes = {
            name: getattr(kind, "__name__", str(kind)) for name, kind in dict(write.dtypes or {}).items()
        }
        declared = {name for name, kind in dtypes.items() if parse_dtype(kind).is_artifact}
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"dtypes: {error}") from None
    before = base.info.columns if base else {}
    for name, column in frame.columns.items():
        was = name in before and before[name].encoding == "artifact" and name not in dtypes
        first = column.array.drop_null()[:1].to_pylist() if column.type_name == "string" else []
        if name in declared or was or (first and stored_name(layout, first[0])):
            files = []
            for row, value in enumerate(column.values()):
                try:
                    files.append(take_file(layout, operation.workspace.objects, value))
                except ArtifactError as error:
                    raise ArtifactError(
                        f'cannot write "{write.table}": column "{name}", row {row}: {error}'
                    ) from None
            columns[name] = Column.of_artifacts(files)
    key = (
        as_names("primary_key", write.primary_key)
        if write.primary_key is not None or not base
        else list(base.info.primary_key)
    )
    try:
        columns = with_dtypes(columns, dtypes)
        for name, column in columns.items():
            for row, why in column.failed.items():
                raise UnstorableError(f'column "{name}", row {row}: {why}')
        for name in key:
            if name not in columns:
                way_out = (
                    " Pass primary_key=[] for none." if write.primary_key is None else suggest(name, columns)
                )
                raise UnstorableError(f'the primary key column "{name}" is missing.{way_out}')
        check_key(key, [columns[name] for name in key])
    except UnstorableError as error:
        raise ArgumentError(f'cannot write "{write.table}": {error}') from None
    return Frame(columns, frame.length), key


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
    marked = {name: Marked(column) for name, column in frame.columns.items()}
    standing = [
        each
        for each in tables.corrections(operation.store.layout, table)
        if each.column in marked and each.column not in key
    ]
    if not standing or not key:
        return marked
    own = Source(table.name, frame.length, list(marked), key, frame.columns.__getitem__)
    for each, row in zip(
        standing, rows_with_keys(own, [each.key for each in standing]).tolist(), strict=True
    ):
        if row >= 0:
            column, value = marked[each.column].column, tagged.decode(each.value.encode())
            holds = tagged.encode(column.value(row)).decode() in (each.replaced, each.value)
            holds &= type(value) is not Artifact or operation.workspace.objects.adopt(value.checksum)
            marks = {**marked[each.column].marks, row: Mark("corrected" if holds else "lapsed", each.id)}
            marked[each.column] = Marked(column.with_cells({row: value}) if holds else column, marks)
    return marked


def _compare(operation: Operation, base: Instance, frame: Frame, reason: str) -> tuple[Edit, list[str]]:
    """Changed cells become corrections. Gives the edit, and what else was changed by hand."""
    known = base.info.columns
    rows = find_rows(base.key(), [frame.columns[name] for name in base.info.primary_key])
    edit = Edit(
        operation,
        base,
        None if np.array_equal(rows, positions(base.info.rows)) else rows,
        list(frame.columns),
    )
    standing = tables.corrections(operation.store.layout, base.table)
    added = np.flatnonzero(rows < 0).tolist()
    for name, column in frame.columns.items():
        if name not in known or known[name].builder is None:
            edit.added[name] = column
        elif edit.rows is not None or column.digest != known[name].digest:
            old = base.column(name)
            changed: dict[int, Any] = {}
            for row, (before, given) in enumerate(zip(old.values(rows), column.values(), strict=True)):
                if rows[row] < 0:
                    edit.cells[name][row] = _in_stored_type(old, given)
                    edit.marks[name][row] = Mark("written", operation.id)
                elif name not in base.info.primary_key and not _is_same(before, given):
                    value = _in_stored_type(old, given)
                    changed |= {} if _is_same(before, value) else {row: value}
            if changed:
                edit.correct(name, changed, reason, standing)
    dropped = base.info.rows - (len(rows) - len(added))
    by_hand = [f"{len(added):,} rows added"] * bool(added) + [f"{dropped:,} rows dropped"] * bool(dropped)
    by_hand += [f'column "{name}" added' for name in frame.columns if name not in known]
    return edit, by_hand + [f'column "{name}" dropped' for name in known if name not in frame.columns]


def _in_stored_type(column: Column, value: Any) -> Any:
    """pandas changes types by itself, as when a null makes whole numbers floats."""
    try:
        return value if type(value) is Artifact else fit_cell(column, value)
    except UnstorableError:
        return value


def _is_same(stored: Any, given: Any) -> bool:
    if type(stored) is Artifact and type(given) is Artifact:
        return stored.checksum == given.checksum
    if type(stored) is float and stored != stored:
        return given is None or (type(given) is float and given != given)
    if type(stored) is int and type(given) is float and abs(stored) < 2**1000:
        return float(stored) == given
    return bool(hashing.pack(hashing.token(stored)) == hashing.pack(hashing.token(given)))
