import re
from pathlib import Path

import pytest
from support import column, draft, execute, module, wait_until, write_docs

from tablevault import ArgumentError, NotFoundError, TableVault

PAGE = Path(__file__).parents[2] / "docs" / "metadata.md"
TABLES = ["_tables", "_instances", "_operations", "_lineage", "_builders", "_code", "_calls", "_corrections"]
TYPES = {
    "text": "string",
    "JSON": "string",
    "list": "list<item: large_string>",
    "integer": "int64",
    "number": "double",
    "boolean": "bool",
    "time": "timestamp[us, tz=UTC]",
}
CODE = """
import os, time
from tablevault import report_usage
def ask(text, gate=None):
    while gate and text == "text 2" and not os.path.exists(gate):
        time.sleep(0.01)
    report_usage(cost=0.25, input_tokens=3, output_tokens=1)
    if text == "bad":
        raise ValueError("no good")
    return text.upper()
def count(names):
    return [len(names)] * 3
"""


@pytest.fixture
def tv(tv):
    write_docs(tv, 3)
    module(tv, CODE)
    return tv


def rows(tv, query):
    frame = tv.sql(query)
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


def documented(table):
    section = PAGE.read_text().split(f"### `{table}`\n")[1].split("\n#")[0]
    lines = re.findall(r"^\| (`.*?`) \| (\w+) \|", section, re.M)
    return [(name, TYPES[kind]) for names, kind in lines for name in re.findall(r"`(\w+)`", names)]


def test_each_table_has_the_documented_columns_whether_empty_or_not(tv, tmp_path):
    execute(tv, "out", a=column("a", "ask"))
    tv.correct("out", 0, "a", "fixed")
    empty = TableVault(tmp_path / "empty", author="alice")
    for table in TABLES:
        full, blank = tv.get_arrow(table), empty.get_arrow(table)
        assert (len(full) > 0, len(blank)) == (True, 0)
        assert [(each.name, str(each.type)) for each in full.schema] == documented(table)
        assert blank.schema == full.schema
        assert list(tv.sql(f"select * from {table}")) == list(empty.sql(f"from {table}")) == full.column_names


def test_names_are_matched_as_for_tables(tv):
    assert list(tv.get_dataframe("_TABLES")["table"]) == ["docs"]
    with pytest.raises(NotFoundError, match='Did you mean "_operations"'):
        tv.get_dataframe("_operation")
    with pytest.raises(ArgumentError, match="no instances or versions"):
        tv.get_dataframe("_tables", version="base")


def test_the_ledger_has_each_attempt_and_keeps_the_spend_of_erased_calls(tv):
    write_docs(tv, {1: "good", 2: "bad"})
    execute(tv, "out", {"on_error": "continue"}, a=column("a", "ask", retries=1))
    query = (
        "select key, result, error, input_tokens, cost, erased from _calls where not is_index order by time"
    )
    failure = ["2", None, "ValueError: no good", 3, 0.25, False]
    assert rows(tv, query) == [["1", "GOOD", None, 3, 0.25, False], failure, failure]
    counts = "select status, computed, failed, cost from _operations where kind = 'execute_instance'"
    assert rows(tv, counts) == [["succeeded", 1, 1, 0.75]]
    tv.delete_table("out")
    assert rows(tv, query) == [[None, None, None, 3, 0.25, True]] * 3
    assert rows(tv, 'select distinct "table", author from _calls') == [["out", "alice"]]


def test_the_ledger_has_the_calls_of_a_running_operation(tv, tmp_path):
    gate = tmp_path / "gate"
    draft(tv, "out", a=column("a", "ask", {"text": "<<docs.text[self.key]>>", "gate": str(gate)}))
    process_id = tv.execute_instance("out", background=True)
    query = "select count(*), sum(cost) from _calls where builder = 'a'"
    try:
        wait_until(lambda: rows(tv, query) == [[2, 0.5]])
        assert rows(tv, f"select status from _operations where process_id = '{process_id}'") == [["running"]]
    finally:
        gate.touch()
        tv.wait_process(process_id)
    assert rows(tv, query) == [[3, 0.75]]


def test_what_was_deleted_keeps_its_metadata(tv):
    execute(tv, "out", a=column("a", "ask"))
    tv.execute_instance("out")
    tv.delete_instance("out", tv.get_table_instances("out")[0])
    tv.rename_table("docs", "papers")
    assert rows(tv, 'select "table", deleted, latest from _instances') == [
        ["papers", False, True],
        ["out", True, False],
        ["out", False, True],
    ]
    assert rows(tv, 'select "column", source_table, source_column from _lineage where deleted') == [
        ["id", "papers", "id"],
        ["a", "papers", "text"],
        ["a", "papers", "id"],
    ]
    assert rows(tv, "select function from _builders where deleted and text like '%self.key%'") == [["ask"]]
    assert rows(tv, "select count(*), count(instance_id), count(distinct checksum) from _code") == [[3, 2, 1]]


def test_corrections_and_marks_show_what_became_of_each_cell(tv):
    write_docs(tv, 5)
    execute(tv, "out", a=column("a", "ask"))
    for key, value in [(0, "first"), (0, "second"), (1, "lapses"), (2, "undone"), (3, "waits")]:
        tv.correct("out", key, "a", value)
    TableVault(tv.path, author="bob").withdraw_correction("out", 2, "a")
    write_docs(tv, {0: "text 0", 1: "changed", 2: "text 2", 4: "bad"})
    tv.execute_instance("out", on_error="continue")
    assert rows(tv, "select key, value, replaced, state, ended_by from _corrections") == [
        ["0", "first", "TEXT 0", "superseded", "alice"],
        ["0", "second", "TEXT 0", "applied", None],
        ["1", "lapses", "TEXT 1", "lapsed", None],
        ["2", "undone", "TEXT 2", "withdrawn", "bob"],
        ["3", "waits", "TEXT 3", "waiting", None],
    ]
    ids = tv.get_dataframe("_corrections")["correction_id"]
    assert tv.get_marks("out").to_numpy().tolist() == [
        [0, "a", "corrected", ids[1]],
        [1, "a", "lapsed", ids[2]],
        [3, "a", "failed", "ValueError: no good"],
    ]
    unmarked = tv.get_marks("out", tv.get_table_instances("out")[0])
    assert (len(unmarked), list(unmarked)) == (0, ["row", "column", "state", "note"])


def test_a_builder_can_reference_metadata(tv):
    builder = column("n", "count", {"names": "<<_operations.process_id[kind::write_instance]>>"})
    assert execute(tv, "out", n=builder)["n"] == [1, 1, 1]
    assert "_operations" in tv.lineage("out", "n").upstream


def test_the_log_has_refused_writes_too(tv):
    with pytest.raises(ArgumentError):
        TableVault(tv.path, author="bob").create_table("docs")
    last = tv.get_log().iloc[-1]
    assert list(last[["event", "author", "kind", "table"]]) == ["failed", "bob", "create_table", "docs"]
    assert "exists already" in last["error"]
    assert len(tv.get_log()) == len((tv.path / "metadata" / "operations.jsonl").read_bytes().splitlines())
