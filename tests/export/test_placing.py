import hashlib
import json
import os

import pandas as pd
import pytest
from support import needs_links, write

from tablevault import ArgumentError, ArtifactError, NotFoundError, StorageError


@pytest.fixture
def out(tv, tmp_path):
    (folder := tmp_path / "stories").mkdir()
    (folder / "a.txt").write_text("first")
    (folder / "b.txt").write_text("second")
    tv.ingest("docs", folder)
    return tmp_path / "out"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_artifacts_are_copied_beside_the_data_and_listed_with_checksums(tv, out):
    data, sidecar, folder = tv.export("docs", out / "docs.csv")
    assert (sidecar.name, folder.name) == ("docs.csv.provenance.json", "docs.csv.artifacts")
    copies = [out / name for name in pd.read_csv(data).artifact_name]
    assert [path.read_text() for path in copies] == ["first", "second"]
    sums = {name: hashlib.sha256(body).hexdigest() for name, body in contents(out).items()}
    assert json.loads(sidecar.read_text())["files"] | {sidecar.name: sums[sidecar.name]} == sums
    assert str(tv.path) not in sidecar.read_text()
    copies[0].write_text("edited")
    assert tv.verify() == []


def test_two_columns_with_files_of_one_name(tv, out, tmp_path):
    (tmp_path / "a.txt").write_text("other")
    paths = {"x": [str(tmp_path / "stories" / "a.txt"), None], "y": [str(tmp_path / "a.txt"), None]}
    write(tv, "twins", paths, dtypes={"x": "artifact", "y": "artifact"})
    first, second = map(json.loads, tv.export("twins", out / "t.jsonl")[0].read_text().splitlines())
    assert [(out / name).read_text() for name in first.values()] == ["first", "other"]
    assert second == {"x": None, "y": None}


def test_a_second_export_replaces_the_first_but_no_file_of_the_users(tv, out):
    write(tv, "plain", {"a": [1]})
    tv.export("docs", out / "t.csv")
    (mine := out / "t.csv.artifacts" / "mine.txt").write_text("mine")
    with pytest.raises(ArgumentError, match=r"mine\.txt is in the way"):
        tv.export("plain", out / "t.csv")
    mine.unlink()
    tv.export("plain", out / "t.csv")
    assert sorted(os.listdir(out)) == ["t.csv", "t.csv.provenance.json"]


@pytest.mark.parametrize("failing", range(6))
def test_a_failure_at_any_move_leaves_the_earlier_export(tv, out, monkeypatch, failing):
    tv.export("docs", out / "t.csv")
    before, replace, count = contents(out), os.replace, iter(range(100))
    tv.correct("docs", "a.txt", "text", "changed")

    def flaky(source, target):
        if next(count) == failing:
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    with pytest.raises(StorageError, match=r"cannot export to .* No space left"):
        tv.export("docs", out / "t.csv")
    assert contents(out) == before


def test_a_damaged_artifact_is_not_exported(tv, out):
    (path := tv.get_artifact_folder("docs") / "a.txt").chmod(0o644)
    path.write_text("damaged")
    with pytest.raises(ArtifactError, match="is damaged"):
        tv.export("docs", out / "t.csv")
    assert not out.exists()


@needs_links
def test_never_into_the_vault(tv, out, tmp_path):
    (tmp_path / "link").symlink_to(tv.path / "code")
    (tmp_path / "file.csv").symlink_to(tv.path / "description.yaml")
    before = contents(tv.path)
    for path in ("vault/x.csv", "stories/../vault/new/x.csv", "link/x.prov.json", "file.csv"):
        with pytest.raises(ArgumentError, match="inside the vault"):
            tv.export("docs", tmp_path / path)
    tv.export("docs", out / "t.csv")
    assert contents(tv.path) == before


def test_an_instance_a_version_and_a_format_can_be_chosen(tv, tmp_path):
    for number, version in enumerate(["base", "other", "base"]):
        write(tv, "t", {"a": [number]}, version=version)
    choices = [{"instance_id": tv.get_table_instances("t")[0]}, {"version": "other"}, {}]
    texts = [tv.export("t", tmp_path / "data", format="jsonl", **each)[0].read_text() for each in choices]
    assert texts == ['{"a": 0}\n', '{"a": 1}\n', '{"a": 2}\n']


def test_mistakes_get_a_clear_error_and_write_nothing(tv, out, tmp_path):
    for table, path, options, error, message in [
        ("dogs", out / "t.csv", {}, NotFoundError, 'Did you mean "docs"'),
        ("docs", out / "t.csv", {"instance_id": "nope"}, NotFoundError, "no instance"),
        ("docs", out / "t.doc", {}, ArgumentError, "does not tell the format"),
        ("docs", out / "t", {"format": "exel"}, ArgumentError, 'Did you mean "excel"'),
        ("docs", out / "t.xlsx", {"raw": True}, ArgumentError, "CSV only"),
        ("docs", tmp_path, {"format": "csv"}, ArgumentError, "is not a file"),
        ("docs", None, {}, ArgumentError, "path of a file"),
        ("docs", tmp_path / "stories" / "a.txt" / "t.csv", {}, StorageError, "cannot export"),
    ]:
        with pytest.raises(error, match=message):
            tv.export(table, path, **options)
    assert sorted(os.listdir(tmp_path)) == ["stories", "vault"]


@pytest.mark.skipif(os.name == "nt", reason="Windows allows a lone surrogate in a name")
def test_a_path_that_cannot_be_encoded_is_refused(tv, tmp_path):
    with pytest.raises(ArgumentError, match="cannot spell"):
        tv.export("docs", tmp_path / "\ud800.csv")
