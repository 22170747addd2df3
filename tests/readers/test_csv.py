import csv
import io
import tempfile
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tablevault.errors import ArgumentError, TableVaultWarning
from tablevault.formats import limits
from tablevault.formats.tables.files import read_table
from tablevault.formats.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::tablevault.errors.TableVaultWarning")

CLEAN = 'id,name,price,day\n007,"Zoë, Ann",1234.5,2024-01-31\n7,NA,-0.25,2024-02-01\n'
EXPECTED = {
    "id": ["007", "7"],
    "name": ["Zoë, Ann", "NA"],
    "price": [1234.5, -0.25],
    "day": [date(2024, 1, 31), date(2024, 2, 1)],
}
GERMAN = "id;name;price;day\n007;Zoë, Ann;1.234,5;31.01.2024\n7;NA;-0,25;01.02.2024\n"


def read_in(folder, content, name="data.csv", **options):
    path = Path(folder) / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    columns = read_table(path, ReadOptions(**options))
    return {name: cells if isinstance(cells, list) else cells.to_pylist() for name, cells in columns.items()}


@pytest.fixture
def read(tmp_path):
    return lambda *arguments, **options: read_in(tmp_path, *arguments, **options)


@pytest.fixture
def column(read):
    """Read cells as one column of a semicolon-separated file."""
    return lambda cells, **options: read("k;v\n" + "".join(f"x;{cell}\n" for cell in cells), **options)["v"]


ORDINARY = {
    "clean": CLEAN,
    **{
        encoding: CLEAN.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "semicolons and decimal commas": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "sep line": "sep=;\r\n" + GERMAN,
    "title": "Sales report\n\n" + CLEAN,
    "padded title": "Sales report,,,\n,,,\n" + CLEAN,
    "title with a comma": "Sales, 2024\n\n" + GERMAN,
    "empty rows": "\n" + CLEAN.replace("\n7", "\n\n,,,\n7") + ",,,\n\n",
    "line of spaces": CLEAN.replace("\n7", "\n   \n7"),
    "padded header": CLEAN.replace("id,name,", " id ,name\u00a0,"),
    "space after commas": CLEAN.replace(", ", ",").replace(",", ", "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "one trailing delimiter": CLEAN.replace("31\n", "31,\n"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_files_read_like_the_clean_one(read, kind):
    assert list(read(ORDINARY[kind]).items()) == list(EXPECTED.items())


@pytest.mark.parametrize("above", ["Sales\n", "Sales,,,\n", "From,shop\nOn,2024-03-01\n\n"])
def test_a_less_plain_title_is_skipped_with_a_warning(read, above):
    line = above.count("\n") + 1
    with pytest.warns(TableVaultWarning, match=f"header_row={line}"):
        assert read(above + CLEAN) == EXPECTED
    assert read(above + CLEAN, header_row=line) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", " -3 "], [1, None, -3]),
        ([str(2**53 + 1), ""], [2**53 + 1, None]),
        ([str(2**70), "", "1"], [2**70, None, 1]),
        (["1.5", "2", "1e-05", "−.5"], [1.5, 2.0, 1e-05, -0.5]),
        (["0.30000000000000004", "1.000000000000000056e-01"], [0.1 + 0.2, 0.1]),
        (["1\u00a0234,5", "2,25"], [1234.5, 2.25]),
        (["TRUE", "false", ""], [True, False, None]),
        (["1/31/2024 2:05 PM", "2/1/2024 12:00 AM"], [datetime(2024, 1, 31, 14, 5), datetime(2024, 2, 1)]),
        (["31 Jan 2024", "1-Sept-2024"], [date(2024, 1, 31), date(2024, 9, 1)]),
        (["March 5, 2024"], [date(2024, 3, 5)]),
        (["2024/1/2"], [date(2024, 1, 2)]),
        (
            ["2024-01-31T14:05:00.25", "2024-02-01"],
            [datetime(2024, 1, 31, 14, 5, 0, 250000), datetime(2024, 2, 1)],
        ),
        (["2024-01-31T14:05:00Z"], [datetime(2024, 1, 31, 14, 5, tzinfo=UTC)]),
    ],
)
def test_types_are_inferred(column, cells, values):
    assert [(type(value), value) for value in column(cells)] == [(type(value), value) for value in values]


def test_an_offset_is_kept(column):
    (value,) = column(["2024-01-31 14:05+05:30"])
    assert (value.hour, value.utcoffset()) == (14, timedelta(hours=5, minutes=30))


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "7", "8"],
        ["NA", "N/A", "None", "null"],
        ["+4930123456", "4930123457"],
        ["12E3", "14"],
        ["yes", "no"],
        ["01/02/24"],
        [" indented", "nul\0", '5" nail', "１２"],
    ],
)
def test_text_stays_text(column, cells):
    assert column(cells) == cells


