"""The instances that an instance was made from."""

from collections.abc import Iterable

from tablevault.store.instances import Instance
from tablevault.store.lookup import instance_by_id
from tablevault.store.records import CORRECTIONS_FIELD, SELF, Edge, InstanceInfo
from tablevault.store.store import Store


def source_ids(info: InstanceInfo) -> list[str]:
    return list(dict.fromkeys(edge.instance_id for edge in info.lineage if edge.instance_id))


def ancestry(store: Store, instance: Instance, *, with_edited: bool) -> dict[str, Instance]:
    """It and everything upstream, deleted or not, by id and oldest first.

    `with_edited` also follows each edit by hand back to the instance that it changed.
    """
    found, waiting = {instance.info.id: instance}, [instance.info]
    while waiting:
        info = waiting.pop()
        origin = [info.origin] if with_edited and info.edited and info.origin else []
        for instance_id in [*source_ids(info), *origin]:
            if instance_id not in found and (source := instance_by_id(store, instance_id)):
                found[instance_id] = source
                waiting.append(source.info)
    return dict(sorted(found.items(), key=lambda each: each[1].info.sequence))


def models_of(info: InstanceInfo) -> list[str]:
    """The models that its builders asked for."""
    return sorted({str(model) for builder in info.builders if (model := builder.settings.get("model"))})


def predicted_sources(store: Store, instance: Instance, edges: Iterable[Edge]) -> list[str]:
    """The columns with predicted cells, as `table.column`, that these edges of an instance lead back to."""
    known, found, seen = (
        ancestry(store, instance, with_edited=False),
        set[str](),
        set[tuple[str, str | None]](),
    )
    waiting = [(instance, edge) for edge in edges]
    while waiting:
        reader, edge = waiting.pop()
        source = reader if edge.table == SELF else known.get(edge.instance_id or "")
        if source is None or edge.field == CORRECTIONS_FIELD:
            continue
        read = [each for each in source.info.schema if each.name in edge.columns]
        found |= {f"{source.table.name}.{each.name}" for each in read if each.predicted}
        makers = {
            None,
            *(each.builder for each in read),
            *(each.name for each in source.info.builders if each.index),
        }
        new = {(source.info.id, name) for name in makers} - seen
        seen |= new
        waiting += [(source, each) for each in source.info.lineage if (source.info.id, each.builder) in new]
    return sorted(found)
