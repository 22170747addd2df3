"""Which errors fail a row, and which stop or pause the run."""

import itertools
import threading

import pytest
from model_server import Error, Reply

from tablevault import ExecutionError, NotFoundError, embed

GEMINI_KEY = [{"error": {"code": 400, "message": "API key not valid. Please pass a valid API key."}}]
FLAGGED = Error(403, 'This model requires moderation. Your input was flagged for "harassment".')


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (Error(400, sent=GEMINI_KEY), "failed", "API key not valid.*api_key_env"),
        (
            Error(400, sent={"code": "Invalid", "error": "Incorrect API key provided"}),
            "failed",
            "api_key_env",
        ),
        (Error(400, 'Invalid JSON payload received. Unknown name "top_k"'), "failed", "Check parameters"),
        (Error(400, "top_q: Extra inputs are not permitted"), "failed", "Check parameters"),
        (Error(404, "This model is only supported in v1/responses."), "failed", "api: responses"),
        (Error(400, "Budget has been exceeded! Current cost: 11"), "paused", "spending limit"),
        (Error(422, "No more.", "budget_exceeded"), "paused", "spending limit"),
    ],
)
def test_an_error_that_no_row_can_escape_ends_the_run_at_once(lab, error, status, message):
    lab.docs(20)
    lab.server.answer = lambda request: error
    with pytest.raises(ExecutionError, match=message):
        lab.build(nthreads=1, on_error="continue")
    assert (lab.process.status, len(lab.server.requests)) == (status, 1)


@pytest.mark.parametrize("error", [FLAGGED, Error(400, "It is too long.", "context_length_exceeded")])
def test_a_rows_own_error_fails_only_that_row_however_many_come_first(lab, error):
    lab.docs(10)
    lab.server.answer = lambda request: None if request.prompt == "doc 9" else error
    process = lab.build(nthreads=1, on_error="continue")
    assert (process.failed, process.computed) == (9, 1)


def test_failed_json_generation_is_retried(lab):
    replies = [None, Error(400, "Failed to generate JSON. Adjust your prompt.", "json_validate_failed")]
    lab.docs(1)
    lab.server.answer = lambda request: replies.pop()
    lab.build(choices=["a"])
    assert lab.answers() == ["a"] and lab.server.requests[1].schema


def test_the_same_error_on_the_first_rows_stops_the_run_and_they_do_not_count_again(lab):
    numbers = itertools.count()
    lab.docs(12)
    lab.server.answer = lambda request: (
        Error(400, f"No (request r{next(numbers)}x).") if int(request.prompt[4:]) < 7 else None
    )
    with pytest.raises(ExecutionError, match=r"first 5 calls failed alike.*400: No \(request"):
        lab.build(nthreads=1, on_error="continue")
    assert (lab.process.status, len(lab.server.requests)) == ("failed", 5)
    process = lab.build(nthreads=1, on_error="continue")
    assert (process.failed, process.computed) == (7, 5)


def test_quick_refusals_do_not_outvote_a_slow_first_answer(lab):
    last_is_sent = threading.Event()

    def answer(request):
        if request.prompt == "doc 9":
            last_is_sent.set()
        return str(last_is_sent.wait(60)) if request.prompt == "doc 0" else Error(400, "No.")

    lab.docs(10)
    lab.server.answer = answer
    assert lab.build(nthreads=2, on_error="continue").failed == 9
    assert lab.answers()[0] == "True"


@pytest.mark.parametrize(("message", "most"), [("That size is not offered.", 3), ("It is too long.", 13)])
def test_an_embedding_error_that_applies_to_every_text_stops_early(lab, message, most):
    lab.docs(64)
    lab.server.answer = lambda request: Error(400, message)
    vector = embed("<<docs.text[self.key]>>", model="openai/x", base_url=lab.server.url)
    with pytest.raises(ExecutionError, match="refuses even a text of one word"):
        lab.tv.build("out", rows="docs", columns={"v": vector}, on_error="continue")
    assert len(lab.server.requests) <= most


def test_an_address_that_serves_web_pages_ends_the_run_at_the_first_row(lab):
    lab.docs(20)
    lab.server.answer = lambda request: Reply(raw=b"<!DOCTYPE html>")
    with pytest.raises(ExecutionError, match=r"web page; check base_url\. OpenRouter's .* ends in /api/v1"):
        lab.build(model="openrouter/any", nthreads=1, retries=0, on_error="continue")
    assert len(lab.server.requests) == 1


@pytest.mark.parametrize(
    ("path", "said", "ending"),
    [
        ("/v1beta", "Not Found", "Gemini's own address ends in /v1beta/openai."),
        ("/v1beta", "No such model", "Check model and base_url."),
        ("/v1beta/openai", "Not Found", "Check model and base_url."),
        (
            "/chat/completions",
            "Not Found",
            "Leave /chat/completions off the address: it is added to each request.",
        ),
    ],
)
def test_a_404_says_what_looks_wrong_with_the_path(lab, path, said, ending):
    lab.docs(1)
    lab.server.other_routes[f"{path}/chat/completions"] = lambda body: (404, {"error": {"message": said}})
    with pytest.raises(ExecutionError) as raised:
        lab.build(model="gemini/any", base_url=lab.server.url.removesuffix("/v1") + path)
    assert str(raised.value).endswith(ending)


def test_reading_a_table_whose_first_run_is_paused_names_that_run(lab):
    lab.docs(1)
    lab.server.answer = lambda request: Error(402)
    with pytest.raises(ExecutionError):
        lab.build()
    with pytest.raises(NotFoundError, match=f"paused; resume_process.*{lab.id}"):
        lab.answers()
