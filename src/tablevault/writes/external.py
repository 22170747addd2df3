"""Write a table that was made outside the vault. Over a computed one, changed cells become corrections."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from tablevault.builders.references.resolve import Resolver
from tablevault.builders.references.syntax import parse_value
from tablevault.engine.ingest.batches import admit
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.errors import ArgumentError, ArtifactError, DoubtfulValueError, counted, suggest, warn
from tablevault.formats.incoming import Batch
from tablevault.provenance.actor import Actor
from tablevault.provenance.sources import Inputs, edge_of
from tablevault.reads.metadata import metadata_frame
from tablevault.reads.recorded import edge_to
from tablevault.store import names
from tablevault.store.building import InstanceBuilder
from tablevault.store.corrections import add_corrections, standing_corrections
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.lookup import find_table, previous_instance
from tablevault.store.marks import Mark
from tablevault.store.records import COPY_FIELD, Edge, InstanceInfo, TableInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import forgotten_keys, forgotten_rows, left_out_text
from tablevault.values.column import Column, Frame, Rows, positions
from tablevault.values.convert import is_table, to_frame
from tablevault.values.dtypes import parse_dtype
from tablevault.values.equality import same_cell, same_number
from tablevault.values.keys import find_rows, key_at
from tablevault.values.plain import Artifact, UnstorableError
from tablevault.values.records import Record
from tablevault.values.text import shorten
from tablevault.writes.committing import committing
from tablevault.writes.corrections.cell_values import fit_cell, is_misspelt_choice, objection, take_file
from tablevault.writes.corrections.editing import Edit
from tablevault.writes.drafts import require_draft
from tablevault.writes.protocol import Operation, corrections_lock, operate


class Write(Record, frozen=True):
    """The arguments that `ingest` and `write_instance` share."""

    data: Any
    table: str
    version: str
    description: str
    primary_key: names.Names
    dtypes: Mapping[str, Any] | None
    process_id: str | None
    checking: Mapping[str, Any] = {}
    """As `given_checks` gives it."""

    def dtype_names(self) -> dict[str, str]:
        """The types, which may be given as classes such as `str`, as names."""
        if self.dtypes is None:
            return {}
        if not hasattr(self.dtypes, "items"):
            raise ArgumentError(f"dtypes takes a dict from column names to types, not {self.dtypes!r}")
        return {name: getattr(kind, "__name__", str(kind)) for name, kind in self.dtypes.items()}

    def artifact_columns(self) -> set[str]:
        """Those that `dtypes` declares. Raises for a type that is unknown."""
        try:
            return {name for name, kind in self.dtype_names().items() if parse_dtype(kind).is_artifact}
        except (ValueError, TypeError) as error:
            raise ArgumentError(f"dtypes: {error}") from None

    def key(self, base: Instance | None) -> list[str]:
        """The primary key that is given, or else that of the instance which the write goes over."""
        if self.primary_key is not None:
            return names.as_names("primary_key", self.primary_key)
        return list(base.info.primary_key) if base else []

    def previous(self, store: Store) -> Instance | None:
        """The instance that the write follows on from."""
        table = store.catalog.table_named(names.check_table_name(self.table))
        return previous_instance(store, table, names.check_version(self.version)) if table else None

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Name the table in an error about its data."""
        try:
            yield
        except UnstorableError as error:
            raise ArgumentError(f'cannot write "{self.table}": {error}') from None


def write_instance(actor: Actor, write: Write, dependencies: names.Names) -> str:
    store, logged = actor.store, {"table": write.table, "description": write.description, **write.checking}
    with operate(actor, "write_instance", write.process_id, **logged) as operation, write.naming_errors():
        frame = frame_of(write.data)
        table = operation.lock_draft(write.table, write.version, lambda table: [corrections_lock(table)])
        draft = require_draft(store, table, write.version, external=True)
        base = _base(operation, write, table)
        key = write.key(base)
        frame = _admitted(operation, table, typed(operation, write, frame, base), key, base)
        description = names.check_text("description", write.description) or draft.description
        edges, edit = _dependencies(operation, dependencies), None
        edges += copied_from(store, write.data, {table.id, *(edge.table_id for edge in edges)})
        if base and base.info.builders and key and tuple(key) == base.info.primary_key:
            instance: InstanceBuilder = (edit := _compared(operation, base, frame, description))
        else:
            info = new_external(table, frame.length, key).but(origin=draft.origin or (base and base.info.id))
            instance = InstanceBuilder(operation.workspace, info, base)
            _write_columns(instance, frame.columns, [frame.columns[name] for name in key])
        lineage = (*instance.info.lineage, *edges)
        instance.update(version=write.version, description=description, lineage=lineage)
        with committing(operation, instance) as transaction:
            if edit:
                _refuse_if_superseded(operation, edit.base, write.version)
            if edit and edit.corrections:
                add_corrections(transaction, operation.workspace, table.id, edit.corrections)
                operation.note(f"{counted(len(edit.corrections), 'changed cell')} kept as corrections")
            operation.update(arguments={**operation.info.arguments, "description": description})
            transaction.move(store.layout.draft(table, write.version), operation.workspace.scratch())
    return operation.id


