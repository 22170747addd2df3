"""Outlines, refusals, exact copies, repeatable results and limits."""

import subprocess
import sys

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from query.tables import FAILED, SourceRows, finder, query, rows_of, source, sources_of

from tablevault.builders.references.source import Source
from tablevault.builders.sql import sandbox
from tablevault.builders.sql.query_result import TableUse
from tablevault.builders.sql.running import outline, tables_named
from tablevault.errors import ArgumentError, NotFoundError
from tablevault.store.records import Trace
from tablevault.values.column import Column
from tablevault.values.plain import NOT_MADE, Artifact, FailureKind


def never(name):
    raise AssertionError(f"{name} was read")


UNREAD = finder(
    Source("promises", 3, ["file", "n", "promise", "keep"], ["file", "n"], never),
    Source("meta", 2, ["file", "party", "year"], ["file"], never),
    Source("meta(v2)", 2, ["file", "party"], ["file"], never),
)


def arrow(values):
    return Column(pa.chunked_array([pa.array(values)]))


def test_tables_are_named_with_their_selectors():
    text = 'with c as (from a) select year(d) - 1 from c, "labels(v2)", a where x in (from b)'
    assert tables_named(text) == [("a", None), ("labels", "v2"), ("b", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("selec 1", "syntax error"),
        ("delete from t", "one SELECT"),
        ("select 1; select 2", "one SELECT"),
        ("from 'data.csv'", "only the vault's tables"),
        ("from read_text('data')", "only the vault's tables"),
        ("select $a", "no parameters"),
        ("from t using sample 3", "varies"),
        *((f"select {each} from t", "varies") for each in ("random()", "now()", "uuid()", "current_date")),
        *((f"select {each} from t", "varies") for each in ("ago(d)", "age(d)", "(select today())")),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ArgumentError, match=message):
        tables_named(text)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("select file as f, party from meta where year > 1", ["f"]),
        ("select party from meta", None),
        ("select * from meta join promises using (file)", ["file", "n"]),
        ("select * from promises left join meta using (file)", ["file", "n"]),
        ("select a.file, b.file as other from meta a join meta b using (party)", ["file", "other"]),
        ("select b.file as other, a.file from meta a, meta b where a.party = b.file", ["file"]),
        ('select * from meta full join "meta(v2)" using (file)', ["file"]),
        ("select count(*), upper(party) as p, year from meta group by all", ["p", "year"]),
        ("select distinct party, year from meta", ["party", "year"]),
        ("select file, v, at_ from meta, unnest(party) with ordinality u(v, at_)", ["file", "at_"]),
        ("select file, v from meta, unnest(party) u(v)", None),
        ("from meta union all from meta", None),
        ("select count(*) from meta", []),
        (
            "select party from meta qualify row_number() over (partition by party order by year) = 1",
            ["party"],
        ),
        ("select year, row_number() over (partition by year) n from meta qualify n <= 1", ["year"]),
        ("from (select year, row_number() over (partition by year) n from meta) where 1 = n", ["year"]),
        ("from meta qualify row_number() over (partition by party) = 1", ["file"]),
        ("select party from meta qualify row_number() over (partition by party) <= 2", None),
        ("select party from meta qualify rank() over (partition by party order by year) = 1", None),
    ],
)
def test_the_default_key_is_told_without_reading_a_cell(text, key):
    assert outline(text, UNREAD).primary_key == key


def test_an_outline_names_what_is_read_and_suggests_near_names():
    found = outline('select m.*, promise from promises join "meta(v2)" m using (file)', UNREAD)
    assert found.columns == ["file", "party", "promise"]
    assert found.reads == {
        ("promises", None): TableUse(["file", "n", "promise"], False),
        ("meta", "v2"): TableUse(["file", "party"], True),
    }
    for text in ("select prty from meta", "select m.prty from meta m", "from meta join meta b using (prty)"):
        with pytest.raises(NotFoundError, match=r'no column "prty"\. Did you mean "party"'):
            outline(text, UNREAD)


def test_an_outline_goes_by_names_where_columns_cannot_be_loaded():
    def missing(name):
        raise NotFoundError("not made yet")

    find = finder(Source("t", 0, ["id", "l"], ["id"], missing))
    assert outline("select id, unnest(l) as v from t", find).columns == ["id", "v"]
    assert outline("select id, count(l) as n from t group by rollup (id)", find).columns == ["id", "n"]


