"""Section 3 of "Metadata Management for AI-Augmented Data Workflows", step by step."""

from pathlib import Path

import pytest
from support import write

from tablevault import TableVault, TableVaultWarning

STORE_INDEX = """\
# user specified Builder file
builder_type: 'IndexBuilder'
changed_columns: ['file_name', 'artifact_name']
primary_key: ['file_name']
python_function: 'create_paper_table_from_folder'
code_module: 'table_generation'
is_custom: false
arguments:
  folder_dir: '../example_stories'
  artifact_folder: '~artifact_folder~'
dtypes:
  artifact_name: 'artifact_string'
"""

RESPONSE_INDEX = """\
# user specified IndexBuilder
builder_type: 'IndexBuilder'
changed_columns: ['file_name']
primary_key: ['file_name']
python_function: 'create_data_table_from_table'
code_module: 'table_generation'
is_custom: false
arguments:
  df: '<<document-store.file_name>>'
"""

RESPONSE_COLUMN = """\
# User specified ColumnBuilder
builder_type: 'ColumnBuilder'
changed_columns: ['model_response']
python_function: 'ask_openai'
code_module: 'openai_helper'
nthreads: '<<parameters.threads[operation::~id~]>>'
arguments:
  document: '<<document_store.artifact_name[ file_name::<<self.file_name[self.index]>> ]>>'
  question: 'Is the story fiction or non-fiction? Reply with only one word.'
  model: '4o-mini'
"""

STAND_IN = """\
def ask_openai(document, question, model):
    with open(document) as file:
        return "fiction" if "wolf" in file.read() else "this is nonfiction"
"""


@pytest.fixture
def tv(tmp_path, monkeypatch):
    (tmp_path / "example_stories").mkdir()
    (tmp_path / "example_stories" / "little_red_riding_hood.pdf").write_text("A wolf waits.")
    (tmp_path / "example_stories" / "titanic.pdf").write_text("The liner sank.")
    (tmp_path / "notebook").mkdir()
    monkeypatch.chdir(tmp_path / "notebook")

    tv = TableVault("example_repository", author="alice")
    for name in ["document-store", "openai-response"]:
        tv.create_table(name)
        tv.create_instance(name)

    # The paper makes each file from a template, and then edits it by hand.
    tables = Path("example_repository/tables")
    tv.create_builder_file(table_name="document-store", builder_name="document-store-index")
    (tables / "document-store/draft-base/builders/document-store-index.yaml").write_text(STORE_INDEX)
    tv.execute_instance("document-store")

    tv.create_code_module("openai_helper")
    Path("example_repository/code/openai_helper.py").write_text(STAND_IN)
    (tables / "openai-response/draft-base/builders/index.yaml").write_text(RESPONSE_INDEX)
    (tables / "openai-response/draft-base/builders/response.yaml").write_text(RESPONSE_COLUMN)
    return tv


def test_the_case_study_runs_as_printed(tv):
    process_id = tv.generate_process_id()
    write(tv, "parameters", {"operation": [process_id], "threads": [2]})
    tv.execute_instance("openai-response", process_id=process_id)
    assert tv.get_dataframe("openai-response").to_dict("list") == {
        "file_name": ["little_red_riding_hood.pdf", "titanic.pdf"],
        "model_response": ["fiction", "this is nonfiction"],
    }

    df = tv.get_dataframe("openai-response")
    df.loc[df["file_name"] == "titanic.pdf", "model_response"] = "nonfiction"
    tv.create_instance("openai-response", external=True)
    tv.write_instance(df, "openai-response", description="manual format corrections")

    computed, edited = tv.get_table_instances("openai-response")
    assert tv.get_dataframe("openai-response")["model_response"].tolist() == ["fiction", "nonfiction"]
    assert tv.get_dataframe("openai-response", computed)["model_response"][1] == "this is nonfiction"
    about = tv.get_descriptions("openai-response", edited)
    assert (about["author"], about["description"]) == ("alice", "manual format corrections")

    about = tv.get_descriptions("openai-response", computed)
    assert about["builders"][1]["settings"]["nthreads"] == 2
    assert {(edge["field"], edge["table"], *edge["columns"]) for edge in about["lineage"]} == {
        ("arguments.df", "document-store", "file_name"),
        ("arguments.document", "self", "file_name"),
        ("arguments.document", "document_store", "artifact_name", "file_name"),
        ("nthreads", "parameters", "threads", "operation"),
    }
    assert tv.get_builders("openai-response", computed)["response"] == RESPONSE_COLUMN
    assert tv.get_code_modules("openai-response", computed) == {"openai_helper": STAND_IN}
    assert tv.verify() == []


def test_a_thread_count_that_matches_no_row_warns_and_has_its_default(tv):
    write(tv, "parameters", {"operation": ["another"], "threads": [2]})
    with pytest.warns(TableVaultWarning, match=r"response\.yaml, line 6.*default"):
        tv.execute_instance("openai-response")
    about = tv.get_descriptions("openai-response", tv.get_table_instances("openai-response")[0])
    assert about["rows"] == 2
    assert "parameters" in {edge["table"] for edge in about["lineage"]}
