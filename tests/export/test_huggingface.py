"""`datasets` is large, so its test runs only where TABLEVAULT_DATASETS_PYTHON names a Python that has it."""

import datetime as dt
import json
import os
import subprocess
from decimal import Decimal

import numpy as np
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML
from support import write, write_docs

from tablevault import ArgumentError

PYTHON = os.environ.get("TABLEVAULT_DATASETS_PYTHON")
LOAD = """
import datasets, json, sys
for folder in sys.argv[1:]:
    splits = datasets.load_dataset(folder)
    print(json.dumps({name: list(split) for name, split in splits.items()}, default=str))
"""


def dataset(tv, folder, **options):
    return tv.export("docs", folder, format="huggingface", **options)


def test_the_card_names_the_data_and_says_how_it_was_made(tv, tmp_path):
    write_docs(tv, 3)
    tv.correct("docs", 2, "text", "better")
    paths = dataset(tv, folder := tmp_path / "set", where="id > 0")
    assert [each.name for each in paths] == ["data", "README.md", "provenance.json"]
    _, header, body = paths[1].read_text().split("---\n", 2)
    ((files,),) = [each["data_files"] for each in YAML().load(header)["configs"]]
    assert pq.read_table(folder / files["path"]).to_pydict() == {"id": [1, 2], "text": ["text 1", "better"]}
    assert all(each in body for each in ("2 rows", "| text | string |", "id > 0", "corrected by hand: 1"))
    assert set(json.loads(paths[2].read_text())["files"]) == {files["path"], "README.md"}


def test_a_second_export_replaces_the_first_and_leaves_other_files(tv, tmp_path):
    write_docs(tv, 3)
    dataset(tv, folder := tmp_path / "set")
    (folder / "LICENSE").write_text("mine")
    for _ in range(2):
        _, card = dataset(tv, f"{folder}/", provenance=False, where="id = 1")
        assert "id = 1" not in card.read_text() and not (folder / "provenance.json").exists()
    dataset(tv, folder)
    assert sorted(os.listdir(folder)) == ["LICENSE", "README.md", "data", "provenance.json"]
    card.write_text("edited")
    with pytest.raises(ArgumentError, match=r"README\.md was edited"):
        dataset(tv, folder)


@pytest.mark.parametrize("name", ["README.md", "provenance.json", "data/mine.csv", "artifacts/a.txt"])
def test_a_file_of_the_users_is_never_replaced(tv, tmp_path, name):
    write_docs(tv, 1)
    (mine := tmp_path / "set" / name).parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(ArgumentError, match="no export wrote it"):
        dataset(tv, tmp_path / "set")
    assert mine.read_text() == "mine"


def test_a_dataset_needs_a_folder_and_a_row(tv, tmp_path):
    write_docs(tv, 1)
    (tmp_path / "file").touch()
    for path, message in (
        ("-", "name a folder"),
        (tmp_path / "file", "is a file"),
        (tmp_path / "a", "no row"),
    ):
        with pytest.raises(ArgumentError, match=message):
            dataset(tv, path, where="false")


@pytest.mark.skipif(not PYTHON, reason="TABLEVAULT_DATASETS_PYTHON names no Python that has datasets")
def test_load_dataset_opens_it(tv, tmp_path):
    (tmp_path / "test.json").write_text("{}")
    messages = [{"role": "user", "content": "é"}]
    cells = {
        "messages": (messages, messages),
        "vector": (np.array([0.5, 1], np.float32), [0.5, 1]),
        "moment": (dt.datetime(2020, 1, 2, tzinfo=dt.UTC), "2020-01-02 00:00:00+00:00"),
        "wait": (dt.timedelta(seconds=1), "0:00:01"),
        "price": (Decimal("1.50"), "1.50"),
        "bytes": (b"a", "b'a'"),
        "nothing": (None, None),
        "mixed": ([1, "a"], '[1,"a"]'),
        "file": (str(tmp_path / "test.json"), "artifacts/test.json"),
    }
    write(
        tv, "docs", {name: [given, None] for name, (given, _) in cells.items()}, dtypes={"file": "artifact"}
    )
    dataset(tv, tmp_path / "with")
    dataset(tv, tmp_path / "without", provenance=False)
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
    printed = subprocess.check_output(
        [PYTHON, "-c", LOAD, tmp_path / "with", tmp_path / "without"],
        env={**os.environ, **offline, "HF_HOME": str(tmp_path / "cache")},
    )
    wanted = {"train": [{name: read for name, (_, read) in cells.items()}, dict.fromkeys(cells)]}
    assert list(map(json.loads, printed.splitlines())) == [wanted, wanted]
