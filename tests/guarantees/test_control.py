"""Watch, pause, resume and stop executions, from this process and from others."""

import asyncio
import signal

import pytest
from guarantees.disks import events
from guarantees.running import CODE, LOUD, TEXTS, flag, join_runs, prepare, start
from support import cells, column, draft, module, sends_ctrl_c, wait_until, write, write_docs

from tablevault import ArgumentError, BuilderError, ExecutionError, NotFoundError, ProcessError, TableVault

EXECUTE = "tv.execute_instance('out', process_id='run')"


def paused(tv, calls, **options):
    process_id = start(tv, calls, **options)
    tv.pause_process(process_id)
    flag("gate").touch()
    return process_id


def in_flight(python, calls, code=EXECUTE, count=4):
    child = python(code)
    wait_until(lambda: len(calls.all()) >= count or child.poll() is not None)
    assert child.poll() is None, child.stderr.read()
    return child


def killed(child):
    child.kill()
    child.wait()


def test_a_background_run_can_be_watched(tv, bob, calls):
    prepare(tv)
    process_id = start(tv, calls)
    wait_until(lambda: bob.get_process(process_id).computed == 3)
    process = bob.get_active_processes()[process_id]
    assert (process.status, process.author, process.total) == ("running", "alice", 6)
    with pytest.raises(ProcessError, match="still running"):
        bob.wait_process(process_id, timeout=0)
    flag("gate").touch()
    process = bob.wait_process(process_id)
    assert (process.status, process.computed, process.error) == ("succeeded", 6, None)
    assert tv.get_table_instances("out") == [process.instance_id]
    assert bob.get_active_processes() == {}


def test_the_background_raises_what_can_be_checked_and_records_the_rest(tv):
    prepare(tv, "missing")
    with pytest.raises(BuilderError, match="missing"):
        tv.execute_instance("out", background=True)
    draft(tv, "out", loud=column("loud", "flaky"))
    process = tv.wait_process(tv.execute_instance("out", background=True))
    assert process.status == "failed"
    assert "cannot do text 1" in process.error


def test_a_pause_records_the_call_in_flight_and_starts_no_other(tv, bob, calls):
    prepare(tv)
    process_id = paused(tv, calls)
    assert (tv.get_process(process_id).status, tv.get_process(process_id).computed) == ("paused", 4)
    assert calls.all() == TEXTS[:4]
    assert bob.resume_process(process_id) == process_id
    assert (cells(tv, "out")["loud"], calls.all()) == (LOUD, TEXTS)
    assert (tv.get_process(process_id).computed, tv.get_process(process_id).reused) == (6, 0)
    assert events(tv, process_id) == [
        ("started", "alice"),
        ("pause requested", "alice"),
        ("paused", "alice"),
        ("resumed", "bob"),
        ("succeeded", "alice"),
    ]


def test_a_resumed_run_keeps_its_inputs_and_code(tv, calls):
    prepare(tv)
    process_id = paused(tv, calls)
    write_docs(tv, {9: "new"})
    module(tv, CODE.replace("upper", "title"))
    tv.execute_instance("out", process_id=process_id)
    assert (cells(tv, "out")["loud"], calls.take()) == (LOUD, TEXTS)
    tv.execute_instance("out")
    assert cells(tv, "out")["loud"] == ["New"]


def test_a_finished_or_running_operation_cannot_be_resumed(tv, calls):
    prepare(tv)
    process_id = start(tv, calls)
    for resume in (tv.resume_process, lambda each: tv.execute_instance("out", process_id=each)):
        with pytest.raises(ProcessError, match="running"):
            resume(process_id)
    flag("gate").touch()
    tv.wait_process(process_id)
    for act in (tv.resume_process, tv.pause_process, tv.stop_process):
        with pytest.raises(ProcessError, match="has succeeded"):
            act(process_id)
    with pytest.raises(ProcessError, match="has succeeded"):
        tv.execute_instance("out", process_id=process_id)
    with pytest.raises(NotFoundError):
        tv.get_process("unknown")


@pytest.mark.parametrize("pause_first", [False, True])
def test_a_stop_rolls_back_and_keeps_the_draft_and_the_calls(tv, bob, calls, pause_first):
    prepare(tv)
    process_id = (paused if pause_first else start)(tv, calls)
    bob.stop_process(process_id)
    assert events(tv, process_id)[-1] == ("stopped", "bob")
    assert (tv.get_table_instances("out"), tv.get_active_processes()) == ([], {})
    process = tv.get_process(tv.execute_instance("out"))
    assert (process.computed, process.reused, calls.all()) == (2, 4, TEXTS)


