"""Open instances as the sources that references read, and record what was read of them."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from tablevault.builders.references.resolve import Use
from tablevault.builders.references.source import Source
from tablevault.errors import NotFoundError
from tablevault.store import lookup
from tablevault.store.building import InstanceBuilder
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.records import SELF, ColumnInfo, Edge, TableInfo
from tablevault.store.store import Store
from tablevault.store.tables import current_version
from tablevault.values.column import Column, Frame
from tablevault.values.records import Mutable


class InstanceSource(Source):
    """A finished instance. `written` and `selector` are how a reference named it."""

    def __init__(self, instance: Instance, written: str | None = None, selector: str | None = None) -> None:
        info, name = instance.info, instance.table.name
        artifacts = [column.name for column in instance.artifact_columns]
        super().__init__(name, info.rows, list(info.columns), info.primary_key, instance.stored, artifacts)
        self.instance, self.written, self.selector = instance, written or name, selector


def instance_of(source: Source) -> Instance | None:
    """None for a metadata table, and for the instance that is being made."""
    return source.instance if isinstance(source, InstanceSource) else None


def written_name(source: Source) -> str:
    """What names a source in a reference."""
    if not isinstance(source, InstanceSource):
        return source.name
    return f"{source.written}({source.selector})" if source.selector else source.written


def finder(store: Store, version: str | None) -> Callable[[str, str | None], Source]:
    """Gives what a version of any table reads under a source's name, and an id or version of it."""
    view = store.for_reader(version)
    return lambda name, selector: InstanceSource(
        lookup.find_selected(view, lookup.find_table(view, name), selector)
    )


def source_so_far(
    instance: InstanceBuilder, more: Collection[str] = (), artifacts: Collection[str] = ()
) -> Source:
    """What `self` reads: the columns that an instance has so far, and `more` that are being made."""
    info = instance.info
    with_files = [*(each.name for each in info.schema if each.encoding == "artifact"), *artifacts]
    names = [*info.columns, *more]
    return Source(info.table, info.rows, names, info.primary_key, instance.stored, with_files)


def edge_of(builder: str | None, place: str, use: Use, own: Mapping[str, ColumnInfo] = {}) -> Edge:
    """`own` has the columns of the instance being made. One that is not made yet is left out."""
    source = use.source
    edge = Edge(builder=builder, field=place, reference=use.reference, table=SELF, columns={})
    edge = edge.but(primary_key=tuple(source.primary_key), whole=use.whole)
    if isinstance(source, InstanceSource):
        info, own = source.instance.info, source.instance.info.columns
        edge = edge.but(table=source.written, selector=source.selector)
        edge = edge.but(table_id=info.table_id, instance_id=info.id)
    elif source.name.startswith("_"):
        return edge.but(table=source.name, columns={name: source.column(name).digest for name in use.columns})
    return edge.but(columns={name: own[name].digest for name in use.columns if name in own})


def has_cells_read(instance: Instance, edge: Edge) -> bool:
    """Whether an instance has the very cells that an edge read, in the same rows.

    The instance that was read may not: `forget` in another vault can have revised it.
    """
    known = instance.info.columns
    return all(name in known and known[name].digest == digest for name, digest in edge.columns.items())


def row_columns(instance: Instance | None) -> dict[str, Column]:
    """The columns of an instance's index builder, with their types and no cells."""
    if instance and not instance.archived:
        names = [name for each in instance.info.builders if each.index for name in each.columns]
        with suppress(FileNotFoundError):  # it was deleted just now
            return {name: instance.stored(name).blank for name in names}
    return {}


class InstanceCache(Mutable):
    """Opens each instance once, so that its columns are loaded once."""

    store: Store
    _instances: dict[str, Instance | None] = {}
    _sources: dict[str, Source] = {}

    def instance(self, instance_id: str | None) -> Instance | None:
        if instance_id and instance_id not in self._instances:
            self._instances[instance_id] = instance_by_id(self.store, instance_id)
        return self._instances.get(instance_id or "")

    def source(self, instance: Instance) -> Source:
        if instance.info.id not in self._sources:
            self._sources[instance.info.id] = InstanceSource(instance)
        return self._sources[instance.info.id]

    def read_by(self, edge: Edge) -> Instance | None:
        """The instance that an edge read, unless it is deleted or its rows have shifted since."""
        found = self.instance(edge.instance_id)
        return found if found and not found.archived and has_cells_read(found, edge) else None

    def read_or_current(self, edge: Edge) -> Instance | None:
        found = self.instance(edge.instance_id)
        if found is None or not found.archived:
            return found
        return lookup.current_instance(self.store.for_reader(found.info.version), found.table)


class PlannedTables(Mutable):
    """In a plan of several tables: what the earlier ones would commit, as far as that is known."""

    instances: dict[str, dict[str, Instance | None]] = {}
    """By table id and version. None where the rows are unknown."""
    new_tables: dict[str, TableInfo] = {}

    def find(self, store: Store, name: str, selector: str | None) -> Instance | None:
        """None if the plan leaves what the reference reads as it is."""
        new = (each for each in self.new_tables.values() if each.is_named(name))
        table = next(new, None) or (store.catalog.table_named(name) if self.instances else None)
        if table is None or not (planned := self.instances.get(table.id)):
            return None
        stored = store.catalog.versions(table.id)
        version = selector or lookup.version_read(store, table, [*planned, *stored].__contains__)
        version = version or current_version(store.catalog, table) or list(planned)[-1]
        if version in planned and planned[version] is None:
            raise NotKnownYet
        return planned.get(version)


class Inputs(Mutable, eq=False):
    """The sources that one run reads, each opened once."""

    store: Store
    metadata: Callable[[str], Frame]
    snapshot: lookup.Snapshot | None = None
    hold: Callable[[Instance], bool] = lambda instance: True
    """Locks an instance against deletion, and says whether it was still there."""
    planned: PlannedTables | None = None
    _sources: dict[tuple[str, str | None], Source] = {}

    def find(self, name: str, selector: str | None) -> Source:
        if (name, selector) not in self._sources:
            if name.startswith("_"):
                frame = self.metadata(name)
                source = Source(name, frame.length, list(frame.columns), (), frame.columns.__getitem__)
            else:
                instance = self.planned.find(self.store, name, selector) if self.planned else None
                while instance is None or not self.hold(instance):
                    table = lookup.find_table(self.store, name, self.snapshot)
                    instance = lookup.find_selected(self.store, table, selector, self.snapshot)
                self.store.finish_commit()
                source = InstanceSource(instance, name, selector)
            self._sources[name, selector] = source
        return self._sources[name, selector]

    def latest(self, table_id: str) -> list[Source]:
        """The latest instance of the table with this id, if it has one."""
        tables = self.snapshot.tables if self.snapshot else self.store.catalog.tables()
        try:
            return [self.find(table.name, None) for table in tables if table.id == table_id]
        except NotFoundError:
            return []


class NotKnownYet(Exception):
    """From a `Find` or its sources, when builders are checked ahead of the tables that they read."""
