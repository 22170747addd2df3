"""Empty results, and the slips of a new user."""

import duckdb
import pyarrow as pa
import pytest
from support import cells

from tablevault import ArgumentError, NotFoundError, TableReferenceError, TableVaultWarning, call
from tablevault.builders.sql.sandbox import planning_sandbox

RECORDS = [[{"what": "a", "cost": 1}], [{"what": "b", "cost": 2}]]
ASK = {"x": call("work.ask", prompt="<<self.what[index]>>")}


@pytest.mark.parametrize("key", [None, ["id", "what"]])
def test_spread_keeps_its_fields_while_no_list_has_a_record(tv, ingest, calls, key):
    ingest("docs", id=[1, 2], found=RECORDS)
    tv.build("out", rows="docs", explode="found", spread=True, primary_key=key, columns=ASK)
    tv.build("total", rows="select count(upper(what)) n, sum(cost) as cost from out")
    schema, before = tv.get_arrow("out").drop_columns("x").schema, cells(tv, "out")
    calls.take()
    ingest("docs", id=[1, 2], found=[[], []])
    tv.refresh()
    assert tv.get_arrow("out").drop_columns("x").schema == schema and cells(tv, "total")["n"] == [0]
    ingest("docs", id=[1, 2], found=RECORDS)
    tv.refresh()
    assert cells(tv, "out") == before and calls.take() == []


def test_spread_fails_its_fields_when_every_list_is_failed(tv, ingest):
    def records(text):
        return [{"size": 1 // len(text)}]

    ingest("docs", id=[1], text=["a"])
    found = {"found": call(records, text="<<docs.text[self.key]>>")}
    tv.build("found", rows="docs", columns=found, on_error="continue")
    tv.build("out", rows="found", explode="found", spread=True)
    ingest("docs", id=[1], text=[""])
    tv.refresh()
    assert tv.get_marks("out")[["column", "state"]].to_numpy().tolist() == [["size", "failed"]]


def test_a_first_spread_of_no_records_says_why_a_field_is_missing(tv, ingest):
    ingest("docs", id=[1], found=[[]])
    with pytest.raises(TableReferenceError, match='No list in "found" has a record yet'):
        tv.build("out", rows="docs", explode="found", spread=True, columns=ASK)


def test_slips_are_answered_with_what_to_write(tv, ingest):
    ingest("docs", id=[1, 2], what=["a", "b"])
    with pytest.raises(TableReferenceError, match=r"write <<docs.what\[self.key\]>>"):
        tv.build("out", rows="docs", where="id > 1", columns=ASK)
    with pytest.raises(NotFoundError, match="single quotes: 'fiction'"):
        tv.build("out", rows="docs", where='what = "fiction"')
    with pytest.raises(ArgumentError, match=r"Could not convert string 'a' to BOOL$"):
        tv.build("out", rows="docs", where="what")
    with pytest.raises(ArgumentError, match=r"in every row.*write <<docs.what\[self.key\]>>"):
        tv.build("out", rows="docs", columns={"x": "<<docs.what>>"})
    tv.build("out", rows="docs", columns={"x": "<<docs.what[index::0:]>>", "at": "<<self.index>>"})
    assert cells(tv, "out") == {"id": [1, 2], "x": [["a", "b"]] * 2, "at": [0, 1]}


def test_a_short_file_that_names_a_table_is_never_passed_over_in_silence(tv, ingest, tmp_path):
    ingest("docs", id=[1, 2])
    (flow := tmp_path / "flow").mkdir()
    (flow / "copy.yaml").write_text("rows: docs")
    (flow / "big.yaml").write_text("rows: copy\nwere: id > 1")
    (flow / "settings.yaml").write_text("rows: all\ntimeout: 5")
    with pytest.warns(TableVaultWarning, match='no table "big" is made. big.yaml, line 2: .*"where"'):
        tv.run(flow)
    assert tv.get_tables() == ["copy", "docs"]


def test_build_and_the_short_file_take_the_limits_of_a_query(tv, ingest, tmp_path):
    ingest("docs", id=[1, 2])
    with pytest.raises(ArgumentError, match=r"memory_limit is a size.*lots"):
        tv.build("out", rows="docs", where="id > 1", memory_limit="lots")
    (flow := tmp_path / "flow").mkdir()
    (flow / "out.yaml").write_text("rows: from docs\ntimeout: 7200\nmemory_limit: 3GB")
    tv.run(flow)
    settings = tv.explain("out", 1, "id").settings
    assert (settings["timeout"].value, settings["memory_limit"].value) == (7200, "3GB")


def test_a_tree_draws_the_sources_of_a_cell_once(tv, ingest):
    ingest("docs", id=[1], text=["only"])
    tv.build("loud", rows="docs", columns={"x": call("work.ask", prompt="<<docs.text[self.key]>>")})
    tv.build("twice", rows="loud", samples=2)
    tv.build("out", rows="select 1 as id, max(x) as x from twice", primary_key="id")
    cell = tv.explain("out", 1, "x")
    assert str(cell).count("docs.text[1]") == str(cell).count("(as above)") == 1
    assert [each.inputs[0].inputs[0].value for each in cell.inputs] == ["only", "only"]


def test_a_build_opens_one_database(tv, ingest, monkeypatch):
    ingest("docs", id=[1, 2])
    tv.build("first", rows="from docs")
    opened, connect = [], duckdb.connect
    monkeypatch.setattr(duckdb, "connect", lambda **given: opened.append(given) or connect(**given))
    tv.build("second", rows="from docs")
    assert len(opened) == 1


def test_planning_shares_no_table_and_stays_sealed(tmp_path):
    (tmp_path / "own.csv").write_text("a\n1\n")
    with planning_sandbox() as one:
        one.register("docs", pa.table({"a": [1]}))
        assert one.connection.sql("select current_setting('TimeZone')").fetchall() == [("UTC",)]
        for text in ("from docs", f"from '{tmp_path}/own.csv'", "set enable_external_access = true"):
            with pytest.raises(ArgumentError), planning_sandbox() as other:
                other.connection.execute(text)


def test_an_exploded_table_with_no_columns_follows_a_new_source_column(tv, ingest):
    ingest("docs", id=[1, 2], items=[["a", "b"], ["c"]])
    tv.build("out", rows="docs", explode="items")
    ingest("docs", id=[1, 2], items=[["a", "b"], ["c"]], year=[7, 8])
    tv.refresh()
    assert cells(tv, "out") == {"id": [1, 1, 2], "year": [7, 7, 8], "position": [0, 1, 0], "items": [*"abc"]}
    for column in ("year", "items"):
        assert [(each.key, each.column) for each in tv.explain("out", (2, 0), column).inputs] == [(2, column)]


def test_a_file_of_rows_may_stand_beside_other_builders(tv, ingest, tmp_path):
    ingest("docs", id=[1], text=["a"])
    (folder := tmp_path / "flow" / "out").mkdir(parents=True)
    (folder / "index.yaml").write_text("rows: docs\nprimary_key: id")
    (folder / "more.yaml").write_text("again: <<self.text[index]>>")
    tv.run(folder.parent)
    assert cells(tv, "out") == {"id": [1], "text": ["a"], "again": ["a"]}
