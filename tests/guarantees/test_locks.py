"""Shared and exclusive locks, on tables and on what is in them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from guarantees.disks import logged
from guarantees.running import CODE, LOUD, flag, prepare, start
from support import cells, column, draft, execute, module, wait_until, write_docs

from tablevault import ExecutionError, LockError, NotFoundError, TableVault, TableVaultError

WAIT = "tablevault.writes.protocol.LOCK_WAIT"
CONFLICTS = {
    "execute the draft": lambda tv: tv.execute_instance("out"),
    "replace the draft": lambda tv: tv.create_instance("out"),
    "edit the draft": lambda tv: tv.delete_builder_file("out", "loud"),
    "delete the table": lambda tv: tv.delete_table("out"),
    "rename the table": lambda tv: tv.rename_table("out", "other"),
    "delete the input": lambda tv: tv.delete_instance("docs", tv.get_table_instances("docs")[0]),
    "delete the input's table": lambda tv: tv.delete_table("docs"),
}


@pytest.fixture(autouse=True)
def _short_wait(monkeypatch, unflushed):
    monkeypatch.setattr(WAIT, 0.05)


@pytest.mark.parametrize("status", ["running", "paused"])
def test_a_conflict_names_the_holder_and_the_way_out_and_is_logged(tv, bob, calls, status):
    prepare(tv)
    process_id = start(tv, calls)
    if status == "paused":
        tv.pause_process(process_id)
    for act in CONFLICTS.values():
        with pytest.raises(LockError, match=rf"{process_id} .* by alice, {status}.*stop_process"):
            act(bob)
    refused = [each["event"] for each in logged(tv) if each["author"] == "bob"]
    assert refused == ["failed"] * len(CONFLICTS)
    bob.stop_process(process_id)
    bob.delete_table("docs")
    assert bob.get_tables() == ["out"]


def test_an_author_cannot_take_over_their_own_running_execution(tv, calls):
    prepare(tv)
    start(tv, calls)
    with pytest.raises(LockError, match="running"):
        tv.execute_instance("out")


def test_what_does_not_conflict_goes_on_beside_a_run(tv, bob, calls):
    prepare(tv)
    process_id = start(tv, calls)
    assert execute(bob, "other", loud=column("loud", "shout"))["loud"] == LOUD
    draft(bob, "out", "second", loud=column("loud", "shout"))
    bob.execute_instance("out", "second")
    write_docs(bob, 1)
    bob.delete_instance("docs", bob.get_table_instances("docs")[-1])
    bob.delete_code_module("work")
    bob.gc(unused_calls=True)
    assert (cells(bob, "out")["loud"], bob.verify()) == (LOUD, [])
    flag("gate").touch()
    assert tv.wait_process(process_id).status == "succeeded"
    assert (cells(tv, "out", version="base")["loud"], bob.verify()) == (LOUD, [])


def test_a_table_with_side_effects_is_locked_whole(tv, bob, calls):
    tv.create_table("out", has_side_effects=True)
    prepare(tv)
    start(tv, calls)
    with pytest.raises(LockError):
        bob.create_instance("out", "second")


def test_a_short_conflict_is_waited_out(tv, bob, calls, monkeypatch):
    monkeypatch.setattr(WAIT, 60)
    prepare(tv)
    start(tv, calls)
    with ThreadPoolExecutor() as pool:
        renaming = pool.submit(bob.rename_table, "out", "done", process_id="rename")
        wait_until((tv.path / "metadata/work/rename").exists)
        flag("gate").touch()
        renaming.result()
    assert cells(tv, "done")["loud"] == LOUD


def test_single_active_retires_an_instance_but_not_a_pin_on_it(tv, calls):
    tv.create_table("docs", single_active=True)
    prepare(tv)
    process_id = tv.pause_process(start(tv, calls))
    write_docs(tv, 1)
    old = tv.get_table_instances("docs")[0]
    with pytest.raises(TableVaultError, match="no longer active"):
        tv.resolve(f"<<docs({old})>>")
    assert len(tv.get_dataframe("docs", old)) == 6
    tv.resume_process(process_id)
    assert cells(tv, "out")["loud"] == LOUD


def test_a_conflict_with_an_ancestor_fails_at_once(tv, monkeypatch):
    monkeypatch.setattr(WAIT, 3600)
    prepare(tv, "drop")
    module(
        tv, CODE + "import tablevault\ndef drop(text):\n    tablevault.current_vault().delete_table('docs')"
    )
    with pytest.raises(ExecutionError, match="which started this operation") as raised:
        tv.execute_instance("out")
    assert isinstance(raised.value.__cause__, LockError)


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="no way to freeze a process")
def test_a_frozen_process_is_alive_and_a_killed_one_is_not(tv, bob, calls, python):
    prepare(tv)
    child = python("tv.execute_instance('out', process_id='run')")
    wait_until(lambda: "text 3" in calls.all())
    child.send_signal(signal.SIGSTOP)
    assert TableVault(tv.path, "alice", restart=True).get_process("run").status == "running"
    child.kill()
    child.wait()
    with pytest.raises(LockError, match=r"interrupted.*resume_process"):
        bob.execute_instance("out")
    bob.stop_process("run")
    bob.delete_table("out")
    with pytest.raises(NotFoundError):
        tv.get_dataframe("out")
