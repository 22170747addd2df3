"""`columns`, `where`, `provenance=False` and standard output."""

import io
import json
import os
import sys

import pyarrow.parquet as pq
import pytest
from openpyxl import load_workbook
from support import column, draft, module, write, write_docs

from tablevault import ArgumentError, NotFoundError, TableVaultWarning, call


def rows(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.fixture
def graded(tv):
    """`grade` rests on `size`, at $1 and $10 a call. `secret` has its own source. Row 3's size failed."""
    write_docs(tv, {0: "a", 1: "bb", 2: "ccc", 3: "", 4: "eeeee"})
    write_docs(tv, 5, "private")
    module(tv, "def hide(text):\n    return text\n", "hidden")
    module(
        tv,
        """
        from tablevault import report_usage
        def size(text):
            text[0]
            report_usage(cost=1)
            return len(text)
        def grade(size):
            report_usage(cost=10)
            return "long" if size > 2 else "short"
        """,
    )
    draft(
        tv,
        "graded",
        size=column("size", "size"),
        grade=column("grade", "grade", {"size": "<<self.size[index]>>"}),
        secret=column("secret", "hide", {"text": "<<private.text[self.key]>>"}, code_module="hidden"),
    )
    tv.execute_instance("graded", on_error="continue")
    tv.correct("graded", 0, "grade", "tiny", reason="row left out")
    tv.correct("graded", 4, "grade", "huge", reason="exported")
    tv.correct("graded", 4, "secret", "x", reason="column left out")
    return tv


def test_the_provenance_file_describes_only_the_exported_cells(graded, tmp_path):
    data, sidecar = graded.export(
        "graded", tmp_path / "g.jsonl", columns=["grade", "id"], where="id in (2, 4)"
    )
    assert data.read_text() == '{"grade": "long", "id": 2}\n{"grade": "huge", "id": 4}\n'
    record = json.loads(sidecar.read_text())
    assert (record["rows"], record["instance_rows"], record["where"]) == (2, 5, "id in (2, 4)")
    assert [each["name"] for each in record["columns"]] == list(record["checksums"]) == ["grade", "id"]
    assert {each["name"] for each in record["builders"]} == {"index", "size", "grade"}
    assert [each["table"] for each in record["sources"]] == ["docs"]
    assert [(each["row"], each["key"], each["value"]) for each in record["corrections"]] == [(1, 4, "huge")]
    assert (list(record["code"]), record["failed"]) == (["work"], [])
    assert not any(word in sidecar.read_text() for word in ("secret", "private", "left out"))
    _, sidecar = graded.export("graded", tmp_path / "g.jsonl", columns="grade", where="id in (1, 2)")
    assert json.loads(sidecar.read_text())["cost"] == 22


def test_a_key_that_is_left_out_is_not_in_the_provenance_file(graded, tmp_path):
    record = json.loads(graded.export("graded", tmp_path / "g.csv", columns="size")[1].read_text())
    assert record["primary_key"] == []
    assert [(each["row"], each["key"]) for each in record["failed"]] == [(3, None)]


def test_failed_cells_never_vanish_in_silence(graded, tmp_path):
    with pytest.warns(TableVaultWarning, match='leaves out 1 row whose cell in "size" failed'):
        data, _ = graded.export("graded", tmp_path / "g.jsonl", columns="id", where="size >= 3")
    assert rows(data) == [{"id": 2}, {"id": 4}]
    with pytest.warns(TableVaultWarning, match="null in place of 2 failed cells"):
        graded.export("graded", tmp_path / "g.jsonl", provenance=False)


@pytest.mark.parametrize(
    ("where", "wanted"),
    [
        ("n > 1 -- a comment", [3, 2]),
        ('"my-table".n = 2', [2]),
        ("n in (select id from docs)", [1, 2]),
        ("_row = 0", [3]),
        ("false", []),
    ],
)
def test_where_is_sql_and_keeps_the_order_of_the_instance_asked_for(tv, tmp_path, where, wanted):
    write_docs(tv, 3)
    write(tv, "my-table", {"n": [3, 1, 2]})
    write(tv, "my-table", {"n": [7]})
    first = tv.get_table_instances("my-table")[0]
    data, _ = tv.export("my-table", tmp_path / "t.parquet", instance_id=first, where=where)
    assert pq.read_table(data)["n"].to_pylist() == wanted


def test_a_column_named_row_is_not_taken_for_the_position(tv, tmp_path):
    write(tv, "t", {"_row": [2, 0, 1]})
    assert rows(tv.export("t", tmp_path / "t.jsonl", where="_row = 2")[0]) == [{"_row": 2}]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"columns": ["txt"]}, NotFoundError, 'Did you mean "text"'),
        ({"columns": []}, ArgumentError, "columns is empty"),
        ({"columns": ["id", "id"]}, ArgumentError, "twice"),
        ({"where": "txt = 'a'"}, NotFoundError, 'Did you mean "text"'),
        ({"where": "id >"}, ArgumentError, "cannot be run"),
        ({"where": " "}, ArgumentError, "an SQL condition"),
        ({"where": True}, ArgumentError, "an SQL condition"),
        ({"provenance": "no"}, ArgumentError, "True or False"),
        ({"format": "prov", "where": "true"}, ArgumentError, "whole instance"),
    ],
)
def test_a_bad_choice_writes_nothing(tv, tmp_path, options, kind, message):
    write_docs(tv, 2)
    with pytest.raises(kind, match=message):
        tv.export("docs", tmp_path / "out" / "t.csv", **options)
    assert not (tmp_path / "out").exists()


