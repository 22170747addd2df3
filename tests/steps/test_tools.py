"""Tools, validators and recorded SDK clients."""

import os
import subprocess
import sys

import pytest
from model_server import Error, Reply, calling
from pydantic import BaseModel, field_validator
from support import KILLED, cells, note, write_docs

from tablevault import BuilderError, ExecutionError, TableVault, llm

AGENT = '''
def look(word: str, times: int = 1):
    """Look a word up."""
    return note(word).upper() * times

def f(text):
    return ask(text, tools=[look], **M)
'''


def test_an_agent_runs_its_tools_in_every_format(tv, run, agent, any_model, server, calls):
    assert run(AGENT, model=any_model) == ["A0 A1", "B0 B1", "C0 C1"]
    assert len(server.requests) == 9 and len(calls.take()) == 6
    assert "Look a word up." in str(server.requests[0].body["tools"])
    assert [each.function for each in tv.explain("out", 0, "y").steps] == [None, "look", None, "look", None]
    assert "called: look" in (shown := str(tv.explain("out", 0, "y"))) and "uses" not in shown


def test_an_edited_tool_runs_again_and_later_turns_only_if_its_result_differs(run, agent, asked, calls):
    run(AGENT)
    asked(), calls.take()
    run(AGENT.replace("note(word).upper()", "note(word.upper())"))
    assert asked() == [] and len(calls.take()) == 6
    assert run(AGENT.replace("* times", "* times * (1 + (word == 'b1'))"))[1] == "B0 B1B1"
    assert len(asked()) == 1


def test_a_finished_tool_call_is_not_run_again(run, agent, server, calls):
    answer = server.answer
    server.answer = lambda request: Error(400) if len(request.results) == 2 else answer(request)
    run(AGENT, on_error="continue")
    server.answer = answer
    assert run(AGENT)[0] == "A0 A1" and len(calls.take()) == 6 and len(server.requests) == 12


def look(word: str, times: int = 1):
    """Look a word up."""
    if word == "boom":
        raise KeyError(word)
    return note(word).upper() * times


@pytest.fixture
def build(tv, calls, model):
    write_docs(tv, dict(enumerate("abc")))

    def with_fields(prompt="{text}", on_error="fail", **fields):
        tv.build("out", rows="docs", columns={"y": llm(prompt, **model | fields)}, on_error=on_error)
        return cells(tv, "out")["y"]

    return with_fields


def test_a_models_slips_and_a_tools_exception_go_back_to_it(build, server, calls):
    slips = [
        calling("lok"),
        calling("look", word="x", secret=1),
        calling("look", times=2),
        calling("look", word="boom"),
    ]
    server.answer = lambda request: slips[len(request.results)] if len(request.results) < 4 else "done"
    assert build(tools=[look]) == ["done"] * 3 and calls.take() == []
    said = max((each.results for each in server.requests), key=len)
    for result, words in zip(said, ['no tool "lok"', "secret", "word", "KeyError: 'boom'"], strict=True):
        assert words in result


def fetch(word: str):
    """Look a word up in a service."""
    if os.path.exists(os.environ["TABLEVAULT_TEST_OUTAGE"]):
        raise ConnectionError("down")
    return word


def no_error(answer):
    return "Error" not in answer


def test_a_tool_that_raised_runs_again_when_its_row_does(tv, build, server, tmp_path, monkeypatch):
    monkeypatch.setenv("TABLEVAULT_TEST_OUTAGE", str(outage := tmp_path / "outage"))
    outage.touch()
    server.answer = lambda request: request.results[0] if request.results else calling("fetch", word="up")
    assert build(tools=[fetch], validate=no_error, retries=0, on_error="continue") == [None] * 3
    outage.unlink()
    tv.refresh()
    assert cells(tv, "out")["y"] == ["up"] * 3 and len(server.requests) == 9


def test_past_max_turns_the_row_fails_and_more_turns_go_on_from_there(tv, build, agent, asked):
    with pytest.raises(ExecutionError, match="after 2 turns"):
        build(tools=[look], max_turns=2, nthreads=1)
    assert len(asked()) == 2
    assert build(tools=[look]) == ["A0 A1", "B0 B1", "C0 C1"] and len(asked()) == 7
    (name,) = (each for each in tv.get_code_modules() if "tools" in each)
    tv.create_code_module(name, text=tv.get_code_modules()[name].replace("upper", "title"))
    assert "has changed" in tv.status().set_index("table").reason["out"]


def anything(*words):
    return words


def opaque(lock: subprocess.Popen):
    return lock


@pytest.mark.parametrize("tool", [anything, opaque])
def test_a_tool_with_no_usable_signature_is_refused_before_any_call(build, server, tool):
    with pytest.raises(BuilderError, match="no usable signature"):
        build(tools=[tool])
    assert server.requests == []


def quotes(answer, text):
    if text not in answer:
        raise ValueError(f"it must quote {text}")


def not_b(answer):
    if "b" in answer:
        raise ValueError("no b")


def test_a_validator_sends_the_answer_back_with_its_message(tv, build, server, any_model):
    server.answer = lambda request: request.feedback[-25:] if request.feedback else "?"
    assert all("quote" in each for each in build(validate=quotes, **any_model)) and len(server.requests) == 6
    retry = next(each for each in server.requests if each.feedback)
    assert retry.turns[-2]["content"] == "?" and "it must quote" in retry.feedback
    first, second = tv.explain("out", 1, "y").steps
    assert first.result["text"] == "?" and "it must quote b" in second.prompt


