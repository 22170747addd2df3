"""Which of an instance's rows and cells one builder made from lost ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.references import syntax
from tablevault.builders.references.syntax import parse_value
from tablevault.builders.spec import FEATURES_FIELD
from tablevault.provenance.flows import passes_rows_on
from tablevault.provenance.row_maps import ReferenceMap, RowMap
from tablevault.provenance.sources import InstanceCache, instance_of
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.records import CORRECTIONS_FIELD, SELF, BuilderInfo, Edge, InstanceInfo
from tablevault.values.column import Rows, positions
from tablevault.writes.forget.losses import Loss, Losses, union
from tablevault.writes.forget.rerunning import follow_by_running


def follow_builder(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    info, loss = instance.info, losses.of[instance.info.id]
    edges = [e for e in info.lineage if e.builder == builder.name and e.field != CORRECTIONS_FIELD]
    is_harmed = any(edge.table != SELF and losses.is_harmed(info, edge) for edge in edges)
    if is_harmed or (losses.scope.is_check if builder.index else loss.size):
        stored = StoredBuilder(InstanceCache(losses.store), instance, builder, partial(losses.source, info))
        if not builder.index:
            _follow_cells(losses, instance, builder, stored, is_harmed)
        elif not (
            _needs_running(losses, info, builder, edges) and follow_by_running(losses, instance, builder)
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
        for made_in in (
            each for each in (*losses.deleted, *(e.info for e in losses.live.values())) if each.id in rows
        ):
            maker = made_in.maker(name) if name in made_in.columns else None
            edges = (
                e
                for e in made_in.lineage
                if maker and e.builder == maker.name and e.field != CORRECTIONS_FIELD
            )
            others = (
                e for e in edges if e.reference not in now or not syntax.varies(parse_value(e.reference))
            )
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


def _follow_by_column(
    losses: Losses, instance: Instance, builder: BuilderInfo, edges: Sequence[Edge]
) -> None:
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
    if any(
        instance_of(use.source) is instance and not set(columns).isdisjoint(use.columns)
        for use in stored.uses()
    ):
        _follow_earlier_rows(own_reads, instance, columns, is_hit)
    if is_hit.all() and info.rows - len(loss.dropped) > 1:
        loss.by_column.add(builder.name)
    for name in columns:
        erase_computed(losses, instance, name, np.setdiff1d(np.flatnonzero(is_hit), loss.dropped))


def _follow_earlier_rows(
    maps: Sequence[RowMap], instance: Instance, columns: Sequence[str], is_hit: NDArray[np.bool_]
) -> None:
    """A builder that reads its own earlier rows passes a loss on from row to row."""
    first = int(is_hit.argmax()) if is_hit.any() else len(is_hit)
    for row in (first + np.flatnonzero(~is_hit[first:])).tolist():
        is_hit[row] = any(
            read.instance is instance
            and not set(columns).isdisjoint(read.columns)
            and is_hit[read.rows].any()
            for each in maps
            for read in each.sources(row)
        )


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
    if (
        len(losses.of[info.id].holding(builder.columns))
        or (cascade and cascade.has_untraced_rows)
        or (has_lost_rows and _had_lost_rows(losses, info))
    ):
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
