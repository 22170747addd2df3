"""The instances that an instance was made from, also as W3C PROV-JSON and as OpenLineage events."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from tablevault.errors import counted
from tablevault.provenance.flows import flows
from tablevault.store.arrivals import ingested_files
from tablevault.store.instances import Instance, instance_by_id
from tablevault.store.records import CORRECTIONS_FIELD, SELF, ColumnInfo, Edge, InstanceInfo
from tablevault.store.store import Store

_PRODUCER = "urn:tablevault:export"
_SPEC = "https://openlineage.io/spec"
_FACETS = {
    "schema": ("1-2-0", "SchemaDatasetFacet"),
    "version": ("1-0-1", "DatasetVersionDatasetFacet"),
    "documentation": ("1-1-0", "DocumentationDatasetFacet"),
    "columnLineage": ("1-2-0", "ColumnLineageDatasetFacet"),
    "outputStatistics": ("1-0-2", "OutputStatisticsOutputDatasetFacet"),
}


def source_ids(info: InstanceInfo, *, with_edited: bool = False) -> list[str]:
    """The instances that were read. `with_edited` adds the one that an edit by hand changed."""
    origin = info.origin if with_edited and info.edited else None
    return list(dict.fromkeys(filter(None, [*(edge.instance_id for edge in info.lineage), origin])))


def ancestry(store: Store, instance: Instance, *, with_edited: bool) -> dict[str, Instance]:
    """An instance and everything upstream, deleted or not, by id and oldest first.

    `with_edited` also follows each edit by hand back to the instance that it changed.
    """
    found, waiting = {instance.info.id: instance}, [instance.info]
    while waiting:
        for instance_id in source_ids(waiting.pop(), with_edited=with_edited):
            if instance_id not in found and (source := instance_by_id(store, instance_id)):
                found[instance_id] = source
                waiting.append(source.info)
    return dict(sorted(found.items(), key=lambda each: each[1].info.sequence))


def predicted_sources(store: Store, instance: Instance, edges: Iterable[Edge]) -> list[str]:
    """The columns with predicted cells, as `table.column`, that these edges of an instance lead back to."""
    known = ancestry(store, instance, with_edited=False)
    found, seen = set[str](), set[tuple[str, str | None]]()
    waiting = [(instance, edge) for edge in edges]
    while waiting:
        reader, edge = waiting.pop()
        source = reader if edge.table == SELF else known.get(edge.instance_id or "")
        if source is None or edge.field == CORRECTIONS_FIELD:
            continue
        read = [each for each in source.info.schema if each.name in edge.columns]
        found |= {f"{source.table.name}.{each.name}" for each in read if each.predicted}
        index = source.info.index
        makers = {None, index.name if index else None, *(each.builder for each in read)}
        new = {(source.info.id, name) for name in makers} - seen
        seen |= new
        waiting += [(source, each) for each in source.info.lineage if (source.info.id, each.builder) in new]
    return sorted(found)


def prov_document(store: Store, instance: Instance, stale: list[str]) -> dict[str, Any]:
    """Instances, ingested files and builders are entities, operations activities, and authors agents."""
    document = _ProvDocument(store)
    for each in ancestry(store, instance, with_edited=True).values():
        document.add(each)
    if stale:
        document.records["entity"][_prov_name("instance", instance.info.id)]["tv:stale"] = stale
    return {"prefix": {"tv": "urn:tablevault:"}, **document.records}


def _prov_name(kind: str, *parts: str) -> str:
    return "tv:" + "/".join([kind, *(quote(part, safe="", errors="backslashreplace") for part in parts)])


def _typed(name: str) -> dict[str, Any]:
    return {"prov:type": {"$": name, "type": "xsd:QName"}}


class _ProvDocument:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.records: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)

    def add(self, instance: Instance) -> None:
        info = instance.info
        entity, activity = _prov_name("instance", info.id), _prov_name("operation", info.operation)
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
            inputs |= {_prov_name("instance", each): None for each in named}
            return {**inputs, _prov_name("instance", info.origin): "prov:Revision"}
        for path, checksum in ingested_files(instance):
            inputs[name := _prov_name("file", checksum or path)] = "prov:PrimarySource"
            self.records["entity"][name] = {**_typed("tv:File"), "prov:location": path}
        return inputs | {_prov_name("instance", each): None for each in source_ids(info)}

    def _operation(self, info: InstanceInfo) -> str:
        """Add the operation that made an instance. Gives its agent."""
        operation = self._store.catalog.operation(info.operation)
        facts = {}
        if operation:
            times = {"prov:startTime": operation.started, "prov:endTime": operation.ended or info.created}
            facts = {"prov:label": operation.kind, **times}
        self.records["activity"][activity := _prov_name("operation", info.operation)] = facts
        if operation and operation.parent:
            self.records["activity"].setdefault(parent := _prov_name("operation", operation.parent), {})
            self._relate("wasInformedBy", informed=activity, informant=parent)
        author = operation.root_author if operation else info.author
        self.records["agent"][agent := _prov_name("author", author)] = {"prov:label": author}
        return agent

    def _builders(self, instance: Instance, activity: str, author: str) -> None:
        texts = instance.builder_texts()
        for builder in instance.info.builders:
            self.records["entity"][plan := _prov_name("builder", instance.info.id, builder.name)] = {
                **_typed("prov:Plan"),
                "prov:label": builder.name,
                "prov:value": texts[builder.name],
                "tv:column": list(builder.columns),
            }
            agent = author
            if model := builder.settings.get("model"):
                agent = _prov_name("model", str(model))
                self.records["agent"][agent] = {**_typed("prov:SoftwareAgent"), "prov:label": str(model)}
                self._relate("actedOnBehalfOf", delegate=agent, responsible=author, activity=activity)
            self._relate("wasAssociatedWith", activity=activity, agent=agent, plan=plan)

    def _relate(self, relation: str, kind: str | None = None, **ends: str) -> None:
        listed = self.records[relation]
        record = {f"prov:{name}": value for name, value in ends.items()}
        listed[f"_:{relation}{len(listed) + 1}"] = record | (_typed(kind) if kind else {})


def run_events(store: Store, instance: Instance, stale: list[str]) -> Iterator[dict[str, Any]]:
    """OpenLineage's START and COMPLETE for each instance upstream, oldest first. A table is a dataset."""
    namespace = f"tablevault://{quote(store.layout.root.name, errors='backslashreplace')}"
    known = ancestry(store, instance, with_edited=True)
    for each in known.values():
        info, operation = each.info, store.catalog.operation(each.info.operation)
        read = source_ids(info, with_edited=True)
        inputs = [_dataset(namespace, known[source]) for source in read if source in known]
        inputs += [{"namespace": "file", "name": path, "facets": {}} for path in dict(ingested_files(each))]
        output = _dataset(namespace, each)
        output["facets"] |= _facet("columnLineage", fields=_column_lineage(namespace, info, known))
        if stale and each is instance:
            output["facets"] |= _facet("documentation", description=f"Stale: {'; '.join(stale)}.")
        output["outputFacets"] = _facet("outputStatistics", rowCount=info.rows)
        kind, started = (operation.kind, operation.started) if operation else ("write", info.created)
        # The same instance always gets the same run, so that sending an export twice adds nothing.
        run_id = uuid.uuid5(uuid.NAMESPACE_URL, f"urn:tablevault:instance/{info.id}")
        for event, time in (("START", started), ("COMPLETE", info.created)):
            yield {
                "eventType": event,
                "eventTime": time,
                "producer": _PRODUCER,
                "schemaURL": f"{_SPEC}/2-0-2/OpenLineage.json#/$defs/RunEvent",
                "run": {"runId": str(run_id), "facets": {}},
                "job": {"namespace": namespace, "name": f"{each.table.name}.{kind}", "facets": {}},
                "inputs": [{**dataset, "inputFacets": {}} for dataset in inputs],
                "outputs": [output] if event == "COMPLETE" else [],
            }


