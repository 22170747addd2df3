"""A project that is copied or cloned with its vault follows its own files."""

import gc
import shutil
import subprocess

import pytest
from support import cells, index_of

from tablevault import TableVault
from tablevault.writes.build.recipes import builder_text
from tablevault.writes.running import execution


def project(root, kind):
    (root / "data").mkdir(parents=True)
    (root / "data" / "rows.csv").write_text("id,text\n1,first\n")
    tv = TableVault(root / "vault", "alice")
    if kind == "workflow":
        (root / "flow" / "rows").mkdir(parents=True)
        fields = {"python_function": "create_data_table_from_file", "arguments": {"path": "../data/rows.csv"}}
        (root / "flow/rows/index.yaml").write_text(builder_text(index_of(changed_columns=["*"], **fields)))
        tv.run(root / "flow")
    else:
        tv.ingest("rows", root / "data" / ("rows.csv" if kind == "file" else ""))
    return tv


@pytest.mark.parametrize("kind", ["file", "folder", "workflow"])
@pytest.mark.parametrize("how", ["copy", "move", "copy from the first release"])
def test_a_source_that_moved_with_the_vault_is_found_there(tmp_path, monkeypatch, kind, how):
    with monkeypatch.context() as patch:
        if "first" in how:
            patch.setattr(execution, "ways_from_vault", lambda layout, info: {})
        original = project(tmp_path / "one", kind)
    if how == "move":
        del original  # Windows moves no open file
        gc.collect()
        (tmp_path / "deep").mkdir()
    (shutil.move if how == "move" else shutil.copytree)(tmp_path / "one", root := tmp_path / "deep" / "two")
    tv = TableVault(root / "vault", "bob")
    if how != "move":
        (tmp_path / "one/data/rows.csv").write_text("id,text\n1,theirs\n")
        assert original.status()["stale"].all()
    assert tv.status()["reason"].tolist() == [""]
    for word in ("mine", "again"):
        (root / "data/rows.csv").write_text(f"id,text\n1,{word}\n")
        assert tv.status()["stale"].all()
        tv.refresh()
        assert word in cells(tv, "rows")["text"][0] and tv.status()["reason"].tolist() == [""]


def test_a_vault_that_moved_alone_keeps_its_source(tmp_path):
    project(tmp_path / "one", "file")
    tv = TableVault(shutil.move(tmp_path / "one" / "vault", tmp_path / "elsewhere"), "bob")
    (tmp_path / "one/data/rows.csv").write_text("id,text\n1,new\n")
    tv.refresh()
    assert cells(tv, "rows")["text"] == ["new"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
@pytest.mark.parametrize("is_old", [False, True])
def test_a_vault_survives_git_with_autocrlf(tmp_path, is_old):
    tv = project(tmp_path / "one", "folder")
    if is_old:  # the next write adds the file
        (tv.path / ".gitattributes").unlink()
    tv.correct("rows", "rows.csv", "text", "fixed")
    git = ["git", "-c", "core.autocrlf=true", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "vault"], ["clone", ".", "../two"]):
        subprocess.run([*git, *command], cwd=tmp_path / "one", check=True, capture_output=True)
    clone = TableVault(tmp_path / "two" / "vault", "bob")
    assert clone.verify() == [] and cells(clone, "rows")["text"] == ["fixed"]
    clone.correct("rows", "rows.csv", "text", "again")
