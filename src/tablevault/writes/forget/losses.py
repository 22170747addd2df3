"""What each instance loses, as far as that is known yet."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa

from tablevault.provenance.sources import has_cells_read
from tablevault.store.corrections import correction_history
from tablevault.store.instances import Instance, live_instances
from tablevault.store.layout import Layout
from tablevault.store.records import SELF, Edge, InstanceInfo
from tablevault.store.shared import unsettled
from tablevault.store.store import Store
from tablevault.store.tombstones import HashedKeys, Tombstone, all_tombstones, key_hash, keys_at, unapplied
from tablevault.values import tagged
from tablevault.values.column import Rows, positions
from tablevault.values.records import Mutable, Record

_QUOTING = {
    "_calls": {"key", "result", "error", "prompt", "request", "reply", "detail", "reads"},
    "_corrections": {"key", "value", "replaced", "reason"},
    "_operations": {"error", "description", "arguments", "notes"},
    "_instances": {"description", "notes"},
}
"""The columns of the metadata tables that may quote any row."""


def union(rows: Iterable[Rows]) -> Rows:
    some = [each for each in rows if len(each)]
    return np.unique(np.concatenate(some)) if some else positions(0)


def digests(instance: Instance, names: Sequence[str] | None = None) -> tuple[str, ...]:
    """Of some columns, or else of the key. They are equal for instances that have the same cells there."""
    return tuple(instance.column_info(name).digest for name in names or instance.info.primary_key)


class ForgetScope(Record, frozen=True):
    """Where tombstones are applied. By default, to all that the vault holds."""

    only: Collection[str] | None = None
    """The ids of some instances, segments and operations. The rest has passed through them already."""
    borrowed: Sequence[Instance] = ()
    """Instances as they were before this vault forgot the rows, which is how those in `only` read them."""
    is_check: bool = False
    """It may all be clean. So only what can be shown to hold the rows goes, and nothing for a doubt."""

    def has(self, name: str) -> bool:
        return self.only is None or name in self.only or any(name == e.info.id for e in self.borrowed)


def outstanding(layout: Layout) -> list[tuple[list[Tombstone], ForgetScope]]:
    """What a pull has still to pass through tombstones, and then what an earlier release may have missed."""
    left, known = unsettled(layout), all_tombstones(layout)
    work = [
        ([each for each in known if each.id in left.tombstones], ForgetScope(set(left.arrived) or None)),
        ([each for each in known if each.id in left.checks], ForgetScope(set(left.arrived), is_check=True)),
        (unapplied(layout), ForgetScope(is_check=True)),
    ]
    return [each for each in work if each[0]]


class Loss(Mutable):
    """Of one instance. Rows are its positions before any is dropped, in order."""

    dropped: Rows = msgspec.field(default_factory=lambda: positions(0))
    erased: dict[str, Rows] = {}
    """By column: the cells that become failed. Some may be in dropped rows."""
    predicted: dict[str, Rows] = {}
    """By column: cells that become failed since their cascade learnt from a lost row. They quote none."""
    spared: dict[str, Rows] = {}
    """By column: cells that lose their calls, and keep the verdict that stands in them."""
    source_rows: pa.Table | None = None
    """For a query whose sources have shifted: its rows' sources, as running it again gave them."""
    by_column: set[str] = set()
    """The builders that may have read the rows for any of their cells."""
    unsettled: bool = False

    def drop(self, rows: Rows) -> None:
        self.dropped = union([self.dropped, rows])

    def erase(self, columns: Iterable[str], rows: Rows) -> None:
        for name in columns if len(rows) else ():
            self.erased[name] = np.union1d(self.erased.get(name, rows), rows)

    def at(self, columns: Collection[str]) -> Rows:
        """The rows that lose a cell of these columns."""
        return union([self.holding(columns), *(self.predicted[n] for n in columns if n in self.predicted)])

    def holding(self, columns: Iterable[str]) -> Rows:
        """Those of them whose cells may hold something of a lost row."""
        return union([self.dropped, *(self.erased[name] for name in columns if name in self.erased)])

    def with_spared(self, columns: Sequence[str]) -> Rows:
        """The rows that lose what was computed for these columns."""
        return union([self.at(columns), *(self.spared[name] for name in columns if name in self.spared)])

    def failed(self, columns: Collection[str]) -> Rows:
        """Those of them that stay."""
        return np.setdiff1d(self.at(columns), self.dropped)

    @property
    def size(self) -> int:
        cells = [*self.erased.values(), *self.predicted.values(), *self.spared.values()]
        return len(self.dropped) + sum(map(len, cells))

    @property
    def columns(self) -> set[str]:
        """Those that lose cells of rows that stay."""
        return {name for name in (*self.erased, *self.predicted) if len(self.failed([name]))}


