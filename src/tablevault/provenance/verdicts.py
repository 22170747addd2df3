"""Decide which corrections and confirmations apply to an instance, and lay them over its cells."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, product
from typing import Any, Self

import msgspec
import numpy as np

from tablevault.builders.references.resolve import Use
from tablevault.builders.references.resolved import Selection
from tablevault.builders.references.source import Source
from tablevault.builders.shape import Shape
from tablevault.errors import counted, warn
from tablevault.provenance.keys import as_executed, key_cells, key_texts, rows_with_keys
from tablevault.provenance.sources import InstanceCache, InstanceSource, instance_of, source_so_far
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.store.building import InstanceBuilder
from tablevault.store.catalog import Catalog
from tablevault.store.instances import Instance
from tablevault.store.lookup import current_instance
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.objects import Objects
from tablevault.store.records import SELF, BuilderInfo, Correction, InstanceInfo, Judged, Rename
from tablevault.store.store import Store
from tablevault.values import hashing, tagged
from tablevault.values.column import Rows
from tablevault.values.equality import same_cell
from tablevault.values.keys import find_rows
from tablevault.values.plain import Artifact, UnstorableError
from tablevault.values.records import Mutable

BY_HAND = "by hand"
"""No cell has this digest, so the correction of a row added by hand lapses once a builder yields that row."""

Case = tuple[Correction, int]
"""A verdict, and its row in the instance."""


def cell_digests(source: Source, column: str, rows: Rows) -> list[str | None]:
    """What a correction keeps of each cell. None for a row that is not there."""
    cells = source.cells(column)
    values = chain.from_iterable(map(cells.values, cells.batches(rows)))
    return [
        None if row < 0 else "failed" if row in cells.failed else hashing.digest(value)
        for row, value in zip(rows.tolist(), values, strict=True)
    ]


def placed(corrections: Sequence[Correction], columns: Collection[str], own: Source) -> list[Case]:
    """The corrections of these columns, each with its row. One whose row is gone waits for its return.

    After the key has changed type, `7` and `"7"` can both name a row. The later correction counts.
    """
    mine = [each for each in corrections if each.column in columns and each.column not in own.primary_key]
    if not mine or not own.primary_key:
        return []
    rows = rows_with_keys(own, [each.key for each in mine]).tolist()
    last = {(row, each.column): (each, row) for each, row in zip(mine, rows, strict=True) if row >= 0}
    return list(last.values())


class VerdictSources(Mutable):
    """The cells that the verdicts on one builder's columns are compared with."""

    own: Source
    """The instance that is being made, with no verdict laid over those columns."""
    is_given: bool = True
    """The columns came with the rows, and were not computed for them. The rest is for computed ones."""
    table_id: str = ""
    renames: Sequence[Rename] = ()
    uses: Sequence[Use] = ()
    """What the builder reads."""
    current: Callable[[str], list[Source]] = lambda table_id: []
    """The instance that readers get of a table, for a cell that the builder no longer reads."""
    selections: Callable[[Rows], Iterable[tuple[str, Selection]]] = lambda rows: ()
    """The groups of source rows that some rows' inputs read, each with its reference."""
    catalog: Catalog | None = None
    looked_at: dict[Use, None] = {}
    """The columns that were compared."""
    _primary_keys: dict[str, list[tuple[str, ...]]] = {}

    def digests(self, table_id: str, column: str, keys: Sequence[str]) -> Iterator[tuple[str, str | None]]:
        """Each key, with the digest of its cell in each column that stands for this one today."""
        used = dict.fromkeys(use.source for use in self.uses)
        read = [each for each in used if (found := instance_of(each)) and found.table.id == table_id]
        for source in [self.own, *read] if table_id == self.table_id else read or self.current(table_id):
            for name in self._names_today(source, column):
                rows = self.rows(source, keys)
                if growing := source.growing.get(name):
                    rows[rows >= len(growing.cells)] = -1
                yield from zip(keys, cell_digests(source, name, rows), strict=True)
                table = SELF if source is self.own else source.name
                self.looked_at[Use(f"<<{table}>>", source, (name,), False)] = None

    def rows(self, source: Source, keys: Sequence[str]) -> Rows:
        """Where a source has the rows that had these keys, even if its key is now other columns."""
        rows, found = rows_with_keys(source, keys), instance_of(source)
        if found and self.catalog and (rows < 0).any():
            if found.table.id not in self._primary_keys:  # this is asked for each verdict on a group
                self._primary_keys[found.table.id] = self.catalog.primary_keys(found.table.id)
            for names in self._primary_keys[found.table.id]:
                if names and names != found.info.primary_key and set(names) <= found.info.columns.keys():
                    earlier = find_rows([found.stored(each) for each in names], key_cells(keys, len(names)))
                    rows = np.where(rows < 0, earlier, rows)
        return rows

    def _names_today(self, source: Source, column: str) -> list[str]:
        """The columns of a source that have, or once had, this name.

        Nothing records a rename in ingested data. So if the name is gone from such a table, the columns that
        the builder now reads there stand in for it.
        """
        found = instance_of(source)
        renames = found.info.renames if found else self.renames
        names = [column, *(each.new for each in renames if each.old == column)]
        if (present := [name for name in names if name in source.names]) or not found:
            return present
        read = dict.fromkeys(name for use in self.uses if use.source is source for name in use.columns)
        return [name for name in read if name in found.info.given_columns]


