import csv
import datetime as dt
import json
import math
import re
import zipfile
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook
from support import write

from tablevault import ArgumentError
from tablevault.reads.export.formats import ExportedCells, write_workbook
from tablevault.values.column import Column, Frame

PARIS = dt.datetime(2026, 3, 1, 12, 0, 0, 5, ZoneInfo("Europe/Paris"))
VALUES = {
    "text": ("007", "007"),
    "empty": ("", ""),
    "lines": ('é, "b"\r\nc', 'é, "b"\r\nc'),
    "large": (2**60 + 1, 2**60 + 1),
    "float": (0.1 + 0.2, 0.30000000000000004),
    "infinite": (math.inf, "Infinity"),
    "flag": (True, True),
    "bytes": (b"\x00\xff", "AP8="),
    "price": (Decimal("12345678901234567.10"), "12345678901234567.10"),
    "day": (dt.date(2026, 1, 31), "2026-01-31"),
    "moment": (PARIS, "2026-03-01T12:00:00.000005+01:00"),
    "span": (dt.timedelta(minutes=1, microseconds=5), "PT60.000005S"),
    "list": ([1, None], [1, None]),
    "dict": ({"a": [b"x"]}, {"a": ["eA=="]}),
    "vector": (np.array([0.5, 2], np.float32), [0.5, 2.0]),
}
RISKY = ["=1+1", "+1", "-x", "@SUM(A1)", "\t=1", " =1", "{=A1}", "'=1", "<r><t>x</t></r>", "mailto:someone"]


@pytest.fixture
def values(tv):
    write(tv, "values", {name: pd.Series([value, None], dtype=object) for name, (value, _) in VALUES.items()})


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_sheet(path):
    return CalamineWorkbook.from_path(str(path)).get_sheet_by_index(0).to_python()


def test_parquet_keeps_types_and_values(tv, values, tmp_path):
    tv.export("values", tmp_path / "out.parquet")
    first, second = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert first == {name: value for name, (value, _) in VALUES.items()} | {"vector": [0.5, 2]}
    assert second == dict.fromkeys(VALUES)


def test_jsonl_loses_no_digit_byte_or_zone(tv, values, tmp_path):
    tv.export("values", tmp_path / "out.jsonl")
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert first == {name: written for name, (_, written) in VALUES.items()}
    assert second == dict.fromkeys(VALUES)


def test_csv_writes_the_same_as_text_and_tells_null_from_empty(tv, values, tmp_path):
    tv.export("values", path := tmp_path / "out.csv")
    texts = [each if isinstance(each, str) else json.dumps(each) for _, each in VALUES.values()]
    assert read_csv(path) == [list(VALUES), texts, [""] * len(VALUES)]
    assert b'\r\n007,"",' in path.read_bytes()
    assert path.read_bytes().startswith(b"\xef\xbb\xbftext,")
    tv.export("values", path, raw=True)
    assert path.read_bytes().startswith(b"text,")


def test_excel_gets_as_text_what_it_would_round(tv, values, tmp_path):
    tv.export("values", tmp_path / "out.xlsx")
    header, first, *_ = read_sheet(tmp_path / "out.xlsx")
    expected = {name: written for name, (_, written) in VALUES.items()}
    expected |= {name: json.dumps(expected[name]) for name in ("large", "list", "dict", "vector")}
    assert dict(zip(header, first, strict=True)) == expected | {"day": dt.date(2026, 1, 31)}


def test_csv_is_safe_for_spreadsheets_unless_raw(tv, tmp_path):
    write(tv, "risky", {"=name": RISKY, "n": [-1.5] * len(RISKY)})
    tv.export("risky", tmp_path / "safe.csv")
    header, *rows = read_csv(tmp_path / "safe.csv")
    assert header == ["'=name", "n"]
    safe = ["'=1+1", "'+1", "'-x", "'@SUM(A1)", "'\t=1", "' =1", "{=A1}", "''=1", *RISKY[8:]]
    assert rows == [[text, "-1.5"] for text in safe]
    tv.export("risky", tmp_path / "raw.csv", raw=True)
    assert read_csv(tmp_path / "raw.csv") == [["=name", "n"], *([text, "-1.5"] for text in RISKY)]


def test_in_excel_text_never_becomes_a_formula_or_a_link(tv, tmp_path):
    write(tv, "risky", {"=name": RISKY})
    tv.export("risky", path := tmp_path / "out.xlsx")
    assert read_sheet(path) == [["=name"], *([text] for text in RISKY)]
    sheet = zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")
    assert not re.search(rb"<f\b", sheet)
    assert b"hyperlink" not in sheet


def test_null_rows_and_empty_tables_keep_their_shape(tv, tmp_path):
    write(tv, "nulls", {"a": [None, "x"]})
    tv.export("nulls", tmp_path / "nulls.csv")
    assert len(pd.read_csv(tmp_path / "nulls.csv")) == 2
    write(tv, "none", pd.DataFrame({"a": []}))
    for suffix in ("csv", "jsonl", "parquet", "xlsx"):
        tv.export("none", tmp_path / f"none.{suffix}")
    assert read_csv(tmp_path / "none.csv") == read_sheet(tmp_path / "none.xlsx") == [["a"]]
    assert (tmp_path / "none.jsonl").read_text() == ""
    assert pq.read_table(tmp_path / "none.parquet").shape == (0, 1)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (lambda: np.zeros(1_048_576, np.int8), "1,048,576 rows, and Excel holds 1,048,575"),
        (lambda: ["x" * 32_767, "x" * 32_768], 'row 1, column "a" has 32,768 characters'),
        (lambda: ["😀" * 20_000], "40,000 characters"),
    ],
)
def test_excels_limits_are_errors_and_leave_no_file(tv, tmp_path, cells, message):
    write(tv, "large", pa.table({"a": cells()}))
    with pytest.raises(ArgumentError, match=message):
        tv.export("large", tmp_path / "new" / "out.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["vault"]


def test_too_many_columns_for_excel(tmp_path):
    frame = Frame(dict.fromkeys(map(str, range(16_385)), Column.of([1])), 1)
    with pytest.raises(ArgumentError, match="16,385 columns, and Excel holds 16,384"):
        write_workbook(ExportedCells(frame.columns, np.ones(1, bool)), tmp_path / "out.xlsx", "wide")
