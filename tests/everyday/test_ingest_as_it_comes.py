"""The same rows give the same table, however they are spread over files."""

import datetime as dt
import json
import os
import shutil
import zipfile
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tablevault import ArgumentError, ExecutionError, TableVault, TableVaultWarning
from tablevault.store.places.bucket import BucketPlace, Url, upload_files


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, newline="")
        return name

    return saved


def cells(tv, table="t"):
    return tv.get_arrow(table).to_pydict()


def zipped(members, name="scans.zip"):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return name


@pytest.mark.parametrize("source", ["set", "set/*/*/*.parquet"])
def test_parquet_folders_are_columns(tv, source):
    frame = pd.DataFrame({"id": [1, 2, 3], "label": ["a/b", "neg", None], "month": ["01", "10", "10"]})
    frame.to_parquet("set", partition_cols=["label", "month"])
    tv.ingest("t", source, primary_key="id")
    assert tv.get_arrow("t").sort_by("id").to_pydict() == pa.table(frame).to_pydict()


def test_a_named_index_of_consecutive_ids_is_a_column(tv):
    pd.DataFrame({"text": ["a", "b"]}, index=pd.RangeIndex(101, 103, name="ticket")).to_parquet("a.parquet")
    pd.DataFrame({"text": ["a", "b"]}).to_parquet("b.parquet")
    tv.ingest("t", "a.parquet", primary_key="ticket")
    tv.ingest("u", "b.parquet")
    assert cells(tv) == {"ticket": [101, 102], "text": ["a", "b"]}
    assert cells(tv, "u") == {"text": ["a", "b"]}


@pytest.mark.parametrize("zips", [("02134", "94110"), ("94110", "02134")])
@pytest.mark.parametrize("how", ["together", "append", "refresh"])
def test_zip_codes_are_text_in_whatever_order_they_come(tv, saved, zips, how):
    saved("drop/1.csv", f"zip,n\n{zips[0]},1\n")
    if how != "together":
        tv.ingest("t", "drop/*.csv", primary_key="zip", mode="append")
    saved("drop/2.csv", f"zip,n\n{zips[1]},2\n")
    if how == "refresh":
        tv.refresh()
    else:
        tv.ingest("t", "drop/2.csv" if how == "append" else "drop/*.csv", mode="append")
    assert cells(tv) == {"zip": list(zips), "n": [1, 2]}


def test_a_correction_stays_when_its_key_becomes_text(tv, saved):
    tv.ingest("t", saved("1.csv", "zip,n\n94110,1\n"), primary_key="zip")
    tv.correct("t", 94110, "n", 5)
    tv.ingest("t", saved("2.csv", "zip,n\n02134,2\n"), mode="append")
    assert cells(tv) == {"zip": ["94110", "02134"], "n": [5, 2]}


def test_cells_that_become_text_keep_their_spelling(tv, saved):
    tv.ingest("t", [saved("1.csv", "v,n\nbeta,1\n"), saved("2.csv", "v,n\n1.50,2\n")])
    tv.ingest("t", saved("3.csv", "v,n\nTRUE,3\n"), mode="append")
    assert cells(tv)["v"] == ["beta", "1.50", "TRUE"]


def test_a_stray_word_does_not_turn_a_tables_numbers_into_text(tv, saved):
    tv.ingest("t", saved("1.csv", "amount,n\n5,1\n"))
    with pytest.raises(ArgumentError, match='"amount" is string, but int64 in the table'):
        tv.ingest("t", saved("2.csv", "amount,n\nunknown,2\n"), mode="append")


@pytest.mark.parametrize(
    "values",
    [
        [Decimal("1.5"), Decimal("12345.678")],
        [Decimal("12345.678"), Decimal("1.5")],
        [7, Decimal("0.25")],
        [dt.date(2024, 1, 1), dt.datetime(2024, 1, 2, 9, 30)],
    ],
)
def test_types_widen_without_loss(tv, values):
    for number, value in enumerate(values):
        pq.write_table(pa.table({"v": [value]}), f"{number}.parquet")
        tv.ingest("t", f"{number}.parquet", mode="append")
    tv.ingest("u", "*.parquet")
    wanted = [dt.datetime(2024, 1, 1) if type(each) is dt.date else each for each in values]
    assert cells(tv) == cells(tv, "u") == {"v": wanted}


