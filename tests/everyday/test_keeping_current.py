"""status, plan, preview and refresh."""

import shutil

import pytest
from support import cells, module, write, write_docs

from tablevault import (
    ArgumentError,
    BudgetError,
    ExecutionError,
    NotFoundError,
    Plan,
    TableVault,
    TableVaultError,
    TableVaultWarning,
    call,
)

CODE = """
from tablevault import report_usage

def shout(text):
    return note(text).upper()

def size(text):
    return len(note(text))

def paid(text):
    report_usage(cost=1.0)
    return note(text)

def picky(text):
    return 1 // (note(text) != "text 1")
"""


def derive(tv, table, function, source="docs", **options):
    columns = {"text": call(f"work.{function}", text=f"<<{source}.text[self.key]>>")}
    return tv.build(table, rows=source, columns=columns, **options)


def stale(tv):
    status = tv.status()
    return dict(status.loc[status["stale"], ["table", "reason"]].to_numpy())


def tables_of(tv, process_ids):
    return [tv.get_process(each).table for each in process_ids]


@pytest.fixture
def docs(tv, calls):
    write_docs(tv, 3)
    module(tv, CODE)


@pytest.fixture
def chain(tv, calls, docs):
    derive(tv, "loud", "shout")
    derive(tv, "amount", "size", source="loud")
    calls.take()


def test_an_empty_vault_has_an_empty_status_and_nothing_to_refresh(tv):
    assert {"table", "stale", "reason"} <= set(tv.status().columns)
    assert (len(tv.status()), tv.refresh()) == (0, [])
    tv.create_table("later")
    assert tv.status()[["stale", "reason"]].to_numpy().tolist() == [[False, "it has no instance yet"]]
    assert tv.refresh() == []


def test_a_changed_source_is_named_and_refresh_pays_only_for_its_rows(tv, calls, chain):
    assert (stale(tv), tv.refresh()) == ({}, [])
    write_docs(tv, {0: "text 0", 1: "edited", 2: "text 2", 3: "new"})
    assert stale(tv) == {"loud": '"docs" has changed (id, text)'}
    assert tv.status().set_index("table").loc["amount", "stale_upstream"] == ["loud"]
    assert tables_of(tv, tv.refresh()) == ["loud", "amount"]
    assert calls.take() == ["edited", "new", "EDITED", "NEW"]
    assert stale(tv) == {}


def test_a_column_that_nobody_reads_makes_nothing_stale(tv, chain):
    write(tv, "docs", {**cells(tv, "docs"), "extra": [1, 2, 3]}, "id")
    assert (stale(tv), tv.refresh()) == ({}, [])


def test_refresh_stops_where_the_values_are_the_same(tv, chain):
    write_docs(tv, {0: "TEXT 0", 1: "text 1", 2: "text 2"})
    assert tables_of(tv, tv.refresh()) == ["loud"]


def test_changed_code_is_stale_but_comments_are_not_and_status_runs_none_of_it(tv, calls, chain):
    module(tv, CODE + "# a comment\ndef unrelated(): pass\n")
    assert stale(tv) == {}
    module(tv, CODE.replace("upper()", "title()") + "note('imported')\n")
    assert stale(tv)["loud"] == "the code of work.shout has changed"
    assert calls.take() == []
    tv.refresh()
    assert cells(tv, "loud")["text"][0] == "Text 0"


def test_a_correction_flows_downstream(tv, calls, chain):
    tv.correct("loud", 1, "text", "HI")
    assert list(stale(tv)) == ["amount"]
    tv.refresh()
    assert (calls.take(), cells(tv, "amount")["text"]) == (["HI"], [6, 2, 6])


def test_changed_files_are_stale_and_missing_ones_are_only_noted(tv, tmp_path):
    source = tmp_path / "in"
    source.mkdir()
    (source / "a.txt").write_text("a")
    tv.ingest("files", source, glob="*.txt")
    (source / "ignored.md").write_text("b")
    assert stale(tv) == {}
    (source / "b.txt").write_text("b")
    assert stale(tv) == {"files": f"files in {source} changed"}
    tv.refresh()
    shutil.rmtree(source)
    assert tv.status()["reason"].tolist() == [f"its source {source} is gone"]
    with pytest.warns(TableVaultWarning, match=r'"files" is left as it is, .* its source .* is gone'):
        assert (tv.refresh(), cells(tv, "files")["text"]) == ([], ["a", "b"])


@pytest.fixture
def orphan(tv, docs):
    """Three stale tables, of which the middle one has lost its source."""
    write_docs(tv, 2, "old")
    for table, source in (("a", "docs"), ("b", "old"), ("c", "docs")):
        derive(tv, table, "shout", source)
    tv.delete_table("old")
    module(tv, CODE.replace("upper", "title"))


def test_refresh_does_the_rest_and_then_reports_a_table_whose_source_is_gone(tv, orphan):
    gone = '"b" cannot be refreshed: its source "old" is gone'
    with pytest.warns(TableVaultWarning, match=gone):
        assert tv.plan().calls == 6
    with pytest.raises(TableVaultError, match=f'(?s){gone}.*The rest were refreshed: "a", "c"') as raised:
        tv.refresh()
    assert list(stale(tv)) == ["b"] and cells(tv, "c")["text"][0] == "Text 0"
    with pytest.raises(type(raised.value), match='no table "old"'):
        tv.refresh("b")


