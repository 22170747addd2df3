"""A format 1 vault with long tables becomes format 3 at its first write, and nothing is paid for again."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support import cells

from tablevault import TableVault

HERE = Path(__file__).parent
FIRST_RELEASE = "ebe408e"


def unpack(archive, folder):
    archive.extraction_filter = lambda member, path: member  # it is our own, and its modes matter
    with archive:
        archive.extractall(folder)


@pytest.fixture
def made(monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    import make_long_format_1

    return make_long_format_1


@pytest.fixture
def tv(tmp_path, calls):
    unpack(tarfile.open(HERE / "format-1-long.tar.gz"), tmp_path)  # noqa: SIM115
    return TableVault(tmp_path / "vault", "alice", create=False)


def stale(tv):
    return tv.status().query("stale")["table"].tolist()


def test_reading_changes_nothing(tv, monkeypatch):
    def contents():
        return {
            path: path.read_bytes()
            for path in tv.path.rglob("*")
            if path.is_file() and "locks" not in path.parts
        }

    monkeypatch.setattr("tablevault.store.columns._READ_WHOLE", 100)
    before = contents()
    assert cells(tv, "groups", rows=[139_999, 0, 131_072])["n"] == [139, 0, 131]
    assert tv.get_dataframe("groups")["n"].sum() == 1000 * sum(range(140))
    assert tv.explain("out", 1050, "loud").state == "corrected"
    assert (stale(tv), tv.verify(), tv.plan("out").calls) == ([], [], 0)
    assert contents() == before and tv.get_descriptions()["format"] == 1


def test_equal_cells_are_not_stale_and_cost_nothing_in_either_format(tv, calls, made):
    first = tv.get_table_instances("docs")
    tv.ingest("docs", made.texts())
    assert tv.get_table_instances("docs") == first and tv.get_descriptions()["format"] == 3
    tv.correct("docs", 3, "text", "other")
    assert stale(tv) == ["out", "seen"]
    tv.withdraw_correction("docs", 3, "text")  # the same cells, with the new kind of digest
    assert stale(tv) == []
    made.script(tv)
    tv.ingest("docs", made.texts(10))
    tv.ingest("docs", made.texts())
    assert stale(tv) == []
    made.script(tv)
    assert (calls.take(), tv.verify()) == ([], [])
    assert cells(tv, "out", rows=[1050]) == {"id": [1050], "loud": ["by hand"], "rank": [49]}


def test_it_takes_new_rows_and_corrections(tv, calls, made, tmp_path):
    tv.ingest("docs", made.texts(made.ROWS + 1))
    tv.refresh("out")
    assert sorted(calls.take()) == ["rank", f"text {made.ROWS}"]
    tv.correct("out", 7, "loud", "seven")
    assert cells(tv, "out", rows=[6, 7, 1050, 1100])["loud"] == ["TEXT 6", "seven", "by hand", "TEXT 1100"]
    (other := tmp_path / "other.txt").write_text("other")
    tv.correct("files", 2, "file", str(other))
    tv.delete_instance("files", tv.get_table_instances("files")[0])
    assert [Path(each).read_text() for each in cells(tv, "files")["file"][1:3]] == ["file 1.txt", "other"]
    assert tv.verify() == []


def test_the_first_release_refuses_todays_format_by_name(tv, tmp_path):
    try:
        source = subprocess.check_output(["git", "archive", FIRST_RELEASE, "src"], cwd=HERE.parents[1])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"the commit {FIRST_RELEASE} is not in this checkout")
    unpack(tarfile.open(fileobj=io.BytesIO(source)), tmp_path)  # noqa: SIM115
    tv.create_table("new")
    command = [sys.executable, "-c", f"import tablevault; tablevault.TableVault({str(tv.path)!r})"]
    done = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(tmp_path / "src")}, capture_output=True, text=True
    )
    assert "is in format 3, but this release reads up to format 1" in done.stderr
