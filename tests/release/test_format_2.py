"""A vault and a remote that release 0.2 stored must open whole, and their calls must still be reused."""

import tarfile
from pathlib import Path

import pytest
from guarantees.disks import holding
from support import cells

from tablevault import TableVault

TABLES = ["cities", "docs", "doubled", "kinds", "notes", "numbers", "out", "people"]


@pytest.fixture
def tv(tmp_path, calls):
    with tarfile.open(Path(__file__).with_name("format-2.tar.gz")) as archive:
        archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
        archive.extractall(tmp_path)
    return TableVault(tmp_path / "vault", "alice", create=False)


@pytest.fixture
def clone(tv, tmp_path):
    clone = TableVault(tmp_path / "clone", "carol")
    clone.pull(tmp_path / "remote")
    return clone


@pytest.mark.parametrize("way", ["as it is", "rebuilt", "cloned"])
def test_it_opens_whole(tv, calls, way, request):
    if way == "rebuilt":
        tv.rebuild_catalog()
    elif way == "cloned":
        tv = request.getfixturevalue("clone")
    assert tv.verify() == [] and [each for each in tv.get_tables() if each != "reversed"] == TABLES
    assert cells(tv, "numbers", rows=[6, 7, 70_000]) == {
        "n": [6, 7, 70_000],
        "word": ["none", "seven", "last"],
    }
    assert cells(tv, "doubled")["twice"] == list(range(0, 8400, 2))
    assert [Path(each).read_text() for each in cells(tv, "notes")["artifact_name"]] == [
        f"Note {n}." for n in range(41)
    ]

    assert cells(tv, "cities") == {
        "city": ["Oslo", "Rome"],
        "names": [["Ada", "Cy"], ["Bo"]],
        "about": ["by bob", "Rome: Bo"],
    }
    assert [each.value for each in tv.explain("cities", "Oslo", "about").correction.rivals] == ["by alice"]
    names = tv.explain("cities", "Oslo", "names").inputs
    assert [each.value for each in names if each.column == "name"] == ["Ada", "Cy"]
    confirmed = tv.explain("kinds", 1, "kind")
    assert (confirmed.state, confirmed.call.prompt) == ("confirmed", "A short look at Ada")

    states = tv.get_marks("out")["state"].value_counts().to_dict()
    assert states == {"predicted": 249, "corrected": 1}
    row = int(tv.get_marks("out").query("state == 'predicted'")["row"].iloc[0])
    prediction = tv.explain("out", row, "colour").prediction
    assert (prediction.audit.audits, len(prediction.training[0].keys)) == (47, 40)
    assert holding(tv.path, "Swordfish") == [] and calls.take() == []


def test_its_forgotten_row_stays_out(clone):
    people = clone.get_dataframe("people")
    clone.ingest("people", people[:1].assign(id=4), mode="append")
    assert cells(clone, "people")["id"] == [1, 2, 3]


def test_its_interrupted_operation_resumes(tv, calls):
    (process,) = tv.get_active_processes().values()
    tv.resume_process(process.id)
    assert (calls.take(), cells(tv, "reversed")["name"]) == (["Cy"], ["adA", "oB", "yC"])


def test_its_stopped_cascade_goes_on_with_the_same_audits(tv):
    plan = tv.plan("out", "strict")
    assert (plan.fewest_calls, plan.calls) == (49, 239)


@pytest.mark.parametrize("is_cloned", [False, True])
def test_it_executes_again_with_no_call(tv, calls, is_cloned, request):
    tv = request.getfixturevalue("clone") if is_cloned else tv
    predicted = tv.get_marks("out")["note"].sort_values().tolist()
    for name in ("people", "docs"):  # so that no column can be linked whole, and each key must match
        tv.ingest(name, tv.get_dataframe(name).iloc[::-1])
    tv.ingest("numbers", tv.get_dataframe("numbers").iloc[1:])
    for name, version in [
        ("doubled", "base"),
        ("cities", "base"),
        ("kinds", "short"),
        ("kinds", "long"),
        ("out", "base"),
    ]:
        assert tv.get_process(tv.execute_instance(name, version, max_cost=0)).computed == 0
    answered = 0 if is_cloned else 9  # by the stopped cascade, after the last push
    assert calls.take() == [] and len(now := tv.get_marks("out")["note"]) == len(predicted) - answered
    assert set(now) <= set(predicted)


def test_the_vault_and_a_new_one_go_on_sharing_through_its_remote(tv, clone, tmp_path):
    clone.correct("people", 2, "name", "Bob")
    clone.push()
    tv.pull(tmp_path / "remote")
    assert cells(tv, "people")["name"] == ["Ada", "Bob", "Cy"] and tv.verify() == []
