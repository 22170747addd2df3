"""Make a new instance from a finished one, with the verdicts on its cells changed. No builder runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tablevault.provenance.computed import NOT_COMPUTED, computed_cells, is_by_hand, prediction_under
from tablevault.provenance.keys import key_texts
from tablevault.provenance.sources import InstanceCache, edge_of, source_so_far
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.provenance.verdicts import Case, Verdicts, judged_cells, placed, verdict_sources
from tablevault.store import names
from tablevault.store.building import InstanceBuilder
from tablevault.store.corrections import find_corrections, standing_corrections
from tablevault.store.disputes import conflict_notes, settled
from tablevault.store.instances import Instance
from tablevault.store.marks import Fact, Mark, as_mark
from tablevault.store.records import CORRECTIONS_FIELD, SELF, Correction
from tablevault.values import tagged
from tablevault.values.column import Rows
from tablevault.values.equality import same_cell
from tablevault.values.plain import Artifact, Failure
from tablevault.writes.protocol import Operation


class Edit(InstanceBuilder):
    """Row positions are those of the new instance, and not of its base."""

    base: Instance

    def __init__(self, operation: Operation, base: Instance) -> None:
        info = base.info
        base.require_linked(operation.workspace.objects, info)
        unedited = info.unedited or (None if info.edited else info.id)
        info = info.but(origin=info.id, edited=True, aside=msgspec.UNSET, unedited=unedited)
        info = info.with_notes(conflict_notes(info))
        super().__init__(operation.workspace, info, base)
        self.operation = operation
        self.corrections: list[Correction] = []
        """The new ones, to be recorded with the commit."""
        self.corrected: set[str] = set()
        """The columns whose verdicts it changes."""

    def correct(
        self,
        values: Mapping[str, Mapping[int, Any]],
        reason: str,
        *,
        confirms: bool = False,
        places: Rows | None = None,
    ) -> None:
        """Correct cells, by column and row. With `confirms`, no value changes.

        If the rows have moved, `places` has each one's position in the base.
        """
        base, operation = self.base, self.operation
        if not confirms:
            for column, cells in values.items():
                self.set_cells(column, cells, {})
        edited = source_so_far(self)
        shared = {"reason": reason, "instance_id": base.info.id, "confirmed": confirms, **operation.stamp()}
        batch = self.corrections[0].id.rpartition("-")[0] if self.corrections else names.new_id("fix")
        for column, cells in values.items():
            rows, stored, marks = np.array(list(cells), np.int64), base.stored(column), {}
            then = rows if places is None else places[rows]
            had = {at: as_mark(fact) for at, fact in stored.marks.at(then).items()}
            held = [mark.note for mark in had.values() if mark.kind.holds]
            earlier = find_corrections(base.layout, base.table, held)
            judged = judged_cells(operation.store, base, column, then, edited)
            changes = zip(cells, key_texts(edited, rows), stored.values(then), strict=True)
            for at, (row, key, old) in enumerate(changes):
                name, text = f"{batch}-{len(self.corrections)}", tagged.encode(cells[row]).decode()
                more: dict[str, Any] = {
                    "judged": judged[at],
                    **shared,
                    **_replaced(old, had.get(at), earlier),
                }
                correction = Correction(id=name, key=key, column=column, value=text, **more)
                self.corrections.append(correction)
                marks[row] = Mark.of(correction)
            self.set_cells(column, {}, marks)
            self.settle_rows(cells)
            self.corrected.add(column)

    def settle_rows(self, rows: Iterable[int]) -> None:
        """A verdict on a row that two vaults both changed settles that conflict."""
        if self.info.count("disputed"):
            self.replace_column(settled(self.objects, self.stored(self.info.primary_key[0]), rows).info)

    def withdraw(self, column: str, marks: Mapping[int, Mark]) -> None:
        """Take off the marks of some verdicts, and put back what today's builder gave under them.

        Where it was never asked, the cell fails until the next execution.
        """
        base, cells = self.base, {}
        facts: dict[int, Fact | None] = dict.fromkeys(marks)
        held = {row: mark.note for row, mark in marks.items() if mark.kind.holds}
        found = find_corrections(base.layout, base.table, list(held.values()))
        builder = base.info.maker(column)
        under = {row: found[note] for row, note in held.items()}
        for row, value in computed_cells(self.operation.store, base, column, under).items():
            verdict = under[row]
            if value is NOT_COMPUTED or (type(value) is Artifact and not self.objects.adopt(value.checksum)):
                value = Failure("its correction was withdrawn; refresh the table to compute it")
            if isinstance(value, Failure):
                facts[row], value = Failure(value.cause), None
            elif is_by_hand(verdict):
                facts[row] = Mark("written", self.operation.id)
            elif builder and not base.origin(builder, row) and (guess := prediction_under(builder, verdict)):
                facts[row] = guess
            elif verdict.confirmed and same_cell(value, base.stored(column).value(row)):
                continue
            cells[row] = value
        self.set_cells(column, cells, facts)
        self.corrected.add(column)

    def stage(self, **options: bool) -> Path:
        base = self.base.info
        if self.corrections and base.corrections == self.base.table.corrections:
            self.update(corrections=base.corrections + 1)
        # Only a corrected cell makes what read it stale. Rows that were added or dropped do not.
        moved = {name: each for name, each in self.info.columns.items() if name not in self.corrected}
        earlier, lineage = self._earlier_rows_read(), []
        for edge in self.info.lineage:
            if edge.table == SELF:
                edge = edge.but(columns=earlier[edge.builder, edge.reference] | edge.columns)
                edge = edge.following(base.columns, moved)
            lineage.append(edge)
        self.update(lineage=tuple(lineage))
        return super().stage(**options)

    def _earlier_rows_read(self) -> dict[tuple[str | None, str], dict[str, str]]:
        """A builder that reads its own earlier rows could record no digest of a column that it was making."""
        base, cache = self.base, InstanceCache(self.operation.store)
        found: dict[tuple[str | None, str], dict[str, str]] = defaultdict(dict)
        for builder in base.info.builders:
            mine = self.corrected.intersection(builder.columns, base.info.columns)
            if mine and not builder.index:
                for use in StoredBuilder(cache, base, builder, cache.read_or_current).uses():
                    if use.source is cache.source(base):
                        for name in mine.intersection(use.columns):
                            found[builder.name, use.reference][name] = base.column_info(name).digest
        return found


def _replaced(value: Any, mark: Mark | None, earlier: Mapping[str, Correction]) -> dict[str, Any]:
    """What a correction keeps of the cell under it. One over another keeps what that one replaced."""
    if mark and mark.kind.holds:
        return {name: getattr(earlier[mark.note], name) for name in ("replaced", "failure", "prediction")}
    notes = {mark.state: mark.note} if mark else {}
    text = tagged.encode(value).decode()
    return {"replaced": text, "failure": notes.get("failed"), "prediction": notes.get("predicted")}


def follow_corrections(edit: Edit) -> None:
    """Bring the cells in line with the table's corrections."""
    base = edit.base
    standing = standing_corrections(base.layout, base.table, None, base.info.renames)
    order = [name for builder in edit.info.builders for name in builder.columns if name in edit.info.columns]
    for column in dict.fromkeys([*order, *edit.info.columns]):
        facts = edit.stored(column).marks.all().items()
        marks = {row: fact for row, fact in facts if isinstance(fact, Mark) and fact.kind.is_verdict}
        cases = placed(standing, [column], source_so_far(edit))
        shown = {row for each, row in cases if row in marks and marks[row].note == each.id}
        if ended := {row: mark for row, mark in marks.items() if row not in shown}:
            edit.withdraw(column, ended)
        if due := [(each, row) for each, row in cases if row not in shown]:
            apply_verdicts(edit, column, due)
    edit.update(corrections=base.table.corrections)


def apply_verdicts(edit: Edit, column: str, cases: Sequence[Case]) -> None:
    """Lay verdicts over cells that have none. One whose source cells have changed shows as lapsed."""
    builder = edit.info.maker(column)
    dtypes = builder.settings.get("dtypes", {}) if builder else {}
    sources = verdict_sources(InstanceCache(edit.operation.store), edit.base, builder, source_so_far(edit))
    verdicts = Verdicts().check(cases, sources, dtypes, edit.objects)
    verdicts.lay_over(edit)
    edit.corrected.add(column)
    edit.settle_rows(row for _, row in cases)
    # A change to a cell that a verdict rests on makes the instance stale, also if no builder reads it.
    name = builder.name if builder else None
    read = {(e.table_id, each) for e in edit.info.lineage if e.builder == name for each in e.columns}
    edges = (edge_of(name, CORRECTIONS_FIELD, use, edit.info.columns) for use in verdicts.looked_at)
    more = [edge for edge in edges if any((edge.table_id, each) not in read for each in edge.columns)]
    edit.update(lineage=(*edit.info.lineage, *more))