def _facet(name: str, **body: Any) -> dict[str, Any]:
    version, kind = _FACETS[name]
    schema = f"{_SPEC}/facets/{version}/{kind}.json#/$defs/{kind}"
    return {name: {"_producer": _PRODUCER, "_schemaURL": schema, **body}}


def _field(column: ColumnInfo) -> dict[str, str]:
    field = {"name": column.name, "type": column.type}
    if column.predicted:
        cells = counted(column.predicted, "cell")
        field["description"] = f"A classifier predicted {cells} in the model's place."
    return field


def _dataset(namespace: str, instance: Instance) -> dict[str, Any]:
    fields = list(map(_field, instance.info.schema))
    facets = _facet("version", datasetVersion=instance.info.id) | _facet("schema", fields=fields)
    return {"namespace": namespace, "name": instance.table.name, "facets": facets}


def _column_lineage(namespace: str, info: InstanceInfo, known: Mapping[str, Instance]) -> dict[str, Any]:
    """A field's inputs must be input datasets, so a read of the instance's own column is followed on."""
    direct: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for flow in flows(info):
        if flow.instance_id and flow.instance_id in known:
            direct[flow.column].append((flow.instance_id, flow.source_column))
    fields = {}
    for name in info.columns:
        own, inputs = [name], {}
        for column in own:
            for instance_id, source in direct[column]:
                if instance_id != info.id:
                    table = known[instance_id].table.name
                    inputs[table, source] = {"namespace": namespace, "name": table, "field": source}
                elif source not in own:
                    own.append(source)
        if inputs:
            fields[name] = {"inputFields": list(inputs.values())}
    return fields
