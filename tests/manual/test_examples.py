import itertools
import json
import subprocess
import sys
import zipfile

import pytest
from model_server import Reply

from tablevault import TableVault


def test_the_case_study(run, root, server, tmp_path):
    run("-m", "tablevault", "init", "vault")
    for _ in range(2):
        run("-m", "tablevault", "--vault", "vault", "run", root / "examples/case_study")
    responses = TableVault(tmp_path / "vault").get_dataframe("openai-response")
    assert set(responses["model_response"]) <= {"fiction", "nonfiction"}
    assert len(responses) == len(server.requests) == 2
    assert any("iceberg" in request.prompt for request in server.requests)


def test_comparing_two_prompts(run, root, server):
    output = run(root / "examples/compare_prompts.py")
    assert "labels (short) agrees with 1 of 2" in output and "labels (careful) agrees with 1 of 2" in output
    assert len(server.requests) == 24  # scoring reused the answers


def test_question_answering(run, root, server):
    run(root / "examples/question_answering.py")
    prompts = {
        request.prompt.splitlines()[-1]: request.prompt for request in server.requests if not request.texts
    }
    assert "15 April 1912" in prompts["When did the liner Titanic sink?"]
    assert len(prompts) == 2


def test_the_category_tree(run, root, tmp_path):
    run(root / "examples/category_tree.py")
    tv = TableVault(tmp_path / "tree-vault")
    everything, *branches = tv.get_dataframe("tree")["documents"]
    assert everything == sum(branches) == 12
    parent = tv.get_descriptions("tree", tv.get_table_instances("tree")[0])["operation"]
    assert {tv.get_descriptions(f"sorted-{node}")["author"] for node in ("all", "fiction", "nonfiction")} == {
        parent
    }


def test_the_plug_in(run, root, tmp_path):
    package = root / "examples/word_list_plugin"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=package, check=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert run(package / "try_it.py", PYTHONPATH=str(tmp_path / "site")).strip() == "['fox', 'wolf']"


@pytest.mark.parametrize("name", ["screen_and_summarise", "best_of_four", "match_products"])
def test_the_examples_of_rows_are_short(root, name):
    assert len((root / f"examples/{name}.py").read_text().splitlines()) < 25


def test_screening_and_summarising(run, root, server, tmp_path):
    def answer(request):
        if request.prompt.startswith("What is this about"):
            return Reply(json.dumps({"answer": "history" if "iceberg" in request.prompt else "fiction"}))
        return Reply(
            json.dumps({"answer": [{"claim": "It sank."}]}) if "List its" in request.prompt else "Sunk."
        )

    server.answer = answer
    output = run(root / "examples/screen_and_summarise.py")
    assert len(server.requests) == 12 + 1 + 1 and server.requests[-1].prompt == 'Sum up:\n["It sank."]'
    assert "by_topic.summary['history'] = 'Sunk.'" in output and "titanic.txt" in output


def test_keeping_the_best_of_four(run, root, server, tmp_path):
    numbers = itertools.count()

    def answer(request):
        if request.prompt.startswith("Grade"):
            return Reply(json.dumps({"answer": 3 if request.prompt.endswith("good") else 1}))
        return Reply(
            "good" if request.prompt not in seen and not seen.add(request.prompt) else f"{next(numbers)}"
        )

    seen, server.answer = set(), answer
    run(root / "examples/best_of_four.py")
    lines = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    assert len(server.requests) == 16 and [each["messages"][1]["content"] for each in lines] == ["good"] * 2
    assert lines[0]["messages"][0] == {"role": "user", "content": "Why is the sky blue?"}


def test_matching_products(run, root, server, tmp_path):
    def answer(request):
        return Reply(
            json.dumps({"answer": any(request.prompt.count(word) == 2 for word in ("kettle", "drill"))})
        )

    server.answer = answer
    run(root / "examples/match_products.py")
    found = TableVault(tmp_path / "products-vault").get_dataframe("products")
    groups = sorted(sorted(items) for _, items in found.groupby("cluster")["item"])
    assert groups == [["Acme kettle K2", "K2 kettle"], ["BOLT 18 V drill", "Bolt drill 18V"]]
