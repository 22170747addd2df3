"""Rate limits, outages, bad keys and empty accounts."""

import itertools
import logging
import socket
import threading
import time
import traceback
from email.utils import formatdate

import pytest
from model_server import Error

from tablevault import ArgumentError, ExecutionError, TableVaultWarning, llm
from tablevault.models.refusals import Refusal
from tablevault.models.sender import RateLimiter, handle_refusal

KEY = "sk-test-0123456789abcdefghijklmnop"


def first_gets(error):
    count = itertools.count()
    return lambda request: error() if next(count) == 0 else None


def test_retry_after_holds_back_the_whole_endpoint(lab, monkeypatch):
    together, count, refused = threading.Barrier(8), itertools.count(), []
    blocked, block_for = threading.Event(), RateLimiter.block_for

    def block_and_signal(limiter, seconds):
        block_for(limiter, seconds)
        blocked.set()

    monkeypatch.setattr(RateLimiter, "block_for", block_and_signal)

    def answer(request):
        if next(count) >= 8:
            return None
        if together.wait(60) == 0:
            refused.append(time.monotonic())
            return Error(429, headers={"Retry-After": "3"})
        blocked.wait(60)  # the other seven end once the client has seen the 429, with more rows to send
        return None

    lab.docs(24)
    lab.server.answer = answer
    process = lab.build(nthreads=8, retries=0)
    assert blocked.is_set()
    assert min(request.time for request in lab.server.requests[8:]) >= refused[0] + 3
    assert (process.computed, len(lab.server.requests)) == (24, 25)


@pytest.mark.parametrize(
    "error",
    [
        lambda: Error(429, headers={"retry-after-ms": "400", "retry-after": "900"}),
        lambda: Error(429, headers={"Retry-After": formatdate(time.time() + 1.4, usegmt=True)}),
        lambda: Error(529),
    ],
)
def test_a_request_to_wait_uses_no_retry(lab, error):
    lab.docs(1)
    lab.server.answer = first_gets(error)
    lab.build(retries=0)
    first, second = lab.server.requests
    assert 0.25 <= second.time - first.time < 100


def test_a_server_error_is_retried_only_as_often_as_asked(both):
    both.docs(1)
    both.server.answer = lambda request: Error(503, "Down for repairs.")
    with pytest.raises(ExecutionError, match="503: Down for repairs"):
        both.build(retries=1)
    first, second = both.server.requests
    assert second.time - first.time >= 0.25


def test_a_silent_server_times_out(lab):
    released = threading.Event()
    lab.docs(1)
    lab.server.answer = lambda request: str(released.wait(60))
    with pytest.raises(ExecutionError, match=r"timeout is 0\.1 s"):
        lab.build(timeout=0.1, retries=0)
    released.set()


def test_a_prompt_that_is_too_long_fails_only_its_row(both):
    too_long = Error(400, "It is too long.", "context_length_exceeded")
    both.docs(3)
    both.server.answer = lambda request: too_long if request.prompt == "doc 1" else None
    both.build(on_error="continue")
    assert (both.answers(), len(both.server.requests)) == (["echo: doc 0", None, "echo: doc 2"], 3)


@pytest.mark.parametrize(
    ("error", "message"),
    [(Error(401, "Bad key."), "api_key_env"), (Error(404, "No model.", "model_not_found"), "Check model")],
)
def test_a_bad_key_or_model_fails_the_run_at_once(both, error, message):
    both.docs(200)
    both.server.answer = lambda request: error
    with pytest.raises(ExecutionError, match=message):
        both.build(nthreads=4, on_error="continue")
    assert both.process.status == "failed"
    assert len(both.server.requests) <= 4


def test_a_server_that_is_not_running_fails_the_run(lab):
    lab.docs(200)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(ExecutionError, match="that the server is running"):
            lab.build(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}", retries=0, on_error="continue")


def test_a_missing_key_is_named_before_anything_is_sent(both):
    both.docs(3)
    with pytest.raises(ExecutionError, match="set the environment variable NO_SUCH_KEY"):
        both.build(api_key_env="NO_SUCH_KEY", on_error="continue")
    assert not both.server.requests


