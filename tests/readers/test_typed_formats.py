import json
import zipfile
from datetime import date, datetime, time
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tablevault.errors import ArgumentError, TableVaultWarning
from tablevault.formats import limits
from tablevault.formats.tables.files import read_table
from tablevault.formats.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::tablevault.errors.TableVaultWarning")


def read(path, **options):
    columns = read_table(path, ReadOptions(**options))
    return {name: cells if isinstance(cells, list) else cells.to_pylist() for name, cells in columns.items()}


def written(path, text):
    path.write_text(text, encoding="utf-8")
    return path


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


def test_workbook_cells_keep_their_types(tmp_path):
    columns = {
        "id": ["007", "7"],
        "n": [1, None],
        "price": [2.0, 2.5],
        "ok": [True, False],
        "day": [date(2024, 1, 31), None],
        "when": [datetime(2024, 1, 31), datetime(2024, 1, 31, 14, 5)],
        "at": [time(9, 30), None],
    }
    first, second = zip(*columns.values(), strict=True)
    path = workbook(tmp_path, Data=[["Report"], [], [f" {name} " for name in columns], first, [], second])
    assert repr(read(path)) == repr(columns)


def test_a_title_directly_above_two_columns(tmp_path):
    path = workbook(tmp_path, Data=[["Report"], ["id", "name"], ["a", "Ann"]])
    with pytest.warns(TableVaultWarning, match='sheet "Data", row 2 is read as the header'):
        assert read(path) == {"id": ["a"], "name": ["Ann"]}


def test_several_sheets_need_the_option(tmp_path):
    path = workbook(tmp_path, Empty=[], Sales=[["a"], [1]], Costs=[["b"], [2]])
    with pytest.raises(ArgumentError, match=r'several sheets.*sheet=.*"Sales", "Costs"'):
        read(path)
    assert read(path, sheet="Costs") == read(path, sheet=3) == read(path, sheet="3") == {"b": [2]}
    with pytest.raises(ArgumentError, match='Did you mean "Costs"'):
        read(path, sheet="cost")
    with pytest.raises(ArgumentError, match='sheet "Empty" is empty'):
        read(path, sheet=1)


def test_a_mixed_workbook_column_keeps_each_cell(tmp_path):
    path = workbook(tmp_path, Empty=[], Data=[["v"], [7], ["n/a"]])
    with pytest.warns(TableVaultWarning, match='mixes text, such as "n/a"'):
        assert read(path) == {"v": [7, "n/a"]}
    assert read(path, null_values=["n/a"]) == {"v": [7, None]}
    assert read(path, text_columns=["v"]) == {"v": ["7", "n/a"]}


def test_a_workbook_with_totals_is_refused_until_an_option_settles_it(tmp_path):
    path = workbook(tmp_path, Data=[["k", "v"], ["a", 1], ["b", 2], ["Total", 3]])
    with pytest.raises(ArgumentError, match="looks like totals"):
        read(path)
    assert read(path, totals_row="skip") == {"k": ["a", "b"], "v": [1, 2]}


def test_scattered_cells_are_refused_before_the_sheet_is_loaded(tmp_path):
    book = openpyxl.Workbook()
    for place in range(1, 10_002):
        book.active.cell(place, place, "x")
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(ArgumentError, match="10,001 rows by 10,001 columns"):
        read(tmp_path / "far.xlsx")


def test_a_workbook_that_expands_too_far_is_refused(tmp_path):
    path = workbook(tmp_path, Data=[["a"]])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("large.bin", "x")
        archive.getinfo("large.bin").file_size = limits.MAX_EXPANDED_BYTES
    with pytest.raises(ArgumentError, match="when unzipped"):
        read(path)


