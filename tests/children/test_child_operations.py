import time

import pytest
from support import cells, column, draft, execute, index_of, module, wait_until, write_docs

from tablevault import BudgetError, ExecutionError, LockError, ProcessError, TableVault

CODE = """
import os
import time
import pandas as pd
from tablevault import TableVault, current_vault, report_usage

def publish(text, fail_if=None):
    note(text)
    if text == "b" and fail_if and os.path.exists(fail_if):
        raise ValueError("not now")
    return current_vault().ingest(f"made_{text}", pd.DataFrame({"text": [text]}))

def by_id(text, path, author):
    return TableVault(path, author=author).create_table(f"made_{text}")

def run(table, **options):
    return current_vault().execute_instance(table, **options)

def watch(table):
    vault = current_vault()
    child = vault.wait_process(vault.execute_instance(table, background=True))
    return f"{child.status}: {len(vault.get_dataframe(table))}"

def paid(text):
    report_usage(cost=1)
    return note(text)

def until_halted(text, go):
    from tablevault.builders.context import wait

    note(text)
    if text == "b" and not os.path.exists(go):
        wait(60)  # a pause or a stop ends this at once, by raising
        raise AssertionError("no pause or stop reached this call")
    return text

def deeper(depth):
    vault, name = current_vault(), f"level{note(depth) + 1}"
    vault.create_table(name)
    vault.create_instance(name)
    for builder, text in vault.get_builders(f"level{depth}").items():
        vault.create_builder_file(name, builder, text=text.replace(f"depth: {depth}", f"depth: {depth + 1}"))
    return vault.execute_instance(name)
"""


@pytest.fixture(autouse=True)
def prepared(tv, calls):
    write_docs(tv, {1: "a", 2: "b", 3: "c"})
    write_docs(tv, 1, "single")
    module(tv, CODE)


def starter(tv, table, function, /, **arguments):
    """Draft a table of one row, whose one call is this."""
    draft(tv, table, index=index_of("single"), out=column("out", function, arguments, return_type="row-wise"))


def child_of(tv, parent):
    (child,) = [each.id for each in tv.get_active_processes().values() if each.parent == parent]
    return child


@pytest.mark.parametrize("function", ["publish", "by_id"])
def test_a_child_has_its_parent_as_author(tv, function):
    more = {"path": str(tv.path), "author": "~id~"} if function == "by_id" else {}
    draft(tv, "parent", out=column("out", function, {"text": "<<docs.text[self.key]>>", **more}))
    parent = tv.execute_instance("parent")
    children = [tv.get_process(each) for each in cells(tv, "parent")["out"]]
    assert [(each.author, each.parent, each.status) for each in children] == [
        (parent, parent, "succeeded")
    ] * 3
    assert tv.verify() == []


def test_a_call_that_wrote_is_made_again_by_the_next_execution(tv, calls):
    execute(tv, "parent", out=column("out", "publish"))
    tv.execute_instance("parent")
    assert calls.take() == ["a", "b", "c"] * 2


@pytest.mark.parametrize(("on_error", "again"), [("pause", ["b", "c"]), ("fail", ["a", "b", "c"])])
def test_children_survive_and_their_calls_are_reused_only_on_resume(tv, calls, tmp_path, on_error, again):
    (flag := tmp_path / "flag").touch()
    arguments = {"text": "<<docs.text[self.key]>>", "fail_if": str(flag)}
    draft(tv, "parent", out=column("out", "publish", arguments))
    with pytest.raises(ExecutionError, match="not now"):
        tv.execute_instance("parent", on_error=on_error, process_id="first")
    assert cells(tv, "made_a") == {"text": ["a"]}
    assert tv.get_table_instances("parent") == []
    flag.unlink()
    calls.take()
    tv.execute_instance("parent", process_id="first" if on_error == "pause" else None)
    assert calls.take() == again


def test_a_parent_sees_the_live_vault(tv):
    draft(tv, "child", out=column("out", "paid"))
    starter(tv, "parent", "watch", table="child")
    parent = tv.execute_instance("parent")
    assert cells(tv, "parent")["out"] == ["succeeded: 3"]
    assert tv.get_process(parent).cost == 3


