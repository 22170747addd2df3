import datetime as dt
import json
import sys
import types
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from support import cells, column, draft, execute, index_of, module, write, write_docs

from tablevault.builders.registry import builder_schema
from tablevault.store import disk
from tablevault.writes.build.recipes import builder_text

CODE = """
from tablevault import report_usage

def size(text):
    return len(note(text))

def ends(text):
    return {"first": text[0], "last": text[-1]}

def paid(text):
    report_usage(cost=1.0)
    return note(text)

def picky(text):
    return 1 // (text != "text 1")
"""
COLUMNS = """
size:
  builder_type: ColumnBuilder
  code_module: work
  python_function: size
  arguments: {text: "<<docs.text[self.key]>>"}
ends:
  builder_type: ColumnBuilder
  changed_columns: [first, last]
  code_module: work
  python_function: ends
  arguments: {text: "<<docs.text[self.key]>>"}
"""


@pytest.fixture
def docs(tv, calls):
    write_docs(tv, 3)
    module(tv, CODE)


@pytest.fixture
def sizes(tv, docs):
    execute(tv, "out", size=column("size", "size"))


def test_from_a_folder_to_a_table_that_is_kept_current(cli, tv, calls, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("one")
    (tmp_path / "in/b.md").write_text("left out")
    module(tv, CODE)
    assert cli("ingest", "docs", "in", "--glob", "*.txt").startswith("docs: succeeded")
    cli("build", "out", "-", "--rows", "docs", "--draft", stdin=COLUMNS)
    assert "2 calls to make" in cli("plan", "out")
    assert cli.json("preview", "out") == [{"file_name": "a.txt", "size": 3, "first": "o", "last": "e"}]
    assert cli.json("plan", "out")["calls"] == 0
    assert cli("execute", "out").endswith("0 computed, 2 reused, 0 failed\n")
    cli("status", "--check")

    (tmp_path / "in/c.txt").write_text("three")
    checked = cli.attempt("status", "--check")
    assert (checked.code, checked.out.splitlines()[1:]) == (
        1,
        [
            f"docs\tbase\t1\tstale\tfiles in {tmp_path / 'in'} changed".replace("\\", "\\\\"),
            "out\tbase\t1\twaiting\tstale upstream: docs",
        ],
    )
    assert [(each["table"], each["stale"]) for each in cli.json("status")] == [("docs", True), ("out", False)]
    assert [each["table"] for each in cli.json("refresh")] == ["docs", "out"]
    assert cli("refresh") == "Nothing changed, so no instance was added.\n"
    assert cli("show", "out", "-c", "size", "-c", "last") == "size\tlast\n3\te\n5\te\n"
    assert calls.all() == ["one", "three"]


def test_ingest_names_the_flag_that_settles_a_file(cli, tv, tmp_path):
    (tmp_path / "d.csv").write_text("id,day\n1,01/02/2024\n2\n")
    error, hint = cli.error("ingest", "days", "d.csv").splitlines()
    assert error.startswith('error: cannot ingest "days": d.csv, line 3')
    assert hint == "On the command line: --ragged, --header-row, --delimiter"
    outcome = cli.attempt("ingest", "days", "d.csv", "--ragged", "pad")
    [warning] = outcome.err.splitlines()
    assert (outcome.code, warning[:9], warning[-12:]) == (0, "warning: ", "--date-order")
    options = [
        "--ragged",
        "pad",
        "--date-order",
        "dmy",
        "--key",
        "id",
        "--dtype",
        "id=str",
        "--header-row",
        1,
    ]
    cli("ingest", "days", "d.csv", *options)
    assert cli.json("show", "days") == [{"id": "1", "day": "2024-02-01"}, {"id": "2", "day": None}]
    assert "COLUMN=TYPE" in cli.error("ingest", "days", "d.csv", "--dtype", "int")


def test_unreadable_documents_are_one_line_of_warning(cli, tv, tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.pdf", "b.docx"):
        (tmp_path / "in" / name).write_text("damaged")
    outcome = cli.attempt("ingest", "docs", "in")
    [warning] = outcome.err.splitlines()
    assert (outcome.code, "a.pdf" in warning, "b.docx" in warning) == (0, True, True)


def test_run_executes_a_workflow_folder(cli, tv, docs, tmp_path):
    (tmp_path / "flow/out").mkdir(parents=True)
    (tmp_path / "flow/out/index.yaml").write_text(builder_text(index_of()))
    (tmp_path / "flow/out/size.yaml").write_text(builder_text(column("size", "size")))
    assert cli("run", "flow").endswith("3 computed, 0 reused, 0 failed\n")
    assert cli.json("run", "flow") == []
    assert cli.json("run", "flow", "--force")[0]["computed"] == 3


def test_the_long_way(cli, tv, calls, tmp_path):
    (tmp_path / "docs.jsonl").write_text(
        '{"id": 1, "text": "one", "tags": [1, "a"]}\n{"id": 2, "text": "NA"}'
    )
    (tmp_path / "work.py").write_text("from support import note\n" + CODE)
    cli("create-table", "docs", "--single-active")
    assert "tablevault create-instance" in cli.error("write-instance", "docs", "docs.jsonl")
    cli("create-instance", "docs", "--external")
    cli("write-instance", "docs", "docs.jsonl", "--primary-key", "id", "--description", "by hand")
    assert cells(tv, "docs") == {"id": [1, 2], "text": ["one", "NA"], "tags": [[1, "a"], None]}

    cli("create-code-module", "--source", "work.py")
    cli("create-table", "out")
    cli("create-instance", "out", "--version", "trial")
    for name, fields in (("index", index_of()), ("size", column("size", "size"))):
        cli(
            "create-builder-file",
            "out",
            name,
            "--version",
            "trial",
            "--source",
            "-",
            stdin=builder_text(fields),
        )
    cli("create-builder-file", "out", "spare", "--version", "trial")
    cli("delete-builder-file", "out", "spare", "--version", "trial", "--yes")
    chosen = cli("generate-process-id").strip()
    made = cli.json("execute-instance", "out", "--version", "trial", "--process-id", chosen)
    assert (made["id"], made["computed"]) == (chosen, 2)

    cli("rename-table", "out", "sizes")
    assert cli.json("tables") == ["docs", "sizes"]
    assert cli("instances", "sizes", "--version", "trial") == made["instance_id"] + "\n"
    assert cli("builders", "sizes", "--name", "size.yaml") == builder_text(column("size", "size"))
    assert cli.json("code", "sizes") == {"work": (tmp_path / "work.py").read_bytes().decode()}
    assert "rows: 2\n" in cli("describe", "sizes", "--instance", made["instance_id"])
    assert "size.yaml" in cli("tree", "sizes")
    assert cli.json("artifacts", "sizes") == str(tv.get_artifact_folder("sizes"))
    assert 'Did you mean "size"' in cli.error("builders", "sizes", "--name", "siz")

    cli("delete-instance", "sizes", made["instance_id"], "--yes")
    cli("create-instance", "sizes", "--origin-id", made["instance_id"])
    assert list(cli.json("builders", "sizes")) == ["index", "size"]
    cli("delete-code-module", "work", "-y")
    cli("delete-table", "sizes", "--yes")
    assert (tv.get_tables(), tv.get_code_modules()) == (["docs"], {})


def test_without_a_terminal_nothing_is_deleted_without_yes(cli, tv, sizes):
    tv.create_instance("out", copy=True)
    [made] = tv.get_table_instances("out")
    for command in (
        ["delete-table", "out"],
        ["delete-instance", "out", made],
        ["delete-builder-file", "out", "size"],
        ["delete-code-module", "work"],
    ):
        assert "--yes" in cli.error(*command, stdin="y\n")
    assert 'Did you mean "out"' in cli.error("delete-table", "outt")
    assert (tv.get_table_instances("out"), list(tv.get_code_modules())) == ([made], ["work"])
    assert "size" in tv.get_builders("out")


def test_json_holds_every_kind_of_value(cli, tv):
    values = {
        "big": pd.array([2**53 + 1, None], "Int64"),
        "real": [float("inf"), None],
        "flag": [True, False],
        "time": [pd.Timestamp("2024-01-31 12:00", tz="UTC"), None],
        "mixed": [{"day": dt.date(2024, 1, 31)}, Decimal("1.10")],
        "vector": [np.array([0.5, 1], "float32"), None],
    }
    write(tv, "odd", values)
    assert cli.json("show", "odd", "--rows", 1) == [
        {
            "big": 2**53 + 1,
            "real": "inf",
            "flag": True,
            "time": "2024-01-31T12:00:00+00:00",
            "mixed": {"day": "2024-01-31"},
            "vector": [0.5, 1],
        }
    ]
    nulls = dict.fromkeys(values)
    assert cli.json("show", "odd", "--offset", 1) == [{**nulls, "flag": False, "mixed": "1.10"}]


def test_piped_rows_are_whole_and_one_to_a_line(cli, tv):
    write_docs(tv, {**dict.fromkeys(range(30), "x" * 500), 30: "a\tb\nc\\n"})
    lines = cli("show", "docs").splitlines()
    assert (len(lines), lines[1], lines[-1]) == (32, "0\t" + "x" * 500, "30\ta\\tb\\nc\\\\n")
    assert cli("show", "docs", "--offset", 30, "--full") == "id    30\ntext  a\tb\n      c\\n\n"


def test_resolve_and_sql(cli, docs):
    assert cli("resolve", "<<docs.text[id::1]>>") == "text 1\n"
    assert cli("resolve", "<<docs.id[id::1:]>>") == "id\n1\n2\n"
    assert cli.json("resolve", "<<docs.id>>") == [0, 1, 2]
    assert cli.json("sql", "select count(*) as n from docs") == [{"n": 3}]
    assert cli("sql", "-", stdin="select 1 as a, 2 as b") == "a\tb\n1\t2\n"
    assert "nope" in cli.error("sql", "select nope from docs")


def test_corrections_take_text_in_the_columns_type(cli, tv, sizes):
    cli("correct", "out", "1", "size", "42", "--reason", "counted")
    cli("correct", "out", "2", "size", "null", "--json-value")
    cli("correct", "out", "0", "size", "--", "-1")
    assert cells(tv, "out")["size"] == [-1, 42, None]
    assert "not of the column's type" in cli.error("correct", "out", "1", "size", "many")
    assert "not JSON" in cli.error("correct", "out", "1", "size", "many", "--json-value")
    assert "counted" in cli("explain", "out", "1", "size")
    assert cli.json("explain", "out", "1", "size")["value"] == 42
    assert "0 of 3" in cli("score", "out")
    cli("withdraw-correction", "out", "1", "size")
    assert cli.json("score", "out")["total"] == 2
    assert cells(tv, "out")["size"] == [-1, 6, None]


def test_keys_stay_text_and_composite_keys_are_json(cli, tv):
    write(tv, "codes", {"code": ["007", "7", "[1]"], "note": ["a", "b", "c"]}, "code")
    cli("correct", "codes", "007", "note", "1.50")
    cli("correct", "codes", "[1]", "note", "null")
    assert cells(tv, "codes")["note"] == ["1.50", "b", "null"]
    write(tv, "parts", {"file": ["a", "a"], "at": [0, 1], "tags": [["x"], ["y"]]}, ["file", "at"])
    assert "--json-key" in cli.error("correct", "parts", "a", "tags", "[]", "--json-value")
    cli("correct", "parts", '["a", 1]', "tags", '["y", "z"]', "--json-key", "--json-value")
    assert cli.json("explain", "parts", '["a", 1]', "tags", "--json-key")["value"] == ["y", "z"]
    cli("withdraw-correction", "parts", '["a", 1]', "tags", "--json-key")
    assert cells(tv, "parts")["tags"] == [["x"], ["y"]]


def test_history(cli, tv, sizes):
    module(tv, CODE.replace("len(note(text))", "7"))
    cli("refresh", "--author", "bob")
    shown = cli("diff", "out")
    assert "+    return 7" in shown and "0\tsize\t6\t7\t" in shown
    compared = cli.json("diff", "out", *tv.get_table_instances("out"))
    assert (list(compared["code"]), [each["new"] for each in compared["cells"]]) == (["work"], [7, 7, 7])
    assert cli("lineage", "out") == f"{tv.lineage('out')}\n"
    assert cli("lineage", "--mermaid").strip() == tv.lineage().to_mermaid().strip()
    assert cli.json("lineage", "out", "size", "--direction", "upstream") == json.loads(
        json.dumps(tv.lineage("out", "size", direction="upstream").to_dict())
    )
    assert {each["kind"] for each in cli.json("log", "--by", "bob")} == {"refresh"}
    assert {each["table"] for each in cli.json("log", "DOCS")} == {"docs"}
    assert 'Did you mean "docs"' in cli.error("log", "dosc")
    assert cli("log", "-n", 1).splitlines()[1].split("\t")[1:5] == ["bob", "refresh", "out", "succeeded"]
    assert "bob" in cli("audit") and "bob" in json.dumps(cli.json("audit"))


def test_an_exported_file_can_be_edited_and_written_back(cli, tv, sizes):
    paths = [Path(each) for each in cli("export", "out", "out.csv").splitlines()]
    assert [each.exists() for each in paths] == [True, True]
    paths[0].write_bytes(paths[0].read_bytes().replace(b"1,6", b"1,9"))
    cli("create-instance", "out", "--external")
    assert "1 changed cell" in cli("write-instance", "out", "out.csv")
    assert [(each["key"], each["state"]) for each in cli.json("marks", "out")] == [(1, "corrected")]
    assert cells(tv, "out")["size"] == [6, 9, 6]


def test_a_failing_row_is_named_with_the_users_own_frames(cli, tv, docs):
    draft(tv, "out", n=column("n", "picky"))
    outcome = cli.attempt("execute", "out")
    assert (outcome.code, "row 1" in outcome.err, "ZeroDivisionError" in outcome.err) == (1, True, True)
    assert "tablevault/engine" not in outcome.err
    assert cli.json("execute", "out", "--on-error", "continue")["failed"] == 1
    assert [(each["column"], each["state"]) for each in cli.json("marks", "out")] == [("n", "failed")]


def test_a_cap_pauses_with_code_3_and_says_how_to_go_on(cli, tv, docs, calls):
    draft(tv, "out", copy=column("copy", "paid"))
    message = cli.error("execute", "out", "--max-cost", 2, code=3)
    [paused] = cli.json("ps")
    assert f"tablevault resume {paused['id']} --max-cost" in message
    assert f"{paused['id']}\tout\tpaused\t2/3\t$2.00" in cli("ps")
    assert cli.attempt("wait", paused["id"]).code == 3
    assert paused["id"] in cli.error("execute", "out", "--author", "bob", code=3)
    assert [each["copy"] for each in cli.json("show", "out", "--process-id", paused["id"])][1:] == [
        "text 1",
        None,
    ]
    assert "$3.00" in cli("resume", paused["id"], "--max-cost", 5)
    assert (cli.json("wait", paused["id"])["status"], len(calls.all())) == ("succeeded", 3)
    assert (cli.json("ps"), cli.json("ps", paused["id"])["cost"]) == ([], 3)


def test_only_a_cap_puts_a_flag_on_the_resume_command(cli, tv, docs):
    module(tv, "def fail(text):\n    raise ValueError('try on_error=1')\n")
    draft(tv, "out", n=column("n", "fail"))
    message = cli.error("execute", "out", "--on-error", "pause", "--process-id", "mine")
    assert "tablevault resume mine" in message and "resume mine --" not in message


def test_stop_can_keep_what_is_done(cli, tv, docs):
    draft(tv, "out", copy=column("copy", "paid"))
    cli.error("execute", "out", "--max-cost", 1, "--process-id", "mine", code=3)
    assert cli.json("stop", "mine", "--materialize")["instance_id"] == tv.get_table_instances("out")[0]
    assert cells(tv, "out")["copy"] == ["text 0", None, None]
    assert "nothing to pause" in cli.error("pause", "mine")


def test_upkeep(cli, tv, sizes):
    assert (cli("verify"), cli.json("verify")) == ("The vault is sound.\n", [])
    draft(tv, "out", copy=column("copy", "paid"))
    tv.preview("out")
    assert cli.json("gc", "--dry-run", "--unused-calls")["calls"] == 3
    assert "--yes" in cli.error("gc", "--unused-calls")
    assert cli("gc").endswith("and 0 calls\n")
    assert cli.json("gc", "--unused-calls", "--yes")["calls"] == 3
    cli("rebuild-catalog")
    assert cli.json("tables") == ["docs", "out"]
    damaged = next(tv.path.glob("tables/out/base_*/builders/size.yaml"))
    disk.remove(damaged)
    outcome = cli.attempt("verify")
    assert (outcome.code, "size.yaml" in outcome.out) == (1, True)


def test_forget_shows_the_dry_run_and_asks_first(cli, tv):
    write_docs(tv, 3, "people")
    refused = cli.attempt("forget", "people", "1")
    assert refused.code and "Would erase" in refused.err and "--yes" in refused.err
    assert cli.json("forget", "people", "--where", "id > 0", "--dry-run")["rows"] == 2
    assert "people: 1 row, in 1 instance" in cli("forget", "people", "1", "--reason", "asked", "--yes")
    assert list(tv.get_dataframe("people")["id"]) == [0, 2]


def test_schema_needs_no_vault(cli):
    assert json.loads(cli("schema")) == builder_schema()


def test_the_servers_and_the_demo_get_their_options(cli, tv, monkeypatch):
    given = []
    for name in ("web.serve", "mcp.serve", "demo.story"):
        record = lambda first, **options: given.append((first, options))  # noqa: E731
        monkeypatch.setitem(
            sys.modules, f"tablevault.{name}", types.SimpleNamespace(serve=record, run_demo=record)
        )
    monkeypatch.setenv("TABLEVAULT_PATH", "vault")
    cli("ui", "--port", 8123, "--no-open", "--read-only")
    cli("mcp")
    cli("mcp", "--allow-write", "--max-cost", 2, "--author", "agent")
    cli("demo")
    cli("--vault", "new", "demo", "in", "--model", "m", "--base-url", "u", "--embedding-model", "e")
    assert (given[0][0].path, given[0][1]) == (
        tv.path,
        {"port": 8123, "open_browser": False, "read_only": True},
    )
    assert given[1] == ("vault", {"author": None, "allow_write": False, "max_cost": None})
    assert given[2] == ("vault", {"author": "agent", "allow_write": True, "max_cost": 2})
    assert (given[3][0], given[3][1]["vault"], callable(given[4][1].pop("say"))) == (None, None, True)
    assert given[4] == ("in", {"vault": "new", "model": "m", "base_url": "u", "embedding_model": "e"})


@pytest.mark.parametrize(
    ("text", "options", "hint"),
    [
        ("id,n\n1,1\n", ["--mode", "upsert"], "--primary-key"),
        ("id,n\n1,2\n", ["--mode", "append", "--key", "id"], "--mode"),
        ("id,n\n2,two\n", ["--mode", "append", "--key", "id"], "--dtype"),
        ("1,2\n3,4\n", [], "--header-row"),
    ],
)
def test_an_error_from_inside_an_ingest_names_its_flag(cli, tv, tmp_path, text, options, hint):
    (tmp_path / "first.csv").write_text("id,n\n1,1\n")
    (tmp_path / "second.csv").write_text(text)
    if "--key" in options:
        cli("ingest", "counts", "first.csv", "--key", "id")
    assert cli.error("ingest", "counts", "second.csv", *options).endswith(f"\nOn the command line: {hint}\n")


def test_a_lock_names_the_commands_that_release_it(cli, tv, docs, calls):
    draft(tv, "out", copy=column("copy", "paid"))
    cli.error("execute", "out", "--max-cost", 2, "--process-id", "mine", code=3)
    message = cli.error("execute", "out", "--author", "bob", code=3)
    assert message.endswith("\nOn the command line: tablevault resume mine, tablevault stop mine\n")


def test_a_missing_draft_names_the_whole_command_that_opens_it(cli, tv, docs, tmp_path):
    (tmp_path / "new.csv").write_text("id,text\n1,a\n")
    message = cli.error("write-instance", "docs", "new.csv", "--version", "two")
    assert message.endswith(
        "\nOn the command line: tablevault create-instance docs --version two --external\n"
    )


def test_words_in_a_users_own_error_give_no_hint(cli, tv, docs):
    module(tv, "def fail(text):\n    raise ValueError('see create_table and max_cost=1')\n")
    draft(tv, "out", n=column("n", "fail"))
    assert "On the command line" not in cli.error("execute", "out")


def test_a_refusal_from_a_parsers_process_names_its_flag(cli, tv, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "two.xlsx") as book:
        for name in ("a", "b"):
            book.add_worksheet(name).write_column(0, 0, ["id", 1])
    assert cli.error("ingest", "counts", "two.xlsx").endswith("\nOn the command line: --sheet\n")
