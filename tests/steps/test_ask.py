"""`ask` and `step` inside a function: what is paid for, after each kind of interruption and edit."""

import asyncio
import itertools
import subprocess
import sys
import threading
import time

import pytest
from guarantees.bytes_held import traces
from model_server import Error, PromptCache, Reply
from support import KILLED, wait_until, write_docs

from tablevault import (
    ArgumentError,
    BudgetError,
    ExecutionError,
    NotFoundError,
    ProcessError,
    TableVault,
    ask,
    ask_async,
    step,
)

THREE = """
def f(text):
    one = ask(f"1 {text}", **M)
    two = ask(f"2 {one}", **M)
    three = ask(f"3 {two}", **M)
    return three
"""
ANSWERS = [f"echo: 3 echo: 2 echo: 1 {text}" for text in "abc"]
EXECUTORS = pytest.mark.parametrize("executor", [None, "processes"])


def turns(prompts):
    return "".join(sorted(each[0] for each in prompts))


@EXECUTORS
def test_an_edit_pays_only_from_the_turn_that_it_changes(run, asked, executor):
    assert run(THREE, executor=executor) == ANSWERS and turns(asked()) == "111222333"
    assert run(THREE.replace("return three", "return three.upper()")) == [each.upper() for each in ANSWERS]
    assert asked() == []
    run(THREE.replace("2 {one}", "2 and {one}"), executor=executor)
    assert turns(asked()) == "222333"
    run(THREE, force_execute=True)
    assert len(asked()) == 9


def test_an_exception_or_a_retry_in_turn_three_keeps_the_first_two(run, asked, server):
    server.answer = lambda request: Error(400) if request.prompt.startswith("3") else None
    run(THREE, {"retries": 0}, on_error="continue")
    assert turns(asked()) == "111222333"
    server.answer = lambda request: None
    assert run(THREE) == ANSWERS and turns(asked()) == "333"

    flaky = THREE.replace("    three =", "    assert next(TRIES) % 2\n    three =").replace('"1 ', '"1. ')
    run("import itertools\nTRIES = itertools.count()" + flaky, {"retries": 1})
    assert turns(asked()) == "111222333"


@EXECUTORS
def test_a_kill_in_turn_three_loses_only_that_turn(tv, run, asked, server, executor):
    with pytest.raises(NotFoundError, match="no instance"):
        run(THREE, {"nthreads": 1}, execute=False)
    script = f"from tablevault import *; TableVault({str(tv.path)!r}, 'alice')"
    script += f".execute_instance('out', executor={executor!r})"
    child = subprocess.Popen([sys.executable, "-c", script])
    server.answer = lambda request: child.kill() if request.prompt == "3 echo: 2 echo: 1 b" else None
    assert child.wait(60) == KILLED and turns(asked()) == "112233"
    tv = TableVault(tv.path, "alice", restart=True)
    assert tv["out"].y.tolist() == ANSWERS and turns(asked()) == "1233" and tv.verify() == []


def test_a_pause_in_turn_two_starts_no_third(tv, run, asked, server):
    process = tv.generate_process_id()

    def answer(request):
        if request.prompt.startswith("2"):
            server.answer = lambda request: None
            threading.Thread(target=tv.pause_process, args=(process,)).start()
            wait_until(lambda: "pause requested" in tv.get_log().event.tolist())
            time.sleep(0.3)  # the run looks for requests twenty times a second

    server.answer = answer
    with pytest.raises(ProcessError, match="paused"):
        run(THREE, process_id=process)
    assert turns(asked()) == "12"
    tv.resume_process(process)
    assert tv["out"].y.tolist() == ANSWERS and turns(asked()) == "1122333"


