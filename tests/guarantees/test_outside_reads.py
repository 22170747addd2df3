"""The files and environment variables that a function reads by itself."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import cells, module, write_docs

from tablevault import TableVault, call


@pytest.fixture
def build(tv, calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_docs(tv, dict(enumerate("abcd")))
    Path("prompt.txt").write_text("old")
    for name in "abcd":
        Path(f"{name}.txt").write_text(name.upper())

    def with_code(code, nthreads=1, **options):
        module(tv, "import functools, os, sqlite3, subprocess, sys\nfrom pathlib import Path\n" + code)
        tv.build("out", rows="docs", columns={"y": call("work.f").options(nthreads=nthreads)}, **options)
        assert len(calls.take()) == 4 and not reason(tv)

    return with_code


def reason(tv):
    return tv.status().set_index("table").reason["out"]


SHARED = {
    "each call": "def f(text):\n    return note(text) + open('prompt.txt').read()",
    "at import": "P = Path('prompt.txt').read_text()\ndef f(text):\n    return note(text) + P",
    "cached": "@functools.cache\ndef p():\n    return open('prompt.txt').read()\n"
    "def f(text):\n    return note(text) + p()",
    "lazy": "P = {}\ndef f(text):\n    if not P:\n        P[0] = open('prompt.txt').read()\n"
    "    return note(text) + P[0]",
    "in a thread": "from concurrent.futures import ThreadPoolExecutor\ndef f(text):\n"
    "    return note(text) + ThreadPoolExecutor().submit(lambda: open('prompt.txt').read()).result()",
}


@pytest.mark.parametrize("how", SHARED)
def test_an_edit_to_a_prompt_file_makes_every_row_stale(tv, build, calls, how):
    build(SHARED[how], nthreads=2)
    os.utime("prompt.txt")
    assert tv.refresh() == []
    Path("prompt.txt").write_text("new")
    assert reason(tv) == "the file prompt.txt, which y reads, has changed"
    tv.refresh()
    assert cells(tv, "out")["y"] == [f"{each}new" for each in "abcd"] and len(calls.take()) == 4
    Path("prompt.txt").write_text("old")
    tv.refresh()
    assert cells(tv, "out")["y"][0] == "aold" and calls.take() == [] and not reason(tv)


@pytest.mark.parametrize("executor", [None, "processes"])
def test_an_edit_to_one_rows_own_file_costs_one_call(tv, build, calls, executor):
    code = "@functools.cache\ndef read(name):\n    return open(name).read()\n"
    code += "def f(text):\n    return ''.join(read(each) for each in ('prompt.txt', note(text) + '.txt'))"
    build(code, executor=executor)
    Path("c.txt").write_text("edited")
    tv.refresh()
    assert calls.take() == ["c"] and cells(tv, "out")["y"][2] == "oldedited"
    Path("prompt.txt").write_text("new")
    tv.refresh()
    assert cells(tv, "out")["y"] == ["newA", "newB", "newedited", "newD"]


def test_a_file_that_was_missing_and_a_database_count(tv, build):
    def run(sql):
        with closing(sqlite3.connect("shop.db")) as database, database:
            database.execute(sql)

    run("create table t as select 1 as n")
    build(
        "def f(text):\n    try:\n        return open(note(text) + '.more').read()\n    except OSError:\n"
        "        return str(sqlite3.connect('shop.db').execute('select n from t').fetchone()[0])"
    )
    run("update t set n = 2")
    Path("a.more").write_text("there")
    tv.refresh()
    assert cells(tv, "out")["y"] == ["there", "2", "2", "2"]


def test_a_variable_counts_and_a_credential_does_not(tv, build, calls, monkeypatch):
    secrets = {"MY_API_KEY": "made-up-1", "HF_TOKEN": "made-up-2", "DATABASE": "postgresql://u:made-up@h/db"}
    for name, value in {"MODE": "plain-old", **secrets}.items():
        monkeypatch.setenv(name, value)
    Path(".env").write_text("OPENAI_API_KEY=made-up-3\nTONE=dry\n")
    build(
        f"def f(text):\n    [os.environ[each] for each in {list(secrets)}], dict(os.environ)\n"
        "    open('.env').read()\n    return note(text) + os.getenv('MODE') + os.environ.get('UNSET', '')"
    )
    for name, value in {**secrets, "OTHER": ""}.items():
        monkeypatch.setenv(name, value + "x")
    Path(".env").write_text("OPENAI_API_KEY=made-up-4\nTONE=dry\n")
    assert tv.refresh() == [] and "plain-old" not in tv.get_dataframe("_calls").reads[1]
    monkeypatch.setenv("UNSET", "!")
    assert "environment variable UNSET" in reason(tv)
    tv.refresh()
    assert cells(tv, "out")["y"][0] == "aplain-old!" and len(calls.take()) == 4


def test_a_key_that_is_a_plain_word_is_no_credential(tv, build, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "name")
    build("def f(text):\n    return note(text) + os.environ['SORT_KEY']")
    monkeypatch.setenv("SORT_KEY", "age")
    assert "environment variable SORT_KEY" in reason(tv)


def test_what_the_calls_wrote_does_not_count(tv, build):
    Path("count.txt").write_text("0")
    build(
        "def f(text):\n    Path('count.txt').write_text(str(int(Path('count.txt').read_text()) + 1))\n"
        "    subprocess.run([sys.executable, '-S', '-c', f'open(\"made.txt\", \"w\").write(\"{text}\")'])\n"
        "    with sqlite3.connect('log.db') as log:\n        log.execute(f'create table {text} (n)')\n"
        "    return note(open('made.txt').read())"
    )
    assert tv.refresh() == []


def test_a_colleague_with_the_same_files_in_another_folder_pays_nothing(
    tv, build, calls, tmp_path, monkeypatch
):
    build(SHARED["each call"])
    (there := tmp_path / "there").mkdir()
    (there / "prompt.txt").write_text("old")
    monkeypatch.chdir(there)
    (other := TableVault("vault", "bob")).pull(tv.path)
    other.build("out", rows="docs", columns={"y": call("work.f")})
    assert calls.take() == [] and not reason(other)