def holds(cases: Sequence[Case], sources: VerdictSources) -> list[bool]:
    """Whether each verdict applies. Executions, ingests, merges and scores all ask here.

    One on a given cell applies while the value that it replaced is the same. One on a computed cell applies
    while every cell that it was based on is as it was.
    """
    if sources.is_given:
        cells = ((sources.own.finished(verdict.column).value(row), verdict) for verdict, row in cases)
        return [tagged.encode(now).decode() == verdict.replaced for now, verdict in cells]
    asked: dict[tuple[str, str], set[str]] = defaultdict(set)
    for cell in (cell for verdict, _ in cases for cell in verdict.judged):
        asked[cell.table_id, cell.column].add(cell.key)
    now: set[Judged] = set()
    for (table_id, column), keys in asked.items():
        digests = sources.digests(table_id, column, sorted(keys))
        now.update(Judged(table_id, key, column, digest) for key, digest in digests if digest)
    grown = set(_with_new_rows(cases, sources)) if cases else set()
    return [now.issuperset(verdict.judged) and at not in grown for at, (verdict, _) in enumerate(cases)]


def _with_new_rows(cases: Sequence[Case], sources: VerdictSources) -> Iterator[int]:
    """The places of the verdicts on a group that has since gained a row."""

    @cache
    def references(instance_id: str) -> set[str]:
        catalog = sources.catalog
        info = catalog and (catalog.instance(instance_id) or catalog.instance(instance_id, archived=True))
        return {edge.reference for edge in info.lineage} if info else set()

    for reference, selection in sources.selections(np.array([row for _, row in cases], np.int64)):
        source = instance_of(selection.source)
        ids = source.table.ids if source else (sources.table_id,)
        for at, (verdict, _) in enumerate(cases):
            members = set(selection.matches.rows(at).tolist())
            seen = [cell.key for cell in verdict.judged if cell.table_id in ids]
            had = set(sources.rows(selection.source, seen).tolist()) if seen else set()
            # A selection that the builder has gained since is more context, like another column.
            if members - had and (len(members & had) > 1 or reference in references(verdict.instance_id)):
                yield at


class Verdicts(Mutable):
    """For some columns: the values that verdicts set, and the marks that they leave."""

    cells: dict[str, dict[int, Any]] = msgspec.field(default_factory=lambda: defaultdict(dict))
    marks: dict[str, dict[int, Mark]] = msgspec.field(default_factory=lambda: defaultdict(dict))
    looked_at: dict[Use, None] = {}

    def check(
        self, cases: Sequence[Case], sources: VerdictSources, dtypes: Mapping[str, str], objects: Objects
    ) -> Self:
        """Add some verdicts. One whose value no longer fits its column lapses too."""
        for (verdict, row), applies in zip(cases, holds(cases, sources), strict=True):
            fits, value = _value(verdict, dtypes, objects)
            if applies and fits:
                self.cells[verdict.column][row] = value
            mark = Mark.of(verdict) if applies and fits else Mark("lapsed", verdict.id)
            self.marks[verdict.column][row] = mark
        self.looked_at |= sources.looked_at
        return self

    def fully_corrected_rows(self, columns: Sequence[str]) -> set[int]:
        """The rows that need no call, since a verdict stands in all their cells."""
        return set.intersection(*(set(self.cells[name]) for name in columns))

    @property
    def lapsed(self) -> int:
        return sum(not mark.kind.holds for column in self.marks.values() for mark in column.values())

    def summary(self) -> list[Any]:
        marks = ((name, row, mark) for name, each in self.marks.items() for row, mark in each.items())
        return sorted([name, row, mark.state, mark.note] for name, row, mark in marks)

    def lay_over(self, instance: InstanceBuilder) -> None:
        """A cell has one mark, so a lapsed verdict does not show on one that has another, such as failed."""
        for name, marks in self.marks.items():
            if not marks:
                continue
            column, rows, cells = instance.stored(name), list(marks), dict(self.cells[name])
            marked = {rows[at] for at in column.marks.at(np.array(rows, np.int64))}
            # A confirmed cell that is as it was stays untouched, so that the column is the very same.
            confirmed = [row for row in cells if marks[row].state == "confirmed" and row not in column.failed]
            for row, value in zip(confirmed, column.values(np.array(confirmed, np.int64)), strict=True):
                if same_cell(value, cells[row]):
                    del cells[row]
            shown = {row: mark for row, mark in marks.items() if mark.kind.holds or row not in marked}
            instance.set_cells(name, cells, shown)


