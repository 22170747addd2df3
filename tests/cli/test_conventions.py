"""What holds for every command."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import write_docs

from tablevault import TableVault
from tablevault.cli.main import COMMANDS, parser_of, root_parser

MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
EVERYWHERE = {"--vault", "--author"}


def flags_of(parser):
    return {flag for each in parser.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def test_the_manual_has_every_command_with_exactly_its_flags():
    rows = dict(re.findall(r"^\| `([a-z-]+)[^`]*` \|(.*)$", MANUAL.partition("\n## Commands")[2], re.M))
    groups = {
        title: flags_in("".join(re.findall(r"^\| `.*?` \|", body, re.M)))
        for title, body in re.findall(r"^### (\w+ options)\n(.*?)(?=^#)", MANUAL, re.M | re.S)
    }
    assert set(rows) == set(COMMANDS)
    assert flags_of(root_parser()) <= flags_in(MANUAL.partition("\n## Commands")[0])
    for name in COMMANDS:
        listed = flags_in(rows[name]).union(*(groups[each] for each in groups if each.lower() in rows[name]))
        assert listed - EVERYWHERE == flags_of(parser_of(name)) - EVERYWHERE, name


def test_every_method_of_the_vault_is_a_command(cli):
    methods = [name for name, _ in inspect.getmembers(TableVault, inspect.isfunction) if name[0] != "_"]
    for name in set(methods) - {"get_arrow"}:
        assert cli(name, "--help").startswith(f"Usage: tablevault {name} "), name


def test_help_lists_every_command(cli):
    assert set(re.findall(r"^  ([a-z-]+)  ", cli("--help"), re.M)) >= set(COMMANDS)
    assert re.fullmatch(r"tablevault \d+\.\d+\.\d+\n", cli("--version"))


@pytest.mark.parametrize(
    "arguments",
    [["-c", "import tablevault"], ["-m", "tablevault", "--help"], ["-m", "tablevault", "ingest", "--help"]],
)
def test_importing_and_help_load_no_heavy_package(arguments):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert (done.returncode, "tablevault" in loaded) == (0, True)
    assert not loaded & {"pandas", "pyarrow", "numpy", "duckdb", "openai", "rich", "pydantic"}


@pytest.mark.parametrize("name", sorted(set(COMMANDS) - {"init", "demo", "schema", "check-model"}))
def test_no_other_command_creates_a_vault(cli, tmp_path, name):
    needed = [each for each in parser_of(name).params if each.required]
    arguments = [word for each in needed for word in ([each.opts[0], "x"] if each.opts[0][0] == "-" else "x")]
    assert ("there is no remote" if name == "clone" else "tablevault init") in cli.error(name, *arguments)
    assert list(tmp_path.iterdir()) == []


def test_init_creates_a_vault_once_and_only_in_an_empty_folder(cli, tmp_path):
    assert cli("init", "--description", "mine") == f"Created a vault in {tmp_path / 'vault'}\n"
    assert "already" in cli("init")
    assert cli.json("describe")["description"] == "mine"
    assert "--vault" in cli("init", "other")
    assert "not empty" in cli.error("init", ".")


def test_the_vault_is_the_flag_else_the_variable_else_this_folder_else_the_default(cli, monkeypatch):
    for name in ("vault", "flagged", "named", "here"):
        TableVault(name).create_table(name)
    assert cli("tables") == "vault\n"
    monkeypatch.chdir("here")
    assert cli("tables") == "here\n"
    monkeypatch.setenv("TABLEVAULT_PATH", "../named")
    assert cli("tables") == "named\n"
    assert cli("--vault", "../flagged", "tables") == cli("tables", "--vault=../flagged") == "flagged\n"


def test_the_author_is_the_flag_else_the_variable(cli, tv):
    assert cli.json("create-table", "a")["author"] == "alice"
    assert cli.json("--author", "bob", "create-table", "b")["author"] == "bob"
    assert cli.json("create-table", "c", "--author", "eve")["author"] == "eve"


def test_mistakes_in_usage_exit_with_2(cli, tv):
    assert 'Did you mean "show"' in cli.error("shwo", code=2)
    assert "TABLE" in cli.error("show", code=2)
    assert "--rows" in cli.error("show", "docs", "--rows", "many", code=2)


def test_errors_are_plain_lines_and_the_traceback_is_on_request(cli, tv, monkeypatch):
    write_docs(tv, 1)
    assert cli.error("show", "dosc") == 'error: there is no table "dosc". Did you mean "docs"?\n'
    assert "missing.yaml" in cli.error("build", "out", "missing.yaml", "--rows", "docs")
    monkeypatch.setenv("TABLEVAULT_DEBUG", "1")
    with pytest.raises(Exception, match="dosc"):
        cli("show", "dosc")


def test_a_reader_that_leaves_early_causes_no_error_message(tv):
    write_docs(tv, 20_000)
    command = [sys.executable, "-m", "tablevault", "show", "docs"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == f"id\ttext{os.linesep}".encode()
        process.stdout.close()
        assert process.stderr.read() == b""
