"""A vault and a remote that release 0.3 stored must open whole, and their calls must still be reused."""

import tarfile
from pathlib import Path

import pytest
from guarantees.disks import holding
from support import cells

from tablevault import TableVault


@pytest.fixture
def tv(tmp_path, calls, monkeypatch):
    monkeypatch.delenv("GREETING", raising=False)
    with tarfile.open(Path(__file__).with_name("format-3.tar.gz")) as archive:
        archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
        archive.extractall(tmp_path)
    return TableVault(tmp_path / "vault", "alice", create=False)


@pytest.fixture(params=["as it is", "rebuilt", "cloned"])
def opened(tv, tmp_path, request):
    if request.param == "rebuilt":
        tv.rebuild_catalog()
    elif request.param == "cloned":
        tv = TableVault(tmp_path / "clone", "carol")
        tv.pull(tmp_path / "remote")
    return tv


def test_it_opens_whole(opened, calls):
    tv, status = opened, opened.status().set_index("table")
    assert tv.verify() == [] and holding(tv.path, "Swordfish") == []
    assert cells(tv, "towns") == {"city": ["Oslo", "Rome"]} and "database" in status.reason["towns"]
    assert [Path(each).read_text() for each in cells(tv, "notes")["artifact_name"]] == ["A note."]
    assert cells(tv, "people")["id"] == [1, 2, 3] and status.failed_checks["people"] == ["length(name) > 1"]
    assert cells(tv, "people", version="base-rejected")["id"] == [1, 2, 3, 5]
    assert cells(tv, "agents")["found"] == ["ADA", "BO", "CY"] and not status.stale["agents"]
    assert [each.function for each in tv.explain("agents", 1, "found").steps] == [None, "look_up", None]
    assert cells(tv, "kinds")["kind"] == ["by old"] * 3 and status.kept["kinds"] == 3
    assert cells(tv, "prices")["price"] == [2] and status.conflicts["prices"] == 1
    assert calls.take() == []


def test_it_executes_again_with_no_call(opened, calls):
    opened.ingest("people", opened.get_dataframe("people").iloc[::-1])  # so that each call's key must match
    for name in ("agents", "kinds"):
        assert opened.get_process(opened.execute_instance(name)).computed == 0
    assert calls.take() == []


def test_its_steps_are_replayed_after_an_edit(tv, calls):
    code = tv.get_code_modules()["work"].replace("tools=[look_up])", "tools=[look_up]) + '!'")
    tv.create_code_module("work", text=code)
    tv.execute_instance("agents")
    assert cells(tv, "agents")["found"] == ["ADA!", "BO!", "CY!"] and calls.take() == []


def test_the_variable_that_it_read_is_still_followed(tv, monkeypatch):
    monkeypatch.setenv("GREETING", "Hi")
    tv.execute_instance("agents")
    assert cells(tv, "agents")["greeting"] == ["Hi, Ada", "Hi, Bo", "Hi, Cy"]


def test_its_interrupted_operation_resumes_after_its_last_step(tv, calls):
    (process,) = tv.get_active_processes().values()
    tv.resume_process(process.id)
    assert (calls.take(), cells(tv, "reversed")["back"]) == ([], ["ADA", "OB", "YC"])
