import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import column, draft, execute, index_of, module, write

from tablevault import ExecutionError, TableReferenceError
from tablevault.builders.references.resolve import Resolver
from tablevault.builders.references.resolved import CallPlace
from tablevault.builders.references.source import Source
from tablevault.builders.references.syntax import parse_value
from tablevault.values.column import Column

# Against a naive evaluator, which scans the table for every row.

VALUES = {"a": st.integers(0, 3), "b": st.sampled_from(["x", "y", "z"]), "c": st.integers(-2, 5)}
ROWS = st.lists(st.fixed_dictionaries({name: st.none() | kind for name, kind in VALUES.items()}), max_size=9)


@st.composite
def conditions(draw):
    name = draw(st.sampled_from(["index", "id", *VALUES]))
    if name in ("index", "id"):
        operand = st.integers(-2, 10).map(lambda n: ("fixed", n)) | st.integers(-3, 3).map(
            lambda n: ("index", n)
        )
    else:
        operand = VALUES[name].map(lambda value: ("fixed", value)) | st.just(("own", name))
    return name, draw(st.tuples(operand) | st.tuples(st.none() | operand, st.none() | operand))


def written(operand):
    if operand is None:
        return ""
    kind, value = operand
    return {"fixed": f"{value}", "own": f"<<self.{value}[index]>>"}.get(kind) or f"self.index{value:+}"


def naive(table, tests, own, position):
    def value(operand):
        kind, given = operand
        return given if kind == "fixed" else own[given] if kind == "own" else position + given

    def passes(place, name, operands):
        cell = place if name == "index" else table[place][name]
        if cell is None or any(operand and value(operand) is None for operand in operands):
            return False
        if len(operands) == 1:
            return cell == value(operands[0])
        low, high = operands
        return (low is None or cell >= value(low)) and (high is None or cell < value(high))

    return [row for place, row in enumerate(table) if all(passes(place, *test) for test in tests)]


def source(name, rows):
    names = ["id", *VALUES]
    return Source(name, len(rows), names, ["id"], lambda each: Column.of([row[each] for row in rows]))


@given(ROWS, ROWS.filter(len), st.lists(conditions(), max_size=3), st.sampled_from([".c", ".{c, b}", ""]))
@settings(max_examples=700)
def test_bulk_resolution_agrees_with_a_scan(table, own, tests, columns):
    table, own = ([{"id": len(rows) - n, **row} for n, row in enumerate(rows)] for rows in (table, own))
    text = ", ".join(f"{name}::{':'.join(map(written, operands))}" for name, operands in tests)
    part = parse_value(f"<<t{columns}{f'[{text}]' if tests else ''}>>")
    is_one = (
        columns == ".c" and all(len(o) == 1 for _, o in tests) and {"index", "id"} & {n for n, _ in tests}
    )
    expected = [naive(table, tests, row, position) for position, row in enumerate(own)]
    rows, found = np.arange(len(own)), source("t", table)
    try:
        resolved = Resolver(lambda name, version: found, own=source("self", own)).resolve(part, rows)
    except TableReferenceError as error:
        assert "has no row" in str(error) and is_one and not any(expected)
        return
    names = {".c": ["c"], ".{c, b}": ["c", "b"], "": ["id", *VALUES]}[columns]
    wanted = [[[row[name] for name in names] for row in matches] for matches in expected]
    for position, value in enumerate(resolved.values(rows, CallPlace())):
        assert (position in resolved.problems) == bool(is_one and not wanted[position])
        if is_one:
            assert value == (wanted[position] or [[None]])[0][0]
        else:
            assert isinstance(value, pd.Series if columns == ".c" else pd.DataFrame)
            assert pd.DataFrame(value).astype(object).to_numpy().tolist() == wanted[position]
    tokens = list(resolved.tokens(rows))
    for one in rows:
        for other in range(one):
            if one not in resolved.problems and other not in resolved.problems:
                assert (tokens[one] == tokens[other]) == (wanted[one] == wanted[other])


