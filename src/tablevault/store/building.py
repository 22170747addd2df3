"""The one way to make an instance: fill in its columns and files, stage it in a work folder, and commit."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.store import descriptions, disk, names, parts, system, tables
from tablevault.store.arrivals import arrivals_at
from tablevault.store.artifacts import StagedArtifacts, place_own_artifacts, stage_artifacts
from tablevault.store.calls import Origins, read_origins, with_origins
from tablevault.store.column_writer import ColumnWriter, RowOrder, patched, taken
from tablevault.store.columns import StoredColumn
from tablevault.store.instances import Attachment, Instance, archived_files, attachments
from tablevault.store.layout import DESCRIPTION
from tablevault.store.marks import Fact, Mark
from tablevault.store.notes import Note
from tablevault.store.parquet import put_rows, read_rows_table
from tablevault.store.records import BuilderInfo, ColumnInfo, Edge, InstanceInfo, OperationInfo, TableInfo
from tablevault.store.store import Transaction
from tablevault.store.workspace import Workspace
from tablevault.values.column import AnyColumn, Column, Rows
from tablevault.values.keys import find_rows
from tablevault.values.records import Mutable


class Made(Mutable):
    """What one builder made."""

    columns: dict[str, Column | StoredColumn]
    """In memory, or among the operation's objects already."""
    origins: Origins
    edges: list[Edge] = []
    marks: dict[str, dict[int, Mark]] = {}
    facts: dict[str, Any] = {}
    """More fields of its `BuilderInfo`."""
    repeatable: bool = True
    """The same inputs would give the same cells, with no call."""
    is_whole: bool = False
    """One call gave all its cells."""