def test_what_is_not_a_workbook_is_refused(tmp_path):
    path = workbook(tmp_path, Data=[["a"]])
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ArgumentError, match=r"^book\.xlsx is damaged"):
        read(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("other.txt", "x")
    with pytest.raises(ArgumentError, match=r"^book\.xlsx is damaged"):
        read(path)
    with pytest.raises(ArgumentError, match='format="csv"'):
        read(written(tmp_path / "export.xls", "a\tb\n1\t2\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '[{"a": 1, "b": "007"}, {"a": 2}]'),
        ("a.json", '\ufeff{"rows": [{"a": 1, "b": "007"}, {"a": 2}]}'),
        ("a.json", '{"a": [1, 2], "b": ["007", null]}'),
        ("a.json", '{"a": 1, "b": "007"}\n{"a": 2}\n'),
        ("a.jsonl", '{"a": 1, "b": "007"}\r\n\r\n{\n"a": 2}'),
    ],
)
def test_json_layouts(tmp_path, name, text):
    assert read(written(tmp_path / name, text)) == {"a": [1, 2], "b": ["007", None]}


@pytest.mark.parametrize(
    "cells",
    [
        [2**53 + 1, None],
        [2**64, 1],
        [2**53 + 1, 0.5],
        [1, "a", True],
        [{}, {"a": 1}, {"b": [1, "a"]}],
        ["\ud800", "a\u2028b", "", "2024-01-31"],
    ],
)
def test_json_values_come_back_unchanged(tmp_path, cells):
    path = written(tmp_path / "a.jsonl", "\n".join(json.dumps({"v": cell}) for cell in cells))
    assert repr(read(path)["v"]) == repr(cells)


def test_a_json_number_too_precise_for_a_float_is_a_decimal(tmp_path):
    path = written(tmp_path / "a.json", "[0.12345678901234567890123, 1e999, 1.10]")
    assert read(path) == {"value": [Decimal("0.12345678901234567890123"), Decimal("1e999"), 1.1]}


def test_rows_beside_other_keys_need_the_option(tmp_path):
    path = written(tmp_path / "a.json", '{"count": 1, "items": [{"a": 1}]}')
    with pytest.raises(ArgumentError, match='records_key="items"'):
        read(path)
    assert read(path, records_key="items") == {"a": [1]}
    assert read(path, format="jsonl") == {"count": [1], "items": [[{"a": 1}]]}
    with pytest.raises(ArgumentError, match='Did you mean "items"'):
        read(path, records_key="item")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": 2,}\n', "line 2: .*comma"),
        ("a.jsonl", '{"a": 1}\n{"a": ', "line 2: .*cut short"),
        ("a.jsonl", '{"a": 1}\n{"a": 1, "a": 2}', 'line 2: .*"a" twice'),
        ("a.jsonl", '{"a": 1}\n5', "line 2: .*not an object"),
        ("a.jsonl", '[{"a": 1}]', 'format="json"'),
        ("a.json", "[{'a': 1}]", "double quotes"),
        ("a.json", '{"a": {"0": 1}}', "object of objects"),
        ("a.json", "[]", "is empty"),
        pytest.param("a.json", f"[{'9' * 5000}]", "too long", id="long number"),
        pytest.param("a.json", "[" * 150 + "]" * 150, "nested more than", id="deep"),
        pytest.param("a.json", "[" * 200_000, "nested more than", id="deeper than the stack"),
    ],
)
def test_bad_json_gets_an_error_with_its_cause(tmp_path, name, text, message):
    with pytest.raises(ArgumentError, match=f"^{name}.*{message}"):
        read(written(tmp_path / name, text))


def test_parquet_keeps_its_types(tmp_path):
    table = pa.table(
        {"n": [2**53 + 1, None], "v": [[1.5], []], "c": pa.array(["a", "a"]).dictionary_encode()}
    )
    pq.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == table.to_pydict()
    assert read_table(tmp_path / "a.parquet", ReadOptions())["c"].type == pa.string()


def test_bad_parquet_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="not a Parquet file"):
        read(written(tmp_path / "a.parquet", "a,b\n1,2\n"))
    pq.write_table(pa.table([[1], [2]], names=["a", "a"]), tmp_path / "a.parquet")
    with pytest.raises(ArgumentError, match='several columns named "a"'):
        read(tmp_path / "a.parquet")
