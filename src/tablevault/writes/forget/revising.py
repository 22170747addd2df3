"""Carry out a plan: revise each instance and record that it alters, in one transaction."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, reduce
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.provenance.row_maps import query_edge
from tablevault.store import calls, descriptions, log, packing, records, system, tables
from tablevault.store.arrivals import put_deliveries, read_deliveries
from tablevault.store.building import InstanceBuilder
from tablevault.store.column_writer import RowOrder, patched, put_slices, taken
from tablevault.store.columns import StoredColumn
from tablevault.store.corrections import chained, correction_files, encode_corrections, read_corrections
from tablevault.store.erase import FORGOTTEN, blanked
from tablevault.store.instances import Instance, attachments
from tablevault.store.layout import DESCRIPTION, DRAFT_PREFIX
from tablevault.store.lookup import all_instances
from tablevault.store.marks import Fact, Mark
from tablevault.store.objects import Objects
from tablevault.store.parquet import put_rows, read_rows_table, readable
from tablevault.store.parts import Patch, own_files, put_part
from tablevault.store.tombstones import Tombstone, files_when_applied, key_part
from tablevault.store.workspace import Workspace
from tablevault.values import slices
from tablevault.values.column import Rows, positions
from tablevault.values.dtypes import categories, without_categories
from tablevault.values.lazy import pc, pq
from tablevault.values.plain import Failure, FailureKind
from tablevault.writes.forget.losses import Losses, digests, union
from tablevault.writes.forget.plan import ForgetPlan
from tablevault.writes.protocol import Operation

_ERASED_CELL = Failure(
    "erased, as it was made from a forgotten row; refresh makes it again", FailureKind.NOT_MADE
)
_UNQUOTED = "it reads a cell that was erased by forget; refresh makes it again"


def erase(operation: Operation, plan: ForgetPlan, applied: Sequence[Tombstone], summary: str) -> None:
    """The caller blocks other commits. Files that are then unused go as the operation is released."""
    workspace, layout, catalog = operation.workspace, operation.store.layout, operation.store.catalog
    revisions, segments = list(_Reviser(plan, workspace).revisions()), []
    for loss in plan.segments:
        path, staged = layout.segment(loss.info.id), workspace.scratch()
        masks = {name: loss.erased | loss.trimmed.get(name, False) for name in calls.CONTENT}
        segments.append((staged, calls.write_segment(staged, loss.info, blanked(path, masks)) or loss.info))
    contents: dict[Path, bytes] = {}
    kept_tables = [_kept_table(plan, each, contents) for each in catalog.tables(deleted_too=True)]
    contents |= files_when_applied(layout, applied)
    files = {target: workspace.stage(data) for target, data in contents.items()}
    staged_log, head, is_chained_anew = _stage_log(plan, workspace)
    notes = ["the log was chained anew, with its free text outside the hashes"] if is_chained_anew else []
    with operation.commit(notes=(summary, *notes)) as transaction:
        transaction.replace_log(staged_log, head)
        for staged, info in segments:
            transaction.replace(staged, layout.segment(info.id))
            catalog.put_segment(info)
        for target, staged in files.items():
            transaction.replace(staged, target)
        for revision in revisions:
            revision.revise(transaction)
        for table in kept_tables:
            if table != catalog.table(table.id):
                tables.save(transaction, workspace, table)
        for each in catalog.operations():
            if (kept := plan.operation(each)) != each:
                catalog.put_operation(kept)
        # A batch would bring the rows' answers back, and a classifier has them.
        for table_id in plan.tables if plan.losses.scope.only is None else ():
            for path in layout.unfinished_work(table_id):
                transaction.replace(path, workspace.scratch())
        catalog.add_erasure(*FORGOTTEN)


def _kept_table(plan: ForgetPlan, table: records.TableInfo, contents: dict[Path, bytes]) -> records.TableInfo:
    """`contents` gains those of its files of corrections and descriptions of drafts that change."""
    layout, files = plan.losses.store.layout, correction_files(plan.losses.store.layout, table)
    for path, data in files.items():
        before = read_corrections(path, data)
        if (after := list(map(plan.correction, before))) != before:
            contents[path] = files[path] = encode_corrections(after)
    if not contents.keys().isdisjoint(files):
        table = table.but(corrections_checksum=reduce(chained, files.values(), ""))
    drafts = filter(tables.is_draft, layout.table(table).glob(f"{DRAFT_PREFIX}*/"))
    for folder in (*drafts, *(layout.archive / table.id).glob("drafts/*/")):
        if (path := folder / DESCRIPTION).is_file():
            draft = descriptions.load(path, records.DraftInfo)
            if (text := plan.text(draft.description, table.id, draft.operation)) != draft.description:
                contents[path] = descriptions.dump(draft.but(description=text))
    return table.but(description=plan.text(table.description, table.id, table.operation))


def _stage_log(plan: ForgetPlan, workspace: Workspace) -> tuple[Path, str, bool]:
    """Gives the file, the hash of its last line, and whether it was chained anew.

    Only lines of format 1 change their hashes, and those after them. A break in the chain stays one.
    """
    hashes: dict[str, str] = {}
    with open(workspace.layout.log, "rb") as old, open(path := workspace.scratch(), "wb") as new:
        for line in old:
            entry, stated = log.parse(line)
            if entry is None:
                is_quote = plan.quotes.has_text(line.decode(errors="replace"))
                new.write(log.damaged_line(stated) if is_quote else line)
                continue
            previous = hashes.get(entry.previous, entry.previous)
            kept = entry.but(operation=plan.operation(entry.operation), previous=previous)
            if entry.text_hash and kept == entry:
                new.write(line)
                continue
            text, digest = log.line_of(kept if previous == entry.previous else kept.but(text_hash=""))
            if digest != stated:
                hashes[stated] = digest
            new.write(text.encode())
    system.sync([path, path.parent])
    head = plan.losses.store.catalog.fact("log_head", "")
    return path, hashes.get(head, head), bool(hashes)


class _Scrubber:
    """Takes what is left of the rows out of columns. Instances share those, so each is worked out once."""

    def __init__(self, plan: ForgetPlan, objects: Objects) -> None:
        self._plan, self._objects = plan, objects
        self._done: dict[tuple[str, ...], records.ColumnInfo] = {}
        self._hint = cache(self._read_hint)

    def scrubbed(self, info: records.ColumnInfo, *, is_key: bool) -> records.ColumnInfo:
        if (files := tuple(own_files(info))) not in self._done:
            column = StoredColumn(info, self._objects.find)
            if unused := self._unused_categories(column):
                hint = without_categories(column.blank.pandas, lambda each: key_part(each) in unused)
                cells = (each.but(pandas=hint) for each in chain([column.blank], column.slices()))
                marks = {row: fact for row, fact in column.marks.all().items() if isinstance(fact, Mark)}
                column = put_slices(self._objects, info.name, cells, marks=marks, is_key=is_key)
            self._done[files] = self._without_dead_patches(column)
        return self._done[files].but(name=info.name)

    def marks_changed(self, facts: Mapping[int, Fact]) -> dict[int, Fact | None]:
        """Those that quote a lost row, or name a lost correction."""
        changes: dict[int, Fact | None] = {}
        for row, fact in facts.items():
            if isinstance(fact, Mark):
                changes |= {row: None} if fact.note in self._plan.corrections else {}
            elif fact.is_inherited and self._plan.quotes.in_error(fact.cause):
                changes[row] = Failure(_UNQUOTED, fact.kind)
        return changes

    def arrivals(self, arrivals: records.Arrivals, table_id: str) -> records.Arrivals:
        """Without the paths and queries that quote a lost row."""
        info = arrivals.deliveries
        if (place := (info.checksum, table_id)) not in self._done:
            before = read_deliveries(arrivals, self._objects.find)
            after = [each.without(lambda text: self._plan.text(text, table_id) != text) for each in before]
            self._done[place] = put_deliveries(self._objects, after) if after != before else info
        return arrivals.but(deliveries=self._done[place])

    def _read_hint(self, checksum: str) -> str:
        with readable(path := self._objects.find(checksum)):
            return str((pq.read_schema(path).field(0).metadata or {}).get(b"tablevault.pandas", b"").decode())

    def _unused_categories(self, column: StoredColumn) -> set[str]:
        """The lost values that its list, or any of its files, still names as a category."""
        hints = {column.blank.pandas}
        if column.info.parts:
            hints |= {self._hint(part.file) for part in column.listing.pieces}
        named = {key_part(each) for hint in hints for each in categories(hint)}
        unused = {text for text in named if self._plan.quotes.has_value(text)}
        for rows in column.batches(positions(len(column))) if unused else ():
            unused.difference_update(map(key_part, column.values(rows)))
        return unused

    def _without_dead_patches(self, column: StoredColumn) -> records.ColumnInfo:
        """A patch's file may still have the cells of rows that it no longer counts for."""
        if not column.info.parts or all(min(each.rows) >= 0 for each in column.listing.patches):
            return column.info

        def live(patch: Patch) -> Patch:
            if len(rows := [row for row in patch.rows if row >= 0]) == len(patch.rows):
                return patch
            cells = column.take(np.array(rows, np.int64))
            size = int(slices.cell_sizes(cells).sum())
            return Patch(put_part(self._objects, column.listing.field, cells, size), tuple(rows))

        listing = column.listing.but(patches=tuple(map(live, column.listing.patches)))
        return packing.with_listing(self._objects, column.info, listing, is_plain=False)


