"""A file and a dataframe are ingested by the same rules."""

import pandas as pd
import pytest
from support import cells, note

from tablevault import ArgumentError, TableVaultWarning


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


@pytest.mark.parametrize("grouping", ["group by id", "group by rollup (id) having id is not null"])
def test_a_new_optional_key_changes_no_other_group_of_records(tv, calls, grouping):
    def size(said):
        return len(note(said))

    turns = [{"id": n, "m": {"role": "user", "content": None if n else "hi"}} for n in range(3)]
    tv.ingest("turns", turns, primary_key="id")
    query = f"select id, list(m) as said from turns {grouping}"
    tv.build("chats", rows=query, primary_key="id", columns={"size": size})
    assert len(calls.take()) == 3
    more = {"role": "tool", "content": "42", "name": "sum"}
    tv.ingest("turns", [{"id": 3, "m": more}], mode="append")
    tv.refresh()
    assert calls.take() == [[more]]
    assert cells(tv, "chats")["said"] == [[each["m"]] for each in turns] + [[more]]


def test_a_sum_over_numbers_and_empty_text_names_the_column(tv):
    tv.ingest("bills", [{"amount": 1}, {"amount": ""}])
    query = "select sum(amount) as total from bills"
    for run in (lambda: tv.sql(query), lambda: tv.build("sums", rows=query)):
        with pytest.raises(ArgumentError, match=r'sum cannot take values of mixed types.*"amount"'):
            run()
    assert tv.sql("select sum(try_cast(amount as double)) as total from bills").total[0] == 1


def test_an_export_does_not_overwrite_a_file_that_its_table_was_made_from(tv, tmp_path):
    (path := tmp_path / "bills.csv").write_text("id,amount\n1,5\n2,7\n")
    tv.ingest("bills", path, primary_key="id")
    tv.build("large", rows="bills", where="amount > 6")
    with pytest.raises(ArgumentError, match='"bills" was ingested from'):
        tv.export("large", path)
    assert path.read_text() == "id,amount\n1,5\n2,7\n"
    tv.ingest("again", tv.export("large", tmp_path / "large.csv")[0])
    assert tv.export("large", tmp_path / "large.csv")


def test_an_ingest_over_a_built_table_says_that_its_builders_go(tv):
    tv.ingest("bills", [{"id": 1}], primary_key="id")
    tv.build("copy", rows="bills")
    with pytest.warns(TableVaultWarning, match='"copy" was built'):
        tv.ingest("copy", [{"id": 2}])
