"""A file and a dataframe are ingested by the same rules."""

import pandas as pd
import pytest
from support import cells


@pytest.fixture(params=["file", "dataframe"])
def ingest(request, tv, tmp_path):
    def ingest(data, **options):
        source = frame = pd.DataFrame(data)
        if request.param == "file":
            frame.to_csv(source := tmp_path / "docs.csv", index=False)
        return tv.get_process(tv.ingest("docs", source, **options))

    return ingest


DOCS = {"id": [1, 2], "text": ["a", "b"]}


def test_a_new_version_keeps_the_key_and_the_corrections(tv, ingest):
    ingest(DOCS, primary_key="id")
    tv.correct("docs", 2, "text", "fixed")
    done = ingest(DOCS, version="other")
    assert tv.get_descriptions("docs", done.instance_id)["primary_key"] == ["id"]
    assert cells(tv, "docs", version="other")["text"] == ["a", "fixed"]


def test_each_version_keeps_its_own_key(tv, ingest):
    ingest(DOCS, primary_key="id")
    ingest(DOCS, primary_key="text", version="other")
    done = ingest({"id": [1, 2, 3], "text": ["a", "b", "c"]})
    assert tv.get_descriptions("docs", done.instance_id)["primary_key"] == ["id"]


def test_only_a_change_or_a_new_description_adds_an_instance(tv, ingest):
    first = ingest(DOCS, primary_key="id", description="first")
    assert ingest(DOCS).instance_id == ingest(DOCS, description="first").instance_id == first.instance_id
    second = ingest(DOCS, description="second")
    assert tv.get_descriptions("docs", second.instance_id)["description"] == "second"
    assert tv.get_table_instances("docs") == [first.instance_id, second.instance_id]


def test_a_correction_that_no_longer_fits_the_dtype_lapses(tv, ingest):
    ingest({"id": [1, 2], "n": [1, 2]}, primary_key="id")
    tv.correct("docs", 2, "n", 1000)
    done = ingest({"id": [1, 2], "n": [1, 2]}, dtypes={"n": "int8"})
    assert cells(tv, "docs")["n"] == [1, 2]
    assert tv.get_marks("docs")["state"].tolist() == ["lapsed"] and "lapsed" in done.summary()
