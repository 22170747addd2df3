"""Take incoming rows into a table: in place of its rows, or merged with them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain

import numpy as np

from tablevault.builders.functions.registry import BUILT_INS
from tablevault.engine.ingest import batches, upsert
from tablevault.engine.ingest.batches import Admitted, Gathered, admit, common_blank, lined_up, slices_of
from tablevault.engine.ingest.upsert import Columns, Mask, Merge, merged
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.errors import FormatError, advising, counted, warn
from tablevault.formats.decoding import encoding_note, encodings_used
from tablevault.formats.incoming import ARTIFACT_NAME, FILE_NAME, Batch, Incoming
from tablevault.provenance.computed import without_verdicts
from tablevault.store import arrivals
from tablevault.store.arrivals import Delivery, as_cells, earlier_numbers, hidden, put_deliveries
from tablevault.store.building import InstanceBuilder
from tablevault.store.column_writer import put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.disputes import settled
from tablevault.store.instances import Instance
from tablevault.store.objects import Objects
from tablevault.store.records import Arrivals, BuilderInfo, TableInfo
from tablevault.store.store import Store
from tablevault.store.tombstones import HashedKeys, forgotten_keys, forgotten_rows, left_out_text
from tablevault.values.column import Column, Rows, positions
from tablevault.values.dtypes import parse_dtype
from tablevault.values.keys import find_rows
from tablevault.values.plain import UnstorableError
from tablevault.values.records import Record
from tablevault.values.slices import Unread, has_type_of

_WORTH_A_WARNING = 10
"""A replace that removes most rows always says so in its summary. From so many, it warns as well."""


class IngestedRows(Record, frozen=True):
    """All the table's rows, among the operation's objects. No correction is applied yet."""

    columns: Mapping[str, StoredColumn]
    arrivals: Arrivals
    notes: tuple[str, ...] = ()
    is_same: bool = False
    """Rows were to join the table's, and it had them all."""

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values()), ()))


