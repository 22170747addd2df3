"""A query, an Arrow reader and an export see the same types, whatever rows arrive."""

import datetime as dt
import json
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from query.tables import query, rows_of, source
from support import cells, note, write

from tablevault import call
from tablevault.builders.sql import running, sandbox
from tablevault.errors import ArgumentError
from tablevault.values.column import Column
from tablevault.values.convert import is_mixed, typed


def chat(number, answer=None, **more):
    return [
        {"role": "user", "content": f"Q{number}"},
        {"role": "assistant", "content": answer or f"A{number}", **more},
    ]


def jsonl(path, **messages):
    path.write_text("".join(json.dumps({"id": n, "messages": each}) + "\n" for n, each in messages.items()))
    return path


def given(messages):
    return json.dumps(note(messages))


def test_an_extra_key_changes_no_answer_and_costs_no_call(tv, tmp_path, calls):
    tv.ingest("t", jsonl(tmp_path / "1.jsonl", a=chat(1)), primary_key="id")
    text = "select id, messages[1].content as prompt, len(messages) as turns, messages from t"
    tv.build("o", rows=text, columns={"seen": call(given, messages="<<self.messages[index]>>")})
    tv.ingest("t", jsonl(tmp_path / "2.jsonl", b=chat(2, weight=1)), mode="append")
    tv.refresh()
    came, made = [chat(1), chat(2, weight=1)], cells(tv, "o")
    assert (made["prompt"], made["turns"], made["messages"]) == (["Q1", "Q2"], [2, 2], came)
    assert calls.take() == came
    assert tv.sql("select messages[2].weight from t where id = 'b'").iloc[0, 0] == 1
    assert tv.sql("select messages -> 0 ->> 'content' from t").iloc[:, 0].tolist() == ["Q1", "Q2"]

    records = [[{"weight": None, **message} for message in each] for each in came]
    tv.export("t", tmp_path / "t.parquet")
    tv.export("t", tmp_path / "hub", format="huggingface")
    tv.export("t", tmp_path / "t.jsonl", where="messages[1].role = 'user'")
    tables = [tv.get_arrow("t"), tv.iter_batches("t").read_all(), pq.read_table(tmp_path / "t.parquet")]
    tables.append(pq.read_table(next((tmp_path / "hub").rglob("*.parquet"))))
    assert [table["messages"].to_pylist() for table in tables] == [records] * 4
    assert tv.get_arrow("t", rows=1).schema == tables[0].schema
    assert "weight: int64" in (tmp_path / "hub" / "README.md").read_text()
    assert [json.loads(line)["messages"] for line in (tmp_path / "t.jsonl").read_text().splitlines()] == came


def test_a_long_column_has_one_type_in_every_batch(tv, tiny_parts):
    values = [{"n": n} for n in range(60)] + [{"n": 60.5, "last": True}]
    write(tv, "t", {"id": range(61), "v": values}, "id")
    assert tv.sql("select sum(v.n), count(v.last) from t").values.tolist() == [[1830.5, 1]]
    assert tv.iter_batches("t").read_all()["v"][0].as_py() == {"n": 0.0, "last": None}


def test_whole_numbers_beside_fractions_are_numbers(tv):
    def score(id):
        return [9, 10.5, 100][id]

    write(tv, "t", {"id": [0, 1, 2]}, "id")
    tv.build("s", rows="t", columns={"x": call(score, id="<<self.key>>")})
    assert tv.sql("select max(x), sum(x), count(*) filter (x > 10) from s").values.tolist() == [
        [100, 119.5, 2]
    ]
    tv.build("ranked", rows="select * from s order by x desc")
    assert list(map(repr, cells(tv, "ranked")["x"])) == ["100", "10.5", "9"]
    assert tv.get_arrow("s")["x"].type == pa.float64()