@pytest.mark.parametrize(
    ("cells", "cause", "options", "values"),
    [
        (["1.234", "5"], "more than one way", {"decimal": "."}, [1.234, 5.0]),
        (["1.234", "5"], 'decimal=","', {"decimal": ","}, [1234, 5]),
        (["1.1", "1.10"], "one number", {"decimal": "."}, [1.1, 1.1]),
        (["01/02/2024"], "date_order", {"date_order": "dmy"}, [date(2024, 2, 1)]),
        (["01/02/2024"], "date_order", {"date_order": "mdy"}, [date(2024, 1, 2)]),
        (["NA", "2"], "null_values", {"null_values": ["NA"]}, [None, 2]),
        (["1", "2", "(3)"], "not a number", {"text_columns": "v"}, ["1", "2", "(3)"]),
    ],
)
def test_an_ambiguous_column_stays_text_until_an_option_settles_it(column, cells, cause, options, values):
    with pytest.warns(TableVaultWarning, match=cause):
        assert column(cells) == cells
    assert column(cells, **options) == values


@pytest.mark.parametrize(
    "cells",
    [
        [str(2**53 + 1), "0.5"],
        ["0.12345678901234567890123"],
        ["1.5e999"],
        ["1.5e-999"],
        ["9" * 5000],
        ["1.5", "2,5"],
        ["192.168.100.200"],
        ["555 123 456"],
        ["2024-02-30"],
        ["13/01/2024", "01/13/2024"],
        ["2024-01-31T10:00+01:00", "2024-07-31T10:00+02:00"],
    ],
)
def test_a_column_that_would_lose_something_stays_text(column, cells):
    with pytest.warns(TableVaultWarning, match='data.csv: column "v" stays text'):
        assert column(cells) == cells


def test_the_rest_of_the_file_settles_the_decimal_mark(read):
    assert read("a;b\n1.234;0,5\n") == {"a": [1234], "b": [0.5]}
    assert read("a,b\n1.234,x\n") == {"a": [1.234], "b": ["x"]}
    with pytest.warns(TableVaultWarning, match="decimal"):
        assert read('a,b\n"1,2",x\n') == {"a": ["1,2"], "b": ["x"]}


@pytest.mark.parametrize("ragged", ["", "\n \n"], ids=["regular", "irregular"])
def test_empty_text_differs_from_null_unless_everything_is_quoted(read, ragged):
    assert read('a,b\n1,""\n2,\n' + ragged) == {"a": [1, 2], "b": ["", None]}
    assert read('"a","b"\n"1",""\n"2","5"\n' + ragged) == {"a": [1, 2], "b": [None, 5]}


def test_ragged_rows_stop_the_read_until_an_option_settles_them(read):
    content = 'a,b\n"x\ny",1\nshort\nlong,2,3\n'
    with pytest.raises(ArgumentError, match=r'data.csv, line 4: this row has 1 cell.*ragged="pad"'):
        read(content)
    assert read(content, ragged="pad") == {
        "a": ["x\ny", "short", "long"],
        "b": [1, None, 2],
        "column_3": [None, None, 3],
    }
    with pytest.warns(TableVaultWarning, match="skipped: 2, the first at line 4"):
        assert read(content, ragged="skip") == {"a": ["x\ny"], "b": [1]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n,,\n", "is empty"),
        ("a,b,a \n1,2,3\n", 'line 1: columns 1 and 3 are both named "a"'),
        ("1,2\n3,4\n", "line 1: .*header_row=0"),
        ("Who,,Sales,\nid,name,q1,q2\n1,a,2,3\n", "line 1: .*header_row=2"),
        ("a,b;c\n1,2;3\n", "line 1: .*delimiter="),
        ('a,b\n1,"open\n2,x\n', "line 2: the quote"),
        ("a,b\n" + "1,x\n" * 99 + '1,"open\n2,x\n', "line 101: the quote"),
        ("text\nHello, world\nBye, all\n", "line 2: this row has 2 cells"),
        ("price\n1,5\n2,5\n", "line 2: .*delimiter="),
        (b"PK\x03\x04\x14\0\0\0\xff", "binary"),
        (bytes(range(256)), "binary"),
    ],
)
def test_an_unreadable_file_gets_an_error_with_its_cause(read, tmp_path, content, message):
    with pytest.raises(ArgumentError, match=f"^data.csv.*{message}") as caught:
        read(content)
    assert str(tmp_path) not in str(caught.value)


def test_options_settle_the_layout(read):
    assert read("a,b\n1,Привет\n".encode("cp1251"), encoding="cp1251") == {"a": [1], "b": ["Привет"]}
    assert read("1,2\n", header_row=0) == {"column_1": [1], "column_2": [2]}
    assert read("a,b;c\nx,y;3\n", delimiter=";") == {"a,b": ["x,y"], "c": [3]}
    assert read("a\tb\n1\t2\n", "data.txt", format="tsv", text_columns=["*"]) == {"a": ["1"], "b": ["2"]}
    assert read('"not csv\na,b\n1,2\n', header_row=2) == {"a": [1], "b": [2]}


