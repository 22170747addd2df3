"""What release 0.2.0 left of a forgotten person is reported, and then erased."""

import tarfile
from pathlib import Path

import pytest
from guarantees.bytes_held import traces
from sharing.team import unpack
from support import cells

from tablevault import TableVault


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(Path(__file__).with_name("half-forgotten.tar.gz")) as archive:
        archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
        archive.extractall(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["pushed_work", "ingested_again", "inner_group", "examples"])
@pytest.mark.parametrize("way", ["forget", "push"])
def test_verify_reports_it_and_the_next_forget_or_push_erases_it(folder, name, way):
    tv = TableVault(folder / name, "alice", create=False)
    assert traces(tv.path, "quux") and "holds data of forgotten rows" in tv.verify()[0]
    tv.forget("people", ["zelda@example.org"]) if way == "forget" else tv.push(folder / "new")
    assert traces(tv.path, "quux", "zelda") == {} and tv.verify() == []
    assert traces(tv.path, "bob brown") and traces(tv.path, "cy clark")


def test_rows_under_an_earlier_key_can_be_named_by_that_key(folder):
    """Nothing ties the tombstone's key to them any more, so only their own can."""
    tv = TableVault(folder / "earlier_key", "alice", create=False)
    tv.forget("people", where="email = 'zelda@example.org'")
    assert traces(tv.path, "quux", "zelda") == {} and tv.verify() == []


def test_a_clone_of_such_a_remote_is_clean_and_its_push_cleans_the_remote(folder):
    (tv := TableVault(folder / "clone", "carol")).pull(folder / "remote")
    assert traces(tv.path, "quux", "zelda") == {} and tv.verify() == []
    assert cells(tv, "loud")["u"] == ["BOB BROWN", "CY CLARK"]
    assert [tv.explain("ages", age, "n").inputs[0].value for age in (30, 40)] == ["Bob Brown", "Cy Clark"]
    tv.push()
    unpack(folder / "remote", folder / "unpacked")
    assert traces(folder / "unpacked", "quux", "zelda") == {}
    (colleague := TableVault(folder / "colleague", "bob")).pull(folder / "remote")
    assert traces(colleague.path, "quux", "zelda") == {}
    assert [colleague.get_process(each).computed for each in colleague.refresh()] in ([], [0], [0, 0])
