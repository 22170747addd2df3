"""A model is asked again exactly when its answer could differ."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest
from model_server import Error, ModelServer

from tablevault import ExecutionError, call, llm


def numbered():
    count = itertools.count()
    return lambda request: None if request.schema else f"sample {next(count)}"


def test_each_change_is_sent_and_going_back_sends_nothing(lab):
    text = {"type": "string"}
    changes = [
        {},
        {"parameters": {"seed": 1}},
        {"system": "Be brief."},
        {"schema": {"properties": {"answer": text, "why": text}}},
        {"schema": {"properties": {"why": text, "answer": text}}},
        {"prompt": "Now <<docs.text[self.key]>>"},
        {"model": "openai/gpt-4o"},
    ]
    lab.docs(2)
    lab.server.answer = numbered()
    first = [(lab.build(**change).computed, lab.answers()) for change in changes]
    assert [computed for computed, _ in first] == [2] * len(changes)
    for change, (_, answers) in zip(changes, first, strict=True):
        lab.build(**change)
        assert lab.answers() == answers
    assert len(lab.server.requests) == 2 * len(changes)


def test_limits_prices_and_keys_do_not_count(lab):
    lab.docs(2)
    lab.build(parameters={"seed": 1, "top_p": 1})
    neutral = {"nthreads": 3, "retries": 0, "timeout": 5, "requests_per_minute": 9, "provider_batch": True}
    lab.build(
        parameters={"top_p": 1, "seed": 1}, price={"input": 1, "output": 1}, api_key_env="NOT_SET", **neutral
    )
    assert len(lab.server.requests) == 2


def test_another_server_is_asked_anew_also_when_the_environment_names_it(lab, monkeypatch):
    lab.docs(1)
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.setenv("OPENAI_BASE_URL", lab.server.url)
    lab.build(base_url=None)
    with ModelServer(lambda request: "other") as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        lab.build(base_url=None)
    assert lab.answers() == ["other"]


def test_only_new_and_edited_documents_are_sent(lab):
    lab.docs(40)
    lab.build()
    lab.docs(["edited", *(f"doc {n}" for n in range(1, 45))])
    assert lab.build().computed == 6
    assert len(lab.server.requests) == 46


@pytest.mark.parametrize(("cache", "samples"), [("row", 5), ("shared", 1)])
def test_rows_with_one_prompt_are_separate_samples_unless_shared(lab, cache, samples):
    lab.docs(["same"] * 5)
    lab.server.answer = numbered()
    lab.build(cache=cache)
    assert len(set(lab.answers())) == len(lab.server.requests) == samples


def broken_parser(answer):
    raise ValueError(answer)


def parser(answer):
    return answer.removeprefix("echo: ")


def test_fixing_a_parser_asks_nothing_again(lab):
    def build(function):
        columns = {"answer": llm(**lab.fields), "parsed": call(function, answer="<<self.answer[index]>>")}
        lab.tv.build("out", rows="docs", columns=columns)

    lab.docs(3)
    with pytest.raises(ExecutionError):
        build(broken_parser)
    build(parser)
    assert (lab.answers("parsed"), len(lab.server.requests)) == (["doc 0", "doc 1", "doc 2"], 3)


def test_only_failed_rows_are_sent_again(lab):
    lab.docs(10)
    lab.server.answer = lambda request: Error(500) if request.prompt in ("doc 2", "doc 7") else None
    assert lab.build(retries=1, on_error="continue").failed == 2
    assert len(lab.server.requests) == 12
    lab.server.answer = lambda request: None
    lab.build(retries=1)
    assert sorted(lab.prompts()[12:]) == ["doc 2", "doc 7"]
    assert lab.answers() == [f"echo: doc {n}" for n in range(10)]


def test_a_server_that_hangs_after_90_rows_costs_only_the_other_10(lab):
    count, released = itertools.count(), threading.Event()

    def answer(request):
        if next(count) >= 90:
            released.wait(60)

    lab.docs(100)
    lab.server.answer = answer
    child = lab.spawn(nthreads=10)
    lab.server.wait_until(lambda: len(lab.server.requests) == 100 and lab.process.computed == 90)
    assert lab.tv.get_dataframe("out", process_id=lab.id)["answer"].count() == 90
    child.kill()
    child.wait()
    released.set()
    lab.build(nthreads=10)
    assert len(lab.server.requests) == 110
    assert lab.answers() == [f"echo: doc {n}" for n in range(100)]


@pytest.mark.skipif(os.name == "nt", reason="it sends a POSIX signal")
def test_ctrl_c_cuts_a_wait_short_and_the_rerun_goes_on(lab):
    lab.docs(4)
    slow_down = Error(429, headers={"Retry-After": "3000"})
    lab.server.answer = lambda request: slow_down if request.prompt == "doc 2" else None
    child = lab.spawn(nthreads=1)
    lab.server.wait_until(lambda: len(lab.server.requests) == 3)
    child.send_signal(signal.SIGINT)
    child.wait(30)
    assert lab.process.status == "interrupted"
    lab.server.answer = lambda request: None
    lab.build(nthreads=1)
    assert lab.prompts() == ["doc 0", "doc 1", "doc 2", "doc 2", "doc 3"]


def test_a_run_that_reuses_everything_needs_no_key_and_no_sdk(lab, monkeypatch):
    lab.docs(2)
    monkeypatch.setenv("MY_KEY", "test")
    lab.build(api_key_env="MY_KEY", choices=["a"])
    monkeypatch.delenv("MY_KEY")
    script = (
        "import sys, tablevault; tablevault.TableVault(sys.argv[1]).execute_instance('out');"
        "print({'openai', 'anthropic'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, lab.folder], stdout=subprocess.PIPE, check=True)
    assert (done.stdout.strip(), len(lab.server.requests)) == (b"set()", 2)