def test_only_the_exported_artifacts_are_copied_also_with_no_provenance(tv, tmp_path, capsys):
    (folder := tmp_path / "stories").mkdir()
    for name in "ab":
        (folder / f"{name}.txt").write_text(name)
    tv.ingest("docs", folder)
    target = tmp_path / "out" / "t.jsonl"
    tv.export("docs", target)
    for name in ("a.txt", "b.txt"):
        _, files = tv.export("docs", target, where=f"file_name = '{name}'", provenance=False)
        assert os.listdir(files) == [name]
        assert rows(target)[0]["artifact_name"] == f"t.jsonl.artifacts/{name}"
    assert tv.export("docs", target, columns="text", provenance=False) == [target]
    assert os.listdir(target.parent) == ["t.jsonl"]
    with pytest.warns(TableVaultWarning, match='only the names of the files in "artifact_name"'):
        tv.export("docs", "-", columns="artifact_name", format="csv")
    assert capsys.readouterr().out.split() == ["artifact_name", "a.txt", "b.txt"]


def chat(text):
    tools = {"tool_calls": [{"id": 1}]} if text == "b" else {}
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "é", **tools}]


@pytest.mark.parametrize("texts", ["a", "ab"], ids=["one shape", "mixed shapes"])
def test_a_list_of_dicts_is_real_json(tv, tmp_path, texts):
    write_docs(tv, dict(enumerate(texts)))
    tv.build("chats", rows="docs", columns={"messages": call(chat, text="<<docs.text[self.key]>>")})
    (data,) = tv.export("chats", tmp_path / "train.jsonl", columns=["messages"], provenance=False)
    assert rows(data) == [{"messages": chat(text)} for text in texts]


def test_standard_output_gets_the_bytes_of_the_file(tv, tmp_path, capsysbinary):
    write_docs(tv, {1: "é", 2: "=1"})
    for kind in ("csv", "jsonl", "parquet"):
        assert tv.export("docs", "-", format=kind) == []
        assert capsysbinary.readouterr().out == tv.export("docs", tmp_path / f"t.{kind}")[0].read_bytes()


def test_a_screen_gets_only_harmless_text(tv, monkeypatch):
    write_docs(tv, {1: "é\x1b[2J"})
    monkeypatch.setattr(sys, "stdout", screen := io.StringIO())
    tv.export("docs", "-", format="csv")
    with pytest.raises(ArgumentError, match="not text"):
        tv.export("docs", "-", format="parquet")
    assert screen.getvalue() == "id,text\n1,é\\x1b[2J\n"


@pytest.mark.parametrize("name", ["History", "history"])
def test_no_sheet_has_the_name_that_excel_reserves(tv, tmp_path, name):
    write(tv, name, {"a": [1]})
    assert load_workbook(tv.export(name, tmp_path / "t.xlsx")[0]).sheetnames == [f"{name}_"]
