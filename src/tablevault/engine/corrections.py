"""Decide which corrections hold in an instance that is being built, and apply them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tablevault.builders.builder import Builder
from tablevault.builders.references.resolve import Use
from tablevault.builders.references.source import Source
from tablevault.builders.shape import Shape
from tablevault.engine.instance import Made, NewInstance
from tablevault.errors import warn
from tablevault.provenance.inputs import Inputs
from tablevault.provenance.keys import rows_with_keys
from tablevault.store.columns import StoredColumn
from tablevault.store.marks import Mark
from tablevault.store.notes import Note, NoteKind
from tablevault.store.objects import Objects
from tablevault.store.patching import patched
from tablevault.store.records import CORRECTIONS_FIELD, SELF, Correction, Edge, InstanceInfo, Rename
from tablevault.values import hashing, tagged
from tablevault.values.column import Rows
from tablevault.values.equality import same_cell
from tablevault.values.plain import Artifact, UnstorableError
from tablevault.values.wording import counted


def cell_digests(source: Source, column: str, rows: Rows) -> list[str | None]:
    """What a correction keeps of each cell. None for a row that is not there."""
    cells = source.cells(column)
    values = chain.from_iterable(map(cells.values, cells.batches(rows)))
    return [
        None if row < 0 else "failed" if row in cells.failed else hashing.digest(value)
        for row, value in zip(rows.tolist(), values, strict=True)
    ]


@dataclass
class AppliedCorrections:
    """For one builder's columns: the values that corrections set, and the marks that they leave."""

    cells: dict[str, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    marks: dict[str, dict[int, Mark]] = field(default_factory=lambda: defaultdict(dict))
    edges: list[Edge] = field(default_factory=list)

    def add(self, correction: Correction, row: int, value: Any, *, holds: bool) -> None:
        self.marks[correction.column][row] = Mark.of(correction) if holds else Mark("lapsed", correction.id)
        if holds:
            self.cells[correction.column][row] = value

    def fully_corrected_rows(self, columns: Sequence[str]) -> set[int]:
        """The rows that need no call, since all their cells are corrected."""
        return set.intersection(*(set(self.cells[name]) for name in columns))

    @property
    def lapsed(self) -> int:
        return count_lapsed(self.marks)

    def summary(self) -> list[Any]:
        return sorted(
            [name, row, mark.state, mark.note]
            for name in self.marks
            for row, mark in self.marks[name].items()
        )

    def apply(self, made: Made, objects: Objects) -> None:
        for name, cells in self.cells.items():
            # A confirmed cell that is as it was stays untouched, so that the column is the very same.
            column, rows = (
                made.columns[name],
                [row for row in cells if self.marks[name][row].state == "confirmed"],
            )
            now = zip(rows, column.values(np.array(rows, np.int64)), strict=True)
            same = {row for row, value in now if row not in column.failed and same_cell(value, cells[row])}
            if changed := {row: value for row, value in cells.items() if row not in same}:
                made.columns[name] = (
                    patched(objects, column, changed, {})
                    if isinstance(column, StoredColumn)
                    else column.with_cells(changed)
                )
        made.marks |= {name: made.marks.get(name, {}) | marks for name, marks in self.marks.items() if marks}
        made.edges += self.edges


def count_lapsed(marks: Mapping[str, Mapping[int, Mark]]) -> int:
    return sum(mark.state == "lapsed" for column in marks.values() for mark in column.values())


def placed(
    corrections: Sequence[Correction], columns: Collection[str], own: Source
) -> list[tuple[Correction, int]]:
    """The corrections of these columns, each with its row. One whose row is gone waits for its return.

    After the key has changed type, `7` and `"7"` can both name a row. The later correction counts.
    """
    mine = [each for each in corrections if each.column in columns and each.column not in own.primary_key]
    if not mine or not own.primary_key:
        return []
    rows = rows_with_keys(own, [each.key for each in mine]).tolist()
    last = {(row, each.column): (each, row) for each, row in zip(mine, rows, strict=True) if row >= 0}
    return list(last.values())


def report_orphans(
    corrections: Sequence[Correction], previous: InstanceInfo | None, columns: Container[str]
) -> list[Note]:
    """Warn of the corrections whose column the previous instance had, and this one lacks."""
    had = {each.old: each.new for each in previous.renames} if previous else {}
    had |= {name: name for name in previous.columns} if previous else {}
    counts = Counter(each.column for each in corrections if each.column in had and each.column not in columns)
    notes = []
    for name, count in counts.items():
        which = "that name" if had[name] == name else f'its former name, "{name}",'
        text = (
            f'the column "{had[name]}" is gone, and with it {counted(count, "correction")}. They are kept in '
            f"_corrections, and apply again if a column of {which} returns"
        )
        notes.append(Note(NoteKind.ORPHANED, text))
        warn(f"{previous and previous.table}: {text}")
    return notes


def check_given_cells(
    corrections: Sequence[Correction],
    own: Source,
    dtypes: Mapping[str, str],
    objects: Objects,
    carried: Container[int] = (),
) -> AppliedCorrections:
    """For the columns of an index builder or an ingested dataframe.

    A correction holds while the value that it replaced is the same. A row in `carried` was kept from
    the previous instance, so it has the corrected value already.
    """
    applied = AppliedCorrections()
    for correction, row in placed(corrections, own.names, own):
        fits, value = _value(correction, dtypes, objects)
        now = tagged.encode(own.finished(correction.column).value(row)).decode()
        is_carried = row in carried and now == correction.value
        applied.add(correction, row, value, holds=fits and (now == correction.replaced or is_carried))
    return applied


@dataclass(frozen=True)
class CorrectionChecker:
    """A table's corrections, checked against the cells that one run reads."""

    standing: Sequence[Correction]
    renames: Sequence[Rename]
    table_id: str
    inputs: Inputs
    instance: NewInstance
    objects: Objects

    def check(
        self,
        builder: Builder,
        uses: Sequence[Use],
        own: Source,
        cases: Sequence[tuple[Correction, int]],
        applied: AppliedCorrections,
    ) -> None:
        """A correction of a computed cell holds while every cell that it was based on is as it was."""
        asked: dict[tuple[str, str], set[str]] = defaultdict(set)
        for correction, _ in cases:
            for cell in correction.judged:
                asked[cell.table_id, cell.column].add(cell.key)
        now: dict[tuple[str, str, str], set[str | None]] = defaultdict(set)
        for (table_id, column), keys in asked.items():
            for source in self._sources(table_id, uses, own):
                for name in self._names_today(source, own, column, uses):
                    rows = rows_with_keys(source, ordered := sorted(keys))
                    if growing := source.growing.get(name):
                        rows[rows >= len(growing.cells)] = -1
                    for key, digest in zip(ordered, cell_digests(source, name, rows), strict=True):
                        now[table_id, column, key].add(digest)
                    use = Use(f"<<{SELF if source is own else source.name}>>", source, (name,), False)
                    edge = self.inputs.edge(builder.name, CORRECTIONS_FIELD, use, self.instance.digest)
                    applied.edges.append(edge)
        for correction, row in cases:
            fits, value = _value(correction, builder.spec.dtypes, self.objects)
            holds = all(
                cell.digest in now[cell.table_id, cell.column, cell.key] for cell in correction.judged
            )
            applied.add(correction, row, value, holds=fits and holds)

    def _names_today(self, source: Source, own: Source, column: str, uses: Sequence[Use]) -> list[str]:
        """The columns of a source that have, or once had, this name.

        Nothing records a rename in ingested data. So if the name is gone from such a table, the columns that
        the builder now reads there stand in for it.
        """
        found = self.inputs.instance(source)
        renames = self.renames if source is own else found.info.renames if found else ()
        names = [column, *(each.new for each in renames if each.old == column)]
        if (present := [name for name in names if name in source.names]) or source is own or not found:
            return present
        makers = {each.name for each in found.info.builders if not each.index}
        read = dict.fromkeys(name for use in uses if use.source is source for name in use.columns)
        return [name for name in read if found.column_info(name).builder not in makers]

    def _sources(self, table_id: str, uses: Sequence[Use], own: Source) -> list[Source]:
        """The instances of a table that the builder reads, or else its latest."""
        read = [
            use.source
            for use in uses
            if (found := self.inputs.instance(use.source)) and found.table.id == table_id
        ]
        if table_id == self.table_id:
            return [own, *dict.fromkeys(read)]
        return list(dict.fromkeys(read)) or self.inputs.latest(table_id)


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
