"""Bring an instance's cells in line with its table's corrections, without running any builder."""

from collections.abc import Iterable, Sequence

from tablevault.builders.references.resolve import Use
from tablevault.provenance.sources import InstanceCache, edge_of, source_so_far
from tablevault.provenance.verdicts import Case, Verdicts, placed, verdict_sources
from tablevault.store.corrections import standing_corrections
from tablevault.store.marks import Mark
from tablevault.store.records import CORRECTIONS_FIELD, BuilderInfo
from tablevault.writes.corrections.editing import Edit


def follow_corrections(edit: Edit) -> None:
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
    _add_edges(edit, builder, verdicts.looked_at)


def _add_edges(edit: Edit, builder: BuilderInfo | None, looked_at: Iterable[Use]) -> None:
    """A change to a cell that a verdict rests on makes the instance stale, also if no builder reads it."""
    name = builder.name if builder else None
    read = {(e.table_id, column) for e in edit.info.lineage if e.builder == name for column in e.columns}
    edges = (edge_of(name, CORRECTIONS_FIELD, use, edit.info.columns) for use in looked_at)
    more = [edge for edge in edges if any((edge.table_id, column) not in read for column in edge.columns)]
    edit.update(lineage=(*edit.info.lineage, *more))
