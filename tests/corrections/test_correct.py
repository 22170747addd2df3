import datetime as dt
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest
from support import cells, column, execute, index_of, module, write, write_docs

from tablevault import ArgumentError, ArtifactError, NotFoundError, TableVault


def stored(tv, table="labels"):
    files = sorted((tv.path / "tables" / table / "corrections").iterdir())
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def test_it_commits_one_cell_with_no_call_and_touches_no_draft(tv, labels, calls, new_prompt):
    new_prompt("b")
    builders, before = tv.get_builders("labels"), cells(tv, "labels")
    tv.correct("labels", 2, "label", "fixed")
    first, _ = tv.get_table_instances("labels")
    assert cells(tv, "labels") == {**before, "label": ["a:one", "fixed", "a:three"]}
    assert cells(tv, "labels", instance_id=first) == before
    assert calls.take() == []
    assert tv.get_builders("labels") == builders
    assert tv.verify() == []


def test_it_holds_its_author_reason_old_value_and_judged_cells(tv, labels):
    bob = TableVault(tv.path, author="bob")
    bob.correct("labels", 2, "label", "first", reason="misread")
    bob.correct("labels", 2, "label", "second")
    first, second = stored(tv)
    assert (first["author"], first["reason"], first["replaced"]) == ("bob", "misread", '"a:two"')
    assert second["replaced"] == '"a:two"'
    (judged,) = first["judged"]
    assert (judged["table_id"], judged["key"], judged["column"]) == (
        tv.get_descriptions("docs")["id"],
        "2",
        "text",
    )


def test_what_read_the_cell_is_stale_and_refresh_redoes_only_that(tv, labels, calls, stale):
    execute(tv, "down", again=column("again", "label", {"text": "<<labels.loud[self.key]>>"}))
    execute(tv, "aside", twice=column("twice", "label", {"text": "<<labels.size[self.key]>>"}))
    calls.take()
    tv.correct("labels", 2, "label", "fixed")
    assert stale() == {"labels"}
    tv.refresh()
    assert calls.take() == [["loud", "fixed"], ["label", "FIXED"]]
    assert cells(tv, "down")["again"] == ["a:A:ONE", "a:FIXED", "a:A:THREE"]
    assert stale() == set()
    assert len(tv.get_table_instances("aside")) == 1


def test_a_cell_that_nothing_reads_leaves_nothing_stale(tv, labels, stale):
    tv.correct("labels", 2, "size", 7)
    assert stale() == set()
    assert tv.refresh() == []


@pytest.mark.parametrize("change", ["prompt", "code", "force", "rename", "order"])
def test_it_survives_and_costs_no_call(tv, labels, calls, new_prompt, change):
    tv.correct("labels", 2, "label", "fixed")
    if change == "prompt":
        new_prompt("b")
    elif change == "code":
        tv.create_code_module("work", text=tv.get_code_modules()["work"].replace("{prefix}:", "{prefix}/"))
    elif change == "rename":
        tv.rename_table("docs", "stories")
    elif change == "order":
        write_docs(tv, {3: "three", 2: "two", 0: "zero"})
    tv.execute_instance("labels", force_execute=change == "force")
    assert cells(tv, "labels")["label"][1] == "fixed"
    assert ["label", "two"] not in calls.take()


def test_it_belongs_to_all_versions(tv, labels, new_prompt):
    new_prompt("b", "other")
    tv.execute_instance("labels", "other")
    tv.correct("labels", 2, "label", "fixed", version="base")
    tv.refresh("labels", "other")
    assert cells(tv, "labels", version="other")["label"] == ["b:one", "fixed", "b:three"]


def test_it_lapses_visibly_when_a_judged_cell_changes_and_revives(tv, labels, calls):
    tv.correct("labels", 2, "label", "fixed")
    write_docs(tv, {1: "uno", 2: "two", 3: "three"})
    tv.refresh()
    assert cells(tv, "labels")["label"] == ["a:uno", "fixed", "a:three"]

    write_docs(tv, {1: "uno", 2: "dos", 3: "three"})
    (lapsing,) = tv.refresh()
    assert cells(tv, "labels")["label"][1] == "a:dos"
    assert "1 correction lapsed" in tv.get_process(lapsing).summary()
    assert "1 correction lapsed" in tv.get_process(tv.execute_instance("labels")).summary()

    calls.take()
    write_docs(tv, {1: "uno", 2: "two", 3: "three"})
    (reviving,) = tv.refresh()
    assert cells(tv, "labels")["label"][1] == "fixed"
    assert "lapsed" not in tv.get_process(reviving).summary()
    assert calls.take() == []