@pytest.mark.parametrize(
    ("model", "error"),
    [
        ("openai/gpt-4o-mini", Error(429, "You exceeded your quota.", "insufficient_quota")),
        ("anthropic/claude-haiku-4-5", Error(429, "Over the limit.", "enforced_spend_limit_reached")),
        ("anthropic/claude-haiku-4-5", Error(400, "Your credit balance is too low.")),
    ],
)
def test_running_out_of_credit_pauses_and_keeps_what_is_done(lab, model, error):
    count = itertools.count()
    lab.docs(1000)
    lab.server.answer = lambda request: None if next(count) < 20 else error
    with pytest.raises(ExecutionError, match="out of credit"):
        lab.build(model=model, nthreads=1, on_error="continue")
    assert (lab.process.status, lab.process.computed, len(lab.server.requests)) == ("paused", 20, 21)


def test_a_run_paused_for_credit_resumes(lab):
    lab.docs(5)
    lab.server.answer = first_gets(lambda: Error(429, code="insufficient_quota"))
    with pytest.raises(ExecutionError):
        lab.build()
    lab.tv.resume_process(lab.id)
    assert (len(lab.answers()), len(lab.server.billed)) == (5, 5)


@pytest.mark.parametrize("limit", [{"requests_per_minute": 600}, {"tokens_per_minute": 600 * 60}])
def test_limits_per_minute_are_shared_by_the_builders_of_an_endpoint(lab, limit):
    lab.docs(["x" * 200] * 3)
    lab.server.answer = lambda request: "y" * 35  # with the prompt's 51, that is 60 tokens
    recipe = llm(**lab.fields, **limit, parameters={"max_tokens": 9})
    lab.build(system="It loads the SDK.")
    start = time.monotonic()
    lab.tv.build("out", rows="docs", columns={"a": recipe, "b": recipe})
    times = sorted(request.time - start for request in lab.server.requests[3:])
    assert len(times) == 6
    assert all(when >= 0.1 * turn for turn, when in enumerate(times))


@pytest.mark.parametrize(("nthreads", "expected"), [(None, 8), (64, 64)])
def test_calls_run_together(lab, nthreads, expected):
    together = threading.Barrier(expected)
    lab.docs(2 * expected)
    lab.server.answer = lambda request: str(together.wait(60))
    lab.build(nthreads=nthreads)
    assert lab.server.peak == expected


def test_the_default_key_goes_to_base_url_only_when_named(both, provider, monkeypatch):
    variable = f"{provider.upper()}_API_KEY"
    for name in (variable, "OPENAI_ADMIN_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv(f"{provider.upper()}_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}")
    both.docs(1)
    both.build()
    both.build(api_key_env=variable, system="Again.")
    unnamed, named = both.server.requests
    assert KEY not in str(unnamed.headers)
    assert named.headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("provider_batch", [False, True])
def test_a_key_reaches_no_file_log_or_message(both, provider_batch, monkeypatch, caplog, capfd):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("MY_KEY", f" {KEY}\n")
    fields = {"api_key_env": "MY_KEY", "provider_batch": provider_batch}
    both.docs(1)
    both.server.key = KEY
    both.server.answer = lambda request: f"your key is {KEY}"
    both.build(**fields)
    both.server.key = "another"  # its refusal repeats the key that it was sent
    with pytest.raises(ExecutionError, match="Check the key in MY_KEY") as caught:
        both.build(system="Again.", **fields)
    shown = ["".join(traceback.format_exception(caught.value)), caplog.text, *capfd.readouterr()]
    stored = [both.answers(), both.ledger().to_dict("list"), both.process]
    assert KEY not in str([shown, stored])
    assert not [
        path for path in both.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize(
    "fields", [{"api_key": KEY}, {"api_key_env": KEY}, {"base_url": f"http://me:{KEY}@127.0.0.1/v1"}]
)
def test_a_key_in_a_field_is_refused_before_it_is_stored(fields):
    with pytest.raises(ArgumentError, match="api_key_env") as caught:
        llm("Hello", model="openai/gpt-4o-mini", **fields)
    assert KEY not in str(caught.value)


def test_a_long_wait_is_announced_and_a_very_long_one_pauses(lab):
    lab.docs(1)
    lab.server.answer = lambda request: Error(429, headers={"Retry-After": "86400"})
    with pytest.raises(ExecutionError, match=r"24\.0 hours"):
        lab.build()
    assert lab.process.status == "paused"
    with pytest.warns(TableVaultWarning, match="Waiting 90 s"):
        assert handle_refusal(Refusal("Slow down.", "wait", 429, retry_after=90)) is None
