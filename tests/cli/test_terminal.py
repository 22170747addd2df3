"""What a person at a terminal sees."""

import json
import signal

import pytest
from rich.cells import cell_len
from support import cells, column, draft, execute, module, wait_until, write, write_docs

HOSTILE = "[bold red]x[/] :smile: \x1b]0;title\x07\x1b[2J\x9b\u202e"
GATED = """
import os, time
from tablevault import report_usage

def gated(text):
    note(text)
    report_usage(cost=0.5)
    if not os.path.exists("go"):
        time.sleep(0.2)
    while text == "text 3" and not os.path.exists("go"):
        time.sleep(0.01)
    return text
"""


@pytest.fixture
def gated(tv, calls):
    """A draft of 40 rows, whose fourth call lasts until the file `go` exists."""
    write_docs(tv, 40)
    module(tv, GATED)
    draft(tv, "out", copy=column("copy", "gated"))


def test_no_command_passes_on_the_escapes_in_a_cell(cli, tv, calls):
    write(tv, "docs", {"id": [HOSTILE], "text": [HOSTILE], HOSTILE: [1]}, "id", description=HOSTILE)
    module(tv, "def fail(text):\n    raise ValueError(text)\n")
    execute(tv, "out", {"on_error": "continue"}, n=column("n", "fail"))
    tv.correct("docs", HOSTILE, "text", HOSTILE + "!", reason=HOSTILE)
    for command in (
        ["show", "docs"],
        ["show", "docs", "--full"],
        ["show", "docs", "--json"],
        ["show", "docs", "-c", "missing"],
        ["resolve", "<<docs.text[index::0]>>"],
        ["sql", "select * from docs"],
        ["explain", "docs", HOSTILE, "text"],
        ["diff", "docs"],
        ["marks", "out"],
        ["execute", "out"],
        ["log", "--full"],
    ):
        outcome = cli.attempt(*command)
        assert "[bold red]x[/] :smile:" in outcome.out + outcome.err, command
        assert not set(outcome.out + outcome.err) & set("\x1b\x07\x9b\u202e"), command
    assert json.loads(cli("show", "docs", "--json"))[0]["id"] == HOSTILE


def test_a_table_fits_the_screen_and_shows_markup_as_text(tv, terminal):
    wide = {f"column_number_{n}": range(30) for n in range(9)}
    write(tv, "docs", {"name": [HOSTILE[:22], HOSTILE[23:], *["物語\n" * 99] * 28], **wide})
    screen = terminal("show", "docs", columns=100)
    assert screen.finish() == 0
    lines = screen.text.splitlines()
    assert max(map(cell_len, lines[:21])) <= 100
    assert lines[1].startswith("[bold red]x") and lines[2].startswith("\\x1b]0;tit")
    assert b"\x1b]" not in screen.raw and b"\x1b[2J" not in screen.raw
    assert lines[-2].startswith("Too wide") and lines[-2].endswith("column_number_8")
    assert lines[-1].startswith("20 of 30 rows")


@pytest.mark.parametrize(("answer", "code", "left"), [("\n", 1, ["docs"]), ("y\n", 0, [])])
def test_a_delete_asks_first(tv, terminal, answer, code, left):
    write_docs(tv, 1)
    screen = terminal("delete-table", "docs")
    screen.expect(r'Delete the table "docs", with 1 instance.*\[y/N\]')
    screen.type(answer)
    assert (screen.finish(), tv.get_tables()) == (code, left)


@pytest.mark.parametrize(("answer", "code", "left"), [("\n", 1, [0, 1]), ("y\n", 0, [0])])
def test_forget_asks_before_it_erases(tv, terminal, answer, code, left):
    write_docs(tv, 2)
    screen = terminal("forget", "docs", 1)
    screen.expect(r"(?s)Would erase.*It cannot be undone\. \[y/N\]")
    assert cells(tv, "docs")["id"] == [0, 1]
    screen.type(answer)
    assert (screen.finish(), cells(tv, "docs")["id"]) == (code, left)


def test_progress_then_ctrl_c_then_the_same_command_goes_on(cli, gated, terminal, calls, tmp_path):
    screen = terminal("execute", "out")
    screen.expect(r"out\.copy: 3/40 done, 0 reused, 0 failed, [\d.]+/\w+, \d+:\d\d left, \$1\.50")
    screen.process.send_signal(signal.SIGINT)
    (tmp_path / "go").touch()
    assert screen.finish() == 130
    assert "Traceback" not in screen.text and "finished calls are kept" in screen.text
    assert [each["status"] for each in cli.json("ps")] == ["interrupted"]

    again = terminal("execute", "out")
    assert again.finish() == 0
    assert again.text.count("out: succeeded") == 1
    assert calls.all() == [f"text {n}" for n in range(40)]


def test_a_killed_run_is_resumed_from_another_shell(cli, gated, terminal, calls, tmp_path):
    screen = terminal("execute", "out")
    wait_until(lambda: len(calls.all()) == 4)
    assert [each["status"] for each in cli.json("ps")] == ["running"]
    screen.process.kill()
    screen.finish()
    (tmp_path / "go").touch()
    assert [each["status"] for each in cli.json("resume", "--interrupted")] == ["succeeded"]
    assert len(calls.all()) == 41


def test_pause_reaches_a_run_in_another_shell(cli, tv, calls, terminal):
    write_docs(tv, 600)
    module(tv, "import time\ndef slow(text):\n    time.sleep(0.1)\n    return note(text)\n")
    draft(tv, "out", copy=column("copy", "slow"))
    screen = terminal("execute", "out", "--process-id", "mine")
    wait_until(calls.all)
    assert "out: paused" in cli("pause", "mine", "--author", "bob")
    assert screen.finish() == 1
    assert "paused by bob" in screen.text and "tablevault resume mine" in screen.text
    assert "out: stopped" in cli("stop", "mine")