def test_dtypes_are_remembered_until_they_are_forgotten(tv, saved):
    tv.ingest("t", saved("1.csv", "id,v\n1,1.50\n"), primary_key="id", dtypes={"v": str})
    first = tv.status().instance_id[0]
    tv.ingest("t", "1.csv")
    assert (cells(tv)["v"], tv.status().instance_id[0]) == (["1.50"], first)
    tv.ingest("t", saved("without.csv", "id\n1\n"))
    tv.ingest("t", pd.DataFrame({"id": [2]}), mode="append")
    tv.ingest("t", pd.DataFrame({"id": [1], "v": [7]}))
    assert cells(tv)["v"] == ["7"]
    tv.ingest("t", "1.csv", dtypes={})
    tv.ingest("t", "1.csv")
    assert cells(tv)["v"] == [1.5]


@pytest.mark.parametrize("form", ["jsonl", "json", "dicts"])
def test_an_upsert_keeps_the_fields_that_a_record_leaves_out(tv, saved, form):
    tv.ingest("t", pd.DataFrame({"id": [9, 1, 2, 3], "a": "a", "b": "b"}), primary_key="id")
    tv.forget("t", [9])
    rows = [{"id": 9, "b": "gone"}, {"id": 1, "a": "X"}, {"id": 2, "b": "Q"}, {"id": 3, "a": None}, {"id": 4}]
    texts = {"jsonl": "\n".join(map(json.dumps, rows)), "json": json.dumps(rows)}
    tv.ingest("t", saved(f"u.{form}", texts[form]) if form in texts else rows, mode="upsert")
    assert cells(tv) == {"id": [1, 2, 3, 4], "a": ["X", "a", None, None], "b": ["b", "Q", "b", None]}


def test_with_no_key_another_days_equal_file_adds_rows_and_the_same_file_adds_none(saved, tmp_path):
    tv = TableVault("project/vault", author="alice")
    for count, day in enumerate(["monday", "tuesday"], 1):
        saved(f"project/drop/{day}/sales.csv", "item\ntea\n")
        for _ in range(2):
            tv.ingest("t", "project/drop/*/*.csv", mode="append")
            assert cells(tv) == {"item": ["tea"] * count}
    (tmp_path / "project/drop/monday").rename("project/drop/done")
    tv.refresh()
    assert cells(tv) == {"item": ["tea"] * 2}
    (tmp_path / "project/drop/done").rename("project/drop/monday")
    shutil.copytree("project", "copy", copy_function=shutil.copyfile)
    copy = TableVault("copy/vault", author="alice")
    saved("copy/drop/wednesday/sales.csv", "item\ntea\n")
    copy.refresh()
    assert cells(copy) == {"item": ["tea"] * 3}


def test_our_csv_export_gives_the_same_cells_and_stays_safe(tv, tmp_path):
    texts = ["- item", "=1+1", "'=1", "'tis", "@a, b", " +x", "-5", "\tx", "a\n\"'-b", "", None]
    table = {"=name": texts, "n": list(range(-3, 8)), "only": ["-1"] * 11}
    tv.ingest("t", pa.table(table))
    tv.export("t", "out.csv")
    assert not pd.read_csv("out.csv")["'=name"].str.match(r"\s*[-=+@]").any()
    tv.ingest("u", "out.csv")
    assert cells(tv, "u") == table


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("a,b\n'- x,1\n", ["'- x"]),
        ('"a","b"\n"\'- x",1\n', ["'- x"]),
        ('a,b\n"\'- x, y",1\n- z,2\n', ["'- x, y", "- z"]),
    ],
)
def test_other_files_keep_their_apostrophes(tv, saved, text, wanted):
    tv.ingest("t", saved("a.csv", text))
    assert cells(tv)["a"] == wanted


@pytest.mark.parametrize("mode", ["replace", "append"])
@pytest.mark.parametrize("writer", ["openpyxl", "xlsxwriter"])
def test_a_formula_with_no_saved_result_is_a_failed_cell(tv, writer, mode):
    rows = [["n", "twice"], [1, "=A2*2"], [2, 0], [None, "=A4*2"]]
    if writer == "openpyxl":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save("a.xlsx")
    else:
        with xlsxwriter.Workbook("a.xlsx") as book:
            sheet = book.add_worksheet()
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    with pytest.warns(TableVaultWarning, match="no saved result"):
        tv.ingest("t", "a.xlsx", mode=mode)
    assert cells(tv) == {"n": [1, 2, None], "twice": [None, 0, None]}
    marks = tv.get_marks("t")
    assert marks[["row", "column", "state"]].values.tolist() == [
        [0, "twice", "failed"],
        [2, "twice", "failed"],
    ]


