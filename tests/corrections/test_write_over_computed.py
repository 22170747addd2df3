import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import cells, column, execute, module, write, write_docs

from tablevault import ArgumentError, TableVault, TableVaultWarning, llm


def latest(tv, table="labels"):
    return tv.get_descriptions(table, tv.get_table_instances(table)[-1])


def corrected(tv, table="labels"):
    return {each["name"]: each["corrected"] for each in latest(tv, table)["schema"] if "corrected" in each}


def test_changed_cells_become_corrections_and_the_rest_carries_on(tv, labels, calls, new_prompt):
    before, builders = latest(tv), tv.get_builders("labels")
    df = tv.get_dataframe("labels")
    df.loc[1, "label"] = "fixed"
    written = write(tv, "labels", df, description="checked")
    assert "1 changed cell kept as corrections" in tv.get_process(written).summary()
    assert corrected(tv) == {"label": 1}
    assert tv.get_builders("labels") == builders
    assert latest(tv)["lineage"] == before["lineage"]
    assert [each["calls"] for each in latest(tv)["builders"]] == [
        each["calls"] for each in before["builders"]
    ]
    new_prompt("b")
    tv.execute_instance("labels")
    assert cells(tv, "labels")["loud"] == ["B:ONE", "FIXED", "B:THREE"]
    assert ["label", "two"] not in calls.take()


def test_two_cells_of_a_row_changed_at_once_both_hold(tv, labels):
    df = tv.get_dataframe("labels")
    df.loc[1, ["label", "loud"]] = ["fixed", "ALSO FIXED"]
    write(tv, "labels", df)
    tv.execute_instance("labels")
    assert cells(tv, "labels")["loud"][1] == "ALSO FIXED"


@pytest.mark.parametrize(
    "recast",
    [
        lambda df: df.astype({"size": float, "id": float}),
        lambda df: df.astype({"size": str, "label": "category"}),
        lambda df: df.astype(object),
        lambda df: df.set_index("id"),
        lambda df: df.iloc[::-1, ::-1],
    ],
)
def test_other_types_and_orders_are_no_corrections(tv, labels, recast):
    before = cells(tv, "labels")
    write(tv, "labels", recast(tv.get_dataframe("labels")))
    assert corrected(tv) == {}
    assert tv.get_dataframe("labels").sort_values("id").to_dict("list") == before


def test_a_null_does_not_make_large_whole_numbers_differ(tv):
    write_docs(tv, {1: "a", 2: "b"})
    module(tv, "def large(text):\n    return 2**60 + ord(text)")
    execute(tv, "large", n=column("n", "large"))
    df = tv.get_dataframe("large").astype({"n": float})
    df.loc[0, "n"] = None
    write(tv, "large", df)
    assert cells(tv, "large")["n"] == [None, 2**60 + ord("b")]


def test_a_stray_cell_of_another_type_is_refused(tv, labels):
    df = tv.get_dataframe("labels").astype(object)
    df.loc[1, "size"] = "many"
    with pytest.raises(ArgumentError, match="row 2, column \"size\": 'many' is not of the column's type"):
        write(tv, "labels", df)
    assert len(tv.get_table_instances("labels")) == 1


