"""Replies with status 200 that are more, or less, than an answer."""

import json

import pytest
from model_server import Reply

from tablevault import ExecutionError, TableVaultWarning

THOUGHT = "It has a fox."
PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]},
    {"type": "text", "text": "fiction"},
]
REASONED = [
    Reply(f"<think>\n{THOUGHT}\n</think>\n\nfiction"),
    Reply(f"{THOUGHT}\n</think>\n\nfiction"),
    Reply(f"[THINK]{THOUGHT}[/THINK]fiction"),
    Reply(
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>fiction"
    ),
    Reply(
        f"<|channel|>analysis<|message|>{THOUGHT}<|channel|>final <|constrain|>x<|message|>fiction<|return|>"
    ),
    Reply(f"analysis{THOUGHT}assistantfinalfiction"),
    Reply(message={"content": PARTS}),
    Reply("fiction", message={"reasoning_content": THOUGHT}),
]
LONG = "The fox ran far. " * 1200
CRAMMED = "x" * 9000


def in_rows(lab, replies):
    lab.docs([str(at) for at in range(len(replies))])
    lab.server.answer = lambda request: replies[int(request.prompt)]


@pytest.mark.parametrize("fields", [{}, {"choices": ["fact", "fiction"]}, {"provider_batch": True}])
def test_the_answer_is_the_cell_and_the_reasoning_is_in_the_record(lab, fields):
    in_rows(lab, REASONED)
    lab.build(**fields)
    assert lab.answers() == ["fiction"] * len(REASONED)
    assert [detail["reasoning"] for detail in lab.ledger()["detail"]] == [THOUGHT] * len(REASONED)


def test_text_that_only_quotes_a_tag_is_kept_whole(lab):
    texts = ["It ends with\n</think>\nas a rule.", "Use <think>this</think> tag.", "analysis of [THINK]"]
    lab.docs(texts)
    lab.server.answer = lambda request: request.prompt
    lab.build()
    assert lab.answers() == texts


def test_json_is_found_within_prose_unless_there_are_two_answers(lab):
    replies = [
        'Sure!\n```json\n{"n": 1}\n```\nAnything {else}?',
        '<think>Perhaps ```json\n{"n": 9}\n```</think>Here it is: {"n": 1} Enjoy.',
        '```python\nprint(1)\n```\nSo:\n```\n{"n": 1}\n```',
        'Either ```{"n": 1}``` or ```{"n": 2}```',
    ]
    in_rows(lab, replies)
    lab.build(schema={"properties": {"n": {"type": "integer"}}}, retries=0, on_error="continue")
    assert lab.answers() == [1, 1, 1, None]


def test_json_whose_backslashes_became_control_characters_is_asked_again(lab):
    wrong = [r"$\frac{1}{2}$", r"\beta", r"$2 \times 3$", r"$\rho$", r"$a \neq b$", r"\u0000"]
    meant = [r"$\\frac{1}{2}$", r"$5\tan\t$6\nnext", r"page\ftwo"]
    texts = {f"page\ftwo {at}": text for at, text in enumerate([*wrong, *meant])}
    lab.docs(list(texts))
    lab.server.answer = lambda request: f'{{"v": ["{texts[request.prompt]}"]}}'
    lab.build(schema={"properties": {"v": {"type": "array"}}}, retries=1, on_error="continue", nthreads=1)
    assert lab.answers() == [None] * 6 + [[r"$\frac{1}{2}$"], ["$5\tan\t$6\nnext"], ["page\ftwo"]]
    assert lab.ledger()["error"].str.contains("control character").sum() == 12


def test_reasoning_with_no_answer_is_retried_and_then_failed(lab):
    replies = [
        Reply(f"<think>{THOUGHT}</think>\n"),
        Reply(f"<think>{THOUGHT}"),
        Reply("", message={"reasoning": THOUGHT}),
        Reply("", output_tokens=50, usage={"completion_tokens_details": {"reasoning_tokens": 50}}),
    ]
    in_rows(lab, replies)
    assert lab.build(retries=1, on_error="continue").failed == 4
    assert lab.ledger()["error"].tolist() == ["the model reasoned, and then gave no answer"] * 8


@pytest.mark.parametrize("provider_batch", [False, True])
def test_other_empty_answers_are_kept_and_counted(both, provider_batch):
    in_rows(both, [Reply(""), "Words.", Reply(" ")])
    with pytest.warns(TableVaultWarning, match="2 empty answers"):
        process = both.build(provider_batch=provider_batch)
    assert both.answers() == ["", "Words.", " "]
    assert any("2 empty answers" in note for note in process.notes)


