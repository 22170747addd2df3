"""Sample files from csv-spectrum, csvkit and calamine, against their expected results."""

import csv
import json
from datetime import date, timedelta
from pathlib import Path

import pytest

from tablevault.formats.tables.files import read_table
from tablevault.formats.tables.options import ReadOptions

FORMATS = Path(__file__).resolve().parents[3] / "shared" / "data" / "formats"
pytestmark = pytest.mark.skipif(not FORMATS.is_dir(), reason="../shared/data/formats is absent")


def read(path, **options):
    columns = read_table(path, ReadOptions(**options))
    return {name: cells if isinstance(cells, list) else cells.to_pylist() for name, cells in columns.items()}


def as_text(cell):
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(int(cell.total_seconds()), 60)
        return f"PT{minutes // 60}H{minutes % 60}M{seconds}S"
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return cell.isoformat() if isinstance(cell, date) else "" if cell is None else str(cell)


def text_rows(columns):
    return [dict(zip(columns, map(as_text, row), strict=True)) for row in zip(*columns.values(), strict=True)]


def expected(path):
    return json.loads(path.with_suffix(".expected.json").read_bytes())


@pytest.mark.parametrize(
    "path",
    [path for path in sorted(FORMATS.glob("*/*.csv")) if ".expected" not in path.name],
    ids=lambda p: p.name,
)
def test_csv(path):
    assert text_rows(read(path, text_columns="*")) == expected(path)


@pytest.mark.filterwarnings("ignore::tablevault.errors.TableVaultWarning")
def test_csv_with_inferred_types():
    paths = sorted(FORMATS.glob("csv-spectrum/*.csv"))
    assert [text_rows(read(path)) for path in paths] == [expected(path) for path in paths]


@pytest.mark.parametrize("name", ["test.xlsx", "testjson_multiline.jsonl"])
def test_csvkit_conversions(name):
    path = FORMATS / "csvkit" / name
    columns = {"h" if name == "column_8" else name: cells for name, cells in read(path).items()}
    with path.with_suffix(".expected.csv").open(encoding="utf-8", newline="") as file:
        assert text_rows(columns) == list(csv.DictReader(file))


@pytest.mark.parametrize("path", sorted(FORMATS.glob("calamine/*.xlsx")), ids=lambda path: path.name)
def test_calamine_cells(path):
    rows = text_rows(read(path, header_row=0))
    cells = {cell: rows[int(cell[1:]) - 1][f"column_{ord(cell[0]) - 64}"] for cell in expected(path)}
    assert cells == {cell: str(value) for cell, value in expected(path).items()}
