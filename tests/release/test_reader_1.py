"""A table that the first release read keeps its text and its calls, until it takes a newer reader."""

import tarfile
from pathlib import Path

import pytest
from support import cells

from tablevault import TableVault, call

pytestmark = pytest.mark.filterwarnings("ignore::tablevault.errors.TableVaultWarning")

OLD = ["34", "the har-vest", "A plain letter", "H2O", "A plain page", "104 seeds", None]
NEW = ["3/4", "the harvest", "A plain letter", "H2O", "A plain page", "10^4 seeds", "A slide"]


@pytest.fixture
def tv(tmp_path):
    with tarfile.open(Path(__file__).with_name("reader-1.tar.gz")) as archive:
        archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
        archive.extractall(tmp_path)
    return TableVault(tmp_path / "vault", "alice", create=False)


@pytest.fixture
def script(tv, tmp_path, monkeypatch, calls):
    """Runs the user's script again, and gives the texts that it paid for."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    from make_reader_1 import script

    def run():
        script(tv, tmp_path)
        return sorted(calls.take())

    return run


def noted(tv):
    status = tv.status()
    assert not status["stale"].any()
    return status[status["reason"].str.contains("newer reader.*reader=2")]["table"].tolist()


def test_an_upgrade_changes_nothing_and_spends_nothing(tv, tmp_path, script):
    assert noted(tv) == ["docs", "own", "sales"]
    assert tv.refresh() == []
    assert script() == []
    tv.ingest("docs", tmp_path / "documents", version="other")
    assert cells(tv, "docs")["text"] == cells(tv, "own")["text"] == OLD
    assert cells(tv, "sales")["region"] == ["North", None]
    assert noted(tv) == ["docs", "own", "sales"]


def test_the_first_reader_still_gives_what_it_gave(tv, tmp_path, script):
    script()
    assert tv.get_process(tv.execute_instance("docs", force_execute=True)).computed == len(OLD)
    assert cells(tv, "docs")["text"] == OLD
    (tmp_path / "documents/q.html").write_text("10<sup>5</sup>")
    tv.refresh("docs")
    assert cells(tv, "docs")["text"] == [*OLD[:-1], "105", None]
    assert script() == ["105"] * 2


def test_taking_the_new_reader_costs_only_the_documents_that_were_wrong(tv, tmp_path, script):
    tv.ingest("docs", tmp_path / "documents", reader=2)
    tv.ingest("sales", tmp_path / "sales.xlsx", reader=2)
    assert script() == sorted(set(NEW) - set(OLD))
    assert cells(tv, "docs")["text"] == NEW and cells(tv, "sales")["region"] == ["North", "North"]
    assert noted(tv) == ["own"]


def test_a_new_table_takes_the_newest_reader(tv, tmp_path):
    tv.ingest("new", tmp_path / "documents")
    text = call("documents.extract_text", document="<<docs.artifact_name[self.key]>>")
    tv.build("built", rows="docs", columns={"text": text})
    assert cells(tv, "new")["text"] == cells(tv, "built")["text"] == NEW
    assert noted(tv) == ["docs", "own", "sales"]
