"""Patterns, lists, folders, compressed files, buckets, standard input, and files too long to hold."""

import gzip
import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cells

from tablevault import ArgumentError, TableVaultError
from tablevault.sharing.remote.remote import open_place
from tablevault.store.objects import Objects
from tablevault.store.places.bucket import files_in, upload_files


def brought(tv, key, column="id"):
    cell = tv.explain("t", key, column)
    return Path(cell.file.path).name, cell.process_id


@pytest.mark.parametrize(("mode", "left"), [("replace", [2, 3]), ("append", [1, 2, 3])])
def test_refresh_takes_in_the_new_files_of_a_pattern(tv, drop, mode, left):
    drop("a.csv", "id,x\n1,a\n"), drop("b.csv", "id,y\n2,b\n"), drop("deep/z.csv", "id\n9\n")
    first = tv.ingest("t", str(drop.folder / "*.csv"), primary_key="id", mode=mode)
    assert (cells(tv, "t"), tv.refresh()) == ({"id": [1, 2], "x": ["a", None], "y": [None, "b"]}, [])
    tv.correct("t", 2, "y", "fixed")
    drop("c.csv", "id,y\n2,b\n3,c\n"), (drop.folder / "a.csv").unlink()
    (second,) = tv.refresh()
    assert (cells(tv, "t")["id"], cells(tv, "t")["y"][-2:]) == (left, ["fixed", "c"])
    assert [brought(tv, key) for key in (2, 3)] == [("b.csv", first), ("c.csv", second)]
    shutil.rmtree(drop.folder)
    tv.refresh(force_execute=mode == "append")
    assert (cells(tv, "t")["id"], tv.verify()) == (left, [])


def test_files_that_disagree_are_named_and_with_upsert_the_later_wins(tv, drop):
    files = [drop("b.csv", "id,x,y\n1,5,y\n"), drop("more/a.jsonl", '{"id": 1, "x": 6}')]
    with pytest.raises(TableVaultError, match=r'a\.jsonl: the key 1 is in b\.csv already.* "x"'):
        tv.ingest("t", files, primary_key="id")
    with pytest.raises(TableVaultError, match=r'a\.jsonl: column "x" is int64, but string in c\.csv'):
        tv.ingest("t", [drop("c.csv", "id,x\n2,many\n"), files[1]])
    done = tv.ingest("text", [files[0], drop.folder / "c.csv"])
    assert cells(tv, "text")["x"] == ["5", "many"]
    assert 'column "x" is read as text' in tv.get_process(done).summary()
    with pytest.raises(ArgumentError, match="no file matches"):
        tv.ingest("t", drop.folder / "*.tsv")
    tv.ingest("t", files, primary_key="id", mode="upsert")
    assert (cells(tv, "t"), brought(tv, 1)[0]) == ({"id": [1], "x": [6], "y": ["y"]}, "a.jsonl")
    tv.ingest("list", files)
    drop("b.csv", "id,x\n0,0\n")
    tv.refresh()
    assert cells(tv, "list") == {"id": [0, 1], "x": [0, 6]}


