"""Which of an instance's rows and cells one builder made from lost ones.

A query may be run again without the lost rows: a cell that comes out the same did not come from them.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial, reduce

import numpy as np
import pyarrow as pa

from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import parse_value, varies
from tablevault.builders.spec import FEATURES_FIELD
from tablevault.builders.types import CheckedQuery, SQLBuilder
from tablevault.engine.ingest.upsert import row_hashes
from tablevault.engine.steps.tabulate import with_dtypes
from tablevault.errors import FieldError, NotFoundError, TableVaultError
from tablevault.provenance.flows import passes_rows_on
from tablevault.provenance.row_maps import ReferenceMap, RowMap
from tablevault.provenance.sources import InstanceCache, instance_of
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.reads.metadata import metadata_frame
from tablevault.store.corrections import find_corrections
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.records import CORRECTIONS_FIELD, QUERY_FIELD, SELF, BuilderInfo, Edge, InstanceInfo
from tablevault.values import tagged
from tablevault.values.column import AnyColumn, Column, Rows, positions
from tablevault.values.equality import differing_cells
from tablevault.values.keys import find_rows
from tablevault.writes.forget.losses import Loss, Losses, union


def follow_builder(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    info, loss = instance.info, losses.of[instance.info.id]
    edges = [e for e in info.lineage if e.builder == builder.name and e.field != CORRECTIONS_FIELD]
    is_harmed = any(edge.table != SELF and losses.is_harmed(info, edge) for edge in edges)
    if is_harmed or (losses.scope.is_check if builder.index else loss.size):
        stored = StoredBuilder(InstanceCache(losses.store), instance, builder, partial(losses.source, info))
        if not builder.index:
            _follow_cells(losses, instance, builder, stored, is_harmed)
        elif not (
            _needs_running(losses, info, builder, edges) and _follow_by_running(losses, instance, builder)
        ):
            maps = list(stored.row_maps(positions(info.rows)))
            _follow_rows(losses, instance, builder, maps if is_harmed else [])
            if losses.scope.is_check and (passes_rows_on(builder) or any(each.is_keyed for each in maps)):
                loss.drop(union(losses.with_gone_keys(instance, edge.table_id) for edge in edges))
    _follow_kept(losses, instance, builder)
    follow_classifier(losses, instance, builder)


def _follow_kept(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    """A kept answer also holds what its real call read, and today's builder does not read for its row."""
    info = instance.info
    now = {edge.reference for edge in info.lineage if edge.builder == builder.name}
    for name in (each.name for each in info.schema if each.builder == builder.name and each.count("kept")):
        rows = defaultdict(list)
        for row, mark in instance.marks(name):
            rows[mark.note if mark.state == "kept" else ""].append(row)
        for made_in in (each for each in losses.infos if each.id in rows):
            maker = made_in.maker(name) if name in made_in.columns else None
            own = (e for e in made_in.lineage if maker and e.builder == maker.name)
            edges = (e for e in own if e.field != CORRECTIONS_FIELD)
            others = (e for e in edges if e.reference not in now or not varies(parse_value(e.reference)))
            if any(losses.is_harmed(made_in, edge) for edge in others):
                losses.has_doubts = True
                if losses.kept is not None:
                    losses.of[info.id].erase([name], np.array(rows[made_in.id], np.int64))


def _needs_running(losses: Losses, info: InstanceInfo, builder: BuilderInfo, edges: Sequence[Edge]) -> bool:
    """Whether it is a query whose stored source rows do not tell all that the lost rows changed."""
    if (trace := builder.trace) is None or info.by_hand:
        return False
    sources = [losses.source(info, edge) for edge in edges]
    if losses.scope.is_check and not any(losses.is_harmed(info, edge) for edge in edges):
        tables = (losses.store.catalog.table(edge.table_id or "") for edge in edges)
        was_replaced = any(each and each.deleted and each.id in losses.covered for each in tables)
        return any(each and each.info.revision for each in sources) if all(sources) else was_replaced
    if not (trace.by_cell and trace.is_local_to_groups):
        return True
    return any(losses.harmed(info, edge) is None for edge in edges)


