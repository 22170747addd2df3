"""Damage is an error on reading, is mended by making the content again, and loses no more than itself."""

import errno
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath

import pandas as pd
import pytest
from guarantees.disks import copy_with_links
from support import cells, module, write_docs

from tablevault import FormatError, StorageError, TableVault, TableVaultWarning, call
from tablevault.store import disk, names, system
from tablevault.store.journal import Journal, JournalReader
from tablevault.store.records import SegmentInfo
from tablevault.writes.ingest import ingest as ingesting

pytestmark = pytest.mark.usefixtures("unflushed")
TEXT = "<<docs.text[self.key]>>"
WORK = """
import os, uuid

def shout(text): return note(text).upper()
def sample(text): return uuid.uuid4().hex
def save(text, folder):
    name = ["Apple.txt", "apple.txt", "APPLE.txt/inner"][int(text[-1])]
    os.makedirs(os.path.dirname(os.path.join(folder, name)), exist_ok=True)
    with open(os.path.join(folder, name), "w") as file:
        file.write(note(text))
    return name
def dies(text):
    if note(text) == "text 49" and os.environ.get("DIE"):
        os._exit(9)
    return text
"""
SAVE = call("work.save", text=TEXT, folder="~artifact_folder~").options(dtypes={"x": "artifact_string"})


def build(tv, recipe=None, **options):
    return tv.build("out", rows="docs", columns={"x": recipe or call("work.shout", text=TEXT)}, **options)


@pytest.fixture
def tv(tv, calls):
    write_docs(tv, 3)
    module(tv, WORK)
    return tv


