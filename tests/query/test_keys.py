"""A query's key may hold null, and such a row is a row like any other."""

import json

import pytest
from support import cells, note, write

from tablevault import call
from tablevault.errors import NotFoundError
from tablevault.values.column import Column
from tablevault.values.keys import find_rows


def noted(value):
    return note(value)


def total(values):
    return int(values.sum())


@pytest.fixture
def shop(tv):
    write(tv, "t", {"id": [1, 2, 3, 4], "city": ["Oslo", None, "Rome", None]}, "id")
    write(tv, "orders", {"oid": [1, 2, 3], "id": [1, 1, 9]}, "oid")
    return tv


def test_null_is_a_group(shop, calls, tmp_path):
    tv = shop
    columns = {
        "size": call(noted, value="<<self.n[index]>>"),
        "ids": call(total, values="<<t.id[self.key]>>"),
        "again": call(total, values="<<t.id[city::self.city]>>"),
    }
    tv.build("g", rows="select city, count(*) as n from t group by city", columns=columns)
    made = cells(tv, "g")
    assert (made["city"], made["n"], calls.take()) == (["Oslo", "Rome", None], [1, 1, 2], [1, 1, 2])
    assert made["ids"] == made["again"] == [1, 3, 6]
    assert tv.explain("g", None, "n").value == tv.explain("g", float("nan"), "n").value == 2

    tv.correct("g", None, "size", 20)
    tv.confirm("g", [None, "Oslo"], "ids")
    tv.build("copy", rows="g", columns={"size": "<<g.size[self.key]>>"})
    tv.build("back", rows="t", columns={"n": "<<g.n[city::<<t.city[self.key]>>]>>"})
    assert cells(tv, "back")["n"] == [1, 2, 1, 2]

    write(tv, "t", {"id": [0, 1, 2, 3, 4], "city": ["Bonn", "Oslo", None, "Rome", None]}, "id")
    calls.take()
    tv.refresh()
    assert cells(tv, "copy") == {"city": ["Bonn", "Oslo", "Rome", None], "size": [1, 1, 1, 20]}
    assert calls.take() == [1]
    assert tv.explain("copy", None, "size").value == 20
    tv.export("g", tmp_path / "g.jsonl")
    assert json.loads((tmp_path / "g.jsonl").read_text().splitlines()[-1])["size"] == 20
    assert [
        each["key"] for each in json.loads((tmp_path / "g.jsonl.provenance.json").read_text())["corrections"]
    ] == [None]

    tv.withdraw_correction("g", None, "size")
    edited = tv.get_dataframe("g")
    edited.loc[3, "again"] = 7
    write(tv, "g", edited)
    assert [cells(tv, "g")[name][3] for name in ("size", "again")] == [2, 7]


def test_an_unmatched_row_of_a_left_join_stays(shop, calls):
    tv = shop
    tv.build("j", rows="from t left join orders using (id)", columns={"v": call(noted, value="<<self.key>>")})
    assert calls.take() == [[1, 1], [1, 2], [2, None], [3, None], [4, None]]
    tv.correct("j", (3, None), "v", [0])
    tv.build(
        "k", rows="j", where="id > 2", columns={"v": "<<j.v[self.key]>>", "city": "<<t.city[self.key]>>"}
    )
    assert cells(tv, "k") == {
        "id": [3, 4],
        "oid": [None, None],
        "v": [[0], [4, None]],
        "city": ["Rome", None],
    }
    assert "Rome" in str(tv.explain("j", (3, None), "city"))
    with pytest.raises(NotFoundError, match="no row with the key"):
        tv.explain("j", (3, "not a number"), "v")

    write(tv, "orders", {"oid": [1, 2, 4], "id": [1, 1, 2]}, "oid")
    tv.refresh()
    assert calls.take() == [[2, 4]]
    assert cells(tv, "j")["v"][3] == [0]


def test_null_still_equals_nothing_outside_keys(shop):
    others = call(total, values="<<t.id[city::<<t.city[self.key]>>]>>")
    shop.build("o", rows="t", columns={"ids": others})
    assert cells(shop, "o")["ids"] == [1, 0, 3, 0]


@pytest.mark.parametrize("length", [3, 100])
def test_only_null_finds_a_null_key(length):
    key = [Column.of([None, *range(1, length)])]
    assert find_rows(key, [Column.of([2, None, "x", 0.5])]).tolist() == [2, 0, -1, -1]


def test_a_correlated_count_is_traced(shop):
    shop.build("n", rows="select id, (select count(*) from orders where orders.id = t.id) n from t")
    assert cells(shop, "n")["n"] == [2, 0, 0, 0]
    read = shop.explain("n", 1, "n").inputs
    assert {each.key for each in read if each.table == "orders"} == {1, 2}


def test_the_first_row_of_each_partition_has_the_partition_as_its_key(tv):
    write(tv, "log", {"id": [1, 1, 2], "day": [1, 2, 1]})
    tv.build("last", rows="from log qualify row_number() over (partition by id order by day desc) = 1")
    assert cells(tv, "last") == {"id": [1, 2], "day": [2, 1]}
    assert tv.explain("last", 1, "day").value == 2