def _hits(
    losses: Losses, instance: Instance, each: RowMap, *, only: bool = False, gone: bool = False
) -> Rows | None:
    """The rows that read a lost cell; with `only`, and no other; with `gone`, of a row that is dropped."""

    def lost(source: Instance, columns: Sequence[str]) -> Rows:
        loss = losses.of.get(source.info.id, Loss())
        return loss.dropped if gone else loss.with_spared(columns) if source is instance else loss.at(columns)

    if (rows := each.emptied(lost) if only else each.affected(lost)) is not None:
        return rows
    columns = () if gone else each.read.columns if each.role != "shared" and each.read.columns else None
    if not any(losses.is_harmed(instance.info, edge, columns) for edge in each.edges):
        return positions(0)
    if each.key_in:
        return losses.with_key_in(instance, each.edges[0], each.key_in)
    return losses.by_name(instance, each.edges[0]) if each.is_keyed else None


def _follow_rows(losses: Losses, instance: Instance, builder: BuilderInfo, maps: Iterable[RowMap]) -> None:
    """For an index builder, which decides which rows there are."""
    info, loss, untraced = instance.info, losses.of[instance.info.id], list[Edge]()
    emptied: dict[str, Rows] = {}
    for each in maps:
        if each.role != "shared" and each.feeds and each.feeds[0] not in info.columns:
            continue
        hits = partial(_hits, losses, instance, each)
        harmed = [edge for edge in each.edges if losses.is_harmed(info, edge)]
        some, gone = hits(), hits(only=True, gone=True)
        loss.unsettled |= bool(harmed) and each.role != "shared" and not each.is_local
        for name in each.feeds:
            emptied[name] = union([emptied.get(name, positions(0)), positions(0) if gone is None else gone])
        if each.role == "shared":
            untraced += harmed if some is None or len(some) else []
        elif each.role == "condition":
            loss.drop(positions(0) if gone is None else gone)
            loss.unsettled |= some is None or not np.array_equal(some, hits(gone=True))  # type: ignore[arg-type]
        elif each.role == "value":
            loss.erase(each.feeds, positions(info.rows) if some is None else some)
            loss.by_column.update([builder.name] if some is None else [])
        elif (risky := hits(only=True) if each.role == "group" else some) is None or gone is None:
            untraced += harmed
        else:
            loss.unsettled |= len(np.setdiff1d(risky, gone)) > 0
            loss.drop(risky)
    if emptied and not info.primary_key:
        loss.drop(reduce(np.intersect1d, emptied.values()))
    if builder.trace and len(loss.dropped) == info.rows == 1:
        loss.unsettled = True  # a total over no rows is a row
    if untraced:
        _follow_by_column(losses, instance, builder, untraced)


def _follow_by_column(losses: Losses, instance: Instance, builder: BuilderInfo, edges: list[Edge]) -> None:
    """Any row may hold what was lost. Only those with a kept source row's key stay, and only that."""
    info, loss = instance.info, losses.of[instance.info.id]
    loss.unsettled = True
    loss.by_column.add(builder.name)
    kept = set(info.primary_key)
    for edge in edges:
        rows = losses.by_name(instance, edge)
        loss.drop(positions(info.rows) if rows is None else rows)
        kept.update(edge.primary_key)
        for keys in losses.gone(edge.table_id):  # as where each row is a pair of source rows
            others = set(info.primary_key) - set(edge.primary_key) if len(keys.columns) == 1 else ()
            loss.drop(union(losses.matching(instance, keys, [name]) for name in others))
    loss.erase([name for name in builder.columns if name not in kept], positions(info.rows))