def flip(path, at=None):
    """One bit, as a failing disk changes it: the size and the time stay."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 3 if at is None else at] ^= 1
    path.chmod(0o644)
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def one(tv, pattern):
    return sorted(tv.path.glob(pattern))[-1]


def test_no_flipped_bit_in_a_column_is_read_as_a_value(tv):
    build(tv)
    path = one(tv, "tables/out/base*/data/*x.parquet")
    for at in random.Random(0).sample(range(path.stat().st_size), 150):
        flip(path, at)
        with pytest.raises(FormatError, match="is damaged"):
            tv.get_dataframe("out")
        flip(path, at)


@pytest.mark.parametrize("damage", [flip, Path.unlink])
@pytest.mark.parametrize("file", ["data/*x.parquet", "calls/x.parquet", "code/work.py", "marks/*"])
@pytest.mark.parametrize("again", [build, TableVault.refresh, lambda tv: tv.execute_instance("out")])
def test_making_a_table_again_mends_it_with_no_call(tv, calls, damage, file, again):
    build(tv)
    tv.correct("out", 1, "x", "fixed")
    tv.refresh()
    calls.take()
    latest = tv.get_table_instances("out")[-1]
    damage(one(tv, f"tables/out/{latest}/{file}"))
    again(tv)
    assert cells(tv, "out", instance_id=latest)["x"] == ["TEXT 0", "fixed", "TEXT 2"]
    assert (tv.verify(), calls.take()) == ([], [])


@pytest.mark.parametrize("kind", ["dataframe", "file", "folder"])
def test_ingesting_again_mends(tv, tmp_path, kind):
    frame = pd.DataFrame({"text": ["a", "b"]})
    (tmp_path / "in").mkdir()
    frame.to_csv(tmp_path / "in" / "rows.csv", index=False)
    source = {"dataframe": frame, "file": tmp_path / "in" / "rows.csv", "folder": tmp_path / "in"}[kind]
    tv.ingest("rows", source)
    flip(one(tv, "tables/rows/*/artifacts/*" if kind == "folder" else "tables/rows/*/data/*"))
    assert kind != "folder" or tv.verify()  # an artifact is hashed only when it is verified or used
    assert "mended 1 damaged or missing file" in tv.get_process(tv.ingest("rows", source)).summary()
    assert tv.verify() == [] and len(tv.get_table_instances("rows")) == 1


def test_a_changed_call_record_or_correction_is_never_served(tv, calls):
    build(tv)
    write_docs(tv, 4)
    flip(max(tv.path.glob("metadata/calls/*.parquet"), key=lambda path: b"TEXT" in path.read_bytes()), 30)
    with pytest.raises(FormatError, match="call records"):
        build(tv)
    tv.rebuild_catalog()
    build(tv)
    tv.correct("out", 1, "x", "fixed")
    path = one(tv, "tables/out/corrections/*")
    flip(path, path.read_bytes().index(b"fixed"))
    with pytest.raises(FormatError, match="corrections is damaged"):
        build(tv)


def test_any_bad_byte_in_a_journal_loses_at_most_its_own_call(tmp_path):
    fields = dict.fromkeys(("id", "pool", "table_id", "builder", "operation", "author", "created"), "x")
    journal = Journal(path := tmp_path / "calls.log", SegmentInfo(**fields, columns=(), reusable=True), len)
    for number in range(4):
        journal.append(bytes([number + 1]) * 16, 1, 1, number)
    journal.close()
    whole = path.read_bytes()
    header = whole.index(b"\n")
    for at in range(len(whole) - 1):
        for byte in {b"~", b"\n"} - {whole[at : at + 1]}:
            path.write_bytes(whole[:at] + byte + whole[at + 1 :])
            found = JournalReader(path)
            values = [value for calls in found.batches() for value in calls["value"].to_pylist()]
            assert found.info and len(values) == 4 and found.lost == (at > header), (at, byte)
            assert all(value in (str(number), None) for number, value in enumerate(values))


def test_a_killed_run_with_a_bad_byte_repeats_one_call_and_says_so(tv, calls):
    write_docs(tv, 50)
    build(tv, recipe := call("work.dies", text=TEXT), execute=False)
    script = "import sys, tablevault; tablevault.TableVault(sys.argv[1], 'alice').execute_instance('out')"
    subprocess.run([sys.executable, "-c", script, tv.path], env={**os.environ, "DIE": "1"})
    flip(max(tv.path.glob("metadata/work/*/journals/*.log"), key=os.path.getsize))
    calls.take()
    with pytest.warns(TableVaultWarning, match="records of 1 finished call were damaged"):
        build(tv, recipe)
    assert len(calls.take()) == 2


@pytest.mark.parametrize("old", ["metadata", "metadata/catalog.sqlite", "all but the corrections"])
def test_a_catalog_behind_its_folders_catches_up(tv, tmp_path, old):
    build(tv)
    copy_with_links(tv.path, before := tmp_path / "before")
    shutil.copy(tv.path / "metadata/catalog.sqlite", catalog := tmp_path / "catalog")
    shutil.copytree(tv.path, snapshot := tmp_path / "snapshot")
    tv.correct("out", 1, "x", "first")
    tv.ingest("later", pd.DataFrame({"a": [1]}))
    disk.remove(before)
    if old == "metadata/catalog.sqlite":
        shutil.copy(catalog, shutil.copytree(tv.path, before) / old)
    else:
        shutil.copytree(snapshot, before)
        part = "tables" if old == "metadata" else "tables/out/corrections"
        disk.remove(before / part)
        shutil.copytree(tv.path / part, before / part)
    with pytest.warns(TableVaultWarning, match="was behind the vault's files"):
        copy = TableVault(before, "bob")
    copy.correct("out", 2, "x", "second")
    copy.gc()
    copy.refresh()
    assert cells(copy, "out")["x"] == ["TEXT 0", "first", "second"]
    assert ("later" in copy.get_tables()) == (old != "all but the corrections")
    with warnings.catch_warnings(action="error"):
        assert TableVault(before, "bob").verify() == []


def test_a_catalog_that_is_behind_and_cannot_be_rebuilt_is_not_read(tv, tmp_path, monkeypatch):
    def read_only(path):
        raise OSError(errno.EROFS, "Read-only file system")

    shutil.copy(tv.path / "metadata/catalog.sqlite", catalog := tmp_path / "catalog")
    tv.ingest("later", pd.DataFrame({"a": [1]}))
    shutil.copy(catalog, shutil.copytree(tv.path, tmp_path / "copy") / "metadata/catalog.sqlite")
    monkeypatch.setattr("tablevault.store.catalog.Catalog.create", read_only)
    with pytest.raises(StorageError, match="open a copy that can be written to"):
        TableVault(tmp_path / "copy", "bob")


def test_no_commit_moves_a_file_over_another(tv):
    build(tv)
    (path := tv.path / "tables/out/corrections/000001.jsonl").parent.mkdir()
    path.write_text("someone's work")
    with pytest.raises(FormatError, match="is there already"):
        tv.correct("out", 1, "x", "fixed")
    assert path.read_text() == "someone's work" and len(tv.get_table_instances("out")) == 1


def test_a_rebuild_orders_answers_by_their_commits_and_not_by_the_clock(tv, monkeypatch):
    build(tv, recipe := call("work.sample", text=TEXT))
    monkeypatch.setattr(names, "now", lambda: "2001-01-01T00:00:00.000000+00:00")
    build(tv, recipe, force_execute=True)
    newest = cells(tv, "out")["x"]
    tv.rebuild_catalog()
    write_docs(tv, 4)
    build(tv, recipe)
    assert cells(tv, "out")["x"][:3] == newest


def test_a_correction_made_during_an_ingest_is_in_the_new_instance(tv, monkeypatch):
    commit, pending = (
        ingesting.committing_if_changed,
        [lambda: TableVault(tv.path, "bob").correct("docs", 1, "text", "fixed")],
    )

    def overtaken(*arguments, **options):
        while pending:
            pending.pop()()
        return commit(*arguments, **options)

    monkeypatch.setattr(ingesting, "committing_if_changed", overtaken)
    tv.ingest("docs", pd.DataFrame({"id": [1, 5], "text": ["text 1", "new"]}))
    assert cells(tv, "docs") == {"id": [1, 5], "text": ["fixed", "new"]}


def test_after_a_full_disk_the_run_is_not_shown_as_running_and_a_retry_says_why(tv, monkeypatch):
    write = os.write

    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_up(descriptor, data):
        """From the second call's record on, no segment can be written."""
        if b"TEXT 1" in data:
            full.setattr("tablevault.store.calls.write_segment", refuse)
            refuse()
        return write(descriptor, data)

    with monkeypatch.context() as full:
        full.setattr(os, "write", fill_up)
        for message in ("No space", "has ended, but the vault's disk is too full"):
            with pytest.raises(StorageError, match=message):
                build(tv)
        assert tv.status()["operation"][1].endswith("(interrupted)")
        assert "running" not in {*tv.get_dataframe("_operations")["status"]}
        assert [each.status for each in tv.get_active_processes().values()] == ["interrupted"]
    assert tv.get_process(build(tv)).reused == 1