class _Reviser:
    def __init__(self, plan: ForgetPlan, workspace: Workspace) -> None:
        self._plan, self._losses, self._workspace = plan, plan.losses, workspace
        self._scrubber = _Scrubber(plan, workspace.objects)
        self._revised: dict[str, InstanceBuilder] = {}

    def revisions(self) -> Iterator[InstanceBuilder]:
        for name in self._losses.of:  # each after its origin
            self._revised[name] = self._without_loss(self._losses.live[name])
        plan, borrowed = self._plan, {each.info.id for each in self._losses.scope.borrowed}
        for instance in all_instances(self._losses.store):
            if (before := instance.info).id in borrowed:
                continue
            new = self._revised.get(before.id) or InstanceBuilder(self._workspace, before, instance)
            if before.id in self._revised:
                new.update(lineage=tuple(self._followed(before, edge) for edge in before.lineage))
            lost = plan.lost_settings(before)
            for builder in (each for each in before.builders if each.name in lost):
                kept = {name: v for name, v in builder.settings.items() if name not in lost[builder.name]}
                new.info = new.info.with_builder(builder.name, settings=kept)
            if (info := _without_quotes(plan, new.info)) != before:
                new.info = info.but(revision=(before.revision or 0) + 1)
                if list(attachments(info)) != list(attachments(before)):
                    new.stage(is_revision=True)
                yield new

    def _without_loss(self, instance: Instance) -> InstanceBuilder:
        losses, scrubber, info = self._losses, self._scrubber, instance.info
        loss, new = losses.of[info.id], InstanceBuilder.copy_of(self._workspace, instance)
        ready = dict(self._from_origin(instance)) if info.edited and info.origin in self._revised else {}
        new.update(schema=tuple(each for each in info.schema if each.name not in ready))
        for name in new.info.columns:
            new.set_cells(name, {}, scrubber.marks_changed(instance.stored(name).marks.all()))
            if len(rows := np.setdiff1d(loss.with_spared([name]), loss.dropped)):
                _erase_cells(new, name, rows, np.setdiff1d(rows, loss.at([name])))
        for file in (each for each in attachments(new.info) if each.kind.has_data):
            columns = builder.columns if (builder := info.builder(file.owner)) else info.columns
            if file.kind.form == "rows":
                if len(erased := loss.failed(columns)):
                    new.take_entries(file, _all_but(erased, info.rows))
            elif file.kind.rows != "follows" and (len(loss.at(columns)) or loss.predicted.keys() & columns):
                new.attach(file.folder, file.owner, None)
        for builder in (each for each in info.builders if not each.index):
            if len(rows := np.setdiff1d(loss.with_spared(builder.columns), loss.dropped)):
                new.take_origins(builder.name, _all_but(rows, info.rows))
        if (index := info.index) and index.trace and index.source_rows:
            _renumber_sources(losses, new, index, index.trace)
        loss.unsettled |= any(losses.shifted(info, edge) for edge in info.lineage)
        if len(loss.dropped):
            new.take_rows(np.delete(positions(info.rows), loss.dropped))
        if arrivals := new.info.arrivals:
            new.update(arrivals=scrubber.arrivals(arrivals, info.table_id))
        for column in new.info.schema:
            new.replace_column(scrubber.scrubbed(column, is_key=column.name in info.primary_key))
        new.update(schema=tuple(ready.get(name) or new.info.columns[name] for name in info.columns))
        if new.info != info or loss.unsettled:
            builders = tuple(each.but(signature=None, blocks=None) for each in new.info.builders)
            is_unsettled = info.unsettled or (loss.unsettled and bool(builders))
            new.update(builders=builders, unsettled=is_unsettled or msgspec.UNSET)
        return new

    def _from_origin(self, edit: Instance) -> Iterator[tuple[str, records.ColumnInfo]]:
        """An edit's columns, made by editing its revised origin again, which costs only what it changed."""
        info, revised = edit.info, self._revised[edit.info.origin or ""]
        origin, loss = self._losses.live[revised.info.id], self._losses.of[info.id]
        then = self._losses.of[origin.info.id]
        has_same_rows = info.by_hand == origin.info.by_hand and digests(edit) == digests(origin)
        if not (has_same_rows and np.array_equal(loss.dropped, then.dropped)):
            return
        for name, own in info.columns.items():
            old = origin.info.columns.get(name)
            if old is None or own.encoding != "plain" or (own.type, own.builder) != (old.type, old.builder):
                continue
            column, lost, result = edit.stored(name), loss.at([name]), revised.info.columns[name]
            remarked = column.marks.differing(origin.stored(name).marks)
            rows = union([remarked, np.setxor1d(lost, then.at([name]))])
            if not len(rows) and own.digest != old.digest:
                continue
            if len(rows := np.setdiff1d(rows, loss.dropped)):
                is_lost, found = np.isin(rows, lost), column.marks.at(rows)
                places = (rows - np.searchsorted(loss.dropped, rows)).tolist()
                marks = found | self._scrubber.marks_changed(found)
                facts = {row: _ERASED_CELL if is_lost[at] else marks.get(at) for at, row in enumerate(places)}
                cells = dict(zip(places, column.values(np.where(is_lost, -1, rows)), strict=True))
                result = patched(revised.objects, revised.stored(name), cells, facts).info
            yield name, result.but(builder=own.builder, folder=own.folder, former_names=own.former_names)

    def _followed(self, reader: records.InstanceInfo, edge: records.Edge) -> records.Edge:
        losses, revised = self._losses, self._revised
        source = losses.live[reader.id] if edge.table == records.SELF else losses.source(reader, edge)
        if source is None and (shifted := losses.shifted(reader, edge)):
            now = revised.get(shifted.info.id, shifted).info.columns
            return edge.but(columns=edge.columns | {n: now[n].digest for n in edge.columns if n in now})
        if source is None or source.info.id not in revised:
            return edge
        return edge.following(source.info.columns, revised[source.info.id].info.columns)