class InstanceBuilder:
    """An instance in the making. All that `info` names lies among the workspace's objects."""

    def __init__(self, workspace: Workspace, info: InstanceInfo, base: Instance | None = None) -> None:
        """`base` is an instance of the same table, whose parts and artifact folder this one may share."""
        self.workspace, self.objects, self.info, self.base = workspace, workspace.objects, info, base
        self.folder: Path | None = None
        """Where it is laid out, once it is staged."""
        self._key: dict[tuple[str, str], StoredColumn] = {}
        self._used: set[str] = set()
        self._artifacts = StagedArtifacts()

    @classmethod
    def copy_of(cls, workspace: Workspace, base: Instance) -> Self:
        """One that starts with all the cells and files of `base`."""
        base.require_linked(workspace.objects, base.info)
        return cls(workspace, base.info, base)

    def update(self, **facts: Any) -> None:
        self.info = self.info.but(**facts)

    def note(self, note: Note) -> None:
        self.info = self.info.with_notes([*self.info.typed_notes, note])

    def stored(self, name: str) -> StoredColumn:
        """Only the key stays open, so that what other columns hold in memory goes with their readers."""
        info = self.info.columns[name]
        if name not in self.info.primary_key:
            return self.workspace.column(info, placed=True)
        if (place := (name, info.checksum)) not in self._key:
            self._key[place] = self.workspace.column(info, placed=True)
        return self._key[place]

    def writer(self, name: str, key: Mapping[str, AnyColumn] | None = None, length: int = 0) -> ColumnWriter:
        """For one of its columns. While the rows are being made, give their `key` and `length`."""
        if key is None:
            key, length = {each: self.stored(each) for each in self.info.primary_key}, self.info.rows
        like = self.base.lend(self.objects, name) if self.base else None
        moved = partial(_moved, self.base, key, length)
        return ColumnWriter(self.objects, name, like, moved=moved, is_key=name in key)

    def put(
        self, name: str, slices: Iterable[Column], key: Mapping[str, AnyColumn] | None = None, length: int = 0
    ) -> StoredColumn:
        """Store cells that are to become a column."""
        with self.writer(name, key, length) as writer:
            for cells in slices:
                writer.add(cells)
            return writer.finish()

    def set_columns(self, columns: Mapping[str, Column | StoredColumn], builder: str | None = None) -> None:
        """Add or replace columns. The key's come together, after `rows` and `primary_key` are set."""
        names, infos = self.info.primary_key, {}
        key = {name: columns[name] for name in names} if columns.keys() >= set(names) else None
        for name, cells in columns.items():
            stored = cells if isinstance(cells, StoredColumn) else self.put(name, [cells], key, len(cells))
            infos[name] = stored.info.but(name=name, builder=builder, folder="", former_names=())
        self.update(schema=tuple({**self.info.columns, **infos}.values()))

    def set_cells(self, name: str, cells: Mapping[int, Any], facts: Mapping[int, Fact | None]) -> None:
        """Set some cells of a column, and set or remove some marks."""
        if cells or facts:
            column = self.workspace.column(self.info.columns[name])
            self.replace_column(patched(self.objects, column, cells, facts).info)

    def replace_column(self, column: ColumnInfo) -> None:
        """Give a column other files. Its builder would no longer make it, so that loses its signature."""
        before = self.info.columns[column.name]
        column = column.but(builder=before.builder, folder=before.folder, former_names=before.former_names)
        if column != before:
            self.update(schema=tuple({**self.info.columns, column.name: column}.values()))
            self.info = self.info.with_builder(column.builder, signature=None)

    def keep_columns(self, names: Sequence[str]) -> None:
        """Only these, in this order."""
        for builder in self.info.builders:
            if not set(builder.columns) <= set(names):
                self.info = self.info.with_builder(builder.name, signature=None)
        self.update(schema=tuple(self.info.columns[name] for name in names))

    def add(self, builder: BuilderInfo, made: Made) -> None:
        """Add a builder, with what it made."""
        self.set_columns(made.columns, builder.name)
        for name, marks in made.marks.items():
            self.set_cells(name, {}, marks)
        builder = builder.but(columns=tuple(made.columns), **made.facts)
        self._add(with_origins(self.objects, builder, made.origins), made.edges)

    def carry(self, before: BuilderInfo, facts: Mapping[str, Any], edges: Iterable[Edge]) -> bool:
        """Add a builder of `base`, with its columns and files, under new `facts`. False if one is damaged."""
        assert self.base is not None
        part, builder = self.base.info.part(before.columns, before), before.but(**facts)
        if not self.base.link_into(self.objects, part):
            return False
        if builder.index:
            sources = tuple(each.but(builder=builder.name) for each in part.sources)
            self.update(rows=part.rows, primary_key=part.primary_key, arrivals=part.arrivals, sources=sources)
        self.update(schema=(*self.info.schema, *(each.but(builder=builder.name) for each in part.schema)))
        self._add(builder, edges)
        for file in attachments(part.but(schema=(), builders=(), arrivals=msgspec.UNSET)):
            if file.kind.form != "text":
                self.attach(file.folder, builder.name, file.checksum)
        return True

    def _add(self, builder: BuilderInfo, edges: Iterable[Edge]) -> None:
        distinct = {repr(edge): edge for edge in edges}.values()
        self.update(builders=(*self.info.builders, builder), lineage=(*self.info.lineage, *distinct))

    def attach(self, folder: str, owner: str, checksum: str | None) -> None:
        """Give it a file of one of the `KINDS` that belongs to no column, or with None take that away."""
        file = Attachment(folder, owner, checksum or "", owner)
        if file.kind.field is not None:
            self.info = self.info.with_builder(owner, **{file.kind.field: checksum or None})
            return
        start = f"{folder}/{owner}."
        others = {path: sum_ for path, sum_ in self.info.checksums.items() if not path.startswith(start)}
        self.update(checksums=others | ({file.path(self.objects.find): checksum} if checksum else {}))

    def attach_texts(self, builders: Mapping[str, str], modules: Mapping[str, str]) -> None:
        for folder, texts in (("builders", builders), ("code", modules)):
            for name, text in texts.items():
                self.attach(folder, name, self.objects.put_bytes(text.encode()))

    def take_rows(self, rows: Rows, other: "InstanceBuilder | None" = None) -> None:
        """Keep these rows, in this order, in every column and in every file that follows the rows.

        -1 gives an empty row. Positions past its own rows are those of `other`, which must have the same
        builders, in the same order, or else this must have none.
        """
        before, objects, order = self.info, self.objects, RowOrder(rows, self.info.rows)
        theirs = other.info if other else before.part(())
        twins = {own.name: twin for own, twin in zip(before.builders, theirs.builders, strict=False)}
        schema = tuple(self._taken(each, order, theirs.columns.get(each.name)) for each in before.schema)
        for builder in before.builders:
            self.take_origins(builder.name, order, twins.get(builder.name), theirs.rows)
        self.update(rows=len(rows), schema=schema)
        if before.arrivals:
            self.update(arrivals=arrivals_at(objects, before.arrivals, order, theirs.arrivals or None))
        names = {twin.name: name for name, twin in twins.items()}
        others = {(each.folder, names.get(each.owner, each.owner)): each for each in attachments(theirs)}
        for file in attachments(before):
            if file.kind.form == "rows":
                self.take_entries(file, order, others.get((file.folder, file.owner)))
            elif file.kind.rows == "goes":
                self.attach(file.folder, file.owner, None)

    def _taken(self, column: ColumnInfo, order: RowOrder, other: ColumnInfo | None) -> ColumnInfo:
        """Instances share columns, so an operation that takes the same rows of many does the work once."""
        is_key, workspace = column.name in self.info.primary_key, self.workspace
        work = (*parts.own_files(column), other and (*parts.own_files(other),), is_key, order.identity)
        if work not in workspace.taken:
            own, more = workspace.column(column), workspace.column(other) if other else None
            workspace.taken[work] = taken(self.objects, own, order, more, is_key=is_key).info
        same = ("name", "builder", "folder", "former_names")
        return workspace.taken[work].but(**{name: getattr(column, name) for name in same})

    def _origins(self, builder: BuilderInfo, length: int) -> Origins:
        return read_origins(builder.calls, self.objects.find) if builder.calls else Origins.none(length)

    def take_origins(
        self, name: str, order: RowOrder, twin: BuilderInfo | None = None, length: int = 0
    ) -> None:
        """Give each row of a builder the call of another of its rows, or none.

        `twin` made the `length` rows that follow its own. As with columns, the work is done once.
        """
        if (builder := self.info.builder(name)) is None:
            return
        work, done = (builder.calls, twin and twin.calls, order.identity), self.workspace.origins_taken
        if work not in done:
            origins = self._origins(builder, order.length)
            origins = origins.followed_by(self._origins(twin, length)) if twin else origins
            done[work] = with_origins(self.objects, builder, origins.take(order.rows))
        files = {each: getattr(done[work], each) for each in ("calls", "segments", "more_segments")}
        self.info = self.info.with_builder(name, signature=None, **files)

    def take_entries(self, file: Attachment, order: RowOrder, other: Attachment | None = None) -> None:
        """Of a table with an entry for each row. One that is out of line with the rows is dropped."""
        tables = [read_rows_table(each.checksum, self.objects.find) for each in (file, other) if each]
        both, rows = pa.concat_tables(tables, promote_options="permissive"), order.rows
        entries = both.take(pa.array(rows, mask=(rows < 0) | (rows >= len(both))))
        is_aligned = len(tables[0]) == order.length
        self.attach(file.folder, file.owner, put_rows(self.objects, entries) if is_aligned else None)

    def stage(self, *, is_planned: bool = False, is_revision: bool = False) -> Path:
        """Lay it out, durably. A revision of `base` keeps that one's places for its artifacts."""
        objects, files = self.objects, list(attachments(self.info))
        checksums = dict(sorted((each.path(objects.find), each.checksum) for each in files))
        (folder := self.workspace.scratch()).mkdir()
        self.workspace.place(checksums, folder)
        self.update(checksums=checksums)
        if is_revision:
            place_own_artifacts(self.workspace, self.info, folder)
        else:
            staged = stage_artifacts(self.workspace, self.info, folder, self.base, is_planned=is_planned)
            self.info, self._artifacts = staged
        objects.sync()
        system.sync([folder.parent, *disk.folders_of(folder)])
        listed = (checksum for each in files for checksum in each.listed(objects.find))
        used = {*checksums.values(), *listed, *self._artifacts.checksums}
        self._used = {each for each in used if os.path.exists(objects.path(each))}
        self.folder = folder
        return folder

    def commit(self, transaction: Transaction, operation: OperationInfo) -> str:
        """Add it to its table, once it is staged. Gives its id."""
        table = transaction.catalog.table(self.info.table_id)
        assert table is not None  # the operation's lock keeps it
        facts = {"author": operation.author, "operation": operation.id, "created": names.now()}
        self.update(id=names.new_id(self.info.version), table=table.name, **facts)
        if not (table.been_current or table.has_one_instance or self.info.is_rejected):
            current = tables.current_version(transaction.catalog, table) or self.info.version
            tables.save(transaction, self.workspace, tables.with_current(transaction.catalog, table, current))
        self.enter(transaction, table)
        if table.has_one_instance and not self.info.is_rejected:
            tables.save(transaction, self.workspace, table.but(retired=self.info.sequence - 1))
        return self.info.id

    def enter(self, transaction: Transaction, table: TableInfo) -> None:
        """As `commit`, for one that has its id and its author."""
        self.update(sequence=transaction.catalog.last_sequence() + 1)
        self._publish(transaction, transaction.layout.instance(table, self.info.id))
        self._artifacts.commit(transaction, table)
        transaction.catalog.add_instance(self.info)

    def revise(self, transaction: Transaction) -> None:
        """Put it in the place of `base`. Unless it is staged, only the description changes."""
        assert self.base is not None
        transaction.catalog.revise_instance(self.info)
        if self.folder:
            transaction.move(self.base.folder, self.workspace.scratch())
            self._publish(transaction, self.base.folder)
        else:
            transaction.replace(describe(self.workspace.scratch(), self.info), self.base.folder / DESCRIPTION)

    def _publish(self, transaction: Transaction, target: Path) -> None:
        assert self.folder is not None
        describe(self.folder / DESCRIPTION, self.info)
        self.objects.publish(self._used)
        transaction.move(self.folder, target)


