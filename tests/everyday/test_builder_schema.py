import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML
from support import column, index_of

from tablevault import call, embed, llm
from tablevault.builders.registry import builder_schema

PUBLISHED = json.loads((Path(__file__).parents[2] / "docs" / "builder.schema.json").read_text())
MODEL = {"builder_type": "LLMBuilder", "changed_columns": ["a"], "model": "openai/gpt-4o-mini", "prompt": "?"}


def problems(fields):
    return [error.message for error in Draft202012Validator(PUBLISHED).iter_errors(fields)]


def test_the_published_schema_is_current():
    Draft202012Validator.check_schema(PUBLISHED)
    assert builder_schema() == PUBLISHED, "run: tablevault schema > docs/builder.schema.json"


def test_it_accepts_the_builders_that_the_short_way_writes(tv, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("a\n1\n")
    tv.ingest("docs", tmp_path / "in")
    tv.ingest("file", tmp_path / "in/a.csv", dtypes={"a": float})
    text = "<<docs.text[self.key]>>"
    columns = {
        "genre": llm(text, model="openai/gpt-4o-mini", choices=["a", "b"], parameters={"temperature": 0}),
        "facts": llm(text, model="openai/x", schema={"type": "object"}, price={"input": 1, "output": 2}),
        "vector": embed(text, model="openai/text-embedding-3-small"),
        "chunks": call("documents.split_text", text=text).options(cache="shared"),
    }
    tv.build("out", rows="docs", columns=columns, execute=False)
    texts = [each for table in tv.get_tables() for each in tv.get_builders(table).values()]
    assert [problems(YAML(typ="safe").load(each)) for each in texts] == [[]] * 8


@pytest.mark.parametrize(
    "fields",
    [
        index_of(primary_key="id", keep_old=True, dtypes={"id": "int"}),
        column("a", "f", nthreads="<<parameters.threads[operation::~id~]>>", is_custom=True),
        column("a", "f", n_threads=4, return_type="row-wise", row_save=True, description=None),
        {**MODEL, "choices": "<<labels.name>>", "files": "<<docs.artifact_name[self.key]>>"},
    ],
)
def test_it_accepts_what_people_write(fields):
    assert problems(fields) == []


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (column("a", "f", threads=4), "threads"),
        (column("a", "f", nthreads="many"), "many"),
        (column("a", "f", return_type="rowwise"), "rowwise"),
        (column("a", "f", builder_type="Column"), "Column"),
        ({name: value for name, value in MODEL.items() if name != "prompt"}, "prompt"),
    ],
)
def test_it_names_mistakes(fields, named):
    [problem] = problems(fields)
    assert named in problem
