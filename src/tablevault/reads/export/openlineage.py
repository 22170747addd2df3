"""An instance's lineage as OpenLineage run events, with column lineage."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from tablevault.provenance.flows import flows
from tablevault.reads.export.ancestry import ancestry, source_ids
from tablevault.store.arrivals import ingested_files
from tablevault.store.instances import Instance
from tablevault.store.records import ColumnInfo, InstanceInfo
from tablevault.store.store import Store
from tablevault.values.wording import counted

_PRODUCER = "urn:tablevault:export"
_SPEC = "https://openlineage.io/spec"
_FACETS = {
    "schema": ("1-2-0", "SchemaDatasetFacet"),
    "version": ("1-0-1", "DatasetVersionDatasetFacet"),
    "columnLineage": ("1-2-0", "ColumnLineageDatasetFacet"),
    "outputStatistics": ("1-0-2", "OutputStatisticsOutputDatasetFacet"),
}


def run_events(store: Store, instance: Instance) -> Iterator[dict[str, Any]]:
    """A START and a COMPLETE for each instance upstream, oldest first. A table is a dataset."""
    namespace = f"tablevault://{quote(store.layout.root.name, errors='backslashreplace')}"
    known = ancestry(store, instance, with_edited=True)
    for each in known.values():
        info, operation = each.info, store.catalog.operation(each.info.operation)
        read = dict.fromkeys([*source_ids(info), *([info.origin] if info.edited and info.origin else [])])
        inputs = [_dataset(namespace, known[source]) for source in read if source in known]
        inputs += [{"namespace": "file", "name": path, "facets": {}} for path in dict(ingested_files(each))]
        output = _dataset(namespace, each)
        output["facets"] |= _facet("columnLineage", fields=_column_lineage(namespace, info, known))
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
        field["description"] = (
            f"A classifier predicted {counted(column.predicted, 'cell')} in the model's place."
        )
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