def test_a_changed_validator_judges_the_answers_on_record(tv, build, server, asked):
    server.answer = lambda request: "fixed" if request.feedback else request.prompt
    assert build() == list("abc") == build(validate=quotes) and len(asked()) == 3
    assert build(validate=not_b) == ["a", "fixed", "c"] and set(asked()) == {"b"}
    assert build(validate=quotes) == list("abc") and asked() == []


def test_a_row_that_used_up_its_retries_gets_new_ones_next_time(build, server, asked):
    server.answer = lambda request: "b"
    assert build(validate=not_b, retries=1, on_error="continue") == [None] * 3 and len(asked()) == 6
    server.answer = lambda request: "fine"
    assert build(validate=not_b, retries=1) == ["fine"] * 3 and len(asked()) == 3


class Bill(BaseModel):
    amount: int
    unit: str = "USD"

    @field_validator("amount")
    @classmethod
    def is_positive(cls, amount):
        if amount <= 0:
            raise ValueError("it must be positive")
        return amount


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("is_list", [False, True])
def test_a_schemas_own_validators_run(build, server, is_list, batch):
    def answer(request):
        bill = {"amount": 5 if "must be positive" in (request.feedback or "") else -5, "unit": "EUR"}
        return {"answer": [bill]} if is_list else bill

    server.answer, bill = answer, {"amount": 5, "unit": "EUR"}
    assert (
        build(schema=list[Bill] if is_list else Bill, provider_batch=batch)
        == [[bill] if is_list else bill] * 3
    )


@pytest.mark.parametrize("batch", [False, True])
def test_a_retry_after_an_answer_outside_the_choices_shows_what_was_wrong(tv, build, server, batch):
    server.answer = lambda request: (
        "yes" if "not in choices" in (request.feedback or "") else Reply("perhaps")
    )
    assert build(choices=["yes", "no"], provider_batch=batch) == ["yes"] * 3 and len(server.requests) == 6
    (rejected,) = tv.explain("out", 0, "y").steps
    assert "perhaps" in rejected.errors[0] and rejected.cost > 0


CLIENTS = {
    "openai": """
import openai
from tablevault import recorded
client = recorded(openai.OpenAI(base_url=M["base_url"], api_key="made-up-key-1234567"))
def f(text):
    turn = [{"role": "user", "content": text}]
    return client.chat.completions.create(model="gpt-4o-mini", messages=turn).choices[0].message.content
""",
    "anthropic": """
import anthropic
from tablevault import recorded
client = recorded(anthropic.AsyncAnthropic(base_url=M["base_url"][:-3], api_key="made-up-key-1234567"))
async def f(text):
    turn = [{"role": "user", "content": text}]
    reply = await client.messages.create(model="claude-haiku-4-5", max_tokens=9, messages=turn)
    return reply.content[0].text
""",
}


@pytest.mark.parametrize("sdk", CLIENTS)
def test_a_recorded_clients_requests_are_steps(tv, run, server, asked, sdk):
    refusals = [Error(500, headers={"retry-after-ms": "1"})]
    server.answer = lambda request: refusals.pop() if refusals else None
    assert run(CLIENTS[sdk]) == ["echo: a", "echo: b", "echo: c"] and len(asked()) == 4
    assert (
        run(CLIENTS[sdk].replace("    turn =", "    text += ''\n    turn ="))[0] == "echo: a"
        and asked() == []
    )
    (found,) = tv.explain("out", 2, "y").steps
    assert found.prompt == "c" and found.cost > 0 and "made-up-key" not in tv.get_dataframe("_calls").to_csv()
    with pytest.raises(ExecutionError, match="streamed request"):
        run(CLIENTS[sdk].replace("messages=turn", "messages=turn, stream=True"))
    assert asked() == []


FRAMEWORK = """
import openai
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from tablevault import recorded

client = recorded(openai.AsyncOpenAI(base_url=M["base_url"], api_key="made-up"))
agent = Agent(OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(openai_client=client)))

@agent.tool_plain
def look(word: str) -> str:
    return word.upper()

async def f(text):
    return (await agent.run(text)).output
"""


def test_a_pydantic_ai_agent_runs_unchanged_and_survives_a_kill(tv, run, agent, server, asked):
    pytest.importorskip("pydantic_ai")
    with pytest.raises(Exception, match="no instance"):
        run(FRAMEWORK, execute=False)
    script = f"from tablevault import *; TableVault({str(tv.path)!r}, 'alice').execute_instance('out')"
    child, answer = subprocess.Popen([sys.executable, "-c", script]), server.answer
    server.answer = lambda request: child.kill() if len(request.results) == 2 else answer(request)
    assert child.wait(120) == KILLED and len(asked()) == 3
    server.answer = answer
    tv = TableVault(tv.path, "alice", restart=True)
    assert tv["out"].y.tolist() == ["A0 A1", "B0 B1", "C0 C1"] and len(asked()) == 7
    assert [each.reused for each in tv.explain("out", 0, "y").steps] == [False] * 3
