import pytest
from model_server import ModelServer
from support import cells, write_docs

from tablevault import llm


@pytest.fixture(autouse=True)
def labels(tv):
    write_docs(tv, {1: "yes", 2: "no", 3: "yes"})
    with ModelServer(lambda request: request.prompt.split()[0]) as server:
        for version, start in [("echo", ""), ("base", "yes ")]:
            prompt, model = f"{start}<<docs.text[self.key]>>", "openai/gpt-4o-mini"
            ask = llm(prompt, model=model, base_url=server.url, choices=["yes", "no"])
            tv.build("labels", rows="docs", columns={"label": ask}, version=version)
        yield


def test_score_promote_confirm_and_price(tv, cli):
    gold = ("--gold", "label=<<docs.text[self.key]>>")
    assert cli.json("score", "labels", "--version", "echo", *gold, "--against", "base")["wins"] == 1
    assert len(cli.json("preview", "labels", "--sample", "2", "--seed", "3")) == 2
    assert "VERSION" in cli.error("promote", "labels")
    cli("promote", "labels", "echo")
    assert cli("confirm", "labels", "label", "1", "2").count("confirmed 2 cells") == 1
    assert "2 confirmed" in cli("status") and "other versions: base" in cli("status")
    assert len(cli.json("diff", "labels", "base", "echo", "--no-corrections")["cells"]) == 1

    write_docs(tv, {1: "yes", 2: "no", 3: "yes", 4: "no, never"})
    plan = cli.json("refresh", "--dry-run")
    assert plan["calls"] == 1 and plan["cost"] > 0 and len(tv.get_dataframe("labels")) == 3


@pytest.mark.parametrize(("answer", "code", "value"), [("n", 1, "yes"), ("y", 0, "maybe")])
def test_a_value_outside_the_choices_is_asked_about(tv, terminal, answer, code, value):
    command = terminal("correct", "labels", "1", "label", "maybe")
    command.expect("anyway")
    command.type(f"{answer}\n")
    assert (command.finish(), cells(tv, "labels")["label"][0]) == (code, value)


def test_a_script_is_warned_and_goes_on(tv, cli):
    done = cli.attempt("correct", "labels", "1", "label", "maybe")
    assert done.code == 0 and "choices" in done.err and cells(tv, "labels")["label"][0] == "maybe"


def test_improve_takes_its_options(tv, cli):
    options = ("--gold", "{text}", "--version", "next", "--seed", "2", "--max-cost", "1")
    assert 'needs 30 checked rows of "label", and has 3' in cli.error("improve", "labels", "label", *options)