@pytest.mark.parametrize("pause_first", [False, True])
def test_materialize_commits_a_partial_instance_that_refresh_completes(tv, calls, pause_first):
    prepare(tv)
    process_id = (paused if pause_first else start)(tv, calls)
    process = tv.get_process(tv.stop_process(process_id, materialize=True))
    assert process.status == "stopped"
    assert tv.get_descriptions("out", process.instance_id)["status"] == "partial"
    assert cells(tv, "out")["loud"] == [*LOUD[:4], None, None]
    assert tv.verify() == []
    tv.refresh()
    assert (cells(tv, "out")["loud"], calls.all()) == (LOUD, TEXTS)


def test_only_the_author_sees_partial_data(tv, bob, calls):
    prepare(tv)
    process_id = start(tv, calls)
    assert cells(tv, "out", process_id=process_id)["loud"] == [*LOUD[:3], None, None, None]
    with pytest.raises(ProcessError, match="only alice"):
        bob.get_dataframe("out", process_id=process_id)
    with pytest.raises(NotFoundError):
        tv.get_dataframe("out")
    tv.pause_process(process_id)
    assert cells(tv, "out", process_id=process_id)["loud"] == [*LOUD[:4], None, None]


@pytest.mark.parametrize("again", ["execute", "edit"])
def test_an_author_takes_over_their_own_paused_run(tv, calls, again):
    prepare(tv)
    process_id = paused(tv, calls)
    if again == "edit":
        tv.create_builder_file("out", "loud", text=tv.get_builders("out")["loud"] + "nthreads: 1\n")
        assert tv.get_active_processes() == {}
    tv.execute_instance("out")
    assert events(tv, process_id)[-1] == ("stopped", "alice")
    assert (cells(tv, "out")["loud"], calls.all()) == (LOUD, TEXTS)


def test_a_forced_run_that_is_taken_over_is_not_paid_for_twice(tv, calls):
    prepare(tv)
    paused(tv, calls, force_execute=True)
    tv.execute_instance("out", force_execute=True)
    assert calls.all() == TEXTS


def test_children_pause_and_stop_with_their_parent_and_keep_their_commits(tv, calls):
    prepare(tv)
    write(tv, "one", {"id": [1]}, "id")
    text = """
        from tablevault import current_vault
        def delegate(text):
            current_vault().create_table("made", exist_ok=True)
            return current_vault().execute_instance("out")
        """
    module(tv, text, "parent")
    builder = column("child", "delegate", {"text": "<<self.index>>"}, code_module="parent")
    draft(tv, "top", child=builder)
    parent = tv.execute_instance("top", background=True)
    wait_until(lambda: "text 3" in calls.all())
    tv.pause_process(parent)
    family = {(each.parent, each.status) for each in tv.get_active_processes().values()}
    assert family == {(None, "paused"), (parent, "paused")}
    tv.stop_process(parent)
    assert (tv.get_active_processes(), calls.all()) == ({}, TEXTS[:4])
    assert "made" in tv.get_tables()


@pytest.mark.parametrize(("ask", "status"), [("pause_process", "paused"), ("stop_process", "stopped")])
def test_a_call_that_raises_just_after_a_request_does_not_turn_it_into_a_failure(tv, ask, status):
    prepare(tv)
    text = f"""
        from tablevault import current_vault
        def give_up(text):
            current_vault().{ask}("run")
            raise RuntimeError("its child was halted")
        """
    module(tv, text, "parent")
    draft(tv, "top", child=column("child", "give_up", {"text": "<<self.index>>"}, code_module="parent"))
    with pytest.raises(ProcessError, match=f"was {status} by"):
        tv.execute_instance("top", process_id="run")
    assert tv.get_process("run").status == status


def test_a_run_in_another_process_is_watched_paused_resumed_and_stopped(tv, bob, calls, python):
    prepare(tv)
    child = in_flight(python, calls)
    assert tv.get_process("run").status == "running"
    assert cells(tv, "out", process_id="run")["loud"][:4] == [*LOUD[:3], None]
    bob.pause_process("run")
    assert "ProcessError: operation run was paused by bob" in child.communicate()[1]
    tv.resume_process("run", background=True)
    assert (bob.wait_process("run").status, calls.all()) == ("succeeded", TEXTS)

    code = "tv.execute_instance('out', force_execute=True, process_id='forced')"
    child = in_flight(python, calls, code, count=10)
    bob.stop_process("forced", materialize=True)
    assert "was stopped by bob" in child.communicate()[1]
    assert cells(tv, "out")["loud"] == [*LOUD[:4], None, None]