def test_artifacts_are_compared_by_content(tv, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(name)
    tv.ingest("files", folder)
    df = tv.get_dataframe("files")
    (tmp_path / "new.txt").write_text("new")
    same = shutil.copy(df.artifact_name[0], tmp_path / "copy.txt")
    df["artifact_name"] = [str(same), str(tmp_path / "new.txt")]
    write(tv, "files", df)
    assert corrected(tv, "files") == {"artifact_name": 1}
    assert [Path(path).read_text() for path in cells(tv, "files")["artifact_name"]] == ["a", "new"]


def test_a_dataframe_of_a_superseded_instance_is_refused(tv, labels):
    df = tv.get_dataframe("labels")
    TableVault(tv.path, author="bob").correct("labels", 1, "size", 9)
    df.loc[1, "label"] = "fixed"
    with pytest.raises(ArgumentError, match="bob has superseded"):
        write(tv, "labels", df)
    assert cells(tv, "labels")["size"][0] == 9
    df.attrs.clear()
    tv.write_instance(df, "labels")
    assert cells(tv, "labels")["label"][1] == "fixed"


def test_rows_and_columns_by_hand_belong_to_that_instance_only(tv, labels, calls):
    before = cells(tv, "labels")
    new = pd.DataFrame({"id": [9], "label": ["mine"], "loud": ["MINE"], "size": [4]})
    df = pd.concat([tv.get_dataframe("labels").iloc[1:], new]).assign(checked=True)
    write(tv, "labels", df)
    assert cells(tv, "labels")["id"] == [2, 3, 9]
    assert corrected(tv) == {}
    summary = tv.get_process(tv.execute_instance("labels")).summary()
    assert '1 row added; 1 row dropped; column "checked" added' in summary
    assert cells(tv, "labels") == before
    assert calls.take() == []
    assert "by hand" not in tv.get_process(tv.execute_instance("labels")).summary()


def test_after_a_sort_a_correction_judges_the_row_that_the_builder_read(tv, labels):
    execute(tv, "placed", label=column("label", "label", {"text": "<<docs.text[index]>>"}))
    write(tv, "placed", tv.get_dataframe("placed").iloc[::-1])
    tv.correct("placed", 3, "label", "fixed")
    write_docs(tv, {1: "uno", 2: "two", 3: "three"})
    tv.refresh("placed")
    assert cells(tv, "placed")["label"] == ["a:uno", "a:two", "fixed"]
    write_docs(tv, {1: "uno", 2: "two", 3: "tres"})
    tv.refresh("placed")
    assert cells(tv, "placed")["label"][2] == "a:tres"


def test_an_untouched_failed_cell_stays_failed(tv):
    write_docs(tv, {1: "1", 2: "two", 3: "3"})
    module(tv, "def number(text):\n    return int(text)")
    execute(tv, "numbers", {"on_error": "continue"}, n=column("n", "number"))
    df = tv.get_dataframe("numbers")
    df.loc[0, "n"] = 5
    write(tv, "numbers", df)
    assert corrected(tv, "numbers") == {"n": 1}
    assert tv.status().set_index("table").failed["numbers"] == 1


def test_many_cells_at_once(tv):
    write_docs(tv, 5000)
    module(tv, "def size(text):\n    return len(text)")
    execute(tv, "sizes", n=column("n", "size"))
    write(tv, "sizes", tv.get_dataframe("sizes").assign(n=0))
    write_docs(tv, {number: f"text {number}" + "!" * (number == 7) for number in range(5000)})
    tv.refresh()
    assert cells(tv, "sizes")["n"] == [0] * 7 + [7] + [0] * 4992


def test_a_write_over_a_written_table_keeps_the_corrections_that_it_leaves_alone(tv):
    tv.ingest("plain", pd.DataFrame({"id": [1, 2, 3, 4], "v": list("abcd")}), primary_key="id")
    for key in (1, 2, 4):
        tv.correct("plain", key, "v", "fixed", reason="why")
    df = tv.get_dataframe("plain")
    df.loc[1, "v"] = "other"
    write(tv, "plain", df.iloc[2::-1])
    assert [tv.explain("plain", key, "v").state for key in (1, 2, 3)] == ["corrected", "written", "written"]
    tv.withdraw_correction("plain", 1, "v")
    assert cells(tv, "plain")["v"] == ["c", "other", "a"]


def test_a_write_keeps_a_correction_in_a_column_added_by_hand(tv, labels):
    write(tv, "labels", tv.get_dataframe("labels").assign(checked="no"))
    tv.correct("labels", 1, "checked", "yes")
    write(tv, "labels", tv.get_dataframe("labels"))
    assert tv.explain("labels", 1, "checked").correction.replaced == "no"


def test_a_correction_of_a_row_added_by_hand_does_not_pass_to_a_computed_row(tv, labels):
    df = tv.get_dataframe("labels")
    df.loc[3] = {"id": 9, "label": "mine", "loud": "MINE", "size": 4}
    write(tv, "labels", df)
    tv.correct("labels", 9, "size", 5)
    tv.withdraw_correction("labels", 9, "size")
    assert cells(tv, "labels")["size"][3] == 4
    tv.correct("labels", 9, "label", "fixed")
    write_docs(tv, {9: "nine"})
    assert "1 correction lapsed" in tv.get_process(tv.execute_instance("labels")).summary()
    assert cells(tv, "labels")["label"] == ["a:nine"]


def test_explain_finds_each_correction_without_the_whole_history(tv, labels, monkeypatch):
    write(tv, "labels", tv.get_dataframe("labels").assign(size=[7, 8, 9]))
    tv.withdraw_correction("labels", 1, "size")
    tv.correct("labels", 1, "label", "fixed")
    monkeypatch.delattr("tablevault.store.corrections.read_corrections")
    assert [tv.explain("labels", key, "size").correction.value for key in (2, 3)] == [8, 9]
    assert tv.explain("labels", 1, "label").correction.value == "fixed"


def test_changed_cells_are_held_to_the_choices(tv, server, model):
    server.answer = lambda request: {"answer": "card"}
    write_docs(tv, 3)
    tv.build("topics", rows="docs", columns={"topic": llm("{text}", choices=["card", "transfer"], **model)})
    df = tv.get_dataframe("topics")
    with pytest.raises(ArgumentError, match=r'row .*Did you mean "transfer".*Nothing was written'):
        write(tv, "topics", df.assign(topic=["zzz", "trasnfer", "card"]))
    assert cells(tv, "topics")["topic"] == ["card"] * 3
    with pytest.warns(TableVaultWarning, match=r"not among the choices.* 1 such cell set"):
        write(tv, "topics", df.assign(topic=["zzz", "transfer", None]))
    assert cells(tv, "topics")["topic"] == ["zzz", "transfer", None]