class Losses:
    def __init__(self, store: Store, scope: ForgetScope) -> None:
        self.store, self.scope = store, scope
        self.live = {each.info.id: each for each in (*live_instances(store), *scope.borrowed)}
        deleted = [each for each in store.catalog.instances(archived=True) if each.id not in self.live]
        self.infos = [*deleted, *(each.info for each in self.live.values())]
        self.histories = {t.id: correction_history(store.layout, t) for t in store.catalog.tables()}
        """Each table's corrections, by its id."""
        self.covered: set[str] = set()
        """The ids of the tables that the rows were forgotten in."""
        self.has_stand_ins = False
        """Some instance was judged by another than the one that it read, which may come later in the walk."""
        self.salt = secrets.token_hex(16)
        self._stand_ins: dict[tuple[str, str | None], Instance | None] = {}
        self._hashes: dict[tuple[object, ...], frozenset[str]] = {}
        self._matched: dict[tuple[object, ...], Rows] = {}

    def begin_walk(self, kept: Collection[str] | None) -> None:
        """With no `kept`, only the cells that are known to come from a lost row by their own inputs are lost.

        Those decide which verdicts go. Given the ids of those that stay, all that may hold a row is lost.
        """
        self.kept, self.tables = kept, set(self.covered)
        self.has_doubts = False
        """With no `kept`: some cells were passed over, as only a shared or unknown input may hold a row."""
        self.altered_corrections: set[str] = set()
        self.of: dict[str, Loss] = {}
        """For each live instance that lineage leads to from the table, even if it loses nothing."""
        self.reached: set[str] = set()
        """Those, and the deleted ones that it leads to."""
        self.erased_columns: dict[str, set[str]] = defaultdict(set)
        self._gone: dict[str, dict[HashedKeys, set[str]]] = defaultdict(lambda: defaultdict(set))

    def source(self, reader: InstanceInfo, edge: Edge) -> Instance | None:
        """The instance that an edge read. If that is deleted or has shifted, any with the very same cells."""
        if (found := self.live.get(edge.instance_id or "")) and has_cells_read(found, edge):
            return found
        if (place := (reader.id, edge.instance_id)) not in self._stand_ins and edge.instance_id:
            edges = [each for each in reader.lineage if each.instance_id == edge.instance_id and each.columns]
            others = (e for e in self.live.values() if e.table.id == edge.table_id and e.info.id != reader.id)
            alike = (each for each in others if all(has_cells_read(each, read) for read in edges))
            self._stand_ins[place] = next(alike, None) if edges else None
            self.has_stand_ins |= bool(self._stand_ins[place])
        return self._stand_ins.get(place)

    def shifted(self, reader: InstanceInfo, edge: Edge) -> Instance | None:
        """The instance that an edge read, if it has lost rows or cells that the reader does not know of."""
        return None if self.source(reader, edge) else self.live.get(edge.instance_id or "")

    def of_table(self, table_ids: Collection[str]) -> list[Instance]:
        """Oldest first."""
        found = (each for each in self.live.values() if each.info.table_id in table_ids)
        return sorted(found, key=lambda each: each.info.sequence)

    def harmed(self, reader: InstanceInfo, edge: Edge, columns: Iterable[str] | None = None) -> Rows | None:
        """The source's rows that lose a cell which the edge read. None if any might, and none can be told."""
        columns = list(edge.columns if columns is None else columns)
        if edge.table == SELF:
            return self.of[reader.id].with_spared(columns)
        if edge.instance_id is None:
            is_altered = bool(self.altered_corrections) or edge.table.lower() != "_corrections"
            is_unknown = quotes_rows(edge) and is_altered and not self.scope.is_check
        elif source := self.source(reader, edge):
            return self.of[source.info.id].at(columns) if source.info.id in self.of else positions(0)
        else:
            is_reached = edge.instance_id in self.reached or edge.table_id in self.covered
            is_unknown = is_reached and (edge.instance_id in self.live or not self.scope.is_check)
        return None if is_unknown else positions(0)

    def is_harmed(self, reader: InstanceInfo, edge: Edge, columns: Iterable[str] | None = None) -> bool:
        return (rows := self.harmed(reader, edge, columns)) is None or len(rows) > 0

    def dropped(self, reader: InstanceInfo, edge: Edge) -> Rows:
        rows = self.harmed(reader, edge, ())
        return positions(0) if rows is None else rows

    def add_gone(self, table_id: str, keys: HashedKeys) -> None:
        self._gone[table_id][keys.but(hashes=frozenset())] |= keys.hashes

    def gone(self, table_id: str | None) -> list[HashedKeys]:
        """The keys of the rows that any instance of a table has lost."""
        found = self._gone.get(table_id or "", {})
        return [keys.but(hashes=frozenset(hashes)) for keys, hashes in found.items()]

    def hashed(self, instance: Instance, names: Sequence[str], rows: Rows) -> HashedKeys:
        if (place := (rows.tobytes(), *digests(instance, names))) not in self._hashes:
            cells = keys_at([instance.stored(name) for name in names], rows)
            self._hashes[place] = frozenset(key_hash(self.salt, each) for each in cells)
        is_key = tuple(names) == instance.info.primary_key
        return HashedKeys(columns=tuple(names), is_key=is_key, salt=self.salt, hashes=self._hashes[place])

    def matching(self, instance: Instance, keys: HashedKeys, names: Sequence[str]) -> Rows:
        """The rows whose cells in `names` are among `keys`. Parts that instances share are hashed once."""
        if (whole := (keys, *digests(instance, names))) in self._matched:
            return self._matched[whole]
        columns, found = [instance.stored(name) for name in names], []
        for start, stop in pairwise(columns[0].starts if instance.info.rows else ()):
            rows = np.arange(start, stop, dtype=np.int64)
            if (place := (keys, *(column.identity(rows) for column in columns))) not in self._matched:
                self._matched[place] = np.flatnonzero(keys.among(columns, rows))
            found.append(start + self._matched[place])
        self._matched[whole] = union(found)
        return self._matched[whole]

    def by_name(self, instance: Instance, edge: Edge) -> Rows | None:
        """The rows that have the key of a harmed source row. None unless it has that key's columns."""
        info, key = instance.info, edge.primary_key
        if not key or not set(key) <= info.columns.keys():
            return None
        known = [each for each in self.gone(edge.table_id) if set(each.columns) <= info.columns.keys()]
        source, rows = self.source(info, edge), self.harmed(info, edge)
        if source and rows is not None:
            known.append(self.hashed(source, key, rows))
        elif not known or not self.erased_columns[edge.table_id or ""].isdisjoint(edge.columns):
            return None
        return union(self.matching(instance, each, each.columns) for each in known)

    def with_key_in(self, instance: Instance, edge: Edge, name: str) -> Rows | None:
        """The rows that have a lost source row's key in a column. None if kept source rows lost cells too."""
        known = [each for each in self.gone(edge.table_id) if each.columns == edge.primary_key]
        is_told = known and self.erased_columns[edge.table_id or ""].isdisjoint(edge.columns)
        if not is_told or name not in instance.info.columns or self.source(instance.info, edge):
            return None
        return union(self.matching(instance, each, [name]) for each in known)

    def with_gone_keys(self, instance: Instance, table_id: str | None) -> Rows:
        """The rows that have the key of one that a table has lost."""
        known = (each for each in self.gone(table_id) if set(each.columns) <= instance.info.columns.keys())
        return union(self.matching(instance, each, each.columns) for each in known)

    def key_test(self, table_id: str) -> Callable[[str], bool]:
        """Tells whether a key, as records name a row, is gone."""
        gone = [each for each in self.gone(table_id) if each.is_key]

        def is_gone(text: str) -> bool:
            key = tagged.decode(text.encode())
            return any(e.has(key if len(e.columns) > 1 and type(key) is list else [key]) for e in gone)

        return is_gone


def quotes_rows(edge: Edge) -> bool:
    return not _QUOTING.get(edge.table.lower(), set()).isdisjoint(edge.columns)


def row_edges(info: InstanceInfo) -> list[Edge]:
    """What its rows were made from, or were declared to come from."""
    return [edge for edge in info.lineage if edge.builder in (None, info.index and info.index.name)]
