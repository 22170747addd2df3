"""Follow lineage from the chosen rows through every instance, sources first."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from tablevault.store.instances import Instance
from tablevault.store.records import CORRECTIONS_FIELD, SELF, Correction, Edge, InstanceInfo
from tablevault.store.tombstones import HashedKeys, key_part, keys_at
from tablevault.values.column import Rows, positions
from tablevault.values.keys import find_rows
from tablevault.values.records import Record
from tablevault.writes.forget import builders
from tablevault.writes.forget.identity import twins
from tablevault.writes.forget.losses import Loss, Losses, digests, quotes_rows, row_edges, union


class Start(Record, frozen=True):
    """Where the losses begin."""

    rows: Mapping[str, Rows]
    """By the id of each instance of the tables that they were forgotten in."""
    keys: Sequence[tuple[str, HashedKeys]]
    """Each key that the rows have had, with the id of such a table."""
    corrections: Mapping[str, Correction] = {}
    """The corrections that go, by id. So does each cell that has the value of one."""
    written: Mapping[str, bool] = {}
    """The instances that a lost row's call wrote, and whether no other row's call can have."""
    is_quoted: Callable[[str], bool] = lambda text: False


def follow(losses: Losses, start: Start) -> None:
    """Add to `losses`. What is there already stays."""
    declared: dict[str, list[Edge]] = defaultdict(list)  # by table: the sources of its deleted instances
    for table_id, keys in start.keys:
        losses.add_gone(table_id, keys)
    for info in _in_lineage_order(losses):
        is_start = info.table_id in losses.tables or info.id in start.written
        if not (is_start or any(_is_reached(losses, info, edge) for edge in info.lineage)):
            continue
        losses.reached.add(info.id)
        losses.tables.add(info.table_id)
        for edge in row_edges(info):  # rows that only a deleted instance had are still known by their keys
            for keys in losses.gone(edge.table_id):
                is_key = keys.is_key or keys.columns == edge.primary_key
                if is_key and set(keys.columns) <= set(info.primary_key):
                    losses.add_gone(info.table_id, keys.but(is_key=keys.columns == info.primary_key))
        own = [edge for edge in info.lineage if edge.builder is None and edge.field != CORRECTIONS_FIELD]
        if info.id not in losses.live:
            declared[info.table_id] += own if losses.scope.has(info.id) else []
        elif losses.scope.has(info.id):
            _follow_instance(losses, start, losses.live[info.id], [*own, *declared[info.table_id]])


def _is_reached(losses: Losses, info: InstanceInfo, edge: Edge) -> bool:
    if edge.instance_id in losses.reached or edge.table_id in losses.covered or quotes_rows(edge):
        return True
    return (source := losses.source(info, edge)) is not None and source.info.id in losses.reached


def _follow_instance(losses: Losses, start: Start, instance: Instance, declared: Sequence[Edge]) -> None:
    info = instance.info
    loss = losses.of.setdefault(info.id, Loss())
    if not info.rows:
        loss.unsettled |= any(e.table != SELF and losses.is_harmed(info, e) for e in info.lineage)
        return
    if info.by_hand or not info.builders or any(each.settings.get("keep_old") for each in info.builders):
        loss.drop(losses.with_gone_keys(instance, info.table_id))
    loss.drop(start.rows.get(info.id, positions(0)))
    if info.id in start.written:
        loss.drop(_written_rows(losses, start, instance))
    for edge in declared:
        if losses.is_harmed(info, edge):
            loss.drop(_copied_rows(losses, start, instance, edge))
    for column in info.schema:
        if start.corrections and (column.corrected or column.confirmed):
            marks = instance.marks(column.name)
            rows = [row for row, mark in marks if mark.kind.holds and mark.note in start.corrections]
            loss.erase([column.name], np.array(rows, np.int64))
    if info.edited and info.origin in losses.of:
        _inherit(losses, instance, losses.live[info.origin])
    else:
        for builder in info.builders:
            builders.follow_builder(losses, instance, builder)
    loss.erased = {name: rows for name, rows in loss.erased.items() if name in info.columns}
    losses.erased_columns[info.table_id].update(loss.columns)
    if len(loss.dropped) and (info.primary_key or not info.builders):
        names = info.primary_key or instance.info.given_columns
        losses.add_gone(info.table_id, losses.hashed(instance, names, loss.dropped))


def _copied_rows(losses: Losses, start: Start, instance: Instance, edge: Edge) -> Rows:
    """Of rows that came from outside: those with a lost row's key, or else with its cells or its text."""
    if (rows := losses.by_name(instance, edge.but(columns={}))) is not None:
        return rows
    rows = _quoting_rows(start, instance, positions(instance.info.rows))
    source = losses.source(instance.info, edge)
    return union([rows, twins(source, losses.dropped(instance.info, edge), instance)]) if source else rows


def _inherit(losses: Losses, instance: Instance, origin: Instance) -> None:
    """An edit ran no builder, so its cells read what those of its origin did."""
    loss, then = losses.of[instance.info.id], losses.of.get(origin.info.id, Loss())
    has_same_rows = digests(instance, origin.info.primary_key) == digests(origin)

    def now(rows: Rows) -> Rows:
        if has_same_rows or not len(rows):
            return rows
        found = find_rows(instance.stored_key(), [column.take(rows) for column in origin.stored_key()])
        return np.sort(found[found >= 0])

    loss.drop(now(then.dropped))
    for name, rows in (*then.erased.items(), *then.spared.items()):
        builders.erase_computed(losses, instance, name, now(rows))
    if then.source_rows is not None:
        loss.source_rows = then.source_rows if has_same_rows else pa.table({})
    for builder in instance.info.builders:
        if not then.predicted.keys().isdisjoint(builder.columns):
            builders.lose_classifier(losses, instance, builder)
        builders.follow_classifier(losses, instance, builder)
    loss.by_column |= then.by_column
    loss.unsettled |= then.unsettled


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
    columns = (keys_at([instance.stored(name)], rows) for name in instance.info.columns)
    return union(np.compress([start.is_quoted(key_part(cell)) for (cell,) in each], rows) for each in columns)


def _in_lineage_order(losses: Losses) -> list[InstanceInfo]:
    """Each after its sources, to which a pull may have given a later `sequence`.

    One whose source was deleted is judged by that table's other instances, so it comes after those too.
    """
    unseen = {info.id: info for info in sorted(losses.infos, key=lambda info: info.sequence)}

    def sources(info: InstanceInfo) -> Iterator[str | None]:
        yield from (info.origin, info.merged_with or None)
        for edge in info.lineage:
            yield edge.instance_id
            if edge.instance_id and edge.instance_id not in losses.live:
                yield from (each.info.id for each in builders.successors(losses, edge))

    ordered, path = [], list[InstanceInfo]()
    for first in list(unseen):
        path += [unseen.pop(first)] if first in unseen else []
        while path:
            if source := next((each for each in sources(path[-1]) if each and each in unseen), None):
                path.append(unseen.pop(source))
            else:
                ordered.append(path.pop())
    return ordered
