import os
from pathlib import Path

import pytest
from support import write_docs

from tablevault import ArgumentError, TableVault

USES = {
    "vault": lambda tv, path: TableVault(path),
    "run": lambda tv, path: tv.run(path),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_url_is_refused_and_makes_no_folder(tv, tmp_path, monkeypatch, use):
    write_docs(tv, 1)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    for url in ("s3://b/x", Path("s3://b/x"), "gs://b", "https://me:secret@example.invalid/x"):
        with pytest.raises(ArgumentError, match=r"URLs are not supported here\. Give a path") as raised:
            use(tv, url)
        assert "secret" not in str(raised.value)
    assert os.listdir(here) == []


def test_an_ingest_refuses_a_url_that_is_no_bucket(tv):
    for url in ("https://me:secret@example.invalid/x", "https://me:secret@example.invalid/x.csv"):
        with pytest.raises(ArgumentError, match="starts with s3://, gs:// or az://") as raised:
            tv.ingest("more", url)
        assert "secret" not in str(raised.value)
    assert tv.get_tables() == []


def test_a_local_path_may_hold_a_colon(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("run:1", tmp_path / "s3:" / "b"):
        assert TableVault(path).path == (tmp_path / path).resolve()


@pytest.mark.parametrize("format", ["csv", "huggingface"])
def test_an_export_refuses_a_url_that_is_no_bucket(tv, tmp_path, monkeypatch, format):
    write_docs(tv, 1)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    for url in ("https://me:secret@example.invalid/x", Path("ftp://b/x")):
        with pytest.raises(ArgumentError, match="starts with s3://, gs:// or az://") as raised:
            tv.export("docs", url, format=format)
        assert "secret" not in str(raised.value)
    assert os.listdir(here) == []
