"""Merged cells, formulas with no result, and numbers typed as text."""

import datetime as dt
import io

import openpyxl
import pytest
import xlsxwriter
from readers.samples import ods, ods_row, xlsb, xlsx
from support import cells

from tablevault import ArgumentError, TableVaultError, TableVaultWarning

pytestmark = pytest.mark.filterwarnings("error::tablevault.errors.TableVaultWarning")


@pytest.fixture
def ingest(tv, saved):
    def ingest(content, name="a.xlsx", **options):
        tv.ingest("t", saved(name, content), **options)
        return cells(tv, "t")

    return ingest


def _book(*rows):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(data)
    return data.getvalue()


def test_a_merged_value_is_in_each_cell_that_it_covers(ingest):
    rows = [["Report"], [], ["region", "a", "b"], ["North", 1, 2], [None, 3], ["South", 4, 5]]
    book = xlsx(rows, ["A1:C1", "A4:A5", "B5:C5", "A6:A7"])
    assert ingest(book) == {"region": ["North", "North", "South"], "a": [1, 3, 4], "b": [2, 3, 5]}


def test_an_opendocument_sheet_with_no_merges_is_read(ingest):
    assert ingest(ods(ods_row("a", "b") + ods_row("x", "y")), "a.ods") == {"a": ["x"], "b": ["y"]}


def test_a_binary_workbook_is_read_as_if_nothing_were_merged(ingest):
    book = xlsb([["region", "town"], ["North", "x"], [None, "y"]], merge=(1, 2, 0, 0))
    assert ingest(book, "a.xlsb") == {"region": ["North", None], "town": ["x", "y"]}


SALES = {"Region": ["North"], "Sales Q1": [1], "Sales Q2": [2]}


@pytest.mark.parametrize("options", [{}, {"header_row": 3}])
def test_header_rows_are_joined(ingest, options):
    rows = [["Report"], [], ["Region", "Sales"], [None, "Q1", "Q2"], ["North", 1, 2]]
    book = xlsx(rows, ["A1:C1", "A3:A4", "B3:C3"])
    assert ingest(book, **options) == SALES
    assert list(ingest(book, header_row=4)) == ["Region", "Q1", "Q2"]


def test_three_header_rows_above_text(ingest):
    rows = [["id", 2024], [None, "Home", None, "Work"], [None, "city", "zip", "city", "zip"], list("abcde")]
    assert ingest(xlsx(rows, ["A1:A3", "B1:E1", "B2:C2", "D2:E2"])) == {
        "id": ["a"],
        "2024 Home city": ["b"],
        "2024 Home zip": ["c"],
        "2024 Work city": ["d"],
        "2024 Work zip": ["e"],
    }


@pytest.mark.parametrize(
    "header", [[[None, "Sales"], ["Region", "Q1", "Q2"]], [["Region", "Sales"], [None, "Q1", "Q2"]]]
)
def test_a_header_with_only_a_wide_cell_is_joined_with_a_warning(ingest, header):
    book = xlsx([*header, ["North", 1, 2]], ["B1:C1"])
    with pytest.warns(TableVaultWarning, match="rows 1 to 2 are read as one header"):
        assert ingest(book) == SALES
    assert ingest(book, header_row=1) == SALES


@pytest.mark.parametrize("last", [31, "Oslo"])
def test_one_merged_name_above_two_columns_of_data_is_an_error(ingest, last):
    with pytest.raises(TableVaultError, match='merged cell "Name" names several columns') as caught:
        ingest(xlsx([["Name", None, "More"], ["Ann", "Lee", last]], ["A1:B1"]))
    assert "header_row=" in str(caught.value)


def test_a_merged_title_directly_above_the_header_is_still_a_title(ingest):
    with pytest.warns(TableVaultWarning, match="row 2 is read as the header"):
        assert ingest(xlsx([["Report"], ["a", "b"], ["x", 1]], ["A1:B1"])) == {"a": ["x"], "b": [1]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xlsx", _book(["a", "b"], [1, "=A2*2"])),
        ("a.xlsx", xlsx([["a", "b"], [1, "=A2*2"]])),
        ("a.ods", ods(ods_row("a", "b") + ods_row("x", '<table:table-cell table:formula="of:=1+1"/>'))),
    ],
    ids=["no value", "a zero in its place", "ods"],
)
def test_a_formula_with_no_saved_result_is_reported(tv, ingest, tmp_path, name, content):
    with pytest.warns(TableVaultWarning, match=f"{name}, sheet.*spreadsheet program and save it"):
        ingest(content, name)
    assert tv.get_marks("t")[["row", "column", "state"]].values.tolist() == [[0, "b", "failed"]]
    with pytest.warns(TableVaultWarning, match=f"{name}, sheet.*spreadsheet program and save it"):
        tv.ingest("docs", tmp_path / "in")