def test_where_the_source_instance_was_deleted_it_judges_the_latest(tv, labels):
    write_docs(tv, {2: "two", 1: "one"})
    tv.delete_instance("docs", tv.get_table_instances("docs")[0])
    tv.correct("labels", 2, "label", "fixed")
    tv.refresh()
    assert cells(tv, "labels")["label"] == ["fixed", "a:one"]
    write_docs(tv, {2: "dos"})
    tv.refresh()
    assert cells(tv, "labels")["label"] == ["a:dos"]


def test_it_lapses_when_it_no_longer_fits_the_declared_dtype(tv, labels):
    tv.correct("labels", 2, "size", 1000)
    assert execute(tv, "labels", size=column("size", "size", dtypes={"size": "int8"}))["size"] == [3, 3, 5]


def test_it_waits_for_its_row_to_return(tv, labels):
    tv.correct("labels", 2, "label", "fixed")
    write_docs(tv, {1: "one"})
    tv.refresh()
    assert cells(tv, "labels")["label"] == ["a:one"]
    write_docs(tv, {2: "two", 1: "one"})
    tv.refresh()
    assert cells(tv, "labels")["label"] == ["fixed", "a:one"]


def test_a_cell_that_all_rows_share_is_not_judged(tv, labels):
    write(tv, "prompts", {"name": ["p"], "text": ["x"]}, "name")
    arguments = {"text": "<<docs.text[self.key]>>", "prefix": "<<prompts.text[name::p]>>"}
    execute(tv, "shared", label=column("label", "label", arguments))
    tv.correct("shared", 2, "label", "fixed")
    write(tv, "prompts", {"name": ["p"], "text": ["y"]}, "name")
    tv.refresh("shared")
    assert cells(tv, "shared")["label"] == ["y:one", "fixed", "y:three"]


def test_it_judges_a_cell_that_shares_its_argument_with_metadata(tv, labels):
    text = "<<docs.text[self.key]>> <<_tables[index::0]>>"
    execute(tv, "mixed", size=column("size", "size", {"text": text}))
    tv.correct("mixed", 2, "size", -1)
    write_docs(tv, {1: "one", 2: "dos", 3: "three"})
    tv.refresh("mixed")
    assert cells(tv, "mixed")["size"][1] > 0


def test_it_lapses_when_a_cell_of_its_own_table_changes(tv, labels, new_prompt):
    tv.correct("labels", 2, "loud", "FIXED")
    new_prompt("b")
    tv.execute_instance("labels")
    assert cells(tv, "labels")["loud"][1] == "B:TWO"


def test_a_running_summary_goes_on_from_a_corrected_cell(tv, calls):
    write_docs(tv, {1: "a", 2: "b", 3: "c"})
    module(tv, "def join(text, before):\n    return ''.join(before) + note(text)")
    arguments = {
        "text": "<<docs.text[self.key]>>",
        "before": "<<self.so_far[index::self.index-1:self.index]>>",
    }
    execute(tv, "sums", so_far=column("so_far", "join", arguments))
    calls.take()
    tv.correct("sums", 2, "so_far", "X")
    tv.refresh()
    assert cells(tv, "sums")["so_far"] == ["a", "X", "Xc"]
    assert calls.take() == ["c"]
    assert tv.refresh() == []


