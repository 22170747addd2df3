"""What two or three people get from push and pull."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
from guarantees.bytes_held import traces
from sharing.team import CODE, add, column, exchange, label, ledger, said, shared_state, stale, start, unpack
from support import cells, module
from support import column as fields_of

from tablevault import ArgumentError, ExecutionError, LockError, NotFoundError, call
from tablevault.store.places.bucket import local_copy


@pytest.fixture
def pair(tv, bob, calls, anywhere):
    start(tv)
    tv.push(anywhere)
    bob.pull(anywhere)
    calls.take()


@pytest.fixture
def near(tv, bob, calls, remote):
    """As `pair`, for the rules of merging, which do not depend on the kind of remote."""
    start(tv)
    tv.push(remote)
    bob.pull(remote)
    calls.take()


def test_a_clone_reads_explains_and_verifies_like_the_original(
    tv, bob, calls, anywhere, tmp_path, tiny_parts
):
    (folder := tmp_path / "stories").mkdir()
    for name in "abc":
        (folder / f"{name}.txt").write_text(f"story {name}")
    tv.ingest("stories", folder)
    start(tv, {number: f"text {number}" for number in range(6)})
    tv.correct("labels", 2, "label", "by hand", reason="wrong")
    tv.delete_instance("labels", tv.get_table_instances("labels")[0])
    assert "pushed 3 instances, 9 calls, 1 correction of docs, labels, stories" in said(tv, tv.push(anywhere))
    assert "it changed the modules work" in said(bob, bob.pull(anywhere))
    assert [Path(each).read_text() for each in cells(bob, "stories")["artifact_name"]] == [
        "story a",
        "story b",
        "story c",
    ]
    for key in (1, 2):
        assert bob.explain("labels", key, "label").to_dict() == tv.explain("labels", key, "label").to_dict()
    calls.take()
    assert (bob.refresh(), bob.verify(), bob.audit().findings) == ([], [], tv.audit().findings)
    assert bob.get_process(bob.execute_instance("labels")).computed == 0 and calls.take() == []
    bob.rebuild_catalog()
    assert ledger(bob) == ledger(tv) and bob.verify() == []
    assert "nothing new" in said(tv, tv.push()) and "nothing new" in said(bob, bob.pull())


@pytest.mark.parametrize("had_tables", [False, True])
def test_a_fresh_vault_runs_a_workflow_with_no_call_after_pulling_the_calls(
    tv, bob, calls, anywhere, tmp_path, had_tables
):
    (flow := tmp_path / "flow").mkdir()
    (flow / "work.py").write_text(f"from support import note\n{CODE}")
    fields = json.dumps(
        {name: each for name, each in fields_of("label", "label").items() if name != "changed_columns"}
    )
    (flow / "labels.yaml").write_text(f"rows: docs\ncolumns:\n  label: {fields}\n")
    for vault, texts in [(tv, {1: "one", 2: "two"}), *([(bob, {9: "nine"})] if had_tables else [])]:
        add(vault, texts)
        vault.run(flow)
    tv.push(anywhere)
    bob.pull(anywhere, only="calls")
    assert len(bob.get_table_instances("labels")) == had_tables and bob.get_code_modules().keys() <= {"work"}
    calls.take()
    add(bob, {1: "one", 2: "two"}, mode="upsert")
    bob.run(flow)
    assert calls.take() == [] and column(bob, "labels", "label")[2] == "TWO" and bob.verify() == []
    with pytest.raises(ArgumentError, match="no default remote"):
        bob.push()


def test_two_people_add_label_and_correct_different_rows_and_end_with_all_of_it(tv, bob, calls, pair):
    for vault, key, fixed in ((tv, 3, 1), (bob, 4, 2)):
        add(vault, {key: f"row {key}"})
        vault.refresh()
        vault.correct("labels", fixed, "label", f"by {vault.author}")
        vault.correct("docs", key, "text", f"row {key}", reason="as it was")
    calls.take()
    assert bob.status()["unpushed"].tolist() == [2, 2]
    exchange(tv, bob)
    assert column(tv, "docs", "text") == {1: "one", 2: "two", 3: "row 3", 4: "row 4"}
    assert [tv.explain("docs", key, "id").author for key in (3, 4)] == ["alice", "bob"]
    assert stale(tv) == stale(bob) == ["labels"] and shared_state(tv) == shared_state(bob)
    for vault in (tv, bob):
        vault.refresh()
        assert column(vault, "labels", "label") == {1: "by alice", 2: "by bob", 3: "ROW 3", 4: "ROW 4"}
        assert ledger(vault) == [["alice", 3, 0.75], ["bob", 1, 0.25]]
    exchange(tv, bob)
    assert (calls.take(), stale(tv), stale(bob), tv.verify(), bob.verify()) == ([], [], [], [], [])
    assert tv.status()["unpushed"].tolist() == [0, 0]


@pytest.mark.parametrize("settle", ["correct", "confirm"])
def test_two_corrections_of_one_cell_are_in_conflict_until_someone_settles_it(tv, bob, pair, settle):
    tv.correct("labels", 1, "label", "hers")
    bob.correct("labels", 1, "label", "his", reason="I checked")
    bob.correct("labels", 2, "label", "only his")
    tv.push()
    assert '1 cell of "labels" in conflict' in said(bob, bob.push())
    tv.pull()
    for vault in (tv, bob):
        assert column(vault, "labels", "label") == {1: "hers", 2: "only his"} and stale(vault) == []
        assert vault.status().query("conflicts == 1")["reason"].tolist() == ["1 cell in conflict"]
        assert "in conflict with 'his' by bob" in repr(vault.explain("labels", 1, "label"))
        assert vault.sql("select value from _corrections where state = 'conflict'")["value"].tolist() == [
            "hers",
            "his",
        ]
        assert vault.get_marks("labels")["state"].tolist() == ["conflict", "corrected"]
    bob.correct("labels", 1, "label", "agreed") if settle == "correct" else bob.confirm("labels", 1, "label")
    exchange(bob, tv)
    assert column(tv, "labels", "label")[1] == ("agreed" if settle == "correct" else "hers")
    assert not tv.status()["conflicts"].any() and shared_state(tv) == shared_state(bob)
    assert tv.verify() == bob.verify() == []


def test_a_withdrawal_and_a_correction_of_other_cells_both_take_effect(tv, bob, near):
    tv.correct("labels", 1, "label", "wrong")
    exchange(tv, bob)
    tv.withdraw_correction("labels", 1, "label")
    bob.confirm("labels", 2, "label")
    exchange(tv, bob)
    assert column(tv, "labels", "label") == {1: "ONE", 2: "TWO"} and stale(tv) == []
    assert tv.get_marks("labels")["state"].tolist() == ["confirmed"]


def test_rows_merge_three_ways_and_a_clash_shows(tv, bob, near):
    add(tv, {3: "three", 4: "four", 5: "five"})
    exchange(tv, bob)
    add(tv, {1: "hers", 2: "hers", 4: "four", 5: "five", 6: "same"}, mode="replace")
    add(bob, {1: "his", 2: "two", 3: "three", 4: "his", 6: "same"}, mode="replace")
    lost = bob.get_table_instances("docs")[-1]
    exchange(tv, bob)
    assert column(tv, "docs", "text") == {1: "hers", 2: "hers", 4: "his", 6: "same"}
    assert (
        f"1 row in conflict (1): both sides changed them, and the first pushed hold. The others are in {lost}"
        in tv.status()["reason"][0]
    )
    assert cells(tv, "docs", instance_id=lost)["text"][0] == "his" and shared_state(tv) == shared_state(bob)


def test_two_folders_of_documents_merge(tv, bob, remote, tmp_path):
    for vault in (tv, bob):
        (folder := tmp_path / f"of-{vault.author}").mkdir()
        (folder / f"{vault.author}.txt").write_text(f"by {vault.author}")
        vault.ingest("stories", folder, mode="append")
        vault.push(remote)
    tv.pull()
    found = cells(tv, "stories")
    assert (
        found["text"] == [Path(each).read_text() for each in found["artifact_name"]] == ["by alice", "by bob"]
    )
    assert tv.explain("stories", "bob.txt", "text").author == "bob" and tv.verify() == bob.verify() == []


def test_where_both_paid_for_one_call_the_first_pushed_holds(tv, bob, calls, remote, monkeypatch):
    add(tv, {1: "one"})
    module(tv, "import os\ndef label(text):\n    return note(text) + os.environ['TABLEVAULT_TEST_WORD']")
    tv.push(remote)
    bob.pull(remote)
    for vault in (bob, tv):  # so the later call is pushed first, and the two tables have different ids
        monkeypatch.setenv("TABLEVAULT_TEST_WORD", f" {vault.author}")
        label(vault)
    exchange(tv, bob)
    calls.take()
    for vault in (tv, bob):
        vault.rebuild_catalog()
        vault.refresh()
        assert column(vault, "labels", "label") == {1: "one alice"}
    monkeypatch.setenv("TABLEVAULT_TEST_WORD", " forced")
    bob.execute_instance("labels", force_execute=True)
    exchange(tv, bob)
    tv.execute_instance("labels")
    assert column(tv, "labels", "label") == {1: "one forced"} and calls.take() == ["one"]


def test_of_different_builders_under_one_version_the_first_pushed_holds(tv, bob, near):
    label(tv, prompt="a <<docs.text[self.key]>>")
    other = bob.get_process(label(bob, prompt="b <<docs.text[self.key]>>")).instance_id
    exchange(tv, bob)
    for vault in (tv, bob):
        assert column(vault, "labels", "label")[1] == "A ONE"
        assert f"The other is {other}" in vault.status()["reason"][1]
    assert bob.get_process(label(bob, prompt="b <<docs.text[self.key]>>")).computed == 0
    assert not bob.status()["conflicts"].any()


def test_modules_names_and_current_versions_follow_the_side_that_changed(tv, bob, near):
    module(tv, "X = 1", "hers")
    module(tv, f"{CODE}\n# alice")
    module(bob, f"{CODE}\n# bob")
    tv.promote("labels", "base")
    tv.rename_table("docs", "papers")
    tv.push()
    summary = said(bob, bob.pull())
    assert "it changed the modules hers, which" in summary and "both sides changed the module work" in summary
    assert "# bob" in bob.get_code_modules()["work"] and bob.get_tables() == ["labels", "papers"]
    tv.delete_code_module("hers")
    exchange(tv, bob)
    assert shared_state(tv) == shared_state(bob) and list(bob.get_code_modules()) == ["work"]
    assert bob.status()["current"][0] == "base" and bob.verify() == []


def test_a_module_that_loses_is_kept_on_both_sides(tv, bob, near):
    for vault in (tv, bob):
        module(vault, f"# by {vault.author}", "notes")
    tv.push()
    kept = said(bob, bob.push()).partition("The other is kept as ")[2].split()[0].rstrip(";")
    tv.pull()
    assert "# by alice" in Path(kept).read_text() and "# by bob" in tv.get_code_modules()["notes"]
    assert ["# by alice" in each.read_text() for each in tv.path.glob("metadata/archive/code/notes*")] == [
        True
    ]


def test_a_pull_does_not_bring_a_module_that_differs_only_in_case(tv, bob, near):
    module(tv, "# by alice", "Util")
    module(bob, "# by bob", "util")
    tv.push()
    with pytest.raises(ArgumentError, match='differs only in case from "util"'):
        bob.pull()
    assert bob.get_code_modules()["util"].endswith("# by bob")
    bob.delete_code_module("util")
    bob.pull()
    assert bob.get_code_modules()["Util"].endswith("# by alice")


def test_of_two_edited_functions_the_first_pushed_holds(tv, bob, near):
    def build(vault, word):
        def answer(text):
            return word

        vault.build("words", rows="docs", columns={"word": call(answer, text="<<docs.text[self.key]>>")})

    build(tv, "first")
    exchange(tv, bob)
    build(tv, "hers")
    build(bob, "his")
    exchange(tv, bob)
    for vault in (tv, bob):
        assert (vault.refresh(), column(vault, "words", "word")) == ([], {1: "hers", 2: "hers"})


def test_renames_are_taken_in_an_order_that_frees_each_name_and_never_dropped(tv, bob, near):
    for name in "abc":
        add(tv, {1: name}, table=name)
    exchange(tv, bob)
    for old, new in ("cd", "bc", "ab"):
        tv.rename_table(old, new)
    tv.push()
    add(bob, {1: "his"}, table="d")
    with pytest.raises(ArgumentError, match=r'renamed ".*" there, and this vault has another table'):
        bob.push()
    bob.rename_table("d", "e")
    exchange(bob, tv)
    assert [column(bob, name, "text")[1] for name in "bcde"] == ["a", "b", "c", "his"]
    assert shared_state(tv) == shared_state(bob) and bob.verify() == []


def test_a_pulled_deletion_leaves_a_draft_and_its_previewed_calls(tv, bob, near, calls):
    label(bob, prompt="new <<docs.text[self.key]>>", execute=False)
    bob.preview("labels", rows=1)
    tv.delete_table("labels")
    tv.push()
    assert "stays for its draft" in said(bob, bob.pull())
    bob.execute_instance("labels")
    exchange(bob, tv)
    assert sorted(calls.take()) == ["new one", "new two"] and shared_state(tv) == shared_state(bob)


def test_pulling_only_calls_changes_no_table(tv, bob, carol, near, remote):
    tv.delete_table("labels")
    tv.push()
    bob.pull(only="calls")
    assert column(bob, "labels", "label") == {1: "ONE", 2: "TWO"}
    add(carol, {1: "her own"})
    tv.forget("docs", [1])
    tv.push()
    with pytest.raises(ArgumentError, match='forgotten the keys of 1 row that your own "docs" has'):
        carol.pull(remote, only="calls")
    assert column(carol, "docs", "text") == {1: "her own"}
    assert 'erased 1 row of "docs", as alice did' in said(bob, bob.pull())
    assert bob.get_tables() == ["docs"]


def test_a_new_remote_is_announced_and_a_missing_default_is_not_made_again(tv, calls, remote):
    start(tv)
    assert "that remote is new" in said(tv, tv.push(remote))
    assert "is new" not in said(tv, tv.push(remote))
    Path(remote).rename(f"{remote}-moved")
    with pytest.raises(NotFoundError, match="there is no remote at"):
        tv.push()
    assert not Path(remote).exists()


def test_a_delete_reaches_the_remote_and_the_others(tv, bob, carol, near, remote):
    add(tv, {9: "swordfish"}, table="secret")
    exchange(tv, bob)
    tv.delete_table("secret")
    add(tv, {9: "public"}, table="secret")
    assert "freed" in said(tv, tv.push())
    for vault in (bob, carol):
        vault.pull(remote)
        assert traces(vault.path, "swordfish") == {} and shared_state(vault) == shared_state(tv)
        assert vault.verify() == []


def test_a_delete_takes_no_work_that_its_author_had_not_seen(tv, bob, calls, near):
    tv.delete_table("labels")
    tv.push()
    bob.correct("labels", 1, "label", "mine")
    assert "stays for its instances that are not pushed" in said(bob, bob.push())
    tv.pull()
    assert shared_state(tv) == shared_state(bob) and column(tv, "labels", "label") == {1: "mine", 2: "TWO"}
    assert tv.explain("labels", 2, "label").call.cost == 0.25 and tv.verify() == []
    assert tv.get_process(tv.execute_instance("labels")).computed == 0


def test_forget_reaches_the_remote_and_a_vault_that_missed_it_cannot_push_the_rows_back(
    tv, bob, carol, calls, anywhere, tmp_path
):
    start(tv, {"ada@example.org": "swordfish", "grace@example.org": "fine"})
    tv.push(anywhere)
    bob.pull(anywhere)
    carol.pull(anywhere, only="calls")
    label(bob, "more", prompt="again <<docs.text[self.key]>>")
    bob.correct("labels", "ada@example.org", "label", "swordfish too")
    tv.forget("docs", ["ada@example.org"])
    exchange(tv, bob)
    carol.pull(anywhere, only="calls")
    add(bob, {"ada@example.org": "swordfish"})
    with local_copy(f"{anywhere}/") if "://" in anywhere else nullcontext(Path(anywhere)) as copy:
        unpack(copy, unpacked := tmp_path / "unpacked")
    for folder in (tv.path, bob.path, carol.path, unpacked):
        assert traces(folder, "swordfish", "SWORDFISH", "ada@") == {}
    assert traces(unpacked, "AGAIN FINE") and column(tv, "more", "label") == {
        "grace@example.org": "AGAIN FINE"
    }
    calls.take()
    assert (tv.refresh(), calls.take(), tv.verify(), bob.verify()) == ([], [], [], [])


def test_an_auditor_gets_one_table_and_what_it_rests_on_and_nothing_else(tv, bob, calls, anywhere):
    start(tv)
    add(tv, {7: "one", 8: "swordfish"}, table="salaries")
    shared = {"kept": call("work.label", text="<<salaries.text[self.key]>>").options(cache="shared")}
    tv.build("payroll", rows="salaries", columns=shared)
    module(tv, "X = 'swordfish'", "private")
    tv.build(
        "labels",
        rows="docs",
        columns={"label": call("work.label", text="<<docs.text[self.key]>>").options(cache="shared")},
    )
    assert " of docs, labels, with the modules work " in said(tv, tv.push(anywhere, tables=["labels"]))
    bob.pull(anywhere)
    assert bob.get_tables() == ["docs", "labels"] and bob.verify() == [] and stale(bob) == []
    assert bob.explain("labels", 1, "label").call.arguments == {"text": "one"}
    assert traces(bob.path, "swordfish", "SWORDFISH", "salaries", "payroll") == {}
    assert "nothing new" in said(tv, tv.push(anywhere, tables="labels"))
    with pytest.raises(ArgumentError, match="no default remote"):
        tv.push()


def test_a_pull_of_some_tables_leaves_the_rest_for_later(tv, bob, remote, calls):
    start(tv)
    add(tv, {1: "x"}, table="other")
    tv.push(remote)
    with pytest.raises(NotFoundError, match=r'no table "lables". Did you mean "labels"'):
        bob.pull(remote, tables="lables")
    bob.pull(remote, tables="labels")
    assert bob.get_tables() == ["docs", "labels"] and stale(bob) == []
    bob.pull(remote)
    assert shared_state(bob) == shared_state(tv)


def test_another_vaults_folder_can_be_pulled_from_and_is_left_as_it_is(tv, bob, calls):
    start(tv)
    bob.pull(tv.path)
    add(tv, {3: "three"})
    add(bob, {4: "four"})
    before = tv.get_log()
    bob.pull(tv.path)
    assert list(column(bob, "docs", "text")) == [1, 2, 3, 4] and tv.get_log().equals(before)
    assert "nothing new" in said(bob, bob.pull(tv.path))
    with pytest.raises(ArgumentError, match="is a vault"):
        bob.push(tv.path)
    with pytest.raises(ArgumentError, match="no default remote"):
        bob.pull()


def test_a_paused_run_stays_local_and_blocks_only_a_pull_that_would_move_its_inputs(tv, bob, calls, near):
    module(bob, "def fail(text):\n    raise ValueError(text)", "broken")
    add(bob, {4: "four"})
    with pytest.raises(ExecutionError):
        bob.build(
            "bad",
            rows="docs",
            columns={"x": call("broken.fail", text="<<docs.text[self.key]>>")},
            on_error="pause",
        )
    label(tv, "more")
    exchange(tv)
    bob.pull()
    add(tv, {3: "three"})
    tv.push()
    with pytest.raises(LockError, match="paused"):
        bob.pull()
    bob.stop_process(*bob.get_active_processes())
    exchange(bob, tv)
    assert list(column(tv, "docs", "text")) == [1, 2, 3, 4] and not tv.get_active_processes()
