import shutil
import sys

import pytest
from support import cells, column, index_of

from tablevault import ArgumentError, BuilderError, TableVault, TableVaultError
from tablevault.writes.build.recipes import builder_text

CODE = "from support import note\ndef shout(text):\n    return note(text).upper()\n"
FROM_CSV = index_of(
    changed_columns=["id", "text"],
    python_function="create_data_table_from_csv",
    arguments={"csv_file_path": "data/docs.csv"},
)


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content if isinstance(content, str) else builder_text(content))


@pytest.fixture
def flow(tmp_path, calls):
    """`answers` sorts before its source `docs`, and other files of a repository lie around."""
    files = {
        "work.py": CODE,
        "data/docs.csv": "id,text\n1,one\n2,two\n",
        "docs/index.yaml": FROM_CSV,
        "answers/index.yaml": index_of(),
        "answers/loud.yml": column("loud", "shout"),
        "README.md": "# A workflow",
        "config/settings.yaml": "colour: red\n",
        ".github/ci.yaml": "on: push\n",
    }
    put(tmp_path / "flow", files)
    return tmp_path / "flow"


def run(tv, flow, **options):
    return [tv.get_process(each).table for each in tv.run(flow, **options)]


def test_run_executes_upstream_first_and_then_has_nothing_to_do(tv, flow, calls):
    assert run(tv, flow) == ["docs", "answers"]
    assert cells(tv, "answers") == {"id": [1, 2], "loud": ["ONE", "TWO"]}
    assert (run(tv, flow), len(calls.all())) == ([], 2)
    assert not (flow / "__pycache__").exists()


def test_run_follows_edits_to_data_code_and_builders(tv, flow, calls):
    run(tv, flow)
    calls.take()
    put(flow, {"data/docs.csv": "id,text\n1,one\n2,two\n3,three\n"})
    assert (run(tv, flow), calls.take()) == (["docs", "answers"], ["three"])
    put(flow, {"work.py": CODE + "# a comment\n"})
    assert (run(tv, flow), calls.take()) == ([], [])
    put(flow, {"work.py": CODE.replace("upper", "title")})
    assert (run(tv, flow), len(calls.take())) == (["answers"], 3)
    put(flow, {"work.py": CODE})
    assert (run(tv, flow), calls.take()) == (["answers"], [])
    (flow / "answers/loud.yml").unlink()
    assert (run(tv, flow), list(cells(tv, "answers"))) == (["answers"], ["id"])


def test_refresh_finds_the_workflows_files_from_any_folder(tv, flow, monkeypatch):
    monkeypatch.chdir(flow.parent)
    run(tv, "flow")
    monkeypatch.chdir(tv.path)
    put(flow, {"data/docs.csv": "id,text\n1,uno\n"})
    tv.refresh()
    assert cells(tv, "answers")["loud"] == ["UNO"]


def test_a_checkout_that_holds_its_vault_can_move(flow, tmp_path, calls):
    run(TableVault(flow / "vault"), flow)
    moved = shutil.move(flow, tmp_path / "moved")
    tv = TableVault(moved / "vault")
    assert (run(tv, moved), len(calls.all())) == (["docs"], 2)  # it records its file's new path
    put(moved, {"data/docs.csv": "id,text\n1,uno\n"})
    assert tv.status().set_index("table").loc["docs", "stale"]


def test_run_makes_the_version_that_it_is_given(tv, flow):
    run(tv, flow, version="trial")
    assert tv.status()["version"].tolist() == ["trial", "trial"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"answers/loud.yml": "builder_type: [\n"}, r"loud\.ya?ml, line"),
        ({"work.py": "def shout(:\n"}, r"work\.py, line 1"),
        ({"docs/back.yaml": column("back", "shout", {"text": "<<answers.loud[index]>>"})}, "cycle"),
        ({"answers/loud.yml": column("loud", "shout", {"text": "<<docs.text[>>"})}, r"loud\.ya?ml, line"),
        ({"answers/loud.yml": column("loud", "shuot")}, 'Did you mean "shout"'),
        (
            {"answers/loud.yml": column("loud", "shout", {"text": "<<docs.txt[self.key]>>"})},
            'no column "txt"',
        ),
        ({"answers/loud.yml": column("loud", "shout", {"text": "<<dosc.text[self.key]>>"})}, '"dosc"'),
        ({"answers/loud.yml": column("loud", "shout", retrys=2)}, 'no field "retrys"'),
        (
            {"short.yaml": "rows: docs\nx: {python_function: shuot, code_module: work}"},
            r"^short\.yaml: .*shuot",
        ),
        ({"short.yaml": "rows: docs\ncheck: [id > 0]\nx: '{text}'"}, 'Did you mean "checks"'),
        ({"bad name/index.yaml": index_of()}, "bad name"),
        pytest.param(
            {"Answers/index.yaml": index_of()},
            "one table",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the two folders would be one"),
        ),
    ],
)
def test_a_broken_workflow_is_refused_before_anything_is_written(tv, flow, files, message):
    put(flow, files)
    with pytest.raises(TableVaultError, match=message):
        tv.run(flow)
    assert (tv.get_tables(), tv.get_code_modules()) == ([], {})


def test_tables_before_a_call_that_does_not_fit_stay_committed(tv, flow):
    put(flow, {"answers/loud.yml": column("loud", "shout", {"txt": "<<docs.text[self.key]>>"})})
    with pytest.raises(BuilderError, match="txt"):
        tv.run(flow)
    assert tv.get_tables() == ["docs"]


def test_removing_a_column_that_a_later_table_reads_changes_nothing(tv, flow):
    run(tv, flow)
    put(flow, {"docs/index.yaml": {**FROM_CSV, "changed_columns": ["id"]}})
    with pytest.raises(TableVaultError, match='no column "text"'):
        tv.run(flow)
    assert list(cells(tv, "docs")) == ["id", "text"]


@pytest.mark.parametrize(
    "files",
    [
        {"docs/index.yaml": {**FROM_CSV, "changed_columns": "*"}},
        {"answers/loud.yml": column("loud", "shout", nthreads="<<docs.id[text::two]>>")},
        {"answers/loud.yml": column("loud", "shout", nthreads="<<docs.id[index::1]>>")},
        {"answers/loud.yml": column("loud", "shout", dependencies=["_tables"])},
        {
            "answers/more.yaml": column(
                "more", "shout", {"text": "<<docs.text[id::1]>> ~author~ <<self.id[index]>>"}
            )
        },
    ],
)
def test_what_only_an_earlier_tables_rows_can_tell_is_not_refused(tv, flow, files):
    put(flow, files)
    assert run(tv, flow) == ["docs", "answers"]
    assert cells(tv, "answers")["loud"] == ["ONE", "TWO"]


def test_a_folder_that_is_no_workflow_is_refused(tv, flow):
    with pytest.raises(ArgumentError, match="not a workflow folder"):
        tv.run(flow / "data")
    with pytest.raises(ArgumentError, match="no workflow folder"):
        tv.run(flow / "missing")