def test_a_pattern_of_documents_is_read_as_a_folder_is(tv, saved):
    for name in ("notes/a.txt", "notes/b.md", "notes/old/c.txt"):
        saved(name, name)
    tv.ingest("t", "notes/*.txt")
    assert cells(tv)["file_name"] == ["a.txt"]
    saved("notes/d.txt", "new")
    tv.refresh()
    assert cells(tv)["text"] == ["notes/a.txt", "new"]
    tv.ingest("u", "notes/**/*.txt")
    assert cells(tv, "u")["file_name"] == ["a.txt", "d.txt", "old/c.txt"]


def test_a_zip_of_documents_is_read_as_a_folder_is(tv):
    members = {"a.txt": "one", "sub/": "", "sub\\é.html": "<p>two", "__MACOSX/._a.txt": "x"}
    tv.ingest("t", zipped(members))
    assert (cells(tv)["file_name"], cells(tv)["text"]) == (["a.txt", "sub/é.html"], ["one", "two"])
    assert tv.explain("t", "a.txt", "artifact_name").file.path.endswith(f"scans.zip{os.sep}a.txt")
    assert tv.refresh() == []
    zipped(members | {"b.txt": "three"})
    (done,) = tv.refresh()
    assert tv.get_process(done).computed == 1
    tv.ingest("u", "scans.zip", glob="*.html")
    assert cells(tv, "u")["text"] == ["two"]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"../b.txt": "x"}, "outside its folder"),
        ({"sub\\..\\..\\b.txt": "x"}, "outside its folder"),
        ({"C:/b.txt": "x"}, "outside its folder"),
        ({"b": "x", "b/c.txt": "y"}, "two files"),
        ({"b.txt": "0" * 2000}, "bytes when unzipped"),
        ({}, "holds no file"),
        *([({"aux.txt": "x"}, "Windows cannot hold")] if os.name == "nt" else []),
    ],
)
def test_a_bad_zip_leaves_the_table_as_it_was(tv, monkeypatch, members, message):
    monkeypatch.setattr("tablevault.formats.limits.UNPACKED_BYTES", (1000, 0))
    tv.ingest("t", zipped({"a.txt": "one"}))
    with pytest.raises(ArgumentError, match=message):
        tv.ingest("t", zipped(members))
    assert cells(tv)["text"] == ["one"]


def test_a_bucket_gives_patterns_zips_and_parquet_folders(tv, bucket, saved, tmp_path):
    pq.write_table(pa.table({"n": [1]}), "a.parquet")
    files = {
        "scans.zip": zipped({"a.txt": "one"}),
        "notes/a.txt": saved("a.txt", "two"),
        "set/label=pos/a.parquet": "a.parquet",
    }
    upload_files(BucketPlace(Url.parse(bucket.url)), {key: tmp_path / name for key, name in files.items()})
    tv.ingest("t", f"{bucket.url}/scans.zip")
    tv.ingest("u", f"{bucket.url}/notes/*.txt")
    tv.ingest("v", f"{bucket.url}/set/label=pos/a.parquet")
    assert (cells(tv)["text"], cells(tv, "u")["text"]) == (["one"], ["two"])
    assert cells(tv, "v") == {"n": [1], "label": ["pos"]}


@pytest.mark.parametrize("source", ["a.csv", "a*.csv"])
def test_a_table_remembers_how_its_source_is_read(tv, saved, source):
    saved("a.csv", "x;y\nday;n\n01/02/2024;NA\n")
    tv.ingest("t", source, header_row=2, date_order="dmy")
    tv.ingest("t", source, null_values=["NA"])
    saved("a.csv", "x;y\nday;n\n01/03/2024;NA\n")
    tv.ingest("t", source)
    assert cells(tv) == {"day": [dt.date(2024, 3, 1)], "n": [None]}
    tv.ingest("t", source, dtypes={})
    assert list(cells(tv)) == ["x", "y"]


def test_another_file_gets_the_tables_conventions_and_not_the_last_files_layout(tv, saved):
    tv.ingest("t", saved("a.csv", "x;y\nday;n\n01/02/2024;1\n"), header_row=2, date_order="dmy")
    tv.ingest("t", saved("b.csv", "day;n\n01/03/2024;2\n"), mode="append")
    pq.write_table(pa.table({"day": [dt.date(2024, 4, 1)], "n": [3]}), "c.parquet")
    tv.ingest("t", "c.parquet", mode="append")
    assert cells(tv) == {"day": [dt.date(2024, month, 1) for month in (2, 3, 4)], "n": [1, 2, 3]}


def test_files_that_spell_a_column_differently_are_refused(tv, saved):
    files = [saved("a.csv", "first name\nAnn\n"), saved("b.csv", "First_Name\nBob\n")]
    with pytest.raises(ExecutionError, match=r'b\.csv has a column "First_Name" and no "first name"'):
        tv.ingest("t", files)
