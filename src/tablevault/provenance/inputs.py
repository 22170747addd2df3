"""The tables that an execution reads, all as of one moment, and the lineage of what it read."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tablevault.builders.references.resolve import Use
from tablevault.builders.references.source import Source
from tablevault.engine.prepare import NotKnownYet
from tablevault.errors import NotFoundError
from tablevault.provenance.sources import source_of
from tablevault.store import names
from tablevault.store.instances import Instance
from tablevault.store.lookup import Snapshot, find_selected, find_table
from tablevault.store.records import SELF, Edge, TableInfo
from tablevault.store.store import Store
from tablevault.values.column import Frame


@dataclass(frozen=True)
class _Found:
    name: str
    selector: str | None
    instance: Instance | None
    """None for a metadata table."""


@dataclass
class PlannedTables:
    """In a plan of several tables: what the earlier ones would commit, as far as that is known."""

    instances: dict[tuple[str, str | None], Instance | None] = field(default_factory=dict)
    """By normal table name and version, None being what readers get. None where the rows are unknown."""
    new_tables: dict[str, TableInfo] = field(default_factory=dict)

    def find(self, name: str, selector: str | None) -> Instance | None:
        """None if the plan leaves that table as it is."""
        if (place := (names.normal(name), selector)) not in self.instances:
            return None
        if (found := self.instances[place]) is None:
            raise NotKnownYet
        return found


class Inputs:
    def __init__(
        self,
        store: Store,
        metadata: Callable[[str], Frame],
        snapshot: Snapshot | None = None,
        hold: Callable[[Instance], bool] = lambda instance: True,
        planned: PlannedTables | None = None,
    ) -> None:
        """`hold` locks an instance against deletion, and says whether it was still there."""
        self._store = store
        self._metadata = metadata
        self._snapshot = snapshot
        self._hold = hold
        self._planned = planned or PlannedTables()
        self._sources: dict[tuple[str, str | None], Source] = {}
        self._found: dict[Source, _Found] = {}

    def find(self, name: str, selector: str | None) -> Source:
        if (name, selector) not in self._sources:
            instance = None
            if name.startswith("_"):
                frame = self._metadata(name)
                source = Source(name, frame.length, list(frame.columns), (), frame.columns.__getitem__)
            else:
                instance = self._planned.find(name, selector)
                while instance is None or not self._hold(instance):
                    table = find_table(self._store, name, self._snapshot)
                    instance = find_selected(self._store, table, selector, self._snapshot)
                self._store.finish_commit()
                source = source_of(instance)
            self._sources[name, selector] = source
            self._found[source] = _Found(name, selector, instance)
        return self._sources[name, selector]

    def latest(self, table_id: str) -> list[Source]:
        """The latest instance of the table with this id, if it has one."""
        tables = self._snapshot.tables if self._snapshot else self._store.catalog.tables()
        try:
            return [self.find(table.name, None) for table in tables if table.id == table_id]
        except NotFoundError:
            return []

    def instance(self, source: Source) -> Instance | None:
        return self._found[source].instance if source in self._found else None

    def edge(self, builder: str | None, field: str, use: Use, own: Callable[[str], str | None]) -> Edge:
        """`own` gives the digest of a column of the instance being built, or None if it is not made yet."""
        found = self._found.get(use.source, _Found(SELF, None, None))
        instance = found.instance
        if instance:
            known = instance.info.columns
            digests = {name: known[name].digest for name in use.columns}
        elif found.name == SELF:
            digests = {name: digest for name in use.columns if (digest := own(name))}
        else:
            digests = {name: use.source.column(name).digest for name in use.columns}
        return Edge(
            builder=builder,
            field=field,
            reference=use.reference,
            table=found.name,
            table_id=instance.table.id if instance else None,
            selector=found.selector,
            instance_id=instance.info.id if instance else None,
            columns=digests,
            primary_key=tuple(use.source.primary_key),
            whole=use.whole,
        )