@pytest.fixture
def tv(tv):
    write(tv, "users", {"name": ["old"], "age": [1]}, "name", version="short-prompt")
    people = {"name": ["alice", "bob", "Mary Ann", "007"], "age": [30, 17, 65, 30], "key": list("wxyz")}
    write(tv, "users", people, "name", version="base")
    tv.promote("users", "base")
    write(tv, "config", {"table": ["users"], "column": ["age"], "version": ["short-prompt"], "n": [2]})
    module(tv, "def same(x):\n    return x.tolist() if hasattr(x, 'tolist') else x")
    return tv


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ('<<users.age[name::"alice"]>>', 30),
        ("<<users.age[name::Mary Ann]>>", 65),
        ("<<users.age[name::007]>>", 30),
        ("<< USERS . age [\n name :: 'bob' ] >>", 17),
        ("<<users.name[INDEX::1]>>", "bob"),
        ("<<users.name[key::x]>>", ["bob"]),
        ('<<users."key"[index::0]>>', "w"),
        ("<<users.name[age::17]>>", ["bob"]),
        ("<<users.name[age::18:65]>>", ["alice", "007"]),
        ("<<users.name[age::17.5:]>>", ["alice", "Mary Ann", "007"]),
        ("<<users.name[index::-5:2]>>", ["alice", "bob"]),
        ("<<users.{name}[index::0]>>", {"name": ["alice"]}),
        ("<<users(short-prompt)>>", {"name": ["old"], "age": [1]}),
        ("<<config.n>>", [2]),
        ("<<config.n[table::users]>>", 2),
        (
            "<<<<config.table>>(<<config.version>>).<<config.column>>[<<config.column>>::0:<<config.n>>]>>",
            [1],
        ),
        ("<<users.name[index::<<config.n>>]>>", "Mary Ann"),
        ("ages:\n<<users.age[index:::2]>>", "ages:\n30\n17"),
        ("csv <<users.{name, age}[index::1]>>", "csv name,age\nbob,17"),
        (r"\<<users>> by ~AUTHOR~, ~other~, a > b", "<<users>> by alice, ~other~, a > b"),
        ("<<<users.name[index::0]>>>", "<alice>"),
    ],
)
def test_forms(tv, reference, expected):
    value = tv.resolve(reference)
    if isinstance(value, pd.Series | pd.DataFrame):
        value = value.tolist() if isinstance(value, pd.Series) else value.to_dict("list")
    assert value == expected


def test_an_instance_can_be_named_by_its_id(tv):
    assert tv.resolve(f"<<users({tv.get_table_instances('users')[0]}).name[index::0]>>") == "old"


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("<<user>>", 'no table "user". Did you mean "users"'),
        ("<<users.nam>>", 'no column "nam". Did you mean "name"'),
        ("<<users(short)>>", 'no instance of version "short"'),
        ("<<users.age[name::eve]>>", "has no row with name = 'eve'"),
        ("<<users[age::old]>>", "cannot be compared with column"),
        ("<<users[name::“alice”]>>", "typographic quotes"),
        ("<<users.name", "no closing >>"),
        ("<<users[age:3]>>", "cannot read the reference"),
        ("<<users.key>>", "reserved"),
        ("<<users[self.index]>>", "no current row"),
        ("<<users[name::<<users.name>>]>>", "one value is needed"),
        ("<<users[name::" * 17 + "x" + "]>>" * 17, "nested more than 16 deep"),
        ("<<" + "x" * 20_000 + ">>", "within 10,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_references_name_the_cause(tv, reference, message):
    with pytest.raises(TableReferenceError, match=message):
        tv.resolve(reference)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("<<users.age[index]>>", [30, 17, 65, 30]),
        ("<<users.age[self.key]>>", [30, 17, 65, 30]),
        ("<<users.age[name::self.name]>>", [30, 17, 65, 30]),
        ("<<users.age[index::0:self.index]>>", [[], [30], [30, 17], [30, 17, 65]]),
        ("<<users.age[INDEX :: SELF.INDEX - 2 : SELF.INDEX]>>", [[], [30], [30, 17], [17, 65]]),
        (
            "<<users.name[age::<<users.age[self.key]>>]>>",
            [["alice", "007"], ["bob"], ["Mary Ann"], ["alice", "007"]],
        ),
        ("~table~/~builder~/<<self.index>>", [f"out/v/{n}" for n in range(4)]),
        ({"deep": ["<<self.index>>", 1]}, [{"deep": [n, 1]} for n in range(4)]),
    ],
)
def test_access_patterns_in_a_builder(tv, argument, expected):
    assert (
        execute(tv, "out", index=index_of("users", "name"), v=column("v", "same", {"x": argument}))["v"]
        == expected
    )