@pytest.mark.parametrize("kind", ["index", "ingested"])
def test_in_an_index_column_it_judges_the_value_that_it_replaced(tv, kind):
    def load(*texts):
        write_docs(tv, dict(enumerate(texts)))
        if kind == "ingested":
            return tv.ingest("copy", tv.get_dataframe("docs"), primary_key="id")
        execute(tv, "copy", index=index_of(changed_columns=["id", "text"], arguments={"df": "<<docs>>"}))
        return tv.get_descriptions("copy", tv.get_table_instances("copy")[-1])["operation"]

    load("a", "b")
    tv.correct("copy", 1, "text", "fixed")
    load("A", "b")
    assert cells(tv, "copy")["text"] == ["A", "fixed"]
    assert "1 correction lapsed" in tv.get_process(load("A", "B")).summary()
    assert cells(tv, "copy")["text"] == ["A", "B"]
    load("A", "b")
    assert cells(tv, "copy")["text"] == ["A", "fixed"]
    tv.withdraw_correction("copy", 1, "text")
    assert cells(tv, "copy")["text"] == ["A", "b"]


def test_it_mends_a_failed_cell(tv, stale):
    write_docs(tv, {1: "1", 2: "two"})
    module(tv, "def number(text):\n    return int(text)")
    execute(tv, "numbers", {"on_error": "continue"}, n=column("n", "number"))
    tv.correct("numbers", 2, "n", 2)
    assert stale() == set()
    tv.execute_instance("numbers")
    assert cells(tv, "numbers")["n"] == [1, 2]


def test_one_of_a_builders_two_columns(tv):
    write_docs(tv, {1: "a", 2: "b"})
    module(tv, "def pair(text):\n    return {'x': text, 'y': text * 2}")
    execute(tv, "pairs", pair=column(["x", "y"], "pair"))
    tv.correct("pairs", 2, "y", "fixed")
    tv.execute_instance("pairs", force_execute=True)
    assert cells(tv, "pairs") == {"id": [1, 2], "x": ["a", "b"], "y": ["aa", "fixed"]}
    tv.withdraw_correction("pairs", 2, "y")
    assert cells(tv, "pairs")["y"] == ["aa", "bb"]


def test_an_artifact_cell_takes_a_copy_of_a_file(tv, tmp_path):
    write_docs(tv, {1: "a", 2: "b"})
    module(
        tv,
        """
        def save(text, folder):
            open(f"{folder}/{text}.txt", "w").write(text)
            return f"{text}.txt"
        """,
    )
    arguments = {"text": "<<docs.text[self.key]>>", "folder": "~artifact_folder~"}
    execute(tv, "files", file=column("file", "save", arguments, dtypes={"file": "artifact"}))
    (mine := tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(ArtifactError, match="there is none at"):
        tv.correct("files", 2, "file", tmp_path / "missing.txt")
    tv.correct("files", 2, "file", mine)
    mine.unlink()
    tv.gc()
    tv.execute_instance("files")
    assert [Path(path).read_text() for path in cells(tv, "files")["file"]] == ["a", "mine"]
    tv.withdraw_correction("files", 2, "file")
    assert [Path(path).read_text() for path in cells(tv, "files")["file"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (1, 2**60 + 1),
        (1, None),
        (True, False),
        (b"a", b"\xff"),
        (dt.date(2020, 1, 1), dt.date(2021, 2, 3)),
        (Decimal("1.50"), Decimal("2.25")),
        (["a"], ["b", "c"]),
        ({"a": 1}, {"b": "x"}),
    ],
)
def test_values_come_back_exactly_under_a_key_of_two_columns(tv, old, new):
    write(tv, "things", {"a": ["x", "x"], "b": [1, 2], "value": [old, old]}, ["a", "b"])
    tv.correct("things", ("x", 2), "value", new)
    assert cells(tv, "things")["value"] == [old, new]


def test_mistakes_get_a_clear_error_and_change_nothing(tv, labels):
    write(tv, "keyless", {"n": [1]})
    for arguments, error, message in [
        (("labels", 9, "label", "x"), NotFoundError, "no row with the key 9"),
        (("labels", 1, "lable", "x"), NotFoundError, 'Did you mean "label"'),
        (("lables", 1, "label", "x"), NotFoundError, 'Did you mean "labels"'),
        (("labels", 1, "size", "many"), ArgumentError, "not of the column's type: it takes a whole number"),
        (("labels", 1, "size", True), ArgumentError, "not of the column's type"),
        (("labels", 1, "label", 5), ArgumentError, "not of the column's type"),
        (("labels", 1, "label", object()), ArgumentError, "cannot be stored"),
        (("labels", 1, "id", 5), ArgumentError, "part of the primary key"),
        (("labels", (1, 2), "label", "x"), ArgumentError, "takes 1 value"),
        (("keyless", 0, "n", 2), ArgumentError, "no primary key"),
    ]:
        with pytest.raises(error, match=message):
            tv.correct(*arguments)
    with pytest.raises(NotFoundError, match="has no correction"):
        tv.withdraw_correction("labels", 1, "label")
    assert len(tv.get_table_instances("labels")) == 1
    assert tv.get_descriptions("labels")["corrections"] == 0


def test_corrections_from_several_threads_all_land(tv, labels):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda key: tv.correct("labels", key, "size", -key), [1, 2, 3]))
    assert cells(tv, "labels")["size"] == [-1, -2, -3]


