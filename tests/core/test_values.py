import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cells, column, draft, execute, module, write, write_docs

from tablevault import ArgumentError, ExecutionError
from tablevault.store.column_writer import put_slices
from tablevault.store.columns import StoredColumn
from tablevault.store.objects import Objects
from tablevault.values import hashing, tagged
from tablevault.values.column import Column

ZONES = st.sampled_from([None, dt.UTC, ZoneInfo("Europe/Paris"), dt.timezone(dt.timedelta(hours=-3.5))])
MOMENTS = st.builds(
    lambda moment, zone: moment.replace(tzinfo=dt.UTC).astimezone(zone) if zone else moment.replace(fold=0),
    st.datetimes(dt.datetime(1950, 1, 1), dt.datetime(2036, 1, 1)),
    ZONES,
)
VECTORS = st.builds(
    np.array, st.lists(st.integers(-9, 9), min_size=2, max_size=3), st.sampled_from(["f4", "f8", "i8"])
)
TEXT = st.text(st.characters(exclude_categories=[]), max_size=6)
KINDS = [
    st.booleans(),
    st.integers(-(2**70), 2**70),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    TEXT,
    st.binary(max_size=4),
    st.dates(),
    MOMENTS,
    st.timedeltas(),
    st.decimals(),
    st.decimals(-100, 100, places=2),
    VECTORS,
]
KEYS = st.sampled_from(["a", "b", "$int", "", 1]) | TEXT
ANYTHING = st.recursive(
    st.one_of(st.none(), *KINDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
ONE_KIND = st.sampled_from(KINDS).flatmap(
    lambda kind: st.sampled_from(
        [kind, st.lists(st.none() | kind, max_size=3), st.fixed_dictionaries({"a": st.none() | kind})]
    )
)
COLUMNS = st.lists(ANYTHING, max_size=4) | ONE_KIND.flatmap(
    lambda kind: st.lists(st.none() | kind, max_size=5)
)


def exactly(value):
    """A form that is equal only for the same values in the same types."""
    if isinstance(value, list):
        return [exactly(item) for item in value]
    if isinstance(value, dict):
        return ("dict", [(exactly(key), exactly(item)) for key, item in value.items()])
    if isinstance(value, np.ndarray):
        return ("array", value.dtype.name, value.tolist())
    if isinstance(value, dt.datetime):
        return (type(value).__name__, value.isoformat(), getattr(value.tzinfo, "key", "UTC"))
    return repr(value)


@given(ANYTHING)
@settings(max_examples=400)
def test_a_recorded_value_comes_back_exactly(value):
    assert exactly(tagged.decode(tagged.encode(value))) == exactly(value)


@given(ANYTHING, ANYTHING)
@settings(max_examples=200)
def test_hashes_are_equal_only_for_the_same_value(one, other):
    assert hashing.digest(one) == hashing.digest(tagged.decode(tagged.encode(one)))
    assert (hashing.digest(one) == hashing.digest(other)) == (exactly(one) == exactly(other))


def test_a_stored_column_comes_back_exactly(tmp_path):
    objects = Objects(tmp_path, tmp_path / "none")

    @given(COLUMNS)
    @settings(max_examples=500)
    def check(values):
        values = tagged.decode(tagged.encode(values))
        info = put_slices(objects, "x", [Column.of(values)]).info
        loaded = StoredColumn(info, objects.path).whole()
        assert exactly(loaded.values()) == exactly(values)
        assert loaded.digest == info.digest

    check()


def test_lookalike_values_hash_apart():
    values = [
        1,
        1.0,
        True,
        "1",
        b"1",
        [1],
        Decimal(1),
        None,
        "",
        0.0,
        -0.0,
        {"a": 1, "b": 2},
        {"b": 2, "a": 1},
    ]
    assert len({hashing.digest(value) for value in values}) == len(values)


def test_a_columns_digest_ignores_its_chunks():
    texts = pa.array(["x", "a", None, "bc"], pa.large_string())
    whole, pieces = pa.chunked_array([texts[1:]]), pa.chunked_array([texts[1:2], texts[2:]])
    assert Column(whole).digest == Column(pieces).digest != Column.of(["ab", None, "c"]).digest


RESULTS = {
    "awkward text": '["NA", "null", "", "007", "a\\r\\nb", "a\\rb", "a\\0b"]',
    "a big integer beside a null": "[2**53 + 1, None]",
    "an empty dict": "[{}, {}]",
    "dicts with differing keys": '[{"a": 1}, {"b": 2}]',
    "a mixed list": '[[1, "a"], []]',
    "past 64 bits": "[2**64, 1]",
    "a vector": "[[n / 7 for n in range(1536)]]",
    "a NumPy vector beside a null": '[np.arange(1536, dtype="float32"), None]',
    "a lone surrogate": '["a\\ud800b", "fine"]',
    "whole numbers and floats": "[1, 0.5]",
    "NaN beside null": '[float("nan"), None]',
    "dates and decimals": '[dt.date(2026, 1, 2), Decimal("1.10"), b"\\xff"]',
    "the end of time": '[dt.datetime.max.replace(tzinfo=ZoneInfo("America/New_York"))]',
    "zones": '[dt.datetime(2026, 1, 2, tzinfo=ZoneInfo("Asia/Tokyo"))]',
}


@pytest.mark.parametrize("source", RESULTS.values(), ids=RESULTS)
def test_results_are_the_same_computed_reused_and_passed_on(tv, calls, source):
    expected = eval(source)
    module(
        tv,
        f"""
import datetime as dt, numpy as np
from decimal import Decimal
from zoneinfo import ZoneInfo
def give(n):
    return {source}[note(n)]
def show(value):
    return type(value).__name__
""",
    )
    for rows in (range(len(expected)), reversed(range(len(expected)))):
        write(tv, "docs", {"id": list(rows)}, "id")
        made = execute(
            tv,
            "out",
            v=column("v", "give", {"n": "<<self.key>>"}),
            s=column("s", "show", {"value": "<<self.v[index]>>"}),
        )
        for place, number in enumerate(made["id"]):
            assert exactly(tv.resolve(f"<<out.v[index::{place}]>>")) == exactly(expected[number])
            assert made["s"][place] == type(expected[number]).__name__
    assert len(calls.take()) == len(expected)


def test_dataclasses_and_models_come_back_as_dicts(tv):
    write_docs(tv, 2)
    module(
        tv,
        """
        import dataclasses, pydantic
        @dataclasses.dataclass
        class Point:
            x: int
        class Tag(pydantic.BaseModel):
            x: int
        def give(text):
            return Point(1) if text.endswith("0") else Tag(x=2)
        """,
    )
    assert execute(tv, "out", v=column("v", "give"))["v"] == [{"x": 1}, {"x": 2}]


def test_a_value_that_cannot_be_stored_fails_its_own_row(tv):
    write_docs(tv, 3)
    module(tv, 'def give(text):\n    return object() if text == "text 1" else text')
    draft(tv, "out", v=column("v", "give"))
    with pytest.raises(ExecutionError, match=r"v\.yaml, row 1: .*type object cannot be stored"):
        tv.execute_instance("out")
    tv.execute_instance("out", on_error="continue")
    assert cells(tv, "out")["v"] == ["text 0", None, "text 2"]


def test_a_column_that_is_null_at_first_is_nullable_text(tv):
    write_docs(tv, 20_001)
    module(tv, 'def give(n):\n    return "late" if n == 20_000 else None')
    assert execute(tv, "out", v=column("v", "give", {"n": "<<self.index>>"}))["v"][-2:] == [None, "late"]
    assert tv.get_arrow("out")["v"].type == pa.string()


def test_a_written_dataframe_keeps_its_values_and_dtypes(tv):
    frame = pd.DataFrame(
        {
            "text": ["NA", "007", None],
            "big": pd.array([2**53 + 1, None, 1], "Int64"),
            "small": np.array([1, 2, 3], "int8"),
            "masked": pd.array([1, 2, 3], "UInt16"),
            "float": [0.5, np.nan, np.inf],
            "flag": pd.array([True, None, False], "boolean"),
            "kind": pd.Categorical(["b", "a", None], ["b", "a", "unused"], ordered=True),
            "when": pd.to_datetime(["2026-01-01 00:00:00.000000001", None, None]).tz_localize("Europe/Paris"),
            "lists": [[1], [], None],
            "mixed": [1, "a", {"b": None}],
            "any name, even >> this": [1, 2, 3],
        }
    )
    write(tv, "t", frame)
    read = tv.get_dataframe("t")
    pd.testing.assert_frame_equal(read, frame)
    assert tv.get_arrow("t")["big"].to_pylist() == [2**53 + 1, None, 1]
    read.loc[0, "small"] = 9
    assert tv.get_dataframe("t")["small"][0] == 1


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), '"a" is used 2 times'),
        (pd.DataFrame([[1, 2]]), "column names must be non-empty text"),
        (pd.DataFrame({"a": [1, object()]}), 'column "a", row 1'),
        (pd.DataFrame({"a": pd.period_range("2024-01", periods=2, freq="M")}), 'column "a", row 0: .*Period'),
        (pd.DataFrame({"a": pd.cut([1, 2], 2)}), 'column "a", row 0: .*Interval'),
        ([1, 2], "must be a pandas, Polars or Arrow table"),
    ],
)
def test_a_bad_dataframe_is_refused_before_anything_is_written(tv, frame, message):
    with pytest.raises(ArgumentError, match=message):
        write(tv, "t", frame)
    assert tv.get_table_instances("t") == []
    assert list((tv.path / "metadata/objects").iterdir()) == []


