import datetime as dt
import hashlib
import json
import os
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SHARED_DATA, cells, needs_links, needs_real_data

from tablevault import ArgumentError, TableVaultError, TableVaultWarning

PEOPLE = {"id": ["007", "7"], "name": ["Zoë", "NA"], "height": [1.5, 2.25]}
CSV = "id,name,height\n007,Zoë,1.5\n7,NA,2.25\n"
RECORDS = [dict(zip(PEOPLE, row, strict=True)) for row in zip(*PEOPLE.values(), strict=True)]

PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200]/Contents 4 0 R
/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj
4 0 obj<</Length 35>>stream
BT /F 12 Tf 20 100 Td (a pdf) Tj ET
endstream endobj
trailer<</Root 1 0 R>>"""


def folder(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_folder_gives_each_kind_of_document_its_text(tv, tmp_path):
    files = {
        "a.txt": "plain\r\ntext",
        "deep/er/b.md": "# marked",
        "c.html": "<script>no()</script><p>a page</p>",
        "d.pdf": PDF,
        "f.png": b"\x89PNG",
        ".hidden": "left out",
    }
    source = folder(tmp_path / "in", files)
    with zipfile.ZipFile(source / "e.docx", "w") as docx:
        docx.writestr(
            "word/document.xml",
            '<document xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
            "<body><p><r><t>a letter</t></r></p></body></document>",
        )
    tv.ingest("docs", source)
    docs = cells(tv, "docs")
    assert dict(zip(docs["file_name"], docs["text"], strict=True)) == {
        "a.txt": "plain\ntext",
        "c.html": "a page",
        "d.pdf": "a pdf",
        "deep/er/b.md": "# marked",
        "e.docx": "a letter",
        "f.png": None,
    }
    assert Path(docs["artifact_name"][2]).read_bytes() == PDF
    assert not tv.status()["stale"].any()


@pytest.mark.parametrize(
    ("glob", "names"),
    [("*.txt", ["a.txt", "sub/c.TXT"]), ("sub/*", ["sub/c.TXT"]), (["a.*", "*.md"], ["a.txt", "b.md"])],
)
def test_glob_filters_a_folder(tv, tmp_path, glob, names):
    tv.ingest("docs", folder(tmp_path / "in", {"a.txt": "a", "b.md": "b", "sub/c.TXT": "c"}), glob=glob)
    assert cells(tv, "docs")["file_name"] == names


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot hold such names")
def test_paths_that_look_like_references_are_only_paths(tv, tmp_path):
    tv.ingest("docs", folder(tmp_path / "<<in>> ~id~", {"it's <<a>>, ~id~.txt": "<<docs>>"}))
    assert tv.get_dataframe("docs").loc[0, ["file_name", "text"]].tolist() == [
        "it's <<a>>, ~id~.txt",
        "<<docs>>",
    ]


def test_text_is_extracted_once_for_each_content(tv, tmp_path):
    source = folder(tmp_path / "in", {"a.txt": "same", "b.txt": "same", "c.txt": "other"})
    assert tv.get_process(tv.ingest("docs", source)).computed == 2
    (source / "c.txt").rename(source / "renamed.txt")
    (source / "new.txt").write_text("new")
    assert tv.get_process(tv.ingest("docs", source)).computed == 1
    assert tv.get_process(tv.ingest("again", source)).computed == 0
    assert cells(tv, "docs")["text"] == ["same", "same", "new", "other"]


@needs_links
def test_an_unreadable_document_fails_its_own_row_and_is_reported(tv, tmp_path):
    source = folder(tmp_path / "in", {"a.txt": "fine", "sub/bad.pdf": "not a pdf"})
    (source / "gone.txt").symlink_to(tmp_path / "nowhere")
    with pytest.warns(
        TableVaultWarning, match=r"(?s)2 of 3 files.*gone\.txt.*sub/bad\.pdf: the file is damaged"
    ):
        tv.ingest("docs", source)
    assert cells(tv, "docs")["text"] == ["fine", None, None]

    (source / "sub/bad.pdf").write_bytes(PDF)
    (source / "gone.txt").unlink()
    [repair] = tv.refresh()
    assert tv.get_process(repair).computed == 1
    assert cells(tv, "docs")["text"] == ["fine", "a pdf"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", CSV.encode()),
        ("bom.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.tsv", CSV.replace(",", "\t").encode("utf-16")),
        ("german.CSV", ("sep=;\n" + CSV.replace(",", ";").replace(".", ",")).encode("cp1252")),
        ("titled.csv", ("Staff\n\n id ,name ,height\n\n" + CSV.partition("\n")[2] + ",,\n").encode()),
        ("p.json", json.dumps(RECORDS).encode()),
        ("p.jsonl", "\n".join(map(json.dumps, RECORDS)).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_files_give_the_same_table(tv, tmp_path, name, content):
    options = {"encoding": "cp1252"} if name == "german.CSV" else {}  # one "ë" does not tell its code page
    tv.ingest("people", folder(tmp_path, {name: content}) / name, primary_key="id", **options)
    assert cells(tv, "people") == PEOPLE


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_tables_in_memory_give_the_same_table_and_only_once(tv, make):
    for _ in range(2):
        tv.ingest("people", make(PEOPLE), primary_key="id")
    assert cells(tv, "people") == PEOPLE
    assert len(tv.get_table_instances("people")) == 1


def test_parquet_and_excel_keep_their_types(tv, tmp_path):
    expected = {**PEOPLE, "born": [dt.date(2020, 1, 31), None]}
    pq.write_table(pa.table(expected), tmp_path / "p.parquet")
    workbook(tmp_path / "p.xlsx", staff=[list(expected), *zip(*expected.values(), strict=True)])
    for suffix in ("parquet", "xlsx"):
        tv.ingest(suffix, tmp_path / f"p.{suffix}")
        assert cells(tv, suffix) == expected


def test_the_path_and_hash_of_the_source_are_recorded(tv, tmp_path):
    path = folder(tmp_path, {"p.csv": CSV}) / "p.csv"
    made = tv.get_process(tv.ingest("people", path)).instance_id
    [source] = tv.get_descriptions("people", made)["sources"]
    assert (tv.path / source["path"]).resolve() == path
    assert source["checksum"] == hashlib.sha256(CSV.encode()).hexdigest()


def test_an_unchanged_source_adds_no_instance_even_when_touched(tv, tmp_path):
    source = folder(tmp_path / "in", {"p.csv": CSV})
    for table, path in (("docs", source), ("people", source / "p.csv")):
        first = tv.get_process(tv.ingest(table, path))
        os.utime(source / "p.csv", (1, 1))
        again = tv.get_process(tv.ingest(table, path))
        assert tv.get_table_instances(table) == [first.instance_id] == [again.instance_id]
        assert "nothing changed" in again.summary()


def test_an_edit_that_keeps_size_and_time_is_seen_and_the_key_is_kept(tv, tmp_path):
    path = folder(tmp_path, {"p.csv": CSV}) / "p.csv"
    tv.ingest("people", path, primary_key="id")
    before = path.stat()
    path.write_bytes(CSV.replace("1.5", "1.6").encode())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    tv.ingest("people", path)
    assert tv.resolve('<<people.height[id::"007"]>>') == 1.6


def test_what_is_ambiguous_stays_text_until_an_option_settles_it(tv, tmp_path):
    path = folder(tmp_path, {"d.csv": "n,day\n1,01/02/2024\n"}) / "d.csv"
    with pytest.warns(TableVaultWarning, match="date_order"):
        tv.ingest("days", path)
    assert cells(tv, "days")["day"] == ["01/02/2024"]
    tv.ingest("days", path, date_order="dmy", dtypes={"n": float})
    assert cells(tv, "days") == {"n": [1.0], "day": [dt.date(2024, 2, 1)]}


def test_options_that_look_like_references_are_only_text(tv, tmp_path):
    path = folder(tmp_path, {"d.csv": "n,<<m>>\n1,2\n~id~,3\n"}) / "d.csv"
    tv.ingest("odd", path, null_values=["~id~"], dtypes={"<<m>>": str})
    assert cells(tv, "odd") == {"n": [1, None], "<<m>>": ["2", "3"]}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("missing.csv", {}, "there is no file or folder"),
        ("in/*.txt", {"delimiter": ";"}, "folder with glob="),
        ("in/*.txt", {"glob": "a*"}, "glob does not apply"),
        ("p.csv", {"query": "select 1"}, "query needs a database"),
        ("ragged.csv", {}, "ragged"),
        ("sheets.xlsx", {}, "sheet"),
        ("empty.csv", {}, "is empty"),
        ("in/a.txt", {}, "format="),
        ("twice.csv", {"primary_key": "id"}, "key"),
        ("p.csv", {"primary_key": "idd"}, 'Did you mean "id"'),
        ("p.csv", {"dtypes": {"name": int}}, "name"),
        ("p.csv", {"dtypes": {"nam": str}}, 'Did you mean "name"'),
        ("p.csv", {"dtypes": ["name"]}, "dtypes"),
        ("p.csv", {"delimeter": ";"}, 'Did you mean "delimiter"'),
        ("p.csv", {"glob": "*"}, "glob does not apply"),
        ("in", {"glob": "*.pdf"}, "holds no file that matches"),
        ("in", {"sheet": 1}, "sheet does not apply"),
        ("in", {"primary_key": "text"}, "file_name"),
        ("vault/code", {}, "inside the vault"),
        ([1, 2], {}, "a list of files, .* not int"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tv, tmp_path, source, options, message):
    files = {"ragged.csv": "a,b\n1,2\n1,2,3\n", "empty.csv": "", "twice.csv": "id,n\n1,1\n1,2\n"}
    folder(tmp_path, {**files, "p.csv": CSV, "in/a.txt": "a"})
    workbook(tmp_path / "sheets.xlsx", one=[["a"], [1]], two=[["b"], [2]])
    with pytest.raises(TableVaultError, match=message) as caught:
        tv.ingest("new", tmp_path / source if isinstance(source, str) else source, **options)
    assert "Traceback" not in str(caught.value) and ".yaml" not in str(caught.value)
    assert (tv.get_tables(), tv.get_active_processes(), tv.verify()) == ([], {}, [])


def test_a_file_gone_bad_leaves_the_table_as_it_was(tv, tmp_path):
    path = folder(tmp_path, {"p.csv": CSV}) / "p.csv"
    tv.ingest("people", path)
    path.write_text('id,name\n1,"never closed\n')
    with pytest.raises(ArgumentError, match=r"p\.csv, line 2"):
        tv.ingest("people", path)
    assert cells(tv, "people") == PEOPLE


@needs_real_data
def test_the_real_documents_all_have_text(tv):
    tv.ingest("docs", SHARED_DATA, glob=["grimm/*", "nonfiction/*"])
    texts = cells(tv, "docs")["text"]
    assert len(texts) == 121
    assert min(map(len, texts)) > 200


@pytest.mark.parametrize("source", ["a.csv", "*.csv", "documents", "query"])
@pytest.mark.parametrize("mode", ["replace", "append"])
def test_a_warning_points_at_the_callers_own_line(tv, tmp_path, source, mode):
    (tmp_path / "a.csv").write_text("id,day\n1,01/02/2024\n")
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/empty.txt").touch()
    with pytest.warns(TableVaultWarning) as warned:
        tv.ingest("new", tv.sql("select 1 as n") if source == "query" else tmp_path / source, mode=mode)
    assert {each.filename for each in warned if each.category is TableVaultWarning} == {__file__}