def test_data_can_name_the_table_and_column_for_each_row(tv):
    write(tv, "docs", {"id": [1, 2, 3], "t": ["users", "config", "none"], "c": ["name", "n", "n"]}, "id")
    builder = column("v", "same", {"x": "<<<<docs.t[self.key]>>.<<docs.c[self.key]>>[index::0]>>"})
    assert execute(tv, "out", {"on_error": "continue"}, v=builder)["v"] == ["alice", 2, None]
    lineage = tv.get_descriptions("out", tv.get_table_instances("out")[0])["lineage"]
    assert {edge["table"] for edge in lineage} == {"docs", "users", "config"}


def test_any_field_may_hold_references(tv):
    write(tv, "names", {"function": ["same"], "column": ["made"], "arguments": [{"x": "<<not parsed>>"}]})
    builder = column(
        "<<names.column>>",
        "<<names.function>>",
        "<<names.arguments>>",
        return_type="row-wise",
        retries="<<config.n>>",
    )
    assert execute(tv, "out", index=index_of("users", "name"), v=builder)["made"] == ["<<not parsed>>"] * 4


def test_a_lookup_with_no_match_fails_its_row_before_any_call(tv, calls):
    write(tv, "docs", {"id": ["alice", "eve"]}, "id")
    module(tv, "def same(x):\n    return note(x)")
    draft(tv, "out", v=column("v", "same", {"x": "<<users.age[name::<<self.id[index]>>]>>"}))
    with pytest.raises(ExecutionError, match=r"v\.yaml, row 'eve': .*no row with name = 'eve'"):
        tv.execute_instance("out")
    assert calls.take() == []


def test_bounds_and_values_compare_by_meaning(tv):
    days = [dt.date(2026, 1, day) for day in (1, 2, 3)]
    prices = [Decimal("1.00"), Decimal("2.50"), Decimal("9.99")]
    mixed, small = pd.Series([1, 2.0, 2.5], dtype=object), np.array([1, 2, 3], "int8")
    write(tv, "p", {"id": [1, 2, 3], "day": days, "price": prices, "mixed": mixed, "small": small}, "id")
    write(tv, "q", {"noon": [dt.datetime(2026, 1, 2, 12)], "third": [10 / 3], "word": ["x"]})
    for condition in ("day:::<<q.noon>>", "price::0:<<q.third>>", "price::0:3.333", "mixed::1:2.5"):
        assert tv.resolve(f"<<p.id[{condition}]>>").tolist() == [1, 2]
    assert [tv.resolve(f"<<p.id[mixed::{text}]>>").tolist() for text in ("1.0", "2", "2.50")] == [
        [1],
        [2],
        [3],
    ]
    assert tv.resolve("<<p.id[small::2:1000]>>").tolist() == [2, 3]
    with pytest.raises(TableReferenceError, match="the bound 'x' cannot be compared"):
        tv.resolve("<<p.id[id::0:<<q.word>>]>>")