@pytest.mark.parametrize("key", ["O'Brien", "a\\b", "a,b", "a::b", "a>>b", "~id~", "<<docs>>", 'say "hi"'])
def test_awkward_keys_are_found_and_never_parsed(tv, key):
    write_docs(tv, {key: key, "other": "no"})
    module(tv, "def same(text):\n    return text")
    lookup = {"text": "[<<docs.text[id::<<self.id[index]>>]>>]"}
    assert execute(tv, "out", v=column("v", "same", lookup))["v"] == [f"[{key}]", "[no]"]
    quoted = key.replace("\\", "\\\\").replace('"', '\\"')
    assert tv.resolve(f'<<docs.text[id::"{quoted}"]>>') == key


def test_mutating_an_argument_changes_nothing_else(tv):
    write(tv, "docs", {"id": [1, 2, 3], "tags": [["a"], ["a"], ["a"]]}, "id")
    module(
        tv,
        """
        def grow(own, fixed, table):
            own.append("x"); fixed.append("x"); table["tags"][0].append("x"); table["id"] *= 2
            return [len(own), len(fixed), len(table["tags"][0]), int(table["id"].sum())]
        """,
    )
    arguments = {"own": "<<docs.tags[id::1]>>", "fixed": ["a"], "table": "<<docs>>"}
    assert (
        execute(tv, "out", v=column("v", "grow", arguments, return_type="row-wise"))["v"]
        == [[2, 2, 2, 12]] * 3
    )


def test_a_series_argument_has_none_for_null_and_exact_integers(tv):
    write(tv, "docs", {"id": [1, 2], "n": pd.array([2**53 + 1, None], "Int64"), "s": ["a", None]}, "id")
    assert tv.resolve("<<docs.n>>").tolist() == [2**53 + 1, None]
    assert tv.resolve("<<docs.s>>").tolist() == ["a", None]
