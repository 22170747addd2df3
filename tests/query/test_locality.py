"""A trace names the tables that a query's rows depend on, and says how far one source row's effect goes."""

import msgspec
import pytest
from query.tables import query, rows_of, source, sources_of

from tablevault.builders.sql.running import with_locality
from tablevault.store.records import Trace

TABLES = {
    "p": {"id": [1, 2, 3, 4], "ref": [7, 8, 5, 7], "l": [[1, 2], [], [3], [4]]},
    "q": {"id": [5, 7, 9]},
}

LOCAL = [
    "from p where ref > 5 order by ref desc",
    "select id, 'left' as \"limit\", left(id::text, 1) as a from p",
    "from p join q on ref = q.id",
    "select p.id from p, q",
    "select a.id from p a, p b",
    "with c as (from p where ref > 5) from (from c) join q on ref = q.id",
    "from p, lateral (from q where q.id = ref)",
    "select id, unnest(l) as v from p",
    "select id from p union all select 0 from q",
]
LOCAL_TO_GROUPS = [
    "select ref, count(*) as n from p group by ref order by ref desc",
    "select ref, list(id) as ids from p group by all order by 1",
    "select count(*) from (from p where ref > 5)",
    "select distinct ref from p",
    "select ref from p union from q",
    "select ref, count(*) from p group by ref union all select id, 1 from q",
    "select id from p semi join q on ref = q.id",
    "select id from p semi join q on ref > 5",
]
NOT_LOCAL = [
    "from p limit 2",
    "from (from p offset 1)",
    "select distinct on (ref) id from p",
    "select id, rank() over (order by ref) as r from p",
    "from p qualify row_number() over (partition by ref) = 1",
    *(f"from p {kind} join q on ref = q.id" for kind in ("left", "right", "full", "anti")),
    "from p asof join q on ref >= q.id",
    "from p positional join q",
    "select ref from p except from q",
    "select ref from p intersect from q",
    "select ref from p group by ref having count(*) = 1",
    "select ref from p group by ref order by count(*)",
    "select ref, count(*) as n, -n as m from p group by ref order by m",
    "select ref, count(*) from p group by ref order by 2",
    "select distinct count(*) from p group by ref",
    "select ref, unnest(range(3 - count(*))) from p group by ref",
    "select count(*) from p group by ref union select 1",
    "from (select ref, count(*) as n from p group by ref) where n = 1",
    "select ref, count(*) from p group by rollup (ref)",
    "select columns('id') from p",
]
SUBQUERIES = [
    *(
        f"select id from p where ref not in ({inner})"
        for inner in (
            "select id from q",
            "from q",
            "from q select id",
            "table q",
            "with c as (from q) from c",
        )
    ),
    "select id from p where ref = any (from q)",
    "select id from p where ref > all (from q where id < 6)",
    "select id from p where exists (from q where id = ref)",
    "select id from p where exists (from q, p b where b.id = p.id)",
    "select id from p where 1 in (select 1 from q)",
    "select id from p where (id, ref) in (select 1, id from q)",
    "select id from p where ref in (values ((from q select max(id))))",
    "select id from p where ref in (select value from (unpivot q on id))",
    "select id, (from q where id = ref) as a from p",
    "select id, (select 1 from q limit 1) as a from p",
    "select id, array(from q) as a from p",
    "select id from p limit (from q select count(*))",
]


def sources(without=None):
    return [
        source(
            name,
            ["id"],
            **{c: [v for at, v in enumerate(cells) if (name, at) != without] for c, cells in table.items()},
        )
        for name, table in TABLES.items()
    ]


def names(result, row, table, number):
    found = [each for column in result.columns for each in sources_of(result.trace, result.rows, row, column)]
    return any(each.table == table and number in each.rows for each in found)


@pytest.mark.parametrize("text", LOCAL + LOCAL_TO_GROUPS + NOT_LOCAL + SUBQUERIES)
def test_a_trace_says_whether_it_is_local_and_the_text_gives_the_same_answer(text):
    trace = query(text, *sources()).trace
    assert (trace.is_local, trace.is_local_to_groups) == (text in LOCAL, text in LOCAL + LOCAL_TO_GROUPS)
    earlier = msgspec.structs.replace(trace, is_local=None, is_local_to_groups=None)
    assert with_locality(earlier, text) == trace


@pytest.mark.parametrize("text", LOCAL + LOCAL_TO_GROUPS)
def test_taking_a_source_row_away_affects_only_the_rows_that_name_it(text):
    before = query(text, *sources())
    for table, number in [("p", 0), ("p", 2), ("q", 1)]:
        others = [row for at, row in enumerate(rows_of(before)) if not names(before, at, table, number)]
        after = rows_of(query(text, *sources(without=(table, number))))
        if before.trace.is_local:
            assert after == others
        else:
            remaining = iter(after)
            assert all(row in remaining for row in others) and len(after) <= len(rows_of(before))


@pytest.mark.parametrize("text", SUBQUERIES)
def test_a_subquery_is_traced_however_it_is_written(text):
    trace = query(text, *sources()).trace
    reads = [*trace.conditions, *(read for each in trace.columns.values() for read in each)]
    assert ("q", ["id"]) in [(read.table, read.columns) for read in reads]


def test_an_earlier_trace_is_stored_as_it_was_and_is_not_local_if_it_misses_a_table():
    stored = b'{"columns":{"id":[{"table":"p","columns":["id"],"rows":"rows_0"}]}}'
    trace = msgspec.json.decode(stored, type=Trace)
    assert msgspec.json.encode(trace) == stored
    assert with_locality(trace, "select id from p").is_local is True
    assert with_locality(trace, "select p.id from p, q").is_local is False
