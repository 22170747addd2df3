import json
import os
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from ruamel.yaml import YAML
from support import cells, column, draft, execute, module, write, write_docs

from tablevault import (
    ArgumentError,
    ArtifactError,
    BuilderError,
    ExecutionError,
    FormatError,
    NotFoundError,
    ProcessError,
    TableReferenceError,
    TableVault,
)
from tablevault.store import system
from tablevault.store.records import FORMAT


@pytest.fixture
def built(tv):
    write_docs(tv, 2)
    module(tv, "def f(text):\n    return text.upper()")
    execute(tv, "out", v=column("v", "f"))
    return tv.get_table_instances("out")[0]


def log(tv):
    return [json.loads(line) for line in (tv.path / "metadata/operations.jsonl").read_text().splitlines()]


def test_only_a_missing_or_empty_folder_becomes_a_vault(tmp_path):
    with pytest.raises(NotFoundError):
        TableVault(tmp_path / "new", "a", create=False)
    assert not (tmp_path / "new").exists()
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FormatError, match="is not a vault"):
            TableVault(path, "a")
    assert os.listdir(tmp_path) == ["notes.txt"]
    TableVault(tmp_path / "new", "a", description="why")
    assert TableVault(tmp_path / "new", "b", create=False).get_descriptions()["description"] == "why"


def test_a_newer_format_is_refused_by_name(tv):
    path = tv.path / "description.yaml"
    path.write_text(newer := path.read_text().replace(f"format: {FORMAT}", f"format: {FORMAT + 1}"))
    named = f"in format {FORMAT + 1}, but this release reads up to format {FORMAT}; upgrade TableVault"
    with pytest.raises(FormatError, match=named):
        TableVault(tv.path)
    assert path.read_text() == newer


def test_the_author_comes_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TABLEVAULT_AUTHOR", "robot")
    tv = TableVault(tmp_path / "v")
    assert tv.get_process(tv.create_table("t")).author == "robot"


def test_an_instance_is_readable_without_tablevault(tv, built):
    folder = tv.path / "tables/out" / built
    parts = [pq.read_table(path).to_pydict() for path in sorted((folder / "data").glob("*.parquet"))]
    assert parts == [{"id": [0, 1]}, {"v": ["TEXT 0", "TEXT 1"]}]
    about = YAML(typ="safe").load(folder / "description.yaml")
    assert about == tv.get_descriptions("out", built)
    assert (about["author"], about["primary_key"], about["status"]) == ("alice", ["id"], "complete")
    assert "upper" in (folder / "code/work.py").read_text()
    assert not (tv.path / "tables/out/draft-base").exists()
    assert "v.yaml" in tv.get_file_tree("out")


def test_an_instances_files_are_read_only(tv, built, tmp_path):
    (tmp_path / "probe").touch(0o444)
    if os.name == "nt" and not system._delete_read_only(tmp_path / "probe"):
        pytest.skip("Wine and old Windows remove a read-only file's link only by making the file writable")
    folder = tv.path / "tables/out" / built
    assert not any(path.stat().st_mode & 0o222 for path in folder.rglob("*") if path.is_file())


def test_reading_never_runs_the_vaults_code(tv, calls):
    write_docs(tv, 2)
    module(tv, "note('imported')\ndef f(text):\n    return text")
    execute(tv, "out", v=column("v", "f"))
    assert calls.take() == ["imported"]
    again = TableVault(tv.path, "bob")
    assert not again.status()["stale"].any() and again.verify() == [] and len(again.get_dataframe("out")) == 2
    assert calls.take() == []


def test_unchanged_columns_are_stored_once(tv):
    for text in ("a", "b"):
        write(tv, "t", {"same": range(100), "other": [text] * 100})
    first, second = (
        [path.stat().st_ino for path in sorted((tv.path / "tables/t" / each / "data").iterdir())]
        for each in tv.get_table_instances("t")
    )
    assert first[0] == second[0] and first[1] != second[1]


def test_readers_get_the_last_instance_of_the_first_version(tv):
    for version, number in [("first", 1), ("short", 2), (None, 3), ("short", 4)]:
        write(tv, "t", {"n": [number]}, version=version)
    assert cells(tv, "t") == {"n": [3]} and cells(tv, "t", version="short") == {"n": [4]}
    ids = tv.get_table_instances("t", "first")
    assert [tv.get_dataframe("t", each).attrs["instance_id"] for each in ids] == ids
    tv.delete_instance("t", ids[1])
    assert cells(tv, "t") == {"n": [1]}