class Intake(Record, frozen=True, dict=True):
    """The table that rows are coming into. Its methods raise `UnstorableError` for rows that cannot."""

    store: Store
    instance: InstanceBuilder
    """It gets no column yet. The new ones share parts with its base."""
    table: TableInfo
    key: Sequence[str]
    dtypes: Mapping[str, str]
    operation: str

    @property
    def previous(self) -> Instance | None:
        return self.instance.base

    @property
    def objects(self) -> Objects:
        return self.instance.objects

    def take(self, incoming: Incoming) -> IngestedRows:
        previous = None if incoming.mode == "replace" else self.previous
        if incoming.mode != "replace" and incoming.batches:
            is_folder, query = incoming.batches[0].documents is not None, incoming.batches[0].query
            check_can_join(previous, self.key, incoming.mode, is_folder=is_folder, is_query=bool(query))
        admitted, encodings, new = [], list[str](), self._not_taken_before(incoming)
        given = previous.info.given_columns if previous and any(each.takes_as_text for each in new) else ()
        old = {name: previous.stored(name) for name in given} if previous else {}
        as_text = {name for name, column in old.items() if batches.has_text(column)}
        for batch in new:
            with encodings_used() as used:
                admitted.append(self._admit(batch, incoming, as_text))
            encodings += [encoding_note(batch.name, encoding) for encoding in used]
        if more := batches.text_columns(old, admitted):
            admitted = [self._admit(each, incoming, as_text | more) for each in new]
        admitted = [batches.with_documents(each, self.objects, self.previous) for each in admitted]
        last_wins = incoming.mode == "upsert"
        if previous:
            intake = self.but(dtypes={**dict.fromkeys(more & old.keys(), "text"), **self.dtypes})
            taken = intake._join(previous, admitted, last_wins)
        else:
            taken = self._replace(admitted, last_wins)
        why = "as its cells have no other type in common"
        notes = [f'column "{name}" is read as text, {why}' for name in sorted(more)]
        if not new and self._forgotten:  # files that were taken before may still have forgotten rows
            admitted = [self._admit(each, incoming, as_text) for each in incoming.batches]
        notes += [left_out_text(count)] if (count := sum(each.left_out for each in admitted)) else []
        kept = {name: dtype for name, dtype in self.dtypes.items() if not parse_dtype(dtype).is_artifact}
        return taken.but(arrivals=taken.arrivals.but(dtypes=kept), notes=(*taken.notes, *notes, *encodings))

    def _admit(self, batch: Batch, incoming: Incoming, as_text: Collection[str]) -> Admitted:
        if batch.takes_as_text:
            batch = batch.but(read=partial(batch.read, as_text=set(as_text) - self.dtypes.keys()))
        return admit(batch, self.key, self.dtypes, self.left_out, keeps_failed=incoming.keeps_failed)

    def left_out(self, columns: Mapping[str, Column | Unread]) -> Rows:
        """The incoming rows that were forgotten. Every row passes here before it is stored."""
        return forgotten_rows(self._forgotten, columns, self.key)

    @cached_property
    def _forgotten(self) -> list[HashedKeys]:
        return forgotten_keys(self.store, self.table)

    @cached_property
    def _deliveries(self) -> list[Delivery]:
        return arrivals.earlier_deliveries(self.store.catalog, self.previous) if self.previous else []

    def _delivery(self, batch: Batch) -> Delivery:
        made = Delivery(operation=self.operation, path=batch.path, checksum=batch.checksum, query=batch.query)
        made = made.but(folder=batch.documents is not None, options=dict(batch.options))
        return made.placed(self.store.layout, is_tracked=not self.key)

    def _not_taken_before(self, incoming: Incoming) -> Sequence[Batch]:
        """With no key, a file that comes again adds nothing, and another file with equal content does."""
        if incoming.mode == "replace" or (self.key and not incoming.only_new_files):
            return incoming.batches
        if self.key:
            last = {hidden(each.path): each.checksum for each in self._deliveries}
            return [e for e in incoming.batches if last.get(hidden(self._delivery(e).path)) != e.checksum]
        equal = defaultdict(list)
        for each in self._deliveries:
            equal[each.checksum].append(each)
        return [
            batch
            for batch in incoming.batches
            if not (batch.checksum and any(map(self._delivery(batch).is_same_file, equal[batch.checksum])))
        ]

    def _gather(self, admitted: Sequence[Admitted], old: Columns, last_wins: bool) -> Gathered:
        """With no `old` columns to join, these will be the table's, and share the previous one's parts."""
        batches.refuse_respelled(old, admitted, self.dtypes)
        is_alone, length = len(admitted) == 1 and not old, sum(each.length for each in admitted)

        def cells(name: str) -> Iterable[Column]:
            if is_alone:
                return slices_of(admitted[0].columns[name])
            return lined_up(name, common_blank(name, old.get(name), admitted), admitted)

        key = {name: Unread(length, partial(cells, name)).whole() for name in self.key if admitted}
        columns = {}
        for name in dict.fromkeys(name for each in admitted for name in each.columns):
            given = [key[name]] if name in key else cells(name)
            columns[name] = (
                put_slices(self.objects, name, given) if old else self.instance.put(name, given, key, length)
            )
        return Gathered(admitted, columns, list(key.values()), last_wins)

    def _replace(self, admitted: Sequence[Admitted], last_wins: bool) -> IngestedRows:
        new = self._gather(admitted, {}, last_wins)
        columns, numbers = dict(new.columns), new.batch_of
        if new.groups is not None:
            numbers = numbers[new.rows()]
            for name, column in columns.items():
                cells = map(column.take, column.batches(new.rows(name)))
                like = self.previous.lend(self.objects, name) if self.previous else None
                columns[name] = put_slices(self.objects, name, cells, like, is_key=name in self.key)
        deliveries, notes = [self._delivery(each.batch) for each in admitted], tuple[str, ...]()
        rows = earlier = None
        if self.previous and is_ingested(self.previous):
            with suppress(FormatError, FileNotFoundError):  # a replace is how a damaged table is mended
                then, notes = self._compare(self.previous, columns)
                deliveries, numbers, is_longer = self._with_earlier_arrivals(deliveries, numbers, then)
                rows, earlier = arrivals.lend_arrivals(self.previous, self.objects) or (None, None)
                earlier = earlier if is_longer else None
        numbered = put_slices(self.objects, "row", as_cells(numbers), rows)
        listed = put_deliveries(self.objects, deliveries[len(earlier or ()) :], earlier)
        return IngestedRows(columns, Arrivals(numbered.info, listed), notes)

    def _compare(self, previous: Instance, new: Columns) -> tuple[Rows, tuple[str, ...]]:
        """Where each row was in `previous`, if it is unchanged, else -1. And what the summary says."""
        old = {name: without_verdicts(self.objects, previous, name) for name in previous.info.given_columns}
        if self.key and tuple(self.key) == previous.info.primary_key:
            found = _find([old[name] for name in self.key], [new[name] for name in self.key])
        else:
            found = upsert.match_by_content(old, new)
        now = np.flatnonzero(found >= 0)
        changed = now[~upsert.same_rows(old, found[now], new, now)]
        found[changed], removed = -1, previous.info.rows - len(now)
        notes = _counts(len(found) - len(now), len(changed), removed)
        if 2 * removed > previous.info.rows:
            text = (
                f"this replaces most of the table: {removed:,} of its {counted(previous.info.rows, 'row')} "
                f'are left only in {previous.info.id}. To add rows, pass mode="append" or mode="upsert"'
            )
            notes = (*notes, text)
            if removed >= _WORTH_A_WARNING:
                warn(f'"{self.table.name}": {text}.', "mode")
        return found, notes

    def _with_earlier_arrivals(
        self, deliveries: list[Delivery], numbers: Rows, then: Rows
    ) -> tuple[list[Delivery], Rows, bool]:
        """An unchanged row that comes from the same file again keeps the operation that first brought it.

        Gives the deliveries, each row's number, and whether the earlier deliveries are among them.
        """
        assert self.previous is not None
        kinds = {each.source: at for at, each in enumerate(deliveries)}
        again = np.array([*(kinds.get(each.source, -1) for each in self._deliveries), -1])
        kept = np.flatnonzero(then >= 0) if again.max() >= 0 else positions(0)
        before = earlier_numbers(self.previous, then[kept])
        if not (is_same := again[before] == numbers[kept]).any():
            return deliveries, numbers, False
        is_new = np.ones(len(numbers), bool)
        is_new[kept[is_same]] = False
        used, places = np.unique(numbers[is_new], return_inverse=True)
        merged_numbers = np.empty(len(numbers), np.int64)
        merged_numbers[is_new], merged_numbers[~is_new] = len(self._deliveries) + places, before[is_same]
        return [*self._deliveries, *(deliveries[at] for at in used)], merged_numbers, True

    def _join(self, previous: Instance, admitted: Sequence[Admitted], last_wins: bool) -> IngestedRows:
        objects, count = self.objects, previous.info.rows
        old = {name: without_verdicts(objects, previous, name) for name in previous.info.given_columns}
        previous.require_linked(objects, previous.info.part(old))
        for name in self.dtypes.keys() & old.keys():
            old[name] = self._declared(name, old[name])
        if not self.key:
            admitted = [self._without_known_start(previous, old, each) for each in admitted]
        new = self._gather(admitted, old, last_wins)
        columns = dict(old)
        for name, column in new.columns.items():
            if not ((own := old.get(name)) and has_type_of(own.blank, column.blank)):
                cells = batches.in_type(name, own, column.blank, count)
                columns[name] = put_slices(objects, name, cells, is_key=name in self.key)
        rows = new.rows()
        found = np.full(len(rows), -1, np.int64)
        if self.key and len(rows) and count:
            found = find_rows([columns[name] for name in self.key], [each.take(rows) for each in new.key])
        is_changed, lacking = np.zeros(len(rows), bool), dict[str, int]()
        for name, column in columns.items():
            given = new.rows(name) if name in new.columns else np.full(len(rows), -1, np.int64)
            is_optional = any(name in each.given for each in admitted)
            if name in old and not is_optional and (blank := int(((found < 0) & (given < 0)).sum())):
                lacking[name] = blank
            differs = self._changed_cells(previous, name, column, found, new, given)
            merge, is_changed = Merge.of(count, found, given, differs), is_changed | differs
            source = new.columns.get(name) or put_slices(objects, name, [column.blank])
            columns[name] = merged(objects, column, source, merge, is_key=name in self.key)
        joined = self._joined_arrivals(previous, new, Merge.of(count, found, rows, is_changed))
        notes = _counts(int((found < 0).sum()), int(is_changed.sum()), 0)
        if last_wins and (disputed := columns[first := self.key[0]].info.count("disputed")):
            columns[first] = settled(objects, columns[first], found.tolist())
            if ended := disputed - columns[first].info.count("disputed"):
                notes += (f"{counted(ended, 'conflict')} settled",)
        notes += _column_notes([name for name in columns if name not in old], lacking)
        is_alike = [each.info.digest for each in old.values()] == [c.info.digest for c in columns.values()]
        return IngestedRows(columns, joined, notes, is_same=not notes and is_alike)

    def _declared(self, name: str, column: StoredColumn) -> StoredColumn:
        """A type that is declared holds for the table's earlier rows too."""
        dtype = {name: self.dtypes[name]}
        declared = with_dtypes({name: column.blank}, dtype)[name]
        if has_type_of(declared, column.blank) or dtype[name] == "category":
            return column
        table = Batch(lambda: {name: Unread(len(column), lambda: chain([column.blank], column.slices()))})
        # These rows are in the table already, so none is left out.
        cells = admit(table.but(path="the table"), [], dtype, lambda _: positions(0), keeps_failed=False)
        return put_slices(self.objects, name, slices_of(cells.columns[name]), is_key=name in self.key)

    def _changed_cells(
        self, previous: Instance, name: str, old: StoredColumn, found: Rows, new: Gathered, given: Rows
    ) -> Mask:
        """Which distinct rows give an earlier row another value. That is an error unless they may."""
        differs, pairs = np.zeros(len(found), bool), np.flatnonzero((found >= 0) & (given >= 0))
        if name in self.key or not len(pairs):
            return differs
        column = new.columns[name]
        fails, had_failed = np.isin(given, list(column.failed)), np.isin(found, list(old.failed))
        if new.last_wins:  # the earlier value would be stale
            differs[pairs] = (fails & ~had_failed)[pairs]
        pairs = pairs[~fails[pairs]]
        pairs = pairs[had_failed[pairs] | upsert.differing(old, found[pairs], column, given[pairs])]
        if name in previous.info.columns and previous.column_info(name).corrected:
            # The corrected value, read from the table and handed back, is no news either.
            pairs = pairs[upsert.differing(previous.stored(name), found[pairs], column, given[pairs])]
        if not new.last_wins and len(clashes := pairs[~had_failed[pairs]]):
            raise new.clash(int(given[clashes[0]]), name, "the table", len(clashes))
        differs[pairs] = True
        return differs

    def _without_known_start(self, previous: Instance, old: Columns, admitted: Admitted) -> Admitted:
        """With no key: a file that has grown, as a log does, starts with the rows that it last brought."""
        delivery = self._delivery(admitted.batch)
        same = [at for at, each in enumerate(self._deliveries) if delivery.has_place_of(each)]
        if not same or delivery.path in (None, "-"):
            return admitted
        numbers, new = earlier_numbers(previous, positions(previous.info.rows)), None
        counts = np.bincount(numbers + 1, minlength=len(self._deliveries) + 1)[1:][same]
        for first in np.flatnonzero((tails := np.cumsum(counts[::-1])[::-1]) <= admitted.length).tolist():
            if tails[first] and counts[first]:
                new = new or self._gather([admitted], old, False)
                head = np.flatnonzero(numbers == same[first])[:1]
                if not upsert.same_rows(old, head, new.columns, positions(1)).all():
                    continue
                then = np.flatnonzero(np.isin(numbers, same[first:]))
                if upsert.same_rows(old, then, new.columns, positions(len(then))).all():
                    return admitted.without(positions(len(then)))
        return admitted

    def _joined_arrivals(self, previous: Instance, new: Gathered, merge: Merge) -> Arrivals:
        objects = self.objects
        recorded = arrivals.recorded_arrivals(self.store.catalog, previous, objects)
        rows, earlier = (StoredColumn(each, objects.find) for each in recorded.columns)
        numbers = put_slices(objects, "row", as_cells(len(earlier) + new.batch_of))
        deliveries = put_deliveries(objects, [self._delivery(each.batch) for each in new.batches], earlier)
        return Arrivals(merged(objects, rows, numbers, merge).info, deliveries)


