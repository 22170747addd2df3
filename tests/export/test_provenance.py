import json
import re
from datetime import datetime

import pytest
from model_server import ModelServer
from openlineage.client import event_v2, facet_v2
from openlineage.client.serde import Serde
from prov.model import (
    PROV,
    ProvActivity,
    ProvAgent,
    ProvDerivation,
    ProvDocument,
    ProvElement,
    ProvEntity,
    ProvRelation,
)
from support import column, execute, module, write_docs

from tablevault import TableVault, TableVaultWarning, call, llm


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Files, then labels by a model, one corrected, and the files deleted. Also the model's cost."""
    root = tmp_path_factory.mktemp("provenance")
    (folder := root / "stories").mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(f"story {name}")
    tv = TableVault(root / "my vault", author="Alice Ångström")
    tv.ingest("docs", folder)
    tv.create_code_module("work", text="def loud(text):\n    return text.upper()\n")
    with ModelServer(lambda request: "fiction") as server:
        columns = {
            "genre": llm("Genre? <<docs.text[self.key]>>", model="openai/gpt-4o-mini", base_url=server.url),
            "loud": call("work.loud", text="<<self.genre[index]>>"),
        }
        cost = tv.get_process(tv.build("labels", rows="docs", columns=columns)).cost
        tv.execute_instance("labels")
    TableVault(tv.path, author="bob").correct("labels", "b.txt", "genre", "news", reason="a report")
    tv.delete_instance("docs", tv.get_table_instances("docs")[0])
    return tv, cost


def test_the_provenance_file_has_sources_builders_models_corrections_and_cost(made, tmp_path):
    tv, cost = made
    record = json.loads(tv.export("labels", tmp_path / "labels.csv")[1].read_text())
    assert record["instance_id"] == tv.get_table_instances("labels")[-1]
    (source,) = record["sources"]
    assert (source["table"], source["deleted"]) == ("docs", True)
    assert source["ingested"][0]["path"].endswith("stories")
    assert {each["name"]: each["text"] for each in record["builders"]} == tv.get_builders("labels")
    assert record["code"] == tv.get_code_modules()
    (model,) = record["models"]
    assert ("gpt-4o-mini" in model["model"], model["calls"]) == (True, 2)
    assert record["cost"] == model["cost"] == pytest.approx(cost)
    assert cost > 0
    (correction,) = record["corrections"]
    expected = {"key": "b.txt", "value": "news", "replaced": "fiction", "author": "bob", "reason": "a report"}
    assert correction.items() >= {**expected, "lapsed": False}.items()


def test_failed_cells_and_lapses_are_listed_and_an_unknown_cost_is_null(tv, tmp_path):
    write_docs(tv, {1: "1", 2: "2"})
    code = "def number(text):\n    report_usage(input_tokens=3)\n    return int(text)"
    module(tv, f"from tablevault import report_usage\n{code}")
    execute(tv, "numbers", n=column("n", "number"))
    tv.correct("numbers", 1, "n", 5)
    write_docs(tv, {1: "7", 2: "two"})
    tv.refresh(on_error="continue")
    record = json.loads(tv.export("numbers", tmp_path / "n.parquet")[1].read_text())
    assert record["cost"] is None
    assert [(each["key"], each["lapsed"]) for each in record["corrections"]] == [(1, True)]
    assert [(each["key"], "ValueError" in each["error"]) for each in record["failed"]] == [(2, True)]


def test_the_prov_library_reads_the_prov_document(made, tmp_path):
    tv, _ = made
    (path,) = tv.export("labels", tmp_path / "labels.prov.json")
    document = ProvDocument.deserialize(content=path.read_text(encoding="utf-8"), format="json")
    assert ProvDocument.deserialize(content=document.serialize(format="json"), format="json") == document
    names = {each.identifier: str(each.label) for each in document.get_records(ProvElement)}
    for relation in document.get_records(ProvRelation):
        ends = [end for _, end in relation.formal_attributes if end and not isinstance(end, datetime)]
        assert len(ends) >= 2
        assert set(ends) <= set(names)
    derivations = [
        (names[each.args[0]], names[each.args[1]].partition("/")[0], each.get_asserted_types())
        for each in document.get_records(ProvDerivation)
    ]
    assert derivations == [
        ("docs", "tv:file", {PROV["PrimarySource"]}),
        ("labels", "docs", set()),
        ("labels", "labels", {PROV["Revision"]}),
    ]
    agents = {str(each.label) for each in document.get_records(ProvAgent)}
    assert agents == {"Alice Ångström", "bob", "openai/gpt-4o-mini"}
    assert all(each.get_startTime() <= each.get_endTime() for each in document.get_records(ProvActivity))
    plans = [each for each in document.get_records(ProvEntity) if PROV["Plan"] in each.get_asserted_types()]
    assert {"genre", "loud"} <= {str(each.label) for each in plans}