def _erase_cells(new: InstanceBuilder, name: str, rows: Rows, spared: Rows) -> None:
    """A spared cell is written anew too, since the answer under its verdict may still lie in a part."""
    column = new.stored(name)
    verdicts = dict(zip(spared.tolist(), column.values(spared), strict=True))
    marks = {int(spared[at]): mark for at, mark in column.marks.at(spared).items()}
    new.replace_column(taken(new.objects, column, _all_but(rows, new.info.rows)).info)
    new.set_cells(name, verdicts, dict.fromkeys(rows.tolist(), _ERASED_CELL) | marks)


def _all_but(rows: Rows, count: int) -> RowOrder:
    """Every row in its place, with these left empty."""
    order = positions(count)
    order[rows] = -1
    return RowOrder(order, count)


def _renumber_sources(
    losses: Losses, new: InstanceBuilder, builder: records.BuilderInfo, trace: records.Trace
) -> None:
    reads = [*trace.conditions, *(read for each in trace.columns.values() for read in each)]
    edges = [(read.rows, query_edge(new.info, builder, read)) for read in reads]
    dropped = {name: losses.dropped(new.info, edge) for name, edge in edges}
    if any(losses.shifted(new.info, edge) for _, edge in edges):
        numbers = losses.of[new.info.id].source_rows
        is_known = numbers is not None and dropped.keys() - {None} == set(numbers.column_names)
        new.attach("sources", builder.name, put_rows(new.objects, numbers) if is_known else None)
    elif any(map(len, dropped.values())):
        numbers = read_rows_table(builder.source_rows or "", new.objects.find)
        columns = {n: _renumbered(numbers[n].combine_chunks(), dropped.get(n)) for n in numbers.column_names}
        new.attach("sources", builder.name, put_rows(new.objects, pa.table(columns)))


