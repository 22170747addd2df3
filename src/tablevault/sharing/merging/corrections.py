"""Bring an instance's cells in line with its table's corrections, without running any builder."""

from collections.abc import Iterable

from tablevault.builders.references.resolve import Use
from tablevault.builders.references.source import Source
from tablevault.provenance.sources import InstanceCache, edge_of, source_so_far
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.provenance.verdicts import Verdicts, VerdictSources, placed
from tablevault.store.corrections import standing_corrections
from tablevault.store.lookup import current_instance
from tablevault.store.marks import Mark
from tablevault.store.records import CORRECTIONS_FIELD, BuilderInfo
from tablevault.writes.corrections.editing import Edit


def follow_corrections(edit: Edit) -> None:
    base, cache = edit.base, InstanceCache(edit.operation.store)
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
            builder = edit.info.maker(column)
            dtypes = builder.settings.get("dtypes", {}) if builder else {}
            verdicts = Verdicts().check(due, _sources(edit, builder, cache), dtypes, edit.objects)
            verdicts.lay_over(edit)
            edit.corrected.add(column)
            _add_edges(edit, builder, verdicts.looked_at)
    edit.update(corrections=base.table.corrections)


def _sources(edit: Edit, builder: BuilderInfo | None, cache: InstanceCache) -> VerdictSources:
    base, own = edit.base, source_so_far(edit)
    if builder is None or builder.index:
        return VerdictSources(own)

    def current(table_id: str) -> list[Source]:
        table = cache.store.catalog.table(table_id)
        return [cache.source(found)] if table and (found := current_instance(cache.store, table)) else []

    uses = StoredBuilder(cache, base, builder, cache.read_or_current).uses()
    others = [use for use in uses if use.source is not cache.source(base)]
    return VerdictSources(own, False, base.table.id, base.info.renames, others, current)


def _add_edges(edit: Edit, builder: BuilderInfo | None, looked_at: Iterable[Use]) -> None:
    """A change to a cell that a verdict rests on makes the instance stale, also if no builder reads it."""
    name = builder.name if builder else None
    read = {(e.table_id, column) for e in edit.info.lineage if e.builder == name for column in e.columns}
    edges = (edge_of(name, CORRECTIONS_FIELD, use, edit.info.columns) for use in looked_at)
    more = [edge for edge in edges if any((edge.table_id, column) not in read for column in edge.columns)]
    edit.update(lineage=(*edit.info.lineage, *more))
