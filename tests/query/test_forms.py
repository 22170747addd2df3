"""Each form of SQL gives what DuckDB gives, in an order that shuffling the sources does not change."""

import random

import duckdb
import pyarrow as pa
import pytest
from query.tables import FAILED, finder, query, rows_of, source

from tablevault.builders.sql.running import outline
from tablevault.errors import ExecutionError

T = {
    "id": [1, 2, 3, 4, 5, 6],
    "g": ["a", "b", "a", None, "c", "b"],
    "x": [5, 3, None, 3, 1, 8],
    "l": [[1, 2], [], None, [3], [4, 4], [5]],
    "s": [{"p": n, "q": "z"} for n in range(6)],
}
U = {"g": ["a", "b", "d"], "w": [10, 20, 3]}

BY_CELL = [
    "select * from t",
    "from t select ID, x + 1, upper(g), g.lower() as low, s.p, t.s.q, struct_pack(x, g) as r, -x",
    "select * exclude (l) replace (x + 1 as x) rename (g as h) from t where x > 2 and g is not null",
    "select x + 1 as y, y * 2 as z from t where y > 4",
    "select [v + x for v in l if v > 1] as a, list_transform(l, lambda x: x + id) as b from t",
    "select case when x between 1 and 3 then 'it''s' else g end, g like 'a%', x in (1, 3) from t",
    "select * from t join u using (g)",
    "select * from t left join u using (g)",
    "select * from t right join u using (g)",
    "select *, t.g as tg, u.g as ug from t full join u using (g)",
    "select u.*, id from t natural join u",
    "select * from t, u where x < w",
    "select * from t left join u on x = w",
    "select a.id, b.id, w from t a join t b using (g) join u using (g)",
    "select id from t semi join u using (g)",
    "select id from t anti join u on x = w",
    "select g, count(*), sum(x), avg(x), min(x), max(id), median(x), stddev(x) from t group by g",
    "select upper(g) as h, sum(x) as x from t group by 1 having x > 3 order by -sum(id)",
    "select x % 2, count(*) filter (where id > 2) + 1 as n from t group by x % 2",
    "select g, count(distinct x), string_agg(g || id, '-' order by id desc) from t group by all",
    "select arg_max(g, id), first(x order by id), list(distinct x order by x) from t",
    "select percentile_cont(0.5) within group (order by x) a, mode() within group (order by x) b from t",
    "select max(g) filter (where x > 3), last(g order by -id) filter (where x < 5) from t",
    "select count(*), sum(x) from t where id > 99",
    "select distinct g, x > 2 as big from t order by g",
    "select distinct on (g) g, id from t order by g, x desc",
    "select id, unnest(l) as v from t",
    "select id, unnest(l) + 1 as v, unnest([7, 8, 9]) as w from t",
    "select id, v, n from t, unnest(l) with ordinality as z(v, n)",
    "select id, v from t cross join unnest(l) v",
    "select id, v from t left join unnest(l) z(v) on true",
    "select * from range(3), (values (1, 'a'), (2, 'b')) v(n, m)",
    "select g, x from t union all select g, w from u order by 2 desc, g limit 4",
    "select g, x from t union all by name select w, g from u",
    "select g from t union select g from u",
    "select g from t union all select null",
    "select id from t qualify row_number() over (partition by g order by x, id) = 1",
    "select id from t order by x desc nulls first, id limit 3 offset 1",
    "select g, x from t order by all limit 2",
    "with a(k, n) as (select g, sum(x) from t group by g), b as (from a where n > 2) from b join a using (k)",
    "with t as (select id from t where x > 1) select count(*) from t",
    "select n, count(*) from (select g, count(*) n from t where x > 0 group by g) group by n",
    "select id from t where g in (select g from u where w > 10)",
    "select id from t where x not in (select w from u)",
    "select id from t where not exists (select 1 from u where u.g = t.g and x > 3)",
    "select id, (select max(w) from u where u.g = t.g) as w from t",
    "select id, (select count(*) from u where u.g = t.g) as n from t",
    "select id from t where (select count(distinct w) + count(*) from u where w > x) > 2",
    "select id, n from t, lateral (select count(*) as n from u where u.g = t.g)",
    "select g, (select w from u where u.g = t.g) as w, sum(x) as n from t group by g",
    "select id, w from t, lateral (select w from u where w > x order by w limit 1)",
    "select 1 as one",
]
PARTLY_BY_COLUMN = [
    "select id, sum(x) over (partition by g) as a, rank() over (order by x) as b from t",
    "select id, sum(x) over w a, lag(x) over w b, last_value(x) over w c from t window w as (order by id)",
    "select id, list(x) over (order by id rows 1 preceding) as a, count(*) over () as n from t",
    "select g, sum(sum(x)) over () as total from t group by g",
    "select id from t where x > (select avg(x) from t)",
    "select id from t where x >= all (select w from u where w < 5)",
]
BY_COLUMN = [
    "select g, sum(x) from t group by rollup (g)",
    "select x from t except select w from u",
    "with recursive r(n) as (select min(x) from t union all select n + 1 from r where n < 4) from r",
    "select id, x, unnest(s) from t",
    "select max(columns('id|x')) from t",
    "select id, w from t asof join u on x >= w",
    "select g, geomean(x) as m from t group by g order by g limit 3",
]


def sources(seed, **changed):
    def shuffled(cells):
        order = random.Random(seed).sample(range(length := len(cells["g"])), length)
        return {name: [values[row] for row in order] for name, values in cells.items()}

    return source("t", ["id"], **shuffled(T | changed)), source("u", ["g"], **shuffled(U))


@pytest.mark.parametrize("text", BY_CELL + PARTLY_BY_COLUMN + BY_COLUMN)
def test_a_query_gives_what_duckdb_gives(text):
    with duckdb.connect() as connection:
        connection.register("t", pa.table(T))
        connection.register("u", pa.table(U))
        expected = connection.sql(text).fetchall()
    result = query(text, *sources(1))
    assert sorted(rows_of(result), key=repr) == sorted(expected, key=repr)
    assert result.trace.by_cell == (text in BY_CELL), result.trace.reason
    assert not (text in BY_COLUMN and result.rows.num_columns)
    assert outline(text, finder(*sources(1))).columns == list(result.columns)
    assert rows_of(query(text, *sources(2))) == rows_of(result)
    if text not in BY_COLUMN:
        values = {"x": [5, FAILED, None, 3, 1, 8], "l": [FAILED, *T["l"][1:]]}
        for changed in (values, {"g": [FAILED, *T["g"][1:]]}):
            check_nothing_is_wrong_or_silently_lost(text, rows_of(result), changed)


def check_nothing_is_wrong_or_silently_lost(text, whole, changed):
    result = query(text, *sources(1, **changed))
    if " limit " in text and result.left_out:
        return  # the limit applies to the other rows; test_naive.py checks which they are
    for row in rows_of(result):
        assert any(all(a is FAILED or a == b for a, b in zip(row, each, strict=True)) for each in whole), row
    assert result.left_out or len(rows_of(result)) == len(whole)


@pytest.mark.parametrize("text", BY_COLUMN)
def test_a_query_traced_by_column_refuses_failed_cells(text):
    with pytest.raises(ExecutionError, match=r'"x" of "t" has 1 failed cell, as in row 2: the model refused'):
        query(text, *sources(1, x=[5, FAILED, None, 3, 1, 8]))