@EXECUTORS
def test_the_cap_is_checked_before_each_step(tv, run, asked, server, model, executor):
    server.answer = lambda request: Reply(f"echo: {request.prompt}", input_tokens=10**6, output_tokens=0)
    priced = {**model, "price": {"input": 1, "output": 0}}
    with pytest.raises(BudgetError) as raised:
        run(THREE, {"nthreads": 1}, priced, max_cost=2, executor=executor)
    assert turns(asked()) == "12"
    tv.resume_process(raised.value.process_id, max_cost=100)
    assert turns(asked()) == "1122333"
    assert tv.sql("select sum(cost) as usd from _calls").usd[0] == tv.get_costs("out").cost.sum() == 9
    assert tv.get_process(raised.value.process_id).cost == 9


def test_a_model_with_no_price_is_refused_under_a_cap_even_if_the_function_catches_it(run, asked, model):
    code = "def f(text):\n    try:\n        return ask(text, **M)\n    except Exception:\n        return ''"
    with pytest.raises(BudgetError, match="cannot be enforced"):
        run(code, model={**model, "model": "openai/mine"}, max_cost=1)
    assert asked() == []


CONCURRENT = {
    "threads": """
from concurrent.futures import ThreadPoolExecutor
def f(text):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda word: ask(word, **M), [text, text, "x", "y"][::ORDER]))[::ORDER]
    return " ".join(sorted(found[:2]) + found[2:])
""",
    "gather": """
import asyncio
async def f(text):
    asks = (ask_async(word, **M) for word in [text, text, "x", "y"][::ORDER])
    found = (await asyncio.gather(*asks))[::ORDER]
    return " ".join(sorted(found[:2]) + found[2:])
""",
}


@pytest.mark.parametrize(("how", "executor"), [("threads", None), ("gather", None), ("threads", "processes")])
def test_equal_asks_are_two_samples_and_replay_in_any_order(run, asked, server, how, executor):
    numbers = itertools.count()
    server.answer = lambda request: f"{request.prompt}{next(numbers)}"
    code = CONCURRENT[how]
    first = run("ORDER = 1" + code, executor=executor)
    assert len(asked()) == len(set(" ".join(first).split())) == 12
    assert run("ORDER = -1" + code, executor=executor) == first and asked() == []


def test_a_request_in_flight_is_kept_when_its_sibling_fails(run, asked, server):
    server.answer = lambda request: Error(400) if request.prompt == "bad" else time.sleep(0.1)
    code = """
import asyncio
async def both(text):
    return await asyncio.gather(ask_async(text, **M), ask_async("bad", **M))
def f(text):
    return asyncio.run(both(text))[0]
"""
    run(code, on_error="continue")
    asked()
    server.answer = lambda request: None
    assert run(code) == ["echo: a", "echo: b", "echo: c"] and asked() == ["bad"] * 3


STEPS = """
def fetch(text, times=1):
    return note(text) * times

def f(text):
    return step(fetch, text, times=2) + "!"
"""


def test_a_step_is_reused_until_its_own_code_or_arguments_change(tv, run, calls):
    assert run(STEPS) == ["aa!", "bb!", "cc!"] and calls.take() == list("abc")
    assert run(STEPS.replace('"!"', '"?"')) == ["aa?", "bb?", "cc?"] and calls.take() == []
    assert run(STEPS.replace("* times", "* times * 2"))[0] == "aaaa!" and len(calls.take()) == 3
    assert run(STEPS.replace("times=2", "times=3"))[0] == "aaa!" and len(calls.take()) == 3
    (found,) = tv.explain("out", 0, "y").steps
    assert (found.function, found.arguments, found.result) == ("fetch", {"1": "a", "times": 3}, "aaa")


def test_what_a_step_closes_over_or_reads_counts(tv, run, tmp_path, calls):
    (path := tmp_path / "end.txt").write_text("!")
    code = f"""
def f(text, start=START):
    def inner():
        return note(start + text + open({str(path)!r}).read())
    return step(inner)
"""
    assert run("START = '<'" + code)[0] == "<a!"
    assert run("START = '['" + code)[0] == "[a!"
    path.write_text("?")
    tv.refresh()
    assert tv["out"].y[0] == "[a?" and len(calls.take()) == 9