@pytest.mark.parametrize(
    ("rows", "expected"), [(2, [0, 1]), (9, [0, 1, 2]), (slice(1, None), [1, 2]), ([2, 0], [2, 0]), (0, [])]
)
def test_rows_and_columns_can_be_chosen(tv, rows, expected):
    write_docs(tv, 3)
    assert (
        cells(tv, "docs", columns=["id"], rows=rows)
        == tv.get_arrow("docs", columns="id", rows=rows).to_pydict()
        == {"id": expected}
    )


@pytest.mark.parametrize("name", ["", "_meta", "a b", "../x", "a/b", "self", "é", "x" * 101, "NUL", None])
def test_illegal_table_names_are_refused_and_logged(tv, name):
    with pytest.raises(ArgumentError, match="not a legal table name"):
        tv.create_table(name)
    assert tv.get_tables() == os.listdir(tv.path / "tables") == []
    assert (log(tv)[-1]["event"], log(tv)[-1]["author"]) == ("failed", "alice")


def test_other_names_cannot_leave_their_folders(tv):
    tv.create_table("t")
    tv.create_instance("t")
    for write_badly in (
        lambda: tv.create_instance("t", "../v"),
        lambda: tv.create_builder_file("t", "../b"),
        lambda: tv.create_code_module("../m"),
        lambda: tv.create_code_module("my-module"),
        lambda: tv.create_table("u", process_id="../p"),
    ):
        with pytest.raises(ArgumentError, match="not a legal"):
            write_badly()


def test_lookup_ignores_case_and_takes_dash_for_underscore(tv):
    write(tv, "My-Table", {"n": [1]})
    assert cells(tv, "my_table") == {"n": [1]}
    with pytest.raises(ArgumentError, match="exists already"):
        tv.create_table("MY_TABLE")


def test_an_old_name_is_an_alias_until_a_new_table_takes_it(tv, built):
    tv.rename_table("docs", "texts")
    tv.execute_instance("out")
    assert tv.get_tables() == ["out", "texts"] and cells(tv, "docs") == cells(tv, "texts")
    with pytest.raises(ArgumentError, match="exists already"):
        tv.rename_table("texts", "out")
    write_docs(tv, {5: "new"})
    tv.execute_instance("out")
    assert cells(tv, "out") == {"id": [5], "v": ["NEW"]} and tv.verify() == []


def test_a_draft_can_start_from_any_instance_even_a_deleted_one(tv, built):
    builders = tv.get_builders("out")
    tv.create_instance("out", "again", copy=True)
    tv.create_table("other")
    tv.create_instance("other", origin_table="out", origin_id=built)
    assert tv.get_builders("out", version="again") == tv.get_builders("other") == builders
    tv.delete_table("out")
    tv.create_table("out")
    tv.create_instance("out", origin_id=built)
    tv.execute_instance("out")
    assert cells(tv, "out")["v"] == ["TEXT 0", "TEXT 1"]


def test_deleting_an_instance_archives_its_metadata(tv, built):
    tv.delete_instance("out", built)
    (folder,) = (tv.path / "metadata/archive").glob(f"*/{built}")
    assert {path.name for path in folder.iterdir()} == {"description.yaml", "builders", "code", "calls"}
    assert tv.get_descriptions("out", built)["lineage"]
    with pytest.raises(NotFoundError, match="was deleted"):
        tv.get_dataframe("out", built)


def test_a_replaced_draft_and_deleted_files_go_to_the_archive(tv):
    draft(tv, "t", first="a: replaced")
    draft(tv, "t", second="a: deleted")
    tv.create_code_module("m", text="gone = True")
    tv.delete_builder_file("t", "second")
    tv.delete_code_module("m")
    assert list(tv.get_builders("t")) == ["index"] and tv.get_code_modules() == {}
    archived = "".join(path.read_text() for path in (tv.path / "metadata/archive").rglob("*.*"))
    assert all(text in archived for text in ("a: replaced", "a: deleted", "gone = True"))
    with pytest.raises(NotFoundError, match=r'no builder "indx"\. Did you mean "index"'):
        tv.delete_builder_file("t", "indx")