def rebuilt(event):
    """The event made with the client's classes, which refuse unknown, missing and malformed fields."""
    lineage, schema = facet_v2.column_lineage_dataset, facet_v2.schema_dataset
    makers = {
        "version": facet_v2.dataset_version_dataset.DatasetVersionDatasetFacet,
        "documentation": facet_v2.documentation_dataset.DocumentationDatasetFacet,
        "outputStatistics": facet_v2.output_statistics_output_dataset.OutputStatisticsOutputDatasetFacet,
        "schema": lambda fields, producer: schema.SchemaDatasetFacet(
            [schema.SchemaDatasetFacetFields(**each, fields=None) for each in fields], producer=producer
        ),
        "columnLineage": lambda fields, producer: lineage.ColumnLineageDatasetFacet(
            {
                name: lineage.Fields(
                    [lineage.InputField(**one, transformations=None) for one in each["inputFields"]]
                )
                for name, each in fields.items()
            },
            dataset=None,
            producer=producer,
        ),
    }

    def facet(name, _producer, _schemaURL, **body):
        return makers[name](**body, producer=_producer)

    def dataset(kind, namespace, name, **groups):
        made = {
            group: {key: facet(key, **each) for key, each in listed.items()}
            for group, listed in groups.items()
        }
        return kind(namespace, name, **made)

    return event_v2.RunEvent(
        eventType=event_v2.RunState(event["eventType"]),
        eventTime=event["eventTime"],
        producer=event["producer"],
        run=event_v2.Run(**event["run"]),
        job=event_v2.Job(**event["job"]),
        inputs=[dataset(event_v2.InputDataset, **each) for each in event["inputs"]],
        outputs=[dataset(event_v2.OutputDataset, **each) for each in event["outputs"]],
    )


def test_the_openlineage_client_gives_the_same_events(made, tmp_path):
    tv, _ = made
    (path,) = tv.export("labels", tmp_path / "labels.openlineage.jsonl")
    events = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert [json.loads(Serde.to_json(rebuilt(event))) for event in events] == events
    assert [event["eventType"] for event in events] == ["START", "COMPLETE"] * 3
    assert [each["job"]["name"] for each in events[::2]] == [
        "docs.ingest",
        "labels.execute_instance",
        "labels.correct",
    ]
    assert len({event["run"]["runId"] for event in events}) == 3
    fields = events[3]["outputs"][0]["facets"]["columnLineage"]["fields"]
    inputs = {
        name: {(one["name"], one["field"]) for one in each["inputFields"]} for name, each in fields.items()
    }
    assert inputs["file_name"] == {("docs", "file_name")}
    assert ("docs", "text") in inputs["genre"] & inputs["loud"]
    assert tv.export("labels", tmp_path / "again", format="openlineage")[0].read_bytes() == path.read_bytes()


def stale_in_each_format(tv, table, folder):
    """What the provenance file, the dataset card, PROV and OpenLineage say of it."""
    record = json.loads(tv.export(table, folder / "t.csv")[1].read_text())
    card = tv.export(table, folder / "dataset", format="huggingface")[1].read_text()
    document = ProvDocument.deserialize(str(tv.export(table, folder / "t.prov.json")[0]))
    lines = tv.export(table, folder / "t.openlineage.jsonl")[0].read_text().splitlines()
    event = json.loads(lines[-1])
    assert json.loads(Serde.to_json(rebuilt(event))) == event
    return (
        record["stale"],
        re.findall(r"Stale when it was exported, because: (.*)", card),
        [reason for each in document.get_records(ProvEntity) for reason in each.get_attribute("tv:stale")],
        re.findall(
            r"Stale: (.*)\.", event["outputs"][0]["facets"].get("documentation", {}).get("description", "")
        ),
    )


@pytest.mark.filterwarnings("error::tablevault.TableVaultWarning")
@pytest.mark.parametrize(
    ("table", "reason"),
    [("copy", '"docs" has changed (text)'), ("again", 'it is made from "copy", which is stale')],
)
def test_an_export_of_a_stale_table_says_so_in_every_format(tv, tmp_path, table, reason):
    write_docs(tv, {1: "a"})
    tv.build("copy", rows="docs", columns={"words": "<<docs.text[self.key]>>"})
    tv.build("again", rows="copy", columns={"same": "<<copy.words[self.key]>>"})
    write_docs(tv, {1: "b"})
    with pytest.warns(TableVaultWarning) as caught:
        assert stale_in_each_format(tv, table, tmp_path) == ([reason],) * 4
        tv.export(table, "-")
    assert [str(each.message) for each in caught] == [f'the export of "{table}" is stale: {reason}'] * 5
    tv.refresh()
    assert stale_in_each_format(tv, table, tmp_path) == ([],) * 4


def test_a_stale_column_that_is_left_out_counts_only_if_a_condition_may_read_it(tv, tmp_path):
    for name in ("docs", "notes"):
        write_docs(tv, {1: "a"}, name)
    tv.build("both", rows="docs", columns={"note": "<<notes.text[self.key]>>"})
    write_docs(tv, {1: "b"}, "notes")
    for where, stale in ((None, []), ("note = 'a'", ['"notes" has changed (text)'])):
        _, sidecar = tv.export("both", tmp_path / "t.csv", columns="id", where=where)
        assert json.loads(sidecar.read_text())["stale"] == stale
