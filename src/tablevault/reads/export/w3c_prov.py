"""An instance's lineage as W3C PROV-JSON."""

from collections import defaultdict
from typing import Any
from urllib.parse import quote

from tablevault.reads.export.ancestry import ancestry, source_ids
from tablevault.store.arrivals import ingested_files
from tablevault.store.instances import Instance
from tablevault.store.records import InstanceInfo
from tablevault.store.store import Store

_NAMESPACE = "urn:tablevault:"


def prov_document(store: Store, instance: Instance) -> dict[str, Any]:
    """Instances, ingested files and builders are entities, operations activities, and authors agents."""
    document = _Document(store)
    for each in ancestry(store, instance, with_edited=True).values():
        document.add(each)
    return {"prefix": {"tv": _NAMESPACE}, **document.records}


def _name(kind: str, *parts: str) -> str:
    return "tv:" + "/".join([kind, *(quote(part, safe="", errors="backslashreplace") for part in parts)])


def _typed(name: str) -> dict[str, Any]:
    return {"prov:type": {"$": name, "type": "xsd:QName"}}


class _Document:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.records: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)

    def add(self, instance: Instance) -> None:
        info = instance.info
        entity, activity = _name("instance", info.id), _name("operation", info.operation)
        self.records["entity"][entity] = {
            **_typed("tv:Instance"),
            "prov:label": instance.table.name,
            "tv:version": info.version,
            "tv:description": info.description,
            "tv:rows": info.rows,
            "tv:deleted": instance.archived,
        }
        if predicted := sum(column.predicted for column in info.schema):
            self.records["entity"][entity]["tv:predictedCells"] = predicted
        agent = self._operation(info)
        self._relate("wasGeneratedBy", entity=entity, activity=activity, time=info.created)
        self._relate("wasAttributedTo", entity=entity, agent=agent)
        self._relate("wasAssociatedWith", activity=activity, agent=agent)
        inputs = self._inputs(instance)
        for source, kind in inputs.items():
            self._relate("used", activity=activity, entity=source)
            self._relate("wasDerivedFrom", kind, generatedEntity=entity, usedEntity=source, activity=activity)
        if not info.edited:
            self._builders(instance, activity, agent)

    def _inputs(self, instance: Instance) -> dict[str, str | None]:
        """The entities that an instance derives from, each with the kind of derivation."""
        info, inputs = instance.info, dict[str, str | None]()
        if info.edited and info.origin:  # no builder ran, so only the author's own sources are new
            named = [edge.instance_id for edge in info.lineage if edge.instance_id and not edge.builder]
            inputs |= {_name("instance", each): None for each in named}
            return {**inputs, _name("instance", info.origin): "prov:Revision"}
        for path, checksum in ingested_files(instance):
            inputs[name := _name("file", checksum or path)] = "prov:PrimarySource"
            self.records["entity"][name] = {**_typed("tv:File"), "prov:location": path}
        return inputs | {_name("instance", each): None for each in source_ids(info)}

    def _operation(self, info: InstanceInfo) -> str:
        """Add the operation that made an instance. Gives its agent."""
        operation = self._store.catalog.operation(info.operation)
        facts = {}
        if operation:
            times = {"prov:startTime": operation.started, "prov:endTime": operation.ended or info.created}
            facts = {"prov:label": operation.kind, **times}
        self.records["activity"][activity := _name("operation", info.operation)] = facts
        if operation and operation.parent:
            self.records["activity"].setdefault(parent := _name("operation", operation.parent), {})
            self._relate("wasInformedBy", informed=activity, informant=parent)
        author = operation.root_author if operation else info.author
        self.records["agent"][agent := _name("author", author)] = {"prov:label": author}
        return agent

    def _builders(self, instance: Instance, activity: str, author: str) -> None:
        texts = instance.builder_texts()
        for builder in instance.info.builders:
            self.records["entity"][plan := _name("builder", instance.info.id, builder.name)] = {
                **_typed("prov:Plan"),
                "prov:label": builder.name,
                "prov:value": texts[builder.name],
                "tv:column": list(builder.columns),
            }
            agent = author
            if model := builder.settings.get("model"):
                agent = _name("model", str(model))
                self.records["agent"][agent] = {**_typed("prov:SoftwareAgent"), "prov:label": str(model)}
                self._relate("actedOnBehalfOf", delegate=agent, responsible=author, activity=activity)
            self._relate("wasAssociatedWith", activity=activity, agent=agent, plan=plan)

    def _relate(self, relation: str, kind: str | None = None, **ends: str) -> None:
        listed = self.records[relation]
        record = {f"prov:{name}": value for name, value in ends.items()}
        listed[f"_:{relation}{len(listed) + 1}"] = record | (_typed(kind) if kind else {})