def new_external(table: TableInfo, rows: int, key: Sequence[str]) -> InstanceInfo:
    """The start of an instance that no builder makes."""
    facts: dict[str, Any] = {"rows": rows, "primary_key": tuple(key), "corrections": table.corrections}
    return InstanceInfo(table=table.name, table_id=table.id, version="base", external=True, **facts)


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


def copied_from(store: Store, data: Any, known: Collection[str | None]) -> tuple[Edge, ...]:
    """The instances that a dataframe says it was read from, for `forget`. Not of the `known` tables."""
    facts = getattr(data, "attrs", {})
    ids = (facts.get("instance_id"), *facts.get("instance_ids", ()))
    sources = filter(None, (instance_by_id(store, each) for each in ids if isinstance(each, str)))
    return tuple(edge_to(each).but(field=COPY_FIELD) for each in sources if each.table.id not in known)


def _dependencies(operation: Operation, dependencies: names.Names) -> tuple[Edge, ...]:
    store, version = operation.store, operation.info.version
    inputs = Inputs(store.for_reader(version), partial(metadata_frame, store), hold=operation.hold)
    resolver = Resolver(inputs.find)
    for name in names.as_names("dependencies", dependencies):
        if "<<" not in name and not set(name) & set("(.[") and not name.startswith("_"):
            find_table(store, name)
        resolver.check(parse_value(name if "<<" in name else f"<<{name}>>"))
    return tuple(edge_of(None, "dependencies", use) for use in resolver.uses)


def frame_of(data: Any) -> Frame:
    if not is_table(data):
        raise ArgumentError(f"the data must be a pandas, Polars or Arrow table, not {type(data).__name__}")
    if not (frame := to_frame(data)).columns:
        raise UnstorableError("the table has no columns")
    return frame


def typed(operation: Operation, write: Write, frame: Frame, base: Instance | None) -> dict[str, Column]:
    """The frame's columns, with their artifacts copied in and their dtypes applied.

    Its cells and keys are checked later, once it is known which rows were forgotten.
    """
    key, kinds, with_files = write.key(base), write.dtype_names(), write.artifact_columns()
    before = base.info.schema if base else ()
    with_files |= {info.name for info in before if info.encoding == "artifact" and info.name not in kinds}
    columns = dict(frame.columns)
    for name, column in frame.columns.items():
        # A path that a read of this vault gave is an artifact, whatever column it has been put in.
        first = column.array.drop_null()[:1].to_pylist() if column.type_name == "string" else []
        if name in with_files or (first and operation.store.layout.artifact_name(first[0])):
            columns[name] = _artifacts(operation, write.table, name, column)
    columns = with_dtypes(columns, kinds)
    for name in key:
        if name not in columns:
            hint = " Pass primary_key=[] for none." if write.primary_key is None else suggest(name, columns)
            raise UnstorableError(f'the primary key column "{name}" is missing.{hint}')
    return columns


def _admitted(
    operation: Operation, table: TableInfo, columns: dict[str, Column], key: list[str], base: Instance | None
) -> Frame:
    """The rows that were not forgotten, checked. Call it once the table is locked against a `forget`."""
    leave_out = partial(forgotten_rows, forgotten_keys(operation.store, table), primary_key=key)
    computed_key = base.stored_key() if base and base.info.builders else []
    nullable = [each.info.name for each in computed_key if each.nulls().any()]
    batch = Batch(lambda: columns, is_typed=True)
    rows = admit(batch, key, {}, leave_out, keeps_failed=False, nullable=nullable)
    operation.update(notes=(left_out_text(rows.left_out),) if rows.left_out else ())
    return Frame({name: cells.whole() for name, cells in rows.columns.items()}, rows.length)


def _artifacts(operation: Operation, table: str, name: str, column: Column) -> Column:
    files = []
    for row, value in enumerate(column.values()):
        try:
            files.append(take_file(operation.store.layout, operation.workspace.objects, value))
        except ArtifactError as error:
            raise ArtifactError(f'cannot write "{table}": column "{name}", row {row}: {error}') from None
    return Column.of_artifacts(files)