@sends_ctrl_c
def test_ctrl_c_records_the_call_in_flight_and_the_same_command_goes_on(tv, calls, python):
    prepare(tv)
    child = in_flight(python, calls)
    child.send_signal(signal.SIGINT)
    assert child.communicate()[1].endswith("KeyboardInterrupt\n")
    assert (tv.get_process("run").status, calls.all()) == ("interrupted", TEXTS[:4])
    tv.execute_instance("out")
    assert (cells(tv, "out")["loud"], calls.all()) == (LOUD, TEXTS)


@pytest.mark.parametrize(("threads", "done"), [(1, 3), (3, 5)])
@sends_ctrl_c
def test_a_second_ctrl_c_leaves_without_waiting(tv, calls, python, threads, done):
    prepare(tv, nthreads=threads)
    flag("stuck").touch()
    child = in_flight(python, calls)
    wait_until(lambda: "text 3" in calls.all() and tv.get_process("run").computed == done)
    child.send_signal(signal.SIGINT)
    wait_until(flag("halting").exists)
    assert tv.get_process("run").status == "running"
    child.send_signal(signal.SIGINT)
    assert child.communicate()[1].endswith("KeyboardInterrupt\n")
    assert tv.get_process("run").status == "interrupted"
    flag("gate").touch()
    tv.resume_process("run")
    assert (cells(tv, "out")["loud"], sorted(calls.all())) == (LOUD, sorted([*TEXTS, "text 3"]))


def test_after_a_kill_only_the_calls_in_flight_are_repeated(tv, calls, python):
    write_docs(tv, 100)
    text = """
        from guarantees.running import wait_at_gate
        def hang(text):
            if int(note(text)[5:]) >= 90:
                wait_at_gate()
            return text.upper()
        """
    module(tv, text)
    draft(tv, "out", loud=column("loud", "hang", nthreads=4))
    killed(in_flight(python, calls, count=94))
    assert tv.wait_process("run").status == "interrupted"
    assert cells(tv, "out", process_id="run")["loud"] == [*(f"TEXT {n}" for n in range(90)), *[None] * 10]
    calls.take()
    flag("gate").touch()
    TableVault(tv.path, "bob", restart=True)
    assert (tv.get_process("run").status, tv.get_process("run").computed) == ("succeeded", 100)
    assert sorted(calls.take()) == [f"text {number}" for number in range(90, 100)]


@pytest.mark.parametrize(
    ("tear", "again"),
    [
        (lambda data: data[:-5], TEXTS[2:]),
        (lambda data: data + bytes(50), TEXTS[3:]),
        (lambda data: data.replace(b"TEXT 1", b"TEXT 9"), [TEXTS[1], *TEXTS[3:]]),
        (lambda data: b"", TEXTS),
    ],
    ids=["torn", "zeros", "altered", "empty"],
)
def test_a_torn_record_is_dropped_and_the_rest_reused(tv, calls, python, tear, again):
    prepare(tv)
    killed(in_flight(python, calls))
    (journal,) = (path for path in tv.path.rglob("*.log") if b"TEXT 0" in path.read_bytes())
    journal.write_bytes(tear(journal.read_bytes()))
    calls.take()
    flag("gate").touch()
    tv.execute_instance("out")
    assert (cells(tv, "out")["loud"], calls.take(), tv.verify()) == (LOUD, again, [])


def test_a_run_that_dies_after_being_asked_to_halt_is_not_restarted(tv, calls, python, monkeypatch):
    monkeypatch.setattr("tablevault.writes.running.execution.HALT_WAIT", 0)
    prepare(tv)
    flag("stuck").touch()
    child = in_flight(python, calls)
    assert tv.get_process(tv.stop_process("run")).status == "running"
    killed(child)
    flag("gate").touch()
    assert TableVault(tv.path, "alice", restart=True).get_process("run").status == "paused"
    assert calls.all() == TEXTS[:4]


def test_a_paused_run_resumes_after_the_vault_has_moved(tv, calls, tmp_path):
    prepare(tv)
    process_id = paused(tv, calls)
    join_runs()
    moved = TableVault(tv.path.rename(tmp_path / "moved"), "alice")
    moved.resume_process(process_id)
    assert (cells(moved, "out")["loud"], calls.all(), moved.verify()) == (LOUD, TEXTS, [])