def _find(before: Sequence[StoredColumn], wanted: Sequence[StoredColumn]) -> Rows:
    if [each.info.digest for each in before] == [each.info.digest for each in wanted]:
        return positions(len(wanted[0]))
    if not len(wanted[0]) or not len(before[0]):
        return np.full(len(wanted[0]), -1, np.int64)
    return find_rows(before, [each.whole() for each in wanted])


def _column_notes(added: Sequence[str], lacking: Mapping[str, int]) -> tuple[str, ...]:
    """`lacking` has, for each of the table's columns, how many new rows came without it."""
    notes = [f"{counted(len(added), 'column')} added: {', '.join(added)}"] if added else []
    for count in dict.fromkeys(lacking.values()):
        names = ", ".join(name for name in lacking if lacking[name] == count)
        notes.append(f"null in {counted(count, 'new row')}, as the source has no such column: {names}")
    return tuple(notes)


def _counts(added: int, changed: int, removed: int) -> tuple[str, ...]:
    if not (added or changed or removed):
        return ()
    return (f"{counted(added, 'row')} added, {changed:,} changed, {removed:,} removed",)


def reads_files(builder: BuilderInfo) -> bool:
    code = builder.code
    built_in = BUILT_INS.get(code.module, {}).get(code.function) if code and code.built_in else None
    return bool(built_in and (built_in.path_argument or built_in.reads_documents))


