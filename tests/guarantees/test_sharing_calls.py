"""Two runs at once pay for a call once, and a cap holds for a function that is free at first."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import cells, module, wait_until, write_docs

from tablevault import BudgetError, TableVault, TableVaultWarning, call

TEXT = "<<docs.text[self.key]>>"
WORK = """
import os
from support import wait_until
from tablevault import current_vault

def opened(name):
    wait_until(lambda: os.path.exists(f"{os.environ['TABLEVAULT_TEST_CALLS']}.{name}"))

def slow(text, before=None):
    note(text)
    opened("gate")
    return text.upper()

def fails_once(text):
    is_first = not os.path.exists(os.environ["TABLEVAULT_TEST_CALLS"])
    slow(text)
    assert not is_first

def whole(texts):
    return [slow("all")] * len(texts)

def quick(text):
    return note(f"quick {text}")

def later(text):
    opened("second")
    return text
"""
SLOW = call("work.slow", text=TEXT)


def open_gate(name="gate"):
    Path(f"{os.environ['TABLEVAULT_TEST_CALLS']}.{name}").touch()


@pytest.fixture
def start(tv, calls):
    write_docs(tv, 3)
    module(tv, WORK)
    yield lambda table="out", version="base", **columns: tv.build(
        table, rows="docs", columns=columns, version=version, background=True
    )
    open_gate()
    open_gate("second")
    for each in tv.get_active_processes():
        tv.wait_process(each)


def waits_for(tv, waiter, other):
    wait_until(lambda: any(f"waiting for {other}" in note for note in tv.get_process(waiter).notes))


@pytest.mark.parametrize(
    ("recipe", "second", "count"),
    [
        (SLOW, {"version": "other"}, 3),
        (SLOW.options(cache="shared"), {"table": "other"}, 3),
        (call("work.whole", texts="<<docs.text>>"), {"version": "other"}, 1),
        (call("work.slow", text=TEXT, before="<<self.x[index::0:self.index]>>"), {"version": "other"}, 3),
    ],
    ids=["two versions", "two shared tables", "a whole column", "in sequence"],
)
def test_the_second_run_waits_visibly_and_reuses(tv, start, calls, recipe, second, count):
    first = start(x=recipe)
    wait_until(calls.all)
    waits_for(tv, waiter := start(x=recipe, **second), first)
    open_gate()
    done = tv.wait_process(waiter)
    assert (done.status, done.computed, len(calls.all())) == ("succeeded", 0, count)
    assert done.notes[0] == f"x: waited for {first}, which was making the same calls"
    assert len(done.notes) == 1 + ("version" in second)  # and how to promote it


def test_calls_are_published_after_each_builder(tv, start, calls):
    quick = call("work.quick", text=TEXT)
    first = start(a=quick, b=call("work.later", text="<<self.a[index]>>"))
    wait_until(lambda: len(calls.all()) == 3)
    assert tv.wait_process(start(a=quick, version="other")).reused == 3
    assert tv.get_process(first).status == "running" and len(calls.all()) == 3


def test_other_calls_and_previews_do_not_wait(tv, start, calls):
    start(x=SLOW)
    wait_until(calls.all)
    start(x=call("work.slow", text=f"other {TEXT}"), version="other")
    wait_until(lambda: "other text 0" in calls.all())


def test_two_runs_that_need_each_others_calls_do_not_deadlock(tv, start, calls):
    slow, later = SLOW.options(cache="shared"), call("work.later", text=TEXT).options(cache="shared")
    runs = [start("one", a=slow, b=later), start("two", a=later, b=slow)]
    wait_until(calls.all)
    open_gate()
    open_gate("second")
    assert sum(tv.wait_process(each, 60).computed for each in runs) == 6


def test_nobody_waits_for_a_paused_run_and_a_waiting_run_can_be_stopped(tv, start, calls):
    flaky = call("work.fails_once", text=TEXT)
    first = tv.build("out", rows="docs", columns={"x": flaky}, background=True, on_error="pause")
    wait_until(calls.all)
    waits_for(tv, stopped := start(x=flaky, version="stopped"), first)
    waits_for(tv, waiter := start(x=flaky, version="other"), first)
    tv.stop_process(stopped)
    assert tv.wait_process(stopped).status == "stopped"
    open_gate()
    assert (tv.wait_process(waiter).computed, tv.wait_process(first).status) == (3, "paused")
    assert tv.get_process(tv.resume_process(first)).reused == 3


def test_nobody_waits_for_a_dead_run(tv, start, calls):
    tv.build("out", rows="docs", columns={"x": SLOW}, execute=False)
    script = "import sys, tablevault; tablevault.TableVault(sys.argv[1], 'bob').execute_instance('out')"
    with subprocess.Popen([sys.executable, "-c", script, tv.path]) as child:
        try:
            wait_until(calls.all)
            (first,) = tv.get_active_processes()
            waits_for(tv, waiter := start(x=SLOW, version="other"), first)
        finally:
            child.kill()
    open_gate()
    assert tv.wait_process(waiter).status == "succeeded" and len(cells(tv, "out")["x"]) == 3


@pytest.mark.parametrize("free", ["None", "tablevault.report_usage(0)"])
def test_a_free_first_call_does_not_open_the_cap(tv, tmp_path, monkeypatch, free):
    (tmp_path / "billing_helper.py").write_text(
        "import threading, tablevault\n"
        "def ask(text):\n"
        f"    {free} if text == 'text 0' else tablevault.report_usage(1)\n"
        "    threading.Event().wait(0.02)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    write_docs(tv, 64)
    module(tv, "import billing_helper\ndef f(text): return billing_helper.ask(text)")
    with pytest.raises(BudgetError):
        tv.build(
            "out", rows="docs", columns={"x": call("work.f", text=TEXT).options(nthreads=32)}, max_cost=2
        )
    assert [each.cost for each in TableVault(tv.path, "bob").get_active_processes().values()] == [2]


def test_free_calls_widen_step_by_step_and_the_cap_says_that_it_saw_no_usage(tv, calls):
    write_docs(tv, 40)
    module(tv, "import time\ndef f(text):\n    note(1)\n    time.sleep(0.01)\n    note(-1)")
    with pytest.warns(TableVaultWarning, match="x: max_cost could not cover it"):
        done = tv.build(
            "out", rows="docs", columns={"x": call("work.f", text=TEXT).options(nthreads=32)}, max_cost=1
        )
    flying = finished = peak = 0
    for step in calls.all():
        flying, finished = flying + step, finished + (step < 0)
        peak = max(peak, flying)
        assert flying <= max(1, finished)
    assert peak > 1 and "report_usage" in tv.get_process(done).summary()
