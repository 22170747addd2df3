import datetime as dt
import time
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import column, execute, module, write, write_docs

from tablevault import ArgumentError, NotFoundError, TableVault
from tablevault.store import disk


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    tv = TableVault(tmp_path_factory.mktemp("sql") / "vault", author="alice")
    write_docs(tv, {10: "a", 20: "b", 30: "c"})
    write(tv, "doc-sizes", {"id": [10, 20, 30], "Size": [3, 1, 2], "unit": ["k", "m", "k"]}, "id")
    return tv


def rows(frame):
    return frame.astype(object).where(frame.notna(), None).to_numpy().tolist()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("select count(*) from docs", [[3]]),
        ("select text from DOCS join doc_sizes using (id) order by size limit 2", [["b"], ["c"]]),
        ('select d.text from docs d, "doc-sizes" s where d.id = s.id and s.SIZE = 3', [["a"]]),
        ("select unit from docs natural join doc_sizes where text = 'b'", [["m"]]),
        ("select docs from docs limit 1", [[{"id": 10, "text": "a"}]]),
        ("select d.* from docs d limit 1", [[10, "a"]]),
        ("select #2 from docs limit 1", [["a"]]),
        ("select b from docs t(a, b) limit 1", [["a"]]),
        ("select columns('t.*t') from docs limit 1", [["a"]]),
        ("select * exclude (id) from docs limit 1;", [["a"]]),
        ("with docs as (select id + 1 as n from docs) select max(n) from docs", [[31]]),
        ("with recursive r(n) as (select 1 union all select n + 1 from r where n < 2) from r", [[1], [2]]),
        ("with a as (with b as (from docs) from b) from (with c as (from a) select max(id) from c)", [[30]]),
        ("with a as (select 'é (with' as t) from (with docs as (from a) from docs)", [["é (with"]]),
        (
            "with recursive docs as (select max(id) n from docs union select 1 from docs) from docs",
            [[30], [1]],
        ),
        (
            "from (with recursive r(k, n) using key (k) as "
            "(select 1, 1 union select k, n + 1 from recurring.r where n < 3) select n from r)",
            [[3]],
        ),
        ("select count(*) from docs a, DOCS b where a.id < b.id", [[3]]),
        ("select count(*) from (select id from docs) a, (select * from Docs) b where b.text = 'a'", [[3]]),
        ("select id from docs where id in (select id from doc_sizes where unit = 'm')", [[20]]),
        ("pivot (select unit, size from doc_sizes) on unit in ('k', 'm') using sum(size)", [[5, 1]]),
        ("select column_name from (describe docs)", [["id"], ["text"]]),
        ("select sum(range) from range(4)", [[6]]),
        ("select interval 2 day, map {'a': 1}", [[dt.timedelta(2), {"a": 1}]]),
    ],
)
def test_a_query_gets_every_column_that_it_uses(shared, query, expected):
    assert rows(shared.sql(query)) == expected


def test_row_positions_appear_only_when_named(shared):
    assert list(shared.sql("select * from docs")) == ["id", "text"]
    assert rows(shared.sql("select * from docs where _row = 1")) == [[20, "b", 1]]
    assert rows(shared.sql("select _row, * from docs order by id desc limit 1")) == [[2, 30, "c"]]


def test_repeated_names_are_numbered(shared):
    assert list(shared.sql("select a.id, b.id from docs a, docs b")) == ["id", "id_1"]


def test_columns_that_differ_only_in_case_can_each_be_named(tv):
    write(tv, "t", {"a": [1], "A": [2], "a_1": [3]})
    assert rows(tv.sql("select A_2, a_1 from t")) == [[2, 3]]


def test_parameters_are_values_and_never_sql(shared):
    assert rows(shared.sql("select id from docs where text = ?", parameters=["b"])) == [[20]]
    assert rows(shared.sql("select id from docs where text = $t", parameters={"t": "' or 1=1 --"})) == []


def test_instances_versions_and_aliases_can_be_named(tv):
    write(tv, "t", {"n": [1]})
    write(tv, "t", {"n": [2]}, version="other")
    write(tv, "t", {"n": [3]})
    first = tv.get_table_instances("t")[0]
    tv.rename_table("t", "u")
    query = f'select a.n, b.n, c.n from "u({first})" a, "t(other)" b, t c'
    assert rows(tv.sql(query)) == [[1, 2, 3]]
    tv.delete_instance("u", first)
    with pytest.raises(NotFoundError, match="was deleted"):
        tv.sql(query)


def test_values_come_back_exactly(tv):
    data = {
        "big": [2**62 + 1, None],
        "huge": [2**80 + 1, None],
        "mixed": ["007", {"on": dt.date(2020, 1, 2)}],
        "money": [Decimal("1.10"), None],
        "when": [dt.datetime(2020, 1, 2, 3, tzinfo=dt.UTC), None],
        "items": [[2**62 + 1, None], []],
        "nothing": [None, None],
        "raw": [b"\xff", None],
    }
    write(tv, "t", pd.DataFrame(data, dtype=object))
    assert rows(tv.sql("select * from t")) == [list(row) for row in zip(*data.values(), strict=True)]
    assert rows(tv.sql("select sum(big), sum(big) * 4 from t")) == [[2**62 + 1, 2**64 + 4]]


