import json
import os
import subprocess
import sys
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version

import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.types import Implementation
from model_server import ModelServer
from support import cells, column, draft, execute, index_of, module, wait_until, write, write_docs

from tablevault import ArgumentError, NotFoundError, TableVaultError, llm
from tablevault.mcp.agent import Agent
from tablevault.mcp.serve import make_server, serve
from tablevault.writes.build.recipes import builder_text

CODE = """
import os
from tablevault import report_usage
from tablevault.builders.context import wait

def loud(text):
    print("this must not reach the protocol's stream")
    return text.upper()

def paid(text):
    report_usage(cost=1)
    return note(text)

def paid_index():
    return [paid("index")]

def slow(text):
    note(text)
    wait(60)
"""


class Session:
    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    def version(self):
        return self._client.server_info.version

    def tools(self):
        return {tool.name: tool for tool in self._portal.call(self._client.list_tools).tools}

    def _call(self, tool, arguments, is_error):
        result = self._portal.call(self._client.call_tool, tool, arguments)
        (content,) = result.content
        assert result.is_error == is_error, content.text
        assert len(content.text) <= 20_000
        return content.text

    def __call__(self, tool, /, **arguments):
        return json.loads(self._call(tool, arguments, is_error=False))

    def error(self, tool, /, **arguments):
        return self._call(tool, arguments, is_error=True)

    def pages(self, tool, /, **arguments):
        offset = 0
        while offset is not None:
            yield (page := self(tool, offset=offset, **arguments))
            offset = page["next_offset"]


@contextmanager
def connected(server):
    client = Client(server, client_info=Implementation(name="scout", version="1"))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Session(portal, client)


def in_process(tv, author=None, allow_write=False, max_cost=None):
    return connected(make_server(Agent(tv.path, author, max_cost), allow_write=allow_write))


@pytest.fixture(autouse=True)
def prepared(tv, calls):
    write_docs(tv, {1: "a", 2: "b", 3: "c"})
    module(tv, CODE)


def test_over_stdio_an_agent_builds_a_table_under_its_own_name_and_leaves(tv, calls):
    script = "import sys; from tablevault.mcp.serve import serve; serve(sys.argv[1], allow_write=True)"
    draft(tv, "slow", out=column("out", "slow"))
    command = StdioServerParameters(
        command=sys.executable, args=["-c", script, str(tv.path)], env=dict(os.environ)
    )
    with connected(command) as agent:
        agent("create_table", table="labels", description="loud texts")
        agent("create_draft", table="labels")
        for name, fields in {"index": index_of(), "loud": column("loud", "loud")}.items():
            agent("write_builder", table="labels", name=name, text=builder_text(fields))
        assert agent("preview", table="labels", rows=1)["rows"] == [[1, "A"]]
        done = agent("execute", table="labels")
        assert (done["status"], done["author"], done["reused"]) == ("succeeded", "agent:scout", 1)
        running = agent("execute", table="slow", wait=0)
        wait_until(calls.all)
    assert cells(tv, "labels")["loud"] == ["A", "B", "C"]
    assert tv.wait_process(running["id"], 20).status == "paused"


def test_nothing_that_a_builder_prints_reaches_the_client(tv):
    noisy = """
        import atexit, ctypes, os, subprocess, sys

        def noisy(text):
            print("from Python")
            ctypes.CDLL("ucrtbase" if os.name == "nt" else None).puts(b"from C")
            subprocess.run([sys.executable, "-c", "print('from a child')"])
            atexit.register(os.write, 1, b"after the client left")
    """
    module(tv, noisy)
    draft(tv, "out", out=column("out", "noisy"))
    client = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "a", "version": ""}}
    preview = {"name": "preview", "arguments": {"table": "out", "rows": 1}}
    with subprocess.Popen(
        [sys.executable, "-m", "tablevault", "--vault", tv.path, "mcp", "--allow-write"],
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        env={**os.environ, "PYTHONUNBUFFERED": ""},
    ) as server:
        for number, (method, params) in enumerate({"initialize": client, "tools/call": preview}.items()):
            request = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            server.stdin.write(f"{json.dumps(request)}\n".encode())
            server.stdin.flush()
            assert json.loads(server.stdout.readline())["id"] == number
        rest, log = server.communicate(timeout=60)
    assert rest == b""
    assert all(each in log for each in (b"from Python", b"from C", b"from a child", b"after the client left"))