def test_an_error_within_a_200_is_treated_as_its_status(lab):
    def error(code):
        return Reply(raw=json.dumps({"error": {"code": code, "message": "Not now."}}).encode())

    replies = [error(402), "Fine.", error(429)]
    lab.docs(2)
    lab.server.answer = lambda request: replies.pop()
    with pytest.raises(ExecutionError, match="out of credit"):
        lab.build(retries=0, nthreads=1)
    first, second, _ = lab.server.requests
    assert second.time - first.time >= 0.25
    assert (lab.process.status, lab.process.computed) == ("paused", 1)


def test_an_overload_inside_a_stream_uses_no_retry(lab):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    replies = ["Fine.", Reply(raw=f"event: error\ndata: {json.dumps(error)}\n\n".encode())]
    lab.docs(1)
    lab.server.answer = lambda request: replies.pop()
    lab.build(model="anthropic/claude-haiku-4-5", parameters={"max_tokens": 60_000}, retries=0)
    assert (lab.answers(), lab.ledger()["detail"][0]["status"]) == (["Fine."], 529)


def as_ollama(server, *, fits):
    refusal = 400, {"error": "the input length exceeds the context length"}
    server.other_routes["/api/ps"] = lambda body: (
        200,
        {"models": [{"name": "smol:latest", "context_length": 1024}]},
    )
    server.other_routes["/api/chat"] = lambda body: (200, {}) if fits or body["truncate"] else refusal


@pytest.mark.parametrize(
    ("model", "text", "examples", "tokens"),
    [
        ("ollama/smol", CRAMMED, None, (1024, 2)),
        ("openai/smol", CRAMMED, None, (1024, 2)),
        ("ollama/smol", CRAMMED, None, (514, 2)),
        ("ollama/smol", "Hi.", [{"input": LONG, "output": "a"}], (17, 2)),
        ("ollama/smol", "x" * 3000, None, (900, 200)),
    ],
    ids=["cut", "as-openai", "cut-to-half", "turns-dropped", "shifted"],
)
def test_a_prompt_that_ollama_cut_fails_and_is_not_cached(lab, model, text, examples, tokens):
    as_ollama(lab.server, fits=False)
    lab.docs([text])
    lab.server.answer = lambda request: Reply(
        "fact", "stop", *tokens, extra={"system_fingerprint": "fp_ollama"}
    )
    for _ in range(2):
        with pytest.raises(ExecutionError, match=r"context (of|holds) 1,024.*OLLAMA_CONTEXT_LENGTH"):
            lab.build(model=model, examples=examples)
    assert len(lab.server.requests) == 2


def test_a_prompt_that_only_looks_cut_is_answered(lab):
    as_ollama(lab.server, fits=True)
    lab.docs([CRAMMED])
    lab.server.answer = lambda request: Reply("fact", input_tokens=512)
    assert lab.build(model="ollama/smol").computed == 1
    lab.server.other_routes["/api/chat"] = lambda body: (503, {"error": "Busy."})
    with pytest.raises(ExecutionError, match="not known whether the prompt fitted"):
        lab.build(model="ollama/smol", retries=0, force_execute=True)


def test_a_cut_is_noticed_behind_a_gateway_too(both):
    both.docs([LONG, "Short."])
    both.server.answer = lambda request: Reply("fact", input_tokens=1024)
    both.build(on_error="continue", nthreads=1)
    assert both.answers() == [None, "fact"] and "context of about 1,024 tokens" in both.ledger()["error"][0]


PARTS = [{"type": "thinking", "text": "Hm."}, {"type": "text", "text": "A "}, {"type": "text", "text": "fox"}]


@pytest.mark.parametrize(
    ("fields", "reply"),
    [
        ({}, Reply("A fox")),
        ({"api": "responses"}, Reply("A fox")),
        ({"model": "mistral/any"}, Reply(message={"content": PARTS})),
        ({"model": "anthropic/any"}, Reply(extra={"content": PARTS})),
    ],
)
def test_explain_shows_the_words_of_a_reply_in_any_format(lab, fields, reply):
    lab.docs(1)
    lab.server.answer = lambda request: reply
    lab.build(**fields)
    assert "reply: 'A fox'" in str(lab.tv.explain("out", 0, "answer"))
