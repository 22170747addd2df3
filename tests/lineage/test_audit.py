import json

import pytest
from support import column, execute, module, write

from tablevault import ExecutionError, TableVault

CODE = """
from tablevault import report_usage
def ask(text, price, bad=0):
    report_usage(cost=price, input_tokens=1)
    if int(text) < bad:
        raise ValueError("no good")
    return text
"""


@pytest.fixture
def tv(tv):
    write(tv, "docs", {"id": range(10), "text": list("0123456789")}, "id", description="ten digits")
    module(tv, CODE)
    return tv


def ask(tv, options=None, **arguments):
    execute(tv, "out", options, a=column("a", "ask", {"text": "<<docs.text[self.key]>>", **arguments}))


def found(tv):
    return [(each.kind, each.author) for each in tv.audit().findings]


def test_spend_and_writes_are_summed_by_author(tv):
    ask(tv, price=0.25)
    TableVault(tv.path, author="bob").execute_instance("out", force_execute=True)
    ask(tv, price=None)
    report = tv.audit()
    alice, bob = json.loads(json.dumps(report.to_dict()))["authors"]
    assert bob == {"author": "bob", "writes": 1, "failed": 0, "calls": 10, "cost": 2.5, "unpriced": 0}
    assert (alice["calls"], alice["cost"], alice["unpriced"]) == (20, 2.5, 10)
    assert "bob: 1 write, 10 calls, $2.50\nNothing stands out." in str(report)


def test_jumps_in_cost_and_in_failures_are_found(tv):
    ask(tv, price=0.25)
    ask(tv, price=0.3)
    assert found(tv) == []
    ask(tv, price=1.0)
    ask(tv, {"on_error": "continue"}, price=0.5, bad=3)
    cost, failures = tv.audit().findings
    assert (cost.kind, "$1.00 a call, up from $0.3000" in cost.reason) == ("cost per call", True)
    assert (failures.kind, "30% of its calls, up from 0%" in failures.reason) == ("failure rate", True)


def test_only_a_stop_by_another_author_is_found(tv):
    for author, expected in (("alice", []), ("bob", [("stopped by another", "bob")])):
        with pytest.raises(ExecutionError):
            ask(tv, {"on_error": "pause"}, price=0.0, bad=1)
        TableVault(tv.path, author=author).stop_process(*tv.get_active_processes())
        assert found(tv) == expected


def test_undescribed_writes_and_mass_deletes_are_found(tv):
    bob = TableVault(tv.path, author="bob")
    for number in range(5):
        write(bob, "t", {"n": [number]}, description="a number" if number else "")
    bob.delete_instance("t", tv.get_table_instances("t")[0])
    assert found(tv) == [("undescribed write", "bob")]
    bob.delete_table("t")
    assert "bob deleted 5 instances and 1 table" in tv.audit().findings[1].reason


def test_a_changed_log_line_is_found(tv):
    path = tv.path / "metadata" / "operations.jsonl"
    path.write_bytes(path.read_bytes().replace(b"ten digits", b"ten DIGITS"))
    assert found(tv) == [("log", None)]
    assert list(tv.get_log()["event"]).count("altered") == 1