def test_an_agent_lists_describes_queries_explains_diffs_and_plans(tv):
    execute(tv, "labels", loud=column("loud", "loud"))
    tv.correct("labels", 2, "loud", "fixed")
    log = tv.get_log()
    with in_process(tv) as agent:
        assert [row[0] for row in agent("list_tables")["rows"]] == ["docs", "labels"]
        described = agent("describe_table", table="labels")
        assert described["columns"] == {"id": "int64", "loud": "string"}
        assert described["builders"] == tv.get_builders("labels")
        assert agent("query", sql="select loud from labels where id = 2;")["rows"] == [["fixed"]]
        assert agent("query", sql="select 'éé;' ; ; -- done;")["rows"] == [["éé;"]]
        assert agent("explain", table="labels", key=1, column="loud")["inputs"][0]["value"] == "a"
        assert agent("diff", table="labels")["rows"] == [[2, "loud", "B", "fixed", "changed"]]
        assert set(agent("lineage", table="labels")["tables"]) == {"docs", "labels"}
        assert agent("plan", table="labels")["calls"] == 0
        assert agent("audit")["authors"][0]["author"] == "alice"
        assert all(tool.description for tool in agent.tools().values())
    assert len(tv.get_log()) == len(log)


def test_without_allow_write_nothing_can_be_written(tv):
    with in_process(tv) as agent:
        assert [name for name, tool in agent.tools().items() if not tool.annotations.read_only_hint] == [
            "plan"
        ]
        assert "Unknown tool" in agent.error(
            "correct", table="docs", key=1, column="text", value="x", reason="r"
        )
        assert "Error" in agent.error("query", sql="delete from docs")
    assert cells(tv, "docs")["text"] == ["a", "b", "c"]


def test_output_is_bounded_and_the_pages_add_up(tv):
    write_docs(tv, dict.fromkeys(range(45), '"é' * 2000))
    write(tv, "wide", {f"c{number}": ["x" * 900] for number in range(60)})
    execute(tv, "labels", loud=column("loud", "loud"))
    write_docs(tv, {0: '"' * 30_000}, "long")
    with in_process(tv) as agent:
        for tool, arguments in [
            ("read_rows", {"table": "docs"}),
            ("query", {"sql": "from docs order by id"}),
        ]:
            rows = [row for page in agent.pages(tool, limit=200, **arguments) for row in page["rows"]]
            assert rows == [[number, {"begins": '"é' * 500, "length": 4000}] for number in range(45)]
        assert [len(page["rows"]) for page in agent.pages("query", sql="from range(6)", limit=3)] == [3, 3]
        assert agent("query", sql="from range(1000000000000)", limit=1)["next_offset"] == 1
        assert len(agent("read_rows", table="wide")["rows"][0]) == 60
        text = "".join(page["text"] for page in agent.pages("explain", table="long", key=0, column="text"))
        assert json.loads(text)["value"] == '"' * 30_000


def test_a_description_is_of_what_readers_get_and_has_the_checks(tv):
    tv.build("some", rows="docs", checks=["id > 0"])
    tv.build("some", rows="select id, 1 as other from docs", version="trial")
    with in_process(tv) as agent:
        described = agent("describe_table", table="some")
    assert "other" not in described["columns"] and described["checks"][0]["passes"] is True


def test_mistakes_come_back_as_errors_that_say_what_to_do(tv):
    with in_process(tv, allow_write=True) as agent:
        assert 'Did you mean "docs"' in agent.error("describe_table", table="dogs")
        assert "no row with the key 9" in agent.error("explain", table="docs", key=9, column="text")
        assert "txt" in agent.error("query", sql="select txt from docs")
        assert "less than or equal to 200" in agent.error("read_rows", table="docs", limit=10**6)
        assert "column's type" in agent.error(
            "correct", table="docs", key=1, column="text", value=5, reason="r"
        )
    assert len(tv.get_table_instances("docs")) == 1


@pytest.mark.parametrize("text", ["007", "null", "[1]"])
def test_text_that_looks_like_json_stays_text(tv, text):
    with in_process(tv, "reviewer", allow_write=True) as agent:
        rows = [{"name": text, "note": "x", "n": 2**60 + 1}, {"name": "other", "note": None, "n": None}]
        agent("ingest_rows", table="notes", rows=rows, primary_key=["name"], description="by hand")
        assert (
            agent("correct", table="notes", key=text, column="note", value=text, reason="r")["author"]
            == "reviewer"
        )
        assert agent("read_rows", table="notes")["rows"] == [[text, text, 2**60 + 1], ["other", None, None]]
        agent("withdraw_correction", table="notes", key=text, column="note")
        agent("ingest_rows", table="notes", rows=[{"name": "more"}], description="by hand", mode="append")
    assert cells(tv, "notes")["note"] == ["x", None, None]


def test_one_cap_covers_all_that_the_server_spends(tv, calls):
    execute(tv, "earlier", out=column("out", "paid"))
    draft(tv, "first", out=column("out", "paid"))
    draft(tv, "second", out=column("out", "paid"))
    draft(tv, "listed", index=index_of(code_module="work", python_function="paid_index", arguments={}))
    calls.take()
    with in_process(tv, "alice", allow_write=True, max_cost=5) as agent:
        agent("preview", table="first", rows=1)
        agent("plan", table="listed")
        assert agent("execute", table="first")["budget_left"] == 1
        halted = agent("execute", table="second")
        assert (halted["status"], halted["computed"], halted["budget_left"]) == ("paused", 1, 0)
        for tool in ("execute", "preview", "score", "refresh", "plan"):
            assert "max_cost of $5 is used up" in agent.error(tool, table="listed")
    assert len(calls.take()) == 5


