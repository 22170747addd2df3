import os

import pytest
from support import SHARED_DATA, needs_real_data

from tablevault import TableVault

downloads = pytest.mark.skipif(
    not os.environ.get("TABLEVAULT_TEST_DOWNLOADS"),
    reason="it downloads a model; set TABLEVAULT_TEST_DOWNLOADS=1",
)


def test_the_demo_with_a_chat_model(run, server, tmp_path):
    output = run("-m", "tablevault", "demo", "--model", "openai/any", "--base-url", server.url)
    assert len(server.requests) == 12
    assert "0 computed, 24 reused" in output and "corrected from" in output
    tv = TableVault(tmp_path / "tablevault-demo")
    first, _, last = (tv.get_dataframe("labels", each)["genre"] for each in tv.get_table_instances("labels"))
    assert (first != last).sum() == 1 and tv.verify() == []


def test_the_demo_says_how_to_go_on_without_a_download(run, tmp_path):
    message = run("-m", "tablevault", "demo", code=1, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty"))
    assert "--embedding-model FOLDER" in message and "Traceback" not in message
    assert not (tmp_path / "tablevault-demo").exists()


def test_the_demo_refuses_a_missing_folder_before_it_makes_a_vault(run, tmp_path):
    assert "no folder absent" in run("-m", "tablevault", "demo", "absent", code=1)
    assert not (tmp_path / "tablevault-demo").exists()


@downloads
@needs_real_data
def test_the_demo_sorts_the_real_documents(run, tmp_path):
    for path in [*SHARED_DATA.glob("grimm/*"), *SHARED_DATA.glob("nonfiction/*")]:
        (tmp_path / "all" / path.parent.name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "all" / path.parent.name / path.name).write_bytes(path.read_bytes())
    run("-m", "tablevault", "demo", "all")
    tv = TableVault(tmp_path / "tablevault-demo")
    labels = tv.get_dataframe("labels", tv.get_table_instances("labels")[0])
    assert ((labels["genre"] == "fiction") == labels["file_name"].str.startswith("grimm/")).sum() >= 115