def test_restart_leaves_a_paused_run_paused(tv, calls):
    prepare(tv)
    process_id = paused(tv, calls)
    assert TableVault(tv.path, "alice", restart=True).get_process(process_id).status == "paused"


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_the_blocking_api_works_inside_an_event_loop(tv, kind):
    prepare(tv, "shout")
    module(tv, CODE.replace("def shout", f"{kind} shout"))

    async def cell():
        loop = asyncio.get_running_loop()
        before = (asyncio.run, type(loop).run_until_complete)
        tv.execute_instance("out")
        return asyncio.get_running_loop() is loop and before == (asyncio.run, type(loop).run_until_complete)

    assert asyncio.run(cell())
    assert cells(tv, "out")["loud"] == LOUD


def test_a_failing_row_shows_its_key_and_traceback_and_rolls_back(tv, calls):
    prepare(tv, "flaky")
    with pytest.raises(ExecutionError, match=r"(?s)row 1: .*line \d+, in flaky") as raised:
        tv.execute_instance("out", process_id="run")
    assert isinstance(raised.value.__cause__, ValueError)
    assert (tv.get_process("run").status, tv.get_table_instances("out")) == ("failed", [])
    assert calls.take() == TEXTS[:2]
    flag("mended").touch()
    tv.execute_instance("out")
    assert (cells(tv, "out")["loud"], calls.take()) == (LOUD, TEXTS[1:])


@pytest.mark.parametrize("how", ["resume", "anew"])
def test_after_a_row_pauses_a_resume_keeps_its_source_and_a_new_run_takes_the_edit(tv, calls, how):
    prepare(tv, "flaky")
    with pytest.raises(ExecutionError, match="paused"):
        tv.execute_instance("out", on_error="pause", process_id="run")
    assert tv.get_process("run").status == "paused"
    write_docs(tv, dict(enumerate(TEXTS)) | {1: "edited"})
    flag("mended").touch()
    tv.resume_process("run") if how == "resume" else tv.execute_instance("out")
    assert cells(tv, "out")["loud"][1] == ("TEXT 1" if how == "resume" else "EDITED")
    assert calls.all().count("text 0") == 1


def test_rows_that_fail_through_all_retries_are_all_that_a_rerun_calls(tv, calls):
    prepare(tv, "flaky", retries=2, nthreads=3)
    process = tv.get_process(tv.execute_instance("out", on_error="continue"))
    assert (process.status, process.computed, process.failed) == ("succeeded", 4, 2)
    assert sorted(calls.take()) == sorted(TEXTS + ["text 1", "text 4"] * 2)
    assert cells(tv, "out")["loud"] == [LOUD[0], None, *LOUD[2:4], None, LOUD[5]]
    flag("mended").touch()
    tv.refresh()
    assert (cells(tv, "out")["loud"], sorted(calls.take())) == (LOUD, ["text 1", "text 4"])


def test_a_retry_that_succeeds_is_no_failure(tv, calls):
    write_docs(tv, 1)
    module(tv, "tries = []\ndef shaky(text):\n    tries.append(note(text))\n    return 6 // (len(tries) - 1)")
    draft(tv, "out", n=column("n", "shaky", retries=5))
    process = tv.get_process(tv.execute_instance("out"))
    assert (process.computed, process.failed, cells(tv, "out")["n"], len(calls.all())) == (1, 0, [6], 2)


def test_a_failed_cell_is_skipped_downstream_and_a_null_is_not(tv, calls):
    write_docs(tv, {1: "fine", 2: "null", 3: "fail"})
    module(
        tv,
        "def first(text):\n    return {'fine': 'x', 'null': None}[text]\n"
        "def second(text):\n    return repr(note(text))",
    )
    draft(tv, "up", value=column("value", "first"))
    tv.execute_instance("up", on_error="continue")
    draft(tv, "down", shown=column("shown", "second", {"text": "<<up.value[self.key]>>"}))
    process = tv.get_process(tv.execute_instance("down"))
    assert (process.status, process.failed, calls.all()) == ("succeeded", 1, ["x", None])
    assert cells(tv, "down")["shown"] == ["'x'", "None", None]
    assert tv.status().set_index("table")["stale"].to_dict() == {"docs": False, "down": True, "up": True}


@pytest.mark.parametrize("timeout", ["3", -1, float("nan")])
def test_a_timeout_must_be_seconds(tv, timeout):
    with pytest.raises(ArgumentError, match="timeout is seconds"):
        tv.wait_process(tv.create_table("docs"), timeout)


def test_a_vault_that_was_open_before_a_kill_reuses_the_calls_in_another_version(tv, calls, python):
    prepare(tv)
    draft(tv, "out", "other", loud=column("loud", "gated"))
    killed(in_flight(python, calls))
    calls.take()
    flag("gate").touch()
    tv.execute_instance("out", "other")
    assert (cells(tv, "out")["loud"], calls.take()) == (LOUD, TEXTS[3:])
