"""An undo brings back the state before, and a promoted version brings the corrections along."""

import pytest
from support import cells

from tablevault import ConflictError, NotFoundError, TableVault

pytestmark = pytest.mark.usefixtures("labels")


@pytest.fixture
def bob(tv):
    return TableVault(tv.path, "bob")


def verdict(tv):
    cell = tv.explain("labels", 1, "label", depth=0)
    fix = cell.correction
    rivals = fix and [(each.author, each.value) for each in fix.rivals]
    return cell.value, cell.state, fix and (fix.author, fix.reason, fix.time, fix.lapsed, rivals)


def undo(tv, operation, **options):
    return tv.withdraw_correction("labels", 1, "label", undoing=operation, **options)


def test_each_undo_brings_back_the_state_before_it(tv, bob):
    steps = []
    for change in (
        lambda: bob.confirm("labels", 1, "label", reason="read it"),
        lambda: tv.correct("labels", 1, "label", "mine", reason="I think so"),
        lambda: bob.withdraw_correction("labels", 1, "label"),
        lambda: bob.correct("labels", 1, "label", "his"),
    ):
        steps.append((verdict(tv), change()))
    for before, operation in reversed(steps):
        undo(tv, operation)
        assert verdict(tv) == before
    assert tv.sql("SELECT ended_by FROM _corrections WHERE value = 'mine'")["ended_by"][1] == "alice"
    assert tv.verify() == []


def test_an_undo_brings_back_a_lapsed_correction_and_overrules_nobody_unseen(tv, bob):
    bob.correct("labels", 1, "label", "his")
    tv.correct("docs", 1, "text", "uno")
    tv.refresh()
    lapsed = verdict(tv)
    undo(tv, tv.correct("labels", 1, "label", "mine"))
    assert verdict(tv) == lapsed and lapsed[2][3]
    mine = tv.correct("labels", 1, "label", "mine")
    bob.correct("labels", 1, "label", "newer")
    with pytest.raises(ConflictError, match="bob changed it to 'newer'"):
        undo(tv, mine)
    with pytest.raises(NotFoundError, match="no operation"):
        undo(tv, "unknown")
    assert verdict(tv)[0] == "newer"


def test_a_conflict_that_an_undo_opened_again_reaches_the_other_vault(tv, tmp_path):
    tv.push(remote := tmp_path / "remote")
    (other := TableVault(tmp_path / "other", "bob")).pull(remote)
    other.correct("labels", 1, "label", "his", reason="it rhymes")
    other.push()
    tv.correct("labels", 1, "label", "mine")
    tv.pull()
    before = verdict(tv)
    assert before[2][4] == [("alice", "mine")]
    settled = tv.confirm("labels", 1, "label")
    tv.push()
    undo(tv, settled)
    tv.push()
    other.pull()
    for vault in (tv, other):
        assert verdict(vault) == before and vault.verify() == []
        assert sorted(vault.sql("SELECT author FROM _corrections WHERE state = 'conflict'")["author"]) == [
            "alice",
            "bob",
        ]


def test_an_equal_verdict_is_no_conflict_and_undoing_it_leaves_the_first(tv, bob):
    seen = tv.get_table_instances("labels")[-1]
    bob.correct("labels", 1, "label", "same", reason="his")
    bob.confirm("labels", 2, "label")
    before = verdict(tv)
    tv.confirm("labels", 2, "label", seen=seen)
    undo(tv, tv.correct("labels", 1, "label", "same", seen=seen))
    assert verdict(tv) == before
    assert tv.sql("SELECT author FROM _corrections")["author"].tolist() == ["bob", "bob"]


def test_a_promoted_version_gets_the_corrections_with_no_call(tv, bob, new_prompt, calls):
    tv.correct("labels", 2, "label", "withdrawn later")
    new_prompt("b", "other")
    tv.execute_instance("labels", "other")
    tv.promote("labels", "other")
    tv.withdraw_correction("labels", 2, "label")
    seen = tv.get_process(tv.correct("labels", 1, "label", "mine")).instance_id
    calls.take()
    promoted = bob.get_process(bob.promote("labels", "base")).instance_id
    assert cells(tv, "labels")["label"] == ["mine", "a:two", "a:three"] and calls.take() == []
    assert tv.explain("labels", 1, "label").author == "alice"
    assert bob.get_process(bob.promote("labels", "base")).instance_id == promoted
    with pytest.raises(ConflictError, match="bob promoted version \"base\", in which it is 'a:three'"):
        tv.confirm("labels", 3, "label", seen=seen)


def test_a_conflict_names_who_promoted_every_table(tv, bob, new_prompt):
    seen = tv.get_table_instances("labels")[-1]
    new_prompt("b", "other")
    tv.execute_instance("labels", "other")
    bob.promote(None, "other")
    with pytest.raises(ConflictError, match='bob promoted version "other"'):
        tv.confirm("labels", 3, "label", seen=seen)
