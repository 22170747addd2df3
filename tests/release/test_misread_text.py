"""A table that an earlier release may have misread is stale, and only the text that changes costs calls."""

import tarfile
from pathlib import Path

import pytest
from support import cells

from tablevault import TableVault, call

pytestmark = pytest.mark.filterwarnings("ignore::tablevault.errors.TableVaultWarning")

OLD = ["34", "the har-vest", "A plain letter", "H2O", "A plain page", "104 seeds", None]
NEW = ["3/4", "the harvest", "A plain letter", "H2O", "A plain page", "10^4 seeds", "A slide"]
CHANGED = [text for text in NEW if text not in OLD]
CZECH = "name,city\nJiří Dvořák,Plzeň\nVěra Černá,České Budějovice\n"


@pytest.fixture
def stored(tmp_path, calls, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)

    def stored(name):
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
            archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
            archive.extractall(tmp_path)
        return TableVault(tmp_path / "vault", "alice", create=False)

    return stored


def stale(tv):
    status = tv.status().query("stale")
    return dict(zip(status["table"], status["reason"], strict=True))


def counts(tv, operation):
    process = tv.get_process(operation)
    return process.computed, process.reused


def test_tables_of_reader_1_keep_their_text_and_say_why_they_are_stale(stored):
    tv = stored("reader-1")
    assert cells(tv, "docs")["text"] == cells(tv, "own")["text"] == OLD
    assert cells(tv, "sales")["region"] == ["North", None]
    reasons = stale(tv)
    assert list(reasons) == ["docs", "own", "sales"]
    for table in ("docs", "own"):
        assert "may have misread documents such as fraction.docx" in reasons[table]
    assert "may have misread the merged cells of sales.xlsx" in reasons["sales"]


def test_their_refresh_pays_only_for_the_text_that_changes(stored, calls, tmp_path):
    tv = stored("reader-1")
    # Release 0.1 did not note the way from a vault to its sources, and these have moved.
    assert counts(tv, tv.ingest("docs", tmp_path / "documents")) == (len(NEW), 0)
    tv.ingest("sales", tmp_path / "sales.xlsx")
    assert calls.take() == [] and list(stale(tv)) == ["labels", "own"]
    tv.refresh()
    assert sorted(calls.take()) == sorted(CHANGED * 2)  # for "labels" and for "own"
    assert cells(tv, "docs")["text"] == cells(tv, "own")["text"] == NEW
    assert cells(tv, "sales")["region"] == ["North", "North"]
    assert stale(tv) == {} and tv.refresh() == [] and tv.verify() == []


def test_the_same_script_pays_only_for_the_text_that_changes(stored, calls, tmp_path):
    from make_reader_1 import script

    script(tv := stored("reader-1"), tmp_path)
    assert sorted(calls.take()) == sorted(CHANGED * 2)
    assert cells(tv, "docs")["text"] == NEW and stale(tv) == {}


def test_a_table_whose_documents_are_gone_cannot_be_called_right(stored, tmp_path):
    tv = stored("reader-1")
    (before,) = tv.get_table_instances("docs")
    tv.ingest("docs", tmp_path / "documents")
    tv.delete_instance("docs", before)
    assert "can no longer be checked" in stale(tv)["own"]


@pytest.mark.parametrize(("name", "table"), [("format-1", "docs"), ("format-2", "notes")])
def test_plain_text_in_utf_8_is_not_stale(stored, name, table):
    assert table not in stale(stored(name))


def test_of_release_0_2_only_what_it_may_have_misread_is_stale(stored):
    tv = stored("reader-2")
    way_out = '(if its stored text is right, ingest it with encoding="cp1252" first)'
    assert stale(tv) == {
        "czech": f"an earlier release may have misread the encoding of czech.csv {way_out}",
        "first": "an earlier release may have misread the merged cells of sales.xlsx",
        "mixed": f"an earlier release may have misread the encoding of czech.txt {way_out}",
    }
    assert 'ingest with mode="replace"' in tv.status().set_index("table")["reason"]["added"]
    assert cells(tv, "czech")["city"] == ["Plzeò", "Èeské Budìjovice"]


def test_calls_of_reader_2_are_reused_unless_the_encoding_was_misread(stored, calls):
    tv = stored("reader-2")
    (read_again,) = tv.refresh("mixed")
    assert counts(tv, read_again) == (1, 3)
    assert "read 1 document as cp1250" in tv.get_process(read_again).summary()
    tv.refresh()
    assert sorted(calls.take()) == ["North", CZECH]
    assert cells(tv, "czech")["city"] == ["Plzeň", "České Budějovice"]
    assert stale(tv) == {} and tv.refresh() == []


def test_they_are_reused_however_the_builder_names_its_reader(stored, tmp_path):
    tv = stored("reader-2")
    assert counts(tv, tv.execute_instance("sound")) == (0, 3)
    assert counts(tv, tv.ingest("sound", tmp_path / "sound")) == (0, 3)
    assert counts(tv, tv.execute_instance("paged")) == (0, 3)
    text = call("documents.extract_text", document="<<sound.artifact_name[self.key]>>", reader=1)
    tv.build("built", rows="sound", columns={"text": text})
    assert cells(tv, "built")["text"] == cells(tv, "sound")["text"]
    tv.gc()
    assert tv.verify() == [] and tv.explain("sound", "power.html", "text").value == "10^5 seeds"