def test_a_background_refresh_passes_a_lost_source_too(tv, orphan):
    done = tv.wait_process(*tv.refresh(background=True))
    assert (done.status, list(stale(tv))) == ("failed", ["b"]) and '"b" cannot be refreshed' in done.error


def test_a_forced_refresh_passes_a_file_that_is_gone(tv, calls, docs, tmp_path):
    (path := tmp_path / "a.csv").write_text("id\n1\n")
    tv.ingest("a", path)
    derive(tv, "out", "shout")
    path.unlink(), calls.take()
    with pytest.raises(TableVaultError, match=r'"a" cannot be refreshed: its source .*a\.csv is gone'):
        tv.refresh(force_execute=True)
    assert len(calls.take()) == 3


def test_refresh_retries_just_the_failed_cells(tv, calls, docs):
    derive(tv, "out", "picky", on_error="continue")
    assert stale(tv) == {"out": "it has 1 failed cell"}
    calls.take()
    assert (tv.refresh(), calls.take()) == ([], ["text 1"])
    with pytest.raises(ExecutionError):
        tv.refresh(on_error="fail")


def test_refresh_of_one_table_takes_its_sources_only_and_touches_no_draft(tv, chain):
    derive(tv, "other", "size")
    derive(tv, "loud", "size", execute=False)
    draft = tv.get_builders("loud")
    write_docs(tv, 4)
    assert tables_of(tv, tv.refresh("amount")) == ["loud", "amount"]
    assert (list(stale(tv)), tv.get_builders("loud")) == (["other"], draft)
    assert cells(tv, "loud")["text"][3] == "TEXT 3"
    with pytest.raises(NotFoundError, match='Did you mean "amount"'):
        tv.refresh("amont")


def test_refresh_follows_a_rename_and_a_move(tv, tmp_path, calls, chain):
    tv.rename_table("docs", "papers")
    moved = TableVault(shutil.move(tv.path, tmp_path / "elsewhere"), author="alice")
    assert stale(moved) == {}
    write_docs(moved, 4, table="papers")
    moved.refresh()
    assert calls.take() == ["text 3", "TEXT 3"]


def test_one_max_cost_covers_all_tables(tv, calls, docs):
    derive(tv, "first", "paid")
    derive(tv, "second", "paid", source="first")
    write_docs(tv, 6)
    calls.take()
    with pytest.raises(BudgetError):
        tv.refresh(max_cost=4)
    assert len(calls.take()) == 4
    tv.refresh()
    assert (len(calls.take()), stale(tv), tv.get_active_processes()) == (2, {}, {})


def test_refresh_in_the_background_is_one_operation(tv, chain):
    write_docs(tv, 4)
    [parent] = tv.refresh(background=True)
    assert (tv.wait_process(parent).status, stale(tv)) == ("succeeded", {})


def test_plan_counts_the_calls_that_execution_makes_and_says_why(tv, calls, docs):
    def planned():
        plan = tv.plan("out")
        assert calls.take() == []
        tv.execute_instance("out")
        assert len(calls.take()) == plan.calls
        return plan.calls, plan.reused, plan.builders[0].reason

    derive(tv, "out", "shout", execute=False)
    assert planned() == (3, 0, "not run before")
    assert planned() == (0, 3, "every call is on record")
    write_docs(tv, {0: "text 0", 1: "edited", 2: "text 2", 3: "new", 4: "newer"})
    assert planned() == (3, 2, "2 new rows; 1 with changed inputs")
    module(tv, CODE.replace("upper", "title"))
    assert planned() == (5, 0, "its code changed")


def test_preview_commits_nothing_and_its_calls_are_reused(tv, calls, docs):
    derive(tv, "out", "shout", execute=False)
    assert tv.preview("out", rows=2).to_dict("list") == {"id": [0, 1], "text": ["TEXT 0", "TEXT 1"]}
    assert tv.get_table_instances("out") == []
    calls.take()
    derive(tv, "out", "shout")
    assert calls.take() == ["text 2"]
    with pytest.raises(ArgumentError, match="rows"):
        tv.preview("out", rows=0)


def test_a_build_uses_up_the_draft_that_it_was_previewed_as(tv, docs):
    derive(tv, "out", "shout", execute=False)
    derive(tv, "out", "shout")
    assert tv.status().set_index("table").loc["out", "drafts"] == []


def test_the_vault_plans_and_processes_read_well(tv, docs):
    process = tv.get_process(derive(tv, "out", "paid"))
    assert repr(tv) == f"<TableVault {str(tv.path)!r} as alice: 2 tables (docs, out)>"
    assert f"<Process {process.id} (build by alice) out: succeeded" in repr(process)
    assert "3 computed, 0 reused, 0 failed, $3.00" in repr(process)
    plan = tv.plan("out")
    assert isinstance(plan, Plan)
    assert repr(plan).splitlines() == [
        "Plan for out (base): 3 rows, 0 calls to make, 3 reused, no cost expected",
        "  text: 0 calls to make, 3 reused, no cost expected (every call is on record)",
    ]
