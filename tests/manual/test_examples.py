import subprocess
import sys
import zipfile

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
