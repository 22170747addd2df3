import json

import pytest
from model_server import Reply

from tablevault.cli.main import main


@pytest.fixture
def check(server, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def check(model, *flags):
        with pytest.raises(SystemExit) as ended:
            main(["check-model", model, "--base-url", server.url, *flags])
        assert not list(tmp_path.iterdir())
        return ended.value.code, "".join(capsys.readouterr())

    return check


def verdicts(output):
    return {each["name"]: each["works"] for each in json.loads(output)["findings"]}


@pytest.mark.parametrize("model", ["openai/gpt-6-luna", "anthropic/claude-haiku-5-5"])
def test_a_model_that_works_passes_in_three_small_calls(check, server, model):
    code, output = check(model)
    assert [line.split()[:2] for line in output.splitlines()[1:]] == [
        [name, "ok"] for name in ("key", "labels", "schema", "usage", "price")
    ]
    cost = sum(0.1 * given + 0.5 * made for given, made in server.billed) / 1e6
    assert code == 0 and f"this check cost ${cost:.6f}" in output
    limits = [each.body.get("max_tokens") or each.body["max_completion_tokens"] for each in server.requests]
    assert limits == [1000] * 3


def test_a_bad_key_ends_the_check(check, server, monkeypatch):
    server.key = "the-right-key"
    monkeypatch.setenv("MY_KEY", "a-made-up-wrong-key")
    code, output = check("groq/any", "--api-key-env", "MY_KEY", "--json")
    assert (code, len(server.requests)) == (1, 1)
    assert verdicts(output) == {"key": False, "labels": None, "schema": None, "usage": None, "price": None}
    assert "Check the key in MY_KEY" in output and "wrong-key" not in output


def test_each_thing_that_does_not_work_is_named(check, server):
    server.answer = lambda request: Reply("animal", extra={"usage": None})
    code, output = check("openai/unlisted", "--field", "structured=prompt", "--json")
    assert verdicts(output) == {"key": True, "labels": True, "schema": False, "usage": False, "price": False}
    assert code == 1 and not any(request.schema for request in server.requests)


def test_an_embedding_model_and_a_wrong_name(check):
    code, output = check("openai/text-embedding-3-small", "--embedding")
    assert code == 0 and "a vector of 256 numbers" in output
    code, output = check("gpt")
    assert code != 0 and "must be PROVIDER/NAME" in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["google/gemini-2.5-flash"], "Did you mean gemini/?"),
        (["grok/grok-4"], "Did you mean xai/ or groq/?"),
        (["Groq/any"], "Did you mean groq/?"),
        (["ollama:qwen3"], "Did you mean ollama/?"),
        (["together_ai/any"], "Did you mean together/?"),
        (["deepseek/any", "--embedding"], "DeepSeek has no embeddings"),
    ],
)
def test_a_wrong_provider_gets_a_hint(check, arguments, hint):
    code, output = check(*arguments)
    assert code == 1 and hint in output


def test_a_field_is_written_as_in_a_builder_file(check, server):
    code, output = check("openai/unlisted", "--field", "price={input: 1, output: 2}")
    cost = sum(given + 2 * made for given, made in server.billed) / 1e6
    assert code == 0 and f"this check cost ${cost:.6f}" in output
    assert "go in parameters" in check("openai/any", "--field", "temperature=0")[1]
    assert "price: input: " in check("openai/any", "--field", "price={prompt: 1}")[1]