def test_one_made_during_an_execution_is_not_lost(tv, labels, stale):
    module(
        tv,
        """
        from tablevault import TableVault

        def meddle(text, path):
            if text == "two":
                TableVault(path, author="bob").correct("labels", 1, "size", 99)
            return text
        """,
        "meddling",
    )
    arguments = {"text": "<<docs.text[self.key]>>", "path": str(tv.path)}
    meddle = column("copy", "meddle", arguments, code_module="meddling")
    execute(tv, "labels", size=column("size", "size"), copy=meddle)
    assert stale() == {"labels"}
    tv.refresh()
    assert cells(tv, "labels")["size"] == [99, 3, 5]


def test_withdrawing_puts_back_the_computed_value_with_no_call(tv, labels, calls, stale):
    before = cells(tv, "labels")
    tv.correct("labels", 2, "label", "fixed")
    tv.refresh()
    calls.take()
    tv.withdraw_correction("labels", 2, "label")
    assert cells(tv, "labels")["label"] == before["label"]
    assert stale() == {"labels"}
    tv.refresh()
    assert cells(tv, "labels") == before
    assert calls.take() == []


def test_withdrawing_never_puts_back_an_old_prompts_answer(tv, labels, new_prompt):
    tv.correct("labels", 2, "label", "fixed")
    new_prompt("b")
    tv.execute_instance("labels")
    tv.withdraw_correction("labels", 2, "label")
    assert cells(tv, "labels")["label"] == ["b:one", None, "b:three"]
    tv.refresh()
    assert cells(tv, "labels")["label"] == ["b:one", "b:two", "b:three"]


def test_withdrawing_from_a_whole_column_call(tv, stale):
    write_docs(tv, {1: "a", 2: "bb"})
    module(tv, "def sizes(texts):\n    return texts.str.len()")
    execute(tv, "sizes", n=column("n", "sizes", {"texts": "<<docs.text>>"}))
    tv.correct("sizes", 2, "n", 9)
    tv.execute_instance("sizes")
    assert cells(tv, "sizes")["n"] == [1, 9]
    tv.withdraw_correction("sizes", 2, "n")
    assert cells(tv, "sizes")["n"] == [1, 2]
    assert stale() == set()


def test_withdrawing_one_whose_row_is_gone(tv, labels):
    tv.correct("labels", 2, "label", "fixed")
    write_docs(tv, {1: "one"})
    tv.refresh()
    tv.withdraw_correction("labels", 2, "label")
    write_docs(tv, {1: "one", 2: "two"})
    tv.refresh()
    assert cells(tv, "labels")["label"] == ["a:one", "a:two"]


def test_a_strict_correction_refuses_a_blank_and_a_misspelt_label(tv):
    texts = ["A wolf spoke.", "A fox spoke.", "It rained.", "It snowed."]
    data = {"id": range(4), "genre": ["fiction", "nonfiction"] * 2, "text": texts}
    tv.ingest("books", pd.DataFrame(data), primary_key="id")
    for value, message in [("nonfictoin", 'Did you mean "nonfiction"'), (" ", "is blank")]:
        with pytest.raises(ArgumentError, match=message):
            tv.correct("books", 0, "genre", value, strict=True)
    for name, value in [("genre", "nonfiction"), ("genre", "poetry"), ("text", "A wolf spoke!")]:
        tv.correct("books", 0, name, value, strict=True)
        assert cells(tv, "books")[name][0] == value