def test_artifacts_that_differ_only_in_case_have_their_own_paths(tv):
    tv.build("out", rows="docs", columns={"x": SAVE, "y": SAVE.options(dtypes={"y": "artifact_string"})})
    paths = cells(tv, "out")["x"]
    assert [Path(path).read_text() for path in paths] == ["text 0", "text 1", "text 2"]
    folded = {path.lower() for path in paths}
    assert len(folded) == 3 and folded.isdisjoint(os.path.dirname(path) for path in folded)


def test_sqlite_is_given_a_network_share_with_no_host(tmp_path):
    assert (
        system.sqlite_uri(PureWindowsPath(r"\\host\share\a b.sqlite")) == "file:////host/share/a%20b.sqlite"
    )
    assert system.sqlite_uri(PureWindowsPath(r"C:\v\c.sqlite")) == "file:///C:/v/c.sqlite"


@pytest.mark.skipif(os.name == "nt", reason="its path is one that only POSIX has")
def test_sqlite_opens_a_path_with_two_slashes_and_a_uris_signs(tmp_path):
    sqlite3.connect(system.sqlite_uri(PurePosixPath(f"/{tmp_path}/a?#%.sqlite")), uri=True).close()
    assert (tmp_path / "a?#%.sqlite").exists()


def test_reads_do_not_wait_for_the_commit_lock(tv):
    build(tv)
    reads = [tv.status, tv.audit, tv.get_log, tv.get_code_modules, tv.get_file_tree]
    reads += [lambda: tv.get_builders("out"), lambda: tv.get_dataframe("_code"), lambda: TableVault(tv.path)]
    with ThreadPoolExecutor(1) as pool, tv._store.exclusive():  # as gc holds it
        for read in reads:
            assert pool.submit(read).result(timeout=30) is not None