def test_filters_follow_sql_for_every_type(tv):
    vectors = pa.array([[1, 0], [0, 1]], pa.list_(pa.float32(), 2))
    half = pa.array(np.array([1, 2], np.float16))
    data = {"x": [float("nan"), 1.0], "u": pa.array([2**63 + 1, 1], pa.uint64()), "v": vectors, "h": half}
    write(tv, "t", pa.table(data))
    assert rows(tv.sql("select _row from t where x > 5")) == [[0]]
    assert rows(tv.sql(f"select u from t where u > {2**63}")) == [[2**63 + 1]]
    assert rows(tv.sql("select h from t order by array_distance(v, [0, 1]::float[2]) limit 1")) == [[2]]


def test_columns_that_a_query_does_not_use_are_not_read(tv):
    write_docs(tv, 3)
    disk.remove(next(tv.path.glob("tables/docs/*/data/*text.parquet")))
    assert rows(tv.sql("with ids as (select id from docs) select * from ids where id = 2")) == [[2]]


@pytest.mark.parametrize(
    ("query", "error", "message"),
    [
        ("select * from doks", NotFoundError, 'Did you mean "docs"'),
        ("select * from _call", NotFoundError, 'Did you mean "_calls"'),
        ("select txt from docs", NotFoundError, 'no column "txt". Did you mean "text"'),
        ("select d.txt from docs d", NotFoundError, 'Did you mean "text"'),
        ('select * from "docs(nope)"', NotFoundError, 'version "nope"'),
        ("select * from docs(base)", ArgumentError, "double quotes"),
        ("with a as (from docs) (with b as (from a) from b)", ArgumentError, "takes one WITH"),
        ("with a as (select 'éé') ( /* */ WITH docs as (from a) from docs)", ArgumentError, "takes one WITH"),
        ("with a as (with b as (from docs) from b) from b", NotFoundError, 'no table "b"'),
        ("selec 1", ArgumentError, "syntax error"),
        ("select text::int from docs", ArgumentError, "Conversion"),
        ("select id, count(*) from docs", ArgumentError, "GROUP BY"),
        ("select ?", ArgumentError, "cannot be run"),
        ("select 'infinity'::date", ArgumentError, "cast it to text"),
        ("select '24:00:00'::time", ArgumentError, "cast it to text"),
        ("", ArgumentError, "one SELECT"),
        (None, ArgumentError, "a query is text"),
        ("select 1; select 2", ArgumentError, "one SELECT"),
        ("delete from docs", ArgumentError, "one SELECT"),
        ("with x as (delete from docs returning *) select * from x", ArgumentError, "one SELECT"),
        ("create table x as select 1", ArgumentError, "one SELECT"),
        ("set memory_limit = '1TB'", ArgumentError, "one SELECT"),
        ("load json", ArgumentError, "one SELECT"),
        ("show tables", ArgumentError, "_tables"),
    ],
)
def test_a_bad_query_gets_a_clear_error_and_changes_nothing(shared, query, error, message):
    before = len(shared.get_log())
    with pytest.raises(error, match=message):
        shared.sql(query)
    assert len(shared.get_log()) == before


@pytest.mark.parametrize(
    "options",
    [{"timeout": 0}, {"timeout": "1"}, {"memory_limit": "lots"}, {"parameters": "a"}, {"parameters": [int]}],
)
def test_bad_options_are_refused(shared, options):
    with pytest.raises(ArgumentError):
        shared.sql("select ?", **{"parameters": [1]} | options)


def test_no_other_file_is_read_or_written(shared, tmp_path):
    (path := tmp_path / "other.csv").write_text("word\nprivate\n")
    for query in (
        f"select * from '{path}'",
        f"select * from read_csv('{path}')",
        f"select (select content from read_text('{path}'))",
        f"select * from query_table('{path}')",
        f"copy docs to '{tmp_path}/out.csv'",
        f"attach '{tmp_path}/out.db'",
    ):
        with pytest.raises((ArgumentError, NotFoundError)) as caught:
            shared.sql(query)
        assert "private" not in str(caught.value)
    assert list(tmp_path.iterdir()) == [path]
    settings = (
        "select current_setting('enable_external_access'), current_setting('autoload_known_extensions')"
    )
    assert rows(shared.sql(settings)) == [[False, False]]


def test_a_query_stops_at_its_time_limit(shared):
    start = time.monotonic()
    with pytest.raises(ArgumentError, match=r"time limit of 0\.2 s"):
        shared.sql("select max(hash(range)) from range(1000000000000)", timeout=0.2)
    assert time.monotonic() - start < 10


@pytest.mark.parametrize(
    "query", ["select * from range(10000000000)", "select count(distinct range) from range(100000000)"]
)
def test_a_query_and_its_result_stop_at_the_memory_limit(shared, query):
    with pytest.raises(ArgumentError, match="memory limit of 20MB"):
        shared.sql(query, memory_limit="20MB")


def test_a_query_inside_a_function_is_lineage_and_is_checked_before_reuse(tv, calls):
    write_docs(tv, 1)
    write(tv, "sizes", {"n": [1, 2], "other": [0, 0]})
    module(
        tv,
        """
        from tablevault import current_vault
        def total(text):
            query = "select sum(n) + (select count(author) * 0 from _tables) as n from sizes"
            return note(int(current_vault().sql(query)["n"][0]))
        """,
    )
    builder = column("total", "total")
    assert execute(tv, "out", total=builder)["total"] == calls.take() == [3]
    read = tv.sql("select source_table, source_column from _lineage where field = 'current_vault()'")
    assert sorted(rows(read)) == [["_tables", "author"], ["sizes", "n"]]
    write(tv, "sizes", {"n": [1, 2], "other": [5, 5]})
    assert (execute(tv, "out", total=builder)["total"], calls.take()) == ([3], [])
    write(tv, "sizes", {"n": [1, 9], "other": [5, 5]})
    assert execute(tv, "out", total=builder)["total"] == calls.take() == [10]