def test_copies_keep_their_type_and_encoding():
    files = Column.of([Artifact("a.pdf", "1" * 64), Artifact("b.pdf", "2" * 64)]).but(folder="/files")
    vectors = Column.of([np.ones(2, np.float16), np.zeros(2, np.float16)])
    t = source("t", ["id"], id=[1, 2], f=files, j=[{"a": 1}, [1, "a"]], v=vectors, e=[None, None])
    for text in (
        "select a.* from t a join t b using (id)",
        "select id, first(f) f, any_value(j) j, arg_max(v, id) v, max(e) e from t group by id",
        "from t where id = 2 union all from t where id = 1",
    ):
        result = query(text, t, key=["id"])
        assert {n: c.digest for n, c in result.columns.items()} == {n: t.column(n).digest for n in t.names}
        assert result.columns["f"].folder == "/files"


def test_a_failed_condition_fails_only_the_groups_that_its_row_could_have_joined():
    keep, x = [True, FAILED, True, True], ["1", "not a number", NOT_MADE, "4"]
    t = source("t", ["id"], id=[1, 2, 3, 4], g=list("aabc"), keep=keep, x=x)
    result = query("select g, sum(x::int) as total from t where keep group by g", t, key=["g"])
    assert rows_of(result) == [("a", FAILED), ("b", FAILED), ("c", 4)]
    assert result.left_out == {"t": 1}
    failed = result.columns["total"].failed
    assert failed[0].cause == 'it reads the failed cell "keep" of "t", row 2: the model refused'
    assert [failed[0].kind, failed[1].kind] == [FailureKind.INHERITED, FailureKind.WAITING]
    trace = msgspec.convert(msgspec.to_builtins(result.trace), Trace)
    assert sources_of(trace, result.rows, 2, "total") == [
        SourceRows("t", None, ["x"], [3], "value"),
        SourceRows("t", None, ["keep", "g"], [3], "condition"),
    ]
    reads = [*trace.columns["total"], *trace.conditions]
    sources = [(read.table, read.selector, name, read.role) for read in reads for name in read.columns]
    assert sources[:2] == [("t", None, "x", "value"), ("t", None, "keep", "condition")]


@pytest.mark.parametrize(
    "text",
    [
        "select g, sum(x), avg(x), stddev(x), list(x)[:5], string_agg(id::text)[:40], first(x), "
        "any_value(id), arg_max(id, g), list(distinct id % 7), mode(id % 5), fsum(x) from t group by g",
        "select id, sum(x) over (partition by g), sum(x) over (partition by g order by id // 9), "
        "row_number() over (order by g), first_value(x) over (partition by g) from t order by g limit 500",
        "select id, avg(x) over (partition by g), lag(x) over (order by g) from t limit 500",
    ],
    ids=["groups", "moving windows", "windows"],
)
def test_threads_and_the_order_of_the_source_change_nothing(text, monkeypatch):
    chance, size = np.random.default_rng(0), 140_000  # more than one thread's share
    cells = {"id": np.arange(size), "g": chance.integers(0, 3, size), "x": chance.normal(size=size) ** 9}
    digests = []
    for threads in (1, 4):
        monkeypatch.setitem(sandbox._SEALED, "threads", threads)
        order = chance.permutation(size)
        result = query(text, source("t", ["id"], **{name: arrow(v[order]) for name, v in cells.items()}))
        digests.append({name: column.digest for name, column in result.columns.items()})
    assert digests[0] == digests[1]


def test_a_large_query_spills_and_leaves_nothing_behind(tmp_path):
    t = source("t", ["id"], id=arrow(np.arange(400_000)))
    text = "select id from t order by repeat(md5(id::text), 8)"
    with pytest.raises(ArgumentError, match="memory limit of 80MB"):
        query(text, t, memory_limit="80MB")
    assert len(query(text, t, memory_limit="80MB", spill_folder=tmp_path).columns["id"]) == 400_000
    assert not list(tmp_path.iterdir())


def test_the_time_limit_and_an_unknown_key():
    with pytest.raises(ArgumentError, match="time limit"):
        query("select sum(a * b) from range(100000) x(a), range(100000) y(b)", timeout=0.05)
    with pytest.raises(NotFoundError, match='Did you mean "one"'):
        query("select 1 as one", key=["ones"])


def test_results_do_not_load_duckdb():
    code = "import sys, tablevault.builders.sql.query_result; assert 'duckdb' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