def test_folders_join_and_only_new_files_are_copied(tv, drop, monkeypatch):
    for number in range(14):
        drop(f"one/{number:02}.txt", f"text {number}")
    first = tv.ingest("t", drop.folder / "one")
    copied, put_file = [], Objects.put_file
    monkeypatch.setattr(Objects, "put_file", lambda *given: copied.append(given[1]) or put_file(*given))
    edited = drop("one/01.txt", "edited")
    tv.refresh()
    assert copied == [str(edited)]
    drop("two/new.txt", "new"), drop("two/00.txt", "other")
    with pytest.raises(TableVaultError, match=r"the key '00\.txt' is in the table already"):
        tv.ingest("t", drop.folder / "two", mode="append")
    second = tv.ingest("t", drop.folder / "two", mode="upsert")
    assert "1 row added, 1 changed, 0 removed" in tv.get_process(second).summary()
    shutil.rmtree(drop.folder)
    drop("two/last.txt", "last")
    tv.refresh()
    texts = ["other", "edited", *(f"text {number}" for number in range(2, 14)), "new", "last"]
    assert (
        cells(tv, "t")["text"]
        == [Path(each).read_text() for each in cells(tv, "t")["artifact_name"]]
        == texts
    )
    assert [brought(tv, key, "file_name")[1] for key in ("02.txt", "00.txt")] == [first, second]
    assert tv.explain("t", "02.txt", "file_name").file.path == str(drop.folder / "one" / "02.txt")
    assert tv.verify() == []


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("zst", "zstd")])
def test_compressed_files_are_read_within_a_limit(tv, drop, monkeypatch, suffix, codec):
    def packed(data):
        return pa.compress(data, codec, asbytes=True)

    tv.ingest("t", drop(f"a.csv.{suffix}", packed(b"n\n1\n") + packed(b"2\n")))
    assert cells(tv, "t") == {"n": [1, 2]}
    monkeypatch.setattr("tablevault.formats.limits.UNPACKED_BYTES", (1000, 2))
    for content, message in [
        (packed(b"n\n" + b"1\n" * 10**5), "bytes when unpacked"),
        (packed(b"n\n1\n2\n")[:-3], f"is damaged, or is not a {codec} file"),
        (b"n\n1\n2\n3\n4\n", f"is damaged, or is not a {codec} file"),
        (packed(b""), "is empty"),
    ]:
        with pytest.raises(TableVaultError, match=rf"b\.csv\.{suffix} .*{message}"):
            tv.ingest("t", drop(f"b.csv.{suffix}", content))


def test_standard_input_is_csv_unless_a_format_is_given(tv, monkeypatch):
    for text, options in (("id\n1\n", {}), ('{"id": 2}', {"format": "jsonl"})):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        tv.ingest("t", "-", mode="append", **options)
    assert (cells(tv, "t"), tv.explain("t", 1, "id").file.path, tv.refresh()) == ({"id": [1, 2]}, "-", [])


def test_files_patterns_and_folders_come_from_a_bucket(tv, drop, bucket):
    drop("a.csv", "id\n1\n"), drop("in/b.csv.gz", gzip.compress(b"id\n2\n")), drop("docs/a.txt", "a story")
    upload_files(open_place(bucket.url), files_in(drop.folder))
    tv.ingest("t", f"{bucket.url}/a.csv", primary_key="id")
    tv.ingest("t", f"{bucket.url}/in/*.gz", mode="append")
    paths = [tv.explain("t", key, "id").file.path for key in (1, 2)]
    assert paths == [f"{bucket.url}/a.csv", f"{bucket.url}/in/b.csv.gz"]
    tv.ingest("docs", f"{bucket.url}/docs")
    open_place(bucket.url).put("docs/b.txt", b"more")
    for _ in range(2):
        tv.ingest("docs", f"{bucket.url}/docs/")
    assert (cells(tv, "docs")["text"], len(tv.get_table_instances("docs"))) == (["a story", "more"], 2)
    assert tv.explain("docs", "a.txt", "file_name").file.path == f"{bucket.url}/docs/a.txt"


def test_what_is_read_in_slices_gives_the_table_that_is_read_whole(tv, tmp_path, monkeypatch):
    vectors = [None if n % 40 == 7 else np.full(4, n, "float32") for n in range(100)]
    frame = pd.DataFrame({"id": range(100), "a.b": "x", "a": [{"b": 1}] * 100, "v": vectors})
    tv.ingest("t", frame, primary_key="id")
    pq.write_table(tv.get_arrow("t").drop_columns("v"), file := tmp_path / "a.parquet", row_group_size=30)
    tv.ingest("file", file)
    monkeypatch.setattr("tablevault.values.convert.SLICE_BYTES", 100)
    monkeypatch.setattr("tablevault.formats.tables.parquet.HELD_BYTES", 0)
    monkeypatch.setattr("tablevault.formats.tables.parquet._MOST_ROWS", 7)
    assert "nothing changed" in tv.get_process(tv.ingest("t", frame)).summary()
    tv.ingest("sliced", file)
    assert tv.get_arrow("sliced").equals(tv.get_arrow("file")) and frame["v"][8][0] == 8
