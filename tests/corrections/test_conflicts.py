import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cells

from tablevault import ConflictError, TableVault

pytestmark = pytest.mark.usefixtures("labels")


@pytest.fixture
def bob(tv):
    return TableVault(tv.path, "bob")


def latest(tv):
    return tv.get_table_instances("labels")[-1]


def test_a_verdict_on_a_cell_that_changed_says_who_changed_it_to_what(tv, bob):
    seen = latest(tv)
    bob.correct("labels", 1, "label", "his", reason="checked")
    for verdict in (
        lambda: tv.correct("labels", 1, "label", "mine", seen=seen),
        lambda: tv.confirm("labels", [2, 1], "label", seen=seen),
        lambda: tv.withdraw_correction("labels", 1, "label", seen=seen),
    ):
        with pytest.raises(ConflictError, match=r"bob changed it to 'his' \(reason: checked\)") as caught:
            verdict()
    assert len(tv.get_marks("labels")) == 1
    tv.correct("labels", 2, "label", "another cell", seen=seen)
    tv.correct("labels", 1, "label", "mine", seen=caught.value.instance_id)
    assert cells(tv, "labels")["label"] == ["mine", "another cell", "a:three"]


def test_a_newer_verdict_of_an_equal_value_a_withdrawal_and_a_new_build_are_changes(tv, bob):
    tv.correct("labels", 1, "label", "same")
    seen = latest(tv)
    for change, message in [
        (lambda: bob.correct("labels", 1, "label", "same"), "bob changed it to 'same'"),
        (lambda: bob.withdraw_correction("labels", 1, "label"), "bob withdrew .* it is 'a:one'"),
        (lambda: bob.confirm("labels", 1, "label"), "bob confirmed it as 'a:one'"),
        (lambda: bob.execute_instance("labels"), "bob made a newer instance, in which it is 'a:one'"),
    ]:
        change()
        with pytest.raises(ConflictError, match=message) as caught:
            tv.correct("labels", 1, "label", "mine", seen=seen)
        seen = caught.value.instance_id


def test_of_two_verdicts_at_once_just_one_is_saved(tv, bob):
    seen, start = latest(tv), threading.Barrier(2)

    def save(vault):
        start.wait()
        vault.correct("labels", 1, "label", vault.author, seen=seen)

    with ThreadPoolExecutor() as pool:
        errors = [each.exception() for each in [pool.submit(save, vault) for vault in (tv, bob)]]
    assert {type(each) for each in errors} == {ConflictError, type(None)}
    assert cells(tv, "labels")["label"][0] == ["alice", "bob"][errors.index(None)]


def test_a_verdict_on_another_version_is_not_overwritten_unseen(tv, bob, new_prompt):
    new_prompt("b", "other")
    tv.execute_instance("labels", "other")
    tv.promote("labels", "other")
    seen = latest(tv)
    bob.correct("labels", 1, "label", "his", version="base")
    with pytest.raises(ConflictError, match="bob changed it to 'his' in version \"base\"") as caught:
        tv.correct("labels", 1, "label", "mine", seen=seen)
    tv.correct("labels", 1, "label", "mine", seen=caught.value.instance_id)
    assert cells(tv, "labels")["label"][0] == "mine"


def test_what_was_seen_can_be_confirmed_beside_a_draft(tv, new_prompt):
    new_prompt("b")
    tv.confirm("labels", 1, "label", seen=latest(tv))
    assert tv.explain("labels", 1, "label").state == "confirmed"