def test_builders_and_modules_come_from_files_and_folders(tv, tmp_path):
    (tmp_path / "in").mkdir()
    for name, text in {
        "a.yaml": "x: 1",
        "b.yml": "x: 2",
        "m.py": "import n",
        "n.py": "",
        "no.txt": "",
    }.items():
        (tmp_path / "in" / name).write_text(text)
    tv.create_table("t")
    tv.create_instance("t")
    tv.create_builder_file("t", source=tmp_path / "in")
    tv.create_builder_file("t", "c", source=tmp_path / "in/a.yaml")
    tv.create_code_module(source=tmp_path / "in")
    assert tv.get_builders("t") == {"a": "x: 1", "b": "x: 2", "c": "x: 1"}
    with pytest.raises(BuilderError, match=r"code/m\.py, line 2"):
        tv.create_code_module("m", text="x = 1\ndef")
    assert tv.get_code_modules() == {"m": "import n", "n": ""}


def test_single_active_keeps_only_the_newest_referenceable(tv):
    tv.create_table("t", single_active=True)
    write(tv, "t", {"n": [1]}, version="a")
    write(tv, "t", {"n": [2]}, version="b")
    old = tv.get_table_instances("t")[0]
    for selector in (old, "a"):
        with pytest.raises(TableReferenceError, match="active"):
            tv.resolve(f"<<t({selector})>>")
    assert cells(tv, "t", instance_id=old) == {"n": [1]}


def test_side_effects_retire_earlier_instances_even_if_the_execution_fails(tv):
    write_docs(tv, 1)
    tv.create_table("out", has_side_effects=True)
    module(tv, "def f(text):\n    return text\ndef bad(text):\n    raise OSError")
    execute(tv, "out", v=column("v", "f"))
    with pytest.raises(ExecutionError):
        execute(tv, "out", v=column("v", "bad"))
    with pytest.raises(TableReferenceError, match="no active instance"):
        tv.resolve("<<out>>")
    with pytest.raises(ArgumentError, match="side effects"):
        tv.preview("out")


def test_write_instance_needs_an_external_draft_and_a_sound_key(tv):
    frame = pd.DataFrame({"id": [1, 1]})
    tv.create_table("t")
    with pytest.raises(NotFoundError, match="external=True"):
        tv.write_instance(frame, "t")
    tv.create_instance("t")
    with pytest.raises(ArgumentError, match="external=True"):
        tv.write_instance(frame, "t")
    write(tv, "t", {"id": [1, 2]}, "id")
    with pytest.raises(ArgumentError, match="duplicate primary key 1"):
        write(tv, "t", frame)
    with pytest.raises(ArgumentError, match="takes write_instance"):
        tv.execute_instance("t")


def test_written_artifacts_are_copied_in_and_dependencies_are_lineage(tv, tmp_path):
    write_docs(tv, 1)
    (original := tmp_path / "a.txt").write_text("first")
    options = {"dtypes": {"file": "artifact_string"}, "dependencies": ["docs"]}
    write(tv, "t", {"file": [str(original), None]}, **options)
    original.write_text("edited")
    stored = Path(cells(tv, "t")["file"][0])
    assert stored.read_text() == "first" and tv.verify() == []
    assert [
        edge["table"] for edge in tv.get_descriptions("t", tv.get_table_instances("t")[0])["lineage"]
    ] == ["docs"]
    with pytest.raises(ArtifactError, match='column "file", row 0'):
        write(tv, "t", {"file": [str(tmp_path / "absent")]}, **options)
    stored.chmod(0o644)
    stored.write_text("damaged")
    assert any("artifacts/a.txt: is damaged" in problem for problem in tv.verify())


def test_a_finished_process_id_cannot_be_used_again(tv):
    process_id = tv.generate_process_id()
    assert tv.create_table("a", process_id=process_id) == process_id
    with pytest.raises(ProcessError, match="succeeded already"):
        tv.create_table("b", process_id=process_id)
    assert tv.get_tables() == ["a"]


def test_a_long_column_has_the_checksum_of_its_whole_file(tv):
    write(tv, "t", {"text": [f"{number:x}" * 9 for number in range(300_000)]})
    assert tv.verify() == []
    assert cells(tv, "t", rows=[299_999]) == {"text": ["493df" * 9]}