def at(hour, offset):
    return dt.datetime(2026, 1, 1, hour, tzinfo=dt.timezone(dt.timedelta(hours=offset)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([Decimal("9.5"), Decimal("10.25"), 100], [Decimal("9.50"), Decimal("10.25"), Decimal("100.00")]),
        ([9, 2**70, None], [Decimal(9), Decimal(2**70), None]),
        ([1, float("inf")], [1.0, float("inf")]),
        ([at(12, 5), at(9, 0)], [at(7, 0), at(9, 0)]),
        ([UUID(int=1)], ["00000000-0000-0000-0000-000000000001"]),
        ([np.array([1, 2]), np.array([0.5])], [[1.0, 2.0], [0.5]]),
        ([{}, {"d": dt.date.min, "$x": b"1"}], [{"d": None, "$x": None}, {"d": dt.date.min, "$x": b"1"}]),
        ([{"a": 1, "b": 2}, {"b": "x", "a": 3}], [{"a": 1, "b": "2"}, {"a": 3, "b": '"x"'}]),
        *(
            (values, None)
            for values in (
                [1, "1"],
                [1, True],
                [2**53 + 1, 0.5],
                [10**40],
                [Decimal("NaN"), 1],
                [at(1, 0), dt.datetime(2026, 1, 1)],
                [{"a": 1}, {"A": 1}],
                [{1: 2}],
                [{}],
                ["\ud800"],
                [{f"word {n}": 1} for n in range(300)],
            )
        ),
    ],
)
def test_a_column_is_typed_only_where_no_value_changes_its_meaning(values, expected):
    column = Column.of(values)
    assert is_mixed(column) == (expected is None)
    assert typed(column, column).to_pylist() == (expected or column.array.to_pylist())
    assert rows_of(query("select count(v) from t", source("t", [], v=column))) == [
        (len(values) - column.array.null_count,)
    ]


PARTS = [{"type": "text", "text": "A2"}]
MIXED = {"id": [1, 2, 3], "x": [9, "n/a", 100], "m": [chat(1), chat(2, PARTS), []], "s": list("abc")}


@pytest.mark.parametrize(
    "text",
    [
        "select max(x) from t",
        "select arg_min(id, x) from t",
        "select * from t order by 2",
        "select id from (select id, x as y from t) order by y limit 1",
        "select rank() over (order by x) from t",
        "select list(id order by x) from t",
        "select list_sort(list(x)) from t",
        "select id from t where x > '5'",
        "select id from t where x = '9'",
        "select id from t where x in ('9', '100')",
        "select id from t where x between '1' and '5'",
        "select a.id from t a join t b on a.x < b.x",
        "select id from t where x = s",
        "select id from t where x like '%a'",
        "select len(x) from t",
        "select len(x -> 'a') from t",
        "select x[1] from t",
        "select upper(m[1].content) from t",
        "select m[1].content || '?' from t",
        "select string_agg(m[1].content) from t",
        "select s, max(x) from t group by rollup (s)",
    ],
)
def test_mixed_values_are_never_taken_for_text(text):
    with pytest.raises(ArgumentError, match="values of mixed types"):
        query(text, source("t", ["id"], **MIXED))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("select max(try_cast(x as double)) from t", [100]),
        ("select x ->> '$' from t order by 1", ["100", "9", "n/a"]),
        ("select len(x::varchar) from t where x is not null", [1, 5, 3]),
        ("select a.x from t a join t b using (x) order by a.id", [9, "n/a", 100]),
        ("select x from t where id = 1 union all select x from t where id = 2", [9, "n/a"]),
        ("select json_group_array(x) from t where id = 1", [[9]]),
        ("select json_extract(x, '$[0]') from t where id = 1", [None]),
        ("select count(distinct x) from t", [3]),
        ("select arg_max(x, id) from t", [100]),
        ("select list(x order by id) from t", [[9, "n/a", 100]]),
        ("select len(m) from t where m[1].role = 'user'", [2, 2]),
        ("select m[2].content from t", ["A1", PARTS, None]),
        ("select m[2].content -> 0 ->> 'text' from t", [None, "A2", None]),
        ("select m[2:] from t", [chat(1)[1:], chat(2, PARTS)[1:], []]),
    ],
)
def test_mixed_values_can_be_passed_on_matched_and_converted(text, expected):
    assert [value for (value,) in rows_of(query(text, source("t", ["id"], **MIXED)))] == expected


