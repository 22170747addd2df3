"""Small files that stand for gigabytes, and parsers that crash or hang."""

import json
import os
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from readers.samples import docx, ods, ods_row, opendocument, pdf, xlsx
from support import cells, wait_until

from tablevault import ArgumentError, TableVaultError, TableVaultWarning
from tablevault.formats import limits
from tablevault.formats.documents.files import parse
from tablevault.formats.isolation import run_isolated
from tablevault.formats.tables.files import read_table
from tablevault.formats.tables.options import ReadOptions

ALLOWANCE = limits.for_parsing(0)
_GAP = '<table:table-row table:number-rows-repeated="1048573"><table:table-cell/></table:table-row>'
_STRAY = ods_row('<table:table-cell table:number-columns-repeated="94"/>', "x")


@pytest.mark.parametrize(
    ("name", "content", "stray"),
    [
        ("a.xlsx", xlsx([["a"], ["b"]], CQ1048576="x"), "column_95"),
        ("a.xlsx", xlsx([["a"], ["b"]], XFD1048576="x"), "column_16384"),
        ("a.ods", ods(ods_row("a") + ods_row("b") + _GAP + _STRAY), "column_95"),
    ],
    ids=["xlsx", "the last cell", "ods"],
)
def test_a_stray_cell_costs_no_memory(tv, saved, monkeypatch, name, content, stray):
    monkeypatch.setattr(limits, "PARSER_MEMORY", (250_000_000, 0))
    tv.ingest("t", saved(name, content))
    assert cells(tv, "t") == {"a": ["b", None], stray: [None, "x"]}


def test_a_sheet_with_a_stray_cell_keeps_its_row_numbers_and_merges(tv, saved):
    book = xlsx([["Report"], [], [], ["k", "v"], ["a", 1], [None, 2]], ["A5:A6"], Z900000="x")
    tv.ingest("t", saved("a.xlsx", book), header_row=4)
    assert cells(tv, "t") == {"k": ["a", "a", None], "v": [1, 2, None], "column_26": [None, None, "x"]}


@pytest.mark.parametrize("store_schema", [False, True])
def test_parquet_that_decodes_to_gigabytes_is_refused(tv, tmp_path, store_schema):
    texts = pa.DictionaryArray.from_arrays(np.zeros(2_000_000, "int32"), pa.array(["x" * 20_000]))
    pq.write_table(pa.table({"t": texts}), tmp_path / "a.parquet", store_schema=store_schema)
    with pytest.raises(TableVaultError, match=r"a\.parquet has more than 25\d,\d+,\d+ bytes when decoded"):
        tv.ingest("t", tmp_path / "a.parquet")


def test_ordinary_parquet_is_measured_and_read(tmp_path):
    table = pa.table({"t": [f"text {number}" for number in range(20_000)]})
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet", ReadOptions())["t"] == table["t"]


def test_a_pdf_that_inflates_to_gigabytes_fails_only_its_row(tv, saved, tmp_path):
    packer = zlib.compressobj(1)
    first, block = (packer.compress(b" " * 2**24) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    body = zlib.compress(first + block * 200).hex()
    content = (
        f"<</Filter[/ASCIIHexDecode/FlateDecode/FlateDecode]/Length {len(body)}>>\nstream\n{body}\nendstream"
    )
    saved("a.pdf", pdf([], more=[content]).replace("/Contents 4 0 R", "/Contents 100 0 R"))
    saved("b.pdf", pdf(["fine"]))
    with pytest.warns(TableVaultWarning, match=r"a\.pdf: the file takes more than 6\d\d MB of memory"):
        tv.ingest("docs", tmp_path / "in")
    assert cells(tv, "docs")["text"] == [None, "fine"]


@pytest.mark.parametrize(
    ("seconds", "call", "cause"),
    [
        (20, (os._exit, 3), r"crashed its parser \(exit code 3\)"),
        (20, (int, "x"), "its parser failed with ValueError"),
        (0.2, (sum, range(10**15)), "takes more than 0 seconds"),
        (0.05, (time.sleep, 600), "takes more than 0 seconds"),
    ],
    ids=["crash", "exception", "endless work", "endless wait"],
)
def test_a_parser_that_crashes_or_hangs_fails_only_its_own_file(seconds, call, cause):
    with pytest.raises(ArgumentError, match=f"^a.pdf .*{cause}"):
        run_isolated("a.pdf", ALLOWANCE.but(seconds=seconds), *call)
    assert run_isolated("b.pdf", ALLOWANCE, len, "fine") == 4


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="the readers meet at a named pipe")
def test_files_are_read_side_by_side_in_processes_that_then_end(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # neither end opens before the other does
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(run_isolated, "a", ALLOWANCE, Path.read_text, pipe)
        run_isolated("b", ALLOWANCE, Path.write_text, pipe, "met")
    assert reading.result() == "met"
    reader = run_isolated("c", ALLOWANCE, os.getpid)
    wait_until(lambda: not psutil.pid_exists(reader))


def test_a_folder_is_read_by_a_thread_for_each_core(tv, saved, tmp_path, monkeypatch):
    together = threading.Barrier(3, timeout=60)
    monkeypatch.setattr("tablevault.builders.code.usable_cores", lambda: 3)
    monkeypatch.setattr(
        "tablevault.formats.documents.files.run_isolated", lambda *_: ([str(together.wait())], set())
    )
    for name in "abc":
        saved(f"{name}.pdf", name)
    tv.ingest("docs", tmp_path / "in")
    assert sorted(cells(tv, "docs")["text"]) == ["0", "1", "2"]


def test_deeply_nested_word_paragraphs_are_read(extract):
    depth = 30_000  # copying the text at each level would move 45 GB, and pass the time limit
    body = f"<w:p><w:t>{'x' * 100}</w:t>" * depth + "</w:p>" * depth
    assert extract("a.docx", docx(body)).split() == ["x" * 100] * depth


@pytest.mark.parametrize(
    ("name", "make", "opening", "closing"),
    [
        ("a.odt", lambda xml: opendocument(f"<text:p>{xml}</text:p>"), "<text:span>", "</text:span>"),
        ("a.docx", lambda xml: docx(f"<w:p><m:oMath>{xml}</m:oMath></w:p>"), "<m:box>", "</m:box>"),
        ("a.html", lambda xml: f"<math>{xml}</math>".encode(), "<mrow>", "</mrow>"),
    ],
)
def test_other_deep_nesting_needs_no_deep_stack(name, make, opening, closing):
    assert parse(make(opening * 5000 + "x" + closing * 5000), name, name) == ["x"]


def test_sparse_json_keys_take_memory_for_their_values_alone(tmp_path):
    count = 6000
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"id": n, f"k{n}": n}) for n in range(count)))
    before = pa.total_allocated_bytes()
    columns = read_table(tmp_path / "a.jsonl", ReadOptions())
    assert pa.total_allocated_bytes() - before < 10_000_000
    assert columns["id"].to_pylist() == list(range(count))
    assert columns["k7"].to_pylist() == [7 if row == 7 else None for row in range(count)]


def test_sparse_keys_that_would_make_gigabytes_of_nulls_are_refused(tv, tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({f"k{n}": n}) for n in range(19_000)))
    with pytest.raises(TableVaultError, match=r"19,000 values under 19,000 keys.* under one key"):
        tv.ingest("t", tmp_path / "a.jsonl")
