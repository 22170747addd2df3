"""Ingest from SQLite, and from a real PostgreSQL on loopback."""

import datetime as dt
import os
import shutil
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest
from postgres_server import PASSWORD, USER, running_postgres

from tablevault import ArgumentError, TableVault, TableVaultError, call

QUERY = "select id, item from orders order by id"


def shout(item):
    return item.upper()


@pytest.fixture(scope="module")
def server():
    with running_postgres() as url:
        yield url


@pytest.fixture
def postgres(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    return server


class Shop:
    def __init__(self, url):
        self.url = url
        self.run("drop table if exists orders")
        self.run("create table orders (id integer, item text)")
        self.run("insert into orders values (1, 'tea'), (2, 'jam')")

    def run(self, statement):
        if self.url.startswith("sqlite"):
            with closing(sqlite3.connect(self.url.removeprefix("sqlite:///"))) as connection, connection:
                connection.execute(statement)
        else:
            from adbc_driver_postgresql import dbapi

            with dbapi.connect(self.url, autocommit=True) as connection, connection.cursor() as cursor:
                cursor.execute(statement)


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, tmp_path):
    is_file = request.param == "sqlite"
    return Shop(f"sqlite:///{tmp_path}/my shop.db" if is_file else request.getfixturevalue("postgres"))


def cells(tv, table="orders"):
    return tv.get_arrow(table).to_pydict()


def test_refresh_runs_the_query_again_and_pays_only_for_changed_rows(tv, shop):
    tv.ingest("orders", shop.url, query=QUERY, primary_key="id")
    tv.build("loud", rows="orders", columns={"loud": call(shout, item="<<orders.item[self.key]>>")})
    explained = tv.explain("orders", 1, "item")
    assert (explained.state, explained.file.query) == ("ingested", QUERY) and QUERY in str(explained)
    before = tv.status().set_index("table").reason["orders"]
    assert tv.refresh() == []
    after = tv.status().set_index("table").loc["orders"]
    assert "last read at" in before and after.reason > before and not after.stale
    shop.run("update orders set item = 'rye' where id = 2")
    assert tv.plan().calls == 1
    done = tv.get_process(tv.refresh()[-1])
    assert (done.computed, done.reused, cells(tv, "loud")["loud"]) == (1, 1, ["TEA", "RYE"])
    assert tv.verify() == []


def test_upserted_rows_stay_and_forgotten_rows_stay_out(tv, shop):
    with pytest.raises(ArgumentError, match="needs a primary_key"):
        tv.ingest("orders", shop.url, query=QUERY, mode="append")
    tv.ingest("orders", shop.url, query=QUERY, primary_key="id", mode="upsert")
    tv.forget("orders", [2])
    shop.run("update orders set id = 3 where id = 1")
    tv.refresh()
    assert cells(tv) == {"id": [1, 3], "item": ["tea", "tea"]}


@pytest.mark.parametrize(
    "query", ["select nothing from orders", "delete from orders returning id", "select id, id from orders"]
)
def test_a_failed_query_changes_neither_the_table_nor_the_database(tv, shop, query):
    tv.ingest("orders", shop.url, query=QUERY)
    with pytest.raises(ArgumentError, match="query"):
        tv.ingest("orders", shop.url, query=query)
    assert tv.refresh() == []
    assert cells(tv) == {"id": [1, 2], "item": ["tea", "jam"]}


def test_a_query_may_be_empty_or_hold_what_looks_like_a_reference(tv, shop):
    tv.ingest("orders", shop.url, query="select id from orders where id > 5;", primary_key="id")
    assert cells(tv) == {"id": []}
    tv.ingest("other", shop.url, query="select '<<a.b>> {c}' as text -- a comment")
    assert cells(tv, "other") == {"text": ["<<a.b>> {c}"]}