def test_a_column_that_a_filter_emptied_can_still_be_queried():
    t = source("t", [], m=Column.of_json([None]), r=[{"a": 1}])
    assert rows_of(query("select m[1].content, len(m), r.* from t", t)) == [(None, None, 1)]


def test_sql_refuses_likewise(tv):
    write(tv, "t", MIXED, "id")
    for text, parameters in (("select max(x), max(_row) from t", None), ("from t where x > ?", ["5"])):
        with pytest.raises(ArgumentError, match=r'mixed types as text, in "x".*try_cast'):
            tv.sql(text, parameters=parameters)
    assert tv.sql("select m from t")["m"].tolist() == MIXED["m"]


def test_a_name_is_never_taken_for_one_that_differs_in_case(tv):
    write(tv, "t", {"id": [1, 2], "Score": [9, 0], "score": [0, 9], "r": [{"a": 1, "A": 2}] * 2}, "id")
    write(tv, "u", {"id": [1, 2], "score": [5, 6]}, "id")
    refusal = 'Write "Score" for the first, and "score_1" for the second'
    for where in ("score > 1", '"score" > 1', "t.SCORE > 1"):
        with pytest.raises(ArgumentError, match=refusal):
            tv.sql(f"from t where {where}")
    with pytest.raises(Exception, match=refusal):
        tv.build("o", rows="t", where="score > 1")
    text = "select id, r.A from t join u using (id) where t.Score = 0 and score_1 = 9 and u.score = 6"
    assert tv.sql(text).values.tolist() == [[2, 2]]


def stale(tv):
    status = tv.status().query("stale")
    return dict(zip(status["table"], status["reason"], strict=True))


def test_a_result_from_when_json_was_text_is_stale(tv, monkeypatch):
    write(tv, "t", {"id": [1, 2, 3], "x": np.array([9, 10.5, 100], object)}, "id")
    with monkeypatch.context() as earlier:
        earlier.setattr(running, "REVISION", 0)
        earlier.setattr("tablevault.builders.sql.classify.refuse_mixed_as_text", lambda *given: None)
        earlier.setattr(sandbox, "typed", lambda cells, whole, kind: cells.array.cast(kind))
        tv.build("wrong", rows="select max(x) as x from t")
        tv.build("lucky", rows="select count(x) as n from t")
        tv.build("copied", rows="t", where="id > 1")
    assert cells(tv, "wrong") == {"x": [9]}
    assert stale(tv) == dict.fromkeys(["wrong", "lucky"], 'an earlier release may have misread "t" (x)')
    tv.refresh()
    assert (cells(tv, "wrong"), stale(tv)) == ({"x": [100]}, {})


def test_a_query_is_stale_when_a_new_column_changes_what_a_name_means(tv):
    write(tv, "t", {"id": [1, 2], "x": [1, 5]}, "id")
    write(tv, "u", {"id": [1, 2], "w": [3, 4]}, "id")
    tv.build("shadowed", rows="select id, x + 1 as y from t where y > 4")
    tv.build("ambiguous", rows="select id, w from t join u using (id)")
    tv.build("same", rows="select id, -x as y from t order by y")
    tv.build("logged", rows="select id, x as y from t where exists (select author from _tables)")
    write(tv, "t", {"id": [1, 2], "x": [1, 5], "y": [9, 0], "w": [0, 0]}, "id")
    reasons = stale(tv)
    assert reasons.keys() == {"shadowed", "ambiguous"}
    assert reasons["shadowed"] == '"t" has gained the column "y", which changes what its query reads'
    assert '"w" is ambiguous' in reasons["ambiguous"]
    tv.refresh("shadowed")
    assert (cells(tv, "shadowed")["id"], list(stale(tv))) == ([1], ["ambiguous"])