def test_unnamed_columns_are_named_by_position(read):
    assert read(",a\nx,y\nz,w\n") == {"column_1": ["x", "z"], "a": ["y", "w"]}


def test_a_header_alone_gives_empty_columns(read):
    assert read("a,b") == {"a": [], "b": []}


def test_a_single_column_keeps_other_delimiters(read):
    assert read("tags\na;b\nc\nd|e\nf\n") == {"tags": ["a;b", "c", "d|e", "f"]}
    assert read("text\nHello, world\nBye\n", "data.tsv") == {"text": ["Hello, world", "Bye"]}


def test_stray_quotes_in_tsv_are_text(read):
    assert read('a\tb\n"Hi," I said\t"open\n', "data.TSV") == {"a": ['"Hi," I said'], "b": ['"open']}


def test_a_row_of_totals_is_refused_until_an_option_settles_it(read):
    text = "k,n\n1,1\n2,2\nTotal,3\n"
    with pytest.raises(ArgumentError, match=r'looks like totals\. Pass totals_row="skip"'):
        read(text)
    assert read(text, totals_row="skip") == {"k": [1, 2], "n": [1, 2]}
    with pytest.warns(TableVaultWarning, match='"Total" is not a number'):
        assert read(text, totals_row="keep") == {"k": ["1", "2", "Total"], "n": [1, 2, 3]}
    assert read("k,n\na,1\nb,2\n", totals_row="skip")["n"] == [1, 2]


@pytest.mark.parametrize(("first", "second"), [("31", "4.5"), ("2024-01-31", "2024-02-01")])
def test_a_first_row_that_looks_like_data_is_not_taken_for_names(read, first, second):
    text = f"Ann,{first}\nBob,{second}\n"
    with pytest.raises(ArgumentError, match=f'"{first}" looks like the cells below it.*header_row=0'):
        read(text)
    assert read(text, header_row=0)["column_1"] == ["Ann", "Bob"]
    assert list(read(text, header_row=1)) == ["Ann", first]


def test_months_and_years_above_numbers_are_names(read):
    assert read("shop,2024-01,2023\na,1,2\n") == {"shop": ["a"], "2024-01": [1], "2023": [2]}


def test_a_late_cell_decides_the_type(read):
    cells = read("k,v\n" + "x,7\n" * 50_000 + "x,007\n")["v"]
    assert (len(cells), cells[0], cells[-1]) == (50_001, "7", "007")


@settings(deadline=None)
@given(
    rows=st.lists(st.lists(st.text('a,;"\r\n \0é', max_size=6), min_size=2, max_size=2), max_size=6),
    irregular=st.booleans(),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_survives(rows, irregular, quoting):
    buffer = io.StringIO()
    csv.writer(buffer, quoting=quoting).writerows([["k", "a", "b"], *(["x", *row] for row in rows)])
    with tempfile.TemporaryDirectory() as folder:
        columns = read_in(folder, (buffer.getvalue() + " \n" * irregular).encode("utf-8-sig"), delimiter=",")
    assert list(zip(columns["a"], columns["b"], strict=True)) == [(a or None, b or None) for a, b in rows]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, "format must be one of"),
        ({"encoding": "base64"}, "not a text encoding"),
        ({"delimiter": ";;"}, "one character"),
        ({"header_row": True}, "header_row must be"),
        ({"header_row": 9}, "line 9: header_row points here"),
        ({"sheet": 0}, "position from 1"),
        ({"sheet": "A"}, "sheet applies to excel"),
        ({"text_columns": [1]}, "list of texts"),
        ({"text_columns": ["prize"]}, 'Did you mean "price"'),
    ],
)
def test_bad_options_are_refused(read, options, message):
    with pytest.raises(ArgumentError, match=message):
        read(CLEAN, **options)


def test_options_round_trip_as_plain_values():
    options = ReadOptions(delimiter="tab", header_row=0, text_columns="id")
    assert options.given() == {"delimiter": "\t", "header_row": 0, "text_columns": ["id"]}
    assert ReadOptions(**options.given()) == options


def test_missing_unknown_and_oversized_files_are_refused(read, tmp_path):
    with pytest.raises(ArgumentError, match=r"^gone\.csv cannot be read"):
        read_table(tmp_path / "gone.csv", ReadOptions())
    with pytest.raises(ArgumentError, match="Pass format="):
        read(CLEAN, "data.dat")
    with pytest.raises(ArgumentError, match="columns, and the limit is"):
        read(",".join(f"c{n}" for n in range(limits.MAX_COLUMNS + 1)))
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_TABLE_BYTES + 1)
    with pytest.raises(ArgumentError, match="bytes, and the limit is"):
        read_table(tmp_path / "huge.csv", ReadOptions())