def _follow_cells(
    losses: Losses, instance: Instance, builder: BuilderInfo, stored: StoredBuilder, is_harmed: bool
) -> None:
    info, loss = instance.info, losses.of[instance.info.id]
    columns = [name for name in builder.columns if name in info.columns]
    is_hit, own_reads = np.zeros(info.rows, bool), list[RowMap]()
    loss.unsettled |= len(loss.dropped) > 0 and stored.takes_position
    for each in stored.row_maps(positions(info.rows)):
        rows = _hits(losses, instance, each)
        if each.read.field == FEATURES_FIELD:
            if rows is None or len(rows):
                lose_classifier(losses, instance, builder)
            continue
        if losses.kept is None and (rows is None or (each.role == "shared" and info.rows > 1)):
            losses.has_doubts |= rows is None or len(rows) > 0
        else:
            is_hit[slice(None) if rows is None else rows] = True
        for source in each.positional if isinstance(each, ReferenceMap) else ():
            loss.unsettled |= not np.array_equal(losses.of.get(source.info.id, Loss()).dropped, loss.dropped)
        own = [edge for edge in each.edges if edge.table == SELF]
        own_reads += [each] if own else []
        if any(not edge.columns.keys() <= info.columns.keys() for edge in own):  # it was dropped by hand
            is_hit |= is_harmed or loss.size > 0
    is_hit[loss.holding(columns)] = True
    own_uses = (use for use in stored.uses() if instance_of(use.source) is instance)
    if any(not set(columns).isdisjoint(use.columns) for use in own_uses):
        # A builder that reads its own earlier rows passes a loss on from row to row.
        first = int(is_hit.argmax()) if is_hit.any() else len(is_hit)
        for row in (first + np.flatnonzero(~is_hit[first:])).tolist():
            reads = (read for each in own_reads for read in each.sources(row) if read.instance is instance)
            is_hit[row] = any(is_hit[e.rows].any() for e in reads if not set(columns).isdisjoint(e.columns))
    if is_hit.all() and info.rows - len(loss.dropped) > 1:
        loss.by_column.add(builder.name)
    for name in columns:
        erase_computed(losses, instance, name, np.setdiff1d(np.flatnonzero(is_hit), loss.dropped))


def erase_computed(losses: Losses, instance: Instance, name: str, rows: Rows) -> None:
    """A verdict that stays keeps its cell."""
    loss = losses.of[instance.info.id]
    if losses.kept and len(rows) and name in instance.info.columns and instance.column_info(name).marks:
        marks = instance.stored(name).marks.at(rows).items()
        kept = [at for at, m in marks if isinstance(m, Mark) and m.kind.holds and m.note in losses.kept]
        loss.spared[name] = union([loss.spared.get(name, positions(0)), rows[kept]])
        rows = np.delete(rows, kept)
    loss.erase([name], rows)