def _compared(operation: Operation, base: Instance, frame: Frame, reason: str) -> Edit:
    """The edit that turns a computed instance into the written table. Changed cells become corrections."""
    known, key_names = base.info.columns, base.info.primary_key
    key = [frame.columns[name] for name in key_names]
    rows = find_rows(base.key(), key)
    has_same_rows = np.array_equal(rows, positions(base.info.rows))
    edit = Edit(operation, base)
    edit.update(external=True, by_hand=(*base.info.by_hand, *_by_hand(base, frame, rows)))
    computed = [name for name in frame.columns if name in known and known[name].builder]
    edit.keep_columns(computed)
    if not has_same_rows:
        edit.take_rows(rows)
    changed: dict[str, dict[int, Any]] = {}
    for name in computed:
        column = frame.columns[name]
        if not has_same_rows or column.digest != known[name].digest:
            old, added = base.column(name), {}
            for row, (before, given) in enumerate(zip(old.values(rows), column.values(), strict=True)):
                is_new = rows[row] < 0
                if not is_new and (name in key_names or _is_same(before, given)):
                    continue
                try:
                    value = given if type(given) is Artifact else fit_cell(old, given)
                except UnstorableError as error:
                    # pandas changes types by itself, as when a null makes whole numbers floats. A whole
                    # column of another type was meant to be so. A stray cell of another type is a mistake.
                    if column.encoding == "json":
                        cell = f'row {shorten(key_at(key, row))}, column "{name}"'
                        raise UnstorableError(f"{cell}: {error}") from None
                    value = given
                if is_new:
                    added[row] = value
                elif not _is_same(before, value):
                    changed.setdefault(name, {})[row] = value
            edit.set_cells(name, added, dict.fromkeys(added, Mark("written", operation.id)))
    for name, cells in changed.items():
        _check_choices(base, name, key, cells)
    _write_columns(edit, {name: cells for name, cells in frame.columns.items() if name not in computed}, key)
    edit.keep_columns(list(frame.columns))
    edit.correct(changed, reason, places=rows)
    return edit


def _check_choices(base: Instance, name: str, key: Sequence[Column], cells: Mapping[int, Any]) -> None:
    """The rule of `correct`, for a column's changed cells."""
    maker = base.info.maker(name)
    doubts = {row: doubt for row, value in cells.items() if (doubt := objection(maker, name, value))}
    for row in (row for row in doubts if is_misspelt_choice(maker, cells[row])):
        way_out = "Nothing was written. If the value is meant, set it with correct(strict=False)."
        raise DoubtfulValueError(f"row {shorten(key_at(key, row))}: {doubts[row]} {way_out}")
    if doubts:
        warn(f"{next(iter(doubts.values()))} {counted(len(doubts), 'such cell')} set all the same.")


def _write_columns(instance: InstanceBuilder, columns: Mapping[str, Column], key: Sequence[Column]) -> None:
    """A written cell that is as it was in the base keeps its correction."""
    instance.set_columns(columns)
    if (base := instance.base) is None or not key or base.info.primary_key != instance.info.primary_key:
        return
    marked = [name for name in columns if name in base.info.columns and base.column_info(name).marks]
    standing = {each.id for each in standing_corrections(base.layout, base.table)} if marked else set()
    for name in marked:
        if marks := {row: mark for row, mark in base.marks(name) if mark.note in standing}:
            then = np.array(list(marks), np.int64)
            now = find_rows(key, [each.take(then) for each in base.key()])
            before, after = base.stored(name).values(then), columns[name].values(now)
            cells = zip(now.tolist(), marks.values(), before, after, strict=True)
            kept = {row: mark for row, mark, old, new in cells if row >= 0 and _is_same(old, new)}
            instance.set_cells(name, {}, kept)


def _by_hand(base: Instance, frame: Frame, rows: Rows) -> list[str]:
    kept = rows[rows >= 0]
    counts = {"added": len(rows) - len(kept), "dropped": base.info.rows - len(kept)}
    changes = [f"{counted(count, 'row')} {verb}" for verb, count in counts.items() if count]
    if (np.diff(kept) < 0).any():
        changes.append("rows reordered")
    changes += [f'column "{name}" added' for name in frame.columns if name not in base.info.columns]
    return changes + [f'column "{name}" dropped' for name in base.info.columns if name not in frame.columns]


def _is_same(stored: Any, given: Any) -> bool:
    """Equal, or changed only as a trip through pandas or a CSV file changes a value."""
    if type(stored) is float and stored != stored and given is None:
        return True
    if type(stored) is str and type(given) in (int, float, bool):
        return stored == str(given)
    return (type(stored) is int and same_number(stored, given)) or same_cell(stored, given)