def is_ingested(instance: Instance) -> bool:
    """Whether its rows came from outside, and not from a query or a function."""
    return all(reads_files(each) for each in instance.info.builders if each.index)


def check_can_join(
    previous: Instance | None, key: Sequence[str], mode: str, *, is_folder: bool, is_query: bool
) -> None:
    """Raise `UnstorableError` unless rows with this key can be appended or upserted."""
    if not key and (mode == "upsert" or is_query):
        message = f'mode="{mode}" needs a primary_key, to tell which rows the table has already'
        raise advising(UnstorableError(message), "primary_key")
    if previous is None:
        return
    info = previous.info
    if not is_ingested(previous):
        advice = "Add the rows to the table that it is built from, then refresh."
        raise UnstorableError(f"its rows are made by a builder, which would undo the {mode}. {advice}")
    has_shape = info.primary_key == (FILE_NAME,) and set(info.columns) == {FILE_NAME, ARTIFACT_NAME, "text"}
    has_documents = has_shape and list(map(reads_files, info.builders)) == [True, True]
    if is_folder != has_documents:
        kinds = ("rows of a table", "a folder of documents")
        why = f"it holds {kinds[has_documents]}, which {kinds[is_folder]} cannot join."
        raise UnstorableError(f"{why} Ingest into another table.")
    computed = [name for each in info.builders if not each.index for name in each.columns]
    if computed and not is_folder:
        why = "is computed, and an ingest would not compute it for the new rows"
        advice = "Keep the rows in a table of their own, and build the computed columns on that."
        raise UnstorableError(f'its column "{computed[0]}" {why}. {advice}')
    if tuple(key) != info.primary_key:
        has = f"the primary key ({', '.join(info.primary_key)})" if info.primary_key else "no primary key"
        advice = "Leave primary_key out, or ingest all the rows again with the new one."
        raise UnstorableError(f'it has {has}, which mode="{mode}" cannot change. {advice}')