@pytest.mark.parametrize("parameters", ["t=text", "*, t=text"])
def test_the_defaults_of_a_step_that_is_defined_in_the_call_count(tv, run, calls, parameters):
    assert run(f"def f(text):\n    return step(lambda {parameters}: note(t))") == list("abc")
    calls.take()
    write_docs(tv, dict(enumerate("xbc")))
    tv.refresh()
    assert list(tv["out"].y) == list("xbc") and calls.take() == ["x"]


def test_steps_are_explained_and_counted_once(tv, run):
    run(THREE)
    run(THREE.replace("3 {two}", "3. {two}"))
    found = tv.explain("out", 1, "y")
    assert [(each.prompt, each.reused) for each in found.steps] == [
        ("1 b", True),
        ("2 echo: 1 b", True),
        ("3. echo: 2 echo: 1 b", False),
    ]
    assert found.call.cost == pytest.approx(sum(each.cost for each in found.steps)) and found.call.cost > 0
    assert "3 steps" in repr(found) and len(found.to_dict()["steps"]) == 3
    ledger = tv.sql(
        "select count(*) n, count(step.cost) paid from _calls step join _calls own on step.parent = own.call"
    )
    assert ledger.values.tolist() == [[12, 12]]
    write_docs(tv, dict(enumerate("abcd")))
    (plan,) = tv.plan("out").builders
    assert "how many steps" in plan.reason and plan.cost > 0


def test_steps_go_with_their_row(tv, run, asked, tmp_path):
    run(THREE)
    write_docs(tv, {0: "a", 1: "zelda quux", 2: "c"})
    tv.refresh()
    tv.push(tmp_path / "remote")
    (other := TableVault(tmp_path / "other", "bob")).pull(tmp_path / "remote")
    assert len(other.explain("out", 1, "y").steps) == 3
    tv.forget("docs", [1])
    tv.push()
    other.pull()
    assert traces(tv.path, "zelda") == traces(other.path, "zelda") == {} and tv.verify() == []
    for each in tv.get_table_instances("out")[:-1]:
        tv.delete_instance("out", each)
    tv.gc(unused_calls=True)
    asked()
    edited = tv.get_code_modules()["work"].replace("return three", "return three[:7]")
    for vault in (tv, other):
        vault.create_code_module("work", text=edited)
        vault.refresh()
        assert vault["out"].y.tolist() == ["echo: 3"] * 2 and asked() == []
    tv.delete_table("out")
    assert traces(tv.path, "echo: 1") == {}


def test_outside_a_run_they_just_make_the_call(model, server):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "<<not.a.reference>> {x}"},
    ]
    assert (
        ask(messages, **model) == "echo: <<not.a.reference>> {x}" and server.requests[0].system == "Be brief."
    )
    assert asyncio.run(ask_async("pick", choices=["a", "b"], **model)) == "a"
    assert step(len, "abc") == 3
    server.answer = lambda request: Error(400, "No.")
    with pytest.raises(ExecutionError, match="No"):
        ask("x", **model)


@pytest.mark.parametrize(
    ("prompt", "fields", "message"),
    [
        ("x", {"temperature": 0}, "go in parameters"),
        ("x", {"choices": ["a"], "schema": int}, "not both"),
        ([{"role": "assistant", "content": "x"}], {}, "first and last"),
        ("x", {"validate": lambda answer, text: None}, 'takes "text"'),
    ],
)
def test_bad_arguments_are_named(model, server, prompt, fields, message):
    with pytest.raises(ArgumentError, match=message):
        ask(prompt, **model, **fields)
    assert server.requests == []


def test_a_long_system_message_is_cached_from_the_first_request(run, server):
    server.cache = PromptCache()
    claude = {"model": "anthropic/claude-sonnet-5", "base_url": server.url}
    run("def f(text): return ask(text, system='Sort it by the rules. ' * 800, **M)", model=claude)
    assert ["cache_control" in str(each.body["system"]) for each in server.requests] == [True] * 3
