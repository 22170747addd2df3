"""Features that meet must ask one rule, and so agree."""

import json

import pandas as pd
import pytest
from guarantees.bytes_held import traces
from support import cells

from tablevault import TableVault, call


def shout(text):
    return text.upper()


def shout_with_title(text, title):
    return f"{title}: {text.upper()}"


def refuse_long(text):
    if len(text) > 3:
        raise ValueError("too long")
    return text.upper()


def add(tv, mode="replace", **columns):
    return tv.ingest("t", pd.DataFrame(columns), primary_key="id", mode=mode)


SHOUT = {"y": call(shout, text="<<t.text[self.key]>>")}


@pytest.fixture
def bob(tmp_path):
    return TableVault(tmp_path / "bob", "bob")


@pytest.mark.parametrize(("text", "expected"), [("x", "by hand"), ("z", "X: Z")])
def test_a_pulled_correction_holds_just_when_it_would_in_one_vault(tv, bob, tmp_path, text, expected):
    add(tv, id=[1, 2], text=["x", "y"], title=["X", "Y"])
    tv.build("out", rows="t", columns=SHOUT)
    tv.push(tmp_path / "remote")
    bob.pull(tmp_path / "remote")
    tv.correct("out", 1, "y", "by hand")
    tv.push()
    reads_more = {"y": call(shout_with_title, text="<<t.text[self.key]>>", title="<<t.title[self.key]>>")}
    for vault in (tv, bob):
        add(vault, id=[1, 2], text=[text, "y"], title=["X", "Y"])
        vault.build("out", rows="t", columns=reads_more)
    bob.pull()
    bob.refresh()
    assert cells(bob, "out")["y"] == cells(tv, "out")["y"] == [expected, "Y: Y"]


def test_verify_misses_no_part_of_any_file_of_an_instance(tv, tiny_parts):
    add(tv, id=range(20), text=[f"text {number}" for number in range(20)])
    add(tv, "append", id=[-1], text=["more"])
    folder = tv.path / "tables/t" / tv.get_table_instances("t")[-1]
    lists = [path for path in folder.glob("*/*.json") if "parts" in json.loads(path.read_text())]
    assert {path.parent.name for path in lists} >= {"data", "arrivals"}
    for path in lists:
        part = tv.path / "metadata/objects" / json.loads(path.read_text())["parts"][0]["file"]
        aside = part.rename(tv.path.parent / "aside")
        assert TableVault(tv.path, "alice").verify(), path
        aside.rename(part)
    assert tv.verify() == []


@pytest.mark.parametrize("subquery", ["from q", "select id from q", "from q select id", "table q"])
def test_forget_sees_a_subquery_however_it_is_written(tv, subquery):
    add(tv, id=[1, 2], ref=[7, 8])
    tv.ingest("q", pd.DataFrame({"id": [7, 5]}), primary_key="id")
    tv.build("top", rows=f"select id from t where ref not in ({subquery})", primary_key="id")
    tv.forget("q", [7])
    tv.refresh()
    assert cells(tv, "top") == {"id": [1, 2]}


def test_forget_reaches_a_table_that_a_pull_has_put_before_its_source(tv, bob, tmp_path):
    add(tv, id=[1], text=["Zelda Quux"])
    tv.build("out", rows="t", columns=SHOUT)
    tv.push(tmp_path / "remote")
    bob.pull(tmp_path / "remote")
    add(tv, "append", id=[2], text=["b"])
    tv.push()
    add(bob, "append", id=[3], text=["c"])
    bob.refresh()
    bob.push()
    tv.pull()
    tv.forget("t", [1])
    assert cells(tv, "out") == {"id": [3], "y": ["C"]}
    assert traces(tv.path, "quux") == {}


def test_a_lapsed_correction_does_not_hide_a_failure(tv):
    add(tv, id=[1, 2], text=["a", "b"])
    tv.build("out", rows="t", columns={"y": call(refuse_long, text="<<t.text[self.key]>>")})
    tv.correct("out", 1, "y", "by hand")
    add(tv, id=[1, 2], text=["too long", "b"])
    tv.refresh(on_error="continue")
    assert tv.get_marks("out")["state"].tolist() == ["failed"]


@pytest.mark.parametrize("kind", ["dataframe", "file", "folder"])
def test_an_ingest_of_what_is_there_adds_no_instance(tv, tmp_path, kind):
    (folder := tmp_path / "notes").mkdir()
    (folder / "a.txt").write_text("one")
    (file := tmp_path / "rows.csv").write_text("id,text\n1,one\n")
    source = {"dataframe": pd.read_csv(file), "file": file, "folder": folder}[kind]
    for _ in range(2):
        tv.ingest("t", source)
    assert len(tv.get_table_instances("t")) == 1