def describe(path: Path, info: InstanceInfo) -> Path:
    disk.write(path, descriptions.dump(info))
    disk.seal(path)
    return path


def stage_remains(workspace: Workspace, info: InstanceInfo) -> Path:
    """What the archive keeps of an instance whose folder is lost, from the catalog and the objects."""
    kept = {name: sum_ for name, sum_ in archived_files(info).items() if workspace.objects.adopt(sum_)}
    (folder := workspace.scratch()).mkdir()
    workspace.place(kept, folder)
    describe(folder / DESCRIPTION, info)
    system.sync([folder.parent, *disk.folders_of(folder)])
    return folder


def _moved(previous: Instance | None, key: Mapping[str, AnyColumn], length: int, rows: Rows) -> Rows:
    """Where rows of `previous` are in a table of this key and length. With no key: from either end."""
    assert previous is not None
    if not key or tuple(key) != previous.info.primary_key:
        return np.concatenate([rows, rows + length - previous.info.rows])
    with suppress(*disk.DAMAGE):
        now, then = list(key.values()), previous.stored_key()
        pairs = zip(now, then, strict=True)
        if rows.max() < length and all(a.identity(rows) == b.identity(rows) for a, b in pairs):
            return rows
        return find_rows(now, [column.take(rows) for column in then]) if length else rows
    return rows
