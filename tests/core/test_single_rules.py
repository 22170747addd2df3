"""Rules that several features share give the same answer in each, and no message's text steers anything."""

import math
import shutil

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cells, column, draft, execute, index_of, module, write, write_docs

from tablevault import BudgetError, ExecutionError, TableReferenceError, TableVault, call
from tablevault.store import earlier_releases
from tablevault.store.notes import Note, NoteKind
from tablevault.values.column import Column
from tablevault.values.equality import differing_cells, same_cell
from tablevault.values.plain import Artifact, FailureKind
from tablevault.values.wording import one_line
from tablevault.writes.build.recipes import builder_text

TEXT = "<<docs.text[self.key]>>"
KINDS = [
    st.sampled_from([0, 1, 2**70]),
    st.sampled_from([0.0, -0.0, 1.0, math.nan]),
    st.sampled_from(["1", "", "a"]),
    st.booleans(),
    st.lists(st.sampled_from([1.0, math.nan, None]), max_size=2),
    st.fixed_dictionaries({"a": st.sampled_from([1, 2, None])}),
    st.builds(Artifact, st.sampled_from(["a", "b"]), st.sampled_from(["x", "y"])),
]
CELLS = st.sampled_from([*KINDS, st.one_of(KINDS[:-1])]).flatmap(
    lambda kind: st.lists(kind | st.none(), min_size=4, max_size=4)
)


@given(CELLS, CELLS)
def test_cells_differ_in_bulk_just_where_they_do_one_by_one(old, new):
    expected = [not same_cell(a, b) for a, b in zip(old, new, strict=True)]
    assert differing_cells(Column.of(old), Column.of(new)).tolist() == expected


def test_a_renamed_artifact_is_the_same_cell_in_a_write_a_score_and_a_diff(tv, tmp_path):
    def save(text, folder):
        with open(f"{folder}/{text[-1]}.txt", "w") as file:
            file.write(text)
        return f"{text[-1]}.txt"

    write_docs(tv, 2)
    recipe = call(save, text=TEXT, folder="~artifact_folder~").options(dtypes={"file": "artifact_string"})
    tv.build("files", rows="docs", columns={"file": recipe})
    frame = tv.get_dataframe("files")
    frame.loc[1, "file"] = str(shutil.copy(frame["file"][1], tmp_path / "renamed.txt"))
    write(tv, "files", frame)
    assert tv.get_marks("files").empty and tv.diff("files").empty
    tv.correct("files", 1, "file", frame["file"][1])
    assert tv.diff("files")["change"].tolist() == ["renamed"]
    assert tv.score("files").agreed == 1


@pytest.mark.parametrize("name", ["com1", "LPT9", "nul", "gen_x"])
@pytest.mark.parametrize("at_once", [True, False])
def test_any_column_name_builds_with_and_without_a_draft(tv, name, at_once):
    write_docs(tv, 1)
    tv.build("made", rows="docs", columns={name: call(len, obj=TEXT)}, execute=at_once)
    tv.execute_instance("made")
    assert cells(tv, "made")[name] == [6]


@pytest.mark.parametrize("name", ["elapsed", "plain"])
@pytest.mark.parametrize("before", [None, "<<self.out[index::0:self.index]>>"])
def test_a_null_prompt_is_noted_by_any_builder_and_again_when_its_column_is_reused(tv, name, before):
    write_docs(tv, {1: "a", 2: None})
    module(tv, "def ask(prompt, before): return prompt")
    draft(tv, "made", **{name: column("out", "ask", {"prompt": f"Say {TEXT}", "before": before})})
    for _ in range(2):
        (note,) = tv.get_process(tv.execute_instance("made")).notes
        assert note == f"{name}: 1 of 2 rows had a null in their prompt, written as nothing"
    assert tv.status().set_index("table")["reason"]["made"] == ""


def test_a_preview_that_halts_does_not_offer_to_resume(tv):
    write_docs(tv, 3)
    module(tv, "import tablevault\ndef boom(text): 1 / 0\ndef pay(text): tablevault.report_usage(1)")
    draft(tv, "made", out=column("out", "boom"))
    with pytest.raises(ExecutionError, match="ZeroDivisionError") as failed:
        tv.preview("made", on_error="pause")
    draft(tv, "made", out=column("out", "pay"))
    with pytest.raises(BudgetError, match="is reached") as capped:
        tv.preview("made", max_cost=1)
    assert "resume" not in f"{failed.value} {capped.value}" and not tv.get_active_processes()


def test_an_error_that_reads_like_one_of_ours_is_still_an_error(tv):
    write_docs(tv, 2)
    module(tv, "def boom(text): raise ValueError('not made yet')\ndef same(text): return text")
    execute(tv, "broken", {"on_error": "continue"}, out=column("out", "boom"))
    reader = column("out", "same", {"text": "<<broken.out[self.key]>>"})
    draft(tv, "reader", out=reader)
    (builder,) = tv.plan("reader").builders
    assert builder.calls == 0 and "2 will fail" in builder.reason


def test_a_comment_does_not_put_off_the_check_of_a_workflow(tv, tmp_path, calls):
    write_docs(tv, 1)
    files = {
        "work.py": "from support import note\n# not current_vault\ndef same(text): return note(text)",
        "a/index.yaml": builder_text(index_of()),
        "a/out.yaml": builder_text(column("out", "same")),
        "b/index.yaml": builder_text(index_of("a")),
        "b/out.yaml": builder_text(column("out", "same", {"text": "<<missing.text[self.key]>>"})),
    }
    for name, text in files.items():
        (path := tmp_path / "flow" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    with pytest.raises(TableReferenceError, match="missing"):
        tv.run(tmp_path / "flow")
    assert calls.take() == []


def test_only_a_vault_is_taken_for_one(tv, tmp_path):
    flow, docs = tmp_path / "flow", tmp_path / "docs"
    (flow / "made" / "metadata").mkdir(parents=True)
    (flow / "made" / "index.yaml").write_text(builder_text(index_of()))
    (TableVault(docs / "inner", "bob").path / "metadata" / "catalog.sqlite").unlink()
    (docs / "a.txt").write_text("a")
    write_docs(tv, 1)
    tv.run(flow)
    tv.ingest("files", docs)
    assert cells(tv, "made") == {"id": [0]} and cells(tv, "files")["file_name"] == ["a.txt"]


def test_a_tree_is_escaped_as_the_command_line_is(tv):
    name = "a\x1b[2J\u202e\u200f\u00a0b"
    write(tv, "docs", pd.DataFrame({name: [1]}))
    assert one_line(name) == "a\\x1b[2J\\u202e\\u200f\u00a0b"
    assert one_line(name) in repr(tv.lineage("docs"))


def test_the_first_releases_text_is_given_its_kind():
    inherited = 'it reads the failed cell "a" of "t", row 1: '
    causes = ["not made yet", "ValueError: not made yet", f"{inherited}boom", f"{inherited}not made yet"]
    kinds = [FailureKind.NOT_MADE, FailureKind.ERROR, FailureKind.INHERITED, FailureKind.WAITING]
    assert [earlier_releases.failure_kind(cause) for cause in causes] == kinds
    notes = {
        "elapsed: 1 of 2 rows had a null in their prompt, written as nothing": NoteKind.CELLS,
        "label: 1,200 corrections lapsed, as a judged cell changed": NoteKind.LAPSED,
        "changes by hand belonged to base_1 only: 1 row added": NoteKind.RUN,
    }
    for text, kind in notes.items():
        parsed: Note = earlier_releases.note(text)
        assert (parsed.kind, str(parsed)) == (kind, text)