def test_late_values_of_other_types_in_sqlite_are_exact(tv, tmp_path):
    shop = Shop(f"sqlite:///{tmp_path}/shop.db")
    query = """with recursive n(i) as (select 1 union all select i + 1 from n where i < 3000)
        select iif(i < 3000, null, 'late') as note, iif(i < 3000, 1, 1.23456789012) as price from n"""
    tv.ingest("orders", shop.url, query=query)
    assert tv.get_dataframe("orders").iloc[-1].tolist() == ["late", 1.23456789012]


def test_an_sqlite_file_moves_with_its_vault_and_a_lost_one_stops_no_other_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tv = TableVault("project/vault", author="alice")
    tv.ingest("orders", Shop("sqlite:///project/shop.db").url, query=QUERY)
    shutil.move("project", "moved")
    Shop("sqlite:///moved/shop.db").run("delete from orders where id = 1")
    (tv := TableVault("moved/vault", author="alice")).refresh()
    assert cells(tv)["item"] == ["jam"]
    os.remove("moved/shop.db")
    with pytest.raises(TableVaultError, match=r"there is no database.*(\n.*)*No other table changed"):
        tv.refresh()
    assert not os.path.exists("moved/shop.db")


def test_postgresql_types(tv, postgres):
    identifier = "548bfde3-0af4-49fb-856d-75d428af20b1"
    wanted = {
        "12345678901234567890.50::numeric": Decimal("12345678901234567890.50"),
        f"'{identifier}'::uuid": identifier,
        """'{"a": [1]}'::jsonb""": {"a": [1]},
        "array[1.5]": [Decimal("1.5")],
        "date '2024-01-31'": dt.date(2024, 1, 31),
        "'ab'::bytea": b"ab",
    }
    tv.ingest("t", postgres, query="select " + ", ".join(f"{each} as c{n}" for n, each in enumerate(wanted)))
    assert tv.get_dataframe("t").iloc[0].tolist() == list(wanted.values())
    for value in ("5::money", "'::1'::inet", "'infinity'::timestamp", "'infinity'::date"):
        with pytest.raises(ArgumentError, match=r'column "odd".*Cast it'):
            tv.ingest("t", postgres, query=f"select {value} as odd")


def test_a_query_that_fails_after_some_batches_leaves_the_table(tv, postgres):
    query = "select repeat('x', 1000) as text, 1 / ({} - i) as n from generate_series(1, 9000) i"
    tv.ingest("t", postgres, query=query.format(0))
    with pytest.raises(ArgumentError, match="division by zero"):
        tv.ingest("t", postgres, query=query.format(9000))
    assert tv.status().rows.tolist() == [9000]


def test_no_password_is_stored_or_printed(tv, postgres, monkeypatch):
    tv.ingest("t", postgres, query="select 1 as n")
    errors = []
    for url in (postgres.replace(USER, f"{USER}:{PASSWORD}"), f"{postgres}?password={PASSWORD}"):
        for source, query in ((url, "select 1"), (url, None), ([url], None)):
            with pytest.raises(ArgumentError, match="PGPASSWORD" if source is url else None) as error:
                tv.ingest("t", source, query=query)
            errors.append(str(error.value))
    monkeypatch.setenv("PGPASSWORD", f"{PASSWORD}-wrong")
    with pytest.raises(TableVaultError, match="authentication failed") as error:
        tv.refresh()
    assert PASSWORD not in str([*errors, error.value])
    assert not any(PASSWORD.encode() in each.read_bytes() for each in tv.path.rglob("*") if each.is_file())


def test_a_misspelt_name_in_double_quotes_is_no_text(tv, tmp_path):
    url = Shop(f"sqlite:///{tmp_path / 'shop.db'}").url
    with pytest.raises(TableVaultError, match="no such column: itme"):
        tv.ingest("orders", url, query='select id, "itme" as item from orders')
    tv.ingest("orders", url, query="""select "item" as "a ""b"" c", '"x"' as d from orders -- "y" """)
    assert tv["orders"].iloc[0].to_dict() == {'a "b" c': "tea", "d": '"x"'}
