"""A vault that the first release stored must open whole, and its calls must still be reused."""

import datetime as dt
import os
import subprocess
import sys
import tarfile
from decimal import Decimal
from pathlib import Path

import pytest
from support import cells

from tablevault import TableVault
from tablevault.store.records import FORMAT


@pytest.fixture
def tv(tmp_path, calls):
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
        archive.extractall(tmp_path)
    return TableVault(tmp_path / "vault", "alice", create=False)


@pytest.mark.parametrize("rebuilt", [False, True])
def test_it_opens_whole(tv, calls, rebuilt):
    if rebuilt:
        tv.rebuild_catalog()
    assert tv.verify() == []
    assert tv.get_tables() == ["docs", "failing", "features", "labels", "reversed", "settings", "values"]
    assert cells(tv, "docs")["text"] == ["A wolf waits.", "The liner sank.", "A fox sells the moon."]
    made = cells(tv, "made")
    assert Path(made.pop("loud")[1]).read_text() == "THE LINER SANK.!"
    assert made == {
        "file_name": ["a.txt", "b.txt", "c.txt"],
        "length": [13, 15, 21],
        "total": [13, 28, 49],
        "rank": [1, 2, 3],
        "scaled": [39, 45, 63],
    }
    values = cells(tv, "values")
    assert values["big"] == [2**53 + 1, None] and values["vector"][0].tolist() == [1, 1, 1]
    assert values["mixed"] == [{"a": 2**64}, [Decimal("1.10"), b"\xff", dt.date(2026, 1, 2)]]
    assert tv.get_dataframe("values")["kind"].dtype == "category"

    assert cells(tv, "labels")["genre"] == ["fiction", "nonfiction", "fiction"]
    assert tv.explain("labels", "b.txt", "genre").correction.author == "bob"
    explained = tv.explain("labels", "c.txt", "genre")
    assert explained.call.prompt == "Fiction or not? A fox sells the moon." and explained.call.cost > 0
    assert tv.get_marks("failing")[["row", "state"]].to_numpy().tolist() == [[2, "failed"]]
    assert tv.status().query("stale")["table"].tolist() == ["failing"]
    assert "Fiction or not?" in tv.get_builders("labels", version="next")["genre"]

    (archived,) = tv.sql("select instance_id from _instances where version = 'first'")["instance_id"]
    assert "Fiction? " in tv.get_builders("labels", archived)["genre"]
    assert len(tv.sql("select * from _calls where builder = 'genre' and cost > 0")) == 9
    assert calls.take() == []


def test_its_interrupted_operation_resumes(tv, calls):
    (process,) = tv.get_active_processes().values()
    assert process.status == "interrupted"
    tv.resume_process(process.id)
    assert calls.take() == ["A fox sells the moon."]
    assert cells(tv, "reversed")["text"][0] == ".stiaw flow A" and tv.verify() == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the victims are forked")
def test_its_upgrade_survives_a_kill_at_every_step(tv, calls, tmp_path):
    before = cells(tv, "labels", columns=["genre"])
    script = Path(__file__).with_name("kill_upgrade.py")
    roots = subprocess.check_output([sys.executable, script, tmp_path], text=True).splitlines()
    killed = [TableVault(root, "alice", create=False) for root in roots]
    formats = [each.get_descriptions()["format"] for each in killed]
    assert len(formats) > 1 and formats == [*[1] * (len(formats) - 1), FORMAT]
    for each in killed:
        assert (each.get_tables(), each.verify()) == (tv.get_tables(), [])
        assert each.get_process(each.execute_instance("labels", max_cost=0)).computed == 0
        assert cells(each, "labels", columns=["genre"]) == before
        assert (each.get_descriptions()["format"], each.verify()) == (FORMAT, [])
    assert calls.take() == []


@pytest.mark.parametrize("reordered", [False, True])
def test_it_executes_again_with_no_call(tv, calls, reordered):
    before = cells(tv, "features", columns=["length", "total", "rank", "scaled"])
    if reordered:  # so that no column can be linked whole, and each call's key must match
        tv.create_instance("docs", external=True)
        docs = tv.get_dataframe("docs")
        tv.write_instance(docs.iloc[::-1], "docs")
        tv.execute_instance("labels", "short", max_cost=0)
        tv.create_instance("docs", external=True)
        tv.write_instance(tv.get_dataframe("docs").iloc[:0:-1], "docs")
        tv.create_instance("features", copy=True)
        tv.delete_builder_file("features", "rank")
        tv.execute_instance("features")
        assert cells(tv, "features")["total"] == before["total"][:2]
    else:
        assert tv.get_process(tv.execute_instance("features")).computed == 0
        assert cells(tv, "features", columns=list(before)) == before
    for version in ("short", "base", "next"):
        assert tv.get_process(tv.execute_instance("labels", version, max_cost=0)).computed == 0
    assert cells(tv, "labels")["genre"][:2] == ["fiction", "nonfiction"]
    assert calls.take() == [] and tv.verify() == []