def failed(tv):
    return tv.get_marks("t")[["row", "column", "state"]].values.tolist()


_ODS_ERROR = (
    '<table:table-cell xmlns:x="urn:x" table:formula="of:=NA()" office:value-type="string" '
    'office:string-value="" x:value-type="error"><text:p>#N/A</text:p></table:table-cell>'
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xlsx", _book(["a", "b"], ["x", "#N/A"], ["y", "z"])),
        ("a.ods", ods(ods_row("a", "b") + ods_row("x", _ODS_ERROR) + ods_row("y", "z"))),
    ],
    ids=["xlsx", "ods"],
)
def test_a_formula_error_is_a_failed_cell_unless_it_means_null(tv, ingest, name, content):
    with pytest.warns(TableVaultWarning, match="formula errors"):
        ingest(content, name)
    assert failed(tv) == [[0, "b", "failed"]]
    assert ingest(content, name, null_values=["#N/A"]) == {"a": ["x", "y"], "b": [None, "z"]}
    assert failed(tv) == []


def test_a_row_of_errors_is_not_left_out(tv, ingest):
    with pytest.warns(TableVaultWarning, match="formula errors"):
        assert ingest(_book(["a"], [1], ["#DIV/0!"])) == {"a": [1, None]}
    assert failed(tv) == [[1, "a", "failed"]]


@pytest.mark.parametrize("formula", ["=A2*2", "#DIV/0!"])
@pytest.mark.parametrize("mended", [7, None])
def test_an_upsert_fails_the_cell_of_a_formula_with_no_value(tv, ingest, formula, mended):
    ingest(_book(["id", "b"], [1, 5], [2, 6]), primary_key="id")
    with pytest.warns(TableVaultWarning, match="no value"):
        assert ingest(_book(["id", "b"], [1, formula]), mode="upsert")["b"] == [None, 6]
    assert failed(tv) == [[0, "b", "failed"]]
    assert ingest(_book(["id", "b"], [1, mended]), mode="upsert")["b"] == [mended, 6]
    assert failed(tv) == [] and tv.verify() == []


def test_saved_results_are_read_with_no_warning(ingest):
    with xlsxwriter.Workbook(data := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["a", "b"])
        sheet.write_formula("A2", "=1+1", None, 2)
        sheet.write_formula("B2", "=1-1", None, 0)
    assert ingest(data.getvalue()) == {"a": [2], "b": [0]}


@pytest.mark.parametrize(
    ("texts", "dtype", "options", "values"),
    [
        (["12", " -3 "], "int", {}, [12, -3]),
        (["1,234.5", "2"], "float", {}, [1234.5, 2.0]),
        (["1.234,5", "1,5"], "float", {}, [1234.5, 1.5]),
        (["1,234", "5"], "float", {"decimal": "."}, [1234.0, 5.0]),
        (["1.234", "5"], "float", {"decimal": ","}, [1234.0, 5.0]),
        (["31 Jan 2024", "1 Feb 2024"], "date", {}, [dt.date(2024, 1, 31), dt.date(2024, 2, 1)]),
        (["01/02/2024"], "date", {"date_order": "dmy"}, [dt.date(2024, 2, 1)]),
        (["1/31/2024 2:05 PM"], "datetime", {}, [dt.datetime(2024, 1, 31, 14, 5)]),
    ],
)
def test_values_typed_as_text_stay_text_until_dtypes_reads_them(ingest, texts, dtype, options, values):
    book = xlsx([["v"], *([text] for text in texts)])
    with pytest.warns(TableVaultWarning, match=f'typed as text. Pass dtypes={{"v": "{dtype}"}}'):
        assert ingest(book) == {"v": texts}
    assert ingest(book, dtypes={"v": dtype}, **options) == {"v": values}
    assert ingest(book, text_columns=["v"]) == {"v": texts}


def test_dtypes_reads_the_text_among_numbers_and_codes_need_no_warning(ingest):
    book = xlsx([["v", "id"], [1.5, "007"], ["1,234.5", "7"]])
    assert ingest(book, dtypes={"v": "float"}) == {"v": [1.5, 1234.5], "id": ["007", "7"]}


def test_an_ambiguous_date_is_not_guessed(ingest):
    with (
        pytest.warns(TableVaultWarning, match="date_order"),
        pytest.raises(TableVaultError, match="does not fit"),
    ):
        ingest(xlsx([["v"], ["01/02/2024"]]), dtypes={"v": "date"})


@pytest.mark.parametrize("options", [{"reader": 2}, {"ocr": True}])
def test_a_bad_option_is_refused(ingest, options):
    with pytest.raises(ArgumentError, match=f'^"?{next(iter(options))}"? '):
        ingest(xlsx([["v"], [1]]), **options)