@pytest.mark.parametrize("tool", ["preview", "score", "refresh"])
def test_each_kind_of_run_halts_at_the_cap(tv, calls, tool):
    execute(tv, "labels", out=column("out", "paid"))
    write(tv, "labels", tv.get_dataframe("labels").assign(out=["x", "y", "c"]))
    write_docs(tv, {1: "a", 2: "b", 3: "new", 4: "newer"})
    module(tv, CODE.replace("cost=1", "cost=2"))
    calls.take()
    with in_process(tv, allow_write=True, max_cost=2) as agent:
        error = agent(tool)["error"] if tool == "refresh" else agent.error(tool, table="labels")
    assert "max_cost of $2 is reached" in error
    assert len(calls.take()) == 1


def test_under_a_cap_runs_take_turns(tv, calls):
    draft(tv, "slow", out=column("out", "slow"))
    draft(tv, "other", out=column("out", "paid"))
    with in_process(tv, allow_write=True, max_cost=5) as agent:
        running = agent("execute", table="slow", wait=0)
        try:
            assert agent("get_process", process_id=running["id"])["status"] == "running"
            assert "take turns" in agent.error("execute", table="other")
        finally:
            assert agent("stop_process", process_id=running["id"])["status"] == "stopped"
        assert agent("execute", table="other")["cost"] == 3
        assert agent("refresh")["status"] == "succeeded"


def test_it_does_not_start_without_a_vault_a_sound_cap_or_the_extra(tv, tmp_path, monkeypatch):
    with pytest.raises(NotFoundError):
        serve(tmp_path / "missing")
    with pytest.raises(ArgumentError, match="max_cost"):
        serve(tv.path, max_cost=-1)
    monkeypatch.setitem(sys.modules, "mcp.types", None)
    monkeypatch.delitem(sys.modules, "tablevault.mcp.serve")
    with pytest.raises(TableVaultError, match=r'in a clone, run pip install "\.\[mcp\]"'):
        import_module("tablevault.mcp.serve")


def test_a_misspelt_argument_is_refused_before_anything_is_done(tv):
    draft(tv, "labels", loud=column("loud", "loud"))
    log = tv.get_log()
    with in_process(tv, allow_write=True) as agent:
        error = agent.error("execute", table="labels", verison="short")
        assert 'execute has no argument "verison". Did you mean "version"?' in error
        assert 'Did you mean "table"?' in agent.error("read_rows", tabel="docs")
        assert 'no argument "context"' in agent.error("list_tables", context=1)
    assert len(tv.get_log()) == len(log)


def test_the_server_reports_its_version(tv):
    with in_process(tv) as agent:
        assert agent.version() == version("tablevault-engine")


def test_an_agent_builds_from_a_query(tv):
    columns = {"loud": column("loud", "loud"), "same": "<<docs.text[self.key]>>"}
    with in_process(tv, allow_write=True) as agent:
        agent("build", table="kept", rows="docs", where="id > 1", columns=columns, execute=False)
        assert agent("plan", table="kept")["calls"] == 2
        assert agent("build", table="kept", rows="docs", where="id > 1", columns=columns)["computed"] == 2
        assert 'Did you mean "text"' in agent.error("build", table="bad", rows="select id, txt from docs")
    assert cells(tv, "kept") == {"id": [2, 3], "loud": ["B", "C"], "same": ["b", "c"]}


def test_an_agent_scores_promotes_confirms_and_is_asked_about_a_doubtful_value(tv):
    with ModelServer(lambda request: "a") as server, in_process(tv, allow_write=True) as agent:
        ask = llm(
            "<<docs.text[self.key]>>", model="openai/gpt-4o-mini", base_url=server.url, choices=["a", "b"]
        )
        tv.build("labels", rows="docs", where="id < 3", columns={"label": ask}, version="one")
        assert agent("score", table="labels", version="one", gold="<<docs.text[self.key]>>")["agreed"] == 1
        assert "and has 2" in agent.error("improve", table="labels", column="label", gold="{text}")
        agent("promote", table="labels", version="one")
        agent("confirm", table="labels", keys=[1], column="label", reason="read it")
        fix = {"table": "labels", "key": 2, "column": "label", "value": "z", "reason": "neither"}
        assert "anyway" in agent.error("correct", **fix) and cells(tv, "labels")["label"] == ["a", "a"]
        agent("correct", **fix, anyway=True)
        assert list(tv.get_marks("labels").state) == ["confirmed", "corrected"]
        assert agent("plan")["calls"] == 0