def follow_classifier(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    """After the builder's other losses are known."""
    info, cascade = instance.info, builder.cascade
    predicted = sum(info.columns[name].predicted for name in builder.columns if name in info.columns)
    if not (cascade or predicted):
        return
    # `keep_old` carries predicted cells along, without the state that made them.
    has_lost_rows = not cascade or cascade.has_lost_rows or predicted > cascade.predicted or info.by_hand
    is_tainted = len(losses.of[info.id].holding(builder.columns)) or (cascade and cascade.has_untraced_rows)
    if is_tainted or (has_lost_rows and _had_lost_rows(losses, info)):
        lose_classifier(losses, instance, builder)


def _had_lost_rows(losses: Losses, info: InstanceInfo) -> bool:
    """Whether another instance of the table did, or may have. Of a deleted one there is no telling."""
    others = (each.info.id for each in losses.of_table([info.table_id]) if each.info.id != info.id)
    found = (losses.of[name] for name in others if name in losses.of)
    if any(len(loss.dropped) or loss.erased or loss.predicted for loss in found):
        return True
    return not losses.reached.isdisjoint(losses.store.catalog.instance_ids(info.table_id, archived=True))


def lose_classifier(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    """It is an input that all rows share."""
    losses.has_doubts = True
    for name in builder.columns if losses.kept is not None else ():
        losses.of[instance.info.id].predicted[name] = np.array(sorted(instance.predictions(name)), np.int64)


def _follow_by_running(losses: Losses, instance: Instance, builder: BuilderInfo) -> bool:
    """Add the losses of a query's instance. False if it cannot be run, as when a source table is gone."""
    info, loss = instance.info, losses.of[instance.info.id]
    read = (edge for edge in info.lineage if (edge.builder, edge.field) == (builder.name, QUERY_FIELD))
    edges = {(edge.table, edge.selector): edge for edge in read}
    keeps_failed = bool(builder.trace and builder.trace.by_cell)
    find = cache(lambda *table: _without_losses(losses, info, edges[table], keeps_failed))
    try:
        spec = SQLBuilder.model_validate({"builder_type": builder.type, **builder.settings})
        result = CheckedQuery(spec, find).result
        names = [name for name in builder.columns if name in info.columns and name in result.columns]
        dtypes = {name: dtype for name, dtype in spec.dtypes.items() if name in names}
        now = with_dtypes({name: result.columns[name].whole() for name in names}, dtypes)
    except (TableVaultError, FieldError):
        return False
    if not now or not now.keys() >= set(info.primary_key):
        return False
    then = {name: _as_given(instance, name) for name in names}
    all_rows = positions(len(now[names[0]]))
    if info.primary_key:
        places = find_rows([now[name] for name in info.primary_key], instance.key())
    else:
        before = row_hashes(list(then.values()), positions(info.rows))
        places = find_rows([row_hashes(list(now.values()), all_rows)], [before])
    rows = np.flatnonzero(places >= 0)
    loss.drop(np.flatnonzero(places < 0))
    loss.erase([name for name in builder.columns if name not in now], rows)
    for name, cells in then.items():
        differs = differing_cells(cells.take(rows), now[name].take(places[rows]))
        loss.erase([name], np.setdiff1d(rows[differs], list(cells.failed)).astype(np.int64))
    is_local = builder.trace is not None and builder.trace.is_local_to_groups
    loss.unsettled |= not (is_local and np.array_equal(places[rows], all_rows))
    if any(losses.shifted(info, edge) for edge in edges.values()):
        numbers = result.rows
        loss.source_rows = numbers.take(pa.array(places, mask=places < 0)) if numbers.num_columns else numbers
    return True


def _as_given(instance: Instance, name: str) -> Column:
    """A column without its corrections."""
    cells = instance.stored(name).whole()
    if not instance.column_info(name).corrected:
        return cells
    marks = {row: mark.note for row, mark in instance.marks(name) if mark.state == "corrected"}
    found, values = find_corrections(instance.layout, instance.table, list(marks.values())), cells.values()
    for row, note in marks.items():
        values[row] = tagged.decode(found[note].replaced.encode())
    return Column.of(values).but(failed=cells.failed)


def _without_losses(losses: Losses, reader: InstanceInfo, edge: Edge, keeps_failed: bool) -> Source:
    """What an edge read, or what is most like it, with no lost row, and with null for each lost cell."""
    if edge.table.lower() == "_corrections":
        frame = metadata_frame(losses.store, edge.table)
        ids = frame.columns["correction_id"].values()
        kept = np.flatnonzero([each not in losses.altered_corrections for each in ids])
        return Source(edge.table, len(kept), list(frame.columns), (), lambda n: frame.columns[n].take(kept))
    if (source := losses.source(reader, edge) or losses.shifted(reader, edge)) is None:
        losses.has_stand_ins = True
        then = losses.store.catalog.instance(edge.instance_id or "", archived=True)
        if not (others := successors(losses, edge)):
            raise NotFoundError(f'what "{edge.table}" held at the time is not kept')
        source = next((each for each in others if then and each.info.sequence > then.sequence), others[-1])
    info, loss = source.info, losses.of.get(source.info.id, Loss())
    rows = np.delete(positions(info.rows), loss.dropped)

    def load(name: str) -> AnyColumn:
        cells = source.stored(name).take(np.where(np.isin(rows, loss.at([name])), -1, rows))
        return cells if keeps_failed else cells.but(failed={})

    names = [name for name in info.columns if name in edge.columns or not edge.whole]
    files = [each.name for each in source.artifact_columns]
    return Source(edge.table, len(rows), names, info.primary_key, load, files)


def successors(losses: Losses, edge: Edge) -> list[Instance]:
    """For a deleted instance: the others of its table, or of one that has since had the table's name."""
    named = losses.store.catalog.table_named(edge.table)
    others = losses.of_table([edge.table_id or ""]) or losses.of_table([named.id] if named else [])
    return [each for each in others if edge.columns.keys() <= each.info.columns.keys()]
