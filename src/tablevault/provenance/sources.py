"""Open finished instances as the sources that references read."""

from contextlib import suppress
from dataclasses import dataclass, field

from tablevault.builders.references.source import Source
from tablevault.store.instances import Instance
from tablevault.store.lookup import instance_by_id
from tablevault.store.store import Store
from tablevault.values.column import Column


def source_of(instance: Instance, name: str | None = None) -> Source:
    info = instance.info
    artifacts = [column.name for column in info.schema if column.encoding == "artifact"]
    return Source(
        name or instance.table.name,
        info.rows,
        list(info.columns),
        info.primary_key,
        instance.stored,
        artifacts,
    )


def row_columns(instance: Instance | None) -> dict[str, Column]:
    """The columns of an instance's index builder, with their types and no cells."""
    if instance and not instance.archived:
        names = [name for each in instance.info.builders if each.index for name in each.columns]
        with suppress(FileNotFoundError):  # it was deleted just now
            return {name: instance.stored(name).blank for name in names}
    return {}


@dataclass
class InstanceCache:
    """Opens each instance once, so that its columns are loaded once."""

    store: Store
    _instances: dict[str, Instance | None] = field(default_factory=dict)
    _sources: dict[str, Source] = field(default_factory=dict)
    _owners: dict[Source, Instance] = field(default_factory=dict)

    def instance(self, instance_id: str | None) -> Instance | None:
        if instance_id and instance_id not in self._instances:
            self._instances[instance_id] = instance_by_id(self.store, instance_id)
        return self._instances.get(instance_id or "")

    def source(self, instance: Instance) -> Source:
        if instance.info.id not in self._sources:
            source = self._sources[instance.info.id] = source_of(instance)
            self._owners[source] = instance
        return self._sources[instance.info.id]

    def owner(self, source: Source) -> Instance:
        return self._owners[source]
