"""Follow lineage from the chosen rows through every instance, sources first."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from tablevault.builders.spec import FEATURES_FIELD
from tablevault.provenance.row_maps import ReferenceMap, RowMap, in_lineage_order
from tablevault.provenance.sources import InstanceCache, instance_of
from tablevault.provenance.stored_builder import StoredBuilder
from tablevault.store.instances import Instance
from tablevault.store.marks import Mark
from tablevault.store.records import CORRECTIONS_FIELD, SELF, BuilderInfo, Edge, InstanceInfo
from tablevault.store.tombstones import HashedKeys, key_part, keys_at
from tablevault.values.column import Rows, positions
from tablevault.values.keys import find_rows
from tablevault.writes.forget.losses import Loss, Losses, quotes_rows, union


@dataclass(frozen=True)
class Start:
    """Where the losses begin."""

    table_id: str
    keys: Sequence[HashedKeys]
    corrections: Collection[str] = ()
    """The ids of the corrections that go. So does each cell that has the value of one."""
    written: Mapping[str, bool] = field(default_factory=dict)
    """The instances that a lost row's call wrote, and whether no other row's call can have."""
    is_quoted: Callable[[str], bool] = lambda text: False


def follow(losses: Losses, start: Start) -> None:
    """Add to `losses`. What is there already stays."""
    losses.tables.add(start.table_id)
    for keys in start.keys:
        losses.add_gone(start.table_id, keys)
    deleted = losses.store.catalog.instances(archived=True)
    for info in in_lineage_order([*deleted, *(each.info for each in losses.live.values())]):
        if not _is_reached(losses, start, info):
            continue
        losses.reached.add(info.id)
        losses.tables.add(info.table_id)
        for edge in info.lineage:  # rows that only a deleted instance had are still known by their keys
            for keys in losses.gone(edge.table_id) if edge.builder in _row_makers(info) else ():
                if keys.is_key and set(keys.columns) <= set(info.primary_key):
                    losses.add_gone(info.table_id, keys.but(is_key=keys.columns == info.primary_key))
        if instance := losses.live.get(info.id):
            _follow_instance(losses, start, instance)


def _row_makers(info: InstanceInfo) -> set[str | None]:
    return {None, *(each.name for each in info.builders if each.index)}


def _is_reached(losses: Losses, start: Start, info: InstanceInfo) -> bool:
    sources = (losses.source(info, edge) for edge in info.lineage)
    return (
        info.table_id in losses.tables
        or info.id in start.written
        or any(edge.instance_id in losses.reached or quotes_rows(edge) for edge in info.lineage)
        or any(each and each.info.id in losses.reached for each in sources)
    )


def _follow_instance(losses: Losses, start: Start, instance: Instance) -> None:
    info = instance.info
    loss = losses.of.setdefault(info.id, Loss())
    if not info.rows:
        loss.unsettled |= any(e.table != SELF and losses.is_harmed(info, e) for e in info.lineage)
        return
    keeps_old = any(each.settings.get("keep_old") for each in info.builders)
    is_carried = keeps_old or info.by_hand or not info.builders
    for keys in losses.gone(info.table_id) if is_carried else ():
        if set(keys.columns) <= info.columns.keys():
            loss.drop(losses.matching(instance, keys, keys.columns))
    for keys in start.keys if info.table_id == start.table_id else ():
        if names := keys.columns_in(info.columns, info.primary_key):
            loss.drop(losses.matching(instance, keys, names))
    if info.id in start.written:
        loss.drop(_written_rows(losses, start, instance))
    for edge in info.lineage:  # sources that an author declared
        if edge.builder is None and losses.is_harmed(info, edge):
            rows = losses.by_name(instance, edge.but(columns={}))
            loss.drop(_quoting_rows(start, instance, positions(info.rows)) if rows is None else rows)
    _erase_corrected(start, instance, loss)
    if info.edited and (origin := losses.live.get(info.origin or "")):
        _inherit(losses, instance, origin)
    else:
        for builder in info.builders:
            follow_builder(losses, instance, builder)
    loss.erased = {name: rows for name, rows in loss.erased.items() if name in info.columns}
    losses.erased_columns[info.table_id].update(loss.columns)
    if len(loss.dropped) and (info.primary_key or not info.builders):
        names = info.primary_key or instance.info.given_columns
        losses.add_gone(info.table_id, losses.hashed(instance, names, loss.dropped))


def _inherit(losses: Losses, instance: Instance, origin: Instance) -> None:
    """An edit ran no builder, so its cells read what those of its origin did."""
    loss, then = losses.of[instance.info.id], losses.of.get(origin.info.id, Loss())
    keys = [
        [each.column_info(name).digest for name in origin.info.primary_key] for each in (instance, origin)
    ]

    def now(rows: Rows) -> Rows:
        if keys[0] == keys[1] or not len(rows):
            return rows
        found = find_rows(instance.stored_key(), [column.take(rows) for column in origin.stored_key()])
        return np.sort(found[found >= 0])

    loss.drop(now(then.dropped))
    for name, rows in then.erased.items():
        loss.erase([name], now(rows))
    for builder in instance.info.builders:
        if not then.predicted.keys().isdisjoint(builder.columns):
            lose_classifier(losses, instance, builder)
        follow_classifier(losses, instance, builder)
    loss.by_column |= then.by_column
    loss.unsettled |= then.unsettled


def _erase_corrected(start: Start, instance: Instance, loss: Loss) -> None:
    for column in instance.info.schema if start.corrections else ():
        marks = instance.stored(column.name).marks.all() if column.corrected or column.confirmed else {}
        rows = [
            row
            for row, mark in marks.items()
            if isinstance(mark, Mark) and mark.kind.holds and mark.note in start.corrections
        ]
        loss.erase([column.name], np.array(rows, np.int64))


def _written_rows(losses: Losses, start: Start, instance: Instance) -> Rows:
    """The rows that a call added or changed, by writing this instance."""
    info = instance.info
    before = losses.store.catalog.latest(info.table_id, info.version, until=info.sequence - 1)
    rows, names = positions(info.rows), instance.info.given_columns
    if before and set(names) <= before.columns.keys():
        had = losses.hashed(losses.live[before.id], names, positions(before.rows))
        rows = np.flatnonzero(~had.among([instance.stored(name) for name in names], rows))
    return rows if start.written[info.id] else _quoting_rows(start, instance, rows)


def _quoting_rows(start: Start, instance: Instance, rows: Rows) -> Rows:
    def of_column(name: str) -> Rows:
        cells = keys_at([instance.stored(name)], rows)
        return np.compress([start.is_quoted(key_part(cell)) for (cell,) in cells], rows)

    return union(map(of_column, instance.info.columns))


def follow_builder(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    info, loss = instance.info, losses.of[instance.info.id]
    edges = (
        each for each in info.lineage if each.builder == builder.name and each.field != CORRECTIONS_FIELD
    )
    is_harmed = any(edge.table != SELF and losses.is_harmed(info, edge) for edge in edges)
    if is_harmed or (loss.size and not builder.index):
        stored = StoredBuilder(InstanceCache(losses.store), instance, builder, partial(losses.source, info))
        if builder.index:
            _follow_rows(losses, instance, builder, stored.row_maps(positions(info.rows)))
        else:
            _follow_cells(losses, instance, builder, stored, is_harmed)
    follow_classifier(losses, instance, builder)


def _hits(
    losses: Losses, instance: Instance, each: RowMap, *, only: bool = False, gone: bool = False
) -> Rows | None:
    """The rows that read a lost cell; with `only`, and no other; with `gone`, of a row that is dropped."""

    def lost(source: Instance, columns: Sequence[str]) -> Rows:
        return losses.of.get(source.info.id, Loss()).at(() if gone else columns)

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
        hits, harmed = (
            partial(_hits, losses, instance, each),
            [e for e in each.edges if losses.is_harmed(info, e)],
        )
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
    loss.unsettled |= (
        bool(builder.trace) and len(loss.dropped) == info.rows == 1
    )  # a total over no rows is a row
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
    loss.erase(columns, np.setdiff1d(np.flatnonzero(is_hit), loss.dropped))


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
        or (has_lost_rows and _had_lost_rows(losses, instance))
    ):
        lose_classifier(losses, instance, builder)


def _had_lost_rows(losses: Losses, instance: Instance) -> bool:
    """Whether an earlier instance of the table did, or may have. Of a deleted one there is no telling."""
    catalog, table_id = losses.store.catalog, instance.info.table_id
    earlier = (
        loss
        for name, loss in losses.of.items()
        if losses.live[name].info.table_id == table_id and name != instance.info.id
    )
    return any(
        len(loss.dropped) or loss.erased or loss.predicted for loss in earlier
    ) or not losses.reached.isdisjoint(catalog.instance_ids(table_id, archived=True))


def lose_classifier(losses: Losses, instance: Instance, builder: BuilderInfo) -> None:
    for name in builder.columns:
        losses.of[instance.info.id].predicted[name] = np.array(sorted(instance.predictions(name)), np.int64)