def correct_given_cells(
    instance: InstanceBuilder, standing: Sequence[Correction], dtypes: Mapping[str, str]
) -> Verdicts:
    """Lay verdicts over an instance that has only the columns which came with its rows."""
    own = source_so_far(instance)
    cases = placed(standing, own.names, own)
    verdicts = Verdicts().check(cases, VerdictSources(own), dtypes, instance.objects)
    verdicts.lay_over(instance)
    return verdicts


def _value(correction: Correction, dtypes: Mapping[str, str], objects: Objects) -> tuple[bool, Any]:
    """Whether a correction's value still fits its column, and that value."""
    value = tagged.decode(correction.value.encode())
    if type(value) is Artifact:
        return objects.adopt(value.checksum), value
    try:
        (dtype,) = Shape([correction.column], dtypes).dtypes
        return value is None or not dtype.is_artifact, dtype.fit(value)
    except UnstorableError:
        return False, None


def report_orphans(
    corrections: Sequence[Correction], previous: InstanceInfo | None, instance: InstanceBuilder
) -> None:
    """Warn of the corrections whose column or primary key the previous instance had, and this one lacks."""
    columns, key = instance.info.columns, previous.primary_key if previous else ()
    had = {each.old: each.new for each in previous.renames} if previous else {}
    had |= {name: name for name in previous.columns} if previous else {}
    counts = Counter(each.column for each in corrections if each.column in had and each.column not in columns)
    texts = []
    if corrections and key and key != instance.info.primary_key:
        found = placed(corrections, columns, source_so_far(instance))
        if count := sum(each.column in columns for each in corrections) - len(found):
            loss = f"no row has the key of {counted(count, 'correction')}, as it was ({', '.join(key)})"
            texts.append(f"{loss}. They are kept in _corrections, and apply again if that key returns")
    for name, count in counts.items():
        which = "that name" if had[name] == name else f'its former name, "{name}",'
        loss = f'the column "{had[name]}" is gone, and with it {counted(count, "correction")}'
        texts.append(f"{loss}. They are kept in _corrections, and apply again if a column of {which} returns")
    for text in texts:
        instance.note(Note(NoteKind.ORPHANED, text))
        warn(f"{previous and previous.table}: {text}")


def judged_cells(
    store: Store, base: Instance, column: str, rows: Rows, edited: Source
) -> list[tuple[Judged, ...]]:
    """What a verdict on each of `rows` of `base` is based on: the cells that only that row's inputs read.

    The table's own cells are taken from `edited`, the instance being made: an author who changes two
    cells of a row at once has judged the second by the new value of the first.
    """
    if (builder := base.info.maker(column)) is None or builder.index:
        return [()] * len(rows)
    given, (executed, rows) = rows, as_executed(store, base, rows)
    cache, computed = InstanceCache(store), np.flatnonzero(rows >= 0)
    cells: list[list[tuple[Source, str, int]]] = [[] for _ in rows]
    for each in StoredBuilder(cache, executed, builder, cache.read_or_current).input_maps(rows[computed]):
        for at, place in enumerate(computed.tolist()):
            for read in each.sources(at):
                if read.varies and read.instance and read.rows is not None:
                    source = cache.source(read.instance)
                    cells[place] += product([source], read.columns, read.rows.tolist())
    wanted: dict[tuple[Source, str], set[int]] = defaultdict(set)
    for source, name, row in (cell for listed in cells for cell in listed):
        wanted[source, name].add(row)
    records: dict[tuple[Source, str, int], Judged] = {}
    for (source, name), listed in wanted.items():
        ordered = np.array(sorted(listed), np.int64)
        keys, digests = key_texts(source, ordered), cell_digests(source, name, ordered)
        if source is cache.source(executed) and name in edited.names:
            now = cell_digests(edited, name, rows_with_keys(edited, keys))
            digests = [new or old for new, old in zip(now, digests, strict=True)]
        assert isinstance(source, InstanceSource)
        for row, key, digest in zip(ordered.tolist(), keys, digests, strict=True):
            records[source, name, row] = Judged(source.instance.table.id, key, name, digest or "")
    judged = [tuple(dict.fromkeys(records[cell] for cell in listed)) for listed in cells]
    if len(added := np.flatnonzero(rows < 0)):
        for place, key in zip(added.tolist(), key_texts(cache.source(base), given[added]), strict=True):
            judged[place] = (Judged(base.table.id, key, base.info.primary_key[0], BY_HAND),)
    return judged


def verdict_sources(
    cache: InstanceCache, instance: Instance, builder: BuilderInfo | None, own: Source
) -> VerdictSources:
    """What a stored instance's builder read. `own` has the cells of the instance, or of an edit of it."""
    if builder is None or builder.index:
        return VerdictSources(own)

    def current(table_id: str) -> list[Source]:
        table = cache.store.catalog.table(table_id)
        found = table and current_instance(cache.store.for_reader(instance.info.version), table)
        return [cache.source(found)] if found else []

    stored = StoredBuilder(cache, instance, builder, cache.read_or_current)
    others = [use for use in stored.uses() if use.source is not cache.source(instance)]
    facts = instance.table.id, instance.info.renames, others, current, stored.selections, cache.store.catalog
    return VerdictSources(own, False, *facts)
