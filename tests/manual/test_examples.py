import itertools
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from model_server import Reply, calling

from tablevault import TableVault

ROOT = Path(__file__).resolve().parents[2]
TODAY, RELEASED = ROOT / "examples", ROOT / "tests/frozen/0.3.0/examples"
TESTED = set()


def contents(example):
    files = [example, *example.rglob("*")]
    return {
        path.relative_to(example): path.read_bytes()
        for path in files
        if path.is_file() and "__pycache__" not in path.parts
    }


def on_example(name):
    """Run a test on today's example, and also on the last release's if that differs."""
    TESTED.add(name)
    found = [path for path in (TODAY / name, RELEASED / name) if path.exists()]
    if contents(found[0]) == contents(found[-1]):
        found = found[:1]
    return pytest.mark.parametrize("example", found, ids=lambda path: str(path.relative_to(ROOT)))


def test_every_released_example_has_a_test():
    assert {path.name for path in RELEASED.iterdir()} - {"__pycache__"} <= TESTED


@on_example("case_study")
def test_the_case_study(run, example, server, tmp_path):
    run("-m", "tablevault", "init", "vault")
    for _ in range(2):
        run("-m", "tablevault", "--vault", "vault", "run", example)
    responses = TableVault(tmp_path / "vault").get_dataframe("openai-response")
    assert set(responses["model_response"]) <= {"fiction", "nonfiction"}
    assert len(responses) == len(server.requests) == 2
    assert any("iceberg" in request.prompt for request in server.requests)


@on_example("compare_prompts.py")
def test_comparing_two_prompts(run, example, server):
    output = run(example)
    assert "labels (short) agrees with 1 of 2" in output and "labels (careful) agrees with 1 of 2" in output
    assert len(server.requests) == 24  # scoring reused the answers


@on_example("question_answering.py")
def test_question_answering(run, example, server):
    run(example)
    prompts = {
        request.prompt.splitlines()[-1]: request.prompt for request in server.requests if not request.texts
    }
    assert "15 April 1912" in prompts["When did the liner Titanic sink?"]
    assert len(prompts) == 2


@on_example("category_tree.py")
def test_the_category_tree(run, example, tmp_path):
    run(example)
    tv = TableVault(tmp_path / "tree-vault")
    everything, *branches = tv.get_dataframe("tree")["documents"]
    assert everything == sum(branches) == 12
    parent = tv.get_descriptions("tree", tv.get_table_instances("tree")[0])["operation"]
    assert {tv.get_descriptions(f"sorted-{node}")["author"] for node in ("all", "fiction", "nonfiction")} == {
        parent
    }


@on_example("word_list_plugin")
def test_the_plug_in(run, example, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=example, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    path = os.pathsep.join([str(tmp_path / "site"), str(ROOT / "src")])
    assert run(example / "try_it.py", PYTHONPATH=path).strip() == "['fox', 'wolf']"


@pytest.mark.parametrize("name", ["screen_and_summarise", "best_of_four", "match_products"])
def test_the_examples_of_rows_are_short(name):
    assert len((TODAY / f"{name}.py").read_text().splitlines()) < 25


@on_example("screen_and_summarise.py")
def test_screening_and_summarising(run, example, server, tmp_path):
    def answer(request):
        if request.prompt.startswith("What is this about"):
            return Reply(json.dumps({"answer": "history" if "iceberg" in request.prompt else "fiction"}))
        return Reply(
            json.dumps({"answer": [{"claim": "It sank."}]}) if "List its" in request.prompt else "Sunk."
        )

    server.answer = answer
    output = run(example)
    assert len(server.requests) == 12 + 1 + 1 and server.requests[-1].prompt == 'Sum up:\n["It sank."]'
    assert "by_topic.summary['history'] = 'Sunk.'" in output and "titanic.txt" in output


@on_example("best_of_four.py")
def test_keeping_the_best_of_four(run, example, server, tmp_path):
    numbers = itertools.count()

    def answer(request):
        if request.prompt.startswith("Grade"):
            return Reply(json.dumps({"answer": 3 if request.prompt.endswith("good") else 1}))
        return Reply(
            "good" if request.prompt not in seen and not seen.add(request.prompt) else f"{next(numbers)}"
        )

    seen, server.answer = set(), answer
    run(example)
    lines = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    assert len(server.requests) == 16 and [each["messages"][1]["content"] for each in lines] == ["good"] * 2
    assert lines[0]["messages"][0] == {"role": "user", "content": "Why is the sky blue?"}


@on_example("match_products.py")
def test_matching_products(run, example, server, tmp_path):
    def answer(request):
        return Reply(
            json.dumps({"answer": any(request.prompt.count(word) == 2 for word in ("kettle", "drill"))})
        )

    server.answer = answer
    run(example)
    found = TableVault(tmp_path / "products-vault").get_dataframe("products")
    groups = sorted(sorted(items) for _, items in found.groupby("cluster")["item"])
    assert groups == [["Acme kettle K2", "K2 kettle"], ["BOLT 18 V drill", "Bolt drill 18V"]]


@pytest.mark.parametrize("name", ["extract_quotes", "summarise_all", "find_themes"])
def test_the_examples_of_recipes_are_short(name):
    assert len((TODAY / f"{name}.py").read_text().splitlines()) < 20


@on_example("extract_quotes.py")
def test_extracting_quotes(run, example, server):
    sinking = {"event": "A collision", "quote": "ICEBERG"}
    server.answer = lambda request: {"records": [sinking] if "iceberg" in request.prompt else []}
    assert run(example).split()[6:10] == ["titanic.txt", "A", "collision", "iceberg"]


@on_example("summarise_all.py")
def test_summarising_all(run, example, server):
    server.answer = lambda request: "Many things."
    assert run(example).endswith("Many things.\n") and len(server.requests) > 2


@on_example("find_themes.py")
def test_finding_themes_again(run, example, server, tmp_path):
    def answer(request):
        about = "parcel" if "parcel?" in request.prompt else "card"
        if "themes" in request.schema["properties"]:
            return {"themes": [{"theme": each, "description": each} for each in sorted({"card", about})]}
        return {"answer": about if about in str(request.schema) else "other"}

    server.answer = answer
    run(example)
    assert TableVault(tmp_path / "themes-vault")["labels"].theme.tolist() == ["card", "card", "parcel"]
    assert len(server.requests) == (1 + 2) + 1 + (1 + 3)


@pytest.mark.parametrize("name", ["agent_with_tools", "sort_by_judgement"])
def test_the_examples_of_steps_are_short(name):
    assert len((TODAY / f"{name}.py").read_text().splitlines()) < 25


@on_example("agent_with_tools.py")
def test_an_agent_with_tools(run, example, server):
    server.answer = lambda request: (
        f"It was {request.results[0]}." if request.results else calling("look_up", order=17)
    )
    output = run(example)
    assert "It was lost in the post." in output and "look_up" in output and len(server.requests) == 2


@on_example("sort_by_judgement.py")
def test_sorting_by_judgement(run, example, server, tmp_path):
    def answer(request):
        a, b = (
            next(at for at, word in enumerate(["down", "invoice", "logo"]) if word in line)
            for line in request.prompt.splitlines()[1:]
        )
        return {"answer": "A" if a < b else "B"}

    server.answer = answer
    run(example)
    assert TableVault(tmp_path / "ranks-vault")["ranked"]["rank"].tolist() == [3, 1, 2]