@pytest.fixture
def family(tv, calls, tmp_path):
    """A parent, child and grandchild, the last blocked in its second call until it is paused or stopped.

    Once the file `go` exists, a repeat of that call does not block.
    """
    arguments = {"text": "<<docs.text[self.key]>>", "go": str(tmp_path / "go")}
    draft(tv, "grandchild", out=column("out", "until_halted", arguments))
    starter(tv, "child", "run", table="grandchild")
    starter(tv, "parent", "run", table="child")
    parent = tv.execute_instance("parent", background=True)
    try:
        wait_until(lambda: calls.all() == ["a", "b"], 20)
        calls.take()
        child = child_of(tv, parent)
        yield parent, child, child_of(tv, child)
    finally:
        if tv.get_process(parent).status == "running":
            tv.stop_process(parent)
        tv.wait_process(parent)


def statuses(tv, family):
    return [tv.wait_process(each, 20).status for each in family]


def test_a_pause_reaches_all_descendants_and_a_resume_repeats_no_call(tv, calls, family, tmp_path):
    TableVault(tv.path, author="bob").pause_process(family[0])
    assert statuses(tv, family) == ["paused"] * 3
    (tmp_path / "go").touch()
    tv.resume_process(family[0])
    assert cells(tv, "grandchild")["out"] == ["a", "b", "c"]
    assert calls.take() == ["b", "c"]
    assert tv.get_active_processes() == {}


@pytest.mark.parametrize("paused_first", [False, True])
def test_a_stop_reaches_all_descendants(tv, family, paused_first):
    if paused_first:
        tv.pause_process(family[0])
    tv.stop_process(family[0])
    assert statuses(tv, family) == ["stopped"] * 3
    assert tv.get_table_instances("grandchild") == []


def test_the_root_author_takes_over_a_descendants_draft_and_no_other_does(tv, family):
    tv.pause_process(family[0])
    with pytest.raises(LockError, match="by alice"):
        TableVault(tv.path, author="bob").create_instance("grandchild")
    tv.create_instance("grandchild")
    assert tv.get_process(family[2]).status == "stopped"


def test_max_cost_covers_children_and_a_resume_counts_what_they_spent(tv, calls):
    draft(tv, "child", out=column("out", "paid", nthreads=3))
    starter(tv, "parent", "run", table="child")
    with pytest.raises(BudgetError, match=r'resume_process\("capped"'):
        tv.execute_instance("parent", max_cost=1, process_id="capped")
    assert (tv.get_process("capped").status, tv.get_process("capped").cost) == ("paused", 1)
    with pytest.raises(BudgetError):
        tv.resume_process("capped", max_cost=2)
    assert len(calls.all()) == 2
    tv.resume_process("capped", max_cost=10)
    assert sorted(calls.all()) == ["a", "b", "c"]
    assert tv.get_process("capped").cost == 3


def test_a_cap_is_not_escaped_through_a_worker_process(tv, calls):
    draft(tv, "child", out=column("out", "paid"))
    starter(tv, "parent", "run", table="child")
    with pytest.raises(ExecutionError, match="max_cost"):
        tv.execute_instance("parent", max_cost=1, executor="processes")
    assert calls.all() == []


def test_a_conflict_with_an_ancestors_lock_fails_at_once(tv):
    starter(tv, "child", "run", table="parent")
    starter(tv, "parent", "run", table="child")
    start = time.monotonic()
    with pytest.raises(ExecutionError, match="which started this operation") as raised:
        tv.execute_instance("parent")
    assert isinstance(raised.value.__cause__.__cause__, LockError)
    assert time.monotonic() - start < 3
    assert tv.get_active_processes() == {}


def test_operations_nest_sixteen_deep_at_most(tv, calls):
    starter(tv, "level0", "deeper", depth=0)
    with pytest.raises(ExecutionError, match="nested 16 deep") as raised:
        tv.execute_instance("level0")
    error = raised.value
    while error.__cause__:
        error = error.__cause__
    assert isinstance(error, ProcessError)
    assert calls.all() == list(range(17))
    assert tv.get_active_processes() == {}


def test_a_plan_lets_no_index_builder_write(tv):
    index = index_of(code_module="work", python_function="publish", arguments={"text": "a"})
    draft(tv, "parent", index=index)
    with pytest.raises(ExecutionError, match="a plan changes nothing"):
        tv.plan("parent")
    assert "made_a" not in tv.get_tables()