def _without_quotes(plan: ForgetPlan, info: records.InstanceInfo) -> records.InstanceInfo:
    table_id = info.table_id
    notes = [note.but(text=plan.text(note.text, table_id)) for note in info.typed_notes]
    return (info if tuple(notes) == info.typed_notes else info.with_notes(notes)).but(
        description=plan.text(info.description, table_id, info.operation),
        sources=tuple(e.but(query=e.query and plan.text(e.query, table_id)) for e in info.sources),
        by_hand=tuple(plan.text(each, table_id, is_error=True) for each in info.by_hand),
    )


def _renumbered(numbers: pa.Array, dropped: Rows | None) -> pa.Array:
    """Source rows, one or a list for each row, as they are numbered once some are dropped."""
    if dropped is None or not len(dropped):
        return numbers
    if pa.types.is_integer(numbers.type):
        rows = numbers.fill_null(-1).to_numpy()
        is_gone = (rows < 0) | np.isin(rows, dropped)
        return pa.array(rows - np.searchsorted(dropped, rows), numbers.type, mask=is_gone)
    rows = _renumbered(numbers.flatten(), dropped)
    owners = pc.list_parent_indices(numbers).filter(rows.is_valid()).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=len(numbers)))])
    return pa.LargeListArray.from_arrays(offsets, rows.drop_null()).cast(numbers.type)
